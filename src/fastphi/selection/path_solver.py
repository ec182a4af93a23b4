"""The interface between `path.fit_path` and its two solvers, in gram_path.py and refit_path.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from numpy import ndarray as Array

from ..engine.layout import DesignLayout
from ..fitting.context import FitContext
from ..fitting.fit_warnings import FitWarning
from ..fitting.progress import Progress
from ..fitting.specification import Specification
from ..fitting.strategy import Strategy
from ..solvers import SolverSettings
from ..solvers.penalties import Lasso
from ..sources import Source
from ..sources.folds import FoldAssignment
from .strength_grid import LocalModel, NullFit


@dataclass
class PathSolver(ABC):
    """Fits one model at a sequence of strengths. Each fit of all rows starts from the previous one."""

    specification: Specification  # its penalty is a `Lasso`, whose strength is ignored
    source: Source
    strategy: Strategy
    layout: DesignLayout
    settings: SolverSettings
    folds: FoldAssignment | None
    progress: Progress
    warnings: list[FitWarning] = field(default_factory=list)

    @property
    def fold_count(self) -> int:
        return 0 if self.folds is None else self.folds.fold_count

    @property
    def observation_count(self) -> float:
        return self.source.get_summary().weight_summary.observation_count

    def track_progress[T](self, fold: int | None, items: Iterable[T], strength_count: int) -> Iterator[T]:
        """Yield `items`, one for each strength, and update the progress bar. `fold` is None for all rows."""
        stage = "all rows" if fold is None else f"fold {fold + 1} of {self.fold_count}"
        return self.progress.track_strengths(stage, items, strength_count)

    @abstractmethod
    def fit_null(self) -> list[NullFit]:
        """Fit each column of y at an infinite strength."""

    @abstractmethod
    def compute_null_hessian_diagonal(self) -> Array:
        """Return the Hessian's diagonal at the null fit of the first column of y. Call `fit_null` first."""

    @abstractmethod
    def fit_strengths(self, lassos: list[Lasso]) -> tuple[list[Array], Iterable[Array]]:
        """Return the coefficients on all rows, (outputs, features) for each penalty, and each fold's held-out losses.

        The strengths descend. The folds may be fitted only when their losses are read.
        """

    @abstractmethod
    def refit(self, lasso: Lasso) -> None:
        """Fit all rows under `lasso`, starting from the last fit, which the result replaces."""

    @abstractmethod
    def iter_local_models(self) -> Iterator[LocalModel]:
        """Yield the local model of the last fit of all rows, for each output that converged with residual df ≥ 1."""

    @abstractmethod
    def solve_best(self, specification: Specification, coefs: Array) -> FitContext | None:
        """Solve `specification` from `coefs`, its fit on the path. Return None if it must be fitted from scratch."""
