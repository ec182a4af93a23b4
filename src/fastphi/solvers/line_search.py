"""Backtracking line search with Armijo's condition (Nocedal and Wright 2006, Numerical Optimization, section 3.1)."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from .state import SolverState


class Backtracking(NamedTuple):
    min_decrease_fraction: float  # Armijo's constant: the fraction of the predicted decrease that a step must achieve
    step_sizes: tuple[float, ...]  # in the order of trial


# Three halvings, and then factors of 8, since a step that fails that often has usually overflowed the loss.
SMOOTH_BACKTRACKING = Backtracking(1e-4, (1.0, 0.5, 0.25, *(0.125**power for power in range(1, 46))))
# Newton's step gains half of the predicted decrease. One that gains under a tenth has overshot onto a plateau, such as
# a huge σ, from which a quasi-Newton method takes hundreds of steps to return.
PROXIMAL_BACKTRACKING = Backtracking(0.1, tuple(0.5 ** (attempt**1.3) for attempt in range(60)))


def backtrack(
    state: SolverState,
    direction: Array,
    predicted_change: float | None = None,
    backtracking: Backtracking = SMOOTH_BACKTRACKING,
) -> float:
    """Accept the first step size t with value(coef + t·direction) ≤ value + c·t·predicted_change, up to rounding.

    c is `backtracking.min_decrease_fraction`, and `predicted_change` defaults to the directional derivative. Each trial
    takes one pass. Return t, or 0 if no step is accepted.
    """
    if predicted_change is None:
        predicted_change = float(direction @ state.gradient)
    for step_size in backtracking.step_sizes:
        coef = state.coef + step_size * direction
        value, gradient = state.evaluate(coef)
        required_change = backtracking.min_decrease_fraction * step_size * predicted_change
        if value <= state.value + required_change + state.value_roundoff and np.isfinite(gradient).all():
            state.accept(coef, value, gradient)
            return step_size
    return 0.0
