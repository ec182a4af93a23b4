"""Row alignment, column matching, nulls, units and file options: correct results, or an error with the cause."""

import collections
import datetime
import decimal

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import xarray as xr
from cases import assert_close

import fastphi as fp
from fastphi.sklearn import BasisRegressor
from fastphi.sources import datasets

LINEAR = fp.Linear()
DAY = datetime.timedelta(days=1)


@pytest.fixture
def table():
    x = np.random.default_rng(0).random(60)
    return pd.DataFrame({"x": x, "y": x, "w": 1 + x})


@pytest.mark.parametrize(
    "call",
    [
        lambda table, shuffled: fp.fit(LINEAR, shuffled[["x"]], table.y),
        lambda table, shuffled: fp.fit(LINEAR, shuffled.x, shuffled.y, sample_weight=table.w),
        lambda table, shuffled: fp.fit(LINEAR, shuffled[["x", "y"]], "y", offset=table.w),
        lambda table, shuffled: fp.fit(LINEAR, shuffled.x.to_numpy(), shuffled.y, sample_weight=table.w),
        lambda table, shuffled: fp.fit(LINEAR, {"x": shuffled.x, "y": table.y}, "y"),
        lambda table, shuffled: fp.fit(LINEAR, lambda: [(shuffled[["x"]], table.y)]),
        lambda table, shuffled: fp.fit(LINEAR, lambda: [shuffled[["x"]][:30], shuffled[["x"]][30:]], table.y),
        lambda table, shuffled: fp.fit(LINEAR, shuffled.x.to_xarray(), table.y.to_xarray()),
        lambda table, shuffled: fp.fit(LINEAR, table[["x"]], table.y, offset=table.w).predict(shuffled, offset=table.w),
        lambda table, shuffled: fp.Objective(LINEAR, shuffled[["x"]], table.y),
        lambda table, shuffled: BasisRegressor().fit(shuffled[["x"]], table.y),
    ],
)
def test_the_same_labels_in_another_order_are_refused(table, call):
    with pytest.raises(ValueError, match=r"index labels .* another order.*\.loc"):
        call(table, table.sort_values("x"))


def test_unrelated_indexes_match_by_position(table):
    part = table[table.x > 0.3]
    chunks = [part[["x"]][:20].reset_index(drop=True), part[["x"]][20:].reset_index(drop=True)]
    for X in (part[["x"]], lambda: chunks):
        assert fp.fit(LINEAR, X, part.y.reset_index(drop=True)).coef == pytest.approx([0, 1])


@pytest.mark.parametrize(
    "names", [[1, 2], [1, 0], [0, 1], ["x", 5], ["x", 1], pd.MultiIndex.from_tuples([("a", "p"), ("a", "q")])], ids=str
)
def test_columns_that_are_not_named_by_text(names):
    X = pd.DataFrame(np.random.default_rng(0).random((9, 2)), columns=names)
    y = X.to_numpy() @ [1, 10]
    model = fp.fit(LINEAR, X, y)
    assert_close(model.predict(X), y, 1e-13)
    if list(names) == [0, 1]:
        with pytest.raises(ValueError, match="ambiguous"):
            model.predict(X.iloc[:, ::-1])
    else:
        assert_close(model.predict(X.iloc[:, ::-1]), y, 1e-13)
        assert_close(model.predict(X.iloc[3]), y[3:4], 1e-13)


