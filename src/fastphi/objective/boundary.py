"""Objectives for a link that gives a valid mean only on an interval of η, such as Poisson's identity link."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import SQUARED_LOSS, ChunkResult, DesignMatrix, Loss, merge_results
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..families import Family
from ..families.links import VALID_ETA
from ..sources.base import combine_pairwise
from ..sources.chunk import Chunk, Interval
from ..sources.data_summary import merge_intervals
from .data_objective import DataObjective

# A target this close to an end of the support, relative to the mean target, counts as being at that end.
_NEGLIGIBLE_TARGET = 1e-6
# The minimum of a row's Hessian, relative to Fisher's. It bounds Newton's step where the loss is linear or concave, as
# it is for a target of 0, and slows convergence to a linear rate of at most about this value.
_MIN_RELATIVE_HESSIAN = 1e-3


class BoundaryReached(Exception):
    """An iterate has a valid mean on every row, but one so close to the boundary that Fisher scoring is unreliable."""


class Domain(NamedTuple):
    """The open interval of η with a valid mean. An end is *reachable* if some row's loss stays finite there."""

    low: float
    high: float
    central_mean: float  # the mean target, kept strictly inside the support
    central_eta: float
    is_low_reachable: bool
    is_high_reachable: bool

    @classmethod
    def from_objective(cls, objective: DataObjective) -> Domain | None:
        """Return None if every η gives a valid mean."""
        family = objective.family
        link = family.link_function
        interval = VALID_ETA.get((family.default_link, link.name))
        if interval is None:
            return None
        mean = objective.mean_target
        if not family.min_target < mean < family.max_target:  # every target is at one end of the support
            half_row = 0.5 / (objective.row_count + 1)
            mean += half_row if mean <= family.min_target else -half_row
        min_target, max_target = objective.source.get_summary().target_ranges[objective.output]
        has_low_target = min_target - family.min_target <= _NEGLIGIBLE_TARGET * (mean - family.min_target)
        high_tolerance = _NEGLIGIBLE_TARGET * (family.max_target - mean)
        has_high_target = math.isfinite(high_tolerance) and family.max_target - max_target <= high_tolerance
        # Only a family with a point mass at an end of its support has a finite loss where the mean is at that end.
        is_low_reachable = family.can_separate and has_low_target and link.name == "identity"
        is_high_reachable = family.can_separate and has_high_target
        central_eta = float(link.compute_eta(np.array(mean)))
        return cls(*interval, mean, central_eta, is_low_reachable, is_high_reachable)

    @property
    def is_reachable(self) -> bool:
        return self.is_low_reachable or self.is_high_reachable

    def contains(self, eta_range: Interval) -> bool:
        return self.low < eta_range[0] and eta_range[1] < self.high

    def get_distance(self, eta_range: Interval) -> float:
        """Return the distance from this range of η to the nearest reachable end, relative to that of `central_eta`."""
        above_low = (eta_range[0] - self.low) / (self.central_eta - self.low) if self.is_low_reachable else math.inf
        below_high = (self.high - eta_range[1]) / (self.high - self.central_eta) if self.is_high_reachable else math.inf
        return min(above_low, below_high)

    def get_target_range(self, family: Family, fraction: float) -> Interval:
        """Return the support, with each reachable end moved by this fraction of the way to `central_mean`."""
        low, high = family.min_target, family.max_target
        return (
            low + fraction * (self.central_mean - low) if self.is_low_reachable else low,
            high - fraction * (high - self.central_mean) if self.is_high_reachable else high,
        )


def compute_eta_range(objective: DataObjective, coef: Array, *, with_offset: bool = True) -> Interval:
    """Return the minimum and maximum of η over the rows, in one pass."""
    return objective.reduce(partial(_compute_chunk_eta_range, objective.layout, coef, with_offset), merge_intervals)


def _compute_chunk_eta_range(layout: DesignLayout, coef: Array, with_offset: bool, chunk: Chunk) -> Interval:
    ranges = []
    for chunk_slice in iter_row_slices(chunk):
        eta = DesignMatrix(layout, chunk_slice).matvec(coef, with_offset=with_offset)
        ranges.append((float(eta.min()), float(eta.max())))
    return combine_pairwise(ranges, merge_intervals)


def regress_constant_on_each_feature(objective: DataObjective) -> Array:
    """Return Σ w·φⱼ / Σ w·φⱼ² for each feature j. If no feature changes sign, these coefficients give η ≥ 0."""
    totals, squares = objective.reduce(partial(_sum_features, objective.layout), operator.add)
    return np.divide(totals, squares, out=np.zeros(len(totals)), where=squares > 0)


def _sum_features(layout: DesignLayout, chunk: Chunk) -> Array:
    matrix = DesignMatrix(layout, chunk)
    return np.array([matrix.transpose_matvec(), matrix.transpose_matvec(squared=True)])


def estimate_null_dispersion(objective: DataObjective, mean: float) -> float:
    """Return Pearson's estimate for the model with this constant mean."""
    total = objective.reduce(partial(_sum_squared_deviations, objective.output, mean), operator.add)
    variance = float(objective.family.compute_variance(np.array(mean)))
    return total / variance / objective.source.get_summary().weight_summary.observation_count


def _sum_squared_deviations(output: int, mean: float, chunk: Chunk) -> float:
    squares = (chunk.targets[output].astype(np.float64) - mean) ** 2
    return float(squares.sum() if chunk.sample_weight is None else squares @ chunk.sample_weight)


