"""The covariance between the classes of a multinomial model, and what follows from it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import assert_close
from numpy.testing import assert_allclose
from scipy import linalg, special, stats

import fastphi as fp
from fastphi.inference.significance import compute_p_value

Z = special.ndtri(0.975)


def draw_classes(rng, eta):
    return (eta + rng.gumbel(size=eta.shape)).argmax(1)


def generate_linear_data(class_count, row_count=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 2)) + np.array([3, 0])
    return X, draw_classes(rng, (X - [3, 0]) @ rng.normal(size=(2, class_count)))


def generate_grouped_data(level_count, class_count=3, level_deviation=0.7, seed=0):
    rng = np.random.default_rng(seed)
    group = np.arange(level_count).repeat(8)
    x = rng.normal(size=len(group))
    eta = np.outer(x, np.arange(class_count)) / 2 + rng.normal(0, level_deviation, (level_count, class_count))[group]
    return {"x": x, "g": group, "y": draw_classes(rng, eta)}


def compute_delta_method_bounds(model, X, offset=None):
    """The bounds of the probabilities, from `model.covariance` and the design matrix."""
    features = fp.reference.design_matrix(model.basis, X)
    probabilities = model.predict(X, offset)
    class_count = probabilities.shape[1]
    # The gradient of logit(p_c) in η is (e_c − p) / (1 − p_c).
    eta_gradients = (np.eye(class_count) - probabilities[:, None, :]) / (1 - probabilities[:, :, None])
    gradients = np.einsum("ni,nck->ncik", features, eta_gradients).reshape(len(features), class_count, -1)
    half_widths = Z * np.sqrt(np.vecdot(gradients @ model.covariance, gradients))
    log_odds = special.logit(probabilities)
    return special.expit(log_odds - half_widths), special.expit(log_odds + half_widths)


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_covariance_of_contrasts_equals_statsmodels(class_count):
    X, y = generate_linear_data(class_count)
    model = fp.fit(fp.Linear(), X, y, family="multinomial", penalty=0)
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    assert model.covariance.shape == (3 * class_count, 3 * class_count)
    assert_allclose(model.covariance.diagonal(), model.stderr.ravel() ** 2, rtol=1e-10)

    # statsmodels reports each class less the first, class by class.
    differences = np.eye(class_count)[1:] - np.eye(class_count)[0]
    contrasts = np.einsum("ck,ij->cijk", differences, np.eye(3)).reshape(-1, 3 * class_count)
    assert_close(contrasts @ model.coef.ravel(), peer.params.ravel("F"), 1e-7)
    assert_close(contrasts @ model.covariance @ contrasts.T, peer.cov_params(), 1e-5)
    assert_close(model.interval(X[:20]), compute_delta_method_bounds(model, X[:20]), 1e-9)


def test_a_file_of_version_2_gives_the_covariance_between_classes():
    model = fp.load(Path(__file__).parents[1] / "models" / "v2" / "classes.fastphi")
    feature_count, class_count = model.coef.shape
    covariance = model.covariance
    assert_allclose(covariance.diagonal(), model.stderr.ravel() ** 2, rtol=1e-9)
    # The classes' coefficients sum to 0, so each sum has no covariance with anything.
    assert np.abs(covariance.reshape(-1, feature_count, class_count).sum(2)).max() < 1e-9 * covariance.max()


def test_separate_outputs_keep_one_covariance_matrix_each():
    X, y = generate_linear_data(3)
    assert fp.fit(fp.Linear(), X, np.column_stack([y, y**2])).covariance.shape == (3, 3, 2)


def test_a_large_category_has_the_covariance_of_the_dense_hessian(tmp_path):
    table = generate_grouped_data(520)
    fp.fit(fp.Linear(on="x") + fp.Categorical(on="g"), table, "y", family="multinomial", penalty=2.0).save(
        tmp_path / "model"
    )
    model = fp.load(tmp_path / "model")

    features = fp.reference.design_matrix(model.basis, table)
    contrasts = linalg.helmert(3).T
    probabilities = model.predict(table)
    row_hessians = contrasts.T @ (probabilities[:, :, None] * (np.eye(3) - probabilities[:, None, :])) @ contrasts
    blocks = [[(features.T * row_hessians[:, a, b]) @ features for b in range(2)] for a in range(2)]
    ridge = np.diag(np.tile(2.0 * (np.arange(features.shape[1]) > 0), 2))
    to_classes = np.einsum("ij,ka->ikaj", np.eye(features.shape[1]), contrasts).reshape(model.coef.size, -1)
    assert_close(model.covariance, to_classes @ np.linalg.solve(np.block(blocks) + ridge, to_classes.T), 1e-5)
    assert_allclose(model.covariance.diagonal(), model.stderr.ravel() ** 2, rtol=1e-9)

    points = {"x": table["x"][::200], "g": table["g"][::200]}
    assert_close(model.interval(points), compute_delta_method_bounds(model, points), 1e-9)


@pytest.mark.parametrize("level_count", [30, 520])
def test_two_classes_have_the_intervals_of_bernoulli_at_an_unseen_level(level_count):
    table = generate_grouped_data(level_count, class_count=2)
    basis = fp.Linear(on="x") + fp.Categorical(on="g", unseen="mean")
    points = {"x": [0.5, 0.5], "g": [3, -1]}
    bernoulli = fp.fit(basis, table, "y", family="bernoulli", penalty="auto")
    multinomial = fp.fit(basis, table, "y", family="multinomial", penalty="auto")
    assert_allclose(np.array(multinomial.interval(points))[..., 1], bernoulli.interval(points), rtol=5e-3)
    assert compute_p_value(multinomial._effects, multinomial._effects.find_effect("g"), 1) == pytest.approx(
        compute_p_value(bernoulli._effects, bernoulli._effects.find_effect("g"), 0), rel=0.2
    )


def test_a_large_category_without_an_effect_has_uniform_p_values():
    p_values = []
    for seed in range(12):
        table = generate_grouped_data(520, level_deviation=0, seed=seed)
        model = fp.fit(fp.Linear(on="x") + fp.Categorical(on="g"), table, "y", family="multinomial", penalty="auto")
        p_values += [compute_p_value(model._effects, model._effects.find_effect("g"), output) for output in range(3)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.005


@pytest.mark.parametrize("by_name", [False, True])
def test_each_method_takes_an_offset_for_each_class(by_name, tmp_path):
    X, y = generate_linear_data(3)
    offsets = np.random.default_rng(1).normal(size=(len(y), 3))
    table = pd.DataFrame(np.column_stack([X, offsets]), columns=["a", "b", "o0", "o1", "o2"])
    fit_offset = ["o0", "o1", "o2"] if by_name else offsets
    fp.fit(fp.Linear(on=["a", "b"]), table, y, family="multinomial", offset=fit_offset).save(tmp_path / "model")
    model = fp.load(tmp_path / "model")
    offset = None if by_name else offsets

    eta = sm.add_constant(X) @ model.coef + offsets
    assert_close(model.linear_predictor(table, offset), eta, 1e-12)
    assert_close(model.predict(table, offset), special.softmax(eta, 1), 1e-12)
    assert_close(model.linear_predictor(table, 0), eta - offsets, 1e-12)
    assert_close(model.interval(table, offset=offset), compute_delta_method_bounds(model, table, offset), 1e-9)
    assert_close(sum(model.contributions(table, offset).values()), eta - offsets, 1e-12)
    assert_close(model.derivative(table, offset)[0, :2], model.coef[1:], 1e-12)
    assert np.sum(model.residuals(table, y, offset=offset) ** 2) == pytest.approx(model.deviance)
    assert "class 2" in model.summary()
    with pytest.raises(ValueError, match="offset"):
        model.predict(table, offsets[:, :2])
    with pytest.raises(ValueError, match="offset for each of 3 classes cannot be packed"):
        model.pack(0)


def test_a_packed_model_of_two_classes_adds_the_offset_to_the_log_odds():
    X, y = generate_linear_data(2)
    model = fp.fit(fp.Linear(), X, y, family="multinomial", offset=0.7)
    assert fp.jit.predict_row(model.pack(1), X[0]) == pytest.approx(model.predict(X[:1])[0, 1])
    assert fp.jit.predict_row(model.pack(0), X[0], -2.0) == pytest.approx(model.predict(X[:1], -2.0)[0, 0])


def test_a_scale_model_with_large_categories_survives_saving(tmp_path):
    table = generate_grouped_data(520)
    y = np.random.default_rng(1).normal(np.sin(table["g"]), np.exp(np.cos(table["g"]) / 3))
    group = fp.Categorical(on="g", unseen="mean")
    model = fp.fit(fp.Linear(on="x") + group, table, y, family=fp.Normal(scale=group), penalty="auto")
    model.save(tmp_path / "model")
    loaded = fp.load(tmp_path / "model")
    points = {"x": [0.0, 0.0], "g": [3, -1]}
    assert_close(loaded.interval(points, kind="observation"), model.interval(points, kind="observation"), 0)
    assert loaded.summary() == model.summary()
    for predictor in (loaded, loaded.scale):
        assert_allclose(predictor.covariance.diagonal(), predictor.stderr**2, rtol=1e-9)
