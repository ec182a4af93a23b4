"""scikit-learn estimators: thin wrappers of `fit` and `design_matrix`."""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from .api.design import design_matrix
from .api.fitting import fit
from .bases import AtomicBasis, Basis, Polynomial
from .bases.base import format_column_name
from .families import Bernoulli, CustomFamily, Family, Multinomial, resolve_family
from .inference.class_probabilities import compute_log_odds
from .model.model import Model
from .solvers.penalties import Lasso
from .sources import open_source
from .sources.columns import is_instance
from .sources.frames import as_frame, require_aligned
from .sources.reader import RawBatch

__all__ = ["BasisClassifier", "BasisFeatures", "BasisRegressor"]


def _require_aligned(**arguments: Any) -> None:
    """Check that pandas arguments share one index. Call it before scikit-learn's conversions drop the index."""
    indexed = {name: value for name, value in arguments.items() if is_instance(value, "pandas", "Series", "DataFrame")}
    require_aligned({name: as_frame(value, name) for name, value in indexed.items()})


def _is_table(X: Any) -> bool:
    """Whether X is a data frame, a dict of columns or a list of records."""
    is_records = isinstance(X, list) and len(X) > 0 and isinstance(X[0], Mapping)
    is_dict = isinstance(X, Mapping) and not sparse.issparse(X)  # the DOK format is a dict too
    return hasattr(X, "columns") or is_dict or is_records


def _convert_array_like(values: Any) -> Any:
    """Convert an object that has `__array__` to an array. Return a column name, a number or a list unchanged."""
    return np.asanyarray(values) if hasattr(values, "__array__") and not np.isscalar(values) else values


def _require_scalar_values(X: Array) -> None:
    """Reject containers in an object array, with the message that scikit-learn's estimator checks expect."""
    for value_type in set(map(type, X.flat)):
        if not issubclass(value_type, Hashable):
            raise TypeError(
                f"each value of the X argument must be a string, a date or a number, not {value_type.__name__}"
            )


def _choose_weight_type(sample_weight: Any) -> str:
    """Return "frequency" for integer weights, which scikit-learn defines as repeated rows; otherwise "precision"."""
    weights = np.asarray(sample_weight)
    has_fractions = weights.dtype.kind == "f" and not np.array_equal(weights, np.rint(weights))
    return "precision" if has_fractions else "frequency"


def _get_tunable_arguments(value: Any) -> dict[str, Any]:
    """The constructor arguments of a basis, family or lasso, which a parameter search can vary."""
    if isinstance(value, AtomicBasis | Family) and not isinstance(value, CustomFamily):
        return value.get_arguments()
    return dict(vars(value)) if isinstance(value, Lasso) else {}