def test_a_number_as_a_name_or_a_position():
    X = pd.DataFrame({1: [0.0, 1, 2], 2: [5.0, 3, 4]})
    with pytest.raises(ValueError, match=r"ambiguous.*on='1'"):
        fp.fit(fp.Linear(on=1), X, X[1])
    assert fp.fit(fp.Linear(on="1"), X, X[1]).predict(X[[2, 1]]) == pytest.approx([0, 1, 2])
    assert fp.fit(fp.Linear(on=2), X, X[2]).predict(X[[2, 1]]) == pytest.approx([5, 3, 4])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, 1.0, 2]).dictionary_encode(),
        pa.array([None, 1.0, 2]).dictionary_encode(null_encoding="encode"),
        pd.Series(
            pa.array([None, 1.0, 2]).dictionary_encode(), dtype=pd.ArrowDtype(pa.dictionary(pa.int32(), pa.float64()))
        ),
        pd.Series([None, 1, 2], dtype="category"),
        pd.Series([np.nan, 1, 2], dtype="Sparse[float]"),
        pl.Series([None, 1, 2], dtype=pl.Int128),
        pl.Series([None, 1, 2], dtype=pl.Decimal(10, 2)),
        np.ma.array([7, 1, 2], mask=[1, 0, 0]),
    ],
)
@pytest.mark.parametrize("basis", [LINEAR, fp.Categorical()], ids=repr)
def test_nulls_are_missing(column, basis):
    model = fp.fit(basis, {"x": column}, [9, 1, 2], missing="drop")
    np.testing.assert_allclose(model.predict({"x": column}, missing="nan"), [np.nan, 1, 2])
    assert model.predict({"x": [2]}) == pytest.approx([2])


@pytest.mark.parametrize("null", [np.nan, None, pd.NA])
def test_numpy_strings_with_nulls(null):
    column = np.array([null, "a", "b"], np.dtypes.StringDType(na_object=null))
    assert fp.fit(fp.Categorical(), column, [9, 1, 2], missing="drop").basis.levels == ("a", "b")
    with pytest.raises(ValueError, match=r"missing value .* row 0"):
        fp.fit(fp.Categorical(), column, [9, 1, 2])


LARGE_INTEGERS = [2**62, 2**62 + 1, None]
INSTANTS = np.array([10**18, 10**18 + 1, "NaT"], "datetime64[ns]")


@pytest.mark.parametrize(
    "column",
    [
        [decimal.Decimal(10**18), decimal.Decimal(10**18 + 1), None],
        [decimal.Decimal("0.1000000000000000000001"), decimal.Decimal("0.1000000000000000000002"), None],
        [*LARGE_INTEGERS[:2], np.nan],
        pd.array(LARGE_INTEGERS, "Int64"),
        pd.Series(LARGE_INTEGERS, dtype="Int64"),
        pl.Series(LARGE_INTEGERS),
        pl.Series([2**100, 2**100 + 1, None], dtype=pl.Int128),
        pa.array(LARGE_INTEGERS),
        pd.Series(INSTANTS),
        pl.Series(INSTANTS),
    ],
)
def test_close_levels_stay_distinct(column):
    model = fp.fit(fp.Categorical(), {"g": column}, [1, 2, 9], missing="drop")
    np.testing.assert_allclose(model.predict({"g": column}, missing="nan"), [1, 2, np.nan])


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime(["2020-01-01", "2020-01-02 03:00", None], format="ISO8601").as_unit("ms"),
        pd.to_datetime(["2020-01-01", "2020-01-02", None]).as_unit("ns").tz_localize("Asia/Tokyo"),
        pd.to_timedelta(["1s", "1500ms", None]),
        [decimal.Decimal("1.5"), decimal.Decimal("2.0"), None],
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), None],
        [datetime.time(1), datetime.time(2, 30), None],
        [True, False, None],
    ],
)
def test_levels_are_the_same_in_every_library(values):
    frame = pd.DataFrame({"g": values})
    forms = frame, pl.from_pandas(frame), pa.Table.from_pandas(frame), frame.astype(object), frame.astype("category")
    (levels,) = {fp.fit(fp.Categorical(), form, [1, 2, 9], missing="drop").basis.levels for form in forms}
    assert len(levels) == 2


@pytest.mark.parametrize("values", [[], [None, None]])
def test_text_columns_without_values(values):
    model = fp.fit(fp.Categorical(), {"g": ["a", "b"]}, [1, 2])
    for table in (pl.DataFrame({"g": values}, {"g": pl.String}), pa.table({"g": pa.array(values, pa.string())})):
        np.testing.assert_array_equal(model.predict(table, missing="nan"), [np.nan] * len(values))


