"""Statistics of the training rows that do not depend on the coefficients. One pass computes them all."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..engine.terms import is_linear
from ..families import Family
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import QuadraticModel
from ..sources.chunk import Chunk
from ..sources.weights import WeightSummary
from .null_model import estimate_null_eta, expand_constant_loss, has_fixed_null_model, minimize_constant_loss

_MIN_RELATIVE_VARIANCE = 1e-14  # of a feature's mean square; a smaller variance is rounding error
_EMPTY = np.zeros(0)
_NO_INDICES = np.zeros(0, int)


class FeatureStatistics(NamedTuple):
    """Statistics of the features and targets. Every mean is weighted by `sample_weight`."""

    means: Array  # (features,); they centre terms and effects
    margin_means: Array  # of the features of each of `DesignLayout.margins`, concatenated
    # (features,); smoothing standardises the columns of `Linear` by them. Without an intercept: root mean squares.
    standard_deviations: Array
    null_loss: float | None = None  # see `has_fixed_null_model`; None for least squares, whose Gram matrix gives it
    saturated_losses: Array | None = None  # (outputs,), of a model that interpolates every row; None if all are 0
    # (outputs, statistics), from `Family.compute_likelihood_statistics`; None unless precision weights require them.
    likelihood_statistics: Array | None = None

    def get_saturated_loss(self, output: int) -> float:
        return 0.0 if self.saturated_losses is None else float(self.saturated_losses[output])

    def get_margin_means(self, layout: DesignLayout, term_index: int, axes: tuple[int, ...]) -> Array:
        """Return the means of the features of the product of a term's atoms along `axes`."""
        term = layout.terms[term_index]
        if len(axes) == len(term.atoms):
            return self.means[term.features]
        _, margin_slice = layout.margins[term_index, axes]
        return self.margin_means[margin_slice]


def compute_feature_statistics(
    objective: DataObjective,
    gram_model: QuadraticModel | None,
    weight_sum: float,
    previous: tuple[FeatureStatistics, float] | None = None,
    *,
    is_smoothed: bool = False,
) -> FeatureStatistics:
    """Return the statistics. It takes one pass, or none if `gram_model` determines them all.

    Parameters
    ----------
    gram_model
        For least squares, the quadratic model of all rows, whose Hessian is Φᵀ·diag(sample_weight)·Φ.
    weight_sum
        The total sample weight of all rows, the `previous` ones included.
    previous
        For an update: the statistics and the weight sum of the rows that `objective.source` lacks.
    is_smoothed
        Whether the standard deviations are needed.
    """
    layout = objective.layout
    feature_sums = None if gram_model is None else _compute_sums_from_gram(layout, gram_model)
    margin_layout, margin_indices = _select_margins(layout)
    needs_squares = is_smoothed and gram_model is None
    linear_layout, linear_indices = _select_linear_terms(layout) if needs_squares else (None, _NO_INDICES)
    needs_null_loss = not objective.family.is_least_squares and has_fixed_null_model(objective)
    task = _SummingTask(
        feature_layout=layout if feature_sums is None else None,
        margin_layout=margin_layout,
        linear_layout=linear_layout,
        family=objective.family,
        null_eta=estimate_null_eta(objective) if needs_null_loss else None,
        weight_summary=_get_precision_summary(objective),
    )
    needs_pass = feature_sums is None or margin_layout is not None
    sums = objective.reduce(task, _RowSums.merge) if needs_pass else _RowSums()

    margin_sums = np.zeros(len(sums.margins))
    margin_sums[margin_indices] = sums.margins
    if feature_sums is None:
        feature_sums = sums.features
        if previous is not None:
            previous_statistics, previous_weight_sum = previous
            feature_sums = feature_sums + previous_statistics.means * previous_weight_sum
    if previous is not None and margin_layout is not None:
        previous_statistics, previous_weight_sum = previous
        margin_sums += previous_statistics.margin_means * previous_weight_sum
    means = feature_sums / weight_sum

    if gram_model is None:
        square_sums = np.zeros(layout.feature_count)
        square_sums[linear_indices] = sums.linear_squares
    else:
        square_sums = gram_model.hessian.get_diagonal()
    mean_squares = square_sums / weight_sum
    variances = mean_squares - means**2 if layout.has_intercept else mean_squares
    standard_deviations = np.sqrt(np.where(variances > _MIN_RELATIVE_VARIANCE * mean_squares, variances, 1))

    return FeatureStatistics(
        means,
        margin_sums / weight_sum,
        standard_deviations,
        None if task.null_eta is None else minimize_constant_loss(objective, task.null_eta, sums.null_expansion),
        sums.saturated_losses if sums.saturated_losses.any() else None,
        None if task.weight_summary is None else sums.likelihood_statistics,
    )


