"""Score candidate interactions against the residuals of a fit, without fitting them (docs/method.md, "Auto").

Each variable is reduced to a few orthonormal *components*, the smoothest first. The product of one component from each
variable gives a score statistic z. With a normal prior of variance v on its effect, in units of the effect's sampling
variance, its log Bayes factor is ½·(z²·v/(1 + v) − log(1 + v)). A candidate's *score* is the sum of these over its
products, at the best of a few scales of the prior.

Wakefield (2009), "Bayes factors for genome-wide association studies: comparison with P-values".
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..bases.column_profile import get_frequencies
from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..fitting.context import FitContext
from ..sources.chunk import Chunk

type Variables = tuple[int, ...]  # the sorted indices of the variables of a product

_MAX_TOTAL_COMPONENTS = 500  # summed over the variables; the cost for each row is quadratic in this count
_MAX_VARIABLE_COMPONENTS = 6
_TRIPLE_SCREENING_COMPONENTS = 2  # of each variable of the pair that a triple extends
_TRIPLE_RESCORING_COMPONENTS = 3  # of each variable of a shortlisted triple
_MIN_COMPONENT_NORM = 1e-6  # after orthogonalisation; a smaller one is linearly dependent on earlier components
_PRIOR_SCALES = np.array([1.0, 5.0, 50.0, 500.0])  # v for the smoothest product
_SHORTLIST_SIZE = 80  # the number of top candidates that may be scored again after a deflation
_DEFLATION_RIDGE = 0.05  # relative to the Gram diagonal, for the smoothest product
_MIN_SCORE_VARIANCE = 1e-4  # residuals are scaled to a maximum of 1; a smaller variance is mostly rounding error
_SCORE_DECIMALS = 3  # so that the order of the columns breaks ties, and not float32 rounding


def compute_residuals(context: FitContext, chunk: Chunk) -> Array:
    """Return each row's derivative of the loss in η and its expected second derivative.

    The shape is (outputs, 2, rows). Each is scaled to a maximum of 1 for one observation, so that float32 holds it.
    """
    derivatives = []
    for objective, solution in context.target_fits:
        output_derivatives = np.stack(objective.compute_row_derivatives(solution.coef, chunk), axis=1)
        # The residuals of two classes differ only in sign.
        derivatives.append(output_derivatives[-1:] if objective.family.basis_copy_count == 1 else output_derivatives)
    residuals = np.concatenate(derivatives)
    frequencies = get_frequencies(chunk)
    observation_residuals = residuals if frequencies is None else residuals / frequencies
    scales = np.maximum(np.abs(observation_residuals).max(axis=2, keepdims=True), np.finfo(float).tiny)
    return (residuals / scales).astype(np.float32)


class InteractionScreen:
    """The components of each variable on a sample. Its methods take `residuals` from `compute_residuals`."""

    def __init__(self, variables: Sequence[AtomicBasis], chunk: Chunk) -> None:
        component_count = int(np.clip(_MAX_TOTAL_COMPONENTS // len(variables), 1, _MAX_VARIABLE_COMPONENTS))
        components, priors = zip(*(_build_components(atom, chunk, component_count) for atom in variables), strict=True)
        self.components = np.ascontiguousarray(np.hstack(components).T, np.float32)  # (components, rows)
        self.prior_variances = np.concatenate(priors)  # (components,), relative to the smoothest
        self.frequencies = get_frequencies(chunk)
        variable_indices = np.repeat(np.arange(len(variables)), list(map(len, priors)))
        self.membership = np.eye(len(variables))[:, variable_indices]  # (variables, components)

    def score_pairs(self, residuals: Array) -> dict[Variables, float]:
        z_squares = self._compute_z_squares(self.components, self.components, residuals)
        prior_variances = np.outer(self.prior_variances, self.prior_variances)
        log_factors = _compute_log_bayes_factors(z_squares, prior_variances, len(residuals))
        scores = (self.membership @ log_factors @ self.membership.T).max(axis=0)
        return {pair: float(scores[pair]) for pair in itertools.combinations(range(len(scores)), 2)}

    def score_triples(self, pairs: Sequence[Variables], residuals: Array) -> dict[Variables, float]:
        """Score each of these pairs with each other variable."""
        triple_scores = {}
        for pair in pairs:
            products, pair_priors = self._multiply_components(pair, _TRIPLE_SCREENING_COMPONENTS)
            z_squares = self._compute_z_squares(products, self.components, residuals)
            prior_variances = np.outer(pair_priors, self.prior_variances)
            log_factors = _compute_log_bayes_factors(z_squares, prior_variances, len(residuals))
            scores = (log_factors.sum(axis=1) @ self.membership.T).max(axis=0)
            for index, score in enumerate(scores):
                if index not in pair:
                    triple_scores[tuple(sorted((*pair, index)))] = float(score)
        return triple_scores

    def iter_best_candidates(
        self, scores: dict[Variables, float], min_score: float, residuals: Array
    ) -> Iterator[tuple[Variables, float]]:
        """Yield the candidates with their scores, the best first. One whose score falls to `min_score` is dropped.

        Each is then projected out of `residuals` in place, which lowers the scores of correlated candidates.
        A candidate is scored again only when it reaches the top of the heap.
        """
        # An entry is (−score, the number of deflations before it was scored, variables).
        heap = [(-round(score, _SCORE_DECIMALS), 0, variables) for variables, score in scores.items()]
        heap = sorted(heap)[:_SHORTLIST_SIZE]
        deflation_count = 0
        while heap:
            negative_score, scored_at, variables = heapq.heappop(heap)
            component_count = None if len(variables) == 2 else _TRIPLE_RESCORING_COMPONENTS
            products, prior_variances = self._multiply_components(variables, component_count)
            if scored_at == deflation_count:
                yield variables, -negative_score
                _deflate_residuals(residuals, products, prior_variances)
                deflation_count += 1
                continue
            z_squares = self._compute_z_squares(products, np.ones_like(products[:1]), residuals)[:, 0]
            score = _compute_log_bayes_factors(z_squares, prior_variances, len(residuals)).sum(axis=1).max()
            if score > min_score:
                heapq.heappush(heap, (-round(score, _SCORE_DECIMALS), deflation_count, variables))

    def _multiply_components(self, variables: Variables, component_count: int | None) -> tuple[Array, Array]:
        """Return the products of the variables' first components, (products, rows), and their prior variances."""
        first_indices, *other_indices = (
            np.flatnonzero(self.membership[index])[:component_count] for index in variables
        )
        products = self.components[first_indices]
        prior_variances = self.prior_variances[first_indices]
        for indices in other_indices:
            products = (products[:, None] * self.components[indices]).reshape(-1, products.shape[1])
            prior_variances = np.outer(prior_variances, self.prior_variances[indices]).ravel()
        return products, prior_variances

    def _compute_z_squares(self, left: Array, right: Array, residuals: Array) -> Array:
        """Return z² = (Σ a·b·r)²/Σ (a·b·r)² for each row a of `left` and b of `right`, summed over the outputs.

        The variance is empirical, so the statistic does not rely on the family's variance function.
        """
        z_squares = np.zeros((len(left), len(right)))
        right_squares = right * right
        for row_gradients, _ in residuals:
            weighted = left * row_gradients
            sums = weighted @ right.T
            weighted *= weighted
            if self.frequencies is not None:  # a row of frequency f is f independent residuals
                weighted /= self.frequencies
            z_squares += sums**2 / np.maximum(weighted @ right_squares.T, _MIN_SCORE_VARIANCE)
        return z_squares