@pytest.mark.parametrize("kind", ["datetime64[ns]", "timedelta64[ns]"])
def test_times_are_not_taken_for_numbers(kind):
    frame = pd.DataFrame({"t": (1.7e18 + 1e14 * np.arange(5)).astype("int64").astype(kind)})
    model = fp.fit(LINEAR, frame, np.arange(5))
    for call in (model.predict, lambda X: fp.design_matrix(model.basis, X), lambda X: model.update(X, np.arange(5))):
        with pytest.raises(ValueError, match=r"'t' holds numbers, but it held (dates|durations)"):
            call(frame.astype("int64"))
    assert model.predict(np.array([1.7e9 + 1e5])) == pytest.approx([1])


def test_dates_replace_numbers_only_if_those_were_seconds():
    frame = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=5, unit="ns")})
    assert fp.fit(LINEAR, frame.astype("int64") / 1e9, range(5)).predict(frame) == pytest.approx(range(5))
    with pytest.raises(ValueError, match="'t' holds dates"):
        fp.fit(LINEAR, frame.astype("int64"), range(5)).predict(frame)
    with pytest.raises(ValueError, match=r"'t' in chunk 1 holds numbers|dates in one chunk"):
        fp.fit(LINEAR, lambda: [(frame, range(5)), (frame.astype("int64"), range(5))])


@pytest.mark.parametrize("second", [[[4.0, 5], [1.0, 2]], [[2.0, 1], [4.0, 5]], [[1.0, 2], [4.0, 6]]])
def test_an_operator_refuses_rows_that_change_or_move(second):
    chunks = [[1.0, 2], [4.0, 5]]
    operator = fp.operator(LINEAR, lambda: map(np.array, chunks))
    chunks[:] = [[1.0], [2.0, 4, 5]]
    assert (operator @ [0, 1]).tolist() == [1, 2, 4, 5]
    chunks[:] = second
    for call in (lambda: operator @ [0, 1], lambda: operator.T @ np.ones(4)):
        with pytest.raises(ValueError, match="changed between passes"):
            call()


def test_a_file_that_is_rewritten_is_refused(table, tmp_path):
    table.to_parquet(tmp_path / "rows.parquet")
    objective = fp.Objective(LINEAR, ds.dataset(tmp_path), "y")
    objective.value(np.zeros(3))
    table.assign(y=table.y[::-1].to_numpy()).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match="changed between passes"):
        objective.value(np.zeros(3))


@pytest.fixture(params=["small groups", "large groups"])
def long_table(request, monkeypatch):
    if request.param == "large groups":
        monkeypatch.setattr(datasets, "_CHUNK_VALUE_COUNT", 1)
    x = np.random.default_rng(0).random(20_000)
    return pa.table({"x": x, "y": 3 * x})


def test_a_dataset_of_buffers(long_table):
    sink = pa.BufferOutputStream()
    file_format = ds.ParquetFileFormat()
    pq.write_table(long_table, sink)
    dataset = ds.FileSystemDataset([file_format.make_fragment(sink.getvalue())], long_table.schema, file_format)
    assert fp.fit(LINEAR, dataset, "y").coef == pytest.approx([0, 3])


