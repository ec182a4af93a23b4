"""Inputs on which other libraries go wrong, and their siblings."""

import datetime

import numpy as np
import pandas as pd
import pytest
from cases import CASES, FAMILIES, assert_close, compute_waves, generate_data
from numpy.testing import assert_allclose

import fastphi as fp

SOLVERS = ("auto", "lbfgs", "gd", "sgd")
UNBOUND = [
    fp.Linear(),
    fp.Polynomial(3),
    fp.Chebyshev(3),
    fp.Legendre(3),
    fp.Gaussian(4),
    fp.Sigmoid(4),
    fp.Tanh(4),
    fp.Radial(4),
    fp.BSpline(5),
    fp.BSpline(5, knots="quantile"),
    fp.BSpline(5, period=3),
    fp.Fourier(2, 5),
    fp.Categorical(),
    fp.Custom(compute_waves),
    fp.Polynomial(2) * fp.BSpline(4),
]


def test_x_far_from_zero():
    x = np.arange(2000, 2021)
    model = fp.fit(fp.Polynomial(3), x, (x - 2010) ** 3)
    assert model.predict([2020]) == pytest.approx(1000, rel=1e-13)
    assert_allclose(model.coef, [-(2010**3), 3 * 2010**2, -3 * 2010, 1], rtol=1e-13)


@pytest.mark.parametrize("solver", SOLVERS)
def test_timestamps(solver):
    x = 1.7e9 + 60 * np.arange(5)
    assert_allclose(fp.fit(fp.Linear(), x, np.arange(5), solver=solver).predict(x), np.arange(5), atol=1e-6)


def test_timestamps_in_a_product():
    x, group = 1.7e9 + 60 * np.arange(40), np.arange(40) % 2
    y, X = np.arange(40) * (1 + group), np.column_stack([x, group])
    assert_allclose(
        fp.fit(fp.Linear(on=0) * fp.Categorical(on=1) + fp.Categorical(on=1), X, y).predict(X), y, atol=1e-6
    )


def test_date_units_and_zones():
    days = np.arange("2020-01-01", "2020-03-01", dtype="datetime64[D]")
    basis = fp.BSpline(6) + fp.Fourier(1, datetime.timedelta(days=7))
    model = fp.fit(basis, days.astype("datetime64[ns]"), np.sin(np.arange(60)))
    expected = model.predict(days.astype("datetime64[s]").astype(float))
    zoned = pd.Series(days.astype("datetime64[s]")).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for form in (days, days.tolist(), zoned):
        assert_allclose(model.predict(form), expected, atol=1e-15)


@pytest.mark.parametrize("intercept", [True, False])
def test_high_degree(intercept):
    x = np.linspace(0, 1, 200)
    y = np.polynomial.Chebyshev.basis(12)(2 * x - 1) - (not intercept)
    max_error = 2e-14 if intercept else 1e-12
    assert np.abs(fp.fit(fp.Polynomial(12), x, y, intercept=intercept).predict(x) - y).max() < max_error


def test_columns_of_unlike_scale():
    X = [[0, 0], [1e7, 0], [0, 1], [1e7, 1]]
    assert_allclose(fp.fit(fp.Linear(), X, [0, 1, 1, 2]).predict(X), [0, 1, 1, 2], atol=1e-15)


def test_integers_do_not_overflow():
    assert fp.design_matrix(fp.Polynomial(3), np.array([2000], np.int32))[0, 3] == 8e9


def test_float32_is_summed_in_float64():
    x = np.resize(np.float32([0.1, 0.7, 1.3, 2.9]), 20_000_000)
    few = fp.reference.Objective(fp.Polynomial(2), x[:4], x[:4]).gradient([1, 2, 3])
    assert_allclose(fp.Objective(fp.Polynomial(2), x, x).gradient([1, 2, 3]), 5e6 * few, rtol=1e-12)


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "big-endian": lambda a: a.astype(">f8"),
    "read-only": make_read_only,
    "Fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, 0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), offset=1).reshape(a.shape),
    "object": lambda a: a.astype(object),
    "list": np.ndarray.tolist,
    "masked": np.ma.masked_invalid,
    "nullable": lambda a: (pd.Series if a.ndim == 1 else pd.DataFrame)(a).astype("Int64"),
    **{kind: lambda a, kind=kind: a.astype(kind) for kind in ("f2", "f4", "i1", "u2", "i4", "i8", "u8", "g")},
}


