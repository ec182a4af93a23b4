"""Approximate Cholesky factorisation of a graph's Laplacian plus a non-negative diagonal, and solves with it.

Eliminating a node joins its neighbours by a clique. That is replaced by a random tree with the same expectation, so the
graph never becomes denser (Kyng and Sachdeva, 2016, "Approximate Gaussian elimination for Laplacians"; the tree is that
of Gao, Kyng and Spielman, 2023, "Robust and practical solution of Laplacian equations by approximate elimination").
Nodes of least degree go first. Nothing is subtracted, so weights of any magnitudes keep their relative accuracy.

The diagonal is held as each node's *ground weight*, the weight of an edge to a node that is fixed at 0.
"""

import numpy as np
from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import Function, inlined, prefer_wide_vectors, routine
from ..runtime.records import Buffer, Index, Int, Matrix, Vector
from .categories import Codes
from .lanes import (
    LANE_COUNTS,
    accumulate_lanes,
    add,
    load_lanes,
    load_scalar,
    make_zero_lanes,
    multiply,
    specialize,
    store_lanes,
)

MAX_EXACT_DEGREE = 6  # up to this, the whole clique is added, which saves more iterations than it costs
BUCKET_COUNT = 1024  # of the queue; nodes of a higher degree share the last

# The fields of a node. Its neighbours are a list in a shared pool, which may have repeated and eliminated ones. Each
# bucket of the queue is a circular list through a sentinel, which follows the nodes in their table.
FIELD_COUNT = 8
START, LENGTH, _CAPACITY, _DEGREE, _IS_ELIMINATED, _MERGED_ENTRY, _NEXT, _PREVIOUS = range(FIELD_COUNT)

# Knuth's linear congruential generator for MMIX.
_RANDOM_MULTIPLIER = np.uint64(6364136223846793005)
_RANDOM_INCREMENT = np.uint64(1442695040888963407)


@inlined
def _compact_list(nodes: Array, neighbors: Array, weights: Array, node: int) -> int:
    """Remove the eliminated neighbours of `node`, merge the repeated ones, and return its degree."""
    start = nodes[node, START]
    stop = start
    for entry in range(start, start + nodes[node, LENGTH]):
        neighbor = neighbors[entry]
        if nodes[neighbor, _IS_ELIMINATED]:
            continue
        merged_entry = nodes[neighbor, _MERGED_ENTRY]
        if start <= merged_entry < stop and neighbors[merged_entry] == neighbor:
            weights[merged_entry] += weights[entry]
        else:
            nodes[neighbor, _MERGED_ENTRY] = stop
            neighbors[stop], weights[stop] = neighbor, weights[entry]
            stop += 1
    nodes[node, LENGTH] = nodes[node, _DEGREE] = stop - start
    return stop - start


@inlined
def _reserve_capacity(nodes: Array, neighbors: Array, weights: Array, node: int, pool_length: int) -> int:
    """Compact a full list, and move it to the end of the pool if that frees too little. Return the pool's length."""
    length = _compact_list(nodes, neighbors, weights, node)
    capacity = 2 * length + 4
    if 3 * length < 2 * nodes[node, _CAPACITY] or pool_length + capacity > neighbors.size:
        return pool_length
    start = nodes[node, START]
    for index in range(length):
        neighbors[pool_length + index], weights[pool_length + index] = neighbors[start + index], weights[start + index]
    nodes[node, START], nodes[node, _CAPACITY] = pool_length, capacity
    return pool_length + capacity


@inlined
def _dequeue_node(nodes: Array, node: int) -> None:
    nodes[nodes[node, _PREVIOUS], _NEXT] = nodes[node, _NEXT]
    nodes[nodes[node, _NEXT], _PREVIOUS] = nodes[node, _PREVIOUS]


@inlined
def _requeue_node(nodes: Array, node: int) -> int:
    """Move `node` to the end of the bucket for its degree, and return the bucket's sentinel."""
    _dequeue_node(nodes, node)
    sentinel = len(nodes) - BUCKET_COUNT + min(max(nodes[node, _DEGREE], 0), BUCKET_COUNT - 1)
    last = nodes[sentinel, _PREVIOUS]
    nodes[node, _PREVIOUS], nodes[node, _NEXT] = last, sentinel
    nodes[last, _NEXT] = nodes[sentinel, _PREVIOUS] = node
    return sentinel


