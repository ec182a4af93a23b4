"""Maximise a profile likelihood over one parameter, with one pass over the rows for each iteration."""

from collections.abc import Callable, Sequence

import numpy as np

from .base import Family, ProfileLikelihoodInputs

_STENCIL_WIDTH = 3e-4  # of the central differences; about ε^¼, the optimum for a second derivative
# Stop after a step below this fraction of `max_step`. Newton's method squares the error, and the coefficients are
# refitted afterwards.
_FINAL_STEP_FRACTION = 5e-3
_CONVERGED_CHANGE = 3e-7  # the parameter has converged if it changes by less than this times √observation_count
_MAX_ITERATIONS = 40


def maximize_profile_likelihood[F: Family](
    build_family: Callable[[float], F],
    start: float,
    bounds: Sequence[float],
    inputs: ProfileLikelihoodInputs,
    max_step: float = 2.0,
) -> tuple[F, bool]:
    """Return the family at the maximum over x within `bounds`, and whether `start` was already at that maximum.

    The method is Newton's on central differences, safeguarded by bisection of a bracket.
    """
    x = start
    low, high = bounds
    for _ in range(_MAX_ITERATIONS):
        center = min(max(x, low + _STENCIL_WIDTH), high - _STENCIL_WIDTH)
        families = [build_family(center + shift * _STENCIL_WIDTH) for shift in (-1, 0, 1)]
        left_value, center_value, right_value = (
            -family.compute_fitted_log_likelihood(loss, statistics, inputs.weight_summary)
            for family, (loss, statistics) in zip(families, inputs.evaluate_families(families), strict=True)
        )
        if not np.isfinite(left_value + center_value + right_value):  # a perfect fit
            break
        derivative = (right_value - left_value) / (2 * _STENCIL_WIDTH)
        second_derivative = (left_value - 2 * center_value + right_value) / _STENCIL_WIDTH**2
        if derivative < 0:
            low = center - _STENCIL_WIDTH
        else:
            high = center + _STENCIL_WIDTH

        previous_x = x
        curvature = max(second_derivative, abs(derivative) / max_step, 1e-300)  # positive, and limits the step
        x = center - derivative / curvature
        if not low < x < high:
            bracket_end = low if x <= low else high
            x = bracket_end if bracket_end in bounds else (center + bracket_end) / 2
        if abs(x - previous_x) < _FINAL_STEP_FRACTION * max_step:
            break
    return build_family(x), abs(x - start) < _CONVERGED_CHANGE * inputs.weight_summary.observation_count**0.5