class _BasisEstimator(BaseEstimator):  # type: ignore[misc]
    basis: Basis | None

    def _get_basis(self) -> Basis:
        return Polynomial(2) if self.basis is None else self.basis

    def _list_atoms(self) -> list[AtomicBasis]:
        """Return the atoms of `basis`, or [] if it is invalid, since scikit-learn allows only `fit` to raise."""
        basis = self._get_basis()
        return basis.list_atoms() if isinstance(basis, Basis) else []

    def _has_auto(self) -> bool:
        return any(atom.is_automatic for atom in self._list_atoms())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        atoms = self._list_atoms()
        tags.input_tags.allow_nan = self._has_auto() or any(atom.fills is not None for atom in atoms)
        tags.input_tags.categorical = all(atom.is_categorical for atom in atoms)
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        parameters: dict[str, Any] = super().get_params(deep)
        if deep:
            for name, value in list(parameters.items()):
                parameters |= {f"{name}__{key}": argument for key, argument in _get_tunable_arguments(value).items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Bases, families and penalties are immutable, so `basis__degree=3` makes a new one."""
        nested: dict[str, dict[str, Any]] = {}
        for key in [key for key in parameters if "__" in key]:
            name, _, argument_name = key.partition("__")
            nested.setdefault(name, {})[argument_name] = parameters.pop(key)
        super().set_params(**parameters)
        for name, changes in nested.items():
            value = self._get_basis() if name == "basis" else getattr(self, name, None)
            if not changes.keys() <= _get_tunable_arguments(value).keys():
                raise ValueError(
                    f"{value!r} has no parameter among {list(changes)}; search over complete values of `{name}`"
                )
            setattr(self, name, type(value)(**_get_tunable_arguments(value) | changes))
        return self

    def _validate_features(self, X: Any, *, reset: bool) -> Any:
        """Run scikit-learn's checks of X. Tables are not converted, so that labels and dates keep their types."""
        if _is_table(X) or np.ma.is_masked(X):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if not any(atom.is_categorical or atom.is_automatic for atom in self._list_atoms()):
            return validate_data(self, X, reset=reset, ensure_all_finite=False)
        X = validate_data(
            self,
            X,
            reset=reset,
            dtype=object if isinstance(X, list | tuple) else None,  # NumPy would convert numbers beside text to text
            ensure_all_finite=False,
            ensure_min_samples=2 if reset and self._has_auto() else 1,  # in one row every column is constant
        )
        if X.dtype == object:
            _require_scalar_values(X)
        return X

    def _validate_training_data(self, X: Any) -> Any:
        """Validate X and record its column keys, since scikit-learn records only names that are all strings."""
        X = self._validate_features(X, reset=True)
        self._schema = open_source(RawBatch(X)).schema
        return X

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_") or hasattr(self, "basis_")

    def _validate_prediction_data(self, X: Any) -> Any:
        """Validate X. An array gets the column names of the training table, if that had any."""
        is_float_array = type(X) is Array and X.dtype.kind == "f" and X.size > 0
        has_unnamed_columns = is_float_array and self.__sklearn_is_fitted__() and not self._schema.has_names
        if has_unnamed_columns and X.shape[1:] == (len(self._schema.keys),):
            return X  # scikit-learn's checks would take far longer than a small prediction
        check_is_fitted(self)
        X = self._validate_features(X, reset=False)
        if self._schema.has_names and not _is_table(X):
            return dict(zip(self._schema.keys, np.asanyarray(X).T, strict=True))
        return X


class _BasisModel(_BasisEstimator):
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan |= self.missing != "raise"
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any, offset: Any, **overrides: Any) -> Self:
        sample_weight = _convert_array_like(sample_weight)
        options: dict[str, Any] = self.get_params(deep=False) | {"basis": self._get_basis()} | overrides
        if self.penalty == "default":
            options["penalty"] = "auto" if self._has_auto() else 1.0
        self.model_ = fit(
            X=X,
            y=y,
            sample_weight=sample_weight,
            weight_type=_choose_weight_type(sample_weight),
            offset=_convert_array_like(offset),
            **options,
        )
        self.n_iter_ = len(self.model_.history)
        return self

    def _check_arguments(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        _require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)

    def _predict_rows(self, method: Callable[..., Array], X: Any, offset: Any, *, allow_nan: bool = True) -> Array:
        """Call a method of `Model`. With `missing="drop"` and `allow_nan`, an incomplete row gives NaN."""
        if offset is not None:
            _require_aligned(X=X, offset=offset)
        X = self._validate_prediction_data(X)
        missing = "nan" if allow_nan and self.missing == "drop" else "raise"
        try:
            return method(self.model_, X, _convert_array_like(offset), missing)
        except ValueError as error:
            cause, model_advice, _ = str(error).partition('; missing="nan"')  # estimators lack this option
            if not model_advice:
                raise
            raise ValueError(f'{cause}; {type(self).__name__}(missing="indicator") predicts such rows') from None

    @property
    def coef_(self) -> Array:
        """The coefficients, only if the features are the columns of X, since feature selectors index them by column."""
        if self.model_.basis.names != [format_column_name(key) for key in self._schema.keys]:
            raise AttributeError(
                "coef_ requires one feature for each column of X, as with Linear(); use model_.coef and model_.names"
            )
        return self.model_.coef[int(self.model_.intercept) :].T

    @property
    def intercept_(self) -> Any:
        return self.model_.coef[0] * self.model_.intercept

    @property
    def feature_importances_(self) -> Array:
        """Each column's fraction of the summed variances of the terms. The factors of a product share equally."""
        effects = self.model_._effects
        importances = np.zeros(len(self._schema.keys))
        variances = np.sum([effects.get_variances(output) for output in range(len(effects.result.estimates))], axis=0)
        for effect, variance in zip(effects.by_label.values(), variances, strict=True):
            if any(len(atom.keys) > 1 and not atom.is_categorical for atom in effect.term.atoms):
                raise AttributeError(f"feature_importances_ cannot split the joint term {effect.label} by column")
            positions = list({self._schema.get_position(key) for atom in effect.term.atoms for key in atom.keys})
            importances[positions] += variance / len(positions)
        if np.isnan(importances).any():
            raise AttributeError(
                f"feature_importances_ requires the Hessian, which this fit (penalty={self.model_.penalty!r}, "
                f"solver={self.model_.solver!r}) does not keep; use sklearn.inspection.permutation_importance"
            )
        return importances / (importances.sum() or 1.0)


