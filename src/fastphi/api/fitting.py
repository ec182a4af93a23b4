"""`fit`, `path` and `load`."""

import os
from collections.abc import Callable
from typing import Any

from numpy import ndarray as Array

from ..bases import Basis
from ..checks import check_integer
from ..families import Family
from ..fitting.fit_warnings import emit_warnings
from ..fitting.pipeline import fit_model
from ..fitting.progress import Progress
from ..fitting.smoothing_penalty import SmoothingMethod
from ..model.model import Model
from ..model.path import Path
from ..selection.path import fit_path
from ..selection.term_selection import AUTO_SMOOTHING_METHOD, select_terms
from ..solvers.penalties import Lasso
from ..sources.folds import FoldAssignment
from ..sources.reader import RawBatch, as_class_labels, is_scalar
from .arguments import (
    bind_specification,
    check_model_arguments,
    check_solver_settings,
    check_strengths,
    open_training_source,
)
lazy from ..model.archive import load_result


def fit(
    basis: Basis,
    X: Any,
    y: Any = None,
    *,
    family: str | Family = "normal",
    penalty: float | str | Lasso | None = None,
    solver: str = "auto",
    sample_weight: Any = None,
    weight_type: str = "precision",
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    start: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    step: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    callback: Callable[[Array], Any] | None = None,
    progress: bool | None = None,
) -> Model:
    """Fit η = w₀ + Σ wⱼφⱼ(x) by maximum likelihood.

    Parameters
    ----------
    basis : Basis
        The functions φ, such as `BSpline(10, on="age") + Categorical(on="region")`.
    X : array, table or large source
        An array, list, dict, or pandas, polars or pyarrow table; a memmap, pyarrow dataset or Dask collection; or a
        function that returns a fresh iterator of tables or (X, y) chunks.
    y : array or column name
        (n,), or (n, k) for several outputs. For the multinomial and ordinal families, one column of labels.
    family : str or Family
        "normal", "bernoulli", "quasibinomial", "poisson", "quasipoisson", "negative_binomial", "gamma", "tweedie",
        "student_t", "multinomial" or "ordinal"; or an object, such as `Quantile(0.9)` or `Bernoulli(link="probit")`.
    penalty : None, float, "auto" or Lasso
        None gives the exact optimum, but penalises any terms that the data do not determine, with one warning. 0 always
        gives the exact optimum. A number adds ½·penalty·‖coef‖², without the intercept. "auto" smooths each term, by
        REML.
    solver : {"auto", "newton", "lbfgs", "gd", "sgd"}
        The first two are exact; the others need only gradients.
    sample_weight : array or column name, optional
        A row of weight 0 is ignored.
    weight_type : {"precision", "frequency"}
        With "precision", a row is one observation whose variance is divided by its weight, as in R's `glm`; for Poisson
        and Bernoulli that is an exposure or a number of trials. With "frequency", a row stands for that integer number
        of identical rows.
    offset : array, column name or float, optional
        Added to η. If it is an array, the model's methods need an offset for their rows too. For the multinomial
        family, an (n, classes) array or a list of column names.
    intercept : bool
    missing : {"raise", "drop", "indicator"}
        "drop" leaves out incomplete rows. With "indicator", a missing x gets an effect of its own.
    start : array, optional
        Coefficients for an iterative solver to start from.
    tol, max_iter : optional
        The remaining error of η, relative to its size; and the maximum number of iterations or epochs.
    step : float, optional
        For "gd" and "sgd": a fixed learning rate, as in w ← w − step·gradient, on the sum over the rows or the batch.
    batch_size, seed : int, optional
        For "sgd"; by default batches have up to 256 rows.
    callback : callable, optional
        It gets the coefficients after each iteration.
    progress : bool, optional
        By default a bar appears after 2 s, on a terminal or in a notebook.

    Returns
    -------
    Model

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.fit(fp.Polynomial(2), [0, 1, 2, 3], [1, 2, 5, 10]).predict([4])
    array([17.])
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, not {callback!r}")
    if isinstance(penalty, Lasso):
        penalty = penalty.to_simplest_penalty()
    arguments = check_model_arguments(basis, family, penalty, solver, step, weight_type, intercept, missing, progress)
    settings = check_solver_settings(arguments, tol, max_iter, step, batch_size, seed)
    source = open_training_source(RawBatch(X, y, sample_weight, offset), arguments)
    with Progress(source, arguments.progress):
        specification, expansion = bind_specification(arguments, source)
        warm_start = None
        smoothing_method: SmoothingMethod = "reml"
        if expansion is not None:  # the basis has an `Auto`
            specification, warm_start = select_terms(specification, source, expansion)
            smoothing_method = AUTO_SMOOTHING_METHOD
        result = fit_model(
            specification,
            source,
            settings,
            start=start,
            callback=callback,
            warm_start=warm_start if specification.is_smoothed else None,
            smoothing_method=smoothing_method,
        )
    emit_warnings(result.warnings)
    return Model(result)


def path(
    basis: Basis,
    X: Any,
    y: Any = None,
    *,
    l1_ratio: float = 1.0,
    by_term: bool = False,
    strengths: Any = 50,
    folds: Any = 5,
    family: str | Family = "normal",
    solver: str = "auto",
    sample_weight: Any = None,
    weight_type: str = "precision",
    offset: Any = None,
    intercept: bool = True,
    missing: str = "raise",
    tol: float | None = None,
    max_iter: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Path:
    """Fit a `Lasso` or a ridge at many strengths, and choose one by cross-validation.

    Parameters
    ----------
    basis, X, y
        As for `fit`. The basis is bound once, on all rows.
    l1_ratio, by_term
        As for `Lasso`; `l1_ratio=0` is a ridge.
    strengths : int or array
        A count, up to 10,000, gives a geometric grid from the strength at which every coefficient is 0 down to a
        thousandth of that. If the last fit still excludes or shrinks a significant effect, the same count spans a
        longer range. A ridge's range is wider. An array is used as it is.
    folds : int, array, column name or None
        A count, to assign the rows at random by `seed`; each row's fold; or None for no cross-validation.
    family, solver, sample_weight, weight_type, offset, intercept, missing, tol, max_iter, progress
        As for `fit`.

    Returns
    -------
    Path

    Examples
    --------
    >>> import fastphi as fp
    >>> x = [-3, -2, -1, 0, 1, 2, 3] * 3
    >>> fp.path(fp.Polynomial(3), x, [value**2 for value in x]).best.coef.round(1) + 0
    array([0., 0., 1., 0.])
    """
    lasso = Lasso(1.0, l1_ratio, by_term)
    arguments = check_model_arguments(basis, family, lasso, solver, None, weight_type, intercept, missing, progress)
    settings = check_solver_settings(arguments, tol, max_iter, None, None, seed)
    strengths = check_strengths(strengths)
    fold_count = check_integer("folds", folds, 2) if is_scalar(folds) else None
    fold_labels = None if fold_count else as_class_labels(folds)
    source = open_training_source(RawBatch(X, y, sample_weight, offset, fold_labels), arguments)
    with Progress(source, arguments.progress) as progress_bar:
        specification, expansion = bind_specification(arguments, source)
        if expansion is not None:  # the basis has an `Auto`
            specification, _ = select_terms(specification, source, expansion)
        assignment = None if folds is None else FoldAssignment(source, fold_count, settings.seed)
        result = fit_path(specification, source, settings, strengths, assignment, progress_bar)
    emit_warnings(result.warnings)
    names = ["intercept", *specification.basis.names] if intercept else specification.basis.names
    best = None if result.best is None else Model(result.best)
    return Path(result.strengths, result.coefs, names, result.losses, best)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote. The file holds no code, and none is run.

    Parameters
    ----------
    path : str or path
        A file that is corrupt, in another format or from a newer release raises ValueError.

    Returns
    -------
    Model

    Examples
    --------
    >>> import fastphi as fp
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5]).save(f"{directory}/line.fastphi")
    ...     fp.load(f"{directory}/line.fastphi").coef
    array([1., 2.])
    """
    return Model(load_result(path))
