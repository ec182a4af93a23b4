"""The probabilities of classes, and their intervals, for any family whose target is a class.

The family describes each class by the odds against it: 1/p − 1 = Σⱼ exp(loadingsⱼ·η + constantsⱼ), where the constants
may depend on parameters θ that were fitted jointly with the coefficients.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array
from scipy import special

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..families import Family
from ..families.structure import ClassOdds
from ..linalg.block_diagonal import sum_row_squares
from ..sources.chunk import Chunk
from .intervals import ErrorModel

_NULL_SPACE_RTOL = 1e-12  # a smaller squared component in the null space, relative to the variance, is rounding error


def _compute_exponents(odds: ClassOdds, eta: Array) -> Array:
    """Return loadings·η + constants, of the shape (summands, n). `eta` is (outputs, n)."""
    return odds.loadings @ eta + odds.constants[:, None]


def compute_log_odds(family: Family, eta: Array, class_index: int) -> Array:
    """Return log(p / (1 − p)) of one class for each row, accurately also where p is near 0 or 1."""
    return -special.logsumexp(_compute_exponents(family.get_class_odds(class_index), eta), 0)


def compute_log_probabilities(family: Family, eta: Array, class_indices: Array) -> Array:
    """Return log p of each row's class in `class_indices`."""
    log_odds = np.empty(len(class_indices))
    for class_index in np.unique(class_indices).tolist():
        is_member = class_indices == class_index
        log_odds[is_member] = compute_log_odds(family, eta[:, is_member], class_index)
    return special.log_expit(log_odds)


class _PredictorFactors(NamedTuple):
    """Φ·F for each output, where F is the output's covariance factor. All outputs share the columns of F."""

    dense: Array  # (outputs, n, dense columns)
    null: Array  # (outputs, n, nullity)
    sparse: list[Any]  # an (n, sparse columns) matrix for each output; empty if F has no sparse columns


def count_values_per_row(error_models: list[ErrorModel], layout: DesignLayout) -> int:
    """Estimate how many numbers `compute_probability_bounds` holds in memory for each row."""
    factor = error_models[0].covariance
    column_count = factor.dense_factor.shape[1] + factor.null_space.shape[1]
    if not factor.sparse_factor.shape[1]:
        return len(error_models) * column_count + layout.feature_count
    max_row_entries = int(np.diff(factor.sparse_factor.tocsr().indptr).max())
    return len(error_models) * (column_count + max_row_entries)


def compute_probability_bounds(
    error_models: list[ErrorModel], layout: DesignLayout, tail_probability: float, eta: Array, chunk: Chunk
) -> Array:
    """Return the bounds of each class's probability, of the shape (n, 2, classes). `eta` is (outputs, n).

    They are the Wald bounds of the log-odds log(p / (1 − p)), mapped back. The variance is by the delta method, from
    the joint covariance of all outputs' η and of θ.
    """
    error_model = error_models[0]
    classes = error_model.family.classes
    assert classes is not None
    factors = _multiply_factors(error_models, layout, chunk)
    bounds = np.empty((chunk.row_count, 2, len(classes)))
    for class_index in range(len(classes)):
        odds = error_model.family.get_class_odds(class_index)
        exponents = _compute_exponents(odds, eta)
        log_odds = -special.logsumexp(exponents, 0)
        summand_fractions = np.exp(exponents + log_odds)
        eta_gradient = -odds.loadings.T @ summand_fractions
        parameter_gradient = -summand_fractions.T @ odds.constant_jacobian
        variance = _compute_variance(factors, eta_gradient, error_model, parameter_gradient)
        half_width = error_model.compute_half_width(tail_probability, variance)
        bounds[:, 0, class_index] = special.expit(log_odds - half_width)
        bounds[:, 1, class_index] = special.expit(log_odds + half_width)
    return bounds


def _multiply_factors(error_models: list[ErrorModel], layout: DesignLayout, chunk: Chunk) -> _PredictorFactors:
    factors = [error_model.covariance for error_model in error_models]
    has_sparse_columns = factors[0].sparse_factor.shape[1] > 0
    features = DesignMatrix(layout, chunk).materialize(sparse=has_sparse_columns)
    return _PredictorFactors(
        dense=np.array([features @ factor.dense_factor for factor in factors]),
        null=np.array([features @ factor.null_space for factor in factors]),
        sparse=[features @ factor.sparse_factor for factor in factors if has_sparse_columns],
    )


def _compute_variance(
    factors: _PredictorFactors, eta_gradient: Array, error_model: ErrorModel, parameter_gradient: Array
) -> Array:
    """The variance of a function of η and θ with these gradients, (outputs, n) and (n, len(θ)); inf if undetermined."""
    parameter_factor = error_model.joint_parameter_factor
    dense = np.einsum("kn,knj->nj", eta_gradient, factors.dense)
    null = np.einsum("kn,knj->nj", eta_gradient, factors.null)
    if parameter_factor is not None:
        dense += parameter_gradient @ parameter_factor.dense_factor
        null += parameter_gradient @ parameter_factor.null_space
    variance = sum_row_squares(dense)

    if factors.sparse:
        weighted_factors = list(map(_scale_rows, factors.sparse, eta_gradient, strict=True))
        sparse = sum(weighted_factors[1:], weighted_factors[0])
        if parameter_factor is not None:
            parameter_rows = scipy.sparse.csr_array(parameter_factor.sparse_factor, copy=True)
            parameter_rows.resize(parameter_rows.shape[0], sparse.shape[1])  # unseen levels add columns at the end
            sparse += scipy.sparse.csr_array(parameter_gradient) @ parameter_rows
        variance += sum_row_squares(sparse)
    return np.where(sum_row_squares(null) > _NULL_SPACE_RTOL * variance, np.inf, variance)


def _scale_rows(matrix: Any, multipliers: Array) -> Any:
    return scipy.sparse.diags_array(multipliers) @ matrix
