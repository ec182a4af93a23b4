"""The loss of several predictors to second order as a QR factorisation. `engine.qr` does this for one predictor."""

import numpy as np
from numpy import ndarray as Array

from ..kernels.losses import Loss
from ..linalg.dense import DenseHessian
from ..linalg.qr import compute_r_factor
from ..sources.base import combine_pairwise
from ..sources.chunk import Chunk
from . import staged
from .gram import GramResult
from .inputs import compute_features
from .qr import MIN_ROWS_PER_COLUMN
from .slicing import SLICE_VALUE_COUNT, iter_row_slices
from .stacked_gram import get_packed_indices
from .stacked_layout import StackedLayout

_MIN_RELATIVE_PIVOT = 1e-14  # of a row Hessian's diagonal entry; a smaller pivot is rounding error


def expand_loss_by_qr(
    stack: StackedLayout, loss: Loss, coef: Array, output: int, hessian_floor: float, chunk: Chunk
) -> GramResult:
    """Return the loss, its gradient, and a triangular R with RᵀR = Hessian, without forming that product.

    Let Hᵢ = UᵢᵀUᵢ be row i's Hessian in the B blocks' predictors, and Jᵢ, of the shape (B, size), their Jacobian. Then
    R is the triangular factor of all the UᵢJᵢ, stacked. The diagonal of Hᵢ is first raised to hessian_floor/(1 + η²).
    R has no residual column, and the result's Hessian is an empty placeholder. No layout may have grouped features.
    """
    matrix_row_count = max(MIN_ROWS_PER_COLUMN * stack.size, SLICE_VALUE_COUNT // stack.size)
    slices = iter_row_slices(chunk, matrix_row_count // len(stack.layouts))
    results = (_factorize_slice(stack, loss, coef, output, hessian_floor, chunk_slice) for chunk_slice in slices)
    return combine_pairwise(results, GramResult.merge)


def _factorize_slice(
    stack: StackedLayout, loss: Loss, coef: Array, output: int, hessian_floor: float, chunk: Chunk
) -> GramResult:
    with np.errstate(all="ignore"):  # a trial step may overflow
        eta = stack.multiply(coef, chunk)
        value, row_gradients, packed_hessians = staged.evaluate_rows(loss, eta, output, chunk)
    row_hessians = packed_hessians[get_packed_indices(stack.predictor_count)]  # (K, K, n)
    min_row_hessian = staged.find_min_row_hessian(stack, loss, packed_hessians)
    if hessian_floor:
        diagonal = np.diag_indices(stack.predictor_count)
        floors = hessian_floor / (1 + eta**2)
        row_hessians[diagonal] = np.maximum(row_hessians[diagonal], floors)
    if stack.contrasts is not None:
        row_gradients = stack.contrasts.T @ row_gradients
        row_hessians = np.einsum("ja,jkn,kb->abn", stack.contrasts, row_hessians, stack.contrasts, optimize=True)
    row_factors = _factorize_row_hessians(row_hessians)

    matrix = np.empty((len(stack.layouts), chunk.row_count, stack.size))
    gradient = np.empty(stack.size)
    for run in stack.runs:
        features = compute_features(run.layout, chunk)
        for block in range(run.blocks.start, run.blocks.stop):
            matrix[:, :, stack.coef_slices[block]] = row_factors[:, block, :, None] * features
            gradient[stack.coef_slices[block]] = row_gradients[block] @ features
    r_factor = compute_r_factor(matrix.reshape(-1, stack.size))
    return GramResult(DenseHessian(np.zeros((0, 0))), gradient[None], np.zeros(1), value, min_row_hessian, r_factor)


def _factorize_row_hessians(row_hessians: Array) -> Array:
    """Return the upper Cholesky factor of each positive semidefinite matrix. Both arrays have the shape (B, B, n)."""
    remainder = row_hessians.copy()
    factors = np.zeros_like(row_hessians)
    for j in range(len(factors)):
        pivots = remainder[j, j]
        is_positive = pivots > _MIN_RELATIVE_PIVOT * np.abs(row_hessians[j, j])
        factors[j, j:] = remainder[j, j:] / np.sqrt(np.where(is_positive, pivots, np.inf))
        remainder[j:, j:] -= factors[j, j:, None] * factors[j, None, j:]
    return factors
