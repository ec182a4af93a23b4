"""Interpolate the features of a basis of one variable by a polynomial of degree 7 on each cell of a uniform grid.

In a cell, the variable is u = (x − origin)/cell_width − cell − ½, from −½ to ½. The nodes are Chebyshev's: see
Trefethen (2013), "Approximation Theory and Approximation Practice". docs/method.md gives the error bound.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..bases.lowered import FeatureBands
from ..kernels.cells import combine_polynomials, distribute_moments
from ..kernels.runtime.launch import allocate_aligned
from ..kernels.runtime.records import LANES
from ..sources.chunk import Interval
from .inputs import compute_features_at
from .layout import DesignLayout
from .terms import Term

_RTOL = 5e-14  # relative to a feature's magnitude: a few hundred roundings
# Errors scale with the features' peaks, so in the median cell some feature must reach this fraction of its peak.
_MIN_PEAK_FRACTION = 1e-2
_TINY_MAGNITUDE = 1e-300  # avoids 0/0 for a feature that is 0 on the whole grid
_SLICE_VALUES = 1 << 16  # in one slice of cells, so that it stays in the cache
_TYPICAL_SLICE_FEATURE_COUNT = 64  # about this many features of a large basis vary within a slice of cells

# Chebyshev's nodes, rounded to binary fractions so that x is exact at each; then the points at which the error peaks.
_NODES = np.round(512 * np.cos(np.pi * (np.arange(LANES) + 0.5) / LANES)) / 1024
_CHECK_POINTS = np.array([-511 / 1024, 511 / 1024, 0.0])
_POINTS = np.append(_NODES, _CHECK_POINTS)
POINTS_PER_CELL = len(_POINTS)
_NODES_TO_COEFFICIENTS = np.linalg.inv(np.vander(_NODES, increasing=True))
_NODES_TO_CHECKS = np.vander(_CHECK_POINTS, LANES, increasing=True) @ _NODES_TO_COEFFICIENTS
# Maps the values at `_POINTS` to the 8 coefficients, and then the error at each check point.
_FIT_MATRIX = np.block([[_NODES_TO_COEFFICIENTS, np.zeros((LANES, 3))], [_NODES_TO_CHECKS, -np.eye(3)]])


class CellGrid(NamedTuple):
    origin: float
    cell_width: float
    cell_count: int


class ConstantRegions(NamedTuple):
    """Feature j varies only in the cells from starts[j] to stops[j]. It is `left` before them, and `right` after."""

    starts: Array
    stops: Array
    left: float
    right: float

    @classmethod
    def from_bands(cls, bands: FeatureBands, grid: CellGrid) -> ConstantRegions:
        starts = np.floor((bands.starts - grid.origin) / grid.cell_width).clip(0, grid.cell_count)
        stops = np.ceil((bands.ends - grid.origin) / grid.cell_width).clip(0, grid.cell_count)
        return cls(starts.astype(np.intp), stops.astype(np.intp), bands.left, bands.right)


class PiecewisePolynomialTable(NamedTuple):
    """The polynomial of each feature in each cell in which it varies."""

    origin: float
    cell_width: float
    cell_count: int
    pairs: Array  # (k, 2): a cell and a feature, sorted by cell
    polynomials: Array  # (k, 8): for each pair, the coefficients of u⁰ … u⁷
    feature_magnitudes: Array  # (features,): the largest |value| of each
    constant_regions: ConstantRegions | None
    occupied_cells: Array | None = None  # the cell of each row in a sample of the rows
    covered_fraction: float = 1.0  # the estimated fraction of the rows that lie in the grid; 1 only if all do

    def combine(self, coef: Array, out: Array) -> None:
        """Add each cell's polynomial of Σⱼ coef[j]·φⱼ to `out`, of shape (cells·8,)."""
        combine_polynomials(self.pairs, self.polynomials, coef, out)
        regions = self.constant_regions
        if regions is not None and (regions.left or regions.right):
            coef_by_stop = np.bincount(regions.stops, coef, self.cell_count + 1)
            coef_by_start = np.bincount(regions.starts, coef, self.cell_count + 1)
            out[::LANES] += regions.right * coef_by_stop[:-1].cumsum()
            out[::LANES] += regions.left * coef_by_start[:0:-1].cumsum()[::-1]

    def distribute(self, moments: Array, out: Array) -> None:
        """Apply the transpose of `combine` to `moments`. The result is the row sums of `out`: (features, 8)."""
        distribute_moments(self.pairs, self.polynomials, moments, out.ravel())
        regions = self.constant_regions
        if regions is not None and (regions.left or regions.right):
            cell_totals = moments[::LANES]
            totals_before = np.append(0, cell_totals.cumsum())
            totals_from = np.append(cell_totals[::-1].cumsum()[::-1], 0)
            out[:, 0] += regions.left * totals_before[regions.starts] + regions.right * totals_from[regions.stops]

    def compute_gram(self, moments: Array) -> Array:
        """Return [1 Φ]ᵀ·W·[1 Φ] from `moments`, of shape (cells, 16): Σ w·uᵏ over the rows of each cell.

        A cell adds Cᵀ·M·C, where C has the polynomials' coefficients and M is the Hankel matrix of its moments.
        """
        feature_count = len(self.feature_magnitudes)
        hankel_matrices = moments[:, np.add.outer(np.arange(LANES), np.arange(LANES))]
        gram = np.zeros((feature_count + 1, feature_count + 1))
        gram[0, 0] = moments[:, 0].sum()
        slice_cell_count = max(8, _SLICE_VALUES // (LANES * feature_count))
        for start in range(0, self.cell_count, slice_cell_count):
            stop = min(self.cell_count, start + slice_cell_count)
            coefficients = self._build_dense_coefficients(start, stop)
            nonzero_features = np.flatnonzero(coefficients.any((0, 1)))
            coefficients = coefficients[:, :, nonzero_features]
            weighted = hankel_matrices[start:stop] @ coefficients
            indices = nonzero_features + 1
            gram[np.ix_(indices, indices)] += np.tensordot(coefficients, weighted, ((0, 1), (0, 1)))
            gram[indices, 0] += weighted[:, 0].sum(0)
        return np.tril(gram) + np.tril(gram, -1).T

    def _build_dense_coefficients(self, start: int, stop: int) -> Array:
        """Return every feature's polynomial in the cells from `start` to `stop`, with shape (cells, 8, features)."""
        coefficients = np.zeros((stop - start, LANES, len(self.feature_magnitudes)))
        regions = self.constant_regions
        if regions is not None:
            cells = np.arange(start, stop)[:, None]
            coefficients[:, 0] = np.where(cells < regions.starts, regions.left, 0.0)
            coefficients[:, 0] += np.where(cells >= regions.stops, regions.right, 0.0)
        pair_slice = slice(*self.pairs[:, 0].searchsorted([start, stop]))
        pair_cells, pair_features = self.pairs[pair_slice].T
        coefficients[pair_cells - start, :, pair_features] = self.polynomials[pair_slice]
        return coefficients


def _build_atom_layout(atom: AtomicBasis, is_centred: bool, data_range: Interval | None) -> DesignLayout:
    definition = Term((atom,), np.arange(atom.count_features(0)), (is_centred,))
    return DesignLayout([definition], None if data_range is None else {atom.keys[0]: data_range})


def _fit_polynomials(values: Array) -> tuple[Array, Array]:
    """From values at `_POINTS`, of shape (11, k), return the coefficients (k, 8) and the largest errors (k,)."""
    center_values = values[-1]
    fitted = _FIT_MATRIX @ (values - center_values)  # the differences are small, and so is their rounding error
    fitted[0] += center_values
    return fitted[:LANES].T, np.abs(fitted[LANES:]).max(0)


def interpolate_basis(
    atom: AtomicBasis, is_centred: bool, data_range: Interval | None, grid: CellGrid
) -> PiecewisePolynomialTable | None:
    """Return the table of `atom` on `grid`, or None if any feature's error exceeds `_RTOL`.

    `is_centred` and `data_range` select the atom's coordinates, as they do in its layout.
    """
    origin, cell_width, cell_count = grid
    layout = _build_atom_layout(atom, is_centred, data_range)
    feature_count = layout.feature_count
    tabulation = atom.get_tabulation((origin, origin + cell_width * cell_count))
    assert tabulation is not None
    regions = None if tabulation.bands is None else ConstantRegions.from_bands(tabulation.bands, grid)

    pairs = []
    polynomials = []
    cell_peaks = []  # only for an unbounded basis: each feature's largest magnitude in each cell
    errors = np.zeros(feature_count)
    slice_cell_count = max(1, _SLICE_VALUES // (POINTS_PER_CELL * min(feature_count, _TYPICAL_SLICE_FEATURE_COUNT)))
    for start in range(0, cell_count, slice_cell_count):
        cells = np.arange(start, min(cell_count, start + slice_cell_count))
        features = np.arange(feature_count)
        if regions is not None and cell_count > slice_cell_count:  # evaluate only the features that vary here
            features = np.flatnonzero((regions.starts <= cells[-1]) & (regions.stops > start))
            if not features.size:
                continue
            slice_atom = atom.replace(centers=atom.get_arguments()["centers"][features])
            layout = _build_atom_layout(slice_atom, is_centred, data_range)
        x = origin + cell_width * (cells + 0.5 + _POINTS[:, None])
        values = compute_features_at(layout, {atom.keys[0]: x.ravel()}).reshape(POINTS_PER_CELL, -1)
        if not tabulation.is_bounded:
            cell_peaks.append(np.abs(values).max(0).reshape(len(cells), -1))

        if regions is None:
            is_stored = values.any(0)
        else:
            is_stored = (regions.starts[features] <= cells[:, None]) & (cells[:, None] < regions.stops[features])
        stored_indices = np.flatnonzero(is_stored)  # into the flattened (cells, features)
        pair_cells = start + stored_indices // features.size
        pair_features = features[stored_indices % features.size]
        pair_polynomials, pair_errors = _fit_polynomials(values.take(stored_indices, 1))
        np.maximum.at(errors, pair_features, pair_errors)
        if tabulation.is_bounded and not errors.max() <= _RTOL:
            return None
        pairs.append(np.stack([pair_cells, pair_features], 1))
        polynomials.append(pair_polynomials)

    magnitudes = np.ones(feature_count)
    if not tabulation.is_bounded:
        peaks = np.concatenate(cell_peaks)
        magnitudes = peaks.max(0)
        if np.median((peaks / np.maximum(magnitudes, _TINY_MAGNITUDE)).max(1)) < _MIN_PEAK_FRACTION:
            return None
    if not pairs or not (errors <= _RTOL * magnitudes).all():
        return None
    all_pairs = np.concatenate(pairs, dtype=np.int32)
    all_polynomials = np.concatenate(polynomials, out=allocate_aligned((len(all_pairs), LANES)))
    return PiecewisePolynomialTable(*grid, all_pairs, all_polynomials, magnitudes, regions)
