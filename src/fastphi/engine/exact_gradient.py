"""The least-squares gradient in double-double arithmetic, for iterative refinement of polynomial models."""

import numpy as np
from numpy import ndarray as Array

from ..kernels import double_double, formulas
from ..kernels.runtime.launch import LaunchConfig, run_worker
from ..kernels.runtime.records import HEADER, LOSS, TARGET, KernelArguments, build_job, encode_column
from ..sources.chunk import Chunk
from . import costs
from .layout import DesignLayout
from .matvec import get_prepared

_TILE_ROW_COUNT = 128  # the tile has two slots for each value


def supports_exact_gradient(layout: DesignLayout) -> bool:
    return layout.routines <= {formulas.fill_ones, formulas.fill_polynomial}


def compute_exact_gradient(layout: DesignLayout, coef_parts: Array, target: Array, chunk: Chunk) -> Array:
    """See `DesignMatrix.compute_exact_gradient`."""
    size = layout.feature_count
    ((_, row_count, columns),) = get_prepared(layout, chunk).inputs.iter_slices()
    config = LaunchConfig(
        double_double.compute_gradient,
        2 * layout.shape.slot_count,
        _TILE_ROW_COUNT,
        HEADER + 2 * size,
        costs.EXACT_VALUE * size,
    )
    job = build_job(KernelArguments(), columns + encode_column(target, TARGET))
    blocks = run_worker(config, layout.program, job, coef_parts, row_count)
    addends = np.zeros((2, len(blocks), 1 + size))  # the high parts of each block of rows, then the low parts
    addends[0, :, 0] = blocks[:, LOSS]
    addends[:, :, 1:] = blocks[:, HEADER : HEADER + 2 * size].reshape(len(blocks), size, 2).transpose(2, 0, 1)
    return addends.reshape(-1, 1 + size)
