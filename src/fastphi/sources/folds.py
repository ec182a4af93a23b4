"""Assign rows to cross-validation folds, and restrict a source to one fold or to its complement."""

from functools import partial

import numpy as np
from numpy import ndarray as Array
from numpy.lib.stride_tricks import sliding_window_view

from .base import Source
from .chunk import FOLD_KEY, Chunk
from .filtering import filter_rows
from .sampling import hash_integers

_MAX_FOLD_COUNT = 1000  # each fold costs a fit, and a larger count suggests that `folds` names the wrong column


class FoldAssignment:
    """The fold of each row: from the user's fold labels, or with `fold_count` from the row's index and `seed`."""

    def __init__(self, source: Source, fold_count: int | None, seed: int) -> None:
        summary = source.get_summary()
        self.seed = seed
        self.fold_by_level = None
        if not fold_count:
            self.fold_by_level = {level: fold for fold, level in enumerate(summary.levels[FOLD_KEY])}
            fold_count = len(self.fold_by_level)
        self.fold_count = fold_count
        max_fold_count = min(summary.row_count, _MAX_FOLD_COUNT)
        if not 2 <= fold_count <= max_fold_count:
            raise ValueError(f"there are {fold_count:,} folds, but from 2 to {max_fold_count:,} are needed")
        self.chunk_starts = {}  # the index of each chunk's first row among all rows
        start = 0
        for location, row_count in summary.chunk_sizes:
            self.chunk_starts[location] = start
            start += row_count

    def __call__(self, chunk: Chunk, row_slice: slice = slice(None)) -> Array:
        """Return the fold of each row in a slice of one of the source's chunks."""
        if self.fold_by_level is not None:
            codes, levels, _ = chunk.label_columns[FOLD_KEY]
            return np.array([self.fold_by_level.get(level, -1) for level in levels])[codes[row_slice]]
        row_range = range(chunk.row_count)[row_slice]
        chunk_start = self.chunk_starts[chunk.locator.part, chunk.locator.first_row]
        return self._assign_by_index(chunk_start + row_range.start, len(row_range))

    def _assign_by_index(self, start: int, row_count: int) -> Array:
        """Give each block of `fold_count` consecutive rows one row of each fold, in a pseudo-random rotation."""
        fold_count = self.fold_count
        first_block, skipped_count = divmod(start, fold_count)
        block_count = (skipped_count + row_count + fold_count - 1) // fold_count
        blocks = first_block + np.arange(block_count, dtype=np.uint64)
        seed_bits = np.uint64((self.seed % 2**20) << 40)  # above the 40 bits that hold a block's index
        hashes = hash_integers(blocks + seed_bits)
        shifts = (hashes >> np.uint64(33)).astype(np.int64) % fold_count  # only the high bits are pseudo-random
        # Row t of this view is 0 … fold_count − 1, rotated by t.
        rotations = sliding_window_view(np.tile(np.arange(fold_count), 2), fold_count)
        return rotations[shifts].ravel()[skipped_count : skipped_count + row_count]


def select_fold(source: Source, folds: FoldAssignment, fold: int, *, is_validation: bool) -> Source:
    """Return the rows of `fold` if `is_validation`, and otherwise all other rows."""
    return filter_rows(source, partial(_select_rows, folds, fold, is_validation))


def _select_rows(folds: FoldAssignment, fold: int, is_validation: bool, chunk: Chunk) -> Chunk:
    return chunk.take(np.flatnonzero((folds(chunk) == fold) == is_validation))
