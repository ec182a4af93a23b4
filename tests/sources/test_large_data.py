"""Sources that are not in memory, and models with many features."""

import _thread
import signal
import threading
import time
from functools import partial

import numba
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from cases import CASES, assert_close, generate_data

import fastphi as fp
from fastphi.fitting.progress import Progress
from fastphi.kernels.runtime import launch
from fastphi.sources import datasets

BASIS = fp.BSpline(8, on="a") + fp.Polynomial(3, on="b") + fp.Categorical(on="kind")


def build_sorted_table(row_count, family):
    """Ranges differ by chunk, and the last level is only at the end."""
    X, y = generate_data(row_count, family)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "kind": X[:, 3].astype(int).astype(str), "y": y}).sort_values("b")
    table.iloc[-40:, 2] = "last"
    return table


def split_table(table):
    return [table[:0], table[:700], table[700:701], table[701:701], table[701:]]


@pytest.mark.parametrize("family", ["normal", "bernoulli", "gamma"])
@pytest.mark.parametrize(
    "options", [{}, {"penalty": "auto"}, {"solver": "lbfgs"}, {"solver": "gd"}, {"solver": "sgd"}], ids=str
)
@pytest.mark.parametrize("kind", ["function", "parquet"])
def test_streams_equal_memory(kind, family, options, tmp_path):
    table = build_sorted_table(3000, family)
    for number, part in enumerate(split_table(table)):
        pq.write_table(
            pa.Table.from_pandas(part, pa.Schema.from_pandas(table)), tmp_path / f"{number}.parquet", row_group_size=900
        )
    source = ds.dataset(tmp_path) if kind == "parquet" else lambda: iter(split_table(table))
    model = fp.fit(BASIS, source, "y", family=family, **options)
    exact = fp.fit(BASIS, table, "y", family=family, penalty=options.get("penalty", 0))
    assert model.basis == exact.basis
    assert_close(model.predict(source), exact.predict(table), 1e-2 if "solver" in options else 1e-7)
    streamed, in_memory = (fp.Objective(BASIS, X, "y", family=family) for X in (source, table))
    assert_close(streamed.gradient(exact.coef / 2), in_memory.gradient(exact.coef / 2), 1e-12)


def test_partitioned_and_filtered_datasets(tmp_path):
    table = build_sorted_table(3000, "normal")
    table.to_parquet(tmp_path, partition_cols="kind")
    dataset = ds.dataset(tmp_path, partitioning="hive")
    for source, expected_table in ((dataset, table), (dataset.filter(ds.field("a") > 0), table[table.a > 0])):
        assert_close(fp.fit(BASIS, source, "y").coef, fp.fit(BASIS, expected_table, "y").coef, 1e-9)


@pytest.mark.parametrize("missing_count", [0, 5])
def test_files_give_the_same_bits_on_any_number_of_threads(missing_count, tmp_path):
    table = build_sorted_table(6000, "poisson")
    models = []
    table.iloc[4000 : 4000 + missing_count, 0] = np.nan
    for start in range(0, 6000, 500):
        table[start : start + 500].to_parquet(tmp_path / f"{start}.parquet")
    fit = partial(fp.fit, fp.BSpline(8, on=["a", "b"]), y="y", family="poisson", missing="drop")
    for thread_count in (1, numba.config.NUMBA_NUM_THREADS):
        numba.set_num_threads(thread_count)
        models.append(fit(ds.dataset(tmp_path)))
    np.testing.assert_array_equal(models[0].coef, models[1].coef)
    assert_close(models[0].coef, fit(table).coef, 1e-8)


