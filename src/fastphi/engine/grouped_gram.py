"""Gram passes for crossed categories, or for so many levels that an accumulator for each block would be too large.

With Φ = [X, Z], where Z has the t grouped features and X the p others, Φᵀ·diag(w)·Φ has three blocks:

- A = Xᵀ·diag(w)·X comes from the Gram kernel.
- B = Zᵀ·diag(w)·X, shape (t, p), is summed in place.
- C = Zᵀ·diag(w)·Z is block-diagonal for one category. For several it is never assembled: a `CrossedMatrix` keeps w and
  the rows of Z.

With several predictors, each block of coefficients has its own X and Z, and each pair of blocks its own w.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from ..kernels.losses import Loss
from ..kernels.runtime.records import HEADER, LOSS, MIN_ROW_HESSIAN
from ..linalg.block_diagonal import BlockDiagonal
from ..linalg.crossed.matrix import CrossedMatrix, RowPattern
from ..linalg.crossed.stacked_rows import RowGroup, build_stacked_matrix
from ..sources.chunk import Chunk
from . import staged
from .grouped_rows import get_grouped_rows
from .matvec import get_prepared
from .partial_sums import CouplingRows, PartialGramResult, PartialHessian
from .stacked_gram import StackedGram, get_packed_indices
from .stacked_layout import StackedLayout


def expand_fused_loss(
    stack: StackedLayout, loss: Loss, coefs: Array, targets: Sequence[Array], chunk: Chunk
) -> PartialGramResult:
    """Compute a compiled loss of one predictor, its Hessian, and each target's gradient at its row of `coefs`."""
    (layout,) = stack.layouts
    grouped_rows = get_grouped_rows(layout, chunk)
    coupling_values = np.zeros((grouped_rows.present_count, layout.ungrouped_count))
    row_hessians, accumulator = grouped_rows.expand_loss(loss, coefs, targets, coupling_values)
    totals = accumulator[HEADER : HEADER + coefs.size + len(coefs)].reshape(len(coefs), -1)
    coupling = CouplingRows(grouped_rows.present_features, coupling_values)
    hessian = _RowHessians(stack, row_hessians[None], chunk).build_hessian(coupling)
    min_row_hessian = float(accumulator[MIN_ROW_HESSIAN])
    return PartialGramResult(hessian, totals[:, :-1], totals[:, -1], float(accumulator[LOSS]), min_row_hessian)


@np.errstate(all="ignore")
def expand_staged_loss(stack: StackedLayout, loss: Loss, coef: Array, output: int, chunk: Chunk) -> PartialGramResult:
    """Compute any loss, its gradient and its Hessian. The chunk is not sliced, since C keeps a weight for each row."""
    derivatives = staged.evaluate_rows(loss, stack.multiply(coef, chunk), output, chunk, is_compact=True)
    gradient = stack.multiply_transposed(derivatives.gradient, chunk)
    entry_indices = staged.list_hessian_entries(loss, stack.predictor_count)
    hessian = compute_gram(stack, derivatives.hessian, chunk, entry_indices)
    min_row_hessian = staged.find_min_row_hessian(stack, loss, derivatives.hessian)
    return PartialGramResult(hessian, gradient[None], np.zeros(1), derivatives.value, min_row_hessian)


def compute_gram(
    stack: StackedLayout, row_hessians: Array, chunk: Chunk, entry_indices: Array | None = None
) -> PartialHessian:
    """Return the Hessian for these packed second derivatives of each row. See `StackedGram` for `entry_indices`."""
    rows = _RowHessians(stack, row_hessians, chunk, entry_indices)
    return rows.build_hessian(rows.compute_coupling())


