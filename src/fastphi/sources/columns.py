"""The one conversion from a column, as any library holds it, to numbers or labels.

The library's own mask identifies the null rows. Only the others are converted, so a null is never read as a value.
"""

import contextlib
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
lazy import narwhals as nw
lazy import pyarrow as pa

from .factorization import factorize_integers, factorize_objects, iter_slices, take_codes
from .levels import Levels
from .text_columns import factorize_arrow_text, factorize_polars_text
from .times import NUMBER, get_zone_name, infer_unit
from .values import NO_LEVELS, Labels, RowDescriber, from_codes, to_labels, to_levels, to_numbers, to_seconds
lazy from . import arrow

# `Labels.order` of an untyped column whose dtype is categorical.
DECLARED_CATEGORICAL = ("\0declared",)


def is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Like `isinstance`, without importing a library that the caller has not imported."""
    module = sys.modules.get(module_name)
    return module is not None and any(isinstance(value, getattr(module, name, ())) for name in class_names)


def read_numbers(column: Any, name: str, describe_row: RowDescriber) -> tuple[Array, str | None]:
    """Return the values, with NaN for missing ones, and their unit. The unit is None if all are missing."""
    if type(column) is Array and column.dtype.kind in "fiub":
        return to_numbers(column, name), NUMBER
    non_null = _extract_values(column, name, as_numbers=True)
    numbers = to_numbers(non_null.values, name, lambda index: describe_row(non_null.find_row(index)))
    unit = non_null.zone or infer_unit(non_null.values)
    # Testing the first value alone usually avoids a scan.
    is_all_missing = unit == NUMBER and np.isnan(numbers[:1]).all() and np.isnan(numbers).all()
    if non_null.codes is not None:
        numbers = numbers[non_null.codes]
    return non_null.insert_nulls(numbers, np.nan), None if is_all_missing else unit


def read_labels(
    column: Any,
    name: str,
    known_levels: Levels = NO_LEVELS,
    max_level_count: int | None = None,
    *,
    with_order: bool = True,
) -> Labels:
    """Return the column as labels. A value keeps the spelling that it has in `known_levels`, those of a bound basis.

    Without `with_order`, the time does not depend on the categories that the column declares but no row holds.
    """
    non_null = _extract_values(column, name, as_numbers=False)
    if non_null.codes is None:
        labels = to_labels(non_null.values, name, known_levels, max_level_count)
    else:
        labels = from_codes(non_null.codes, non_null.values, name, known_levels, max_level_count)
    order = Levels(to_levels(_get_declared_order(column, name), name)) if with_order else ()
    return Labels(non_null.insert_nulls(labels.codes, -1), labels.levels, order)


def read_untyped(column: Any, name: str, row_count: int) -> tuple[Array, str | None, Labels]:
    """Return a column's numbers, unit and labels. A numeric column has only missing labels, and any other only NaN."""
    type_name = str(getattr(column, "dtype", None) or getattr(column, "type", "")).lower()
    is_declared_categorical = type_name.startswith(("categor", "enum", "dictionary"))
    is_period = "pandas.period" in type_name  # an Arrow period column is read as levels, like a pandas one
    if not is_declared_categorical and not is_period:
        with contextlib.suppress(TypeError):
            numbers, unit = read_numbers(column, name, str)
            return numbers, unit, Labels(np.broadcast_to(np.int32(0), row_count), [None])
    labels = read_labels(column, name)._replace(order=DECLARED_CATEGORICAL if is_declared_categorical else ())
    return np.broadcast_to(np.nan, row_count), None, labels


def _get_declared_order(column: Any, name: str) -> list[Any]:
    """Return the categories of an ordered categorical, in order; none for any other column."""
    if is_instance(column, "pandas", "Series"):
        if not hasattr(column.dtype, "pyarrow_dtype"):
            return column.cat.categories.tolist() if getattr(column.dtype, "ordered", False) else []
        column = column.array.__arrow_array__()
    if is_instance(column, "pyarrow", "ChunkedArray"):
        if not getattr(column.type, "ordered", False):
            return []
        dictionaries = pa.chunked_array([chunk.dictionary for chunk in column.chunks], column.type.value_type)
        codes, levels, _ = read_labels(dictionaries, name)
        return [levels[code] for code in dict.fromkeys(codes.tolist()) if code >= 0]
    return column.dtype.categories.to_list() if is_instance(getattr(column, "dtype", None), "polars", "Enum") else []


