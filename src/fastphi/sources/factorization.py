"""Replace the values of an array by int32 codes, in linear time.

Long arrays are processed in slices, so that the codes are the only array with an entry for each row.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray as Array

lazy from ..kernels.crossed import hash_table

_SLICE_ROW_COUNT = 1 << 15  # a slice's temporary arrays stay in the L2 cache
_MAX_RANGE_PER_KEY = 8  # up to this, an array over the keys' range is no larger than a hash table
_MAX_RANGE_PER_ROW = 2  # up to this, the arrays over the values' range are about as large as the codes
_MAX_CODE_COUNT = 2**31  # codes are int32
_MIN_HASHED_ROW_COUNT = 4096  # fewer rows are sorted in less time than it takes to load a kernel


def iter_slices(row_count: int) -> Iterator[slice]:
    return (slice(start, start + _SLICE_ROW_COUNT) for start in range(0, row_count, _SLICE_ROW_COUNT))


def _as_keys(values: Array) -> Array:
    """Return integers as an array that the kernels can read. Those above the range of int64 wrap around."""
    keys = np.ascontiguousarray(values, np.int64)
    return keys if keys.flags.aligned else keys.copy()


def take_codes(new_codes: Array, codes: Array, out: Array | None = None) -> Array:
    """Return `new_codes[codes]`, without a copy of all `codes` as int64. `out` may be `codes`."""
    if len(codes) <= _SLICE_ROW_COUNT:
        return new_codes.take(codes, out=out)
    if out is None:
        out = np.empty(len(codes), new_codes.dtype)
    for rows in iter_slices(len(codes)):
        out[rows] = new_codes.take(codes[rows])
    return out


def find_used_codes(codes: Array, code_count: int) -> Array:
    """Return the sorted distinct values of `codes`, which lie in [0, code_count)."""
    if code_count > _MAX_RANGE_PER_KEY * len(codes):
        return np.unique(codes)
    is_used = np.zeros(code_count, bool)
    for rows in iter_slices(len(codes)):
        is_used[codes[rows].astype(np.intp)] = True
    return np.flatnonzero(is_used)


class _HashTable:
    """Numbers int64 keys in the order of their first insertion."""

    def __init__(self, keys: Array, reserved_count: int = 0) -> None:
        """Insert distinct `keys`, and leave room for `reserved_count` more."""
        self.max_key_count = 1 << (len(keys) + reserved_count - 1).bit_length()
        self.rows = np.full((2 * self.max_key_count, 2), -1, np.int64)  # half stay empty, so that probes are short
        self.key_count = 0
        self.insert_keys(keys, np.empty(len(keys), np.int32))

    def insert_keys(self, keys: Array, codes: Array) -> None:
        self.key_count = hash_table.insert_keys(self.rows, self.key_count, _as_keys(keys), codes)

    def list_keys(self) -> Array:
        """Return the keys in the order of their codes."""
        keys = np.empty(self.key_count + 1, np.int64)
        keys[self.rows[:, 1]] = self.rows[:, 0]  # the empty rows write to the last entry
        return keys[:-1]


class IntegerIndex:
    """Finds integers among distinct int64 `keys`: in an array over their range if it is dense, or in a hash table."""

    def __init__(self, keys: Array) -> None:
        low = int(keys.min())
        range_size = int(keys.max()) - low + 1
        self._table = _HashTable(keys) if range_size > _MAX_RANGE_PER_KEY * len(keys) else None
        if self._table is None:
            self._low = low
            self._code_by_bin = np.full(range_size + 1, -1, np.int32)  # the last bin is for values outside the range
            self._code_by_bin[keys - low] = np.arange(len(keys))

    def find_codes(self, values: Array) -> Array:
        """Return each value's index in `keys` as int32, or −1. The values must be within the range of int64."""
        codes = np.empty(len(values), np.int32)
        for rows in iter_slices(len(values)):
            keys = _as_keys(values[rows])
            if self._table is not None:
                hash_table.find_keys(self._table.rows, keys, codes[rows])
                continue
            bins = (keys - self._low).view(np.uint64)  # a value below the range wraps around to a large bin
            np.minimum(bins, len(self._code_by_bin) - 1, out=bins)
            codes[rows] = self._code_by_bin.take(bins.view(np.int64))
        return codes


