"""The path of least squares. One pass accumulates each fold's Gram matrix, and no fit reads the rows again."""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import SQUARED_LOSS, DesignMatrix, GramResult
from ..engine.layout import DesignLayout
from ..engine.threads import map_in_threads
from ..fitting.context import FitContext, build_context, build_layout
from ..fitting.solving import solve_closed_form, solve_iteratively
from ..fitting.specification import Specification
from ..fitting.strategy import select_strategy
from ..linalg.dense import DenseHessian
from ..linalg.hessian import Hessian
from ..objective.data_objective import DataObjective, compute_null_coef
from ..objective.quadratic_model import QuadraticModel, get_masked_diagonal
from ..solvers import SolverResult
from ..solvers.penalties import GroupLassoPenalty, Lasso
from ..solvers.proximal import ProximalCache, should_keep_structure
from ..solvers.reparameterization import Reparameterization
from ..sources.chunk import Chunk
from ..sources.folds import FoldAssignment
from .path_solver import PathSolver
from .strength_grid import LocalModel, NullFit, estimate_dispersion, mark_active_coefs

# The rows are copied to their folds one slice at a time.
_SLICE_ROW_COUNT = 1 << 18
_MIN_SLICE_ROWS_PER_FOLD = 256  # fewer would not repay the overhead of a kernel call

type FoldGrams = dict[int, GramResult]


@dataclass
class GramPathSolver(PathSolver):
    """Its coefficient arrays have shape (outputs, features), and it has one `QuadraticModel` for each output."""

    def __post_init__(self) -> None:
        family = self.specification.family
        lasso = self.specification.penalty
        assert isinstance(lasso, Lasso)
        self.penalty = GroupLassoPenalty.from_layout(self.layout, lasso)
        self.null_coefs = compute_null_coef(self.layout, family, self.source.get_summary())
        task = functools.partial(_accumulate_fold_grams, self.layout, self.null_coefs, self.folds)
        objective = DataObjective(self.source, self.layout, family)
        self.keeps_structure = should_keep_structure(objective, objective.size)
        self.fold_grams = objective.reduce(task, _merge_fold_grams)
        self.models = self._build_models(functools.reduce(GramResult.merge, self.fold_grams.values()))  # of all rows
        self.last_coefs = self.null_coefs

    def fit_null(self) -> list[NullFit]:
        return [NullFit(self.penalty, model.gradient) for model in self.models]

    def compute_null_hessian_diagonal(self) -> Array:
        return self.models[0].hessian.get_diagonal()

    def fit_strengths(self, lassos: list[Lasso]) -> tuple[list[Array], Iterable[Array]]:
        """Compute the path of all rows and the path of each fold in parallel threads."""
        stop_event = threading.Event()

        def run_task(task: tuple[int, GramResult] | None) -> list[Any]:
            remaining_lassos = itertools.takewhile(lambda _: not stop_event.is_set(), lassos)
            if task is None:
                coefs = self._iter_coefs(self.models, remaining_lassos, self.null_coefs)
                return list(self.track_progress(None, coefs, len(lassos)))
            fold, training_gram = task
            losses = self._iter_held_out_losses(fold, training_gram, remaining_lassos)
            return list(self.track_progress(fold, losses, len(lassos)))

        grams = [self.fold_grams[fold] for fold in range(self.fold_count)]
        fold_tasks = enumerate(_iter_complement_sums(grams) if grams else ())
        with map_in_threads(run_task, itertools.chain([None], fold_tasks)) as results:
            try:
                path_coefs = next(results)
                self.last_coefs = path_coefs[-1]
                return path_coefs, list(map(np.array, results))
            finally:
                stop_event.set()  # so that Ctrl-C waits for one strength, and not for entire folds

    def refit(self, lasso: Lasso) -> None:
        (self.last_coefs,) = self._iter_coefs(self.models, [lasso], self.last_coefs)

    def iter_local_models(self) -> Iterator[LocalModel]:
        hessian = self._build_subproblem_hessian(self.models)
        for coef, null_model in zip(self.last_coefs, self.models, strict=True):
            is_active = mark_active_coefs(self.penalty, coef)
            residual_df = self.observation_count - is_active.sum()
            if residual_df < 1:
                continue
            model = null_model.shift_to(coef)
            dispersion = estimate_dispersion(model.loss, null_model.loss, residual_df)
            yield LocalModel(is_active, model.gradient, hessian, len(coef), residual_df, dispersion)

    def solve_best(self, specification: Specification, coefs: Array) -> FitContext | None:
        if not isinstance(specification.penalty, Lasso):
            return self._solve_ridge(specification)
        context = build_context(specification, self.source, self.strategy, self.layout, self.models)
        penalty = replace(self.penalty, lasso=specification.penalty)
        working_set = np.ones(len(penalty.group_sizes), bool)
        cache = ProximalCache(working_set, self._build_subproblem_hessian(self.models), is_exact=True)
        previous = [SolverResult(coef, 0.0, penalty, [], cache=replace(cache)) for coef in coefs]
        solve_iteratively(context, self.settings, previous=previous)
        return context

    def _solve_ridge(self, specification: Specification) -> FitContext | None:
        """Reuse the Gram matrix of the raw features, unless a ridge would be solved in other coordinates."""
        strategy = select_strategy(specification, self.source, has_gram_matrix=True)
        if Reparameterization(build_layout(specification, strategy, self.source.get_summary())).terms:
            return None
        context = build_context(specification, self.source, strategy, self.layout, self.models)
        solve_closed_form(context)
        return context

    def _build_models(self, gram: GramResult) -> list[QuadraticModel]:
        """Return each output's loss, expanded about its null model."""
        diagonal = get_masked_diagonal(self.layout, gram.hessian)
        return [
            QuadraticModel(coef, sum_of_squares / 2, gradient, gram.hessian, diagonal, sum_of_squares)
            for coef, gradient, sum_of_squares in zip(self.null_coefs, gram.gradients, gram.pearson_chi2, strict=True)
        ]

    def _build_subproblem_hessian(self, models: list[QuadraticModel]) -> Hessian:
        hessian = models[0].hessian
        return hessian if self.keeps_structure else DenseHessian(hessian.to_dense())

    def _iter_coefs(self, models: list[QuadraticModel], lassos: Iterable[Lasso], coefs: Array) -> Iterator[Array]:
        """Yield (outputs, features) for each penalty. Each solve starts from the previous, the first from `coefs`."""
        subproblem = self.penalty.build_subproblem(self._build_subproblem_hessian(models))
        for lasso in lassos:
            penalty = replace(self.penalty, lasso=lasso)
            coefs = np.array(
                [
                    penalty.minimize_subproblem(subproblem, coef, model.shift_to(coef).gradient)
                    for coef, model in zip(coefs, models, strict=True)
                ]
            )
            yield coefs

    def _iter_held_out_losses(self, fold: int, training_gram: GramResult, lassos: Iterable[Lasso]) -> Iterator[float]:
        validation_models = self._build_models(self.fold_grams[fold])
        for coefs in self._iter_coefs(self._build_models(training_gram), lassos, self.null_coefs):
            yield sum(model.shift_to(coef).loss for model, coef in zip(validation_models, coefs, strict=True))


