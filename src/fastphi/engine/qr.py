"""The loss to second order as a QR factorisation, for design matrices too ill-conditioned for a Gram matrix.

With g and h the loss's derivatives for each row, R is the triangular factor of [√h·Φ, g/√h], so that its leading
columns give RᵀR = Φᵀ·diag(h)·Φ without squaring the condition number. Slices of rows are factorised separately and
merged pairwise (Demmel, Grigori, Hoemmen and Langou 2012, "Communication-optimal parallel and sequential QR and LU
factorizations").

A large category is not part of R. The other features are centred on its levels' weighted means instead, and R has no
columns for g/√h. In both cases the dense block of the result's Hessian is an empty placeholder, which
`Hessian.with_dense_block_from` fills once all chunks are merged.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray as Array

from ..kernels.gram import ROW_HESSIAN_FLOOR
from ..linalg.block_diagonal import BlockDiagonal
from ..linalg.bordered import BorderedHessian
from ..linalg.dense import DenseHessian
from ..linalg.qr import compute_r_factor
from ..sources.base import combine_pairwise
from ..sources.chunk import Chunk
from .gram import GramResult
from .inputs import KernelInputs
from .layout import DesignLayout
from .matvec import compute_eta_with_tables
from .slicing import SLICE_VALUE_COUNT

MIN_ROWS_PER_COLUMN = 4  # in a slice, so that merging two factors costs less than computing one

# (coef, output, chunk) -> the loss, and each row's weighted first and second derivative
type RowEvaluator = Callable[[Array, int, Chunk], tuple[float, Array, Array]]


def expand_loss_by_qr(
    layout: DesignLayout,
    evaluate_rows: RowEvaluator,
    coefs: Array,
    outputs: Sequence[int],
    hessian_floor: float,
    chunk: Chunk,
) -> GramResult:
    """Compute the result for each output at its row of `coefs`, with each h raised to hessian_floor/(1 + η²)."""
    size = layout.feature_count - layout.grouped_count
    row_count = max(MIN_ROWS_PER_COLUMN * size, SLICE_VALUE_COUNT // size, layout.grouped_count)
    slices = (chunk.take(slice(start, start + row_count)) for start in range(0, chunk.row_count, row_count))
    results = (_factorize_slice(layout, evaluate_rows, coefs, outputs, hessian_floor, part) for part in slices)
    return combine_pairwise(results, GramResult.merge)


def _factorize_slice(
    layout: DesignLayout,
    evaluate_rows: RowEvaluator,
    coefs: Array,
    outputs: Sequence[int],
    hessian_floor: float,
    chunk: Chunk,
) -> GramResult:
    assert layout.ungrouped_selection is not None
    ungrouped_layout, indices = layout.ungrouped_selection
    column_order = ungrouped_layout.positions[np.argsort(indices)]
    features = KernelInputs(ungrouped_layout, chunk).build_dense_matrix()[:, column_order]
    size = features.shape[1]

    loss = 0.0
    row_gradients = np.empty((len(coefs), chunk.row_count))
    for k, output in enumerate(outputs):
        value, row_gradients[k], row_hessian = evaluate_rows(coefs[k], output, chunk)
        loss += value
    if hessian_floor:
        eta = compute_eta_with_tables(layout, coefs[0], chunk, None)
        row_hessian = np.maximum(row_hessian, hessian_floor / (1 + eta**2))
    row_scale = np.sqrt(np.maximum(row_hessian, ROW_HESSIAN_FLOOR))
    residuals = row_gradients / row_scale
    gradients = row_gradients @ features

    hessian: DenseHessian | BorderedHessian = DenseHessian(np.zeros((0, 0)))
    if layout.grouped_count:
        indicators = KernelInputs(layout.isolate_term(layout.terms[-1].definition), chunk).build_sparse_matrix()
        coupling_block = indicators.T @ (features * row_hessian[:, None])
        grouped_blocks = BlockDiagonal.from_diagonal(row_hessian @ indicators)
        hessian = BorderedHessian(np.zeros((0, 0)), coupling_block, grouped_blocks)
        features = features - indicators @ hessian.compute_level_means()
        gradients = np.hstack([gradients, row_gradients @ indicators])

    residual_count = 0 if layout.grouped_count else len(coefs)
    matrix = np.empty((chunk.row_count, size + residual_count), order="F")
    np.multiply(features, row_scale[:, None], out=matrix[:, :size])
    matrix[:, size:] = residuals[:residual_count].T
    pearson_chi2 = (residuals**2).sum(1)
    return GramResult(hessian, gradients, pearson_chi2, loss, float(row_hessian.min()), compute_r_factor(matrix))