@pytest.mark.parametrize("form", FORMS)
def test_array_forms(form):
    rng = np.random.default_rng(0)
    X, y, weight = (rng.integers(1, 9, shape).astype(float) for shape in ((70, 2), 70, 70))
    basis, as_form = fp.Polynomial(2, on=0) + fp.Categorical(on=1), FORMS[form]
    expected = fp.fit(basis, X, y, sample_weight=weight)
    model = fp.fit(basis, as_form(X), as_form(y), sample_weight=as_form(weight))
    np.testing.assert_array_equal(model.coef, expected.coef)
    assert_close(model.predict(as_form(X)), expected.predict(X), 1e-15)


def test_booleans():
    x, y = np.arange(12) % 2 == 0, np.arange(12) % 4 < 3
    assert_allclose(fp.fit(fp.Linear(), x, y).coef, [0.5, 0.5])


@pytest.mark.parametrize("solver", ["gd", "sgd"])
def test_unscaled_descent_and_a_step_too_large(solver):
    x = np.arange(10, 101, 10)
    assert fp.fit(fp.Linear(), x, 2 * x, solver=solver).predict([100]) == pytest.approx(200)
    for family, y in (("normal", 2 * x), ("poisson", x), ("bernoulli", x % 20 == 0)):
        with pytest.raises(fp.DivergenceError, match="step"):
            fp.fit(fp.Linear(), x, y, family=family, solver=solver, step=1e6)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("y", [[1, 2, 4, 8], [1, 1e4, 1e8, 1e12]])
def test_overflow_in_the_link(family, y):
    x = [0, 1000, 2000, 3000]
    assert_allclose(fp.fit(fp.Linear(), x, y, family=family).predict(x), y, rtol=1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
def test_stopping_early(solver):
    model = fp.fit(fp.Linear(), np.repeat([0, 1e-4], 4), [1, 0, 0, 0, 1, 1, 1, 0], family="bernoulli", solver=solver)
    assert_allclose(model.predict([0, 1e-4]), [0.25, 0.75], atol=1e-12 if solver == "auto" else 1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("basis", "x", "y", "family", "expected"),
    [
        (fp.Linear(), [0, 0, 1, 1], [0, 1, 1, 1], "bernoulli", [0.5, 0.5, 1, 1]),
        (fp.Linear(), [0, 1, 2, 3], [0, 0, 1, 1], "bernoulli", [0, 0, 1, 1]),
        (fp.Linear(), [0, 1, 2, 3], [1, 1, 1, 1], "bernoulli", [1, 1, 1, 1]),
        (fp.Categorical(), list("aabb"), [0, 0, 3, 5], "poisson", [0, 0, 4, 4]),
    ],
)
def test_separation(basis, x, y, family, expected, solver):
    with pytest.warns(fp.SeparationWarning, match="penalty"):
        model = fp.fit(basis, x, y, family=family, solver=solver, penalty=0)
    assert not model.converged
    assert_allclose(model.predict(x), expected, atol=1e-3)


@pytest.mark.parametrize("row_count", [2000, 120_000])
@pytest.mark.parametrize("kind", ["complete", "level", "interval"])
def test_separation_in_many_rows(kind, row_count):
    X, y = generate_data(row_count, "bernoulli")
    if kind == "complete":
        basis, y = fp.Polynomial(2, on=[0, 1]), X[:, 0] > X[:, 1] ** 2
    elif kind == "level":
        basis, X[:3, 3], y[:3] = fp.BSpline(6, on=0) + fp.Categorical(on=3), 9, 1
    else:
        basis, y[X[:, 0] > 1] = fp.BSpline(10, on=0), 0
    with pytest.warns(fp.SeparationWarning):
        assert np.isfinite(fp.fit(basis, X, y, family="bernoulli").linear_predictor(X)).all()
    assert fp.fit(basis, X, y, family="bernoulli", penalty=1e-3).converged


@pytest.mark.parametrize("outlier", [10, 1e3, 1e6, 1e10])
def test_near_separation_gives_no_warning(outlier):
    x, y = np.append(np.linspace(-1, 1, 200), outlier), np.arange(201) >= 100
    y[[99, 100]] = y[[100, 99]]
    assert fp.fit(fp.Linear(), x, y, family="bernoulli").converged


def test_counts_of_successes():
    model = fp.fit(fp.Linear(), [0, 1], [0.1, 0.3], family="bernoulli", sample_weight=[100, 50])
    assert_allclose(model.coef, [-2.197225, 1.349927], atol=1e-6)


def test_weights():
    assert_allclose(fp.fit(fp.Linear(), range(4), [0, 1, 1, 4], sample_weight=[1, 2, 1, 3]).coef, [-25 / 62, 85 / 62])


@pytest.mark.parametrize("basis", UNBOUND, ids=repr)
def test_zero_weights_are_absent_rows(basis):
    assert basis.bind([0, 1, 2, 3, 1000], [1, 1, 1, 1, 0]) == basis.bind([0, 1, 2, 3])


def test_offset():
    model = fp.fit(fp.Linear(), [1, 1], [2, 30], family="poisson", offset=np.log([1, 10]))
    assert model.predict([1], offset=0) == pytest.approx(32 / 11)
    for method in (model.predict, model.linear_predictor, model.interval, model.derivative):
        with pytest.raises(ValueError, match="offset"):
            method([1])


@pytest.mark.parametrize("basis", UNBOUND, ids=repr)
@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": 0}, {"penalty": 1.0}, {"penalty": "auto"}, {"family": "poisson"}, {"solver": "gd"}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::fastphi.GapWarning")
def test_constant_column(basis, options):
    model = fp.fit(basis, [7, 7, 7], [1, 2, 3], **options)
    assert model.predict([7]) == pytest.approx(2) and np.isfinite(model.coef).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_tied_knots(sign):
    x = sign * np.array([3] * 7 + [2, 1, 0])
    assert_allclose(fp.design_matrix(fp.BSpline(7, knots="quantile").bind(x), x, intercept=False).sum(1), 1)


