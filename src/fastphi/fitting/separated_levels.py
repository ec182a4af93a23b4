"""Leave the rows of separated levels out of a fit with a large fixed category (docs/method.md).

At the infimum of the loss these rows are predicted perfectly, and have no influence on any other estimate. Newton's
method would approach it by about 1 in η for each iteration. Instead the other rows are fitted, and the coefficients are
then moved along a direction of recession.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.grouping import MANY_LEVELS
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm
from ..errors import SeparationWarning
from ..families import Family
from ..objective.data_objective import DataObjective
from ..objective.recession_direction import SignedRows, concatenate_rows, find_recession
from ..solvers import NEWTON_METHODS
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.filtering import filter_rows
from .context import FitContext
from .fallback import describe_features, is_explicitly_shrunk, mark_terms
from .fit_warnings import FitWarning
from .result import FitResult
from .specification import Specification

_MAX_SEPARATED_LOSS = 0.01  # of all separated rows together, at weight 1; a row's loss is about exp(−|η|)


@dataclass
class SeparatedLevels:
    objective: DataObjective  # of all rows
    direction: Array  # (features,): it changes the η of each separated row by at least 1, and that of no other row
    is_undetermined: Array  # (features,); see `Recession`

    def exclude_rows(self) -> Source:
        """Return the source of the rows that are not separated."""
        source = self.objective.source
        other_rows = filter_rows(source, partial(_select_other_rows, self.objective.layout, self.direction))
        if source.is_in_memory:  # the passes over a copy must advance the progress bar too
            other_rows.on_pass = source.on_pass
        return other_rows

    def complete_result(self, result: FitResult) -> FitResult:
        """Extend the fit of the other rows to the separated ones, and add the warning."""
        objective = self.objective
        (estimate,) = result.estimates
        # A level without rows starts from its category's mean, and the step size is an integer, so that neither depends
        # on the solver's choice among equivalent coefficients.
        coef = np.where(self.is_undetermined & (result.feature_statistics.means == 0), 0, estimate.coef)
        excluded_count = objective.row_count - result.training_summary.row_count
        min_eta = math.log(excluded_count / _MAX_SEPARATED_LOSS)
        step_size = objective.reduce(partial(_compute_step_size, result.layout, self.direction, coef, min_eta), max)
        coef += math.ceil(max(step_size, min_eta)) * result.centring(self.direction)

        specification = result.specification
        note = f"Left out as separated: {excluded_count:,} of {objective.row_count:,} rows."
        return result._replace(
            specification=replace(specification, notes=(*specification.notes, note)),
            estimates=[replace(estimate, coef=coef)],
            converged=result.converged and (specification.is_default or specification.is_smoothed),
            warnings=(*self._build_warnings(specification, excluded_count), *result.warnings),
        )

    def _build_warnings(self, specification: Specification, excluded_count: int) -> list[FitWarning]:
        """`penalty="auto"` promises finite coefficients, and gives no warning."""
        if specification.is_smoothed and not specification.is_default:
            return []
        reason = f"{describe_features(self.objective.layout, self.is_undetermined)} predicts some targets perfectly"
        if not specification.is_default:
            reason = f"no finite estimate exists: {reason}"
        consequence = f"the other coefficients are fitted without those {excluded_count:,} rows"
        return [FitWarning(SeparationWarning, f"{reason}, so {consequence}")]


def screen_levels(context: FitContext) -> tuple[Specification, SeparatedLevels | None]:
    """Screen the levels in one pass, if that applies. Return the specification to fit, and any separated levels."""
    specification = context.specification
    terms = _select_screened_terms(context)
    if not terms:
        return specification, None
    objective = context.objective
    parts = objective.source.reduce(partial(_encode_rows, terms, objective.family), _merge_parts, is_io_bound=False)
    rows = concatenate_rows(parts)
    del parts  # a second copy of all rows
    recession = find_recession(rows, [len(term.positions) for term in terms])
    if recession is None:
        return specification, None
    specification = replace(specification, screened_levels=mark_terms(context.layout, terms))
    if not any(direction.any() for direction in recession.directions):
        return specification, None
    direction = np.zeros(objective.size)
    is_undetermined = np.zeros(objective.size, bool)
    for term, level_direction, level_mask in zip(terms, *recession, strict=True):
        direction[term.features] = level_direction
        is_undetermined[term.features] = level_mask
    specification = replace(specification, undetermined_levels=is_undetermined)
    return specification, SeparatedLevels(objective, direction, is_undetermined)


def _select_screened_terms(context: FitContext) -> list[LayoutTerm]:
    """Return the fixed categories, the largest first. With just one large category, it is the only one.

    Its rows then reduce to their distinct values, so that a stream is screened in memory that is linear in the levels.
    """
    specification = context.specification
    family = specification.family
    has_fixed_levels = specification.penalty in (0, "auto") and not specification.centres_shrunk_levels
    has_one_predictor = family.predictor_count == 1 and len(context.training_summary.target_ranges) == 1
    can_recede = family.can_separate and family.link_function.name not in ("identity", "inverse")
    if not (has_fixed_levels and has_one_predictor and can_recede and specification.solver in NEWTON_METHODS):
        return []
    terms = [term for term in context.layout.terms if term.atoms and term.atoms == term.definition.categories]
    if specification.is_smoothed:  # a small fixed category keeps its prior
        terms = [
            term for term in terms if len(term.positions) > MANY_LEVELS and not term.definition.has_shrunk_category
        ]
    elif specification.is_default:  # the fallback makes these random effects
        terms = [term for term in terms if not is_explicitly_shrunk(term)]
    terms.sort(key=lambda term: -len(term.positions))
    large_count = sum(len(term.positions) > MANY_LEVELS for term in terms)
    return terms if large_count > 1 else terms[:large_count]


def _encode_rows(terms: list[LayoutTerm], family: Family, chunk: Chunk) -> list[SignedRows]:
    """Return the chunk's rows as a list of one part, for `_merge_parts`."""
    levels = []
    for term in terms:
        codes = term.atoms[0].encode(chunk)
        for atom in term.atoms[1:]:
            codes = codes * atom.count_features(0) + atom.encode(chunk)
        levels.append(codes)
    rows = SignedRows(levels, family.get_recession_direction(chunk.targets[0]).astype(np.int8))
    return [rows if len(terms) > 1 else _drop_duplicates(rows)]


