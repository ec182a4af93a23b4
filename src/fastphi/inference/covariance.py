"""Standard errors and covariance matrices of the reported coefficients.

A `CovarianceFactor` F gives the covariance F·Fᵀ of the solver's coefficients at dispersion 1. The reported coefficients
are R·C times those, where C is the centring and R the reparameterization, so their factor is R·C·F.
"""

import math

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_FEATURES_FOR_HESSIAN, check_feature_count
from ..engine.threads import limit_blas_threads
from ..fitting.covariance_factor import CovarianceFactor
from ..fitting.result import FitResult

_SOLVE_BATCH_SIZE = 256  # right-hand sides; it bounds the memory of an iterative solve


def compute_standard_errors(
    result: FitResult, factors: list[CovarianceFactor], dispersions: list[float]
) -> list[Array]:
    """Return a vector in the layout's order for each output; NaN where the data do not determine a coefficient."""
    distinct_factors = {id(factor): factor for factor in factors}  # the outputs of least squares may share one
    unit_errors = {
        key: factor.compute_standard_errors(result.reparameterization, result.centring)
        for key, factor in distinct_factors.items()
    }
    return [
        math.sqrt(dispersion) * unit_errors[id(factor)] for factor, dispersion in zip(factors, dispersions, strict=True)
    ]


def compute_covariance_matrix(
    result: FitResult, factors: list[CovarianceFactor], dispersion: float, stderr: Array
) -> Array:
    """Return the joint covariance of k outputs whose factors share their columns: Cov(a, b) = dispersion·F_a·F_bᵀ.

    `stderr` is (m, k), in the user's order. The result is (m·k, m·k), in the order of `stderr.ravel()`. The row and
    column of a coefficient are NaN if its standard error is NaN, and exactly 0 if its standard error is 0.
    """
    layout = result.layout
    free_count = (layout.feature_count - layout.has_intercept) * result.specification.family.basis_copy_count
    check_feature_count(free_count, MAX_FEATURES_FOR_HESSIAN, "a covariance matrix", "use stderr or interval")

    if factors[0].is_conditional:
        covariance = dispersion * _solve_covariance(result, factors[0])
    else:
        joint_factor = np.stack([_compute_user_factor(result, factor) for factor in factors], 1)
        joint_factor = joint_factor.reshape(stderr.size, -1)
        joint_factor *= math.sqrt(dispersion)
        joint_factor[stderr.ravel() == 0] = 0
        covariance = joint_factor @ joint_factor.T
    is_undetermined = np.isnan(stderr.ravel())
    covariance[is_undetermined] = np.nan
    covariance[:, is_undetermined] = np.nan
    return covariance


def _compute_user_factor(result: FitResult, factor: CovarianceFactor) -> Array:
    """R·C·F as a dense array, with its rows in the user's order."""
    matrix = factor.dense_factor
    if factor.sparse_factor.shape[1]:
        matrix = np.hstack([matrix, factor.sparse_factor.toarray()])
    return _to_user_rows(result, matrix)


def _to_user_rows(result: FitResult, matrix: Array) -> Array:
    """R·C·matrix, with its rows in the user's order."""
    reparameterization = result.reparameterization
    return reparameterization.to_user_order(reparameterization.to_coefficients(result.centring(matrix)))


def _solve_covariance(result: FitResult, factor: CovarianceFactor) -> Array:
    """Return the exact covariance of an iterative fit at dispersion 1, by one solve for each coefficient."""
    solve = factor.get_solver()
    if solve is None:
        raise ValueError(
            "covariance needs the covariances between the levels of several large categories, which a saved or pickled "
            'model lacks, as does one of several linear predictors; use stderr or interval, or fit with solver="newton"'
        )
    size = result.layout.feature_count
    covariance = np.empty((size, size))
    with limit_blas_threads():
        for start in range(0, size, _SOLVE_BATCH_SIZE):
            unit_vectors = np.eye(size, min(_SOLVE_BATCH_SIZE, size - start), -start)
            covariance[:, start : start + _SOLVE_BATCH_SIZE] = _to_user_rows(result, solve(unit_vectors))
    covariance = _to_user_rows(result, covariance.T)
    covariance += covariance.T
    covariance /= 2
    return covariance
