"""Small arrays skip the sources. They must give the same results and errors as the general path."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import CASES, assert_close, generate_data

import fastphi as fp
from fastphi.kernels import row


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("row_count", [1, 9, 129])
def test_small_batch_equals_the_general_path(case, row_count, monkeypatch):
    X, y = generate_data(400, "poisson")
    model = fp.fit(CASES[case], X, y, family="poisson", penalty=1.0)
    X = X[:row_count]
    X_masked = np.ma.array(X)  # a subclass of ndarray takes the general path
    for dtype in (np.float64, np.float32):
        expected = fp.design_matrix(model.basis, X_masked, dtype=dtype)
        for X_variant in (X, X.tolist(), np.asfortranarray(X)):
            np.testing.assert_array_equal(fp.design_matrix(model.basis, X_variant, dtype=dtype), expected, strict=True)

    predict_rows = row.predict
    kernel_results = []

    def record_result(*arguments):
        kernel_results.append(predict_rows(*arguments))
        return kernel_results[-1]

    monkeypatch.setattr(row, "predict", record_result)
    assert_close(model.predict(X), model.predict(X_masked), 1e-13)
    assert kernel_results == ([] if case == "custom" else [True])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[np.nan, 0]], "missing"),
        ([[1, 7]], "level 7"),
        ([[1.0]], "shape|column"),
        ([[1e200, 0]], "overflows"),
        ([[1, 0], [1]], "length"),
    ],
)
def test_a_reused_basis_still_rejects_invalid_input(X, message):
    basis = (fp.Polynomial(2, on=0) + fp.Categorical(on=1)).bind([[0, 0], [1, 1]])
    assert fp.design_matrix(basis, [[3, 1]]).tolist() == [[1, 3, 9, 0, 1]]
    with pytest.raises(ValueError, match=message):
        fp.design_matrix(basis, X)


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_small_tables_match_by_name(frame_type):
    model = fp.fit(fp.Linear(), frame_type({"a": [0, 1, 0], "b": [0, 1, 3]}), [0, 2, 3])
    for table in ({"b": [7], "a": [2.0]}, {"c": [9], "a": [2], "b": [7]}):
        assert model.predict(frame_type(table)) == pytest.approx([9])
    for table, message in (({"a": [2.0], "c": [7.0]}, "no column 'b'"), ({"a": [2, None], "b": [7, 7]}, "missing")):
        with pytest.raises(ValueError, match=message):
            model.predict(frame_type(table))


def test_design_matrix_does_not_mutate_the_basis():
    basis = fp.Polynomial(2)
    original_pickle = pickle.dumps(basis)
    for X, expected in (([[2]], [2, 4]), ([[2, 3]], [2, 4, 3, 9]), ({"a": [5]}, [5, 25]), ([[2]], [2, 4])):
        assert fp.design_matrix(basis, X, intercept=False).tolist() == [expected]
    assert pickle.dumps(basis) == original_pickle
    assert copy.deepcopy(basis) == basis


def test_a_class_is_rejected_as_a_basis():
    with pytest.raises(TypeError, match="must be a fastphi basis"):
        fp.design_matrix(fp.Linear, [1.0])


def test_levels_too_large_for_a_float():
    levels = np.array([2**60, 2**60 + 1])
    assert fp.fit(fp.Categorical(), levels, [1, 2]).predict(levels) == pytest.approx([1, 2])
