"""First-order step rules. Unless `step` is given, they precondition the gradient with the loop's factorisation."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy import ndarray as Array
lazy from scipy import optimize

from ..errors import DivergenceError
from ..families.links import VALID_ETA
from ..linalg.factorization import Factorization
from ..objective.quadratic_model import QuadraticModel
from .convergence import DecrementStepRule
from .hessian import select_hessian_strategy
from .line_search import backtrack
from .penalties import NewtonStep
from .state import MAX_PRECONDITIONER_FEATURES, ROUNDOFF_MARGIN, SolverResult, SolverState, Status

_STEPS_PER_PRECONDITIONER = 30
_EPOCHS_PER_PRECONDITIONER = 8
# A constant or diagonal preconditioner gains little from an update, so it is used for this many times more iterations.
_STATIC_PRECONDITIONER_FACTOR = 10
_MIN_SURROGATE_ROWS = 20_000  # with fewer rows, a pass costs less than its Python overhead
_EXPENSIVE_HESSIAN_SECONDS = 0.02  # a slower Hessian is not computed for a fit that has failed
_DECREMENT_RTOL = 0.1  # of an iterative solve for a decrement, which is only compared with a tolerance
_MAX_STEP_GROWTH = 1e3  # from one Barzilai-Borwein step size to the next
_LBFGS_OPTIONS = frozendict(ftol=0, gtol=0, maxcor=20, maxls=40)  # the Newton decrement replaces SciPy's tolerances
_LBFGS_MAX_VALUE = 1e12  # in scaled units; it replaces larger and non-finite values, which SciPy cannot interpolate
_MIN_LBFGS_STEPS = 3  # if SciPy returns after fewer steps, its line search has failed
_MAX_BATCH_SIZE = 256  # rows, for the default `batch_size`
_MIN_BATCH_COUNT = 64  # in an epoch, for the default `batch_size`
# The *gain* of an epoch is the sum of its batches' step sizes, where a full Newton step has the size 1.
_MAX_EPOCH_GAIN = 12.0
_GAIN_GROWTH = 1.25  # after an accepted epoch
_NEW_PRECONDITIONER_GAIN_GROWTH = 4  # after an update of the preconditioner
_GAIN_REDUCTION = 2  # after a rejected epoch
_DIVERGED_GAIN_REDUCTION = 8  # after an epoch that has at least doubled the value
_MAX_EPOCH_ATTEMPTS = 24
_MAX_PLAIN_ATTEMPTS = 3  # of the first epoch, before it uses variance reduction too
_MAX_SGD_MATRIX_FEATURES = 512  # with more, only the diagonal preconditions, since every batch applies it


class FirstOrderRule(DecrementStepRule):
    """Takes many cheap iterations between two evaluations of the Hessian."""

    refined_step: NewtonStep | None = None  # the exact Newton step, if a diagonal Hessian's convergence test needed it
    has_failed = False  # whether it reached `max_iter` clearly unconverged, so that the final Hessian is skipped

    @abstractmethod
    def take_steps(self, preconditioner: Factorization) -> None:
        """Iterate until convergence is likely, or until the preconditioner should be updated."""

    @property
    def decrement_tolerance(self) -> float:
        return self.state.decrement_tolerance

    def check_convergence(self, step: NewtonStep) -> None:
        state = self.state
        if not self.hessian.is_diagonal:
            super().check_convergence(step)
        elif self.is_within_tolerance(step):
            self.refined_step = self.hessian.refine_step(step)
            tolerance = max(state.newton_decrement_tolerance, ROUNDOFF_MARGIN * state.value_roundoff)
            is_converged = self.refined_step.decrement <= tolerance
            self.set_status(self.refined_step, is_converged=is_converged, is_last=not state.remaining_iterations)
        elif self.is_last_iteration:
            state.status = Status.STOPPED

    def run_line_search(self, step: NewtonStep) -> None:
        state = self.state
        if self.refined_step is not None:
            if not backtrack(state, self.refined_step.direction):
                state.status = Status.STOPPED
            self.refined_step = None
            self.is_stalled = False
            return
        self.record_value()
        iteration_count = len(state.history)
        if step.factorization.is_direct or state.settings.step is not None:
            self.take_steps(step.factorization)
        else:  # applying an iterative preconditioner costs as much as updating it, so each one serves a single step
            backtrack(state, step.direction)
        # While separation is undecided, steps that do not change the value still move the receding rows.
        is_unchanged = self.previous_value - state.value <= state.value_roundoff and not self.inconclusive_count
        has_accepted_step = len(state.history) > iteration_count
        self.is_stalled = self.hessian.can_check_convergence and (is_unchanged or not has_accepted_step)
        if not state.remaining_iterations and state.surrogate is None:
            is_expensive = state.objective.hessian_seconds > _EXPENSIVE_HESSIAN_SECONDS
            if is_expensive and self.estimate_decrement(step.factorization) > self.decrement_tolerance:
                self.has_failed = True
                state.status = Status.STOPPED

    def build_result(self, step: NewtonStep) -> SolverResult:
        state, model = self.state, self.hessian.model
        if self.has_failed:
            return state.build_result()
        if not state.history:
            state.accept(state.coef, state.value, state.gradient)
        result = state.build_result(model.loss)
        if self.hessian.is_diagonal:
            return result
        return result._replace(quadratic_model=model, factorization=step.factorization)

    def estimate_decrement(self, preconditioner: Factorization) -> float:
        return float(self.state.gradient @ preconditioner.solve(self.state.gradient, _DECREMENT_RTOL))

    def is_near_optimum(self, preconditioner: Factorization) -> bool:
        """Whether the loop's convergence test is likely to pass, with a margin for an outdated preconditioner."""
        tolerance = max(self.decrement_tolerance / 4, self.state.decrement_roundoff / 100)
        return self.estimate_decrement(preconditioner) <= tolerance

    def get_iteration_limit(self, iteration_count: int) -> int:
        """Return the iteration limit for this preconditioner. `iteration_count` applies if the Hessian varies."""
        objective = self.state.objective
        is_constant = objective.family.is_least_squares and self.hessian.model.is_exact
        if is_constant or not self.hessian.model.hessian.dense_size:
            iteration_count *= _STATIC_PRECONDITIONER_FACTOR
        return min(self.state.remaining_iterations, iteration_count)


