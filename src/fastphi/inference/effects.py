"""Evaluate each term's effect: at given points, on the rows of a chunk, and as a variance over the training rows."""

import itertools
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases.base import format_column_name
from ..checks import is_integer
from ..engine.design_matrix import DesignMatrix
from ..engine.grids import Axis, build_axes, build_mesh
from ..engine.inputs import build_grid_chunk
from ..engine.layout import DesignLayout
from ..engine.terms import Term
from ..fitting.result import Estimate
from ..sources.chunk import Chunk
from ..sources.levels import UNSEEN
from .decomposition import Effect, MarginalComponent, build_effects
from .estimates import Inference
from .sparse_margins import compute_feature_edfs
from .submodel import Submodel, build_intercept_row

_GRID_SIZES = (100, 30, 10, 4)  # points along each of 1, 2, 3 or more numeric columns
_MAX_GRID_POINTS = 1_000_000  # bounds the memory of a default grid
_EFFECT_BATCH_SIZE = 8  # effects in one product with the Hessian, which reads it once
_MAX_LISTED_LABELS = 40  # in an error message


class EffectValues(NamedTuple):
    """Each array has the shape (outputs, points)."""

    values: Array
    variances: Array | None  # at dispersion 1; None if the model has no standard errors


class ContributionPredictor(NamedTuple):
    """Evaluates the intercept and every effect on rows."""

    intercepts: Array  # (outputs,)
    models: list[tuple[DesignLayout, Array]]  # each effect's layout and coefficients
    has_vector_target: bool

    def predict(self, chunk: Chunk) -> Array:
        """Return an (n, 1 + effects) array for a 1-D target, or else (n, 1 + effects, outputs), without the offset."""
        contributions = np.empty((1 + len(self.models), len(self.intercepts), chunk.row_count))
        contributions[0] = self.intercepts[:, None]
        for index, (layout, coef) in enumerate(self.models, 1):
            contributions[index] = DesignMatrix(layout, chunk).matvec(coef, with_offset=False)
        return contributions[:, 0].T if self.has_vector_target else contributions.transpose(2, 0, 1)


def get_reference_level(effect: Effect) -> Any:
    """The `reference` of a category's main effect; None for any other effect."""
    atoms = effect.term.atoms
    return atoms[0].get_arguments().get("reference") if len(atoms) == 1 else None


