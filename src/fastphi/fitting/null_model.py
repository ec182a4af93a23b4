"""The loss of the best constant model, which the fraction of deviance explained is relative to."""

import math
import operator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.stacked_layout import INTERCEPT_LAYOUT
from ..families import Family
from ..objective.data_objective import DataObjective, compute_null_coef
from ..sources.chunk import Chunk

# Of the Newton decrement, relative to the loss. The predicted minimum then has a relative error of about tolerance^1.5.
_DECREMENT_TOLERANCE = 1e-5
_MAX_ITERATIONS = 30
_MAX_STEP = 2.0  # in the η of a log or logit link, whose Newton step can overshoot


def has_fixed_null_model(objective: DataObjective) -> bool:
    """Return whether there is one null model whose loss does not depend on the fit, and so can be computed first."""
    family = objective.family
    if not family.has_deviance or family.needs_profile_likelihood or family.uses_fisher_scoring:
        return False
    return len(objective.source.get_summary().target_totals) == 1


def estimate_null_eta(objective: DataObjective) -> float:
    """Return the initial constant η. Without an offset, it is the optimum of most families."""
    if not objective.layout.has_intercept:
        return 0.0
    null_coefs = compute_null_coef(INTERCEPT_LAYOUT, objective.family, objective.source.get_summary())
    return float(null_coefs[objective.output, 0])


def expand_constant_loss(family: Family, output: int, eta: float, chunk: Chunk) -> Array:
    """Return the loss of the constant `eta` on a chunk, and its first and second derivatives."""
    loss = family.get_loss(family.uses_fisher_scoring)
    result = DesignMatrix(INTERCEPT_LAYOUT, chunk).expand_loss(loss, np.array([[eta]]), output)
    return np.array([result.loss, result.gradients[0, 0], result.hessian.get_diagonal()[0]])


def minimize_constant_loss(objective: DataObjective, eta: float, expansion: Array) -> float:
    """Return the null loss by Newton's method from `eta`, where `expand_constant_loss` sums to `expansion`."""
    loss, gradient, hessian = expansion
    family = objective.family
    if not objective.layout.has_intercept or family.get_recession_direction(np.array(objective.mean_target)):
        return float(loss)
    constant_objective = replace(objective, layout=INTERCEPT_LAYOUT)
    max_step = math.inf if family.default_link == "identity" else _MAX_STEP
    for _ in range(_MAX_ITERATIONS):
        if not hessian > 0:
            return float(loss)
        if not gradient**2 / hessian > _DECREMENT_TOLERANCE * abs(loss):
            break
        eta -= np.clip(gradient / hessian, -max_step, max_step)
        model = constant_objective.compute_quadratic_model(np.array([eta]))
        loss = model.loss
        gradient = model.gradient[0]
        hessian = model.hessian.get_diagonal()[0]
    return float(loss - gradient**2 / hessian / 2)


def compute_deviance_explained(
    objective: DataObjective, loss: float, saturated_loss: float, mean_eta: float
) -> float | None:
    """Return 1 − deviance/null deviance for a fit with this `loss`, or None if the null deviance is 0 or infinite."""
    eta = estimate_null_eta(objective)
    if objective.family.default_link == "identity" and objective.layout.has_intercept:
        eta = mean_eta  # outliers can move the mean of y far from the optimum of a robust loss
    expansion = objective.reduce(partial(expand_constant_loss, objective.family, objective.output, eta), operator.add)
    null_loss = minimize_constant_loss(objective, eta, expansion)
    if not saturated_loss < null_loss < math.inf:
        return None
    return float(1 - (loss - saturated_loss) / (null_loss - saturated_loss))