@inlined
def _sort_by_weight(neighbors: Array, weights: Array, start: int, stop: int) -> None:
    """Sort a list by increasing weight, in place, by Shell's method."""
    gap = stop - start
    while gap > 1:
        gap = gap // 4 + 1
        for entry in range(start + gap, stop):
            neighbor, weight = neighbors[entry], weights[entry]
            position = entry
            while position >= start + gap and weights[position - gap] > weight:
                neighbors[position], weights[position] = neighbors[position - gap], weights[position - gap]
                position -= gap
            neighbors[position], weights[position] = neighbor, weight


@inlined
def _search_suffix_sums(suffix_sums: Array, start: int, stop: int, threshold: float) -> int:
    """Return the last index from `start` to `stop` whose decreasing suffix sum exceeds `threshold`, or else `start`."""
    while stop - start > 1:
        middle = (start + stop) // 2
        if suffix_sums[middle] > threshold:
            start = middle
        else:
            stop = middle
    return start


@inlined
def _list_new_edges(
    neighbors: Array, weights: Array, start: int, degree: int, pivot: float, seed: int, ends: Array, new_weights: Array
) -> int:
    """Write the edges that replace an eliminated node's list, with two `ends` each, and return their count."""
    if degree <= MAX_EXACT_DEGREE:
        edge_count = 0
        for entry in range(start, start + degree):
            for partner in range(start, entry):
                ends[2 * edge_count], ends[2 * edge_count + 1] = neighbors[entry], neighbors[partner]
                new_weights[edge_count] = weights[entry] / pivot * weights[partner]
                edge_count += 1
        return edge_count

    # Each neighbour is joined to one heavier neighbour, which is drawn in proportion to its weight.
    _sort_by_weight(neighbors, weights, start, start + degree)
    suffix_sums = new_weights  # each is replaced after its last use
    suffix_sums[degree] = 0.0
    for index in range(degree - 1, -1, -1):
        suffix_sums[index] = suffix_sums[index + 1] + weights[start + index]
    random_state = np.uint64(seed) * _RANDOM_MULTIPLIER
    for index in range(degree - 1):
        random_state = random_state * _RANDOM_MULTIPLIER + _RANDOM_INCREMENT
        heavier_weight = suffix_sums[index + 1]
        partner = _search_suffix_sums(suffix_sums, index + 1, degree, random_state * 2.0**-64 * heavier_weight)
        ends[2 * index], ends[2 * index + 1] = neighbors[start + index], neighbors[start + partner]
        new_weights[index] = weights[start + index] / pivot * heavier_weight
    return degree - 1


