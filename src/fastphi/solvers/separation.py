"""Detect separation: the features predict some targets perfectly, so no finite estimate exists.

The loss then has a direction of recession, in which some rows' η diverges while their loss falls, and no other row's η
changes. Those rows are said to *recede*.

See Albert and Anderson (1984), On the existence of maximum likelihood estimates in logistic regression models.
"""

import numpy as np

from ..linalg.factorization import Factorization
from ..objective.quadratic_model import QuadraticModel
from .penalties import NewtonStep, Ridge
from .state import SolverState

# These three are changes of η. Newton's step moves a receding row by about 1.
_MIN_RECESSION = 0.5
_MIN_SCREENED_RECESSION = 0.1**0.5  # a step that provably moves no row this far needs no pass
_MIN_LINK_RECESSION = 0.01  # that limit under another link: cloglog steps by 1/hazard, and saturates by hazard 100
_MAX_OTHER_CHANGE = 1e-13  # relative to the recession; this much is rounding error
_CONVERGED_DECREMENT = 1e-6  # relative to the mean sample weight; below it, the other rows have converged
# These two are second derivatives of one row's loss, relative to their mean in the constant model.
_SUSPECT_ROW_HESSIAN = 0.05  # below it, a row may be receding
_VANISHED_ROW_HESSIAN = 1e-12  # below it, a row no longer determines its η
_MIN_UNBOUNDED_ERROR = 1e5  # a relative standard error of η
_NULL_DIRECTION_ERROR = 1e13  # replaces the infinite standard error of a null direction


def _can_separate(state: SolverState) -> bool:
    objective, family = state.objective, state.objective.family
    if objective.quadratic_terms or not family.can_separate:
        return False
    penalty = state.penalty
    if penalty.quadratic_part.strengths is None or (isinstance(penalty, Ridge) and penalty.is_null_prior):
        return True
    # A penalty leaves only the intercept free, which diverges if every target is at one end of the support.
    return bool(family.get_recession_direction(np.array(objective.mean_target)))


def _has_row_hessian_below(state: SolverState, model: QuadraticModel, fraction: float) -> bool:
    return model.min_row_hessian < fraction * state.loss_scale / state.objective.row_count


def is_recession_step(state: SolverState, model: QuadraticModel, step: NewtonStep, *, is_last: bool) -> bool | None:
    """Whether Newton's step is a direction of recession. None if more iterations are needed to tell.

    It takes one pass, unless the decrement rules separation out.
    """
    objective, decrement = state.objective, step.decrement
    min_recession = _MIN_SCREENED_RECESSION
    if not objective.family.has_default_link and decrement <= state.newton_decrement_tolerance:
        min_recession = _MIN_LINK_RECESSION
    # The decrement is Σ hᵢ·Δηᵢ², which bounds every row's Δη.
    if decrement < min_recession**2 * model.min_row_hessian or not _can_separate(state):
        return False
    mean_weight = objective.weight_sum / objective.row_count
    has_loss_converged = is_last or decrement <= max(_CONVERGED_DECREMENT * mean_weight, state.decrement_tolerance)
    may_stop_early = state.settings.stop_on_separation
    # An iterative step is too inaccurate to show that no other row moves, so only saturation can end that loop early.
    suspect_hessian = _SUSPECT_ROW_HESSIAN if step.factorization.is_direct else _VANISHED_ROW_HESSIAN
    if not (has_loss_converged or (may_stop_early and _has_row_hessian_below(state, model, suspect_hessian))):
        return False

    statistics = objective.compute_separation_statistics(state.coef, step.direction)
    if statistics.max_recession < _MIN_RECESSION:
        return False
    if statistics.recession_decrement < decrement / 2:
        # After steps on a diagonal Hessian, the other rows' error can dominate. Newton's step removes it.
        return False if model.is_exact else None
    if statistics.max_other_change <= _MAX_OTHER_CHANGE * statistics.max_recession:
        return True
    # A flexible curve whose probabilities have reached 0 or 1 and still recede is useless, even with a finite optimum.
    is_saturated = may_stop_early and _has_row_hessian_below(state, model, _VANISHED_ROW_HESSIAN)
    if is_saturated and not all(atom.is_parametric for term in objective.layout.terms for atom in term.atoms):
        return True
    return None if has_loss_converged else False


def has_unbounded_rows(state: SolverState, model: QuadraticModel, factorization: Factorization) -> bool:
    """Whether some rows have receded so far that their η has an unbounded standard error."""
    objective = state.objective
    if not (_has_row_hessian_below(state, model, _VANISHED_ROW_HESSIAN) and _can_separate(state)):
        return False
    # One draw of the coefficients' error, scaled to rows of weight 1.
    rng = np.random.default_rng(0)
    error = factorization.multiply_factor(rng.standard_normal(factorization.factor_rank))
    error += _NULL_DIRECTION_ERROR * factorization.null_space @ rng.standard_normal(factorization.nullity)
    error *= np.sqrt(objective.weight_sum / objective.row_count)
    return objective.compute_max_relative_change(state.coef, error) > _MIN_UNBOUNDED_ERROR
