"""A chunk: some rows of the data, in a form that the kernels can read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..kernels.runtime.internals import get_address
from .column_statistics import ColumnStatistics, scan_columns
from .factorization import find_used_codes, take_codes
from .levels import Levels, as_levels
from .schema import Key
from .values import Labels, from_codes

Interval = tuple[float, float]  # (low, high)

# Keys in `Chunk.label_columns` of the labels that are not columns of X.
CLASS_KEY = "\0y"
FOLD_KEY = "\0folds"


class ChunkStatistics(NamedTuple):
    numeric_columns: dict[Key, ColumnStatistics]
    targets: list[ColumnStatistics]
    sample_weight: ColumnStatistics | None
    offsets: list[ColumnStatistics]  # one for each column of the offset
    fingerprint: int


@dataclass
class RowLocator:
    """The location of a chunk's rows in the user's data, for error messages."""

    part: str = ""  # a file, chunk or partition
    first_row: int = 0
    row_indices: Array | None = None  # relative to `first_row`, if the rows are not consecutive

    def __call__(self, row: int) -> str:
        """Describe the chunk's row with this index."""
        row = self.first_row + int(row if self.row_indices is None else self.row_indices[row])
        return f"row {row} of {self.part}" if self.part else f"row {row}"

    def take(self, selection: Array | slice) -> RowLocator:
        if self.row_indices is not None:
            return RowLocator(self.part, self.first_row, self.row_indices[selection])
        if isinstance(selection, slice):
            return RowLocator(self.part, self.first_row + selection.start)
        return RowLocator(self.part, self.first_row, selection)


@dataclass
class Chunk:
    """Validated rows. Each array has `row_count` entries along its first axis, and may have any strides."""

    row_count: int
    numeric_columns: dict[Key, Array]
    label_columns: dict[Key, Labels] = field(default_factory=dict)
    targets: list[Array] = field(default_factory=list)  # one for each output; for class labels, their codes
    sample_weight: Array | None = None
    offset: Array | None = None  # (n,), or (n, classes) for a family with one linear predictor for each class
    units: dict[Key, str] = field(default_factory=dict)  # see times.py
    locator: RowLocator = field(default_factory=RowLocator)
    missing_masks: dict[Key, Array] = field(default_factory=dict)  # of the columns that accept missing values
    is_imputed: bool = True  # otherwise missing numbers are 0, since the fill values are not learned yet
    is_untyped: bool = False  # see `Reader.is_untyped`
    has_frequency_weights: bool = False  # otherwise `sample_weight` holds precisions
    has_fingerprint: bool = False
    position: int | None = None  # the index of its first row in the source, if the fingerprint covers row order
    is_reused: bool = False  # every pass receives this same object, so it is worth filling `cache`
    bounds: dict[Key, Interval] | None = None  # of the numeric columns, if they are known without a scan
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"cache": {}}  # the cache holds memory addresses

    @property
    def offset_columns(self) -> list[Array]:
        if self.offset is None:
            return []
        return [self.offset] if self.offset.ndim == 1 else list(self.offset.T)

    @cached_property
    def statistics(self) -> ChunkStatistics:
        """The range and weighted sum of each numeric array, and the fingerprint, from one scan."""
        offsets = self.offset_columns
        # Class codes count as 0, so that the result is the same before and after the classes are known.
        targets = [np.broadcast_to(0.0, self.row_count)] if CLASS_KEY in self.label_columns else self.targets
        arrays = [*offsets, *targets, *self.numeric_columns.values()]
        if self.has_fingerprint:
            arrays += self._list_fingerprint_arrays()
        results, fingerprint = scan_columns(self.sample_weight, arrays, self.row_count, self.has_fingerprint)
        weight_statistics = None if self.sample_weight is None else results.pop(0)
        target_start = len(offsets)
        target_stop = target_start + len(targets)
        return ChunkStatistics(
            dict(zip(self.numeric_columns, results[target_stop:], strict=False)),
            results[target_start:target_stop],
            weight_statistics,
            results[:target_start],
            fingerprint,
        )

    def _list_fingerprint_arrays(self) -> list[Array]:
        """Return numeric arrays that represent the labels and the row order."""
        arrays = []
        for codes, levels, _ in self.label_columns.values():
            # A level's code differs between chunks, but its hash does not. The code −1 selects the hash of None.
            arrays.append(take_codes(as_levels(levels).fingerprints, codes))
        if self.position is not None:
            arrays.append(np.arange(self.position, self.position + self.row_count))
        return arrays

    def reset_statistics(self) -> None:
        """Discard the cached statistics after a change to the arrays."""
        vars(self).pop("statistics", None)

    @property
    def fingerprint(self) -> int:
        """A sum of the rows' hashes, which shows whether the data changed between passes."""
        return self.statistics.fingerprint if self.has_fingerprint else 0

    def take(self, selection: Array | slice) -> Chunk:
        """Return the rows that an index array or a slice selects."""
        return replace(
            self,
            row_count=len(range(self.row_count)[selection] if isinstance(selection, slice) else selection),
            numeric_columns={key: values[selection] for key, values in self.numeric_columns.items()},
            label_columns={key: labels.take(selection) for key, labels in self.label_columns.items()},
            missing_masks={key: mask[selection] for key, mask in self.missing_masks.items()},
            targets=[values[selection] for values in self.targets],
            sample_weight=None if self.sample_weight is None else self.sample_weight[selection],
            offset=None if self.offset is None else self.offset[selection],
            locator=self.locator.take(selection),
            is_reused=False,
        )

    def drop_missing(self, keys: Sequence[Key]) -> Chunk:
        """Return the rows in which no column of `keys` is missing. Only those columns and the weights are retained."""
        masks = [self.missing_masks[key] for key in keys if key in self.missing_masks]
        if not masks:
            return self
        columns = {key: self.numeric_columns[key] for key in keys}
        projection = Chunk(self.row_count, columns, sample_weight=self.sample_weight)
        return projection.take(np.flatnonzero(~np.any(masks, 0)))

    def draw_subsample(self, row_count: int) -> Chunk:
        """Draw one random row from each of `row_count` equal strata, and reweight them to the full weight sum.

        Stratified sampling is unbiased for sorted and for periodic rows.
        """
        jitter = np.random.default_rng(self.row_count).random(row_count)
        positions = (np.arange(row_count) + jitter) * (self.row_count / row_count)
        subsample = self.take(np.minimum(positions, self.row_count - 1).astype(np.intp))
        weight_statistics = None if self.sample_weight is None else self.statistics.sample_weight  # avoids a scan
        return subsample.with_weight_sum(self.row_count if weight_statistics is None else weight_statistics.total)

    def with_weight_sum(self, weight_sum: float) -> Chunk:
        """Return the same rows with precision weights that are scaled to this sum."""
        weights = np.ones(self.row_count) if self.sample_weight is None else self.sample_weight.astype(np.float64)
        return replace(self, sample_weight=weights * (weight_sum / weights.sum()), has_frequency_weights=False)

    def split(self, max_row_count: int) -> list[Chunk]:
        if max_row_count >= self.row_count:
            return [self]
        return [self.take(slice(start, start + max_row_count)) for start in range(0, self.row_count, max_row_count)]

    def find_used_levels(self, key: Key) -> Levels:
        codes, levels, _ = self.label_columns[key]
        return as_levels(levels).take(find_used_codes(codes, len(levels)))