@routine(
    types.void(Index, Codes, Vector, Vector, Vector, Int, Int, Codes, Vector, Codes, Vector),
    from_python=True,
)
def eliminate_nodes(
    nodes: Array,
    neighbors: Array,
    weights: Array,
    ground_weights: Array,
    min_pivots: Array,
    leading_count: int,
    pool_length: int,
    new_ends: Array,
    new_weights: Array,
    order: Array,
    inverse_pivots: Array,
) -> None:
    """Factorise the matrix as (I − N)·diag(pivots)·(I − N)ᵀ. Every array is overwritten.

    Afterwards, each node's list holds its column of N, which is strictly lower triangular in the `order`.

    Parameters
    ----------
    nodes : (node_count + BUCKET_COUNT, FIELD_COUNT)
        Zeros, apart from the START and LENGTH of the lists of the first `leading_count` nodes. These are eliminated
        first. Every edge joins one of them to a later node, and is only in the former's list.
    neighbors, weights
        The pool, of which `pool_length` entries are in use. An edge that does not fit becomes ground weights.
    ground_weights, min_pivots : (node_count,)
        Eliminating a node adds its `min_pivots`, times the multipliers, to those of its neighbours. A node whose pivot
        does not exceed its entry is fixed at 0.
    new_ends, new_weights : (2·edges,), (edges,)
        Scratch for at least node_count + MAX_EXACT_DEGREE² edges.
    order, inverse_pivots : (node_count,)
        Both are in the order of elimination.
    """
    node_count = ground_weights.size
    for node in range(leading_count, len(nodes)):
        nodes[node, _NEXT] = nodes[node, _PREVIOUS] = node
    first_sentinel = node_count  # no earlier bucket has a node
    for step in range(node_count):
        if step == leading_count:
            for node in range(leading_count, node_count):
                _compact_list(nodes, neighbors, weights, node)
                _requeue_node(nodes, node)
        is_leading = step < leading_count
        node = step
        if not is_leading:
            while nodes[first_sentinel, _NEXT] == first_sentinel:
                first_sentinel += 1
            node = nodes[first_sentinel, _NEXT]
            _dequeue_node(nodes, node)
        nodes[node, _IS_ELIMINATED] = 1
        degree = _compact_list(nodes, neighbors, weights, node)
        start = nodes[node, START]
        pivot = ground_weights[node]
        for entry in range(start, start + degree):
            pivot += weights[entry]
        is_fixed = not pivot > min_pivots[node]
        order[step] = node
        inverse_pivots[step] = 0.0 if is_fixed else 1.0 / pivot

        edge_count = 0
        if not is_fixed:
            edge_count = _list_new_edges(neighbors, weights, start, degree, pivot, step, new_ends, new_weights)
        for index in range(2 * edge_count):
            end, other_end, weight = new_ends[index], new_ends[index ^ 1], new_weights[index >> 1]
            if nodes[end, LENGTH] == nodes[end, _CAPACITY]:
                pool_length = _reserve_capacity(nodes, neighbors, weights, end, pool_length)
            if nodes[end, LENGTH] == nodes[end, _CAPACITY]:
                ground_weights[end] += weight
                ground_weights[other_end] += weight
                continue
            entry = nodes[end, START] + nodes[end, LENGTH]
            neighbors[entry], weights[entry] = other_end, weight
            nodes[end, LENGTH] += 1
            nodes[end, _DEGREE] += 1

        for entry in range(start, start + degree):
            neighbor = neighbors[entry]
            if is_fixed:
                ground_weights[neighbor] += weights[entry]
                weights[entry] = 0.0
            else:
                weights[entry] /= pivot
                ground_weights[neighbor] += weights[entry] * ground_weights[node]
                min_pivots[neighbor] += weights[entry] * min_pivots[node]
            if not is_leading:
                nodes[neighbor, _DEGREE] -= 1
                first_sentinel = min(first_sentinel, _requeue_node(nodes, neighbor))


@specialize(
    types.void(Buffer, Vector, Vector, Buffer, Codes, Vector, Matrix, Matrix, Matrix, Vector),
    LANE_COUNTS,
    from_python=True,
)
def add_laplacian_solution(lane_count: int) -> Function:
    """Solve with the factor for signs·x[features], add signs·solution to out[features], and xᵀ times that to `norms`.

    `features`, `signs` and `column_positions` are in the order of elimination.
    """

    def run(
        features: Array,
        signs: Array,
        inverse_pivots: Array,
        column_bounds: Array,
        column_positions: Array,
        multipliers: Array,
        x: Array,
        scratch: Array,
        out: Array,
        norms: Array,
    ) -> None:
        prefer_wide_vectors()
        for column in range(features.size):
            value = load_lanes(x, load_scalar(features, column), lane_count)
            store_lanes(scratch, column, multiply(load_scalar(signs, column), value))
        norm = make_zero_lanes(lane_count)
        for column in range(features.size):
            value = load_lanes(scratch, column, lane_count)
            for entry in range(load_scalar(column_bounds, column), load_scalar(column_bounds, column + 1)):
                update = multiply(load_scalar(multipliers, entry), value)
                accumulate_lanes(scratch, load_scalar(column_positions, entry), update)
            scaled = multiply(load_scalar(inverse_pivots, column), value)
            store_lanes(scratch, column, scaled)
            norm = add(norm, multiply(scaled, value))
        for column in range(features.size - 1, -1, -1):
            total = load_lanes(scratch, column, lane_count)
            for entry in range(load_scalar(column_bounds, column), load_scalar(column_bounds, column + 1)):
                value = load_lanes(scratch, load_scalar(column_positions, entry), lane_count)
                total = add(total, multiply(load_scalar(multipliers, entry), value))
            store_lanes(scratch, column, total)
            accumulate_lanes(out, load_scalar(features, column), multiply(load_scalar(signs, column), total))
        accumulate_lanes(norms, 0, norm)

    return run
