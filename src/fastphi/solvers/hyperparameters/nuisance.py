"""Estimate a family's nuisance parameters, such as θ, a power, a scale or a bandwidth, alongside the coefficients."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ...families import Family
from ...families.base import ProfileLikelihoodInputs
from ...objective.data_objective import DataObjective
from ...objective.quantile_bandwidth import BandwidthEstimate
from ..hyperparameter_optimizer import StoppingRule, Update
from ..penalties import Penalty
from ..state import Solver, SolverResult
from .alternation import LossOptimizer, run_outer_loop

_SAMPLE_STOPPING_RULE = StoppingRule(max_count=3)  # the sampling error exceeds what more updates would gain
_KKT_TOLERANCE = 1e-3  # the accepted violation of a lasso's optimality conditions, relative to its strength


def fit_with_nuisance(
    objective: DataObjective,
    penalty: Penalty,
    solver: Solver,
    sample_solver: Solver | None,
    origin: Array,
    previous: SolverResult | None,
) -> SolverResult:
    """Return the fit with its estimated `family`.

    The first estimates come from `previous` if it is given. Otherwise `sample_solver`, if given, fits a sample.
    """
    optimizer_type = BandwidthOptimizer if objective.family.has_bandwidth else ProfileLikelihoodOptimizer
    optimizer = optimizer_type(objective)
    family = objective.family.initialize_nuisance(optimizer.target_summary)
    has_loss_parameters = optimizer.has_loss_parameters
    if has_loss_parameters and previous is not None:
        family = previous.family or family
    elif has_loss_parameters or penalty.estimates_smoothing:
        sample = objective.draw_subsample() if sample_solver else None
        family, _ = optimizer.estimate_family(replace(sample or objective, family=family), origin)
        if has_loss_parameters and sample_solver:
            subsample = replace(objective, family=family).build_subsample_model(origin)
            if subsample is not None:
                sample, sample_model = subsample
                sample_penalty = penalty.with_sample_smoothing(sample_model)
                previous, sample = run_outer_loop(
                    optimizer, sample_solver, sample, sample_penalty, None, _SAMPLE_STOPPING_RULE
                )
                family = sample.family
    result, objective = run_outer_loop(optimizer, solver, replace(objective, family=family), penalty, previous)
    return optimizer.finalize_fit(objective, penalty, solver, result)._replace(family=objective.family)


def _compute_edf(result: SolverResult) -> float:
    if result.factorization is None:
        return int(np.count_nonzero(result.coef))
    return float(result.penalty.compute_edf(result.factorization).sum())


def _compute_relative_change(old_family: Family, new_family: Family) -> float:
    """Return the largest relative change of a parameter of the loss."""
    pairs = zip(old_family.kernel_parameters, new_family.kernel_parameters, strict=True)
    return max((abs(new - old) / (abs(old) or 1.0) for old, new in pairs if new != old), default=0.0)


class FamilyOptimizer(LossOptimizer):
    """Updates the objective's family. It may be called with a sample of the objective that it was built from."""

    approximate_smoothing_tolerance = 0.2

    def __init__(self, objective: DataObjective) -> None:
        self.requested_family = objective.family
        self.weight_summary = objective.source.get_summary().weight_summary
        self.target_summary = objective.target_summary

    @property
    def has_loss_parameters(self) -> bool:
        """Whether the loss depends on an estimated parameter. The dispersion only scales it."""
        return any(name != "dispersion" for name in self.requested_family.nuisance_names)

    @abstractmethod
    def estimate_family(
        self, objective: DataObjective, coef: Array, pearson_chi2: float = 0.0, edf: float = 0.0
    ) -> tuple[Family, bool]:
        """Return the family that is estimated at `coef`, and whether `objective.family` was within tolerance of it."""

    @abstractmethod
    def finalize_fit(
        self, objective: DataObjective, penalty: Penalty, solver: Solver, result: SolverResult
    ) -> SolverResult:
        """Complete the outer loop's `result`. `objective` has the final family, and `penalty` is the initial one."""

    def update(self, objective: DataObjective, result: SolverResult, /) -> Update[DataObjective]:
        model = result.quadratic_model
        pearson_chi2 = 2 * result.loss if model is None else model.pearson_chi2
        family, is_converged = self.estimate_family(objective, result.coef, pearson_chi2, _compute_edf(result))
        change = _compute_relative_change(objective.family, family)
        # `estimate_family` has applied each parameter's tolerance, so a tolerance of inf or 0 passes on its result.
        return Update(replace(objective, family=family), change, math.inf if is_converged else 0.0)


