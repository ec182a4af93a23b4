"""Products of categories, which have a feature only for each combination of levels that the training rows hold.

The features of such a product are a subset of those of the full grid, in the same order and with the same names. In a
term, the categories become one `Combinations` atom, unless the rows hold every combination.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..checks import check_level_count
from ..sources import Source
from ..sources.chunk import Chunk
from .base import AtomicBasis, Basis, ExpandedTerm, Product, Sum, concatenate_bases
from .combinations import Combinations
from .size import check_feature_count_with_levels, strip_levels

type _Atoms = tuple[AtomicBasis, ...]


@dataclass(frozen=True, eq=False, repr=False)
class BoundProduct(Product):
    """A product with a category on each side, whose combinations are fixed.

    `combinations` has an item for each pair of a left and a right term, with the right term fastest. It is None for the
    full grid, or else the `codes` of the pair's categories; see `CombinationLevels`.
    """

    combinations: tuple[Array | None, ...]

    def __getstate__(self) -> dict[str, Any]:
        return self.get_arguments()  # without the cached expansion

    @property
    def is_full(self) -> bool:
        return all(codes is None for codes in self.combinations)

    def _get_identity(self) -> tuple[Any, ...]:
        atoms = [atom for atoms, _ in self._expansion[0] for atom in atoms] if not self.is_full else []
        return Product, self.left, self.right, *atoms

    def map_atoms(self, transform: Callable[[AtomicBasis], Basis]) -> Basis:
        """The result is no longer bound if a category's level count has changed."""
        left = self.left.map_atoms(transform)
        right = self.right.map_atoms(transform)
        product = Product(left, right)
        if _list_level_counts(product) != _list_level_counts(self):
            return product
        if all(map(operator.is_, product.list_atoms(), self.list_atoms(), strict=True)):
            return self
        return BoundProduct(left, right, self.combinations)

    def count_features(self, column_count: int) -> int:
        return super().count_features(column_count) if self.is_full else len(self._expansion[1])

    def _list_names(self) -> list[str]:
        if self.is_full:
            return super()._list_names()
        left_indices, right_indices = self.get_feature_pairs()
        left_names = np.array(self.left._list_names(), object)[left_indices]
        right_names = np.array(self.right._list_names(), object)[right_indices]
        return [f"{left_name} * {right_name}" for left_name, right_name in zip(left_names, right_names, strict=True)]

    def expand_products(self) -> list[ExpandedTerm]:
        return super().expand_products() if self.is_full else list(self._expansion[0])

    def get_feature_pairs(self) -> tuple[Array, Array]:
        """Return for each feature the indices of the left and the right feature whose product it is."""
        return np.divmod(self._expansion[1], self.right.count_features(0))

    @functools.cached_property
    def _expansion(self) -> tuple[list[ExpandedTerm], Array]:
        """The terms, and each feature's index in the full grid, which is increasing."""
        stride = self.right.count_features(0)
        check_feature_count_with_levels(max(self.left.count_features(0), stride))  # before their indices are allocated
        pairs = itertools.product(self.left.expand_products(), self.right.expand_products())
        grid_terms = [
            _multiply_terms(left, right, stride, codes)
            for (left, right), codes in zip(pairs, self.combinations, strict=True)
        ]
        grid_indices = np.concatenate([indices for _, indices in grid_terms], axis=None)
        order = np.argsort(grid_indices, kind="stable")  # which takes linear time for sorted runs
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order))
        term_ranks = np.split(ranks, np.cumsum([indices.size for _, indices in grid_terms[:-1]], dtype=int))
        terms = [
            (atoms, positions.reshape(indices.shape))
            for (atoms, indices), positions in zip(grid_terms, term_ranks, strict=True)
        ]
        return terms, grid_indices[order]


def _list_level_counts(basis: Basis) -> list[int | None]:
    return [atom.levels and len(atom.levels) for atom in basis.list_atoms()]


def _multiply_terms(left: ExpandedTerm, right: ExpandedTerm, stride: int, codes: Array | None) -> ExpandedTerm:
    """Return the product of two terms, with the indices left·stride + right of its features in the full grid."""
    left_atoms, left_indices = left
    right_atoms, right_indices = right
    atoms = left_atoms + right_atoms
    if codes is None:
        check_feature_count_with_levels(left_indices.size * right_indices.size)
        return atoms, np.add.outer(left_indices * stride, right_indices)

    left_factor_count = len(list_factors(left_atoms))
    left_selection = select_combinations(left_atoms, left_indices, codes[:left_factor_count])
    right_selection = select_combinations(right_atoms, right_indices, codes[left_factor_count:])
    if left_selection is None or right_selection is None:
        raise ValueError("the combinations of a product must extend those of the products that are its factors")
    combination_count = codes.shape[1]
    shape = combination_count, *left_selection.shape[1:], *right_selection.shape[1:]
    check_feature_count_with_levels(math.prod(shape))
    left_offsets = left_selection.reshape(combination_count, -1, 1) * stride
    indices = left_offsets + right_selection.reshape(combination_count, 1, -1)
    other_atoms = [atom for atom in atoms if not atom.is_categorical]
    return (Combinations(list_factors(atoms), codes), *other_atoms), indices.reshape(shape)


def list_factors(atoms: Sequence[AtomicBasis]) -> _Atoms:
    """Return the categories of a term, with a `Combinations` replaced by its factors."""
    return tuple([*atom.list_atoms() for atom in atoms if atom.is_categorical])


