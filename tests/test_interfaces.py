"""scikit-learn, SciPy and users' own Numba code."""

import pickle

import numba
import numpy as np
import pandas as pd
import pytest
from cases import CASES, FAMILIES, assert_close, generate_data
from scipy.optimize import minimize
from scipy.sparse.linalg import cg, lsqr
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastphi as fp
from fastphi.sklearn import BasisClassifier, BasisFeatures, BasisRegressor


@parametrize_with_checks([BasisRegressor(), BasisClassifier(), BasisFeatures()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_estimators_equal_their_pipelines():
    X, y = generate_data(300)
    basis = CASES["mixed"]
    labels = np.where(y > 0, "up", "down")
    assert_close(
        BasisRegressor(basis).fit(X, y).predict(X),
        make_pipeline(BasisFeatures(basis), Ridge()).fit(X, y).predict(X),
        1e-10,
    )
    classifier = pickle.loads(pickle.dumps(clone(BasisClassifier(basis)).fit(X, labels)))
    pipeline = make_pipeline(BasisFeatures(basis), LogisticRegression(solver="newton-cholesky", tol=1e-12)).fit(
        X, labels
    )
    assert_close(classifier.predict_proba(X), pipeline.predict_proba(X), 1e-8)
    assert_close(classifier.model_.coef[1:], pipeline[-1].coef_[0], 1e-7)
    assert (classifier.predict(X) == pipeline.predict(X)).all()


@pytest.mark.parametrize("grid", [{"basis__size": [4, 9]}, {"basis": [fp.Linear(), fp.BSpline(9, on=[0, 1])]}])
def test_grid_search_in_processes(grid):
    search = GridSearchCV(BasisRegressor(fp.BSpline(5, on=[0, 1])), grid, n_jobs=2, error_score="raise").fit(
        *generate_data(600)
    )
    assert search.best_estimator_.basis == fp.BSpline(9, on=[0, 1])


def test_feature_names_and_tables():
    table = pd.DataFrame({"age": [1.0, 2, 3], "city": ["b", "a", "b"]}, index=[7, 8, 9])
    features = BasisFeatures(fp.Polynomial(2, on="age") + fp.Categorical(on="city")).set_output(transform="pandas")
    expected = pd.DataFrame(
        {"age": [1.0, 2, 3], "age^2": [1.0, 4, 9], "city=a": [0.0, 1, 0], "city=b": [1.0, 0, 1]}, index=table.index
    )
    pd.testing.assert_frame_equal(features.fit_transform(table), expected)
    assert BasisFeatures().fit(np.eye(2)).get_feature_names_out(["u", "v"]).tolist() == ["u", "u^2", "v", "v^2"]


def test_scipy_solvers():
    X, y = generate_data(400)
    basis = fp.Legendre(5, on=0) + fp.Fourier(2, 4, on=1)
    operator = fp.operator(basis, X)
    coef = fp.fit(basis, X, y).coef
    assert operator.basis == basis.bind(X)
    assert_close(lsqr(operator, y, atol=1e-13, btol=1e-13)[0], coef, 1e-9)
    assert_close(cg(operator.T @ operator, operator.T @ y, rtol=1e-13)[0], coef, 1e-9)
    objective = fp.Objective(basis, X, y > 0, family="bernoulli")
    result = minimize(
        objective.value_and_gradient,
        np.zeros(objective.size),
        jac=True,
        hessp=objective.hessian_product,
        method="trust-ncg",
    )
    assert_close(result.x, fp.fit(basis, X, y > 0, family="bernoulli").coef, 1e-4)


@numba.njit(parallel=True)
def predict_all(packed, X):
    out = np.empty(len(X))
    for i in numba.prange(len(X)):
        out[i] = fp.jit.predict_row(packed, X[i])
    return out


@pytest.mark.parametrize(
    ("case", "family"), [(case, FAMILIES[k % 4]) for k, case in enumerate(CASES) if case != "custom"]
)
def test_predict_row(case, family):
    X, y = generate_data(200, family)
    model = fp.fit(CASES[case], X, y, family=family, penalty=1.0)
    assert_close(predict_all(model.pack(), X), model.predict(X), 1e-14)
    assert fp.jit.predict_row(model.pack(), X[0]) == pytest.approx(model.predict(X[:1])[0], rel=1e-14)


@pytest.mark.parametrize("penalty", [1.0, "auto"])
@pytest.mark.parametrize(
    "basis",
    [fp.Polynomial(4), fp.Gaussian(30), fp.Tanh(9), fp.BSpline(9, extrapolate="constant"), fp.Fourier(2, 7.0)],
    ids=repr,
)
def test_predict_row_inside_and_outside_a_skewed_range(basis, penalty):
    X = np.random.default_rng(0).lognormal(size=(2000, 2)) + np.array([0, 1e4])
    model = fp.fit(basis, X, np.log(X[:, 0]) + np.sin(X[:, 1]), penalty=penalty)
    for X_new in (X[X[:, 0] < 2], X, X - 2, X + np.array([50, 0])):
        assert_close(predict_all(model.pack(), X_new), model.predict(X_new), 1e-11)


def test_predict_row_is_accurate_beside_huge_coefficients():
    rng = np.random.default_rng(0)
    x = np.append(rng.random(2000), [2.9, 3])
    with pytest.warns(fp.GapWarning):
        model = fp.fit(fp.Gaussian(22), x, rng.normal(size=2002), penalty=0)
    assert np.abs(model.coef).max() > 1e9
    X_new = x[x < 0.5, None]
    assert_close(predict_all(model.pack(), X_new), model.predict(X_new), 1e-10)


@pytest.mark.parametrize("column_count", [2, 400])
def test_predict_row_accepts_any_row_of_numbers(column_count):
    X = np.random.default_rng(0).integers(9, size=(500, column_count))
    model = fp.fit(fp.Linear() + fp.BSpline(5, extrapolate="error", on=0), X, X[:, 0] ** 2 + X[:, 1], penalty=1.0)
    for dtype in (np.int8, np.float32):
        assert_close(predict_all(model.pack(), X.astype(dtype)), model.predict(X), 1e-13)
    assert np.isnan(predict_all(model.pack(), X + 9.0)).all()
    if column_count == 2:
        compiled = numba.njit(lambda packed, a, b: fp.jit.predict_row(packed, (a, b)))
        assert compiled(model.pack(), 3, 4) == pytest.approx(model.predict([[3, 4]])[0], rel=1e-13)


def test_predict_row_validates_its_input():
    table = {"x": [0.0, 1, 2, 3], "kind": ["u", "v", "u", "v"]}
    model = fp.fit(fp.Linear(on="x") + fp.Categorical(on="kind"), table, [1, 5, 3, 7], offset=np.ones(4))
    packed = model.pack()
    compiled = numba.njit(lambda x, offset: fp.jit.predict_row(packed, x, offset))
    assert compiled(np.int32([3, 1]), 2.0) == pytest.approx(8)
    assert np.isnan([compiled(np.array(row), 0.0) for row in ([np.nan, 1], [1, 2.0], [1, 0.5])]).all()
    with pytest.raises(ValueError, match="offset"):
        compiled(np.zeros(2), None)
    with pytest.raises(ValueError, match="one value for each"):
        compiled(np.zeros(3), 0.0)
    with pytest.raises(ValueError, match="Custom"):
        fp.fit(fp.Custom(np.sin), [0, 1, 2], [0, 1, 2]).pack()
