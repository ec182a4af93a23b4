"""Choose which terms to tabulate, and on which grids, so that a pass costs the same for any number of features.

`interpolation` builds the tables, `kernels.cells` evaluates them, and docs/method.md describes the method.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
from numpy import ndarray as Array

from ..bases.lowered import FeatureBands, Tabulation
from ..kernels.runtime import records
from ..kernels.runtime.launch import allocate_aligned
from ..kernels.runtime.records import LANES
from ..sources.chunk import Chunk, Interval
from ..sources.data_summary import draw_sorted_sample
from ..sources.schema import Key
from . import costs
from .interpolation import POINTS_PER_CELL, CellGrid, PiecewisePolynomialTable, interpolate_basis
from .layout import DesignLayout
from .terms import LayoutTerm

# Limits on memory. A pair is one feature's polynomial in one cell.
_MAX_CELL_COUNT = 1 << 15  # 2 MB for each vector of coefficients
_MAX_PAIR_COUNT = 1 << 18  # 19 MB for all the terms of a model
_MAX_CACHED_PAIR_COUNT = 1 << 12  # 21 MB for all the tables in the cache

# Limits on accuracy.
_MAX_CANCELLATION = 1e3  # the largest |coef·feature|, over the curve's largest value at the rows
_MAX_ORIGIN_IN_CELLS = 2.0**48  # farther from 0, x has too few digits within a cell
_MIN_CELL_WIDTH = 1e-290  # these three keep the grid's arithmetic from overflowing or underflowing
_MAX_CELL_WIDTH = 1e290
_MAX_ABS_X = 2.0**1000

# Limits on when a table saves time.
_MIN_SAVING_NANOSECONDS = 2 * costs.TABLE
_MIN_ROWS_PER_CELL = 16  # each pass also combines every cell's polynomial
_MIN_COVERED_FRACTION = 0.5  # a row outside the grid pays for both the lookup and the formula
_CELL_OVERHEAD_FEATURES = 4  # building a cell costs about this many more features than vary in it

_ALIGNMENT_CELL_COUNT = 2  # rounding the grid's origin and end can add this many cells
_SAMPLE_ROW_COUNT = 256  # from which the covered fraction is estimated
_MAX_PARTIAL_COVERAGE = 0.999  # reported if the grid covers the sample but not every row
# How many cell widths to try, each half the last. A Custom function's first width is only a guess.
_MAX_ATTEMPTS = 2
_MAX_CUSTOM_ATTEMPTS = 8

# Chunks and partitions are read again in every pass, and mostly get the same grids.
_interpolate_basis_cached = functools.lru_cache(maxsize=64)(interpolate_basis)


def _round_cell_width(width: float) -> float:
    """Round down to three binary digits, so that the cells' boundaries and nodes are exact."""
    mantissa, exponent = math.frexp(width)
    return math.ldexp(math.floor(8 * mantissa), exponent - 3)


def _find_densest_interval(sorted_sample: Array, x_range: Interval, max_length: float) -> Interval:
    """Return `x_range` if it is within `max_length`, or else such an interval with the largest part of the sample."""
    if x_range[1] - x_range[0] <= max_length:
        return x_range
    stops = sorted_sample.searchsorted(sorted_sample + max_length, "right")
    start = int(np.argmax(stops - np.arange(len(sorted_sample))))
    low = sorted_sample[start]
    high = sorted_sample[stops[start] - 1]
    margin = min(high - low, max_length - (high - low)) / 2  # covers rows just outside the sample's range
    return max(x_range[0], low - margin), min(x_range[1], high + margin)


def _estimate_features_per_cell(bands: FeatureBands | None, feature_count: int) -> float:
    if bands is None:
        return feature_count
    mean_overlap = float((bands.ends - bands.starts).sum() / (bands.ends.max() - bands.starts.min()))
    return min(feature_count, mean_overlap + 1)


def _build_grid(tabulation: Tabulation, interval: Interval, cell_width: float) -> CellGrid | None:
    """Return cells that cover `interval`, or None if x has too few digits for them."""
    low, high = interval
    if tabulation.window:
        return CellGrid(low, cell_width, round((high - low) / cell_width))
    if abs(low) > _MAX_ORIGIN_IN_CELLS * cell_width:
        return None
    origin = math.floor(low / cell_width) * cell_width
    return CellGrid(origin, cell_width, math.floor((high - origin) / cell_width) + 1)


def _is_univariate_curve(term: LayoutTerm) -> bool:
    if len(term.atoms) != 1 or term.definition.derivative:
        return False
    (atom,) = term.atoms
    return len(atom.keys) == 1 and not (atom.is_categorical or atom.is_missing_indicator)


