"""Quantile regression and Student's t: convergence from hard inputs, standard errors and weights."""

import numpy as np
import pytest
from cases import assert_close
from scipy import optimize, stats

import fastphi as fp

MEDIAN, UPPER, STUDENT = fp.Quantile(0.5), fp.Quantile(0.9), fp.StudentT()


def compute_pinball_loss(residuals, q):
    return np.sum(residuals * (q - (residuals < 0)))


def minimize_pinball_loss(design, y, q):
    """The minimum, from the dual linear program."""
    return -optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(q - 1, q)).fun


def split_into_chunks(x, y, row_count):
    return lambda: (
        (x[start : start + row_count], y[start : start + row_count]) for start in range(0, len(y), row_count)
    )


def draw_noise(family, rng, row_count):
    """Noise whose fitted location is 0."""
    if family.name == "student_t":
        return rng.standard_t(4, row_count)
    return rng.normal(size=row_count) - stats.norm.ppf(family.q)


@pytest.mark.parametrize("q", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("link", ["identity", "log", "inverse"])
@pytest.mark.parametrize("basis", [fp.Linear(), fp.BSpline(6)], ids=repr)
@pytest.mark.parametrize("outlier", [0, 1e9])
def test_a_quantile_is_stationary_under_every_link(q, link, basis, outlier):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    y = np.exp(1 + x / 2 + rng.normal(size=600))
    y[y.argmax()] += outlier
    model = fp.fit(basis, x, y, family=fp.Quantile(q, link=link), penalty=0)
    mean = model.predict(x)
    link_slopes = mean ** {"identity": 0, "log": 1, "inverse": 2}[link]
    jacobian = fp.design_matrix(model.basis, x) * link_slopes[:, None]
    assert model.converged and np.mean(y < mean) == pytest.approx(q, abs=0.03)
    residuals = np.minimum(y - mean, 100)  # or the outlier's loss would hide that of all other rows
    assert compute_pinball_loss(residuals, q) <= 1.001 * minimize_pinball_loss(jacobian, residuals, q)


def test_a_quantile_that_the_link_cannot_reach_warns(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=300), rng.poisson(0.5, 300)
    with pytest.warns(fp.BoundaryWarning, match="link='log' reaches only as the coefficients diverge"):
        model = fp.fit(fp.Linear(), x, y, family=fp.Quantile(0.1, link="log"))
    model.save(tmp_path / "model")
    assert fp.load(tmp_path / "model").predict(x).max() < 1e-6


@pytest.mark.parametrize("family", [MEDIAN, STUDENT], ids=repr)
@pytest.mark.parametrize("noise", ["outlier", "cauchy"])
def test_auto_finds_the_curve_despite_outliers(family, noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 1000)
    y = np.sin(x) + 0.3 * (rng.standard_cauchy(1000) if noise == "cauchy" else rng.normal(size=1000))
    if noise == "outlier":
        y[5] = 99_999
    model = fp.fit(fp.Auto(), x, y, family=family)
    assert model.converged and np.sqrt(np.mean((model.predict(x) - np.sin(x)) ** 2)) < 0.06


def test_auto_does_not_overfit_an_extreme_quantile():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(11_000, 4))
    y = np.sin(X[:, 0]) + X[:, 1] / 2 + rng.normal(size=len(X))
    model = fp.fit(fp.Auto(), X[:1000], y[:1000], family=fp.Quantile(0.99))
    assert model.edf < 25 and 0.005 < np.mean(y[1000:] > model.predict(X[1000:])) < 0.02


@pytest.mark.parametrize("family", [UPPER, STUDENT], ids=repr)
@pytest.mark.parametrize("seed", [8, 11])
def test_sorted_chunks_equal_one_array_for_a_heavy_tailed_column_with_a_gap(family, seed):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.standard_cauchy(2000))
    x[1400:] += 6
    y = x + rng.standard_t(3, 2000)
    in_memory = fp.fit(fp.BSpline(15), x, y, family=family, penalty="auto")
    chunked = fp.fit(in_memory.basis, split_into_chunks(x, y, 500), family=family, penalty="auto")
    assert in_memory.converged and chunked.converged
    np.testing.assert_allclose(chunked.predict(x)[20:-20], in_memory.predict(x)[20:-20], atol=0.02)


