"""Map a column's name or position to the column of X that it means."""

import difflib
import re
from collections.abc import Collection, Sequence
from typing import Any

from ..checks import is_integer

Key = str | int  # a column's name, or its position if the columns have no names
_DUPLICATE = -1  # replaces the position of a name that several columns share
# The names under which pandas and Dask store an unnamed index. polars keeps them, without the file's metadata.
_STORED_INDEX_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")


class _LabelKey(str):
    """The key of a column that pandas labels by a number or a tuple."""

    __slots__ = ()


class _PositionKey(int):
    """The key of a column that pandas labels by its position."""


class _StoredIndexKey(str):
    """The key of a column that holds the index of a pandas or Dask frame. It is read only if it is named."""

    __slots__ = ()


def make_keys(names: Sequence[Any], index_names: Collection[str] = ()) -> tuple[Key, ...]:
    """Return each column's key: its name as text, or its position if no column has a name.

    A key's subclass records how the column was labelled. `index_names` are the columns that hold a stored index.
    """
    if all(name is None for name in names):
        return tuple(range(len(names)))
    if all(is_integer(name) and name == position for position, name in enumerate(names)):
        return tuple(map(_PositionKey, names))
    return tuple([_make_name_key(name, index_names) for name in names])


def _make_name_key(name: Any, index_names: Collection[str]) -> str:
    if not isinstance(name, str):
        return _LabelKey(name)
    is_index = name in index_names or (name.startswith("__") and _STORED_INDEX_PATTERN.fullmatch(name))
    return _StoredIndexKey(name) if is_index else str(name)


def to_plain_key(key: Key) -> Key:
    return str(key) if isinstance(key, str) else int(key)


def get_data_positions(keys: tuple[Key, ...]) -> Sequence[int]:
    """Return the positions of the columns that are not a stored index."""
    if _StoredIndexKey not in map(type, keys):
        return range(len(keys))
    return [position for position, key in enumerate(keys) if not isinstance(key, _StoredIndexKey)]


class Schema:
    """The columns of X."""

    def __init__(self, keys: tuple[Key, ...], reserved_keys: frozenset[Key] = frozenset()) -> None:
        self.typed_keys = keys  # as `make_keys` returns them
        self.keys = tuple(map(to_plain_key, keys))
        self.reserved_keys = reserved_keys  # the target, weight, offset and fold columns
        self.has_names = str in map(type, self.keys)
        self.data_positions = get_data_positions(keys) if self.has_names else range(len(keys))
        self.feature_keys = self.keys  # the columns that `on=None` selects
        if reserved_keys or len(self.data_positions) < len(keys):
            data_keys = (self.keys[position] for position in self.data_positions)
            self.feature_keys = tuple(key for key in data_keys if key not in reserved_keys)
        self._position_by_name: dict[Key, int] = {}
        if self.has_names:
            for position, key in enumerate(self.keys):
                self._position_by_name[key] = _DUPLICATE if key in self._position_by_name else position

    def with_labels_as_names(self, required_keys: tuple[Key, ...]) -> Schema:
        """Treat pandas' labels 0, 1, … as the names "0", "1", …, if those are the required keys."""
        if not self.typed_keys or not isinstance(self.typed_keys[0], _PositionKey):
            return self
        labels = tuple(map(_LabelKey, self.keys))
        return Schema(labels, self.reserved_keys) if required_keys and set(required_keys) <= set(labels) else self

    def get_position(self, key: Key) -> int:
        """Return the position of a column, or raise ValueError if it is absent or ambiguous."""
        if isinstance(key, int):
            return self._resolve_integer(key)
        if key not in self._position_by_name:
            names = [name for name in self.keys if isinstance(name, str)]
            if not names:
                raise ValueError(f"column {key!r} is needed, but X has no column names")
            matches = difflib.get_close_matches(key, names, 1)
            hint = f"did you mean {matches[0]!r}?" if matches else f"its columns are {names[:20]}"
            raise ValueError(f"X has no column {key!r}; {hint}")
        if self._position_by_name[key] == _DUPLICATE:
            raise ValueError(f"X has more than one column named {key!r}")
        return self._position_by_name[key]

    def _resolve_integer(self, key: int) -> int:
        """An integer is a position, or the label of a pandas column."""
        column_count = len(self.data_positions)
        is_position = -column_count <= key < column_count
        label_position = self._position_by_name.get(str(key))
        if label_position is not None and isinstance(self.typed_keys[label_position], _LabelKey):
            if is_position and label_position != self.data_positions[key]:
                raise ValueError(
                    f"column {key} is ambiguous: X has a column named {key} at position {label_position}; "
                    f"write on='{key}' for the name, or pass X.to_numpy() for positions"
                )
            return self.get_position(str(key))
        if not is_position:
            raise ValueError(f"column {key} is needed, but X has {column_count} column(s)")
        return self.data_positions[key]
