"""Express a least-squares fit's sufficient statistics in a layout whose polynomials are scaled to other ranges."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..bases.arguments import widen_interval
from ..bases.lowered import SparseEntries
from ..bases.polynomial import Monomials
from ..engine.inputs import compute_features_at
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm, Term
from ..objective.quadratic_model import QuadraticModel, get_masked_diagonal
from ..solvers.reparameterization import Reparameterization
from .feature_statistics import FeatureStatistics
from .result import FitResult

_POINTS_PER_FEATURE = 8  # for the least-squares fit of a change of basis; enough random points to condition it well


def rescale_statistics(
    result: FitResult, layout: DesignLayout, models: list[QuadraticModel]
) -> tuple[list[QuadraticModel], FeatureStatistics]:
    """Return the outputs' quadratic models and the feature statistics of `result` in the features of `layout`.

    If Φ_new = Φ_old·T, the gradient becomes Tᵀ·g and the Hessian Tᵀ·H·T. The models share their Hessian, and each must
    be expanded about a constant model, whose coefficients are the same in both layouts.
    """
    reparameterization = Reparameterization(
        layout, lambda term, axis: partial(_list_entries, result, layout, term, axis)
    )
    transform = reparameterization.matrix
    first = models[0]
    hessian = first.hessian.transform(transform)
    diagonal = get_masked_diagonal(layout, hessian)
    r_factor = None if first.r_factor is None else first.hessian.transform_r_factor(first.r_factor, transform)
    rescaled_models = [
        replace(
            model, gradient=transform.T @ model.gradient, hessian=hessian, hessian_diagonal=diagonal, r_factor=r_factor
        )
        for model in models
    ]

    statistics = result.feature_statistics
    margin_means = statistics.margin_means.copy()
    for (term_index, axes), (margin, margin_slice) in layout.margins.items():
        if any(isinstance(atom, Monomials) for atom in margin.atoms):
            margin_means[margin_slice] = _rescale_margin_means(result, layout, term_index, axes)
    return rescaled_models, statistics._replace(means=transform.T @ statistics.means, margin_means=margin_means)


def _compute_basis_change(result: FitResult, layout: DesignLayout, margin: Term) -> Array:
    """Return C (size + 1, size) with Φ_new = [Φ_old, 1]·C for one factor.

    Both span the same polynomials, so a least-squares fit at any points is exact. These have Chebyshev's density.
    """
    old_layout = result.layout.isolate_term(margin)
    new_layout = layout.isolate_term(margin)
    size = old_layout.feature_count
    if not any(isolated.terms[0].factors[0].conversion for isolated in (old_layout, new_layout)):
        return np.eye(size + 1, size)
    ranges = result.layout.ranges or result.training_summary.ranges
    point_count = _POINTS_PER_FEATURE * (size + 1)
    rng = np.random.default_rng(0)
    points = {
        key: np.interp(np.cos(rng.uniform(0, np.pi, point_count)), (-1, 1), widen_interval(ranges[key]))
        for key in margin.atoms[0].keys
    }
    constant = np.full(point_count, 1.0 if margin.is_centred(0) else 0.0)
    old_features = np.column_stack([compute_features_at(old_layout, points), constant])
    return np.linalg.lstsq(old_features, compute_features_at(new_layout, points))[0]


def _list_entries(result: FitResult, layout: DesignLayout, term: LayoutTerm, axis: int, _: type) -> SparseEntries:
    """Return one factor's change of basis as its `Conversion` does. Only a centred factor has a constant row."""
    change = _compute_basis_change(result, layout, term.definition.get_margin([axis]))
    size = change.shape[1]
    is_stored = np.ones(change.shape, bool)
    is_stored[size] = change[size] != 0 if term.definition.is_centred(axis) else False
    row_indices, column_indices = np.nonzero(is_stored)
    return SparseEntries(np.where(row_indices < size, row_indices, -1), column_indices, change[is_stored])


def _rescale_margin_means(result: FitResult, layout: DesignLayout, term_index: int, axes: tuple[int, ...]) -> Array:
    """Return the means of the new features' products over these axes of a term.

    Each new factor is a varying part plus a constant, so their product expands into old margins over subsets of `axes`.
    """
    term = layout.terms[term_index]
    changes = {
        axis: _compute_basis_change(result, layout, term.definition.get_margin([axis]))
        for axis in axes
        if term.factors[axis].conversion
    }
    total = np.zeros(1)
    for is_varying in itertools.product(*((True, False) if axis in changes else (True,) for axis in axes)):
        varying_axes = tuple(itertools.compress(axes, is_varying))
        means = np.ones(1)
        if varying_axes:
            means = result.feature_statistics.get_margin_means(result.layout, term_index, varying_axes)
        means = means.reshape([term.factors[axis].feature_count if axis in varying_axes else 1 for axis in axes])
        for position, axis in enumerate(axes):
            if axis in changes:
                change = changes[axis][:-1] if axis in varying_axes else changes[axis][-1:]
                means = np.moveaxis(np.moveaxis(means, position, -1) @ change, -1, position)
        total = total + means.ravel()
    return total
