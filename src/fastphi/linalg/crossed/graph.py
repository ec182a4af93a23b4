"""An approximate inverse for the intercepts of two categories, from the graph of their levels.

Each combination of levels that occurs is an edge. With the signs of one category's levels reversed, the two categories'
part of C + S is the Laplacian of that graph plus a diagonal.
"""

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed import laplacian
from ...kernels.runtime.launch import allocate_aligned
from .inverse_blocks import MIN_SCHUR_PIVOT
from .rows import SortedRows

# The lists of new edges may have this many entries for each given edge and node. Only those in use take memory.
_MAX_FILL_RATIO = 24


def get_intercept_features(rows: SortedRows, category: int) -> Array:
    """Return each level's intercept among the grouped features."""
    return rows.category_indices[category][rows.intercept_columns[category]]


class GraphFactor:
    """The approximate Cholesky factor for a pair of categories, whose first is eliminated first.

    If that is category 0, the factor is that of the Schur complement for the second, and only every `run_stride`-th
    eliminated level is used, with `run_stride` times its weights.

    The last three parameters have the shape (t,): the diagonals of C + S and of its extra blocks, and which features
    are active.
    """

    def __init__(
        self,
        rows: SortedRows,
        weights: Array,
        pair: tuple[int, int],
        run_stride: int,
        diagonal: Array,
        extra_diagonal: Array,
        is_active: Array,
    ) -> None:
        first_features, second_features = (get_intercept_features(rows, category) for category in pair)
        node_features = np.concatenate([first_features, second_features])
        ground_weights = np.abs(extra_diagonal[node_features])
        min_pivots = np.where(is_active[node_features], MIN_SCHUR_PIVOT * np.abs(diagonal[node_features]), np.inf)
        edges, edge_weights = rows.select_pair(pair, weights, run_stride)
        ground_weights[: len(first_features)] *= run_stride
        nodes, neighbors, multipliers, order, inverse_pivots = _eliminate_nodes(
            edges, run_stride * edge_weights, ground_weights, min_pivots
        )

        omitted_count = 0 if pair[0] else len(first_features)
        order, self._inverse_pivots = order[omitted_count:], inverse_pivots[omitted_count:]
        starts, lengths = nodes[order, laplacian.START], nodes[order, laplacian.LENGTH]
        self._column_bounds = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
        entries = np.repeat(starts - self._column_bounds[:-1], lengths) + np.arange(self._column_bounds[-1])
        node_positions = np.empty(len(node_features), np.int32)
        node_positions[order] = np.arange(len(order))
        self._column_positions = node_positions[neighbors[entries]]
        self._multipliers = multipliers[entries]
        self._signs = np.where(order < len(first_features), -1.0, 1.0)
        crossed_positions = np.empty(len(diagonal), np.int64)
        crossed_positions[rows.crossed_features] = np.arange(len(rows.crossed_features))
        self._features = crossed_positions[node_features[order]]

    def add_solution(self, residual: Array, out: Array, norms: Array) -> None:
        """Add the solution z for `residual` (crossed features, lanes) to `out`, and residualᵀ·z to `norms`."""
        lane_count = residual.shape[1]
        laplacian.add_laplacian_solution[lane_count](
            self._features,
            self._signs,
            self._inverse_pivots,
            self._column_bounds,
            self._column_positions,
            self._multipliers,
            residual,
            allocate_aligned((len(self._features), lane_count)),
            out,
            norms,
        )


def _eliminate_nodes(
    edges: SortedRows, edge_weights: Array, ground_weights: Array, min_pivots: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the `nodes`, `neighbors`, `weights`, `order` and `inverse_pivots` of `laplacian.eliminate_nodes`."""
    node_count, leading_count = len(ground_weights), len(edges.run_levels)
    nodes = np.zeros((node_count + laplacian.BUCKET_COUNT, laplacian.FIELD_COUNT), np.int32)
    nodes[edges.run_levels, laplacian.START] = edges.run_bounds[:-1]
    nodes[edges.run_levels, laplacian.LENGTH] = np.diff(edges.run_bounds)
    pool_size = min(edges.row_count + int(_MAX_FILL_RATIO * (edges.row_count + node_count)), np.iinfo(np.int32).max)
    neighbors, weights = np.empty(pool_size, np.int32), np.empty(pool_size)
    np.add(edges.get_levels(1), leading_count, out=neighbors[: edges.row_count])
    np.abs(edge_weights, out=weights[: edges.row_count])
    new_weights = np.empty(node_count + laplacian.MAX_EXACT_DEGREE**2)
    new_ends = np.empty(2 * len(new_weights), np.int32)
    order, inverse_pivots = np.empty(node_count, np.int32), np.empty(node_count)
    laplacian.eliminate_nodes(
        nodes,
        neighbors,
        weights,
        ground_weights,
        min_pivots,
        leading_count,
        edges.row_count,
        new_ends,
        new_weights,
        order,
        inverse_pivots,
    )
    return nodes, neighbors, weights, order, inverse_pivots
