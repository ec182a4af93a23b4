"""Select the bandwidth with which a quantile's pinball loss is smoothed (docs/method.md).

The loss is convolved with a logistic kernel. See Fernandes, Guerre and Horta (2021), "Smoothing quantile regressions".
"""

import math
import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..families import Quantile
from ..families.base import TargetSummary
from ..sources.chunk import Chunk
from ..sources.weights import WeightSummary
from .data_objective import DataObjective

_GAP_TOLERANCE = 5e-4  # the accepted duality gap, relative to the pinball loss
_MAX_ROW_LOSS = 200  # in bandwidths; an outlier counts only this much toward the loss that sets the tolerances
_MAX_CHANGE = 8  # the factor by which one update may change the bandwidth
_LOG_CHANGE_TOLERANCE = 0.1  # a density estimate from some hundreds of rows is no more accurate than this
_MIN_RELATIVE_BANDWIDTH = 1e-3  # of the mean loss; where many rows tie, no bandwidth covers few enough of them
_VANISHED_RATIO = 1e-8  # of |mean| to |y|; below it a row's gradient in η is within the solvers' tolerance of 0
_MAX_MASS_FRACTION = 0.6  # of q(1 − q), the kernel mass at an infinite bandwidth
_MASS_COEFFICIENT = 0.9  # the constant factor in `BandwidthEstimate.optimal_mass`
_REDUCTION_MARGIN = 0.9  # reduces the width slightly more than predicted, so that one reduction is usually enough
# Bounds on the factor that reduces the width. Newton's method needs few steps after a reduction by up to 5.
_MIN_REDUCTION_FACTOR = 0.2
_MAX_REDUCTION_FACTOR = 0.7


class KernelMeans(NamedTuple):
    """Weighted means over the rows. A row has the residual e = mean − y, the bandwidth h and u = expit(e/h)."""

    loss: float  # the pinball loss, with outliers clipped
    duality_gap: float  # the pinball loss less (u − q)·e. At the smoothed optimum u is feasible for the dual problem
    mass: float  # u·(1 − u), which is about h times the density of y at the quantile
    bandwidth_mass: float  # h·u·(1 − u)
    sample_weight: float  # w, whose weighted mean is Σ w²/Σ w
    vanished: float  # 1 if the mean is 0 to rounding though the link has no η for 0
    vanished_gradient: float  # for those rows, the derivative of the pinball loss in |mean|


def evaluate_logistic_kernel(z: Array) -> tuple[Array, Array]:
    """Return expit(−|z|), and the logistic density at z."""
    decay = np.exp(-np.abs(z))
    tail_probability = decay / (1 + decay)
    return tail_probability, tail_probability * (1 - tail_probability)


@np.errstate(over="ignore")
def _sum_kernel_terms(
    layout: DesignLayout, family: Quantile, output: int, targets: TargetSummary, coef: Array, chunk: Chunk
) -> Array:
    """Return the sums for `KernelMeans`, followed by the sum of the sample weights and the number of rows."""
    sums = np.zeros(len(KernelMeans._fields) + 2)
    for chunk_slice in iter_row_slices(chunk):
        y = chunk_slice.targets[output].astype(float, copy=False)
        mean = family.compute_mean(DesignMatrix(layout, chunk_slice).matvec(coef))
        sample_weight = chunk_slice.sample_weight
        sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight.astype(float, copy=False)
        residuals = mean - y
        tail_probability, density = evaluate_logistic_kernel(residuals / family.get_bandwidths(y))
        bandwidths = family.get_bandwidths(mean)  # at the fitted quantile, so that an outlier does not set it
        pinball_losses = residuals * np.where(residuals > 0, 1 - family.q, -family.q)
        max_losses = np.maximum(_MAX_ROW_LOSS * bandwidths, targets.spread)
        vanished_sums = (0.0, 0.0)
        if not family.has_default_link:
            vanished_sums = _sum_vanished_rows(family, targets, y, mean, sample_weight)
        kernel_sums = KernelMeans(
            np.minimum(pinball_losses, max_losses) @ sample_weight,
            np.abs(residuals) * tail_probability @ sample_weight,
            density @ sample_weight,
            bandwidths * density @ sample_weight,
            float(sample_weight @ sample_weight),
            *vanished_sums,
        )
        sums += np.array([*kernel_sums, sample_weight.sum(), len(y)])
    return sums


