"""Multinomial and scale models with offsets, large categories, QR and a working set."""

import numpy as np
import pytest
from cases import assert_close
from families.family_cases import SCALE_FAMILY, draw_data
from scipy import optimize, special

import fastphi as fp
from fastphi.objective import data_objective

LINES = fp.Linear(on=[0, 1])
parametrize_families = pytest.mark.parametrize("family", [fp.Multinomial(), SCALE_FAMILY], ids=repr)


def get_stacked_coef(model):
    return np.append(model.coef, model.scale.coef if model.family.has_scale_predictor else [])


def add_large_category(X, level_count=600):
    return np.column_stack([X, np.arange(len(X)) % level_count])


def test_a_multinomial_offset_equals_known_coefficients():
    X, y = draw_data(fp.Multinomial(), 500)
    slopes = np.array([0.7, -0.2, -0.5])
    offset = X[:, :1] * slopes
    expected = fp.fit(LINES, X, y, family="multinomial")
    model = fp.fit(LINES, X, y, family="multinomial", offset=offset)
    assert_close(model.coef[1] + slopes, expected.coef[1], 1e-7)
    assert_close(model.stderr, expected.stderr, 1e-6)
    assert_close(model.predict(X, offset=offset), expected.predict(X), 1e-7)

    def compute_null_loss(intercepts):
        return -special.log_softmax(offset + np.append(0, intercepts), 1)[np.arange(500), y].sum()

    null_loss = optimize.minimize(compute_null_loss, np.zeros(2)).fun
    assert f"{1 + model.log_likelihood / null_loss:.1%}" in model.summary()


def test_a_vector_offset_of_two_classes_is_the_log_odds():
    X, y = draw_data(fp.Bernoulli(), 500)
    offset = np.sin(X[:, 0])
    model = fp.fit(LINES, X, y, family="multinomial", offset=offset)
    expected = fp.fit(LINES, X, y, family="bernoulli", offset=offset)
    assert_close(model.predict(X, offset=offset)[:, 1], expected.predict(X, offset=offset), 1e-7)


@parametrize_families
def test_a_ridge_with_a_large_category_is_stationary(family):
    X, y = draw_data(family, 3000)
    X = add_large_category(X)
    model = fp.fit(LINES + fp.Categorical(on=3), X, y, family=family, penalty=2.0)
    reference = fp.reference.Objective(model.basis, X, y, family=model.family, penalty=2.0)
    w = get_stacked_coef(model)
    assert model.converged and np.abs(reference.gradient(w)).max() < 1e-4
    if family.has_class_target:
        covariance = compute_class_covariance(reference.hessian(w))
        assert_close(model.stderr.ravel(), np.sqrt(np.diag(covariance)), 1e-4)


def compute_class_covariance(hessian):
    """Invert the Hessian of three classes among the coefficients that sum to 0 over the classes."""
    contrasts = np.kron(np.eye(len(hessian) // 3), np.array([[1, 0], [0, 1], [-1, -1]]))
    return contrasts @ np.linalg.solve(contrasts.T @ hessian @ contrasts, contrasts.T)


@parametrize_families
@pytest.mark.parametrize("shrink", [False, True])
def test_smoothing_eliminates_a_large_category(family, shrink):
    X, y = draw_data(family, 30_000)
    X = add_large_category(X)
    basis = fp.BSpline(8, on=0) + fp.BSpline(8, on=1)
    model = fp.fit(basis + fp.Categorical(on=3, shrink=shrink), X, y, family=family, penalty="auto")
    expected = fp.fit(basis, X, y, family=family, penalty="auto")
    assert model.converged and np.isfinite(model.stderr).all()
    assert_close(model.effect(0)["effect"], expected.effect(0)["effect"], 0.05)
    assert model._result.estimates[0].covariance.sparse_factor.shape[1] >= 599
    assert "Categorical(x3)" in model.summary()


@parametrize_families
def test_qr_determines_nearly_collinear_features(family):
    X, y = draw_data(family, 400)
    expected = fp.fit(fp.Linear(on=[0, 1, 2]), X, y, family=family, penalty=0)
    collinear_X = np.column_stack([X[:, :2], X[:, 0] + 1e-8 * X[:, 2]])
    model = fp.fit(fp.Linear(on=[0, 1, 2]), collinear_X, y, family=family, penalty=0)
    assert model.converged
    assert_close(model.predict(collinear_X), expected.predict(X), 1e-5)
    assert_close(1e-8 * model.stderr[3], expected.stderr[3], 1e-4)


@parametrize_families
def test_a_lasso_on_many_features_uses_a_working_set(family, monkeypatch):
    X, y = draw_data(family, 400)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(400, 600))])
    active_counts = []
    prune_design = data_objective.prune_design

    def record_active_count(design, indices):
        active_counts.append(len(indices))
        return prune_design(design, indices)

    monkeypatch.setattr(data_objective, "prune_design", record_active_count)
    strength = 20.0 if family.has_class_target else 120.0
    model = fp.fit(fp.Linear(), X, y, family=family, penalty=fp.Lasso(strength))
    w = get_stacked_coef(model)
    gradient = fp.reference.Objective(model.basis, X, y, family=model.family).gradient(w)
    assert model.converged and 0 < max(active_counts) < 300
    assert np.abs(gradient).max() < strength * (1 + 1e-4)
    is_penalized_and_active = (w != 0) & (np.abs(gradient) > strength / 2)
    assert is_penalized_and_active.sum() == np.count_nonzero(w) - (3 if family.has_class_target else 2)
    assert_close(gradient[is_penalized_and_active], -strength * np.sign(w[is_penalized_and_active]), 1e-4)


@pytest.mark.parametrize("penalty", [None, "auto"])
@pytest.mark.parametrize("unit", [1e-30, 1e-13, 1e15])
def test_scale_model_does_not_depend_on_the_unit_of_y(unit, penalty):
    rng = np.random.default_rng(0)
    x = rng.random(1000)
    y = x + np.exp(x) * rng.normal(size=1000)
    family = fp.Normal(scale=fp.BSpline(5))
    expected = fp.fit(fp.Linear(), x, y, family=family, penalty=penalty)
    model = fp.fit(fp.Linear(), x, unit * y, family=family, penalty=penalty)
    assert model.converged
    assert_close(model.predict(x) / unit, expected.predict(x), 1e-4)
    assert_close(model.scale.predict(x) / unit, expected.scale.predict(x), 1e-4)
