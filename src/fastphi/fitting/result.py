"""The result of a fit: everything that a `Model` holds.

It contains no training row, except that an iterative Hessian refers to the rows' level codes and weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.layout import DesignLayout
from ..families import Family
from ..linalg.dense import DenseHessian
from ..linalg.hessian import Hessian
from ..objective.quadratic_model import QuadraticModel
from ..solvers.reparameterization import Reparameterization
from ..sources.chunk import Interval
from ..sources.data_summary import DataSummary, merge_intervals, merge_ranges
from ..sources.schema import Key
from ..sources.weights import WeightSummary
from .covariance_factor import Centring, CovarianceFactor
from .feature_statistics import FeatureStatistics
from .fit_warnings import FitWarning
from .specification import Specification
from .term_statistics import TermStatistics


class TrainingSummary(NamedTuple):
    """The part of a `DataSummary` that a fitted model keeps."""

    weight_summary: WeightSummary
    loss_constant: float  # the negative log-likelihood at dispersion 1, less the loss
    ranges: dict[Key, Interval]  # of the numeric columns
    date_columns: frozenset[Key]
    target_ranges: list[Interval]
    offset_sum: float | Array  # weighted; (classes,) if each class has an offset

    @classmethod
    def from_data_summary(cls, summary: DataSummary, previous: TrainingSummary | None = None) -> TrainingSummary:
        """Summarise the rows of `summary`, together with the `previous` rows of a least-squares fit."""
        if previous is None:
            return cls(
                summary.weight_summary,
                summary.loss_constant,
                summary.ranges,
                summary.date_keys,
                summary.target_ranges,
                summary.offset_total,
            )
        return cls(
            previous.weight_summary.merge(summary.weight_summary),
            0.0,
            merge_ranges(previous.ranges, summary.ranges),
            previous.date_columns,
            list(map(merge_intervals, previous.target_ranges, summary.target_ranges, strict=True)),
            previous.offset_sum + summary.offset_total,
        )

    @property
    def row_count(self) -> int:
        return self.weight_summary.row_count

    @property
    def weight_sum(self) -> float:
        return self.weight_summary.total

    def get_mean_offset(self, output: int) -> float:
        """Return the weighted mean of an output's offset. A class's is relative to the average class."""
        if isinstance(self.offset_sum, np.ndarray):
            return float(self.offset_sum[output] - self.offset_sum.mean()) / self.weight_sum
        return self.offset_sum / self.weight_sum


class HessianSummary(NamedTuple):
    """What a model shows of an iterative Hessian. It replaces that in a file or pickle, since it holds no rows."""

    effect_variances: Array  # see `Effects.get_variances`
    dense_block: Array | None  # of the features that are not grouped; None unless a plot of a surface needs it


@dataclass
class Estimate:
    """The fit of one output. Its arrays are in the layout's order and coordinates."""

    coef: Array
    coef_low_part: Array | None  # the low words, if `coef` was refined in double-double arithmetic
    loss: float
    pearson_chi2: float
    covariance: CovarianceFactor | None  # None if the solver formed no Hessian
    quadratic_model: QuadraticModel | None  # for least squares, all that `update` needs of the rows
    term_statistics: list[TermStatistics]
    family: Family | None = None  # with its estimated parameters; None if it has none
    log_likelihood: float | None = None  # None if it follows from `loss`
    deviance_explained: float | None = None  # None if it follows from `loss` and the null loss
    # The rows of the covariance factor for parameters that are fitted with the coefficients, such as thresholds.
    joint_parameter_factor: CovarianceFactor | None = None
    hessian_summary: HessianSummary | None = None  # if set, `quadratic_model` is None

    def get_dense_term_hessian(self) -> Hessian | None:
        """Return a Hessian that has at least the features that are not grouped, if the estimate has one."""
        if self.quadratic_model is not None:
            return self.quadratic_model.hessian
        if self.hessian_summary is None or self.hessian_summary.dense_block is None:
            return None
        return DenseHessian(self.hessian_summary.dense_block)


class FitResult(NamedTuple):
    specification: Specification  # of the last attempt; it includes any penalty that the fallback added
    reparameterization: Reparameterization
    training_summary: TrainingSummary
    feature_statistics: FeatureStatistics
    centring: Centring
    estimates: list[Estimate]  # one for each output: a column of y, or a class
    history: list[float]  # the penalised objective after each iteration, summed over the outputs
    converged: bool
    scale: FitResult | None = None  # the result of the secondary predictor, which is `Model.scale`
    warnings: tuple[FitWarning, ...] = ()  # for the caller to emit; they are not saved

    @property
    def layout(self) -> DesignLayout:
        return self.reparameterization.layout

    @property
    def coef(self) -> Array:
        """Shape (outputs, features)."""
        return np.array([estimate.coef for estimate in self.estimates])
