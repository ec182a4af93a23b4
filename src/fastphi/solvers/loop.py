"""The Newton loop, which every iterative method runs.

A Hessian strategy supplies a quadratic model of the loss, the penalty minimises that model plus itself, and a step rule
tests convergence and moves the iterate. First-order methods are step rules that use the factorisation of the model only
as a preconditioner.
"""

from abc import ABC, abstractmethod

import numpy as np

from .hessian import HessianStrategy
from .hyperparameters.smoothing_schedule import SmoothingSchedule
from .penalties import NewtonStep
from .state import SolverResult, SolverState, logger


class StepRule[Strategy: HessianStrategy](ABC):
    """How a method tests convergence and moves the iterate. Either may end the loop, by setting `state.status`."""

    def __init__(self, state: SolverState, hessian: Strategy) -> None:
        self.state = state
        self.hessian = hessian

    @abstractmethod
    def check_convergence(self, step: NewtonStep) -> None:
        """Set `state.status` if the current iterate is final, given the Newton step from it."""

    @abstractmethod
    def run_line_search(self, step: NewtonStep) -> None:
        """Take one iteration, or several that share the current Hessian."""

    @abstractmethod
    def build_result(self, step: NewtonStep) -> SolverResult:
        """Return the result of a loop that has ended. `step` is its last Newton step."""


@np.errstate(over="ignore", invalid="ignore")  # a trial step may overflow, and is then rejected
def run_newton_loop[Strategy: HessianStrategy](step_rule: StepRule[Strategy]) -> SolverResult:
    """Minimise from `step_rule.state`, with the rule's Hessian strategy."""
    state, hessian = step_rule.state, step_rule.hessian
    smoothing = SmoothingSchedule(state)
    logger.debug("solve: %s with %s on %d rows", type(step_rule).__name__, hessian.name, state.objective.row_count)
    while state.is_running:
        model = hessian.update_gradient_hessian()
        if smoothing.restart_if_diverged(model):
            continue
        state.require_finite(model.loss)
        smoothing_step = smoothing.update_parameters(model, hessian.smoothing_tolerance)
        step = hessian.solve_subproblem(smoothing_step)
        logger.debug("Newton step: objective=%.12g, decrement=%.3g", state.value, step.decrement)
        step_rule.check_convergence(step)
        if state.is_running:
            step_rule.run_line_search(step)
        if state.is_running:
            del step, smoothing_step  # their factorisation can take hundreds of megabytes
    result = step_rule.build_result(step)
    logger.debug("solve ended: %s after %d iterations", state.status.name, len(state.history))
    return result
