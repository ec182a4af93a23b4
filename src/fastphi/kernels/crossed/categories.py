"""How the kernels read the rows of several large categories.

A *category table* is an int64 buffer with `FIELD_COUNT` fields for each category. Category 0 is the eliminated one, and
the others are crossed. The rows of each eliminated level are consecutive: *run* k is the rows from run_bounds[k] to
run_bounds[k + 1], and has the level run_levels[k].

The eliminated and the crossed features are in separate vectors. Feature j of a level has the index
first_feature + level·width + j. Blocks are in the same order, each C-ordered, and start at first_block_value.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import ndarray as Array

from ..runtime.compiler import inlined
from ..runtime.internals import WORD, emit_array, unpack_array
from ..runtime.simd import Emitter
from .lanes import load_scalar

FIELD_COUNT = 8
LEVEL_COUNT, WIDTH, FIRST_FEATURE, FIRST_BLOCK_VALUE = range(4)
# Each of these is two fields, for `view_array`.
LEVELS = 4  # (rows,) int32; empty for the eliminated category
VALUES = 6  # (rows, width) float64; empty if every value is 1

Codes = types.int32[::1]


@intrinsic
def view_array(typing_context: Any, buffer: Any, offset: Any, scalar_type: Any) -> Any:
    """Return the flat array whose address and size are buffer[offset] and buffer[offset + 1]."""
    array_type = types.Array(scalar_type.instance_type, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        emitter = Emitter(context, builder)
        words = unpack_array(context, builder, buffer, values[0])
        address, size = (emitter.load_integer(words, emitter.advance(values[1], k)) for k in range(2))
        return emit_array(context, builder, array_type, builder.inttoptr(address, WORD.as_pointer()), [size])

    return array_type(buffer, types.int64, scalar_type), generate


@inlined
def count_categories(table: Array) -> int:
    return table.size // FIELD_COUNT


@inlined
def get_field(table: Array, category: int, field: int) -> int:
    return load_scalar(table, category * FIELD_COUNT + field)


@inlined
def get_first_feature(table: Array, category: int, row: int) -> int:
    """Return the index of the first feature of a row's level in a crossed category."""
    level = load_scalar(view_array(table, category * FIELD_COUNT + LEVELS, np.int32), row)
    return get_field(table, category, FIRST_FEATURE) + level * get_field(table, category, WIDTH)


@inlined
def get_value(table: Array, category: int, row: int, column: int) -> float:
    values = view_array(table, category * FIELD_COUNT + VALUES, np.float64)
    return load_scalar(values, row * get_field(table, category, WIDTH) + column) if values.size else 1.0
