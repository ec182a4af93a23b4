"""The outer loop: solve for the coefficients, update the parameters of the loss, and repeat."""

from typing import ClassVar

from ...objective.data_objective import DataObjective
from ..hyperparameter_optimizer import HyperparameterOptimizer, StoppingRule, log_update
from ..penalties import Penalty
from ..state import Solver, SolverResult


class LossOptimizer(HyperparameterOptimizer[DataObjective, SolverResult, DataObjective]):
    """Maps an objective and its solution to the objective with new parameters."""

    stopping_rule: ClassVar[StoppingRule]
    # Once this is met, the remaining solves keep the smoothing parameters fixed.
    smoothing_stopping_rule: ClassVar[StoppingRule] = StoppingRule(max_count=25, min_count=3)
    must_converge: ClassVar[bool] = False  # whether a fit that reaches `max_count` is reported as not converged
    # Approximate smoothing parameters are estimated again only after an update whose change is at least this.
    approximate_smoothing_tolerance: ClassVar[float] = 0.0


def run_outer_loop(
    optimizer: LossOptimizer,
    solver: Solver,
    objective: DataObjective,
    penalty: Penalty,
    previous: SolverResult | None,
    stopping_rule: StoppingRule | None = None,
) -> tuple[SolverResult, DataObjective]:
    """Return the last solution, and the objective after the last update. `stopping_rule` overrides the optimizer's."""
    stopping_rule = stopping_rule or optimizer.stopping_rule
    estimates_smoothing = penalty.estimates_smoothing
    smoothing_tolerance = optimizer.approximate_smoothing_tolerance if penalty.is_approximate else 0.0
    update_count = 0
    while True:
        if estimates_smoothing:
            penalty = penalty.with_dispersion(
                objective.family.get_dispersion(objective.source.get_summary().weight_summary)
            )
        else:
            penalty = penalty.with_fixed_smoothing()
        result = solver.solve(objective, penalty, previous)
        update = optimizer.update(objective, result)
        update_count += 1
        log_update(optimizer.name, update_count, update)

        # An update with `change` 0 can still alter the dispersion, but only smoothing parameters depend on that.
        is_same_problem = update.change == 0 and not estimates_smoothing
        if is_same_problem or not result.converged:
            return result, update.value
        if stopping_rule.is_met(update, update_count):
            return result._replace(converged=update.is_converged or not optimizer.must_converge), update.value
        if optimizer.smoothing_stopping_rule.is_met(update._replace(tolerance=smoothing_tolerance), update_count):
            estimates_smoothing = False
        objective = update.value
        penalty = result.penalty
        previous = result
