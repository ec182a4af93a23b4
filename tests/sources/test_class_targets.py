"""Class labels and offsets with a column for each class, as they reach the passes from every kind of source."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from cases import assert_close
from scipy.special import softmax

import fastphi as fp
from fastphi.bases.model_binding import bind_model
from fastphi.sources import local, open_source
from fastphi.sources.chunk import CLASS_KEY, concatenate_chunks
from fastphi.sources.folds import FoldAssignment, select_fold
from fastphi.sources.reader import RawBatch

CLASSES = ["a", "b", "c"]
OFFSET_NAMES = ["offset_a", "offset_b", "offset_c"]
BASIS = fp.Linear(on="x")
SOURCES = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "function": lambda table: lambda: [table[:7], table[7:40], table[40:]],
    "dataset": lambda table: ds.dataset(pa.table(table).to_batches(30)),
    "dask": lambda table: dd.from_pandas(table, 3),
}
parametrize_sources = pytest.mark.parametrize("convert", SOURCES.values(), ids=SOURCES)


@pytest.fixture
def table():
    """The first chunks lack the first class, so their own codes differ from those of the whole data."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(90, 4)), columns=["x", *OFFSET_NAMES])
    return table.assign(y=["c"] * 7 + list(rng.choice(CLASSES, 83)), weight=rng.integers(1, 4, 90))


def bind_source(X, y, sample_weight=None, offset=None, family=None, missing=None, basis=BASIS):
    source = open_source(RawBatch(X, y, sample_weight, offset))
    bind_model(basis, family or fp.Multinomial(), source, missing, keep_sample=True)
    return source


def read_all_rows(source):
    return concatenate_chunks(source.reduce(lambda chunk: [chunk], list.__add__, is_io_bound=False))


def assert_rows_match(chunk, table):
    """x identifies the row of `table` that each row of `chunk` came from."""
    expected = table.set_index("x").loc[chunk.numeric_columns["x"]]
    assert [CLASSES[int(code)] for code in chunk.targets[0]] == expected.y.tolist()
    np.testing.assert_array_equal(chunk.offset, expected[OFFSET_NAMES])


@parametrize_sources
@pytest.mark.parametrize("classes", [None, CLASSES], ids=["learned", "given"])
def test_codes_and_offsets_follow_their_rows(table, convert, classes):
    source = bind_source(convert(table), "y", "weight", OFFSET_NAMES, fp.Multinomial(classes))
    summary = source.get_summary()
    assert summary.class_weights == table.groupby("y").weight.sum().to_dict()
    assert_close(summary.offset_total, table.weight.to_numpy() @ table[OFFSET_NAMES].to_numpy(), 1e-13)
    assert source.get_first_chunk().targets[0].dtype == source.get_sample().targets[0].dtype == np.int32
    fold = select_fold(source, FoldAssignment(source, 3, 0), 1, is_validation=True)
    for chunk in (source.get_sample(), *map(read_all_rows, (source, fold, source.draw_subsample()))):
        assert_rows_match(chunk, table)
    assert (read_all_rows(source).row_count, read_all_rows(fold).row_count) == (90, 30)


@pytest.mark.parametrize("kind", ["memory", "slices", "dask"])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, pl.from_pandas, pa.table, dict, da.asarray])
def test_an_offset_matrix_in_any_container(table, kind, convert, monkeypatch):
    X = table[["x"]].to_numpy()
    if kind == "slices":
        monkeypatch.setattr(local, "_SLICE_VALUE_COUNT", 20)
        monkeypatch.setattr(local, "_MIN_SLICE_ROW_COUNT", 20)
        X = np.ma.array(X)
    X = da.from_array(X, 40) if kind == "dask" else X
    offset = table[OFFSET_NAMES].to_numpy() if convert is da.asarray else table[OFFSET_NAMES]
    source = bind_source(X, table.y, offset=convert(offset), basis=fp.Linear())
    np.testing.assert_array_equal(read_all_rows(source).offset, table[OFFSET_NAMES])


@parametrize_sources
def test_a_missing_offset_drops_its_row_or_is_refused(table, convert):
    table.loc[45, "offset_b"] = np.nan
    with pytest.raises(ValueError, match="offset has a missing value"):
        bind_source(convert(table), "y", offset=OFFSET_NAMES)
    for missing, basis in (("drop", BASIS), ("drop", fp.Auto(on="x"))):
        chunk = read_all_rows(bind_source(convert(table), "y", offset=OFFSET_NAMES, missing=missing, basis=basis))
        assert chunk.row_count == 89
        assert_rows_match(chunk, table)


