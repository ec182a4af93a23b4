"""Gram passes for one layout over one chunk: Φᵀ·diag(w)·Φ, where w is a compiled loss's Hessian or is given."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..kernels import gram, matvec
from ..kernels.losses import SQUARED_LOSS, Loss
from ..kernels.runtime.launch import INITIAL_HEADER, LaunchConfig, run_worker, sum_blocks
from ..kernels.runtime.records import (
    HEADER,
    LOSS,
    MAX_TILE_ROW_COUNT,
    MIN_ROW_HESSIAN,
    PAD,
    PEARSON_CHI2,
    TARGET,
    WEIGHT,
    KernelArguments,
    build_job,
    encode_column,
)
from ..linalg.dense import DenseHessian
from ..linalg.hessian import Hessian
from ..sources.chunk import Chunk, as_matrix
from .gram_accumulator import GramAccumulator, GramBatch, estimate_gram_nanoseconds, select_truncated_layout
from .inputs import KernelInputs
from .layout import DesignLayout
from .lookup_tables import LookupTables
from .matvec import PreparedChunk, expand_coefs, get_prepared
from .slicing import SLICE_VALUE_COUNT

_MAX_KERNEL_OUTPUT_COUNT = 8  # the kernel also multiplies every pair of outputs, so more outputs use BLAS
_MIN_BLAS_ROW_COUNT = 1024  # in a slice of many outputs, so that the matrix products are efficient
_MAX_BATCH_VALUES = 1 << 18  # in the accumulators and scratch of the weights that share a launch: an L2 cache

# The moment method is faster only with at least this many features, nanoseconds of work, and rows in a cell.
_MIN_MOMENT_FEATURE_COUNT = 24
_MIN_MOMENT_NANOSECONDS = 1e6
_MIN_ROWS_PER_CELL = 256
# A feature whose diagonal entry is below this fraction of the largest would be lost in the table's error.
_MIN_MOMENT_DIAGONAL = 1e-8


class GramResult(NamedTuple):
    """The loss of r outputs to second order, over some rows. The outputs share one Hessian."""

    hessian: Hessian
    gradients: Array  # (r, size)
    pearson_chi2: Array  # (r,): Σ gradient²/Hessian over the rows
    loss: float  # summed over the outputs
    min_row_hessian: float
    r_factor: Array | None = None  # see `engine.qr`

    def merge(self, other: GramResult) -> GramResult:
        """Combine the results for two disjoint sets of rows."""
        r_factor = None
        if self.r_factor is not None and other.r_factor is not None:
            r_factor = self.hessian.merge_r_factors(self.r_factor, other.hessian, other.r_factor)
        return GramResult(
            self.hessian + other.hessian,
            self.gradients + other.gradients,
            self.pearson_chi2 + other.pearson_chi2,
            self.loss + other.loss,
            min(self.min_row_hessian, other.min_row_hessian),
            r_factor,
        )

    def assemble(self) -> GramResult:
        """Return this result, which is complete. See `PartialGramResult`."""
        return self


def expand_loss(layout: DesignLayout, loss: Loss, coefs: Array, targets: Sequence[Array], chunk: Chunk) -> GramResult:
    """Compute a compiled loss of one predictor, its Hessian, and each target's gradient at its row of `coefs`."""
    prepared = get_prepared(layout, chunk)
    if len(targets) == 1 and not loss.use_expected_hessian:
        tables = _select_moment_tables(prepared)
        if tables is not None:
            result = _expand_from_moments(prepared, tables, loss, coefs, [(targets[0], TARGET)])
            if result is not None:
                return result
    if len(targets) > _MAX_KERNEL_OUTPUT_COUNT:
        first_output = expand_loss(layout, loss, coefs[:1], targets[:1], chunk)
        gradients, squared_errors = _compute_least_squares_gradients(layout, coefs, targets, chunk)
        return first_output._replace(gradients=gradients, pearson_chi2=squared_errors, loss=squared_errors.sum() / 2)
    truncation = select_truncated_layout(layout, chunk.row_count)
    if truncation is None:
        return _run_loss_kernel(prepared, loss, coefs, targets, is_weighted=chunk.sample_weight is not None)
    truncated_layout, indices = truncation
    result = expand_loss(truncated_layout, loss, coefs[:, indices], targets, chunk)
    order = np.argsort(indices)
    hessian = DenseHessian(result.hessian.to_dense()[order][:, order])
    return result._replace(hessian=hessian, gradients=result.gradients[:, order])


