"""The few operations that LLVM does not vectorise by itself, as portable vector instructions.

Each operation takes one tuple of arguments. Offsets count elements from the start of a C-ordered array, whatever its
dimensions, and a stride is the offset from one slot of a tile, or one row of a matrix, to the next.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .internals import WORD, emit_bounds_check, get_cpu_features, stack_slot, strided_loop, unpack_array, unpack_tuple
from .records import LANES

BLOCK_HEIGHT = 6  # of the block of a Gram matrix that `add_dot_products` keeps in registers
BLOCK_WIDTH = 4
_LANE_INDEX = ir.IntType(32)
_UNIT_STRIDE = WORD(1)


class Emitter:
    """Emits LLVM vector instructions. Its arguments and results are LLVM values, apart from counts of type int."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder

    def get_pointer(self, array: Any, offset: Any, lane_count: int) -> Any:
        for checked_offset in (offset, self.advance(offset, lane_count - 1)):
            emit_bounds_check(self.context, self.builder, checked_offset, array.nitems)
        vector_type = ir.VectorType(array.data.type.pointee, lane_count)
        return self.builder.bitcast(self.builder.gep(array.data, [offset]), vector_type.as_pointer())

    def advance(self, offset: Any, count: int, stride: Any = _UNIT_STRIDE) -> Any:
        """Return offset + count·stride."""
        return self.builder.add(offset, self.builder.mul(WORD(count), stride))

    def load(self, array: Any, offset: Any, lane_count: int = LANES) -> Any:
        return self.builder.load(self.get_pointer(array, offset, lane_count), align=1)

    def store(self, array: Any, offset: Any, vector: Any) -> None:
        self.builder.store(vector, self.get_pointer(array, offset, vector.type.count), align=1)

    def accumulate(self, array: Any, offset: Any, vector: Any) -> None:
        self.store(array, offset, self.add(self.load(array, offset, vector.type.count), vector))

    def load_integer(self, array: Any, offset: Any) -> Any:
        value = self.builder.extract_element(self.load(array, offset, 1), _LANE_INDEX(0))
        return self.builder.sext(value, WORD)

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, b, flags=["contract"])

    def multiply(self, a: Any, b: Any) -> Any:
        return self.builder.fmul(a, b, flags=["contract"])

    def shuffle(self, a: Any, b: Any, lanes: Sequence[int]) -> Any:
        """Return these lanes of the concatenation of a and b."""
        return self.builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_LANE_INDEX, len(lanes)), list(lanes)))

    def broadcast(self, scalar: Any, lane_count: int) -> Any:
        one_lane = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _LANE_INDEX(0))
        return self.shuffle(one_lane, one_lane, [0] * lane_count)

    def _interleave_runs(self, a: Any, b: Any, run_length: int) -> tuple[Any, Any]:
        """Swap the odd runs of `run_length` lanes in a with the even runs in b."""
        lane_count = a.type.count
        lanes = [i + (lane_count - run_length if i & run_length else 0) for i in range(lane_count)]
        return self.shuffle(a, b, lanes), self.shuffle(a, b, [i + run_length for i in lanes])

    def transpose(self, vectors: Sequence[Any]) -> list[Any]:
        """Transpose each square block of the matrix whose rows are these 4 or 8 vectors."""
        result = list(vectors)
        run_length = 1
        while run_length < len(result):
            for i in range(len(result)):
                if not i & run_length:
                    partner = i + run_length
                    result[i], result[partner] = self._interleave_runs(result[i], result[partner], run_length)
            run_length *= 2
        return result

    def sum_each(self, vectors: Sequence[Any]) -> Any:
        """Return the sum of each of four vectors, as one vector."""
        first_pair = self.add(*self._interleave_runs(vectors[0], vectors[1], 1))
        second_pair = self.add(*self._interleave_runs(vectors[2], vectors[3], 1))
        total = self.add(*self._interleave_runs(first_pair, second_pair, 2))
        if total.type.count == 4:
            return total
        return self.add(self.shuffle(total, total, range(4)), self.shuffle(total, total, range(4, 8)))


