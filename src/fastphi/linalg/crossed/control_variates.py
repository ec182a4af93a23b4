"""Approximate inverses of A = C + S, which remove most of the noise from a sampled covariance.

If b has the covariance A and x = A⁻¹·b, then for any matrices B₁ and B₂

    A⁻¹ = cov(x − B₁·b, x − B₂·b) + (B₁ + B₂ᵀ − B₁·A·B₂ᵀ).

A control variate is a pair for which the levels' blocks of the second term are known, so only the first is sampled.
"""

from typing import Protocol

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.sampling import add_pair_variances, add_scalar_pair_variances
from .level_blocks import multiply_blockwise
from .system import LevelSystem


class ControlVariate(Protocol):
    known_blocks: list[Array]  # of B₁ + B₂ᵀ − B₁·A·B₂ᵀ: (width, width, level_count) for each category
    is_exact: bool  # whether B₁ = B₂ = A⁻¹, so that nothing is left to sample

    def multiply(self, right_sides: Array) -> tuple[Array, Array]:
        """Return B₁·right_sides and B₂·right_sides as new arrays, for a matrix (size, r)."""


class BlockControlVariate:
    """x − B₂·b is each level's mean given the other crossed levels.

    That alone is Rao–Blackwellised Monte Carlo (Sidén, Lindgren, Bolin and Villani, 2018, "Efficient covariance
    approximations for large sparse precision matrices"). B₁ also substitutes the crossed rows of B₂·b back into the
    eliminated ones. So an eliminated level i has the known term Aᵢᵢ⁻¹ + Σⱼ Tᵢⱼ·Kⱼⱼ⁻¹·Tᵢⱼᵀ, where Tᵢⱼ = Aᵢᵢ⁻¹·Aᵢⱼ and
    K is the Schur complement, and the variance of a rare neighbour j is not sampled.
    """

    def __init__(self, system: LevelSystem) -> None:
        self.is_exact = system.matrix.is_block_diagonal
        self._system = system
        self._layout = system.matrix.level_layout
        eliminated_inverses, *crossed_inverses = system.inverse_blocks
        neighbor_variances = multiply_blockwise(
            multiply_blockwise(eliminated_inverses, _sum_pair_variances(system)), eliminated_inverses
        )
        self.known_blocks = [eliminated_inverses + neighbor_variances, *crossed_inverses]

    def multiply(self, right_sides: Array) -> tuple[Array, Array]:
        if self.is_exact:
            solutions = np.empty(right_sides.shape)
            self._system.solve(right_sides, solutions)
            return solutions, solutions.copy()
        product = self._system.reduce(right_sides)
        for category, blocks in enumerate(self._system.inverse_blocks):
            product[self._layout.features[category]] = self._layout.multiply_blocks(blocks, product, category)
        substituted = product.copy()
        self._system.substitute(right_sides, substituted)
        return substituted, product


def _sum_pair_variances(system: LevelSystem) -> Array:
    """Return Σⱼ Aᵢⱼ·Kⱼⱼ⁻¹·Aᵢⱼᵀ over the crossed levels j, for each eliminated level i: (width, width, level_count)."""
    (eliminated, *crossed), weights, _ = system.matrix.get_rows()
    width, level_count = eliminated.indices.shape
    sums = np.zeros((level_count, width, width))
    for category, inverses in zip(crossed, system.inverse_blocks[1:], strict=True):
        variances = inverses.T.copy()
        if eliminated.values is None and category.values is None:
            scratch = np.zeros(len(variances))
            add_scalar_pair_variances(
                eliminated.levels, category.levels, weights, variances.ravel(), scratch, sums.ravel()
            )
            continue
        eliminated_values, values = eliminated.get_dense_values(), category.get_dense_values()
        add_pair_variances(eliminated.levels, eliminated_values, category.levels, values, weights, variances, sums)
    return sums.T
