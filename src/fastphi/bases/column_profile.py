"""Statistics of each column over all the rows, in bounded memory, from which `Auto` chooses its main effects."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.columns import DECLARED_CATEGORICAL
from ..sources.levels import Level, hash_levels
from ..sources.schema import Key

_MAX_DISTINCT_VALUES = 32  # exceeds the size of every initial spline, so a higher count changes no choice
_PREFIX_ROW_COUNT = 1024  # enough to find that many values in a continuous column, which then needs no full scan
_MAX_COUNTED_LEVELS = 1 << 18  # about 30 MB for a column of identifiers


class LevelCounts(NamedTuple):
    """Exact row counts of the levels whose hash is a multiple of `stride`.

    This is distinct sampling: `stride` is the smallest power of 2 that leaves at most `_MAX_COUNTED_LEVELS` levels, so
    the result does not depend on the order of the rows or on their division into chunks.
    """

    counts: Counter[Level]
    row_count: int  # of all rows that have a level, including the levels that `counts` omits
    stride: int

    @classmethod
    def from_counts(cls, counts: Counter[Level], row_count: int, stride: int = 1) -> LevelCounts:
        if stride > 1:
            hashed_levels = zip(counts, hash_levels(counts), strict=True)
            counts = Counter({level: counts[level] for level, level_hash in hashed_levels if level_hash % stride == 0})
        if len(counts) > _MAX_COUNTED_LEVELS:
            return cls.from_counts(counts, row_count, 2 * stride)
        return cls(counts, row_count, stride)

    @property
    def level_count(self) -> int:
        """The number of distinct levels; an estimate if `stride` is above 1."""
        return len(self.counts) * self.stride

    def merge(self, other: LevelCounts) -> LevelCounts:
        stride = max(self.stride, other.stride)
        return LevelCounts.from_counts(self.counts + other.counts, self.row_count + other.row_count, stride)


class ColumnProfile(NamedTuple):
    """The non-missing values of one column. It has numbers or levels, unless its type differs between chunks."""

    distinct_values: Array  # sorted; all of them if there are fewer than `_MAX_DISTINCT_VALUES`
    levels: LevelCounts
    is_boolean: bool
    is_declared_categorical: bool

    @classmethod
    def from_chunk(cls, chunk: Chunk, key: Key) -> ColumnProfile:
        counts = count_levels(chunk, key) if chunk.label_columns[key].levels != [None] else Counter()
        del counts[None]
        return cls(
            _find_distinct_values(chunk.drop_missing([key]).numeric_columns[key]),
            LevelCounts.from_counts(counts, counts.total()),
            chunk.numeric_columns[key].dtype == bool,
            chunk.label_columns[key].order == DECLARED_CATEGORICAL,
        )

    def merge(self, other: ColumnProfile) -> ColumnProfile:
        return ColumnProfile(
            np.union1d(self.distinct_values, other.distinct_values)[:_MAX_DISTINCT_VALUES],
            self.levels.merge(other.levels),
            self.is_boolean and other.is_boolean,
            self.is_declared_categorical or other.is_declared_categorical,
        )


def profile_columns(source: Source) -> dict[Key, ColumnProfile]:
    """Profile the columns in one pass of an untyped reader. As the first pass, it also builds the source's summary."""
    return source.reduce(_profile_chunk, _merge_profiles, is_io_bound=False)


def get_frequencies(chunk: Chunk) -> Array | None:
    """Return the number of observations that each row stands for; None if it is 1 for all."""
    return chunk.sample_weight if chunk.has_frequency_weights else None


def count_levels(chunk: Chunk, key: Key) -> Counter[Level]:
    """Return the number of observations of each level that occurs."""
    codes, levels, _ = chunk.label_columns[key]
    counts = np.bincount(codes, get_frequencies(chunk)).astype(np.int64)
    return Counter({level: count for level, count in zip(levels, counts.tolist(), strict=False) if count})


def _profile_chunk(chunk: Chunk) -> dict[Key, ColumnProfile]:
    return {key: ColumnProfile.from_chunk(chunk, key) for key in chunk.numeric_columns}


def _merge_profiles(left: dict[Key, ColumnProfile], right: dict[Key, ColumnProfile]) -> dict[Key, ColumnProfile]:
    return {key: profile.merge(right[key]) for key, profile in left.items()}


def _find_distinct_values(values: Array) -> Array:
    distinct_values = np.unique(values[:_PREFIX_ROW_COUNT])
    if len(distinct_values) < _MAX_DISTINCT_VALUES:
        distinct_values = np.unique(values)
    return distinct_values[:_MAX_DISTINCT_VALUES].astype(np.float64)
