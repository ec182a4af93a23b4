"""Sort rows by a category's level, merge equal rows, and count the pairs of levels that occur."""

import numpy as np
from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import routine
from ..runtime.records import Buffer, Index, Vector
from .categories import Codes
from .hash_table import HASH_MULTIPLIER

_ReadOnlyCodes = types.Array(types.int32, 1, "C", readonly=True)
_ReadOnlyVector = types.Array(types.float64, 1, "C", readonly=True)


@routine(types.void(_ReadOnlyCodes, Buffer), from_python=True)
def count_levels(levels: Array, counts: Array) -> None:
    """Add each level's number of rows to `counts`."""
    for row in range(levels.size):
        counts[levels[row]] += 1


@routine(types.void(_ReadOnlyCodes, Codes, Codes), from_python=True)
def assign_positions(levels: Array, next_positions: Array, positions: Array) -> None:
    """Give each row the next position of its level, as in a counting sort."""
    for row in range(levels.size):
        positions[row] = next_positions[levels[row]]
        next_positions[levels[row]] += 1


@routine(types.void(_ReadOnlyCodes, Codes, Codes), from_python=True)
def scatter_codes(codes: Array, positions: Array, out: Array) -> None:
    """Set out[positions] to `codes`."""
    for row in range(positions.size):
        out[positions[row]] = codes[row]


@routine(types.void(Codes, Codes), from_python=True)
def map_positions(positions: Array, mapping: Array) -> None:
    """Replace `positions` by mapping[positions], without NumPy's int64 copy of the indices."""
    for row in range(positions.size):
        positions[row] = mapping[positions[row]]


@routine(types.void(_ReadOnlyVector, _ReadOnlyCodes, Vector), from_python=True)
def scatter_sums(weights: Array, positions: Array, out: Array) -> None:
    """Add `weights` to out[positions], where `positions` may repeat."""
    for row in range(positions.size):
        out[positions[row]] += weights[row]


@routine(types.void(Index, Buffer, Codes, Codes), from_python=True)
def merge_equal_rows(levels: Array, bounds: Array, hash_table: Array, mapping: Array) -> None:
    """Merge the rows of a run that agree in `levels` (categories, n), and update `levels` and `bounds` in place.

    `mapping` (n,) receives each row's new position. `hash_table` holds −1, and its size is a power of two. A collision
    overwrites the older entry, which only leaves some equal rows unmerged.
    """
    merged_count = 0
    start = 0
    for run in range(bounds.size - 1):
        for row in range(start, bounds[run + 1]):
            key = np.uint64(0)
            for category in range(levels.shape[0]):
                key = (key + np.uint64(levels[category, row])) * HASH_MULTIPLIER
            bucket = (key >> np.uint64(32)) & np.uint64(hash_table.size - 1)
            position = hash_table[bucket]
            is_equal = position >= bounds[run]
            if is_equal:
                for category in range(levels.shape[0]):
                    is_equal &= levels[category, position] == levels[category, row]
            if not is_equal:
                position = merged_count
                merged_count += 1
                hash_table[bucket] = position
                for category in range(levels.shape[0]):
                    levels[category, position] = levels[category, row]
            mapping[row] = position
        start = bounds[run + 1]
        bounds[run + 1] = merged_count


@routine(types.void(Codes, Codes, types.boolean[::1]), from_python=True)
def mark_pair_hashes(first_levels: Array, second_levels: Array, is_marked: Array) -> None:
    """Set the entry of `is_marked`, whose size is a power of two, that each row's pair of levels hashes to."""
    for row in range(first_levels.size):
        key = (np.uint64(first_levels[row]) << np.uint64(32) | np.uint64(second_levels[row])) * HASH_MULTIPLIER
        key = (key ^ key >> np.uint64(32)) * HASH_MULTIPLIER
        is_marked[(key >> np.uint64(32)) & np.uint64(is_marked.size - 1)] = True