def build_fine_table(
    layout: DesignLayout, term: LayoutTerm, ranges: Mapping[Key, Interval], max_cell_count: int
) -> tuple[PiecewisePolynomialTable, Interval] | None:
    """Return a table over `ranges` for a packed model, and the interval that it covers; or None if there is none.

    Its cells have half the proposed width, and so 1/256 of the error.
    """
    if not _is_univariate_curve(term):
        return None
    (atom,) = term.atoms
    (key,) = atom.keys
    data_range = layout.ranges[key] if layout.ranges else None
    interval = ranges[key]
    tabulation = atom.get_tabulation(interval)
    if tabulation is not None and not tabulation.is_bounded:
        # Its errors scale with its peaks, so the table covers only the layout's range, which excludes outliers.
        if data_range is None:
            return None
        interval = data_range
        tabulation = atom.get_tabulation(interval)
    if tabulation is None or not _MIN_CELL_WIDTH < tabulation.cell_width < _MAX_CELL_WIDTH:
        return None

    if tabulation.window:
        if not tabulation.window[0] <= interval[0] <= interval[1] <= tabulation.window[1]:
            return None
        interval = tabulation.window
        cell_width = tabulation.cell_width
    else:
        cell_width = _round_cell_width(tabulation.cell_width / 2)
    features_per_cell = _estimate_features_per_cell(tabulation.bands, term.factors[0].feature_count)
    max_cell_count = min(max_cell_count, int(_MAX_PAIR_COUNT / features_per_cell))
    if not interval[1] - interval[0] <= max_cell_count * cell_width:
        return None
    grid = _build_grid(tabulation, interval, cell_width)
    if grid is None:
        return None
    with np.errstate(all="ignore"):
        table = interpolate_basis(atom, term.definition.is_centred(0), data_range, grid)
    return None if table is None else (table, (table.origin, interval[1]))


def _estimate_pass_count(chunk: Chunk) -> float:
    """Estimate the number of passes that share a table, divided by their thread count: one thread builds it."""
    if chunk.is_reused:
        return 2.0
    return 1.0 if chunk.targets else 0.3  # a streamed fit, or a prediction


def _interpolate_term(
    layout: DesignLayout, term: LayoutTerm, grid: CellGrid, use_cache: bool
) -> PiecewisePolynomialTable | None:
    (atom,) = term.atoms
    data_range = layout.ranges[atom.keys[0]] if layout.ranges else None
    interpolate = _interpolate_basis_cached if use_cache else interpolate_basis
    with np.errstate(all="ignore"):
        return interpolate(atom, term.definition.is_centred(0), data_range, grid)


def _tabulate_term(layout: DesignLayout, term: LayoutTerm, chunk: Chunk) -> PiecewisePolynomialTable | None:
    """Return a table for the rows of `chunk`, if one is accurate and saves more time than it takes to build."""
    factor = term.factors[0]
    is_custom = factor.function is not None
    if not _is_univariate_curve(term) or (is_custom and not chunk.is_reused):
        return None
    saved_nanoseconds = chunk.row_count * (term.nanoseconds - costs.TABLE_ROW) * _estimate_pass_count(chunk)
    if saved_nanoseconds < _MIN_SAVING_NANOSECONDS:
        return None
    (atom,) = term.atoms
    (key,) = atom.keys
    x_range = chunk.bounds[key] if chunk.bounds else chunk.statistics.numeric_columns[key][:2]
    tabulation = atom.get_tabulation(x_range)
    if tabulation is None or not _MIN_CELL_WIDTH < tabulation.cell_width < _MAX_CELL_WIDTH:
        return None
    if max(map(abs, x_range)) > _MAX_ABS_X:
        return None

    sorted_sample = draw_sorted_sample(chunk.numeric_columns[key], _SAMPLE_ROW_COUNT)
    features_per_cell = _estimate_features_per_cell(tabulation.bands, factor.feature_count)
    cell_nanoseconds = POINTS_PER_CELL * costs.TABLE_VALUE * (features_per_cell + _CELL_OVERHEAD_FEATURES)
    pairs_per_cell = term.slot_count + 1 if factor.run_length else features_per_cell
    limit_from_memory = min(_MAX_CELL_COUNT, _MAX_PAIR_COUNT / len(layout.terms) * 2 / pairs_per_cell)
    is_streamed_fit = bool(chunk.targets) and not chunk.is_reused
    cell_width = tabulation.cell_width if tabulation.window else _round_cell_width(tabulation.cell_width)

    for _ in range(_MAX_CUSTOM_ATTEMPTS if is_custom else _MAX_ATTEMPTS):
        saved_nanoseconds -= costs.TABLE
        limit_from_time = min(saved_nanoseconds / cell_nanoseconds, chunk.row_count / _MIN_ROWS_PER_CELL)
        max_cell_count = min(limit_from_memory, limit_from_time)
        if max_cell_count < _ALIGNMENT_CELL_COUNT + 1:
            return None
        max_length = (max_cell_count - _ALIGNMENT_CELL_COUNT) * cell_width
        low, high = tabulation.window or _find_densest_interval(sorted_sample, x_range, max_length)
        grid = _build_grid(tabulation, (low, high), cell_width)
        if grid is None or grid.cell_count > max_cell_count:
            return None
        covered_sample = sorted_sample[(sorted_sample >= grid.origin) & (sorted_sample <= high)]
        covered_fraction = len(covered_sample) / len(sorted_sample)
        build_nanoseconds = grid.cell_count * cell_nanoseconds
        if covered_fraction < _MIN_COVERED_FRACTION or build_nanoseconds > covered_fraction * saved_nanoseconds:
            return None

        use_cache = is_streamed_fit and grid.cell_count * features_per_cell <= _MAX_CACHED_PAIR_COUNT
        try:
            table = _interpolate_term(layout, term, grid, use_cache)
        except Exception:
            if is_custom:  # its function need not be defined between the data's values
                return None
            raise
        if table is not None:
            covers_all_rows = grid.origin <= x_range[0] and x_range[1] <= high
            sample_cells = np.minimum((covered_sample - grid.origin) / cell_width, grid.cell_count - 1)
            return table._replace(
                occupied_cells=sample_cells.astype(np.intp),
                covered_fraction=1.0 if covers_all_rows else min(covered_fraction, _MAX_PARTIAL_COVERAGE),
            )
        saved_nanoseconds -= build_nanoseconds
        cell_width /= 2
    return None


