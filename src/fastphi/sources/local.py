"""Sources that this process reads: arrays, tables, memmaps and chunk functions."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.runtime.records import DTYPE_CODES
from .base import RowTask, Source, combine_pairwise
from .chunk import Chunk, RowLocator
from .data_summary import DataSummary
from .frames import Frame, as_frame, require_aligned
from .reader import RawBatch, Reader, as_matching_frame, is_data
from .sampling import SAMPLE_ROW_COUNT, RowSample

_SLICE_VALUE_COUNT = 1 << 21  # 16 MB: one chunk of an array that must be copied to be read
_MIN_SLICE_ROW_COUNT = 1024  # amortises the overhead for each column of a wide array


def is_vector(y: Any) -> bool:
    """Whether y is one output, rather than a matrix of outputs."""
    if isinstance(y, list | tuple):
        return not y or not isinstance(y[0], str | list | tuple | np.ndarray)
    return len(getattr(y, "shape", ())) < 2


def needs_slices(batch: RawBatch, drop_missing: bool) -> bool:
    """Whether X is a large array, and reading it as one chunk could copy much of it."""
    X = batch.X
    if not isinstance(X, np.ndarray) or X.size <= 2 * _SLICE_VALUE_COUNT or X.dtype.kind in "OUST":
        return False
    if isinstance(X, np.memmap | np.ma.MaskedArray) or X.dtype not in DTYPE_CODES:
        return True
    weights = batch.sample_weight
    has_zero_weight = isinstance(weights, np.ndarray) and weights.dtype.kind in "fiub" and not weights.all()
    return has_zero_weight or (drop_missing and bool(np.isnan(X.sum())))


def _get_data_arguments(batch: RawBatch) -> dict[str, Any]:
    """Return the arguments other than X that hold a value for each row."""
    return {name: value for name, value in batch._asdict().items() if name != "X" and is_data(value)}


class LocalSource(Source):
    """A source whose rows this process reads."""

    @abstractmethod
    def iter_complete_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        """Yield the non-empty batches, each with its rows of every argument."""

    def draw_subsample(self) -> Source:
        subsample = self.get_sample().with_weight_sum(self.get_summary().weight_sum)
        return MemorySource.from_chunk(subsample, self.reader)

    def map_rows(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        parts = list(itertools.starmap(task, self.iter_complete_batches()))
        if not parts:
            return np.empty((0, *row_shape), dtype)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class MemorySource(LocalSource):
    """Data that are read once, as one chunk. Arrays that the kernels can read are not copied."""

    is_in_memory = True
    has_single_chunk = True

    def __init__(self, batch: RawBatch, frame: Frame) -> None:
        super().__init__(RawBatch(frame, *batch[1:]), frame.keys, is_vector(batch.y))

    @classmethod
    def from_chunk(cls, chunk: Chunk, reader: Reader) -> MemorySource:
        source = cls(RawBatch(None), Frame.from_shape((0,)))
        source.reader = reader
        source.chunk = replace(chunk, is_reused=True, has_fingerprint=False)
        return source

    @cached_property
    def chunk(self) -> Chunk:
        chunk = self.reader.read(self.batch, RowLocator())
        if not self.batch.X.shape[0]:
            raise ValueError(f"X has shape {self.batch.X.shape}: there are no rows to fit")
        if not chunk.row_count:
            raise self.make_no_rows_error()
        chunk.is_reused = True
        return chunk

    def _discard_cached_chunks(self) -> None:
        vars(self).pop("chunk", None)

    def _encode_cached_chunks(self) -> None:
        self.reader.encode_target(self.chunk)

    def iter_chunks(self) -> Iterator[Chunk]:
        yield self.chunk

    def iter_complete_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        yield self.batch, RowLocator()

    def get_summary(self) -> DataSummary:
        if self._summary is None:
            self._store_summary(DataSummary.from_chunk(self.chunk, self.reader.target))
        assert self._summary is not None
        return self._summary

    def get_first_chunk(self) -> Chunk:
        return self.chunk

    def get_binding_chunk(self) -> Chunk:
        return self.chunk

    def get_sample(self) -> Chunk:
        if self.chunk.row_count <= SAMPLE_ROW_COUNT:
            return self.chunk
        if self._sample is None:
            self._sample, _ = RowSample.draw(self.chunk, 0, 0).parts[0]
        return self._sample


class StreamSource(LocalSource):
    """Data that are read again in every pass, one chunk at a time."""

    _started_pass: Iterator[Chunk] | None = None  # `get_first_chunk` starts a pass, and `iter_chunks` continues it

    @abstractmethod
    def iter_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        """Yield each batch of X, with its y if the stream supplies one."""

    def iter_complete_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        arguments = {name: as_frame(value, name) for name, value in _get_data_arguments(self.batch).items()}
        start = 0
        for batch, locator in self.iter_batches():
            frame = as_frame(batch.X, f"X in {locator.part}")
            stop = start + frame.shape[0]
            if stop == start:
                continue
            argument_slices = {name: argument.slice(start, stop) for name, argument in arguments.items()}
            for name, argument in arguments.items():
                require_aligned({"X": frame, name: argument_slices[name]}, within=argument)
            y = self.batch.y if batch.y is None else batch.y
            yield self.batch._replace(X=frame, y=y)._replace(**argument_slices), locator
            start = stop
        for name, argument in arguments.items():
            as_matching_frame(argument, name, (start, len(self.schema.keys)))  # raises if the row counts differ

    def _read_chunks(self) -> Iterator[Chunk]:
        bounds = self._get_trusted_bounds()
        position = 0
        for batch, locator in self.iter_complete_batches():
            if batch.y is None and self.reader.target is not None:
                raise ValueError(f"{locator.part} has no y; yield (X, y) pairs, or name a column as y")
            chunk = self.reader.read(batch, locator, bounds)
            if chunk.row_count:
                yield replace(chunk, position=position) if self.is_ordered else chunk
                position += chunk.row_count

    def _discard_cached_chunks(self) -> None:
        self._started_pass = None

    def get_first_chunk(self) -> Chunk:
        chunks = self._started_pass or self._read_chunks()
        first_chunk = next(chunks, None)
        if first_chunk is None:
            raise self.make_no_rows_error()
        # Unlike a list, an exhausted iterator releases its reference to the first chunk.
        self._started_pass = itertools.chain(iter([first_chunk]), chunks)
        return first_chunk

    def iter_chunks(self) -> Iterator[Chunk]:
        chunks = self._started_pass or self._read_chunks()
        self._started_pass = None
        summary = None
        row_count = 0
        fingerprint = 0
        for chunk in chunks:
            if self._summary is None:
                sample = RowSample.draw(chunk, row_count, row_count) if self.keeps_sample else None
                chunk_summary = DataSummary.from_chunk(chunk, self.reader.target, sample)
                summary = chunk_summary if summary is None else summary.merge(chunk_summary)
                self.reader.check_level_counts(summary.level_unions)
            row_count += chunk.row_count
            fingerprint += chunk.fingerprint
            yield chunk
        self._store_summary(summary)
        if self._summary is None:
            raise self.make_no_rows_error()
        advice = "a chunk function must return a fresh iterator over the same rows at every call"
        self._require_same_rows(row_count, fingerprint, "leave files unchanged" if self._is_stable else advice)

    def _reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return combine_pairwise(map(task, self.iter_chunks()), combine)


class SlicedSource(StreamSource):
    """A large array whose rows must be converted or filtered. Only one slice is copied at a time."""

    def __init__(self, batch: RawBatch, frame: Frame) -> None:
        for name, value in _get_data_arguments(batch).items():
            as_matching_frame(value, name, frame.shape)  # raises if the row counts differ
        super().__init__(batch._replace(X=frame), frame.keys, is_vector(batch.y))

    def iter_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        frame = self.batch.X
        slice_row_count = max(_MIN_SLICE_ROW_COUNT, _SLICE_VALUE_COUNT // len(frame.keys))
        for start in range(0, frame.shape[0], slice_row_count):
            yield RawBatch(frame.slice(start, start + slice_row_count)), RowLocator("", start)


class FunctionSource(StreamSource):
    """A function that returns a fresh iterator of X batches or (X, y) pairs at every call."""

    _is_stable = False

    def __init__(self, batch: RawBatch) -> None:
        self._function = batch.X
        batches = self._call_function()
        # An empty list or array does not show the columns, so they come from the first batch with rows.
        first = next(((item, locator) for item, locator in batches if as_frame(item.X, "X").shape[0]), None)
        if first is None:
            raise ValueError("the chunk function yielded no rows; it must return a fresh iterator at every call")
        self._started_batches: Iterator[tuple[RawBatch, RowLocator]] | None = itertools.chain(iter([first]), batches)
        first_batch, _ = first
        yields_target = first_batch.y is not None
        if yields_target and batch.y is not None:
            raise ValueError("y is given twice: omit it when the chunks are (X, y) pairs")
        y = first_batch.y if yields_target else batch.y
        super().__init__(batch._replace(X=None), as_frame(first_batch.X, "X").keys, is_vector(y))
        self.has_target = y is not None

    def _call_function(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        for index, item in enumerate(self._function()):
            if isinstance(item, tuple) and len(item) != 2:
                raise ValueError(f"chunk {index} has {len(item)} items; yield (X, y) pairs")
            batch = RawBatch(*item) if isinstance(item, tuple) else RawBatch(item)
            yield batch, RowLocator(f"chunk {index}")

    def select(self, reader: Reader, *, keep_sample: bool = False, is_ordered: bool = False) -> None:
        reader = replace(reader, computes_fingerprint=reader.target is not None or is_ordered)
        super().select(reader, keep_sample=keep_sample, is_ordered=is_ordered)

    def iter_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        batches = self._started_batches or self._call_function()
        self._started_batches = None
        return batches
