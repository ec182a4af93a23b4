"""A table of bases, and data for them, shared by the tests, the quick benchmarks and the asv suite."""

import numpy as np

import fastphi as fp

FAMILIES = ("normal", "bernoulli", "poisson", "gamma")


def compute_waves(x):
    return np.stack([np.sin(k * x + k) * np.exp(-0.1 * x**2) for k in range(1, 9)], 1)


# Columns 0 to 2 are numbers; 3 and 4 have the labels 0 … 4 and 0 … 2.
CASES = {
    "linear": fp.Linear(on=[0, 1, 2]),
    "polynomial": fp.Polynomial(4, on=[0, 1]),
    "interactions": fp.Polynomial(3, interactions=True, on=[0, 1, 2]),
    "chebyshev": fp.Chebyshev(20, on=0),
    "legendre": fp.Legendre(4, interactions=True, on=[0, 1]),
    "hermite": fp.Hermite(4, interactions=True, on=[0, 2]),
    "gaussian": fp.Gaussian(24, on=0),
    "sigmoid": fp.Sigmoid(13, on=[0, 1]),
    "tanh": fp.Tanh(17, on=1),
    "radial": fp.Radial(11, on=[0, 1, 2]),
    "bspline": fp.BSpline(16, on=[0, 1]),
    "quantile_spline": fp.BSpline(7, degree=2, knots="quantile", on=1),
    "periodic_spline": fp.BSpline(9, period=1.5, on=0),
    "fourier": fp.Fourier(9, period=4.5, on=0),
    "categorical": fp.Categorical(on=[3, 4]),
    "custom": fp.Custom(compute_waves, on=0),
    "surface": fp.BSpline(5, on=0) * fp.BSpline(6, degree=4, on=1),
    "by_level": fp.Fourier(2, period=4, on=0) * fp.Categorical(on=3) * fp.BSpline(4, degree=1, on=2),
    "mixed": fp.Categorical(on=4)
    + (fp.Polynomial(2, on=0) + fp.Tanh([-1, 0.5], 0.7, on=1)) * (fp.Gaussian(3, on=2) + fp.Categorical(on=3))
    + fp.BSpline(6, on=1),
}


def generate_inputs(row_count, seed=0):
    rng = np.random.default_rng(seed)
    numeric_columns = rng.uniform(-2, 2, (row_count, 3))
    return np.column_stack([numeric_columns, rng.integers(5, size=row_count), rng.integers(3, size=row_count)])


def generate_targets(family, eta, seed=1):
    rng = np.random.default_rng(seed)
    if family == "normal":
        return eta + rng.normal(0, 0.5, len(eta))
    if family == "bernoulli":
        return (rng.logistic(size=len(eta)) < eta).astype(float)
    if family == "poisson":
        return rng.poisson(np.exp(eta)).astype(float)
    return rng.gamma(4, np.exp(eta) / 4)


def generate_data(row_count, family="normal", seed=0):
    X = generate_inputs(row_count, seed)
    eta = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] - 0.2 * (X[:, 3] == 1)
    return X, generate_targets(family, eta, seed + 1)


def generate_coef(objective, seed=2):
    return np.random.default_rng(seed).normal(size=objective.size) / (2 * objective.size**0.5)


def assert_close(actual, expected, rtol):
    """Assert equality to within `rtol` times the largest magnitude in `expected`."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=rtol * np.max(np.abs(expected)))