class LookupTables:
    """The tables of a layout's terms on one chunk.

    With tables, the kernels read and write *expanded* vectors: one entry for each feature, padded to a multiple of 8;
    then for each table a null cell and its cells, with 8 entries each.

    Attributes
    ----------
    tables
        The table of each tabulated term, by term index.
    length
        The length of an expanded vector.
    grids
        The encoded `Grid` record of every term, for a job.
    slot_count, nanoseconds
        The slots that remain in use, and the estimated cost of a row.
    """

    def __init__(self, layout: DesignLayout, tables: dict[int, PiecewisePolynomialTable]) -> None:
        self.layout = layout
        self.tables = tables
        self.length = layout.feature_count + -layout.feature_count % LANES
        self.slot_count = layout.shape.slot_count
        self.nanoseconds = layout.nanoseconds
        self._cell_slices: dict[int, slice] = {}
        grids = [records.Grid()] * len(layout.terms)
        for term_index, table in tables.items():
            term = layout.terms[term_index]
            grids[term_index] = records.Grid.from_cells(table.origin, table.cell_width, table.cell_count, self.length)
            start = self.length + LANES
            self.length = start + LANES * table.cell_count
            self._cell_slices[term_index] = slice(start, self.length)
            self.slot_count -= term.slot_count
            self.nanoseconds -= table.covered_fraction * term.nanoseconds - costs.TABLE_ROW
        self.grids = records.encode(grids)

    @classmethod
    def build(cls, layout: DesignLayout, chunk: Chunk) -> LookupTables | None:
        """Tabulate each term for which that saves time. Return None if there is none."""
        if chunk.row_count * layout.nanoseconds * _estimate_pass_count(chunk) < _MIN_SAVING_NANOSECONDS:
            return None
        tables = {}
        for term_index, term in enumerate(layout.terms):
            table = _tabulate_term(layout, term, chunk)
            if table is not None:
                tables[term_index] = table
        return cls(layout, tables) if tables else None

    def drop_term(self, term_index: int) -> LookupTables | None:
        remaining_tables = {index: table for index, table in self.tables.items() if index != term_index}
        return LookupTables(self.layout, remaining_tables) if remaining_tables else None

    def expand(self, coefs: Array) -> Array | None:
        """Expand `coefs`, of shape (r, features), to (r, length): each cell gets the polynomial of its term's curve.

        Return None if the coefficients cancel so much that they would magnify the tables' error.
        """
        vectors = allocate_aligned((len(coefs), self.length), np.zeros)
        vectors[:, : self.layout.feature_count] = coefs
        for vector in vectors:
            for term_index, table in self.tables.items():
                term_coef = vector[self.layout.terms[term_index].features]
                polynomials = vector[self._cell_slices[term_index]]
                table.combine(term_coef, polynomials)
                curve_magnitude = np.abs(polynomials[::LANES][table.occupied_cells]).max()
                if not np.abs(term_coef * table.feature_magnitudes).max() <= _MAX_CANCELLATION * curve_magnitude:
                    return None
        return vectors

    def gather(self, expanded_sums: Array) -> Array:
        """Apply the transpose of `expand`: add the cells' moments to the sums of their features."""
        feature_count = self.layout.feature_count
        partial_sums = allocate_aligned((feature_count, LANES), np.zeros)
        for term_index, table in self.tables.items():
            moments = expanded_sums[self._cell_slices[term_index]]
            table.distribute(moments, partial_sums[self.layout.terms[term_index].features])
        return np.asarray(expanded_sums[:feature_count] + partial_sums.sum(1))

    def compute_gram(self, low_moments: Array, high_moments: Array) -> Array:
        """Return the Gram matrix of a constant and the only table, from expanded sums of u⁰ … u⁷ and u⁸ … u¹⁵."""
        ((term_index, table),) = self.tables.items()
        cells = self._cell_slices[term_index]
        moments = np.hstack([low_moments[cells].reshape(-1, LANES), high_moments[cells].reshape(-1, LANES)])
        return table.compute_gram(moments)
