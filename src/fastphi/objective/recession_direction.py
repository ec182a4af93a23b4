"""Find the rows that fixed categories separate, from the rows' levels alone.

Each row has a sign: the direction, −1 or 1, in which its η can diverge at a decreasing loss, or else 0. Its
*margin* under a change of the levels' coefficients is its sign times its change of η. A direction of recession gives
some rows, the separated ones, a positive margin, and does not change the η of any other row. Two rules find such rows:

1. All the rows of one level have the same nonzero sign.
2. In the directed graph of two categories, the row's edge joins two strongly connected components. With potentials
   that are the coefficients of one category and the negated coefficients of the other, a row's change of η is a
   difference of potentials, so no edge of a cycle can have a positive margin.

Removing separated rows can separate others, so the rules repeat. The result is complete for up to two categories.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array


class SignedRows(NamedTuple):
    levels: list[Array]  # (n,) for each category, the largest category first
    signs: Array  # (n,) int8

    def take(self, selection: Array) -> SignedRows:
        return SignedRows([levels[selection] for levels in self.levels], self.signs[selection])


def concatenate_rows(parts: Sequence[SignedRows]) -> SignedRows:
    if len(parts) == 1:
        return parts[0]
    levels = [np.concatenate(arrays) for arrays in zip(*(part.levels for part in parts), strict=True)]
    return SignedRows(levels, np.concatenate([part.signs for part in parts]))


class Recession(NamedTuple):
    """Both fields have an array (level_count,) for each category."""

    directions: list[Array]  # integers, which give each separated row a margin of at least 1
    # The levels that have only separated rows, and one level of each component that only such rows connect to a larger
    # one. The other rows leave exactly one more direction undetermined for each of these levels.
    is_undetermined: list[Array]


class _Stage(NamedTuple):
    """The rows that one application of a rule removed."""

    rows: SignedRows
    category: int = 0  # for rule 1
    components: Array | None = None  # for rule 2: the component of each level of the first two categories


def find_recession(rows: SignedRows, level_counts: Sequence[int]) -> Recession | None:
    """Return a direction of recession, which is 0 if no row is separated. None if all rows are."""
    stages: list[_Stage] = []
    remaining = _remove_constant_levels(rows, level_counts, stages)
    components = None
    while len(level_counts) > 1 and remaining.signs.size:
        components = _label_components(remaining, level_counts)
        is_separated = np.not_equal(*_get_edge_components(remaining, components, level_counts))
        if not is_separated.any():
            break
        stages.append(_Stage(remaining.take(is_separated), components=components))
        unseparated = remaining.take(~is_separated)
        remaining = _remove_constant_levels(unseparated, level_counts, stages)
        if remaining is unseparated:
            break
    if not remaining.signs.size:
        return None

    directions = [np.zeros(count) for count in level_counts]
    for stage in reversed(stages):  # a stage's change of the direction leaves the rows of later stages unchanged
        _extend_direction(directions, stage)
    is_undetermined = [np.zeros(count, bool) for count in level_counts]
    for stage in stages:
        for mask, levels in zip(is_undetermined, stage.rows.levels, strict=True):
            mask[levels] = True
    for mask, levels in zip(is_undetermined, remaining.levels, strict=True):
        mask[levels] = False
    if stages and components is not None:
        is_undetermined[0][_select_detached_levels(remaining, stages, components, level_counts)] = True
    return Recession(directions, is_undetermined)


def _remove_constant_levels(rows: SignedRows, level_counts: Sequence[int], stages: list[_Stage]) -> SignedRows:
    """Apply rule 1 to each category in turn until none changes. Append to `stages`, and return the other rows."""
    category = 0
    unchanged_count = 0
    while unchanged_count < len(level_counts):
        levels = rows.levels[category]
        row_counts = np.bincount(levels)
        is_constant = (np.abs(np.bincount(levels, rows.signs)) == row_counts) & (row_counts > 0)
        if is_constant.any():
            is_separated = is_constant[levels]
            stages.append(_Stage(rows.take(is_separated), category))
            rows = rows.take(~is_separated)
            unchanged_count = 0
        unchanged_count += 1
        category = (category + 1) % len(level_counts)
    return rows


def _label_components(rows: SignedRows, level_counts: Sequence[int]) -> Array:
    """Return the strongly connected component of each level of the first category, then of the second."""
    first, second = rows.levels[0], rows.levels[1] + level_counts[0]
    can_increase, can_decrease = rows.signs >= 0, rows.signs <= 0
    sources = np.concatenate([first[can_increase], second[can_decrease]])
    targets = np.concatenate([second[can_increase], first[can_decrease]])
    return _label_graph(sources, targets, sum(level_counts[:2]), "strong")


def _label_graph(sources: Array, targets: Array, node_count: int, connection: str) -> Array:
    graph = scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets)), (node_count, node_count))
    return scipy.sparse.csgraph.connected_components(graph, connection=connection)[1]


def _get_edge_components(rows: SignedRows, components: Array, level_counts: Sequence[int]) -> tuple[Array, Array]:
    return components[rows.levels[0]], components[level_counts[0] :][rows.levels[1]]


def _extend_direction(directions: list[Array], stage: _Stage) -> None:
    """Add to `directions`, so that the stage's rows have a margin of at least 1."""
    rows = stage.rows
    changes = sum(direction[levels] for direction, levels in zip(directions, rows.levels, strict=True))
    margin_deficits = 1 - rows.signs * changes
    if stage.components is None:
        direction, levels = directions[stage.category], rows.levels[stage.category]
        magnitudes = np.zeros(len(direction))
        np.maximum.at(magnitudes, levels, margin_deficits)
        direction[levels] += rows.signs * magnitudes[levels]
        return
    level_counts = [len(direction) for direction in directions]
    first, second = _get_edge_components(rows, stage.components, level_counts)
    upper, lower = np.where(rows.signs > 0, (first, second), (second, first))
    component_potentials = _compute_potentials(upper, lower, margin_deficits, np.bincount(stage.components))
    potentials = component_potentials[stage.components]
    directions[0] += potentials[: level_counts[0]]
    directions[1] -= potentials[level_counts[0] :]


