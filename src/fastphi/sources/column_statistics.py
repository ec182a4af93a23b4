"""The validating scan: each column's range and weighted sum, and a fingerprint of the rows."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..kernels import scan
from ..kernels.runtime import records
from ..kernels.runtime.launch import LaunchConfig, run_worker

_TILE_ROW_COUNT = 2048  # the scan uses few tile slots, so a long tile still fits in the cache
_EMPTY_PROGRAM = records.join_sections()
_UNIT_WEIGHTS = np.ones((1, _TILE_ROW_COUNT))
_EMPTY_STATISTICS = (math.inf, -math.inf, 0.0)


class ColumnStatistics(NamedTuple):
    """A column's minimum, maximum and weighted sum. A NaN in the column makes `low` or `high` NaN."""

    low: float
    high: float
    total: float

    @property
    def is_finite(self) -> bool:
        return self.low > -math.inf and self.high < math.inf


def scan_columns(
    sample_weight: Array | None, arrays: list[Array], row_count: int, with_fingerprint: bool
) -> tuple[list[ColumnStatistics], int]:
    """Return the statistics of `sample_weight`, if given, and of each array; and the fingerprint, or 0."""
    columns = [] if sample_weight is None else [records.encode_column(sample_weight, records.WEIGHT)]
    for values in arrays:
        columns.append(records.encode_column(values, records.TARGET))
    job = records.build_job(records.KernelArguments(with_value=with_fingerprint), b"".join(columns))
    # Each block of rows accumulates a header, whose first entry is the fingerprint, and 3 statistics for each column.
    initial = (0.0,) * records.HEADER + _EMPTY_STATISTICS * len(columns)
    row_nanoseconds = 0.1 + 0.5 * len(columns)  # a cost estimate for the launcher
    config = LaunchConfig(
        scan.scan_columns, records.FIRST_INPUT, _TILE_ROW_COUNT, len(initial), row_nanoseconds, initial, silent=True
    )
    blocks = run_worker(config, _EMPTY_PROGRAM, job, _UNIT_WEIGHTS, row_count)
    fingerprint = sum(blocks[:, 0].view(np.int64).tolist()) if with_fingerprint else 0
    if len(blocks) == 1:  # small inputs avoid NumPy's overhead
        sums = blocks[0].tolist()
        starts = range(records.HEADER, len(initial), 3)
        return [ColumnStatistics(*sums[start : start + 3]) for start in starts], fingerprint
    lows, highs, totals = blocks[:, records.HEADER : len(initial)].reshape(len(blocks), -1, 3).T
    with np.errstate(invalid="ignore", over="ignore"):
        merged = lows.min(1).tolist(), highs.max(1).tolist(), totals.sum(1).tolist()
    return list(map(ColumnStatistics, *merged, strict=True)), fingerprint
