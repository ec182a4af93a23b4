"""Score statistics for the hypothesis that a smoothed term is 0 (docs/method.md).

Let θ be a term's coordinates, V their block of (Hessian + penalty)⁻¹ and S their penalty. Then u = V⁻¹·θ is the score
of the term at 0, with the other terms integrated out, and its information is V⁻¹ − S. Neither depends on the term's
smoothing parameters. Under a strong penalty the difference loses its digits to cancellation, so it is computed as
V⁻¹·[(H + S)⁻¹·H] on the block, where H is the Hessian.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import linalg

from ..bases import AtomicBasis, Linear
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm, can_represent, collect_columns
from ..linalg.block_diagonal import sum_row_squares
from ..solvers.influence import Influence
from ..solvers.penalties import Smoothing
from ..solvers.state import SolverResult

_DIAGONAL_JITTER = 1e-13  # keeps a correlation matrix invertible where the data do not determine a direction
_MIN_RELATIVE_INFORMATION = 1e-8  # of the largest eigenvalue; a smaller one is mostly rounding error
_MIN_EDF = 1e-13  # of one coefficient; a smaller one is mostly rounding error
_PRIOR_RTOL = 1e-6  # directions whose prior precisions agree this closely are equally smooth
# Unpenalised directions get this fraction of a term's smallest prior precision, so that they rank as the smoothest.
_UNPENALISED_PRECISION = 0.1
_NESTING_RATIO = 1.3  # between the sizes of successive nested tests, so that their count grows logarithmically


class QuadraticForm(NamedTuple):
    """At dispersion 1 and under the null hypothesis, `statistic` is distributed as Σ cⱼ·χ²₁."""

    statistic: float
    weight_sum: float  # Σ c
    square_sum: float  # Σ c²
    cube_sum: float  # Σ c³

    @classmethod
    def from_weights(cls, weights: Array, chi_squares: Array) -> QuadraticForm:
        return cls(float(weights @ chi_squares), *(float(np.sum(weights**power)) for power in (1, 2, 3)))


class _Block(NamedTuple):
    """Some of the coordinates θ of one term."""

    features: slice
    mask: Array


def _get_prior_precisions(penalty: Smoothing, block: _Block) -> Array:
    """Return the prior precisions of the block's coordinates, up to a common factor.

    They are the weights of the term's last penalty component, which grow with a direction's roughness.
    """
    component_index = max(index for index, features in enumerate(penalty.term_features) if features == block.features)
    precisions = penalty.components[component_index, block.features]
    return np.maximum(precisions, _UNPENALISED_PRECISION * precisions[precisions > 0].min())[block.mask]


def _iter_margins(term: LayoutTerm) -> Iterator[tuple[tuple[AtomicBasis, ...], Array]]:
    """For each proper margin of a product: its atoms, and a mask of the coordinates that vary with just those."""
    shape = [factor.feature_count for factor in term.factors]
    # Along each of these axes, the first coordinate is the constant function.
    split_axes = [axis for axis, atom in enumerate(term.atoms) if atom.sums_to_one and not atom.is_shrunk]
    for count in range(1, len(term.atoms)):
        for constant_axes in itertools.combinations(split_axes, count):
            mask = np.ones(shape, bool)
            for axis in split_axes:
                np.moveaxis(mask, axis, 0)[slice(1, None) if axis in constant_axes else 0] = False
            yield tuple(atom for axis, atom in enumerate(term.atoms) if axis not in constant_axes), mask.ravel()


def _assign_blocks(terms: list[LayoutTerm], penalty: Smoothing) -> dict[int, list[_Block]]:
    """The coordinates that each term's test covers, by its first feature. The term's own block comes first.

    A product keeps the coordinates of a margin that has more features than the separate term of that margin. The
    reported effect of the separate term includes those coordinates, so its test must too. The two blocks overlap in
    span, so either could appear insignificant if it were tested alone, given the other.
    """
    blocks = {term.features.start: [_Block(term.features, penalty.is_free[term.features].copy())] for term in terms}
    for product in terms:
        product_mask = blocks[product.features.start][0].mask
        if product.definition.categories and any(atom.is_shrunk for atom in product.atoms):
            continue  # a random effect has the population mean 0, so its margins are 0
        for atoms, margin_mask in _iter_margins(product):
            if not (margin_mask & product_mask).any():
                continue
            for term in terms:
                if can_represent(term.atoms, atoms) and collect_columns(term.atoms) == collect_columns(atoms):
                    blocks[term.features.start].append(_Block(product.features, margin_mask & product_mask))
                    product_mask &= ~margin_mask
                    break
    return blocks


def _multiply_hessian_factor(result: SolverResult, features: slice) -> Array:
    """Return the rows `features` of H·R, where R is the dense factor of (H + S)⁻¹. They must not be grouped."""
    if result.influence is not None:
        return result.influence.hessian_product[features]
    assert result.quadratic_model is not None and result.factorization is not None
    return result.quadratic_model.hessian.multiply_rows(features, result.factorization.dense_factor)


def _compute_score(result: SolverResult, penalty: Smoothing, blocks: list[_Block]) -> tuple[Array, Array]:
    """Return the score u of the blocks' k coordinates and its covariance, of the shapes (k,) and (k, k)."""
    assert result.factorization is not None
    influence = result.influence
    inverse_factor = result.factorization.dense_factor if influence is None else influence.inverse_factor
    theta = np.concatenate(
        [(penalty.from_coef.get_block(features) @ result.coef[features])[mask] for features, mask in blocks]
    )
    # V = factor·factorᵀ. Its rows are scaled to unit length, so that the matrix to invert is a correlation matrix.
    factor = np.vstack(
        [penalty.from_coef.get_block(features)[mask] @ inverse_factor[features] for features, mask in blocks]
    )
    scales = 1 / np.sqrt(sum_row_squares(factor))
    factor *= scales[:, None]
    edf_matrix = np.hstack(
        [
            factor @ _multiply_hessian_factor(result, features).T @ penalty.to_coef.get_block(features)[:, mask]
            for features, mask in blocks
        ]
    )
    correlation = factor @ factor.T
    correlation.flat[:: len(correlation) + 1] += _DIAGONAL_JITTER
    correlation_lu = linalg.lu_factor(correlation.T, overwrite_a=True)
    score = scales * linalg.lu_solve(correlation_lu, scales * theta)
    covariance = linalg.lu_solve(correlation_lu, edf_matrix, overwrite_b=True)
    covariance *= scales[:, None]
    if influence is not None and influence.excess_covariance is not None:
        loadings = scales[:, None] * linalg.lu_solve(correlation_lu, factor)
        covariance += loadings @ influence.excess_covariance @ loadings.T
    return score, covariance


