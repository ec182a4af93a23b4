"""pandas, polars and pyarrow tables."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from cases import assert_close

import fastphi as fp

LIBRARIES = {
    "pandas": lambda table: table,
    "pandas on arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
}
parametrize_libraries = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
BASIS = (
    fp.BSpline(5, on="time")
    + fp.Fourier(1, datetime.timedelta(days=1), on="time") * fp.Categorical(on="kind")
    + fp.Linear(on=["flag", "count"])
    + fp.Categorical(on="shop")
)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-03-20", periods=400, freq="61min", tz="UTC"),
            "kind": pd.Categorical(rng.choice(["b", "a"], 400), categories=["never", "b", "a"]),
            "flag": pd.array(rng.random(400) < 0.5, "boolean"),
            "count": pd.array(rng.integers(9, size=400), "Int32"),
            "shop": rng.choice(["x", "y", "z"], 400),
            "unused": [[1, 2], None] * 200,
            "y": rng.normal(size=400),
            "weight": rng.integers(1, 4, 400),
            "exposure": rng.random(400),
        }
    )


def to_numpy_columns(table):
    columns = {name: np.array(table[name].tolist()) for name in ("kind", "flag", "count", "shop")}
    return columns | {"time": np.array([moment.timestamp() for moment in table.time])}


@parametrize_libraries
def test_tables_equal_plain_arrays(table, convert):
    model = fp.fit(BASIS, convert(table), "y", sample_weight="weight", offset="exposure")
    expected = fp.fit(BASIS, to_numpy_columns(table), table.y, sample_weight=table.weight, offset=table.exposure)
    assert model.basis == expected.basis
    assert_close(model.coef, expected.coef, 1e-13)
    new_rows = table.iloc[::-1, ::-1].drop(columns=["y", "weight"]).assign(time=table.time.dt.tz_convert("Asia/Tokyo"))
    assert_close(
        model.predict(convert(new_rows))[::-1], expected.predict(to_numpy_columns(table), table.exposure), 1e-13
    )
    updated = fp.fit(
        model.basis, convert(table[:300]), "y", sample_weight="weight", offset="exposure", penalty=1e-9
    ).update(convert(table[300:]))
    assert_close(updated.predict(table), model.predict(table), 1e-6)


@parametrize_libraries
def test_missing_values(table, convert):
    incomplete = table.copy()
    for row, name in enumerate(["time", "kind", "flag", "count", "shop", "y"], 3):
        incomplete.loc[row, name] = None
    with pytest.raises(ValueError, match=r"'time' has a missing value .* at row 3.*drop"):
        fp.fit(BASIS, convert(incomplete), "y")
    model = fp.fit(BASIS, convert(incomplete), "y", missing="drop")
    assert_close(model.coef, fp.fit(BASIS, table.drop(range(3, 9)), "y").coef, 1e-12)
    with pytest.raises(ValueError, match='missing="nan"'):
        model.predict(convert(incomplete))
    predictions = model.predict(convert(incomplete), missing="nan")
    assert np.flatnonzero(np.isnan(predictions)).tolist() == [3, 4, 5, 6, 7]
    assert_close(predictions[8:], model.predict(table)[8:], 1e-14)


@parametrize_libraries
def test_a_basis_without_columns_leaves_out_the_named_ones(table, convert):
    model = fp.fit(fp.Linear(), convert(table[["y", "count", "weight", "exposure"]]), "y", sample_weight="weight")
    assert model.names == ["intercept", "count", "exposure"] and model.columns == ("count", "exposure")
    assert_close(model.predict(table[["count", "exposure"]].to_numpy(float)), model.predict(table), 1e-15)


@pytest.mark.parametrize("table_type", [pd.DataFrame, pl.DataFrame, pa.table])
def test_dates_durations_and_decimals(table_type):
    days = [datetime.date(1970, 1, d) for d in (2, 3)]
    columns = {
        "day": days,
        "wait": [datetime.timedelta(minutes=m) for m in (1, 2)],
        "price": [decimal.Decimal("1.5")] * 2,
    }
    assert fp.design_matrix(fp.Linear(), table_type(columns)).tolist() == [[1, 86400, 60, 1.5], [1, 172800, 120, 1.5]]


def test_text_needs_categorical(table):
    with pytest.raises(TypeError, match=r"'shop' holds .* use Categorical"):
        fp.fit(fp.Linear(on="shop"), table, "y")
