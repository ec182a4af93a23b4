"""Each family with crossed categories: the iterative Hessian against the direct one of solver="newton"."""

import numpy as np
import pytest
from family_cases import CUSTOM_FAMILY

import fastphi as fp

ROW_COUNT = 4000
USERS, ITEMS = fp.Categorical(on="user"), fp.Categorical(on="item")
BASIS = fp.BSpline(5, on="x") + fp.Linear(on="z") + USERS + ITEMS
FAMILIES = {
    "bernoulli": fp.Bernoulli(link="probit"),
    "gamma": fp.Gamma(),
    "negative binomial": fp.NegativeBinomial(),
    "tweedie": fp.Tweedie(1.4),
    "identity link": fp.Poisson(link="identity"),
    "student": fp.StudentT(),
    "quantile": fp.Quantile(0.7),
    "custom": CUSTOM_FAMILY,
    "multinomial": fp.Multinomial(),
    "ordinal": fp.Ordinal(),
    "scale": fp.Normal(scale=fp.Linear(on="z")),
    "scale by level": fp.Normal(scale=fp.Linear(on="z") + ITEMS),
}


@pytest.fixture(autouse=True)
def cross_small_categories(monkeypatch):
    monkeypatch.setattr("fastphi.engine.grouping.MANY_LEVELS", 55)
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)


def draw_data(name):
    rng = np.random.default_rng(0)
    table = {"x": rng.random(ROW_COUNT), "z": rng.normal(size=ROW_COUNT)}
    table |= {"user": rng.integers(70, size=ROW_COUNT), "item": rng.integers(60, size=ROW_COUNT)}
    eta = 0.4 * (rng.normal(size=70)[table["user"]] + rng.normal(size=60)[table["item"]] + np.sin(4 * table["x"]))
    mean = 3 * np.exp(eta / 2)
    targets = {
        "bernoulli": eta + rng.normal(size=ROW_COUNT) > 0,
        "gamma": rng.gamma(5, mean / 5),
        "negative binomial": rng.poisson(rng.gamma(2.5, mean / 2.5)),
        "tweedie": rng.gamma(1.5 * rng.poisson(mean**0.6 / 0.6), 0.4 * mean**0.4),
        "identity link": rng.poisson(6 + eta),
        "multinomial": np.argmax(np.column_stack([eta, -eta, 0 * eta]) + rng.gumbel(size=(ROW_COUNT, 3)), 1),
        "ordinal": np.digitize(eta + rng.logistic(size=ROW_COUNT), [-1, 0, 1.5]),
    }
    noise_scale = np.exp(0.2 * table["z"] + 0.2 * rng.normal(size=60)[table["item"]])
    return table, targets.get(name, eta + noise_scale * rng.standard_t(6, ROW_COUNT))


@pytest.fixture
def hessian_forms(monkeypatch):
    """Collect `is_direct` of each Hessian of all the features."""
    forms = set()
    compute_models = fp.objective.data_objective.DataObjective.compute_quadratic_models

    def compute_and_record(objective, *arguments, **options):
        models = compute_models(objective, *arguments, **options)
        if objective.layout.grouped_count:
            forms.add(models[0].hessian.is_direct)
        return models

    monkeypatch.setattr(fp.objective.data_objective.DataObjective, "compute_quadratic_models", compute_and_record)
    return forms


@pytest.mark.parametrize("penalty", [0, 2.0, "auto"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_iterative_form_agrees_with_the_direct_one(name, penalty, hessian_forms):
    table, y = draw_data(name)
    model = fp.fit(BASIS, table, y, family=FAMILIES[name], penalty=penalty)
    assert hessian_forms == {False} and model.converged
    expected = fp.fit(BASIS, table, y, family=FAMILIES[name], penalty=penalty, solver="newton")
    assert hessian_forms == {False, True}

    # Estimated variances have a sampling error, and a quantile's bandwidth depends on the edf.
    is_exact = penalty != "auto" and name != "quantile"
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=2e-3 if is_exact else 0.03)
    is_level = np.array([name.startswith(("user", "item")) for name in expected.names])
    np.testing.assert_allclose(model.stderr[~is_level], expected.stderr[~is_level], rtol=0.01 if is_exact else 0.03)
    np.testing.assert_allclose(model.stderr[is_level], expected.stderr[is_level], rtol=0.1)
    np.testing.assert_allclose(model.edf, expected.edf, rtol=0.02)
