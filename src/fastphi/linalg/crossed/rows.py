"""The rows of several large categories, as they are given and as the kernels read them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed import sorting
from ...kernels.runtime.internals import get_address

# Within a window of this many levels, runs are ordered by length, so that the processor predicts where each one ends.
# The window's vectors still fit in its cache.
_WINDOW_LEVEL_COUNT = 1024
_MIN_MERGED_FRACTION = 0.15  # merging takes as long as a few passes, which removing fewer rows does not save
_MERGE_SAMPLE_ROW_COUNT = 1 << 15  # on which that fraction is measured: a few windows
_MERGE_TABLE_SIZE = 1 << 14  # more than the distinct rows of almost any level
_MAX_ROW_COUNT = np.iinfo(np.int32).max  # the kernels index the sorted rows by int32
_MIN_PAIR_TABLE_SIZE = 1 << 16  # with which the count of a few thousand pairs is right to about 10


class CategoryRows(NamedTuple):
    """One category's part of n rows."""

    indices: Array  # (width, level_count): each level's features among the t grouped ones
    levels: Array  # (n,) int32: each row's level
    values: Array | None  # (n, width): the row's values of that level's features; None for width 1 and all ones

    def get_dense_values(self) -> Array:
        return np.ones((len(self.levels), 1)) if self.values is None else self.values


class RowPattern:
    """The part of a `CrossedMatrix` that does not depend on its weights. It keeps its arrays without copying them.

    `categories[0]` is the one that a `LevelSystem` eliminates. The rows are sorted when they are first needed, and only
    once for all the matrices that share the pattern.
    """

    def __init__(self, categories: Sequence[CategoryRows], sample_weight: Array | None) -> None:
        self.categories = [
            category._replace(levels=np.ascontiguousarray(category.levels, np.int32)) for category in categories
        ]
        self.sample_weight = sample_weight
        self._last_sorted: tuple[tuple[RowPattern, ...], SortedRows] | None = None
        self._last_transformed: tuple[list[bytes | None], RowPattern] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RowPattern, (self.categories, self.sample_weight)

    def add_level_weights(self, level_weights: Sequence[Array]) -> None:
        """Add `sample_weight` to each category's sums by level."""
        row_count = len(self.categories[0].levels)
        weights = np.ones(row_count) if self.sample_weight is None else np.ascontiguousarray(self.sample_weight, float)
        for category, sums in zip(self.categories, level_weights, strict=True):
            sorting.scatter_sums(weights, category.levels, sums)

    def sort_rows(self, *later_patterns: RowPattern) -> SortedRows:
        """Sort these rows together with those of `later_patterns`."""
        cached = self._last_sorted
        if cached is None or cached[0] != later_patterns:
            all_parts = zip(self.categories, *(pattern.categories for pattern in later_patterns), strict=True)
            cached = self._last_sorted = later_patterns, SortedRows([_concatenate_rows(parts) for parts in all_parts])
        return cached[1]

    def transform(self, blocks: Sequence[Array | None]) -> RowPattern:
        """Return the pattern with values @ block for each category. None stands for the identity."""
        key = [None if block is None else block.tobytes() for block in blocks]
        cached = self._last_transformed
        if cached is None or cached[0] != key:
            categories = [
                category if block is None else category._replace(values=category.get_dense_values() @ block)
                for category, block in zip(self.categories, blocks, strict=True)
            ]
            cached = self._last_transformed = key, RowPattern(categories, self.sample_weight)
        return cached[1]


