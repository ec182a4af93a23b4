"""Bind a chunk's columns to the inputs of a layout's program, and write out its features."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy import ndarray as Array
lazy from scipy.sparse import csr_array

from ..kernels import design
from ..kernels.runtime import records
from ..kernels.runtime.internals import get_address
from ..kernels.runtime.launch import LaunchConfig, run_worker
from ..sources.chunk import Chunk, RowLocator
from ..sources.schema import Key
from . import costs
from .layout import DesignLayout
from .program import KernelInput
from .terms import INTERCEPT, Term

NO_VECTORS = np.zeros((1, 1))  # for a worker that reads none

_L2_TILE_VALUES = 32_768  # 256 KB, which leaves space in the L2 cache for the data that stream through it
_L1_TILE_VALUES = 6144  # 48 KB: writing a dense matrix transposes the tile, which is faster from the L1 cache
_MAX_TILE_VALUES = 1 << 21  # 16 MB, however many slots there are
_TILE_ROW_MULTIPLE = 32  # so that unrolled vector loops have no remainder

_MAX_SLICE_VALUES = 1 << 16  # the output of the Custom functions for one slice of rows must stay in the cache
_MIN_SLICE_ROW_COUNT = 256  # with fewer, the overhead of calling them dominates


def choose_tile_row_count(slot_count: int, value_count: int = _L2_TILE_VALUES, min_row_count: int = 64) -> int:
    """Return the row count at which a tile with `slot_count` slots in use has about `value_count` values."""
    max_row_count = min(records.MAX_TILE_ROW_COUNT, _MAX_TILE_VALUES // slot_count)
    row_count = min(max(min_row_count, value_count // slot_count), max_row_count)
    return max(records.LANES, row_count - row_count % _TILE_ROW_MULTIPLE)


def _get_input_values(kernel_input: KernelInput, chunk: Chunk) -> Array:
    if kernel_input.atom.is_missing_indicator:
        return chunk.missing_masks.get(kernel_input.key, np.broadcast_to(False, chunk.row_count))
    if kernel_input.atom.is_categorical:
        return kernel_input.atom.encode(chunk)
    return chunk.numeric_columns[kernel_input.key]


def _check_limits(chunk: Chunk, key: Key, low: float, high: float) -> None:
    statistics = chunk.statistics.numeric_columns[key]
    if statistics.low < low or statistics.high > high:
        x = chunk.numeric_columns[key]
        row = int(np.argmax((x < np.float64(low)) | (x > np.float64(high))))  # in float64, even if x is float32
        raise ValueError(
            f"X column {key!r} is {x[row]} at {chunk.locator(row)}, outside the knots, "
            f'which span {low} to {high}, and the spline has extrapolate="error"'
        )


class KernelInputs:
    """The arrays of a chunk that a layout's program loads, validated against its levels and limits.

    `arrays` maps each slot of the tile to its array. The column records contain their addresses, so this object must
    outlive the jobs that use them.
    """

    def __init__(self, layout: DesignLayout, chunk: Chunk) -> None:
        layout.ensure_compiled()
        for key, (low, high) in layout.limits.items():
            _check_limits(chunk, key, low, high)
        self.layout = layout
        self.row_count = chunk.row_count
        self.locator = chunk.locator
        self.arrays = {kernel_input.slot: _get_input_values(kernel_input, chunk) for kernel_input in layout.inputs}
        if chunk.sample_weight is not None:
            self.arrays[records.WEIGHT] = chunk.sample_weight
        if chunk.offset is not None:
            self.arrays[records.OFFSET] = chunk.offset
        self._column_records = b"".join([records.encode_column(values, slot) for slot, values in self.arrays.items()])

    def iter_slices(
        self, tabulated: Collection[int] = (), max_values: int = _MAX_SLICE_VALUES
    ) -> Iterator[tuple[int, int, bytes]]:
        """Yield (first row, row count, column records) for slices of the rows. Each is valid until the next.

        There is one slice, unless Python must evaluate a Custom term whose index is not in `tabulated`. Then the
        features of a slice have about `max_values` values.
        """
        functions = [
            (last_input, factor)
            for term_index, last_input, factor in self.layout.functions
            if term_index not in tabulated
        ]
        if not functions:
            yield 0, self.row_count, self._column_records
            return
        slice_row_count = max(_MIN_SLICE_ROW_COUNT, max_values // sum(factor.feature_count for _, factor in functions))
        for first_row in range(0, self.row_count, slice_row_count):
            row_slice = slice(first_row, first_row + slice_row_count)
            column_records = [records.encode_column(values, slot, first_row) for slot, values in self.arrays.items()]
            live_arrays = []  # keeps the features allocated while the records point to them
            for last_input, factor in functions:
                features = self._evaluate_function(last_input, factor.function, row_slice)
                live_arrays.append(features)
                for slot, column in enumerate(features.T, last_input.slot + 1):
                    column_records.append(records.encode_column(column, slot))
            yield first_row, min(slice_row_count, self.row_count - first_row), b"".join(column_records)

    def _evaluate_function(self, last_input: KernelInput, function: Any, row_slice: slice) -> Array:
        keys = last_input.atom.keys
        first_slot = last_input.slot + 1 - len(keys)
        columns = [self.arrays[slot][row_slice] for slot in range(first_slot, last_input.slot + 1)]
        x = np.column_stack(columns) if len(keys) > 1 else columns[0][:, None]
        features: Array = function(x)
        if not np.isfinite(features).all():
            row = int(np.argmin(np.isfinite(features).all(1)))
            inputs = " and ".join(f"X column {key!r} is {value}" for key, value in zip(keys, x[row], strict=True))
            location = self.locator(row_slice.start + row)
            raise ValueError(f"the function of Custom is not finite where {inputs}, at {location}")
        return features

    def build_dense_matrix(self, out: Array | None = None, *, silent: bool = False) -> Array:
        """Return Φ, of shape (rows, features), with its columns in the user's order.

        `out` must be C-ordered, of float64 or float32. With `silent`, no progress is reported.
        """
        layout = self.layout
        if out is None:
            out = np.empty((self.row_count, layout.feature_count))
        config = LaunchConfig(
            design.write_dense,
            layout.shape.slot_count,
            choose_tile_row_count(layout.shape.slot_count, _L1_TILE_VALUES, _TILE_ROW_MULTIPLE),
            accumulator_size=0,
            nanoseconds=layout.nanoseconds + costs.WRITTEN_VALUE * layout.feature_count,
            silent=silent,
        )
        row_stride = layout.feature_count * out.itemsize
        for first_row, row_count, column_records in self.iter_slices():
            arguments = records.KernelArguments(
                output=get_address(out) + first_row * row_stride,
                output_stride=row_stride,
                output_dtype=records.DTYPE_CODES[out.dtype],
            )
            run_worker(config, layout.program, records.build_job(arguments, column_records), NO_VECTORS, row_count)
        return out

    def build_sparse_matrix(self) -> Any:
        """Return Φ as a CSR array with its columns in the user's order. The indices of a row are not sorted."""
        layout = self.layout
        entries_per_row = layout.entries_per_row
        values = np.empty(self.row_count * entries_per_row)
        column_indices = np.empty(values.size, np.int32)
        config = LaunchConfig(
            design.write_sparse,
            layout.shape.slot_count,
            choose_tile_row_count(layout.shape.slot_count),
            accumulator_size=0,
            nanoseconds=layout.nanoseconds + costs.SPARSE_VALUE * entries_per_row,
        )
        for first_row, row_count, column_records in self.iter_slices():
            first_entry = first_row * entries_per_row
            arguments = records.KernelArguments(
                output=get_address(values[first_entry:]), second_output=get_address(column_indices[first_entry:])
            )
            run_worker(config, layout.program, records.build_job(arguments, column_records), NO_VECTORS, row_count)
        index_dtype = np.int32 if values.size < 2**31 - 1 else np.int64
        row_starts = np.arange(0, values.size + 1, entries_per_row, dtype=index_dtype)
        return csr_array((values, column_indices, row_starts), shape=(self.row_count, layout.feature_count))


