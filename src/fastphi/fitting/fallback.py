"""The default penalty's fallback: smooth only the features that the data do not determine (docs/method.md)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis, Categorical
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm
from ..linalg.block_diagonal import sum_row_squares
from ..solvers import SolverResult
from .specification import Specification

_MAX_VARIANCE = 1e4  # of a coefficient, in η; a level with a single event has about 1, and a separated one over 10⁸
_MIN_NULL_COMPONENT = 1e-6  # of a scaled null vector; smaller entries are rounding errors
_MAX_NAMED_FEATURES = 5  # in a warning


class Fallback(NamedTuple):
    """Features that the next attempt penalises, and the warning that explains why."""

    category: type[Warning]
    reason: str
    features: Array  # a mask, in the layout's order


def penalize_features(specification: Specification, features: Array) -> Specification:
    """Return the specification that smooths these features too. Its categories stay fixed effects by default."""
    if specification.centres_shrunk_levels:  # `penalized_features` stays None, so every term is smoothed
        return replace(specification, penalty="auto")
    if specification.penalized_features is not None:
        features = features | specification.penalized_features
    family = specification.family
    if family.secondary_bases:
        family = family.with_secondary_bases([basis.map_atoms(_disable_shrinkage) for basis in family.secondary_bases])
    basis = specification.basis.map_atoms(_disable_shrinkage)
    return replace(specification, basis=basis, family=family, penalty="auto", penalized_features=features)


def _disable_shrinkage(atom: AtomicBasis) -> AtomicBasis:
    return atom.replace(shrink=False) if isinstance(atom, Categorical) and atom.shrink is None else atom


def is_explicitly_shrunk(term: LayoutTerm) -> bool:
    """Return whether a category of the term has `shrink=True`, so that the fallback makes it a random effect."""
    categories = [category for atom in term.definition.categories for _, category in atom.list_inputs()]
    return any(isinstance(category, Categorical) and category.shrink for category in categories)


def mark_terms(layout: DesignLayout, terms: list[LayoutTerm]) -> Array:
    """Return the mask of these terms' features."""
    mask = np.zeros(layout.feature_count, bool)
    for term in terms:
        mask[term.features] = True
    return mask


def find_unbounded_features(layout: DesignLayout, solution: SolverResult, dispersion: float) -> Array:
    """Return the mask of the coefficients that the likelihood does not bound, since their rows are separated.

    Such rows add almost nothing to the Hessian, so these coefficients have a huge variance. In a term whose features
    sum to 1, the variance is that of the contrast with the feature of most information, which is invariant to a shift
    of the constant.
    """
    factorization = solution.factorization
    if factorization is None or solution.quadratic_model is None:
        return np.ones(layout.feature_count, bool)
    information = solution.quadratic_model.hessian.get_diagonal()
    sparse_variances = sum_row_squares(factorization.sparse_factor)
    is_unbounded = information * _MAX_VARIANCE < dispersion
    for term in layout.terms:
        dense_factor = factorization.dense_factor[term.features]
        null_space = factorization.null_space[term.features]
        scales = factorization.scales[term.features]
        if term.sums_to_one:
            reference = information[term.features].argmax()
            dense_factor = dense_factor - dense_factor[reference]
            null_space = null_space - null_space[reference]
            scales = scales + scales[reference]
        variances = dispersion * (sum_row_squares(dense_factor) + sparse_variances[term.features])
        is_in_null_space = np.sqrt(sum_row_squares(null_space)) > _MIN_NULL_COMPONENT * scales
        is_unbounded[term.features] |= (variances > _MAX_VARIANCE) | is_in_null_space
    return is_unbounded


def is_penalized_by_feature(term: LayoutTerm) -> bool:
    """Return whether the term's features can be penalised one by one: each is a level, or a column of `Linear`."""
    return term.definition.is_linear_or_categorical and len(term.atoms) == 1


def describe_features(layout: DesignLayout, mask: Array) -> str:
    """Name the marked terms, and the first marked features of a term that is marked only in part."""
    descriptions = []
    for term in layout.terms:
        indices = np.flatnonzero(mask[term.features])
        if not (term.atoms and indices.size):
            continue
        if is_penalized_by_feature(term) and indices.size < len(term.positions):
            names = _list_feature_names(term.atoms[0], indices[:_MAX_NAMED_FEATURES])
            descriptions.append(f"{term.label} at {_format_names(names, indices.size)}")
        else:
            descriptions.append(term.label)
    return _format_names(descriptions, len(descriptions))


def _list_feature_names(atom: AtomicBasis, indices: Array) -> list[str]:
    """Return the names of these features, without formatting every level of a large category."""
    if isinstance(atom, Categorical):
        return atom.format_feature_names([atom.levels[index] for index in indices])
    names = atom.list_feature_names()
    return [names[index] for index in indices]


def _format_names(names: list[str], total_count: int) -> str:
    text = ", ".join(names[:_MAX_NAMED_FEATURES])
    omitted_count = total_count - _MAX_NAMED_FEATURES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
