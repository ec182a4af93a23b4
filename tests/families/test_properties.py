"""What holds for every family and link."""

import pickle
import threading
from functools import partial

import dask.array as da
import mpmath as mp
import numpy as np
import pytest
from cases import assert_close
from families.family_cases import (
    CUSTOM_FAMILY,
    NUISANCE_FAMILIES,
    SCALE_FAMILY,
    SPECIAL_FAMILIES,
    SPECIFIED_FAMILIES,
    compute_log_cosh_loss,
    draw_data,
    get_typical_mean,
)

import fastphi as fp
from fastphi.engine import staged

BASIS = fp.BSpline(5, knots="uniform", on=0) + fp.Polynomial(2, on=1) + fp.Categorical(on=2)
parametrize_special_families = pytest.mark.parametrize("family", SPECIAL_FAMILIES, ids=repr)


def assert_same_fit(actual, expected, X, rtol=1e-5):
    assert_close(actual.linear_predictor(X), expected.linear_predictor(X), rtol)
    assert_close(actual.stderr, expected.stderr, 10 * rtol)


@pytest.mark.parametrize("family", SPECIFIED_FAMILIES, ids=repr)
def test_the_objective_equals_the_reference_and_finite_differences(family):
    X, y = draw_data(family, 300)
    rng = np.random.default_rng(1)
    offset = rng.normal(0, 0.01, (300, 3) if family.has_class_outputs else 300)
    options = {"family": family, "sample_weight": rng.uniform(0.5, 2, 300), "offset": offset, "penalty": 0.3}
    objective = fp.Objective(BASIS, X, y, **options)
    reference = fp.reference.Objective(BASIS, X, y, **options)
    w, v = rng.normal(0, 0.01, (2, objective.size))
    if family.has_class_target:
        parameter_count = objective.family.joint_parameter_count
        w[objective.size - parameter_count :] += np.arange(parameter_count)
    else:
        w[0] += family.link_function.compute_eta(np.array(get_typical_mean(family)))

    assert objective.value(w) == pytest.approx(reference.value(w), rel=1e-12)
    assert_close(objective.gradient(w), reference.gradient(w), 1e-12)
    assert_close(objective.hessian(w), reference.hessian(w), 1e-11)
    assert_close(objective.hessian_product(w, v), reference.hessian_product(w, v), 1e-11)
    forward_value, forward_gradient = objective.value_and_gradient(w + 1e-5 * v)
    backward_value, backward_gradient = objective.value_and_gradient(w - 1e-5 * v)
    assert (forward_value - backward_value) / 2e-5 == pytest.approx(objective.gradient(w) @ v, rel=1e-5, abs=1e-7)
    assert_close((forward_gradient - backward_gradient) / 2e-5, objective.hessian_product(w, v), 1e-5)


def compute_negative_binomial_loss(theta, y, eta):
    with mp.workdps(50):  # it is constant in η, and log Γ is slow at the precision of the derivatives
        log_binomial = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
    return theta * mp.log1p(mp.exp(eta) / theta) + y * mp.log1p(theta * mp.exp(-eta)) - log_binomial


# For each family: its loss in mpmath, some targets, and some extreme values of η.
TAIL_CASES = {
    fp.Bernoulli(link="probit"): (lambda y, eta: -mp.log(mp.ncdf((2 * y - 1) * eta)), [0, 1], [-300, -20, 1e-9, 7, 30]),
    fp.Bernoulli(link="cloglog"): (
        lambda y, eta: -mp.log(-mp.expm1(-mp.exp(eta))) if y else mp.exp(eta),
        [0, 1],
        [-400, -30, 0, 3, 5],
    ),
    fp.Bernoulli(link="log"): (lambda y, eta: -eta if y else -mp.log(-mp.expm1(eta)), [0, 1], [-400, -30, -0.5]),
    fp.NegativeBinomial(0.01): (
        partial(compute_negative_binomial_loss, mp.mpf(0.01)),
        [0, 3, 1e4],
        [-700, -30, 14, 200, 900],
    ),
    fp.NegativeBinomial(1e9): (partial(compute_negative_binomial_loss, mp.mpf(1e9)), [0, 3, 1e3], [-300, 1, 7, 200]),
    fp.Tweedie(1.5): (
        lambda y, eta: 2 * mp.exp(eta / 2) + 2 * y * mp.exp(-eta / 2) - 4 * mp.sqrt(y),
        [0, 2],
        [-900, 0, 900],
    ),
    fp.StudentT(3, 2): (
        lambda y, eta: 2 * mp.log1p((y - eta) ** 2 / 12) + mp.log(mp.sqrt(3) * mp.pi),
        [0, 1e8],
        [-1e100, 1e-9, 1e8 + 1],
    ),
}