def _get_base_fields(objective: DataObjective) -> dict[str, Any]:
    return {base_field.name: getattr(objective, base_field.name) for base_field in fields(DataObjective)}


@dataclass
class MonitoredObjective(DataObjective):
    """An objective whose Hessian pass raises `BoundaryReached` if η is within `min_distance` of the boundary."""

    domain: Domain = field(kw_only=True)
    min_distance: float = field(kw_only=True)

    @classmethod
    def from_objective(cls, objective: DataObjective, domain: Domain, min_distance: float) -> Self:
        return cls(**_get_base_fields(objective), domain=domain, min_distance=min_distance)

    def draw_subsample(self) -> Self | None:
        """A sample is not monitored: its optimum can be on the boundary where that of all the rows is not."""
        sample = super().draw_subsample()
        return None if sample is None else replace(sample, min_distance=0.0)

    def build_expansion_task(
        self, coefs: Array, use_qr: bool, use_expected_hessian: bool, qr_floor: float
    ) -> Callable[[Chunk], ChunkResult]:
        task = super().build_expansion_task(coefs, use_qr, use_expected_hessian, qr_floor)
        return partial(_run_monitored_task, task, self.layout, self.domain, self.min_distance, coefs[0])


def _run_monitored_task(
    task: Callable[[Chunk], ChunkResult],
    layout: DesignLayout,
    domain: Domain,
    min_distance: float,
    coef: Array,
    chunk: Chunk,
) -> ChunkResult:
    eta_range = _compute_chunk_eta_range(layout, coef, with_offset=True, chunk=chunk)
    if abs(domain.get_distance(eta_range)) < min_distance:
        raise BoundaryReached
    return task(chunk)


@dataclass
class BarrierObjective(DataObjective):
    """The objective with a barrier at the reachable ends of the domain.

    Targets at such an end move by the fraction `barrier` of the way to the mean target. For a Poisson target of 0,
    this adds the logarithmic barrier −barrier·ȳ·log μ to the row's loss. A quadratic model takes each row's observed
    Hessian where that is positive, since Fisher's does not include the barrier.
    """

    domain: Domain = field(kw_only=True)
    barrier: float = field(kw_only=True)

    @classmethod
    def from_objective(cls, objective: DataObjective, domain: Domain, barrier: float) -> Self:
        return cls(**_get_base_fields(objective), domain=domain, barrier=barrier)

    @property
    def uses_fisher_scoring(self) -> bool:
        return False

    @property
    def loss(self) -> Loss:
        """Hessian products and diagonals take the expected Hessian, which is positive."""
        return self.get_loss(use_expected_hessian=True)

    def get_loss(self, use_expected_hessian: bool) -> Loss:
        get_target = partial(_clip_targets, self.output, self.domain.get_target_range(self.family, self.barrier))
        return super().get_loss(use_expected_hessian)._replace(get_target=get_target)

    def build_expansion_task(
        self, coefs: Array, use_qr: bool, use_expected_hessian: bool, qr_floor: float
    ) -> Callable[[Chunk], ChunkResult]:
        return partial(_expand_barrier_loss, self.layout, self.get_loss(use_expected_hessian), coefs[0], use_qr)

    def compute_active_hessian(self, coef: Array, indices: Array) -> Array:
        return self.compute_quadratic_model(coef).hessian.get_submatrix(indices)


def _clip_targets(output: int, target_range: Interval, chunk: Chunk) -> Array:
    return np.clip(chunk.targets[output], *target_range, dtype=np.float64)


@np.errstate(all="ignore")  # a trial step may leave the domain
def _expand_barrier_loss(layout: DesignLayout, loss: Loss, coef: Array, use_qr: bool, chunk: Chunk) -> ChunkResult:
    results = (_expand_slice(layout, loss, coef, use_qr, chunk_slice) for chunk_slice in iter_row_slices(chunk))
    return combine_pairwise(results, merge_results)


def _expand_slice(layout: DesignLayout, loss: Loss, coef: Array, use_qr: bool, chunk: Chunk) -> ChunkResult:
    """Expand as weighted least squares: each row's weight is its Hessian h, and its target is −gradient/h."""
    matrix = DesignMatrix(layout, chunk)
    value, row_gradient, row_hessian = matrix.evaluate_rows(loss._replace(use_expected_hessian=True), coef)
    pearson_chi2 = np.sum(row_gradient**2 / row_hessian, where=row_hessian > 0)
    if not loss.use_expected_hessian:
        row_hessian = np.maximum(matrix.evaluate_rows(loss, coef).hessian, _MIN_RELATIVE_HESSIAN * row_hessian)
    is_valid = (row_hessian > 0) & np.isfinite(row_hessian)
    row_hessian = np.where(is_valid, row_hessian, np.finfo(float).tiny)
    working_targets = np.where(is_valid, -row_gradient / row_hessian, 0.0)
    working_chunk = replace(chunk, targets=[working_targets], sample_weight=row_hessian, offset=None, is_reused=False)
    origin = np.zeros((1, layout.feature_count))
    result = DesignMatrix(layout, working_chunk).expand_loss_partially(SQUARED_LOSS, origin, use_qr=use_qr)
    return result._replace(loss=value, pearson_chi2=np.array([pearson_chi2]))
