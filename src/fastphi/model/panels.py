"""The layout that all plots share: a figure of panels, each showing a term over a grid."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..bases.base import format_column_name
from ..bases.categorical import format_level
from ..engine.grids import Axis, as_dates
from ..sources.times import UTC, compute_utc_offsets, is_date

GRID_SIZES = (301, 61, 201)  # points along a curve, a surface's side, and one column among three or more

# Limits that keep a figure legible.
_MAX_PANELS = 36
_MAX_LEVELS = 40
_MAX_CURVES = 10

_PANEL_WIDTH, _PANEL_HEIGHT = 4.6, 3.4  # inches
_HOUR, _DAY = 3600, 86_400  # seconds
_FIRST_MONDAY = 4 * _DAY  # 1970-01-05, in seconds since the epoch


class Panel(NamedTuple):
    subject: Any  # what the panel shows, such as an effect
    title: str
    grid_axes: list[Axis]  # an axis of a single point is fixed at that point

    @property
    def numeric_axes(self) -> list[Axis]:
        """The numeric axes that are not fixed: one for a curve, two for a surface."""
        return [axis for axis in self.grid_axes if axis.levels is None and len(axis.points) > 1]


def escape_text(text: object) -> str:
    """Escape the dollar signs of users' text, which Matplotlib would read as mathematics."""
    return str(text).replace("$", r"\$")


def list_level_names(axes: list[Axis]) -> list[str]:
    """Return a name for each combination of the levels of the categorical axes."""
    levels = ([format_level(axis.levels[code]) for code in axis.points] for axis in axes if axis.levels is not None)
    return [", ".join(names) for names in itertools.product(*levels)]


def _fix_axis(axis: Axis) -> Axis:
    """Reduce an axis to one point: its middle point if it is numeric, or else its first level."""
    index = len(axis.points) // 2 if axis.levels is None else 0
    return axis._replace(points=axis.points[[index]])


def iter_panels(subject: Any, label: str, axes: list[Axis]) -> Iterator[Panel]:
    """Split a term's grid into panels that each have at most two numeric axes."""
    numeric_axes = [axis for axis in axes if axis.levels is None]
    level_axes = [axis for axis in axes if axis.levels is not None]
    if len(numeric_axes) > 2:  # a curve along each column
        for varied_axis in numeric_axes:
            fixed_axes = [_fix_axis(axis) for axis in axes if axis is not varied_axis]
            yield Panel(subject, f"{label}\n(others at mid-range)", [varied_axis, *fixed_axes])
    elif len(numeric_axes) == 2:  # a surface for each combination of levels
        for codes in itertools.islice(itertools.product(*(axis.points for axis in level_axes)), _MAX_CURVES):
            fixed_axes = [axis._replace(points=np.array([code])) for axis, code in zip(level_axes, codes, strict=True)]
            title = f"{label}\n({list_level_names(fixed_axes)[0]})" if fixed_axes else label
            yield Panel(subject, title, numeric_axes + fixed_axes)
    else:
        shown_axes = _truncate_levels(level_axes, _MAX_CURVES if numeric_axes else _MAX_LEVELS)
        shown_count = _count_points(shown_axes)
        total_count = _count_points(level_axes)
        title = f"{label}\n(first {shown_count} of {total_count:,} levels)" if shown_count < total_count else label
        yield Panel(subject, title, numeric_axes + shown_axes)


def _count_points(axes: list[Axis]) -> int:
    return math.prod(len(axis.points) for axis in axes)


def _truncate_levels(axes: list[Axis], max_count: int) -> list[Axis]:
    """Keep the first levels of each axis, so that there are about `max_count` combinations at most."""
    if _count_points(axes) <= max_count:
        return axes
    count_per_axis = max(2, int(max_count ** (1 / len(axes))))
    return [axis._replace(points=axis.points[:count_per_axis]) for axis in axes]


