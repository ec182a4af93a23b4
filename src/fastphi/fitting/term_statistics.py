"""For each smoothed term: its smoothing parameters, its score tests, and whether its basis is too small."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.terms import LayoutTerm
from ..objective.data_objective import DataObjective
from ..solvers.penalties import Smoothing
from ..solvers.state import SolverResult
from .lack_of_fit import Residuals, has_lack_of_fit, sample_residuals
from .scores import compute_scores

_SATURATED_EDF_FRACTION = 0.97  # of a term's directions; above it, the penalty has almost no effect


class TermStatistics(NamedTuple):
    smoothing_parameters: tuple[float, ...] = ()
    score_tests: tuple[float, ...] = ()  # the four numbers of each `QuadraticForm` of `compute_scores` in turn
    is_too_small: bool = False


def _is_smoothed_curve(term: LayoutTerm, penalty: Smoothing) -> bool:
    """Whether the term is a penalised function of one numeric column."""
    if len(term.atoms) != 1 or term.features not in penalty.term_features:
        return False
    (atom,) = term.atoms
    return len(atom.keys) == 1 and not (atom.is_categorical or atom.is_missing_indicator)


def _is_too_small(term: LayoutTerm, penalty: Smoothing, residuals: Residuals | None, edf: Array | None) -> bool:
    """Test a smoothed curve's residuals for lack of fit. For any other term, check whether its edf is saturated."""
    if residuals is not None and _is_smoothed_curve(term, penalty):
        return has_lack_of_fit(term, residuals)
    if edf is None or term.features not in penalty.term_features or all(atom.is_parametric for atom in term.atoms):
        return False
    return bool(edf[term.features].sum() > _SATURATED_EDF_FRACTION * penalty.is_free[term.features].sum())


def compute_term_statistics(objective: DataObjective, result: SolverResult, edf: Array | None) -> list[TermStatistics]:
    """Return the statistics of each term. `edf` has a value for each coefficient, or is None without a Hessian."""
    penalty = result.penalty
    layout = objective.layout
    if not isinstance(penalty, Smoothing) or penalty.log_lambda is None:
        return [TermStatistics()] * len(layout.terms)
    family = result.family or objective.family

    scores = {}
    if result.quadratic_model is not None and edf is not None:
        # The edf of k − 1 free predictors is split among k classes. Rescale it to that of one free predictor, since
        # each class's η is shrunk by the same amount.
        predictor_edf = edf * (family.get_output_count(1) / family.basis_copy_count)
        scores = compute_scores(layout, result, penalty, predictor_edf)
    residuals = None
    if (objective.source.is_in_memory or objective.source.keeps_sample) and family.has_pearson_statistic:
        residuals = sample_residuals(objective, family, result.coef)
    components = list(zip(penalty.term_features, np.exp(penalty.log_lambda).tolist(), strict=True))
    return [
        TermStatistics(
            smoothing_parameters=tuple(value for features, value in components if features == term.features),
            score_tests=tuple(itertools.chain.from_iterable(scores.get(term.features.start, ()))),
            is_too_small=_is_too_small(term, penalty, residuals, edf),
        )
        for term in layout.terms
    ]
