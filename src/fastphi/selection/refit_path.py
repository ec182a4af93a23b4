"""The path of any family: each strength is an iterative fit that continues from the previous one."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy import ndarray as Array

from ..errors import ConvergenceWarning
from ..fitting.context import FitContext, build_context
from ..fitting.fit_warnings import FitWarning
from ..fitting.solving import solve_iteratively
from ..fitting.specification import Specification
from ..linalg.dense import DenseHessian
from ..objective.data_objective import DataObjective
from ..solvers import SolverResult
from ..solvers.penalties import Lasso
from ..solvers.penalties.base import NonsmoothPenalty
from ..solvers.proximal import ProximalCache
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.folds import select_fold
from ..sources.weights import WeightSummary
from .path_solver import PathSolver
from .strength_grid import SUM_ROUNDOFF, LocalModel, NullFit, estimate_dispersion, mark_active_coefs

_INFINITE_STRENGTH = 1e100
_CANDIDATE_COUNT = 100  # inactive features that are tested for significance where the full Hessian is not stored


@dataclass
class RefitPathSolver(PathSolver):
    def __post_init__(self) -> None:
        self.context = self._build_context(self.source)  # of the last fit of all rows
        self.null_losses: list[float] = []

    def fit_null(self) -> list[NullFit]:
        lasso = self.specification.penalty
        assert isinstance(lasso, Lasso)
        null_lasso = replace(lasso, strength=_INFINITE_STRENGTH, l1_ratio=1.0)
        self.context = self._fit_penalty(self._build_context(self.source), null_lasso)
        solutions = [fit.solution for fit in self.context.target_fits]
        self.null_losses = [solution.loss for solution in solutions]
        return [NullFit(_get_penalty(solution), _get_cache(solution).gradient) for solution in solutions]

    def compute_null_hessian_diagonal(self) -> Array:
        objective, solution = self.context.target_fits[0]
        cache = _get_cache(solution)
        if cache.working_set.all():
            assert cache.hessian is not None
            return cache.hessian.get_diagonal()
        return objective.compute_diagonal_model(solution.coef).hessian.get_diagonal()

    def fit_strengths(self, lassos: list[Lasso]) -> tuple[list[Array], Iterable[Array]]:
        path_coefs = []
        for lasso in self.track_progress(None, lassos, len(lassos)):
            self.context = self._fit_penalty(self.context, lasso)
            path_coefs.append(np.array([solution.coef for solution in self.context.solutions]))
        return path_coefs, (self._compute_fold_losses(fold, lassos) for fold in range(self.fold_count))

    def refit(self, lasso: Lasso) -> None:
        self.context = self._fit_penalty(self.context, lasso, is_on_path=False)

    def iter_local_models(self) -> Iterator[LocalModel]:
        for (objective, solution), null_loss in zip(self.context.target_fits, self.null_losses, strict=True):
            is_active = mark_active_coefs(_get_penalty(solution), solution.coef)
            residual_df = self.observation_count - is_active.sum()
            if residual_df < 1 or not solution.converged:
                continue
            dispersion = 1.0
            if objective.family.has_dispersion and objective.family.has_pearson_statistic:
                dispersion = estimate_dispersion(solution.loss, null_loss, residual_df)
            cache = _get_cache(solution)
            if cache.working_set.all():
                assert cache.hessian is not None
                indices = np.arange(len(is_active))
                hessian = cache.hessian
            else:
                indices = _select_candidates(objective, solution.coef, cache.gradient, is_active)
                hessian = DenseHessian(objective.compute_active_hessian(solution.coef, indices))
            gradient = cache.gradient[indices]
            yield LocalModel(is_active[indices], gradient, hessian, len(is_active), residual_df, dispersion)

    def solve_best(self, specification: Specification, coefs: Array) -> FitContext | None:
        if not isinstance(specification.penalty, Lasso):
            return None
        context = build_context(specification, self.source, self.strategy, self.layout)
        solve_iteratively(context, self.settings, initial_coefs=coefs)
        return context

    def _build_context(self, source: Source) -> FitContext:
        return build_context(self.specification, source, self.strategy, self.layout)

    def _fit_penalty(self, context: FitContext, lasso: Lasso, *, is_on_path: bool = True) -> FitContext:
        """Return the fit under `lasso`, starting from any solutions in `context`. It warns only if `is_on_path`."""
        previous = [fit.solution for fit in context.target_fits]
        context = context.with_penalty(lasso)
        solve_iteratively(context, self.settings, previous=previous)
        if is_on_path and not context.converged:
            message = f"the fit at strength {lasso.strength:.6g} is short of the optimum; raise max_iter or tol"
            self.warnings.append(FitWarning(ConvergenceWarning, message))
        return context

    def _compute_fold_losses(self, fold: int, lassos: list[Lasso]) -> Array:
        """Return the negative log-likelihood of the fold at each strength, under fits of the other folds."""
        assert self.folds is not None
        context = self._build_context(select_fold(self.source, self.folds, fold, is_validation=False))
        fits = []
        for lasso in self.track_progress(fold, lassos, len(lassos)):
            context = self._fit_penalty(context, lasso)
            for objective, solution in context.target_fits:
                # Held-out losses do not read the source. Without it, the objective can be pickled for Dask.
                fits.append((replace(objective, source=None), solution.coef))  # type: ignore[arg-type]
        del context, objective  # frees the training rows before the validation rows are copied
        task = partial(_compute_held_out_losses, fits, self.source.get_summary().weight_summary)
        validation_source = select_fold(self.source, self.folds, fold, is_validation=True)
        losses = validation_source.reduce(task, operator.add, is_io_bound=False)
        return losses.reshape(len(lassos), -1).sum(axis=1)


def _get_penalty(solution: SolverResult) -> NonsmoothPenalty:
    penalty = solution.penalty.nonsmooth_part
    assert penalty is not None
    return penalty


def _get_cache(solution: SolverResult) -> ProximalCache:
    assert solution.cache is not None
    return solution.cache


def _compute_held_out_losses(
    fits: list[tuple[DataObjective, Array]], weight_summary: WeightSummary, chunk: Chunk
) -> Array:
    return np.array([objective.compute_held_out_loss(coef, chunk, weight_summary) for objective, coef in fits])


def _select_candidates(objective: DataObjective, coef: Array, gradient: Array, is_active: Array) -> Array:
    """Return the sorted indices of the active features, and of the others with the largest score statistics."""
    count = is_active.sum() + _CANDIDATE_COUNT
    if len(coef) <= count:
        return np.arange(len(coef))
    diagonal = objective.compute_diagonal_model(coef).hessian.get_diagonal()
    variances = diagonal
    if objective.layout.has_intercept:  # eliminating the intercept centres the features
        intercept_row = objective.compute_hessian_product(coef, np.eye(1, len(coef))[0])
        variances = np.maximum(diagonal - intercept_row**2 / intercept_row[0], SUM_ROUNDOFF * diagonal)
    statistics = np.where(is_active, np.inf, gradient**2 / np.where(variances > 0, variances, np.inf))
    return np.sort(np.argsort(-statistics)[:count])