@pytest.mark.parametrize("group_size", [300, 5000, 30_000])
def test_row_groups_of_any_size_are_read_in_chunks(group_size, tmp_path, monkeypatch):
    table = build_sorted_table(40_000, "normal")
    sizes = []
    convert_table = datasets._convert_numeric_table
    table["kind"] = np.where(table.a > -1, "common", "rare")
    table.to_parquet(tmp_path, partition_cols="kind", row_group_size=group_size, min_rows_per_group=group_size)
    monkeypatch.setattr(datasets, "_CHUNK_VALUE_COUNT", 1)
    monkeypatch.setattr(
        datasets, "_convert_numeric_table", lambda part: sizes.append(part.num_rows) or convert_table(part)
    )
    dataset = ds.dataset(tmp_path, partitioning="hive")
    model = fp.fit(BASIS, dataset, "y")
    assert max(sizes) <= 8192 and np.median(sizes) > 3000
    assert_close(model.coef, fp.fit(BASIS, table, "y").coef, 1e-9)
    assert_close(model.predict(dataset), model.predict(dataset.to_table()), 1e-13)


@pytest.mark.parametrize("kind", ["one row group", "filtered", "ipc"])
def test_a_slow_pass_does_not_let_arrow_read_far_ahead(kind, tmp_path, monkeypatch):
    table = pa.table({"a": np.linspace(0, 1, 4_000_000)})
    allocated_bytes = []
    convert_table = datasets._convert_numeric_table
    group_size = len(table) if kind == "one row group" else 100_000
    file_format = "ipc" if kind == "ipc" else "parquet"
    ds.write_dataset(table, tmp_path, format=file_format, min_rows_per_group=group_size, max_rows_per_group=group_size)
    dataset = ds.dataset(tmp_path, format=file_format)
    initial_bytes = pa.total_allocated_bytes()

    def convert_slowly(part):
        time.sleep(0.01)
        allocated_bytes.append(pa.total_allocated_bytes() - initial_bytes)
        return convert_table(part)

    monkeypatch.setattr(datasets, "_CHUNK_VALUE_COUNT", 100_000)
    monkeypatch.setattr(datasets, "_convert_numeric_table", convert_slowly)
    bound = fp.Chebyshev(2).bind(dataset.filter(ds.field("a") >= 0) if kind == "filtered" else dataset)
    assert bound.domain.tolist() == [0, 1] and max(allocated_bytes) < table.nbytes / 2


def test_an_error_on_another_thread_reaches_the_caller_and_frees_the_threads(tmp_path):
    for k in range(10):
        pd.DataFrame({"a": 100 * k + np.arange(100.0), "y": 1.0}).to_parquet(tmp_path / f"{k}.parquet")
    with pytest.raises(ValueError, match=r"row 51 of .*7\.parquet, outside the knots"):
        fp.fit(fp.BSpline(4, knots=[0, 750], extrapolate="error"), ds.dataset(tmp_path), "y")
    assert not launch._thread_limiter.lock.locked()


def test_memmap(tmp_path):
    X, y = generate_data(900_000, "bernoulli")
    X.astype(">f8").tofile(tmp_path / "X")
    memmap = np.memmap(tmp_path / "X", ">f8", "r", shape=X.shape)
    basis = fp.Gaussian(9, on=0) + fp.Categorical(on=3)
    model = fp.fit(basis, memmap, y, family="bernoulli")
    assert_close(model.predict(memmap), fp.fit(basis, X, y, family="bernoulli").predict(X), 1e-8)
    assert_close(fp.operator(basis, memmap).T @ y, y @ fp.design_matrix(model.basis, memmap), 1e-11)


@pytest.mark.parametrize(
    ("basis", "pass_count"), [(fp.Polynomial(3, on=[0, 1]), 1), (CASES["fourier"], 1), (CASES["bspline"], 2)]
)
@pytest.mark.parametrize("penalty", [0, 1, "auto"])
def test_least_squares_takes_one_pass_and_one_to_bind(basis, pass_count, penalty):
    X, y = generate_data(5000)
    calls = []

    def iter_chunks():
        calls.append(None)
        return zip(np.split(X, 5), np.split(y, 5), strict=True)

    fp.fit(basis, iter_chunks, penalty=penalty)
    assert len(calls) == pass_count


