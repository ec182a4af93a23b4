"""The projected Newton method, for a penalty whose subproblem includes shape constraints."""

from .hessian import ReusedHessian
from .line_search import backtrack
from .loop import StepRule, run_newton_loop
from .penalties import NewtonStep
from .penalties.shapes import ConstrainedPenalty, ShapeConstraints
from .state import SolverResult, SolverState, Status

_MAX_STALLED_DECREMENT = 1e3  # relative to the value's rounding error; a stall below this counts as convergence


class ProjectedRule(StepRule[ReusedHessian]):
    """Both ends of each step are feasible and the constraints are convex, so every trial point is feasible."""

    def check_convergence(self, step: NewtonStep) -> None:
        state = self.state
        if step.decrement <= max(state.newton_decrement_tolerance, state.value_roundoff / 100):
            state.status = Status.CONVERGED

    def run_line_search(self, step: NewtonStep) -> None:
        state = self.state
        is_descent = step.direction @ state.gradient < 0  # otherwise the projection's rounding error dominates the step
        if not (is_descent and backtrack(state, step.direction)):
            is_negligible = step.decrement <= _MAX_STALLED_DECREMENT * state.value_roundoff
            state.status = Status.CONVERGED if is_negligible else Status.STOPPED
        elif not state.remaining_iterations:
            state.status = Status.STOPPED

    def build_result(self, step: NewtonStep) -> SolverResult:
        return self.state.build_result()._replace(quadratic_model=self.hessian.model, factorization=step.factorization)


def select_feasible_start(state: SolverState, constraints: ShapeConstraints, unconstrained: SolverResult) -> None:
    """Move the state from its origin to the projection of the unconstrained optimum, if that has a lower value."""
    if unconstrained.factorization is None:
        return
    projected = constraints.project(unconstrained.coef, unconstrained.factorization)
    projected_value, _ = state.evaluate(projected)
    origin_value, _ = state.evaluate(state.origin)
    if projected_value < origin_value:
        state.coef = projected


def solve_constrained(state: SolverState, constraints: ShapeConstraints, nearby: SolverResult) -> SolverResult:
    """Minimise from the feasible `state.coef`, at the smoothing parameters of `nearby`.

    `nearby` also gives the first Hessian, unless the state is at its origin.
    """
    state.penalty = ConstrainedPenalty(nearby.penalty.with_fixed_smoothing(), constraints)
    nearby_model = None if state.coef is state.origin else nearby.quadratic_model
    result = run_newton_loop(ProjectedRule(state, ReusedHessian(state, nearby_model, nearby.factorization)))
    is_converged = result.converged and not nearby.separated
    return result._replace(penalty=nearby.penalty, converged=is_converged, separated=nearby.separated)
