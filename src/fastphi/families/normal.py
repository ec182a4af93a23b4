"""Least squares, and the normal distribution with a model of its scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_finite_array, check_positive_float
from ..kernels.elementary import exp, log
from ..kernels.losses import (
    SQUARED_LOSS,
    Loss,
    compute_squared_loss,
    dot,
    get_gradient_slot,
    get_hessian_slot,
    get_scratch_slot,
)
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import (
    AUXILIARY,
    ETA,
    LOSS_FUNCTION,
    TARGET,
    WEIGHT,
    WORK,
    get_arguments,
    get_loss_parameters,
)
from ..sources.weights import WeightSummary
from .base import Family, TargetSummary
from .links import LOG, Link

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_MIN_RELATIVE_SCALE = np.finfo(float).eps / 4  # a fit rejects trial steps below it, before 1/σ² can overflow
_INITIAL_SCALE_COUNT = 6  # a fit starts from the best σ among the targets' range times e⁻¹ … e⁻⁶
_PLAUSIBLE_LOG_SCALES = (-20, 2)  # relative to the log of the targets' range


@routine(LOSS_FUNCTION)
def compute_location_scale_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = ½·r·((μ − y)² + v)/σ² + log σ − ½·log r + ½·log 2π, for the predictors μ and log σ.

    v is the auxiliary input, the variance of the estimated μ. A fit supplies the parameters (mean precision, minimum
    log σ). If the first is positive, the sample weight w gives the relative precision r = w/(mean precision), and each
    row counts (mean precision) times. Otherwise r = 1 and the row counts w times.
    """
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    parameters = get_loss_parameters(job)
    mean_precision = parameters[0] if len(parameters) else 0.0
    min_log_scale = parameters[1] if len(parameters) else -math.inf
    y = tile[TARGET]
    sample_weight = tile[WEIGHT]
    mean_variance = tile[AUXILIARY]
    mean = tile[ETA]
    log_scale = tile[ETA + 1]
    mean_gradient = tile[get_gradient_slot(2, 0)]
    scale_gradient = tile[get_gradient_slot(2, 1)]
    multiplicity = tile[get_scratch_slot(tile, 0)]
    precision = tile[get_scratch_slot(tile, 1)]  # w/σ²
    squared_error = tile[get_scratch_slot(tile, 2)]  # w·((μ − y)² + v)/σ²

    for i in range(row_count):
        multiplicity[i] = mean_precision if mean_precision > 0.0 else sample_weight[i]
    for i in range(row_count):
        precision[i] = sample_weight[i] * exp(-2.0 * log_scale[i])
    for i in range(row_count):
        error = mean[i] - y[i]
        mean_gradient[i] = precision[i] * error
        squared_error[i] = precision[i] * (error * error + mean_variance[i])
    for i in range(row_count):
        scale_gradient[i] = multiplicity[i] - squared_error[i]

    if arguments.with_hessian:
        mean_hessian = tile[get_hessian_slot(2, 0, 0)]
        mixed_hessian = tile[get_hessian_slot(2, 1, 0)]
        scale_hessian = tile[get_hessian_slot(2, 1, 1)]
        scale_information = multiplicity if arguments.use_expected_hessian else squared_error
        for i in range(row_count):
            mean_hessian[i] = precision[i]
            scale_hessian[i] = 2.0 * scale_information[i]
        if not arguments.use_expected_hessian:  # its expectation is 0
            for i in range(row_count):
                mixed_hessian[i] = -2.0 * mean_gradient[i]
    if not arguments.with_value:
        return 0.0

    work = tile[WORK]
    invalid_count = 0
    for i in range(row_count):
        log_normalizer = log_scale[i] - 0.5 * log(sample_weight[i] / multiplicity[i]) + _HALF_LOG_TWO_PI
        work[i] = 0.5 * squared_error[i] / multiplicity[i] + log_normalizer
        invalid_count += log_scale[i] < min_log_scale
    value: float = dot(multiplicity, work, row_count)
    return math.inf if invalid_count or math.isnan(value) else value


