"""Pack a linear predictor and its link as the array that `fastphi.jit.predict_row` reads (see `kernels.packed`)."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy import ndarray as Array

from ..bases.combinations import Combinations, RowCombinations
from ..families.links import Link
from ..kernels import packed
from ..kernels.runtime.records import LANES
from ..sources.chunk import Chunk, Interval
from ..sources.schema import Key
from .design_matrix import DesignMatrix
from .layout import DesignLayout
from .lookup_tables import build_fine_table
from .terms import LayoutTerm

_MAX_CELL_COUNT = 1 << 15  # of all the curves: 2 MB
_CHECK_POINTS = np.array([[1 / 1024], [0.3], [0.5], [0.7], [1023 / 1024]])  # as fractions of a cell
_CELL_RTOL = 1e-13  # relative to the curve's largest value in the cell
_MIN_ACCURATE_FRACTION = 0.5  # of the cells; with fewer, most rows would run the full program anyway


def _build_curve(
    layout: DesignLayout, term: LayoutTerm, term_coef: Array, columns: Sequence[Key], ranges: Mapping[Key, Interval]
) -> packed.Curve | None:
    """Return the term as a piecewise polynomial, or None if it has no accurate table.

    Large coefficients magnify a table's error, so each cell is compared with the formula, and set to NaN if it differs.
    """
    fine_table = build_fine_table(layout, term, ranges, _MAX_CELL_COUNT // len(layout.terms))
    if fine_table is None:
        return None
    table, (low, high) = fine_table
    (key,) = term.atoms[0].keys
    polynomials = np.zeros((table.cell_count, LANES))
    table.combine(term_coef, polynomials.ravel())

    cell_starts = table.origin + table.cell_width * np.arange(table.cell_count)
    x = cell_starts + table.cell_width * _CHECK_POINTS
    design_matrix = DesignMatrix(layout.isolate_term(term.definition), Chunk(x.size, {key: x.ravel()}))
    with np.errstate(all="ignore"):
        exact = design_matrix.matvec(term_coef, use_tables=False).reshape(x.shape)
        u = (x - cell_starts) / table.cell_width - 0.5
        errors = np.polynomial.polynomial.polyval(u, polynomials.T, tensor=False) - exact
        is_accurate = np.abs(errors).max(0) <= _CELL_RTOL * np.abs(exact).max(0)
    if is_accurate.mean() <= _MIN_ACCURATE_FRACTION:
        return None
    polynomials[~is_accurate] = np.nan
    return packed.Curve(columns.index(key), low, high, table.cell_width, polynomials)


def _convert_combinations(layout: DesignLayout, coef: Array) -> tuple[DesignLayout, Array]:
    """Return an equivalent layout and its coefficients, in which a kernel finds the combinations of each product."""
    if not any(isinstance(kernel_input.atom, Combinations) for kernel_input in layout.inputs):
        return layout, coef
    selection = []
    for term in layout.terms:
        atoms = tuple(
            RowCombinations(**atom.get_arguments()) if isinstance(atom, Combinations) else atom for atom in term.atoms
        )
        selection.append((term.definition._replace(atoms=atoms), term.features))
    row_layout, indices = layout.select_terms(selection)
    row_layout.ensure_compiled()
    return row_layout, coef[indices]


def pack_predictor(
    layout: DesignLayout,
    coef: Array,
    *,
    columns: Sequence[Key],
    ranges: Mapping[Key, Interval],
    link: Link,
    offset: float,
) -> Array:
    """Pack the model link⁻¹(Φ·coef + offset) for rows that contain `columns`.

    Terms of one variable are tabulated over `ranges`. If `offset` is NaN, each prediction must give one.
    """
    packed.ensure_compiled()
    layout, coef = _convert_combinations(layout, coef)
    curves = []
    remaining_terms = []
    for term in layout.terms[int(layout.has_intercept) :]:
        curve = _build_curve(layout, term, np.array(coef[term.features]), columns, ranges)
        if curve is None:
            remaining_terms.append((term.definition, term.features))
        else:
            curves.append(curve)
    remaining_predictor = None
    if remaining_terms:
        remaining_layout, indices = layout.select_terms(remaining_terms)
        remaining_predictor = packed.Predictor(remaining_layout.build_row_program(columns), coef[indices])
    return packed.pack_model(
        packed.Predictor(layout.build_row_program(columns), np.ascontiguousarray(coef)),
        remaining_predictor,
        curves,
        constant=coef[0] if layout.has_intercept else 0.0,
        column_count=len(columns),
        inverse_link=link.routine,
        offset=offset,
    )


def pack_class_probability(odds: Sequence[Array], *, offset: float = 0.0) -> Array:
    """Pack the probability 1 / (1 + Σ odds), from packed predictors with the log link.

    `offset` is the model's, or NaN if each prediction must give one. The `offset` with which each of `odds` was packed
    is its loading: the factor by which the model's offset enters its η.
    """
    return packed.pack_class_probability(odds, offset=offset)
