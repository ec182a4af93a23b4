"""`penalty="auto"` against mgcv, and the coverage of intervals."""

import tracemalloc

import numpy as np
import pytest
from cases import FAMILIES, assert_close, generate_targets
from scipy import stats
from scipy.special import expit

import fastphi as fp

# These rows need no random numbers, so R makes the same ones. The values are from mgcv 1.8-41:
#
# i <- 1:600; a <- (i * 0.6180339887) %% 1; b <- (i * 0.7548776662) %% 1; u <- (i * i * 0.4142135624) %% 1
# eta <- sin(6 * a) + 2 * (b - 0.5)^2; draws <- list(gaussian = eta + 0.5 * qnorm(u), binomial = u < plogis(eta),
#                                                    poisson = qpois(u, exp(eta)))
# B <- function(x) splines::splineDesign((-3:12) / 9, x)[, -1]
# S <- lapply(2:1, function(k) crossprod(diff(diag(12), differences = k)[, -1]))
# for (family in names(draws)) {
#   fit <- gam(y ~ A + C, family, list(y = draws[[family]], A = B(a), C = B(b)), method = "REML",
#              paraPen = list(A = S, C = S))
#   at <- list(A = B(c(0.1, 0.5, 0.8)), C = B(c(0.9, 0.4, 0.05)))
#   print(c(sum(fit$edf), unlist(predict(fit, at, se.fit = TRUE))))
# }
MGCV = {
    # edf, η at the three points, and its standard errors
    "normal": (11.3626, 0.8642103, 0.2099744, -0.7009, 0.06982738, 0.06265624, 0.07419963),
    "bernoulli": (5.704802, 0.5826861, 0.1253659, -0.5493942, 0.2016903, 0.1839609, 0.1923132),
    "poisson": (10.42079, 0.9001298, 0.1965826, -0.6510463, 0.09402341, 0.1025132, 0.1477787),
}


@pytest.mark.parametrize("family", MGCV)
def test_against_mgcv(family):
    i = np.arange(1, 601)
    a = (i * 0.6180339887) % 1
    b = (i * 0.7548776662) % 1
    u = (i * i * 0.4142135624) % 1
    eta = np.sin(6 * a) + 2 * (b - 0.5) ** 2
    y = {
        "normal": eta + 0.5 * stats.norm.ppf(u),
        "bernoulli": u < expit(eta),
        "poisson": stats.poisson.ppf(u, np.exp(eta)),
    }
    basis = fp.BSpline(12, knots=np.linspace(0, 1, 10))
    model = fp.fit(basis, np.column_stack([a, b]), y[family], family=family, penalty="auto")
    points = np.array([[0.1, 0.9], [0.5, 0.4], [0.8, 0.05]])
    edf, *expected = MGCV[family]
    upper = [model.family.link_function.compute_eta(mean) for mean in model.interval(points, level=0.6826895)[1]]
    # mgcv also differentiates the Hessian with respect to λ. Only for the normal family is that derivative 0.
    tolerance = 1e-4 if family == "normal" else 0.02
    assert model.edf == pytest.approx(edf, rel=tolerance)
    assert model.linear_predictor(points) == pytest.approx(expected[:3], abs=tolerance)
    assert upper - model.linear_predictor(points) == pytest.approx(expected[3:], rel=max(tolerance, 2e-3))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("penalty", [0.0, "auto"])
def test_intervals_cover(family, penalty):
    grid = np.linspace(0.02, 0.98, 25)
    is_covered = {"mean": [], "observation": []}
    for seed in range(120):
        x = np.random.default_rng(seed).random(800)
        y = generate_targets(family, np.sin(5 * x), 1000 + seed)
        model = fp.fit(fp.BSpline(9), x, y, family=family, penalty=penalty)
        true_values = {
            "mean": model.family.compute_mean(np.sin(5 * grid)),
            "observation": generate_targets(family, np.sin(5 * grid), 2000 + seed),
        }
        for kind, values in true_values.items():
            lower, upper = model.interval(grid, kind=kind)
            is_covered[kind].append((lower <= values) & (values <= upper))
    assert 0.93 < np.mean(is_covered["mean"]) < 0.975
    max_coverage = 0.965 if family in ("normal", "gamma") else 1  # intervals for discrete targets are conservative
    assert 0.935 < np.mean(is_covered["observation"]) <= max_coverage


