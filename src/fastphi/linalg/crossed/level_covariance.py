"""Estimate the levels' covariance at the least cost, by choosing between more samples and a factorisation.

Samples suffice for a level that is nearly independent of the other crossed levels. Nested categories and weakly
connected levels would need about 1,000, so parts of the matrix are then inverted instead, within budgets that follow
from the cost of those samples. The budgets are counts of operations, so the result is repeatable.
"""

import itertools
import math

import numpy as np
from numpy import ndarray as Array

from ...errors import ConvergenceWarning, emit_warning
from ...kernels.crossed.sampling import find_max_pair_weights
from .control_variates import ControlVariate
from .covariance_estimator import MAX_SAMPLE_COUNT, CovarianceEstimator, LevelCovariance
from .level_blocks import get_block_diagonals
from .matrix import CategoryRows
from .partial_inverse import get_max_dense_size
from .sampler import BATCH_SIZE
from .submatrix_control import build_submatrix_control_variate
from .system import LevelSystem

__all__ = ["LevelCovariance", "estimate_level_covariance", "refine_level_covariance"]

_MIN_INFLUENCE = 0.04  # levels with less are sampled; 16 samples suffice for twice this fraction
_MIN_SAVED_BATCH_COUNT = 3  # a factorisation is not worth trying for fewer
_EXACT_BUDGET_FRACTION = 0.5  # of the samples' cost, for an exact inverse, whose dense part may take twice its budget
_SAMPLE_GROWTH = 1.5  # between two estimates of the required count, which falls with their noise
_BUDGET_GROWTH = 4  # from one factorisation to the next, so that the discarded ones cost a third of the last
_MAX_NOISE_RATIO = 1.5  # between two estimates of the same required sample count
_DEFLATION_BATCH_COUNT = 2  # the cost of a round of deflation, with its new first batch
_MAX_DEFLATED_RATIO = 0.7  # deflation ends once a round leaves more of the required samples
_MAX_DEFLATED_VALUE_COUNT = 1 << 23  # of the deflated directions, which several arrays hold
_MIN_CORRELATED_FRACTION = 0.1  # a category whose median level has this sampled fraction is correlated as a whole
_MIN_CROSSED_FRACTION = 0.3  # of a level's weight; with less after elimination, it is nested with eliminated levels
_MIN_NESTED_FRACTION = 0.9  # of the rows, which must agree with one outer level for each inner one


def estimate_level_covariance(
    system: LevelSystem, diagonals: Array, sample_count: int, previous: LevelCovariance | None = None
) -> LevelCovariance:
    """Estimate the covariance from at least `sample_count` samples, with the errors of the traces for `diagonals`.

    `diagonals` has the shape (k, size). The random numbers are fixed, so the result is repeatable and smooth in C and
    S, and more samples extend fewer. `previous`, of a similar system with the same rows, only saves iterations.
    """
    estimator = CovarianceEstimator(system, diagonals, previous)
    if sample_count >= _MIN_SAVED_BATCH_COUNT * BATCH_SIZE and not estimator.control.is_exact:
        sampling_nanoseconds = estimator.batch_nanoseconds * sample_count / BATCH_SIZE
        _invert_exactly(estimator, _EXACT_BUDGET_FRACTION * sampling_nanoseconds)
    estimator.extend(sample_count)
    return estimator.build_result()


def refine_level_covariance(system: LevelSystem, previous: LevelCovariance | None = None) -> LevelCovariance:
    """Estimate the covariance from as many samples as make every level's standard error right to 10%.

    A `ConvergenceWarning` is issued if a solve does not converge, or the sample count reaches its limit.
    """
    estimator = CovarianceEstimator(system, np.zeros((0, system.matrix.size)), previous)
    estimator.extend(BATCH_SIZE)
    _improve_control(estimator)
    while (required := estimator.count_required_samples()) > estimator.sample_count:
        estimator.extend(min(required, int(_SAMPLE_GROWTH * estimator.sample_count)))
    if not estimator.has_converged:
        _warn_of_inaccurate_errors("an iterative solve did not converge")
    elif required == MAX_SAMPLE_COUNT:
        _warn_of_inaccurate_errors(f"sampling reached its limit of {MAX_SAMPLE_COUNT:,} samples")
    return estimator.build_result()


def _warn_of_inaccurate_errors(reason: str) -> None:
    message = f"the standard errors of the crossed levels may be off by more than 10%, since {reason}"
    emit_warning(ConvergenceWarning, f'{message}; add a penalty, or use solver="newton" if the levels are few enough')


def _improve_control(estimator: CovarianceEstimator) -> None:
    """After the first batch, try factorisations of growing budgets while they cost less than the samples would."""
    batch_count = _MIN_SAVED_BATCH_COUNT
    min_influence = _MIN_INFLUENCE
    base = influences = None
    while estimator.count_required_samples() > batch_count * BATCH_SIZE:
        budget = batch_count * estimator.batch_nanoseconds
        crossed_size = sum(indices.size for indices in estimator.layout.category_indices[1:])
        if crossed_size <= get_max_dense_size(budget) and _invert_exactly(estimator, budget):
            return
        if base is None or influences is None:
            base, influences = _prepare_factorizations(estimator, budget)
        is_selected = [influence > min_influence for influence in influences]
        if any(selection.any() for selection in is_selected):
            _evaluate_control(estimator, build_submatrix_control_variate(estimator.system, base, is_selected, budget))
        _deflate_while_cheaper(estimator)
        batch_count *= _BUDGET_GROWTH
        min_influence /= _BUDGET_GROWTH


