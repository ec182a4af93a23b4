"""Convert values to numbers or levels, with the same result whichever library held them."""

import datetime
import decimal
import enum
import itertools
import numbers
import operator
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_LEVELS, check_level_count
from ..kernels.runtime.records import DTYPE_CODES
from .factorization import factorize_integers, invert_permutation, take_codes
from .levels import Level, Levels, as_levels, fits_int64, sort_levels
from .text_columns import factorize_numpy_text

RowDescriber = Callable[[int], str]  # from a row's index to its location, for error messages

_NUMBER_TYPES = (numbers.Real, decimal.Decimal, np.bool_)
_BUILTIN_LEVEL_TYPES = {str, int, float, bool, type(None)}
_UUID_BYTE_COUNT = 16
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_INT64_MAGNITUDE = 2.0**63
_MAX_LISTED_ROW_COUNT = 32  # up to this, Python factorises a column with less overhead than NumPy
# Rows are encoded by a basis's levels, without being factorised, if they are at least this many and this fraction of
# the levels. Later work that is linear in the levels is then linear in the rows too.
_MIN_DIRECT_ROW_COUNT = 1024
_MIN_DIRECT_ROWS_PER_LEVEL = 1 / 64
_MISSING_CODE = np.array([-1], np.int32)

NO_LEVELS = Levels()


class Labels(NamedTuple):
    """A categorical column: row i holds `levels[codes[i]]`. The code −1 is a missing value.

    `levels` are distinct. They may be those of a bound basis, in its order, and so include some that no row holds.
    """

    codes: Array
    levels: Sequence[Level]
    order: tuple[Level, ...] = ()  # the categories of an ordered categorical

    def take(self, selection: Array | slice) -> Labels:
        return Labels(self.codes[selection], self.levels, self.order)

    def with_missing_level(self) -> Labels:
        """Give missing values the level None."""
        if not len(self.codes) or self.codes.min() >= 0:
            return self
        levels = as_levels(self.levels).with_level(None)
        return Labels(np.where(self.codes < 0, np.int32(levels.index(None)), self.codes), levels, self.order)

    def recode(self, codes: Array) -> Labels:
        """Return the labels of rows that are given by their indices among these rows. The index −1 is missing."""
        return self._replace(codes=take_codes(np.concatenate([self.codes, _MISSING_CODE]), codes))


def is_missing(value: Any) -> bool:
    # pandas.NA cannot be compared, and NaN and NaT differ from themselves.
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":
        return True
    differs = value != value
    return differs is True or differs is np.True_


# Numbers


def to_seconds(times: Array) -> Array:
    """Convert dates to seconds since 1970, or durations to seconds. An instant gives the same bits in any unit."""
    unit, multiple = np.datetime_data(times.dtype)
    if times.dtype.kind == "m" and unit in ("Y", "M"):
        raise ValueError("a duration in years or months has no fixed number of seconds")
    if unit not in _TICKS_PER_SECOND or multiple != 1:
        unit = "ns" if unit in (*_TICKS_PER_SECOND, "ps", "fs", "as") else "s"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    ticks_per_second = _TICKS_PER_SECOND.get(unit, 1)
    integer_seconds = ticks // ticks_per_second
    seconds: Array = integer_seconds + (ticks - integer_seconds * ticks_per_second) / ticks_per_second
    seconds[np.isnat(times)] = np.nan
    return seconds


def to_numbers(values: Array, name: str, describe_row: RowDescriber = "position {}".format) -> Array:
    """Return a 1-D array that the kernels can read, without a copy if possible. Missing values become NaN."""
    if values.dtype in DTYPE_CODES:
        return values
    kind = values.dtype.kind
    if kind in "Mm":
        return to_seconds(values)
    if kind == "c":
        raise TypeError(f"{name} is complex; fastphi needs real numbers")
    if kind in "fiu" or (kind == "O" and set(map(type, values)) <= {float, int, bool, np.float64}):
        return values.astype(np.float64)
    result = np.empty(len(values))
    for row, value in enumerate(values.tolist()):
        try:
            result[row] = _to_float(value)
        except TypeError:
            message = f"{name} holds {value!r} at {describe_row(row)}, which is not a number"
            if name.startswith("X"):
                message += "; use Categorical for a column of labels"
            elif name.startswith("y"):
                message += '; labels need family="multinomial" or "ordinal", or BasisClassifier'
            raise TypeError(message) from None
    return result


