"""The table that `Model.effect` returns."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..bases import build_reader
from ..bases.base import concatenate_bases, format_column_name
from ..engine.grids import Axis, as_dates, build_mesh
from ..sources.chunk import Chunk, RowLocator
from ..sources.frames import Frame, as_frame
from ..sources.reader import RawBatch
from ..sources.schema import Key
from .decomposition import Effect
from .effects import Effects


def to_label_array(labels: Any) -> Array:
    """Return an array of labels. Mixed types get the dtype object, since NumPy would convert them all to text."""
    return np.array(labels, None if len(set(map(type, labels))) == 1 else object)


def build_effect_table(effects: Effects, term: Any, at: Any, tail_probability: float) -> dict[str, Array]:
    """Return the term's columns, then "effect", "lower" and "upper". The bounds of a lasso are NaN."""
    inference = effects.inference
    effect = effects.find_effect(term)
    # Any fit but a lasso raises here if it has no standard errors.
    error_models = None if inference.is_lasso else inference.error_models
    columns = effects.result.specification.columns
    axes = effects.build_grid_axes(effect.term)
    keys = sorted({*axis.keys for axis in axes}, key=columns.index)
    if at is None:
        points = effects.build_grid(effect, axes)
        inputs = _build_grid_inputs(axes, effects.result.training_summary.date_columns)
    else:
        points, inputs = _read_points(effect, at, keys, columns)

    values = np.zeros((len(effects.result.estimates), 0))
    half_widths = np.full((len(values), points.row_count), np.nan)
    if points.row_count:
        values, variances = effects.evaluate(effect, points)
        if error_models is not None and variances is not None:
            for output, error_model in enumerate(error_models):
                half_widths[output] = error_model.compute_half_width(tail_probability, variances[output])

    results = {"effect": values, "lower": values - half_widths, "upper": values + half_widths}
    table = {}
    for key in keys:
        name = format_column_name(key)
        table[f"{name}_" if name in results else name] = inputs[key]
    return table | {name: inference.stack_outputs(list(array)) for name, array in results.items()}


def _build_grid_inputs(axes: list[Axis], date_columns: frozenset[Key]) -> dict[Key, Array]:
    """The grid's points as users would give them: numbers, dates and labels."""
    numbers, codes = build_mesh(axes)
    inputs = {key: as_dates(values) if key in date_columns else values for key, values in numbers.items()}
    for axis in axes:
        if axis.levels is not None:
            for key, labels in axis.get_labels(codes[axis.key]).items():
                inputs[key] = to_label_array(labels.levels[: labels.codes.max() + 1])[labels.codes]
    return inputs


def _read_points(effect: Effect, at: Any, keys: list[Key], columns: tuple[Key, ...]) -> tuple[Chunk, dict[Key, Array]]:
    """Return the points `at` as a chunk, and as the caller's unconverted columns.

    `at` is a table with the model's `columns` or just the term's `keys`, or the values of the term's one column.
    """
    frame = as_frame(at, "at")
    matches_by_name = isinstance(keys[0], str) and set(keys) <= set(frame.keys)
    if len(frame.keys) == len(keys) and not matches_by_name:
        if len(frame.shape) > 1 and isinstance(frame.keys[0], str) and isinstance(keys[0], str):
            raise ValueError(f"at has the columns {list(frame.keys)}, but {effect.label} needs {keys}")
        frame = _expand_frame(frame, keys, columns)
    reader = build_reader(concatenate_bases(effect.term.atoms), columns)
    schema = reader.build_schema(frame.keys, frame.shape)
    inputs = {key: np.asarray(frame.column(schema.get_position(key))) for key in keys}
    return reader.read(RawBatch(frame), RowLocator("at")), inputs


def _expand_frame(frame: Frame, keys: list[Key], columns: tuple[Key, ...]) -> Frame:
    """Present a frame of just the columns `keys` as an array with all of the model's `columns`."""
    names = [format_column_name(key) for key in keys]
    positions = [list(frame.keys).index(name) for name in names] if set(names) == set(frame.keys) else range(len(keys))
    frame_positions = {columns.index(key): position for key, position in zip(keys, positions, strict=True)}
    shape = frame.shape[0], len(columns)
    return Frame(lambda position: frame.column(frame_positions[position]), tuple(range(len(columns))), shape)