class BasisRegressor(RegressorMixin, _BasisModel):  # type: ignore[misc]
    """`fastphi.fit` as a scikit-learn regressor.

    Parameters
    ----------
    basis : Basis, optional
        By default `Polynomial(2)`. A search can vary its arguments, as `basis__degree`.
    family, penalty, solver, intercept, missing, tol, max_iter, step, batch_size, seed
        As for `fastphi.fit`, but the default `penalty` is 1, or "auto" with `Auto`.

    Attributes
    ----------
    model_ : Model
        It has the coefficients, intervals, effects and plots.
    feature_importances_ : array
        Each column's fraction of the terms' variance.
    coef_ : array
        Only if the features are the columns of X, as with `Linear()`.

    Examples
    --------
    >>> import fastphi as fp
    >>> from fastphi.sklearn import BasisRegressor
    >>> BasisRegressor(fp.Linear(), penalty=0).fit([[0], [1]], [1, 3]).predict([[2]])
    array([5.])
    """

    def __init__(
        self,
        basis: Basis | None = None,
        *,
        family: Any = "normal",
        penalty: float | str | Lasso = "default",
        solver: str = "auto",
        intercept: bool = True,
        missing: str = "raise",
        tol: float | None = None,
        max_iter: int | None = None,
        step: float | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.basis = basis
        self.family = family
        self.penalty = penalty
        self.solver = solver
        self.intercept = intercept
        self.missing = missing
        self.tol = tol
        self.max_iter = max_iter
        self.step = step
        self.batch_size = batch_size
        self.seed = seed

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit `model_`. `offset` is added to η; if it is an array, predictions and `score` require an offset too."""
        self._check_arguments(X, y, sample_weight, offset)
        X = self._validate_training_data(X)
        y = y if isinstance(y, Array) else check_array(y, ensure_2d=False, ensure_all_finite=False, input_name="y")
        if y.shape[1:] == (1,) and not self.__sklearn_tags__().target_tags.multi_output:
            y = column_or_1d(y, warn=True)
        return self._fit(X, y, sample_weight, offset)

    def predict(self, X: Any, offset: Any = None) -> Array:
        return self._predict_rows(Model.predict, X, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """R² of the predictions."""
        return r2_score(y, self.predict(X, offset), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        family = resolve_family(self.family)
        tags.target_tags.positive_only = family.min_target >= 0
        # To scikit-learn, multi_output promises that targets of either sign are accepted.
        tags.target_tags.multi_output = family.accepts_multiple_outputs and not tags.target_tags.positive_only
        return tags


class BasisClassifier(ClassifierMixin, _BasisModel):  # type: ignore[misc]
    """`fastphi.fit` as a scikit-learn classifier, for two or more classes with any labels.

    Parameters
    ----------
    basis : Basis, optional
        By default `Polynomial(2)`. A search can vary its arguments, as `basis__degree`.
    family : {"multinomial", "ordinal"} or such a Family, optional
        By default Bernoulli for two classes, and multinomial for more. `classes_` is sorted in every case; the order of
        an ordinal model is that of `model_.classes`.
    penalty, solver, intercept, missing, tol, max_iter, step, batch_size, seed
        As for `fastphi.fit`, but the default `penalty` is 1, or "auto" with `Auto`.

    Attributes
    ----------
    model_ : Model
        It has the coefficients, intervals, effects and plots.
    feature_importances_ : array
        Each column's fraction of the terms' variance.
    coef_ : array
        Only if the features are the columns of X, as with `Linear()`.

    Examples
    --------
    >>> import fastphi as fp
    >>> from fastphi.sklearn import BasisClassifier
    >>> BasisClassifier(fp.Linear()).fit([[0], [1]], ["no", "yes"]).predict([[2]]).tolist()
    ['yes']
    """

    def __init__(
        self,
        basis: Basis | None = None,
        *,
        family: Any = None,
        penalty: float | str | Lasso = "default",
        solver: str = "auto",
        intercept: bool = True,
        missing: str = "raise",
        tol: float | None = None,
        max_iter: int | None = None,
        step: float | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.basis = basis
        self.family = family
        self.penalty = penalty
        self.solver = solver
        self.intercept = intercept
        self.missing = missing
        self.tol = tol
        self.max_iter = max_iter
        self.step = step
        self.batch_size = batch_size
        self.seed = seed

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit `model_`. `offset` is added to η; if it is an array, predictions and `score` require an offset too."""
        self._check_arguments(X, y, sample_weight, offset)
        if isinstance(y, list | tuple):  # NumPy truncates the members of a `str` Enum
            y = [label.value if isinstance(label, enum.Enum) else label for label in y]
        X = self._validate_training_data(X)
        labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has 1 class, but two or more are needed")
        has_weight = np.asarray(sample_weight) != 0
        if has_weight.shape == codes.shape and len(np.unique(codes[has_weight])) == 1:
            raise ValueError("only one class has rows whose sample_weight is not zero")

        if self.family is None:
            family = Bernoulli() if len(classes) == 2 else Multinomial(range(len(classes)))
            self._fit(X, codes, sample_weight, offset, family=family)
            self.classes_ = classes
            self._class_order = np.arange(len(classes))
            return self
        if not resolve_family(self.family).has_class_target:
            raise ValueError(f'family must be None, "multinomial", "ordinal" or such a Family, not {self.family!r}')
        # A series may declare the order of its categories, which an array would lose.
        is_series = len(getattr(y, "shape", ())) == 1
        self._fit(X, y if is_series else labels, sample_weight, offset)
        self._class_order = np.argsort(self.model_.classes)
        self.classes_ = self.model_.classes[self._class_order]
        return self

    def _get_class_map(self) -> tuple[Array, Array]:
        """The matrix and constants that map the outputs' η to the rows of `coef_` and `intercept_`.

        Two classes have one row, the log-odds of the second. More have one for each class, or one if they share η.
        """
        family = self.model_.family
        if family.has_class_target and len(self.classes_) == 2:
            odds = family.get_class_odds(int(self._class_order[1]))
            return -odds.loadings, -odds.constants
        matrix = np.eye(len(self.classes_))[self._class_order] if family.has_class_outputs else np.eye(1)
        return matrix, np.zeros(len(matrix))

    @property
    def coef_(self) -> Array:
        matrix, _ = self._get_class_map()
        return matrix @ np.atleast_2d(super().coef_)

    @property
    def intercept_(self) -> Array:
        matrix, constants = self._get_class_map()
        return matrix @ np.atleast_1d(super().intercept_) + constants

    def _compute_class_scores(self, X: Any, offset: Any, *, allow_nan: bool = True) -> Array:
        """Return (n, classes) scores whose softmax is the probabilities, or the (n,) log-odds of the second of two."""
        eta = self._predict_rows(Model.linear_predictor, X, offset, allow_nan=allow_nan)
        family = self.model_.family
        if not family.has_class_target:
            return eta
        if family.has_class_outputs:
            scores = eta[:, self._class_order]
        else:
            log_odds = [compute_log_odds(family, eta[None], class_index) for class_index in self._class_order.tolist()]
            scores = special.log_expit(np.column_stack(log_odds))
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def decision_function(self, X: Any, offset: Any = None) -> Array:
        """η, or for an ordinal model the log probabilities. For two classes, the log-odds of the second."""
        return self._compute_class_scores(X, offset)

    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        scores = self._compute_class_scores(X, offset)
        return special.softmax(scores, 1) if scores.ndim == 2 else special.expit(np.column_stack([-scores, scores]))

    def predict_log_proba(self, X: Any, offset: Any = None) -> Array:
        scores = self._compute_class_scores(X, offset)
        if scores.ndim == 2:
            return special.log_softmax(scores, 1)
        return special.log_expit(np.column_stack([-scores, scores]))

    def predict(self, X: Any, offset: Any = None) -> Array:
        scores = self._compute_class_scores(X, offset, allow_nan=False)  # NaN is not a class
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(np.intp)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The accuracy of the predictions."""
        return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)


class BasisFeatures(TransformerMixin, _BasisEstimator):  # type: ignore[misc]
    """`fastphi.design_matrix` as a scikit-learn transformer, without the column of ones.

    Parameters
    ----------
    basis : Basis, optional
        By default `Polynomial(2)`. A search can vary its arguments, as `basis__degree`.

    Attributes
    ----------
    basis_ : Basis
        `basis`, bound to the training data.

    Examples
    --------
    >>> import fastphi as fp
    >>> from fastphi.sklearn import BasisFeatures
    >>> BasisFeatures(fp.Polynomial(3)).fit_transform([[2]])
    array([[2., 4., 8.]])
    """

    def __init__(self, basis: Basis | None = None) -> None:
        self.basis = basis

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        _require_aligned(X=X, sample_weight=sample_weight)
        self.basis_ = self._get_basis().bind(self._validate_training_data(X), _convert_array_like(sample_weight))
        return self

    def transform(self, X: Any) -> Array:
        X = self._validate_prediction_data(X)
        return design_matrix(
            self.basis_, X, intercept=False, dtype=np.float32 if getattr(X, "dtype", None) == np.float32 else None
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        input_names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)

        def rename_columns(atom: AtomicBasis) -> Basis:
            return atom.with_columns([str(input_names[self._schema.get_position(key)]) for key in atom.keys])

        return np.array(self.basis_.map_atoms(rename_columns).names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
