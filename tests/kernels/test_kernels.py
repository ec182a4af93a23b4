"""Every kernel against the NumPy reference."""

import mpmath
import numba
import numpy as np
import pytest
from cases import CASES, FAMILIES, assert_close, generate_coef, generate_data, generate_inputs
from scipy.interpolate import BSpline
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

import fastphi as fp
from fastphi.engine import gram_accumulator
from fastphi.kernels import formulas, gram_products

ROW_COUNTS = (1, 7, 8, 9, 63, 64, 65, 255, 257, 511, 513, 1030)  # around the sizes of a vector and of a tile
every_case = pytest.mark.parametrize("case", CASES)


def assert_quadratic_model_matches(objective, reference, coef):
    """Compare one Gram pass with the reference, each Hessian entry relative to its two diagonal entries.

    So a feature that is tiny in every row must keep its relative accuracy, and one that is 0 must be exactly 0.
    """
    positions = objective._objective.layout.positions
    model = objective._objective.compute_quadratic_model(coef[positions])
    expected_hessian = reference.hessian(coef)[np.ix_(positions, positions)]
    scales = np.sqrt(expected_hessian.diagonal())
    assert (np.abs(model.hessian.to_dense() - expected_hessian) <= 1e-12 * np.outer(scales, scales)).all()
    assert_close(model.gradient, reference.gradient(coef)[positions], 1e-12)
    assert model.loss == pytest.approx(objective._objective.compute_loss(coef[positions]), rel=1e-12)


def build_objectives(*args, **kwargs):
    return fp.Objective(*args, **kwargs), fp.reference.Objective(*args, **kwargs)


@every_case
def test_design_matrix(case):
    basis = CASES[case].bind(generate_inputs(300, seed=5))
    for row_count in ROW_COUNTS:
        X = generate_inputs(row_count) * [1.1, 1.1, 1, 1, 1]
        expected = fp.reference.design_matrix(basis, X)
        actual = fp.design_matrix(basis, X)
        assert actual.flags.c_contiguous and actual.shape == (row_count, basis.size + 1)
        np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=2e-14 * max(1, np.abs(expected).max()))
        sparse = fp.design_matrix(basis, X, sparse=True)
        sparse.check_format()
        np.testing.assert_array_equal(sparse.toarray(), actual)
        np.testing.assert_array_equal(fp.design_matrix(basis, X, dtype=np.float32), actual.astype(np.float32))
        np.testing.assert_array_equal(fp.design_matrix(basis, X, intercept=False), actual[:, 1:])
    assert len(set(basis.names)) == basis.size


@pytest.mark.parametrize(
    ("kind", "formula"),
    [(fp.Gaussian, lambda z: mpmath.exp(-z * z / 2)), (fp.Sigmoid, mpmath.sigmoid), (fp.Tanh, mpmath.tanh)],
)
def test_tails_keep_their_relative_accuracy(kind, formula):
    x = np.concatenate([sign * np.geomspace(1e-200, 1, 50) for sign in (-1, 1)] + [np.linspace(-700, 700, 3001)])
    with mpmath.workdps(30):
        expected = [float(formula(mpmath.mpf(z))) for z in x]
    np.testing.assert_allclose(fp.design_matrix(kind([0], 1), x)[:, 1], expected, rtol=2e-13, atol=1e-307)
    assert np.isfinite(fp.design_matrix(kind([0], 1e-3), [-1e308, 1e308])).all()


@every_case
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("row_count", [9, 513, 1030])
def test_objective(case, family, row_count):
    X, y = generate_data(row_count, family)
    rng = np.random.default_rng(row_count)
    extras = {
        "sample_weight": rng.integers(0, 4, row_count) * 0.7,
        "offset": rng.normal(0, 0.3, row_count),
        "penalty": 0.8,
    }
    options = {"family": family, "intercept": row_count != 513} | (extras if row_count < 1000 else {})
    actual, expected = build_objectives(CASES[case], X, y, **options)
    coef = generate_coef(actual) / 4
    vector = generate_coef(actual, 3)
    value, gradient = actual.value_and_gradient(coef)
    assert value == actual.value(coef) == pytest.approx(expected.value(coef), rel=1e-12)
    np.testing.assert_array_equal(gradient, actual.gradient(coef))
    assert_close(gradient, expected.gradient(coef), 1e-12)
    assert_close(actual.hessian(coef), expected.hessian(coef), 1e-12)
    assert_close(actual.hessian_product(coef, vector), expected.hessian_product(coef, vector), 1e-12)
    step = 1e-6 * vector
    assert (actual.value(coef + step) - actual.value(coef - step)) / 2 == pytest.approx(gradient @ step, rel=1e-5)


