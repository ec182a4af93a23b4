"""Draw each term's effect: a curve with a band, a surface, or levels with error bars."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray as Array
from scipy.spatial import KDTree

from ..bases.base import format_column_name
from ..engine.design_matrix import DesignMatrix
from ..engine.grids import Axis, build_mesh, compute_grid_features
from ..engine.grouping import MANY_LEVELS
from ..engine.inputs import build_grid_chunk
from ..engine.terms import Term
from ..fitting.extrapolation import MAX_SUPPORTED_LEVERAGE, compute_leverages
from ..inference.effects import Effects
from ..sources.chunk import Chunk
from .panels import (
    GRID_SIZES,
    AxisTransform,
    Panel,
    create_axis_transforms,
    escape_text,
    iter_panels,
    list_level_names,
    open_panels,
)

type Bounds = tuple[Array, Array]

_TAIL_PROBABILITY = 0.025  # of the 95% bands
_MAX_SCATTER_POINTS = 2000  # more would hide the curve
_DENSITY_HEIGHT = 0.08  # of the strip that shows the density of the rows, as a fraction of the panel's height
_DENSITY_BIN_COUNT = 60
_MAX_DISTANCE_TO_ROW = 0.08  # as a fraction of a surface's sides; farther cells are masked
_MAX_UNROTATED_CHARACTERS = 28  # level names of a greater total length are rotated, so that they do not overlap
_MAX_FULL_SIZE_NAMES = 24  # more rotated level names would overlap
_RANK_COUNT = 100  # the levels of a large category that are drawn; more error bars would merge
_BAR_HALF_WIDTH = 0.4  # levels are 1 apart
_JITTER_HALF_WIDTH = 0.25
_DATA_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 0, "zorder": 0.5}


def plot_model(effects: Effects, output: int, sample: Chunk | None, terms: Any, ax: Any) -> Any:
    """Return the figure. `sample` holds the rows to overlay. The other arguments are those of `Model.plot`."""
    plotter = _Plotter(effects, output, sample)
    panels = _list_prediction_panels(effects) if sample is not None and terms is None else []
    draw_panel = plotter.draw_prediction if panels else plotter.draw_effect
    with open_panels(panels or _iter_effect_panels(effects, output, terms), ax) as pairs:
        for panel, subplot in pairs:
            draw_panel(panel, subplot)
        return pairs[0][1].get_figure(root=True)


def _list_prediction_panels(effects: Effects) -> list[Panel]:
    """One panel of the whole model, if its mean is a function of one column; otherwise none."""
    specification = effects.result.specification
    layout = effects.inference.predictor.layout
    has_offset = specification.needs_offset or specification.offset is not None
    column_keys = {*kernel_input.atom.keys for kernel_input in layout.inputs}
    if has_offset or specification.family.has_class_target or len(column_keys) != 1:
        return []
    atoms = tuple(atom for term in layout.terms for atom in term.atoms if not atom.is_missing_indicator)
    all_atoms_term = Term(atoms, np.zeros(0))
    axes = effects.build_grid_axes(all_atoms_term, GRID_SIZES)
    return list(iter_panels(all_atoms_term, " + ".join(effects.by_label), axes)) if len(axes) == 1 else []


def _iter_effect_panels(effects: Effects, output: int, terms: Any) -> Iterator[Panel]:
    family = effects.inference.family
    suffix = f", class {family.classes[output]}" if family.has_class_outputs and family.classes else ""
    if terms is None:
        terms = list(effects.by_label)
    elif not isinstance(terms, list | tuple):
        terms = [terms]
    for effect in [effects.find_effect(term) for term in terms]:
        axes = effects.build_grid_axes(effect.term, GRID_SIZES)
        if _is_large_category(axes):
            yield Panel(effect, f"{effect.label}{suffix}\n({_RANK_COUNT} of {len(axes[0].points):,} levels)", axes)
        else:
            yield from iter_panels(effect, effect.label + suffix, axes)


def _is_large_category(axes: list[Axis]) -> bool:
    return len(axes) == 1 and axes[0].levels is not None and len(axes[0].points) > MANY_LEVELS


def _draw_scatter(ax: Axes, x: Array, y: Array) -> None:
    opacity = min(0.7, 12 / math.sqrt(max(len(x), 1)))  # so that dense regions do not saturate
    ax.scatter(x, y, 6, alpha=opacity, **_DATA_STYLE)


class _Plotter:
    """Draws the panels of one output. `scatter_rows` is the part of `sample` that is drawn as points."""

    def __init__(self, effects: Effects, output: int, sample: Chunk | None) -> None:
        self.effects = effects
        self.inference = effects.inference
        self.result = effects.result
        self.family = effects.inference.family
        self.output = output
        self.sample = sample
        self.scatter_rows = None
        if sample is not None:
            self.scatter_rows = sample.take(slice(0, None, math.ceil(sample.row_count / _MAX_SCATTER_POINTS)))

    def draw_effect(self, panel: Panel, ax: Axes) -> None:
        """Draw the `Effect` that is the panel's subject, on the scale of η."""
        if _is_large_category(panel.grid_axes):
            self._draw_ranked_levels(panel, ax)
            return
        effect = panel.subject
        all_values, variances = self.effects.evaluate(effect, self.effects.build_grid(effect, panel.grid_axes))
        values = all_values[self.output]
        if len(panel.numeric_axes) == 2:
            self._draw_surface(panel, ax, values)
            return
        bounds = None
        if variances is not None:
            half_width = self._compute_half_width(variances[self.output])
            bounds = values - half_width, values + half_width
        ax.set_ylabel(self.family.link_function.effect_label)
        draw = self._draw_curves if panel.numeric_axes else self._draw_levels
        draw(panel, effect.term, ax, values, bounds, self._compute_partial_residuals(panel))

    def draw_prediction(self, panel: Panel, ax: Axes) -> None:
        """Draw the predicted mean of a model of one column. The panel's subject is a `Term` of all its atoms."""
        assert self.scatter_rows is not None
        predictor = self.inference.predictor
        points = build_grid_chunk(*build_mesh(panel.grid_axes), panel.subject)
        eta = predictor.compute_eta(points)[self.output]
        bounds = None
        if self.inference.has_standard_errors:
            error_model = self.inference.predictor_error_models[self.output]
            variance = error_model.covariance.compute_prediction_variances(predictor.layout, points)
            bounds = error_model.compute_mean_bounds(eta, self._compute_half_width(variance))
        target_names = self.result.specification.target_names
        ax.set_ylabel(escape_text(target_names[self.output]) if target_names else "y")
        targets = self.scatter_rows.targets[self.output] if self.scatter_rows.targets else None
        draw = self._draw_curves if panel.numeric_axes else self._draw_levels
        draw(panel, panel.subject, ax, self.family.compute_mean(eta), bounds, targets)

    def _compute_half_width(self, variance: Array) -> Array:
        """Return the band's half-width. It is NaN where the variance is infinite, so that no band is drawn there."""
        variance = np.where(np.isfinite(variance), variance, np.nan)
        return self.inference.error_models[self.output].compute_half_width(_TAIL_PROBABILITY, variance)

    def _compute_partial_residuals(self, panel: Panel) -> Array | None:
        """The effect plus the residual at `scatter_rows`; only for least squares, and a term of one column."""
        chunk = self.scatter_rows
        if chunk is None or not chunk.targets or not self.family.is_least_squares or len(panel.grid_axes) != 1:
            return None
        submodel = self.effects.get_reported_model(panel.subject)
        values = DesignMatrix(submodel.layout, chunk).matvec(submodel.coef, with_offset=False)[self.output]
        return values + chunk.targets[self.output] - self.inference.predictor.compute_eta(chunk)[self.output]

    # Terms of categories only.

    def _draw_levels(
        self, panel: Panel, term: Term, ax: Axes, values: Array, bounds: Bounds | None, scatter_y: Array | None
    ) -> None:
        errors = None if bounds is None else np.abs(np.subtract(bounds, values))
        ax.errorbar(range(len(values)), values, errors, fmt="o", markersize=4)
        names = [escape_text(name) for name in list_level_names(panel.grid_axes)]
        ax.set_xticks(range(len(values)), names, rotation=90 if len("".join(names)) > _MAX_UNROTATED_CHARACTERS else 0)
        if len(names) > _MAX_FULL_SIZE_NAMES:
            ax.tick_params("x", labelsize="x-small")
        label = _format_category_names(panel)
        is_categorical = term.atoms[0].is_categorical
        is_missing_indicator = panel.grid_axes[0].levels == (False, True) and not is_categorical
        ax.set_xlabel(f"{label} is missing" if is_missing_indicator else label)
        if len(panel.grid_axes) == 1 and is_categorical and len(panel.grid_axes[0].keys) == 1:
            self._draw_level_frequencies(panel, ax, scatter_y)

    def _draw_ranked_levels(self, panel: Panel, ax: Axes) -> None:
        """Draw the levels at evenly spaced quantiles of a large category's effects, with their error bars."""
        effect = panel.subject
        (axis,) = panel.grid_axes
        submodel = self.effects.get_reported_model(effect)
        all_points = self.effects.build_grid(effect, [axis])
        all_values = DesignMatrix(submodel.layout, all_points).matvec(submodel.coef[self.output])
        fractions = (np.arange(_RANK_COUNT) + 0.5) / _RANK_COUNT
        indices = np.argsort(all_values)[(fractions * len(all_values)).astype(int)]
        values, variances = self.effects.evaluate(effect, all_points.take(indices))
        errors = None if variances is None else self._compute_half_width(variances[self.output])
        ax.errorbar(100 * fractions, values[self.output], errors, fmt="o", markersize=2, elinewidth=0.6, ecolor="0.65")
        ax.set_xlabel(f"percentile of {_format_category_names(panel)}")
        ax.set_ylabel(self.family.link_function.effect_label)

    def _draw_level_frequencies(self, panel: Panel, ax: Axes, scatter_y: Array | None) -> None:
        """Draw each level's frequency as a bar, and the rows as jittered points."""
        (axis,) = panel.grid_axes
        assert axis.levels is not None
        level_count = len(axis.points)
        if self.scatter_rows is None:
            frequencies = self.result.feature_statistics.means[panel.subject.features][:level_count]
        else:
            level_indices = {level: index for index, level in enumerate(axis.levels[:level_count])}
            labels = self.scatter_rows.label_columns[axis.key]
            x = np.array([level_indices.get(level, -1) for level in labels.levels])[labels.codes]
            is_shown = x >= 0
            frequencies = np.bincount(x[is_shown], minlength=level_count).astype(float)
            if scatter_y is not None:
                jitter = np.random.default_rng(0).uniform(-_JITTER_HALF_WIDTH, _JITTER_HALF_WIDTH, len(x))
                _draw_scatter(ax, (x + jitter)[is_shown], scatter_y[is_shown])
        # One step function draws all bars: every second step has the height 0.
        heights = np.insert(_DENSITY_HEIGHT * frequencies / (frequencies.max() or 1), range(1, level_count), 0)
        edges = np.add.outer(range(level_count), [-_BAR_HALF_WIDTH, _BAR_HALF_WIDTH]).ravel()
        bars = ax.stairs(heights, edges, fill=True, alpha=0.35, transform=ax.get_xaxis_transform(), **_DATA_STYLE)
        bars.sticky_edges.y.clear()

    # Terms of one numeric column.

    def _draw_curves(
        self, panel: Panel, term: Term, ax: Axes, values: Array, bounds: Bounds | None, scatter_y: Array | None
    ) -> None:
        """Draw a curve for each combination of levels, with its band, the rows and their density."""
        (axis,) = panel.numeric_axes
        (transform,) = create_axis_transforms(term.atoms, panel, ax)
        x, order = np.unique(transform.apply(axis.points), return_index=True)
        shape = len(axis.points), -1
        curves = []
        for index, curve_values in enumerate(values.reshape(shape).T):
            curves += ax.plot(x, curve_values[order])
            if bounds is not None:
                lower, upper = (bound.reshape(shape)[order, index] for bound in bounds)
                ax.fill_between(x, lower, upper, color=curves[-1].get_color(), alpha=0.25, linewidth=0)
        if len(curves) > 1:
            names = [escape_text(name) for name in list_level_names(panel.grid_axes)]
            ax.legend(curves, names, title=_format_category_names(panel), fontsize="small")

        if scatter_y is not None and self.scatter_rows is not None:
            is_present = ~self.scatter_rows.missing_masks.get(axis.key, np.zeros(len(scatter_y), bool))
            scatter_x = transform.apply(self.scatter_rows.numeric_columns[axis.key][is_present])
            _draw_scatter(ax, scatter_x, scatter_y[is_present])
        density = self._estimate_density(panel, axis, transform, order)
        if density is not None and density.any():
            outline_x = np.append(x, x[[-1, 0]])
            outline_y = np.append(_DENSITY_HEIGHT * density / density.max(), [0, 0])
            ax.fill(outline_x, outline_y, alpha=0.35, transform=ax.get_xaxis_transform(), **_DATA_STYLE)

    def _estimate_density(self, panel: Panel, axis: Axis, transform: AxisTransform, order: Array) -> Array | None:
        """The relative density of the rows at `axis.points[order]`: a histogram of `sample`, if there is one."""
        if self.sample is None:
            density = self._estimate_density_from_means(panel, axis)
            return None if density is None else density[order]
        x = (transform.wrap(axis.points) if transform.is_date else axis.points)[order]
        chunk = self.sample.drop_missing([axis.key])
        sample_x = transform.wrap(chunk.numeric_columns[axis.key])
        counts, _ = np.histogram(sample_x, _DENSITY_BIN_COUNT, (x[0], x[-1]), weights=chunk.sample_weight)
        bin_positions = _DENSITY_BIN_COUNT * (x - x[0]) / ((x[-1] - x[0]) or 1)
        return counts[np.minimum(bin_positions, _DENSITY_BIN_COUNT - 1).astype(int)]

    def _estimate_density_from_means(self, panel: Panel, axis: Axis) -> Array | None:
        """Return the kernel density estimate Σⱼ φⱼ(x)·mean(φⱼ) / ∫φⱼ, or None if the term has no local features φ."""
        layout = self.result.layout
        term_index = panel.subject.term_index
        term = layout.terms[term_index]
        for atom_index, atom in enumerate(term.atoms):
            if atom.keys == (axis.key,) and atom.is_local:
                features = compute_grid_features(layout, term.definition.get_margin([atom_index]), [axis])
                areas = np.maximum(np.trapezoid(features, axis.points, axis=0), np.finfo(float).tiny)
                means = self.result.feature_statistics.get_margin_means(layout, term_index, (atom_index,))
                return features @ (means / areas)
        return None

    # Terms of two numeric columns.

    def _draw_surface(self, panel: Panel, ax: Axes, values: Array) -> None:
        x_axis, y_axis = panel.numeric_axes
        x_transform, y_transform = transforms = create_axis_transforms(panel.subject.term.atoms, panel, ax)
        x, x_order = np.unique(x_transform.apply(x_axis.points), return_index=True)
        y, y_order = np.unique(y_transform.apply(y_axis.points), return_index=True)
        surface = np.ma.array(values, mask=self._mask_empty_cells(panel, transforms)).reshape(len(x_axis.points), -1)
        limit = float(np.abs(surface.filled(0)).max()) or 1.0
        colors = surface[x_order][:, y_order].T
        mesh = ax.pcolormesh(x, y, colors, cmap="RdBu_r", vmin=-limit, vmax=limit, shading="nearest")
        ax.set_facecolor("0.8")
        ax.figure.colorbar(mesh, ax=ax, label=self.family.link_function.effect_label)
        if self.scatter_rows is not None:
            columns = self.scatter_rows.numeric_columns
            scatter_x = x_transform.apply(columns[x_axis.key])
            scatter_y = y_transform.apply(columns[y_axis.key])
            ax.scatter(scatter_x, scatter_y, 2, "k", alpha=0.3, linewidth=0)

    def _mask_empty_cells(self, panel: Panel, transforms: list[AxisTransform]) -> Array | bool:
        """Mark the grid points that are far from every row of `sample`, or if that is None, those of high leverage."""
        if self.sample is not None:
            sample_points = _to_unit_square(self.sample.numeric_columns, panel, transforms)
            grid_numbers, _ = build_mesh(panel.grid_axes)
            distances, _ = KDTree(sample_points).query(_to_unit_square(grid_numbers, panel, transforms))
            return distances > _MAX_DISTANCE_TO_ROW
        layout = self.result.layout
        term = layout.terms[panel.subject.term_index]
        hessian = self.result.estimates[self.output].get_dense_term_hessian()
        if hessian is None or layout.is_grouped(term) or len(panel.subject.features) < len(term.positions):
            return False
        features = compute_grid_features(layout, term.definition, panel.grid_axes)
        leverages = compute_leverages(layout, term, hessian, features, self.inference.observation_count)
        return leverages > MAX_SUPPORTED_LEVERAGE


def _format_category_names(panel: Panel) -> str:
    keys = [*axis.keys for axis in panel.grid_axes if axis.levels is not None]
    return escape_text(", ".join(map(format_column_name, keys)))


def _to_unit_square(columns: dict[Any, Array], panel: Panel, transforms: list[AxisTransform]) -> Array:
    """Return the rows as points of the shape (n, 2), with each coordinate divided by the range of its axis."""
    pairs = zip(transforms, panel.numeric_axes, strict=True)
    return np.column_stack(
        [transform.wrap(columns[axis.key]) / (np.ptp(axis.points) or 1) for transform, axis in pairs]
    )
