"""Decompose the fitted terms into the effects that users see (docs/method.md).

This is a functional ANOVA decomposition: a product is averaged over some of its atoms, and each such marginal component
is moved to the effect of the remaining atoms, if the model has one. Every component is linear in the fitted
coefficients, so it is stored as a sparse matrix from those to the component's coefficients.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..bases import AtomicBasis, Linear
from ..engine.terms import LayoutTerm, Term, can_represent, collect_columns
from ..fitting.result import FitResult
from .sparse_margins import CoefMaps, build_coef_maps

_MAX_LABEL_LENGTH = 60  # so that a summary's rows fit a console


class AtomMap(NamedTuple):
    """One atom of a component. Both matrices are sparse, with a column for each feature of the fitted atom."""

    atom: AtomicBasis
    selection: Any  # maps the fitted atom's coefficients to those of `atom`
    mean: Any  # one row, which maps them to the atom's mean over the training rows


class MarginalComponent(NamedTuple):
    """A fitted term, averaged over all its atoms but those at `axes`."""

    term: Term
    matrix: Any  # sparse, from the fitted coefficients to the component's
    mean: Array  # from the fitted coefficients to the component's mean over the training rows
    term_index: int  # of the fitted term
    axes: tuple[int, ...]

    def scale(self, factor: float) -> MarginalComponent:
        return self._replace(matrix=factor * self.matrix, mean=factor * self.mean)


class Effect(NamedTuple):
    """A reported term: a sum of components, the first of which is the fitted term.

    The others are the margins moved here from products, and the negatives of the margins moved to other effects.
    """

    label: str
    components: list[MarginalComponent]
    features: Array  # the indices of the fitted coefficients of its own term, or of its column of `Linear`

    @property
    def term(self) -> Term:
        return self.components[0].term

    @property
    def term_index(self) -> int:
        return self.components[0].term_index

    @property
    def mean(self) -> Array:
        return np.sum([component.mean for component in self.components], 0)


def _get_margin_means(result: FitResult, term_index: int, axes: tuple[int, ...]) -> Array:
    """The feature means of the product of some of a term's atoms; 0 for a random effect, as over its population."""
    means = result.feature_statistics.get_margin_means(result.layout, term_index, axes)
    margin = result.layout.terms[term_index].definition.get_margin(axes)
    return np.zeros_like(means) if result.specification.is_random(margin) else means


def _build_atom_map(result: FitResult, term_index: int, axis: int) -> AtomMap:
    """Map one atom of a term. If it accepts unseen levels, append a level whose coefficient is the atom's mean."""
    atom = result.layout.terms[term_index].atoms[axis]
    means = _get_margin_means(result, term_index, (axis,))
    identity = scipy.sparse.eye_array(len(means), format="csr")
    mean = scipy.sparse.csr_array(means[None])
    if not atom.accepts_unseen_levels:
        return AtomMap(atom, identity, mean)
    return AtomMap(atom.with_unseen_level(), scipy.sparse.vstack([identity, mean], "csr"), mean)


def _split_linear_columns(atom_map: AtomMap) -> list[AtomMap]:
    """Split a `Linear` of several columns into a map for each column, since each is a separate effect."""
    atom = atom_map.atom
    if not isinstance(atom, Linear) or atom_map.mean.shape[1] == 1:
        return [atom_map]
    return [
        AtomMap(atom.take_columns([column]), atom_map.selection[[column]], mean * atom_map.selection[[column]])
        for column, mean in enumerate(atom_map.mean.toarray()[0])
    ]


def _compute_kronecker_product(matrices: Iterable[Any]) -> Any:
    return functools.reduce(lambda left, right: scipy.sparse.kron(left, right, "csr"), matrices)


def _mask_unseen_level(selection: Any) -> Any:
    """Zero the row of the unseen level, which no training row has. Only that row has an index ≥ the column count."""
    row_count, column_count = selection.shape
    if row_count <= column_count:
        return selection
    return scipy.sparse.eye_array(row_count, column_count, format="csr")


def _build_component(
    result: FitResult, coef_maps: CoefMaps, term_index: int, atom_maps: Sequence[AtomMap], axes: tuple[int, ...]
) -> MarginalComponent:
    """Average a fitted term over its atoms that are not at `axes`."""
    term = result.layout.terms[term_index]
    term_matrix = _compute_kronecker_product(
        atom_map.selection if axis in axes else atom_map.mean for axis, atom_map in enumerate(atom_maps)
    )
    feature_count = term_matrix.shape[0]
    if term_index in coef_maps:
        matrix = term_matrix @ coef_maps[term_index]
    else:
        matrix = scipy.sparse.csr_array(
            (term_matrix.data, term_matrix.indices + term.features.start, term_matrix.indptr),
            (feature_count, result.layout.feature_count),
        )
    seen_selection = _compute_kronecker_product(_mask_unseen_level(atom_maps[axis].selection) for axis in axes)
    feature_means = seen_selection @ _get_margin_means(result, term_index, axes)
    atoms = tuple(atom_maps[axis].atom for axis in axes)
    definition = Term(atoms, np.arange(feature_count), tuple(map(term.definition.is_centred, axes)))
    return MarginalComponent(definition, matrix, feature_means @ matrix, term_index, axes)