def test_a_lasso_whose_scale_collapses_does_not_report_convergence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 100))
    y = X[:, 0] + rng.standard_t(4, 40)
    with pytest.warns(fp.ConvergenceWarning), pytest.warns(fp.BoundaryWarning, match="scale is held"):
        assert not fp.fit(fp.Linear(), X, y, family=STUDENT, penalty=fp.Lasso(0.1)).converged


def test_errors_of_a_median_follow_heteroscedastic_noise():
    errors = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 4, 500)
        errors.append(fp.fit(fp.Linear(), x, 1 + x + (0.1 + x**2) * rng.normal(size=500), family=MEDIAN).stderr)
    assert np.median(errors, 0) == pytest.approx([0.077, 0.197], rel=0.3)


@pytest.mark.parametrize("link", ["identity", "log"])
@pytest.mark.parametrize("noise_exponent", [0, -0.5])
def test_errors_of_a_weighted_quantile_equal_the_asymptotic_sandwich(link, noise_exponent):
    rng = np.random.default_rng(0)
    x, weight = rng.uniform(0, 2, 20_000), rng.lognormal(0, 0.7, 20_000)
    family, scales = fp.Quantile(0.9, link=link), 0.1 * (1 + x) * weight**noise_exponent
    mean = family.compute_mean(1 + x)
    model = fp.fit(fp.Linear(), x, mean + scales * draw_noise(family, rng, len(x)), family=family, sample_weight=weight)
    jacobian = np.column_stack([np.ones(len(x)), x]) * (mean[:, None] if link == "log" else 1)
    bread = np.linalg.inv(jacobian.T * weight * stats.norm.pdf(stats.norm.ppf(0.9)) / scales @ jacobian)
    meat = 0.9 * 0.1 * jacobian.T * weight**2 @ jacobian
    assert model.stderr == pytest.approx(np.sqrt(np.diag(bread @ meat @ bread)), rel=0.15)


@pytest.mark.parametrize("noise_exponent", [0, -0.5])
def test_errors_of_a_weighted_student_fit_match_the_scatter_of_estimates(noise_exponent):
    models = []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        x, weight = rng.uniform(-2, 2, 400), rng.lognormal(0, 1, 400)
        y = x + weight**noise_exponent * draw_noise(STUDENT, rng, 400)
        models.append(fp.fit(fp.Linear(), x, y, family=STUDENT, sample_weight=weight))
    scatter = np.std([model.coef for model in models], 0)
    assert np.mean([model.stderr for model in models], 0) == pytest.approx(scatter, rel=0.18)


@pytest.mark.parametrize("family", [MEDIAN, UPPER, STUDENT], ids=repr)
def test_smoothed_intervals_cover(family):
    coverages = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 4, 400)
        curve = np.sin(2 * x)
        model = fp.fit(fp.BSpline(12), x, curve + 0.5 * draw_noise(family, rng, 400), family=family, penalty="auto")
        lower, upper = model.interval(x)
        coverages.append(np.mean((lower < curve) & (curve < upper)))
    assert 0.92 < np.mean(coverages) < 0.98


@pytest.mark.parametrize("family", [MEDIAN, STUDENT], ids=repr)
@pytest.mark.parametrize("weight", [0.1, 7.0])
def test_equal_precision_weights_change_nothing(family, weight):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 400)
    y = np.sin(2 * x) + draw_noise(family, rng, 400)
    options = {"family": family, "penalty": "auto"}
    weighted = fp.fit(fp.BSpline(8), x, y, sample_weight=np.full(400, weight), **options)
    assert_close(weighted.interval(x), fp.fit(fp.BSpline(8), x, y, **options).interval(x), 1e-4)
