"""One view of arrays and tables: named or numbered columns of equal length."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
lazy import narwhals as nw
lazy import pandas as pd
lazy import pyarrow as pa

from .columns import is_instance
from .schema import Key, make_keys
lazy from . import arrow

_MAX_EXACT_INTEGER = 2**53  # float64 may round larger integers


class Frame(NamedTuple):
    column: Callable[[int], Any]  # returns the column at a position, as its library holds it
    keys: tuple[Key, ...]
    shape: tuple[int, ...]
    row_labels: Any = None  # a pandas index

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], keys: tuple[Key, ...] = (), row_labels: Any = None) -> Frame:
        """Return a frame that describes data, but has no columns to read."""
        return cls(().__getitem__, keys, shape, row_labels)

    def slice(self, start: int, stop: int) -> Frame:
        def slice_column(position: int) -> Any:
            column = self.column(position)
            return getattr(column, "iloc", column)[start:stop]

        shape = (len(range(self.shape[0])[start:stop]), *self.shape[1:])
        row_labels = None if self.row_labels is None else self.row_labels[start:stop]
        return Frame(slice_column, self.keys, shape, row_labels)


def as_frame(data: Any, name: str, required_keys: Collection[Key] = ()) -> Frame:
    """View an array, table, mapping of columns, or list of rows as a frame. `name` is used in error messages.

    `required_keys` are the columns that will be read. A pandas Series that has them in its index is one row.
    """
    if isinstance(data, Frame):
        return data
    if type(data) is Array and not data.dtype.names:
        return _wrap_array(data, name)
    data = _convert_named_tuple(unwrap_xarray(data))
    if required_keys and _is_row_series(data, required_keys):
        data = dict(data.items())
    if not isinstance(data, Array | list | tuple | range | Mapping):
        if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
            raise TypeError(f"{name} is a sparse matrix; pass a dense array, or use Categorical for indicators")
        frame = _wrap_pandas(data) or _wrap_table(data)
        if frame is not None:
            return frame
    if isinstance(data, Array | np.void) and data.dtype.names:
        return _wrap_mapping({field: data[field] for field in data.dtype.names}, name)
    if isinstance(data, list | tuple) and data and isinstance(_convert_named_tuple(data[0]), Mapping):
        return _wrap_mapping(_transpose_records(data, name), name)
    if isinstance(data, Mapping):
        return _wrap_mapping(data, name)
    array = _to_array(data, name)
    if array.ndim == 0 and array.dtype == object and not isinstance(data, str) and not hasattr(data, "isoformat"):
        raise TypeError(f"{name} must be an array, a list or a table, not {type(data).__name__}")
    return _wrap_array(array, name)


def is_chunked_xarray(data: Any) -> bool:
    return is_instance(data, "xarray", "DataArray") and bool(data.chunks)


def is_dask(data: object) -> bool:
    if is_chunked_xarray(data):
        return True
    return is_instance(data, "dask.array", "Array") or is_instance(data, "dask.dataframe", "DataFrame", "Series")


def unwrap_xarray(data: Any) -> Any:
    """Convert a DataArray to the equivalent pandas object, which computes a chunked one. Return other data as is."""
    if is_instance(data, "xarray", "DataArray"):
        return data.data if data.ndim > 2 else data.to_pandas()
    return data


def describe_xarray(array: Any) -> Frame:
    """Return the keys, shape and row labels that `as_frame` would give a DataArray, without reading its values."""
    keys = make_keys(array.get_index(array.dims[1]).tolist()) if array.ndim > 1 else _get_series_keys(array.name)
    return Frame.from_shape(array.shape, keys, array.get_index(array.dims[0]))


def require_aligned(frames: Mapping[str, Frame], within: Frame | None = None) -> None:
    """Raise ValueError if two pandas objects have the same row labels in different orders.

    If X is one chunk of a stream, the last frame is an argument's slice for it, and `within` is the entire argument.
    """
    indexes = [(name, frame.row_labels) for name, frame in frames.items() if frame.row_labels is not None]
    for position, (name, labels) in enumerate(indexes):
        for reference_name, reference_labels in indexes[:position]:
            if _is_misaligned(labels, reference_labels, within):
                raise ValueError(
                    f"{name} has the index labels of {reference_name} in another order, so the rows are misaligned; "
                    "align it with .loc[index], or pass .to_numpy() to match rows by position"
                )


def _is_misaligned(labels: Any, reference_labels: Any, within: Frame | None) -> bool:
    if labels.equals(reference_labels) or labels.nlevels != reference_labels.nlevels:
        return False
    if within is not None:
        # A chunk's labels identify its rows in `within`, unless they are the default 0, 1, …
        default_labels = reference_labels.to_frame().reset_index(drop=True).index
        if not reference_labels.equals(default_labels):
            return bool(reference_labels.isin(within.row_labels).all())
    if not labels[:1].isin(reference_labels).all():  # a cheap early exit for unrelated indexes
        return False
    return bool(labels.isin(reference_labels).all() and reference_labels.isin(labels).all())


def _get_series_keys(name: Any) -> tuple[Key, ...]:
    """Return a series' name as its only key, or 0 if it has no name, which polars represents as ""."""
    return (name if isinstance(name, str) and name else 0,)


