"""The roughness penalties of one factor of a term, in coordinates that make them diagonal (docs/method.md)."""

import functools

import numpy as np
from numpy import ndarray as Array

from ..bases.arguments import widen_interval
from ..bases.lowered import Roughness
from ..bases.polynomial import Powers
from ..engine.inputs import compute_features_at
from ..engine.layout import DesignLayout
from ..engine.terms import Term, is_linear
from ..sources.chunk import Interval
from ..sources.schema import Key
from .feature_statistics import FeatureStatistics

_MIN_POINT_COUNT = 256  # of the quadrature
_POINTS_PER_FEATURE = 4  # of the quadrature; twice as many for a basis of several columns
_MAX_QUADRATURE_VALUES = 1 << 22  # points × features; it limits only the extra points that resolve narrow features
_BATCH_VALUES = 1 << 18  # points × features that are evaluated at once
_MIN_BATCH_POINTS = 64
_MULTIVARIATE_STEP = 0.01  # of a finite difference, relative to each column's range

_NORM_WEIGHT = 1e-4  # of ∫ f² in the first-order penalty, so that the intercept represents a curve's constant
# Ridges, relative to the diagonal of ∫ f′², for combinations of features that cancel over the whole range. They make
# the matrices of the generalised eigenproblem positive definite.
_FIRST_ORDER_RIDGE = 1e-9
_POWERS_FIRST_ORDER_RIDGE = 1e-13  # powers are nearly collinear, so a larger ridge would change their penalty
_NORM_RIDGE = 1e-13
_MIN_RELATIVE_DIAGONAL = 1e-12  # gives constant features a ridge too


def compute_axis_roughness(
    layout: DesignLayout,
    term_index: int,
    axis: int,
    ranges: dict[Key, Interval],
    statistics: FeatureStatistics,
    is_penalized: Array | None,
) -> Roughness:
    """Return the penalties of one factor. If its features sum to 1, all directions but the constant have mean 0.

    `is_penalized` marks the term's features. With None, a category keeps one coordinate for each level, and otherwise
    it gets contrasts with a reference level.
    """
    term = layout.terms[term_index]
    atom = term.atoms[axis]
    is_main_effect = len(term.atoms) == 1
    margin = term.definition.get_margin([axis])
    roughness = atom.compute_roughness(functools.partial(_integrate_roughness, layout, margin, ranges))
    if is_main_effect and is_linear(atom):
        return roughness._replace(directions=np.diag(1 / statistics.standard_deviations[term.features]))
    keeps_levels = atom.is_categorical and (atom.is_shrunk or is_penalized is None)
    if keeps_levels or not atom.sums_to_one:
        return roughness

    means = statistics.get_margin_means(layout, term_index, (axis,))
    directions = roughness.directions
    if directions is None:
        reference = select_reference_level(means, is_penalized if is_main_effect else None)
        directions = np.column_stack([np.ones(len(means)), np.delete(np.eye(len(means)), reference, 1)])
    centred_directions = directions[:, 1:] - means @ directions[:, 1:]
    return roughness._replace(directions=np.column_stack([directions[:, 0], centred_directions]))


def select_reference_level(frequencies: Array, is_penalized: Array | None) -> int:
    """Return the most frequent level that is not penalised, or else the most frequent."""
    if is_penalized is None:
        return int(frequencies.argmax())
    return int(np.where(is_penalized, frequencies - 1, frequencies).argmax())


def _build_stencils(keys: list[Key], ranges: dict[Key, Interval], point_count: int) -> tuple[Array, Array, float]:
    """Return the quadrature points, a finite-difference step at each, and the step's length relative to the ranges.

    The points and the steps are (point_count, columns). One column gets the midpoint rule, and several get reproducible
    random points.
    """
    lower, upper = np.array([widen_interval(ranges[key]) for key in keys]).T
    if len(keys) == 1:
        step_length = 0.5 / point_count
        unit_points = (np.arange(point_count)[:, None] + 0.5) / point_count
        directions = np.ones((point_count, 1))
    else:
        step_length = _MULTIVARIATE_STEP
        rng = np.random.default_rng(0)
        unit_points = rng.uniform(step_length, 1 - step_length, (point_count, len(keys)))
        directions = rng.uniform(-1, 1, (point_count, len(keys)))
    return lower + (upper - lower) * unit_points, (upper - lower) * step_length * directions, step_length


def _integrate_roughness(layout: DesignLayout, margin: Term, ranges: dict[Key, Interval]) -> Roughness:
    """Compute the matrices of ∫ f″², ∫ f′² and ∫ f² over the data's range by central differences, and diagonalise."""
    (atom,) = margin.atoms
    margin_layout = layout.isolate_term(margin)
    keys = list(dict.fromkeys(atom.keys))
    size = margin_layout.feature_count
    point_count = max(_MIN_POINT_COUNT, _POINTS_PER_FEATURE * size * min(len(keys), 2))
    if len(keys) == 1:
        lower, upper = widen_interval(ranges[keys[0]])
        tabulation = atom.get_tabulation((lower, upper))
        if tabulation:  # one point for every two cells of its lookup table resolves each feature
            max_count = max(point_count, _MAX_QUADRATURE_VALUES // size)
            point_count = int(np.clip((upper - lower) / tabulation.cell_width / 2, point_count, max_count))
    points, steps, step_length = _build_stencils(keys, ranges, point_count)

    second_order, first_order, norm = np.zeros((3, size, size))
    means = np.zeros(size)
    batch_size = max(_MIN_BATCH_POINTS, _BATCH_VALUES // size)
    for start in range(0, point_count, batch_size):
        x = points[start : start + batch_size]
        step = (x + steps[start : start + batch_size]) - x  # the nearest step that is exact in floating point
        left, centre, right = (
            compute_features_at(margin_layout, dict(zip(keys, (x + sign * step).T, strict=True))) for sign in (-1, 0, 1)
        )
        second_differences = left - 2 * centre + right
        derivatives = (right - left) / (2 * step_length)
        second_order += second_differences.T @ second_differences / point_count
        first_order += derivatives.T @ derivatives / point_count
        norm += centre.T @ centre / point_count
        means += centre.sum(0) / point_count

    if isinstance(atom, Powers):  # ∫ f² of powers depends on the column's origin, so it is not penalised
        ridge = _POWERS_FIRST_ORDER_RIDGE
        if margin.is_centred(0):
            norm -= np.outer(means, means)
    else:
        ridge = _FIRST_ORDER_RIDGE
        first_order += _NORM_WEIGHT * norm
    diagonal = np.maximum(first_order.diagonal(), _MIN_RELATIVE_DIAGONAL * first_order.diagonal().max() or 1.0)
    first_order.flat[:: size + 1] += ridge * diagonal
    norm.flat[:: size + 1] += _NORM_RIDGE * diagonal
    return Roughness.from_matrices(second_order, first_order, norm)
