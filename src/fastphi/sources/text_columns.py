"""Factorise long columns of text that have many distinct values, by integer keys instead of by their strings.

A library's own factorisation follows a pointer to a string for each row, which misses the cache once there are many
levels. Here only a table of 64-bit hashes is accessed at random. The result is then compared with the column, so a
collision cannot merge two levels.

The functions return int32 codes and the distinct values. Those for polars and Arrow return None where the library's
own factorisation is to be used.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray as Array
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from .factorization import factorize_keys, factorize_objects, invert_permutation, iter_slices, take_codes
lazy from ..kernels.crossed import hash_table

_MIN_ROW_COUNT = 1 << 16  # with fewer rows, the library's table fits in the cache
_PROBE_ROW_COUNT = 4096
_MIN_PROBE_LEVEL_COUNT = _PROBE_ROW_COUNT // 4  # this many in the first rows suggest thousands in all


def _has_many_levels(column: Any, to_list: Callable[[Any], list[Any]]) -> bool:
    return len(column) >= _MIN_ROW_COUNT and len(set(to_list(column[:_PROBE_ROW_COUNT]))) >= _MIN_PROBE_LEVEL_COUNT


def _hash_strings(data: Array, offsets: Array) -> Array:
    """Return a hash of each string `data[offsets[i] : offsets[i + 1]]`, where `data` holds bytes."""
    hashes = np.empty(len(offsets) - 1, np.int64)
    hash_table.hash_strings(data, offsets.astype(np.int64), hashes)
    return hashes


def _sort_codes(codes: Array, order: Array) -> Array:
    """Renumber `codes` in place for distinct values that are sorted by `order`.

    Python strings that are created in sorted order lie in that order in memory, so later loops hit the cache.
    """
    return take_codes(invert_permutation(order), codes, out=codes)


def factorize_numpy_text(values: Array) -> tuple[Array, list[Any]]:
    """Factorise an array of strings or of any hashable objects."""
    if values.dtype.kind == "T" or not _has_many_levels(values, Array.tolist):
        return factorize_objects(values)
    if values.dtype == object:
        return _factorize_shared_objects(values) or factorize_objects(values)
    byte_slices = (np.ascontiguousarray(values[rows]).view(np.uint8) for rows in iter_slices(len(values)))
    hashes = (_hash_strings(data, np.arange(0, len(data) + 1, values.itemsize)) for data in byte_slices)
    codes, first_rows = factorize_keys(hashes, len(values))
    distinct_values = values[first_rows]
    if all(np.array_equal(distinct_values.take(codes[rows]), values[rows]) for rows in iter_slices(len(values))):
        return codes, distinct_values.tolist()
    return factorize_objects(values)


def _factorize_shared_objects(values: Array) -> tuple[Array, list[Any]] | None:
    """Factorise by the objects' addresses, or return None if no object recurs in the first rows."""
    probe = values[:_MIN_ROW_COUNT].tolist()
    if len(set(map(id, probe))) == len(probe):
        return None
    addresses = (np.frombuffer(values[rows].tobytes(), np.intp) for rows in iter_slices(len(values)))
    codes, first_rows = factorize_keys(addresses, len(values))
    object_codes, distinct_values = factorize_objects(values[first_rows])
    return take_codes(object_codes, codes, out=codes), distinct_values


def factorize_polars_text(series: Any) -> tuple[Array, Any] | None:
    """Factorise a series of the type `String`, without nulls."""
    if not _has_many_levels(series, type(series).to_list):
        return None
    hashes = (series[rows].hash().to_numpy() for rows in iter_slices(len(series)))
    codes, first_rows = factorize_keys(hashes, len(series))
    distinct_values = series.gather(first_rows)
    if not all(distinct_values.gather(codes[rows]).equals(series[rows]) for rows in iter_slices(len(series))):
        return None
    order = distinct_values.arg_sort().to_numpy()
    return _sort_codes(codes, order), distinct_values.gather(order)


def _iter_arrow_slices(column: Any) -> Iterator[Any]:
    for rows in iter_slices(len(column)):
        part = column[rows]
        yield part.chunk(0) if part.num_chunks == 1 else part.combine_chunks()


def _hash_arrow_strings(array: Any) -> Array:
    _, offset_buffer, data_buffer = array.buffers()
    offset_dtype = np.int64 if array.type == pa.large_string() else np.int32
    offsets = np.frombuffer(offset_buffer, offset_dtype, array.offset + len(array) + 1)[array.offset :]
    return _hash_strings(np.frombuffer(data_buffer or b"", np.uint8), offsets)


def factorize_arrow_text(column: Any) -> tuple[Array, Any] | None:
    """Factorise a chunked array of the type `string` or `large_string`, without nulls."""
    if not _has_many_levels(column, pa.ChunkedArray.to_pylist):
        return None
    codes, first_rows = factorize_keys(map(_hash_arrow_strings, _iter_arrow_slices(column)), len(column))
    is_first = np.zeros(len(column), bool)
    is_first[first_rows] = True
    distinct_values = column.filter(is_first).combine_chunks()  # `take` would concatenate all of the chunks
    for rows, part in zip(iter_slices(len(column)), _iter_arrow_slices(column), strict=True):
        if not distinct_values.take(codes[rows]).equals(part):
            return None
    order = pc.array_sort_indices(distinct_values).to_numpy()
    return _sort_codes(codes, order), distinct_values.take(order)
