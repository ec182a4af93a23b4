"""`missing="indicator"`: a missing number is imputed by its column's median, and gets separate effects.

Each incomplete column a adds the indicator Missing(a). Each term f(a)·g(b) adds the *companion* Missing(a)·g(b), so
that the rows that lack a have a separate curve g, and do not bias f at the median.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray as Array

from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.schema import Key
from .base import AtomicBasis, Basis, concatenate_bases
from .binding import build_reader, learn_basis
from .categorical import Missing
from .column_profile import get_frequencies
from .polynomial import Polynomial, Powers
from .products import learn_combinations

_MIN_OBSERVATIONS_PER_FEATURE = 5  # of a companion; estimating it then adds about 20% to those rows' error variance

type _Factors = tuple[AtomicBasis, ...]


def learn_with_indicators(bases: Sequence[Basis], source: Source) -> list[Basis]:
    """Bind each basis to the non-missing values, add indicators and companions, and make the source impute."""
    reader = source.reader
    fill_values = {}
    for key in reader.numeric_keys:
        learned_value = reader.fill_values.get(key)
        fill_values[key] = _compute_median(source, key) if learned_value is None else learned_value
    bound_bases = [_bind_with_indicators(basis, source, fill_values) for basis in bases]
    missing = "drop" if reader.drop_missing else "raise"
    imputing_reader = build_reader(concatenate_bases(bound_bases), reader.positional_keys, reader.target, missing)
    source.select(imputing_reader, keep_sample=source.keeps_sample)
    return bound_bases


def _compute_median(source: Source, key: Key) -> float:
    """Return the lower weighted median of a column's non-missing values in the sample."""
    low, high = source.get_summary().ranges[key]
    if low > high:
        raise ValueError(f"X column {key!r} has no values: every one is missing")
    chunk = source.get_sample().drop_missing([key])
    if not chunk.row_count:
        return low
    values = chunk.numeric_columns[key].astype(np.float64, copy=False)
    return float(np.quantile(values, 0.5, weights=chunk.sample_weight, method="inverted_cdf"))


def _bind_with_indicators(basis: Basis, source: Source, fill_values: dict[Key, float]) -> Basis:
    def attach_fill_values(atom: AtomicBasis) -> AtomicBasis:
        return atom.replace(fills=tuple(None if atom.is_categorical else fill_values[key] for key in atom.keys))

    incomplete_keys = source.get_summary().incomplete_keys
    keys_to_add = incomplete_keys - _find_indicators(basis).keys()
    new_indicators = [Missing(key) for key in build_reader(basis, None).numeric_keys if key in keys_to_add]
    bound_basis = learn_basis(concatenate_bases([basis, *new_indicators]).map_atoms(attach_fill_values), source)
    indicators = {key: atom for key, atom in _find_indicators(bound_basis).items() if key in incomplete_keys}
    companions = _select_estimable(_build_companions(bound_basis, indicators), source)
    # A companion of a product of categories has a `Combinations` atom, which belongs in a term but not in a basis.
    products: list[Basis] = [functools.reduce(operator.mul, companion.list_atoms()) for companion in companions]
    return learn_combinations(concatenate_bases([bound_basis, *products]), source)


def _find_indicators(basis: Basis) -> dict[Key, AtomicBasis]:
    return {atom.keys[0]: atom for atom in basis.list_atoms() if atom.is_missing_indicator}


def _build_companions(basis: Basis, indicators: dict[Key, AtomicBasis]) -> list[Basis]:
    """Return the companions of a bound basis's terms, apart from those that it already holds.

    Companions get companions in turn, for rows that lack several columns.
    """
    if not indicators:
        return []
    terms = [atoms for atoms, feature_indices in basis.expand_products() if feature_indices.size]
    user_products = [atoms for atoms in terms if len(atoms) > 1 and any(atom.is_missing_indicator for atom in atoms)]
    visited = {frozenset(atoms) for atoms in terms}
    companions: list[Basis] = []
    for atoms in terms:  # the loop appends to this list
        for factors in _list_companion_factors(atoms, indicators):
            if frozenset(factors) in visited or any(_is_represented(factors, product) for product in user_products):
                continue
            visited.add(frozenset(factors))
            terms.append(factors)
            companions.append(functools.reduce(operator.mul, factors))
    return companions


def _list_companion_factors(atoms: _Factors, indicators: dict[Key, AtomicBasis]) -> Iterator[_Factors]:
    """Yield the factors of each product in which an indicator replaces one incomplete column of a term."""
    for index, atom in enumerate(atoms):
        if atom.is_categorical or atom.is_missing_indicator:
            continue
        for key in atom.keys:
            if key not in indicators:
                continue
            # Other factors of this column alone are constant where it is missing.
            others = [other for other in atoms[:index] + atoms[index + 1 :] if other.keys != (key,)]
            yield indicators[key], *others
            if isinstance(atom, Powers) and atom.degree > 1 and set(atom.keys) != {key}:
                yield indicators[key], _build_cofactors(atom, key), *others


def _build_cofactors(polynomial: Powers, key: Key) -> AtomicBasis:
    """Return the monomials of the other columns that the column `key` multiplies in a polynomial with interactions."""
    other_columns = polynomial.take_columns([index for index, other in enumerate(polynomial.keys) if other != key])
    cofactors = Polynomial(polynomial.degree - 1, interactions=True, on=other_columns.on)
    return cofactors.replace(units=other_columns.units, fills=other_columns.fills)


def _is_represented(factors: _Factors, product: _Factors) -> bool:
    """Whether `product` has a factor of the same kind and columns for each of `factors`, whatever its size."""
    if len(factors) != len(product):
        return False
    return all(any(atom.can_represent(factor) for atom in product) for factor in factors)


def _select_estimable(companions: list[Basis], source: Source) -> list[Basis]:
    """Keep the companions that have too many incomplete rows to interpolate them. This takes one pass."""
    if not companions:
        return []
    key_sets = [list(_find_indicators(companion)) for companion in companions]
    counts = source.reduce(functools.partial(_count_incomplete, key_sets), operator.add, is_io_bound=True)
    return [
        companion
        for companion, count in zip(companions, counts, strict=True)
        if count >= _MIN_OBSERVATIONS_PER_FEATURE * companion.count_features(0)
    ]


def _count_incomplete(key_sets: list[list[Key]], chunk: Chunk) -> Array:
    """Return for each set of columns the number of observations that lack all of them."""
    frequencies = get_frequencies(chunk)
    counts = np.zeros(len(key_sets))
    for index, keys in enumerate(key_sets):
        if all(key in chunk.missing_masks for key in keys):
            mask = np.all([chunk.missing_masks[key] for key in keys], 0)
            counts[index] = mask.sum() if frequencies is None else frequencies[mask].sum()
    return counts
