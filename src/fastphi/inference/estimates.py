"""The coefficients of a fit, their standard errors, and its goodness-of-fit statistics."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_FEATURES_FOR_HESSIAN
from ..engine.active_set import prune_layout
from ..fitting.covariance_factor import CovarianceFactor
from ..fitting.result import FitResult
from ..solvers import MAX_PRECONDITIONER_FEATURES
from ..solvers.penalties import Lasso
from .covariance import compute_covariance_matrix, compute_standard_errors
from .intervals import ErrorModel
from .predictor import Predictor
from .submodel import Submodel, build_unseen_level_model

_EDF_DECIMALS = 10  # so that an unpenalised model reports an integer
_MIN_RESIDUAL_DF = 1 - 1e-6  # below 1, the quantiles of Student's t are too large to be useful


class Inference:
    """Derives quantities from a `FitResult`, each on first use. Every list has one item for each output."""

    def __init__(self, result: FitResult) -> None:
        self.result = result
        self.family = result.specification.family
        self.fitted_families = [estimate.family or self.family for estimate in result.estimates]
        self.scale = None if result.scale is None else Inference(result.scale)

    def stack_outputs(self, values: list[Any]) -> Any:
        """Stack one value for each output along a last axis, which a model of a 1-D target lacks."""
        return values[0] if self.result.specification.has_vector_target else np.stack(values, -1)

    @property
    def is_lasso(self) -> bool:
        return isinstance(self.result.specification.penalty, Lasso)

    @property
    def has_zero_intercept(self) -> bool:
        """Whether the intercept is 0 by definition, since the family's own parameters represent it."""
        return self.family.absorbs_intercept and self.result.specification.intercept

    @property
    def observation_count(self) -> float:
        return self.result.training_summary.weight_summary.observation_count

    # Coefficients.

    @cached_property
    def names(self) -> list[str]:
        specification = self.result.specification
        return ["intercept", *specification.basis.names] if specification.intercept else specification.basis.names[:]

    @cached_property
    def coef(self) -> Array:
        reparameterization = self.result.reparameterization
        columns = [
            reparameterization.to_coefficients(estimate.coef)
            if estimate.coef_low_part is None
            else reparameterization.to_coefficients_exactly(estimate.coef, estimate.coef_low_part)
            for estimate in self.result.estimates
        ]
        coef = self._to_user_array(columns)
        if not np.isfinite(coef).all():
            raise ValueError(
                "the coefficients of powers of X overflow, though predict is accurate; rescale X or use Chebyshev"
            )
        return coef

    def _to_user_array(self, columns: list[Array]) -> Array:
        """Stack vectors in the layout's order into a read-only array in the order of `names`."""
        array = self.result.reparameterization.to_user_order(self.stack_outputs(columns))
        if self.has_zero_intercept:
            array[0] = 0.0
        array.flags.writeable = False
        return array.view()  # a view of a read-only array cannot be made writeable

    # Standard errors.

    def get_covariance_factors(self) -> list[CovarianceFactor]:
        """Return each output's covariance factor. Raise `ValueError`, with the reason, if the fit has none."""
        if self.is_lasso:
            raise ValueError(
                "a lasso chooses its features from the training rows and biases their coefficients, so stderr, "
                "intervals, edf and update are undefined; refit the selected terms on new rows, without Lasso"
            )
        result = self.result
        factors = [estimate.covariance for estimate in result.estimates if estimate.covariance is not None]
        if len(factors) < len(result.estimates):
            reason = "when it does not converge"
            if result.converged:
                reason = f"above {MAX_PRECONDITIONER_FEATURES:,} features (got {result.layout.feature_count:,})"
            raise ValueError(
                f'errors require the Hessian, which solver="{result.specification.solver}" omits {reason}; '
                f'solver="auto" keeps it for up to {MAX_FEATURES_FOR_HESSIAN:,} features'
            )
        return factors

    def compute_edfs(self) -> list[float]:
        return [round(float(factor.edf.sum()), _EDF_DECIMALS) for factor in self.get_covariance_factors()]

    def compute_residual_dfs(self) -> list[float]:
        edfs = self.compute_edfs()
        if self.observation_count - max(edfs) < _MIN_RESIDUAL_DF:
            raise ValueError(
                "no residual degrees of freedom are left for errors or intervals: there are "
                f"{self.observation_count:.6g} rows, and the model uses {max(edfs):.6g}"
            )
        return [self.observation_count - edf for edf in edfs]

    def compute_dispersions(self) -> list[float]:
        if not self.family.uses_pearson_dispersion:
            weight_summary = self.result.training_summary.weight_summary
            return [family.get_fixed_dispersion(weight_summary) for family in self.fitted_families]
        residual_dfs = self.compute_residual_dfs()
        return [estimate.pearson_chi2 / df for estimate, df in zip(self.result.estimates, residual_dfs, strict=True)]

    @cached_property
    def stderr(self) -> Array:
        factors = self.get_covariance_factors()
        return self._to_user_array(compute_standard_errors(self.result, factors, self.compute_dispersions()))

    def compute_covariance(self) -> Array:
        """Return an (m·k, m·k) matrix for k jointly fitted classes, or else an (m, m) matrix for each output."""
        factors = self.get_covariance_factors()
        dispersions = self.compute_dispersions()
        stderr = self.stderr.reshape(self.result.layout.feature_count, -1)
        if self.family.has_class_outputs:
            return compute_covariance_matrix(self.result, factors, dispersions[0], stderr)
        matrices = [
            compute_covariance_matrix(self.result, [factor], dispersion, stderr[:, [output]])
            for output, (factor, dispersion) in enumerate(zip(factors, dispersions, strict=True))
        ]
        return self.stack_outputs(matrices)

    # Goodness of fit.

    def compute_log_likelihood(self) -> float:
        summary = self.result.training_summary
        constant_per_output = np.array([summary.loss_constant / len(self.result.estimates)])
        log_likelihoods = [
            self.family.compute_fitted_log_likelihood(estimate.loss, constant_per_output, summary.weight_summary)
            if estimate.log_likelihood is None
            else estimate.log_likelihood
            for estimate in self.result.estimates
        ]
        return float(sum(log_likelihoods))

    def compute_aic(self) -> float:
        """Akaike's criterion, with the edf of every predictor and each estimated parameter of the family."""
        parameter_count = sum(self.compute_edfs()) + self.family.parameter_count * len(self.result.estimates)
        if self.scale is not None:
            parameter_count += sum(self.scale.compute_edfs())
        return 2 * (parameter_count - self.compute_log_likelihood())

    def compute_deviance(self) -> float:
        """Return 2·(loss − saturated loss), summed over the outputs."""
        statistics = self.result.feature_statistics
        estimates = enumerate(self.result.estimates)
        return 2 * sum(float(estimate.loss) - statistics.get_saturated_loss(output) for output, estimate in estimates)

    def compute_deviance_explained(self, output: int) -> float:
        """1 − deviance / null deviance; NaN if the loss of the constant model is unknown."""
        estimate = self.result.estimates[output]
        if estimate.deviance_explained is not None:
            return estimate.deviance_explained
        statistics = self.result.feature_statistics
        null_loss = statistics.null_loss
        if self.family.is_least_squares and estimate.quadratic_model is not None:
            null_coef = np.zeros(self.result.layout.feature_count)
            if self.result.layout.has_intercept:
                null_coef[0] = statistics.means @ estimate.coef
            null_loss = estimate.quadratic_model.shift_to(null_coef).loss
        saturated_loss = statistics.get_saturated_loss(output)
        if null_loss is None or null_loss <= saturated_loss:
            return math.nan
        return 1 - (estimate.loss - saturated_loss) / (null_loss - saturated_loss)

    # Predictions.

    @cached_property
    def _unseen_level_model(self) -> Submodel | None:
        return build_unseen_level_model(self.result)

    @cached_property
    def predictor(self) -> Predictor:
        return self.build_predictor(self._unseen_level_model or self.result)

    def build_predictor(self, model: Submodel | FitResult) -> Predictor:
        layout = model.layout
        coef = model.coef
        if self.is_lasso:
            layout, indices = prune_layout(layout, np.count_nonzero(coef, 0))
            coef = np.ascontiguousarray(coef[:, indices])
        scale = None if self.scale is None else self.scale.predictor
        return Predictor(layout, coef, self.fitted_families, self.result.specification.has_vector_target, scale)

    @cached_property
    def error_models(self) -> list[ErrorModel]:
        """Each output's error model, for the fitted layout. It raises `ValueError` without standard errors.

        A new observation has the weight 1, or the mean precision weight if the family has a dispersion.
        """
        summary = self.result.training_summary
        precision = summary.weight_summary.mean_precision if self.family.has_dispersion else 1.0
        residual_dfs = self.compute_residual_dfs() if self.family.uses_pearson_dispersion else None
        factors = self.get_covariance_factors()
        dispersions = self.compute_dispersions()
        error_models = []
        for output, estimate in enumerate(self.result.estimates):
            family = self.fitted_families[output]
            family_dispersion = family.get_arguments().get("dispersion") or dispersions[output]
            error_model = ErrorModel(
                family=family,
                covariance=factors[output],
                dispersion=dispersions[output],
                residual_df=math.inf if residual_dfs is None else residual_dfs[output],
                observation_dispersion=family.estimate_observation_dispersion(
                    estimate.loss, summary.weight_sum, family_dispersion / precision
                ),
                joint_parameter_factor=estimate.joint_parameter_factor,
                scale=None if self.scale is None else self.scale.predictor_error_models[0],
            )
            error_models.append(error_model)
        return error_models

    @cached_property
    def predictor_error_models(self) -> list[ErrorModel]:
        """`error_models` for the layout of `predictor`."""
        submodel = self._unseen_level_model
        return self.error_models if submodel is None else self.map_error_models(submodel)

    def map_error_models(self, submodel: Submodel) -> list[ErrorModel]:
        """Return `error_models` for the layout of `submodel`."""
        error_models = self.error_models
        dispersions = self.compute_dispersions()
        if self.family.has_class_outputs:
            factors = submodel.compute_joint_factors(self.result.estimates, dispersions[0])
        else:
            factors = list(map(submodel.compute_covariance_factor, self.result.estimates, dispersions, strict=True))
        return [model._replace(covariance=factor) for model, factor in zip(error_models, factors, strict=True)]

    @cached_property
    def has_standard_errors(self) -> bool:
        try:
            return bool(self.error_models)
        except ValueError:
            return False
