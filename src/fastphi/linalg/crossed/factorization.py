"""The factorisation of an iterative Hessian. Its solves are iterative, and its covariance factor is built on demand.

With the notation of elimination.py and the inverse F_A·F_Aᵀ of the Schur complement, the covariance factor is

    F = [[F_A, 0, 0], [−E·F_A, Q, W]],   where C⁻¹ ≈ Q·Qᵀ + W·Wᵀ is a `LevelCovariance`.

Only the last block of columns is approximate. It is sparse, and has no covariance between levels.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..block_diagonal import sum_row_squares
from ..factorization import ACCURATE_RTOL, Factorization
from ..pseudo_inverse import Equilibration, append_null_vector
from ..quadratic_penalty import BlockDiagonalTransform, QuadraticPenalty
from .elimination import SLICE_ROW_COUNT, LevelElimination
from .level_blocks import compute_block_roots
from .level_covariance import LevelCovariance, refine_level_covariance
from .null_space import find_null_space

_MAX_SWEEP_COUNT = 20  # each sweep of block Gauss–Seidel gains about four digits


class IterativeFactorization(Factorization):
    """`penalty` must equal that of `elimination` on the grouped features."""

    is_direct = False

    def __init__(self, elimination: LevelElimination, penalty: QuadraticPenalty) -> None:
        self.elimination = elimination
        # A caller may set an earlier estimate for the same system, which saves some of the samples.
        self.level_covariance: LevelCovariance | None = None
        self._penalty = penalty
        self.row_map: BlockDiagonalTransform | None = None  # see `map_rows`
        self.reduced = elimination.factorize_dense(penalty.restrict(elimination.structure.dense_indices))
        self.scales = elimination.equilibration.scales.copy()
        self.scales[elimination.structure.dense_indices] = self.reduced.scales
        self._unmapped_scales = self.scales
        self.condition = max(self.reduced.condition, 1.0)
        self.uncertain_null_count = self.reduced.uncertain_null_count
        self.is_conditional = True

    # Members that cost at most a few passes over the rows' codes.

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def has_converged(self) -> bool:
        return self.elimination.has_converged

    def solve(self, vector: Array, rtol: float = ACCURATE_RTOL, atol: float = 0.0) -> Array:
        if self.row_map is None:
            return self._solve_unmapped(vector, rtol, atol)
        return np.asarray(self.row_map @ self._solve_unmapped(self.row_map.T @ vector, rtol, atol))

    def _solve_unmapped(self, right_side: Array, rtol: float, atol: float) -> Array:
        """Run block Gauss–Seidel in the variables x_d and y. `right_side` is a vector or a matrix."""
        elimination = self.elimination
        active = elimination.active_positions
        grouped_right_side = right_side[elimination.structure.grouped_indices]
        dense_right_side = elimination.reduce_right_side(right_side)
        dense_solution = self.reduced.solve(dense_right_side)
        dense_energy = _sum_products(dense_solution, dense_right_side)
        # A change of x_d changes y by at most this fraction of its squared energy norm.
        coupling_ratio = elimination.squared_errors @ sum_row_squares(self.reduced.dense_factor)[active]

        y = np.zeros(grouped_right_side.shape)
        previous_correction = np.zeros_like(dense_solution)
        for _ in range(_MAX_SWEEP_COUNT):
            level_right_side = np.array(grouped_right_side, float, order="C")
            level_right_side[elimination.system.matrix.crossed_features] -= (
                elimination.residuals @ dense_solution[active]
            )
            elimination.solve_levels(level_right_side, y, rtol, atol + rtol**2 * np.atleast_1d(dense_energy))
            correction = elimination.multiply_residuals_transposed(y)
            change = self.reduced.solve(previous_correction - correction)
            dense_solution = dense_solution + change
            change_energy = _sum_products(change, previous_correction - correction)
            energy = dense_energy + _sum_products(y, grouped_right_side)
            if not np.any(coupling_ratio * change_energy > atol + rtol**2 * energy):
                break
            previous_correction = correction
        else:
            elimination.has_converged = False
        return elimination.substitute(dense_solution, y)

    def map_rows(self, matrix: Any) -> Factorization:
        if self.row_map is not None or not isinstance(matrix, BlockDiagonalTransform):
            return self.materialize().map_rows(matrix)
        mapped = copy.copy(self)
        vars(mapped).pop("_explicit_parts", None)
        mapped.row_map = matrix
        mapped.scales = np.sqrt(matrix**2 @ self.scales**2)
        return mapped

    def get_factor_rows(self, features: slice) -> Array:
        """The columns are those of F_A, since these rows have no other entries."""
        positions = self.elimination.structure.locate_dense(np.arange(features.start, features.stop))
        rows = self.reduced.dense_factor[positions]
        return rows if self.row_map is None else self.row_map.get_block(features) @ rows

    def multiply_dense_factor(self, row: Array) -> Array:
        unmapped_row = row if self.row_map is None else self.row_map.T @ row
        return self.elimination.reduce_right_side(unmapped_row) @ self.reduced.dense_factor

    def compute_level_variances(self, covariance: LevelCovariance) -> Array:
        """Return the diagonal of V for the grouped features, before any `map_rows`."""
        variances = sum_row_squares(covariance.mean_factor)
        for indices, blocks in zip(self.elimination.system.matrix.category_indices, covariance.blocks, strict=True):
            variances[indices] += blocks.diagonal().T
        for row_slice, rows in self._iter_level_rows(self.reduced.dense_factor):
            variances[row_slice] += sum_row_squares(rows)
        return variances

    def _iter_level_rows(self, dense_rows: Array) -> Iterator[tuple[slice, Array]]:
        """Yield slices of the rows of −E·dense_rows."""
        multipliers = self.elimination.multipliers
        negated = -dense_rows[self.elimination.active_positions]
        for start in range(0, len(multipliers), SLICE_ROW_COUNT):
            row_slice = slice(start, start + SLICE_ROW_COUNT)
            yield row_slice, multipliers[row_slice] @ negated

    # Members that need the levels' covariance, which takes many solves.

    def materialize(self) -> Factorization:
        return self._explicit_parts[0]

    def compute_edf(self, penalty: QuadraticPenalty) -> Array:
        """`penalty` must be the one that was factorised, in any coordinates."""
        return self._explicit_parts[1].copy()

    @property
    def dense_factor(self) -> Array:  # type: ignore[override]
        return self.materialize().dense_factor

    @property
    def sparse_factor(self) -> Any:  # type: ignore[override]
        return self.materialize().sparse_factor

    @property
    def null_space(self) -> Array:  # type: ignore[override]
        return self.materialize().null_space

    @property
    def estimable_fraction(self) -> Array:  # type: ignore[override]
        return self.materialize().estimable_fraction

    @cached_property
    def _explicit_parts(self) -> tuple[Factorization, Array]:
        """The plain factorisation, and the edf."""
        factorization = self._build_explicit()
        edf = factorization.compute_edf(self._penalty)
        if self.row_map is None:
            return factorization, edf
        dense_factor = factorization.dense_factor
        for features, block in self.row_map.blocks:  # in place, since a copy can take hundreds of megabytes
            dense_factor[features] = block @ dense_factor[features]
        mapped = replace(factorization, dense_factor=dense_factor[:, :0]).map_rows(self.row_map)
        return replace(mapped, dense_factor=dense_factor), edf

    def _build_explicit(self) -> Factorization:
        elimination = self.elimination
        structure = elimination.structure
        covariance = refine_level_covariance(elimination.system, self.level_covariance)
        null_space = find_null_space(elimination.system)
        grouped_features = np.arange(structure.size)[structure.grouped_indices]
        sparse_factor = _build_sparse_factor(covariance, elimination, grouped_features)  # first, for a lower peak

        rank = self.reduced.dense_factor.shape[1]
        dense_factor = np.zeros((structure.size, rank + covariance.mean_factor.shape[1]))
        dense_factor[structure.dense_indices, :rank] = self.reduced.dense_factor
        dense_factor[structure.grouped_indices, rank:] = covariance.mean_factor
        for row_slice, rows in self._iter_level_rows(self.reduced.dense_factor):
            dense_factor[grouped_features[row_slice], :rank] = rows

        no_offset = np.zeros((len(grouped_features), self.reduced.nullity))
        factorization = replace(
            self.reduced,
            dense_factor=dense_factor,
            sparse_factor=sparse_factor,
            null_space=elimination.substitute(self.reduced.null_space, no_offset),
            scales=self._unmapped_scales,
            estimable_fraction=structure.merge_rows(self.reduced.estimable_fraction, null_space.estimable_fraction),
            condition=self.condition,
            is_conditional=True,
        )
        null_vector = structure.merge_rows(np.zeros(structure.dense_size), null_space.vector)
        return append_null_vector(
            factorization, elimination.equilibration.is_empty, _normalize(null_vector, elimination.equilibration)
        )


def _sum_products(first: Array, second: Array) -> Any:
    """Return the dot product of two vectors, or of each pair of columns of two matrices."""
    return np.einsum("i...,i...->...", first, second)


def _normalize(null_vector: Array, equilibration: Equilibration) -> Array:
    """Give the vector a largest entry of 1 in units of the scales, as tests of estimability assume."""
    return null_vector / (np.abs(null_vector / equilibration.scales).max() or 1.0)


def _build_sparse_factor(covariance: LevelCovariance, elimination: LevelElimination, grouped_features: Array) -> Any:
    """Return W as a CSR array with a row for each feature, and a column for each grouped one."""
    parts = []
    for indices, blocks in zip(elimination.system.matrix.category_indices, covariance.blocks, strict=True):
        roots = compute_block_roots(blocks)
        rows, columns = np.broadcast_arrays(grouped_features[indices][:, None], indices)
        is_nonzero = roots != 0
        parts.append((roots[is_nonzero], rows[is_nonzero], columns[is_nonzero]))
    values, row_indices, column_indices = map(np.concatenate, zip(*parts, strict=True))
    shape = (elimination.structure.size, len(grouped_features))
    return scipy.sparse.csr_array((values, (row_indices, column_indices)), shape)
