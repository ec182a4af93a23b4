"""Decide when a QR factorisation of the rows must replace the normal equations."""

import numpy as np

from ..linalg.factorization import EPSILON, MAX_REFINABLE_CONDITION, Factorization
from ..linalg.quadratic_penalty import QuadraticPenalty
from .data_objective import DataObjective
from .quadratic_model import QuadraticModel

_MIN_QR_CONDITION = 1e5  # below this condition number, QR gains no digits that matter
_MAX_CHEAP_QR_OPERATIONS = 1e6  # row_count·size²; a smaller QR takes less time than the call's overhead
_ROUNDOFF_MARGIN = 100  # a measured curvature must exceed its estimated rounding error by this factor


def needs_qr(
    objective: DataObjective, model: QuadraticModel, penalty: QuadraticPenalty, factorization: Factorization
) -> bool:
    """Return whether the Hessian has lost digits that a QR factorisation would keep. This can take one pass."""
    if model.r_factor is not None or not (model.is_exact and objective.supports_qr and model.hessian.supports_qr):
        return False
    if factorization.condition > MAX_REFINABLE_CONDITION:
        return True
    if factorization.condition > _MIN_QR_CONDITION and objective.is_in_memory:
        operation_count = objective.row_count * len(model.expansion_point) ** 2
        if operation_count < _MAX_CHEAP_QR_OPERATIONS:
            return True
    return factorization.uncertain_null_count > 0 and _has_false_null_vector(objective, model, penalty, factorization)


def _has_false_null_vector(
    objective: DataObjective, model: QuadraticModel, penalty: QuadraticPenalty, factorization: Factorization
) -> bool:
    """Measure the curvature along a random combination of the null vectors, with a Hessian product over the rows.

    The stored Hessian has errors of the order ε, and cannot tell a dependent feature from a nearly dependent one. This
    curvature has errors of the order ε².
    """
    count = factorization.uncertain_null_count
    direction = factorization.null_space[:, :count] @ np.random.default_rng(0).standard_normal(count)
    product = objective.compute_hessian_product(model.expansion_point, direction) + penalty.compute_gradient(direction)
    # The second term removes the curvature that is due to the rounding error of `direction` itself.
    curvature = direction @ product - product @ factorization.solve(product)
    # For each null vector: the error left after that correction, plus that of the sums over the features.
    roundoff = EPSILON**2 * count * (EPSILON * factorization.condition**2 + 10 * len(model.expansion_point))
    return bool(curvature > _ROUNDOFF_MARGIN * roundoff)
