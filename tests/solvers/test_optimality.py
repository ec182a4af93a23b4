"""`converged` means an optimum: at a link's boundary, for a model of the scale, and for separated targets."""

import warnings

import numpy as np
import pytest
from scipy import optimize, special

import fastphi as fp
from fastphi.families.links import LINK_CONVERSIONS, VALID_ETA
from fastphi.solvers import hessian
from fastphi.solvers.barrier import BarrierSolver

POISSON = fp.Poisson(link="identity")
CONVEX_FAMILIES = [POISSON, fp.Bernoulli(link="identity"), fp.Bernoulli(link="log")]
NUISANCE_FAMILIES = [fp.NegativeBinomial(link="identity"), fp.Tweedie(link="identity")]


def draw_boundary_data(family, row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=row_count)
    mean = 8 * x**2
    if family.name == "bernoulli":
        probability = 1.4 * x - 0.2 if family.link == "identity" else np.exp(2 * x - 1.7)
        return x, 1.0 * (rng.random(row_count) < probability)
    if family.name == "tweedie":
        return x, rng.gamma(rng.poisson(2 * mean**0.5), 0.5 * mean**0.5)
    return x, 1.0 * rng.poisson(mean if family.name == "poisson" else rng.gamma(3, mean / 3))


def fit_on_boundary(basis, *data, family, **arguments):
    with pytest.warns(fp.BoundaryWarning, match=f'link="{family.link}" is on the boundary'):
        model = fp.fit(basis, *data, family=family, **arguments)
    assert model.converged
    return model


def assert_valid_after_loading(model, X, path):
    model.save(path)
    loaded = fp.load(path)
    mean = loaded.predict(X)
    np.testing.assert_array_equal(mean, model.predict(X))
    assert model.family.min_target <= mean.min() and mean.max() <= model.family.max_target
    assert np.isfinite(loaded.log_likelihood)


def compute_remaining_decrease(model, X, y, extra_inequalities=None):
    """How far SLSQP lowers the objective from the model's coefficients, subject to a valid mean on every row."""
    objective = fp.Objective(model.basis, X, y, family=model.family, penalty=model.penalty)
    constraints = []
    if interval := VALID_ETA.get((model.family.default_link, model.family.link)):
        features = fp.design_matrix(model.basis, X, intercept=True)
        constraints.append(optimize.LinearConstraint(features, interval[0] + 1e-12, interval[1] - 1e-12))
    if extra_inequalities is not None:
        constraints.append(optimize.LinearConstraint(extra_inequalities, 0, np.inf))

    def evaluate(coef):
        with np.errstate(all="ignore"):
            value, gradient = objective.value_and_gradient(coef)
        return (value, gradient) if np.isfinite(value) else (1e10, np.zeros(len(coef)))

    options = {"maxiter": 30, "ftol": 1e-12}
    result = optimize.minimize(evaluate, model.coef, jac=True, method="SLSQP", constraints=constraints, options=options)
    return objective.value(model.coef) - result.fun


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "gd", "sgd"])
@pytest.mark.parametrize("family", CONVEX_FAMILIES, ids=repr)
def test_boundary_optimum_equals_scipy(family, solver):
    x, y = draw_boundary_data(family)
    model = fit_on_boundary(fp.Linear(), x, y, family=family, solver=solver)

    def compute_loss(eta_at_ends):
        mean = family.compute_mean(np.interp(x, [x.min(), x.max()], eta_at_ends))
        if family.name == "poisson":
            return np.sum(mean - special.xlogy(y, mean) + special.gammaln(y + 1))
        return -np.sum(special.xlogy(y, mean) + special.xlog1py(1 - y, -mean))

    # In the values of η at the two ends of x, the constraints are bounds.
    bounds = [VALID_ETA[family.default_link, family.link]] * 2
    start = family.link_function.compute_eta(np.full(2, y.mean()))
    options = {"xatol": 1e-10, "fatol": 1e-12}
    expected = optimize.minimize(compute_loss, start, method="Nelder-Mead", bounds=bounds, options=options)
    np.testing.assert_allclose(model.linear_predictor([x.min(), x.max()]), expected.x, atol=1e-6)
    assert model.log_likelihood == pytest.approx(-expected.fun, abs=1e-6)


@pytest.mark.parametrize("penalty", [None, "auto", 0.1, fp.Lasso(0.1)], ids=str)
@pytest.mark.parametrize("family", [*CONVEX_FAMILIES, *NUISANCE_FAMILIES], ids=repr)
def test_boundary_fit_is_valid_and_independent_of_row_order(family, penalty, tmp_path):
    x, y = draw_boundary_data(family, 400, seed=1)
    model = fit_on_boundary(fp.BSpline(8), x, y, family=family, penalty=penalty)
    assert_valid_after_loading(model, x, tmp_path / "model.fastphi")
    if penalty in (None, 0.1):
        assert compute_remaining_decrease(model, x, y) < 1e-4
    if penalty == "auto":
        assert model.stderr.min() > 1e-3 and model.stderr.max() < 10
        order = np.argsort(x)
        sorted_model = fit_on_boundary(model.basis, x[order], y[order], family=family, penalty=penalty)
        np.testing.assert_allclose(sorted_model.predict(x), model.predict(x), atol=1e-6)