@dataclass(frozen=True, repr=False)
class Normal(Family):
    """Least squares. A plain sample's parameters are (mean, variance).

    Parameters
    ----------
    scale : Basis, optional
        log σ is then a second linear model on this basis, and `model.scale` is that model.
    link : {"identity", "log", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Normal().mle([1, 3])
    (2.0, 1.0)
    """

    scale: Any = None
    link: str = field(default="identity", kw_only=True)

    kernel = compute_squared_loss
    default_link = "identity"
    has_dispersion = True
    is_canonical = True

    def validate_arguments(self) -> dict[str, Any]:
        """Binding checks the type of `scale`, since bases are in a higher layer than families."""
        if isinstance(self.scale, str | int | float | Sequence | Array | np.generic):
            raise TypeError(f"scale must be a fastphi basis, such as BSpline(8), not {self.scale!r}")
        if self.scale is not None and not self.has_default_link:
            raise ValueError(f"a model of the scale needs the identity link, not {self.link!r}")
        return {}

    def check_outputs(self, row_count: int, output_count: int) -> None:
        if output_count != 1 and self.scale is not None:
            raise ValueError(
                f"y has shape {(row_count, output_count)}, but a model of the scale takes one output, {(row_count,)}"
            )
        super().check_outputs(row_count, output_count)

    def _compute_log_likelihood(self, sample: Array, mean: float, variance: float) -> float:
        errors = sample - check_finite_array("mean", mean, ())
        variance = check_positive_float("variance", variance)
        return float(-0.5 * (errors @ errors / variance + errors.size * math.log(2 * math.pi * variance)))

    def mle(self, x: Any) -> tuple[float, float]:
        sample = self._read_sample(x)
        return float(sample.mean()), float(sample.var())

    @property
    def has_scale_predictor(self) -> bool:
        return self.scale is not None

    @property
    def secondary_bases(self) -> tuple[Any, ...]:
        return () if self.scale is None else (self.scale,)

    @property
    def secondary_families(self) -> tuple[Family, ...]:
        return () if self.scale is None else (Scale(),)

    def with_secondary_bases(self, bases: Sequence[Any]) -> Self:
        return replace(self, scale=bases[0]) if bases else self

    @property
    def is_least_squares(self) -> bool:
        return self.link == "identity" and self.scale is None

    @property
    def uses_fisher_scoring(self) -> bool:
        return not self.is_least_squares

    def get_data_parameters(
        self, weight_summary: WeightSummary, class_weights: Array | None, target_unit: float
    ) -> tuple[float, ...]:
        if self.scale is None:
            return ()
        mean_precision = 0.0 if weight_summary.are_frequencies else weight_summary.mean_precision
        min_scale = _MIN_RELATIVE_SCALE * target_unit
        return mean_precision, math.log(min_scale) if min_scale else -math.inf

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        if self.is_least_squares:
            return SQUARED_LOSS._replace(use_expected_hessian=True) if use_expected_hessian else SQUARED_LOSS
        if self.scale is not None:
            return Loss(compute_location_scale_loss, use_expected_hessian=use_expected_hessian)
        return super().get_loss(use_expected_hessian)

    def get_loss_scale(self, mean: float) -> float:
        return 1.0 if self.has_default_link else mean**2 or 1.0

    def get_initial_candidates(self, targets: TargetSummary, class_weights: Array, mean_offset: Any) -> Array:
        low, high = targets.interval
        if low == high:
            raise ValueError(f"y is constant ({low}), so its scale has no estimate")
        log_scales = math.log(high - low) - np.arange(1, _INITIAL_SCALE_COUNT + 1)
        return np.column_stack([np.full(_INITIAL_SCALE_COUNT, targets.mean - mean_offset), log_scales])

    @property
    def uses_pearson_dispersion(self) -> bool:
        return self.scale is None

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        if self.scale is not None:
            return super().compute_fitted_log_likelihood(loss, statistics, weight_summary)
        if not loss > 0:
            return math.inf
        count = weight_summary.observation_count
        return weight_summary.log_total / 2 - 0.5 * count * (math.log(4 * math.pi * loss / count) + 1)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return np.asarray((y - eta) ** 2)

    def compute_variance(self, mean: Array) -> Array:
        return np.ones_like(mean)

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: Any, residual_df: float
    ) -> Array:
        has_finite_df = np.all(residual_df < math.inf)
        critical_value = special.stdtrit(residual_df, level) if has_finite_df else special.ndtri(level)
        return np.asarray(eta + critical_value * np.sqrt(eta_variance + dispersion))


@dataclass(frozen=True, repr=False)
class Scale(Family):
    """The family of `model.scale`, whose mean is σ. It has no loss: `Normal` fits both predictors."""

    has_dispersion = True
    has_pearson_statistic = False

    @property
    def link_function(self) -> Link:
        return LOG._replace(effect_label="effect on log σ")

    def get_plausible_range(self, low: float, high: float) -> tuple[float, float]:
        log_range = math.log(high - low)
        return log_range + _PLAUSIBLE_LOG_SCALES[0], log_range + _PLAUSIBLE_LOG_SCALES[1]

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        raise self.build_unsupported_error("likelihood")

    def build_unsupported_error(self, quantity: str) -> ValueError:
        return ValueError(f"the model of the scale has no {quantity} of its own; use the model that it belongs to")
