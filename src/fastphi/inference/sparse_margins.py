"""Move the margins of a product of categories that lacks some combinations to the terms of fewer categories.

A margin of a full grid is an average over its other axes. A grid with empty cells has no such averages, so the values
w of its cells are regressed on the lower-order terms, with the cells' frequencies D as weights:

    H = (Zᵀ·D·Z)⁺·Zᵀ·D

Z is (cells, levels of those terms), and marks each cell's levels. The terms gain H·w, and the product keeps w − Z·H·w.
That leaves η unchanged at every cell, and makes each effect independent of how the solver divided η among the terms.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..bases.combinations import Combinations
from ..bases.products import list_factors, select_combinations
from ..engine.terms import LayoutTerm, strip_options
from ..fitting.result import FitResult

_MAX_PROJECTION_ENTRIES = 1 << 22  # of Z·H for all of a cell's features: 50 MB. A larger product keeps its margins
_RANK_RTOL = 1e-10  # of an eigenvalue of the scaled Zᵀ·D·Z; a smaller one is a constant that two terms share

type CoefMaps = dict[int, Any]  # by a term's index, a sparse (its features, all features) matrix


class _MarginRegression(NamedTuple):
    """The regression of one product's cells. Terms are given by their indices in the layout."""

    product_index: int
    margin_indices: list[int]  # in the order of the columns of Z
    indicators: Any  # Z, sparse
    matrix: Any  # H, sparse
    width: int  # the number of features of each cell and of each level


def build_coef_maps(result: FitResult) -> CoefMaps:
    """Map the fitted coefficients to those of each term that gains or loses margins."""
    layout = result.layout
    coef_maps: CoefMaps = {}

    def get_coef_map(index: int) -> Any:
        term = layout.terms[index]
        selection = scipy.sparse.eye_array(len(term.positions), layout.feature_count, k=term.features.start)
        return coef_maps.get(index, selection.tocsr())

    for product_index, margin_indices, indicators, matrix, width in _iter_regressions(result):
        identity = scipy.sparse.eye_array(width)
        margins = scipy.sparse.kron(matrix, identity, "csr") @ get_coef_map(product_index)
        fitted_cells = scipy.sparse.kron(indicators, identity, "csr") @ margins
        coef_maps[product_index] = get_coef_map(product_index) - fitted_cells
        start = 0
        for index in margin_indices:
            stop = start + len(layout.terms[index].positions)
            coef_maps[index] = get_coef_map(index) + margins[start:stop]
            start = stop
    return coef_maps


def compute_feature_edfs(result: FitResult) -> list[Array | None]:
    """Return each output's edf by feature, with that of the margins moved too; None for one without a covariance.

    A product has at most cells − rank(Z) degrees of freedom for each of a cell's features. Its excess goes to the
    lower-order terms, in proportion to what each lacks of its own maximum.
    """
    terms = result.layout.terms
    family = result.specification.family
    output_fraction = family.basis_copy_count / family.get_output_count(1)  # k classes share k − 1 predictors
    edfs = [None if estimate.covariance is None else estimate.covariance.edf.copy() for estimate in result.estimates]
    for product_index, margin_indices, indicators, matrix, width in _iter_regressions(result):
        product = terms[product_index]
        margins = [terms[index] for index in margin_indices]
        rank = (indicators.T * matrix).sum()  # the trace of the projection Z·H
        max_edf = output_fraction * (len(product.positions) - width * rank)
        max_margin_edfs = np.array([output_fraction * (len(margin.positions) - width) for margin in margins])
        for edf in edfs:
            if edf is None:
                continue
            excess = max(0.0, edf[product.features].sum() - max_edf)
            deficits = (max_margin_edfs - [edf[margin.features].sum() for margin in margins]).clip(0)
            if not deficits.any():
                continue
            edf[product.features] -= excess / len(product.positions)
            for margin, deficit in zip(margins, deficits, strict=True):
                edf[margin.features] += excess * deficit / deficits.sum() / len(margin.positions)
    return edfs


