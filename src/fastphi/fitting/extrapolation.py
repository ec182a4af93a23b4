"""Find where the data do not determine a term's curve, and where it leaves the plausible range (docs/method.md).

A point's leverage is the variance of the unpenalised curve there, relative to that of one observation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack, solve_triangular

from ..engine.grids import Axis, build_axes, compute_grid_features, format_date
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm
from ..families import Family
from ..linalg.factorization import Factorization
from ..linalg.hessian import Hessian
from ..solvers.hyperparameters.range_constraints import RangeConstraint
from .result import TrainingSummary

MAX_SUPPORTED_LEVERAGE = 1.0  # a training row's leverage is at most 1, so a point above it is extrapolated
_MAX_IDENTIFIED_LEVERAGE = 1e4  # above it, the curve's standard error is 100 times that of an observation
_MAX_SAFE_LEVERAGE_BOUND = 1e2  # a term whose `_compute_leverage_bound` is below this needs no check
_MIN_RELATIVE_DIAGONAL = 1e-12  # of a feature without rows, relative to the mean row Hessian
_JITTER = 1e-13  # added to the unit diagonal for each feature, so that Cholesky succeeds if they are collinear
_TINY = 1e-300

_MAX_CONSTRAINT_COST = 10.0  # the maximum loss of log-likelihood accepted to enforce a range beside other terms
_OBSERVED_RANGE_FACTOR = 1.1  # a curve may lie this many times as far from its mean as it does at the rows
_RANGE_RTOL = 1e-9  # a smaller violation is rounding error

# The size of one term's grid. A curve has 4 points for each feature, within these limits.
_POINTS_PER_FEATURE = 4
_MIN_CURVE_POINTS = 200
_MAX_CURVE_POINTS = 2000
_SURFACE_POINTS = 32  # on each axis
_MAX_GRID_VALUES = 1e7  # points × features; a larger grid is not checked
_MAX_GRID_OPERATIONS = 2e10  # points × features², for the leverages


class UnidentifiedRegion(NamedTuple):
    term: LayoutTerm
    description: str


class _Grid(NamedTuple):
    axes: list[Axis]
    features: Array  # (point_count, the term's size)


class _RangeViolation(NamedTuple):
    is_outside: Array  # (point_count,)
    constraint: RangeConstraint


def has_flexible_atom(term: LayoutTerm) -> bool:
    """Return whether some factor is a flexible curve, such as a spline. A polynomial is nonlinear but not flexible."""
    return not all(atom.is_parametric for atom in term.atoms)


def compute_leverages(
    layout: DesignLayout, term: LayoutTerm, hessian: Hessian, features: Array, observation_count: float
) -> Array:
    """Return w·φᵀ·H⁻¹·φ for each row φ of `features` (point_count, the term's size), where w is the mean row Hessian.

    H is the block of the term and the intercept, so collinearity with other terms adds no leverage. The result is 0 for
    the terms of a large category.
    """
    if layout.is_grouped(term):
        return np.zeros(len(features))
    indices: Array = np.arange(term.features.start, term.features.stop)
    if layout.has_intercept:
        indices = np.append(0, indices)
        features = np.column_stack([np.ones(len(features)), features])
    block = hessian.get_submatrix(indices)
    mean_row_hessian = (block[0, 0] if layout.has_intercept else block.trace()) / observation_count
    scales = 1 / np.sqrt(np.maximum(block.diagonal(), _MIN_RELATIVE_DIAGONAL * mean_row_hessian + _TINY))
    jitter = _JITTER * len(block) * np.eye(len(block))
    lower, error_code = lapack.dpotrf(block * scales * scales[:, None] + jitter, lower=True)
    if error_code:
        return np.zeros(len(features))
    with np.errstate(over="ignore"):
        whitened = solve_triangular(lower, (features * scales).T, lower=True, check_finite=False)
        return mean_row_hessian * (whitened**2).sum(0)


class ExtrapolationCheck:
    """Checks the nonlinear terms on grids over their ranges. `mask` selects terms by marking all their features."""

    def __init__(
        self, layout: DesignLayout, family: Family, summary: TrainingSummary, means: Array, mask: Array | None = None
    ) -> None:
        self._layout = layout
        self._family = family
        self._summary = summary
        self._means = means  # of the features
        self._observation_count = summary.weight_summary.observation_count
        self._terms = [
            term for term in layout.terms if not (term.definition.is_linear_or_categorical or layout.is_grouped(term))
        ]
        if mask is not None:
            self._terms = [term for term in self._terms if mask[term.features].all()]
        self._grids: dict[int, _Grid | None] = {}  # by the term's first feature

    def find_violated_constraints(self, coef: Array, hessian: Hessian, output: int) -> list[RangeConstraint]:
        """Return the violated range constraints of curves. Surfaces have none: their corners usually have no rows."""
        constraints = []
        for term in self._terms:
            numeric_columns = {key for atom in term.atoms if not atom.is_categorical for key in atom.keys}
            violation = self._find_range_violation(term, coef, hessian, output) if len(numeric_columns) == 1 else None
            if violation is not None:
                constraints.append(violation.constraint)
        return constraints

    def find_unidentified_regions(
        self, hessian: Hessian, factorization: Factorization, coefs: list[Array], has_bounded_polynomials: bool
    ) -> Iterator[UnidentifiedRegion]:
        """Yield each term's longest interval that has a very high leverage, or where an output's fit is out of range.

        `coefs` has the coefficients of each output whose range is checked. `has_bounded_polynomials` says that no
        column has far outliers, so that polynomials stay within ±1 as other features do.
        """
        diagonal = hessian.get_diagonal()
        for term in sorted(self._terms, key=has_flexible_atom, reverse=True):
            leverage_bound = self._compute_leverage_bound(term, diagonal, factorization, has_bounded_polynomials)
            is_periodic = any(atom.period for atom in term.atoms)  # such a term overshoots a step at any leverage
            if leverage_bound <= _MAX_SAFE_LEVERAGE_BOUND and not is_periodic:
                continue
            checked_coefs = coefs if has_flexible_atom(term) else []
            violations = [self._find_range_violation(term, coef, hessian, k) for k, coef in enumerate(checked_coefs)]
            masks = [violation.is_outside for violation in violations if violation is not None]
            if not (masks or leverage_bound > _MAX_IDENTIFIED_LEVERAGE):
                continue
            grid = self._get_grid(term)
            if grid is None:
                continue
            leverages = compute_leverages(self._layout, term, hessian, grid.features, self._observation_count)
            is_unidentified = np.any([leverages > _MAX_IDENTIFIED_LEVERAGE, *masks], 0)
            interval = self._describe_longest_interval(grid.axes, is_unidentified)
            if interval:
                yield UnidentifiedRegion(term, f"the data leave {term.label} undetermined where {interval}")

    def _compute_leverage_bound(
        self, term: LayoutTerm, diagonal: Array, factorization: Factorization, has_bounded_polynomials: bool
    ) -> float:
        """Bound the leverage by the condition number. That needs a nonsingular Hessian, and features within ±1."""
        if self._layout.functions or factorization.nullity or not (has_bounded_polynomials or has_flexible_atom(term)):
            return math.inf
        term_diagonal = diagonal[term.features]
        row_hessian_sum = diagonal[0] if self._layout.has_intercept else term_diagonal.sum()
        mean_row_hessian = row_hessian_sum / self._observation_count
        max_squared_norm = 1 + len(term_diagonal)
        return float(factorization.condition * mean_row_hessian * max_squared_norm / max(term_diagonal.min(), _TINY))

    def _get_grid(self, term: LayoutTerm) -> _Grid | None:
        if term.features.start not in self._grids:
            self._grids[term.features.start] = self._build_grid(term)
        return self._grids[term.features.start]

    def _build_grid(self, term: LayoutTerm) -> _Grid | None:
        """Return None for a term of more than two numeric columns, or whose grid would be too large."""
        size = len(term.positions)
        curve_points = max(_MIN_CURVE_POINTS, min(_POINTS_PER_FEATURE * size, _MAX_CURVE_POINTS))
        axes = build_axes(term.definition, self._summary.ranges, (curve_points, _SURFACE_POINTS))
        numeric_axis_count = sum(axis.levels is None for axis in axes)
        value_count = size * math.prod(len(axis.points) for axis in axes)
        if numeric_axis_count > 2 or value_count > min(_MAX_GRID_VALUES, _MAX_GRID_OPERATIONS / size):
            return None
        try:
            with np.errstate(all="ignore"):
                return _Grid(axes, compute_grid_features(self._layout, term.definition, axes))
        except ValueError:  # a Custom function need not be defined between the data's values
            return None

    def _find_range_violation(
        self, term: LayoutTerm, coef: Array, hessian: Hessian, output: int
    ) -> _RangeViolation | None:
        """Find the grid points at which η leaves the plausible range, with the other terms at their means."""
        offset = self._summary.get_mean_offset(output)
        target_range = self._summary.target_ranges[0 if self._family.has_class_target else output]
        lower, upper = np.subtract(self._family.get_plausible_range(*target_range), offset)
        term_coef = coef[term.features]
        other_means = self._means.copy()
        other_means[term.features] = 0
        baseline = other_means @ coef
        if term.sums_to_one and lower <= baseline + term_coef.min() and baseline + term_coef.max() <= upper:
            return None  # a spline lies between its extreme coefficients
        grid = self._get_grid(term)
        if grid is None:
            return None
        eta = baseline + grid.features @ term_coef
        if lower <= eta.min() and eta.max() <= upper:
            return None

        is_only_term = sum(1 for other in self._layout.terms if other.atoms) == 1
        is_supported = np.zeros(len(eta), bool)
        if offset or not is_only_term:  # either can compensate for a large curve, so its values at the rows are allowed
            leverages = compute_leverages(self._layout, term, hessian, grid.features, self._observation_count)
            is_supported = leverages <= MAX_SUPPORTED_LEVERAGE
            mean_eta = self._means @ coef
            allowed = np.append(mean_eta + _OBSERVED_RANGE_FACTOR * (eta[is_supported] - mean_eta), mean_eta)
            lower = min(lower, allowed.min())
            upper = max(upper, allowed.max())
        tolerance = _RANGE_RTOL * max(abs(lower), abs(upper))
        if not ((eta < lower - tolerance) | (eta > upper + tolerance)).any():
            return None
        max_cost = math.inf if is_only_term else _MAX_CONSTRAINT_COST
        constraint = RangeConstraint(term.features, grid.features[~is_supported], other_means, lower, upper, max_cost)
        return _RangeViolation((eta < lower) | (eta > upper), constraint)

    def _describe_longest_interval(self, axes: list[Axis], is_unidentified: Array) -> str | None:
        """Describe the longest unidentified interval of the first numeric column that has one, or return None.

        A column's value is unidentified if, for some level, the grid is unidentified at all values of the other column.
        """
        numeric_axes = [axis for axis in axes if axis.levels is None]
        is_unidentified = is_unidentified.reshape(*(len(axis.points) for axis in numeric_axes), -1)
        level_count = is_unidentified.shape[-1]
        for axis_index, axis in enumerate(numeric_axes):
            points = axis.points
            strips = np.moveaxis(is_unidentified, axis_index, 0).reshape(len(points), -1, level_count)
            is_marked = np.asarray(np.any(strips.all(1), 1))
            if not (is_marked.any() and points[-1] > points[0]):
                continue
            # Each run of marked points extends to the identified points on both sides.
            starts, stops = np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2).T
            intervals = points[np.stack([np.maximum(starts - 1, 0), np.minimum(stops, len(points) - 1)], 1)]
            bounds = intervals[np.argmax(np.diff(intervals))]
            is_date = axis.key in self._summary.date_columns
            lower, upper = map(format_date, bounds) if is_date else _format_bounds(bounds)
            return f"column {axis.key!r} is between {lower} and {upper}"
        return None


def _format_bounds(bounds: Array) -> list[str]:
    """Use at least 6 significant digits, and enough to show 3 of the bounds' difference."""
    common_digits = math.ceil(math.log10(np.abs(bounds).max() / max(np.ptp(bounds), _TINY)))
    digits = np.clip(common_digits + 3, 6, 17)
    return [f"{bound:.{digits}g}" for bound in bounds]
