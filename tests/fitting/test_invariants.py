"""What must not change a fit."""

import numpy as np
import pytest
from cases import FAMILIES, assert_close, generate_data
from hypothesis import given, settings
from hypothesis import strategies as st

import fastphi as fp

pytestmark = pytest.mark.filterwarnings("ignore::fastphi.GapWarning")
BASIS_FACTORIES = [
    lambda on: fp.Linear(on=on),
    lambda on: fp.Polynomial(4, on=on),
    lambda on: fp.Legendre(3, on=on),
    lambda on: fp.Gaussian(6, on=on),
    lambda on: fp.Sigmoid(4, on=on),
    lambda on: fp.Tanh(4, on=on),
    lambda on: fp.BSpline(6, on=on),
    lambda on: fp.BSpline(5, knots="quantile", on=on),
    lambda on: fp.Radial(5, on=[on, 2]),
    lambda on: fp.Polynomial(2, True, on=[on, 2]),
    lambda on: fp.BSpline(4, on=on) * fp.Categorical(on=4),
]
factories = st.sampled_from(BASIS_FACTORIES)
bases = st.builds(lambda first, second: first(0) + second(1) + fp.Categorical(on=3), factories, factories)


def with_random_models(*strategies):
    common = bases, st.sampled_from(FAMILIES), st.sampled_from([0.0, "auto"]), st.integers(0, 999)
    return lambda test: settings(max_examples=30, deadline=None, derandomize=True)(given(*common, *strategies)(test))


def assert_same(a, b, X, other_X=None):
    assert_close(a.linear_predictor(X), b.linear_predictor(X if other_X is None else other_X), 1e-6)
    assert a.log_likelihood == pytest.approx(b.log_likelihood, rel=1e-7)
    assert a.edf == pytest.approx(b.edf, abs=1e-3)


@with_random_models(st.integers(-9, 9), st.sampled_from([0, -3, 2000, 1e6]))
def test_units_and_origin(basis, family, penalty, seed, power, origin):
    X, y = generate_data(1200, family, seed)
    transformed_X = X.copy()
    transformed_X[:, :3] = (X[:, :3] + origin) * [10.0**power, 3.7, 10.0**-power]
    expected = fp.fit(basis, X, y, family=family, penalty=penalty)
    assert_same(expected, fp.fit(basis, transformed_X, y, family=family, penalty=penalty), X, transformed_X)


@with_random_models()
def test_order_of_rows(basis, family, penalty, seed):
    X, y = generate_data(1200, family, seed)
    order = np.argsort(X[:, seed % 5])
    expected = fp.fit(basis, X, y, family=family, penalty=penalty)
    assert_same(expected, fp.fit(basis, X[order], y[order], family=family, penalty=penalty), X)


@with_random_models()
def test_frequency_weights_equal_repeated_rows(basis, family, penalty, seed):
    X, y = generate_data(1200, family, seed)
    counts = np.random.default_rng(seed).integers(0, 4, 1200)
    weighted = fp.fit(basis, X, y, family=family, penalty=penalty, sample_weight=counts, weight_type="frequency")
    assert_same(weighted, fp.fit(basis, X.repeat(counts, 0), y.repeat(counts), family=family, penalty=penalty), X)


@with_random_models(st.lists(st.integers(0, 1200), max_size=5))
def test_chunks(basis, family, penalty, seed, cuts):
    X, y = generate_data(1200, family, seed)
    order = np.argsort(X[:, seed % 5])
    chunks = [(X[indices], y[indices]) for indices in np.split(order, sorted(cuts))]
    assert_same(
        fp.fit(basis, X, y, family=family, penalty=penalty),
        fp.fit(basis, lambda: chunks, family=family, penalty=penalty),
        X,
    )


@with_random_models(st.sampled_from([0, 5, 2000]), st.booleans())
def test_coefficients_reproduce_the_linear_predictor(basis, family, penalty, seed, origin, intercept):
    X, y = generate_data(1200, family, seed)
    X[:, :3] += origin
    model = fp.fit(basis, X, y, family=family, penalty=penalty, intercept=intercept)
    design = fp.design_matrix(model.basis, X, intercept=intercept)
    rounding = np.finfo(float).eps * np.abs(design) @ np.abs(model.coef)
    assert (np.abs(design @ model.coef - model.linear_predictor(X)) <= 32 * rounding + 1e-14).all()
