"""Families whose dispersion is 1, unless the user gives another or asks for Pearson's estimate."""

from dataclasses import dataclass, replace
from typing import Any, Self

from numpy import ndarray as Array

from ..checks import check_positive_float
from ..sources.weights import WeightSummary
from .base import Family, ProfileLikelihoodInputs, TargetSummary

MIN_DISPERSION = 1e-12  # a perfect fit must not divide by 0
_INITIAL_DISPERSION = 2.0  # any value other than 1, since 1 selects the ordinary likelihood


@dataclass(frozen=True, repr=False)
class QuasiFamily(Family):
    """With a dispersion other than 1 it is a quasi-likelihood: only a mean, and the variance dispersion·V(μ)/w."""

    dispersion: float | None = 1.0

    def validate_arguments(self) -> dict[str, Any]:
        return {} if self.dispersion is None else {"dispersion": check_positive_float("dispersion", self.dispersion)}

    @property
    def is_canonical(self) -> bool:  # type: ignore[override]
        return not self.has_dispersion  # a dispersion needs the pass that gives Pearson's statistic

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return ("dispersion",) if self.dispersion is None else ()

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        return replace(self, dispersion=self.dispersion or _INITIAL_DISPERSION)

    def update_nuisance(self, current: Self, inputs: ProfileLikelihoodInputs) -> tuple[Self, bool]:
        """One update is enough: only smoothing depends on the dispersion, and it computes the same estimate."""
        if not inputs.edf:  # before the first fit
            return current, True
        residual_df = max(inputs.weight_summary.observation_count - inputs.edf, 1)
        return replace(self, dispersion=max(inputs.pearson_chi2 / residual_df, MIN_DISPERSION)), True

    @property
    def has_dispersion(self) -> bool:
        return self.dispersion != 1

    @property
    def uses_pearson_dispersion(self) -> bool:
        return self.dispersion is None

    def get_fixed_dispersion(self, weight_summary: WeightSummary) -> float:
        return self.dispersion or 1.0

    @property
    def has_likelihood(self) -> bool:  # type: ignore[override]
        return not self.has_dispersion

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        self._require_likelihood()
        return super().compute_fitted_log_likelihood(loss, statistics, weight_summary)

    def build_unsupported_error(self, quantity: str) -> ValueError:
        return ValueError(f"the {self.name} family specifies only a mean and a variance, so it has no {quantity}")

    def _require_likelihood(self) -> None:
        if not self.has_likelihood:
            raise self.build_unsupported_error("likelihood")