class FixedGradientDescent(FirstOrderRule):
    """coef ← coef − step·gradient."""

    def take_steps(self, preconditioner: Factorization) -> None:
        state, learning_rate = self.state, self.state.settings.step
        assert learning_rate is not None
        while state.remaining_iterations:
            coef = state.penalty.project(state.coef - learning_rate * state.gradient)
            value, gradient = state.evaluate(coef)
            if not value <= state.value + ROUNDOFF_MARGIN * state.value_roundoff:
                raise _build_divergence_error(state, value)
            state.accept(coef, value, gradient)
            if self.is_near_optimum(preconditioner):
                return


class PreconditionedGradientDescent(FirstOrderRule):
    """Step sizes of Barzilai and Borwein (1988), Two-point step size gradient methods, in the Hessian's metric."""

    def take_steps(self, preconditioner: Factorization) -> None:
        state = self.state
        step_size = 1.0
        for _ in range(self.get_iteration_limit(_STEPS_PER_PRECONDITIONER)):
            gradient = state.gradient
            direction = preconditioner @ gradient
            step_size *= backtrack(state, -step_size * direction)
            if not step_size or self.is_near_optimum(preconditioner):
                return
            derivative_change = direction @ (gradient - state.gradient)
            if derivative_change > 0:
                secant_step_size = step_size * (direction @ gradient) / derivative_change
                step_size = min(secant_step_size, _MAX_STEP_GROWTH * step_size)
            else:
                step_size *= 2