def factorize_integers(values: Array) -> tuple[Array, Array]:
    """Return int32 codes and the sorted distinct values, such that `distinct_values[codes]` equals `values`."""
    if len(values):
        low = values.min()
        range_size = int(values.max()) - int(low) + 1
        if range_size <= min(_MAX_RANGE_PER_ROW * len(values), _MAX_CODE_COUNT):
            return _factorize_by_range(values, low, range_size)
    if len(values) >= _MIN_HASHED_ROW_COUNT:
        return _factorize_by_hash(values)
    distinct_values, codes = np.unique(values, return_inverse=True)
    return codes.astype(np.int32), distinct_values


def _factorize_by_range(values: Array, low: np.integer, range_size: int) -> tuple[Array, Array]:
    low_key = low.astype(np.int64)
    codes = np.empty(len(values), np.int32)
    is_used = np.zeros(range_size, bool)
    for rows in iter_slices(len(values)):
        bins = _as_keys(values[rows]) - low_key
        is_used[bins] = True
        codes[rows] = bins
    used_bins = np.flatnonzero(is_used)
    if len(used_bins) < range_size:
        code_by_bin = np.empty(range_size, np.int32)
        code_by_bin[used_bins] = np.arange(len(used_bins))
        take_codes(code_by_bin, codes, out=codes)
    return codes, (used_bins + low_key).astype(values.dtype)


def _insert_slices(key_slices: Iterable[Array], row_count: int) -> tuple[Array, _HashTable]:
    """Return the codes of the keys in the order of first occurrence, and the table that holds them."""
    codes = np.empty(row_count, np.int32)
    table = _HashTable(codes[:0], min(row_count, 2 * _SLICE_ROW_COUNT))
    for rows, keys in zip(iter_slices(row_count), key_slices, strict=True):
        if table.key_count + len(keys) > table.max_key_count:
            table = _HashTable(table.list_keys(), len(keys))
        table.insert_keys(keys, codes[rows])
    return codes, table


def factorize_keys(key_slices: Iterable[Array], row_count: int) -> tuple[Array, Array]:
    """Return int32 codes in the order of first occurrence, and the first row of each code.

    `key_slices` yields the rows' integer keys for each of `iter_slices(row_count)`.
    """
    codes, _ = _insert_slices(key_slices, row_count)
    first_rows = []
    max_code = -1
    for rows in iter_slices(row_count):
        running_maxima = np.maximum.accumulate(np.append(np.int32(max_code), codes[rows]))
        first_rows.append(rows.start + np.flatnonzero(running_maxima[1:] > running_maxima[:-1]))
        max_code = running_maxima[-1]
    return codes, np.concatenate(first_rows)


def _factorize_by_hash(values: Array) -> tuple[Array, Array]:
    codes, table = _insert_slices((values[rows] for rows in iter_slices(len(values))), len(values))
    distinct_values = table.list_keys().astype(values.dtype)
    order = np.argsort(distinct_values)
    return take_codes(invert_permutation(order), codes, out=codes), distinct_values[order]


def invert_permutation(order: Array) -> Array:
    """Return the position of each index in `order`, as int32."""
    positions = np.empty(len(order), np.int32)
    positions[order] = np.arange(len(order))
    return positions


def factorize_objects(values: Array) -> tuple[Array, list[Any]]:
    """Return int32 codes and the distinct values in the order of first occurrence. The values must be hashable."""
    code_by_value: defaultdict[Any, int] = defaultdict(itertools.count().__next__)
    codes = np.empty(len(values), np.int32)
    for rows in iter_slices(len(values)):
        items = values[rows].tolist()
        codes[rows] = np.fromiter(map(code_by_value.__getitem__, items), np.int32, len(items))
    return codes, list(code_by_value)
