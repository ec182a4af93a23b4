"""A control variate that inverts a submatrix of A = C + S, for levels whose variances sampling alone finds slowly."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy import ndarray as Array

from .control_variates import ControlVariate
from .matrix import CategoryRows
from .partial_inverse import (
    EDGE_NANOSECONDS,
    MAX_EDGE_COUNT,
    PartialInverse,
    SparseEntries,
)
from .system import LevelSystem

_MAX_ENTRY_COUNT = MAX_EDGE_COUNT // 2  # of the submatrix that is factorised; the other half is for fill
_PRODUCT_NANOSECONDS = 50  # to add a row's product to an entry of that submatrix
_MAX_PRODUCT_COUNT = 4 * _MAX_ENTRY_COUNT  # it bounds the memory of the assembly, before repeated entries are merged


class SubmatrixControlVariate:
    """For the selected levels, B₁ = B₂ is the `PartialInverse` of their submatrix of A. The others keep `base`.

    `is_selected` has an array (level_count,) for each category, and `entries` the submatrix's entries between
    categories. `budget` is in nanoseconds.
    """

    def __init__(
        self,
        system: LevelSystem,
        base: ControlVariate,
        is_selected: Sequence[Array],
        entries: SparseEntries,
        budget: float,
    ) -> None:
        layout = system.matrix.level_layout
        self._base = base
        self.known_blocks = list(base.known_blocks)
        system_blocks = [system.compute_blocks(category) for category in range(len(is_selected))]
        is_node = np.zeros(layout.size, bool)
        is_scalar = np.zeros(layout.size, bool)
        parts = []  # the entries within the levels, and then between them
        for indices, blocks, selection in zip(layout.category_indices, system_blocks, is_selected, strict=True):
            is_node[indices] = selection & system.is_active[indices]
            is_scalar[indices] = len(indices) == 1
            a, b, levels = _list_block_entries(is_node[indices])
            parts.append((indices[a, levels], indices[b, levels], blocks[a, b, levels]))
        rows, columns, values = map(np.concatenate, zip(*parts, entries, strict=True))
        self._features = np.flatnonzero(is_node)
        nodes = np.cumsum(is_node) - 1
        self._inverse = inverse = PartialInverse(
            layout.get_diagonal(system_blocks)[self._features],
            SparseEntries(nodes[rows], nodes[columns], values),
            is_scalar[self._features],
            budget,
        )
        self.is_exact = inverse.is_exact and bool((is_node == system.is_active).all())

        # A diagonal J approximates a wider block poorly, so a level with such features in the core keeps `base`.
        is_unsuitable = np.zeros(layout.size, bool)
        is_unsuitable[self._features[inverse.core]] = not inverse.is_exact
        is_unsuitable &= ~is_scalar
        is_replaced = np.zeros(layout.size, bool)
        known_diagonal = np.zeros(layout.size)
        known_diagonal[self._features] = inverse.known_diagonal
        start = 0
        for category, indices in enumerate(layout.category_indices):
            a, b, levels = _list_block_entries(is_node[indices])
            blocks = np.eye(len(indices))[:, :, None] * known_diagonal[indices]
            blocks[a, b, levels] = blocks[b, a, levels] = inverse.known_values[start : start + len(levels)]
            start += len(levels)
            is_replaced[indices] = is_selected[category] & ~is_unsuitable[indices].any(0)
            self.known_blocks[category] = np.where(is_replaced[indices[0]], blocks, self.known_blocks[category])
        self._replaced_nodes = np.flatnonzero(is_replaced[self._features])

    def multiply(self, right_sides: Array) -> tuple[Array, Array]:
        first, second = np.zeros((2, *right_sides.shape)) if self.is_exact else self._base.multiply(right_sides)
        node_rows = self._inverse.multiply(right_sides.take(self._features, 0))
        features = self._features[self._replaced_nodes]
        first[features] = second[features] = node_rows.take(self._replaced_nodes, 0)
        return first, second


def _list_block_entries(is_node: Array) -> tuple[Array, ...]:
    """Return the row, column and level of the blocks' entries below the diagonal, among `is_node`."""
    is_below_diagonal = np.tri(len(is_node), k=-1, dtype=bool)[:, :, None]
    return np.nonzero(is_below_diagonal & is_node & is_node[:, None])


def _build_coupling(system: LevelSystem, first: CategoryRows, second: CategoryRows, weights: Array, rows: Array) -> Any:
    """Return these rows' part of the entries of A between two categories, as a sparse (size, size) without zeros."""
    return _build_design(system, first, rows, weights[rows]).T @ _build_design(system, second, rows, 1.0)


def _build_design(system: LevelSystem, category: CategoryRows, rows: Array, scales: Array | float) -> Any:
    """Return some rows of one category's features as a CSR array, each times its scale."""
    features = category.indices.T[category.levels[rows]]
    values = np.ones(features.shape) if category.values is None else category.values[rows]
    values *= np.reshape(scales, (-1, 1)) * system.is_active[features]
    bounds = features.shape[1] * np.arange(len(rows) + 1)
    return scipy.sparse.csr_array((values.ravel(), features.ravel(), bounds), (len(rows), system.matrix.size))


def build_submatrix_control_variate(
    system: LevelSystem,
    base: ControlVariate,
    is_crossed_selected: Sequence[Array],
    budget: float,
    includes_eliminated: bool = True,
) -> SubmatrixControlVariate | None:
    """Select these crossed levels, and optionally their eliminated neighbours. Return None if it exceeds `budget`."""
    categories, weights, _ = system.matrix.get_rows()
    is_selected = [np.zeros(categories[0].indices.shape[1], bool), *is_crossed_selected]
    has_row = [
        np.bool_(includes_eliminated),
        *(selection[c.levels] for selection, c in zip(is_selected[1:], categories[1:], strict=True)),
    ]
    widths = [len(category.indices) for category in categories]
    pair_rows = {(a, b): has_row[a] & has_row[b] for a, b in itertools.combinations(range(len(categories)), 2)}
    product_count = sum(np.count_nonzero(rows) * widths[a] * widths[b] for (a, b), rows in pair_rows.items())
    if product_count * _PRODUCT_NANOSECONDS > budget or product_count > _MAX_PRODUCT_COUNT:
        return None
    parts = []
    for (a, b), is_shared in pair_rows.items():
        rows = np.flatnonzero(is_shared)
        is_selected[a][categories[a].levels[rows]] = True
        product = _build_coupling(system, categories[a], categories[b], weights, rows).tocoo()
        parts.append((product.row, product.col, product.data))
    entries = SparseEntries(*map(np.concatenate, zip(*parts, strict=True)))
    entry_count = len(entries.values) + sum(
        np.count_nonzero(selection) * width * (width - 1) // 2
        for selection, width in zip(is_selected, widths, strict=True)
    )
    if entry_count * EDGE_NANOSECONDS > budget or entry_count > _MAX_ENTRY_COUNT:
        return None
    return SubmatrixControlVariate(system, base, is_selected, entries, budget)
