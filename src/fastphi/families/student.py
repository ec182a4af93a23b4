"""Student's t distribution, for noise with heavy tails."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_finite_array, check_positive_float
from ..kernels.elementary import log_near_one
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, call_loss, get_arguments, get_loss_parameters
from .base import Family, ProfileLikelihoodInputs, TargetSummary
from .profile import maximize_profile_likelihood

_INITIAL_SCALE_FRACTION = 1 / 8  # of the targets' trimmed range
_MIN_RELATIVE_SCALE = 1e-12  # of a plain sample's location; smaller residuals are rounding errors
_AT_BOUND_RATIO = 1.01  # an estimate within this factor of the minimum scale is reported as at that bound
_EM_TOLERANCE = 1e-13  # a change of the location and the scale, relative to the scale
_MAX_EM_ITERATIONS = 10_000


@routine(LOSS_FUNCTION)
def compute_student_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = ½·(ν + 1)·log(1 + e²/(ν·s²)), where e = η − y. The parameters are (ν, s)."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    df = get_loss_parameters(job)[0]
    scale = get_loss_parameters(job)[1]
    use_expected_hessian = get_arguments(job)[0].use_expected_hessian
    precision = 1.0 / (df * scale * scale)
    max_hessian = (df + 1.0) * precision  # at e = 0
    relative_information = df / (df + 3.0)
    for i in range(row_count):
        weight = max_hessian * sample_weight[i]
        error = eta[i] - y[i]
        scaled_square = error * error * precision
        damping = 1.0 / (1.0 + scaled_square)
        gradient[i] = weight * error * damping
        hessian[i] = weight * (relative_information if use_expected_hessian else damping * (2.0 * damping - 1.0))
        work[i] = scaled_square
    if not get_arguments(job)[0].with_value:
        return 0.0
    for i in range(row_count):
        work[i] = log_near_one(1.0 + work[i], work[i])
    return 0.5 * (df + 1.0) * dot(sample_weight, work, row_count)


_STUDENT_LOSS = compute_student_loss.slot


@routine(LOSS_FUNCTION, calls=(compute_student_loss,))
def compute_reweighted_student_loss(job: Array, tile: Array, row_count: int) -> float:
    """The same loss. Its expected Hessian is the IRLS weight (ν + 1)/(ν·s² + e²), scaled to have Fisher's mean."""
    prefer_wide_vectors()
    value: float = call_loss(_STUDENT_LOSS, (job, tile, row_count))
    if get_arguments(job)[0].use_expected_hessian:
        y, eta, sample_weight, _, hessian, _ = get_loss_slots(tile)
        df = get_loss_parameters(job)[0]
        scale = get_loss_parameters(job)[1]
        numerator = (df + 1.0) ** 2 / (df + 3.0)
        min_denominator = df * scale * scale
        for i in range(row_count):
            hessian[i] = sample_weight[i] * numerator / (min_denominator + (eta[i] - y[i]) ** 2)
    return value


@dataclass(frozen=True, repr=False)
class StudentT(Family):
    """Noise with heavy tails, so that outliers move the fit little. A plain sample's parameters are (location, scale).

    Parameters
    ----------
    df : float
        The degrees of freedom. Fewer resist outliers more.
    scale : float, optional
        By default it is estimated, and `model.family.scale` holds the estimate. In an `Objective` it is then 1.
    link : {"identity", "log", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> round(fp.StudentT(2).mle([1, 2, 3, 4, 500])[0], 1)
    2.5
    """

    df: float = 4.0
    scale: Any = None
    link: str = field(default="identity", kw_only=True)

    name = "student_t"
    kernel = compute_student_loss
    default_link = "identity"
    covariance_estimator = "student"
    robust_quantile_level = 0.5
    uses_fisher_scoring = True
    has_dispersion = True

    def validate_arguments(self) -> dict[str, Any]:
        return {
            "df": check_positive_float("df", self.df),
            "scale": None if self.scale is None else check_positive_float("scale", self.scale),
        }

    def _compute_log_likelihood(self, sample: Array, location: float, scale: float | None = None) -> float:
        family = replace(self, scale=self._require_parameter("scale", scale))
        deviances = family.compute_deviance(sample, check_finite_array("location", location, ()))
        return -float(np.sum(deviances / 2 + family.compute_loss_constant(sample)))

    def mle(self, x: Any) -> tuple[float, float]:
        """The location and scale that maximise the sample's likelihood, by parameter-expanded EM."""
        sample = self._read_sample(x)
        location = float(np.median(sample))
        min_scale = _MIN_RELATIVE_SCALE * (abs(location) or 1.0)
        scale = self.scale or max(float(np.abs(sample - location).mean()), min_scale)
        for _ in range(_MAX_EM_ITERATIONS):
            previous = (location, scale)
            precisions = 1 / (self.df + ((sample - location) / scale) ** 2)
            location = float(precisions @ sample / precisions.sum())
            scale = self.scale or max(math.sqrt(precisions @ (sample - location) ** 2 / precisions.sum()), min_scale)
            if math.dist(previous, (location, scale)) <= _EM_TOLERANCE * scale:
                break
        return location, scale

    @property
    def kernel_parameters(self) -> tuple[float, float]:
        return self.df, self.scale

    def with_irls_hessian(self) -> Family:
        return ReweightedStudentT(**self.get_arguments())

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return ("scale",) if self.scale is None else ()

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        initial_scale = max(_INITIAL_SCALE_FRACTION * float(np.ptp(targets.interval)), targets.min_scale)
        return replace(self, scale=self.scale or initial_scale)

    def update_nuisance(self, current: Self, inputs: ProfileLikelihoodInputs) -> tuple[Self, bool]:
        def build_family(log_scale: float) -> Any:
            return replace(self, scale=math.exp(log_scale))

        bounds = (math.log(inputs.targets.min_scale), math.inf)
        return maximize_profile_likelihood(build_family, math.log(current.scale), bounds, inputs)

    def describe_nuisance_bound(self, fitted: Self, targets: TargetSummary) -> str | None:
        if fitted.scale > _AT_BOUND_RATIO * targets.min_scale:
            return None
        return f"the model fits most rows exactly, so the scale is held at {fitted.scale:.3g}"

    def resolve_loss_parameters(self) -> Self:
        return replace(self, scale=self.scale or 1.0)

    def compute_loss_constant(self, y: Array) -> Any:
        if self.scale is None:
            return None
        return np.full(len(y), math.log(self.scale * math.sqrt(self.df)) + special.betaln(0.5, self.df / 2))

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return np.asarray((self.df + 1) * np.log1p(((y - eta) / self.scale) ** 2 / self.df))

    def compute_variance(self, mean: Array) -> Array:
        return np.full_like(mean, self.scale**2)  # the square of the scale, which exists for any df

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        noise_quantile = special.stdtrit(self.df, level) * self.scale
        error_quantile = special.ndtri(level) * np.sqrt(eta_variance)
        return np.asarray(eta + np.sign(noise_quantile) * np.hypot(noise_quantile, error_quantile))


class ReweightedStudentT(StudentT):
    """The same loss for solvers, with a row Hessian that falls with the residual, as in IRLS.

    Fisher's information counts a distant row in full though its gradient is near 0. A curve then takes hundreds of
    steps to reach a distant cluster of rows, and the smoothing parameters depend on the sequence of iterates.
    """

    kernel = compute_reweighted_student_loss