class SortedRows:
    """Rows in runs of one eliminated level each. If no category has values and many rows are equal, they are merged.

    Attributes
    ----------
    positions : (given rows,)
        The sorted row of each given one.
    run_bounds, run_levels, table
        See `kernels.crossed.categories`.
    values
        For each category, (row_count, width) or None.
    eliminated_features, crossed_features
        The grouped features, in the kernels' order.
    crossed_slices
        Each crossed category's range in `crossed_features`.
    """

    def __init__(self, categories: Sequence[CategoryRows]) -> None:
        if (row_count := len(categories[0].levels)) > _MAX_ROW_COUNT:
            raise ValueError(
                f"several large categories support at most {_MAX_ROW_COUNT:,} rows, counted once for each predictor, "
                f"but there are {row_count:,}"
            )
        self.category_indices = tuple(category.indices for category in categories)
        self.is_indicator = all(category.values is None for category in categories)
        self.positions = self._sort_levels(categories[0].levels, [category.levels for category in categories[1:]])
        if self.is_indicator and len(categories) > 1 and self._has_many_equal_rows():
            self._merge_rows()
        self.values = [None if values is None else self._sort_values(values) for _, _, values in categories]
        self.eliminated_features = _flatten_indices(self.category_indices[:1])
        self.crossed_features = _flatten_indices(self.category_indices[1:])
        self.crossed_slices: list[slice] = []
        self.table = self._build_table()
        self._pair_counts: dict[tuple[tuple[int, int], int], float] = {}
        self._pair_rows: dict[tuple[tuple[int, int], int], SortedRows] = {}

    def _sort_levels(self, eliminated_levels: Array, crossed_levels: Sequence[Array]) -> Array:
        """Set the runs and the sorted levels, and return each row's position."""
        self.row_count = len(eliminated_levels)
        run_lengths = np.zeros(self.category_indices[0].shape[1], np.int64)
        sorting.count_levels(eliminated_levels, run_lengths)
        self.run_levels = _order_runs(run_lengths)
        self.run_bounds = np.cumulative_sum(run_lengths[self.run_levels], include_initial=True)
        next_positions = np.empty(len(run_lengths), np.int32)
        next_positions[self.run_levels] = self.run_bounds[:-1]
        positions = np.empty(self.row_count, np.int32)
        sorting.assign_positions(eliminated_levels, next_positions, positions)
        self._crossed_levels = np.empty((len(crossed_levels), self.row_count), np.int32)
        for levels, sorted_levels in zip(crossed_levels, self._crossed_levels, strict=True):
            sorting.scatter_codes(levels, positions, sorted_levels)
        return positions

    def _has_many_equal_rows(self) -> bool:
        """Return whether merging a copy of the middle rows removes over `_MIN_MERGED_FRACTION` of them."""
        start = max(self.row_count - _MERGE_SAMPLE_ROW_COUNT, 0) // 2
        levels = self._crossed_levels[:, start : start + _MERGE_SAMPLE_ROW_COUNT].copy()
        bounds = (self.run_bounds - start).clip(0, levels.shape[1])
        _merge_equal_rows(levels, bounds)
        return bool(bounds[-1] < (1 - _MIN_MERGED_FRACTION) * levels.shape[1])

    def _merge_rows(self) -> None:
        merged_positions = _merge_equal_rows(self._crossed_levels, self.run_bounds)
        eliminated_levels = np.repeat(self.run_levels, np.diff(self.run_bounds))
        crossed_levels = [levels[: len(eliminated_levels)] for levels in self._crossed_levels]
        sorting.map_positions(merged_positions, self._sort_levels(eliminated_levels, crossed_levels))
        sorting.map_positions(self.positions, merged_positions)

    def _sort_values(self, values: Array) -> Array:
        sorted_values = np.empty(values.shape)
        sorted_values[self.positions] = values
        return sorted_values

    def _build_table(self) -> Array:
        records = []
        first_feature = first_block_value = 0
        for category, (indices, values) in enumerate(zip(self.category_indices, self.values, strict=True)):
            width, level_count = indices.shape
            records += [level_count, width, first_feature, first_block_value]
            for array in (self.get_levels(category) if category else None, values):
                records += [0, 0] if array is None else [get_address(array), array.size]
            if category:
                self.crossed_slices.append(slice(first_feature, first_feature + indices.size))
                first_feature += indices.size
                first_block_value += indices.size * width
        return np.array(records, np.int64)

    @cached_property
    def _eliminated_levels(self) -> Array:
        return np.repeat(self.run_levels, np.diff(self.run_bounds))

    def get_levels(self, category: int) -> Array:
        """Return each sorted row's level."""
        return self._crossed_levels[category - 1] if category else self._eliminated_levels

    def sort_weights(self, parts: Sequence[Array]) -> Array:
        """Return the sorted rows' weights, from those of consecutive parts of the given rows."""
        weights = np.zeros(self.row_count)
        start = 0
        for part in parts:
            sorting.scatter_sums(np.ascontiguousarray(part, float), self.positions[start : start + len(part)], weights)
            start += len(part)
        return weights

    @cached_property
    def are_eliminated_features_first(self) -> bool:
        """Whether `eliminated_features` is 0, 1, 2, …"""
        return np.array_equal(self.eliminated_features, np.arange(len(self.eliminated_features)))

    @cached_property
    def crossed_ranks(self) -> Array:
        """The position of each of `crossed_features` in their increasing order."""
        is_crossed = np.ones(len(self.eliminated_features) + len(self.crossed_features), bool)
        is_crossed[self.eliminated_features] = False
        return np.cumsum(is_crossed, dtype=np.int64)[self.crossed_features] - 1

    @cached_property
    def intercept_columns(self) -> dict[int, int]:
        """For each category that has a column of ones, the first such column."""
        columns = {}
        for category, values in enumerate(self.values):
            if values is None:
                columns[category] = 0
                continue
            for column in np.flatnonzero((values[:1] == 1).any(0)):
                if (values[:, column] == 1).all():
                    columns.setdefault(category, int(column))
        return columns

    def estimate_pair_count(self, pair: tuple[int, int], max_row_count: int | None = None) -> float:
        """Estimate how many combinations of two categories' levels the leading rows have, by default all the rows.

        This is from the empty fraction of a hash table (Whang, Vander-Zanden and Taylor, 1990, "A linear-time
        probabilistic counting algorithm for database applications").
        """
        all_levels = [self.get_levels(category)[:max_row_count] for category in pair]
        row_count = len(all_levels[0])
        if (pair, row_count) not in self._pair_counts:
            table_size = max(_MIN_PAIR_TABLE_SIZE, 1 << (row_count // 2).bit_length())
            is_marked = np.zeros(table_size, bool)
            sorting.mark_pair_hashes(*all_levels, is_marked)
            self._pair_counts[pair, row_count] = -table_size * math.log1p(-np.count_nonzero(is_marked) / table_size)
        return self._pair_counts[pair, row_count]

    def select_pair(self, pair: tuple[int, int], weights: Array, run_stride: int) -> tuple[SortedRows, Array]:
        """Return every `run_stride`-th run as indicators of two categories alone, and those rows' merged `weights`."""
        if self.is_indicator and len(self.category_indices) == 2 and run_stride == 1:
            return self, weights
        selection: slice | Array = slice(None)
        if run_stride > 1:
            is_selected = np.arange(len(self.run_levels)) % run_stride == run_stride // 2
            selection = np.flatnonzero(np.repeat(is_selected, np.diff(self.run_bounds)))
        if (pair, run_stride) not in self._pair_rows:
            categories = [CategoryRows(self.category_indices[c][:1], self.get_levels(c)[selection], None) for c in pair]
            self._pair_rows[pair, run_stride] = SortedRows(categories)
        pair_rows = self._pair_rows[pair, run_stride]
        return pair_rows, pair_rows.sort_weights([weights[selection]])


def sum_by_code(weights: Array, codes: Array, code_count: int) -> Array:
    """Return `np.bincount(codes, weights, code_count)`, without its int64 copy of the int32 codes."""
    sums = np.zeros(code_count)
    sorting.scatter_sums(np.ascontiguousarray(weights, float), codes, sums)
    return sums


def _concatenate_rows(parts: Sequence[CategoryRows]) -> CategoryRows:
    if len(parts) == 1:
        return parts[0]
    is_indicator = all(part.values is None for part in parts)
    values = None if is_indicator else np.concatenate([part.get_dense_values() for part in parts])
    return CategoryRows(parts[0].indices, np.concatenate([part.levels for part in parts]), values)


def _flatten_indices(category_indices: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(indices.T.ravel() for indices in category_indices)])


def _merge_equal_rows(levels: Array, bounds: Array) -> Array:
    """Merge in place, and return each row's new position."""
    positions = np.empty(levels.shape[1], np.int32)
    sorting.merge_equal_rows(levels, bounds, np.full(_MERGE_TABLE_SIZE, -1, np.int32), positions)
    return positions


def _order_runs(run_lengths: Array) -> Array:
    """Return the levels in the order of (window, run length). NumPy sorts keys of up to 16 bits in linear time."""
    by_length = np.argsort(np.minimum(run_lengths, np.iinfo(np.uint8).max).astype(np.uint8), stable=True)
    windows = (by_length // _WINDOW_LEVEL_COUNT).astype(np.uint16)
    return by_length[np.argsort(windows, stable=True)].astype(np.int32)
