"""The linear map from the solver's coefficients to those that users see.

Solvers fit polynomials in a well-conditioned basis on the data's range, while the reported coefficients are those of
the powers of x.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..bases.lowered import SparseEntries
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm

_MAX_DENSE_FEATURES = 256  # with more, a sparse matrix is faster

type Conversion = Callable[[type], SparseEntries]  # one factor's matrix, with entries of the type float or Fraction


class Reparameterization:
    """reported coefficients = matrix·coef. Both are in the layout's order."""

    def __init__(
        self, layout: DesignLayout, get_conversion: Callable[[LayoutTerm, int], Conversion] | None = None
    ) -> None:
        """`get_conversion(term, axis)` replaces the conversion of each factor that has one."""
        self.layout = layout
        self._get_conversion = get_conversion
        # Only these terms' columns of `matrix` differ from those of the identity.
        self.terms = [term for term in layout.terms if any(factor.conversion for factor in term.factors)]

    @cached_property
    def matrix(self) -> Any:
        """Dense or sparse; None for the identity."""
        if not self.terms:
            return None
        size = self.layout.feature_count
        identity_diagonal = np.ones(size)
        for term in self.terms:
            identity_diagonal[term.features] = 0
        row_indices, column_indices, values = map(np.concatenate, zip(*self._iter_entries(float), strict=True))
        if size > _MAX_DENSE_FEATURES:
            converted = scipy.sparse.csr_array((values, (row_indices, column_indices)), shape=(size, size))
            return converted + scipy.sparse.diags_array(identity_diagonal)
        matrix = np.diag(identity_diagonal)
        matrix[row_indices, column_indices] = values
        return matrix

    @np.errstate(over="ignore", invalid="ignore")
    def to_coefficients(self, coef: Array) -> Array:
        """Convert a vector (size,) or a matrix (size, r)."""
        return self.matrix @ coef if self.terms else coef

    def to_coefficients_exactly(self, high_part: Array, low_part: Array) -> Array:
        """Convert a double-double vector in rational arithmetic, so that the result is rounded only once."""
        coef = [Fraction(high) + Fraction(low) for high, low in zip(high_part.tolist(), low_part.tolist(), strict=True)]
        result = list(coef)
        for term in self.terms:
            result[term.features] = [Fraction(0)] * len(term.positions)
        for entries in self._iter_entries(Fraction):
            for row, column, value in zip(*(array.tolist() for array in entries), strict=True):
                result[row] += value * coef[column]
        return np.array(result, np.float64)

    def from_coefficients(self, coefficients: Array) -> Array:
        if not self.terms:
            return coefficients.copy()
        # The matrix is triangular in some order, and its entries differ by many magnitudes, so pivot on the diagonal.
        matrix = scipy.sparse.csc_array(self.matrix)
        factorization = scipy.sparse.linalg.splu(matrix, diag_pivot_thresh=0, options={"SymmetricMode": True})
        return factorization.solve(coefficients)

    @np.errstate(over="ignore", invalid="ignore")
    def compute_magnitudes(self, coef_magnitudes: Array) -> Array:
        """Return |matrix|·coef_magnitudes: the size of each reported coefficient if nothing cancelled."""
        return abs(self.matrix) @ coef_magnitudes if self.terms else coef_magnitudes.copy()

    def to_user_order(self, values: Array) -> Array:
        result = np.empty(values.shape)
        result[self.layout.positions] = values
        return result

    def _iter_entries(self, number_type: type) -> Iterator[SparseEntries]:
        """Yield the entries of `matrix` in the columns of `terms`."""
        for term in self.terms:
            conversions = [self._compute_conversion(term, axis, number_type) for axis in range(len(term.factors))]
            start = term.features.start
            if len(conversions) == 1:  # a main effect: its constant row, −1, becomes the intercept's
                row_indices, column_indices, values = conversions[0]
                yield SparseEntries(np.where(row_indices < 0, 0, start + row_indices), start + column_indices, values)
                continue
            for axes, entries in _expand_product(term, conversions).items():
                atoms = tuple(term.atoms[axis] for axis in axes)
                row_start = start if atoms == term.atoms else self.layout.find_first_feature(atoms) or 0
                yield SparseEntries(row_start + entries.row_indices, start + entries.column_indices, entries.values)

    def _compute_conversion(self, term: LayoutTerm, axis: int, number_type: type) -> SparseEntries:
        factor = term.factors[axis]
        if factor.conversion is None:
            indices = np.arange(factor.feature_count)
            return SparseEntries(indices, indices, np.ones(factor.feature_count, int))
        conversion = self._get_conversion(term, axis) if self._get_conversion else factor.conversion
        return conversion(number_type)


def _expand_product(term: LayoutTerm, conversions: list[SparseEntries]) -> dict[tuple[int, ...], SparseEntries]:
    """Multiply out ⊗ (varying rows + constant row) over the factors' conversions.

    Each summand is keyed by the axes along which it varies, and its rows are those of the term that has only these.
    """
    zero_index = np.zeros(1, int)
    summands: dict[tuple[int, ...], SparseEntries] = {(): SparseEntries(zero_index, zero_index, np.ones(1, int))}
    for axis, conversion in enumerate(conversions):
        size = term.factors[axis].feature_count
        is_constant = conversion.row_indices < 0
        varying = _select_entries(conversion, ~is_constant)
        constant = _select_entries(conversion, is_constant)
        expanded = {}
        for axes, entries in summands.items():
            if varying.values.size:
                expanded[*axes, axis] = _multiply_kronecker(entries, varying, (size, size))
            if constant.values.size:
                expanded[axes] = _multiply_kronecker(entries, constant, (1, size))
        summands = expanded
    return summands


def _select_entries(entries: SparseEntries, mask: Array) -> SparseEntries:
    """Return the entries in `mask`. The constant's row, −1, becomes row 0."""
    return SparseEntries(entries.row_indices[mask].clip(0), entries.column_indices[mask], entries.values[mask])


def _multiply_kronecker(left: SparseEntries, right: SparseEntries, right_shape: tuple[int, int]) -> SparseEntries:
    row_count, column_count = right_shape
    return SparseEntries(
        np.add.outer(left.row_indices * row_count, right.row_indices).ravel(),
        np.add.outer(left.column_indices * column_count, right.column_indices).ravel(),
        np.multiply.outer(left.values, right.values).ravel(),
    )