def test_boundary_fit_on_chunks_equals_the_fit_in_memory():
    x, y = draw_boundary_data(POISSON, 400, seed=1)
    basis = fp.BSpline(8).bind(x)
    expected = fit_on_boundary(basis, x, y, family=POISSON, penalty="auto")
    chunks = [(x[:100], y[:100]), (x[100:], y[100:])]
    model = fit_on_boundary(basis, lambda: iter(chunks), family=POISSON, penalty="auto")
    np.testing.assert_allclose(model.predict(x), expected.predict(x), atol=1e-6)
    np.testing.assert_allclose(model.stderr, expected.stderr, rtol=1e-4)


@pytest.mark.parametrize("level_count", [3, 600])
def test_level_of_zeros_gets_the_mean_zero(level_count):
    levels = np.repeat(np.arange(level_count), 20)
    y = np.random.default_rng(0).poisson(3, len(levels)) * (levels > 0)
    model = fit_on_boundary(fp.Categorical(), levels, y, family=POISSON)
    np.testing.assert_allclose(model.predict(np.arange(level_count)), y.reshape(-1, 20).mean(1), atol=1e-7)
    # The exact one-sided 95% bound on the rate, after 20 counts of 0.
    assert model.interval([0])[1][0] == pytest.approx(-np.log(0.05) / 20, rel=0.4)


def test_shaped_spline_reaches_the_boundary():
    x, y = draw_boundary_data(POISSON)
    y[x < 0.4] = 0
    model = fit_on_boundary(fp.BSpline(6, shape="increasing"), x, y, family=POISSON)
    inequalities = np.insert(model.basis.build_shape_constraints(), 0, 0, axis=1)
    assert compute_remaining_decrease(model, x, y, inequalities) < 1e-5


@pytest.mark.parametrize(("family", "target"), [(POISSON, 0), (fp.Bernoulli(link="log"), 1)], ids=str)
def test_constant_targets_on_the_boundary(family, target):
    x = np.linspace(0, 1, 50)
    model = fit_on_boundary(fp.Linear(), x, np.full(50, target), family=family)
    np.testing.assert_allclose(model.predict(x), target, atol=1e-7)


def test_valid_start_is_found_without_an_intercept_and_with_an_offset():
    x, y = draw_boundary_data(POISSON)
    slope = y.sum() / x.sum()
    np.testing.assert_allclose(fp.fit(fp.Linear(), x, y, family=POISSON, intercept=False).coef, [slope])
    expected = fit_on_boundary(fp.Linear(), x, y, family=POISSON).coef - [0, 20]
    model = fit_on_boundary(fp.Linear(), x, y, family=POISSON, offset=20 * x)
    np.testing.assert_allclose(model.coef, expected, atol=1e-6)


def test_errors_name_the_link():
    x, y = draw_boundary_data(POISSON)
    with pytest.raises(ValueError, match='link="identity" needs 0 < η < inf'):
        fp.fit(fp.Linear(), x - 0.5, y, family=POISSON, intercept=False)
    with pytest.raises(ValueError, match='valid mean for link="identity"'):
        fp.fit(fp.Linear(), x, y, family=POISSON, solver="gd", start=[-1, 0])
    with pytest.raises(fp.DivergenceError, match='invalid mean for link="identity"'):
        fp.fit(fp.Linear(), x, y, family=POISSON, solver="gd", step=1e-3)


def test_interior_optimum_does_not_use_the_barrier(monkeypatch):
    monkeypatch.delattr(BarrierSolver, "_follow_central_path")
    levels = np.repeat(np.arange(4), 25)
    y = np.random.default_rng(0).poisson(0.5 + levels)
    model = fp.fit(fp.Categorical(), levels, y, family=POISSON)
    assert y.min() == 0
    np.testing.assert_allclose(model.predict(np.arange(4)), y.reshape(4, 25).mean(1), rtol=1e-12)


def draw_single_row_level(row_count, level_count):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=row_count)
    levels = rng.integers(1, level_count, size=row_count)
    levels[0] = 0
    return np.column_stack([x, levels]), 1 + x + rng.normal(0, 0.5, row_count)


MEAN_BASIS = fp.Linear(on=0) + fp.Categorical(on=1)
SCALE_FAMILY = fp.Normal(scale=fp.Categorical(on=1))


