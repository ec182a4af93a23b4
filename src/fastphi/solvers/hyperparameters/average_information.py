"""REML beside several large categories, whose Hessian is iterative and has no cheap determinant (docs/method.md).

Each iteration eliminates the levels at their current variances. That leaves a small dense model, on which `RemlSearch`
finds the other terms' smoothing parameters. The levels' variances then take one scoring step, with stochastic traces.

In the notation of reml_criterion.py, with the dispersion φ, the criterion's gradient in log λᵢ is qᵢ − eᵢ, where

    qᵢ = θᵀ·Sᵢ·θ/φ   and   eᵢ = tr(S⁻¹·Sᵢ) − tr(V·Sᵢ).

Its Hessian is replaced by the average information θᵀ·Sᵢ·(S⁻¹ − V)·Sⱼ·θ/φ, which needs no trace. See Gilmour, Thompson
and Cullis (1995), "Average information REML: an efficient algorithm for variance parameter estimation in linear mixed
models".
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray as Array

from ...linalg.crossed.elimination import EliminationStart
from ...linalg.crossed.factorization import IterativeFactorization
from ...linalg.crossed.hessian import IterativeHessian
from ...linalg.crossed.level_covariance import LevelCovariance, estimate_level_covariance
from ...linalg.dense import DenseHessian
from ...linalg.quadratic_penalty import QuadraticPenalty
from ...objective.quadratic_model import NEWTON_STEP_RTOL, QuadraticModel
from ..hyperparameter_optimizer import Update, log_update
from ..penalties.base import NewtonStep
from ..penalties.smoothing import ReferenceLogLambda, Smoothing
from .reml import RemlEstimator, RemlSearch, get_bounds
from .reml_criterion import RemlCriterion
from .variance_scoring import VarianceScore, VarianceStepper

_START_OFFSET = -1.0  # of log λ from its median reference: a typical level is shrunk by a quarter
_MIN_OFFSET = -28.0  # under a weaker penalty, the categories' constants are collinear to rounding error
_MAX_ITERATIONS = 40
_TOLERANCE = 2e-3  # of the change of log λ, which is the relative change of a variance
_MAX_FINAL_CHANGE = 0.05  # the same at _MAX_ITERATIONS; with a larger one, the fit is reported as not converged
# If the loss is not quadratic, its next model changes λ anyway, so one update needs only this accuracy.
_WORKING_TOLERANCE = 0.5
_MAX_WORKING_ITERATIONS = 3
# λ is final once it has converged and the Newton decrement, over the dispersion, is below a + b·edf. Such a step moves
# a typical level by 1% of its standard error.
_FINAL_DECREMENT = 0.01
_FINAL_DECREMENT_PER_EDF = 1e-4
_MAX_REUSE_CHANGE = 0.05  # of log λ; after a smaller step, the information changes too little to be worth its solves
# A warm start leaves an error of about 10⁻³ in each edf, where a cold start under a strong penalty is nearly exact.
_MIN_WARM_START_EDF = 10.0
_MAX_WARM_START_CHANGE = 1.0  # of log λ
_MAX_SOLUTION_ERROR = 1e-2  # the bound on the squared error of θ in the energy norm, relative to the smallest θᵀ·Sᵢ·θ
_MAX_REFINEMENT_COUNT = 2
_MIN_RELATIVE_DEVIANCE = 1e-13  # of the initial loss: its rounding error, so that an exact fit has a dispersion
_MIN_DENOMINATOR = 1e-300  # prevents a division by 0


class SearchState(NamedTuple):
    """What one iteration passes to the next, also across updates."""

    stepper: VarianceStepper
    elimination_start: EliminationStart | None = None
    level_covariance: LevelCovariance | None = None
    score: VarianceScore | None = None
    dispersion: float = 1.0
    change: float = math.inf  # the largest undamped change of a log λ in the last iteration


@dataclass(frozen=True, kw_only=True)
class AverageInformationEstimator(RemlEstimator):
    """For least squares, an update iterates to convergence. Otherwise the next update takes its last step."""

    name = "average information REML"

    state: SearchState | None = None

    @property
    def has_converged(self) -> bool:
        return self.state is None or self.state.change < _MAX_FINAL_CHANGE

    def with_edf(self, step: NewtonStep) -> Self:
        return self  # `_minimize_criterion` has set `edf`

    def get_tolerance(self, model: QuadraticModel) -> float:
        if self.state is None or not self.state.change < _TOLERANCE:
            return 0.0
        return self.state.dispersion * (_FINAL_DECREMENT + _FINAL_DECREMENT_PER_EDF * self.edf)

    def _minimize_criterion(
        self, penalty: Smoothing, theta_model: QuadraticModel, reference: ReferenceLogLambda, dispersion: float | None
    ) -> tuple[RemlEstimator, Array, IterativeFactorization]:
        search = _Search(penalty, theta_model, reference, self.observation_count, dispersion)
        state = self.state or SearchState(VarianceStepper.from_count(int(search.is_grouped.sum())))
        next_log_lambda = np.full(len(penalty.components), np.nan) if self.start is None else self.start
        tolerance = _TOLERANCE if self.is_least_squares else _WORKING_TOLERANCE
        factorization: IterativeFactorization | None = None
        for iteration in range(_MAX_ITERATIONS if self.is_least_squares else _MAX_WORKING_ITERATIONS):
            if factorization is not None:  # free it before the next one is allocated
                state = state._replace(elimination_start=factorization.elimination.build_start())
                factorization = None
            log_lambda, factorization = search.solve(next_log_lambda, state.elimination_start)
            state = state._replace(elimination_start=None)
            next_log_lambda, state, edf = search.update_variances(log_lambda, factorization, state)
            log_update("variance", iteration + 1, Update(next_log_lambda, state.change, tolerance))
            if state.change < tolerance:
                break
        if iteration and not self.is_least_squares:  # λ has moved, so the next quadratic model will differ
            state = state._replace(change=math.inf)
        assert factorization is not None
        if not self.is_least_squares:  # otherwise this update is the last
            state = state._replace(elimination_start=factorization.elimination.build_start())
        factorization.level_covariance = state.level_covariance
        return replace(self, start=next_log_lambda, state=state, edf=edf), log_lambda, factorization


class _Search:
    """The two halves of an iteration, on one quadratic model of θ. `model` is expanded about the latest solution."""

    def __init__(
        self,
        penalty: Smoothing,
        theta_model: QuadraticModel,
        reference: ReferenceLogLambda,
        observation_count: float,
        dispersion: float | None,
    ) -> None:
        self.model = theta_model
        self._penalty = penalty
        self._reference = reference
        self._dispersion = dispersion
        self._min_deviance = _MIN_RELATIVE_DEVIANCE * abs(theta_model.loss) + _MIN_DENOMINATOR
        self._structure = theta_model.hessian.structure
        dense, grouped = self._structure.dense_indices, self._structure.grouped_indices

        self.is_grouped = penalty.components[:, grouped].any(1)  # of each component
        self._level_components = penalty.components[self.is_grouped][:, grouped]
        self._dense_penalty = replace(
            penalty,
            is_free=penalty.is_free[dense],
            components=penalty.components[:, dense][~self.is_grouped],
            term_features=[penalty.term_features[index] for index in np.flatnonzero(~self.is_grouped)],
            fixed_strengths=penalty.fixed_strengths[dense],
        )
        is_unpenalized = penalty.is_free & ~penalty.components.any(0)
        self._dense_observation_count = observation_count - np.count_nonzero(is_unpenalized[grouped])
        self._residual_df = max(observation_count - np.count_nonzero(is_unpenalized), 1.0)

    def solve(self, start: Array, elimination_start: EliminationStart | None) -> tuple[Array, IterativeFactorization]:
        """Optimise θ and the dense terms' log λ, at the levels' log λ in `start`. NaN selects a default."""
        model, hessian = self.model, self.model.hessian
        assert isinstance(hessian, IterativeHessian)
        dense, grouped = self._structure.dense_indices, self._structure.grouped_indices
        log_lambda = np.where(np.isnan(start), self._reference.median + _START_OFFSET, start)
        strengths = self._penalty.compute_strengths(log_lambda)
        elimination = hessian.factorize(
            QuadraticPenalty(strengths), model.hessian_diagonal, self._penalty.is_free, start=elimination_start
        ).elimination

        # The model plus the levels' penalty, minimised over the levels.
        theta = model.expansion_point
        gradient = model.gradient.copy()
        gradient[grouped] += strengths[grouped] * theta[grouped]
        level_solution = np.zeros(len(gradient[grouped]))
        elimination.solve_levels(gradient[grouped], level_solution, NEWTON_STEP_RTOL)
        marginal_model = QuadraticModel(
            expansion_point=theta[dense],
            loss=model.loss + (strengths[grouped] @ theta[grouped] ** 2 - level_solution @ gradient[grouped]) / 2,
            gradient=elimination.reduce_right_side(gradient)
            - elimination.multiply_residuals_transposed(level_solution),
            hessian=DenseHessian(elimination.schur_complement),
            hessian_diagonal=model.hessian_diagonal[dense],
            pearson_chi2=model.pearson_chi2,
        )
        if not self.is_grouped.all():
            log_lambda[~self.is_grouped] = self._search_dense_terms(marginal_model, start[~self.is_grouped])
            strengths = self._penalty.compute_strengths(log_lambda)

        factorization = IterativeFactorization(elimination, QuadraticPenalty(strengths))
        dense_solution = factorization.reduced.solve(marginal_model.gradient + strengths[dense] * theta[dense])
        step = -elimination.substitute(dense_solution, level_solution)
        self._take_step(step, -step @ (model.gradient + strengths * theta), log_lambda, factorization)
        return log_lambda, factorization

    def _take_step(
        self, step: Array, decrement: float, log_lambda: Array, factorization: IterativeFactorization
    ) -> None:
        """Move `model` by an approximate Newton step, and refine that if its error could hide a small variance."""
        penalty = QuadraticPenalty(self._penalty.compute_strengths(log_lambda))
        self.model = self.model.shift_to(self.model.expansion_point + step)
        for _ in range(_MAX_REFINEMENT_COUNT):
            level_theta = self.model.expansion_point[self._structure.grouped_indices]
            squared_norms = np.exp(log_lambda[self.is_grouped]) * (self._level_components @ level_theta**2)
            if NEWTON_STEP_RTOL**2 * decrement <= _MAX_SOLUTION_ERROR * squared_norms.min(initial=np.inf):
                return
            step, decrement = self.model.compute_newton_step(factorization, penalty)
            self.model = self.model.shift_to(self.model.expansion_point + step)

    def _search_dense_terms(self, marginal_model: QuadraticModel, start: Array) -> Array:
        penalty = self._dense_penalty
        criterion = RemlCriterion(penalty, marginal_model, self._dense_observation_count, self._dispersion)
        reference = ReferenceLogLambda(*(statistic[~self.is_grouped] for statistic in self._reference))
        return RemlSearch(criterion, reference).minimize(
            penalty.term_features, None if np.isnan(start).all() else start
        )

    def update_variances(
        self, log_lambda: Array, factorization: IterativeFactorization, state: SearchState
    ) -> tuple[Array, SearchState, float]:
        """Return the next log λ, the next state, and the edf at `log_lambda`."""
        dense, grouped = self._structure.dense_indices, self._structure.grouped_indices
        system = factorization.elimination.system
        strengths = self._penalty.compute_strengths(log_lambda)
        deviance = 2 * self.model.loss + strengths @ self.model.expansion_point**2
        dispersion = self._dispersion or max(deviance, self._min_deviance) / self._residual_df
        state = state._replace(dispersion=dispersion, change=0.0)
        edf = factorization.reduced.compute_edf(QuadraticPenalty(strengths[dense])).sum()
        if not self.is_grouped.any():
            return log_lambda, state, float(edf + np.count_nonzero(system.is_active))

        components = np.exp(log_lambda[self.is_grouped])[:, None] * self._level_components
        last_change = np.abs(state.stepper.step).max()
        has_small_edf = state.score is None or state.score.edf.min() < _MIN_WARM_START_EDF
        start = None if has_small_edf or last_change > _MAX_WARM_START_CHANGE else state.level_covariance
        covariance = estimate_level_covariance(system, components, state.stepper.sample_count, start)
        level_edf = system.is_active * (1 - strengths[grouped] * factorization.compute_level_variances(covariance))
        fractions = components / np.maximum(strengths[grouped], _MIN_DENOMINATOR)
        squared_norms = components @ self.model.expansion_point[grouped] ** 2 / dispersion
        if state.score is not None and last_change < _MAX_REUSE_CHANGE:
            information = state.score.information
        else:
            information = self._compute_average_information(components, fractions, factorization) / dispersion
            if not self._dispersion:  # it is estimated too
                information -= np.outer(squared_norms, squared_norms) / self._residual_df
        score = VarianceScore(squared_norms, fractions @ level_edf, covariance.trace_errors, information)

        _, upper_bounds = get_bounds(self._reference)
        lower = (self._reference.median + _MIN_OFFSET - log_lambda)[self.is_grouped]
        upper = (upper_bounds - log_lambda)[self.is_grouped]
        stepper = state.stepper.advance(score, lower, upper)
        next_log_lambda = log_lambda.copy()
        next_log_lambda[self.is_grouped] += stepper.step
        state = state._replace(stepper=stepper, level_covariance=covariance, score=score, change=stepper.change)
        return next_log_lambda, state, float(edf + level_edf.sum())

    def _compute_average_information(
        self, components: Array, fractions: Array, factorization: IterativeFactorization
    ) -> Array:
        """Return θᵀ·Sᵢ·(S⁻¹ − V)·Sⱼ·θ. `components` has the diagonals of Sᵢ, and `fractions` those of S⁻¹·Sᵢ."""
        grouped = self._structure.grouped_indices
        theta = self.model.expansion_point[grouped]
        penalty_gradients = np.zeros((self._structure.size, len(components)))
        penalty_gradients[grouped] = (components * theta).T
        solutions = factorization.solve(penalty_gradients, NEWTON_STEP_RTOL)
        information = (fractions * theta - solutions[grouped].T) @ penalty_gradients[grouped]
        return np.asarray((information + information.T) / 2)
