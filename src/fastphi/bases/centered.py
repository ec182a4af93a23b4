"""Shifted copies of one curve: Gaussians, sigmoids and tanh."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_feature_count, check_integer, check_positive_float, is_integer
from ..kernels import formulas
from ..kernels.runtime.compiler import Routine
from ..sources import Source
from ..sources.chunk import Interval
from .arguments import parse_length, parse_points, widen_interval
from .base import AtomicBasis, ColumnSelector
from .lowered import FeatureBands, LoweredFactor, LoweringOptions, Tabulation

_EQUAL_SPACING_ATOL = 1e-13  # in widths; the windowed formula assumes equally spaced centres
_WINDOW_ALIGNMENT = 4  # `formulas.fill_gaussian_window` starts each window at a multiple of this


class Centered(AtomicBasis):
    """Features f((x − μ)/width), one for each centre μ. The class constants describe f."""

    centers: Any
    width: Any
    _formula: ClassVar[Routine]
    _derivative_coefficients: ClassVar[tuple[float, float, float, float]]  # f′(z) = (a + b·z + c·f)·f + d
    _cell_width: ClassVar[float]  # in z; a lookup table with cells of this width is exact to rounding
    _radius: ClassVar[float]  # beyond ±radius, f is within 10⁻¹⁷ of its limits
    _limits: ClassVar[tuple[float, float]]  # f(−∞) and f(+∞)

    def validate_arguments(self) -> dict[str, Any]:
        width = None if self.width is None else parse_length("width", self.width)
        if is_integer(self.centers):
            return {"centers": check_integer("centers", self.centers, 1), "width": width}
        centers = parse_points("centers", self.centers)
        if centers.ndim != 1 or not centers.size:
            raise ValueError(f"centers must be a count or a 1-D array that is not empty, not {self.centers!r}")
        if self._explicit_width is None and not np.ptp(centers):
            raise ValueError("centers has only one distinct value, so there is no default width; give a width")
        return {"centers": centers, "width": width}

    @property
    def _explicit_width(self) -> Any:
        return self.width

    def _resolve_width(self) -> float:
        """Return the explicit width, or else the mean spacing of the centres."""
        return float(self._explicit_width or np.ptp(self.centers) / (self.centers.size - 1))

    @property
    def unlearned_parameter(self) -> str:
        return "centres" if isinstance(self.centers, int) else ""

    def learn(self, source: Source) -> Self:
        if not self.unlearned_parameter:
            return self.replace(width=self._resolve_width())
        check_feature_count(self.centers)
        low, high = widen_interval(source.get_summary().ranges[self.keys[0]])
        if self.centers == 1:
            return self.replace(centers=np.array([(low + high) / 2]), width=self._explicit_width or (high - low) / 2)
        return self.replace(centers=np.linspace(low, high, self.centers)).learn(source)

    def count_term_features(self, column_count: int) -> int:
        return self.centers if isinstance(self.centers, int) else len(self.centers)

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        inverse_width = 1 / self._resolve_width()
        steps = [(self._formula, np.concatenate([[inverse_width], self.centers]))]
        if options.derivative_column is not None:
            a, b, c, d = (inverse_width * value for value in self._derivative_coefficients)
            header = [options.input_slots[0], a, b * inverse_width, c, d]
            steps.append((formulas.fill_derivatives, np.concatenate([header, self.centers])))
        return LoweredFactor(steps, self.centers.size, self.centers.size)

    def get_landmarks(self) -> Array:
        return np.sort(self.centers)

    def get_support(self) -> list[Interval]:
        margin = self._resolve_width() / 2
        return [(self.centers.min() - margin, self.centers.max() + margin)]

    def get_tabulation(self, interval: Interval) -> Tabulation:
        width = self._resolve_width()
        radius = self._radius * width
        bands = FeatureBands(self.centers - radius, self.centers + radius, *self._limits)
        return Tabulation(self._cell_width * width, bands=bands)


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Centered):
    """exp(−(x − μ)² / (2·width²)) for each centre μ.

    Parameters
    ----------
    centers : array or int
        The centres μ, or a count to spread from the column's minimum to its maximum.
    width : float or timedelta, optional
        By default the centres' mean spacing.
    variance : float, optional
        width², as an alternative to `width`.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Gaussian([0, 1]), [0]).round(3)
    array([[1.   , 1.   , 0.607]])
    """

    centers: Any
    width: Any = None
    variance: float | None = None
    on: ColumnSelector = None
    is_local = True
    _formula = formulas.fill_gaussian
    _derivative_coefficients = (0, -1, 0, 0)
    _cell_width = 0.165
    _radius = 9.2
    _limits = (0, 0)

    def validate_arguments(self) -> dict[str, Any]:
        if self.variance is not None:
            if self.width is not None:
                raise ValueError("give either width or variance, not both")
            self.store(variance=check_positive_float("variance", self.variance))
        return super().validate_arguments()

    @property
    def _explicit_width(self) -> Any:
        return self.width if self.variance is None else math.sqrt(self.variance)

    def learn(self, source: Source) -> Self:
        return super().learn(source).replace(variance=None)

    @property
    def window_size(self) -> int:
        """The window size, which is 0 unless the centres are equally spaced and a window holds at most half."""
        center_count = len(self.centers)
        first, last = self.centers[[0, -1]]
        if center_count < 2 or last <= first:
            return 0
        width = self._resolve_width()
        if np.abs(self.centers - np.linspace(first, last, center_count)).max() > _EQUAL_SPACING_ATOL * width:
            return 0
        nonzero_count = 2 * self._radius * width * (center_count - 1) / (last - first)
        window_size = _WINDOW_ALIGNMENT * math.ceil((nonzero_count + _WINDOW_ALIGNMENT) / _WINDOW_ALIGNMENT)
        return window_size if 2 * window_size <= center_count else 0

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        window_size = self.window_size if options.is_truncated else 0
        if not window_size:
            return super().lower(options)
        center_count = len(self.centers)
        width = self._resolve_width()
        spacing = np.ptp(self.centers) / (center_count - 1)
        radius_in_spacings = self._radius * width / spacing
        parameters = 1 / width, self.centers[0], spacing, center_count, window_size, radius_in_spacings
        steps = [(formulas.fill_gaussian_window, parameters)]
        return LoweredFactor(steps, center_count, window_size, run_length=window_size, scratch_slot_count=1)


@dataclass(frozen=True, eq=False, repr=False)
class Sigmoid(Centered):
    """1 / (1 + exp(−(x − μ)/width)) for each centre μ.

    Parameters
    ----------
    centers : array or int
        The centres μ, or a count to spread from the column's minimum to its maximum.
    width : float or timedelta, optional
        By default the centres' mean spacing.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Sigmoid([0, 1]), [0]).round(3)
    array([[1.   , 0.5  , 0.269]])
    """

    centers: Any
    width: Any = None
    on: ColumnSelector = None
    _formula = formulas.fill_sigmoid
    _derivative_coefficients = (1, 0, -1, 0)
    _cell_width = 0.26
    _radius = 40
    _limits = (0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class Tanh(Centered):
    """tanh((x − μ)/width) for each centre μ.

    Parameters
    ----------
    centers : array or int
        The centres μ, or a count to spread from the column's minimum to its maximum.
    width : float or timedelta, optional
        By default the centres' mean spacing.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Tanh([0, 1]), [1]).round(3)
    array([[1.   , 0.762, 0.   ]])
    """

    centers: Any
    width: Any = None
    on: ColumnSelector = None
    _formula = formulas.fill_tanh
    _derivative_coefficients = (0, 0, -1, 1)
    _cell_width = 0.12
    _radius = 20
    _limits = (-1, 1)