def _decompose_score(score: Array, covariance: Array, prior_precisions: Array) -> tuple[Array, Array]:
    """Return the information and the χ²₁ statistic of independent directions, from the smoothest to the roughest.

    They are the eigenvectors of the covariance in units of the prior standard deviations. `covariance` is overwritten.
    """
    prior_deviations = 1 / np.sqrt(prior_precisions)
    covariance *= prior_deviations[:, None]
    covariance *= prior_deviations / 2
    information, directions = linalg.eigh(covariance + covariance.T, overwrite_a=True)
    is_determined = information > _MIN_RELATIVE_INFORMATION * abs(information[-1])
    information = information[is_determined]
    chi_squares = ((score * prior_deviations) @ directions)[is_determined] ** 2 / information
    return information[::-1], chi_squares[::-1]


def _compute_marginal_statistics(
    result: SolverResult, features: slice, edf: Array, influence: Influence | None
) -> tuple[Array, Array]:
    """Return the information and the χ²₁ statistic of each coefficient alone. Both are 0 if no row informs it.

    Under the null hypothesis a coefficient has the variance V·edf, where V is its diagonal entry of (H + S)⁻¹.
    """
    assert result.factorization is not None
    excess_variances: Array | float = 0.0
    if influence is None:
        variances = result.factorization.compute_inverse_diagonal(features)
        edf = edf[features]
    else:
        factor = influence.inverse_factor[features]
        variances = sum_row_squares(factor)
        edf = np.vecdot(factor, influence.hessian_product[features])
        if influence.excess_covariance is not None:
            excess_variances = np.vecdot(factor @ influence.excess_covariance, factor)
    null_variances = variances * edf + excess_variances
    is_determined = (edf > _MIN_EDF) & (null_variances > 0)
    information = np.divide(null_variances, variances**2, out=np.zeros(len(edf)), where=is_determined)
    chi_squares = np.divide(result.coef[features] ** 2, null_variances, out=np.zeros(len(edf)), where=is_determined)
    return information, chi_squares


