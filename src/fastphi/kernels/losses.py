"""The protocol of compiled losses, the chain rule for links, and the squared loss. Other losses are in `families`.

A loss of K ≥ 1 linear predictors is a `@routine(LOSS_FUNCTION)`. For each row it reads y, the weight w and η from the
tile, and writes the derivatives of w·ℓ(y, η). It returns Σ w·ℓ, or may return 0 unless the job has `with_value`.

    TARGET, WEIGHT                 y and w
    AUXILIARY                      `Loss.get_auxiliary`, or 0 (K > 1 only)
    ETA + k                        ηₖ, offset included
    get_gradient_slot(K, k)        w·∂ℓ/∂ηₖ; ROW_GRADIENT if K = 1
    get_hessian_slot(K, j, k)      w·∂²ℓ/∂ηⱼ∂ηₖ for k ≤ j; ROW_HESSIAN if K = 1
    WORK, get_scratch_slot(...)    scratch (the latter for K > 1 only)

If K > 1, the Hessian's slots exist only if the job has `with_hessian`. They start as zeros, so a loss need not write an
entry that is always 0. A loss with `Loss.list_hessian_entries` has slots for only those entries, in that order.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.extending import register_jitable
from numpy import ndarray as Array

from .links import call_conversion
from .runtime.compiler import Routine, inlined, inlined_sum, prefer_wide_vectors, routine
from .runtime.records import (
    ETA,
    LINK_DERIVATIVE,
    LINK_SECOND_DERIVATIVE,
    LOSS_FUNCTION,
    ROW_GRADIENT,
    ROW_HESSIAN,
    TARGET,
    WEIGHT,
    WORK,
    KernelArguments,
    call_loss,
    get_arguments,
)

EXTRA_SCRATCH_SLOT_COUNT = 8  # a loss of K > 1 predictors has K + 8 scratch slots


@register_jitable
def count_pairs(predictor_count: int) -> int:
    """Count the entries in the lower triangle of a row's Hessian."""
    return predictor_count * (predictor_count + 1) // 2


@inlined
def get_gradient_slot(predictor_count: int, k: int) -> int:
    return ETA + predictor_count + k


@inlined
def get_hessian_slot(predictor_count: int, j: int, k: int) -> int:
    return ETA + 2 * predictor_count + j * (j + 1) // 2 + k


@inlined
def get_scratch_slot(tile: Array, number: int) -> int:
    return len(tile) - 1 - number


@inlined
def get_loss_slots(tile: Array) -> tuple[Array, ...]:
    """Return (y, η, weight, gradient, Hessian, scratch) for a loss of one predictor."""
    return tile[TARGET], tile[ETA], tile[WEIGHT], tile[ROW_GRADIENT], tile[ROW_HESSIAN], tile[WORK]


@inlined_sum
def dot(a: Array, b: Array, length: int) -> float:
    total = 0.0
    for i in range(length):
        total += a[i] * b[i]
    return total


@routine(LOSS_FUNCTION)
def compute_squared_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = (η − y)²/2."""
    prefer_wide_vectors()
    y, eta, weight, gradient, hessian, residuals = get_loss_slots(tile)
    for i in range(row_count):
        residual = eta[i] - y[i]
        row_weight = weight[i]
        residuals[i] = residual
        gradient[i] = row_weight * residual
        hessian[i] = row_weight
    return 0.5 * dot(gradient, residuals, row_count)


@routine(LOSS_FUNCTION)
def evaluate_linked_loss(job: Array, tile: Array, row_count: int) -> float:
    """Evaluate the job's loss under the job's link. The result is infinite if some row has no valid mean.

    With t(η) the predictor of the loss's default link, dℓ/dη = ℓ'·t' and d²ℓ/dη² = ℓ''·t'² + ℓ'·t''. The expected
    Hessian omits the last term, since E[ℓ'] = 0.
    """
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    if not arguments.link:
        return float(call_loss(arguments.loss, (job, tile, row_count)))
    call_conversion(arguments.link, (tile, row_count))
    value: float = call_loss(arguments.loss, (job, tile, row_count))
    gradient, hessian = tile[ROW_GRADIENT], tile[ROW_HESSIAN]
    derivative, second_derivative = tile[LINK_DERIVATIVE], tile[LINK_SECOND_DERIVATIVE]
    use_expected_hessian = arguments.use_expected_hessian
    invalid_count = 0
    for i in range(row_count):
        link_term = 0.0 if use_expected_hessian else gradient[i] * second_derivative[i]
        hessian[i] = hessian[i] * derivative[i] * derivative[i] + link_term
        gradient[i] *= derivative[i]
        invalid_count += math.isnan(derivative[i])
    return math.inf if invalid_count else value


EVALUATE_LINKED_LOSS = evaluate_linked_loss.slot


class Loss(NamedTuple):
    """A loss with its parameters and link: the part of a family that a pass uses."""

    kernel: Routine | None  # None if `function` is given
    parameters: tuple[float, ...] = ()  # the kernel reads them with `get_loss_parameters`
    link: Routine | None = None  # maps η to the predictor of the kernel's default link; K = 1 only
    use_expected_hessian: bool = False
    has_unit_hessian: bool = False  # whether d²ℓ/dη² is exactly 1, so that the Gram kernel need not scale the rows
    is_shift_invariant: bool = False  # whether ℓ is unchanged by adding one constant to all K > 1 predictors
    get_target: Callable[[Any], Array] | None = None  # from a chunk to y; by default the chunk's own target
    get_auxiliary: Callable[[Any], Array] | None = None  # from a chunk to the AUXILIARY slot
    # A loss in NumPy: (y, η (K, n), use_expected_hessian) -> unweighted (ℓ (n,), gradient (K, n), Hessian (pairs, n)).
    function: Callable[[Array, Array, bool], tuple[Array, Array, Array]] | None = None
    # For a sparse row Hessian: from K to the sorted packed indices j(j + 1)/2 + k of the entries that can be nonzero.
    # They must include every entry between the predictors on the first layout.
    list_hessian_entries: Callable[[int], Array] | None = None

    def build_arguments(self, mode: int, with_value: bool = True, **fields: int) -> KernelArguments:
        """Compile the loss if necessary, and return a job's arguments with these other fields."""
        assert self.kernel is not None
        link = 0 if self.link is None else self.link.ensure_compiled()
        kernel = self.kernel.ensure_compiled()
        return KernelArguments(mode, kernel, link, self.use_expected_hessian, with_value, **fields)

    def select_target(self, chunk: Any, output: int) -> Array:
        target: Array = chunk.targets[output] if self.get_target is None else self.get_target(chunk)
        return target


SQUARED_LOSS = Loss(compute_squared_loss, has_unit_hessian=True)
