"""Checks on arguments other than the data, and the limits on a model's size.

Each check takes the parameter's name for its error message, and returns the value as a plain Python or NumPy type.
"""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy import ndarray as Array

# With each category counted as one level. It rejects an accidental combinatorial basis before anything is allocated.
MAX_FEATURES = 1_000_000
MAX_LEVELS = 10_000_000  # of all categories together; as Python objects, they take 400 MB or more
MAX_FEATURES_WITH_LEVELS = 5 * MAX_LEVELS  # a few slopes for every level; one vector of coefficients takes 400 MB
MAX_FEATURES_FOR_HESSIAN = 12_000  # a dense Hessian of this size takes 1.15 GB
MAX_DENSE_SIZE_AT_MAX_LEVELS = 64  # this many ungrouped features, a few splines, may accompany MAX_LEVELS grouped ones


def check_feature_count(
    feature_count: int, limit: int = MAX_FEATURES, subject: str = "fastphi", advice: str = ""
) -> None:
    """Raise if `feature_count` exceeds the limit for `subject`. Before a basis is bound, it may be a lower bound."""
    if feature_count > limit:
        count = f"at least {feature_count:,}" if feature_count < 10**30 else "more than 10^30"
        message = f"the basis has {count} features, and the limit for {subject} is {limit:,}"
        raise ValueError(f"{message}; {advice or 'use a smaller basis'}")


def check_level_count(level_count: int, subject: str = "the basis") -> None:
    """Raise if `level_count`, which may be a lower bound, exceeds the limit for all categories together."""
    if level_count > MAX_LEVELS:
        raise ValueError(
            f"{subject} has at least {level_count:,} levels, and the limit is {MAX_LEVELS:,} in all; "
            'list the frequent ones in Categorical(levels=..., unseen="pool")'
        )


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_integer(name: str, value: Any, minimum: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def check_positive_float(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and positive, or 0 with `allow_zero`."""
    if not isinstance(value, float | numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value) or float(value) < 0 or (value == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'at least' if allow_zero else 'above'} 0, not {value}")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_finite_array(name: str, value: Any, shape: tuple[int, ...] | None = None, *, copy: bool = True) -> Array:
    """Return `value` as a float64 array. With `copy=False`, an array that is float64 already is returned itself."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must contain real numbers, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but {shape} is needed")
    has_masked_values = array is not value and np.ma.is_masked(value)
    if has_masked_values or np.count_nonzero(np.isfinite(array)) < array.size:
        is_invalid = ~np.isfinite(array) | np.ma.getmask(value)
        raise ValueError(f"{name} has a NaN, infinite or masked value at position {np.argmax(is_invalid)}")
    return array.astype(np.float64, copy=copy)
