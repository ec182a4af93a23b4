"""Ill-conditioned problems against exact arithmetic, and against a QR factorisation of the stored matrix."""

import warnings

import mpmath
import numpy as np
import pytest
from scipy import linalg, optimize, special
from statsmodels.datasets import longley

import fastphi as fp

pytestmark = pytest.mark.filterwarnings("ignore::fastphi.GapWarning")
RNG = np.random.default_rng(0)
INTEGERS = np.arange(21.0)
QUINTIC = np.polyval(np.ones(6), INTEGERS)
NARROW_X = RNG.uniform(-8.8, -3.1, 82)
LARGE_X = np.tile(np.arange(1, 21) * 150_000.0, 2)
# Modelled on the most difficult of NIST's Statistical Reference Datasets. Each is (X, y, degree, intercept).
PROBLEMS = {
    "degree 10 far from zero": (NARROW_X, 0.85 + 0.06 * np.tanh(NARROW_X + 6) + RNG.normal(0, 0.003, 82), 10, True),
    "exact quintic": (INTEGERS, QUINTIC, 5, True),
    "quintic in huge noise": (
        INTEGERS,
        QUINTIC + 1e4 * np.round(linalg.null_space(np.vander(INTEGERS - 10, 6).T)[:, 3] * 1e4),
        5,
        True,
    ),
    "large x": (LARGE_X, 7e-4 + 7e-7 * LARGE_X - 3e-15 * LARGE_X**2 + RNG.normal(0, 2e-4, 40), 2, True),
    "no intercept": (INTEGERS + 60, INTEGERS + 130, 3, False),
    "collinear columns": (longley.load().exog.to_numpy(), longley.load().endog.to_numpy(), 1, True),
}


def fit_exactly(X, y, degree, intercept):
    with mpmath.workdps(120):
        design = [
            [1] * intercept + [mpmath.mpf(x) ** k for x in row for k in range(1, degree + 1)]
            for row in X.reshape(len(X), -1)
        ]
        phi = mpmath.matrix(design)
        target = mpmath.matrix(y.tolist())
        inverse = (phi.T * phi) ** -1
        coef = inverse * (phi.T * target)
        variance = mpmath.norm(phi * coef - target) ** 2 / (phi.rows - phi.cols)
        return np.array([[float(coef[j]), float(mpmath.sqrt(variance * inverse[j, j]))] for j in range(phi.cols)]).T


def split_into_chunks(X, y, size):
    return lambda: ((X[start : start + size], y[start : start + size]) for start in range(0, len(X), size))


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("chunked", [False, True])
def test_coefficients_to_twelve_digits(name, chunked):
    X, y, degree, intercept = PROBLEMS[name]
    model = fp.fit(fp.Polynomial(degree), *([split_into_chunks(X, y, 5)] if chunked else [X, y]), intercept=intercept)
    coef, stderr = fit_exactly(X, y, degree, intercept)
    np.testing.assert_allclose(model.coef, coef, rtol=1e-12 if chunked else 1e-13)
    np.testing.assert_allclose(model.stderr, stderr, rtol=1e-9, atol=1e-10 * (name == "exact quintic"))


@pytest.mark.parametrize(
    "basis",
    [
        fp.Gaussian(20, 0.15),
        fp.Gaussian(30, 0.5),
        fp.Sigmoid(60),
        fp.Sigmoid(20, 0.2),
        fp.Tanh(25, 0.5),
        fp.Chebyshev(12, (-1, 3)),
    ],
    ids=repr,
)
@pytest.mark.parametrize(("row_count", "chunk_size"), [(300, None), (150_000, None), (20_000, 3000)])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_ill_conditioned_bases_fit_as_well_as_qr(basis, row_count, chunk_size, noise):
    rng = np.random.default_rng(1)
    x = np.sort(rng.random(row_count))
    y = np.sin(9 * x) + noise * rng.normal(size=row_count)
    model = fp.fit(basis, *([split_into_chunks(x, y, chunk_size)] if chunk_size else [x, y]))
    phi = fp.reference.design_matrix(model.basis, x)
    min_residual = np.linalg.norm(phi @ linalg.lstsq(phi, y, cond=1e-14, lapack_driver="gelsy")[0] - y)
    assert np.linalg.norm(model.predict(x) - y) <= (
        1.01 * min_residual if noise else 3 * min_residual + 1e-13 * row_count**0.5
    )


