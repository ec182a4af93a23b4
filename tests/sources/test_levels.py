"""Equal values are one level, and a column is the same column, in every table library, chunk and file."""

import datetime
import enum
import importlib.resources
import io
import subprocess
import sys
import time
import uuid

import dask
import dask.dataframe as dd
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

TARGETS = np.array([1.0, 5, 2, 6])
GROUP_MEANS = [1.5, 5.5, 1.5, 5.5]


class Color(str, enum.Enum):  # noqa: UP042 (unlike a StrEnum, it prints as "Color.RED")
    RED = "red"
    BLUE = "blue"


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


def fit_groups(table, **options):
    return fp.fit(fp.Categorical(on="g", unseen="mean", **options), table, TARGETS)


def build_sources(frame):
    """The rows of a pandas frame in each kind of source."""
    return [
        frame,
        pl.from_pandas(frame),
        lambda: [frame[:2], frame[2:]],
        ds.dataset(pa.table(frame)),
        dd.from_pandas(frame, 2),
    ]


NUMBERS = [100, 101]
TIMES = [datetime.datetime(2020, 1, 1, 3), datetime.datetime(2020, 1, 2, 3)]
TYPE_MISMATCHES = [
    (NUMBERS, ["100", "101"], "the text '100' .* the number 100"),
    (["100", "101"], NUMBERS, "the number 100 .* the text '100'"),
    (["007", "x"], [7, 8], "the number 7 .* the text '007'"),
    ([True, False], ["true", "false"], "the text 'true' .* the boolean True"),
    (["no", "yes"], [False, True], "the boolean False .* the text 'no'"),
    (TIMES, ["2020-01-01 03:00:00", "x"], "the text '2020-01-01 03:00:00' .* the date '2020-01-01T03:00'"),
    (["1/1/2020", "1/2/2020"], TIMES, "the date '2020-01-01T03:00' .* the text '1/1/2020'"),
]


@pytest.mark.parametrize("unseen", ["error", "mean", "pool"])
@pytest.mark.parametrize(("fitted", "given", "message"), TYPE_MISMATCHES)
def test_levels_of_another_type_are_refused(fitted, given, message, unseen):
    basis = fp.Categorical(on="g", unseen=unseen)
    model = fp.fit(basis, {"g": fitted * 2}, TARGETS, penalty=1e-6, missing="indicator")
    frame = pd.DataFrame({"g": given * 2})
    calls = [
        lambda: model.predict(frame),
        lambda: model.predict({"g": given[0]}),
        lambda: model.interval(frame),
        lambda: model.contributions(frame),
        lambda: model.effect("g", at=given),
        lambda: model.update(frame, TARGETS),
        lambda: fp.fit(model.basis, frame, TARGETS),
        lambda: fp.design_matrix(model.basis, frame),
        lambda: fp.reference.design_matrix(model.basis, frame),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"X column 'g' holds {message}"):
            call()


def test_levels_of_another_type_are_refused_in_every_source():
    model = fit_groups({"g": NUMBERS * 2})
    for source in build_sources(pd.DataFrame({"g": ["100", "101"] * 2})):
        with pytest.raises(ValueError, match=r"'g' holds the text '100' at row 0.* the number 100"):
            np.asarray(model.predict(source))


@pytest.mark.parametrize(
    ("fitted", "given", "expected"),
    [
        (NUMBERS, [102, 100.0, None], [3.5, 1.5, 3.5]),
        (NUMBERS, [100, "other"], [1.5, 3.5]),
        (NUMBERS, [None], [3.5]),
        (["1", "a"], ["01", "1.0", "1"], [3.5, 3.5, 1.5]),
        ([1, "a"], [2, "b", "a"], [3.5, 3.5, 5.5]),
        ([False, True], [0, 1], [1.5, 5.5]),
    ],
)
def test_new_levels_are_still_unseen(fitted, given, expected):
    model = fp.fit(fp.Categorical(on="g", unseen="mean"), {"g": fitted * 2}, TARGETS, missing="indicator")
    assert model.predict({"g": given}) == pytest.approx(expected)


def test_a_column_of_mixed_types_is_checked_level_by_level():
    with pytest.raises(ValueError, match=r"the text '1' at row 1, .* the number 1;"):
        fit_groups({"g": [1, "a"] * 2}).predict({"g": ["a", "1"]})


def test_the_level_of_a_dropped_row_is_not_checked():
    basis = fp.Categorical(on="g", levels=NUMBERS)
    model = fp.fit(basis, {"g": [*NUMBERS, *NUMBERS, "100"]}, [*TARGETS, 9], sample_weight=[1, 1, 1, 1, 0])
    assert model.predict({"g": NUMBERS}) == pytest.approx([1.5, 5.5])


