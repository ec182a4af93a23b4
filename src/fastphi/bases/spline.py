"""B-splines, penalised as in Eilers and Marx (1996), "Flexible smoothing with B-splines and penalties"."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_choice, check_integer
from ..kernels import formulas
from ..kernels.runtime.records import LANES
from ..sources import Source
from ..sources.chunk import Interval
from ..sources.times import SECONDS_PER_DAY, UTC, compute_utc_offsets, is_date
from .arguments import parse_length, parse_points, widen_interval
from .base import AtomicBasis, ColumnSelector
from .knots import compute_automatic_knots, compute_quantile_knots
from .lowered import LoweredFactor, LoweringOptions, Roughness, Tabulation
from .shapes import build_shape_constraints, validate_shape

_CYCLE_NAMES = {1: "daily", 7: "weekly", 365.24: "yearly", 365.25: "yearly"}  # by their period in days
_PERIOD_RTOL = 1e-9  # allows for rounding in the user's knots
_MAX_TABULATED_DEGREE = 7  # the degree of a lookup table's polynomials
_EQUAL_SPAN_RTOL = 1e-13  # a table's cells coincide with spans that are equal to within this
# The cubic formulas divide by span widths, which must neither overflow nor underflow.
_MIN_SPAN_WIDTH = 1e-290
_MAX_SPAN_WIDTH = 1e290
_MAX_LOG10_WIDTH_RATIO = 3  # of adjacent spans; beyond it, a spline computed as 1 minus the others loses digits
# Within these limits, the position in a span can be computed from x alone to 14 digits.
_MAX_UNIFORM_SPAN_COUNT = 64
_UNIFORM_KNOT_ATOL = 2e-14  # in spans


class _SizeDescriptor:
    """Stores the argument `size`, the feature count for each column, and returns the total, as `Basis.size` does."""

    def __get__(self, spline: Any, owner: type) -> int:
        if spline is None:
            raise AttributeError("size")  # so that the dataclass field has no default
        return int(vars(spline)["size"] * max(1, len(spline.keys)))

    def __set__(self, spline: Any, size: int) -> None:
        vars(spline)["size"] = size


@dataclass(frozen=True, eq=False, repr=False)
class BSpline(AtomicBasis):
    """B-splines that sum to 1.

    Parameters
    ----------
    size : int
        The number of splines for each column.
    degree : int
    knots : {"auto", "uniform", "quantile"} or array
        "auto" is uniform on an evenly spread column or a period, and otherwise adapts to the data. An array holds the
        size − degree + 1 breakpoints (size + 1 over one period), or SciPy's full vector of size + degree + 1.
    period : float or timedelta, optional
        On times with a zone, it follows that zone's local time.
    extrapolate : {"linear", "constant", "error"}
        The behaviour outside the knots.
    on : name, position or list, optional
        The columns; by default all.
    shape : {"increasing", "decreasing", "convex", "concave"} or a pair, optional
        A constraint that the fitted curve satisfies everywhere.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.BSpline(3, degree=1).bind([0, 1, 2]), [0.5], intercept=False)
    array([[0.5, 0.5, 0. ]])
    """

    size: _SizeDescriptor = _SizeDescriptor()
    degree: int = 3
    knots: Any = "auto"
    period: Any = None
    extrapolate: str = "linear"
    on: ColumnSelector = None
    shape: Any = None
    sums_to_one = True
    is_local = True

    def validate_arguments(self) -> dict[str, Any]:
        degree = check_integer("degree", self.degree, 0)
        self.store(
            degree=degree,
            size=check_integer("size", self._size_per_column, degree + 1),
            period=None if self.period is None else parse_length("period", self.period),
            extrapolate=check_choice("extrapolate", self.extrapolate, ("linear", "constant", "error")),
            shape=validate_shape(self.shape, degree, self.period, self.extrapolate),
        )
        if isinstance(self.knots, str):
            return {"knots": check_choice("knots", self.knots, ("auto", "uniform", "quantile"))}
        return {"knots": self._validate_knot_array()}

    def _validate_knot_array(self) -> Array:
        knots = parse_points("knots", self.knots)
        breakpoint_count = self._span_count + 1
        full_count = self._size_per_column + self.degree + 1
        is_full_vector = not self.period and knots.shape == (full_count,)
        if knots.shape != (breakpoint_count,) and not is_full_vector:
            alternative = "" if self.period else f", or a full vector of {full_count}"
            raise ValueError(
                f"knots has shape {knots.shape}, but this spline needs {breakpoint_count} breakpoints{alternative}"
            )
        low, high = self.replace(knots=knots)._get_breakpoints()[[0, -1]]
        if (np.diff(knots) < 0).any() or low == high:
            raise ValueError("knots must be in increasing order, and span more than a point")
        if self.period and not np.isclose(high - low, self.period, rtol=_PERIOD_RTOL, atol=0):
            raise ValueError(f"knots span {high - low}, but must span one period, {self.period}")
        return knots

    @property
    def _size_per_column(self) -> int:
        size: int = vars(self)["size"]
        return size

    @property
    def _span_count(self) -> int:
        """The number of intervals between breakpoints."""
        return self._size_per_column if self.period else self._size_per_column - self.degree

    @property
    def label(self) -> str:
        """The label includes any calendar cycle, since one time column may have a trend and several cycles."""
        if self.period and self.units and is_date(self.units[0]):
            cycle_name = _CYCLE_NAMES.get(round(self.period / SECONDS_PER_DAY, 2))
            if cycle_name:
                return f"{super().label.removesuffix(')')}, {cycle_name})"
        return super().label

    @property
    def learns_from_rows(self) -> bool:
        return isinstance(self.knots, str) and (self.knots == "quantile" or (self.knots == "auto" and not self.period))

    @property
    def unlearned_parameter(self) -> str:
        return "knots" if isinstance(self.knots, str) and (self.learns_from_rows or not self.period) else ""

    def learn(self, source: Source) -> Self:
        if not isinstance(self.knots, str):
            return self
        return self.replace(knots=self._learn_knots(source) if self.unlearned_parameter else self._get_breakpoints())

    def _learn_knots(self, source: Source) -> Array:
        key = self.keys[0]
        low, high = source.get_summary().ranges[key]
        start, stop = (0, self.period) if self.period else widen_interval((low, high))
        uniform_knots = np.linspace(start, stop, self._span_count + 1)
        if not self.learns_from_rows or high == low:
            return uniform_knots
        chunk = source.get_sample() if self.knots == "auto" else source.get_binding_chunk()
        chunk = chunk.drop_missing(self.keys)
        if not chunk.row_count:
            return uniform_knots
        x = chunk.numeric_columns[key].astype(np.float64)
        if self.knots == "auto":
            sampled_fraction = source.get_sample().row_count / source.get_summary().row_count
            return compute_automatic_knots(x, chunk.sample_weight, uniform_knots, sampled_fraction)
        if self.zone != UTC:
            transitions, utc_offsets = compute_utc_offsets(self.zone)
            x += utc_offsets[transitions.searchsorted(x, "right") - 1]
        return compute_quantile_knots(x % self.period if self.period else x, chunk.sample_weight, uniform_knots)

    def count_term_features(self, column_count: int) -> int:
        return self._size_per_column

    def _get_breakpoints(self) -> Array:
        """Return the span_count + 1 knots that bound the spans."""
        if isinstance(self.knots, str):
            return np.linspace(0, self.period, self._span_count + 1)
        padding = (len(self.knots) - self._span_count - 1) // 2
        return np.asarray(self.knots[padding : len(self.knots) - padding])

    def _build_knot_vector(self) -> Array:
        """Return the breakpoints with `degree` more knots at each end: periodic, given, or at the end span's width."""
        breakpoints = self._get_breakpoints()
        if self.period:
            below = breakpoints[-self.degree - 1 : -1] - self.period
            above = breakpoints[1 : self.degree + 1] + self.period
        elif len(self.knots) > len(breakpoints):
            return np.asarray(self.knots)
        else:
            steps = np.arange(1, self.degree + 1)
            below = breakpoints[0] - (breakpoints[1] - breakpoints[0]) * steps[::-1]
            above = breakpoints[-1] + (breakpoints[-1] - breakpoints[-2]) * steps
        return np.concatenate([below, breakpoints, above])

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        """Choose the fastest formula that is accurate for these knots."""
        breakpoints = self._get_breakpoints()
        knots = self._build_knot_vector()
        low = float(breakpoints[0])
        high = float(breakpoints[-1])
        is_linear = self.extrapolate == "linear"
        is_derivative = options.derivative_column is not None
        is_plain_cubic = self.degree == 3 and not self.period and not is_derivative
        order = self.degree + 1  # the number of non-zero splines in a row
        step: tuple[Any, Any]
        if is_plain_cubic and _are_knots_uniform(knots, low, high, self._span_count):
            step = formulas.fill_uniform_cubic, (low, high, self._span_count, is_linear)
            scratch_slot_count = 0
        elif is_plain_cubic and _are_spans_well_scaled(np.diff(knots)):
            step = formulas.fill_cubic, _build_cubic_parameters(knots, is_linear)
            scratch_slot_count = LANES + 1
        else:
            last_span = breakpoints.searchsorted(high) - 1
            header = self.degree, self._size_per_column, self.period or 0, is_linear, low, high, last_span
            step = formulas.fill_bspline, np.concatenate([header, [is_derivative], knots, np.full(LANES, np.inf)])
            scratch_slot_count = 2 * order + LANES
        return LoweredFactor(
            [step],
            feature_count=self._size_per_column,
            slot_count=order,
            run_length=1 if self.period else order,  # periodic features wrap around
            scratch_slot_count=scratch_slot_count,
            limits=(low, high) if self.extrapolate == "error" and not self.period else None,
        )

    def build_shape_constraints(self) -> Array:
        """Return A, of shape (constraints, size), such that A @ coef ≥ 0 gives the curve its `shape`."""
        return build_shape_constraints(self._build_knot_vector(), self.degree, self.shape)

    def get_landmarks(self) -> Array:
        return np.zeros(0) if self.period else self._get_breakpoints()

    def get_support(self) -> list[Interval] | None:
        return None if self.period else [tuple(self._get_breakpoints()[[0, -1]])]

    def get_tabulation(self, interval: Interval) -> Tabulation | None:
        if self.zone != UTC or not 1 <= self.degree <= _MAX_TABULATED_DEGREE:
            return None
        breakpoints = self._get_breakpoints()
        span_width = (breakpoints[-1] - breakpoints[0]) / self._span_count
        if np.abs(np.diff(breakpoints) - span_width).max() > _EQUAL_SPAN_RTOL * span_width:
            return None
        return Tabulation(span_width, window=(breakpoints[0], breakpoints[-1]))

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        """Penalise plain differences of the coefficients. Divided ones would let a curve overshoot in a wide span."""
        return _build_difference_penalties(self._size_per_column, bool(self.period))


