"""Arrow tables and columns, reduced to the types that Arrow's compute functions and narwhals support."""

import importlib
from typing import Any

import pyarrow as pa

from .schema import Key, make_keys

# Names of extension types
PERIOD = "pandas.period"
INTERVAL = "pandas.interval"
UUID = "arrow.uuid"

_VIEW_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def get_column_keys(schema: Any) -> tuple[Key, ...]:
    """Return the keys of a schema's columns, with the type `_StoredIndexKey` for a pandas or Dask index."""
    descriptors = (schema.pandas_metadata or {}).get("index_columns", ())
    # A RangeIndex is described by a dict, and has no column.
    return make_keys(schema.names, [name for name in descriptors if isinstance(name, str)])


def register_pandas_types() -> None:
    """Arrow recognises pandas' extension types only after this import, which pandas makes on its first conversion."""
    importlib.import_module("pandas.core.arrays.arrow.extension_types")


def get_column(table: Any, position: int) -> Any:
    """Return a column with its pandas extension type, even if the table was read before that type was registered."""
    column, field = table.column(position), table.field(position)
    extension_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if extension_name not in (PERIOD, INTERVAL) or isinstance(column.type, pa.BaseExtensionType):
        return column
    register_pandas_types()
    # Deserialising a schema resolves the extension types that its fields' metadata name.
    restored_schema = pa.ipc.read_schema(pa.schema([field]).serialize())
    return column.cast(restored_schema.field(0).type)


def get_value_type(column: Any) -> Any:
    """Return the type of a column's values, which may be dictionary-encoded."""
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def has_complete_dictionaries(column: Any) -> bool:
    """Return whether a column is dictionary-encoded, has a value in some row, and has no null in a dictionary."""
    if not pa.types.is_dictionary(column.type) or column.null_count == len(column):
        return False
    return not any(chunk.dictionary.null_count for chunk in column.chunks)


def decode_column(column: Any) -> Any:
    """Return the same values without dictionary encoding, extension types or view types. Times are in nanoseconds."""
    if pa.types.is_dictionary(column.type):
        # A null may be in the dictionary or in the indices, and `take` merges the two.
        chunks = [decode_column(chunk.dictionary).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array(chunks or [decode_column(pa.nulls(0, column.type.value_type))])
    if isinstance(column.type, pa.BaseExtensionType):
        return decode_column(column.cast(column.type.storage_type))
    if pa.types.is_time(column.type):
        return column.cast(pa.time64("ns"))
    return column.cast(_VIEW_TYPES[column.type]) if column.type in _VIEW_TYPES else column
