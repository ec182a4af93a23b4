"""Crossed categories give the same model on every source and through every interface."""

import pickle
from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from cases import assert_close
from distributed import Client, LocalCluster
from sklearn.base import clone

import fastphi as fp
from fastphi.sklearn import BasisClassifier, BasisRegressor
from fastphi.sources.levels import Levels
from fastphi.sources.shared_levels import PickledTask, SharedLevels

BASIS = fp.Linear(on="x") + fp.Categorical(on=["user", "item"], unseen="mean")
OPTIONS = {
    "fixed": {"penalty": 0.0},
    "random": {"penalty": "auto"},
    "poisson": {"family": "poisson", "penalty": 2.0},
}


def build_table(row_count=4500):
    """Return rows that are sorted by user, so that each chunk has other levels."""
    rng = np.random.default_rng(0)
    users = np.sort(rng.integers(200, size=row_count))
    items = rng.integers(80, size=row_count)
    x = rng.normal(size=row_count)
    eta = 1 + 0.3 * x + rng.normal(0, 0.4, 200)[users] + rng.normal(0, 0.3, 80)[items]
    names = [f"item {item}" for item in items]
    return pd.DataFrame({"x": x, "user": users * 10**12, "item": names, "y": rng.poisson(np.exp(eta))})


TABLE = build_table()
PARTS = [TABLE[start : start + 1500] for start in range(0, len(TABLE), 1500)]


def build_design_matrix():
    indicators = [pd.get_dummies(TABLE[name]).to_numpy(float) for name in ("user", "item")]
    return np.column_stack([np.ones(len(TABLE)), TABLE["x"], *indicators])


@pytest.fixture(autouse=True)
def use_iterative_hessian(monkeypatch):
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)
    monkeypatch.setattr("fastphi.sources.shared_levels._MIN_SHARED_LEVEL_COUNT", 50)


def assert_iterative(model):
    assert model._result.reparameterization.layout.crossed_indices


@cache
def fit_in_memory(case):
    return fp.fit(BASIS, TABLE, "y", **OPTIONS[case])


def assert_same_model(model, case):
    expected = fit_in_memory(case)
    assert_iterative(model)
    assert model.basis == expected.basis
    tolerance = 1e-4 if case == "random" else 1e-7  # the search for the variances stops earlier than a solver
    assert_close(model.coef, expected.coef, tolerance)
    assert_close(model.stderr, expected.stderr, 1e-3)


def write_dataset(directory):
    for index, part in enumerate(PARTS):
        pq.write_table(pa.Table.from_pandas(part.astype({"item": "category"})), directory / f"{index}.parquet")
    return ds.dataset(directory)


def build_dask_frame():
    return dd.from_pandas(TABLE, npartitions=len(PARTS))


SOURCES = {
    "polars": lambda _: pl.from_pandas(TABLE),
    "function": lambda _: PARTS.__iter__,
    "parquet": write_dataset,
    "dask": lambda _: build_dask_frame(),
}


def test_a_ridge_in_memory_matches_dense_algebra():
    matrix = build_design_matrix()
    penalties = np.diag([0.0] + [3.0] * (matrix.shape[1] - 1))
    model = fp.fit(BASIS, TABLE, "y", penalty=3.0)
    assert_iterative(model)
    assert_close(model.coef, np.linalg.solve(matrix.T @ matrix + penalties, matrix.T @ TABLE["y"]), 1e-7)


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_matches_memory(source, case, tmp_path):
    X = SOURCES[source](tmp_path)
    model = fp.fit(BASIS, X, "y", **OPTIONS[case])
    assert_same_model(model, case)
    assert_close(np.asarray(model.predict(X)), model.predict(TABLE), 1e-12)


def test_a_cluster_of_processes_matches_memory():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster, Client(cluster):
        frame = build_dask_frame()
        for case in OPTIONS:
            model = fp.fit(BASIS, frame, "y", **OPTIONS[case])
            assert_same_model(model, case)
        assert_close(model.predict(frame).compute(), model.predict(TABLE), 1e-12)


def test_a_dask_task_refers_to_the_shared_levels():
    levels = Levels(map(str, range(10_000)))
    shared = SharedLevels([levels])
    serialized = pickle.dumps(PickledTask(lambda: levels, shared))
    assert len(serialized) < 2000
    worker_levels = pickle.loads(pickle.dumps(shared))
    assert pickle.loads(pickle.dumps(pickle.loads(serialized)))(worker_levels) is worker_levels.items[0]


def test_a_level_that_changes_between_passes_is_refused():
    tables = iter([TABLE, TABLE])

    def iter_chunks():
        yield next(tables, TABLE.assign(user=np.roll(TABLE["user"], 1)))

    with pytest.raises(ValueError, match="the data changed between passes"):
        fp.fit(BASIS, iter_chunks, "y", **OPTIONS["poisson"])


@pytest.mark.parametrize("X", [TABLE, PARTS.__iter__], ids=["table", "function"])
def test_objective_and_operator_match_dense_algebra(X):
    matrix = build_design_matrix()
    w, v = np.random.default_rng(1).normal(0, 0.1, (2, matrix.shape[1]))
    mean = np.exp(matrix @ w)
    hessian = matrix.T @ (mean[:, None] * matrix)
    objective = fp.Objective(BASIS, X, "y", family="poisson")
    assert_close(objective.gradient(w), matrix.T @ (mean - TABLE["y"]), 1e-10)
    assert_close(objective.hessian(w), hessian, 1e-10)
    assert_close(objective.hessian_product(w, v), hessian @ v, 1e-10)
    operator = fp.operator(BASIS, X)
    assert_close(operator @ w, matrix @ w, 1e-12)
    assert_close(operator.T @ mean, matrix.T @ mean, 1e-12)
    assert not (fp.design_matrix(operator.basis, X, sparse=True) != scipy.sparse.csr_array(matrix)).nnz


@pytest.mark.parametrize("estimator_type", [BasisRegressor, BasisClassifier])
def test_estimators_match_fit(estimator_type):
    X = TABLE.drop(columns="y")
    is_classifier = estimator_type is BasisClassifier
    y = TABLE["y"] > 2 if is_classifier else TABLE["y"]
    estimator = pickle.loads(pickle.dumps(clone(estimator_type(BASIS, penalty="auto")).fit(X, y)))
    assert_iterative(estimator.model_)
    expected = fp.fit(BASIS, X, y, family="bernoulli" if is_classifier else "normal", penalty="auto")
    rows = X.assign(user=X["user"].where(X["x"] > 0, -1))
    predictions = estimator.predict_proba(rows)[:, 1] if is_classifier else estimator.predict(rows)
    assert_close(predictions, expected.predict(rows), 1e-8)


def test_the_columns_of_observed_combinations_share_their_importance():
    basis = fp.Linear(on="x") + fp.Categorical(on="user") * fp.Categorical(on="item")
    importances = BasisRegressor(basis, penalty=1.0).fit(TABLE.drop(columns="y"), TABLE["y"]).feature_importances_
    assert importances[1] == importances[2] > 0
    assert_close(importances.sum(), 1.0, 1e-12)