def select_combinations(atoms: Sequence[AtomicBasis], tensor: Array, codes: Array) -> Array | None:
    """Index a tensor that has an axis for each atom by the `codes` of `list_factors(atoms)`.

    The result has an axis of the combinations, and then those of the atoms that are not categorical. It is None
    if a `Combinations` atom lacks one of the combinations.
    """
    category_axes = [axis for axis, atom in enumerate(atoms) if atom.is_categorical]
    rows = iter(codes)
    indices = []
    for axis in category_axes:
        atom = atoms[axis]
        factor_codes = [next(rows) for _ in atom.keys]
        indices.append(atom.find_combinations(factor_codes)[0] if isinstance(atom, Combinations) else factor_codes[0])
    if any(axis_indices.min() < 0 for axis_indices in indices):
        return None
    return np.moveaxis(tensor, category_axes, range(len(category_axes)))[tuple(indices)]


# Binding


def is_product_of_categories(product: Product) -> bool:
    return all(any(atom.is_categorical for atom in side.list_atoms()) for side in (product.left, product.right))


def _map_unbound_products(basis: Basis, transform: Callable[[Product], Basis]) -> Basis:
    """Replace each outermost product of categories that is not bound by `transform(product)`."""
    if isinstance(basis, Sum):
        return concatenate_bases([_map_unbound_products(part, transform) for part in basis.parts])
    if not isinstance(basis, Product) or isinstance(basis, BoundProduct):
        return basis
    if is_product_of_categories(basis):
        return transform(basis)
    return Product(_map_unbound_products(basis.left, transform), _map_unbound_products(basis.right, transform))


def strip_unbound_grids(basis: Basis) -> Basis:
    """Remove the levels of the products that have yet to learn their combinations, so that size is a lower bound."""
    return _map_unbound_products(basis, strip_levels)


def bind_products(basis: Basis, get_codes: Callable[[_Atoms], Array | None]) -> Basis:
    """Bind each product of categories that is not bound. `get_codes(factors)` is an item of its `combinations`."""

    def bind_node(node: Basis) -> Basis:
        if isinstance(node, Sum):
            return Sum(tuple(map(bind_node, node.parts)))
        if not isinstance(node, Product):
            return node
        left = bind_node(node.left)
        right = bind_node(node.right)
        if not is_product_of_categories(node):
            return Product(left, right)
        pairs = itertools.product(list_term_factors(left), list_term_factors(right))
        # A pair that has categories on one side only takes its combinations from that side.
        combinations = [get_codes(first + second) if first and second else None for first, second in pairs]
        return BoundProduct(left, right, tuple(combinations))

    return _map_unbound_products(basis, bind_node)


def list_term_factors(basis: Basis) -> list[_Atoms]:
    """Return the categories of each term of `expand_products`, without an array of the size of any term."""
    if isinstance(basis, Sum):
        return [*list_term_factors(part) for part in basis.parts]
    if isinstance(basis, Product):
        pairs = itertools.product(list_term_factors(basis.left), list_term_factors(basis.right))
        return [first + second for first, second in pairs]
    return [list_factors(basis.list_atoms())]


def learn_combinations(basis: Basis, source: Source) -> Basis:
    """Bind the products of categories, whose levels must be known. This takes one pass if any is not yet bound."""
    codes_by_factors: dict[_Atoms, Array | None] = {}
    bind_products(basis, codes_by_factors.setdefault)  # called only to collect the factors of each product
    if not codes_by_factors:
        return basis
    products = list(codes_by_factors)
    grid_shapes = [tuple(len(factor.levels) for factor in factors) for factors in products]
    tables = source.reduce(
        functools.partial(_collect_combinations, products),
        functools.partial(_merge_combinations, grid_shapes),
        is_io_bound=False,
    )
    for factors, grid_shape, codes in zip(products, grid_shapes, tables, strict=True):
        if not codes.size:
            labels = " * ".join(factor.label for factor in factors)
            raise ValueError(f"no row of X holds a combination of the levels of {labels}")
        codes_by_factors[factors] = None if codes.shape[1] == math.prod(grid_shape) else codes
    return bind_products(basis, codes_by_factors.__getitem__)


def _collect_combinations(products: list[_Atoms], chunk: Chunk) -> list[Array]:
    """Return the distinct combinations of each product's factors. A row that lacks a factor's levels has none."""
    codes_by_factor = {factor: factor.encode(chunk) for factor in {*factors for factors in products}}
    tables = []
    for factors in products:
        codes = np.array([codes_by_factor[factor] for factor in factors])
        if codes.min(initial=0) < 0:
            codes = codes[:, (codes >= 0).all(0)]
        tables.append(find_distinct_columns(codes, tuple(len(factor.levels) for factor in factors)))
    return tables


def _merge_combinations(grid_shapes: list[tuple[int, ...]], left: list[Array], right: list[Array]) -> list[Array]:
    tables = [
        find_distinct_columns(np.hstack(pair), grid_shape)
        for grid_shape, *pair in zip(grid_shapes, left, right, strict=True)
    ]
    check_level_count(max(codes.shape[1] for codes in tables))  # bounds the memory of a long stream
    return tables


def find_distinct_columns(codes: Array, grid_shape: tuple[int, ...]) -> Array:
    """Return the distinct columns of `codes`, of the shape (factors, rows), in lexicographic order and as int32."""
    if math.prod(grid_shape) <= np.iinfo(np.intp).max:
        grid_indices = np.sort(np.ravel_multi_index(tuple(codes), grid_shape))
        is_first = np.diff(grid_indices, prepend=-1) > 0
        return np.array(np.unravel_index(grid_indices[is_first], grid_shape), np.int32)
    codes = codes[:, np.lexsort(codes[::-1])]
    return np.ascontiguousarray(codes[:, np.diff(codes, prepend=-1).any(0)], np.int32)