@pytest.mark.parametrize("basis", [fp.BSpline(20), fp.Gaussian(20), fp.Sigmoid(15), fp.Chebyshev(10)], ids=repr)
def test_a_linear_trend_gets_few_degrees_of_freedom(basis):
    rng = np.random.default_rng(0)
    x = rng.random(2000)
    model = fp.fit(basis, x, 2 * x + rng.normal(size=x.size), penalty="auto")
    assert model.edf < 0.6 * len(model.coef)
    assert np.abs(model.predict(x) - 2 * x).max() < 0.2


@pytest.mark.parametrize("basis", [fp.BSpline(20), fp.BSpline(20, knots="quantile"), fp.Gaussian(20)], ids=repr)
def test_an_outlier_in_x_does_not_distort_the_curve(basis):
    rng = np.random.default_rng(0)
    x = np.append(rng.random(2000), 5)
    model = fp.fit(basis, x, np.sin(3 * x) + rng.normal(0, 0.3, x.size), penalty="auto")
    assert np.abs(model.predict(x[:-1]) - np.sin(3 * x[:-1])).max() < (0.2 if "quantile" in repr(basis) else 0.1)
    assert np.abs(model.predict(np.linspace(1, 5, 50))).max() < 5


@pytest.mark.parametrize("seed", [10, 14])  # the optimal λ is very small; the criterion has two minima
def test_a_skewed_column_is_not_oversmoothed(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.exponential(size=150_000) ** 2, rng.random(150_000)])
    y = np.sin(2 * np.tanh(X[:, 0] / 4)) + X[:, 1] / 2 + rng.normal(0, 0.5, len(X))
    basis = fp.BSpline(4, on=0) * fp.BSpline(4, on=1)
    errors = [np.std(y - fp.fit(basis, X, y, penalty=penalty).predict(X)) for penalty in ("auto", 1e-9)]
    assert errors[0] < 1.002 * errors[1]


@pytest.mark.parametrize("penalty", [None, "auto"])
@pytest.mark.parametrize(
    "basis",
    [
        fp.Polynomial(2, on=0) * fp.Categorical(2, range(8)) + fp.Categorical(2, range(8)),
        fp.Polynomial(3, on=0) * fp.Linear(on=1) + fp.Polynomial(3, on=0) + fp.Linear(on=1, shrink=True),
        fp.Linear(on=0) * fp.BSpline(6, knots=np.linspace(0, 1, 4), on=1),
        fp.Polynomial(3, interactions=True, on=[0, 1]) + fp.Categorical(3, range(600)),
    ],
    ids=range(4),
)
def test_update_equals_one_fit_as_the_range_grows(basis, penalty):
    rng = np.random.default_rng(0)
    X = np.column_stack(
        [np.linspace(2015, 2025, 3000), rng.random(3000), rng.integers(8, size=3000), np.arange(3000) % 600]
    )
    y = np.sin(X[:, 0] / 3) * (X[:, 1] + X[:, 2] / 8) + rng.normal(0, 0.3, 3000)
    model = fp.fit(basis, X[:1500], y[:1500], penalty=penalty).update(X[1500:], y[1500:])
    expected = fp.fit(basis, X, y, penalty=penalty)
    assert model.edf == pytest.approx(expected.edf, abs=1e-4)
    assert_close(list(model.contributions(X).values()), list(expected.contributions(X).values()), 1e-6)


def test_five_relevant_terms_among_two_hundred():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 200))
    truth = np.sin(6 * X[:, :5]).sum(1)
    model = fp.fit(fp.BSpline(6), X[:3000], truth[:3000] + rng.normal(0, 0.5, 3000), penalty="auto")
    assert model.edf < 100
    assert np.std(model.predict(X[3000:]) - truth[3000:]) < 0.11


def test_peak_memory_is_below_seventeen_hessians():
    x = np.random.default_rng(0).random(5000)
    fp.fit(fp.Gaussian(30), x, np.sin(30 * x), penalty="auto")
    tracemalloc.start()
    fp.fit(fp.Gaussian(1000), x, np.sin(30 * x) + np.random.default_rng(1).normal(size=5000), penalty="auto")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 17 * 8 * 1000**2
