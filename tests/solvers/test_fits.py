"""Fits against scikit-learn, statsmodels and the defining formulas."""

import pickle
import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
from cases import CASES, FAMILIES, assert_close, generate_data, generate_inputs, generate_targets
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression, Ridge

import fastphi as fp

PEER_FAMILIES = {
    "normal": sm.families.Gaussian(),
    "bernoulli": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
FULL_RANK = fp.Polynomial(3, on=0) + fp.Gaussian(5, on=1) + fp.Fourier(1, 4, on=2) * fp.Linear(on=0)


def assert_optimal(model, X, y, tolerance=1e-8, **options):
    """One Newton step of the reference changes η by less than `tolerance`."""
    objective = fp.reference.Objective(model.basis, X, y, family=model.family, intercept=model.intercept, **options)
    step = np.linalg.lstsq(objective.hessian(model.coef), objective.gradient(model.coef), rcond=1e-13)[0]
    assert np.abs(fp.design_matrix(model.basis, X, intercept=model.intercept) @ step).max() < tolerance
    assert model.converged and model.history[-1] == pytest.approx(objective.value(model.coef), rel=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("intercept", [True, False])
def test_against_statsmodels(family, intercept):
    X, y = generate_data(900, family)
    rng = np.random.default_rng(0)
    sample_weight = rng.integers(1, 4, 900)
    offset = rng.normal(0, 0.2, 900)
    options = {"sample_weight": sample_weight, "weight_type": "frequency", "offset": offset, "intercept": intercept}
    model = fp.fit(FULL_RANK, X, y, family=family, **options)
    phi = fp.reference.design_matrix(model.basis, X, intercept=intercept)
    repeated = [np.repeat(a, sample_weight, 0) for a in (y, phi, offset)]
    peer = sm.GLM(*repeated[:2], PEER_FAMILIES[family], repeated[2]).fit(tol=1e-13, tol_criterion="params")
    assert_close(model.coef, peer.params, 1e-7)
    np.testing.assert_allclose(model.stderr, peer.bse, rtol=1e-6)
    log_likelihood = peer.llf
    size = phi.shape[1]
    if family == "gamma":  # statsmodels takes Pearson's dispersion, which is not the maximum-likelihood one
        log_likelihood = -optimize.minimize_scalar(
            lambda scale: -peer.llf_scaled(scale), bounds=(0.01, 9), options={"xatol": 1e-9}
        ).fun
    aic = 2 * (size + model.family.has_dispersion - log_likelihood)
    assert (model.log_likelihood, model.aic, model.edf) == pytest.approx((log_likelihood, aic, size), rel=1e-9)
    bounds = peer.get_prediction(phi[:20], offset=offset[:20]).conf_int()
    assert_close(np.column_stack(model.interval(X[:20], offset=offset[:20])), bounds, 1e-3)


def test_normal_intervals_equal_statsmodels():
    X, y = generate_data(40)
    model = fp.fit(fp.Polynomial(3, on=0), X, y)
    peer = sm.OLS(y, fp.design_matrix(model.basis, X)).fit().get_prediction()
    for kind in ("mean", "observation"):
        assert_close(np.column_stack(model.interval(X, 0.9, kind)), peer.conf_int(kind == "observation", 0.1), 1e-10)


@pytest.mark.parametrize("case", CASES)
def test_ridge_against_scikit_learn(case):
    X, y = generate_data(700)
    model = fp.fit(CASES[case], X, y, penalty=0.7)
    phi = fp.design_matrix(model.basis, X, intercept=False)
    peer = Ridge(0.7, solver="svd").fit(phi, y)
    assert_close(model.coef, np.append(peer.intercept_, peer.coef_), 1e-9)
    squares = np.linalg.svd(phi - phi.mean(0), compute_uv=False) ** 2
    assert model.edf == pytest.approx(1 + np.sum(squares / (squares + 0.7)))
    peer = LogisticRegression(alpha=0.7, solver="newton-cholesky", tol=1e-12).fit(phi, y > 0)
    assert_close(
        fp.fit(CASES[case], X, y > 0, family="bernoulli", penalty=0.7).coef,
        np.append(peer.intercept_, peer.coef_),
        1e-7,
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", FAMILIES)
def test_plain_maximum_likelihood(case, family):
    X, y = generate_data(6000, family)
    model = fp.fit(CASES[case], X, y, family=family)
    assert_optimal(model, X, y)
    assert model.edf == np.linalg.matrix_rank(fp.design_matrix(model.basis, X))


@pytest.mark.parametrize("family", FAMILIES[1:])
@pytest.mark.parametrize("order", ["random", "sorted"])
def test_large_fits_that_start_from_a_sample(family, order):
    X, y = generate_data(150_000, family)
    X[:4, 3] = 9  # a level that the sample will miss
    y[:4] = [1, 1, 1, 1 if family == "gamma" else 0]
    X[:, 2] = np.random.default_rng(0).standard_t(3, len(X))
    indices = np.argsort(y) if order == "sorted" else slice(None)
    basis = fp.Gaussian(12, on=0) + fp.BSpline(8, on=1) + fp.Categorical(on=3) + fp.Linear(on=2)
    assert_optimal(fp.fit(basis, X[indices], y[indices], family=family), X, y)


@pytest.mark.parametrize("solver", ["gd", "sgd", "lbfgs"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("n", "penalty"), [(500, 0.0), (3000, 2.0), (3000, "auto"), (120_000, 0.0)])
def test_first_order_solvers_on_unscaled_skewed_data(solver, family, n, penalty):
    X, y = generate_data(n, family)
    X[:, 0] = 1e3 * np.exp(X[:, 0])
    X[:, 1] = 1e-4 * X[:, 1] + 5
    basis = fp.Polynomial(3, on=0) + fp.Sigmoid(6, on=1) + fp.Categorical(on=3)
    exact, model = (fp.fit(basis, X, y, family=family, penalty=penalty, solver=s) for s in ("auto", solver))
    assert model.converged
    assert model.log_likelihood == pytest.approx(exact.log_likelihood, rel=1e-5)
    np.testing.assert_allclose(model.stderr, exact.stderr, rtol=2e-2)


@pytest.mark.parametrize(("family", "n"), [("normal", 200), ("normal", 30_000), ("bernoulli", 200)])
def test_gd_with_a_step_follows_the_plain_update_rule(family, n):
    X, y = generate_data(n, family)
    basis = fp.Polynomial(2, on=0) + fp.BSpline(5, on=1)
    iterates = []
    with pytest.warns(fp.ConvergenceWarning, match="max_iter=25"):
        model = fp.fit(
            basis, X, y, family=family, solver="gd", step=0.1 / n, max_iter=25, penalty=0.5, callback=iterates.append
        )
    objective = fp.reference.Objective(basis, X, y, family=family, penalty=0.5)
    expected = np.zeros(8)
    for coef, value in zip(iterates, model.history, strict=True):
        expected = expected - 0.1 / n * objective.gradient(expected)
        assert_close(coef, expected, 1e-12)
        assert value == pytest.approx(objective.value(expected), rel=1e-12)
    assert_close(model.coef, expected, 1e-12)
    assert not model.converged and len(iterates) == 25


def test_sgd_with_a_step_and_one_batch_is_gd():
    X, y = generate_data(100)
    options = {"step": 1e-3, "max_iter": 9, "penalty": 1.0, "start": np.arange(3.0)}
    with pytest.warns(fp.ConvergenceWarning):
        gd = fp.fit(fp.Polynomial(2, on=0), X, y, solver="gd", **options)
        sgd = fp.fit(fp.Polynomial(2, on=0), X, y, solver="sgd", batch_size=100, **options)
    assert_close(sgd.coef, gd.coef, 1e-12)


def test_sgd_follows_its_seed():
    X, y = generate_data(2000)
    first, repeated, reseeded = (fp.fit(CASES["gaussian"], X, y, solver="sgd", seed=seed).coef for seed in (1, 1, 2))
    assert np.array_equal(first, repeated) and not np.array_equal(first, reseeded)


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "gd"])
def test_start_is_in_the_users_units(solver):
    X, y = generate_data(500, "poisson")
    basis = fp.Polynomial(3, on=0) + fp.Linear(on=1) * fp.Polynomial(2, on=2)
    exact = fp.fit(basis, X + 3, y, family="poisson")
    assert len(fp.fit(basis, X + 3, y, family="poisson", solver=solver, start=exact.coef).history) == 1


@pytest.mark.parametrize("options", [{}, {"penalty": 1.0}, {"penalty": "auto"}, {"solver": "lbfgs"}], ids=str)
@pytest.mark.parametrize("case", ["bspline", "interactions"])
def test_several_outputs(case, options):
    X = generate_inputs(400)
    Y = np.column_stack([generate_targets("normal", np.sin(k * X[:, 0]), k) for k in range(6)])
    model = fp.fit(CASES[case], X, Y, **options)
    for k in (0, 5):
        single_output = fp.fit(CASES[case], X, Y[:, k], **options)
        for query in (
            lambda m: m.coef,
            lambda m: m.stderr,
            lambda m: m.predict(X),
            lambda m: m.derivative(X),
            lambda m: m.interval(X)[1],
        ):
            assert_close(query(model)[..., k], query(single_output), 1e-6)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
def test_terms_that_sum_to_one_have_mean_zero(family):
    X, y = generate_data(2000, family)
    sample_weight = np.random.default_rng(0).random(2000)
    model = fp.fit(fp.BSpline(6, on=0) + fp.Categorical(on=3), X, y, family=family, sample_weight=sample_weight)
    phi = fp.design_matrix(model.basis, X)
    constraints = np.zeros((2, 12))
    constraints[0, 1:7], constraints[1, 7:] = sample_weight @ phi[:, 1:7], sample_weight @ phi[:, 7:]
    np.testing.assert_allclose(constraints @ model.coef, 0, atol=1e-9)
    null_space = np.linalg.svd(constraints)[2][2:].T
    hessian = fp.reference.Objective(model.basis, X, y, family=family, sample_weight=sample_weight).hessian(model.coef)
    covariance = model.dispersion * null_space @ np.linalg.inv(null_space.T @ hessian @ null_space) @ null_space.T
    np.testing.assert_allclose(model.stderr, np.sqrt(covariance.diagonal()), rtol=1e-6)


def test_undetermined_coefficients_have_nan_errors():
    X, y = generate_data(100)
    X[:, 2] = 2 * X[:, 1]
    model = fp.fit(fp.Linear(on=[0, 1, 2]), X, y)
    assert np.isnan(model.stderr).tolist() == [False, False, True, True] and model.edf == 3
    assert np.isfinite(model.interval(X)).all() and np.isinf(model.interval(X[:3] + 1)).all()


def test_errors_require_residual_degrees_of_freedom():
    model = fp.fit(fp.Linear(), [0, 1], [1, 3], sample_weight=[0.5, 0.5])
    for query in (lambda: model.stderr, lambda: model.interval([1])):
        with pytest.raises(ValueError, match="degrees of freedom"):
            query()
    assert "No standard errors" in model.summary()


@pytest.mark.parametrize("case", CASES)
def test_derivatives(case):
    X, y = generate_data(800)
    model = fp.fit(CASES[case], X, y, penalty=0.1)
    at = generate_inputs(60, seed=7) * [1.05, 1.05, 1.05, 1, 1]
    expected = np.zeros_like(at)
    for k, step in enumerate(1e-6 * np.eye(5)[:3]):
        expected[:, k] = (model.predict(at + step) - model.predict(at - step)) / 2e-6
    np.testing.assert_allclose(model.derivative(at), expected, atol=1e-7 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("penalty", [0.0, 3.0, "auto"])
@pytest.mark.parametrize("case", ["polynomial", "bspline", "mixed", "sigmoid"])
def test_update_equals_one_fit(case, penalty):
    X, y = generate_data(900)
    y[600:] += 5
    sample_weight = np.random.default_rng(0).integers(1, 3, 900)
    basis = CASES[case].bind(X)
    first = model = fp.fit(basis, X[:500], y[:500], sample_weight=sample_weight[:500], penalty=penalty)
    before = first.predict(X)
    for row_slice in (slice(500, 501), slice(501, 900)):
        model = model.update(X[row_slice], y[row_slice], sample_weight=sample_weight[row_slice])
    full_fit = fp.fit(basis, X, y, sample_weight=sample_weight, penalty=penalty)
    assert_close(model.predict(X), full_fit.predict(X), 1e-7)
    assert_close(model.coef, full_fit.coef, 1e-6)
    assert_close(model.stderr, full_fit.stderr, 1e-5)
    assert model.log_likelihood == pytest.approx(full_fit.log_likelihood)
    np.testing.assert_array_equal(first.predict(X), before)


@pytest.mark.parametrize(
    ("family", "sample", "peer"),
    [
        (fp.Bernoulli(), [1, 0, 1], lambda x, p: stats.bernoulli.logpmf(x, p)),
        (fp.Poisson(), [0, 3, 7], lambda x, rate: stats.poisson.logpmf(x, rate)),
        (fp.Normal(), [0.5, -1, 4], lambda x, mean, variance: stats.norm.logpdf(x, mean, variance**0.5)),
        (fp.Gamma(), [0.5, 1, 4], lambda x, mean, shape: stats.gamma.logpdf(x, shape, scale=mean / shape)),
    ],
)
def test_families_on_a_plain_sample(family, sample, peer):
    estimate = np.atleast_1d(family.mle(sample))
    assert family.log_likelihood(sample, *estimate) == pytest.approx(peer(sample, *estimate).sum())
    assert family.likelihood(sample, *estimate) == pytest.approx(np.exp(peer(sample, *estimate).sum()))
    for change in np.vstack([np.eye(len(estimate)), -np.eye(len(estimate))]):
        assert peer(sample, *estimate + 1e-4 * change).sum() < peer(sample, *estimate).sum()


@pytest.mark.parametrize("case", ["gaussian", "bspline", "mixed"])
def test_many_outputs_match_separate_fits_in_linear_memory(case):
    X, y = generate_data(300)
    Y = y[:, None] + np.random.default_rng(0).normal(size=(300, 3000))
    sample_weight = 1 + np.arange(300) % 3
    options = {"penalty": 1.0, "sample_weight": sample_weight, "offset": X[:, 0]}
    fp.fit(CASES[case], X, Y[:, :20], **options)
    tracemalloc.start()
    model = fp.fit(CASES[case], X, Y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2
    for k in (0, 1234, 2999):
        single_output = fp.fit(CASES[case], X, Y[:, k], **options)
        assert_close(model.coef[:, k], single_output.coef, 1e-9)
        assert_close(model.stderr[:, k], single_output.stderr, 1e-9)


@pytest.mark.parametrize("basis", [fp.Gaussian(20), fp.Polynomial(2, interactions=True), fp.BSpline(20)])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_ridge_on_few_rows_is_solved_in_dual_form(basis, intercept, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.random((60, 40))
    y = rng.normal(size=(60, 2))
    sample_weight = rng.integers(1, 4, 60)
    offset = rng.random(60)
    options = {"penalty": 0.7, "sample_weight": sample_weight, "offset": offset, "intercept": intercept}
    options["weight_type"] = "frequency"  # 60 observations would leave no residual degrees of freedom
    dual = fp.fit(basis, X, y, **options)
    primal = fp.fit(basis, lambda: iter([(X, y)]), **options)
    assert "_primal_fit" in vars(dual._result.estimates[0]) and "_primal_fit" not in vars(primal._result.estimates[0])
    X[:] = 0.5  # the errors are computed later, but not from the caller's array
    dual.save(tmp_path / "model")
    for model in (dual, pickle.loads(pickle.dumps(dual)), fp.load(tmp_path / "model")):
        for name in ("coef", "stderr", "history", "log_likelihood"):
            assert_close(getattr(model, name), getattr(primal, name), 1e-9)
