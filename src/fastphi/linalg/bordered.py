"""A bordered block-diagonal Hessian, whose large category is eliminated level by level.

With the dense features ordered first, H = [[A, Bᵀ], [B, C]], where C has one small block for each level. With the
multipliers E = C⁻¹·B and the inverse Σ of the Schur complement A − Bᵀ·E,

    H⁻¹ = [[Σ, −Σ·Eᵀ], [−E·Σ, C⁻¹ + E·Σ·Eᵀ]]   and   |H| = |C|/|Σ|.

Time and memory are linear in the number of levels, since E·Σ·Eᵀ is never formed.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .block_diagonal import BlockDiagonal
from .dense import DenseCholesky, DenseHessian
from .factorization import CholeskyDecomposition, Factorization
from .grouped import GroupedHessian
from .hessian import Hessian, HessianStructure
from .pseudo_inverse import Equilibration, append_null_vector, draw_generic_vector, factorize_matrix, factorize_rows
from .qr import compute_gram_root, compute_r_factor
from .quadratic_penalty import (
    BlockDiagonalTransform,
    QuadraticPenalty,
    apply_congruence,
    multiply_by_transform,
    restrict_transform,
)

_TINY = 1e-300  # keeps the logarithm of a dropped pivot finite


class BorderedHessian(GroupedHessian):
    """H in the blocks A, B and C. Without a `structure`, the grouped features are last. A may be empty."""

    def __init__(
        self,
        dense_block: Array,
        coupling_block: Array,
        grouped_blocks: BlockDiagonal,
        structure: HessianStructure | None = None,
    ) -> None:
        self.dense_block = dense_block  # A: (dense_size, dense_size)
        self.coupling_block = coupling_block  # B: (size − dense_size, dense_size)
        self.grouped_blocks = grouped_blocks  # C
        size = sum(coupling_block.shape)
        self._structure = structure or HessianStructure.from_trailing_blocks(size, grouped_blocks.indices)

    def _with_blocks(self, dense_block: Array, coupling_block: Array, grouped_blocks: BlockDiagonal) -> BorderedHessian:
        return BorderedHessian(dense_block, coupling_block, grouped_blocks, self._structure)

    def matvec(self, operand: Array) -> Array:
        dense_rows = operand[self._structure.dense_indices]
        grouped_rows = operand[self._structure.grouped_indices]
        return self._structure.merge_rows(
            self.dense_block @ dense_rows + self.coupling_block.T @ grouped_rows,
            self.coupling_block @ dense_rows + self.grouped_blocks @ grouped_rows,
        )

    def _multiply_coupling_columns(self, positions: Array, grouped_rows: Array) -> Array:
        return self.coupling_block[:, positions].T @ grouped_rows

    def get_diagonal(self) -> Array:
        return self._structure.merge_rows(self.dense_block.diagonal(), self.grouped_blocks.get_diagonal())

    def to_dense(self) -> Array:
        return self._merge_blocks(self.coupling_block, self.grouped_blocks.to_sparse().toarray())

    def to_arrays(self) -> dict[str, Array]:
        return {"head": self.dense_block, "cross": self.coupling_block, "blocks": self.grouped_blocks.values}

    def __add__(self, other: BorderedHessian) -> BorderedHessian:
        return self._with_blocks(
            self.dense_block + other.dense_block,
            self.coupling_block + other.coupling_block,
            self.grouped_blocks + other.grouped_blocks,
        )

    def scale(self, factor: float) -> BorderedHessian:
        grouped_blocks = self.grouped_blocks.with_values(self.grouped_blocks.values * factor)
        return self._with_blocks(self.dense_block * factor, self.coupling_block * factor, grouped_blocks)

    def with_diagonal_only(self, diagonal: Array) -> BorderedHessian:
        return self._with_blocks(
            np.diag(diagonal[self._structure.dense_indices]),
            np.zeros(self.coupling_block.shape),
            BlockDiagonal.from_diagonal(diagonal[self._structure.grouped_indices], self.grouped_blocks.indices),
        )

    def transform(self, matrix: Any) -> BorderedHessian:
        dense_transform = restrict_transform(matrix, self._structure.dense_indices)
        dense_block = apply_congruence(self.dense_block, dense_transform)
        coupling_block = multiply_by_transform(self.coupling_block, dense_transform)
        grouped_transform = restrict_transform(matrix, self._structure.grouped_indices)
        if isinstance(grouped_transform, BlockDiagonalTransform) and not grouped_transform.blocks:
            return self._with_blocks(dense_block, coupling_block, self.grouped_blocks)
        grouped_blocks = BlockDiagonal.from_products(
            lambda probes: grouped_transform.T @ (self.grouped_blocks @ (grouped_transform @ probes)),
            self.grouped_blocks.indices,
        )
        return self._with_blocks(dense_block, grouped_transform.T @ coupling_block, grouped_blocks)

    def select_features(self, indices: Array, scales: Array) -> Hessian:
        """Every level that has a selected feature must have the same ones selected."""
        is_selected = np.zeros(self.size, bool)
        is_selected[indices] = True
        is_in_blocks = is_selected[self._structure.block_indices]
        block_rows = np.flatnonzero(is_in_blocks.any(1))
        levels = np.flatnonzero(is_in_blocks.any(0))
        block_indices = indices.searchsorted(self._structure.block_indices[np.ix_(block_rows, levels)])
        structure = HessianStructure(len(indices), block_indices)

        dense_positions = np.flatnonzero(is_selected[self._structure.dense_indices])
        dense_scales = scales[structure.dense_indices]
        dense_part = DenseHessian(self.dense_block).select_features(dense_positions, dense_scales)
        if not levels.size:
            return dense_part
        grouped_scales = scales[structure.grouped_indices]
        coupling_block = self.coupling_block[is_selected[self._structure.grouped_indices]].take(dense_positions, 1)
        coupling_block *= dense_scales
        coupling_block *= grouped_scales[:, None]
        block_values = self.grouped_blocks.values[np.ix_(block_rows, block_rows, levels)]
        grouped_blocks = BlockDiagonal(block_values, structure.local_block_indices).scale_features(grouped_scales)
        return BorderedHessian(dense_part.matrix, coupling_block, grouped_blocks, structure)

    def factorize(
        self, penalty: QuadraticPenalty, diagonal: Array, is_free: Array | None = None, r_factor: Array | None = None
    ) -> Factorization:
        """F = [[F_A, 0], [−E·F_A, W]], where F_A·F_Aᵀ = Σ and W·Wᵀ = C⁻¹, both with their parts of the penalty."""
        structure = self._structure
        equilibration = Equilibration.from_diagonal(diagonal, penalty, is_free)
        grouped = equilibration.restrict(structure.grouped_indices)
        blocks = self.grouped_blocks
        if penalty.strengths is not None:
            grouped_penalty = penalty.restrict(structure.grouped_indices)
            blocks += BlockDiagonal.from_products(grouped_penalty.compute_gradient, blocks.indices)
        scaled_blocks = blocks.scale_features(np.where(grouped.is_active, grouped.scales, 0))
        scaled_factor, block_null_vectors = scaled_blocks.compute_inverse_factor()
        elimination = _Elimination(scaled_factor.scale_rows(grouped.scales), self.coupling_block)

        dense_penalty = penalty.restrict(structure.dense_indices)
        dense = equilibration.restrict(structure.dense_indices)
        if r_factor is None:
            reduced = factorize_matrix(elimination.compute_schur_complement(self.dense_block), dense_penalty, dense)
        else:
            between_rows = self._compute_between_level_rows(elimination, grouped)
            reduced = factorize_rows(np.vstack([r_factor, between_rows]), dense_penalty, dense)

        factorization = replace(
            reduced,
            dense_factor=structure.merge_rows(reduced.dense_factor, -elimination.multipliers @ reduced.dense_factor),
            sparse_factor=elimination.block_factor.to_sparse(
                np.arange(self.size)[structure.grouped_indices], self.size
            ),
            null_space=structure.merge_rows(reduced.null_space, -elimination.multipliers @ reduced.null_space),
            scales=equilibration.scales,
            estimable_fraction=structure.merge_rows(reduced.estimable_fraction, scaled_factor.get_diagonal() > 0),
            condition=max(reduced.condition, (scaled_factor.values**2).sum((0, 1)).max()),
        )
        combination = np.where(grouped.is_active, draw_generic_vector(blocks.size), 0)
        null_vector = structure.merge_rows(
            np.zeros(self.dense_size), grouped.scales * (block_null_vectors @ combination)
        )
        return append_null_vector(factorization, equilibration.is_empty, null_vector)

    def decompose(self, shift: Array) -> BorderedCholesky | None:
        grouped_shift = BlockDiagonal.from_diagonal(shift[self._structure.grouped_indices], self.grouped_blocks.indices)
        block_factor, _ = (self.grouped_blocks + grouped_shift).compute_inverse_factor()
        elimination = _Elimination(block_factor, self.coupling_block)
        schur_complement = DenseHessian(elimination.compute_schur_complement(self.dense_block))
        reduced = schur_complement.decompose(shift[self._structure.dense_indices])
        return None if reduced is None else BorderedCholesky(self._structure, elimination, reduced)

    # With blocks of width 1, C holds each level's total row weight and C⁻¹·B its means of the dense features. R is then
    # the QR factor of the dense features after subtracting those means: the within transformation.

    @property
    def supports_qr(self) -> bool:
        return self.dense_size > 0 and self.grouped_blocks.width == 1

    def compute_level_means(self) -> Array:
        """Return each level's weighted means of the dense features: (level_count, dense_size)."""
        level_weights = self.grouped_blocks.get_diagonal()
        return self.coupling_block / np.where(level_weights > 0, level_weights, 1)[:, None]

    def _compute_between_level_rows(self, elimination: _Elimination, grouped: Equilibration) -> Array:
        """Return the rows to append to R, because a penalised or fixed level absorbs only part of its means.

        For a level with the total weight c and the penalty s, the row is its means times √(c·s/(c + s)), or times √c if
        the level is fixed. The result is (number of such levels, dense_size).
        """
        shrinkage = grouped.penalty_diagonal * elimination.block_factor.get_diagonal() ** 2
        row_weights = self.grouped_blocks.get_diagonal() * np.where(grouped.is_active, shrinkage, 1)
        return (np.sqrt(row_weights)[:, None] * self.compute_level_means())[row_weights > 0]

    def compute_r_factor(self) -> tuple[Array, Array]:
        within_level_gram = self.dense_block - self.coupling_block.T @ self.compute_level_means()
        return compute_gram_root(within_level_gram, self.dense_block.diagonal())

    def with_dense_block_from(self, r_factor: Array) -> BorderedHessian:
        dense_block = r_factor.T @ r_factor + self.coupling_block.T @ self.compute_level_means()
        return self._with_blocks(dense_block, self.coupling_block, self.grouped_blocks)

    def merge_r_factors(self, r_factor: Array, other: BorderedHessian, other_r_factor: Array) -> Array:
        """Each set of rows was centred on its own level means, so their differences add to the scatter.

        See Chan, Golub and LeVeque (1979), "Updating formulae and a pairwise algorithm for computing sample variances".
        """
        level_weights = self.grouped_blocks.get_diagonal()
        other_level_weights = other.grouped_blocks.get_diagonal()
        shared = np.flatnonzero(level_weights * other_level_weights)
        row_weights = 1 / (1 / level_weights[shared] + 1 / other_level_weights[shared])
        differences = (self.compute_level_means() - other.compute_level_means())[shared]
        return compute_r_factor(np.vstack([r_factor, other_r_factor, np.sqrt(row_weights)[:, None] * differences]))

    def transform_r_factor(self, r_factor: Array, matrix: Any) -> Array:
        return multiply_by_transform(r_factor, restrict_transform(matrix, self._structure.dense_indices))

    def multiply_factored(self, r_factor: Array, vector: Array) -> tuple[Array, float]:
        dense_part = vector[self._structure.dense_indices]
        within = r_factor @ dense_part  # the variation of Φ·vector within the levels
        # The mean of Φ·vector in each level.
        between = self.compute_level_means() @ dense_part + vector[self._structure.grouped_indices]
        grouped_product = self.grouped_blocks @ between
        product = self._structure.merge_rows(within @ r_factor + between @ self.coupling_block, grouped_product)
        return product, float(within @ within + between @ grouped_product)