def make_operation(emit_body: Callable[..., None]) -> Any:
    """Return an intrinsic that takes one tuple of arguments and emits `emit_body(emitter, *arguments)`."""

    @intrinsic
    def emit(typing_context: Any, argument_types: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            def unwrap(numba_type: Any, value: Any) -> Any:
                if isinstance(numba_type, types.Array):
                    return unpack_array(context, builder, numba_type, value)
                if isinstance(numba_type, types.Integer):
                    return context.cast(builder, value, numba_type, types.int64)
                return value

            arguments = map(unwrap, argument_types, unpack_tuple(builder, values[0]), strict=True)
            emit_body(Emitter(context, builder), *arguments)
            return context.get_dummy_value()

        return types.void(argument_types), generate

    return emit


def _make_add_scaled(lane_count: int) -> Any:
    """Make the operation out[out_offset + k] += scale·source[source_offset + k], for k < lane_count."""

    def emit_body(e: Emitter, out: Any, out_offset: Any, scale: Any, source: Any, source_offset: Any) -> None:
        scaled = e.multiply(e.broadcast(scale, lane_count), e.load(source, source_offset, lane_count))
        e.accumulate(out, out_offset, scaled)

    return make_operation(emit_body)


def _make_copy_transposed(size: int) -> Any:
    """Make the operation that copies the transpose of a size × size block, rounded to the dtype of `out`."""

    def emit_body(
        e: Emitter, out: Any, out_offset: Any, out_stride: Any, source: Any, source_offset: Any, source_stride: Any
    ) -> None:
        vectors = [e.load(source, e.advance(source_offset, k, source_stride), size) for k in range(size)]
        for k, vector in enumerate(e.transpose(vectors)):
            rounded = e.builder.fptrunc(vector, ir.VectorType(out.data.type.pointee, size))
            e.store(out, e.advance(out_offset, k, out_stride), rounded)

    return make_operation(emit_body)


def _make_interleave(slot_count: int) -> Any:
    """Make the operation that copies eight rows of `slot_count` slots of a tile to `out`, in row-major order."""
    half_count = slot_count // 2

    def emit_body(e: Emitter, out: Any, out_offset: Any, tile: Any, tile_offset: Any, tile_stride: Any) -> None:
        vectors = [e.load(tile, e.advance(tile_offset, k, tile_stride)) for k in range(slot_count)]
        for _ in range(half_count):
            vectors = [
                e.shuffle(a, b, [first_lane + i // 2 + LANES * (i % 2) for i in range(LANES)])
                for a, b in zip(vectors[:half_count], vectors[half_count:], strict=True)
                for first_lane in (0, LANES // 2)
            ]
        for k, vector in enumerate(vectors):
            e.store(out, e.advance(out_offset, k * LANES), vector)

    return make_operation(emit_body)


add_scaled_4 = _make_add_scaled(4)
add_scaled_8 = _make_add_scaled(8)
copy_transposed_4 = _make_copy_transposed(4)
copy_transposed_8 = _make_copy_transposed(8)
interleave_2 = _make_interleave(2)
interleave_4 = _make_interleave(4)


@make_operation
def add_outer_4(
    e: Emitter,
    out: Any,
    out_offset: Any,
    out_stride: Any,
    scale: Any,
    tile: Any,
    tile_offset: Any,
    tile_stride: Any,
    right: Any,
    right_offset: Any,
) -> None:
    """Add scale·a·bᵀ to a 4 × 4 block: a is one row of four slots of the tile, and b is four values of `right`."""
    scaled_right = e.multiply(e.broadcast(scale, 4), e.load(right, right_offset, 4))
    for k in range(4):
        left = e.load(tile, e.advance(tile_offset, k, tile_stride), 1)
        block_row = e.advance(out_offset, k, out_stride)
        e.accumulate(out, block_row, e.multiply(e.shuffle(left, left, [0] * 4), scaled_right))


@make_operation
def add_product_8(e: Emitter, out: Any, out_offset: Any, a: Any, a_offset: Any, b: Any, b_offset: Any) -> None:
    """Add the elementwise product of eight values of a and of b."""
    e.accumulate(out, out_offset, e.multiply(e.load(a, a_offset), e.load(b, b_offset)))


@make_operation
def subtract_runs_8(
    e: Emitter, out: Any, out_offset: Any, out_stride: Any, x: Any, table: Any, start: Any, indices: Any, row: Any
) -> None:
    """For eight rows i and k < 8, set slot k to x[i] − table[start + indices[i] + k].

    Loading eight runs and transposing them is faster than eight gathers.
    """
    runs = [e.load(table, e.builder.add(start, e.load_integer(indices, e.advance(row, k)))) for k in range(LANES)]
    x_vector = e.load(x, row)
    for k, vector in enumerate(e.transpose(runs)):
        e.store(out, e.advance(out_offset, k, out_stride), e.builder.fsub(x_vector, vector))


@make_operation
def copy_runs_8(
    e: Emitter, out: Any, out_offset: Any, out_stride: Any, table: Any, start: Any, indices: Any, row: Any
) -> None:
    """For eight rows i and k < 8, set slot k to table[start + 8·indices[i] + k]."""
    runs = [e.load(table, e.advance(start, LANES, e.load_integer(indices, e.advance(row, k)))) for k in range(LANES)]
    for k, vector in enumerate(e.transpose(runs)):
        e.store(out, e.advance(out_offset, k, out_stride), vector)


@make_operation
def add_quad_products(
    e: Emitter, out: Any, coef: Any, features: Any, tile: Any, tile_offset: Any, tile_stride: Any, row: Any
) -> None:
    """For eight rows i, add Σₖ coef[features[i] + k]·(slot k at row i) to out[i], over four slots."""
    quads = [e.load(coef, e.load_integer(features, e.advance(row, k)), 4) for k in range(LANES)]
    total = e.load(out, row)
    quad_pairs = [e.shuffle(quads[k], quads[k + 4], range(LANES)) for k in range(4)]
    for k, row_coef in enumerate(e.transpose(quad_pairs)):
        values = e.load(tile, e.advance(e.builder.add(tile_offset, row), k, tile_stride))
        total = e.add(total, e.multiply(row_coef, values))
    e.store(out, row, total)


@make_operation
def scatter_quads(
    e: Emitter, out: Any, factor: Any, features: Any, tile: Any, tile_offset: Any, tile_stride: Any, row: Any
) -> None:
    """For eight rows i and k < 4, add factor[i]·(slot k at row i) to out[4·features[i] + k].

    This is the transpose of `add_quad_products`. With four entries for each feature, no two stores overlap in part.
    """
    products = [
        e.multiply(e.load(factor, row), e.load(tile, e.advance(e.builder.add(tile_offset, row), k, tile_stride)))
        for k in range(4)
    ]
    for k, quad_pair in enumerate(e.transpose(products)):
        for first_lane in (0, 4):
            out_offset = e.builder.mul(e.load_integer(features, e.advance(row, k + first_lane)), WORD(4))
            e.accumulate(out, out_offset, e.shuffle(quad_pair, quad_pair, range(first_lane, first_lane + 4)))


@make_operation
def add_polynomials(e: Emitter, out: Any, table: Any, cell_offsets: Any, u: Any, row: Any) -> None:
    """For eight rows i, add Σₖ table[cell_offsets[i] + k]·u[i]ᵏ to out[i], by Horner's rule."""
    polynomials = [e.load(table, e.load_integer(cell_offsets, e.advance(row, k))) for k in range(LANES)]
    coefficients = e.transpose(polynomials)
    u_vector = e.load(u, row)
    total = coefficients.pop()
    for coefficient in reversed(coefficients):
        total = e.add(e.multiply(total, u_vector), coefficient)
    e.accumulate(out, row, total)


@make_operation
def add_moments(e: Emitter, moments: Any, factor: Any, cell_offsets: Any, u: Any, row: Any) -> None:
    """For eight rows i and k < 8, add factor[i]·u[i]ᵏ to moments[cell_offsets[i] + k]."""
    builder = e.builder
    u_vector = e.load(u, row)
    powers = [e.load(factor, row)]
    for _ in range(LANES - 1):
        powers.append(e.multiply(powers[-1], u_vector))
    row_moments = e.transpose(powers)
    offsets = e.load(cell_offsets, row)
    equals_first = builder.icmp_signed("==", offsets, e.shuffle(offsets, offsets, [0] * LANES))
    mask_type = ir.IntType(LANES)
    is_one_cell = builder.icmp_signed("==", builder.bitcast(equals_first, mask_type), mask_type(-1))
    # Sorted rows fall in one cell, where each store would wait for the previous one, so they are summed first.
    with builder.if_else(is_one_cell) as (one_cell, several_cells):
        with one_cell:
            partial_sums = row_moments
            while len(partial_sums) > 1:
                partial_sums = list(map(e.add, partial_sums[::2], partial_sums[1::2], strict=True))
            e.accumulate(moments, e.load_integer(cell_offsets, row), partial_sums[0])
        with several_cells:
            for k, vector in enumerate(row_moments):
                e.accumulate(moments, e.load_integer(cell_offsets, e.advance(row, k)), vector)


@make_operation
def add_dot_products(
    e: Emitter,
    out: Any,
    out_offset: Any,
    out_stride: Any,
    tile: Any,
    left_offset: Any,
    right_offset: Any,
    tile_stride: Any,
    row_count: Any,
) -> None:
    """Add the dot products of six slots at `left_offset` with four at `right_offset`, over a multiple of 8 rows."""
    # The sums must stay in registers: AVX-512 has 32 of 8 lanes, other instruction sets 16 of 4.
    has_avx512 = "+avx512f" in get_cpu_features()
    lane_count = 8 if has_avx512 else 4
    height = BLOCK_HEIGHT if has_avx512 else BLOCK_HEIGHT // 2
    builder = e.builder
    zero = ir.VectorType(ir.DoubleType(), lane_count)(None)

    def load_slot(offset: Any, row: Any, slot: int) -> Any:
        return e.load(tile, e.advance(builder.add(offset, row), slot, tile_stride), lane_count)

    for top in range(0, BLOCK_HEIGHT, height):
        sums = [[stack_slot(builder, zero) for _ in range(BLOCK_WIDTH)] for _ in range(height)]
        with strided_loop(builder, WORD(0), row_count, WORD(lane_count)) as (row, _):
            left = [load_slot(left_offset, row, top + i) for i in range(height)]
            for j in range(BLOCK_WIDTH):
                right = load_slot(right_offset, row, j)
                for i in range(height):
                    builder.store(e.add(builder.load(sums[i][j]), e.multiply(left[i], right)), sums[i][j])
        for i in range(height):
            block_row = e.advance(out_offset, top + i, out_stride)
            e.accumulate(out, block_row, e.sum_each([builder.load(pointer) for pointer in sums[i]]))
