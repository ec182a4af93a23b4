"""Parse and format the arguments that several bases take."""

import datetime
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..checks import check_finite_array, check_positive_float, is_integer
from ..sources.chunk import Interval
from ..sources.columns import read_numbers
from ..sources.schema import Key, to_plain_key

_MAX_LISTED_ITEMS = 8  # in a repr; a longer list is abbreviated


def parse_column_keys(on: Any) -> Key | tuple[Key, ...] | None:
    """Return the `on` argument as None, one key, or a tuple of several."""
    if on is None:
        return None
    if isinstance(on, list):  # a tuple in a list names a column of a pandas MultiIndex
        on = [str(key) if isinstance(key, tuple) else key for key in on]
    is_sequence = not isinstance(on, str | bytes | set | frozenset) and np.iterable(on)
    keys = list(on) if is_sequence else [on]
    if not all(isinstance(key, str) or is_integer(key) for key in keys):
        raise TypeError(f"on must be a column name, a position, or a list of them, not {on!r}")
    if not keys:
        raise ValueError("on is empty; omit it to use every column")
    return tuple(map(to_plain_key, keys)) if len(keys) > 1 else to_plain_key(keys[0])


def parse_points(name: str, value: Any) -> Array:
    """Return numbers, dates or durations as a new float64 array of the same shape."""
    array = np.asanyarray(value)
    numbers, _ = read_numbers(array.ravel(), name, "position {}".format)
    return check_finite_array(name, numbers).reshape(array.shape)


def parse_length(name: str, value: Any) -> float:
    """Return a positive number, or a duration in seconds."""
    is_duration = isinstance(value, datetime.timedelta | np.timedelta64)
    return check_positive_float(name, float(parse_points(name, value)) if is_duration else value)


def widen_interval(interval: Interval) -> Interval:
    """Return the interval, or if it is a single point x, one of width max(|x|, 1) around it."""
    low, high = interval
    half_width = max(abs(low), 1.0) / 2
    return interval if high > low else (low - half_width, high + half_width)


def format_argument(value: Any) -> str:
    """Format an argument for a basis's repr."""
    if isinstance(value, Array):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return getattr(value, "__name__", None) or repr(value)
    if len(value) > _MAX_LISTED_ITEMS:
        return f"[{format_argument(value[0])}, {format_argument(value[1])}, ..., {format_argument(value[-1])}]"
    return f"[{', '.join(map(format_argument, value))}]"