def _to_float(value: Any) -> float:
    """Convert a number, or a date, time or duration in seconds. Raise TypeError for any other value."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(to_seconds(np.array([value]))[0])
    if isinstance(value, _NUMBER_TYPES):
        return float(value)
    if is_missing(value):
        return np.nan
    if isinstance(value, datetime.datetime):
        value = (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)) - _EPOCH
    elif isinstance(value, datetime.date):
        value = value - _EPOCH.date()
    elif isinstance(value, datetime.time):
        return value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    raise TypeError


# Levels


def to_level(value: Any, name: str) -> Level:
    """Convert a label to a built-in type, so that it is the same level in any library or dtype."""
    if isinstance(value, str):
        return str.__str__(value)  # not str(value), which a subclass such as an Enum may override
    if isinstance(value, bytes):
        return _decode_bytes(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, np.timedelta64):
        return int(value)
    try:
        number = _to_float(value)
    except TypeError:
        if isinstance(value, enum.Enum):
            return to_level(value.value, name)
        if isinstance(value, uuid.UUID) or type(value).__name__ in ("Interval", "Period"):  # from pandas
            return str(value)
        raise TypeError(f"{name} holds {value!r}; a level must be text, a number or a date") from None
    if np.isnan(number):
        return None
    if np.isinf(number):
        raise ValueError(f"{name} holds {number}, which cannot be a level")
    if isinstance(value, datetime.date | np.datetime64):
        return _format_date(value)
    if isinstance(value, decimal.Decimal) and value == int(value):
        return int(value)
    if isinstance(value, decimal.Decimal) and decimal.Decimal(repr(number)) != value:
        return f"{value:f}".rstrip("0")  # as a float, it could equal a different decimal
    return int(number) if number.is_integer() else number


def to_levels(values: Collection[Any], name: str, known_levels: Levels = NO_LEVELS) -> list[Level]:
    """Return the level of each value. If `known_levels` lacks that level but holds an alias, return the alias."""
    if isinstance(values, Array) and values.ndim == 1 and not np.ma.isMaskedArray(values):
        if values.dtype.kind == "M":
            return [None if text == "NaT" else text for text in np.datetime_as_string(values, unit="auto").tolist()]
        if values.dtype.kind in "fiubOUT":
            values = values.tolist()
    value_types = set(map(type, values))
    if value_types <= {str, int, bool, type(None)}:
        return list(values)
    if value_types == {float} and np.isfinite(values).all():  # type: ignore[call-overload]
        return [int(value) if value.is_integer() else value for value in values]
    levels = [value if type(value) in (str, int) else to_level(value, name) for value in values]
    if not known_levels or all(kind in _BUILTIN_LEVEL_TYPES or issubclass(kind, np.generic) for kind in value_types):
        return levels
    for index, value in enumerate(values):
        if levels[index] not in known_levels:
            levels[index] = next((alias for alias in _list_aliases(value) if alias in known_levels), levels[index])
    return levels


def to_labels(values: Array, name: str, known_levels: Levels = NO_LEVELS, max_level_count: int | None = None) -> Labels:
    """Factorise an array. The other parameters are those of `from_codes`."""
    kind = values.dtype.kind
    if kind in "iuU" and len(values) <= _MAX_LISTED_ROW_COUNT:
        return _sort_labels(values.tolist())
    if kind == "f":
        is_present = ~np.isnan(values)
        if not is_present.all():
            labels = to_labels(values[is_present], name, known_levels, max_level_count)
            return labels._replace(codes=_insert_missing_codes(labels.codes, is_present))
        values = _narrow_to_integers(values)
    if values.dtype.kind in "iu":
        return _convert_integers(values, name, known_levels, max_level_count)
    distinct_values: Collection[Any]
    if kind in "OTUS":
        try:
            codes, distinct_values = factorize_numpy_text(values)
        except TypeError as error:
            raise TypeError(f"{name} holds a value that cannot be a level: {error}") from None
    elif kind in "fbMm" and values.itemsize <= np.dtype(np.int64).itemsize:
        codes, bit_patterns = factorize_integers(values.view(f"i{values.itemsize}"))
        distinct_values = bit_patterns.view(values.dtype)
    else:
        distinct_values, codes = np.unique(values, return_inverse=True)
    return from_codes(codes, distinct_values, name, known_levels, max_level_count)


def _insert_missing_codes(present_codes: Array, is_present: Array) -> Array:
    codes = np.full(len(is_present), -1, np.int32)
    codes[is_present] = present_codes
    return codes


def _narrow_to_integers(values: Array) -> Array:
    """Return floats as int64 if all are whole numbers in its range, and otherwise unchanged."""
    if not len(values) or max(-float(values.min()), float(values.max())) >= _MAX_INT64_MAGNITUDE:
        return values
    integers = values.astype(np.int64)
    return integers if np.array_equal(integers, values) else values


def _should_encode_directly(row_count: int, known_levels: Levels) -> bool:
    min_row_count = max(_MIN_DIRECT_ROW_COUNT, _MIN_DIRECT_ROWS_PER_LEVEL * len(known_levels))
    return bool(known_levels) and row_count >= min_row_count


def _convert_integers(values: Array, name: str, known_levels: Levels, max_level_count: int | None) -> Labels:
    if _should_encode_directly(len(values), known_levels) and known_levels.integer_index and fits_int64(values):
        codes = known_levels.integer_index.find_codes(values)
        if codes.min() >= 0:
            return Labels(codes, known_levels)
    codes, distinct_values = factorize_integers(values)
    _check_level_count(distinct_values, name, max_level_count)
    return Labels(codes, Levels.from_integers(distinct_values))


def from_codes(
    codes: Array,
    values: Collection[Any],
    name: str,
    known_levels: Levels = NO_LEVELS,
    max_level_count: int | None = None,
) -> Labels:
    """Return labels from codes into any list of values. The code −1 is a missing value.

    The levels are sorted, or else they are `known_levels`, those of a bound basis. More than `max_level_count` values
    are refused before any is converted.
    """
    _check_level_count(values, name, max_level_count)
    if isinstance(values, Array) and values.dtype.kind in "iu":
        return _convert_integers(values, name, known_levels, None).recode(codes)
    value_levels = to_levels(values, name, known_levels)
    if _should_encode_directly(len(codes), known_levels) and None not in value_levels:
        known_codes = known_levels.find_codes(value_levels)
        if known_codes.min(initial=0) >= 0:
            return Labels(known_codes, known_levels).recode(codes)
    return _sort_labels(value_levels).recode(codes)


def _sort_labels(row_levels: list[Any]) -> Labels:
    """Return the labels, with sorted levels, of rows that hold these levels."""
    if len(row_levels) > _MAX_LISTED_ROW_COUNT and set(map(type, row_levels)) in ({str}, {int}):
        order = sorted(range(len(row_levels)), key=row_levels.__getitem__)
        levels = Levels.from_sorted(map(row_levels.__getitem__, order))
        if all(map(operator.ne, levels, levels[1:], strict=False)):  # so each row has its own level
            return Labels(invert_permutation(np.array(order)), levels)
    levels = Levels.from_sorted(sort_levels(set(row_levels) - {None}))
    return Labels(levels.find_codes(row_levels), levels)


def _check_level_count(distinct_values: Collection[Any], name: str, max_level_count: int | None) -> None:
    if max_level_count is None or len(distinct_values) <= max_level_count:
        return
    if not isinstance(distinct_values, Array) or distinct_values.dtype == object:
        non_missing = itertools.filterfalse(is_missing, distinct_values)  # every NaN object is distinct
        if not list(itertools.islice(non_missing, max_level_count, max_level_count + 1)):
            return
    if max_level_count == MAX_LEVELS:
        check_level_count(len(distinct_values), name)
    raise ValueError(
        f"{name} has {len(distinct_values):,} distinct values, too many for class or fold labels; "
        "a numeric target needs another family"
    )


def _list_aliases(value: Any) -> list[Level]:
    """Return the levels other than `to_level(value)` that a basis may hold for the same value."""
    if isinstance(value, str):
        return [str(value)]  # a saved model may hold "Color.RED" for a member of a str Enum
    if isinstance(value, uuid.UUID):
        return [_decode_bytes(value.bytes)]  # polars has no UUID type, and reads such a column as bytes
    if isinstance(value, bytes) and len(value) == _UUID_BYTE_COUNT:
        return [str(uuid.UUID(bytes=value))]
    if type(value).__name__ == "Period":
        return [value.ordinal]  # a saved model may hold this for a period from Arrow or polars
    if type(value).__name__ == "Interval" and isinstance(value.left, numbers.Real):
        # pandas turns integer endpoints into floats in a column with a missing value.
        are_integers = float(value.left).is_integer() and float(value.right).is_integer()
        casts: tuple[Any, ...] = (int, float) if are_integers else ()
        return [str(type(value)(cast(value.left), cast(value.right), value.closed)) for cast in casts]
    return []


def _format_date(value: Any) -> str:
    """Return the ISO 8601 form in UTC, without trailing fields that are 0."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    # pandas' `asm8` keeps the nanoseconds.
    return str(np.datetime_as_string(np.datetime64(getattr(value, "asm8", value)), unit="auto"))


def _decode_bytes(value: bytes) -> str:
    """Return UTF-8 as its text, and any other bytes in hexadecimal."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return f"0x{value.hex()}"