class _Elimination:
    """Block elimination of the grouped features, given W with W·Wᵀ = C⁻¹. Both factorisations use it."""

    def __init__(self, block_factor: BlockDiagonal, coupling_block: Array) -> None:
        self.block_factor = block_factor
        self.whitened_coupling = block_factor.T @ coupling_block  # Wᵀ·B

    def compute_schur_complement(self, dense_block: Array) -> Array:
        return dense_block - self.whitened_coupling.T @ self.whitened_coupling

    @cached_property
    def multipliers(self) -> Array:
        """E = C⁻¹·B."""
        return self.block_factor @ self.whitened_coupling


class BorderedCholesky(CholeskyDecomposition):
    """`reduced` decomposes the Schur complement. The notation is that of the module's docstring."""

    def __init__(self, structure: HessianStructure, elimination: _Elimination, reduced: DenseCholesky) -> None:
        self._structure = structure
        self._elimination = elimination
        self._reduced = reduced
        inverse_pivots = np.maximum(elimination.block_factor.values.diagonal(), _TINY)
        self.log_determinant = reduced.log_determinant - 2 * float(np.log(inverse_pivots).sum())

    def solve(self, operand: Array) -> Array:
        block_factor = self._elimination.block_factor
        coupling = self._elimination.whitened_coupling
        whitened = block_factor.T @ operand[self._structure.grouped_indices]
        dense_rows = self._reduced.solve(operand[self._structure.dense_indices] - coupling.T @ whitened)
        return self._structure.merge_rows(dense_rows, block_factor @ (whitened - coupling @ dense_rows))

    def compute_traces(self, diagonals: Array) -> tuple[Array, Array]:
        """tr(V·Sᵢ·V·Sⱼ) = sᵢᵀ·(V∘V)·sⱼ, where ∘ multiplies entries, is summed over the four blocks of V."""
        dense_diagonals = diagonals[:, self._structure.dense_indices]
        grouped_diagonals = diagonals[:, self._structure.grouped_indices]
        traces, product_traces = self._reduced.compute_traces(dense_diagonals)

        multipliers = self._elimination.multipliers
        off_diagonal = multipliers @ self._reduced.inverse  # E·Σ
        mixed_traces = grouped_diagonals @ off_diagonal**2 @ dense_diagonals.T
        product_traces += mixed_traces + mixed_traces.T

        # With L = E·Σ·Eᵀ, (C⁻¹ + L)∘(C⁻¹ + L) = C⁻¹∘(C⁻¹ + 2·L) + L∘L. The first term needs only L's diagonal blocks.
        factor = self._elimination.block_factor
        inverse_blocks = np.einsum("acg,bcg->abg", factor.values, factor.values)
        low_rank_blocks = np.einsum("agj,bgj->abg", off_diagonal[factor.indices], multipliers[factor.indices])
        traces += grouped_diagonals @ factor.with_values(inverse_blocks + low_rank_blocks).get_diagonal()
        squared_blocks = factor.with_values(inverse_blocks * (inverse_blocks + 2 * low_rank_blocks))
        product_traces += grouped_diagonals @ (squared_blocks @ grouped_diagonals.T)

        # sᵢᵀ·(L∘L)·sⱼ = tr(Gᵢ·Gⱼ), with Gᵢ = Eᵀ·Sᵢ·E·Σ of the shape (dense_size, dense_size).
        nonzero = np.flatnonzero(grouped_diagonals.any(1))
        grams = {i: (multipliers.T * grouped_diagonals[i]) @ off_diagonal for i in nonzero}
        for i in nonzero:
            product_traces[i, nonzero] += [(grams[i] * grams[j].T).sum() for j in nonzero]
        return traces, product_traces

    def get_inverse_block(self, indices: Array) -> Array | None:
        positions = self._structure.locate_dense(indices)
        return None if positions is None else self._reduced.get_inverse_block(positions)