@every_case
def test_results_are_bitwise_equal_at_any_thread_count(case):
    X, y = generate_data(120_001, "bernoulli")
    basis = CASES[case].bind(X)
    reference = fp.reference.Objective(basis, X, y, family="bernoulli")
    coef = generate_coef(reference)
    results = []
    original_thread_count = numba.get_num_threads()
    for thread_count in (1, numba.config.NUMBA_NUM_THREADS):
        numba.set_num_threads(thread_count)
        try:
            objective = fp.Objective(basis, X, y, family="bernoulli")
            operator = fp.operator(basis, X)
            derivatives = [objective.gradient(coef), objective.hessian(coef)]
            results.append([*derivatives, fp.design_matrix(basis, X), operator @ coef, operator.T @ y])
        finally:
            numba.set_num_threads(original_thread_count)
    features = fp.reference.design_matrix(basis, X)
    references = [reference.gradient(coef), reference.hessian(coef), features, features @ coef, y @ features]
    for serial, parallel, expected in zip(*results, references, strict=True):
        assert np.array_equal(serial, parallel)
        assert serial.shape == expected.shape
        assert np.abs(serial - expected).max() <= 1e-11 * np.abs(expected).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_far_from_the_optimum(family):
    x = np.linspace(-300, 300, 101)
    _, y = generate_data(101, family)
    actual, expected = build_objectives(fp.Linear(), x, y, family=family)
    assert actual.value([0.1, 1]) == pytest.approx(expected.value([0.1, 1]), rel=1e-12)
    assert_close(actual.gradient([0.1, 1]), expected.gradient([0.1, 1]), 1e-12)


def test_hessian_of_a_large_category():
    X, y = generate_data(3000, "poisson")
    X[:, 4] = np.random.default_rng(0).integers(700, size=3000)
    basis = fp.Categorical(on=[4, 3]) + fp.BSpline(6, on=0) + fp.Polynomial(2, on=1)
    actual, expected = build_objectives(basis, X, y, family="poisson")
    assert_close(actual.hessian(generate_coef(actual)), expected.hessian(generate_coef(actual)), 1e-12)


@pytest.mark.parametrize("spline_count", [1, 2, 3, 4, 6, 9])
@pytest.mark.parametrize(
    "other_terms",
    [0, fp.Polynomial(4, on=0), fp.Categorical(on=9) + fp.BSpline(9, degree=5, on=1), fp.Categorical(on=10)],
    ids=["alone", "dense", "narrow", "many levels"],
)
def test_hessian_of_several_splines(spline_count, other_terms):
    rng = np.random.default_rng(spline_count)
    X = np.column_stack([rng.normal(size=(4003, 9)), rng.integers(3, size=4003), np.arange(4003) % 600])
    y = rng.poisson(2, 4003)
    basis = sum([other_terms, *(fp.BSpline(4 + k, on=k) for k in range(spline_count))])
    actual, expected = build_objectives(basis, X, y, family="poisson")
    assert_close(actual.hessian(generate_coef(actual)), expected.hessian(generate_coef(actual)), 1e-12)


@pytest.mark.parametrize("spline_count", [1, 2, 3, 4, 5, 9])
@pytest.mark.parametrize("kind", ["plain", "weighted", "no intercept", "skewed", "on knots", "outside"])
def test_least_squares_gram_of_uniform_cubics(spline_count, kind):
    rng = np.random.default_rng(spline_count)
    row_count = 40_003
    X = rng.random((row_count, spline_count))
    y = rng.normal(size=row_count)
    X = {"skewed": 0.81 * X**9, "on knots": rng.choice(np.linspace(0, 1, 6)[:4], X.shape)}.get(kind, X)
    if kind == "outside":
        X[-1, -1] += 2
    options = {"sample_weight": rng.random(row_count), "offset": rng.random(row_count)} if kind == "weighted" else {}
    options["intercept"] = kind != "no intercept"
    basis = fp.BSpline(8, knots=np.linspace(0, 1, 6))
    actual, expected = build_objectives(basis, X, y, **options)
    coef = np.zeros(actual.size)
    coef[0] = 0.7 if options["intercept"] else 0.0
    assert_quadratic_model_matches(actual, expected, coef)
    assert actual.value(coef) == pytest.approx(expected.value(coef), rel=1e-12)