def test_outside_the_knots():
    x = np.arange(11)
    assert fp.fit(fp.BSpline(6), x, 2 * x).predict([12]) == pytest.approx(24)
    assert fp.fit(fp.BSpline(6, extrapolate="constant"), x, 2 * x).predict([12]) == pytest.approx(20)
    with pytest.raises(ValueError, match=r"12.* at row 1, outside the knots"):
        fp.fit(fp.BSpline(6, extrapolate="error"), x, 2 * x).predict(np.array([1.0, 12.0]))


def test_aliased_harmonics():
    hour, y = np.arange(2400) % 24, generate_data(2400)[1]
    with pytest.warns(fp.GapWarning):
        model = fp.fit(fp.Fourier(12, 24), hour, y, penalty=0)
    assert model.edf == 24 and np.abs(model.coef).max() < 1


@pytest.mark.parametrize("basis", [fp.Gaussian(20), fp.BSpline(20), fp.Sigmoid(20), fp.Polynomial(19)], ids=repr)
@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_a_gap_in_the_data(basis, family):
    rng = np.random.default_rng(0)
    x, y = np.append(rng.uniform(0, 4, 3000), [9.8, 10] * 5), rng.poisson(5, 3010)
    with pytest.warns(fp.GapWarning, match=r"column 'x' is between [345]\.\d+ and (9\.|10).*auto"):
        fp.fit(basis, {"x": x}, y, family=family)
    assert_allclose(fp.fit(basis, x, y, family=family, penalty="auto").predict(np.linspace(0, 10)), 5, atol=2)


def test_a_gap_in_the_flights(flights):
    basis = fp.Gaussian(20, on="distance")
    with pytest.warns(fp.GapWarning, match="distance"):
        fp.fit(basis, flights, "arr_delay", missing="drop")
    assert abs(fp.fit(basis, flights, "arr_delay", missing="drop", penalty="auto").predict({"distance": [4217]})) < 30


def test_column_order():
    table = pd.DataFrame({"a": [0, 1, 0, 2], "b": [0, 0, 1, 3]}).eval("y = a + 10 * b")
    assert_allclose(fp.fit(fp.Linear(), table, "y").predict(table[["b", "a"]]), table.y, atol=1e-13)


def test_published_coefficients():
    assert_allclose(fp.fit(fp.Polynomial(1), [0, 5, 10], [3, 13, 23]).coef, [3, 2], rtol=1e-15)


def test_error_bars():
    lower, upper = fp.fit(fp.Linear(), [99, 100, 101, 102], [0, 1, 1, 2]).interval([100.5, 0])
    assert_allclose((upper - lower) / 2 / 4.302652729749, [0.158114, 14.213726], rtol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_y_as_a_column(family):
    X, y = generate_data(50, family)
    model = fp.fit(CASES["linear"], X, y[:, None], family=family)
    assert_close(model.predict(X), fp.fit(CASES["linear"], X, y, family=family).predict(X)[:, None], 1e-14)