def _accumulate_fold_grams(layout: DesignLayout, coefs: Array, folds: FoldAssignment | None, chunk: Chunk) -> FoldGrams:
    """Expand the loss about `coefs` for each fold that has rows in the chunk. Without folds, all rows are fold 0."""
    if folds is None:
        return {0: DesignMatrix(layout, chunk).expand_loss(SQUARED_LOSS, coefs, None)}
    grams: FoldGrams = {}
    slice_size = max(_SLICE_ROW_COUNT, _MIN_SLICE_ROWS_PER_FOLD * folds.fold_count)
    for start in range(0, chunk.row_count, slice_size):
        row_slice = slice(start, start + slice_size)
        row_folds = folds(chunk, row_slice)
        chunk_slice = chunk.take(row_slice)
        order = np.argsort(row_folds.astype(np.int16), kind="stable")  # NumPy uses a radix sort for int16
        for fold, row_indices in enumerate(np.split(order, np.bincount(row_folds).cumsum()[:-1])):
            if row_indices.size:
                gram = DesignMatrix(layout, chunk_slice.take(row_indices)).expand_loss(SQUARED_LOSS, coefs, None)
                grams[fold] = grams[fold].merge(gram) if fold in grams else gram
    return grams


def _merge_fold_grams(first: FoldGrams, second: FoldGrams) -> FoldGrams:
    return first | second | {fold: first[fold].merge(second[fold]) for fold in first.keys() & second.keys()}


def _iter_complement_sums(grams: list[GramResult], addend: GramResult | None = None) -> Iterator[GramResult]:
    """For each of k `grams` in turn, yield the sum of `addend` and all the others.

    Bisection takes k·log₂k additions and stores log₂k sums. Subtracting one from the total would cause cancellation
    if its rows include an outlier.
    """
    if len(grams) == 1:
        assert addend is not None
        yield addend
        return
    middle = len(grams) // 2
    for half, others in ((grams[:middle], grams[middle:]), (grams[middle:], grams[:middle])):
        addends = others if addend is None else [addend, *others]
        yield from _iter_complement_sums(half, functools.reduce(GramResult.merge, addends))
