"""The estimators inside scikit-learn's meta-estimators, and under its conventions."""

import enum

import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
from cases import assert_close
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import RFE, SelectFromModel, SequentialFeatureSelector
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastphi as fp
from fastphi.sklearn import BasisClassifier, BasisFeatures, BasisRegressor


def generate_sine_data(row_count=200):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, 2))
    return X, np.sin(6 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.3, row_count)


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("estimator_class", [BasisRegressor, BasisClassifier])
def test_integer_weights_equal_repeated_rows_under_smoothing(estimator_class, dtype):
    X, y = generate_sine_data()
    y = y > 0.5 if estimator_class is BasisClassifier else y
    counts = np.random.default_rng(1).integers(1, 6, len(y))
    basis = fp.BSpline(8, knots="uniform")
    weighted = estimator_class(basis, penalty="auto").fit(X, y, counts.astype(dtype)).model_
    repeated = estimator_class(basis, penalty="auto").fit(X.repeat(counts, 0), y.repeat(counts)).model_
    assert_close(weighted.predict(X), repeated.predict(X), 1e-5)
    assert_close(weighted.stderr, repeated.stderr, 1e-4)


def test_fractional_weights_are_accepted():
    X, y = generate_sine_data()
    weights = np.random.default_rng(1).random(len(y))
    estimator = BasisRegressor(fp.Linear(), penalty=0).fit(X, y, weights)
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]) * weights[:, None] ** 0.5, y * weights**0.5)[0]
    assert_close(estimator.model_.coef, expected, 1e-12)


@pytest.mark.filterwarnings("ignore")  # the checks fit degenerate data
@pytest.mark.parametrize(
    "estimator",
    [
        BasisRegressor(fp.Auto()),
        BasisClassifier(fp.Auto()),
        BasisClassifier(fp.Linear(), family="multinomial"),
        BasisFeatures(fp.Auto()),
        BasisFeatures(fp.Categorical(unseen="mean")),
        BasisRegressor(family="poisson", missing="indicator"),
        BasisRegressor(fp.Linear(), family="gamma", missing="drop"),
    ],
    ids=repr,
)
def test_estimator_checks_pass_with_other_arguments(estimator):
    check_estimator(estimator, on_skip=None)


def generate_two_informative_columns(row_count=400):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 6))
    return X, 3 * X[:, 0] + 3 * X[:, 1] + rng.normal(size=row_count)


@pytest.mark.parametrize("basis", [None, fp.Linear(), fp.BSpline(6), fp.Auto()])
@pytest.mark.parametrize("class_count", [None, 2, 3])
def test_selectors_find_the_informative_columns(basis, class_count):
    X, y = generate_two_informative_columns()
    estimator = BasisClassifier(basis) if class_count else BasisRegressor(basis)
    y = np.digitize(y, [-1, 2][: class_count - 1]) if class_count else y
    for selector in (SelectFromModel(estimator), RFE(estimator, n_features_to_select=2, step=2)):
        assert selector.fit(X, y).get_support(indices=True).tolist() == [0, 1]


def test_importances_are_fractions_of_variance_in_the_order_of_the_columns():
    X, _ = generate_two_informative_columns()
    table = pd.DataFrame(X[:, :3], columns=[7, 3, 5])
    basis = fp.Polynomial(2, on="5") + fp.Linear(on="7")
    estimator = BasisRegressor(basis, penalty=0).fit(table, 2 * X[:, 0] + X[:, 2] ** 2)
    variances = np.array([np.var(2 * X[:, 0]), 0, np.var(X[:, 2] ** 2)])
    assert_close(estimator.feature_importances_, variances / variances.sum(), 1e-9)


def test_coef_exists_only_with_one_feature_for_each_column():
    X, y = generate_two_informative_columns()
    assert_close(BasisRegressor(fp.Linear()).fit(X, y).coef_, Ridge().fit(X, y).coef_, 1e-10)
    for basis in (fp.Polynomial(2, on=[0, 1, 2]), fp.Linear(on=[1, 0, 2, 3, 4, 5])):
        with pytest.raises(AttributeError, match=r"model_\.coef"):
            _ = BasisRegressor(basis).fit(X, y).coef_


@pytest.mark.parametrize("arguments", [{"penalty": fp.Lasso(1.0)}, {"basis": fp.Polynomial(2, interactions=True)}])
def test_undefined_importances_give_scikit_learns_error(arguments):
    with pytest.raises(ValueError, match="should have `coef_` or `feature_importances_`"):
        SelectFromModel(BasisRegressor(**arguments)).fit(*generate_two_informative_columns()).get_support()


@pytest.mark.parametrize("labels", [[0, 1, 2], [10, 20, 30], [2, 0, 1]])
@pytest.mark.parametrize("positions", [[0, 1], [2, 1], [2]])
def test_a_column_transformer_on_integer_labels(labels, positions):
    X = generate_two_informative_columns()[0][:, :3]
    transformer = ColumnTransformer([("basis", BasisFeatures(), positions)]).set_output(transform="pandas")
    features = transformer.fit_transform(pd.DataFrame(X, columns=labels))
    assert list(features) == [f"basis__x{position}{power}" for position in positions for power in ("", "^2")]
    assert_close(features.to_numpy(), np.column_stack([X[:, k] ** power for k in positions for power in (1, 2)]), 1e-15)