class ProfileLikelihoodOptimizer(FamilyOptimizer):
    """Maximises the likelihood over the nuisance parameters, at fixed coefficients."""

    name = "nuisance parameter"
    stopping_rule = StoppingRule(max_count=60)
    must_converge = True
    cached_key: Any = None
    cached_evaluations: list[tuple[float, Array]]

    def evaluate_families(
        self, objective: DataObjective, coef: Array, families: Sequence[Family]
    ) -> list[tuple[float, Array]]:
        """Return each family's loss and likelihood statistics. `finalize_fit` often reuses the cached result."""
        key = id(objective.source), coef.tobytes(), [family.get_loss() for family in families]
        if key != self.cached_key:
            multiplicity = self.weight_summary.row_count / objective.row_count
            self.cached_evaluations = objective.evaluate_families(coef, self.weight_summary, families, multiplicity)
            self.cached_key = key
        return self.cached_evaluations

    def estimate_family(
        self, objective: DataObjective, coef: Array, pearson_chi2: float = 0.0, edf: float = 0.0
    ) -> tuple[Family, bool]:
        evaluate_families = partial(self.evaluate_families, objective, coef)
        inputs = ProfileLikelihoodInputs(evaluate_families, self.weight_summary, self.target_summary, pearson_chi2, edf)
        return self.requested_family.update_nuisance(objective.family, inputs)

    def finalize_fit(
        self, objective: DataObjective, penalty: Penalty, solver: Solver, result: SolverResult
    ) -> SolverResult:
        family = objective.family
        boundary_warning = self.requested_family.describe_nuisance_bound(family, self.target_summary)
        lasso = penalty.nonsmooth_part
        if lasso is not None and self.has_loss_parameters:  # its zeros must be exact for the reported parameters
            result = solver.solve(objective, penalty, result)
            # At its minimum scale, a robust loss stops the solver at rounding error, which may be short of the optimum.
            if result.converged and boundary_warning and family.robust_quantile_level is not None:
                _, gradient = objective.compute_loss_and_gradient(result.coef)
                violation = lasso.compute_violations(result.coef, gradient).max()
                result = result._replace(converged=bool(violation <= _KKT_TOLERANCE * lasso.strength))
        result = result._replace(boundary_warning=boundary_warning)

        is_constant_in_summary = self.requested_family.compute_loss_constant(np.ones(1)) is not None
        if not family.has_likelihood or is_constant_in_summary:
            return result
        ((loss, statistics),) = self.evaluate_families(objective, result.coef, [family])
        loss_constant = statistics[0]
        history = [value - result.loss + loss + loss_constant for value in result.history]
        log_likelihood = float(family.compute_fitted_log_likelihood(loss, statistics, self.weight_summary))
        return result._replace(loss=loss, history=history, log_likelihood=log_likelihood)


class BandwidthOptimizer(FamilyOptimizer):
    """Selects the bandwidth that suits a quantile's density estimate, and so its smoothing parameters and errors.

    The bandwidth is not a parameter of the model: the duality gap decides whether the fit has converged.
    """

    name = "bandwidth"
    stopping_rule = StoppingRule(max_count=24)
    estimate: BandwidthEstimate  # from the last `estimate_family`

    def estimate_family(
        self, objective: DataObjective, coef: Array, pearson_chi2: float = 0.0, edf: float = 0.0
    ) -> tuple[Family, bool]:
        self.estimate = BandwidthEstimate.from_residuals(objective, coef, self.target_summary, self.weight_summary, edf)
        return self.estimate.update_family()

    def finalize_fit(
        self, objective: DataObjective, penalty: Penalty, solver: Solver, result: SolverResult
    ) -> SolverResult:
        """Solve again with smaller bandwidths, and keep the smoothing parameters and the Hessian of `result`.

        A smoothed fit stops at a duality gap of dispersion·edf/2, by which the true curve's loss exceeds the minimum on
        average. Closing that would only make the curve interpolate more rows, and an extreme quantile has few.
        """
        accepted_gap = 0.0
        if penalty.estimates_smoothing:
            accepted_gap = objective.family.get_fixed_dispersion(self.weight_summary) * self.estimate.edf / 2
        gap_optimizer = DualityGapOptimizer(self.estimate, accepted_gap)
        narrow_family = self.estimate.reduce_width(accepted_gap)
        narrow_result = result
        if result.converged and narrow_family is not None:
            narrow_objective = replace(objective, family=narrow_family)
            fixed_penalty = result.penalty.with_fixed_smoothing()
            narrow_result, _ = run_outer_loop(gap_optimizer, solver, narrow_objective, fixed_penalty, result)
        narrow_estimate = gap_optimizer.estimate
        # The gradient in η also vanishes where a log or inverse link has sent the mean to 0, optimal or not.
        is_stationary = narrow_estimate.means.vanished_gradient >= 0
        return narrow_result._replace(
            converged=narrow_result.converged and is_stationary,
            penalty=result.penalty,
            quadratic_model=result.quadratic_model,
            factorization=result.factorization,
            boundary_warning=narrow_estimate.describe_boundary(),
            bandwidth=self.estimate,
            final_kernel_mass=narrow_estimate.means.mass,
        )


class DualityGapOptimizer(LossOptimizer):
    """Reduces a quantile's bandwidth until the duality gap of the unsmoothed loss is negligible or accepted."""

    name = "duality gap"
    stopping_rule = StoppingRule(max_count=200)  # never reached: the bandwidth falls geometrically to a lower bound

    def __init__(self, estimate: BandwidthEstimate, accepted_gap: float) -> None:
        self.estimate = estimate
        self.accepted_gap = accepted_gap

    def update(self, objective: DataObjective, result: SolverResult, /) -> Update[DataObjective]:
        previous = self.estimate
        self.estimate = BandwidthEstimate.from_residuals(
            objective, result.coef, previous.targets, previous.weight_summary, previous.edf
        )
        family = self.estimate.reduce_width(self.accepted_gap)
        if family is None:
            return Update(objective, 0.0, math.inf)
        return Update(replace(objective, family=family), _compute_relative_change(objective.family, family), 0.0)
