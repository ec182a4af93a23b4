"""The stopping rule that Newton's method and the first-order methods share: the Newton decrement on all rows."""

import math
from abc import abstractmethod

from .hessian import ExactHessian
from .loop import StepRule
from .penalties import NewtonStep
from .separation import has_unbounded_rows, is_recession_step
from .state import ROUNDOFF_MARGIN, SolverState, Status

# The data count as separated after this many iterations in which the loss has converged but some rows' η still grows.
_MAX_INCONCLUSIVE_COUNT = 15
_NEGLIGIBLE_DECREMENT = 1e-12  # relative to `loss_scale`; a smaller decrement is rounding error
_MIN_DECREASE_DIVISOR = 10  # a step that lowers the value by less than the decrement over this has made no progress


class DecrementStepRule(StepRule[ExactHessian]):
    """The base of the step rules for a differentiable penalty without constraints. It also detects separation."""

    def __init__(self, state: SolverState, hessian: ExactHessian) -> None:
        super().__init__(state, hessian)
        self.is_stalled = False  # whether the last line search made no progress
        self.inconclusive_count = 0  # converged iterations in which the separation test was undecided
        # These two are from before the last line search.
        self.previous_value = math.inf
        self.previous_penalty = state.penalty

    @property
    @abstractmethod
    def decrement_tolerance(self) -> float: ...

    @property
    def is_last_iteration(self) -> bool:
        return self.is_stalled or not self.state.remaining_iterations

    def check_convergence(self, step: NewtonStep) -> None:
        if self.hessian.can_check_convergence:
            self.set_status(step, is_converged=self.is_within_tolerance(step), is_last=self.is_last_iteration)

    def record_value(self) -> None:
        """Store the value and the penalty before a line search, so that `is_within_tolerance` can measure progress."""
        self.previous_value = self.state.value
        self.previous_penalty = self.state.penalty

    def is_within_tolerance(self, step: NewtonStep) -> bool:
        """Whether the decrement meets the tolerance, or is rounding error that the last step could not reduce."""
        state = self.state
        if step.decrement <= self.decrement_tolerance:
            return True
        if not step.decrement <= max(state.decrement_roundoff, ROUNDOFF_MARGIN * state.value_roundoff):
            return False
        decrease = self.previous_value - self.hessian.model.loss - self.previous_penalty.evaluate(state.coef)
        return self.is_stalled or decrease <= step.decrement / _MIN_DECREASE_DIVISOR

    def set_status(self, step: NewtonStep, *, is_converged: bool, is_last: bool) -> None:
        """End the loop if the data are separated, if the iterate `is_converged`, or if the iteration `is_last`."""
        state, model = self.state, self.hessian.model
        is_separated = is_recession_step(state, model, step, is_last=is_last)
        if is_converged and is_separated is None:
            is_converged = False
            self.inconclusive_count += 1
            is_negligible = step.decrement <= _NEGLIGIBLE_DECREMENT * state.loss_scale
            is_separated = self.inconclusive_count > _MAX_INCONCLUSIVE_COUNT or (is_last and is_negligible)
        if is_separated or (is_converged and has_unbounded_rows(state, model, step.factorization)):
            state.status = Status.SEPARATED
        elif is_converged:
            state.status = Status.CONVERGED if step.factorization.has_converged else Status.STOPPED
        elif is_last:
            state.status = Status.STOPPED