def _sum_vanished_rows(
    family: Quantile, targets: TargetSummary, y: Array, mean: Array, sample_weight: Array
) -> tuple[float, float]:
    """Return the sums for `KernelMeans.vanished` and `KernelMeans.vanished_gradient`."""
    unit = family.get_width_unit(targets)
    is_vanished = np.abs(mean) < _VANISHED_RATIO * np.where(y == 0, unit, np.minimum(np.abs(y), unit))
    gradients = np.where(mean < 0, family.q - (y < 0), (y <= 0) - family.q)
    return float(sample_weight @ is_vanished), float(sample_weight @ np.where(is_vanished, gradients, 0))


@dataclass
class BandwidthEstimate:
    """The density at the quantile and the error of smoothing, as estimated from the residuals of one fit."""

    family: Quantile  # with the `width` that was measured
    targets: TargetSummary
    weight_summary: WeightSummary
    means: KernelMeans
    design_effect: float  # Kish's: the factor by which unequal precision weights raise the variance of a weighted sum
    edf: float

    @classmethod
    def from_residuals(
        cls, objective: DataObjective, coef: Array, targets: TargetSummary, weight_summary: WeightSummary, edf: float
    ) -> BandwidthEstimate:
        """Estimate in one pass. `objective` may be a subsample of the rows that `weight_summary` describes."""
        family = objective.family
        assert isinstance(family, Quantile)
        task = partial(_sum_kernel_terms, objective.layout, family, objective.output, targets, coef)
        *sums, weight_sum, row_count = objective.reduce(task, operator.add).tolist()
        means = KernelMeans(*(total / weight_sum for total in sums))
        design_effect = 1.0 if weight_summary.are_frequencies else means.sample_weight * row_count / weight_sum
        return cls(family, targets, weight_summary, means, design_effect, edf)

    @property
    def effective_count(self) -> float:
        return self.weight_summary.observation_count / self.design_effect

    @property
    def optimal_mass(self) -> float:
        """The `KernelMeans.mass` at which to estimate the density. It falls like (edf/n)^⅓, and q(1 − q) bounds it."""
        variance = self.family.q * (1 - self.family.q)
        fraction = _MASS_COEFFICIENT * math.cbrt(max(self.edf, 1) / (variance * self.effective_count))
        return variance * min(_MAX_MASS_FRACTION, fraction)

    @property
    def optimal_width(self) -> float:
        """The `width` that gives `optimal_mass`, if the mass is proportional to it."""
        factor = self.optimal_mass / max(self.means.mass, self.optimal_mass / _MAX_CHANGE)
        return self.family.width * max(factor, 1 / _MAX_CHANGE)

    def update_family(self) -> tuple[Quantile, bool]:
        """Return the family with the `optimal_width` and its dispersion, and whether both have converged."""
        family, means = self.family, self.means
        unit = family.get_width_unit(self.targets)
        min_width = max(_MIN_RELATIVE_BANDWIDTH * means.loss, self.targets.min_scale) / unit
        width = min(max(self.optimal_width, min_width), family.max_width)
        mean_bandwidth = means.bandwidth_mass / means.mass if means.mass else family.width * unit
        bandwidth = max(mean_bandwidth, min_width * unit)
        density = max(means.mass, self.optimal_mass / _MAX_CHANGE) / bandwidth
        dispersion = self.design_effect * family.q * (1 - family.q) / density
        log_changes = np.log([width / family.width, dispersion / family.dispersion])
        return replace(family, width=width, dispersion=dispersion), np.abs(log_changes).max() < _LOG_CHANGE_TOLERANCE

    def describe_boundary(self) -> str | None:
        """Return the warning for a fit whose η diverges."""
        if not self.means.vanished:
            return None
        return (
            f"the fitted quantile is 0 for {self.means.vanished:.1%} of the rows, which link={self.family.link!r} "
            "reaches only as the coefficients diverge; use link='identity'"
        )

    def reduce_width(self, accepted_gap: float) -> Quantile | None:
        """Return the family with a smaller `width`. None if the duality gap is negligible or within `accepted_gap`."""
        family, means = self.family, self.means
        tolerance = max(_GAP_TOLERANCE * means.loss, accepted_gap / self.weight_summary.total)
        min_width = self.targets.min_scale / family.get_width_unit(self.targets)
        if means.duality_gap <= tolerance or family.width <= min_width:
            return None
        factor = _REDUCTION_MARGIN * math.sqrt(tolerance / means.duality_gap)  # the gap is quadratic in the width
        factor = min(max(factor, _MIN_REDUCTION_FACTOR), _MAX_REDUCTION_FACTOR)
        return replace(family, width=max(min_width, factor * family.width))