def _build_variance_form(information: Array, chi_squares: Array) -> list[QuadraticForm]:
    """The most powerful test against a ridge prior whose variance is that of a typical direction's estimate."""
    if not information.any():
        return []
    typical_information = information[information > 0].mean()
    return [QuadraticForm.from_weights(information / (information + typical_information), chi_squares)]


def _build_nested_forms(chi_squares: Array, first_count: int) -> list[QuadraticForm]:
    """Return χ² tests of the smoothest j·`first_count` directions for j = 1, 2, …, 7, 9, 11, 14, …, and of all."""
    forms: list[QuadraticForm] = []
    multiple = 1
    count = 0
    while count < len(chi_squares):
        count = min(multiple * first_count, len(chi_squares))
        forms.append(QuadraticForm.from_weights(np.ones(count), chi_squares[:count]))
        multiple = max(multiple + 1, math.floor(multiple * _NESTING_RATIO))
    return forms


def _test_blocks(result: SolverResult, penalty: Smoothing, blocks: list[_Block]) -> list[QuadraticForm]:
    if not blocks[0].mask.any():
        return []
    precisions = [_get_prior_precisions(penalty, block) for block in blocks]
    score, covariance = _compute_score(result, penalty, blocks)
    information, chi_squares = _decompose_score(score, covariance, np.concatenate(precisions))
    is_smoothest = precisions[0] <= (1 + _PRIOR_RTOL) * precisions[0].min()
    if is_smoothest.all():
        return _build_variance_form(information, chi_squares)
    return _build_nested_forms(chi_squares, int(is_smoothest.sum()))


def compute_scores(
    layout: DesignLayout, result: SolverResult, penalty: Smoothing, edf: Array
) -> dict[int, list[QuadraticForm]]:
    """Return the tests of each penalised term, by its first feature. `edf` has one value for each coefficient.

    A curve has nested tests, a random effect has one, and a `Linear` of several columns has one for each column.
    """
    terms = [term for term in layout.terms if term.features in penalty.term_features]
    blocks = _assign_blocks([term for term in terms if not layout.is_grouped(term)], penalty)
    scores = {}
    for term in terms:
        start = term.features.start
        if len(term.atoms) == 1 and isinstance(term.atoms[0], Linear):
            information, chi_squares = _compute_marginal_statistics(result, term.features, edf, result.influence)
            weights = np.sign(information).tolist()  # each form has one weight c of 0 or 1, so Σ c = Σ c² = Σ c³
            scores[start] = list(map(QuadraticForm, chi_squares.tolist(), weights, weights, weights, strict=True))
        elif not layout.is_grouped(term):
            scores[start] = _test_blocks(result, penalty, blocks[start])
        elif len(term.positions) == term.definition.level_count:
            # The estimates of a large category's levels are nearly independent. `result.influence` is not used, since
            # it lacks their sparse factor.
            scores[start] = _build_variance_form(*_compute_marginal_statistics(result, term.features, edf, None))
    return scores
