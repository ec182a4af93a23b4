"""A Numba type for the values of one feature in several right sides, which stay in vector registers.

An array of such values is C-ordered with the shape (features, lane_count). The lane count is a constant of the code, so
a kernel has one routine for each of `LANE_COUNTS`, and each is compiled when it is first used.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ..runtime.compiler import Function, Routine, routine
from ..runtime.internals import WORD, unpack_array
from ..runtime.records import LANES
from ..runtime.simd import Emitter

LANE_COUNTS = (1, LANES // 2, LANES)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(ir.DoubleType(), lanes.count))


def specialize(signature: Any, variants: Iterable[Any], **options: Any) -> Callable[[Function], dict[Any, Routine]]:
    """Replace a function that builds a kernel from constants by {variant: routine}. See `routine` for the options.

    A variant is one integer or a tuple of them. The kernel's closure must hold nothing else, since it is part of the
    key of Numba's cache.
    """

    def declare_routines(build_kernel: Function) -> dict[Any, Routine]:
        routines = {}
        for variant in variants:
            constants = variant if isinstance(variant, tuple) else (variant,)
            kernel = build_kernel(*constants)
            kernel.__name__ = kernel.__qualname__ = "_".join([build_kernel.__name__, *map(str, constants)])
            routines[variant] = routine(signature, **options)(kernel)
        return routines

    return declare_routines


def _emit_load(context: Any, builder: Any, array_type: Any, array: Any, index: Any, lane_count: int) -> Any:
    offset = builder.mul(index, WORD(lane_count))
    return Emitter(context, builder).load(unpack_array(context, builder, array_type, array), offset, lane_count)


@intrinsic
def load_scalar(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return array.flat[offset] of a C-ordered array, without Numba's test for a negative index."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_element(_emit_load(context, builder, array, values[0], values[1], 1), WORD(0))

    return array.dtype(array, types.int64), generate


@intrinsic(prefer_literal=True)
def load_lanes(typing_context: Any, array: Any, index: Any, lane_count: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _emit_load(context, builder, array, values[0], values[1], lane_count.literal_value)

    return Lanes(lane_count.literal_value)(array, types.int64, lane_count), generate


@intrinsic(prefer_literal=True)
def make_zero_lanes(typing_context: Any, lane_count: Any) -> Any:
    def generate(*_: Any) -> Any:
        return ir.VectorType(ir.DoubleType(), lane_count.literal_value)(None)

    return Lanes(lane_count.literal_value)(lane_count), generate


def _make_writer(emit_write: Callable[..., None]) -> Any:
    @intrinsic
    def write(typing_context: Any, array: Any, index: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            offset = builder.mul(values[1], WORD(lanes.count))
            emit_write(Emitter(context, builder), unpack_array(context, builder, array, values[0]), offset, values[2])
            return context.get_dummy_value()

        return types.void(array, types.int64, lanes), generate

    return write


def _make_arithmetic(emit_operation: Callable[..., Any]) -> Any:
    @intrinsic
    def compute(typing_context: Any, left: Any, right: Any) -> Any:
        is_scalar = not isinstance(left, Lanes)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            emitter = Emitter(context, builder)
            left_value = emitter.broadcast(values[0], right.count) if is_scalar else values[0]
            return emit_operation(emitter, left_value, values[1])

        return right(types.float64 if is_scalar else left, right), generate

    return compute


# These take (array, index, lanes).
store_lanes = _make_writer(Emitter.store)
accumulate_lanes = _make_writer(Emitter.accumulate)
# These take (a scalar or lanes, lanes).
add = _make_arithmetic(Emitter.add)
multiply = _make_arithmetic(Emitter.multiply)