def build_grid_chunk(numeric_columns: dict[Key, Array], codes: Mapping[Key, Array], term: Term) -> Chunk:
    """Return a chunk of points that need no validation.

    For each category of `term`, `codes` has indices into its levels; for each missing-value indicator, 0 or 1.
    """
    any_column = next(iter({**numeric_columns, **codes}.values()))
    chunk = Chunk(len(any_column), numeric_columns, locator=RowLocator("a grid over the data's range"))
    for atom in term.atoms:
        key = atom.keys[0]
        if atom.is_categorical:
            chunk.label_columns |= atom.build_labels(codes[key])
        elif atom.is_missing_indicator:
            chunk.missing_masks[key] = codes[key].astype(bool)
    return chunk


def compute_features(layout: DesignLayout, chunk: Chunk) -> Array:
    """Return Φ with its columns in the layout's order, and report no progress."""
    features = KernelInputs(layout, chunk).build_dense_matrix(silent=True)
    return features if layout.is_in_order else features[:, layout.positions]


def compute_features_at(layout: DesignLayout, numeric_columns: dict[Key, Array]) -> Array:
    """Return `compute_features` at these points, for a layout that reads only numeric columns."""
    return compute_features(layout, build_grid_chunk(numeric_columns, {}, INTERCEPT))
