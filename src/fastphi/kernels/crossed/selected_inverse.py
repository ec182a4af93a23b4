"""A partial LDLᵀ factorisation of a sparse symmetric matrix, and the entries of the inverse on its pattern.

The matrix is a graph. `table`, (capacity, 2), is a hash table of (key, value) for the entries off the diagonal, whose
capacity is a power of two. Edge e has the table row `edge_rows[e]`, and the entries 2e and 2e + 1 of `links`, which
hold (neighbour, next link) of the adjacency lists that start at `heads`. Column k of L belongs to the node `order[k]`,
and is `multipliers` at `column_nodes` from `column_bounds[k]` to `column_bounds[k + 1]`.
"""

import numpy as np
from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import Buffer, Index, Int, Matrix, Vector

EDGE_COUNT, COLUMN_COUNT, UPDATE_COUNT = range(3)  # the entries of `counters`
SWEEP_FINISHED, TABLE_FULL, LIMIT_REACHED = range(3)  # the results of `eliminate_nodes`
MAX_LOAD_FACTOR = 0.6  # of `table`; linear probing is slow above it
ELIMINATED = -1  # in `degrees`
END_OF_LIST = -1

_NODE_BITS = 26  # a key holds two nodes, and must be exact in a float64
_MAX_NODE_COUNT = 1 << _NODE_BITS
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_Nodes = types.int32[::1]
_GRAPH = (Matrix, _Nodes, Index, _Nodes, _Nodes, Buffer)  # table, edge_rows, links, heads, degrees, counters
_COLUMNS = (_Nodes, Buffer, _Nodes, Vector, Vector)  # order, column_bounds, column_nodes, multipliers, pivots


@inlined
def _find_row(table: Array, first: int, second: int) -> tuple[int, float]:
    """Return the row of an edge, or the empty row that it would take, and its key, which is never 0."""
    key = (np.int64(max(first, second)) << _NODE_BITS) + min(first, second)
    mask = len(table) - 1
    row = ((key * _HASH_MULTIPLIER) >> 32) & mask
    while table[row, 0] != key and table[row, 0] != 0:
        row = (row + 1) & mask
    return row, float(key)  # type: ignore[return-value]


@inlined
def _add_entry(graph: tuple[Array, ...], first: int, second: int, value: float) -> None:
    table, edge_rows, links, heads, degrees, counters = graph
    row, key = _find_row(table, first, second)
    table[row, 1] += value
    if table[row, 0] == key:
        return
    table[row, 0] = key
    edge = counters[EDGE_COUNT]
    counters[EDGE_COUNT] += 1
    edge_rows[edge] = row
    for link, node, neighbor in ((2 * edge, first, second), (2 * edge + 1, second, first)):
        links[link, 0] = neighbor
        links[link, 1] = heads[node]
        heads[node] = link
        degrees[node] += 1


@routine(types.void(types.Tuple(_GRAPH), _Nodes, _Nodes, Vector), from_python=True)
def add_entries(graph: tuple[Array, ...], first: Array, second: Array, values: Array) -> None:
    """Add values[i] to the entry (first[i], second[i]), which must be off the diagonal."""
    for i in range(len(values)):
        _add_entry(graph, first[i], second[i], values[i])


@routine(types.void(Matrix, _Nodes, Matrix), from_python=True)
def rehash_edges(table: Array, edge_rows: Array, out: Array) -> None:
    """Copy the edges to the empty table `out`, and update `edge_rows`."""
    for edge in range(len(edge_rows)):
        key = np.int64(table[edge_rows[edge], 0])
        row = _find_row(out, key >> _NODE_BITS, key & (_MAX_NODE_COUNT - 1))[0]
        out[row, 0] = key
        out[row, 1] = table[edge_rows[edge], 1]
        edge_rows[edge] = row