@pytest.mark.parametrize("scan_options", [{}, {"thrift_string_size_limit": 10**6}], ids=str)
def test_page_checksums_are_verified_on_request(long_table, scan_options, tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(long_table, path, write_page_checksum=True, compression="none", use_dictionary=False)
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    dataset = ds.dataset(path, format=ds.ParquetFileFormat(page_checksum_verification=True, **scan_options))
    for source in (dataset, dataset.filter(ds.field("x") > 0.1)):
        with pytest.raises(OSError, match="checksum"):
            fp.fit(LINEAR, source, "y")


def test_dictionary_partitions_and_old_timestamps(long_table, tmp_path):
    days = np.datetime64("1500-01-01", "ms") + np.arange(len(long_table)).astype("timedelta64[D]")
    for kind in "ab":
        (tmp_path / f"kind={kind}").mkdir()
        part = long_table.append_column("day", pa.array(days))
        pq.write_table(part, tmp_path / f"kind={kind}" / "rows.parquet", use_deprecated_int96_timestamps=True)
    dataset = ds.dataset(
        tmp_path,
        format=ds.ParquetFileFormat(coerce_int96_timestamp_unit="ms"),
        partitioning=ds.HivePartitioning.discover(infer_dictionary=True),
    )
    basis = (fp.Linear(on="day") + fp.Categorical(on="kind")).bind(dataset)
    np.testing.assert_array_equal(fp.design_matrix(basis, dataset), fp.design_matrix(basis, dataset.to_table()))


def test_one_row_in_any_form():
    frame = pd.DataFrame({"a": [0.0, 1, 2, 4], "g": list("uvuv"), "y": [1.0, 5, 3, 8]})
    model = fp.fit(fp.Linear(on="a") + fp.Categorical(on="g"), frame, "y")
    row = {"g": "v", "a": 1}
    named_row = collections.namedtuple("Row", row)(**row)
    for form in (
        row,
        [row],
        (row,),
        frame.iloc[1],
        named_row,
        [named_row],
        frame.to_records()[1],
        xr.Dataset({"a": ("n", [1]), "g": ("n", ["v"])}),
    ):
        assert model.predict(form) == pytest.approx([5])
        assert fp.design_matrix(model.basis, form).tolist() == [[1, 1, 0, 1]]
    curve = fp.fit(LINEAR, xr.DataArray([0.0, 1, 2]), xr.DataArray([1.0, 3, 5]))
    for form in (0.5, np.float32(0.5), np.array(0.5), xr.DataArray([0.5]), xr.DataArray(0.5)):
        assert curve.predict(form) == pytest.approx([2])


@pytest.mark.parametrize("zone", ["Europe/Paris", dateutil.tz.gettz("America/Sao_Paulo"), "+05:30"], ids=str)
@pytest.mark.parametrize("basis", [fp.Fourier(3, DAY), fp.BSpline(24, 1, period=DAY)], ids=repr)
def test_periodic_terms_follow_local_time(basis, zone, tmp_path):
    frame = pd.DataFrame({"t": pd.date_range("2017-01-01", periods=8760, freq="h", tz=zone)})
    y = np.cos(2 * np.pi * frame.t.dt.hour.to_numpy() / 8)
    fp.fit(basis, frame, y).save(tmp_path / "model")
    model = fp.load(tmp_path / "model")
    tokyo = frame.assign(t=frame.t.dt.tz_convert("Asia/Tokyo"))
    seconds = np.array([moment.timestamp() for moment in frame.t])
    for new_rows in (frame, tokyo, pl.from_pandas(tokyo), seconds, frame.astype(object)):
        assert_close(model.predict(new_rows), y, 1e-11)
    assert fp.jit.predict_row(model.pack(), seconds[5000:5001]) == pytest.approx(y[5000], abs=1e-11)
    assert_close(fp.design_matrix(basis, frame), fp.reference.design_matrix(model.basis, tokyo), 1e-11)
    assert fp.fit(basis, pa.Table.from_pandas(frame), y).basis == model.basis != basis.bind(tokyo)


@pytest.mark.parametrize("basis", [fp.BSpline(12), fp.Gaussian(12), fp.Radial(12), fp.Tanh(6)], ids=repr)
def test_update_refuses_rows_that_the_basis_does_not_cover(basis):
    x = np.linspace(0, 10, 1000)
    for first in (200, 800):
        with pytest.raises(ValueError, match=r"column 0 run from .* to 10.*bind"):
            fp.fit(basis, x[:first], np.sin(x[:first]), penalty=1e-6).update(x[first:], np.sin(x[first:]))
    model = fp.fit(basis, x[:980], np.sin(x[:980]), penalty=1e-6).update(x[980:], np.sin(x[980:]))
    assert np.std(model.predict(x) - np.sin(x)) < 0.15


def test_a_model_is_read_only():
    model = fp.fit(LINEAR, [0, 1, 2], [0, 1, 3])
    for name in ("coef", "basis", "converged", "stderr"):
        with pytest.raises(AttributeError, match="read-only"):
            setattr(model, name, np.zeros(2))
    with pytest.raises(ValueError, match="read-only"):
        model.coef[0] = 0
