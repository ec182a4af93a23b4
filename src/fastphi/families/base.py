"""The interface of a family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_choice
from ..kernels.losses import Loss
from ..kernels.runtime.compiler import Routine
from ..sources.chunk import Interval
from ..sources.weights import WeightSummary
from .distribution import Distribution
from .links import LINK_CONVERSIONS, LINKS, Link
from .structure import PredictorStructure

_MIN_RELATIVE_SCALE = 1e-12  # residuals below this fraction of the targets' magnitude are rounding errors
_MAX_LOG = 700.0  # exp overflows at 709.8


class TargetSummary(NamedTuple):
    """The location and scale of one column of y."""

    mean: float
    interval: Interval
    magnitude: float = 1.0  # this and `spread` are medians, for the families that have a `robust_quantile_level`
    spread: float = 1.0

    @property
    def min_scale(self) -> float:
        return _MIN_RELATIVE_SCALE * (self.magnitude + self.spread)


class ProfileLikelihoodInputs(NamedTuple):
    """The inputs of `Family.update_nuisance`: statistics of the data at fixed coefficients."""

    # Returns each family's loss and `compute_likelihood_statistics`, from one pass over the rows.
    evaluate_families: Callable[[Sequence[Any]], list[tuple[float, Array]]]
    weight_summary: WeightSummary
    targets: TargetSummary
    pearson_chi2: float = 0.0
    edf: float = 0.0


@dataclass(frozen=True, repr=False)
class Family(Distribution, PredictorStructure):
    """The distribution of the target in a model, and of a plain sample.

    Pass one to `fit` as `family`, or its name. For a plain sample x, `likelihood(x, *parameters)` and `log_likelihood`
    take numbers or arrays, and `mle(x)` gives the most likely parameters. For a loss of your own, use `CustomFamily`.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Bernoulli().likelihood([1, 0, 1], [0.25, 0.5])
    array([0.046875, 0.125   ])
    """

    kernel: ClassVar[Routine]  # the compiled loss, as a function of the default link's η
    default_link: ClassVar[str] = "log"
    is_canonical: ClassVar[bool] = False  # whether standard errors use the observed Hessian, under the default link
    can_separate: ClassVar[bool] = False  # whether a row's loss can keep falling as η goes to ±∞
    is_count: ClassVar[bool] = False  # whether approximate smoothing must allow for overdispersion
    has_likelihood: ClassVar[bool] = True
    has_compiled_loss: ClassVar[bool] = True
    has_bandwidth: ClassVar[bool] = False  # whether the loss is smoothed by a kernel whose width a fit reduces
    covariance_estimator: ClassVar[Literal["fisher", "quantile", "student"]] = "fisher"

    # Arguments.

    def __post_init__(self) -> None:
        supported_links = (self.default_link, *LINK_CONVERSIONS[self.default_link])
        check_choice(f"the link of the {self.name} family", vars(self).get("link", self.default_link), supported_links)
        vars(self).update(self.validate_arguments())

    def validate_arguments(self) -> dict[str, Any]:
        """Validate the arguments other than `link`, and return those whose stored form differs."""
        return {}

    def get_arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __repr__(self) -> str:
        arguments = []
        for field in sorted(fields(self), key=lambda field: bool(field.kw_only)):
            value = getattr(self, field.name)
            if field.repr and value != field.default:
                arguments.append(f"{field.name}={value:.6g}" if isinstance(value, float) else f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def description(self) -> str:
        """The name in a model's summary."""
        return self.name

    def check_outputs(self, row_count: int, output_count: int) -> None:
        if not output_count:
            raise ValueError(f"y has shape {(row_count, output_count)}, but {(row_count,)} is needed")

    # The link.

    @property
    def link_function(self) -> Link:
        return LINKS[vars(self).get("link", self.default_link)]

    @property
    def has_default_link(self) -> bool:
        return self.link_function.name == self.default_link

    @property
    def has_python_mean(self) -> bool:
        """Whether `compute_mean` calls a function of the user's, which cannot be compiled."""
        return False

    def compute_mean(self, eta: Array) -> Array:
        return self.link_function.compute_mean(eta)

    def compute_mean_bounds(self, lower_eta: Array, upper_eta: Array) -> tuple[Array, Array]:
        """Return the range of the mean, within the support, over an interval of η."""
        lower, upper = self.link_function.compute_mean_bounds(lower_eta, upper_eta)
        if self.has_default_link:
            return lower, upper
        min_mean = min(self.min_target, 0.0)  # a support that excludes 0 has it as a limit
        return lower.clip(min_mean, self.max_target), upper.clip(min_mean, self.max_target)

    @np.errstate(all="ignore")
    def to_default_eta(self, eta: Array) -> Array:
        """Return the η of the default link that has the same mean."""
        if self.has_default_link:
            return eta
        mean = self.compute_mean(eta).clip(self.min_target, self.max_target)
        default_eta = LINKS[self.default_link].compute_eta(mean)
        return default_eta if self.min_target < 0 else default_eta.clip(-_MAX_LOG, _MAX_LOG)

    def get_plausible_range(self, low: float, high: float) -> tuple[float, float]:
        """Return the range of η outside which a fit of targets in [low, high] violates the range constraint."""
        return self.link_function.get_plausible_range(low, high)

    # The loss.

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is quadratic, so that one pass determines it."""
        return False

    @property
    def uses_fisher_scoring(self) -> bool:
        """Whether solvers take the expected Hessian, since a row's observed one may be negative or 0."""
        return not self.has_default_link

    @property
    def has_canonical_hessian(self) -> bool:
        """Whether the Hessian that solvers use is already the one that standard errors need."""
        return self.is_canonical and not self.uses_fisher_scoring and self.has_default_link

    @property
    def kernel_parameters(self) -> tuple[Any, ...]:
        return ()

    def get_data_parameters(
        self, weight_summary: WeightSummary, class_weights: Array | None, target_unit: float
    ) -> tuple[float, ...]:
        """Return further kernel parameters, which adapt the loss to the training data. An `Objective` omits them.

        Absolute limits on y or its residuals are multiples of `target_unit`. If it is 0, there are none.
        """
        return ()

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        conversion = LINK_CONVERSIONS[self.default_link].get(self.link_function.name)
        return Loss(self.kernel, self.kernel_parameters, conversion, use_expected_hessian)

    def get_loss_scale(self, mean: float) -> float:
        """Return twice a row's increase in loss when η is off by its typical size. Tolerances are relative to it."""
        return 1.0

    def get_initial_candidates(self, targets: TargetSummary, class_weights: Array, mean_offset: Any) -> Array:
        """Return constant predictors (candidates, predictor_count), of which a fit starts from the best.

        A family of one predictor with a compiled loss does not need this: it starts at the link of the mean target.
        """
        raise NotImplementedError

    def get_recession_direction(self, y: Array) -> Array:
        """Return the direction, −1, 0 or 1, in which each row's η can diverge while its loss falls."""
        link_name = self.link_function.name
        if link_name == "identity" or not self.can_separate:
            return np.zeros(y.shape)
        is_at_minimum = y == self.min_target
        if link_name == "inverse":  # the mean falls as η rises
            return np.where(is_at_minimum, 1.0, 0.0)
        is_at_maximum = (y == self.max_target) & (link_name != "log")  # the log link reaches the mean 1 at η = 0
        return np.where(is_at_minimum, -1.0, np.where(is_at_maximum, 1.0, 0.0))

    @property
    def robust_quantile_level(self) -> float | None:
        """For a loss that resists outliers, the quantile of y that replaces the mean in `TargetSummary`."""
        return None

    def with_irls_hessian(self) -> Family | None:
        """Return the same loss with iteratively reweighted least-squares Hessians, if smoothing needs those."""
        return None

    # Nuisance parameters: the arguments left as None, which a fit estimates in alternation with the coefficients.

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return ()

    @property
    def needs_profile_likelihood(self) -> bool:
        """Whether a fit needs additional passes to evaluate the likelihood."""
        return bool(self.nuisance_names)

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        return self

    def update_nuisance(self, current: Self, inputs: ProfileLikelihoodInputs) -> tuple[Self, bool]:
        """Return new estimates, and whether the `current` ones had already converged."""
        return current, True

    def describe_nuisance_bound(self, fitted: Self, targets: TargetSummary) -> str | None:
        """Return a warning if an estimate is at a bound of its range."""
        return None

    def resolve_loss_parameters(self) -> Self:
        """Return this family with every parameter that its loss needs, for use without a fit."""
        return self

    # The dispersion.

    @property
    def has_dispersion(self) -> bool:
        """Whether the family has a dispersion, so that the scale of precision weights does not matter."""
        return self.uses_pearson_dispersion

    @property
    def uses_pearson_dispersion(self) -> bool:
        """Whether standard errors take their dispersion from Pearson's statistic."""
        return False

    def get_fixed_dispersion(self, weight_summary: WeightSummary) -> float:
        """Return the ratio of the loss to the negative log-likelihood, unless `uses_pearson_dispersion`."""
        return weight_summary.mean_precision if self.has_dispersion else 1.0

    def get_dispersion(self, weight_summary: WeightSummary) -> float | None:
        """Return the fixed dispersion, or None if it comes from Pearson's statistic."""
        return None if self.uses_pearson_dispersion else self.get_fixed_dispersion(weight_summary)

    def estimate_observation_dispersion(self, loss: float, weight_sum: float, dispersion: float) -> float:
        """Return the dispersion of a new observation."""
        return dispersion

    # The likelihood of a fitted model.

    @property
    def parameter_count(self) -> int:
        """The number of parameters that a fit estimates in addition to the coefficients, for each output."""
        names = set(self.nuisance_names)
        if self.uses_pearson_dispersion:
            names.add("dispersion")
        return len(names) + self.joint_parameter_count

    def compute_loss_constant(self, y: Array) -> Array | None:
        """Return each row's negative log-likelihood at dispersion 1, less the kernel's loss. None means 0."""
        return None

    def compute_likelihood_statistics(
        self, y: Array, sample_weight: Array | None, weight_summary: WeightSummary
    ) -> Array:
        """Return sums over these rows: the negative log-likelihood less the loss, then any others that it needs."""
        if sample_weight is None or weight_summary.are_frequencies:
            return self._sum_frequency_statistics(y, sample_weight)
        return self._sum_precision_statistics(y, sample_weight, weight_summary)

    def _sum_frequency_statistics(self, y: Array, frequency: Array | None) -> Array:
        """Each row represents `frequency` identical observations, or for one if that is None."""
        constants = self.compute_loss_constant(y)
        if constants is None:
            return np.zeros(1)
        return np.array([np.sum(constants) if frequency is None else constants @ frequency])

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        """A row's dispersion is divided by its `precision`.

        By default, for a family without such a parameter, the row's log density counts precision/mean(precision) times.
        """
        return self._sum_frequency_statistics(y, precision)

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        """Return the log-likelihood at the most likely dispersion, from `compute_likelihood_statistics`."""
        return -(loss + statistics[0]) / self.get_fixed_dispersion(weight_summary)

    # Residuals and predictive intervals. Here η is that of the default link.

    @property
    def has_pearson_statistic(self) -> bool:
        """Whether the loss is that of a mean with a variance function, as in a generalised linear model."""
        return not (self.has_class_target or self.secondary_bases)

    @property
    def has_deviance(self) -> bool:
        """Whether the deviance explained follows from the loss of one constant predictor."""
        return self.has_pearson_statistic

    def compute_saturated_loss(self, y: Array) -> Array | float:
        """Return each row's loss, minimised over η."""
        return 0.0

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        """Return twice the excess of each row's loss over its saturated loss."""
        raise self.build_unsupported_error("deviance")

    def compute_variance(self, mean: Array) -> Array:
        """Return the variance of a row of weight 1, at dispersion 1."""
        raise self.build_unsupported_error("variance")

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        """Return a quantile of a new observation, allowing for the variance of the estimated η."""
        raise self.build_unsupported_error("interval for an observation")