@parametrize_sources
def test_one_offset_column_is_the_log_odds_of_the_second_of_two_classes(table, convert):
    table = table[table.y != "a"]
    offset = read_all_rows(bind_source(convert(table), "y", offset="offset_a")).offset
    np.testing.assert_array_equal(offset, np.outer(table.offset_a, [-0.5, 0.5]))


@parametrize_sources
@pytest.mark.parametrize("classes", [None, CLASSES], ids=["learned", "given"])
@pytest.mark.parametrize(
    ("offset", "message"),
    [
        ("offset_a", "shift all 3 classes alike"),
        (1.5, "shift all 3 classes alike"),
        (OFFSET_NAMES[:2], r"offset has shape \(\d+, 2\), but \(\d+, 3\) is needed"),
        ([*OFFSET_NAMES, "weight"], r"offset has shape \(\d+, 4\), but \(\d+, 3\) is needed"),
    ],
)
def test_an_offset_with_the_wrong_column_count_is_refused(table, convert, classes, offset, message):
    with pytest.raises(ValueError, match=message):
        bind_source(convert(table), "y", offset=offset, family=fp.Multinomial(classes))


def test_the_number_zero_is_no_offset(table):
    assert bind_source(table, "y", offset=0).get_first_chunk().offset is None


def test_other_families_refuse_an_offset_matrix(table):
    with pytest.raises(ValueError, match=r"offset has shape \(90, 3\), but \(90,\) is needed"):
        fp.fit(BASIS, table, "weight", family="poisson", offset=OFFSET_NAMES)


@parametrize_sources
def test_a_label_outside_the_given_classes_is_refused(table, convert):
    with pytest.raises(ValueError, match=r"y is 'c' at row 0.* not among the classes \['a', 'b'\]"):
        bind_source(convert(table), "y", family=fp.Multinomial(["a", "b"]))


@pytest.mark.parametrize("is_dask", [False, True])
@pytest.mark.parametrize(
    "convert", [lambda y: y, pd.Series, pa.array, lambda y: pl.Series(list(y), dtype=pl.Enum(list(y.categories)))]
)
def test_the_summary_holds_the_declared_order_of_the_labels(table, convert, is_dask):
    y = convert(pd.Categorical(table.y, ["c", "unused", "a", "b"], ordered=True))
    X = da.from_array(table.x.to_numpy(), 40) if is_dask else table.x.to_numpy()
    assert bind_source(X, y, basis=fp.Linear()).get_summary().level_orders[CLASS_KEY] == ("c", "unused", "a", "b")


@parametrize_sources
def test_class_offsets_enter_the_fit_and_its_predictions(table, convert):
    model = fp.fit(BASIS, convert(table), "y", family="multinomial", offset=OFFSET_NAMES)
    offset = table[OFFSET_NAMES].to_numpy()
    expected = softmax(model.linear_predictor(table, offset=0) + offset, axis=1)
    assert_close(np.asarray(model.predict(convert(table))), expected, 1e-12)
    assert_close(model.predict(table[["x"]], offset=offset), expected, 1e-12)
    residuals = (table.y.to_numpy()[:, None] == CLASSES) - expected
    assert np.abs(fp.design_matrix(BASIS, table).T @ residuals).max() < 1e-6  # the score equations
    with pytest.raises(ValueError, match="shift all 3 classes alike"):
        model.predict(table, offset="offset_a")


@parametrize_sources
def test_a_log_odds_offset_of_two_classes_equals_that_of_bernoulli(table, convert):
    table = table.assign(y=table.y == "c")
    model = fp.fit(BASIS, convert(table), "y", family="multinomial", offset="offset_a")
    expected = fp.fit(BASIS, table, "y", family="bernoulli", offset="offset_a").predict(table)
    assert_close(np.asarray(model.predict(convert(table)))[:, 1], expected, 1e-7)


@pytest.mark.parametrize("name", ["pandas", "function", "dataset", "dask"])
def test_ordinal_classes_follow_the_declared_order(table, name):
    order = ["c", "a", "b"]
    table = table.assign(y=pd.Categorical(table.y, order, ordered=True))
    model = fp.fit(BASIS, SOURCES[name](table), "y", family="ordinal")
    assert list(model.family.classes) == order
    assert_close(model.predict(table), fp.fit(BASIS, table, table.y.cat.codes, family="ordinal").predict(table), 1e-7)
