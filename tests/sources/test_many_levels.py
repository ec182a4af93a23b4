"""Reading and encoding columns of many levels, in every way that users hold them."""

import pickle
import time
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from cases import assert_close

import fastphi as fp
from fastphi.sources import text_columns
from fastphi.sources.columns import read_labels
from fastphi.sources.factorization import IntegerIndex, factorize_integers
from fastphi.sources.levels import UNSEEN, Levels, LevelUnion, merge_levels

ROW_COUNT = 70_001  # above the thresholds of all fast paths, and not a multiple of the slice size
LEVEL_COUNT = 3000
CODES = np.random.default_rng(0).integers(LEVEL_COUNT, size=ROW_COUNT)
IDS = np.random.default_rng(1).integers(-(2**63), 2**63, LEVEL_COUNT)
NAMES = np.array(["", "é", "a\0b", *(f"user {value}" for value in IDS[3:])], object)


def split_array(array):
    return pa.chunked_array([array[:5], array[5:5], array[5:40_000], array[40_000:]])


def build_dictionary(values):
    return pa.DictionaryArray.from_arrays(CODES.astype(np.int16), pa.array(values))


# For each form, the value of each code, and a function that returns the column.
FORMS = {
    "dense": (np.arange(LEVEL_COUNT) * 2 - 50, None),
    "sparse": (IDS, None),
    "uint64": (IDS.view(np.uint64), None),
    "big-endian": ((IDS >> 32).astype(">i4"), None),
    "whole floats": (np.arange(LEVEL_COUNT) * 1e6, None),
    "fractions": (np.arange(LEVEL_COUNT, dtype=np.float32) / 4, None),
    "fixed width": (NAMES.astype("U"), None),
    "StringDType": (NAMES.astype("T"), None),
    "shared objects": (NAMES, None),
    "distinct objects": (NAMES, lambda: NAMES.astype("T")[CODES].astype(object)),
    "pandas str": (NAMES, lambda: pd.Series(NAMES[CODES], dtype="str")),
    "pandas categorical": (NAMES, lambda: pd.Series(pd.Categorical.from_codes(CODES, [*NAMES, "unused"]))),
    "pandas categorical ids": (IDS, lambda: pd.Series(pd.Categorical.from_codes(CODES, IDS))),
    "polars String": (NAMES, lambda: pl.Series(NAMES[CODES].tolist())),
    "polars Categorical": (NAMES, lambda: pl.Series(NAMES[CODES].tolist(), dtype=pl.Categorical)),
    "polars Enum": (NAMES, lambda: pl.Series(NAMES[CODES].tolist(), dtype=pl.Enum(NAMES.tolist()))),
    "Arrow string": (NAMES, lambda: split_array(pa.array(NAMES[CODES]))),
    "Arrow dictionary": (NAMES, lambda: split_array(build_dictionary(NAMES))),
    "Arrow dictionary of ids": (IDS, lambda: split_array(build_dictionary(IDS))),
}


def decode_labels(labels):
    return np.array([*labels.levels, None], object)[labels.codes].tolist()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_sorted_levels(form):
    values, build_column = FORMS[form]
    column = values[CODES] if build_column is None else build_column()
    expected = values[CODES].tolist()
    labels = read_labels(column, "X")
    assert list(labels.levels) == sorted(set(expected))
    assert decode_labels(labels) == expected

    known_levels = Levels(labels.levels[::-1])
    assert decode_labels(read_labels(column, "X", known_levels)) == expected
    assert decode_labels(read_labels(column, "X", Levels(known_levels[1:]))) == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: np.array(values, object),
        lambda values: pd.Series(values, dtype="str"),
        lambda values: pd.Series(values, dtype="category"),
        pl.Series,
        lambda values: pl.Series(values, dtype=pl.Categorical),
        lambda values: split_array(pa.array(values)),
        lambda values: split_array(pa.array(values).dictionary_encode()),
        lambda values: split_array(pa.array(values).dictionary_encode("encode")),
    ],
)
def test_missing_values_among_many_levels(convert):
    values = np.where(CODES % 7 == 0, None, NAMES[CODES]).tolist()
    labels = read_labels(convert(values), "X")
    assert decode_labels(labels) == values
    assert None not in labels.levels


@pytest.mark.parametrize("form", ["fixed width", "Arrow string"])
def test_a_hash_collision_does_not_merge_levels(form, monkeypatch):
    hash_strings = text_columns._hash_strings
    monkeypatch.setattr(text_columns, "_hash_strings", lambda data, offsets: hash_strings(data, offsets) % 1000)
    values, build_column = FORMS[form]
    column = values[CODES] if build_column is None else build_column()
    assert decode_labels(read_labels(column, "X")) == NAMES[CODES].tolist()


def test_a_collision_of_polars_hashes_does_not_merge_levels(monkeypatch):
    compute_hashes = pl.Series.hash
    monkeypatch.setattr(pl.Series, "hash", lambda series: compute_hashes(series) % 1000)
    assert decode_labels(read_labels(pl.Series(NAMES[CODES].tolist()), "X")) == NAMES[CODES].tolist()


