"""Convert bases and families to and from their descriptions in model.json."""

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy import ndarray as Array

from ... import bases
from ...bases.products import BoundProduct, find_distinct_columns, is_product_of_categories, list_term_factors
from ...checks import check_choice
from ...families import FAMILY_TYPES, Family
from .schema import Arguments, AtomRecord, BasisDescription, CompositeRecord, ProductRecord, to_json_values

# The bases that a file may hold, by their saved kind.
_ATOM_TYPES: dict[str, type[bases.AtomicBasis]] = {
    "Linear": bases.Linear,
    "Polynomial": bases.Polynomial,
    "Hermite": bases.Hermite,
    "Chebyshev": bases.Chebyshev,
    "Legendre": bases.Legendre,
    "Gaussian": bases.Gaussian,
    "Sigmoid": bases.Sigmoid,
    "Tanh": bases.Tanh,
    "Radial": bases.Radial,
    "BSpline": bases.BSpline,
    "Fourier": bases.Fourier,
    "Categorical": bases.Categorical,
    "Missing": bases.Missing,
}
_ATOM_KINDS: dict[type, str] = {atom_type: kind for kind, atom_type in _ATOM_TYPES.items()}


def _build_unsaveable_error(subject: str) -> ValueError:
    return ValueError(f"a model with a {subject} cannot be saved, since the file holds no code; pickle works for it")


def encode_basis(basis: bases.Basis) -> BasisDescription:
    if isinstance(basis, bases.Sum):
        return to_json_values(CompositeRecord("Sum", [encode_basis(part) for part in basis.parts]))
    if isinstance(basis, bases.Product):
        parts = [encode_basis(basis.left), encode_basis(basis.right)]
        if not isinstance(basis, BoundProduct) or basis.is_full:
            return to_json_values(CompositeRecord("Product", parts))
        combinations = [None if codes is None else codes.tolist() for codes in basis.combinations]
        return to_json_values(ProductRecord("Product", parts, combinations))
    if not isinstance(basis, bases.AtomicBasis) or type(basis) not in _ATOM_KINDS:
        raise _build_unsaveable_error(f"{type(basis).__name__} basis")
    record = AtomRecord(
        kind=_ATOM_KINDS[type(basis)],
        arguments=basis.get_arguments(),
        columns_seen=basis.columns_seen,
        units=None if basis.units is None else list(basis.units),
        fills=None if basis.fills is None else list(basis.fills),
    )
    return to_json_values(record)


def decode_basis(description: BasisDescription) -> bases.Basis:
    if description["kind"] not in ("Sum", "Product"):
        return _decode_atom(msgspec.convert(description, AtomRecord))
    record = msgspec.convert(description, ProductRecord)
    parts = tuple(decode_basis(part) for part in record.parts)
    return bases.Sum(parts) if record.kind == "Sum" else _decode_product(bases.Product(*parts), record.combinations)


def _decode_product(product: bases.Product, combinations: list[list[list[int]] | None] | None) -> bases.Product:
    """Return the bound product. Without `combinations`, it has the full grid."""
    if not is_product_of_categories(product):
        return product
    pairs = list(itertools.product(list_term_factors(product.left), list_term_factors(product.right)))
    if combinations is None:
        combinations = [None] * len(pairs)
    if len(combinations) != len(pairs):
        raise ValueError(f"`combinations` has {len(combinations)} items, but the product has {len(pairs)} terms")
    tables = [
        None if codes is None else _decode_combinations(codes, left_factors, right_factors)
        for (left_factors, right_factors), codes in zip(pairs, combinations, strict=True)
    ]
    return BoundProduct(product.left, product.right, tuple(tables))


def _decode_combinations(
    code_lists: list[list[int]], left_factors: Sequence[bases.AtomicBasis], right_factors: Sequence[bases.AtomicBasis]
) -> Array:
    """Return the codes (factors, combinations) of one pair of terms, after checking them against the levels."""
    if not (left_factors and right_factors):
        raise ValueError("combinations must be null for a pair of terms unless both have a category")
    factors = [*left_factors, *right_factors]
    codes = np.array(code_lists, np.int64, ndmin=2)
    grid_shape = tuple(factor.count_features(0) for factor in factors)
    is_in_grid = codes.size and len(codes) == len(factors) and (codes.max(1) < grid_shape).all()
    if not (is_in_grid and np.array_equal(codes, find_distinct_columns(codes, grid_shape))):
        raise ValueError(f"combinations must be sorted and distinct indices into a grid of the shape {grid_shape}")
    return codes.astype(np.int32)


def _decode_atom(record: AtomRecord) -> bases.AtomicBasis:
    atom = _ATOM_TYPES[check_choice("kind", record.kind, _ATOM_TYPES)](**record.arguments)
    if len(atom.keys) != 1 and not atom.is_multivariate:
        raise ValueError(f"{atom!r} must be on one column")
    for key, values in (("units", record.units), ("fills", record.fills)):
        if values and len(values) != len(atom.keys):
            raise ValueError(f"{atom!r} has {len(atom.keys)} column(s), but {len(values)} {key}")
    if any((fill is None) != atom.is_categorical for fill in record.fills or ()):
        raise ValueError(f"{atom!r} cannot have the fills {record.fills}")
    return atom.replace(
        columns_seen=record.columns_seen,
        units=tuple(record.units) if record.units else None,
        fills=tuple(record.fills) if record.fills else None,
    )


def encode_family_arguments(family: Family) -> Arguments:
    if type(family) not in FAMILY_TYPES.values():
        raise _build_unsaveable_error(type(family).__name__)
    return {
        name: encode_basis(value) if isinstance(value, bases.Basis) else value
        for name, value in family.get_arguments().items()
    }


def decode_family(name: str, arguments: Arguments) -> Family:
    decoded_arguments: dict[str, Any] = {
        key: decode_basis(value) if isinstance(value, dict) else value for key, value in arguments.items()
    }
    return FAMILY_TYPES[check_choice("family", name, FAMILY_TYPES)](**decoded_arguments)