class Effects:
    """A model's effects, by their labels."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.result = inference.result
        self.by_label = {effect.label: effect for effect in build_effects(self.result)}
        self._centred_models: dict[str, Submodel] = {}
        self._contrast_models: dict[str, Submodel] = {}
        self._variances: dict[int, Array] = {}  # by output

    def find_effect(self, term: Any, parameter: str = "term") -> Effect:
        """Look up `term`, which is a label, or the name or index of the column of one main effect."""
        if not (isinstance(term, str) or is_integer(term)):
            raise TypeError(f"{parameter} must be a label from model.terms, or a column, not {term!r}")
        if term in self.by_label:
            return self.by_label[term]
        columns = self.result.specification.columns
        key = columns[term] if is_integer(term) and 0 <= term < len(columns) else term
        matches = [effect for effect in self.by_label.values() if _is_main_effect(effect, format_column_name(key))]
        if len(matches) > 1:
            raise ValueError(f"{term!r} has several main effects; choose from {[effect.label for effect in matches]}")
        if not matches:
            labels = list(self.by_label)[:_MAX_LISTED_LABELS]
            raise ValueError(f"{term!r} is neither a term nor the column of a main effect; choose from {labels}")
        return matches[0]

    @cached_property
    def _feature_edfs(self) -> list[Array | None]:
        return compute_feature_edfs(self.result)

    def compute_edf(self, effect: Effect, output: int) -> float:
        """Return the effect's effective degrees of freedom; NaN if the fit has no covariance."""
        edf = self._feature_edfs[output]
        return math.nan if edf is None else max(0.0, float(edf[effect.features].sum()))

    def get_centred_model(self, effect: Effect) -> Submodel:
        """Return the submodel of the effect minus its mean."""
        if effect.label not in self._centred_models:
            self._centred_models[effect.label] = Submodel(self.result, effect.components, -effect.mean)
        return self._centred_models[effect.label]

    def get_reported_model(self, effect: Effect) -> Submodel:
        """Return the submodel of the effect minus its value at the reference level, or without one, minus its mean."""
        centred_model = self.get_centred_model(effect)
        reference = get_reference_level(effect)
        if reference is None:
            return centred_model
        if effect.label not in self._contrast_models:
            (atom,) = effect.term.atoms
            point = build_grid_chunk({}, {atom.keys[0]: np.array([atom.levels.index(reference)])}, effect.term)
            (features,) = DesignMatrix(centred_model.layout, point).materialize()
            constant_row = -features[1:] @ centred_model.matrix[1:]
            self._contrast_models[effect.label] = Submodel(self.result, effect.components, constant_row)
        return self._contrast_models[effect.label]

    @cached_property
    def contribution_predictor(self) -> ContributionPredictor:
        submodels = [self.get_centred_model(effect) for effect in self.by_label.values()]
        intercept_row = build_intercept_row(self.result) - sum(submodel.constant_row for submodel in submodels)
        return ContributionPredictor(
            intercepts=self.result.coef @ intercept_row,
            models=[(submodel.layout, submodel.coef) for submodel in submodels],
            has_vector_target=self.result.specification.has_vector_target,
        )

    def build_grid_axes(self, term: Term, grid_sizes: tuple[int, ...] = _GRID_SIZES) -> list[Axis]:
        """Axes over the training range and the levels, without the unseen level."""
        axes = build_axes(term, self.result.training_summary.ranges, grid_sizes)
        return [
            axis._replace(points=axis.points[:-1]) if axis.levels and axis.levels[-1] == UNSEEN else axis
            for axis in axes
        ]

    def build_grid(self, effect: Effect, axes: list[Axis]) -> Chunk:
        if math.prod(len(axis.points) for axis in axes) > max(_MAX_GRID_POINTS, effect.term.level_count):
            raise ValueError(
                f"a grid for {effect.label} would have over {_MAX_GRID_POINTS:,} points; give a table as `at`"
            )
        return build_grid_chunk(*build_mesh(axes), effect.term)

    def evaluate(self, effect: Effect, points: Chunk) -> EffectValues:
        """The values of `get_reported_model`, and their variances."""
        submodel = self.get_reported_model(effect)
        values = DesignMatrix(submodel.layout, points).matvec(submodel.coef)
        variances = None
        if self.inference.has_standard_errors:
            dispersions = self.inference.compute_dispersions()
            factors = map(submodel.compute_covariance_factor, self.result.estimates, dispersions, strict=True)
            variances = np.array([factor.compute_prediction_variances(submodel.layout, points) for factor in factors])

        reference = get_reference_level(effect)
        if reference is not None:  # the reference level is exactly 0, without rounding error
            labels = points.label_columns[effect.term.atoms[0].keys[0]]
            is_reference = np.array([level == reference for level in labels.levels])[labels.codes]
            values[:, is_reference] = 0
            if variances is not None:
                variances[:, is_reference] = 0
        return EffectValues(values, variances)

    def get_variances(self, output: int) -> Array:
        """Return each effect's sum of squares about its mean over the training rows, weighted by the row Hessians.

        They are NaN if the fit kept no Hessian.
        """
        estimate = self.result.estimates[output]
        if estimate.hessian_summary is not None:
            return estimate.hessian_summary.effect_variances
        if output not in self._variances:
            self._variances[output] = self._compute_variances(estimate)
        return self._variances[output]

    def _compute_variances(self, estimate: Estimate) -> Array:
        """With an effect's coefficients w, the constant's c and the Hessian H: wᵀ·H·w − (cᵀ·H·w)² / (cᵀ·H·c)."""
        if estimate.quadratic_model is None:
            return np.full(len(self.by_label), math.nan)
        layout = self.result.layout
        hessian = estimate.quadratic_model.hessian
        constant_coef = np.zeros(layout.feature_count)
        constant_features = next((term.features for term in layout.terms if term.sums_to_one), slice(0))
        constant_coef[constant_features] = 1
        constant_product = hessian @ constant_coef
        weight_sum = constant_coef @ constant_product

        variances = []
        for batch in itertools.batched(self.by_label.values(), _EFFECT_BATCH_SIZE, strict=False):
            effect_coefs = np.zeros((layout.feature_count, len(batch)))
            for effect, effect_coef in zip(batch, effect_coefs.T, strict=True):
                for component in effect.components:
                    _embed_component(layout, component, estimate.coef, effect_coef)
            square_sums = np.einsum("ij,ij->j", effect_coefs, hessian @ effect_coefs)
            variances += list(square_sums - (constant_product @ effect_coefs) ** 2 / (weight_sum or 1))
        return np.maximum(variances, 0.0)


def _is_main_effect(effect: Effect, column_name: str) -> bool:
    atoms = effect.term.atoms
    if len(atoms) != 1 or atoms[0].is_missing_indicator:
        return False
    return [format_column_name(key) for key in atoms[0].keys] == [column_name]


def _embed_component(layout: DesignLayout, component: MarginalComponent, coef: Array, out: Array) -> None:
    """Add to `out` the coefficients that give the component's values in the fitted layout, if it can represent them."""
    term = layout.terms[component.term_index]
    component_coef = component.matrix @ coef
    is_linear_column = len(component.axes) == len(term.atoms) and len(component_coef) < len(term.positions)
    if is_linear_column:
        out[component.matrix.indices] += coef[component.matrix.indices]
        return
    sizes = [factor.feature_count for factor in term.factors]
    component_coef = component_coef.reshape([atom.count_features(0) for atom in component.term.atoms])
    component_coef = component_coef[tuple(slice(sizes[axis]) for axis in component.axes)]  # without unseen levels
    if component_coef.size != math.prod(sizes[axis] for axis in component.axes):
        return

    # An atom whose features sum to 1 can represent a constant. For any other, the model needs the term without it.
    target_axes = tuple(axis for axis, atom in enumerate(term.atoms) if axis in component.axes or atom.sums_to_one)
    start: int | None = term.features.start
    if len(target_axes) < len(term.atoms):
        start = layout.find_first_feature(term.definition.get_margin(target_axes).atoms)
    if start is None:
        return
    target_shape = [sizes[axis] for axis in target_axes]
    component_coef = component_coef.reshape([sizes[axis] if axis in component.axes else 1 for axis in target_axes])
    out[start : start + math.prod(target_shape)] += np.broadcast_to(component_coef, target_shape).ravel()