def test_an_array_follows_a_table_with_integer_labels_by_position():
    X, y = generate_sine_data()
    table = pd.DataFrame(X, columns=[5, 3])
    estimator = BasisRegressor().fit(table, y)
    assert_close(estimator.predict(X), estimator.predict(table), 1e-14)


def test_lists_keep_numbers_beside_text():
    rows = [[1.0, "a"], [2.0, "b"], [3.0, "a"], [4.0, "b"]]
    estimator = BasisRegressor(fp.Linear(on=0) + fp.Categorical(on=1), penalty=0).fit(rows, [1, 12, 3, 14])
    assert estimator.predict([[5.0, "b"]]) == pytest.approx([15])


@pytest.mark.parametrize("estimator", [BasisRegressor(fp.Auto()), BasisRegressor(missing="indicator")], ids=repr)
def test_sequential_selection_with_missing_values(estimator):
    X, y = generate_two_informative_columns(200)
    X[np.random.default_rng(1).random(X.shape) < 0.05] = np.nan
    selector = SequentialFeatureSelector(estimator, n_features_to_select=2, cv=2).fit(X[:, :4], y)
    assert selector.get_support(indices=True).tolist() == [0, 1]


@pytest.mark.parametrize("estimator_class", [BasisRegressor, BasisClassifier])
def test_the_advice_on_missing_values_works(estimator_class):
    X, y = generate_sine_data()
    y = y > 0.5 if estimator_class is BasisClassifier else y
    incomplete = X.copy()
    incomplete[:20, 1] = np.nan
    with pytest.raises(ValueError, match='missing="drop"'):
        estimator_class().fit(incomplete, y)
    dropping = estimator_class(missing="drop").fit(incomplete, y)
    assert_close(dropping.model_.coef, estimator_class().fit(X[20:], y[20:]).model_.coef, 1e-9)
    predictions = getattr(dropping, "decision_function", dropping.predict)(incomplete)
    assert np.flatnonzero(np.isnan(predictions)).tolist() == list(range(20))
    with pytest.raises(ValueError, match=rf'row 0.*{estimator_class.__name__}\(missing="indicator"\)'):
        estimator_class().fit(X, y).predict(incomplete)
    assert np.isfinite(estimator_class(missing="indicator").fit(incomplete, y).predict(incomplete)).all()


def test_enum_members_are_classes():
    color = enum.Enum("Color", {"RED": "red", "BLUE": "blue"}, type=str)
    estimator = BasisClassifier(fp.Linear()).fit([[0], [1]] * 20, [color.RED, color.BLUE] * 20)
    assert estimator.predict([[0], [1]]).tolist() == [color.RED, color.BLUE]


def test_an_incomplete_row_gets_no_class():
    X, y = generate_sine_data()
    with pytest.raises(ValueError, match='missing="indicator"'):
        BasisClassifier(missing="drop").fit(X, y > 0.5).predict([[0.5, np.nan]])


def generate_exposure_data(row_count=300):
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(row_count, 2)), rng.normal(size=row_count)
    return X, rng.poisson(np.exp(X @ [0.5, -0.3] + offset)), offset


def test_an_offset_is_routed_through_a_pipeline_and_cross_validation():
    X, y, offset = generate_exposure_data()
    design = sm.add_constant(X)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = BasisRegressor(fp.Linear(), family="poisson", penalty=0)
        estimator.set_fit_request(offset=True).set_predict_request(offset=True).set_score_request(offset=True)
        pipeline = make_pipeline(StandardScaler(), estimator)
        predictions = pipeline.fit(X, y, offset=offset).predict(X, offset=offset)
        scores = cross_validate(pipeline, X, y, cv=KFold(2), params={"offset": offset})["test_score"]
    assert_close(predictions, sm.GLM(y, design, sm.families.Poisson(), offset).fit().mu, 1e-7)
    for score, (train, test) in zip(scores, KFold(2).split(X), strict=True):
        peer = sm.GLM(y[train], design[train], sm.families.Poisson(), offset[train]).fit()
        assert score == pytest.approx(r2_score(y[test], peer.predict(design[test], offset=offset[test])))


def test_a_classifier_takes_an_offset():
    X, y, offset = generate_exposure_data()
    estimator = BasisClassifier(fp.Linear(), penalty=0).fit(X, y > 0, offset=offset)
    expected = sm.GLM(y > 0, sm.add_constant(X), sm.families.Binomial(), offset).fit().mu
    assert_close(estimator.predict_proba(X, offset)[:, 1], expected, 1e-7)
    assert estimator.score(X, y > 0, offset=offset) == np.mean((expected > 0.5) == (y > 0))


def test_an_offset_column_needs_no_routing_at_prediction():
    X, y, offset = generate_exposure_data()
    table = pd.DataFrame({"a": X[:, 0], "log_exposure": offset, "b": X[:, 1]})
    estimator = BasisRegressor(family="poisson")
    expected = estimator.fit(X, y, offset=offset).predict(X, offset)
    assert_close(estimator.fit(table, y, offset="log_exposure").predict(table), expected, 1e-10)
    with pytest.raises(ValueError, match="another order"):
        estimator.fit(table[["a", "b"]], y, offset=table["log_exposure"][::-1])
