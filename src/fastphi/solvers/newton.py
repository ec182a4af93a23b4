"""Newton's method, with as few Hessians of all rows as an exact optimum allows."""

import math
from collections.abc import Iterator

import numpy as np
from numpy import ndarray as Array

from ..linalg.factorization import Factorization
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import NEWTON_STEP_RTOL, QuadraticModel
from .convergence import DecrementStepRule
from .hessian import select_hessian_strategy
from .line_search import backtrack
from .penalties import NewtonStep
from .state import SolverResult, SolverSettings, SolverState, Status

_SAMPLE_SETTINGS = SolverSettings(tol=1e-2, max_iter=12)  # the sampling error exceeds this tolerance
_MAX_SAMPLE_LOSS_INCREASE = 0.1  # relative to the origin; a row outside the sample can make the sample's fit useless
# The next three constants are decrements, relative to `loss_scale`.
_QUASI_NEWTON_DECREMENT = 1e-6  # where quasi-Newton steps stop if the smoothing parameters will change again
_SAFE_DECREMENT = 1e-9  # a smaller Newton step needs no line search
_MAX_CURVATURE_FLOOR = 1e-5  # the largest decrement from which `_run_damped_steps` derives its first floor
_FLOOR_FACTOR = 4  # the floor is divided by this after a full step, and multiplied by it after a short one
_SHORT_STEP_SIZE = 0.25
_SCORING_CONTRACTION = 1e3  # by which quasi-Newton steps reduce the decrement between two Fisher scoring steps
_MIN_STEP_SIZE = 1 / 64  # if the line search needs a shorter step, the Hessian understates some row's curvature
_MAX_QUASI_NEWTON_STEPS = 20
_MAX_DAMPED_STEPS = 40
# Under separation each Newton step moves η by 1, and divides the decrement by only e. Longer steps are tried if,
# after a few iterations, a step divides it by less than this.
_MIN_CONTRACTION = 5
_MIN_ITERATIONS_BEFORE_EXTRAPOLATION = 3
_EXTRAPOLATION_FACTORS = (1, 3, 9)


class NewtonRule(DecrementStepRule):
    """Newton steps on an exact Hessian, and L-BFGS steps on one that is estimated."""

    previous_decrement = math.inf  # of the last exact Newton step

    @property
    def decrement_tolerance(self) -> float:
        return self.state.newton_decrement_tolerance

    def run_line_search(self, step: NewtonStep) -> None:
        state, is_exact = self.state, self.hessian.model.is_exact
        self.record_value()
        iteration_count = len(state.history)
        for direction, is_last in self._iter_quasi_newton_directions(step):
            if is_last:
                self._try_accept(self.hessian.compute_model(state.coef + direction))
            elif not backtrack(state, direction):
                break
        if is_exact and len(state.history) == iteration_count:
            # The full step nearly always succeeds, so its pass also sums the next Hessian.
            trial_model = self.hessian.compute_model(state.coef + self._extrapolate_step(step))
            if not self._try_accept(trial_model):
                self._shorten_step(step)
        self.is_stalled = is_exact and len(state.history) == iteration_count

    def build_result(self, step: NewtonStep) -> SolverResult:
        """After convergence, take the last Newton step without a pass."""
        state, model = self.state, self.hessian.model
        loss = model.loss
        is_safe = state.status is Status.CONVERGED and step.decrement <= _SAFE_DECREMENT * state.loss_scale
        if is_safe and state.remaining_iterations:
            coef = state.coef + step.direction
            loss = model.shift_to(coef).loss
            state.accept(coef, loss + state.penalty.evaluate(coef), state.gradient)
        elif not state.history:
            state.accept(state.coef, state.value, state.gradient)
        return state.build_result(loss)._replace(quadratic_model=model, factorization=step.factorization)

    def _try_accept(self, model: QuadraticModel) -> bool:
        """Move to the model's expansion point unless that raises the value, and keep the model for the next step."""
        state, coef = self.state, model.expansion_point
        value = model.loss + state.penalty.evaluate(coef)
        if not (value <= state.value + state.value_roundoff and np.isfinite(model.hessian.get_diagonal()).all()):
            return False
        state.accept(coef, value, model.gradient)
        self.hessian.next_model = model
        return True

    def _shorten_step(self, step: NewtonStep) -> None:
        """Backtrack from half of a step that has failed."""
        step_size = backtrack(self.state, step.direction / 2)
        if step_size < _MIN_STEP_SIZE and self.state.objective.supports_qr:
            self._run_damped_steps(step.decrement)

    def _extrapolate_step(self, step: NewtonStep) -> Array:
        """Return the Newton direction, or a multiple of it if that detects separation sooner."""
        state = self.state
        is_slow = step.decrement > self.previous_decrement / _MIN_CONTRACTION
        self.previous_decrement = step.decrement
        may_separate = state.settings.stop_on_separation and state.objective.family.can_separate
        if not (may_separate and is_slow and len(state.history) >= _MIN_ITERATIONS_BEFORE_EXTRAPOLATION):
            return step.direction
        best_factor = 1
        min_loss = math.inf
        for factor in _EXTRAPOLATION_FACTORS:
            loss = state.objective.compute_loss(state.coef + factor * step.direction)
            if not loss < min_loss:
                break
            best_factor = factor
            min_loss = loss
        return best_factor * step.direction

    def _iter_quasi_newton_directions(self, step: NewtonStep) -> Iterator[tuple[Array, bool]]:
        """Yield L-BFGS directions, each with whether it is the last. The caller moves the state between them.

        They need only gradient passes, and correct a Hessian that is an estimate: a sample's, an earlier fit's, or
        Fisher's information. For any other Hessian there are none.
        """
        state = self.state
        if not self.hessian.model.is_exact:
            tolerance = _QUASI_NEWTON_DECREMENT * state.loss_scale
        elif state.objective.uses_fisher_scoring and step.decrement > _SCORING_CONTRACTION * self.decrement_tolerance:
            tolerance = step.decrement / _SCORING_CONTRACTION
        else:
            return
        is_penalty_final = not state.penalty.estimates_smoothing
        if is_penalty_final:
            tolerance = self.decrement_tolerance / 4  # a margin for the error of the estimated Hessian
        secant_pairs: list[tuple[Array, Array]] = []
        previous_decrement = 0.0
        for _ in range(min(_MAX_QUASI_NEWTON_STEPS, state.remaining_iterations - 1)):
            coef, gradient = state.coef, state.gradient
            direction = -_apply_inverse_bfgs(step.factorization, secant_pairs, gradient)
            decrement = -float(direction @ gradient)
            # At the current linear rate, the next decrement is decrement²/previous_decrement.
            if is_penalty_final and decrement * decrement <= tolerance * max(previous_decrement, tolerance):
                yield direction, True
                return
            if decrement <= tolerance:
                return
            yield direction, False
            previous_decrement = decrement
            coef_change = state.coef - coef
            gradient_change = state.gradient - gradient
            if coef_change @ gradient_change > 0:
                secant_pairs.append((coef_change, gradient_change))

    def _run_damped_steps(self, decrement: float) -> None:
        """Take Newton steps with a floor under each row's second derivative.

        A row whose probability is near 0 or 1 has almost no curvature, so Newton's step can move it to the opposite
        extreme. Like an interior-point barrier, the floor limits its change of η to about the size of η.
        """
        state = self.state
        penalty = state.penalty.with_fixed_smoothing()
        floor = min(decrement, _MAX_CURVATURE_FLOOR * state.loss_scale) / _FLOOR_FACTOR**2
        for _ in range(min(_MAX_DAMPED_STEPS, state.remaining_iterations - 1)):
            (model,) = state.objective.compute_quadratic_models(state.coef[None], use_qr=True, qr_floor=floor)
            step = penalty.solve_subproblem(model)
            if step.decrement <= state.decrement_tolerance:
                return
            step_size = backtrack(state, step.direction)
            if not step_size:
                return
            if step_size == 1:
                floor = min(floor, step.decrement) / _FLOOR_FACTOR
            elif step_size < _SHORT_STEP_SIZE:
                floor *= _FLOOR_FACTOR