def _compute_potentials(upper: Array, lower: Array, gaps: Array, component_sizes: Array) -> Array:
    """Return p with p[upper] − p[lower] ≥ gaps on an acyclic graph, and with p = 0 for the largest component.

    The components above the largest one get their longest path from it. The others are lowered from 0 as needed.
    """
    potentials = np.full(len(component_sizes), -np.inf)
    potentials[component_sizes.argmax()] = 0
    while (is_violated := potentials[upper] < potentials[lower] + gaps).any():
        np.maximum.at(potentials, upper[is_violated], potentials[lower[is_violated]] + gaps[is_violated])
    potentials[np.isinf(potentials)] = 0
    while (is_violated := potentials[upper] < potentials[lower] + gaps).any():
        np.minimum.at(potentials, lower[is_violated], potentials[upper[is_violated]] - gaps[is_violated])
    return potentials


def _select_detached_levels(
    remaining: SignedRows, stages: Sequence[_Stage], components: Array, level_counts: Sequence[int]
) -> Array:
    """Return a level of the first category for each component that only separated rows connect to a larger one."""
    component_count = components.max() + 1
    row_counts = np.bincount(components[remaining.levels[0]], minlength=component_count)
    edges = np.hstack([_get_edge_components(stage.rows, components, level_counts) for stage in stages])
    original_components = _label_graph(edges[0], edges[1], component_count, "weak")
    by_size = np.argsort(-row_counts, kind="stable")
    _, largest_ranks = np.unique(original_components[by_size], return_index=True)
    is_detached = row_counts > 0
    is_detached[by_size[largest_ranks]] = False
    level_by_component = np.zeros(component_count, int)
    labels, first_levels = np.unique(components[: level_counts[0]], return_index=True)
    level_by_component[labels] = first_levels
    return level_by_component[is_detached]