def _deflate_while_cheaper(estimator: CovarianceEstimator) -> None:
    """Deflate while that saves many samples, as it does where a few directions dominate the noise."""
    cost = _DEFLATION_BATCH_COUNT * BATCH_SIZE
    previous_count = math.inf
    while 2 * cost < (count := estimator.count_required_samples()) < _MAX_DEFLATED_RATIO * previous_count:
        if estimator.deflated_value_count > _MAX_DEFLATED_VALUE_COUNT:
            return
        estimator.deflate()
        estimator.extend(BATCH_SIZE)
        previous_count = count


def _invert_exactly(estimator: CovarianceEstimator, budget: float) -> bool:
    """Adopt B = A⁻¹ if it takes about `budget` nanoseconds at most, and return whether it did."""
    all_levels = [np.ones(indices.shape[1], bool) for indices in estimator.layout.category_indices[1:]]
    control = build_submatrix_control_variate(estimator.system, estimator.control, all_levels, budget)
    return control is not None and control.is_exact and estimator.try_control(control)


def _evaluate_control(estimator: CovarianceEstimator, control: ControlVariate | None) -> None:
    """Repeat the first batch with `control`, and keep it unless it needs more samples than the current one."""
    previous_control = estimator.control
    previous_count = estimator.count_required_samples()
    if not estimator.try_control(control):
        return
    estimator.extend(BATCH_SIZE)
    if estimator.count_required_samples() > _MAX_NOISE_RATIO * previous_count:
        estimator.try_control(previous_control)
        estimator.extend(BATCH_SIZE)


def _prepare_factorizations(estimator: CovarianceEstimator, budget: float) -> tuple[ControlVariate, list[Array]]:
    """Return the control variate for the levels that are not selected, and the influences that select the others.

    A category that crosses the eliminated one cannot be selected as a whole, since their submatrix has an entry for
    each row. If it is nested with another such category, those two are factorised alone. Otherwise, as for the periods
    of a panel, it is left to deflation.
    """
    system = estimator.system
    categories = system.matrix.get_rows()[0]
    crossed = range(1, len(categories))
    fractions = _compute_sampled_fractions(estimator)
    crossing = [c for c in crossed if _crosses_eliminated_levels(system, c)]
    excluded = {c for c in crossing if np.median(fractions[c]) > _MIN_CORRELATED_FRACTION}
    pairs = [pair for pair in itertools.combinations(crossing, 2) if excluded.intersection(pair)]
    nested = {c for a, b in pairs if _are_nested(categories[a], categories[b]) for c in (a, b)}
    if nested:
        is_selected = [np.full(len(fractions[c]), c in nested) for c in crossed]
        control = build_submatrix_control_variate(
            system, estimator.control, is_selected, budget, includes_eliminated=False
        )
        _evaluate_control(estimator, control)
    influences = _compute_influences(estimator)
    return estimator.control, [influences[c - 1] * (c not in excluded | nested) for c in crossed]


def _crosses_eliminated_levels(system: LevelSystem, category: int) -> bool:
    """Return whether the Schur complement keeps much of the diagonal of a typical level."""
    inverse_fractions = get_block_diagonals(system.matrix.blocks[category] * system.inverse_blocks[category])
    return bool(_MIN_CROSSED_FRACTION * np.median(inverse_fractions) < 1)


def _are_nested(first: CategoryRows, second: CategoryRows) -> bool:
    """Return whether the level of the larger category determines that of the smaller, in most rows."""
    inner, outer = (first, second) if first.indices.shape[1] > second.indices.shape[1] else (second, first)
    outer_levels = np.zeros(inner.indices.shape[1], np.int32)
    outer_levels[inner.levels] = outer.levels
    return bool((outer_levels[inner.levels] == outer.levels).mean() > _MIN_NESTED_FRACTION)


def _compute_sampled_fractions(estimator: CovarianceEstimator) -> list[Array]:
    """Return the largest sampled fraction of each level's variances: (level_count,) for each category."""
    fractions = []
    for blocks, sampled_blocks in zip(*estimator.compute_blocks(), strict=True):
        variances = get_block_diagonals(blocks)
        fractions.append((get_block_diagonals(sampled_blocks) / np.where(variances > 0, variances, np.inf)).max(0))
    return fractions


def _compute_influences(estimator: CovarianceEstimator) -> list[Array]:
    """Return for each crossed level about the largest sampled fraction of a variance that it causes.

    The level's sampled fraction measures its correlation with other crossed levels. For an eliminated level i with the
    proportion s of its weight in the level j, the fraction is at most Σⱼ s²·hⱼ/hᵢ ≤ maxⱼ s·hⱼ/hᵢ, where h is a level's
    variance averaged over its rows.
    """
    matrix = estimator.system.matrix
    (eliminated, *crossed), weights, _ = matrix.get_rows()
    weights = np.abs(weights)
    eliminated_energies, *crossed_energies = (  # h times the level's weight
        np.abs(np.einsum("abg,abg->g", blocks, covariance))
        for blocks, covariance in zip(matrix.blocks, estimator.compute_blocks()[0], strict=True)
    )
    scales = 1 / np.where(eliminated_energies > 0, eliminated_energies, np.inf)
    crossed_fractions = _compute_sampled_fractions(estimator)[1:]
    influences = []
    for category, energies, fractions in zip(crossed, crossed_energies, crossed_fractions, strict=True):
        level_weights = np.bincount(category.levels, weights, len(energies))
        scratch, pair_weights = np.zeros((2, len(energies)))
        find_max_pair_weights(eliminated.levels, category.levels, weights, scales, scratch, pair_weights)
        influences.append(
            np.maximum(pair_weights * energies / np.where(level_weights > 0, level_weights, 1), fractions)
        )
    return influences
