"""Read the columns that a model uses from one batch of the user's data, and validate them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_LEVELS, check_level_count, is_integer
from .chunk import CLASS_KEY, FOLD_KEY, Chunk, Interval, RowLocator
from .classes import encode_classes, stack_class_offsets
from .column_statistics import ColumnStatistics
from .columns import read_labels, read_numbers, read_untyped
from .frames import Frame, as_frame, require_aligned
from .levels import UNSEEN, Level, Levels, LevelUnion, as_levels
from .matching import require_distinct_values
from .schema import Key, Schema, get_data_positions
from .times import describe_unit_mismatch
from .values import NO_LEVELS, Labels
from .weights import HasLossConstant

# The maximum number of distinct labels in y or folds. It exceeds the limits on classes and folds, which apply only
# after the rows of weight 0 are dropped.
_MAX_ARGUMENT_LEVELS = 10_000


class RawBatch(NamedTuple):
    """Data as the user holds them. All fields but X may name columns of X."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    offset: Any = None
    folds: Any = None


class Target(HasLossConstant, Protocol):
    """The part of `Family` that a source uses to read and validate y and the offset."""

    @property
    def has_class_target(self) -> bool: ...

    @property
    def has_class_outputs(self) -> bool: ...

    @property
    def classes(self) -> tuple[Level, ...] | None: ...

    def check_outputs(self, row_count: int, output_count: int, /) -> None: ...

    def find_invalid_targets(self, y: Array, low: float, high: float, /) -> tuple[Array, str] | None:
        """Return a mask of the values outside the support and the reason, or None. y lies in [low, high]."""


def get_column_names(argument: Any) -> list[str]:
    """Return the columns that a `y`, `sample_weight` or `offset` argument names; none if it holds data."""
    if argument is None or type(argument) is Array:
        return []
    if isinstance(argument, str):
        return [argument]
    is_name_list = isinstance(argument, list | tuple) and all(isinstance(item, str) for item in argument)
    return list(argument) if is_name_list else []


def as_class_labels(y: Any) -> Any:
    """Interpret a list of several strings as labels, and not as column names."""
    return np.array(y, object) if len(get_column_names(y)) > 1 else y


def is_scalar(argument: Any) -> bool:
    return is_integer(argument) or isinstance(argument, float | np.floating)


def is_data(argument: Any) -> bool:
    """Whether an argument holds a value for each row, and not a constant or column names."""
    return argument is not None and not is_scalar(argument) and not get_column_names(argument)


def as_matching_frame(argument: Any, name: str, x_shape: tuple[int, ...], part: str = "") -> Frame:
    """Convert an argument to a frame, which must have one row for each row of X."""
    frame = as_frame(argument, name)
    if frame.shape[0] != x_shape[0]:
        location = f" in {part}" if part else ""
        raise ValueError(f"{name} has shape {frame.shape}, but X has shape {x_shape}{location}: the rows must match")
    return frame