CSV = "g,x,y\n" + "".join(f"{'other' if row == 99 else row % 20},{row % 7},{row % 20}\n" for row in range(100))


def read_csv_chunks(**options):
    return pd.read_csv(io.StringIO(CSV), chunksize=50, **options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("X column 'g'", lambda X: fp.fit(fp.Categorical(on="g"), X, "y")),
        ("X column 'g'", lambda X: fp.fit(fp.Categorical(on="g"), X, "y", missing="indicator")),
        ("X column 'g'", lambda X: fp.Categorical(on="g").bind(X)),
        ("y", lambda X: fp.fit(fp.Linear(on="x"), X, "g", family="multinomial")),
        ("folds", lambda X: fp.path(fp.Linear(on="x"), X, "y", folds="g")),
    ],
)
def test_chunks_that_disagree_on_a_type_are_refused(name, call):
    with dask.config.set({"dataframe.convert-string": False}):
        partitions = dd.from_map(lambda chunk: chunk.astype({"g": object}), list(read_csv_chunks()))
        for source in (read_csv_chunks, pd.concat(read_csv_chunks()), partitions):
            with pytest.raises(ValueError, match=f"{name} holds both the number 0 and the text '0'.*dtype="):
                call(source)


def test_chunks_of_one_type_give_each_level_once():
    assert fp.Categorical(on="g").bind(lambda: read_csv_chunks(dtype={"g": str})).size == 21


