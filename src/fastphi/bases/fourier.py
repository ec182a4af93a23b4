"""Sines and cosines."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..checks import check_integer
from ..kernels import formulas
from ..kernels.formulas import ABSENT
from ..sources.chunk import Interval
from ..sources.times import UTC
from .arguments import parse_length
from .base import AtomicBasis, ColumnSelector, format_column_name
from .lowered import LoweredFactor, LoweringOptions, Roughness, Tabulation

_CELL_RADIANS = 0.3  # a lookup table is exact to rounding if a cell spans this phase of the highest harmonic


@dataclass(frozen=True, eq=False, repr=False)
class Fourier(AtomicBasis):
    """sin and cos of 2πkx/period, in that order, for k = 1 … harmonics.

    Parameters
    ----------
    harmonics : int
    period : float or timedelta
        On times with a zone, it follows that zone's local time.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Fourier(1, 24), [2]).round(3)
    array([[1.   , 0.5  , 0.866]])
    """

    harmonics: int
    period: Any = field()  # required, although the base class has a default
    on: ColumnSelector = None
    crosses_zero = True

    def validate_arguments(self) -> dict[str, Any]:
        return {
            "harmonics": check_integer("harmonics", self.harmonics, 1),
            "period": parse_length("period", self.period),
        }

    def count_term_features(self, column_count: int) -> int:
        return 2 * self.harmonics

    def list_feature_names(self) -> list[str]:
        name = format_column_name(self.keys[0])
        return [
            f"{function}(2pi {harmonic} {name}/{self.period:.10g})"
            for harmonic in range(1, self.harmonics + 1)
            for function in ("sin", "cos")
        ]

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        steps = [(formulas.fill_fourier, np.array([self.period, self.harmonics]))]
        if options.derivative_column is not None:
            steps.append((formulas.fill_polynomial, self._build_derivative_operations()))
        return LoweredFactor(steps, 2 * self.harmonics, 2 * self.harmonics, scratch_slot_count=2)

    def _build_derivative_operations(self) -> Array:
        """Return operations, as in recurrences.py, that replace each (sin, cos) by (ω·cos, −ω·sin)."""
        ones_slot = -1
        temporary = -2
        operations: list[Any] = [(ones_slot, 0, 0, ABSENT, 0, -1, 0)]  # 0·a·b − (−1) = 1
        for harmonic in range(1, self.harmonics + 1):
            sine = 2 * harmonic - 2
            cosine = sine + 1
            frequency = 2 * math.pi * harmonic / self.period
            scaled_copies = (temporary, sine, -frequency), (sine, cosine, frequency), (cosine, temporary, 1)
            operations += [(out, operand, ones_slot, ABSENT, scale, 0, 0) for out, operand, scale in scaled_copies]
        return np.ravel(operations)

    def get_tabulation(self, interval: Interval) -> Tabulation | None:
        return Tabulation(_CELL_RADIANS * self.period / (2 * math.pi * self.harmonics)) if self.zone == UTC else None

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        """Over one period, ∫ f″² and ∫ f′² are diagonal, and proportional to k⁴ and k² for harmonic k."""
        harmonics = np.arange(1.0, self.harmonics + 1).repeat(2)
        return Roughness(second_order_penalty=harmonics**4, first_order_penalty=harmonics**2)