class _RowHessians:
    """The second derivatives of one chunk's rows, from which the blocks of the Hessian are summed.

    Predictors on different layouts must have no cross derivative, unless one of them is a constant. That holds for the
    expected Hessian of every family.
    """

    def __init__(
        self, stack: StackedLayout, row_hessians: Array, chunk: Chunk, entry_indices: Array | None = None
    ) -> None:
        self._stack = stack
        self._row_hessians = row_hessians
        self._chunk = chunk
        self._entry_indices = np.arange(len(row_hessians)) if entry_indices is None else entry_indices
        self._grouped_runs = [run for run in stack.runs if run.layout.grouped_count]
        self._block_weights = self._compute_block_weights()

    def _compute_block_weights(self) -> dict[int, Array]:
        """Return the second derivatives in the blocks' values Φ_b·coef_b, by packed index. Zeros may be omitted."""
        contrasts = self._stack.contrasts
        if contrasts is None:
            return dict(zip(self._entry_indices.tolist(), self._row_hessians, strict=True))
        # Entry (a, b) of Cᵀ·H·C is Σ C[j, a]·H[j, k]·C[k, b], and a packed H has each pair j ≠ k once.
        j, k = np.tril_indices(len(contrasts))
        a, b = np.tril_indices(contrasts.shape[1])
        products = contrasts[j][:, a] * contrasts[k][:, b] + contrasts[k][:, a] * contrasts[j][:, b]
        products[j == k] /= 2
        return dict(enumerate(products[self._entry_indices].T @ self._row_hessians))

    def _get_weights(self, first_block: int, second_block: int) -> Array | None:
        packed_indices = get_packed_indices(len(self._stack.layouts))
        return self._block_weights.get(int(packed_indices[first_block, second_block]))

    def build_hessian(self, coupling: CouplingRows) -> PartialHessian:
        structure = self._stack.get_grouped_structure()
        return PartialHessian(self._compute_dense_block(), [coupling], self._build_grouped_block(), structure)

    def _compute_dense_block(self) -> Array:
        ungrouped_stack, kept_indices = self._stack.select_ungrouped()
        accumulator = StackedGram(ungrouped_stack, entry_indices=self._entry_indices)
        accumulator.add_rows(self._row_hessians, self._chunk)
        return accumulator.to_hessian().to_dense()[np.ix_(kept_indices, kept_indices)]

    def compute_coupling(self) -> CouplingRows:
        layouts = self._stack.layouts
        grouped_rows = {
            b: get_grouped_rows(layout, self._chunk) for b, layout in enumerate(layouts) if layout.grouped_count
        }
        column_bounds = list(itertools.accumulate((layout.ungrouped_count for layout in layouts), initial=0))
        values = np.zeros((sum(rows.present_count for rows in grouped_rows.values()), column_bounds[-1]))
        features = []
        first_row = first_feature = 0
        for block, rows in grouped_rows.items():
            layout = layouts[block]
            for other_block, (start, stop) in enumerate(itertools.pairwise(column_bounds)):
                weights = self._get_weights(block, other_block)
                out = values[first_row : first_row + rows.present_count, start:stop]
                if weights is None or start == stop:
                    continue
                if layouts[other_block] is layout:
                    rows.add_coupling(weights, out)
                elif weights.any():
                    assert layouts[other_block].feature_count == 1 or not np.isfinite(weights).all()
                    sums = get_prepared(layout, self._chunk).multiply_transposed(weights[None], with_weight=False)
                    out[:, 0] = sums[0, layout.ungrouped_count :][rows.present_features]
            features.append(np.arange(first_feature, first_feature + layout.grouped_count)[rows.present_features])
            first_row += rows.present_count
            first_feature += layout.grouped_count
        return CouplingRows(slice(0, first_row) if first_row == first_feature else np.concatenate(features), values)

    def _build_grouped_block(self) -> BlockDiagonal | CrossedMatrix:
        chunk = self._chunk
        first_run = self._grouped_runs[0]
        layout, first_block = first_run.layout, first_run.blocks.start
        if len(self._grouped_runs) > 1 or first_run.blocks.stop > first_block + 1:
            groups = [self._build_row_group(run.blocks) for run in self._grouped_runs]
            return build_stacked_matrix(groups, chunk.sample_weight)
        weights = self._get_weights(first_block, first_block)
        assert weights is not None
        rows = get_grouped_rows(layout, chunk)
        if not layout.is_iterative:
            return BlockDiagonal(rows.compute_level_blocks(weights), layout.block_indices)
        if (RowPattern, layout) not in chunk.cache:
            chunk.cache[RowPattern, layout] = RowPattern(rows.categories, chunk.sample_weight)
        return CrossedMatrix(chunk.cache[RowPattern, layout], _compact_weights(weights))

    def _build_row_group(self, blocks: slice) -> RowGroup:
        indices = range(blocks.start, blocks.stop)
        row_hessians = np.zeros((len(indices), len(indices), self._chunk.row_count))
        for (j, first_block), (k, second_block) in itertools.product(enumerate(indices), repeat=2):
            weights = self._get_weights(first_block, second_block)
            if weights is not None:
                row_hessians[j, k] = weights
        return RowGroup(get_grouped_rows(self._stack.layouts[blocks.start], self._chunk).categories, row_hessians)


def _compact_weights(weights: Array) -> Array:
    """Return equal values that keep the least memory allocated: one number if constant, and no other derivatives."""
    if weights.size and weights[0] == weights[-1] and (weights == weights[0]).all():
        return np.broadcast_to(float(weights[0]), weights.shape)
    is_owned = weights.base is None or weights.base.size == weights.size
    return np.array(weights, float, copy=None if is_owned else True)
