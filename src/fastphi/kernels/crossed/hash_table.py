"""A hash table from 64-bit integers to codes, with linear probing.

The table has shape (capacity, 2). A row holds a key and its code, or the code −1 if it is empty. The capacity is a
power of 2, and the caller keeps some rows empty.
"""

from typing import Any

import numpy as np
from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import Buffer, Int
from .categories import Codes
from .prefetch import prefetch

_Keys = types.Array(types.int64, 1, "C", readonly=True)
_Bytes = types.Array(types.uint8, 1, "C", readonly=True)
_Table = types.int64[:, ::1]

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio, as in Fibonacci hashing
_HALF_WORD = np.uint64(32)
_PREFETCH_DISTANCE = 16  # keys; their lookups together take about as long as one load from memory
_FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)


@inlined
def _hash_to_row(table: Array, key: int) -> Any:
    bits = np.uint64(key) * HASH_MULTIPLIER
    bits = (bits ^ (bits >> _HALF_WORD)) * HASH_MULTIPLIER  # this round mixes keys that differ only in high bits
    return np.int64(bits >> _HALF_WORD) & (len(table) - 1)


@inlined
def _find_row(table: Array, keys: Array, index: int) -> Any:
    """Return the row that holds `keys[index]`, or else the empty row in which to insert it."""
    later_key = keys[min(index + _PREFETCH_DISTANCE, len(keys) - 1)]
    prefetch((table, 2 * _hash_to_row(table, later_key)))
    key = keys[index]
    row = _hash_to_row(table, key)
    while table[row, 0] != key and table[row, 1] >= 0:
        row = (row + 1) & (len(table) - 1)
    return row


@routine(Int(_Table, Int, _Keys, Codes), from_python=True)
def insert_keys(table: Array, key_count: int, keys: Array, codes: Array) -> int:
    """Write each key's code to `codes`, and return the new `key_count`. A new key gets the next unused code."""
    for index in range(len(keys)):
        row = _find_row(table, keys, index)
        if table[row, 1] < 0:
            table[row, 0] = keys[index]
            table[row, 1] = key_count
            key_count += 1
        codes[index] = table[row, 1]
    return key_count


@routine(types.void(_Table, _Keys, Codes), from_python=True)
def find_keys(table: Array, keys: Array, codes: Array) -> None:
    """Write each key's code to `codes`, or −1 if the table lacks it."""
    for index in range(len(keys)):
        codes[index] = table[_find_row(table, keys, index), 1]


@routine(types.void(_Bytes, Buffer, Buffer), from_python=True)
def hash_strings(data: Array, offsets: Array, hashes: Array) -> None:
    """Write the 64-bit FNV-1a hash of each string `data[offsets[i] : offsets[i + 1]]` to `hashes[i]`."""
    for index in range(len(hashes)):
        bits = _FNV_OFFSET_BASIS
        for position in range(offsets[index], offsets[index + 1]):
            bits = (bits ^ np.uint64(data[position])) * _FNV_PRIME
        hashes[index] = np.int64(bits)