@dataclass
class Reader:
    """Converts a `RawBatch` to a validated `Chunk`."""

    numeric_keys: tuple[Key, ...]
    label_keys: tuple[Key, ...]
    positional_keys: tuple[Key, ...] | None = None  # the columns, in order, of a batch that has no names to match
    target: Target | None = None
    drop_missing: bool = False
    missing_advice: str = ""  # appended to the error about a missing value
    units: dict[Key, str] = field(default_factory=dict)  # the units that the basis has learned
    fill_values: dict[Key, Any] = field(default_factory=dict)  # of the columns that accept missing values
    known_levels: dict[Key, Levels] = field(default_factory=dict)  # of the bound categories and classes
    unlearned_keys: set[Key] = field(default_factory=set)  # the columns whose levels a category has yet to learn
    classes: tuple[Level, ...] | None = None  # None until they are learned, and for a numeric target
    has_class_offsets: bool = False  # the offset has one column for each class
    keeps_missing: bool = False  # all columns accept missing values, and their fill values are not learned yet
    computes_fingerprint: bool = False
    has_frequency_weights: bool = False
    is_untyped: bool = False  # read each numeric key as numbers or as labels, whichever it holds (`read_untyped`)

    @property
    def has_class_target(self) -> bool:
        return self.target is not None and self.target.has_class_target

    def read(self, batch: RawBatch, locator: RowLocator, bounds: dict[Key, Interval] | None = None) -> Chunk:
        """Read one batch. With `bounds`, its rows are known to be valid and within them, and are not scanned."""
        frame = as_frame(batch.X, "X")
        schema = self.build_schema(frame.keys, frame.shape, locator.part)
        chunk = Chunk(
            frame.shape[0],
            {},
            locator=locator,
            is_imputed=not self.keeps_missing,
            is_untyped=self.is_untyped,
            has_frequency_weights=self.has_frequency_weights,
            has_fingerprint=self.computes_fingerprint,
            bounds=bounds,
        )
        self._read_features(frame, schema, chunk)
        self._read_arguments(batch, _ArgumentReader(frame, schema, locator), chunk)
        if self.keeps_missing or self.fill_values:
            self._impute_missing(chunk)
        if chunk.row_count and bounds is None:
            chunk = self._validate_rows(chunk)
        self.encode_target(chunk)
        return chunk

    def encode_target(self, chunk: Chunk) -> None:
        """Set `chunk.targets` to the class codes, if the target holds labels and the classes are known."""
        if self.classes is not None and CLASS_KEY in chunk.label_columns:
            chunk.targets = [encode_classes(chunk.label_columns[CLASS_KEY], self.classes, chunk.locator)]

    def add_known_levels(self, key: Key, levels: tuple[Level, ...]) -> None:
        levels = as_levels(levels)
        self.known_levels[key] = self.known_levels.get(key, levels).extend(levels)

    def check_level_counts(self, level_unions: dict[Key, LevelUnion]) -> None:
        """Refuse more levels than a basis can learn, before the pass that collects them has ended."""
        check_level_count(sum(level_unions[key].min_level_count for key in self.unlearned_keys), "X")

    def check_levels(self, levels: dict[Key, Levels]) -> None:
        """Refuse a column that holds one value under two types, unless the basis already lists all of its levels."""
        for key, column_levels in levels.items():
            if key not in self.known_levels or UNSEEN in self.known_levels[key]:
                require_distinct_values(column_levels, _describe_column(key))

    def build_schema(self, keys: tuple[Key, ...], shape: tuple[Any, ...], part: str = "") -> Schema:
        """Return the schema that finds the reader's columns among `keys`: by name if possible, else by position."""
        expected_keys = self.positional_keys
        if expected_keys is None:
            return Schema(keys)
        schema = Schema(keys).with_labels_as_names(expected_keys)
        expects_names = isinstance(expected_keys[0], str)
        if schema.has_names and expects_names:
            return schema
        if len(schema.data_positions) != len(expected_keys):
            names = f" {list(expected_keys)}" if expects_names else ""
            raise ValueError(f"{part or 'X'} has shape {shape}, but (n, {len(expected_keys)}) is needed{names}")
        if not expects_names:
            return schema
        # X has no names, so give its columns those of the training columns, in order.
        positional_schema = Schema(expected_keys)
        positional_schema.has_names = False
        return positional_schema

    def _read_features(self, frame: Frame, schema: Schema, chunk: Chunk) -> None:
        locator = chunk.locator
        for key in self.numeric_keys:
            column = frame.column(_find_position(schema, key, locator))
            name = _describe_column(key)
            if self.is_untyped:
                chunk.numeric_columns[key], unit, chunk.label_columns[key] = read_untyped(column, name, chunk.row_count)
            else:
                chunk.numeric_columns[key], unit = read_numbers(column, name, locator)
            if unit is None or not chunk.row_count:
                continue
            chunk.units[key] = unit
            mismatch = describe_unit_mismatch(unit, self.units[key], schema.has_names) if key in self.units else None
            if mismatch:
                location = f" in {locator.part}" if locator.part else ""
                raise ValueError(f"{name}{location} {mismatch}")
        for key in self.label_keys:
            column = frame.column(_find_position(schema, key, locator))
            is_unlearned = key in self.unlearned_keys
            chunk.label_columns[key] = read_labels(
                column,
                _describe_column(key),
                self.known_levels.get(key, NO_LEVELS),
                MAX_LEVELS if is_unlearned else None,
                with_order=is_unlearned,
            )

    def _read_arguments(self, batch: RawBatch, arguments: _ArgumentReader, chunk: Chunk) -> None:
        if batch.y is not None and self.has_class_target:
            known_classes = self.known_levels.get(CLASS_KEY, NO_LEVELS)
            chunk.label_columns[CLASS_KEY] = arguments.read_labels(batch.y, "y", known_classes)
            chunk.targets = [np.broadcast_to(0.0, chunk.row_count)]  # until `encode_target` replaces it
        elif batch.y is not None and self.target is not None:
            chunk.targets = arguments.read_columns(batch.y, "y")
            self.target.check_outputs(chunk.row_count, len(chunk.targets))
        if batch.folds is not None:
            chunk.label_columns[FOLD_KEY] = arguments.read_labels(batch.folds, "folds")
        if batch.sample_weight is not None:
            chunk.sample_weight = arguments.read_vector(batch.sample_weight, "sample_weight")
        if batch.offset is not None and self.has_class_offsets:
            chunk.offset = arguments.read_class_offsets(batch.offset, self.classes)
        elif batch.offset is not None:
            chunk.offset = arguments.read_vector(batch.offset, "offset")
        require_aligned(arguments.frames)

    def _impute_missing(self, chunk: Chunk) -> None:
        """Give missing labels a level, and replace missing numbers by their fill values."""
        keys = dict.fromkeys((*self.numeric_keys, *self.label_keys) if self.keeps_missing else self.fill_values)
        for key in keys.keys() & chunk.label_columns:
            chunk.label_columns[key] = chunk.label_columns[key].with_missing_level()
        numeric_keys = [key for key in keys if key in chunk.numeric_columns]
        if not numeric_keys or not chunk.row_count:
            return
        statistics = chunk.statistics.numeric_columns
        for key in numeric_keys:
            if not statistics[key].is_finite:
                values = chunk.numeric_columns[key]
                chunk.missing_masks[key] = np.isnan(values)
                fill_value = np.float64(self.fill_values.get(key) or 0.0)
                chunk.numeric_columns[key] = np.where(chunk.missing_masks[key], fill_value, values)
                chunk.reset_statistics()

    def _validate_rows(self, chunk: Chunk) -> Chunk:
        if _may_have_absent_rows(chunk):
            chunk = self._drop_absent_rows(chunk)
        if chunk.row_count:
            self._check_ranges(chunk)
        return chunk

    def _drop_absent_rows(self, chunk: Chunk) -> Chunk:
        """Drop the rows of weight 0. Drop or refuse those with a missing value, and refuse infinite values."""
        missing_masks = [
            (_describe_column(key), labels.codes < 0)
            for key, labels in chunk.label_columns.items()
            if labels.codes.min() < 0
        ]
        for name, values, statistics in _iter_named_arrays(chunk):
            if not statistics.is_finite:
                _reject_rows(name, values, np.isinf(values), chunk, "every value must be finite")
                missing_masks.append((name, np.isnan(values)))
        if missing_masks and not self.drop_missing:
            row, name = min((int(np.argmax(mask)), name) for name, mask in missing_masks)
            raise ValueError(
                f"{name} has a missing value (NaN, null or masked) at {chunk.locator(row)}{self.missing_advice}"
            )
        weight_statistics = chunk.statistics.sample_weight
        has_positive_weights = weight_statistics is None or weight_statistics.low > 0
        is_present = None if has_positive_weights else np.asarray(chunk.sample_weight) != 0
        for _, mask in missing_masks:
            is_present = ~mask if is_present is None else is_present & ~mask
        return chunk if is_present is None or is_present.all() else chunk.take(np.flatnonzero(is_present))

    def _check_ranges(self, chunk: Chunk) -> None:
        """Refuse invalid weights, and targets outside the family's support."""
        statistics = chunk.statistics
        weights = chunk.sample_weight
        if weights is not None and statistics.sample_weight is not None and statistics.sample_weight.low < 0:
            _reject_rows("sample_weight", weights, weights < 0, chunk, "a weight cannot be negative")
        if weights is not None and self.has_frequency_weights and weights.dtype.kind == "f":
            reason = 'weight_type="frequency" requires whole numbers'
            _reject_rows("sample_weight", weights, weights != np.rint(weights), chunk, reason)
        if self.target is None:
            return
        for y, (low, high, _) in zip(chunk.targets, statistics.targets, strict=True):
            violation = self.target.find_invalid_targets(y, low, high)
            if violation is not None:
                is_invalid, reason = violation
                _reject_rows("y", y, is_invalid, chunk, reason)


