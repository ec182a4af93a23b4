"""The interface of every data source: a reduction over its chunks, a summary and a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .chunk import Chunk, Interval, RowLocator
from .data_summary import DataSummary
from .reader import RawBatch, Reader, Target, get_column_names
from .schema import Key, Schema

RowTask = Callable[[RawBatch, RowLocator], Array]  # returns one result for each row of the batch


class Source(ABC):
    """Rows that can be read any number of times. Opening a source finds its columns; `select` says which to read."""

    is_in_memory = False  # the rows are read once, and every pass reuses them
    has_single_chunk = False
    is_remote = False  # other processes read the rows
    is_persisted = False  # those processes hold them in memory
    has_frequency_weights = False  # otherwise the sample weights are precisions
    _is_stable = True  # every pass is assumed to read the same rows, so only the first validates them
    reader: Reader

    def __init__(self, batch: RawBatch, keys: tuple[Key, ...], has_vector_target: bool) -> None:
        self.batch = batch
        self.has_target = batch.y is not None
        self.has_vector_target = has_vector_target
        self.schema = Schema(keys, frozenset([*get_column_names(argument) for argument in batch[1:]]))
        self.keeps_sample = False
        self.is_ordered = False
        self.on_pass: Callable[[int | None], None] | None = None  # receives the row count, once it is known
        self._summary: DataSummary | None = None
        self._first_chunk_summary: DataSummary | None = None
        self._sample: Chunk | None = None
        self._first_pass: tuple[int, int] | None = None  # row count and fingerprint

    # Configuration

    def require_target(self, names: tuple[str, ...] = ()) -> None:
        """If no y was given, take it from the columns with these names."""
        if self.has_target:
            return
        if not names:
            raise TypeError("y is needed: an array, a column name, or the second item of each chunk")
        self.batch = self.batch._replace(y=list(names))
        self.schema = Schema(self.schema.typed_keys, self.schema.reserved_keys | set(names))

    def select(self, reader: Reader, *, keep_sample: bool = False, is_ordered: bool = False) -> None:
        """Read with `reader` from now on.

        With `keep_sample`, the summary holds a sample of the rows. With `is_ordered`, every pass must yield the rows
        in the same order.
        """
        reader.has_frequency_weights = self.has_frequency_weights
        self.reader = reader
        self.keeps_sample = keep_sample
        self.is_ordered = is_ordered
        self._summary = self._first_chunk_summary = self._sample = self._first_pass = None
        self._discard_cached_chunks()

    def bind_target(self, target: Target) -> None:
        """Replace the reader's target by one that has learned its classes, and encode y from now on.

        The summary stays valid, so this takes no pass.
        """
        self.reader.target = target
        self.reader.classes = target.classes
        self._sample = None
        if np.shape(self.get_summary().offset_total) not in ((), (len(target.classes or ()),)):
            # The offset's column count differs from the class count. Reading it again raises that ValueError.
            self._discard_cached_chunks()
            self.get_first_chunk()
        self._encode_cached_chunks()

    @abstractmethod
    def _discard_cached_chunks(self) -> None: ...

    def _encode_cached_chunks(self) -> None:
        self._discard_cached_chunks()  # they are encoded when they are read again

    @property
    def reads_by_name(self) -> bool:
        """Whether the columns are matched by name, so that the unused ones can be skipped."""
        keys = (*self.reader.numeric_keys, *self.reader.label_keys)
        return self.schema.has_names and all(isinstance(key, str) for key in keys)

    def list_used_positions(self) -> list[int]:
        """Return the positions of the columns to read from a table that can skip the others.

        There is at least one, since a table without columns may not tell its row count.
        """
        keys = {*self.reader.numeric_keys, *self.reader.label_keys, *self.schema.reserved_keys}
        return sorted(set(map(self.schema.get_position, keys))) or [0]

    # Passes

    def reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T], *, is_io_bound: bool) -> T:
        """Run one pass: apply `task` to each chunk and `combine` the results. The first pass also builds the summary.

        An I/O-bound task takes little longer than reading, has a small result, and may run on any thread.
        """
        if self.on_pass is not None:
            self.on_pass(None if self._summary is None else self._summary.row_count)
        if self.has_single_chunk:
            return task(self.get_first_chunk())
        return self._reduce_io_bound(task, combine) if is_io_bound else self._reduce(task, combine)

    def _reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        """Run the pass for a source of several chunks."""
        raise NotImplementedError

    def _reduce_io_bound[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return self._reduce(task, combine)

    @abstractmethod
    def iter_chunks(self) -> Iterator[Chunk]:
        """Run one pass in row order, for sequential work."""

    @abstractmethod
    def map_rows(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        """Return the results of `task` for all batches, as one array of shape (n, *row_shape)."""

    def _require_same_rows(self, row_count: int, fingerprint: int, advice: str) -> None:
        """Raise ValueError if the pass that just ended read other rows than the first pass did."""
        if self._first_pass is None:
            self._first_pass = row_count, fingerprint
        expected_row_count, expected_fingerprint = self._first_pass
        if row_count != expected_row_count:
            change = f"{expected_row_count:,} rows, then {row_count:,}"
        elif (fingerprint - expected_fingerprint) % 2**64:
            change = "the values or their order differ" if self.is_ordered else "the values differ"
        else:
            return
        raise ValueError(f"the data changed between passes ({change}); {advice}")

    @property
    def _may_drop_rows(self) -> bool:
        return self.reader.drop_missing or self.batch.sample_weight is not None

    def _get_trusted_bounds(self) -> dict[Key, Interval] | None:
        """Return the columns' ranges if an earlier pass has shown that the rows need no more validation."""
        # Kernels use a label's code as an array index, so labels are validated in every pass.
        has_labels = self.reader.label_keys or self.reader.has_class_target or self.batch.folds is not None
        is_trusted = self._is_stable and not (self._may_drop_rows or has_labels or self.reader.fill_values)
        return self._summary.ranges if is_trusted and self._summary else None

    def make_no_rows_error(self) -> ValueError:
        reason = ": all are empty, missing or of weight zero" if self._may_drop_rows else ""
        return ValueError(f"there are no rows to fit{reason}")

    # Summaries and samples

    def get_summary(self) -> DataSummary:
        """Return the summary of all rows. This takes a pass, unless one has already run."""
        if self._summary is None:
            self.reduce(_skip_work, _skip_work, is_io_bound=True)
        assert self._summary is not None
        return self._summary

    def _store_summary(self, summary: DataSummary | None) -> None:
        """Keep the summary of the first pass, after checking that the levels of all chunks are consistent."""
        if self._summary is None and summary is not None:
            self.reader.check_levels(summary.levels)
            self._summary = summary

    @abstractmethod
    def get_first_chunk(self) -> Chunk:
        """Return some of the first rows, without a pass."""

    def get_first_chunk_summary(self) -> DataSummary:
        """Return a summary without a pass: that of all rows if it is available, else that of the first chunk."""
        if self._summary or self.is_in_memory:
            return self.get_summary()
        if self._first_chunk_summary is None:
            self._first_chunk_summary = DataSummary.from_chunk(self.get_first_chunk(), None)
        return self._first_chunk_summary

    def get_sample(self) -> Chunk:
        """Return all rows, or about `SAMPLE_ROW_COUNT` of them. All local sources of the same data give one sample."""
        if self._sample is None:
            sample = self.get_summary().sample
            assert sample is not None
            self._sample = sample.to_chunk()
            self.reader.encode_target(self._sample)  # the sample may have been drawn before the classes were known
        return self._sample

    @abstractmethod
    def draw_subsample(self) -> Source:
        """Return about `SAMPLE_ROW_COUNT` rows, stratified by row index and reweighted to the full weight sum."""

    def get_binding_chunk(self) -> Chunk:
        """Return the rows that a basis learns from: all if they are in memory, and otherwise the sample."""
        return self.get_sample()


def _skip_work(*_: Any) -> None:
    return None


def combine_pairwise[T](values: Iterable[T], combine: Callable[[T, T], T]) -> T:
    """Reduce `values` in a balanced binary tree, so that rounding errors grow with the logarithm of their count."""
    stack: list[T] = []
    for count, value in enumerate(values, 1):
        stack.append(value)
        trailing_zero_count = (count & -count).bit_length() - 1  # each completes one subtree
        for _ in range(trailing_zero_count):
            stack[-2:] = [combine(*stack[-2:])]
    while len(stack) > 1:
        stack[-2:] = [combine(*stack[-2:])]
    return stack[0]