def _run_loss_kernel(
    prepared: PreparedChunk, loss: Loss, coefs: Array, targets: Sequence[Array], is_weighted: bool
) -> GramResult:
    layout = prepared.layout
    row_count = prepared.inputs.row_count
    accumulator = GramAccumulator(layout, layout.shape.dense_count + len(targets), row_count)
    mode = accumulator.mode
    if not np.count_nonzero(coefs[:, 1:] if layout.has_intercept else coefs):
        mode |= gram.CONSTANT_ETA
    if loss.has_unit_hessian and not is_weighted:
        mode |= gram.UNIT_HESSIAN
    config = LaunchConfig(
        gram.run_loss_gram_pass,
        accumulator.slot_count,
        accumulator.tile_row_count,
        HEADER + accumulator.size,
        estimate_gram_nanoseconds(layout, len(targets), row_count),
        INITIAL_HEADER,
        scratch_size=accumulator.scratch_size,
    )
    vectors, _ = expand_coefs(coefs, None)
    totals = _launch(prepared, config, loss.build_arguments(mode), vectors, targets, loss.parameters)
    gradients, pearson_chi2 = accumulator.unpack_residual_products(totals[HEADER:])
    hessian = accumulator.unpack_matrices(totals[None, HEADER:]).to_hessian(layout, 0)
    return GramResult(hessian, gradients, pearson_chi2, float(totals[LOSS]), float(totals[MIN_ROW_HESSIAN]))


def _launch(
    prepared: PreparedChunk,
    config: LaunchConfig,
    arguments: KernelArguments,
    vectors: Array,
    targets: Sequence[Array],
    loss_parameters: Sequence[float] = (),
) -> Array:
    """Run a Gram worker over all the rows, and return the sum of its accumulators."""
    totals = None
    for first_row, row_count, columns in prepared.inputs.iter_slices():
        target_columns = b"".join([encode_column(target, TARGET, first_row) for target in targets])
        job = build_job(arguments, columns, target_columns, loss_parameters=loss_parameters)
        totals = sum_blocks(run_worker(config, prepared.layout.program, job, vectors, row_count), totals)
    assert totals is not None
    return totals


