"""The terms of a model: its basis, expanded to a sum of products of atomic bases."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis, Basis
from ..bases.lowered import LoweredFactor
from ..bases.polynomial import Monomials, Powers
from ..sources.schema import Key

Atoms = tuple[AtomicBasis, ...]


class Term(NamedTuple):
    """A product of atomic bases, in the order of `rank_atom`. With no atoms, it is the intercept.

    Its features form a tensor with one *axis* for each atom.
    """

    atoms: Atoms
    positions: Array  # the index of each of its features in the user's order
    centred: tuple[bool, ...] = ()  # for each axis, whether another term can absorb a shift of that atom's features
    derivative: tuple[int, int] | None = None  # (axis, column): differentiate that atom with respect to that column
    is_truncated: bool = False  # see `LoweringOptions`

    def is_centred(self, axis: int) -> bool:
        return bool(self.centred) and self.centred[axis]

    def get_margin(self, axes: Sequence[int]) -> Term:
        """Return the product of only the atoms on these axes, in the same coordinates."""
        atoms = tuple(self.atoms[axis] for axis in axes)
        return Term(atoms, np.arange(count_product_features(atoms)), tuple(map(self.is_centred, axes)))

    @property
    def label(self) -> str:
        return " * ".join(atom.label for atom in self.atoms) or "intercept"

    @property
    def sums_to_one(self) -> bool:
        return all(atom.sums_to_one for atom in self.atoms)

    @property
    def is_linear_or_categorical(self) -> bool:
        """Whether every atom is a category, a missing-value indicator or linear."""
        return all(atom.is_categorical or atom.is_missing_indicator or is_linear(atom) for atom in self.atoms)

    @property
    def has_shrunk_category(self) -> bool:
        return any(atom.is_shrunk for atom in self.categories)

    @property
    def categories(self) -> Atoms:
        return tuple(atom for atom in self.atoms if atom.is_categorical)

    @property
    def level_count(self) -> int:
        """The number of combinations of its categories' levels."""
        return count_product_features(self.categories)


class LayoutTerm(NamedTuple):
    """A term as part of a `DesignLayout`."""

    definition: Term
    factors: list[LoweredFactor]  # one for each atom; the intercept has one too
    features: slice  # in the layout's order
    slot_count: int  # the number of values in a row: for a local term, only those that can be non-zero
    nanoseconds: float  # the estimated cost of a row

    @property
    def atoms(self) -> Atoms:
        return self.definition.atoms

    @property
    def label(self) -> str:
        return self.definition.label

    @property
    def sums_to_one(self) -> bool:
        return self.definition.sums_to_one

    @property
    def positions(self) -> Array:
        return self.definition.positions


INTERCEPT = Term((), np.zeros(1, np.int64))


def count_product_features(atoms: Sequence[AtomicBasis]) -> int:
    return math.prod(atom.count_features(0) for atom in atoms)


def strip_options(atoms: Sequence[AtomicBasis]) -> Atoms:
    """Return the atoms without the options that leave their features unchanged, as a key that identifies a term."""
    return tuple(atom.strip_options() for atom in atoms)


def is_linear(atom: AtomicBasis) -> bool:
    return isinstance(atom, Powers) and atom.degree == 1


def rank_atom(atom: AtomicBasis) -> int:
    """Return the sort key of an atom in a product: categories, then splines, then dense bases."""
    if atom.is_categorical:
        return 0
    return 1 if atom.sums_to_one else 2


def can_represent(candidate: Sequence[AtomicBasis], atoms: Sequence[AtomicBasis], *, by_size: bool = False) -> bool:
    """Return whether the product `candidate` can represent the product `atoms`, with its atoms in any order.

    With `by_size`, each atom of `candidate` must also have at least as many features as its counterpart.
    """

    def can_represent_atom(candidate_atom: AtomicBasis, atom: AtomicBasis) -> bool:
        if not candidate_atom.can_represent(atom):
            return False
        return not by_size or candidate_atom.count_features(0) >= atom.count_features(0)

    return len(candidate) == len(atoms) and any(
        all(map(can_represent_atom, permutation, atoms, strict=True))
        for permutation in itertools.permutations(candidate)
    )


def get_random_slope_columns(term: Term) -> set[Key]:
    """Return the columns whose slopes this term lets vary among the levels of a shrunk category."""
    if not (term.is_linear_or_categorical and term.has_shrunk_category):
        return set()
    return {key for atom in term.atoms if is_linear(atom) for key in atom.keys}


def build_terms(
    basis: Basis, intercept: bool, centres_products: bool, uncentred_columns: Collection[Key] = ()
) -> list[Term]:
    """Expand a bound basis to its terms, in the user's order. See `DesignLayout.from_basis` for the options."""
    terms = [INTERCEPT] if intercept else []
    first_position = len(terms)
    for atoms, positions in basis.expand_products():
        if len(atoms) > 1:
            axes = sorted(range(len(atoms)), key=lambda axis: rank_atom(atoms[axis]))
            atoms = tuple(atoms[axis] for axis in axes)
            positions = positions.transpose(axes).ravel()
        if positions.size:
            is_centred = intercept and len(atoms) == 1
            terms.append(Term(atoms, positions + first_position, (is_centred,) * len(atoms)))
    if not terms:
        raise ValueError("the model has no features: Polynomial(0) is the intercept alone, so it needs intercept=True")
    if not centres_products or all(len(term.atoms) < 2 for term in terms):
        return terms
    model_products = {strip_options(term.atoms) for term in terms}
    return [_centre_product(term, model_products, set(uncentred_columns)) for term in terms]


def _centre_product(term: Term, model_products: set[Atoms], uncentred_columns: set[Key]) -> Term:
    """Mark the polynomial atoms of a product that can be centred without changing the span of the model.

    Shifting a set of atoms adds a multiple of the product without each subset of them, so each of those products must
    be in `model_products`. Axes are added to the set greedily.
    """
    if len(term.atoms) < 2:
        return term
    slope_columns = get_random_slope_columns(term)
    if slope_columns and slope_columns <= uncentred_columns:
        return term
    atoms = strip_options(term.atoms)
    has_distinct_atoms = len(set(atoms)) == len(atoms)
    subsets: list[set[int]] = [set()]  # every subset of the centred axes; the last is the full set
    for axis, atom in enumerate(atoms):
        if has_distinct_atoms and isinstance(atom, Monomials):
            new_subsets = [subset | {axis} for subset in subsets]
            if all(_drop_axes(atoms, subset) in model_products for subset in new_subsets):
                subsets += new_subsets
    return term._replace(centred=tuple(axis in subsets[-1] for axis in range(len(atoms))))


def _drop_axes(atoms: Atoms, axes: set[int]) -> Atoms:
    return tuple(atom for axis, atom in enumerate(atoms) if axis not in axes)


def collect_columns(atoms: Collection[AtomicBasis]) -> set[Key]:
    return {*atom.keys for atom in atoms}