def build_term_components(result: FitResult) -> list[MarginalComponent]:
    """Return a component for each whole term but the intercept, with the unseen levels that it accepts."""
    coef_maps = build_coef_maps(result)
    components = []
    for term_index in range(result.layout.has_intercept, len(result.layout.terms)):
        axes = tuple(range(len(result.layout.terms[term_index].atoms)))
        atom_maps = [_build_atom_map(result, term_index, axis) for axis in axes]
        components.append(_build_component(result, coef_maps, term_index, atom_maps, axes))
    return components


def build_effects(result: FitResult) -> list[Effect]:
    """Return the effects in the basis's order."""
    terms = result.layout.terms
    term_indices = sorted(range(result.layout.has_intercept, len(terms)), key=lambda index: terms[index].positions[0])
    coef_maps = build_coef_maps(result)
    label_counts = Counter[str]()
    effects = []
    atom_maps_by_effect = []
    for term_index in term_indices:
        axes = tuple(range(len(terms[term_index].atoms)))
        choices = [_split_linear_columns(_build_atom_map(result, term_index, axis)) for axis in axes]
        for atom_maps in itertools.product(*choices):
            component = _build_component(result, coef_maps, term_index, atom_maps, axes)
            label = _make_unique_label(component.term.label, label_counts)
            effects.append(Effect(label, [component], _list_features(terms[term_index], atom_maps)))
            atom_maps_by_effect.append(atom_maps)
    for effect, atom_maps in zip(effects, atom_maps_by_effect, strict=True):
        _move_margins(result, coef_maps, effect, atom_maps, effects)
    return effects


def _list_features(term: LayoutTerm, atom_maps: Sequence[AtomMap]) -> Array:
    """Return the indices of the term's fitted coefficients that the atom maps select."""
    shape = [factor.feature_count for factor in term.factors]
    features = np.arange(term.features.start, term.features.stop).reshape(shape)
    for axis, atom_map in enumerate(atom_maps):
        if atom_map.selection.shape[0] < shape[axis]:  # one column of `Linear`
            features = features.take(atom_map.selection.indices, axis)
    return features.ravel()


def _make_unique_label(label: str, label_counts: Counter[str]) -> str:
    if len(label) > _MAX_LABEL_LENGTH:
        label = label[: _MAX_LABEL_LENGTH - 1] + "…"
    label_counts[label] += 1
    return label if label_counts[label] == 1 else f"{label} #{label_counts[label]}"


def _list_subsets(axes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the non-empty subsets of `axes` in order of size, so that the last is `axes` itself."""
    return [*itertools.combinations(axes, count) for count in range(1, len(axes) + 1)]


def _find_margin_effect(atoms: list[AtomicBasis], effects: list[Effect]) -> Effect | None:
    """Return an effect that can represent the product of `atoms`, preferring one that has exactly these atoms."""
    columns = collect_columns(atoms)
    candidates = [
        effect
        for effect in effects
        if can_represent(effect.term.atoms, atoms) and collect_columns(effect.term.atoms) == columns
    ]
    exact_matches = [effect for effect in candidates if list(effect.term.atoms) == atoms]
    return next(iter(exact_matches or candidates), None)


def _move_margins(
    result: FitResult, coef_maps: CoefMaps, product: Effect, atom_maps: Sequence[AtomMap], effects: list[Effect]
) -> None:
    """Move each margin of `product` to the effect that can represent it, if there is one."""
    for margin_axes in _list_subsets(tuple(range(len(atom_maps))))[:-1]:
        margin_atoms = [atom_maps[axis].atom for axis in margin_axes]
        other_atoms = [atom_map.atom for axis, atom_map in enumerate(atom_maps) if axis not in margin_axes]
        if collect_columns(margin_atoms) & collect_columns(other_atoms):
            continue  # a column cannot be both varied and averaged over
        margin_effect = _find_margin_effect(margin_atoms, effects)
        if margin_effect is None:
            continue
        for axes in _list_subsets(margin_axes):  # inclusion–exclusion leaves out the margin's lower-order parts
            sign = (-1) ** (len(margin_axes) - len(axes))
            component = _build_component(result, coef_maps, product.term_index, atom_maps, axes).scale(sign)
            margin_effect.components.append(component)
            product.components.append(component.scale(-1))