@routine(Int(types.Tuple(_GRAPH), types.Tuple(_COLUMNS), Vector, Buffer, Int, Int), from_python=True)
def eliminate_nodes(
    graph: tuple[Array, ...],
    columns: tuple[Array, ...],
    min_pivots: Array,
    candidates: Array,
    max_degree: int,
    max_update_count: int,
) -> int:
    """Eliminate each candidate of at most `max_degree` in turn, and return why that ended."""
    table, edge_rows, links, heads, degrees, counters = graph
    order, column_bounds, column_nodes, multipliers, pivots = columns
    for node in candidates:
        degree = np.int64(degrees[node])
        if degree > max_degree or not pivots[node] > min_pivots[node]:
            continue
        update_count = degree * (degree - 1) // 2
        edge_count = counters[EDGE_COUNT] + update_count
        if edge_count > len(edge_rows) or counters[UPDATE_COUNT] + update_count > max_update_count:
            return LIMIT_REACHED
        if edge_count > MAX_LOAD_FACTOR * len(table):
            return TABLE_FULL
        counters[UPDATE_COUNT] += update_count
        column = counters[COLUMN_COUNT]
        counters[COLUMN_COUNT] += 1
        order[column] = node
        degrees[node] = ELIMINATED
        start = stop = column_bounds[column]
        link = heads[node]
        while link != END_OF_LIST:
            neighbor = links[link, 0]
            if degrees[neighbor] != ELIMINATED:
                value = table[edge_rows[link >> 1], 1]
                column_nodes[stop] = neighbor
                multipliers[stop] = value / pivots[node]
                pivots[neighbor] -= value * multipliers[stop]
                degrees[neighbor] -= 1
                for other in range(start, stop):
                    _add_entry(graph, neighbor, column_nodes[other], -value * multipliers[other])
                stop += 1
            link = links[link, 1]
        column_bounds[column + 1] = stop
    return SWEEP_FINISHED


@routine(types.void(Matrix, types.Tuple(_COLUMNS), Vector, Vector), from_python=True)
def invert_on_pattern(table: Array, columns: tuple[Array, ...], diagonal: Array, scratch: Array) -> None:
    """Extend a symmetric matrix Σ, in `table` and `diagonal`, from the remaining nodes to the eliminated ones.

    In reverse order, Σ[k, j] = δₖⱼ/dₖ − Σᵢ L[i, k]·Σ[i, j]. `scratch` must be as long as the longest column.
    """
    order, column_bounds, column_nodes, multipliers, pivots = columns
    for column in range(len(order) - 1, -1, -1):
        node = order[column]
        start, stop = column_bounds[column], column_bounds[column + 1]
        for i in range(start, stop):
            total = multipliers[i] * diagonal[column_nodes[i]]
            for j in range(start, i):
                entry = table[_find_row(table, column_nodes[i], column_nodes[j])[0], 1]
                total += multipliers[j] * entry
                scratch[j - start] += multipliers[i] * entry
            scratch[i - start] = total
        variance = 1 / pivots[node]
        for i in range(start, stop):
            table[_find_row(table, node, column_nodes[i])[0], 1] = -scratch[i - start]
            variance += multipliers[i] * scratch[i - start]
        diagonal[node] = variance


@routine(types.void(types.Tuple(_COLUMNS), Matrix), from_python=True)
def substitute_forward(columns: tuple[Array, ...], operand: Array) -> None:
    """Overwrite `operand`, (node_count, r), with L⁻¹·operand."""
    order, column_bounds, column_nodes, multipliers, _ = columns
    for column in range(len(order)):
        for i in range(column_bounds[column], column_bounds[column + 1]):
            for lane in range(operand.shape[1]):
                operand[column_nodes[i], lane] -= multipliers[i] * operand[order[column], lane]


@routine(types.void(types.Tuple(_COLUMNS), Matrix), from_python=True)
def substitute_backward(columns: tuple[Array, ...], operand: Array) -> None:
    """Divide the eliminated rows of `operand`, (node_count, r), by their pivots, and then multiply it by L⁻ᵀ."""
    order, column_bounds, column_nodes, multipliers, pivots = columns
    for column in range(len(order) - 1, -1, -1):
        node = order[column]
        inverse_pivot = 1 / pivots[node]
        for lane in range(operand.shape[1]):
            operand[node, lane] *= inverse_pivot
        for i in range(column_bounds[column], column_bounds[column + 1]):
            for lane in range(operand.shape[1]):
                operand[node, lane] -= multipliers[i] * operand[column_nodes[i], lane]
