"""Fit a lasso or a ridge at many strengths, and cross-validate them.

Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models via coordinate descent".
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.threads import limit_blas_threads
from ..fitting.context import build_layout
from ..fitting.diagnostics import diagnose_fit
from ..fitting.fit_warnings import FitWarning
from ..fitting.pipeline import fit_model
from ..fitting.progress import Progress
from ..fitting.result import FitResult
from ..fitting.result_builder import build_result
from ..fitting.specification import Specification
from ..fitting.strategy import select_strategy
from ..objective.data_objective import DataObjective
from ..solvers import SolverSettings
from ..solvers.penalties import Lasso
from ..solvers.proximal import should_keep_structure
from ..sources import Source
from ..sources.folds import FoldAssignment
from .gram_path import GramPathSolver
from .path_solver import PathSolver
from .refit_path import RefitPathSolver
from .strength_grid import build_lasso_grid, build_ridge_grid, is_underfitted

_MAX_GRAM_ENTRIES = 1 << 28  # of the Gram matrices of all the folds: 2 GiB
_MAX_EXTRA_DECADES = 60  # the most that a default grid is extended; enough for features x and x¹⁰, with x up to 10⁶
# The relative error of the null fit's gradient, by which the first strength is raised so that its fit is exactly 0.
_NULL_GRADIENT_RTOL = 1e-7
_NUISANCE_NULL_GRADIENT_RTOL = 1e-4  # nuisance parameters are estimated less accurately


class PathResult(NamedTuple):
    strengths: Array
    coefs: Array  # (strengths, features), or (strengths, features, outputs), in the user's order
    losses: Array | None  # (folds, strengths); None without cross-validation
    best: FitResult | None  # the fit of all rows at the strength with the least held-out loss
    warnings: list[FitWarning]


def fit_path(
    specification: Specification,
    source: Source,
    settings: SolverSettings,
    strengths: Array | int,
    folds: FoldAssignment | None,
    progress: Progress,
) -> PathResult:
    """Fit the specification at each of `strengths`: an array in any order, or the size of a default grid.

    The specification's penalty must be a `Lasso`, whose own strength is ignored.
    """
    lasso = specification.penalty
    assert isinstance(lasso, Lasso)
    with limit_blas_threads():
        solver = _build_solver(specification, source, settings, folds, progress)
        if isinstance(strengths, int):
            strengths, path_coefs, fold_losses = _fit_default_grid(solver, lasso, strengths)
            order = np.arange(len(strengths))
        else:
            order = np.argsort(-strengths, kind="stable")
            path_coefs, fold_losses = solver.fit_strengths(_list_lassos(lasso, strengths[order]))
        inverse_order = np.argsort(order)
        user_coefs = _to_user_coefs(solver, [path_coefs[index] for index in inverse_order])
        if folds is None:
            return PathResult(strengths, user_coefs, None, None, solver.warnings)

        losses = np.array(list(fold_losses))
        best_index = int(losses.sum(axis=0).argmin())  # a tie goes to the larger strength
        best_lasso = replace(lasso, strength=float(strengths[order[best_index]]))
        best = _fit_best(solver, best_lasso, path_coefs[best_index])
    return PathResult(strengths, user_coefs, losses[:, inverse_order], best, [*solver.warnings, *best.warnings])


def _build_solver(
    specification: Specification,
    source: Source,
    settings: SolverSettings,
    folds: FoldAssignment | None,
    progress: Progress,
) -> PathSolver:
    strategy = select_strategy(specification, source)
    layout = build_layout(specification, strategy, source.get_summary())
    gram_count = 2 if folds is None else 2 + folds.fold_count  # with the total and a working copy
    objective = DataObjective(source, layout, specification.family)
    # A structured matrix has a column for each dense feature, and its levels' blocks take about one more.
    column_count = objective.dense_size + 1 if should_keep_structure(objective, objective.size) else objective.size
    can_store_grams = gram_count * objective.size * column_count < _MAX_GRAM_ENTRIES
    solver_class = GramPathSolver if specification.family.is_least_squares and can_store_grams else RefitPathSolver
    return solver_class(specification, source, strategy, layout, settings, folds, progress)


def _list_lassos(lasso: Lasso, strengths: Array) -> list[Lasso]:
    return [replace(lasso, strength=strength) for strength in strengths.tolist()]


def _fit_default_grid(solver: PathSolver, lasso: Lasso, count: int) -> tuple[Array, list[Array], Iterable[Array]]:
    """Return `count` descending strengths, and the results of `PathSolver.fit_strengths` for them.

    If the last fit of the initial grid is underfitted, the strength falls by factors of 10 until it is not, and by one
    more so that the grid brackets the best strength. The path is then fitted again over that range.
    """
    null_fits = solver.fit_null()
    if lasso.l1_ratio:
        margin = _NUISANCE_NULL_GRADIENT_RTOL if solver.specification.family.nuisance_names else _NULL_GRADIENT_RTOL
        strengths = build_lasso_grid(null_fits, lasso.l1_ratio, count, margin)
    else:
        strengths = build_ridge_grid(solver.compute_null_hessian_diagonal(), solver.observation_count, count)
    path_coefs, fold_losses = solver.fit_strengths(_list_lassos(lasso, strengths))

    min_strength = float(strengths[-1])
    for _ in range(_MAX_EXTRA_DECADES if count > 1 else 0):
        if not any(map(is_underfitted, solver.iter_local_models())):
            break
        min_strength /= 10
        solver.refit(replace(lasso, strength=min_strength))
    if min_strength < strengths[-1]:
        strengths = np.geomspace(strengths[0], min_strength / 10, count)
        del path_coefs  # frees its memory before the second path is fitted
        solver.fit_null()  # restart from the null fit, since the fits of a non-convex loss depend on their start
        path_coefs, fold_losses = solver.fit_strengths(_list_lassos(lasso, strengths))
    return strengths, path_coefs, fold_losses


def _to_user_coefs(solver: PathSolver, path_coefs: list[Array]) -> Array:
    """Convert each strength's (outputs, features), in the layout's order, to `PathResult.coefs`."""
    specification = solver.specification
    user_coefs = np.empty((len(path_coefs), *path_coefs[0].T.shape))
    for strength_coefs, layout_coefs in zip(user_coefs, path_coefs, strict=True):
        strength_coefs[solver.layout.positions] = layout_coefs.T
    if specification.intercept and specification.family.absorbs_intercept:
        user_coefs[:, 0] = 0.0  # it is 0 up to rounding
    return user_coefs[..., 0] if specification.has_vector_target else user_coefs


def _fit_best(solver: PathSolver, lasso: Lasso, coefs: Array) -> FitResult:
    """Return what `fit` would under this penalty, reusing the work of the path where possible."""
    specification = replace(solver.specification, penalty=lasso.to_simplest_penalty())
    context = solver.solve_best(specification, coefs)
    if context is None:
        return fit_model(specification, solver.source, solver.settings)
    return build_result(context, diagnose_fit(context, max_iter=solver.settings.max_iter).warnings)
