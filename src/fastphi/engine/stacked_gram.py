"""The Hessian of K predictors, from each row's Hessian H in η: block (j, k) is Φⱼᵀ·diag(Hⱼₖ)·Φₖ."""

import functools
import itertools
import math

import numpy as np
from numpy import ndarray as Array

from ..kernels.losses import count_pairs
from ..linalg.hessian import Hessian
from ..linalg.stacking import stack_hessians
from ..sources.chunk import Chunk
from .gram import add_weighted_grams, split_by_sign
from .gram_accumulator import GramBatch
from .inputs import compute_features
from .matvec import get_prepared
from .slicing import iter_matrix_slices
from .stacked_layout import LayoutRun, StackedLayout


@functools.cache
def get_packed_indices(predictor_count: int) -> Array:
    """Return the index of each entry of a symmetric (K, K) matrix in its lower triangle, packed row by row."""
    indices = np.arange(predictor_count)
    larger = np.maximum.outer(indices, indices)
    packed: Array = larger * (larger + 1) // 2 + np.minimum.outer(indices, indices)
    packed.flags.writeable = False
    return packed


class StackedGram:
    """Accumulates the blocks over slices of rows.

    Predictors that share a layout go through the Gram kernel together, and their blocks keep that layout's structure.
    Blocks between different layouts are dense, and are not computed where H is zero. If `is_shift_invariant`, each row
    of H sums to zero, so the diagonal blocks follow from the others. If `entry_indices` is given, each row's H has only
    those packed entries, and the others are zero.
    """

    def __init__(
        self, stack: StackedLayout, is_shift_invariant: bool = False, entry_indices: Array | None = None
    ) -> None:
        self._stack = stack
        self._is_shift_invariant = is_shift_invariant and len(stack.runs) == 1
        self._packed = get_packed_indices(stack.predictor_count)
        packed_count = count_pairs(stack.predictor_count)
        entry_indices = np.arange(packed_count) if entry_indices is None else entry_indices
        positions = np.full(packed_count, -1)
        positions[entry_indices] = np.arange(len(entry_indices))
        self._positions = positions[self._packed]  # each (j, k)'s index in `row_hessians`; −1 if it is zero
        self._run_grams = [GramBatch.allocate(run.layout, count_pairs(run.predictor_count)) for run in stack.runs]
        self._cross_blocks: dict[tuple[int, int], Array] = {}

    def add_rows(self, row_hessians: Array, chunk: Chunk) -> None:
        """Add the rows of a chunk. `row_hessians` is packed, with shape (K(K + 1)/2, n) or (len(entry_indices), n)."""
        runs = self._stack.runs
        for run, grams in zip(runs, self._run_grams, strict=True):
            j, k = _get_pairs(run.predictor_count)
            positions = self._positions[run.predictors, run.predictors][j, k]
            is_needed = positions >= 0
            if self._is_shift_invariant:
                is_needed &= j != k
            if run.is_constant:
                grams.dense[is_needed, 0, 0] += row_hessians[positions[is_needed]].sum(1)
                continue
            # The first run's entries are the leading ones, and need no copy.
            row_weights = row_hessians[: len(j)] if run.predictors.start == 0 else row_hessians[positions]
            for sign, indices in split_by_sign(row_weights, np.flatnonzero(is_needed)):
                add_weighted_grams(run.layout, row_weights, indices, sign, chunk, grams)
        for first_run, second_run in itertools.combinations(runs, 2):
            self._add_cross_blocks(first_run, second_run, row_hessians, chunk)

    def _add_cross_blocks(self, first_run: LayoutRun, second_run: LayoutRun, row_hessians: Array, chunk: Chunk) -> None:
        predictors = range(self._stack.predictor_count)
        all_pairs = itertools.product(predictors[first_run.predictors], predictors[second_run.predictors])
        pairs = [pair for pair in all_pairs if self._positions[pair] >= 0 and row_hessians[self._positions[pair]].any()]
        if not pairs:
            return
        row_weights = row_hessians[[self._positions[pair] for pair in pairs]]
        if first_run.is_constant or second_run.is_constant:
            layout = second_run.layout if first_run.is_constant else first_run.layout
            products = get_prepared(layout, chunk).multiply_transposed(row_weights, with_weight=False)
            blocks = products.reshape(-1, first_run.layout.feature_count, second_run.layout.feature_count)
        else:
            blocks = _multiply_materialized(first_run, second_run, row_weights, chunk)
        for pair, block in zip(pairs, blocks, strict=True):
            self._cross_blocks[pair] = self._cross_blocks.get(pair, 0.0) + block

    def to_hessian(self) -> Hessian:
        """Return the Hessian in the stack's coefficients."""
        blocks: dict[tuple[int, int], Hessian | Array] = {**self._cross_blocks}
        for run, grams in zip(self._stack.runs, self._run_grams, strict=True):
            is_transformed = self._is_shift_invariant or self._stack.contrasts is not None
            if is_transformed:
                grams = GramBatch(*map(self._transform_to_blocks, grams))
            j, k = _get_pairs(run.blocks.stop - run.blocks.start)
            pairs = zip((run.blocks.start + k).tolist(), (run.blocks.start + j).tolist(), strict=True)
            for index, pair in enumerate(pairs):
                if is_transformed or self._positions[pair] >= 0:
                    blocks[pair] = grams.to_hessian(run.layout, index)
        return stack_hessians(blocks)

    def _transform_to_blocks(self, packed_grams: Array) -> Array:
        """Complete the diagonal, and apply the contrasts C as Cᵀ·G·C. The first axis is packed, before and after."""
        predictor_count = self._stack.predictor_count
        entry_shape = packed_grams.shape[1:]
        entry_count = math.prod(entry_shape)
        j, k = _get_pairs(len(self._stack.layouts))
        if not entry_count:
            return np.empty((len(j), *entry_shape))
        grams = packed_grams.reshape(-1, entry_count)[self._packed]
        if self._is_shift_invariant:
            diagonal = np.arange(predictor_count)
            grams[diagonal, diagonal] = -grams.sum(1)
        contrasts = self._stack.contrasts
        if contrasts is not None:
            grams = (contrasts.T @ grams.reshape(predictor_count, -1)).reshape(-1, predictor_count, entry_count)
            grams = contrasts.T @ grams
        return np.reshape(grams[j, k], (len(j), *entry_shape))


@functools.cache
def _get_pairs(count: int) -> tuple[Array, Array]:
    """Return (j, k) for each packed index."""
    return np.tril_indices(count)


def _multiply_materialized(first_run: LayoutRun, second_run: LayoutRun, row_weights: Array, chunk: Chunk) -> Array:
    """Return Φ₁ᵀ·diag(w)·Φ₂ for each row w of `row_weights`. Only observed Hessians of two different bases need it."""
    first_count, second_count = first_run.layout.feature_count, second_run.layout.feature_count
    blocks = np.zeros((len(row_weights), first_count, second_count))
    for row_slice, chunk_slice in iter_matrix_slices(first_count + second_count, chunk):
        first_features = compute_features(first_run.layout, chunk_slice)
        second_features = compute_features(second_run.layout, chunk_slice)
        for block, weights in zip(blocks, row_weights[:, row_slice], strict=True):
            block += first_features.T @ (weights[:, None] * second_features)
    return blocks
