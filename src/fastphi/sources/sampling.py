"""A deterministic sample of the rows, which can be drawn from each chunk and merged.

The rows are divided into strata of 2^depth consecutive rows, and one row of each is selected by repeated bisection: a
hash selects one half of the stratum, then one half of that half, and so on. A sample is therefore a subset of every
sample of smaller depth, and can be computed from it. The result depends on the row indices alone, and not on the
division into chunks.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from .chunk import Chunk, concatenate_chunks
from .levels import as_levels
from .values import Labels

SAMPLE_ROW_COUNT = 32_768  # typical; a sample has from 3/4 to 3/2 of this many rows
_MAX_STRATUM_COUNT = 3 * SAMPLE_ROW_COUNT // 2
MAX_SAMPLE_ROW_COUNT = 50_000  # `_MAX_STRATUM_COUNT`, with a margin for the partial strata of Dask partitions
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio, as in Fibonacci hashing


def hash_integers(integers: Array) -> Array:
    """Return a hash of each uint64. Its high bits are pseudo-random."""
    product = integers * _HASH_MULTIPLIER
    return (product ^ (product >> np.uint64(29))) * _HASH_MULTIPLIER


class RowSample(NamedTuple):
    parts: list[tuple[Chunk, Array]]  # each with the indices of its rows in the whole data
    depth: int

    @classmethod
    def draw(cls, chunk: Chunk, first_index: int, previous_row_count: int) -> RowSample:
        """Sample a chunk whose first row has `first_index`, in data with at least `previous_row_count` other rows."""
        depth = _choose_depth(previous_row_count + chunk.row_count)
        row_indices = _select_rows(first_index, first_index + chunk.row_count, depth)
        return cls([(_take_rows(chunk, row_indices - first_index), row_indices)], depth)

    def merge(self, other: RowSample, total_row_count: int) -> RowSample:
        depth = _choose_depth(total_row_count)
        return RowSample(self._reduce_parts(depth) + other._reduce_parts(depth), depth)

    def _reduce_parts(self, depth: int) -> list[tuple[Chunk, Array]]:
        """Return the parts with only the rows that a sample of this depth holds."""
        parts = []
        for chunk, row_indices in self.parts:
            if not chunk.row_count:
                continue
            if depth == self.depth:
                parts.append((chunk, row_indices))
                continue
            selected_indices = _select_rows(row_indices[0], row_indices[-1] + 1, depth)
            positions = np.flatnonzero(np.isin(row_indices, selected_indices))
            parts.append((_take_rows(chunk, positions), row_indices[positions]))
        return parts

    def to_chunk(self) -> Chunk:
        return concatenate_chunks([chunk for chunk, _ in self.parts])


def _choose_depth(row_count: int) -> int:
    """Return the smallest depth with at most `_MAX_STRATUM_COUNT` strata."""
    return (max(row_count - 1, 0) // _MAX_STRATUM_COUNT).bit_length()


def _select_rows(start: int, stop: int, depth: int) -> Array:
    """Return the indices in [start, stop) that the sample of this depth holds."""
    strata = np.arange(start >> depth, ((stop - 1) >> depth) + 1, dtype=np.uint64)
    for level in range(depth, 0, -1):
        # The level goes in the top byte, so that each level has different hashes. A hash's top bit selects the half.
        half = hash_integers(strata + np.uint64(level << 56)) >> np.uint64(63)
        strata = 2 * strata + half
    row_indices = strata.astype(np.int64)
    return np.asarray(row_indices[(row_indices >= start) & (row_indices < stop)])


def _take_rows(chunk: Chunk, row_indices: Array) -> Chunk:
    """Take rows, and drop the unused levels of any column that has more levels than rows, to bound the memory."""
    part = chunk.take(row_indices)
    for key, (codes, levels, order) in part.label_columns.items():
        if len(levels) > len(row_indices):
            used_codes, new_codes = np.unique(codes, return_inverse=True)
            part.label_columns[key] = Labels(new_codes.astype(np.int32), as_levels(levels).take(used_codes), order)
    return part
