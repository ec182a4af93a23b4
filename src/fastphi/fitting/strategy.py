"""Decide how a model is fitted. The rest of the pipeline reads the decision and does not derive it again."""

import logging
from dataclasses import dataclass
from typing import Literal

from ..engine.grouping import select_grouped_categories
from ..engine.terms import build_terms
from ..solvers import NEWTON_METHODS
from ..solvers.penalties import Lasso
from ..sources import Source
from .limits import allows_iterative_hessian, can_store_direct_hessian, list_shapes
from .smoothing_penalty import SmoothingMethod
from .specification import Specification

_logger = logging.getLogger("fastphi")

_MIN_DUAL_FEATURE_COUNT = 500  # the primal problem of fewer features is factorised in a few milliseconds
_MIN_DUAL_FEATURES_PER_ROW = 2

type Method = Literal["closed_form", "dual_ridge", "iterative"]
type Coordinates = Literal["raw", "full_range", "robust_range"]


@dataclass(frozen=True)
class Strategy:
    """How one specification is fitted.

    Attributes
    ----------
    method
        "closed_form" solves least squares from one Gram matrix. "dual_ridge" solves a ridge on far more features than
        rows from the (rows, rows) kernel matrix. "iterative" calls `solvers.minimize`.
    coordinates
        The coordinates in which the solver works. "raw" are the user's coefficients, on which a lasso and a fixed step
        are defined. Otherwise polynomials are rescaled to each column's "full_range", over which a smoothing penalty is
        measured, or to its "robust_range", which excludes outliers.
    centres_products
        Whether polynomials inside products are centred. That would change what a ridge or a lasso penalises.
    centres_terms
        Whether the terms whose features sum to 1 get the mean 0 after the fit.
    smoothing_method
        The estimator of the smoothing parameters. None unless the penalty is "auto".
    covariance_estimator
        A key of `covariance.COVARIANCE_ESTIMATORS`.
    allows_iterative_hessian
        Whether several categories may be grouped, if that is cheaper (see `engine.grouping`).
    """

    method: Method
    coordinates: Coordinates
    centres_products: bool
    centres_terms: bool
    smoothing_method: SmoothingMethod | None
    covariance_estimator: str
    allows_iterative_hessian: bool


def select_strategy(
    specification: Specification,
    source: Source,
    *,
    has_fixed_step: bool = False,
    has_gram_matrix: bool = False,
    smoothing_method: SmoothingMethod = "reml",
) -> Strategy:
    """Return the strategy, and log it. The summary of `source` is read only if its rows are in memory.

    A caller that already `has_gram_matrix` gains nothing from the dual form.
    """
    method = _select_method(specification, source, has_gram_matrix)
    strategy = Strategy(
        method=method,
        coordinates=_select_coordinates(specification, has_fixed_step),
        centres_products=specification.is_smoothed or specification.penalty == 0,
        centres_terms=not has_fixed_step,
        smoothing_method=smoothing_method if specification.is_smoothed else None,
        covariance_estimator=specification.family.covariance_estimator,
        allows_iterative_hessian=method != "dual_ridge" and allows_iterative_hessian(specification),
    )
    _logger.debug(
        "family=%r, penalty=%r, solver=%r: %s",
        specification.family,
        specification.penalty,
        specification.solver,
        strategy,
    )
    return strategy


def _select_method(specification: Specification, source: Source, has_gram_matrix: bool) -> Method:
    is_quadratic = specification.family.is_least_squares and not isinstance(specification.penalty, Lasso)
    if not is_quadratic or specification.solver not in NEWTON_METHODS:
        return "iterative"
    return "dual_ridge" if not has_gram_matrix and _should_use_dual_form(specification, source) else "closed_form"


def _should_use_dual_form(specification: Specification, source: Source) -> bool:
    is_ridge = isinstance(specification.penalty, float) and specification.penalty > 0
    if not (is_ridge and source.is_in_memory):
        return False
    basis = specification.basis
    min_feature_count = max(_MIN_DUAL_FEATURE_COUNT, _MIN_DUAL_FEATURES_PER_ROW * source.get_summary().row_count)
    if basis.count_features(0) < min_feature_count or list_shapes(basis):
        return False
    # The primal form eliminates a large category at little cost.
    has_large_category = bool(select_grouped_categories(build_terms(basis, specification.intercept, False)))
    return not has_large_category and can_store_direct_hessian(basis, specification.family)


def _select_coordinates(specification: Specification, has_fixed_step: bool) -> Coordinates:
    if has_fixed_step or isinstance(specification.penalty, Lasso):
        return "raw"
    return "full_range" if specification.is_smoothed else "robust_range"
