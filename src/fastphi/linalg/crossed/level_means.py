"""The part of V = A⁻¹ that belongs to the categories' weighted means Mᵀ·x, where A = C + S.

The means can have a huge variance, which every level shares, so they are solved for and not sampled.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from .pinned_system import PinnedSystem
from .system import LevelSystem

_RELATIVE_ATOL = 1e-6  # the squared error of a solution, relative to its mean's variance if the levels were independent
_PROBE_ATOL = 0.05  # a probe has a residual of about 1 along each eigenvector, so this tolerance misses none
_MIN_EIGENVALUE = 1e-14  # of the means' correlation matrix; a smaller one is rounding error
_MAX_UNREPEATED_CONDITION = 1e6  # of that matrix; above it, one orthonormalisation leaves too much rounding error


class LevelMeans(NamedTuple):
    """V − F·Fᵀ is the covariance given Fᵀ·A·x = 0 for any F with Fᵀ·A·F = I, however inexact the solve is."""

    factor: Array  # (size, k): F = V·M·(Mᵀ·V·M)^(−1/2)
    product: Array  # (size, k): U = A·F
    is_determined: Array  # (size,): the feature is inactive, or the only one of its mean
    inverse_eigenvalue: float  # about 1/λ for the smallest eigenvalue λ of the equilibrated A, given the means
    solutions: Array  # on the crossed features, for a warm start
    iteration_count: int
    is_converged: bool


def _build_mean_weights(system: LevelSystem) -> Array:
    """Return Mᵀ: a row of level weights for each row of each category's indices, and 0 at inactive features."""
    matrix = system.matrix
    means = [
        (features, weights)
        for indices, weights in zip(matrix.category_indices, matrix.level_weights, strict=True)
        for features in indices
    ]
    mean_weights = np.zeros((len(means), matrix.size))
    for row, (features, weights) in zip(mean_weights, means, strict=True):
        row[features] = weights
    mean_weights *= system.is_active
    return mean_weights


def _compute_whitening(gram: Array) -> tuple[Array, float]:
    """Return T with Tᵀ·gram·T = I and as many columns as the rank, and the condition number after equilibration."""
    diagonal = gram.diagonal()
    scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    values, vectors = np.linalg.eigh(gram * scales * scales[:, None])
    is_kept = values > _MIN_EIGENVALUE
    whitening = scales[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])
    return whitening, values.max(initial=0) / values[is_kept].min(initial=np.inf)


def orthonormalize_vectors(system: LevelSystem, vectors: Array) -> tuple[Array, Array]:
    """Return a basis F of the span of `vectors` with Fᵀ·A·F = I, and A·F."""
    for _ in range(2):
        product = system.matvec(vectors)
        whitening, condition = _compute_whitening(vectors.T @ product)
        vectors = vectors @ whitening
        if condition < _MAX_UNREPEATED_CONDITION:
            break
    return vectors, product @ whitening


def solve_level_means(pinned: PinnedSystem, diagonal: Array, start: Array | None) -> LevelMeans:
    """Solve for V·M, and in the same passes for a random probe √diag(A)·e, as one step of inverse iteration.

    `diagonal` is that of A, and `start` the `solutions` of a similar system.
    """
    system = pinned.system
    crossed = system.matrix.crossed_features
    mean_weights = _build_mean_weights(system)
    is_determined = ~system.is_active
    has_one_feature = np.count_nonzero(mean_weights, 1) == 1
    is_determined[mean_weights.argmax(1)[has_one_feature]] = True
    independent_solutions = mean_weights / np.where(diagonal > 0, diagonal, np.inf)
    solutions = np.zeros((len(diagonal), len(mean_weights) + 1))
    iteration_count, is_converged = 0, True
    if pinned.is_nonsingular:
        probe = np.zeros(len(diagonal))
        probe[crossed] = np.sqrt(diagonal[crossed]) * np.random.default_rng(0).standard_normal(len(probe[crossed]))
        if start is not None:
            solutions[crossed] = start
        atol = np.append(_RELATIVE_ATOL * np.vecdot(mean_weights, independent_solutions), _PROBE_ATOL)
        report = pinned.solve(np.column_stack([*mean_weights, probe]), solutions, atol)
        iteration_count, is_converged = report.iteration_count, report.is_converged
    else:  # M may be outside the range of A
        solutions[:, :-1] = independent_solutions.T
    factor, product = orthonormalize_vectors(system, solutions[:, :-1])
    conditional_probe = solutions[:, -1] - factor @ (solutions[:, -1] @ product)
    inverse_eigenvalue = float(np.sqrt(diagonal[crossed] @ conditional_probe[crossed] ** 2))
    return LevelMeans(
        factor, product, is_determined, inverse_eigenvalue, solutions[crossed].copy(), iteration_count, is_converged
    )