def _compute_sums_from_gram(layout: DesignLayout, gram_model: QuadraticModel) -> Array | None:
    """Return Φᵀ·w = Gram·c, where Φ·c = 1. Return None if no term's features sum to 1."""
    constant_term = next((term for term in layout.terms if term.sums_to_one), None)
    if constant_term is None:
        return None
    constant_coef = np.zeros(layout.feature_count)
    constant_coef[constant_term.features] = 1
    return gram_model.hessian @ constant_coef


def _select_margins(layout: DesignLayout) -> tuple[DesignLayout | None, Array]:
    """Return the layout of the distinct margins, and the index of each of its features in `margin_means`."""
    margins = {margin_slice.start: (margin, margin_slice) for margin, margin_slice in layout.margins.values()}
    return layout.select_terms(list(margins.values())) if margins else (None, _NO_INDICES)


def _select_linear_terms(layout: DesignLayout) -> tuple[DesignLayout | None, Array]:
    """Return the layout of the `Linear` main effects, and the index of each of its features in `layout`."""
    terms = [term for term in layout.terms if len(term.atoms) == 1 and is_linear(term.atoms[0])]
    return layout.select_terms([(term.definition, term.features) for term in terms]) if terms else (None, _NO_INDICES)


def _get_precision_summary(objective: DataObjective) -> WeightSummary | None:
    """Return the weight summary if the likelihood needs statistics of precision weights that no solver computes."""
    family = objective.family
    if family.is_least_squares or family.needs_profile_likelihood:
        return None
    if not (family.has_likelihood and family.has_deviance):
        return None
    weight_summary = objective.source.get_summary().weight_summary
    return None if weight_summary.are_frequencies or weight_summary.are_all_one else weight_summary


class _RowSums(NamedTuple):
    """Weighted sums over rows. Those that were not requested are empty."""

    features: Array = _EMPTY
    margins: Array = _EMPTY
    linear_squares: Array = _EMPTY
    null_expansion: Array = _EMPTY  # see `expand_constant_loss`
    saturated_losses: Array = _EMPTY
    likelihood_statistics: Array = _EMPTY

    def merge(self, other: _RowSums) -> _RowSums:
        return _RowSums(*map(operator.add, self, other, strict=True))


@dataclass
class _SummingTask:
    """The picklable task that returns the `_RowSums` of a chunk. A field that is None requests no sum."""

    feature_layout: DesignLayout | None
    margin_layout: DesignLayout | None
    linear_layout: DesignLayout | None
    family: Family
    null_eta: float | None
    weight_summary: WeightSummary | None

    def __call__(self, chunk: Chunk) -> _RowSums:
        sums = _RowSums(
            _sum_features(self.feature_layout, chunk),
            _sum_features(self.margin_layout, chunk),
            _sum_features(self.linear_layout, chunk, squared=True),
            _EMPTY if self.null_eta is None else expand_constant_loss(self.family, 0, self.null_eta, chunk),
        )
        if self.family.is_least_squares:
            return sums
        slice_sums = [
            [self._sum_target(y, sub_chunk.sample_weight) for y in sub_chunk.targets]
            for sub_chunk in iter_row_slices(chunk)
        ]
        target_sums = np.sum(slice_sums, axis=0)
        return sums._replace(saturated_losses=target_sums[:, 0].copy(), likelihood_statistics=target_sums[:, 1:])

    def _sum_target(self, y: Array, sample_weight: Array | None) -> Array:
        """Return the saturated loss, followed by any likelihood statistics."""
        row_losses = self.family.compute_saturated_loss(y)  # the scalar 0 for many families
        if sample_weight is not None and np.ndim(row_losses):
            row_losses = row_losses * sample_weight
        if self.weight_summary is None:
            return np.array([np.sum(row_losses)])
        statistics = self.family.compute_likelihood_statistics(y, sample_weight, self.weight_summary)
        return np.append(np.sum(row_losses), statistics)


def _sum_features(layout: DesignLayout | None, chunk: Chunk, *, squared: bool = False) -> Array:
    return _EMPTY if layout is None else DesignMatrix(layout, chunk).transpose_matvec(squared=squared)
