"""One table apply_steps every library and source, after ordinary steps: the same fit, or a refusal."""

import datetime

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from cases import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import fastphi as fp

BASIS = (
    fp.Polynomial(2, on="a")
    + fp.Categorical(on="kind")
    + fp.Linear(on=["count", "rent"])
    + fp.Fourier(1, datetime.timedelta(days=1), on="time")
)
SHOPS = pd.DataFrame({"shop": range(20), "rent": np.random.default_rng(1).random(20)})
SELECTED_COLUMNS = ["y", "time", "count", "kind", "a", "shop", "weight"]


def build_table():
    rng = np.random.default_rng(0)
    n = 800
    table = pd.DataFrame(
        {
            "a": rng.normal(size=n),
            "kind": rng.choice(["u", "v", "w"], n),
            "count": pd.array(rng.integers(9, size=n), "Int64"),
            "time": pd.date_range("2024-03-20", periods=n, freq="67min", tz="Europe/Paris"),
            "shop": rng.integers(20, size=n),
            "weight": rng.integers(1, 4, n),
            **{f"unused{k}": rng.random(n) for k in range(9)},
        },
        index=rng.permutation(n),
    )
    table["y"] = 3 * table.a + (table.kind == "v") + np.cos(table.time.dt.hour / 4) + rng.normal(size=n)
    is_missing = pd.DataFrame(rng.random((n, 4)) < 0.03, table.index, table.columns[:4])
    return table.mask(is_missing.reindex(columns=table.columns, fill_value=False))


# Each step has one function for each library, at these indices. Dask uses that of pandas.
PANDAS, POLARS, ARROW = range(3)
STEPS = {
    "filter": (
        lambda table: table[table.shop > 3],
        lambda table: table.filter(pl.col("shop") > 3),
        lambda table: table.filter(ds.field("shop") > 3),
    ),
    "sort": (
        lambda table: table.sort_values("shop"),
        lambda table: table.sort("shop"),
        lambda table: table.sort_by("shop"),
    ),
    "select": (
        lambda table: table[SELECTED_COLUMNS],
        lambda table: table.select(SELECTED_COLUMNS),
        lambda table: table.select(SELECTED_COLUMNS),
    ),
}


def apply_steps(table, steps, library):
    for step in steps:
        table = STEPS[step][library](table)
    if library == PANDAS:
        shops = SHOPS if isinstance(table, pd.DataFrame) else dd.from_pandas(SHOPS, 3)
        return table.merge(shops, on="shop")
    return table.join(pl.from_pandas(SHOPS), on="shop") if library == POLARS else table.join(pa.table(SHOPS), "shop")


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rows")
    table = build_table()
    for k in range(8):
        table[100 * k : 100 * k + 100].to_parquet(directory / f"{k}.parquet")
    return directory


SOURCES = {
    "pandas": lambda steps, _: apply_steps(build_table(), steps, PANDAS).sample(frac=1, random_state=0),
    "pandas on arrow": lambda steps, _: apply_steps(
        build_table().convert_dtypes(dtype_backend="pyarrow"), steps, PANDAS
    ),
    "dict": lambda steps, _: dict(apply_steps(build_table(), steps, PANDAS)),
    "records": lambda steps, _: apply_steps(build_table(), steps, PANDAS).to_dict("records"),
    "chunks": lambda steps, _: lambda: (part for _, part in apply_steps(build_table(), steps, PANDAS).groupby("shop")),
    "polars": lambda steps, _: apply_steps(pl.from_pandas(build_table()), steps, POLARS),
    "pyarrow": lambda steps, _: apply_steps(pa.table(build_table()), steps, ARROW),
    "dataset": lambda steps, directory: ds.dataset(apply_steps(ds.dataset(directory).to_table(), steps, ARROW)),
    "dask": lambda steps, _: apply_steps(dd.from_pandas(build_table(), 5, sort=False), steps, PANDAS),
    "dask on parquet": lambda steps, directory: apply_steps(dd.read_parquet(directory), steps, PANDAS),
}


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(steps=st.lists(st.sampled_from(list(STEPS)), unique=True))
def test_every_source_gives_the_same_fit(source, steps, parquet_directory):
    X = SOURCES[source](steps, parquet_directory)
    clean = apply_steps(build_table(), steps, PANDAS).dropna()
    expected = fp.fit(BASIS, clean, "y", sample_weight="weight").coef
    with pytest.raises(ValueError, match="missing value"):
        fp.fit(BASIS, X, "y")
    assert_close(fp.fit(BASIS, X, "y", sample_weight="weight", missing="drop").coef, expected, 1e-10)
    if source not in ("records", "chunks", "dataset"):
        assert_close(fp.fit(BASIS, X, X["y"], sample_weight=X["weight"], missing="drop").coef, expected, 1e-10)


DASK_STEPS = {
    "set_index": lambda frame: frame.set_index("shop"),
    "shuffle": lambda frame: frame.shuffle("shop"),
    "sort_values": lambda frame: frame.sort_values("shop"),
    "merge": lambda frame: frame.merge(dd.from_pandas(SHOPS, 4), on="shop", broadcast=False),
    "filter": lambda frame: frame[frame.shop > 3],
    "astype": lambda frame: frame.astype({"a": "float64", "weight": "float32"}),
}


@pytest.mark.parametrize("step", DASK_STEPS)
def test_dask_keeps_rows_together(step, parquet_directory):
    frame = dd.read_parquet(parquet_directory).dropna(subset="a")
    frame = DASK_STEPS[step](frame.assign(y=3 * frame.a))
    for X, y in ((frame[["a"]], frame.y), (frame.map_partitions(lambda part: part), frame.y), (frame, "y")):
        model = fp.fit(fp.Linear(on="a"), X, y)
        assert model.coef == pytest.approx([0, 3])
    predicted = model.predict(frame)
    assert abs(predicted - frame.y).max().compute() < 1e-12
    both = frame.assign(predicted=predicted)[["y", "predicted"]].compute()
    assert_close(both.predicted, both.y, 1e-12)
    for lazy in (predicted, model.interval(frame)[0]):
        values, computed = dask.compute(lazy, frame)
        assert_close(
            (values - computed.y).to_numpy() + computed.y, computed.y, 1e-6
        )  # by their index, where it differs


def test_arrays_from_two_runs_of_a_shuffle_are_refused(parquet_directory):
    frame = dd.read_parquet(parquet_directory).dropna().shuffle("shop")
    for lengths in (None, True):
        with pytest.raises(ValueError, match="different runs of a Dask shuffle"):
            fp.fit(fp.Linear(), frame[["a"]].to_dask_array(lengths), frame.y.to_dask_array(lengths))


@pytest.mark.parametrize("change", [lambda part: part[:-1], lambda part: part.assign(y=part.y + 1)])
def test_a_dask_file_that_changes_is_refused(change, tmp_path):
    table = build_table().dropna()
    table.to_pickle(tmp_path / "rows")
    frame = dd.from_map(pd.read_pickle, [tmp_path / "rows"], meta=table[:0])
    objective = fp.Objective(fp.Linear(on="a"), frame, "y")
    objective.value([0, 1])
    change(table).to_pickle(tmp_path / "rows")
    with pytest.raises(ValueError, match="changed between passes"):
        objective.value([0, 1])