class _ArgumentReader:
    """Reads the y, sample_weight, offset and folds that belong to one batch of X."""

    def __init__(self, frame: Frame, schema: Schema, locator: RowLocator) -> None:
        self.frames = {"X": frame}  # each argument that is read is added, for `require_aligned`
        self.row_count = frame.shape[0]
        self.schema = schema
        self.locator = locator

    def _find_columns(self, argument: Any, name: str) -> list[tuple[Any, str]]:
        """Return each of the argument's columns as its library holds it, with its name for error messages."""
        X = self.frames["X"]
        keys = get_column_names(argument)
        if keys and self.schema.has_names:
            positions = [_find_position(self.schema, key, self.locator) for key in keys]
            return [(X.column(k), f"{name} (column {key!r})") for k, key in zip(positions, keys, strict=True)]
        if isinstance(argument, str):
            raise ValueError(f"{name} names the column {argument!r}, but X has no column names")
        frame = as_matching_frame(argument, name, X.shape, self.locator.part)
        self.frames[name] = frame
        return [(frame.column(position), name) for position in get_data_positions(frame.keys)]

    def read_columns(self, argument: Any, name: str) -> list[Array]:
        return [read_numbers(column, label, self.locator)[0] for column, label in self._find_columns(argument, name)]

    def read_labels(self, argument: Any, name: str, known_levels: Levels = NO_LEVELS) -> Labels:
        columns = self._find_columns(as_class_labels(argument), name)
        if len(columns) != 1:
            raise ValueError(f"{name} has {len(columns)} columns, but one column of labels is needed")
        return read_labels(*columns[0], known_levels, _MAX_ARGUMENT_LEVELS)

    def read_vector(self, argument: Any, name: str) -> Array:
        if is_scalar(argument):
            return np.broadcast_to(float(argument), self.row_count)
        columns = self.read_columns(argument, name)
        if len(columns) != 1:
            raise ValueError(f"{name} has shape {(self.row_count, len(columns))}, but {(self.row_count,)} is needed")
        return columns[0]

    def read_class_offsets(self, offset: Any, classes: tuple[Level, ...] | None) -> Array | None:
        """Return the offset as (n, classes). The number 0 means no offset, whatever the number of classes."""
        if not is_scalar(offset):
            columns = self.read_columns(offset, "offset")
        elif offset != 0:
            columns = [self.read_vector(offset, "offset")]
        else:
            return None
        return stack_class_offsets(columns, self.row_count, None if classes is None else len(classes))