@pytest.mark.parametrize("values", [[7, 5, 6], [0.5, 0.25, 1.5], [b"b", b"c", b"a"], ["b", "c", "a"]])
def test_a_value_in_several_dictionaries_counts_as_one_level(values):
    chunks = [pa.array(values), pa.array([None, *values[::-1]])]
    column = pa.chunked_array([chunk.dictionary_encode() for chunk in chunks])
    expected = decode_labels(read_labels(pa.chunked_array(chunks), "y"))
    assert decode_labels(read_labels(column, "y", max_level_count=3)) == expected


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(2).integers(2**62, size=300_000),  # the hash table grows
        np.arange(-128, 128).astype(np.int8).repeat(3),
        np.uint64(2**64 - 1) - np.arange(100, dtype=np.uint64),
        np.array([-(2**63), 2**63 - 1, 0, -1] * 2000),
        (np.arange(20_000) << 44)[::-2],
        np.zeros(0, int),
    ],
)
def test_factorization_matches_numpy(values):
    codes, distinct_values = factorize_integers(values)
    expected_values, expected_codes = np.unique(values, return_inverse=True)
    assert np.array_equal(distinct_values, expected_values)
    assert np.array_equal(codes, expected_codes)


@pytest.mark.parametrize("keys", [[7, 5, 8], [2**63 - 1, 2**63 - 3], [-(2**63), 5, 2**40]])
def test_an_index_finds_only_its_keys(keys):
    values = [-(2**63), -1, 0, 4, 5, 6, 7, 8, 9, 2**40, 2**63 - 2, 2**63 - 1]
    expected = [keys.index(value) if value in keys else -1 for value in values]
    assert IntegerIndex(np.array(keys)).find_codes(np.array(values)).tolist() == expected


@pytest.mark.parametrize("items", [(3, 1, None), (*range(500, 0, -1), None, UNSEEN), (None, *NAMES, 2.5, 2**70)])
def test_levels_behave_as_a_tuple(items):
    levels = pickle.loads(pickle.dumps(Levels(items)))
    assert levels == items == Levels(items) == levels
    assert levels != Levels(items[:-1])
    assert hash(levels) == hash(items)
    for value in (None, UNSEEN, 1, 1.0, True, "1", "é", 2.5, 2**70, -7):
        assert (value in levels) == (value in items)
        assert levels.find_code(value) == (items.index(value) if value in items else -1)
    assert levels.fingerprints[:-1].tolist() == [Levels([item]).fingerprints[0] for item in items]


def test_the_union_of_many_chunks_stays_small():
    parts = [Levels.from_integers(np.unique(IDS[codes])) for codes in np.array_split(CODES, 100)]
    union = LevelUnion.from_levels(parts[0])
    for part in parts[1:]:
        union = union.merge(LevelUnion.from_levels(part))
        assert sum(map(len, union.parts)) < 2 * LEVEL_COUNT
    assert merge_levels(union.parts) == tuple(sorted(IDS.tolist()))


@pytest.mark.parametrize("values", [IDS, NAMES], ids=["ids", "names"])
def test_unseen_levels_among_many_rows(values):
    y = CODES % 5.0
    is_training = CODES >= 100
    model = fp.fit(fp.Categorical(unseen="mean"), values[CODES[is_training]], y[is_training])
    assert_close(model.predict(values[CODES]), np.where(is_training, y, y[is_training].mean()), 1e-9)
    with pytest.raises(ValueError, match="convert the column"):
        model.predict(CODES if values is NAMES else IDS[CODES].astype(str))


@pytest.mark.parametrize("dtype", [np.int64, np.str_])
def test_predicting_a_few_rows_does_no_work_for_each_level(dtype):
    level_count = 200_000
    ids = (3 * np.arange(level_count)).astype(dtype)
    model = fp.fit(fp.Categorical(on="id", unseen="mean"), {"id": ids}, np.arange(level_count), penalty=1.0)
    rows = {"id": np.array([3, 4, 6]).astype(dtype)}
    model.predict(rows)
    tracemalloc.start()
    model.predict(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < level_count // 2
    start = time.thread_time()
    for _ in range(20):
        model.predict(rows)
    assert time.thread_time() - start < 0.1  # a Python loop over the levels would take several times as long


def test_more_than_a_million_levels_are_accepted():
    assert fp.Categorical().bind(np.arange(1_200_000)).size == 1_200_000


def test_too_many_levels_are_refused_before_they_become_objects():
    ids = np.arange(10**7 + 1, dtype=np.int32)
    tracemalloc.start()
    with pytest.raises(ValueError, match="X column 'id' has at least 10,000,001 levels, and the limit is 10,000,000"):
        fp.Categorical().bind({"id": ids})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30 * len(ids)


def test_the_limit_counts_all_categories_and_stops_a_stream(monkeypatch):
    monkeypatch.setattr("fastphi.checks.MAX_LEVELS", 1000)
    starts = []

    def iter_chunks():
        for start in range(0, 10**6, 100):
            starts.append(start)
            yield {"user": np.arange(start, start + 100), "item": np.arange(start, start + 100)}

    with pytest.raises(ValueError, match="levels, and the limit is 1,000 in all"):
        fp.Categorical().bind(iter_chunks)
    assert len(starts) <= 10


def test_a_huge_levels_argument_is_refused_at_once():
    with pytest.raises(ValueError, match="`levels` has at least 10,000,000,000 levels"):
        fp.Categorical(levels=range(10**10))
