"""A term's features on a grid over the training range, for plots and for checks on extrapolation."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..sources.chunk import Interval
from ..sources.schema import Key
from ..sources.values import Labels
from .inputs import build_grid_chunk, compute_features
from .layout import DesignLayout
from .terms import Term

# Landmarks (knots or centres) can be much closer together than the points of a uniform grid.
_MIN_STEPS_BETWEEN_LANDMARKS = 4  # the grid is refined if any two are fewer steps apart
_REFINED_STEPS_BETWEEN_LANDMARKS = 6  # between each two adjacent ones, after refinement
_EPOCH = datetime.datetime(1970, 1, 1)


class Axis(NamedTuple):
    key: Key
    points: Array
    levels: Sequence[Any] | None = None  # if set, the points are indices into these
    category: AtomicBasis | None = None  # the atom that has those levels, unless it is a missing-value indicator

    @property
    def keys(self) -> tuple[Key, ...]:
        """The axis's columns: `key`, or those of all the factors if `category` is a product's combinations."""
        return (self.key,) if self.category is None else self.category.keys

    def get_labels(self, codes: Array) -> dict[Key, Labels]:
        """Return the label columns of points that have these indices in `levels`."""
        if self.category is None:
            return {self.key: Labels(codes, list(self.levels or ()))}
        return self.category.build_labels(codes)


def get_plot_range(atoms: Sequence[AtomicBasis], key: Key, ranges: Mapping[Key, Interval]) -> Interval:
    """Return the training range of a column, or one period if every atom that reads it is periodic."""
    low, high = ranges[key]
    periods = [atom.period for atom in atoms if key in atom.keys]
    if not all(periods):
        return low, high
    period = max(periods)
    period_index = low // period
    # The range starts at a multiple of the period, unless that would split data that fit in one period.
    would_split_data = high - low <= period and high > (period_index + 1) * period
    start = low if would_split_data else period_index * period
    return start, start + period


def _refine_near_landmarks(points: Array, landmarks: Array) -> Array:
    """Add to evenly spaced `points` where the landmarks (knots or centres) are closer than they can resolve."""
    if len(landmarks) < 2 or np.diff(landmarks).min() >= _MIN_STEPS_BETWEEN_LANDMARKS * (points[1] - points[0]):
        return points
    step_count = _REFINED_STEPS_BETWEEN_LANDMARKS * (len(landmarks) - 1)
    fractional_indices = np.arange(step_count + 1) / _REFINED_STEPS_BETWEEN_LANDMARKS
    refined_points = np.interp(fractional_indices, np.arange(len(landmarks)), landmarks)
    return np.union1d(points, refined_points.clip(points[0], points[-1]))


def build_axes(term: Term, ranges: Mapping[Key, Interval], point_counts: tuple[int, ...]) -> list[Axis]:
    """Return an axis for each numeric column of the term, then for each category and missing-value indicator.

    With k numeric columns, each has point_counts[k − 1] points, or the last of `point_counts`.
    """
    numeric_atoms = []
    level_axes = {}
    for atom in term.atoms:
        key = atom.keys[0]
        if atom.is_categorical:
            level_axes[key] = Axis(key, np.arange(len(atom.levels)), atom.levels, atom)
        elif atom.is_missing_indicator:
            level_axes[key] = Axis(key, np.arange(2), (False, True))
        else:
            numeric_atoms.append(atom)
    numeric_keys = dict.fromkeys(key for atom in numeric_atoms for key in atom.keys)
    point_count = point_counts[min(len(numeric_keys), len(point_counts)) - 1]

    axes = []
    for key in numeric_keys:
        points = np.linspace(*get_plot_range(numeric_atoms, key, ranges), point_count)
        if len(numeric_keys) == 1:
            points = _refine_near_landmarks(points, numeric_atoms[0].get_landmarks())
        axes.append(Axis(key, points))
    return [*axes, *level_axes.values()]


def build_mesh(axes: list[Axis]) -> tuple[dict[Key, Array], dict[Key, Array]]:
    """Return the numeric columns and the level codes of every point of the grid, with the last axis fastest."""
    numeric_columns = {}
    codes = {}
    for axis, values in zip(axes, np.meshgrid(*(axis.points for axis in axes), indexing="ij"), strict=True):
        if axis.levels is None:
            numeric_columns[axis.key] = values.ravel()
        else:
            codes[axis.key] = values.ravel()
    return numeric_columns, codes


def compute_grid_features(layout: DesignLayout, term: Term, axes: list[Axis]) -> Array:
    """Return the term's features, in the coordinates of `layout`, with shape (grid points, features)."""
    return compute_features(layout.isolate_term(term), build_grid_chunk(*build_mesh(axes), term))


def format_date(seconds: float) -> str:
    """Format seconds since the Unix epoch in ISO form, without the time at midnight."""
    moment = _EPOCH + datetime.timedelta(seconds=round(seconds))
    return moment.isoformat(" ").removesuffix(" 00:00:00")


def as_dates(seconds: Array) -> Array:
    return np.round(seconds * 1e6).astype(np.int64).astype("datetime64[us]")
