"""The records through which Python describes a model and a pass to the kernels.

A *program* (the basis) and a *job* (the operation, and the addresses of its data) are int64 buffers that hold sections
of records. Every model and every array layout therefore shares one compiled signature.

A *tile* is a float64 array of shape (slot_count, tile_row_count + PAD). Each *slot* holds one variable for a run of
rows: an input, a feature or an intermediate value. A *dense* term has one slot for each feature. A *local* term has
slots only for the features that are non-zero in a row, and `index`, an int32 array of the tile's shape, holds their
feature numbers within the term.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiler import make_caller
from .internals import WORD, emit_array, get_address, stack_array, unpack_array

# The fixed slots of a tile. ETA, ROW_GRADIENT and ROW_HESSIAN must stay consecutive and last, since a loss of several
# predictors extends them (see `kernels.losses`).
(
    WEIGHT,  # the sample weight
    OFFSET,
    TARGET,
    ROW_INDEX,  # each row's index in the data, if the job shuffles them
    GATHERED,  # the inputs of the rows that a lookup table does not cover
    WORK,  # scratch
    LINK_DERIVATIVE,
    LINK_SECOND_DERIVATIVE,
    ETA,  # the linear predictor η
    ROW_GRADIENT,  # weight·dℓ/dη
    ROW_HESSIAN,  # weight·d²ℓ/dη²
    FIRST_INPUT,  # the model's input columns start here
) = range(12)
AUXILIARY = OFFSET  # an extra input to a loss of several predictors, whose η already includes the offset

LANES = 8  # float64 values in a SIMD vector; also the coefficients in a cell of a lookup table
PAD = 8  # extra rows in a slot, so that slots do not map to the same cache sets
MAX_TILE_ROW_COUNT = 512
STACK_VALUES = 384  # float64 values that `allocate_stack` provides

# An accumulator, the output buffer of a block of rows, starts with a header of one cache line.
HEADER = 8
LOSS, MIN_ROW_HESSIAN, PEARSON_CHI2 = range(3)

DTYPE_CODES = {np.dtype(name): code for code, name in enumerate(("f8", "f4", "i8", "i4", "u1", "?"))}
FLOAT64, FLOAT32, INT64, INT32 = range(4)


class ProgramShape(NamedTuple):
    """Feature counts and slot ranges. Features are ordered dense, local, grouped; slots are ordered local, dense."""

    feature_count: int
    slot_count: int
    scratch_slot: int  # the first of the scratch slots that any formula may use
    first_local_slot: int
    first_dense_slot: int
    dense_count: int
    grouped_count: int  # the features that belong to the levels of one large category
    block_size: int  # grouped features for each level
    input_count: int  # the length of a row that `kernels.row` reads
    wide_group_count: int  # the leading `Group` records, which belong to wide terms


class Step(NamedTuple):
    """One call of a formula."""

    formula: int  # its slot in the table of routines
    source: int  # the tile slot of its input
    slot: int  # the first tile slot of its output
    start: int  # start:stop is its range in the program's parameters
    stop: int


class TermRecord(NamedTuple):
    start: int  # start:stop is its range in the program's steps
    stop: int
    slot: int  # its first slot
    width: int  # its number of slots
    feature: int  # its first feature
    run_length: int  # the length of its runs of consecutive features; 0 if it is dense
    is_wide: int  # whether `kernels.strips` may compute its Gram products
    cell_slot: int  # the first of two slots for its lookup table


class Group(NamedTuple):
    """Up to four slots of a local term whose features are consecutive."""

    first_slot: int
    width: int
    feature: int  # the first feature of its term
    block_offset: int = 0  # for a grouped term: its first index within a level's block
    features_per_level: int = 0  # for a grouped term


class Guard(NamedTuple):
    """The position and the valid values of one input of `kernels.row`."""

    position: int
    start: int  # start:stop holds its sorted levels, then their codes, in the program's parameters
    stop: int
    low: float
    high: float
    missing_value: float  # replaces a NaN, after the levels are looked up; NaN rejects the row
    unseen_value: float  # likewise for an unseen level
    is_missing_indicator: int  # whether the input is 1 for a NaN and otherwise 0


class KernelArguments(NamedTuple):
    """The scalar arguments of a job. Each worker reads only those that it needs."""

    mode: int = 0  # defined by the worker's module
    # The loss.
    loss: int = 0  # a slot in the table of routines
    link: int = 0  # likewise; 0 for the loss's default link
    use_expected_hessian: int = 0
    with_value: int = 0
    with_hessian: int = 1
    predictor_count: int = 1
    derivative_count: int = 0  # the gradient and Hessian entries that a loss of K > 1 predictors writes for each row
    # Matrix-vector products.
    with_offset: int = 1
    with_weight: int = 1
    # Results for each row.
    output: int = 0  # an address
    output_stride: int = 0  # in bytes
    output_dtype: int = 0
    second_output: int = 0  # an address
    # Stochastic gradient descent. Row i of the job is row (i·shuffle_stride + shuffle_offset) mod row_count.
    shuffle_stride: int = 0
    shuffle_offset: int = 0
    row_count: int = 0
    batch_size: int = 0
    is_anchored: int = 0
    factor_row_count: int = 0


class Column(NamedTuple):
    """A strided array that is loaded into a slot."""

    address: int
    stride: int  # in bytes
    dtype: int  # a value of DTYPE_CODES
    slot: int


class Grid(NamedTuple):
    """The cells of a term's lookup table. With no cells, the term's formula is evaluated directly."""

    cell_count: int = 0
    start: int = 0  # the index of its cells in a coefficient vector or an accumulator
    origin: float = 0.0
    density: float = 0.0  # cells for each unit of the input

    @classmethod
    def from_cells(cls, origin: float, width: float, cell_count: int, start: int) -> Grid:
        # Rounded down, so that the end of the last cell is inside the grid.
        return cls(cell_count, start, origin, (1 - 2**-52) / width)


_STRUCTS = {
    record: struct.Struct(
        "".join("d" if field_type is float else "q" for field_type in record.__annotations__.values())
    )
    for record in (ProgramShape, Step, TermRecord, Group, Guard, KernelArguments, Column, Grid)
}


def encode(records: Sequence[Any]) -> bytes:
    return b"".join([_STRUCTS[type(record)].pack(*record) for record in records])


def encode_column(values: np.ndarray, slot: int, first_row: int = 0) -> bytes:
    """Encode the `Column` for `values[first_row:]`. The caller must keep `values` alive while the job runs."""
    stride = values.strides[0]
    return _STRUCTS[Column].pack(get_address(values) + first_row * stride, stride, DTYPE_CODES[values.dtype], slot)


def join_sections(*sections: bytes | bytearray) -> np.ndarray:
    """Build an int64 buffer: the len(sections) + 1 bounds of the sections, in words, and then the sections."""
    end = len(sections) + 1
    bounds = [end]
    for section in sections:
        end += len(section) // 8
        bounds.append(end)
    header = struct.pack(f"{len(bounds)}q", *bounds)
    return np.ndarray(end, np.int64, bytearray().join((header, *sections)))


def build_job(
    arguments: KernelArguments,
    columns: bytes = b"",
    targets: bytes = b"",
    grids: bytes = b"",
    loss_parameters: Sequence[float] = (),
) -> np.ndarray:
    """`columns` are loaded with each tile. `targets` are columns that the worker loads itself, one at a time."""
    parameters = struct.pack(f"{len(loss_parameters)}d", *loss_parameters) if loss_parameters else b""
    return join_sections(_STRUCTS[KernelArguments].pack(*arguments), columns, targets, grids, parameters)


def _make_section_getter(section: int, item_type: Any) -> Any:
    """Make an intrinsic that views one section of a buffer as an array of `item_type`."""
    dtype = np.dtype(list(item_type.__annotations__.items()) if item_type in _STRUCTS else item_type)
    array_type = types.Array(numba.from_dtype(dtype), 1, "C")

    @intrinsic
    def get_section(typing_context: Any, buffer: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            data = unpack_array(context, builder, buffer, values[0]).data
            start, stop = (builder.load(builder.gep(data, [WORD(section + i)])) for i in (0, 1))
            count = builder.udiv(builder.sub(stop, start), WORD(dtype.itemsize // 8))
            return emit_array(context, builder, array_type, builder.gep(data, [start]), [count])

        return array_type(buffer), generate

    return get_section


# The sections of a program.
get_shape = _make_section_getter(0, ProgramShape)
get_steps = _make_section_getter(1, Step)
get_terms = _make_section_getter(2, TermRecord)
get_groups = _make_section_getter(3, Group)
get_guards = _make_section_getter(4, Guard)
get_parameters = _make_section_getter(5, float)
get_positions = _make_section_getter(6, np.int64)
# The sections of a job.
get_arguments = _make_section_getter(0, KernelArguments)
get_columns = _make_section_getter(1, Column)
get_targets = _make_section_getter(2, Column)
get_grids = _make_section_getter(3, Grid)
get_loss_parameters = _make_section_getter(4, float)


@intrinsic
def allocate_stack(typing_context: Any) -> Any:
    """Return the address of STACK_VALUES floats on the stack, where a heap allocation would dominate the time."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return builder.ptrtoint(stack_array(builder, ir.DoubleType(), STACK_VALUES), WORD)

    return types.int64(), generate


