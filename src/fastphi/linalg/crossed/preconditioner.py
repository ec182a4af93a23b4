"""The preconditioner for the Schur complement K of a `LevelSystem`.

It is additive: M⁻¹ = blockdiag(K)⁻¹ + Z·(Zᵀ·K·Z)⁺·Zᵀ + Σ (approximate inverse for a pair of categories).

Z has a column for each column of each crossed category, which is 1 at every active level. Another category can absorb
such a shift, so only a penalty or a reference level resists it, and it would be an outlying small eigenvalue.

The last terms are `GraphFactor`s. They are for categories whose levels are weakly connected or nested, where the first
two terms leave many small eigenvalues. A graph with few cycles is factorised at once. Another is factorised when the
iterations have shown small eigenvalues, and have taken about as long as that will.
"""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.row_products import SCHUR
from ...kernels.crossed.vectors import apply_two_level_preconditioner, sum_over_levels
from ...kernels.runtime.launch import allocate_aligned
from .graph import GraphFactor, get_intercept_features
from .inverse_blocks import MIN_SCHUR_PIVOT
from .row_products import RowProduct, flatten_blocks, iter_batches

# A graph's density is the number of edges that eliminating its larger category leaves, for each level of the other.
_MAX_EAGER_DENSITY = 3  # up to this, a graph is factorised at once
_MAX_CROSSED_DENSITY = 20  # two crossed categories with more are far from nested, so their factor only costs time
_SAMPLED_DENSITY = 100  # a graph of the eliminated category with a multiple of this is subsampled to it
_SAMPLED_BLOCK_WEIGHT = 0.2  # of the inverse blocks beside a subsampled graph, for the edges that it lacks
_MIN_PENALTY_FRACTION = 0.02  # of a category's diagonal; such a penalty bounds the small eigenvalues without a graph
_MAX_GRAPH_RAYLEIGH_QUOTIENT = 0.2  # of a direction; with more, a graph costs more than the iterations that it saves
_EDGE_NANOSECONDS = 400.0  # to factorise a graph
# A graph may have this many edges, or this many for each feature, so that memory stays linear in the levels.
_MAX_EDGE_COUNT = 1 << 21
_MAX_EDGES_PER_FEATURE = 4