def _describe_column(key: Key) -> str:
    return str(key).removeprefix("\0") if key in (CLASS_KEY, FOLD_KEY) else f"X column {key!r}"


def _find_position(schema: Schema, key: Key, locator: RowLocator) -> int:
    try:
        return schema.get_position(key)
    except ValueError as error:
        raise ValueError(f"{locator.part}: {error}" if locator.part else str(error)) from None


def _may_have_absent_rows(chunk: Chunk) -> bool:
    """Whether the chunk has a non-finite value, a weight that is not positive, or labels, which may be missing."""
    numeric_columns, targets, sample_weight, offsets, _ = chunk.statistics
    for statistics in (*numeric_columns.values(), *targets, *offsets):
        if not statistics.is_finite:
            return True
    if sample_weight is not None and not (sample_weight.is_finite and sample_weight.low > 0):
        return True
    return bool(chunk.label_columns)


def _iter_named_arrays(chunk: Chunk) -> Iterator[tuple[str, Array, ColumnStatistics]]:
    """Yield each numeric array of the chunk with its name for error messages and its statistics."""
    statistics = chunk.statistics
    for key, values in chunk.numeric_columns.items():
        yield _describe_column(key), values, statistics.numeric_columns[key]
    for index, values in enumerate(chunk.targets):
        yield "y" if len(chunk.targets) == 1 else f"y column {index}", values, statistics.targets[index]
    if chunk.sample_weight is not None and statistics.sample_weight is not None:
        yield "sample_weight", chunk.sample_weight, statistics.sample_weight
    for index, values in enumerate(chunk.offset_columns):
        yield "offset", values, statistics.offsets[index]


def _reject_rows(name: str, values: Array, is_invalid: Array, chunk: Chunk, reason: str) -> None:
    """Raise ValueError for the first invalid row, if there is one."""
    if is_invalid.any():
        row = int(np.argmax(is_invalid))
        value = f"infinite ({values[row]})" if np.isinf(values[row]) else values[row]
        raise ValueError(f"{name} is {value} at {chunk.locator(row)}, but {reason}")
