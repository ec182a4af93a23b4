"""Select the start, the Hessian strategy and the step rule of one solve, and run the Newton loop."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..objective.boundary import BarrierObjective
from ..objective.data_objective import DataObjective
from .first_order import build_first_order_rule
from .hessian import select_hessian_strategy
from .loop import StepRule, run_newton_loop
from .newton import NewtonRule, build_sample_rule, start_from_coef, start_from_sample_fit
from .penalties import Penalty
from .penalties.shapes import ShapeConstraints
from .projected import select_feasible_start, solve_constrained
from .proximal import ProximalRule, WorkingSetHessian
from .state import NEWTON_METHODS, Callback, SolverResult, SolverSettings, SolverState


@dataclass
class CoefficientSolver:
    """Minimises over the coefficients by `settings.method`, and estimates any smoothing parameters on the way."""

    settings: SolverSettings
    origin: Array  # approximately the best constant model
    initial_coef: Array | None = None  # the start, if there is no previous result
    constraints: ShapeConstraints | None = None
    callback: Callback | None = None
    uses_irls: bool = False  # whether to solve with the family's `with_irls_hessian`

    def solve(self, objective: DataObjective, penalty: Penalty, previous: SolverResult | None) -> SolverResult:
        is_later_barrier_stage = isinstance(objective, BarrierObjective) and not penalty.estimates_smoothing
        if self.constraints is not None and previous is not None and is_later_barrier_stage:
            state = self._build_state(objective, penalty)
            state.coef = previous.coef  # from any other start, a small barrier needs many short steps
            return solve_constrained(state, self.constraints, previous._replace(penalty=penalty))
        step_rule = self.build_step_rule(objective, penalty, previous)
        result = run_newton_loop(step_rule)
        return self._enforce_constraints(step_rule.state, result)

    def build_step_rule(
        self, objective: DataObjective, penalty: Penalty, previous: SolverResult | None
    ) -> StepRule[Any]:
        """Return the step rule of the solve without constraints, with its state at the start."""
        state = self._build_state(objective, penalty)
        start = self._get_start(penalty, previous)
        if penalty.nonsmooth_part is not None:
            state.coef = state.origin if start is None else start
            hessian = WorkingSetHessian(state, penalty.nonsmooth_part, previous.cache if previous else None)
            return ProximalRule(state, hessian)
        if self.settings.method not in NEWTON_METHODS:
            state.coef = state.origin if start is None else start
            return build_first_order_rule(state)
        if start is not None and _is_as_good_as_origin(state, start):
            # A robust loss has local optima, so the steps must not depend on the source. A reused Hessian would make
            # them depend on it, since only sources with `has_cheap_gradients` reuse one.
            nearby_model = None if previous is None or self.uses_irls else previous.quadratic_model
            initial_model = start_from_coef(state, start, nearby_model)
        elif (subsample := state.objective.build_subsample_model(state.origin)) is not None:
            sample_objective, origin_model = subsample
            sample_fit = run_newton_loop(build_sample_rule(state, sample_objective, origin_model))
            initial_model = start_from_sample_fit(state, sample_fit, origin_model.loss)
        else:
            initial_model = None
        return NewtonRule(state, select_hessian_strategy(state, initial_model))

    def _build_state(self, objective: DataObjective, penalty: Penalty) -> SolverState:
        if self.uses_irls:
            objective = replace(objective, family=objective.family.with_irls_hessian() or objective.family)
        return SolverState(objective, penalty, self.settings, penalty.project(self.origin.copy()), self.callback)

    def _get_start(self, penalty: Penalty, previous: SolverResult | None) -> Array | None:
        if previous is not None:
            return previous.coef
        return None if self.initial_coef is None else penalty.project(self.initial_coef)

    def _enforce_constraints(self, state: SolverState, unconstrained: SolverResult) -> SolverResult:
        """Return `unconstrained` if it is feasible. Otherwise solve again, with `max_iter` new iterations."""
        if self.constraints is None or self.constraints.is_feasible(unconstrained.coef):
            return unconstrained
        penalty = unconstrained.penalty
        state = SolverState(
            state.objective, penalty, self.settings, state.origin, self.callback, initial_value=state.initial_value
        )
        with np.errstate(over="ignore", invalid="ignore"):  # the projected point may overflow the loss
            select_feasible_start(state, self.constraints, unconstrained)
        return solve_constrained(state, self.constraints, unconstrained)


def _is_as_good_as_origin(state: SolverState, coef: Array) -> bool:
    value, _ = state.evaluate(coef)
    origin_value, _ = state.evaluate(state.origin)
    return value <= origin_value