def _compute_log_bayes_factors(z_squares: Array, prior_variances: Array, output_count: int) -> Array:
    """Return the shape of `z_squares`, with a first axis for `_PRIOR_SCALES`."""
    variances = np.multiply.outer(_PRIOR_SCALES, prior_variances)
    return 0.5 * (z_squares * variances / (1 + variances) - output_count * np.log1p(variances))


def _deflate_residuals(residuals: Array, products: Array, prior_variances: Array) -> None:
    """Update the row gradients in place, by one ridge-penalised Newton step in the products."""
    for row_gradients, row_hessians in residuals:
        gram = ((products * row_hessians) @ products.T).astype(float)
        gram[np.diag_indices_from(gram)] *= 1 + _DEFLATION_RIDGE / prior_variances
        step = np.linalg.lstsq(gram, products @ row_gradients)[0].astype(np.float32)
        row_gradients -= step @ products * row_hessians


def _build_components(atom: AtomicBasis, chunk: Chunk, count: int) -> tuple[Array, Array]:
    """Return a variable's components, (rows, components), and the relative prior variance of each.

    They have the mean 0 and the variance 1 over the observations. Those of a curve are 0 where its column is missing.
    """
    frequencies = get_frequencies(chunk)
    frequencies = np.ones(chunk.row_count) if frequencies is None else frequencies.astype(np.float64)
    constants = [np.ones(chunk.row_count)]
    if not (atom.is_missing_indicator or atom.is_categorical):
        missing_mask = chunk.missing_masks.get(atom.keys[0])
        if missing_mask is not None and missing_mask.any():
            constants.append(missing_mask)

    sqrt_frequencies = np.sqrt(frequencies)[:, None]
    columns = np.column_stack([*constants, _evaluate_smooth_functions(atom, chunk, frequencies, count)])
    q_factor, r_factor = np.linalg.qr(sqrt_frequencies * columns)
    indices = len(constants) + np.flatnonzero(np.abs(r_factor.diagonal()[len(constants) :]) > _MIN_COMPONENT_NORM)
    components = q_factor[:, indices] * (np.sqrt(frequencies.sum()) / sqrt_frequencies)
    if atom.is_categorical:
        return components, np.full(len(indices), max(len(indices), 1) ** -0.5)
    return components, 1.0 / np.arange(1, len(indices) + 1)


def _evaluate_smooth_functions(atom: AtomicBasis, chunk: Chunk, frequencies: Array, count: int) -> Array:
    """Return (rows, functions): indicators of the 2·`count` most frequent levels, or a spline's `count` harmonics."""
    design_matrix = DesignMatrix(DesignLayout.from_basis(atom, False), chunk)
    features = design_matrix.materialize(sparse=atom.is_categorical)
    size = features.shape[1]
    if atom.is_categorical:
        return features[:, np.argsort(-(frequencies @ features), kind="stable")[: 2 * count]].toarray()
    if atom.period:  # a cosine and a sine of each harmonic
        angles = 2 * np.pi * np.outer(np.arange(size) / size, np.arange(count) // 2 + 1)
        return features @ np.cos(angles + np.pi / 2 * (np.arange(count) % 2))
    if size == 1:
        return features
    harmonics = np.arange(1, min(count + 1, size))
    return features @ np.cos(np.pi * np.outer((np.arange(size) + 0.5) / size, harmonics))