@functools.lru_cache(maxsize=4)
def _build_difference_penalties(size: int, is_periodic: bool) -> Roughness:
    """Diagonalise ‖D₂·coef‖² and ‖D₁·coef‖², where Dₖ takes k-th differences, cyclically if `is_periodic`."""
    if size == 1:
        return Roughness(directions=np.ones((1, 1)))
    # Neither penalises the constant, so fix the first coefficient at 0 to make D₁ᵀ·D₁ positive definite.
    wrapped_count = size + 2 if is_periodic else size
    coefficients = np.eye(size)[np.arange(wrapped_count) % size, 1:]
    first = np.diff(coefficients, axis=0)[: size if is_periodic else size - 1]
    second = np.diff(coefficients, 2, axis=0)
    variance_metric = (np.eye(size - 1) - 1 / size) / size  # vᵀ·metric·v is the variance of the coefficients (0, v)
    reduced = Roughness.from_matrices(second.T @ second, first.T @ first, variance_metric)
    assert reduced.second_order_penalty is not None and reduced.first_order_penalty is not None
    directions = np.zeros((size, size))
    directions[1:, 1:] = reduced.directions
    directions -= directions.mean(0)
    directions[:, 0] = 1
    return Roughness(
        second_order_penalty=np.append(0, reduced.second_order_penalty),
        first_order_penalty=np.append(0, reduced.first_order_penalty),
        directions=directions,
    )


