"""The coefficients and statistics that a fitted model exposes as properties."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..fitting.result import FitResult
from ..inference.effect_table import to_label_array
from ..inference.effects import Effects
from ..inference.estimates import Inference
from ..inference.random_effects import compute_variance_components


class ModelStatistics:
    """The base class of `Model`: its properties that are computed from the fit alone, without further rows."""

    _result: FitResult
    _inference: Inference

    @property
    def history(self) -> Array:
        """The objective, penalty included, after each iteration."""
        return np.array(self._result.history)

    @property
    def names(self) -> list[str]:
        """The name of each row of `coef`."""
        return self._inference.names

    @property
    def classes(self) -> Array:
        """The class labels of a multinomial or ordinal model, in the order of the columns of `predict`."""
        if not self._inference.family.has_class_target:
            raise AttributeError("only a multinomial or ordinal model has classes")
        return to_label_array(self._inference.family.classes)

    @property
    def terms(self) -> list[str]:
        """A short, unique label for each term: one basis on one column, or one product or joint basis on several."""
        return list(self._effects.by_label)

    @property
    def coef(self) -> Array:
        """The coefficients of `design_matrix(model.basis, X)`, intercept first. It is read-only."""
        return self._inference.coef

    @property
    def stderr(self) -> Array:
        """The standard errors of `coef`; NaN where the data cannot determine it. With a penalty they are Bayesian."""
        return self._inference.stderr

    @property
    def covariance(self) -> Array:
        """The covariance matrix of `coef`; its diagonal is `stderr` squared.

        For m coefficients it is (m, m), or (m, m, k) for k separate outputs. The k classes of a multinomial model are
        fitted together, so there it is (m·k, m·k), in the order of `coef.ravel()`.

        An iterative fit solves for it exactly, so its diagonal is more accurate than the levels' sampled `stderr`. That
        needs one linear predictor, and a model that has not been saved or pickled.
        """
        return self._inference.compute_covariance()

    @property
    def edf(self) -> Any:
        """The effective degrees of freedom, intercept included."""
        return self._inference.stack_outputs(self._inference.compute_edfs())

    @property
    def dispersion(self) -> Any:
        """Pearson's statistic divided by the residual degrees of freedom; 1 for a family that has no dispersion."""
        return self._inference.stack_outputs(self._inference.compute_dispersions())

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood, constants included, at the maximum-likelihood dispersion and summed over the outputs."""
        return self._inference.compute_log_likelihood()

    @property
    def aic(self) -> float:
        """2·edf − 2·log_likelihood, where an estimated dispersion, θ, power, scale or threshold counts in edf."""
        return self._inference.compute_aic()

    @property
    def deviance(self) -> float:
        """2·(loss − loss of the saturated model), at dispersion 1 and summed over the outputs."""
        return self._inference.compute_deviance()

    @property
    def variance_components(self) -> dict[str, Any]:
        """The variance of each random intercept and slope, by its label in `terms`."""
        by_output = [compute_variance_components(self._effects, output) for output in range(self._output_count)]
        return {
            label: self._inference.stack_outputs([variances[label] for variances in by_output])
            for label in by_output[0]
        }

    @property
    def _output_count(self) -> int:
        return len(self._result.estimates)

    @cached_property
    def _effects(self) -> Effects:
        return Effects(self._inference)