def _is_row_series(data: Any, required_keys: Collection[Key]) -> bool:
    """Whether `data` is a pandas Series that holds one row of the required columns, as `frame.iloc[k]` does."""
    if not is_instance(data, "pandas", "Series") or data.name in required_keys:
        return False
    if data.index.inferred_type == "integer" and len(required_keys) == 1:
        return False
    if not set(required_keys) <= set(make_keys(data.index.tolist())):
        return False
    return isinstance(next(iter(required_keys)), str) or len(required_keys) == len(data)


def _wrap_pandas(data: Any) -> Frame | None:
    """Return None unless `data` is a pandas Series, DataFrame, Index or ordered Categorical."""
    if is_instance(data, "pandas", "Series"):
        return Frame(lambda _: data, _get_series_keys(data.name), data.shape, data.index)
    if is_instance(data, "pandas", "DataFrame"):
        names = data.columns.tolist()
        if data.columns.is_unique and all(isinstance(name, str) for name in names):  # access by name is faster
            return Frame(lambda position: data[names[position]], make_keys(names), data.shape, data.index)
        return Frame(lambda position: data.iloc[:, position], make_keys(names), data.shape, data.index)
    if is_instance(data, "pandas", "Index"):
        unlabelled = data.to_frame(index=False) if data.nlevels > 1 else data.to_series()
    elif is_instance(data, "pandas", "Categorical") and data.ordered:  # a NumPy array would lose its order
        unlabelled = pd.Series(data)
    else:
        return None
    return as_frame(unlabelled, "X")._replace(row_labels=None)


def _wrap_table(data: Any) -> Frame | None:
    """Return None unless `data` is a table or series of Arrow, or of a library that narwhals supports."""
    if is_instance(data, "pyarrow", "Array"):
        data = pa.chunked_array([data])
    if is_instance(data, "pyarrow", "RecordBatch"):
        data = pa.Table.from_batches([data])
    if is_instance(data, "pyarrow", "Table"):
        return Frame(partial(arrow.get_column, data), arrow.get_column_keys(data.schema), data.shape)
    table = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError("a lazy table cannot be used here; collect it, or pass a function that yields chunks")
    if isinstance(table, nw.Series):
        return Frame(lambda _: data, _get_series_keys(table.name), table.shape)
    if not isinstance(table, nw.DataFrame):
        return None
    names = table.columns
    return Frame(lambda position: table.get_column(names[position]).to_native(), make_keys(names), table.shape)


def _wrap_mapping(columns: Mapping[Any, Any], name: str) -> Frame:
    """View a mapping of columns as a frame. A mapping of scalars is one row."""
    if not any(np.iterable(column) and not isinstance(column, str | bytes) for column in columns.values()):
        columns = {key: [value] for key, value in columns.items()}
    frames = {
        f"{name} column {key!r}": as_frame(column, name) if np.iterable(column) else Frame.from_shape(())
        for key, column in columns.items()
    }
    shapes = sorted({frame.shape for frame in frames.values()})
    if len(shapes) != 1 or len(shapes[0]) != 1:
        raise ValueError(f"the columns of {name} must be 1-D and of one length, not of shapes {shapes}")
    require_aligned(frames)
    column_frames = list(frames.values())
    row_labels = next((frame.row_labels for frame in column_frames if frame.row_labels is not None), None)
    shape = (*shapes[0], len(column_frames))
    return Frame(lambda position: column_frames[position].column(0), make_keys(list(columns)), shape, row_labels)


def _wrap_array(array: Array, name: str) -> Frame:
    if array.ndim > 2:
        raise ValueError(f"{name} must be 1-D or 2-D, but has shape {array.shape}")
    if array.ndim == 0:
        array = array.reshape(1)
    columns = array.T if array.ndim == 2 else array[None]
    return Frame(columns.__getitem__, tuple(range(len(columns))), array.shape)


def _convert_named_tuple(row: Any) -> Any:
    """Convert a named tuple to a dict. Return other data as is."""
    return dict(zip(row._fields, row, strict=True)) if isinstance(row, tuple) and hasattr(row, "_fields") else row


def _transpose_records(items: Sequence[Any], name: str) -> dict[Any, list[Any]]:
    """Convert records to columns. A field that a record lacks is missing."""
    records = list(map(_convert_named_tuple, items))
    if not all(isinstance(record, Mapping) for record in records):
        raise TypeError(f"{name} mixes records with other rows")
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def _to_array(data: Any, name: str) -> Array:
    if isinstance(data, Array):
        return data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    try:
        array = np.asarray(data)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    # NumPy would turn the numbers beside a string into strings, and round large integers beside a float.
    kind = array.dtype.kind
    is_lossy = kind in "US" or (kind == "f" and (np.abs(array) >= _MAX_EXACT_INTEGER).any())
    return np.array(data, object) if is_lossy else array