def test_an_ill_conditioned_logistic_fit():
    rng = np.random.default_rng(2)
    x = rng.random(5000)
    y = rng.logistic(size=5000) < 2 * np.sin(9 * x)
    model = fp.fit(fp.Gaussian(14, 0.3), x, y, family="bernoulli")
    orthogonal, _ = np.linalg.qr(fp.reference.design_matrix(model.basis, x))
    assert model.converged
    assert model.log_likelihood == pytest.approx(
        fp.fit(fp.Linear(), orthogonal, y, family="bernoulli", intercept=False).log_likelihood, abs=1e-2
    )


def test_update_of_an_ill_conditioned_fit():
    x = np.random.default_rng(0).random(2000)
    y = np.sin(9 * x)
    basis = fp.Gaussian(20, 0.2).bind(x)
    updated = fp.fit(basis, x[:900], y[:900]).update(x[900:], y[900:])
    assert np.abs(updated.predict(x) - fp.fit(basis, x, y).predict(x)).max() < 1e-9


def test_a_ridge_on_powers_of_a_large_x():
    x = np.arange(1990.0, 2021)
    y = np.sin(x / 5)
    with mpmath.workdps(80):
        phi = mpmath.matrix([[mpmath.mpf(v) ** k for k in range(5)] for v in x])
        coef = mpmath.lu_solve(phi.T * phi + mpmath.diag([0, 1, 1, 1, 1]), phi.T * mpmath.matrix(y.tolist()))
        expected = np.array((phi * coef).tolist(), float)[:, 0]
    np.testing.assert_allclose(fp.fit(fp.Polynomial(4), x, y, penalty=1.0).predict(x), expected, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-150, 1e-30, 1e30, 1e150])
def test_extreme_units(scale):
    x = np.linspace(1, 2, 50)
    for basis in (fp.Polynomial(4), fp.Gaussian(6), fp.BSpline(6)):
        unscaled = fp.fit(basis, x, np.sin(3 * x))
        scaled = fp.fit(basis, scale * x, scale * np.sin(3 * x))
        np.testing.assert_allclose(scaled.predict(scale * x) / scale, unscaled.predict(x), atol=1e-10)


def test_the_log_likelihood_is_exact_with_an_outlier_of_zero_curvature():
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(30_000, 2)) ** 2
    y = rng.gamma(3, np.exp(np.sin(2 * np.tanh(X[:, 0] / 4)) + np.tanh(X[:, 1] / 4) / 2))
    model = fp.fit(fp.Sigmoid(4, on=0) * fp.Polynomial(4, on=1), X, y, family="gamma", intercept=False)
    eta = model.linear_predictor(X)

    def compute_loss(shape):
        return -np.sum(shape * (np.log(shape * y) - eta - y * np.exp(-eta)) - np.log(y) - special.gammaln(shape))

    assert model.log_likelihood == pytest.approx(-optimize.minimize_scalar(compute_loss, bounds=(0.1, 9)).fun, rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_wide_bases_on_skewed_rows_reach_one_optimum(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 1, 400)
    y = rng.gamma(3, np.exp(np.sin(2 * np.tanh(x))))
    basis = fp.Tanh(14).bind(x)
    for family in ("normal", "gamma"):
        exact = fp.fit(basis, x, y, family=family).history[-1]
        assert fp.fit(basis, split_into_chunks(x, y, 90), family=family).history[-1] == pytest.approx(exact, rel=1e-4)
        with warnings.catch_warnings(action="ignore", category=fp.ConvergenceWarning):
            assert fp.fit(basis, x, y, family=family, solver="sgd").history[-1] == pytest.approx(exact, rel=1e-3)
