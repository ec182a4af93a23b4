"""The lasso, shapes, the barrier and the first-order solvers on models with large categories."""

import logging

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
from cases import assert_close
from sklearn.linear_model import ElasticNet
from solvers.test_lasso import assert_optimal

import fastphi as fp
from fastphi.linalg import semismooth_newton
from fastphi.linalg.crossed.hessian import IterativeHessian
from fastphi.linalg.semismooth_newton import SemismoothSubproblem
from fastphi.solvers import proximal

ROW_COUNT = 1500
USER = fp.Categorical(on="user")
CROSSED = fp.Categorical(on=["user", "item"])
SLOPE = fp.Linear(on="x")


def draw_table(design="crossed"):
    """Return a table with skewed levels, and a target for each family. A panel's users seldom change their item."""
    rng = np.random.default_rng(0)
    frequencies = rng.lognormal(0, 1.2, 160)
    user = rng.choice(160, ROW_COUNT, p=frequencies / frequencies.sum())
    move_probability = {"crossed": 1, "panel": 0.05, "nested": 0}[design]
    item = np.where(rng.random(ROW_COUNT) < move_probability, rng.integers(70, size=ROW_COUNT), user % 70)
    table = pd.DataFrame({"user": user, "item": item, "x": rng.normal(size=ROW_COUNT), "z": rng.random(ROW_COUNT)})
    eta = rng.normal(0, 0.5, 160)[user] + rng.normal(0, 0.5, 70)[item] + 0.3 * table.x + np.sin(4 * table.z) / 2
    latent = eta.to_numpy() + rng.normal(size=ROW_COUNT)
    classes = np.digitize(latent, [-0.5, 0.7])
    targets = {"bernoulli": latent > 0, "poisson": rng.poisson(np.exp(eta)), "gamma": rng.gamma(2, np.exp(eta) / 2)}
    return table, targets | {"normal": latent, "student_t": latent, "multinomial": classes, "ordinal": classes}


TABLE, TARGETS = draw_table()


@pytest.fixture(autouse=True)
def use_structured_hessians(monkeypatch):
    """Treat these small categories as large ones."""
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)
    monkeypatch.setattr(proximal, "_MIN_STRUCTURED_FEATURES", 100)
    monkeypatch.setattr(proximal, "_MAX_FULL_HESSIAN_FEATURES", 50)


@pytest.fixture
def subproblems(monkeypatch):
    """The semismooth subproblems that were solved. The test must solve one."""
    solved = []
    minimize = SemismoothSubproblem.minimize

    def record_subproblem(subproblem, *arguments):
        solved.append(subproblem)
        return minimize(subproblem, *arguments)

    monkeypatch.setattr(SemismoothSubproblem, "minimize", record_subproblem)
    yield solved
    assert solved


@pytest.fixture
def require_iterative_factorization(monkeypatch):
    calls = []
    factorize = IterativeHessian.factorize

    def record_call(*arguments, **options):
        calls.append(None)
        return factorize(*arguments, **options)

    monkeypatch.setattr(IterativeHessian, "factorize", record_call)
    yield
    assert calls


# The lasso


@pytest.mark.parametrize("design", ["crossed", "panel", "nested"])
@pytest.mark.parametrize("lasso", [fp.Lasso(4.0), fp.Lasso(0.01), fp.Lasso(1.0, 0.4)], ids=str)
def test_lasso_is_optimal_for_any_connectivity(design, lasso, subproblems):
    table, targets = draw_table(design)
    options = {"sample_weight": 0.5 + table.z.to_numpy(), "offset": 0.1 * table.x.to_numpy()}
    model = fp.fit(CROSSED + SLOPE + fp.BSpline(6, on="z"), table, targets["normal"], penalty=lasso, **options)
    assert_optimal(model, table, targets["normal"], **options)
    assert not subproblems[0].hessian.is_direct