def test_chunks_that_change_are_refused():
    rng = np.random.default_rng(0)
    one_shot_iterator = iter([generate_data(50)])
    for chunks in (lambda: [(rng.random(50), rng.random(50))], lambda: one_shot_iterator):
        with pytest.raises(ValueError, match="changed between passes"):
            fp.fit(fp.Gaussian(3, on=0), chunks)


def test_errors_name_the_chunk_and_the_row(tmp_path):
    table = build_sorted_table(1000, "normal")
    table.iloc[705, 0] = np.nan
    with pytest.raises(ValueError, match=r"'a' has a missing value .* at row 4 of chunk 4"):
        fp.fit(BASIS, lambda: split_table(table), "y")
    table.to_parquet(tmp_path / "days.parquet", row_group_size=100)
    with pytest.raises(ValueError, match=r"row 705 of .*days\.parquet"):
        fp.fit(BASIS, ds.dataset(tmp_path), "y")


def test_progress_is_silent_by_default(capsys):
    X, y = generate_data(500)
    fp.fit(CASES["gaussian"], X, y)
    assert capsys.readouterr() == ("", "")
    fp.fit(CASES["gaussian"], X, y, progress=True)
    assert "fastphi" in capsys.readouterr().err


def test_progress_counts_the_rows_of_small_chunks_once_a_pass(monkeypatch):
    X, y = generate_data(500)
    counts = []
    monkeypatch.setattr(Progress, "advance", lambda _, row_count: counts.append(row_count))
    fp.fit(fp.Polynomial(2, on=0), lambda: zip(np.split(X, 50), np.split(y, 50), strict=True))
    assert sum(counts) == 500


def test_ctrl_c_stops_a_fit_that_would_take_hours():
    x = np.broadcast_to(np.linspace(0, 1, 2000), (10**8, 2000))[:, 7]
    basis = fp.Gaussian(np.linspace(0, 1, 40)) * fp.Gaussian(np.linspace(0, 1, 40))
    timer = threading.Timer(1, _thread.interrupt_main)
    # A shell's background job ignores the signal.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            fp.fit(basis, x, x)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert fp.fit(fp.Linear(), [0, 1], [1, 3]).coef == pytest.approx([1, 2])


@pytest.mark.parametrize(
    "options", [{}, {"penalty": 2.0}, {"penalty": "auto"}, {"family": "poisson"}, {"solver": "lbfgs"}], ids=str
)
def test_many_levels_equal_the_dense_solution(options, monkeypatch):
    X, y = generate_data(15_000, "poisson")
    X[:, 4] = np.arange(15_000) % 600
    basis = fp.Categorical(on=4) + fp.BSpline(7, on=0) + fp.Polynomial(2, on=1)
    y = y + X[:, 4] % 3
    model = fp.fit(basis, X, y, **options)
    monkeypatch.setattr("fastphi.engine.grouping.MANY_LEVELS", 1000)
    dense = fp.fit(basis, X, y, **options)
    for name in ("coef", "stderr", "edf"):
        assert_close(getattr(model, name), getattr(dense, name), 1e-6)
    assert_close(model.interval(X[:99])[0], dense.interval(X[:99])[0], 1e-6)


def test_ten_thousand_levels_and_thousands_of_features():
    rng = np.random.default_rng(0)
    level = np.arange(50_000) % 10_000
    y = rng.normal(size=50_000)
    assert_close(fp.fit(fp.Categorical(), level, y).predict(level[:10_000]), y.reshape(5, -1).mean(0), 1e-12)
    X = rng.random((30_000, 2))
    basis = fp.BSpline(50, on=0) * fp.BSpline(50, on=1)
    y = np.sin(9 * X[:, 0] * X[:, 1])
    exact, model = (fp.fit(basis, X, y, penalty=0.01, solver=solver) for solver in ("auto", "lbfgs"))
    assert model.history[-1] == pytest.approx(exact.history[-1], rel=1e-7)
    with pytest.raises(ValueError, match="require the Hessian"):
        model.interval(X)
