"""Dask collections, on a real cluster of processes."""

import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from cases import CASES, assert_close, generate_data
from distributed import Client, LocalCluster
from test_large_data import BASIS, build_sorted_table, split_table

import fastphi as fp
from fastphi.objective.data_objective import DataObjective


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "processes": True,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize(
    "options",
    [{}, {"family": "bernoulli"}, {"family": "poisson", "penalty": "auto"}, {"solver": "lbfgs"}, {"solver": "gd"}],
    ids=str,
)
def test_frames(options):
    table = build_sorted_table(3000, options.get("family", "normal"))
    frame = dd.from_map(lambda part: part, split_table(table), meta=table[:0])
    model = fp.fit(BASIS, frame, "y", **options)
    local = fp.fit(BASIS, table, "y", **options)
    assert model.basis == local.basis
    assert_close(model.predict(frame).compute(), local.predict(table), 1e-7)


@pytest.mark.parametrize("case", CASES)
def test_arrays(case):
    X, y = generate_data(2000)
    lazy_X, lazy_y = da.from_array(X, ((900, 0, 1100), (2, 3))), da.from_array(y, 700)
    basis = CASES[case] if case != "custom" else fp.Custom(lambda x: np.sin(x), on=0)
    model = fp.fit(basis, lazy_X, lazy_y, penalty=1.0)
    assert_close(model.coef, fp.fit(model.basis, X, y, penalty=1.0).coef, 1e-9)
    assert_close(fp.design_matrix(model.basis, lazy_X).compute(), fp.design_matrix(model.basis, X), 1e-15)


@pytest.mark.parametrize("sorted_rows", [False, True])
def test_persisted_rows_take_one_hessian(sorted_rows, client, monkeypatch):
    X, y = generate_data(300_000, "bernoulli")
    order = np.argsort(X[:, 0 if sorted_rows else 2])
    basis = fp.Gaussian(40, on=[0, 1])
    expected = fp.fit(basis, X, y, family="bernoulli")
    compute_quadratic_models = DataObjective.compute_quadratic_models
    row_counts = []

    def record_row_count(objective, *arguments, **options):
        row_counts.append(objective.source.get_summary().row_count)
        return compute_quadratic_models(objective, *arguments, **options)

    def persist_array(values):
        blocks = [da.from_delayed(client.scatter(block), block.shape, float) for block in np.split(values, 3)]
        return da.concatenate(blocks).persist()

    monkeypatch.setattr(DataObjective, "compute_quadratic_models", record_row_count)
    model = fp.fit(basis, persist_array(X[order]), persist_array(y[order]), family="bernoulli")
    assert row_counts.count(len(X)) == 1
    assert_close(model.linear_predictor(X), expected.linear_predictor(X), 1e-8)
    assert_close(model.stderr, expected.stderr, 1e-6)


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_a_large_fit_starts_from_a_sample_that_stays_on_the_workers(solver):
    X, y = generate_data(120_000, "bernoulli")
    order = np.argsort(X[:, 0])
    basis = fp.Gaussian(40, on=[0, 1]) + fp.Categorical(on=3)
    model = fp.fit(
        basis, da.from_array(X[order], ((70_000, 1, 49_999), 5)), y[order], family="bernoulli", solver=solver
    )
    expected = fp.fit(basis, X, y, family="bernoulli")
    assert_close(model.linear_predictor(X), expected.linear_predictor(X), 1e-8 if solver == "auto" else 1e-4)


def test_results_for_each_row_are_lazy():
    X, y = generate_data(500)
    model = fp.fit(CASES["bspline"], X, y)
    lazy = da.from_array(X, (200, 5))
    assert_close(model.interval(lazy)[1].compute(), model.interval(X)[1], 1e-14)
    assert_close(model.derivative(lazy).compute(), model.derivative(X), 1e-14)
    predictions = model.predict(lazy / 0)
    with pytest.raises(ValueError, match="row 0 of partition"):
        predictions.compute()


def test_sgd_is_refused():
    with pytest.raises(ValueError, match="lbfgs"):
        fp.fit(fp.Linear(), da.ones(10), da.ones(10), solver="sgd")


def test_a_worker_exits_during_a_fit(client, tmp_path):
    X, y = generate_data(4000, "bernoulli")
    trigger_file, exit_marker = tmp_path / "armed", tmp_path / "fired"

    def exit_once(block):
        if block.size and block[0, 0] == X[1000, 0] and trigger_file.exists():
            trigger_file.rename(exit_marker)
            os._exit(1)
        return block

    lazy = da.from_array(X, (500, 5)).map_blocks(exit_once, dtype=float)
    model = fp.fit(
        CASES["bspline"], lazy, y, family="bernoulli", callback=lambda _: exit_marker.exists() or trigger_file.touch()
    )
    assert exit_marker.exists()
    np.testing.assert_array_equal(model.coef, fp.fit(CASES["bspline"], lazy, y, family="bernoulli").coef)
