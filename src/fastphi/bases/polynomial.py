"""Linear, monomial, Hermite, Chebyshev and Legendre bases."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from ..checks import check_bool, check_integer
from ..kernels import formulas
from ..sources import Source
from ..sources.chunk import Interval
from ..sources.schema import Key
from . import recurrences
from .arguments import parse_points, widen_interval
from .base import AtomicBasis, Basis, ColumnSelector, concatenate_bases, format_column_name
from .lowered import MIN_SHRUNK_SIZE, LoweredFactor, LoweringOptions, Roughness, Tabulation
from .recurrences import AffineMap

_IDENTITY_MAP = (1.0, 0.0)
# With more columns and a higher degree than this, the feature count is slow to compute, and far above any limit.
_MAX_COUNTED_DIMENSION = 100
_HUGE_FEATURE_COUNT = 10**50
_RELATIVE_CELL_WIDTH = 0.35  # a lookup table's cell is this·range/degree², since the slope grows as degree²


def _build_unit_map(interval: Interval) -> AffineMap:
    """Return the map from the interval to [−1, 1]. Halving each end first avoids overflow."""
    low, high = widen_interval(interval)
    return 1 / (high / 2 - low / 2), interval[0] / 2 + interval[1] / 2


class Powers(AtomicBasis):
    """Products of polynomials in single columns, in scikit-learn's order."""

    degree: int
    interactions: bool
    crosses_zero = True
    is_parametric = True

    def validate_arguments(self) -> dict[str, Any]:
        return {
            "degree": check_integer("degree", self.degree, 0),
            "interactions": check_bool("interactions", self.interactions),
        }

    @property
    def is_multivariate(self) -> bool:
        return self.interactions

    def count_term_features(self, column_count: int) -> int:
        if column_count == 1:
            return self.degree
        if min(column_count, self.degree) > _MAX_COUNTED_DIMENSION:
            return _HUGE_FEATURE_COUNT
        return math.comb(column_count + self.degree, self.degree) - 1

    def list_feature_names(self) -> list[str]:
        names = [format_column_name(key) for key in self.keys]
        return [
            " ".join(self._format_power(names[column], power) for column, power in Counter(monomial).items())
            for monomial in recurrences.list_monomials(len(names), self.degree)
        ]

    def _format_power(self, name: str, power: int) -> str:
        return name if power == 1 else f"{name}^{power}"

    def _lower_recurrence(
        self, options: LoweringOptions, kind: str, maps: list[AffineMap], conversion: Any = None
    ) -> LoweredFactor:
        """Lower the operations of `recurrences.build_operations` for this `kind`.

        `maps` has an entry for each operation that reads an input. Operation k of those reads column k mod the count.
        """
        slots = options.input_slots
        column_count = len(slots)
        feature_count = self.count_term_features(column_count)
        template, input_rows, scratch_slot_count = recurrences.build_operations(kind, column_count, self.degree)
        operations = template.copy()
        for index, (row, (scale, center)) in enumerate(zip(input_rows, maps, strict=True)):
            operations[row, recurrences.FIRST_OPERAND] = slots[index % column_count] - slots[0]
            operations[row, recurrences.ALPHA] = scale
            operations[row, recurrences.BETA] = center
        if options.derivative_column is not None:
            operations, scratch_slot_count = recurrences.differentiate_operations(
                operations, input_rows[options.derivative_column :: column_count], feature_count, scratch_slot_count
            )
        steps = [(formulas.fill_polynomial, operations.ravel())]
        return LoweredFactor(
            steps, feature_count, feature_count, scratch_slot_count=scratch_slot_count, conversion=conversion
        )

    def get_tabulation(self, interval: Interval) -> Tabulation | None:
        low, high = interval
        return Tabulation((high - low) * _RELATIVE_CELL_WIDTH / self.degree**2, is_bounded=False)

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        if self.degree > 1:
            return integrate_derivatives()
        return Roughness(ridge=np.ones(len(self.keys))) if self.is_shrunk else Roughness()

    def can_represent(self, other: AtomicBasis) -> bool:
        return isinstance(other, Powers) and other.degree <= self.degree and set(other.keys) <= set(self.keys)


class Monomials(Powers):
    def lower(self, options: LoweringOptions) -> LoweredFactor:
        """Given ranges, compute Chebyshev polynomials, which span the same space and are far better conditioned.

        They include a constant, so a model without one uses the "anchored" form x·Tₖ, which is 0 at x = 0.
        """
        column_count = len(options.input_slots)
        if options.ranges is None:
            return self._lower_recurrence(options, "monomial", [_IDENTITY_MAP] * column_count)
        maps = [_build_unit_map(interval) for interval in options.ranges]
        if not options.has_constant:
            maps += [(1 / (max(-low, high) or 1.0), 0.0) for low, high in options.ranges]
        conversion = partial(recurrences.to_monomials, column_count, self.degree, maps)
        return self._lower_recurrence(options, "chebyshev" if options.has_constant else "anchored", maps, conversion)


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Monomials):
    """The columns themselves.

    Parameters
    ----------
    on : name, position or list, optional
        The columns; by default all.
    shrink : bool, optional
        Under smoothing, whether they get a ridge of learned strength, on standardised columns. By default they do
        from six columns up.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5]).coef
    array([1., 2.])
    """

    on: ColumnSelector = None
    shrink: bool | None = None
    degree = 1
    interactions = True

    def validate_arguments(self) -> dict[str, Any]:
        return {"shrink": None if self.shrink is None else check_bool("shrink", self.shrink)}

    @property
    def is_shrunk(self) -> bool:
        return len(self.keys) >= MIN_SHRUNK_SIZE if self.shrink is None else self.shrink