@pytest.mark.parametrize(("row_count", "level_count"), [(40, 4), (300, 8), (3000, 4)])
def test_default_smooths_a_collapsing_scale(row_count, level_count):
    X, y = draw_single_row_level(row_count, level_count)
    with pytest.warns(fp.GapWarning, match="scale"):
        model = fp.fit(MEAN_BASIS, X, y, family=SCALE_FAMILY)
    scale = model.scale.predict(X)
    assert model.converged and model.penalty == "auto"
    assert scale.min() > 0.1 and scale.max() < 1
    assert np.isfinite(model.stderr).all() and np.isfinite(model.scale.stderr).all()


@pytest.mark.parametrize("arguments", [{"penalty": 0}, {"penalty": 0, "solver": "lbfgs"}, {"penalty": fp.Lasso(0.01)}])
def test_collapsed_scale_is_not_converged(arguments, tmp_path):
    X, y = draw_single_row_level(300, 8)
    with pytest.warns(fp.ConvergenceWarning):
        model = fp.fit(MEAN_BASIS, X, y, family=SCALE_FAMILY, **arguments)
    assert not model.converged
    assert_valid_after_loading(model, X, tmp_path / "model.fastphi")


def test_small_noise_is_not_a_collapsed_scale():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=200)
    model = fp.fit(fp.Linear(), x, 1 + x + rng.normal(0, 1e-8, 200), family=fp.Normal(scale=fp.Linear()))
    assert model.converged
    assert model.scale.predict([0.5])[0] == pytest.approx(1e-8, rel=0.15)


def draw_crossed_levels(level_count, separated_count):
    rng = np.random.default_rng(0)
    first, second = np.divmod(np.arange(level_count * 16), 16)
    second = (first + second**2) % level_count
    y = 1.0 * (rng.random(len(first)) < 0.5)
    # So every level of both columns has both targets.
    y[::16] = 0
    y[1::16] = y[2::16] = 1
    y[first < separated_count] = 0
    return np.column_stack([first, second]), y


@pytest.mark.parametrize("separated_count", [0, 1])
@pytest.mark.parametrize("solver", ["lbfgs", "gd", "sgd"])
def test_separation_is_detected_from_the_diagonal(solver, separated_count, monkeypatch):
    monkeypatch.setattr(hessian, "MAX_PRECONDITIONER_FEATURES", 100)
    X, y = draw_crossed_levels(300, separated_count)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fp.fit(fp.Categorical(on=[0, 1]), X, y, family="bernoulli", solver=solver, penalty=0)
    assert [warning.category for warning in caught] == [fp.SeparationWarning] * separated_count
    assert model.converged == (not separated_count)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("target", [0, 1])
def test_separation_is_detected_under_each_link(link, target):
    levels = np.repeat(np.arange(3), 4)
    y = np.array([target] * 4 + [0, 1, 1, 1, 0, 0, 1, 1])
    with pytest.warns(fp.SeparationWarning):
        model = fp.fit(fp.Categorical(), levels, y, family=fp.Bernoulli(link=link), penalty=0)
    assert not model.converged


def draw_sweep_case(seed):
    rng = np.random.default_rng(seed)
    base = [fp.Bernoulli(), fp.Poisson(), fp.Gamma(), fp.NegativeBinomial(2.5), fp.Tweedie(1.4)][seed % 5]
    link = rng.choice([base.default_link, *LINK_CONVERSIONS[base.default_link]]).item()
    family = type(base)(**base.get_arguments() | {"link": link})
    row_count = rng.choice([15, 40, 150])
    x = rng.exponential(size=row_count)
    levels = rng.integers(4, size=row_count)
    rank = 1 - np.exp(-x)
    mean = [8 * rank**2, np.maximum(6 * rank - 2, 0), 0.1 + rank, (levels > 0) * (1 + rank)][rng.integers(4)]
    y = {
        "bernoulli": 1.0 * (rng.random(row_count) < 1.2 * mean / mean.max()),
        "gamma": rng.gamma(3, (mean + 0.01) / 3),
        "tweedie": rng.gamma(rng.poisson(2 * mean**0.5), 0.5 * mean**0.5),
    }.get(family.name, rng.poisson(rng.gamma(3, mean / 3)))
    bases = [fp.Linear(on=0), fp.BSpline(5, on=0), fp.Polynomial(2, on=0) + fp.Categorical(on=1)]
    arguments = {
        "family": family,
        "penalty": rng.choice([0, 0.5]),
        "solver": rng.choice(["auto", "lbfgs", "gd"]).item(),
    }
    return bases[rng.integers(3)], np.column_stack([x, levels]), y, arguments


@pytest.mark.parametrize("seed", range(40))
def test_fit_is_optimal_or_warns(seed, tmp_path):
    basis, X, y, arguments = draw_sweep_case(seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fp.fit(basis, X, y, **arguments)
    if not model.converged:
        assert {fp.SeparationWarning, fp.ConvergenceWarning} & {warning.category for warning in caught}
        return
    assert_valid_after_loading(model, X, tmp_path / "model.fastphi")
    assert compute_remaining_decrease(model, X, y) < 1e-4
