"""The operations of conjugate gradients on the crossed features, for every lane at once.

See `categories` for the order of the features and of the blocks.
"""

from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import Function, prefer_wide_vectors, routine
from ..runtime.records import Buffer, Matrix, Vector
from .categories import FIRST_BLOCK_VALUE, FIRST_FEATURE, LEVEL_COUNT, WIDTH, count_categories, get_field
from .lanes import (
    LANE_COUNTS,
    accumulate_lanes,
    add,
    load_lanes,
    load_scalar,
    make_zero_lanes,
    multiply,
    specialize,
    store_lanes,
)

_Strided = types.float64[:, :]
_ReadOnlyStrided = types.Array(types.float64, 2, "A", readonly=True)


@routine(types.void(_ReadOnlyStrided, Buffer, types.boolean[::1], Matrix), from_python=True)
def gather_features(source: Array, features: Array, is_active: Array, out: Array) -> None:
    """Set `out` to source[features], with 0 for the features that are not in `is_active`, and in the spare lanes."""
    for index in range(features.size):
        feature = features[index]
        column_count = source.shape[1] if is_active[feature] else 0
        for lane in range(out.shape[1]):
            out[index, lane] = source[feature, lane] if lane < column_count else 0.0


@routine(types.void(Matrix, Buffer, _Strided), from_python=True)
def scatter_features(source: Array, features: Array, out: Array) -> None:
    """Set out[features] to the leading lanes of `source`."""
    for index in range(features.size):
        feature = features[index]
        for lane in range(out.shape[1]):
            out[feature, lane] = source[index, lane]


@specialize(types.void(Vector, Matrix, Vector, Matrix), LANE_COUNTS, from_python=True)
def combine_vectors(lane_count: int) -> Function:
    """Set y to x_scales·x + y_scales·y, with a scale for each lane."""

    def run(x_scales: Array, x: Array, y_scales: Array, y: Array) -> None:
        prefer_wide_vectors()
        x_scale, y_scale = load_lanes(x_scales, 0, lane_count), load_lanes(y_scales, 0, lane_count)
        for feature in range(len(y)):
            scaled_x = multiply(x_scale, load_lanes(x, feature, lane_count))
            store_lanes(y, feature, add(scaled_x, multiply(y_scale, load_lanes(y, feature, lane_count))))

    return run


@specialize(types.void(Matrix, Matrix, Vector), LANE_COUNTS, from_python=True)
def add_dot_products(lane_count: int) -> Function:
    """Add xᵀ·y to `sums`, for each lane."""

    def run(x: Array, y: Array, sums: Array) -> None:
        prefer_wide_vectors()
        total = make_zero_lanes(lane_count)
        for feature in range(len(x)):
            total = add(total, multiply(load_lanes(x, feature, lane_count), load_lanes(y, feature, lane_count)))
        accumulate_lanes(sums, 0, total)

    return run


@specialize(types.void(Buffer, Vector, Vector, Matrix, types.float64[:, :, ::1], Matrix), LANE_COUNTS, from_python=True)
def complete_product(lane_count: int) -> Function:
    """Add the other parts' outputs and blocks·x to q = outputs[0]. `norms` receives xᵀ·q and xᵀ·diag(diagonal)·x."""

    def run(table: Array, blocks: Array, diagonal: Array, x: Array, outputs: Array, norms: Array) -> None:
        prefer_wide_vectors()
        for part in range(1, len(outputs)):
            for feature in range(len(x)):
                accumulate_lanes(outputs, feature, load_lanes(outputs, part * len(x) + feature, lane_count))
        curvature = diagonal_norm = make_zero_lanes(lane_count)
        for category in range(1, count_categories(table)):
            width = get_field(table, category, WIDTH)
            first = get_field(table, category, FIRST_FEATURE)
            block_value = get_field(table, category, FIRST_BLOCK_VALUE)
            level_start = first
            for feature in range(first, first + width * get_field(table, category, LEVEL_COUNT)):
                if feature == level_start + width:
                    level_start = feature
                value = load_lanes(x, feature, lane_count)
                total = load_lanes(outputs, feature, lane_count)
                if width == 1:
                    total = add(total, multiply(load_scalar(blocks, block_value), value))
                else:
                    for k in range(width):
                        entry = load_scalar(blocks, block_value + k)
                        total = add(total, multiply(entry, load_lanes(x, level_start + k, lane_count)))
                block_value += width
                store_lanes(outputs, feature, total)
                curvature = add(curvature, multiply(value, total))
                diagonal_norm = add(diagonal_norm, multiply(multiply(load_scalar(diagonal, feature), value), value))
        store_lanes(norms, 0, curvature)
        store_lanes(norms, 1, diagonal_norm)

    return run


@specialize(types.void(Buffer, Vector, Matrix, Matrix), LANE_COUNTS, from_python=True)
def sum_over_levels(lane_count: int) -> Function:
    """Set `sums` to Zᵀ·x. Z has a column for each column of each category: `mask` on its features, and 0 elsewhere."""

    def run(table: Array, mask: Array, x: Array, sums: Array) -> None:
        prefer_wide_vectors()
        column = 0
        for category in range(1, count_categories(table)):
            width = get_field(table, category, WIDTH)
            first = get_field(table, category, FIRST_FEATURE)
            for j in range(width):
                total = make_zero_lanes(lane_count)
                for level in range(get_field(table, category, LEVEL_COUNT)):
                    feature = first + level * width + j
                    total = add(total, multiply(load_scalar(mask, feature), load_lanes(x, feature, lane_count)))
                store_lanes(sums, column, total)
                column += 1

    return run


@specialize(types.void(Buffer, Vector, Vector, Matrix, Matrix, Matrix, Vector), LANE_COUNTS, from_python=True)
def apply_two_level_preconditioner(lane_count: int) -> Function:
    """Set `out` to blocks·x + Z·coarse, with the Z of `sum_over_levels`, and `norms` to xᵀ·out."""

    def run(table: Array, blocks: Array, mask: Array, coarse: Array, x: Array, out: Array, norms: Array) -> None:
        prefer_wide_vectors()
        norm = make_zero_lanes(lane_count)
        first_column = 0
        for category in range(1, count_categories(table)):
            width = get_field(table, category, WIDTH)
            first = get_field(table, category, FIRST_FEATURE)
            block_value = get_field(table, category, FIRST_BLOCK_VALUE)
            level_start = first
            for feature in range(first, first + width * get_field(table, category, LEVEL_COUNT)):
                if feature == level_start + width:
                    level_start = feature
                value = load_lanes(x, feature, lane_count)
                shift = load_lanes(coarse, first_column + feature - level_start, lane_count)
                total = multiply(load_scalar(mask, feature), shift)
                if width == 1:
                    total = add(total, multiply(load_scalar(blocks, block_value), value))
                else:
                    for k in range(width):
                        entry = load_scalar(blocks, block_value + k)
                        total = add(total, multiply(entry, load_lanes(x, level_start + k, lane_count)))
                block_value += width
                store_lanes(out, feature, total)
                norm = add(norm, multiply(value, total))
            first_column += width
        store_lanes(norms, 0, norm)

    return run