class _NonNullValues(NamedTuple):
    """The rows of a column that are not null, as NumPy arrays."""

    values: Array  # one for each such row; with `codes`, the distinct values
    null_mask: Array | None = None  # over all rows
    codes: Array | None = None  # each non-null row's index in `values`
    zone: str | None = None  # the time zone of dates, whose `values` are in UTC

    def insert_nulls(self, converted: Array, null_value: float) -> Array:
        """Expand an array with an entry for each non-null row to all rows."""
        if self.null_mask is None:
            return converted
        result = np.full(len(self.null_mask), null_value, np.float64 if np.isnan(null_value) else converted.dtype)
        result[~self.null_mask] = converted
        return result

    def find_row(self, value_index: int) -> int:
        """Return the first row of the column that holds `values[value_index]`."""
        row = value_index if self.codes is None else int(np.argmax(self.codes == value_index))
        return row if self.null_mask is None else int(np.flatnonzero(~self.null_mask)[row])


def _extract_values(column: Any, name: str, as_numbers: bool) -> _NonNullValues:
    if isinstance(column, np.ma.MaskedArray):
        return _NonNullValues(column.compressed(), np.ma.getmaskarray(column))
    if isinstance(column, Array):
        return _NonNullValues(column)
    if is_instance(column, "pandas", "Series"):
        return _extract_pandas(column, name, as_numbers)
    if is_instance(column, "pyarrow", "ChunkedArray"):
        return _extract_arrow(column, name, as_numbers)
    if is_instance(column, "polars", "Series"):
        return _extract_polars(column, name, as_numbers)
    return _extract_narwhals(column, name, as_numbers)


def _to_object_array(values: Any) -> Array:
    return np.fromiter(values, object, len(values))


def _extract_pandas(series: Any, name: str, as_numbers: bool) -> _NonNullValues:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return _NonNullValues(series.to_numpy())
    if hasattr(dtype, "pyarrow_dtype"):
        return _extract_arrow(series.array.__arrow_array__(), name, as_numbers)
    if getattr(dtype, "storage", None) == "pyarrow" and not series.hasnans:
        return _extract_arrow_text(series.array.__arrow_array__())
    null_mask = np.asarray(series.isna()) if series.hasnans else None
    if null_mask is not None:
        series = series[~null_mask]
    if dtype.kind in "fiub":
        return _NonNullValues(series.to_numpy(), null_mask)
    if getattr(dtype, "tz", None) is not None:
        return _NonNullValues(series.dt.tz_convert(None).to_numpy(), null_mask, zone=get_zone_name(dtype.tz))
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        codes, used_indices = factorize_integers(series.array.codes)
        distinct_values = dtype.categories.take(used_indices)
    else:
        codes, distinct_values = series.factorize()
    return _NonNullValues(np.asarray(distinct_values), null_mask, codes)


def _extract_narwhals(column: Any, name: str, as_numbers: bool) -> _NonNullValues:
    series = nw.from_native(column, series_only=True)
    if series.null_count() == len(series):
        return _NonNullValues(np.zeros(0), np.ones(len(series), bool))
    null_mask = None
    if series.null_count():
        null_mask = series.is_null().to_numpy()
        series = series.drop_nulls()
    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"{name} holds {dtype}, which is neither a number nor a level")
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128):  # NumPy has no such types
        values = series.cast(nw.Float64).to_numpy() if as_numbers else _to_object_array(series.to_list())
        return _NonNullValues(values, null_mask)
    if dtype == nw.Time:  # datetime.time has no nanoseconds
        return _NonNullValues(to_seconds(series.cast(nw.Int64).to_numpy().view("timedelta64[ns]")), null_mask)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        zone = getattr(dtype, "time_zone", None)
        return _NonNullValues(series.to_numpy(), null_mask, zone=zone and get_zone_name(zone))  # times come as UTC
    if series.implementation.is_pyarrow():
        return _extract_arrow_text(series.to_native())._replace(null_mask=null_mask)
    if series.implementation.is_polars() and (factorized := factorize_polars_text(series.to_native())):
        return _NonNullValues(_to_object_array(factorized[1].to_list()), null_mask, factorized[0])
    distinct_values = series.unique(maintain_order=True).to_list()
    codes = series.replace_strict(distinct_values, range(len(distinct_values)), return_dtype=nw.Int32)
    return _NonNullValues(_to_object_array(distinct_values), null_mask, codes.to_numpy())


