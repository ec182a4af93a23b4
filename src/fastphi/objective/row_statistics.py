"""Sums over one chunk that `DesignMatrix` does not provide, for a family of one predictor."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix, Loss
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..engine.terms import INTERCEPT
from ..families import Family
from ..linalg.hessian import Hessian
from ..sources.base import combine_pairwise
from ..sources.chunk import Chunk
from ..sources.weights import WeightSummary

_OFFSET_LAYOUT = DesignLayout([INTERCEPT])  # with the coefficient 0, its η is a chunk's offset


def evaluate_families(
    layout: DesignLayout,
    families: Sequence[Family],
    output: int,
    weight_summary: WeightSummary,
    coef: Array,
    multiplicity: float,
    chunk: Chunk,
) -> Array:
    """Return one row for each family: its loss, followed by its `compute_likelihood_statistics`."""
    totals = []
    for chunk_slice in iter_row_slices(chunk):
        y = chunk_slice.targets[output]
        eta = DesignMatrix(layout, chunk_slice).matvec(coef)  # computed once for all the families
        sample_weight = chunk_slice.sample_weight
        matrix = DesignMatrix(_OFFSET_LAYOUT, Chunk(len(y), {}, targets=[y], sample_weight=sample_weight, offset=eta))
        unscaled_weight = None
        if sample_weight is not None and not weight_summary.are_all_one:
            unscaled_weight = sample_weight / np.float64(multiplicity)
        slice_totals = []
        for family in families:
            loss = matrix.evaluate_loss(family.get_loss(), np.zeros(1), with_gradient=False)
            statistics = family.compute_likelihood_statistics(y, unscaled_weight, weight_summary)
            slice_totals.append(np.append(loss, multiplicity * statistics))
        totals.append(slice_totals)
    return np.sum(totals, 0)


def sum_pearson_chi2(layout: DesignLayout, family: Family, output: int, coef: Array, chunk: Chunk) -> float:
    """Return Σ row_gradient²/row_information."""
    loss = family.get_loss(use_expected_hessian=True)
    total = 0.0
    for chunk_slice in iter_row_slices(chunk):
        _, row_gradient, row_information = DesignMatrix(layout, chunk_slice).evaluate_rows(loss, coef, output)
        is_positive = row_information > 0
        total += float(np.sum(row_gradient[is_positive] ** 2 / row_information[is_positive]))
    return total


def sum_signed_hessian(layout: DesignLayout, loss: Loss, output: int, coef: Array, chunk: Chunk) -> Hessian:
    """Return Φᵀ·diag(row_hessian)·Φ. Unlike `DesignMatrix.expand_loss`, it allows a negative row Hessian."""
    matrices = (DesignMatrix(layout, chunk_slice) for chunk_slice in iter_row_slices(chunk))
    hessians = (matrix.compute_gram(matrix.evaluate_rows(loss, coef, output).hessian) for matrix in matrices)
    return combine_pairwise(hessians, operator.add)
