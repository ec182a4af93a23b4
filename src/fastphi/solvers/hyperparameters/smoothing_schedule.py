"""Update the smoothing parameters in each iteration of the Newton loop, until they are final.

Each update treats the quadratic model as the loss. This is the performance iteration of Gu (1992), "Cross-validating
non-Gaussian data".
"""

import math

from ...objective.quadratic_model import QuadraticModel
from ..hyperparameter_optimizer import StoppingRule, log_update
from ..penalties import NewtonStep
from ..state import SolverState, logger

_STOPPING_RULE = StoppingRule(max_count=40)
_MAX_LOSS_INCREASE = 0.05  # relative; after a larger increase, a pass compares the loss with that of the origin
_RECOVERED_DECREMENT = 1.0  # a step of one standard error


class SmoothingSchedule:
    def __init__(self, state: SolverState) -> None:
        self.state = state
        self.update_count = 0
        self.previous_loss = math.inf
        self.is_recovering = False  # after a restart, until the fit is near the optimum again

    def restart_if_diverged(self, model: QuadraticModel) -> bool:
        """Return to the origin if new smoothing parameters have made the loss worse than it is there.

        That happens where they move the η of an outlying row far, and each Newton step would move it back by only 1.
        """
        state = self.state
        has_increased = model.loss > self.previous_loss + _MAX_LOSS_INCREASE * abs(self.previous_loss)
        self.previous_loss = model.loss
        if not (has_increased and state.penalty.estimates_smoothing):
            return False
        if not model.loss > state.objective.compute_loss(state.origin):
            return False
        logger.debug("restart from the origin: loss=%.12g", model.loss)
        state.coef = state.origin
        self.is_recovering = True
        return True

    def update_parameters(self, model: QuadraticModel, extra_tolerance: float) -> NewtonStep | None:
        """Update `state.penalty`, and return the Newton step under it. None if its smoothing parameters are fixed."""
        state = self.state
        optimizer = state.penalty.smoothing_optimizer
        if optimizer is None:
            return None
        if self.is_recovering:
            step = state.penalty.with_fixed_smoothing().solve_subproblem(model)
            self.is_recovering = step.decrement > _RECOVERED_DECREMENT
            if self.is_recovering:
                return step
        update = optimizer.update(state.penalty, model)
        update = update._replace(tolerance=update.tolerance + extra_tolerance)
        self.update_count += 1
        log_update(optimizer.name, self.update_count, update)
        state.penalty = update.value.penalty
        if _STOPPING_RULE.is_met(update, self.update_count):
            state.penalty = state.penalty.with_fixed_smoothing()
        return update.value