UUIDS = [uuid.UUID(int=1), uuid.UUID(int=2**127 + 200)]
PERIODS = pd.PeriodIndex(["2020-01", "2020-02"] * 2, freq="M")
COLUMNS = {
    "period": PERIODS,
    "interval": pd.IntervalIndex.from_tuples([(0, 1), (1, 2)] * 2),
    "uuid": UUIDS * 2,
    "bytes": [b"a", b"\xff"] * 2,
    "time": [datetime.time(1), datetime.time(2, 0, 0, 7)] * 2,
    "text": ["a", "b"] * 2,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_frame_and_its_parquet_file_have_the_same_levels(name, tmp_path):
    frame, path = pd.DataFrame({"g": COLUMNS[name]}), tmp_path / "rows.parquet"
    frame.to_parquet(path)
    tables = [
        frame,
        {"g": list(COLUMNS[name])},
        pq.read_table(path),
        ds.dataset(path),
        pd.read_parquet(path, dtype_backend="pyarrow"),
        pl.read_parquet(path),
        pa.table(pl.read_parquet(path)),
        pa.table(frame.astype("category")),
    ]
    for fitted_table in tables:
        model = fit_groups(fitted_table)
        for table in tables:
            assert model.predict(table) == pytest.approx(GROUP_MEANS)
    with_null = frame.reindex([0, 1, 9])
    for table in (with_null, pa.table(with_null), pl.from_pandas(with_null)):
        np.testing.assert_allclose(fit_groups(frame).predict(table, missing="nan"), [1.5, 5.5, np.nan])


def test_periods_in_a_process_that_has_not_registered_their_arrow_type(tmp_path):
    pd.DataFrame({"g": PERIODS}).to_parquet(tmp_path / "rows.parquet")
    script = """
import polars, pyarrow.dataset, pyarrow.parquet, fastphi
tables = [read("rows.parquet") for read in (pyarrow.dataset.dataset, pyarrow.parquet.read_table, polars.read_parquet)]
for table in tables:
    print(*fastphi.Categorical().bind(table).levels)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["2020-01 2020-02"] * 3


def test_periods_in_arrow_are_ordinals_where_numbers_are_required():
    assert fp.design_matrix(fp.Linear(), pa.table({"g": pa.array(PERIODS)}))[:2, 1].tolist() == [600, 601]


def test_auto_takes_periods_as_levels_in_every_library():
    frame = pd.DataFrame({"g": pd.period_range("2020-01", periods=12, freq="M").repeat(5)})
    assert fp.Auto().bind(pa.table(frame)) == fp.Auto().bind(pl.from_pandas(frame)) == fp.Auto().bind(frame)


@pytest.mark.parametrize("members", [list(Color), list(Size)])
def test_the_level_of_an_enum_member_is_its_value(members):
    values = [member.value for member in members]
    model = fit_groups({"g": members * 2}, reference=members[0])
    assert model.basis == fit_groups({"g": values * 2}, reference=values[0]).basis
    assert model.predict({"g": values}) == pytest.approx([1.5, 5.5])


@pytest.mark.parametrize(
    ("stored_levels", "column"),
    [
        (["Color.RED", "Color.BLUE"], list(Color) * 2),
        ([600, 601], pa.array(PERIODS)),
        ([600, 601], PERIODS),
        (["\0" * 15 + "\1", "\0" * 15 + "\2"], pa.array([uuid.UUID(int=k).bytes for k in (1, 2, 1, 2)], pa.uuid())),
    ],
)
def test_levels_as_earlier_releases_stored_them_still_match(stored_levels, column):
    model = fit_groups({"g": stored_levels * 2})
    assert model.predict({"g": column}) == pytest.approx(GROUP_MEANS)
    assert model.update({"g": column}, TARGETS + 2).predict({"g": column}) == pytest.approx(np.add(GROUP_MEANS, 1))
    classifier = fp.fit(fp.Linear(), TARGETS, np.array(stored_levels * 2), family="multinomial", penalty=1.0)
    expected = classifier.residuals(TARGETS, np.array(stored_levels * 2))
    assert classifier.residuals(TARGETS, column) == pytest.approx(expected)


def test_a_basis_that_lists_both_spellings_keeps_them_apart():
    rows = {"g": [1, "1"] * 2}
    assert fit_groups(rows, levels=[1, "1"]).update(rows, TARGETS).predict(rows) == pytest.approx(GROUP_MEANS)


TEXTS = ["b", "a", None, "b"]


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (pa.array(TEXTS, pa.string_view()), ("a", "b")),
        (pa.DictionaryArray.from_arrays([0, 1, 2, 0], pa.array(TEXTS[:3], pa.string_view())), ("a", "b")),
        (pa.table(pl.DataFrame({"g": TEXTS}, {"g": pl.Categorical}))["g"], ("a", "b")),
        (pa.table(pl.DataFrame({"g": TEXTS}, {"g": pl.Enum(["b", "a"])}))["g"], ("b", "a")),
        (pa.chunked_array([pa.array(part).dictionary_encode() for part in (TEXTS[:2], TEXTS[2:])]), ("a", "b")),
        (pa.array([b"\xff", b"a", None, b"\xff"], pa.binary_view()), ("0xff", "a")),
        (pa.array([2, 1, None, 2], pa.time64("ns")), (1e-9, 2e-9)),
        (pa.array(pd.Series(pd.cut([3, 15, np.nan, 3], [2, 10, 20]))), ("(2, 10]", "(10, 20]")),
    ],
)
def test_arrow_types(column, levels):
    table = pa.table({"g": column})
    for source in (table, ds.dataset(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        model = fp.fit(fp.Categorical(), source, [1, 5, 9, 3], missing="drop")
        assert model.basis.levels == levels
        np.testing.assert_allclose(model.predict(source, missing="nan"), [2, 5, np.nan, 2])
        assert model.predict(table[:0]).shape == (0,)
    if not pa.types.is_time(column.type):  # `effect` returns `at` in NumPy, whose times of day have no nanoseconds
        assert np.diff(model.effect("g", at=table[:2])["effect"]) == pytest.approx([3])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([(0, 1, 0), (1, 2, 3)], pa.month_day_nano_interval()),
        pa.array([[1], [2]]),
        pa.RunEndEncodedArray.from_arrays([1, 2], pa.array([[1], [2]], pa.list_view(pa.int8()))),
    ],
)
@pytest.mark.parametrize("basis", [fp.Linear(), fp.Categorical()], ids=repr)
def test_an_unsupported_arrow_type_names_its_column(column, basis):
    with pytest.raises(TypeError, match="X column 'g'"):
        fp.fit(basis, pa.table({"g": column}), [1, 2])


@pytest.fixture
def frame():
    """y = a + 10·b, with an index that is not a range."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((12, 2)), rng.permutation(12), ["a", "b"])
    return frame.assign(y=frame.a + 10 * frame.b)


@pytest.mark.parametrize("writer", ["pandas", "named index", "MultiIndex", "dask", "partitioned"])
def test_a_stored_index_is_not_a_feature(frame, writer, tmp_path):
    path = tmp_path / "rows"
    if writer == "dask":
        dd.from_pandas(frame, 2).to_parquet(path)
    elif writer == "partitioned":  # the partition column comes after the index
        frame = frame.assign(y=frame.a + 10 * (frame.index % 2), b=frame.index % 2)
        frame.to_parquet(path, partition_cols=["b"])
    else:
        index = frame.index.rename("id") if writer == "named index" else frame.index
        frame.set_index([index, index * 2] if writer == "MultiIndex" else index).to_parquet(path)
    dataset = ds.dataset(path, partitioning="hive")
    # polars does not keep the metadata that marks a named index.
    tables = [dataset, dataset.to_table(), *([] if writer == "named index" else [pl.read_parquet(path)])]
    for table in tables:
        model = fp.fit(fp.Linear(), table, "y")
        assert model.names == ["intercept", "a", "b"]
        assert model.coef == pytest.approx([0, 1, 10])
        assert fp.fit(fp.Linear(on=-1), table, "a").columns == ("b" if writer == "partitioned" else "y",)


def test_a_stored_index_can_be_named_and_takes_no_position(frame, tmp_path):
    frame[["a", "b"]].to_parquet(tmp_path / "rows")
    dataset, target_table = ds.dataset(tmp_path / "rows"), pa.table(frame[["y"]])
    assert fp.design_matrix(fp.Linear(on="__index_level_0__"), dataset)[:, 1].tolist() == frame.index.tolist()
    assert fp.fit(fp.Linear(), dataset, target_table).coef.shape == (3, 1)
    model = fp.fit(fp.Linear(on=1), frame[["a", "b"]].to_numpy(), frame.b)
    for table in (dataset, dataset.to_table()):
        assert model.predict(table) == pytest.approx(frame.b.to_numpy())


@pytest.mark.parametrize("chunks", [None, {"row": 5, "column": 1}], ids=["in memory", "chunked"])
def test_xarray_columns_match_by_name_and_rows_must_align(frame, chunks):
    X, y = xr.DataArray(frame[["a", "b"]], dims=["row", "column"]), xr.DataArray(frame.y, dims="row")
    if chunks:
        X, y = X.chunk(chunks), y.chunk(4)
    model, swapped = fp.fit(fp.Linear(), X, y), X.sel(column=["b", "a"])
    assert model.names == ["intercept", "a", "b"]
    assert_close(np.asarray(model.predict(swapped)), frame.y, 1e-12)
    assert_close(np.asarray(fp.design_matrix(model.basis, swapped))[:, 1:], frame[["a", "b"]].to_numpy(), 1e-15)
    assert_close(model.predict(lambda: [swapped[:6], swapped[6:]]), frame.y, 1e-12)
    assert model.update(swapped, y).coef == pytest.approx([0, 1, 10])
    for arguments in ((X.sortby("row"), y), (X.sortby("row"), frame.y), (frame[["a", "b"]], y.sortby("row"))):
        with pytest.raises(ValueError, match="index labels of X in another order"):
            fp.fit(fp.Linear(), *arguments)
    with pytest.raises(ValueError, match="index labels of X in another order"):
        model.predict(X, offset=y.sortby("row"))


def test_a_column_with_an_empty_name(frame, tmp_path):
    frame = frame.rename(columns={"a": ""})
    frame.to_parquet(tmp_path / "rows")
    for source in (*build_sources(frame), ds.dataset(tmp_path / "rows")):
        fp.fit(fp.Linear(), source, "y").save(tmp_path / "model")
        model = fp.load(tmp_path / "model")
        assert model.columns == ("", "b")
        assert model.predict(frame.iloc[:, ::-1]) == pytest.approx(frame.y.to_numpy())
        assert np.sort(np.asarray(model.predict(source))) == pytest.approx(np.sort(frame.y))
    assert np.diff(model.effect("", at=[0, 1])["effect"]) == pytest.approx([1])
    assert model.predict(frame.iloc[0]) == pytest.approx([frame.y.iloc[0]])
    assert fp.fit(fp.Linear(), frame, "").coef == pytest.approx([0, -10, 1])
    assert fp.fit(fp.Linear(), frame, "y", offset="").coef == pytest.approx([0, 10])


def test_a_column_named_none_among_named_columns(frame, tmp_path):
    frame.columns = pd.Index([None, "b", "y"], dtype=object)
    fp.fit(fp.Linear(), frame, "y").save(tmp_path / "model")
    assert fp.load(tmp_path / "model").predict(frame.iloc[:, ::-1]) == pytest.approx(frame.y.to_numpy())


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the local zone cannot be set on this platform")
@pytest.mark.parametrize("variable", ["Europe/Paris", ":{link}"])
def test_times_in_the_local_zone(variable, tmp_path):
    (tmp_path / "localtime").symlink_to(importlib.resources.files("tzdata") / "zoneinfo/Europe/Paris")
    times = pd.date_range("2021-01-01", periods=300, freq="29h", tz="Europe/Paris")
    basis = fp.Fourier(1, datetime.timedelta(days=1))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", variable.format(link=tmp_path / "localtime"))
            time.tzset()
            local_times = times.tz_convert(dateutil.tz.tzlocal())
            bases = [basis.bind({"t": column}) for column in (local_times, list(local_times.to_pydatetime()))]
    finally:
        time.tzset()
    assert bases == [basis.bind({"t": times})] * 2
    cosines = fp.design_matrix(bases[0], {"t": times}, intercept=False)[:, 1]
    assert_close(cosines, np.cos(2 * np.pi * times.hour.to_numpy() / 24), 1e-10)
