"""Apply a function to the rows of X, from any source, and return the results in the rows' order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..sources import Source
from ..sources.chunk import Chunk, RowLocator
from ..sources.reader import RawBatch, Reader

RowFunction = Callable[[Chunk], Array]


def _apply_to_batch(
    reader: Reader, function: RowFunction, row_shape: tuple[int, ...], dtype: Any, batch: RawBatch, locator: RowLocator
) -> Array:
    chunk = reader.read(batch, locator)
    row_count = batch.X.shape[0]
    if row_count and chunk.row_count == row_count:
        return function(chunk)
    result = np.full((row_count, *row_shape), np.nan, dtype)
    if chunk.row_count:
        result[chunk.locator.row_indices] = function(chunk)
    return result


def map_rows(source: Source, function: RowFunction, row_shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
    """Return an array of shape (n, *row_shape), lazy for Dask. Rows that the reader drops are NaN."""
    return source.map_rows(partial(_apply_to_batch, source.reader, function, row_shape, dtype), row_shape, dtype)
