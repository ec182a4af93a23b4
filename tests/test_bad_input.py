"""Bad input gets an error that names its cause."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from cases import CASES, generate_data, generate_inputs
from scipy import sparse

import fastphi as fp

X, Y = generate_data(20)
LINEAR = fp.Linear()


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize("call", [fp.fit, fp.Objective, fp.reference.Objective])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": replace_entry(X, (7, 2), np.nan)}, "X column 2 has a missing value .* at row 7"),
        ({"X": replace_entry(X, (7, 2), -np.inf)}, "X column 2 is infinite .* at row 7"),
        ({"X": np.ma.masked_equal(X, X[3, 1])}, "X column 1 has a missing value .* at row 3"),
        ({"X": X + 0j}, "complex"),
        ({"X": replace_entry(X.astype(object), (4, 0), "four")}, "X column 0 holds 'four' at row 4"),
        ({"X": X[None]}, r"\(1, 20, 5\)"),
        ({"X": X[:0], "y": Y[:0]}, r"\(0, 5\).*no rows"),
        ({"X": X[:, :0]}, "no columns"),
        ({"X": sparse.csr_array(X)}, "sparse"),
        ({"X": [[1, 2], [3]]}, "differ in length"),
        ({"X": iter([(X, Y)]), "y": None}, "one-shot"),
        ({"y": None}, "y is needed"),
        ({"y": Y[:19]}, r"\(19,\).*\(20, 5\)"),
        ({"y": replace_entry(Y, 5, np.nan)}, "y has a missing value .* at row 5"),
        ({"y": "price"}, "no column names"),
        ({"y": replace_entry(Y * 0, 2, 2), "family": "bernoulli"}, "y is 2.0 at row 2"),
        ({"y": replace_entry(Y * 0, 2, -1), "family": "poisson"}, "y is -1.0 at row 2"),
        ({"y": replace_entry(Y**2, 2, 0), "family": "gamma"}, "y is 0.0 at row 2"),
        ({"sample_weight": replace_entry(Y**2, 6, -1)}, "sample_weight is -1.0 at row 6"),
        ({"sample_weight": Y * 0}, "weight zero"),
        ({"offset": Y[:3]}, r"offset has shape \(3,\)"),
        ({"offset": replace_entry(Y, 1, np.inf)}, "offset is infinite"),
        ({"family": "logistic"}, "family must be one of"),
        ({"penalty": -1}, "penalty"),
        ({"basis": "cubic"}, "basis must be"),
        ({"basis": fp.Linear(on=5)}, "column 5 is needed, but X has 5"),
        ({"basis": fp.Linear(on="agee"), "X": {"age": Y}}, "did you mean 'age'"),
        ({"X": pd.DataFrame(X[:, :2], columns=["a", "a"])}, "more than one column named 'a'"),
        ({"basis": fp.Radial(np.eye(3), on=[0, 1])}, r"centers has shape \(3, 3\)"),
        ({"basis": fp.Custom(lambda x: x[:3], on=0)}, "returned shape"),
        ({"basis": fp.Custom(lambda x: x - x.mean(), on=0)}, "when the other rows change"),
    ],
)
def test_bad_data(call, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**{"basis": LINEAR, "X": X, "y": Y} | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "adam"},
        {"tol": -1},
        {"max_iter": 0},
        {"step": 0.1},
        {"step": 0, "solver": "gd"},
        {"batch_size": 8},
        {"start": [0, 0]},
        {"missing": "nan"},
        {"penalty": "reml"},
        {"intercept": "no"},
        {"callback": 3},
        {"seed": 0.5},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fp.fit(LINEAR, X, Y, **options)


@pytest.mark.parametrize(
    ("build_basis", "message"),
    [
        (lambda: fp.Polynomial(-1), "degree"),
        (lambda: fp.Polynomial(2.5), "degree"),
        (lambda: fp.Gaussian([]), "centers"),
        (lambda: fp.Gaussian([0, np.nan]), "centers"),
        (lambda: fp.Gaussian(3, 1, 1), "not both"),
        (lambda: fp.Sigmoid(3, width=0), "width"),
        (lambda: fp.Tanh([0]), "give a width"),
        (lambda: fp.BSpline(3), "size"),
        (lambda: fp.BSpline(5, knots=[0, 1]), "3 breakpoints"),
        (lambda: fp.BSpline(5, knots=[0, 2, 1]), "increasing"),
        (lambda: fp.Fourier(2, -1), "period"),
        (lambda: fp.Chebyshev(2, (1, 1)), "domain"),
        (lambda: fp.Linear(on=[]), "on"),
        (lambda: fp.Linear(on=1.5), "on"),
        (lambda: fp.Custom(3), "callable"),
        (lambda: fp.Polynomial(2).size, "bind"),
        (lambda: fp.design_matrix(fp.Gaussian(3), X), "bind"),
        (lambda: fp.design_matrix(fp.Categorical(), X), "bind"),
    ],
)
def test_bad_bases(build_basis, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_basis()


@pytest.mark.parametrize("case", CASES)
def test_bases_are_values(case):
    basis = CASES[case].bind(generate_inputs(50))
    restored = pickle.loads(pickle.dumps(basis))
    assert restored == basis == basis.bind(generate_inputs(60, 1))
    assert hash(restored) == hash(basis)
    assert restored != fp.Linear(on=9)
    with pytest.raises(AttributeError):
        basis.on = 1


def test_a_basis_copies_its_array_argument():
    centers = np.array([0.0, 1.0])
    basis = fp.Gaussian(centers, on="x")
    centers[0] = 5
    assert repr(basis) == "Gaussian([0.0, 1.0], on='x')"
    assert not basis.centers.flags.writeable


def test_wrong_column_count():
    model = fp.fit(LINEAR, X, Y)
    for call in (model.predict, lambda X: fp.design_matrix(model.basis, X)):
        for invalid_X in (X[:, :4], np.hstack([X, X]), X[0]):
            with pytest.raises(ValueError, match=r"has shape \(.*\(n, 5\)"):
                call(invalid_X)


def test_unseen_level():
    model = fp.fit(fp.Categorical(), [1, 2, 1], [1, 2, 3])
    with pytest.raises(ValueError, match="level 7 at row 1"):
        model.predict(np.array([1, 7]))


def test_bad_coef_for_an_objective():
    for w in (np.zeros(5), np.full(6, np.nan), np.zeros(6, complex)):
        with pytest.raises((ValueError, TypeError), match=r"^w "):
            fp.Objective(LINEAR, X, Y).gradient(w)


def test_design_matrix_validates_out():
    out = np.zeros((20, 6))
    assert fp.design_matrix(LINEAR, X, out=out) is out
    for invalid_out in (
        np.zeros((20, 5)),
        np.zeros((20, 6), int),
        np.zeros((20, 6), order="F"),
        np.broadcast_to(out, (20, 6)),
        [],
    ):
        with pytest.raises((ValueError, TypeError), match="out"):
            fp.design_matrix(LINEAR, X, out=invalid_out)
    with pytest.raises(ValueError, match="overlaps"):
        fp.design_matrix(LINEAR, out[:, 1:], out=out)
    with pytest.raises(ValueError, match="missing"):
        fp.design_matrix(LINEAR, replace_entry(2 * X, (19, 0), np.nan), out=out)
    np.testing.assert_array_equal(out[:, 1:], X)


def test_overflow_is_rejected():
    with pytest.raises(ValueError, match="overflows float32 at row 1"):
        fp.design_matrix(fp.Polynomial(5), [1, 1e9], dtype=np.float32)
    with pytest.raises(ValueError, match="overflow"):
        fp.fit(LINEAR, X, 1e200 * Y)
    with pytest.raises(ValueError, match=r"not finite where X column 0 is 0\.0, at row 1"):
        fp.fit(fp.Custom(lambda x: np.where(x > 0, x, np.inf)), [1.0, 0.0, 2.0], [1, 2, 3])


@pytest.mark.parametrize(
    ("basis", "column_count", "options", "message"),
    [
        (fp.Polynomial(2, interactions=True), 70_000, {}, "2,450,105,000 features.*1,000,000"),
        (fp.Polynomial(500, interactions=True), 500, {}, "more than 10"),
        (fp.Gaussian(10**10), 1, {"solver": "gd"}, "1,000,000"),
        (fp.BSpline(200) * fp.BSpline(200), 1, {}, "40,000 features.*12,000.*lbfgs"),
        (fp.Gaussian(13_000), 1, {"solver": "lbfgs", "penalty": "auto"}, "12,000"),
    ],
)
def test_too_many_features_are_rejected_before_allocation(basis, column_count, options, message):
    X = np.zeros((3, column_count))
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        fp.fit(basis, X, [1, 2, 3], **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6
