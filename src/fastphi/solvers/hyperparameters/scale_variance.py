"""The variance correction of a smoothed model of the scale, σ.

Where the mean follows a few rows closely their residuals are too small, and σ would collapse there. So the variance of
the fitted mean is added to each squared residual. That variance depends on the fit, and is iterated to a fixed point.
"""

import math

from numpy import ndarray as Array

from ...linalg.factorization import Factorization
from ...objective.data_objective import DataObjective
from ..hyperparameter_optimizer import StoppingRule, Update
from ..penalties import Penalty
from ..state import Solver, SolverResult
from .alternation import LossOptimizer, run_outer_loop

_MAX_OBSERVATIONS_PER_FEATURE = 200  # with more, the variance of the mean is negligible beside that of the noise
_MEAN_LOSS_TOLERANCE = 1e-4


class VarianceCorrectionOptimizer(LossOptimizer):
    name = "variance correction"
    stopping_rule = StoppingRule(max_count=30)
    smoothing_stopping_rule = stopping_rule  # the variance depends on the smoothing parameters, so never fix them

    def __init__(self, uncorrected: DataObjective) -> None:
        self.uncorrected = uncorrected
        self.dispersion = uncorrected.family.get_dispersion(uncorrected.source.get_summary().weight_summary) or 1.0
        self.previous_loss = math.inf

    def build_objective(self, factorization: Factorization) -> DataObjective:
        return self.uncorrected.with_mean_variance(factorization, self.dispersion)

    def update(self, objective: DataObjective, result: SolverResult, /) -> Update[DataObjective]:
        if result.factorization is None:
            return Update(objective, 0.0, _MEAN_LOSS_TOLERANCE)
        change = abs(self.previous_loss - result.loss) / objective.weight_sum
        self.previous_loss = result.loss
        return Update(self.build_objective(result.factorization), change, _MEAN_LOSS_TOLERANCE)


def needs_variance_correction(objective: DataObjective, penalty: Penalty) -> bool:
    if not (objective.family.has_scale_predictor and penalty.estimates_smoothing):
        return False
    observation_count = objective.source.get_summary().weight_summary.observation_count
    return observation_count < _MAX_OBSERVATIONS_PER_FEATURE * objective.layout.feature_count


def fit_with_variance_correction(
    objective: DataObjective, penalty: Penalty, solver: Solver, origin: Array, previous: SolverResult | None
) -> SolverResult:
    """Return the corrected fit, with the loss of the uncorrected objective."""
    smoothing_optimizer = penalty.smoothing_optimizer
    assert smoothing_optimizer is not None
    initial_step = smoothing_optimizer.update(penalty, objective.compute_quadratic_model(origin)).value
    optimizer = VarianceCorrectionOptimizer(objective)
    initial_objective = optimizer.build_objective(initial_step.factorization)
    result, _ = run_outer_loop(optimizer, solver, initial_objective, penalty, previous)
    loss = objective.compute_loss(result.coef)
    return result._replace(loss=loss, history=[value - result.loss + loss for value in result.history])