def _iter_regressions(result: FitResult) -> Iterator[_MarginRegression]:
    """Yield the highest orders first, so that a product passes on the margins that it has gained."""
    terms = result.layout.terms
    product_indices = [
        index
        for index, term in enumerate(terms)
        if term.atoms and isinstance(term.atoms[0], Combinations) and _can_move_margins(result, term)
    ]
    for index in sorted(product_indices, key=lambda index: -len(terms[index].atoms[0].keys)):
        indicators_by_term = _find_margin_terms(result, terms[index])
        if not indicators_by_term:
            continue
        indicators = scipy.sparse.hstack(list(indicators_by_term.values()), "csr")
        cell_count = indicators.shape[0]
        width = len(terms[index].positions) // cell_count
        # On one term, the regression is a mean for each level, and does not couple the cells of different levels. So
        # where the joint regression is too large, each term takes its own.
        is_one_way = len(indicators_by_term) == 1 or cell_count**2 * width > _MAX_PROJECTION_ENTRIES
        entry_count = np.sum(indicators.sum(0) ** 2) if is_one_way else cell_count**2
        if entry_count * width <= _MAX_PROJECTION_ENTRIES:
            frequencies = result.feature_statistics.get_margin_means(result.layout, index, (0,))
            matrix = _build_regression_matrix(indicators, frequencies, is_one_way)
            yield _MarginRegression(index, list(indicators_by_term), indicators, matrix, width)


def _can_move_margins(result: FitResult, term: LayoutTerm) -> bool:
    """Exclude a random effect, and a `Linear` of several columns, each of which is a separate effect."""
    has_several_slopes = term.definition.is_linear_or_categorical and len(term.positions) > term.definition.level_count
    return not (has_several_slopes or result.specification.is_random(term.definition))


def _build_regression_matrix(indicators: Any, frequencies: Array, is_one_way: bool) -> Any:
    """Return H. With `is_one_way`, it uses only the diagonal of Zᵀ·D·Z."""
    level_frequencies = frequencies @ indicators
    scales = scipy.sparse.diags_array(1 / np.sqrt(np.where(level_frequencies > 0, level_frequencies, 1)))
    scaled_indicators = indicators @ scales
    weighted_transpose = scaled_indicators.T @ scipy.sparse.diags_array(frequencies)
    if is_one_way:
        return scales @ weighted_transpose
    inverse = np.linalg.pinv((weighted_transpose @ scaled_indicators).toarray(), _RANK_RTOL, hermitian=True)
    return scipy.sparse.csr_array(scales @ (inverse @ weighted_transpose))


def _find_margin_terms(result: FitResult, product: LayoutTerm) -> dict[int, Any]:
    """Return, by its index, the block of Z of each highest-order term that is the product without some categories."""
    indicators_by_term = {}
    for index, term in enumerate(result.layout.terms):
        indicators = _build_indicators(product, term) if _can_move_margins(result, term) else None
        if indicators is not None:
            indicators_by_term[index] = indicators
    factor_sets = {index: set(_strip_factors(result.layout.terms[index])) for index in indicators_by_term}
    return {
        index: indicators
        for index, indicators in indicators_by_term.items()
        if not any(factor_sets[index] < other for other in factor_sets.values())
    }


def _build_indicators(product: LayoutTerm, term: LayoutTerm) -> Any:
    """Return a sparse (cells, the term's levels) matrix of each cell's level; None if the term is no margin."""
    categories = term.definition.categories
    product_factors = _strip_factors(product)
    factors = _strip_factors(term)
    if not (factors and set(factors) < set(product_factors)):
        return None
    if _list_numeric_atoms(term) != _list_numeric_atoms(product):
        return None
    combinations = product.atoms[0]
    assert isinstance(combinations, Combinations)
    codes = combinations.codes[[product_factors.index(factor) for factor in factors]]
    level_indices = np.arange(term.definition.level_count).reshape([len(atom.levels) for atom in categories])
    cell_levels = select_combinations(categories, level_indices, codes)
    if cell_levels is None:  # the term was bound to other rows, and lacks some of the combinations
        return None
    cell_count = len(cell_levels)
    entries = np.ones(cell_count), cell_levels, np.arange(cell_count + 1)
    return scipy.sparse.csr_array(entries, (cell_count, level_indices.size))


def _strip_factors(term: LayoutTerm) -> tuple[Any, ...]:
    return strip_options(list_factors(term.atoms))


def _list_numeric_atoms(term: LayoutTerm) -> list[tuple[Any, bool]]:
    """Return each atom that is not a category, and whether it is centred, which together determine its features."""
    return [
        (atom.strip_options(), term.definition.is_centred(axis))
        for axis, atom in enumerate(term.atoms)
        if not atom.is_categorical
    ]