@pytest.mark.parametrize("interval", [(0, 1), (-0.7, 13.1), (18, 90)])
def test_uniform_cubics_are_exactly_zero_at_the_ends_of_their_support(interval):
    knots = np.linspace(*interval, 14)
    features = fp.design_matrix(fp.BSpline(16, knots=knots), knots, intercept=False)
    expected = sum(np.eye(14, 16, k) * value for k, value in enumerate([1 / 6, 2 / 3, 1 / 6]))
    np.testing.assert_allclose(features, expected, rtol=3e-14, atol=0)


def test_polynomials_are_in_scikit_learns_order():
    X = generate_inputs(50)
    transformer = PolynomialFeatures(3)
    basis = fp.Polynomial(3, interactions=True).bind(X)
    np.testing.assert_allclose(fp.design_matrix(basis, X), transformer.fit_transform(X), rtol=1e-14)
    assert basis.names == list(transformer.get_feature_names_out()[1:])


@pytest.mark.parametrize("degree", [0, 1, 3, 5])
@pytest.mark.parametrize("size", [8, 70])
def test_splines_equal_scikit_learns_and_scipys(degree, size):
    X = generate_inputs(400)[:, :2]
    actual = fp.design_matrix(fp.BSpline(size, degree).bind(X), X, intercept=False)
    inner = (X.max(0) > X).all(1)
    assert_close(actual[inner], SplineTransformer(size - degree + 1, degree).fit_transform(X)[inner], 1e-12)
    inner_knots = np.sort(np.random.default_rng(0).uniform(-2, 2, size - degree - 1))
    knots = np.concatenate([[-2] * (degree + 1), inner_knots, [2] * (degree + 1)])
    actual = fp.design_matrix(fp.BSpline(size, degree, knots), X[:, 0], intercept=False)
    assert_close(actual, BSpline.design_matrix(X[:, 0], knots, degree).toarray(), 1e-12)


@pytest.mark.parametrize("extrapolate", ["linear", "constant", "periodic"])
def test_splines_extrapolate_like_scikit_learns(extrapolate):
    x = np.linspace(0, 3, 40)[:, None]
    x_new = np.linspace(-4, 8, 77)[:, None]
    basis = fp.BSpline(6, period=3) if extrapolate == "periodic" else fp.BSpline(9, extrapolate=extrapolate)
    expected = SplineTransformer(7, extrapolation=extrapolate).fit(x).transform(x_new)
    assert_close(fp.design_matrix(basis.bind(x), x_new, intercept=False), expected, 1e-12)


@pytest.mark.parametrize(
    "basis",
    [
        fp.BSpline(7, on=[0, 1])
        + fp.BSpline(6, on=0) * fp.BSpline(5, on=1)
        + fp.BSpline(5, on=2) * fp.BSpline(8, on=0),
        fp.BSpline(5, 2, on=0) * fp.BSpline(6, 4, on=1) + fp.Categorical(on=3) + fp.Polynomial(14, on=2),
        fp.BSpline(6, period=3, on=0) * fp.BSpline(5, on=1) * fp.Categorical(on=4)
        + fp.Categorical(on=3) * fp.Gaussian(13, on=2),
        fp.Gaussian(61, on=[0, 1]) + fp.Linear(on=2) + fp.BSpline(6, on=2),
    ],
    ids=["products", "odd widths", "three factors", "many Gaussians"],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_hessian_of_wide_terms(basis, intercept, monkeypatch):
    X, y = generate_data(9003, "poisson")
    X[:, 1] = np.exp(X[:, 1])
    select_local_method = gram_accumulator.select_local_method
    modes = []

    def select_and_record(*args):
        mode, scratch_size = select_local_method(*args)
        modes.append(mode)
        return mode, scratch_size

    monkeypatch.setattr(gram_accumulator, "_MIN_TRUNCATION_PRODUCTS", 0)
    monkeypatch.setattr(gram_accumulator, "select_local_method", select_and_record)
    actual, expected = build_objectives(basis, X, y, family="poisson", intercept=intercept)
    assert_quadratic_model_matches(actual, expected, generate_coef(actual) / 999)
    assert modes == [gram_products.USE_STRIPS]


@pytest.mark.parametrize("size", [4, 9, 70])
@pytest.mark.parametrize("extrapolate", ["linear", "constant"])
def test_cubics_on_uneven_knots(size, extrapolate):
    rng = np.random.default_rng(size)
    knots = np.cumsum(rng.lognormal(0, 1, size + 4))
    x = np.append(knots, rng.uniform(0, knots[-1], 999))
    basis = fp.BSpline(size, knots=knots, extrapolate=extrapolate)
    assert formulas.fill_cubic in fp.Objective(basis, x, x)._objective.layout.routines
    assert_close(fp.design_matrix(basis, x), fp.reference.design_matrix(basis, x), 1e-13)