@dataclass(frozen=True, eq=False, repr=False)
class Polynomial(Monomials):
    """The powers x¹ … x^degree.

    Parameters
    ----------
    degree : int
        0 leaves only the intercept.
    interactions : bool
        Whether to take every product of the columns up to that total degree, in scikit-learn's order.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Polynomial(3), [2])
    array([[1., 2., 4., 8.]])
    """

    degree: int
    interactions: bool = False
    on: ColumnSelector = None


@dataclass(frozen=True, eq=False, repr=False)
class Hermite(Powers):
    """The probabilists' Hermite polynomials He₁ … He_degree of unscaled x. They are orthogonal for a standard normal x.

    Parameters
    ----------
    degree : int
        0 leaves only the intercept.
    interactions : bool
        Whether to take every product of the columns up to that total degree, in scikit-learn's order.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Hermite(3), [2])
    array([[1., 2., 3., 2.]])
    """

    degree: int
    interactions: bool = False
    on: ColumnSelector = None

    def _format_power(self, name: str, power: int) -> str:
        return f"He{power}({name})"

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        return self._lower_recurrence(options, "hermite", [_IDENTITY_MAP] * len(options.input_slots))


@dataclass(frozen=True, eq=False, repr=False)
class Orthogonal(Powers):
    """Polynomials that are orthogonal on [−1, 1], to which `domain` is mapped."""

    degree: int
    domain: Any = None
    interactions: bool = False
    on: ColumnSelector = None
    _symbol: ClassVar[str]  # in feature names
    _recurrence: ClassVar[str]

    def validate_arguments(self) -> dict[str, Any]:
        if self.domain is None:
            return super().validate_arguments()
        domain = parse_points("domain", self.domain)
        if domain.ndim not in (1, 2) or domain.shape[-1] != 2 or (np.diff(domain) <= 0).any():
            raise ValueError(
                f"domain must be (low, high) with low < high, or one pair for each column, not {self.domain!r}"
            )
        return super().validate_arguments() | {"domain": domain}

    @property
    def unlearned_parameter(self) -> str:
        return "domain" if self.domain is None else ""

    def with_columns(self, keys: Sequence[Key]) -> Basis:
        if self.domain is None or self.domain.ndim == 1:
            return super().with_columns(keys)
        if len(self.domain) != len(keys):
            raise ValueError(f"domain has shape {self.domain.shape}, but the basis is on {len(keys)} column(s)")
        if self.is_multivariate and len(keys) > 1:
            return super().with_columns(keys)
        return concatenate_bases(
            [self.replace(domain=domain, on=key) for domain, key in zip(self.domain, keys, strict=True)]
        )

    def learn(self, source: Source) -> Self:
        if not self.unlearned_parameter:
            return self
        domain = np.array([widen_interval(source.get_summary().ranges[key]) for key in self.keys])
        return self.replace(domain=domain if len(domain) > 1 else domain[0])

    def _format_power(self, name: str, power: int) -> str:
        return f"{self._symbol}{power}({name})"

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        domains = np.broadcast_to(self.domain, (len(options.input_slots), 2)).tolist()
        return self._lower_recurrence(options, self._recurrence, list(map(_build_unit_map, domains)))


class Chebyshev(Orthogonal):
    """Chebyshev polynomials of degree 1 … `degree`.

    Parameters
    ----------
    degree : int
        0 leaves only the intercept.
    domain : (low, high), or one for each column, optional
        The interval that is mapped to [−1, 1]; by default each column's range.
    interactions : bool
        Whether to take every product of the columns up to that total degree, in scikit-learn's order.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Chebyshev(2, (-1, 1)), [0.5])
    array([[ 1. ,  0.5, -0.5]])
    """

    _symbol = "T"
    _recurrence = "chebyshev"


class Legendre(Orthogonal):
    """Legendre polynomials of degree 1 … `degree`.

    Parameters
    ----------
    degree : int
        0 leaves only the intercept.
    domain : (low, high), or one for each column, optional
        The interval that is mapped to [−1, 1]; by default each column's range.
    interactions : bool
        Whether to take every product of the columns up to that total degree, in scikit-learn's order.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Legendre(2, (-1, 1)), [0.5])
    array([[ 1.   ,  0.5  , -0.125]])
    """

    _symbol = "P"
    _recurrence = "legendre"
