"""Block coordinate descent for a quadratic plus the group-lasso penalty Σ strength·‖coef of a group‖.

Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables". The gradient is updated
from the Hessian, as in the covariance updates of Friedman, Hastie and Tibshirani (2010), "Regularization paths for
generalized linear models via coordinate descent".
"""

import math

from numba import types
from numpy import ndarray as Array

from .runtime.compiler import inlined, prefer_wide_vectors, routine
from .runtime.records import Buffer, Int, Matrix, Vector

_MAX_NORM_ITERATIONS = 100  # a safeguard: Newton's method needs only a few
_NORM_RTOL = 1e-15  # a smaller step is rounding error


@inlined
def _solve_group_norm(hessian: Array, linear_terms: Array, start: int, stop: int, strength: float) -> float:
    """Return the norm t of a group's optimum, the root of Σⱼ (bⱼ / (Hⱼⱼ·t + strength))² = 1, with b = `linear_terms`.

    This is Newton's method on the sum's inverse square root, whose iterates increase monotonically from 0.
    """
    norm = 0.0
    for _ in range(_MAX_NORM_ITERATIONS):
        total = 0.0
        derivative = 0.0  # −½ times that of `total`
        for j in range(start, stop):
            reciprocal = 1.0 / (hessian[j, j] * norm + strength)
            total += (linear_terms[j] * reciprocal) ** 2
            derivative += (linear_terms[j] * reciprocal) ** 2 * reciprocal * hessian[j, j]
        step = total * (math.sqrt(total) - 1.0) / derivative
        if not step > _NORM_RTOL * norm:
            break
        norm += step
    return norm


@routine(types.boolean(Matrix, Vector, Vector, Buffer, Vector, Vector, Vector, Int), from_python=True)
def run_coordinate_descent(
    hessian: Array,
    gradient: Array,
    coef: Array,
    group_bounds: Array,
    strengths: Array,
    tolerances: Array,
    linear_terms: Array,
    max_sweeps: int,
) -> bool:
    """Update `coef` and `gradient` in place, and return whether they converged within `max_sweeps`.

    Parameters
    ----------
    hessian : (p, p)
        The quadratic's Hessian. Each group's block must be diagonal.
    gradient, coef : (p,)
        The quadratic's gradient at the current coefficients, and those coefficients.
    group_bounds : (groups + 1,)
        Group g is the coefficients from group_bounds[g] to group_bounds[g + 1].
    strengths, tolerances : (groups,)
        A group has converged when its optimality condition is violated by at most its tolerance.
    linear_terms : (p,)
        Scratch space for the negative gradient at the point where the current group is 0.
    """
    prefer_wide_vectors()
    for _ in range(max_sweeps):
        has_converged = True
        for group in range(strengths.size):
            start, stop = group_bounds[group], group_bounds[group + 1]
            strength = strengths[group]
            coef_squares = 0.0
            linear_squares = 0.0
            for j in range(start, stop):
                linear_terms[j] = hessian[j, j] * coef[j] - gradient[j]
                coef_squares += coef[j] ** 2
                linear_squares += linear_terms[j] ** 2
            coef_norm = math.sqrt(coef_squares)
            linear_norm = math.sqrt(linear_squares)

            if coef_norm:
                violation_squares = 0.0
                for j in range(start, stop):
                    violation_squares += (gradient[j] + strength * coef[j] / coef_norm) ** 2
                violation = math.sqrt(violation_squares)
            else:
                violation = linear_norm - strength
            if not violation > tolerances[group]:
                continue
            has_converged = False

            if not linear_norm > strength:
                new_norm = 0.0
            elif stop == start + 1:
                new_norm = (linear_norm - strength) / hessian[start, start]
            else:
                new_norm = _solve_group_norm(hessian, linear_terms, start, stop, strength)
            for j in range(start, stop):
                new_coef = linear_terms[j] * new_norm / (hessian[j, j] * new_norm + strength) if new_norm else 0.0
                change = new_coef - coef[j]
                coef[j] = new_coef
                hessian_row = hessian[j]
                for k in range(hessian_row.size):
                    gradient[k] += change * hessian_row[k]
        if has_converged:
            return True
    return False