def _make_viewer(dimension_count: int, **flags: Any) -> Any:
    @intrinsic
    def view(typing_context: Any, address: Any, count: Any, scalar_type: Any) -> Any:
        array_type = types.Array(scalar_type.instance_type, dimension_count, "C", **flags)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], WORD.as_pointer())
            return emit_array(context, builder, array_type, pointer, [values[1], WORD(1)][:dimension_count])

        return array_type(types.int64, types.int64, scalar_type), generate

    return view


# Both take (address, count, NumPy scalar type). They return an array of shape (count,) and (count, 1).
view = _make_viewer(1, aligned=False)
view_one_row_tile = _make_viewer(2)

Int = types.int64
Buffer = types.int64[::1]
Vector = types.float64[::1]
Matrix = types.float64[:, ::1]
Index = types.int32[:, ::1]

# (parameters, tile, index, source slot, first output slot, scratch slot, row_count)
FORMULA = types.void(Vector, Matrix, Index, Int, Int, Int, Int)
# (job, tile, row_count) -> the sum of the rows' losses, if the job's `with_value` is set
LOSS_FUNCTION = types.float64(Buffer, Matrix, Int)
# (program, job, vectors, tile, index, accumulator, start row, stop row)
WORKER = types.void(Buffer, Buffer, Matrix, Matrix, Index, Vector, Int, Int)

call_formula = make_caller(FORMULA)
call_loss = make_caller(LOSS_FUNCTION)
call_worker = make_caller(WORKER)
