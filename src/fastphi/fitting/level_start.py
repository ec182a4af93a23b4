"""Initial coefficients for large categories, under the log or the logit link.

From the constant model, Newton's step overshoots a level whose mean is far above the overall one, and then returns by
only about 1 in η for each iteration. One sweep of iterative proportional fitting avoids that at a fraction of the cost
of one iteration.
"""

import operator
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..families import Family
from ..objective.data_objective import DataObjective
from ..sources.chunk import Chunk
from ..sources.sampling import SAMPLE_ROW_COUNT
from .specification import Specification

_MAX_SAMPLED_FEATURE_COUNT = SAMPLE_ROW_COUNT // 8  # up to here, the fit of a subsample is a good start
# Each level's mean is shrunk toward its prediction by this many rows of average weight.
_FIXED_PRIOR_ROW_COUNT = 0.25  # enough to keep its link finite
_PENALIZED_PRIOR_ROW_COUNT = 4.0  # about a ridge of strength 1 at probability ½, or a variance of ¼ at rate 1


def compute_level_start(objective: DataObjective, specification: Specification, origin: Array) -> Array | None:
    """Add link(mean y) − link(mean prediction) to each level of each large category in turn, with one pass for each.

    Return None for a model that gains nothing from it.
    """
    layout, family = objective.layout, objective.family
    link = family.link_function
    has_many_levels = layout.is_iterative or layout.grouped_count > _MAX_SAMPLED_FEATURE_COUNT
    if not (has_many_levels and family.predictor_count == 1 and link.name in ("log", "logit")):
        return None
    mean_weight = objective.weight_sum / objective.row_count
    weights, target_sums = objective.reduce(partial(_sum_targets, layout, objective.output), operator.add)
    coef = origin.copy()
    for term in reversed(layout.terms):  # the largest category is last, since its rare levels overshoot the most
        if not (layout.is_grouped(term) and term.atoms == term.definition.categories):
            continue
        is_penalized = specification.is_random(term.definition) or specification.penalty not in (0, "auto")
        prior_weight = mean_weight * (_PENALIZED_PRIOR_ROW_COUNT if is_penalized else _FIXED_PRIOR_ROW_COUNT)
        prediction_sums = objective.reduce(partial(_sum_predictions, layout, family, coef), operator.add)
        features = term.features
        with np.errstate(all="ignore"):  # a level without rows gets NaN
            predictions = prediction_sums[features] / weights[features]
            targets = (target_sums[features] + prior_weight * predictions) / (weights[features] + prior_weight)
            steps = link.compute_eta(targets) - link.compute_eta(predictions)
        coef[features] += np.where(np.isfinite(steps), steps, 0)
    return coef


def _sum_targets(layout: DesignLayout, output: int, chunk: Chunk) -> Array:
    """Return Φᵀ·w and Φᵀ·(w·y) as the rows of a matrix."""
    return DesignMatrix(layout, chunk).transpose_matvec(np.array([np.ones(chunk.row_count), chunk.targets[output]]))


@np.errstate(over="ignore")
def _sum_predictions(layout: DesignLayout, family: Family, coef: Array, chunk: Chunk) -> Array:
    matrix = DesignMatrix(layout, chunk)
    return matrix.transpose_matvec(family.link_function.compute_mean(matrix.matvec(coef)))
