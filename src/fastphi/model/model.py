"""A fitted model, and its methods. `statistics` has its properties."""

import math
import os
from collections.abc import Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray as Array

from ..bases import Basis
from ..checks import check_choice, check_integer, check_positive_float, is_integer
from ..engine.rowwise import map_rows
from ..fitting.fit_warnings import emit_warnings
from ..fitting.progress import Progress
from ..fitting.result import FitResult
from ..fitting.update import update_result
from ..inference.effect_table import build_effect_table
from ..inference.estimates import Inference
from ..inference.hessian_summary import summarize_hessians
from ..inference.prediction_model import PredictionModel
from ..sources.reader import RawBatch
from ..sources.schema import Key
from .packing import pack_output
from .source_opener import MISSING_CHOICES, SourceOpener
from .statistics import ModelStatistics
from .summary import build_summary
lazy from .archive import save_result
lazy from .plot import plot_model  # needs Matplotlib, an optional dependency

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CACHED_PREDICTION_MODELS = 4  # each may hold a copy of the covariance factor


class Model(ModelStatistics):
    """The result of `fit` or `load`. It is read-only.

    With k outputs, its arrays and statistics gain a last axis of length k. On Dask, per-row results are lazy.

    Attributes
    ----------
    basis : Basis
        The bound basis: the knots, centres and levels that it learned from the training rows are fixed.
    family : Family
        The family with its estimated parameters; a tuple of families if those are estimated for several outputs.
    intercept, solver
        As given to `fit`.
    penalty : float, "auto" or Lasso
        The penalty that the fit applied.
    columns : tuple
        The columns that an array passed to the methods must hold, in order.
    converged : bool
        Whether the optimum was reached.

    Examples
    --------
    >>> import fastphi as fp
    >>> model = fp.fit(fp.Linear(), {"x": [0, 1, 2, 3], "y": [1, 2, 4, 5]}, "y")
    >>> model.names, model.coef, model.stderr.round(2)
    (['intercept', 'x'], array([0.9, 1.4]), array([0.26, 0.14]))
    """

    _sources: SourceOpener
    _prediction_models: dict[frozenset[str], PredictionModel]  # by the labels of the excluded terms
    basis: Basis
    family: Any
    intercept: bool
    penalty: Any
    solver: str
    columns: tuple[Key, ...]
    converged: bool

    def __init__(self, result: FitResult) -> None:
        specification = result.specification
        inference = Inference(result)
        family: Any = specification.family
        if family.nuisance_names or family.joint_parameter_count:
            families = inference.fitted_families
            family = families[0] if len(families) == 1 else tuple(families)
        vars(self).update(
            _result=result,
            _inference=inference,
            _sources=SourceOpener(result, inference.family),
            _prediction_models={},
            basis=specification.basis,
            family=family,
            intercept=specification.intercept,
            penalty=specification.penalty,
            solver=specification.solver,
            columns=specification.columns,
            converged=result.converged,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a fitted model is read-only, so {name} cannot be set; fit takes coefficients as start=")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[type, tuple[FitResult]]:
        return Model, (self._detach_result(),)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self  # it is read-only, and a copy by pickling could lose `update`

    def _detach_result(self) -> FitResult:
        """Return the result as a file or pickle holds it: without an iterative Hessian, which refers to the rows."""
        result = self._result
        if not result.layout.is_iterative and result.scale is None:
            return result
        scale = None if result.scale is None else self.scale._detach_result()
        return result._replace(estimates=summarize_hessians(self._effects), scale=scale)

    def __repr__(self) -> str:
        return (
            f"Model({self.basis!r}, family={self._inference.family.name!r}, penalty={self.penalty!r}, "
            f"rows={self._result.training_summary.row_count}, coefficients={self._result.layout.feature_count}, "
            f"converged={self.converged})"
        )

    @cached_property
    def scale(self) -> Model:
        """With `Normal(scale=basis)`: the model of log σ, whose `predict` gives σ."""
        if self._result.scale is None:
            raise AttributeError("only a model of the family Normal(scale=basis) has a model of its scale")
        return Model(self._result.scale)

    def _get_prediction_model(self, exclude: Any) -> PredictionModel:
        """Return the model without the terms in `exclude`, from the cache if it is there."""
        terms = _list_excluded_terms(exclude)
        labels = frozenset([self._effects.find_effect(term, "each item of exclude").label for term in terms])
        models = self._prediction_models
        model = models.get(labels)
        if model is None:
            if labels:
                model = PredictionModel.from_excluded_labels(self._effects, labels)
            else:
                model = PredictionModel(self._inference)
            if len(models) >= _MAX_CACHED_PREDICTION_MODELS:
                models.clear()
            models[labels] = model
        return model

    def _predict(self, X: Any, offset: Any, missing: str, exclude: Any, *, as_mean: bool) -> Any:
        model = self._get_prediction_model(exclude)
        predictor = model.predictor
        offset = self._sources.resolve_offset(offset)
        if type(X) is Array and offset is None and not predictor.eta_shape and missing in MISSING_CHOICES:
            eta = model.small_batch_predictor.predict(X, predictor.coef[0])
            if eta is not None:
                return predictor.family.compute_mean(eta) if as_mean else eta
        source = self._sources.open_source(X, offset, missing, model.basis)
        if as_mean:
            return map_rows(source, predictor.predict_mean, predictor.mean_shape)
        return map_rows(source, predictor.predict_eta, predictor.eta_shape)

    def predict(self, X: Any, offset: Any = None, missing: str = "raise", *, exclude: Any = ()) -> Any:
        """The mean of the target for each row.

        Parameters
        ----------
        X : array, table, one row, or large source
            Tables match by name; arrays hold `columns` in order.
        offset : array, column name or number, optional
            Added to η. A column or constant that was given to `fit` is used again. For a multinomial model it has the
            shape (n, classes), or is a list of that many column names.
        missing : {"raise", "nan"}
            With "nan", incomplete rows give NaN.
        exclude : label, column or list of them
            Terms whose `contributions` are left out of η: a random effect is then 0, and any other term is at its mean.
            A column names its main effect alone, so list the labels of its products too. A table needs no column that
            only excluded terms use.

        Returns
        -------
        array of shape (n,)
            For a multinomial or ordinal model, the probabilities, of shape (n, classes).

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5]).predict([10])
        array([21.])
        >>> rows = {"x": [0, 1, 0, 1], "user": list("aabb"), "y": [1, 2, 5, 6]}
        >>> fp.fit(fp.Linear(on="x") + fp.Categorical(on="user"), rows, "y").predict({"x": [1]}, exclude="user")
        array([4.])
        """
        return self._predict(X, offset, missing, exclude, as_mean=True)

    def linear_predictor(self, X: Any, offset: Any = None, missing: str = "raise", *, exclude: Any = ()) -> Any:
        """η for each row, offset included. The parameters are those of `predict`.

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Linear(), [0, 1], [10, 100], family="poisson").linear_predictor([1]).round(3)
        array([4.605])
        """
        return self._predict(X, offset, missing, exclude, as_mean=False)

    def interval(
        self,
        X: Any,
        level: float = 0.95,
        kind: str = "mean",
        offset: Any = None,
        missing: str = "raise",
        *,
        exclude: Any = (),
    ) -> tuple[Any, Any]:
        """An interval for each row. Its bounds are infinite where the data do not determine η.

        Parameters
        ----------
        X, offset, missing, exclude
            As for `predict`. An excluded random effect adds no variance; an unseen level does.
        level : float
            The coverage probability.
        kind : {"mean", "observation"}
            A confidence interval for the mean, or a prediction interval for a new observation. That observation has the
            weight 1, or the mean precision weight if the family has a dispersion.

        Returns
        -------
        (lower, upper)
            Each has the shape of `predict`. An iterative fit ignores the covariance between a row's levels, so its
            intervals are too wide where categories are nested or weakly connected.

        Examples
        --------
        >>> import fastphi as fp
        >>> [bound.round(2) for bound in fp.fit(fp.Linear(), [0, 1, 2, 3], [1, 2, 4, 5]).interval([1.5])]
        [array([2.32]), array([3.68])]
        """
        tail_probability = _to_tail_probability(level)
        kind = check_choice("kind", kind, ("mean", "observation"))
        model = self._get_prediction_model(exclude)
        predictor = model.predictor
        # Raise now if the model or its family has no such interval, and not when a lazy result is computed.
        error_models = model.error_models
        basis = model.basis
        if kind == "observation":
            predictor.family.compute_predictive_quantile(0.5, np.zeros(1), np.ones(1), 1.0, 1.0)
            basis = model.combined_basis
        source = self._sources.open_source(X, self._sources.resolve_offset(offset), missing, basis)
        task = partial(predictor.compute_bounds, error_models, tail_probability, kind)
        bounds = map_rows(source, task, (2, *predictor.mean_shape))
        return _select_column(bounds, 0), _select_column(bounds, 1)

    def derivative(self, X: Any, offset: Any = None, missing: str = "raise", *, exclude: Any = ()) -> Any:
        """∂η/∂x, of shape (n, len(columns)); 0 for a category. The parameters are those of `predict`.

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Polynomial(2), [0, 1, 2, 3], [0, 1, 4, 9]).derivative([5])
        array([[10.]])
        """
        model = self._get_prediction_model(exclude)
        predictor = model.derivative_predictor
        source = self._sources.open_source(X, self._sources.resolve_offset(offset), missing, model.basis)
        return map_rows(source, predictor.predict, (len(self.columns), *predictor.eta_shape))

    def contributions(self, X: Any, offset: Any = None, missing: str = "raise") -> dict[str, Any]:
        """Each term's part of η. The parameters are those of `predict`; an offset is neither needed nor included.

        Each term has mean 0 over the training rows, or for a random effect over the population of its levels. A product
        excludes each margin that the model also has as a separate term.

        Returns
        -------
        dict
            From "intercept" and each of `terms` to an (n,) array. With the offset they sum to η.

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Linear(), {"x": [0, 1, 2]}, [1, 3, 5]).contributions({"x": [2]})
        {'intercept': array([3.]), 'Linear(x)': array([2.])}
        """
        labels = ["intercept", *self.terms]
        source = self._sources.open_source(X, offset, missing, self.basis)
        shape = (len(labels), *self._inference.predictor.eta_shape)
        contributions = map_rows(source, self._effects.contribution_predictor.predict, shape)
        return {label: _select_column(contributions, index) for index, label in enumerate(labels)}

    def effect(self, term: str | int, at: Any = None, level: float = 0.95) -> dict[str, Array]:
        """One term's part of η, about its mean or its category's `reference`, with an interval.

        Parameters
        ----------
        term : str or int
            One of `terms`, or the column of one main effect.
        at : values or table, optional
            The points; a table for a term of several columns. By default a grid, or the levels.
        level : float
            The interval's coverage probability.

        Returns
        -------
        dict
            The term's columns, "effect", "lower" and "upper", as arrays that any data frame constructor accepts.

        Examples
        --------
        >>> import fastphi as fp
        >>> rows = {"group": list("aabb"), "y": [1, 2, 5, 6]}
        >>> fp.fit(fp.Categorical(reference="a"), rows, "y").effect("group")["effect"]
        array([0., 4.])
        """
        return build_effect_table(self._effects, term, at, _to_tail_probability(level))

    def residuals(
        self,
        X: Any,
        y: Any = None,
        kind: str = "deviance",
        *,
        sample_weight: Any = None,
        offset: Any = None,
        missing: str = "raise",
        exclude: Any = (),
    ) -> Any:
        """The residual of each row.

        Parameters
        ----------
        X, offset, missing, exclude
            As for `predict`.
        y, sample_weight : array or column name, optional
            By default the columns that `fit` was given. A row of weight 0 gives NaN.
        kind : {"deviance", "pearson", "response"}
            The squares of the first two sum to the deviance and to Pearson's statistic. The last is y − mean.

        Returns
        -------
        array of shape (n,)
            For classes, the deviance residual has no sign, and the other kinds have the shape (n, classes).

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Linear(), [0, 1, 2], [0, 2, 1]).residuals([0, 1, 2], [0, 2, 1])
        array([-0.5,  1. , -0.5])
        """
        kind = check_choice("kind", kind, ("deviance", "pearson", "response"))
        missing = check_choice("missing", missing, MISSING_CHOICES)
        model = self._get_prediction_model(exclude)
        predictor = model.predictor
        sample_weight = None if kind == "response" else self._sources.resolve_sample_weight(sample_weight)
        batch = RawBatch(X, y, sample_weight, self._sources.resolve_offset(offset))
        source = self._sources.open_source_with_target(batch, missing, model.combined_basis)
        return map_rows(source, partial(predictor.compute_residuals, kind), predictor.get_residual_shape(kind))

    def update(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        offset: Any = None,
        missing: str = "raise",
        progress: bool | None = None,
    ) -> Model:
        """A new model, equal to one fit of the old rows and these on this basis. Normal family only.

        The parameters are those of `fit`, whose named columns are used again. Rows that lie well beyond the basis's
        knots or centres raise `ValueError`. So does an iterative fit that has been saved or pickled.

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.fit(fp.Linear(), [0, 1], [0, 2]).update([2], [1]).coef
        array([0.5, 0.5])
        """
        family = self._inference.family
        if not family.is_least_squares:
            raise ValueError(
                f"update is exact only for least squares, the plain normal family, and not for {family!r}; "
                "fit all rows, with start=model.coef"
            )
        self._inference.get_covariance_factors()  # raises if the fit kept no Hessian
        if self._result.estimates[0].quadratic_model is None:
            raise ValueError(
                "update needs the levels that occur together in the training rows, which a saved or pickled model of "
                "several large categories lacks, as does one of a very large category; update before saving, or fit "
                'all rows with start=model.coef, or fit with solver="newton", which keeps them where its limit allows'
            )
        sample_weight = self._sources.resolve_sample_weight(sample_weight)
        batch = RawBatch(X, y, sample_weight, self._sources.resolve_offset(offset))
        source = self._sources.open_source_with_target(batch, check_choice("missing", missing, ("raise", "drop")))
        with Progress(source, progress):
            result = update_result(self._result, source)
        emit_warnings(result.warnings)
        return Model(result)

    def summary(self) -> str:
        """The terms, the fit, the random effects and the parametric coefficients: text, or tables in a notebook.

        Each term has its edf, a p-value, its share of the variation, and a * if its basis is too small.

        Examples
        --------
        >>> import fastphi as fp
        >>> print(fp.fit(fp.Linear(), {"x": [0, 1, 2, 3]}, [1, 2, 4, 5]).summary().split("\\n\\n")[0])
        term       size   edf  p-value   share
        Linear(x)     1  1.00     0.01  100.0%
        """
        return build_summary(self._effects)

    def plot(self, X: Any = None, y: Any = None, terms: Any = None, ax: Any = None, *, output: int = 0) -> "Figure":
        """Each term's effect with a 95% band, over a strip that shows the density of the rows. It needs Matplotlib.

        Parameters
        ----------
        X, y : optional
            Rows to draw as points. A model of one column is then drawn on the scale of the target, not of η.
        terms : label, column or list of them, optional
            By default all.
        ax : Axes or list of Axes, optional
            One for each panel; by default a new figure is made.
        output : int
            The index of the output to draw, or of the class for a multinomial model.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import fastphi as fp
        >>> x, y = [0, 1, 2, 3], [1, 2, 4, 5]
        >>> fp.fit(fp.Linear(), x, y).plot(x, y).axes[0].get_title()
        'Linear(x0)'
        """
        if X is None and y is not None:
            raise ValueError("plot requires X when y is given")
        output = _check_output(output, self._output_count)
        sample = None if X is None else self._sources.draw_sample(X, y)
        return plot_model(self._effects, output, sample, terms, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to exactly this path, atomically. `fastphi.load`, which has an example, reads it.

        The file holds no code, and opens in every later release. It holds sums over the rows and not the rows, but a
        level with a single row reveals that row.
        """
        save_result(self._detach_result(), path)

    def pack(self, output: int | None = None) -> Array:
        """Encode the model for `fastphi.jit.predict_row`, which has an example. `output` is a column of `predict`."""
        predictor = self._inference.predictor
        column_count = math.prod(predictor.mean_shape)
        if output is None and column_count > 1:
            raise ValueError(f"the model has {column_count} outputs; choose one with pack(output=k)")
        return pack_output(self._result, predictor, _check_output(output or 0, column_count))


def _check_output(output: int, output_count: int) -> int:
    if check_integer("output", output, 0) >= output_count:
        raise ValueError(f"output is {output}, but the model has {output_count} output(s)")
    return output


def _list_excluded_terms(exclude: Any) -> list[Any]:
    if exclude is None:
        return []
    if isinstance(exclude, str) or is_integer(exclude):
        return [exclude]
    if not isinstance(exclude, Iterable):
        raise TypeError(f"exclude must be a label from model.terms, a column, or a list of those, not {exclude!r}")
    return list(exclude)


def _to_tail_probability(level: float) -> float:
    if check_positive_float("level", level) >= 1:
        raise ValueError(f"level must be between 0 and 1, not {level}")
    return (1 - level) / 2


def _select_column(results: Any, index: int) -> Any:
    """`results` is an array or a Dask data frame."""
    return results[index] if hasattr(results, "columns") else results[:, index]
