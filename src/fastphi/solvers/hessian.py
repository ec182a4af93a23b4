"""Hessian strategies: how the Newton loop gets its quadratic model of the loss, and solves with it.

The Hessian is the expensive part of a pass, so each strategy but `ExactHessian` avoids some of that work. The working
set of a lasso is one more strategy, in proximal.py.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from ..linalg.factorization import Factorization
from ..objective.conditioning import needs_qr
from ..objective.quadratic_model import QuadraticModel
from .penalties import NewtonStep
from .state import MAX_PRECONDITIONER_FEATURES, ROUNDOFF_MARGIN, SolverState

_ONE_STANDARD_ERROR = 1.0  # as a decrement
_MIN_CG_ITERATION_LIMIT = 300  # a small `max_iter` must not truncate the convergence test
_CG_RTOL = 1e-12  # times the decrement tolerance; a larger residual can hide a direction of low curvature
_MIN_CG_CURVATURE = 1e-15  # relative to the Hessian's diagonal; less is rounding error
_CHEAP_HESSIAN_SECONDS = 2e-3  # reusing a cheaper Hessian saves less than the extra iterations cost
_MIN_REUSE_CONTRACTION = 300  # a Hessian is reused while each step divides the decrement by at least this


class HessianStrategy(ABC):
    """Supplies the quadratic model at the current iterate, and has the penalty solve the subproblem on it."""

    model: QuadraticModel  # the result of the last `update_gradient_hessian`
    # Smoothing parameters are final once they move the fit by less than this decrement, plus their own tolerance.
    smoothing_tolerance = 0.0

    def __init__(self, state: SolverState) -> None:
        self.state = state

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def update_gradient_hessian(self) -> QuadraticModel:
        """Set `model` to the loss, its gradient and a Hessian at `state.coef`, and return it."""

    @abstractmethod
    def solve_subproblem(self, smoothing_step: NewtonStep | None) -> NewtonStep:
        """Return the step to the minimum of `model` plus the penalty, and bring `state.value` up to date.

        `smoothing_step` is that step, if an update of the smoothing parameters has already computed it.
        """


class ExactHessian(HessianStrategy):
    """The Hessian of all rows at every iterate. It switches to QR once the normal equations lose too many digits.

    `next_model` replaces the next pass. It holds an estimate from a sample or from an earlier fit at the start, and
    later the model of a line search's accepted trial point.
    """

    is_diagonal = False

    def __init__(self, state: SolverState, initial_model: QuadraticModel | None = None) -> None:
        super().__init__(state)
        self.next_model = initial_model
        self.use_qr = False

    @property
    def can_check_convergence(self) -> bool:
        """False for an estimate, which may have missed the rows that determine some coefficient."""
        return self.model.is_exact

    def compute_model(self, coef: Array) -> QuadraticModel:
        (model,) = self.state.objective.compute_quadratic_models(coef[None], use_qr=self.use_qr)
        return model

    def update_gradient_hessian(self) -> QuadraticModel:
        self.model = self.next_model or self.compute_model(self.state.coef)
        self.next_model = None
        return self.model

    def solve_subproblem(self, smoothing_step: NewtonStep | None) -> NewtonStep:
        state = self.state
        step = smoothing_step or state.penalty.solve_subproblem(self.model)
        if needs_qr(state.objective, self.model, state.penalty.quadratic_part, step.factorization):
            self.use_qr = True
            self.model = state.objective.compute_quadratic_model(state.coef, use_qr=True)
            step = state.penalty.with_fixed_smoothing().solve_subproblem(self.model)
        state.update_from_quadratic(self.model, step.factorization)
        return step

    def refine_step(self, step: NewtonStep) -> NewtonStep:
        """Return the Newton step of the full Hessian, given the result of `solve_subproblem`."""
        return step


class ConstantHessian(ExactHessian):
    """For a quadratic loss: one Hessian, and then gradient passes."""

    has_exact_model = False

    def compute_model(self, coef: Array) -> QuadraticModel:
        if self.has_exact_model and not self.use_qr:
            return self.state.objective.update_gradient(self.model, coef, is_exact=True)
        return super().compute_model(coef)

    def update_gradient_hessian(self) -> QuadraticModel:
        self.has_exact_model = super().update_gradient_hessian().is_exact
        return self.model


class CorrectedHessian(ExactHessian):
    """An earlier Hessian, corrected for only those rows whose η has changed since.

    Estimating smoothing parameters takes many iterations, and in the later ones few rows move.
    """

    base_model: QuadraticModel | None = None  # the last full Hessian

    def compute_model(self, coef: Array) -> QuadraticModel:
        objective, penalty = self.state.objective, self.state.penalty
        if self.base_model is not None and not self.use_qr:
            model = objective.correct_quadratic_model(self.base_model, coef, is_approximate=penalty.is_approximate)
            if model is not None:
                return model
        model = objective.compute_quadratic_model(coef, use_qr=self.use_qr)
        if penalty.estimates_smoothing:
            self.base_model = model
            self.smoothing_tolerance = _ONE_STANDARD_ERROR  # further updates are not worth an expensive Hessian each
        return model


class DiagonalHessian(ExactHessian):
    """The diagonal as a preconditioner, and conjugate gradients on Hessian-vector products for the exact step."""

    is_diagonal = True

    @property
    def can_check_convergence(self) -> bool:
        return True

    def compute_model(self, coef: Array) -> QuadraticModel:
        return self.state.objective.compute_diagonal_model(coef)

    def refine_step(self, step: NewtonStep) -> NewtonStep:
        """Solve (H + S)·d = −gradient by preconditioned conjugate gradients, with one pass for each iteration.

        The diagonal alone misses the directions in which features cancel. See Nocedal and Wright (2006), Numerical
        Optimization, algorithm 5.3.
        """
        state, preconditioner = self.state, step.factorization
        solution = np.zeros(len(state.coef))
        decrement = 0.0
        residual = -state.gradient
        direction = preconditioner @ residual
        squared_norm = direction @ residual
        tolerance = _CG_RTOL * max(state.newton_decrement_tolerance, ROUNDOFF_MARGIN * state.value_roundoff)
        for _ in range(max(state.settings.max_iter, _MIN_CG_ITERATION_LIMIT)):
            product = state.objective.compute_hessian_product(state.coef, direction)
            product = product + state.penalty.quadratic_part.compute_gradient(direction)
            curvature = direction @ product
            if not curvature > _MIN_CG_CURVATURE * np.sum((direction / preconditioner.scales) ** 2):
                break
            step_size = squared_norm / curvature
            solution = solution + step_size * direction
            residual = residual - step_size * product
            decrement += step_size * squared_norm
            preconditioned = preconditioner @ residual
            previous_squared_norm = squared_norm
            squared_norm = preconditioned @ residual
            direction = preconditioned + squared_norm / previous_squared_norm * direction
            if squared_norm <= tolerance:
                break
        return step._replace(direction=solution, decrement=decrement)


class ReusedHessian(HessianStrategy):
    """The Hessian and factorisation of a nearby solution, recomputed when the steps stop contracting quickly."""

    def __init__(self, state: SolverState, model: QuadraticModel | None, factorization: Factorization | None) -> None:
        super().__init__(state)
        objective = state.objective
        # Whether a new Hessian costs little more than a gradient, so that none is reused.
        self.is_cheap = not objective.has_cheap_gradients or objective.hessian_seconds < _CHEAP_HESSIAN_SECONDS
        self.previous_decrement = np.inf
        self.factorization = None  # None if the next iteration needs a new Hessian
        if model is not None and not self.is_cheap:
            self.model = model
            self.factorization = factorization

    def update_gradient_hessian(self) -> QuadraticModel:
        objective, coef = self.state.objective, self.state.coef
        if self.factorization is None:
            self.model = objective.compute_quadratic_model(coef)
        else:
            model = objective.update_gradient(self.model, coef, is_exact=False)
            self.model = replace(model, pearson_chi2=self.model.pearson_chi2, is_exact=True)
        return self.model

    def solve_subproblem(self, smoothing_step: NewtonStep | None) -> NewtonStep:
        state, penalty = self.state, self.state.penalty
        step = penalty.solve_subproblem(self.model, self.factorization)
        # A projection moves freely along null directions, so QR must tell them from those of low curvature.
        is_uncertain = self.factorization is None and step.factorization.uncertain_null_count > 0
        if is_uncertain and needs_qr(state.objective, self.model, penalty.quadratic_part, step.factorization):
            self.model = state.objective.compute_quadratic_model(state.coef, use_qr=True)
            step = penalty.solve_subproblem(self.model)
        state.update_from_quadratic(self.model, step.factorization)
        is_contracting = step.decrement <= self.previous_decrement / _MIN_REUSE_CONTRACTION
        self.factorization = step.factorization if is_contracting and not self.is_cheap else None
        self.previous_decrement = step.decrement
        return step


def select_hessian_strategy(
    state: SolverState, initial_model: QuadraticModel | None, *, allows_diagonal: bool = False
) -> ExactHessian:
    """Select the strategy for a differentiable penalty without constraints."""
    objective, estimates_smoothing = state.objective, state.penalty.estimates_smoothing
    if allows_diagonal and not estimates_smoothing and objective.dense_size > MAX_PRECONDITIONER_FEATURES:
        return DiagonalHessian(state, initial_model)
    if objective.family.is_least_squares:
        return ConstantHessian(state, initial_model)
    if estimates_smoothing and objective.can_correct_hessian:
        return CorrectedHessian(state, initial_model)
    return ExactHessian(state, initial_model)
