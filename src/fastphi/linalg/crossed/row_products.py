"""Run the passes of `kernels.crossed.row_products`, on batches of columns."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed import row_products, vectors
from ...kernels.crossed.lanes import LANE_COUNTS
from ...kernels.runtime.internals import get_address
from ...kernels.runtime.launch import LaunchConfig, allocate_aligned, run_worker
from .rows import SortedRows

# A pass is divided into parts for the threads. Each part clears and adds a separate crossed output, and these two
# minima keep that to a few percent of its time.
_MIN_PART_ROWS_PER_FEATURE = 12
_MIN_PART_ROW_COUNT = 50_000
_MAX_PART_COUNT = 16
# The time for one value of a row, or for one feature, is the first of these plus the second for each lane.
_VALUE_NANOSECONDS = 1.5
_LANE_NANOSECONDS = 0.4
_NO_VECTORS = np.zeros((0, 0))


def iter_batches(column_count: int) -> Iterator[tuple[slice, int]]:
    """Yield each batch's columns and its lane count."""
    for start in range(0, column_count, LANE_COUNTS[-1]):
        stop = min(start + LANE_COUNTS[-1], column_count)
        yield slice(start, stop), next(count for count in LANE_COUNTS if count >= stop - start)


def gather_lanes(source: Array, features: Array, is_active: Array, lane_count: int) -> Array:
    """Return source[features], padded with zeros to `lane_count` columns, and 0 for the inactive features."""
    lanes = allocate_aligned((len(features), lane_count))
    vectors.gather_features(source, features, is_active, lanes)
    return lanes


def flatten_blocks(category_blocks: Sequence[Array]) -> Array:
    """Return blocks of the shapes (width, width, level_count) as one vector, in the kernels' order."""
    return np.concatenate([blocks.transpose(2, 0, 1).ravel() for blocks in category_blocks], dtype=float)


class RowProduct:
    """The products with Σᵢ wᵢ·zᵢ·zᵢᵀ + blockdiag(extra blocks), on vectors in the kernels' order.

    Parameters
    ----------
    rows, weights
        z and w.
    eliminated_blocks : (width, width, level_count)
        D or W, as the mode of the passes requires, with the extra blocks.
    extra_blocks
        Those of every category, or None.
    diagonal : (t,)
        The diagonal of the matrix.
    """

    def __init__(
        self,
        rows: SortedRows,
        weights: Array,
        eliminated_blocks: Array,
        extra_blocks: Sequence[Array] | None,
        diagonal: Array,
    ) -> None:
        self.rows = rows
        self.weights = weights
        self.crossed_diagonal = np.abs(diagonal[rows.crossed_features])
        self.eliminated_blocks = flatten_blocks([eliminated_blocks])
        if extra_blocks is None:
            self._crossed_blocks = np.zeros(sum(len(indices) * indices.size for indices in rows.category_indices[1:]))
        else:
            self._crossed_blocks = flatten_blocks(extra_blocks[1:])
        self._part_bounds = _divide_runs(rows)

    def estimate_nanoseconds(self, lane_count: int) -> float:
        """Return about the time of a pass on one thread."""
        value_count = sum(self.rows.row_count * len(indices) + indices.size for indices in self.rows.category_indices)
        return value_count * (_VALUE_NANOSECONDS + _LANE_NANOSECONDS * lane_count)

    def allocate_outputs(self, lane_count: int) -> Array:
        return allocate_aligned((len(self._part_bounds) - 1, len(self.rows.crossed_features), lane_count))

    def run_pass(
        self,
        mode: int,
        crossed_input: Array,
        outputs: Array,
        eliminated_input: Array = _NO_VECTORS,
        eliminated_output: Array = _NO_VECTORS,
    ) -> Array:
        """Write the crossed output q to outputs[0]. Return xᵀ·q and xᵀ·diag(diagonal)·x for the crossed input x."""
        rows = self.rows
        part_count, _, lane_count = outputs.shape
        if rows.is_indicator:
            crossed_count = min(len(rows.crossed_slices), row_products.MAX_UNROLLED_COUNT + 1)
            worker = row_products.multiply_indicator_rows[lane_count, crossed_count]
        else:
            worker = row_products.multiply_valued_rows[lane_count]
        job = []
        for array in (
            self._part_bounds,
            rows.run_bounds,
            rows.run_levels,
            self.weights,
            self.eliminated_blocks,
            crossed_input,
            outputs,
            eliminated_input,
            eliminated_output,
        ):
            job += [get_address(array), array.size]
        config = LaunchConfig(
            worker,
            slot_count=len(rows.category_indices[0]) + row_products.CACHED_ROW_COUNT + 1,  # each holds 8 lanes
            tile_row_count=1,
            accumulator_size=0,
            # 0 selects the quickest launch.
            nanoseconds=self.estimate_nanoseconds(lane_count) / part_count if part_count > 1 else 0.0,
            silent=True,
        )
        run_worker(config, rows.table, np.array([*job, mode], np.int64), _NO_VECTORS, part_count)
        norms = np.empty((2, lane_count))
        complete_product = vectors.complete_product[lane_count]
        complete_product(rows.table, self._crossed_blocks, self.crossed_diagonal, crossed_input, outputs, norms)
        return norms


def _divide_runs(rows: SortedRows) -> Array:
    """Return the bounds of a power of two of parts with about equal numbers of rows."""
    min_row_count = max(_MIN_PART_ROW_COUNT, _MIN_PART_ROWS_PER_FEATURE * len(rows.crossed_features))
    max_part_count = min(max(rows.row_count // min_row_count, 1), _MAX_PART_COUNT)
    part_count = 1 << (max_part_count.bit_length() - 1)
    starts = np.searchsorted(rows.run_bounds, np.arange(part_count) * rows.row_count // part_count)
    return np.append(starts, len(rows.run_levels)).astype(np.int64)