@pytest.mark.parametrize("family", TAIL_CASES, ids=repr)
def test_tails_equal_mpmath(family):
    compute_loss, targets, etas = TAIL_CASES[family]
    for y in targets:
        objective = fp.Objective(fp.Polynomial(0), [0], [y], family=family)
        for eta in etas:
            with mp.workdps(500):
                expected = [float(mp.diff(partial(compute_loss, mp.mpf(y)), mp.mpf(eta), order)) for order in range(3)]
            value, (gradient,) = objective.value_and_gradient([eta])
            assert [value, gradient] == pytest.approx(expected[:2], rel=1e-9, abs=1e-300), (y, eta)
            assert objective.hessian([eta])[0, 0] == pytest.approx(expected[2], rel=1e-9, abs=1e-15), (y, eta)


@pytest.mark.parametrize("family", SPECIFIED_FAMILIES + NUISANCE_FAMILIES, ids=repr)
@pytest.mark.parametrize("penalty", [0, "auto"])
def test_frequency_weights_repeat_rows_and_chunks_equal_one_array(family, penalty):
    X, y = draw_data(family, 400)
    frequencies = np.random.default_rng(2).integers(1, 4, 400)
    options = {"family": family, "penalty": penalty}
    weighted = fp.fit(BASIS, X, y, sample_weight=frequencies, weight_type="frequency", **options)
    assert weighted.converged
    X, y = X.repeat(frequencies, 0), y.repeat(frequencies)
    assert_same_fit(weighted, fp.fit(BASIS, X, y, **options), X)
    chunked = fp.fit(BASIS, lambda: ((X[k : k + 300], y[k : k + 300]) for k in range(0, len(y), 300)), **options)
    assert_same_fit(weighted, chunked, X)


@parametrize_special_families
def test_dask_equals_one_array(family):
    X, y = draw_data(family, 400)
    remote = fp.fit(BASIS, da.from_array(X, (250, 3)), da.from_array(y, 250), family=family)
    assert_same_fit(remote, fp.fit(BASIS, X, y, family=family), X)


@parametrize_special_families
@pytest.mark.parametrize("solver", ["lbfgs", "gd", "sgd"])
def test_every_solver_finds_the_optimum(family, solver):
    X, y = draw_data(family, 600)
    expected = fp.fit(BASIS, X, y, family=family, penalty=0.1)
    model = fp.fit(BASIS, X, y, family=family, penalty=0.1, solver=solver)
    assert model.converged
    assert_close(model.predict(X), expected.predict(X), 1e-2 if family.name == "quantile" else 2e-3)


@parametrize_special_families
def test_a_large_fit_starts_from_a_sample_and_ends_at_the_optimum(family):
    X, y = draw_data(family, 150_000)
    model = fp.fit(BASIS, X, y, family=family)
    assert model.converged and model.penalty == 0
    if family.name == "quantile":
        assert np.mean(y < model.predict(X)) == pytest.approx(0.3, abs=1e-3)
        return
    scale_coef = model.scale.coef if family.has_scale_predictor else []
    w = np.concatenate([model.coef.ravel(), scale_coef, list(model.family.get_joint_parameters().values())])
    objective = fp.reference.Objective(model.basis, X, y, family=model.family)
    assert np.abs(objective.gradient(w)).max() < 1e-6 * len(y)


@pytest.mark.parametrize("family", [family for family in SPECIAL_FAMILIES if family.has_dispersion], ids=repr)
def test_the_scale_of_precision_weights_changes_nothing(family):
    X, y = draw_data(family, 400)
    sample_weight = np.random.default_rng(3).uniform(0.5, 2, 400)
    small = fp.fit(BASIS, X, y, family=family, penalty="auto", sample_weight=0.01 * sample_weight)
    large = fp.fit(BASIS, X, y, family=family, penalty="auto", sample_weight=70 * sample_weight)
    assert_same_fit(small, large, X, 1e-4)
    assert_close(small.interval(X), large.interval(X), 1e-3)