def _merge_parts(first: list[SignedRows], second: list[SignedRows]) -> list[SignedRows]:
    """Reduce the rows of a single category to the distinct ones.

    Those of several categories are nearly all distinct. They stay in parts, since concatenating them for each chunk
    would take quadratic time.
    """
    parts = first + second
    return parts if len(parts[0].levels) > 1 else [_drop_duplicates(concatenate_rows(parts))]


def _drop_duplicates(rows: SignedRows) -> SignedRows:
    """Return the distinct rows of a single category."""
    is_present = np.zeros((rows.levels[0].max() + 1, 3), bool)  # by level, and by the sign −1, 0 or 1
    is_present[rows.levels[0], rows.signs + 1] = True
    levels, sign_indices = np.nonzero(is_present)
    return SignedRows([levels], (sign_indices - 1).astype(np.int8))


def _select_other_rows(layout: DesignLayout, direction: Array, chunk: Chunk) -> Chunk:
    return chunk.take(np.flatnonzero(DesignMatrix(layout, chunk).matvec(direction, with_offset=False) == 0))


def _compute_step_size(layout: DesignLayout, direction: Array, coef: Array, min_eta: float, chunk: Chunk) -> float:
    """Return the smallest multiple of `direction` that takes each separated row's η beyond ±`min_eta`."""
    matrix = DesignMatrix(layout, chunk)
    changes = matrix.matvec(direction, with_offset=False)
    is_separated = changes != 0
    changes = changes[is_separated]
    margin_deficits = min_eta - np.sign(changes) * matrix.matvec(coef)[is_separated]
    return float(np.max(margin_deficits / np.abs(changes), initial=0))