class LimitedMemoryBFGS(PreconditionedGradientDescent):
    """SciPy's L-BFGS-B, in variables in which the preconditioner is the identity."""

    def take_steps(self, preconditioner: Factorization) -> None:
        iteration_count = len(self.state.history)
        # SciPy's first step has length 1, which is Newton's step in these units.
        unit = np.sqrt(self.estimate_decrement(preconditioner))
        if unit > 0:
            self._run_scipy(preconditioner, unit)
        # SciPy's line search fails where the loss of one outlying row overflows.
        has_line_search_failed = len(self.state.history) < iteration_count + _MIN_LBFGS_STEPS
        if has_line_search_failed and not self.is_near_optimum(preconditioner):
            super().take_steps(preconditioner)

    def _run_scipy(self, preconditioner: Factorization, unit: float) -> None:
        """Minimise (value(coef + unit·F·v) − value(coef))/unit² over v, where F·Fᵀ is the inverse Hessian."""
        state = self.state
        initial_coef, initial_value = state.coef, state.value
        last_trial = state.coef, state.value, state.gradient

        def evaluate_scaled(variables: Array) -> tuple[float, Array]:
            nonlocal last_trial
            coef = initial_coef + unit * preconditioner.multiply_factor(variables)
            value, gradient = state.evaluate(coef) if variables.any() else last_trial[1:]
            if not (value - initial_value < _LBFGS_MAX_VALUE * unit**2 and np.isfinite(gradient).all()):
                return _LBFGS_MAX_VALUE, _LBFGS_MAX_VALUE * variables
            last_trial = coef, value, gradient
            scaled_gradient = preconditioner.multiply_factor_transpose(gradient) / unit
            return (value - initial_value) / unit**2, scaled_gradient

        def accept_trial(intermediate_result: Any) -> None:
            state.accept(*last_trial)
            if self.is_near_optimum(preconditioner):
                raise StopIteration

        options: Any = {"maxiter": self.get_iteration_limit(_STEPS_PER_PRECONDITIONER), **_LBFGS_OPTIONS}
        start = np.zeros(preconditioner.factor_rank)
        optimize.minimize(evaluate_scaled, start, jac=True, method="L-BFGS-B", callback=accept_trial, options=options)


class FixedStochasticGradientDescent(FirstOrderRule):
    """coef ← coef − step·(the gradient of one batch). One iteration is one epoch."""

    def take_steps(self, preconditioner: Factorization) -> None:
        state, learning_rate = self.state, self.state.settings.step
        assert learning_rate is not None
        factor = np.full((1, len(state.coef)), np.sqrt(learning_rate))
        while state.remaining_iterations:
            coef = _run_epoch(state, factor, reduces_variance=False)
            value, gradient = state.evaluate(coef)
            # Batch noise alone can raise the value, so only a doubling counts as divergence.
            if not value <= state.initial_value + abs(state.initial_value) + state.value_roundoff:
                raise _build_divergence_error(state, value)
            state.accept(coef, value, gradient)
            if self.is_near_optimum(preconditioner):
                return


class PreconditionedStochasticGradientDescent(FirstOrderRule):
    """One plain epoch, and then SVRG. An epoch that raises the value is repeated with a lower gain.

    See Johnson and Zhang (2013), Accelerating stochastic gradient descent using predictive variance reduction.
    """

    gain: float | None = None  # after the last accepted epoch

    def take_steps(self, preconditioner: Factorization) -> None:
        state = self.state
        factor, max_gain = self._select_scaling(preconditioner)
        gain = max_gain if self.gain is None else min(max_gain, _NEW_PRECONDITIONER_GAIN_GROWTH * self.gain)
        for _ in range(self.get_iteration_limit(_EPOCHS_PER_PRECONDITIONER)):
            for attempt in range(_MAX_EPOCH_ATTEMPTS):
                reduces_variance = bool(state.history) or attempt >= _MAX_PLAIN_ATTEMPTS
                coef = _run_epoch(state, np.sqrt(gain) * factor, reduces_variance=reduces_variance)
                value, gradient = state.evaluate(coef)
                if value <= state.value + state.value_roundoff:
                    break
                has_doubled = not value < state.value + abs(state.value)
                gain /= _DIVERGED_GAIN_REDUCTION if has_doubled else _GAIN_REDUCTION
            else:
                return
            state.accept(coef, value, gradient)
            gain = min(max_gain, _GAIN_GROWTH * gain)
            self.gain = gain
            if self.is_near_optimum(preconditioner):
                return

    def _select_scaling(self, preconditioner: Factorization) -> tuple[Array, float]:
        """Return the `factor` for `_run_epoch` at a gain of 1, and the largest gain at which a batch is stable."""
        objective = self.state.objective
        size = objective.size
        if size <= _MAX_SGD_MATRIX_FEATURES and preconditioner.is_dense:
            rank = preconditioner.dense_factor.shape[1]
            factor = np.hstack([preconditioner.dense_factor, np.zeros((size, size - rank))])
            max_eigenvalue = 1  # of the preconditioned Hessian
        else:
            factor = preconditioner.scales[None]
            # With a unit diagonal, the largest eigenvalue is at most the number of non-zeros in a row of Φ.
            max_eigenvalue = objective.layout.entries_per_row
        stable_gain = 0.5 * objective.row_count / (_get_batch_size(self.state) * max_eigenvalue + 2 * size)
        return factor, min(_MAX_EPOCH_GAIN, stable_gain)