def as_matrix(columns: Sequence[Array], row_slice: slice) -> Array:
    """Return a slice of two or more columns as a matrix. It is a view if they are columns of one array."""
    first = columns[0]
    address_steps = np.diff([get_address(column) for column in columns])
    have_same_layout = all(
        column.base is first.base and column.dtype == first.dtype and column.strides == first.strides
        for column in columns
    )
    if first.base is None or not have_same_layout or (address_steps != address_steps[0]).any():
        return np.column_stack([column[row_slice] for column in columns])
    shape = (len(first), len(columns))
    strides = (*first.strides, int(address_steps[0]))
    return np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)[row_slice]


def concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Join sampled chunks into one. Numeric arrays become float64."""
    first = chunks[0]
    incomplete_keys = {*chunk.missing_masks for chunk in chunks}
    return Chunk(
        sum(chunk.row_count for chunk in chunks),
        {key: _concatenate_arrays([chunk.numeric_columns[key] for chunk in chunks]) for key in first.numeric_columns},
        {key: _concatenate_labels([chunk.label_columns[key] for chunk in chunks]) for key in first.label_columns},
        [_concatenate_arrays(arrays) for arrays in zip(*(chunk.targets for chunk in chunks), strict=True)],
        _concatenate_arrays([chunk.sample_weight for chunk in chunks]),
        _concatenate_arrays([chunk.offset for chunk in chunks]),
        first.units,
        RowLocator("a sample of the rows"),
        {key: _concatenate_missing_masks(chunks, key) for key in incomplete_keys},
        has_frequency_weights=first.has_frequency_weights,
    )


def _concatenate_arrays(arrays: Sequence[Any]) -> Any:
    return None if arrays[0] is None else np.concatenate(arrays, dtype=np.float64)


def _concatenate_labels(parts: Sequence[Labels]) -> Labels:
    first_codes = np.cumsum([0] + [len(part.levels) for part in parts])
    codes = np.concatenate([part.codes + first_code for part, first_code in zip(parts, first_codes, strict=False)])
    labels = from_codes(codes, [*part.levels for part in parts], "X")
    return labels._replace(order=parts[0].order).with_missing_level()


def _concatenate_missing_masks(chunks: Sequence[Chunk], key: Key) -> Array:
    return np.concatenate([chunk.missing_masks.get(key, np.zeros(chunk.row_count, bool)) for chunk in chunks])