def _extract_arrow_text(column: Any) -> _NonNullValues:
    """Factorise a chunked array of strings without nulls."""
    factorized = factorize_arrow_text(column)
    if factorized is None:
        encoded = column.combine_chunks().dictionary_encode()
        factorized = encoded.indices.to_numpy(), encoded.dictionary
    codes, distinct_values = factorized
    return _NonNullValues(distinct_values.to_numpy(zero_copy_only=False), None, codes)


def _extract_arrow_dictionary(column: Any, name: str) -> _NonNullValues:
    """Read the labels of a non-empty column whose dictionaries have no nulls. Only their used entries are converted."""
    codes = np.empty(len(column) - column.null_count, np.int32)
    used_entries = []
    first_row = first_code = 0
    for chunk in column.chunks:
        chunk_codes, used_indices = factorize_integers(chunk.indices.drop_null().to_numpy())
        np.add(chunk_codes, first_code, out=codes[first_row : first_row + len(chunk_codes)])
        used_entries.append(arrow.decode_column(chunk.dictionary).take(used_indices))
        first_row += len(chunk_codes)
        first_code += len(used_indices)
    entries = _extract_narwhals(pa.chunked_array(used_entries), name, as_numbers=False)
    if entries.codes is None and column.num_chunks > 1:  # a value that several chunks hold must count as one level
        entries = _factorize_entries(entries)
    if entries.codes is not None:
        take_codes(entries.codes, codes, out=codes)
    return entries._replace(null_mask=column.is_null().to_numpy() if column.null_count else None, codes=codes)


def _factorize_entries(entries: _NonNullValues) -> _NonNullValues:
    if entries.values.dtype == object:
        codes, distinct_objects = factorize_objects(entries.values)
        return entries._replace(values=_to_object_array(distinct_objects), codes=codes)
    distinct_values, codes = np.unique(entries.values, return_inverse=True)
    return entries._replace(values=distinct_values, codes=codes.astype(np.int32))


def _extract_arrow(column: Any, name: str, as_numbers: bool) -> _NonNullValues:
    value_type = arrow.get_value_type(column)
    extension_name = getattr(value_type, "extension_name", None)
    is_period_level = extension_name == arrow.PERIOD and not as_numbers  # as a number, a period is its ordinal
    try:
        if not as_numbers and extension_name is None and arrow.has_complete_dictionaries(column):
            return _extract_arrow_dictionary(column, name)
        decoded = arrow.decode_column(column)
        if extension_name not in (arrow.UUID, arrow.INTERVAL) and not is_period_level:
            return _extract_narwhals(decoded, name, as_numbers)
        null_mask = decoded.is_null().to_numpy() if decoded.null_count else None
        if extension_name == arrow.UUID:
            encoded = decoded.drop_null().combine_chunks().dictionary_encode()
            distinct_values = encoded.dictionary.cast(value_type).to_pylist()
            return _NonNullValues(_to_object_array(distinct_values), null_mask, encoded.indices.to_numpy())
        series = decoded.drop_null().cast(value_type).to_pandas()
        return _extract_pandas(series, name, as_numbers)._replace(null_mask=null_mask)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise TypeError(f"{name} has the Arrow type {column.type}, which cannot be read: {error}") from error


def _extract_polars(series: Any, name: str, as_numbers: bool) -> _NonNullValues:
    dtype = series.dtype
    if dtype.is_extension():
        return _extract_polars_extension(series, name, as_numbers)
    if not is_instance(dtype, "polars", "Categorical", "Enum"):
        return _extract_narwhals(series, name, as_numbers)
    null_mask = series.is_null().to_numpy() if series.null_count() else None
    series = series.drop_nulls()
    codes, used_indices = factorize_integers(series.to_physical().to_numpy())
    example_rows = np.empty(len(used_indices), np.intp)
    for rows in iter_slices(len(codes)):
        example_rows[codes[rows]] = np.arange(*rows.indices(len(codes)))
    return _NonNullValues(_to_object_array(series.gather(example_rows).to_list()), null_mask, codes)


def _extract_polars_extension(series: Any, name: str, as_numbers: bool) -> _NonNullValues:
    if not series.dtype.ext_name().startswith("pandas."):
        return _extract_narwhals(series.ext.storage(), name, as_numbers)
    arrow.register_pandas_types()
    return _extract_arrow(pa.chunked_array([series.to_arrow()]), name, as_numbers)
