"""Draw the functions of a bound basis."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray as Array

from ..bases import Basis
from ..bases.arguments import widen_interval
from ..engine.grids import build_axes, compute_grid_features
from ..engine.layout import DesignLayout
from ..sources.chunk import Interval
from ..sources.schema import Key
from .panels import GRID_SIZES, Panel, create_axis_transforms, escape_text, iter_panels, list_level_names, open_panels

_MAX_FUNCTIONS = 200  # in one panel
_SUPPORT_MARGIN = 0.25  # fraction of the centres' range added on each side, to show the outer functions' tails
_DEFAULT_DOMAIN = (-1, 1)


def plot_basis(basis: Basis, ax: Any) -> Any:
    basis.require_bound()
    layout = DesignLayout.from_basis(basis, False)
    ranges = _choose_ranges(basis)
    panels = (
        *iter_panels(term.definition, term.label, build_axes(term.definition, ranges, GRID_SIZES))
        for term in sorted(layout.terms, key=lambda term: term.positions[0])
    )
    with open_panels(panels, ax) as pairs:
        for panel, subplot in pairs:
            _draw_functions(panel, subplot, compute_grid_features(layout, panel.subject, panel.grid_axes))
        return pairs[0][1].get_figure(root=True)


def _choose_ranges(basis: Basis) -> dict[Key, Interval]:
    """Return the interval to draw for each column: one period, or else the atom's support, or else its domain."""
    ranges = {}
    for atom in basis.list_atoms():
        support = atom.get_support()
        intervals = support or np.reshape(getattr(atom, "domain", _DEFAULT_DOMAIN), (-1, 2)).tolist()
        for key, (low, high) in zip(atom.keys, itertools.cycle(intervals)):
            margin = _SUPPORT_MARGIN * (high - low) if support and not atom.sums_to_one else 0
            if support or key not in ranges:
                ranges[key] = (0, atom.period) if atom.period else widen_interval((low - margin, high + margin))
    return ranges


def _draw_functions(panel: Panel, ax: Axes, features: Array) -> None:
    """Draw contours, curves or an image, for 2, 1 or 0 numeric axes. `features` is (grid points, functions)."""
    transforms = create_axis_transforms(panel.subject.atoms, panel, ax)
    coordinates = [transform.apply(axis.points) for transform, axis in zip(transforms, panel.numeric_axes, strict=True)]
    features = features[:, features.any(0)][:, :_MAX_FUNCTIONS]
    if len(coordinates) == 2:  # each function's contour at half its height
        x, y = coordinates
        for index, values in enumerate(features.T):
            ax.contour(x, y, values.reshape(len(x), -1).T, [values.max() / 2], colors=f"C{index}")
    elif coordinates:
        (x,) = coordinates
        curves = features.reshape(len(x), -1)
        order = np.argsort(x)
        ax.plot(x[order], curves[order][:, curves.any(0)])
        ax.set_ylabel("φ(x)")
    else:
        ax.imshow(features.T, cmap="Greys", aspect="auto")
        ax.set_xticks(range(len(features)), map(escape_text, list_level_names(panel.grid_axes)))
        ax.set_ylabel("function")
