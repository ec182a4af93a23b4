"""Passes over the rows' codes for the levels' covariance and null space."""

import numpy as np
from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import LANES, Buffer, Int, Matrix, Vector
from ..runtime.simd import add_scaled_8
from .blocks import Blocks

Levels = types.Array(types.int32, 1, "C", readonly=True)
RowVector = types.Array(types.float64, 1, "C", readonly=True)
RowMatrix = types.Array(types.float64, 2, "C", readonly=True)
_SignCodes = types.Array(types.uint8, 1, "C", readonly=True)


@routine(types.void(Levels, RowMatrix, RowVector, _SignCodes, Matrix, Matrix), from_python=True)
def add_signed_rows(levels: Array, values: Array, scales: Array, codes: Array, signs: Array, out: Array) -> None:
    """For each row i and column j of `values`, add scales[i]·values[i, j]·signs[codes[i]] to out[levels[i]·width + j].

    `values` is (n, width), or (0, 1) for ones. `signs` and `out` have `LANES` columns.
    """
    width = values.shape[1]
    if not len(values):
        for i in range(len(levels)):
            add_scaled_8((out, LANES * np.int64(levels[i]), scales[i], signs, LANES * np.int64(codes[i])))
        return
    for i in range(len(levels)):
        for j in range(width):
            offset = LANES * (np.int64(levels[i]) * width + j)
            add_scaled_8((out, offset, scales[i] * values[i, j], signs, LANES * np.int64(codes[i])))


@inlined
def _find_root(parents: Array, node: int) -> int:
    """Return the root of a node in a disjoint-set forest, and halve its path."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@inlined
def _merge_sets(parents: Array, first: int, second: int) -> None:
    """Merge the sets of two nodes under the smaller root."""
    first_root = _find_root(parents, first)
    second_root = _find_root(parents, second)
    parents[max(first_root, second_root)] = min(first_root, second_root)


@inlined
def _compress_paths(parents: Array) -> None:
    """Make each node's parent its root. One pass suffices, since no parent is larger than its child."""
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@routine(types.void(Buffer, Levels, Int, Levels, Int), from_python=True)
def merge_components(roots: Array, first: Array, first_offset: int, second: Array, second_offset: int) -> None:
    """Add the edges (first_offset + first[i], second_offset + second[i]) to a graph.

    `roots` holds the smallest node of each node's connected component, before and after.
    """
    for i in range(len(first)):
        _merge_sets(roots, first_offset + first[i], second_offset + second[i])
    _compress_paths(roots)


@routine(types.void(Levels, Buffer, Buffer), from_python=True)
def add_level_keys(levels: Array, level_keys: Array, keys: Array) -> None:
    """Add level_keys[levels[i]] to keys[i], modulo 2⁶⁴."""
    for i in range(len(levels)):
        keys[i] += level_keys[levels[i]]


@routine(types.void(Buffer, Levels, Buffer, Buffer), from_python=True)
def merge_by_keys(roots: Array, levels: Array, keys: Array, recent_rows: Array) -> None:
    """Link the levels of nearby rows with equal keys. `roots` is that of `merge_components`.

    `recent_rows` is a hash table of zeros, whose length is a power of two. A collision only loses a link.
    """
    for i in range(len(levels)):
        slot = keys[i] & (len(recent_rows) - 1)
        row = recent_rows[slot]
        recent_rows[slot] = i
        if keys[row] == keys[i]:
            _merge_sets(roots, levels[row], levels[i])
    _compress_paths(roots)


@routine(types.void(Levels, Levels, RowVector, RowVector, Vector, Vector), from_python=True)
def find_max_pair_weights(
    eliminated_levels: Array, levels: Array, weights: Array, scales: Array, scratch: Array, out: Array
) -> None:
    """Set out[j] to the maximum over eliminated levels i of scales[i] times the sum of the weights of the pair (i, j).

    The rows of each eliminated level must be consecutive. `scratch` and `out` must be zeros, one for each level j.
    """
    start = 0
    for i in range(len(levels)):
        scratch[levels[i]] += weights[i]
        if i + 1 < len(levels) and eliminated_levels[i + 1] == eliminated_levels[i]:
            continue
        scale = scales[eliminated_levels[i]]
        for row in range(start, i + 1):
            out[levels[row]] = max(out[levels[row]], scale * scratch[levels[row]])
            scratch[levels[row]] = 0
        start = i + 1


@routine(types.void(Levels, Levels, RowVector, RowVector, Vector, Vector), from_python=True)
def add_scalar_pair_variances(
    eliminated_levels: Array, levels: Array, weights: Array, variances: Array, scratch: Array, out: Array
) -> None:
    """Run `add_pair_variances` for blocks of width 1, with values of 1. `scratch` has a 0 for each level j."""
    start = 0
    for i in range(len(levels)):
        scratch[levels[i]] += weights[i]
        if i + 1 < len(levels) and eliminated_levels[i + 1] == eliminated_levels[i]:
            continue
        total = 0.0
        for row in range(start, i + 1):
            total += scratch[levels[row]] ** 2 * variances[levels[row]]
            scratch[levels[row]] = 0
        out[eliminated_levels[i]] += total
        start = i + 1


@routine(types.void(Levels, RowMatrix, Levels, RowMatrix, RowVector, Blocks, Blocks), from_python=True, allocates=True)
def add_pair_variances(
    eliminated_levels: Array,
    eliminated_values: Array,
    levels: Array,
    values: Array,
    weights: Array,
    variances: Array,
    out: Array,
) -> None:
    """Add Σⱼ Cᵢⱼ·variances[j]·Cᵢⱼᵀ to out[i], where Cᵢⱼ sums the rows of the eliminated level i and the level j.

    The rows of each eliminated level must be consecutive. The level axis of the blocks is first.
    """
    eliminated_width, width = eliminated_values.shape[1], values.shape[1]
    last_rows = np.full(len(variances), -1, np.int32)  # with `previous_rows`, a linked list of each level's rows
    previous_rows = np.empty(len(levels), np.int32)
    coupling = np.empty((eliminated_width, width))
    start = 0
    for i in range(len(levels)):
        previous_rows[i] = last_rows[levels[i]]
        last_rows[levels[i]] = i
        if i + 1 < len(levels) and eliminated_levels[i + 1] == eliminated_levels[i]:
            continue
        for level in levels[start : i + 1]:
            row = last_rows[level]
            if row < 0:
                continue
            last_rows[level] = -1
            coupling[:] = 0
            while row >= 0:
                for a in range(eliminated_width):
                    scale = weights[row] * eliminated_values[row, a]
                    for b in range(width):
                        coupling[a, b] += scale * values[row, b]
                row = previous_rows[row]
            for a in range(eliminated_width):
                for b in range(width):
                    product = 0.0
                    for c in range(width):
                        product += coupling[a, c] * variances[level, b, c]
                    for c in range(eliminated_width):
                        out[eliminated_levels[i], a, c] += product * coupling[c, b]
        start = i + 1