@contextlib.contextmanager
def open_panels(panels: Iterable[Panel], ax: Any) -> Iterator[list[tuple[Panel, Axes]]]:
    """Pair each panel with titled `Axes`: those in `ax`, or if that is None those of a new figure."""
    # One panel beyond the limit tells `_create_subplots` that some are omitted.
    panels = list(itertools.islice(panels, _MAX_PANELS + 1 if ax is None else None))
    if not panels:
        raise ValueError("there is no term to draw: terms is empty, or the model has only an intercept")
    with mpl.rc_context({"text.usetex": False, "text.parse_math": True}):
        subplots = _create_subplots(len(panels)) if ax is None else list(np.ravel(ax))
        if ax is not None and len(subplots) < len(panels):
            raise ValueError(
                f"ax has {len(subplots)} axes, but there are {len(panels)} panels; choose fewer with terms="
            )
        pairs = list(zip(panels, subplots, strict=False))
        for panel, subplot in pairs:
            subplot.set_title(escape_text(panel.title), fontsize="medium", wrap=True)
        yield pairs


def _create_subplots(panel_count: int) -> list[Axes]:
    """Create a figure of up to three columns of subplots. Four panels form a square."""
    count = min(panel_count, _MAX_PANELS)
    column_count = 2 if count == 4 else min(count, 3)
    row_count = math.ceil(count / column_count)
    figure = plt.figure(figsize=(_PANEL_WIDTH * column_count, _PANEL_HEIGHT * row_count), layout="constrained")
    if panel_count > count:
        figure.suptitle(f"The first {count} panels; choose others with terms=")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


class AxisTransform:
    """Maps a column's values to a plot's coordinates: numbers, dates, or the phase within one period.

    The constructor also labels `plot_axis`, the `xaxis` or `yaxis` of an `Axes`.
    """

    def __init__(self, atoms: Sequence[AtomicBasis], axis: Axis, plot_axis: Any) -> None:
        atoms = [atom for atom in atoms if axis.key in atom.keys and not atom.is_categorical]
        self.is_date = any(is_date(atom.units[atom.keys.index(axis.key)]) for atom in atoms if atom.units)
        self.period = max(atom.period for atom in atoms) if all(atom.period for atom in atoms) else None
        self.zone = atoms[0].zone
        self.period_start = axis.points[0]
        label = escape_text(format_column_name(axis.key))
        if self.is_date and self.period:
            is_weekly = self.period == 7 * _DAY
            self.period_start = _FIRST_MONDAY if is_weekly else 0
            self.phase_unit = _HOUR if self.period <= 2 * _DAY else _DAY
            unit_name = "hour" if self.phase_unit == _HOUR else "day"
            label += f" ({unit_name} of its period{', from Monday' if is_weekly else ''})"
        elif self.is_date:
            locator = mpl.dates.AutoDateLocator(minticks=3, maxticks=7)
            plot_axis.set_major_locator(locator)
            plot_axis.set_major_formatter(mpl.dates.ConciseDateFormatter(locator))
        plot_axis.set_label_text(label)

    def wrap(self, x: Array) -> Array:
        """Convert to local time, and reduce to the first period if there is one."""
        if self.zone != UTC:
            transitions, offsets = compute_utc_offsets(self.zone)
            x = x + offsets[transitions.searchsorted(x, "right") - 1]
        return np.asarray(self.period_start + (x - self.period_start) % self.period) if self.period else x

    def apply(self, x: Array) -> Array:
        """Return the plot coordinates of the column's values `x`."""
        if not self.period:
            return as_dates(x) if self.is_date else x
        if self.is_date:
            return (self.wrap(x) - self.period_start) / self.phase_unit
        return np.where(x == self.period_start + self.period, x, self.wrap(x))  # do not wrap the grid's end point


def create_axis_transforms(atoms: Sequence[AtomicBasis], panel: Panel, ax: Axes) -> list[AxisTransform]:
    """Return a transform for each of the panel's numeric axes: x, then y."""
    pairs = zip(panel.numeric_axes, (ax.xaxis, ax.yaxis), strict=False)
    return [AxisTransform(atoms, axis, plot_axis) for axis, plot_axis in pairs]