@pytest.mark.parametrize("family", [name for name in TARGETS if name != "normal"])
def test_lasso_is_optimal_for_each_family(family, subproblems):
    fitted_family = fp.StudentT(4, 1.0) if family == "student_t" else family
    model = fp.fit(CROSSED + SLOPE, TABLE, TARGETS[family], family=fitted_family, penalty=fp.Lasso(1.0))
    assert_optimal(model, TABLE, TARGETS[family])
    assert 0 < np.count_nonzero(model.coef[1:]) < model.coef[1:].size
    if family == "multinomial":
        assert abs(model.coef[0].sum()) < 1e-12


@pytest.mark.parametrize(
    "basis",
    [USER + SLOPE, USER + USER * SLOPE, CROSSED + USER * fp.BSpline(4, on="z"), CROSSED + fp.Polynomial(7, on="z")],
    ids=["one category", "slopes", "curves", "collinear"],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_elastic_net_equals_scikit_learn(basis, intercept, subproblems):
    model = fp.fit(basis, TABLE, TARGETS["normal"], penalty=fp.Lasso(2.0, 0.7), intercept=intercept)
    features = fp.design_matrix(model.basis, TABLE, intercept=False)
    peer = ElasticNet(2 / ROW_COUNT, l1_ratio=0.7, fit_intercept=intercept, tol=1e-13, max_iter=100_000)
    peer.fit(features, TARGETS["normal"])
    coef = model.coef[intercept:]
    assert_close(coef, peer.coef_, 1e-6)
    assert ((coef == 0) == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_by_term_keeps_or_drops_whole_categories(family, subproblems):
    table = TABLE.assign(noise=np.random.default_rng(1).integers(60, size=ROW_COUNT))
    basis = CROSSED + fp.Categorical(on="noise") + SLOPE
    lasso = fp.Lasso({"normal": 7.0, "bernoulli": 2.5}[family], by_term=True)
    model = fp.fit(basis, table, TARGETS[family], family=family, penalty=lasso)
    assert_optimal(model, table, TARGETS[family], [table.user.nunique(), 70, 60, 1])
    assert model.coef[-131:-61].all() and not model.coef[-61:-1].any()


def test_a_factorization_replaces_a_weak_preconditioner(monkeypatch, subproblems):
    monkeypatch.setattr(semismooth_newton, "_FACTORIZATION_PRODUCTS", 0)
    table, targets = draw_table("panel")
    assert_optimal(fp.fit(CROSSED + SLOPE, table, targets["normal"], penalty=fp.Lasso(0.1)), table, targets["normal"])
    assert subproblems[0].needs_factorization


def test_a_working_set_gives_way_once_it_has_many_levels(monkeypatch, subproblems):
    monkeypatch.setattr(proximal, "_MAX_FULL_HESSIAN_FEATURES", 1)
    sparse_model = fp.fit(CROSSED + SLOPE, TABLE, TARGETS["normal"], penalty=fp.Lasso(20.0))
    assert not subproblems
    for model in (sparse_model, fp.fit(CROSSED + SLOPE, TABLE, TARGETS["normal"], penalty=fp.Lasso(1.0))):
        assert_optimal(model, TABLE, TARGETS["normal"])


def test_lasso_on_a_dataset_equals_that_in_memory(tmp_path, subproblems):
    table = TABLE.assign(y=TARGETS["poisson"])
    for start in range(0, ROW_COUNT, 500):
        table[start : start + 500].to_parquet(tmp_path / f"{start}.parquet", index=False)
    options = {"family": "poisson", "penalty": fp.Lasso(1.0, 0.9)}
    model = fp.fit(CROSSED + SLOPE, ds.dataset(tmp_path), "y", **options)
    assert_close(model.coef, fp.fit(CROSSED + SLOPE, table, "y", **options).coef, 1e-7)


# Paths


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("l1_ratio", [0.9, 0.0])
def test_path_equals_the_path_on_dense_matrices(family, l1_ratio, monkeypatch, subproblems):
    """Many users have one row, so each training fold lacks some levels."""
    arguments = (CROSSED + SLOPE, TABLE, TARGETS[family])
    options = {"family": family, "l1_ratio": l1_ratio, "strengths": 5, "folds": 2}
    path = fp.path(*arguments, **options)
    monkeypatch.setattr(proximal, "_MIN_STRUCTURED_FEATURES", 1000)
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 1e12)
    expected = fp.path(*arguments, **options)
    assert_close(path.strengths, expected.strengths, 1e-8)
    best_index = expected.losses.sum(0).argmin()
    assert_close(path.coefs[: best_index + 2], expected.coefs[: best_index + 2], 1e-6)
    assert_close(path.losses[:, : best_index + 2], expected.losses[:, : best_index + 2], 1e-6)
    assert_close(path.best.coef, expected.best.coef, 1e-6)


# Shapes and the barrier


@pytest.mark.usefixtures("require_iterative_factorization")
@pytest.mark.parametrize(("family", "penalty"), [("normal", 0), ("normal", 1.0), ("bernoulli", 1.0)])
def test_shapes_equal_those_of_the_direct_form(family, penalty):
    basis = CROSSED + fp.BSpline(8, on="z", shape="increasing") + fp.BSpline(5, on="x", shape="convex")
    model, expected = (
        fp.fit(basis, TABLE, TARGETS[family], family=family, penalty=penalty, solver=solver)
        for solver in ("auto", "newton")
    )
    assert model.converged
    assert_close(model.linear_predictor(TABLE), expected.linear_predictor(TABLE), 1e-7)


@pytest.mark.usefixtures("require_iterative_factorization")
def test_a_smoothed_shape_is_close_to_that_of_the_direct_form():
    basis = CROSSED + fp.BSpline(8, on="z", shape="increasing")
    model, expected = (
        fp.fit(basis, TABLE, TARGETS["poisson"], family="poisson", penalty="auto", solver=solver)
        for solver in ("auto", "newton")
    )
    assert np.diff(model.effect("z")["effect"]).min() > -1e-12
    assert_close(model.linear_predictor(TABLE), expected.linear_predictor(TABLE), 1e-2)


@pytest.mark.parametrize("penalty", [10.0, fp.Lasso(10.0, 0.2)], ids=str)
def test_the_barrier_method_equals_that_of_the_direct_form(penalty, monkeypatch, caplog):
    def fit_identity_link():
        with pytest.warns(fp.BoundaryWarning):
            family = fp.Poisson(link="identity")
            return fp.fit(CROSSED + SLOPE, TABLE, TARGETS["poisson"], family=family, penalty=penalty)

    with caplog.at_level(logging.DEBUG, "fastphi"):
        model = fit_identity_link()
    assert ("semismooth" in caplog.text) == isinstance(penalty, fp.Lasso)
    assert model.converged and model.predict(TABLE).min() > 0
    monkeypatch.setattr(proximal, "_MIN_STRUCTURED_FEATURES", 1000)
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 1e12)
    assert_close(model.coef, fit_identity_link().coef, 1e-5)


# First-order solvers


@pytest.mark.usefixtures("require_iterative_factorization")
@pytest.mark.parametrize("solver", ["lbfgs", "gd", "sgd"])
def test_first_order_solvers_smooth_with_an_iterative_hessian(solver, monkeypatch):
    monkeypatch.setattr("fastphi.fitting.limits.can_store_direct_hessian", lambda basis, family: False)
    arguments = (CROSSED + SLOPE, TABLE, TARGETS["bernoulli"])
    model = fp.fit(*arguments, family="bernoulli", penalty="auto", solver=solver)
    expected = fp.fit(*arguments, family="bernoulli", penalty="auto")
    assert model.converged
    assert_close(model.coef, expected.coef, 1e-2)
    assert_close(model.stderr, expected.stderr, 1e-2)