def _apply_inverse_bfgs(factorization: Factorization, secant_pairs: list[tuple[Array, Array]], vector: Array) -> Array:
    """Return B⁻¹·vector, where B is the factorised matrix after a BFGS update with each (step, gradient change).

    This is the two-loop recursion of Nocedal and Wright (2006), Numerical Optimization, algorithm 7.4.
    """
    alphas = []
    for coef_change, gradient_change in reversed(secant_pairs):
        alpha = coef_change @ vector / (coef_change @ gradient_change)
        vector = vector - alpha * gradient_change
        alphas.append(alpha)
    vector = factorization.solve(vector, NEWTON_STEP_RTOL)
    for (coef_change, gradient_change), alpha in zip(secant_pairs, reversed(alphas), strict=True):
        beta = gradient_change @ vector / (coef_change @ gradient_change)
        vector = vector + (alpha - beta) * coef_change
    return vector


def start_from_coef(state: SolverState, coef: Array, nearby_model: QuadraticModel | None) -> QuadraticModel | None:
    """Move the state to `coef`. Return a model there with an estimated Hessian, if that saves time."""
    objective = state.objective
    state.coef = coef
    if not objective.has_cheap_gradients:
        return None
    if nearby_model is None and state.penalty.is_approximate:
        subsample = objective.build_subsample_model(coef)
        if subsample is not None:
            _, nearby_model = subsample
    return None if nearby_model is None else objective.update_gradient(nearby_model, coef, is_exact=False)


def build_sample_rule(state: SolverState, sample_objective: DataObjective, origin_model: QuadraticModel) -> NewtonRule:
    """Return the rule for a preliminary fit of a sample, whose model at the state's origin is given."""
    sample_penalty = state.penalty.with_sample_smoothing(origin_model)
    sample_state = SolverState(sample_objective, sample_penalty, _SAMPLE_SETTINGS, state.origin)
    return NewtonRule(sample_state, select_hessian_strategy(sample_state, origin_model))


def start_from_sample_fit(state: SolverState, sample_fit: SolverResult, origin_loss: float) -> QuadraticModel | None:
    """Move the state to the fit of a sample, and return a model there. None if that fit is worse than the origin."""
    objective = state.objective
    assert sample_fit.quadratic_model is not None
    if objective.has_cheap_gradients:
        model = objective.update_gradient(sample_fit.quadratic_model, sample_fit.coef, is_exact=False)
    else:  # reading the rows dominates, so every pass sums the Hessian
        model = objective.compute_quadratic_model(sample_fit.coef)
    if not model.loss < origin_loss + _MAX_SAMPLE_LOSS_INCREASE * abs(origin_loss):
        return None
    state.coef = sample_fit.coef
    return model