def _compute_least_squares_gradients(
    layout: DesignLayout, coefs: Array, targets: Sequence[Array], chunk: Chunk
) -> tuple[Array, Array]:
    """Return each output's gradient, shape (r, m), and weighted sum of squared residuals, by matrix products."""
    gradients = np.zeros((len(coefs), layout.feature_count))
    squared_errors = np.zeros(len(coefs))
    is_sparse = layout.shape.dense_count < layout.feature_count / 2
    nonzero = np.flatnonzero(coefs.any(0))
    slice_row_count = max(_MIN_BLAS_ROW_COUNT, SLICE_VALUE_COUNT // max(len(coefs), layout.shape.slot_count))
    without_targets = replace(chunk, targets=[])
    for start in range(0, chunk.row_count, slice_row_count):
        row_slice = slice(start, start + slice_row_count)
        chunk_slice = without_targets.take(row_slice)
        inputs = KernelInputs(layout, chunk_slice)
        features = inputs.build_sparse_matrix() if is_sparse else inputs.build_dense_matrix()
        residuals = features[:, layout.positions[nonzero]] @ coefs[:, nonzero].T
        residuals -= as_matrix(targets, row_slice)
        if chunk_slice.offset is not None:
            residuals += chunk_slice.offset[:, None]
        weighted = residuals if chunk_slice.sample_weight is None else residuals * chunk_slice.sample_weight[:, None]
        gradients += (features.T @ weighted)[layout.positions].T
        squared_errors += np.einsum("ij,ij->j", weighted, residuals)
    return gradients, squared_errors


def _select_moment_tables(prepared: PreparedChunk) -> LookupTables | None:
    """Return the lookup tables if the model is one tabulated curve, and `_expand_from_moments` is worth trying."""
    layout = prepared.layout
    row_count = prepared.inputs.row_count
    curve_index = 1 if layout.has_intercept else 0
    if len(layout.terms) != curve_index + 1 or layout.feature_count < _MIN_MOMENT_FEATURE_COUNT or layout.functions:
        return None
    if row_count * estimate_gram_nanoseconds(layout) < _MIN_MOMENT_NANOSECONDS or prepared.tables is None:
        return None
    table = prepared.tables.tables[curve_index]
    if table.covered_fraction < 1 or row_count < _MIN_ROWS_PER_CELL * table.cell_count:
        return None
    return prepared.tables


def _expand_from_moments(
    prepared: PreparedChunk, tables: LookupTables, loss: Loss, coefs: Array, columns: Sequence[tuple[Array, int]]
) -> GramResult | None:
    """Compute the Gram matrix of one curve at a cost for each row that is independent of its feature count.

    In each cell of the table the features are polynomials of degree 7 in u, so their products follow from the moments
    Σ h·u⁰ … Σ h·u¹⁴. The result is None if the table is not accurate enough.
    """
    vectors = tables.expand(coefs)
    if vectors is None:
        return None
    totals_count = 3  # see `matvec.MOMENTS`
    arguments = loss.build_arguments(matvec.MOMENTS)
    totals = prepared.launch(arguments, vectors, tables, totals_count, columns, loss.parameters)
    moments = totals[HEADER : HEADER + totals_count * tables.length]
    gradient_moments, low_moments, high_moments = moments.reshape(totals_count, -1)
    matrix = tables.compute_gram(low_moments, high_moments)
    if not prepared.layout.has_intercept:
        matrix = matrix[1:, 1:]
    (table,) = tables.tables.values()
    diagonal = matrix.diagonal()
    curve_diagonal = diagonal[-len(table.feature_magnitudes) :]
    min_diagonal = _MIN_MOMENT_DIAGONAL * diagonal.max() * table.feature_magnitudes**2
    if not (curve_diagonal >= min_diagonal).all():
        return None
    gradients = tables.gather(gradient_moments)[None]
    pearson_chi2 = np.array([totals[PEARSON_CHI2]])
    return GramResult(DenseHessian(matrix), gradients, pearson_chi2, float(totals[LOSS]), totals[MIN_ROW_HESSIAN])


def split_by_sign(row_weights: Array, indices: Array) -> list[tuple[float, list[int]]]:
    """For the signs 1 and −1, list those `indices` at which `row_weights`, shape (p, n), has a value of that sign."""
    has_positive_part = ~(row_weights.max(1) <= 0)  # true for NaN, which must reach the result
    has_negative_part = row_weights.min(1) < 0
    parts = [(1.0, indices[has_positive_part[indices]].tolist()), (-1.0, indices[has_negative_part[indices]].tolist())]
    return [(sign, part_indices) for sign, part_indices in parts if part_indices]


def add_weighted_grams(
    layout: DesignLayout, row_weights: Array, indices: list[int], sign: float, chunk: Chunk, out: GramBatch
) -> None:
    """Add Φᵀ·diag(w)·Φ to matrix k of `out` for each k in `indices`. w is the part of row_weights[k] of this sign.

    The kernel takes square roots of the weights, so each sign needs a call of its own (see `split_by_sign`).
    """
    prepared = get_prepared(layout, chunk)
    tables = _select_moment_tables(prepared)
    while indices and tables is not None:
        magnitudes = np.maximum(sign * row_weights[indices[0]], 0.0)
        columns = [(magnitudes, TARGET), (magnitudes, WEIGHT)]  # the squared loss's Hessian is the weight, for any y
        result = _expand_from_moments(prepared, tables, SQUARED_LOSS, np.zeros((1, layout.feature_count)), columns)
        if result is None:
            break
        out.dense[indices[0]] += sign * result.hessian.to_dense()
        indices = indices[1:]
    if not indices:
        return

    truncation = select_truncated_layout(layout, chunk.row_count)
    order = None
    if truncation is not None:
        layout, feature_indices = truncation
        prepared = get_prepared(layout, chunk)
        order = np.argsort(feature_indices)
    accumulator = GramAccumulator(layout, max(layout.shape.dense_count, 1), chunk.row_count)
    batch_size = max(1, _MAX_BATCH_VALUES // (accumulator.size + accumulator.scratch_size))
    add = np.add if sign > 0 else np.subtract
    for batch in itertools.batched(indices, batch_size, strict=False):
        config = _configure_weighted_launch(accumulator, len(batch), chunk.row_count)
        weights = [row_weights[k] for k in batch]
        totals = _launch(prepared, config, KernelArguments(accumulator.mode), np.array([[sign]]), weights)
        matrices = accumulator.unpack_matrices(totals[HEADER:].reshape(len(batch), accumulator.size))
        if order is not None:
            matrices = matrices._replace(dense=matrices.dense[:, order][:, :, order])
        for out_part, part in zip(out, matrices, strict=True):
            if part.size:
                for k, matrix in zip(batch, part, strict=True):
                    add(out_part[k], matrix, out=out_part[k])


def _configure_weighted_launch(accumulator: GramAccumulator, weight_count: int, row_count: int) -> LaunchConfig:
    layout = accumulator.layout
    slot_count = accumulator.slot_count
    scratch_size = accumulator.scratch_size
    if weight_count > 1:
        slot_count += layout.entries_per_row  # for the unscaled features
        if scratch_size:  # each weight gets an integer number of slots, so allow one for rounding
            scratch_size += MAX_TILE_ROW_COUNT + PAD
    product_nanoseconds = estimate_gram_nanoseconds(layout, 0, row_count) - layout.nanoseconds
    return LaunchConfig(
        gram.run_weighted_gram_pass,
        slot_count,
        accumulator.tile_row_count,
        HEADER + weight_count * accumulator.size,
        layout.nanoseconds + weight_count * product_nanoseconds,
        INITIAL_HEADER,
        scratch_size=weight_count * scratch_size,
    )