@pytest.mark.parametrize("family", [fp.Bernoulli(), fp.Gamma(), *NUISANCE_FAMILIES, CUSTOM_FAMILY], ids=repr)
def test_several_outputs_equal_separate_fits(family):
    X, y = draw_data(family, 300)
    Y = np.column_stack([y, y[::-1]])
    combined = fp.fit(BASIS, X, Y, family=family)
    models = [fp.fit(BASIS, X, column, family=family) for column in Y.T]
    assert_close(combined.coef, np.column_stack([model.coef for model in models]), 1e-9)
    assert_close(combined.stderr, np.column_stack([model.stderr for model in models]), 1e-9)
    assert models[1].summary().split("\n\n")[1] in combined.summary()
    if family.has_likelihood:
        assert combined.log_likelihood == pytest.approx(sum(model.log_likelihood for model in models))


@parametrize_special_families
@pytest.mark.parametrize("penalty", [None, 2.0, "auto"])
def test_a_model_has_intervals_and_effects_and_can_be_saved_and_packed(family, penalty, tmp_path):
    X, y = draw_data(family, 500)
    model = fp.fit(BASIS, X, y, family=family, penalty=penalty)
    mean = model.predict(X)
    lower, upper = model.interval(X)
    assert (lower < mean).all() and (mean < upper).all()
    assert_close(sum(model.contributions(X).values()), model.linear_predictor(X), 1e-12)
    assert (model.effect(0)["lower"] < model.effect(0)["upper"]).all()
    assert len(model.plot(X, y).axes) == 3
    if family.has_class_target:
        assert_close(model.residuals(X, y, "response"), np.eye(mean.shape[1])[y] - mean, 1e-12)
        assert fp.jit.predict_row(model.pack(1), X[0]) == pytest.approx(mean[0, 1], rel=1e-11)
    else:
        assert_close(model.residuals(X, y, "response"), y - mean, 1e-12)
        assert fp.jit.predict_row(model.pack(), X[0]) == pytest.approx(mean[0], rel=1e-11)
    if family.name == "custom":
        with pytest.raises(ValueError, match="CustomFamily cannot be saved"):
            model.save(tmp_path / "model")
        loaded = pickle.loads(pickle.dumps(model))
    else:
        model.save(tmp_path / "model")
        loaded = fp.load(tmp_path / "model")
    assert loaded.family == model.family and loaded.summary() == model.summary()
    np.testing.assert_array_equal(loaded.interval(X), (lower, upper))


@pytest.mark.parametrize("family", [*NUISANCE_FAMILIES[:4], SCALE_FAMILY], ids=repr)
def test_observation_intervals_cover(family):
    model = fp.fit(BASIS, *draw_data(family, 3000), family=family)
    X, y = draw_data(family, 20_000, seed=1)
    lower, upper = model.interval(X, 0.9, "observation")
    assert np.mean((lower < y) & (y < upper)) < 0.92
    assert np.mean((lower <= y) & (y <= upper)) > 0.88


@pytest.mark.parametrize("family", [family for family in SPECIAL_FAMILIES if family is not CUSTOM_FAMILY], ids=repr)
def test_standard_errors_match_the_scatter_of_estimates(family):
    models = [fp.fit(fp.Linear(on=[0, 1]), *draw_data(family, 800, seed), family=family) for seed in range(80)]
    estimated = slice(1 if family.absorbs_intercept else 0, None)
    scatter = np.std([model.coef[estimated] for model in models], 0)
    mean_stderr = np.mean([model.stderr[estimated] for model in models], 0)
    assert np.abs(np.log(scatter / mean_stderr)).max() < 0.25


def test_a_custom_loss_runs_only_on_the_callers_thread(monkeypatch):
    X, y = draw_data(CUSTOM_FAMILY, 3000)
    expected = fp.fit(BASIS, X, y, family=CUSTOM_FAMILY).coef
    thread_ids = set()

    def record_thread(y, eta):
        thread_ids.add(threading.get_ident())
        return compute_log_cosh_loss(y, eta)

    monkeypatch.setattr(staged, "SLICE_ROW_COUNT", 256)
    assert_close(fp.fit(BASIS, X, y, family=fp.CustomFamily(record_thread)).coef, expected, 1e-9)
    fp.fit(BASIS, lambda: ((X[k::3], y[k::3]) for k in range(3)), family=fp.CustomFamily(record_thread))
    assert thread_ids == {threading.get_ident()}


def test_the_size_of_row_slices_does_not_change_a_multinomial_fit(monkeypatch):
    X, y = draw_data(fp.Multinomial(), 3000)
    expected = fp.fit(BASIS, X, y, family="multinomial").coef
    monkeypatch.setattr(staged, "SLICE_ROW_COUNT", 256)
    assert_close(fp.fit(BASIS, X, y, family="multinomial").coef, expected, 1e-9)
