"""Monotonicity and convexity of a spline, as linear inequalities on its coefficients."""

from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy.special import comb
lazy from scipy.interpolate import BSpline

from ..checks import check_choice

# The order of the derivative that each shape constrains, and its sign.
_SHAPES = {"increasing": (1, 1), "decreasing": (1, -1), "convex": (2, 1), "concave": (2, -1)}
_SEGMENTS_PER_SPAN = 8  # reduces the slack of the Bernstein bound on a curved derivative by a factor of 64
_MIN_NORM = 1e-300  # avoids a division by 0 for a constraint that always holds


def validate_shape(shape: Any, degree: int, period: Any, extrapolate: str) -> Any:
    """Return `shape` as None, one name, or a tuple of two."""
    if shape is None:
        return None
    names = tuple(check_choice("shape", name, _SHAPES) for name in _list_names(shape))
    orders = [_SHAPES[name][0] for name in names]
    if not names or len(set(orders)) < len(orders):
        raise ValueError(f"shape must be increasing or decreasing, convex or concave, or one of each, not {shape!r}")
    if period is not None:
        raise ValueError(f"a periodic curve that is {names[0]} would be constant; omit shape or period")
    if 2 in orders and (extrapolate == "constant" or not degree):
        raise ValueError('a convex or concave spline needs a degree above 0, and extrapolate="linear" or "error"')
    return names if len(names) > 1 else names[0]


def build_shape_constraints(knots: Array, degree: int, shape: Any) -> Array:
    """Return A, (constraints, size) with rows of norm 1, such that A @ coef ≥ 0 is sufficient for the shape."""
    derivatives = [_SHAPES[name] for name in _list_names(shape)]
    matrix = np.vstack([sign * _compute_derivative_bounds(knots, degree, order) for order, sign in derivatives])
    if not len(matrix):
        return np.zeros((1, matrix.shape[1]))
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), _MIN_NORM)


def _list_names(shape: Any) -> list[Any]:
    return list(shape) if isinstance(shape, list | tuple) else [shape]


def _compute_derivative_bounds(knots: Array, degree: int, order: int) -> Array:
    """Return the (bounds, size) map from a spline's coefficients to the Bernstein coefficients of its derivative.

    On each segment of a span, the derivative is a polynomial that lies between its smallest and largest Bernstein
    coefficient (the convex hull property).
    """
    size = len(knots) - degree - 1
    knots = (knots - knots[degree]) / (knots[size] - knots[degree])
    breakpoints = knots[degree : size + 1]
    if not np.diff(breakpoints).all():
        raise ValueError("a spline with a shape needs distinct knots")
    splines = BSpline(knots, np.eye(size), degree)
    derivative_degree = degree - order
    if derivative_degree < 0:  # constrain the jumps of the highest derivative that exists
        return np.diff(splines((breakpoints[1:] + breakpoints[:-1]) / 2, degree), axis=0)

    segments_per_span = _SEGMENTS_PER_SPAN if derivative_degree > 1 else 1
    segment_count = segments_per_span * (len(breakpoints) - 1)
    edges = np.interp(np.arange(segment_count + 1) / segments_per_span, np.arange(len(breakpoints)), breakpoints)
    # Interpolate at derivative_degree + 1 nodes of each segment.
    powers = np.arange(derivative_degree + 1)
    nodes = (powers + 0.5) / (derivative_degree + 1)
    u = nodes[:, None]
    bernstein_matrix = comb(derivative_degree, powers) * u**powers * (1 - u) ** (derivative_degree - powers)
    values = splines(edges[:-1, None] + np.diff(edges)[:, None] * nodes, order)
    coefficients = np.linalg.solve(bernstein_matrix, values)  # (segments, derivative_degree + 1, size)
    if derivative_degree == 0:
        return coefficients[:, 0]
    # Where segments meet, the coefficient is a mean of its neighbours, or a repeat, and so is redundant.
    interior = coefficients[:, 1 : max(derivative_degree, 2)].reshape(-1, size)
    return np.vstack([coefficients[0, :1], interior, coefficients[-1, -1:]])