def _are_knots_uniform(knots: Array, low: float, high: float, span_count: int) -> bool:
    """Whether `formulas.fill_uniform_cubic` is accurate for this knot vector."""
    if span_count > _MAX_UNIFORM_SPAN_COUNT or not _MIN_SPAN_WIDTH < high - low < _MAX_SPAN_WIDTH:
        return False
    positions = (knots - low) * (span_count / (high - low))
    return bool(np.abs(positions - np.arange(-3, span_count + 4)).max() <= _UNIFORM_KNOT_ATOL)


def _are_spans_well_scaled(widths: Array) -> bool:
    """Whether `formulas.fill_cubic` is accurate for spans of these widths."""
    if not (widths.min() > _MIN_SPAN_WIDTH and widths.max() < _MAX_SPAN_WIDTH):
        return False
    return bool(np.abs(np.diff(np.log10(widths))).max() < _MAX_LOG10_WIDTH_RATIO)


def _build_cubic_parameters(knots: Array, is_linear: bool) -> Array:
    """Return the parameters of `formulas.fill_cubic`.

    Four splines are non-zero on the span [t3, t4], which the knots t1 … t6 determine. The kernel needs the first at t3,
    the fourth at t4, and the Bernstein coefficients b0 … b3 of the second. These are its blossom at the span's ends
    (Ramshaw, 1989, "Blossoms are polar forms"). Each variable has one entry for each span.
    """
    t1, t2, t3, t4, t5, t6 = (knots[index : len(knots) - 7 + index] for index in range(1, 7))
    width = t4 - t3
    first = width / (t4 - t1) * (width / (t4 - t2))
    fourth = width / (t6 - t3) * (width / (t5 - t3))
    b1 = (t5 - t3) / (t5 - t2)
    b2 = (t5 - t4) / (t5 - t2)
    b0 = width / (t4 - t2) * (t3 - t1) / (t4 - t1) + (t3 - t2) / (t4 - t2) * b1
    b3 = b2 * (t5 - t4) / (t5 - t3)
    if is_linear:
        slopes_below = 3 / width[0] * np.array([-first[0], b1[0] - b0[0], first[0] + b0[0] - b1[0], 0])
        slopes_above = 3 / width[-1] * np.array([0, b3[-1] - b2[-1], b2[-1] - b3[-1] - fourth[-1], fourth[-1]])
    else:
        slopes_below = slopes_above = np.zeros(4)
    spans = np.column_stack([t3, 1 / width, first, fourth, b0, 3 * b1, 3 * b2, b3])
    return np.concatenate([[len(spans)], slopes_below, slopes_above, knots[3:-3], np.full(4, np.inf), spans.ravel()])