class Preconditioner:
    """M⁻¹, for vectors in the kernels' order.

    Parameters
    ----------
    product
        The product with K.
    inverse_blocks
        The inverses of K's blocks, for each crossed category.
    diagonal, extra_diagonal, is_active : (t,)
        See `GraphFactor`.
    """

    def __init__(
        self,
        product: RowProduct,
        inverse_blocks: Sequence[Array],
        diagonal: Array,
        extra_diagonal: Array,
        is_active: Array,
    ) -> None:
        self._product = product
        self._rows = rows = product.rows
        self._inverse_blocks = list(inverse_blocks)
        self._flat_inverse_blocks = flatten_blocks(inverse_blocks)
        self._diagonal, self._extra_diagonal, self._is_active = diagonal, extra_diagonal, is_active
        self._mask = is_active[rows.crossed_features].astype(float)
        self._coarse_inverse = self._invert_coarse_matrix()
        self.graph_factors: dict[tuple[int, int], GraphFactor] = {}
        self._iteration_nanoseconds = 0.0  # estimated, since the latest graph was factorised
        for pair in self._list_unfactorized_pairs():
            if not any(map(self._is_strongly_penalized, pair)) and self._is_sparse(pair, _MAX_EAGER_DENSITY):
                self._add_graph_factor(pair)

    def apply(self, residual: Array, out: Array) -> Array:
        """Set `out` to M⁻¹·residual, both (crossed features, lanes), and return residualᵀ·out for each lane."""
        lane_count = residual.shape[1]
        coarse = self._coarse_inverse @ self._sum_over_levels(residual)
        norms = np.empty(lane_count)
        apply = apply_two_level_preconditioner[lane_count]
        apply(self._rows.table, self._flat_inverse_blocks, self._mask, coarse, residual, out, norms)
        for factor in self.graph_factors.values():
            factor.add_solution(residual, out, norms)
        return norms

    def adapt_to_iteration(self, rayleigh_quotient: float, lane_count: int) -> bool:
        """Count an iteration whose direction had this pᵀ·K·p / pᵀ·M·p. Return whether M⁻¹ has changed."""
        self._iteration_nanoseconds += self._product.estimate_nanoseconds(lane_count)
        if rayleigh_quotient >= _MAX_GRAPH_RAYLEIGH_QUOTIENT:
            return False
        edge_counts = {
            pair: self._rows.estimate_pair_count(pair) / self._choose_run_stride(pair)
            for pair in self._list_unfactorized_pairs()
            if pair[0] == 0 or self._is_sparse(pair, _MAX_CROSSED_DENSITY)
        }
        if not edge_counts:
            return False
        pair, edge_count = min(edge_counts.items(), key=operator.itemgetter(1))
        max_edge_count = max(_MAX_EDGE_COUNT, _MAX_EDGES_PER_FEATURE * len(self._diagonal))
        if edge_count > min(max_edge_count, self._iteration_nanoseconds / _EDGE_NANOSECONDS):
            return False
        self._iteration_nanoseconds = 0.0
        self._add_graph_factor(pair)
        return True

    # The coarse correction

    def _sum_over_levels(self, vectors: Array) -> Array:
        """Return Zᵀ·vectors."""
        lane_count = vectors.shape[1]
        sums = np.empty((sum(map(len, self._inverse_blocks)), lane_count))
        sum_over_levels[lane_count](self._rows.table, self._mask, vectors, sums)
        return sums

    def _invert_coarse_matrix(self) -> Array:
        """Return (Zᵀ·K·Z)⁺."""
        column_features = [
            slice(features.start + column, features.stop, len(blocks))
            for features, blocks in zip(self._rows.crossed_slices, self._inverse_blocks, strict=True)
            for column in range(len(blocks))
        ]
        coarse_matrix = np.empty((len(column_features), len(column_features)))
        for batch, lane_count in iter_batches(len(column_features)):
            basis = allocate_aligned((len(self._mask), lane_count), np.zeros)
            for lane, features in enumerate(column_features[batch]):
                basis[features, lane] = self._mask[features]
            outputs = self._product.allocate_outputs(lane_count)
            self._product.run_pass(SCHUR, basis, outputs)
            coarse_matrix[:, batch] = self._sum_over_levels(outputs[0])[:, : batch.stop - batch.start]
        diagonal = self._sum_over_levels(self._product.crossed_diagonal[:, None])[:, 0]
        scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(coarse_matrix * scales * scales[:, None]))
        factor = scales[:, None] * eigenvectors / np.sqrt(np.where(eigenvalues > MIN_SCHUR_PIVOT, eigenvalues, np.inf))
        return factor @ factor.T

    # The graphs

    def _list_unfactorized_pairs(self) -> list[tuple[int, int]]:
        """Return pairs of categories with an intercept. The first is the eliminated one, or else has more levels."""
        indices = self._rows.category_indices
        categories = sorted(self._rows.intercept_columns, key=lambda c: (c > 0, -indices[c].shape[1]))
        pairs = itertools.combinations(categories, 2)
        return [pair for pair in pairs if pair not in self.graph_factors]

    def _is_strongly_penalized(self, category: int) -> bool:
        features = get_intercept_features(self._rows, category)
        return bool(self._extra_diagonal[features].sum() >= _MIN_PENALTY_FRACTION * self._diagonal[features].sum())

    def _is_sparse(self, pair: tuple[int, int], max_density: int) -> bool:
        """Return whether the graph's estimated density is at most `max_density`."""
        smaller_count, larger_count = sorted(self._rows.category_indices[category].shape[1] for category in pair)
        max_edge_count = larger_count + max_density * smaller_count
        row_counts = (2 * max_edge_count, None)  # the leading rows suffice to reject most graphs
        return all(self._rows.estimate_pair_count(pair, row_count) <= max_edge_count for row_count in row_counts)

    def _choose_run_stride(self, pair: tuple[int, int]) -> int:
        """Return the `run_stride` of `GraphFactor` that subsamples the graph to `_SAMPLED_DENSITY`."""
        if pair[0] != 0:
            return 1
        eliminated_count, level_count = (self._rows.category_indices[category].shape[1] for category in pair)
        density = (self._rows.estimate_pair_count(pair) - eliminated_count) / level_count
        return max(int(density / _SAMPLED_DENSITY), 1)

    def _add_graph_factor(self, pair: tuple[int, int]) -> None:
        rows = self._rows
        run_stride = self._choose_run_stride(pair)
        self.graph_factors[pair] = GraphFactor(
            rows, self._product.weights, pair, run_stride, self._diagonal, self._extra_diagonal, self._is_active
        )
        first, second = pair
        if first == 0 and rows.values[first] is None and rows.values[second] is None:
            # The factor approximates all of this category's part of K, so it replaces the blocks.
            block_weight = _SAMPLED_BLOCK_WEIGHT if run_stride > 1 else 0.0
            self._inverse_blocks[second - 1] = block_weight * self._inverse_blocks[second - 1]
            self._flat_inverse_blocks = flatten_blocks(self._inverse_blocks)