def _get_batch_size(state: SolverState) -> int:
    row_count = state.objective.row_count
    default_size = max(1, min(_MAX_BATCH_SIZE, row_count // _MIN_BATCH_COUNT))
    return min(row_count, state.settings.batch_size or default_size)


def _run_epoch(state: SolverState, factor: Array, *, reduces_variance: bool) -> Array:
    """Return the coefficients after one pass of mini-batch steps, each multiplied by factor·factorᵀ.

    `factor` is (features, features), or (1, features) for a diagonal matrix. Forming the product would lose the digits
    of an ill-conditioned problem.
    """
    quadratic, size = state.penalty.quadratic_part, len(state.coef)
    # The penalty's diagonal is exact for a plain ridge, and suffices where the preconditioner is diagonal too.
    needs_matrix = quadratic.transform is not None and (len(factor) > 1 or state.settings.step is not None)
    penalty_hessian = quadratic.compute_gradient(np.eye(size)) if needs_matrix else quadratic.compute_diagonal(size)
    base_gradient = state.gradient if reduces_variance else quadratic.compute_gradient(state.coef)
    coef = state.objective.run_sgd_epoch(
        state.coef, base_gradient, penalty_hessian, factor, _get_batch_size(state), reduces_variance, state.rng
    )
    return state.penalty.project(coef)


def _build_divergence_error(state: SolverState, value: float) -> DivergenceError:
    family, step = state.objective.family, state.settings.step
    link = family.link_function.name
    iteration = len(state.history) + 1
    if value == np.inf and (family.default_link, link) in VALID_ETA:
        return DivergenceError(
            f'step={step:g} gives an invalid mean for link="{link}" in iteration {iteration}; omit step, since a fixed '
            "step cannot reach an optimum on the boundary"
        )
    return DivergenceError(
        f"step={step:g} makes the objective grow, from {state.value:.6g} to {value:.6g} in iteration {iteration}; "
        "lower step, or omit it to select step sizes automatically"
    )


def _build_initial_model(state: SolverState) -> QuadraticModel | None:
    """Return the exact model of a quadratic loss, or a model with a sample's Hessian, if either saves time.

    The exact model also becomes `state.surrogate`.
    """
    objective, settings = state.objective, state.settings
    is_fixed_least_squares = settings.method == "gd" and settings.step is not None and objective.family.is_least_squares
    is_size_suitable = objective.row_count > _MIN_SURROGATE_ROWS and len(state.coef) <= MAX_PRECONDITIONER_FEATURES
    is_hessian_cheaper = objective.hessian_seconds < settings.max_iter * objective.gradient_seconds
    if is_fixed_least_squares and is_size_suitable and is_hessian_cheaper:
        state.surrogate = objective.compute_quadratic_model(state.coef)
        return state.surrogate
    subsample = objective.build_subsample_model(state.coef)
    if subsample is None:
        return None
    _, sample_model = subsample
    return objective.update_gradient(sample_model, state.coef, is_exact=False)


_PRECONDITIONED_RULES = frozendict[str, type[FirstOrderRule]](
    gd=PreconditionedGradientDescent, sgd=PreconditionedStochasticGradientDescent, lbfgs=LimitedMemoryBFGS
)
_FIXED_STEP_RULES = frozendict[str, type[FirstOrderRule]](
    gd=FixedGradientDescent, sgd=FixedStochasticGradientDescent, lbfgs=LimitedMemoryBFGS
)


def build_first_order_rule(state: SolverState) -> FirstOrderRule:
    rules = _PRECONDITIONED_RULES if state.settings.step is None else _FIXED_STEP_RULES
    hessian = select_hessian_strategy(state, _build_initial_model(state), allows_diagonal=True)
    return rules[state.settings.method](state, hessian)
