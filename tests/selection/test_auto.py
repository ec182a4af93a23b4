"""`Auto`, from a raw table to a model."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest
from cases import assert_close
from families.family_cases import SPECIAL_FAMILIES, draw_data

import fastphi as fp
from benchmarks.reports import automatic
from fastphi.sklearn import BasisClassifier, BasisRegressor


def make_raw_table(row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "rownames": np.arange(row_count),
            "code": [f"u{k}" for k in rng.permutation(row_count)],
            "same": 1.5,
            "nothing": np.nan,
            "income": np.exp(rng.normal(size=row_count)),
            "age": rng.uniform(18, 90, row_count),
            "rooms": rng.integers(1, 4, row_count),
            "owner": rng.random(row_count) < 0.3,
            "town": rng.choice([*"abcdef", None], row_count),
            "shop": pd.Categorical(rng.integers(10, size=row_count)),
        }
    )
    truth = np.tanh(np.log(table.income)) + (table.town == "a") + table.owner * np.sin(table.age / 10)
    table.loc[rng.random(row_count) < 0.1, "income"] = np.nan
    truth[table.income.isna()] = 2 + (table.town == "a") + table.owner * np.sin(table.age / 10)
    return table.assign(y=truth + rng.normal(0, 0.3, row_count)), truth.to_numpy()


@pytest.fixture(scope="module")
def model():
    return fp.fit(fp.Auto(), make_raw_table()[0], "y")


def test_each_kind_of_column_gets_its_term(model):
    categories = [f"Categorical({name})" for name in ("owner", "town", "shop")]
    assert model.terms[:9] == [
        "BSpline(rownames)",
        "BSpline(income)",
        "BSpline(age)",
        "BSpline(rooms)",
        *categories,
        "Missing(income)",
        "Categorical(owner) * BSpline(age)",
    ]
    for note in ("identifiers: code.", "constant: same.", "empty: nothing."):
        assert f"Left out as {note}" in model.summary()
    table, truth = make_raw_table(seed=1)
    assert model.penalty == "auto" and np.std(model.predict(table) - truth) < 0.07
    assert len(model.plot(table).axes) >= len(model.terms)


def test_prediction_accepts_missing_unseen_and_out_of_range_values(model, tmp_path):
    rows = make_raw_table(4)[0].assign(age=[90, 500, np.nan, 30], town=["a", "a", "new", None], rooms=[1, 1, 7, np.nan])
    rows.loc[1, ["income", "owner", "shop"]] = rows.loc[0, ["income", "owner", "shop"]]
    model.save(tmp_path / "model")
    loaded = fp.load(tmp_path / "model")
    assert np.isfinite(loaded.interval(rows)).all() and loaded.summary() == model.summary()
    assert loaded.predict(rows)[0] == pytest.approx(model.predict(rows)[1])  # constant extrapolation


def test_every_source_and_every_run_gives_the_same_model(model, tmp_path):
    table = make_raw_table()[0]
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=1000)

    def read_chunks():
        return (table[start : start + 700] for start in range(0, len(table), 700))

    for source in (table, read_chunks, dd.from_pandas(table, 3)):
        assert_close(fp.fit(fp.Auto(), source, "y").predict(table), model.predict(table), 1e-6)
    # These sources cannot declare a numeric column to be categorical.
    for source in (pl.from_pandas(table.drop(columns="shop")), ds.dataset(tmp_path)):
        assert_close(fp.fit(fp.Auto(), source, "y").predict(table), model.predict(table), 0.05)


def list_products(model):
    return [term for term in model.terms if "*" in term]


def test_pairs_may_be_counted_or_named_and_other_terms_added():
    table = make_raw_table()[0]
    for pair_count in (0, 1):
        assert len(list_products(fp.fit(fp.Auto(pairs=pair_count), table, "y"))) == pair_count
    named = fp.fit(fp.Auto(["age", "income", "town"], pairs=[("income", "age")]), table, "y")
    assert list_products(named) == ["BSpline(age) * BSpline(income)", "BSpline(age) * Missing(income)"]
    assert named.columns == ("income", "age", "town")
    mixed = fp.fit(
        fp.BSpline(8, shape="increasing", on="age") + fp.Auto(), dd.from_pandas(table, 2), "y", sample_weight="rooms"
    )
    assert sum("age" in term or "rooms" in term for term in mixed.terms) == 1
    assert np.diff(mixed.effect("age")["effect"]).min() > -1e-12
    bound = fp.Auto().bind(table.drop(columns="y"))
    assert_close(fp.design_matrix(bound, table), fp.reference.design_matrix(bound, table), 1e-12)
    assert not any("*" in name for name in bound.names)


def test_noise_is_shrunk_and_a_triple_is_selected():
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (4000, 8)), rng.normal(size=4000)
    assert np.std(fp.fit(fp.Auto(), X, noise).predict(X)) < 0.06
    truth = 3 * X[:, 0] * X[:, 1] * (1 + 2 * X[:, 2])
    model = fp.fit(fp.Auto(), X, truth + noise)
    assert "BSpline(x0) * BSpline(x1) * BSpline(x2)" in model.terms and np.std(model.predict(X) - truth) < 0.2


@pytest.mark.parametrize(
    ("step", "count", "periods"), [("h", 2000, [1, 7]), ("D", 1500, [7, 365]), ("MS", 120, [7, 365])]
)
def test_times_get_the_cycles_that_their_range_supports(step, count, periods):
    time = pd.date_range("2020-01-01", periods=count, freq=step, tz="Europe/Paris")
    truth = (
        np.sin(time.hour / 24 * 2 * np.pi) + (time.day_of_week == 6) + np.cos(time.day_of_year / 58.1) * (step != "h")
    )
    model = fp.fit(fp.Auto(), pd.DataFrame({"time": time}), truth + np.random.default_rng(0).normal(0, 0.2, count))
    assert sorted({int(atom.period / 86_400) for atom in model.basis.list_atoms() if atom.period}) == periods
    assert np.std(model.predict(pd.DataFrame({"time": time})) - truth) < 0.12


@pytest.mark.parametrize("family", SPECIAL_FAMILIES, ids=repr)
def test_every_family(family):
    X, y = draw_data(family, 1500)
    model = fp.fit(fp.Auto(), X, y, family=family, offset=None if family.has_class_target else 0.01 * X[:, 2])
    assert model.converged and model.terms[:3] == ["BSpline(x0)", "BSpline(x1)", "BSpline(x2)"]
    assert np.ptp(model.effect(0)["effect"]) > 0.03


def test_many_rows_are_searched_on_a_sample_and_rare_levels_keep_separate_effects():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.random(200_000), "b": rng.random(200_000), "g": rng.zipf(1.7, 200_000).clip(0, 900)})
    eta = np.sin(4 * table.a) * table.b * 3 + rng.normal(size=901)[table.g] - 1
    table["g"] = "g" + table.g.astype(str)
    model = fp.fit(fp.Auto(), table, rng.logistic(size=len(eta)) < eta, family="bernoulli")
    assert model.converged and np.std(model.linear_predictor(table) - eta) < 0.15


def test_a_wide_table_and_pooled_levels():
    rng = np.random.default_rng(0)
    # With over 250 columns, each gets the smallest spline and one component for screening.
    table = pd.DataFrame(rng.normal(size=(1000, 260))).add_prefix("x")
    table["name"] = [f"n{k}" for k in rng.zipf(1.3, 1000)]
    truth = np.sin(table.x3) + table.x1 * table.x2 + (table["name"] == "n1")
    model = fp.fit(fp.Auto(), table, truth + rng.normal(0, 0.3, 1000))
    assert "name=(other)" in model.names and np.std(model.predict(table) - truth) < 0.3
    assert_close(model.predict(table), fp.reference.design_matrix(model.basis, table) @ model.coef, 1e-10)


@pytest.mark.parametrize("texts", [["1,234.50", "17", "n/a", *map(str, range(30))], ["2024-01-31", "2024-02-01 10:00"]])
def test_text_that_encodes_numbers_or_dates_is_refused(texts):
    with pytest.raises(ValueError, match="'price' is text"):
        fp.fit(fp.Auto(), {"price": texts * 5}, range(5 * len(texts)))


def test_the_estimators_take_raw_tables():
    table = make_raw_table(1000)[0]
    y = table.pop("y")
    labels = pd.cut(y, 3, labels=["low", "middle", "high"])
    assert BasisRegressor(fp.Auto()).fit(table, y).score(table, y) > 0.85
    assert BasisClassifier(fp.Auto()).fit(table.to_numpy(), labels).score(table.to_numpy(), labels) > 0.8


@pytest.mark.parametrize(("name", "lightgbm_loss"), [("concrete", 4.808), ("credit", 0.4488), ("churn", 0.1499)])
def test_real_tables_are_predicted_better_than_by_lightgbm(name, lightgbm_loss):
    assert automatic.measure_fit(automatic.fit_auto, name)[0] < 0.97 * lightgbm_loss
