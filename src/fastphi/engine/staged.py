"""The rows' derivatives for a loss of K predictors, or one that NumPy computes.

`DesignMatrix` runs a pass of such a loss in three stages over each slice of rows:

1. The matvec kernel computes η, shape (K, n).
2. The loss computes each row's gradient, shape (K, n), and Hessian, shape (K(K + 1)/2, n).
3. The matvec kernel multiplies the gradient by Φᵀ, and the Gram kernel takes the Hessian's entries as row weights.

In stages 1 and 3, the predictors that share a layout share each tile of features. A row's Hessian is *packed*: entry
(j, k), for k ≤ j, has the index j(j + 1)/2 + k. A compiled loss of one predictor is not staged, since the kernels
fuse its three stages.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..kernels import row_losses
from ..kernels.losses import Loss, count_pairs
from ..kernels.runtime.internals import get_address
from ..kernels.runtime.launch import LaunchConfig, run_worker
from ..kernels.runtime.records import AUXILIARY, ETA, HEADER, LOSS, TARGET, WEIGHT, build_job, encode_column
from ..sources.chunk import Chunk
from . import costs
from .inputs import NO_VECTORS, choose_tile_row_count
from .slicing import SLICE_ROW_COUNT, iter_row_slices
from .stacked_gram import get_packed_indices
from .stacked_layout import StackedLayout

_SLICE_VALUE_COUNT = 1 << 20  # in η and the derivatives of one slice: 8 MB, which a shared cache holds
_MIN_SLICE_ROW_COUNT = 2048  # with fewer rows, unpacking the Gram matrices costs more than summing them
_PREDICTOR_NANOSECONDS = 3.0  # about one exponential and one logarithm
_NO_PROGRAM = np.zeros(1, np.int64)


class RowDerivatives(NamedTuple):
    """The total loss, and each row's derivatives in η, multiplied by its sample weight."""

    value: float
    gradient: Array
    hessian: Array


def evaluate_rows(
    loss: Loss, eta: Array, output: int, chunk: Chunk, with_hessian: bool = True, is_compact: bool = False
) -> RowDerivatives:
    """Run stage 2. A NaN loss is reported as infinite, and the Hessian may be empty unless `with_hessian`.

    If `is_compact`, the Hessian has only the entries of `list_hessian_entries`.
    """
    target = loss.select_target(chunk, output)
    if loss.function is None:
        value, gradient, hessian = _run_loss_kernel(loss, eta, target, chunk, with_hessian)
        if with_hessian and not is_compact and loss.list_hessian_entries is not None:
            compact_hessian = hessian
            hessian = np.zeros((count_pairs(len(eta)), chunk.row_count))
            hessian[loss.list_hessian_entries(len(eta))] = compact_hessian
    else:
        values, gradient, hessian = loss.function(target, eta, loss.use_expected_hessian)
        if chunk.sample_weight is None:
            value = float(np.sum(values))
        else:
            value = float(values @ chunk.sample_weight)
            gradient = gradient * chunk.sample_weight
            hessian = hessian * chunk.sample_weight
    return RowDerivatives(math.inf if math.isnan(value) else value, gradient, hessian)


def _run_loss_kernel(loss: Loss, eta: Array, target: Array, chunk: Chunk, with_hessian: bool) -> RowDerivatives:
    predictor_count = len(eta)
    entry_indices = list_hessian_entries(loss, predictor_count)
    derivative_count = predictor_count + (len(entry_indices) if with_hessian else 0)
    derivatives = np.empty((derivative_count, chunk.row_count))
    auxiliary = None if loss.get_auxiliary is None else loss.get_auxiliary(chunk)
    inputs = {TARGET: target, WEIGHT: chunk.sample_weight, AUXILIARY: auxiliary}
    inputs.update(enumerate(eta, ETA))  # predictor k goes to the slot ETA + k
    columns = b"".join([encode_column(values, slot) for slot, values in inputs.items() if values is not None])
    arguments = loss.build_arguments(
        mode=0,
        with_hessian=with_hessian,
        predictor_count=predictor_count,
        derivative_count=derivative_count,
        output=get_address(derivatives),
        output_stride=derivatives.strides[0],
    )
    slot_count = row_losses.count_slots(predictor_count, derivative_count)
    nanoseconds = _PREDICTOR_NANOSECONDS * predictor_count + costs.WRITTEN_VALUE * derivative_count
    config = LaunchConfig(
        row_losses.run_row_loss_pass, slot_count, choose_tile_row_count(slot_count), HEADER, nanoseconds, silent=True
    )
    job = build_job(arguments, columns, loss_parameters=loss.parameters)
    blocks = run_worker(config, _NO_PROGRAM, job, NO_VECTORS, chunk.row_count)
    return RowDerivatives(float(blocks[:, LOSS].sum()), derivatives[:predictor_count], derivatives[predictor_count:])


def list_hessian_entries(loss: Loss, predictor_count: int) -> Array:
    """Return the packed indices of the entries of a row's Hessian that can be nonzero."""
    if loss.list_hessian_entries is None:
        return np.arange(count_pairs(predictor_count))
    return loss.list_hessian_entries(predictor_count)


def iter_slices(stack: StackedLayout, chunk: Chunk, with_hessian: bool = True) -> Iterator[Chunk]:
    """Split the chunk, so that η and the derivatives of a slice stay in the cache between the stages."""
    values_per_row = 2 * stack.predictor_count + (count_pairs(stack.predictor_count) if with_hessian else 0)
    row_count = min(max(_SLICE_VALUE_COUNT // values_per_row, _MIN_SLICE_ROW_COUNT), SLICE_ROW_COUNT)
    # Each slice clears and sums an accumulator with a row for each feature, so it needs at least as many data rows.
    return iter_row_slices(chunk, max(row_count, *(run.layout.feature_count for run in stack.runs)))


def multiply_row_hessians(row_hessians: Array, vectors: Array) -> Array:
    """Multiply each row's packed Hessian by its column of `vectors`, shape (K, n)."""
    products = np.empty_like(vectors)
    for j in range(len(vectors)):
        entries = row_hessians[count_pairs(j) : count_pairs(j + 1)]  # (j, 0) to (j, j)
        products[j] = np.einsum("ki,ki->i", entries, vectors[: j + 1])
        products[:j] += entries[:j] * vectors[j]
    return products


def compute_block_diagonals(stack: StackedLayout, row_hessians: Array) -> Array:
    """Return each row's cᵀ·H·c for each column c of the contrasts, which is the diagonal of H if there are none."""
    contrasts = stack.contrasts
    if contrasts is None:
        return np.asarray(row_hessians[get_packed_indices(stack.predictor_count).diagonal()])
    j, k = np.tril_indices(stack.predictor_count)
    multiplicities = np.where(j == k, 1.0, 2.0)
    return np.asarray(((contrasts[j] * contrasts[k]).T * multiplicities) @ row_hessians)


def find_min_row_hessian(stack: StackedLayout, loss: Loss, row_hessians: Array) -> float:
    """Return the smallest curvature of any row, which approaches 0 where the data are separated.

    A shift-invariant Hessian is Σ cⱼₖ·(eⱼ − eₖ)·(eⱼ − eₖ)ᵀ over the pairs, and its curvatures are the cⱼₖ = −Hⱼₖ.
    Otherwise they are the entries H₀₀ of the first predictor.
    """
    packed = get_packed_indices(stack.predictor_count)
    if loss.is_shift_invariant:
        return min(-float(row_hessians[packed[j, 0] : packed[j, j]].max()) for j in range(1, stack.predictor_count))
    return float(row_hessians[0].min())
