"""The strategy of a fit, its warnings, its depth of calls, and the same flow for every number of predictors."""

import dataclasses
import logging
import os
import sys

import numpy as np
import pandas as pd
import pytest
from cases import assert_close

import fastphi as fp
from fastphi.api.arguments import bind_specification, check_model_arguments, open_training_source
from fastphi.fitting.context import prepare_fit
from fastphi.fitting.pipeline import fit_model
from fastphi.fitting.solving import solve_closed_form
from fastphi.fitting.strategy import Strategy, select_strategy
from fastphi.fitting.warm_start import WarmStart
from fastphi.solvers import SolverSettings
from fastphi.sources.reader import RawBatch

SETTINGS = SolverSettings(tol=1e-8, max_iter=100)
X = np.linspace(1, 2, 100)
Y = np.random.default_rng(0).normal(3 + np.sin(6 * X), 0.1)


def bind(basis, x=X, y=Y, family="normal", penalty=None, solver="auto"):
    """Return the specification and the source that `fit` would pass to the pipeline."""
    arguments = check_model_arguments(basis, family, penalty, solver, None, "precision", True, "raise", None)
    source = open_training_source(RawBatch(x, y), arguments)
    specification, _ = bind_specification(arguments, source)
    return specification, source


def draw_ordinal_targets(eta, rng, thresholds=(-1.0, 0.3, 1.5)):
    return np.searchsorted(thresholds, eta + rng.logistic(size=len(eta)))


DEFAULT_STRATEGY = Strategy("closed_form", "robust_range", True, True, None, "fisher", False)


@pytest.mark.parametrize(
    ("arguments", "expected_changes"),
    [
        ({}, {}),
        ({"penalty": 1.0}, {"centres_products": False}),
        ({"penalty": "auto"}, {"coordinates": "full_range", "smoothing_method": "reml"}),
        ({"penalty": fp.Lasso(1.0)}, {"method": "iterative", "coordinates": "raw", "centres_products": False}),
        ({"solver": "lbfgs"}, {"method": "iterative"}),
        ({"family": "gamma"}, {"method": "iterative"}),
        ({"family": fp.Normal(scale=fp.Linear())}, {"method": "iterative"}),
        ({"family": fp.Quantile(0.5)}, {"method": "iterative", "covariance_estimator": "quantile"}),
        ({"family": "student_t"}, {"method": "iterative", "covariance_estimator": "student"}),
    ],
    ids=str,
)
def test_strategy_follows_the_arguments(arguments, expected_changes):
    strategy = select_strategy(*bind(fp.BSpline(6), **arguments))
    assert strategy == dataclasses.replace(DEFAULT_STRATEGY, **expected_changes)


def test_fixed_step_uses_raw_coordinates():
    strategy = select_strategy(*bind(fp.Polynomial(2), solver="gd"), has_fixed_step=True)
    assert (strategy.coordinates, strategy.centres_terms) == ("raw", False)


@pytest.mark.parametrize(
    ("arguments", "expected_method"),
    [
        ({"basis": fp.Gaussian(500), "penalty": 1.0}, "dual_ridge"),
        ({"basis": fp.Gaussian(499), "penalty": 1.0}, "closed_form"),
        ({"basis": fp.Gaussian(500), "penalty": 0}, "closed_form"),
        ({"basis": fp.Gaussian(500), "penalty": 1.0, "x": X.repeat(3), "y": Y.repeat(3)}, "closed_form"),
        ({"basis": fp.Gaussian(500), "penalty": 1.0, "x": lambda: [(X, Y)], "y": None}, "closed_form"),
        ({"basis": fp.Gaussian(500) + fp.BSpline(5, shape="convex"), "penalty": 1.0}, "closed_form"),
        ({"basis": fp.Categorical(levels=range(900)), "penalty": 1.0, "x": np.arange(100)}, "closed_form"),
    ],
)
def test_dual_form_needs_a_ridge_on_few_rows_in_memory(arguments, expected_method):
    assert select_strategy(*bind(**arguments)).method == expected_method


def test_each_attempt_logs_its_strategy(caplog):
    with caplog.at_level(logging.DEBUG, logger="fastphi"), pytest.warns(fp.GapWarning):
        fp.fit(fp.BSpline(20), X[:10], Y[:10])
    first_message, refit_message, second_message = caplog.messages[:3]
    assert "method='closed_form'" in first_message and "smoothing_method=None" in first_message
    assert "10 rows cannot determine 20 features" in refit_message
    assert "smoothing_method='reml'" in second_message


@pytest.mark.filterwarnings("error")
def test_pipeline_returns_warnings_as_values():
    result = fit_model(*bind(fp.BSpline(20), X[:10], Y[:10]), SETTINGS)
    assert [warning.category for warning in result.warnings] == [fp.GapWarning]
    assert result.specification.penalty == "auto"


def test_warnings_are_attributed_to_the_caller():
    with pytest.warns(fp.GapWarning) as fit_records:
        model = fp.fit(fp.BSpline(20), X[:10], Y[:10])
    with pytest.warns(fp.GapWarning) as update_records:
        model.update(X[:2], Y[:2])
    with pytest.warns(fp.ConvergenceWarning) as path_records:
        fp.path(fp.Polynomial(3), X, Y, family="gamma", strengths=[1e-3], max_iter=1)
    assert {record.filename for record in [*fit_records, *update_records, *path_records]} == {__file__}


def test_warm_start_does_not_change_the_estimator():
    specification, source = bind(fp.BSpline(12), penalty="auto")
    strategy = select_strategy(specification, source, smoothing_method="fellner_schall")
    context = prepare_fit(specification, source, strategy)
    solve_closed_form(context)
    warm_start = WarmStart.from_solutions(context.layout, context.solutions)
    cold_result = fit_model(specification, source, SETTINGS)
    warm_result = fit_model(specification, source, SETTINGS, warm_start=warm_start)
    assert_close(warm_result.coef, cold_result.coef, 1e-6)


@pytest.mark.parametrize("row_count", [100, 150_000])  # the larger fit starts from a sample, and uses threads
def test_smoothed_multinomial_fit_is_at_most_18_frames_deep(row_count):
    package_directory = os.path.dirname(fp.__file__)
    x = np.linspace(1, 2, row_count)
    labels = np.digitize(np.random.default_rng(0).normal(3 + np.sin(6 * x), 0.1), [2.5, 3.5])
    fp.fit(fp.BSpline(6), x, labels, family="multinomial", penalty="auto")  # compiles the kernels
    deepest_stack = []

    def record_stack(frame, event, _):
        if event != "call":
            return
        stack = []
        while frame is not None:
            if frame.f_code.co_filename.startswith(package_directory):
                stack.append(frame.f_code.co_qualname)
            frame = frame.f_back
        if len(stack) > len(deepest_stack):
            deepest_stack[:] = stack

    sys.setprofile(record_stack)
    try:
        fp.fit(fp.BSpline(6), x, labels, family="multinomial", penalty="auto")
    finally:
        sys.setprofile(None)
    assert len(deepest_stack) <= 18, deepest_stack[::-1]


@pytest.mark.parametrize("penalty", [1.0, "auto"])
@pytest.mark.parametrize("family", [fp.Multinomial(), fp.Ordinal(), fp.Normal(scale=fp.Linear(on="x"))], ids=repr)
def test_several_predictors_take_a_large_category(family, penalty):
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=39_000), "g": np.arange(39_000) % 13_000}
    eta = table["x"] + rng.normal(size=13_000)[table["g"]]
    y = draw_ordinal_targets(eta, rng, (-1, 1)) if family.has_class_target else rng.normal(eta)
    model = fp.fit(fp.Linear(on="x") + fp.Categorical(on="g"), table, y, family=family, penalty=penalty)
    assert model.converged and np.isfinite(model.stderr).all()


def test_multinomial_offset_columns_are_read_again_for_prediction():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 4)), columns=["x", "a", "b", "c"])
    offsets = table[["a", "b", "c"]].to_numpy()
    y = np.argmax(offsets + np.outer(table.x, [1, 0, -1]) + rng.gumbel(size=(300, 3)), axis=1)
    by_name = fp.fit(fp.BSpline(5, on="x"), table, y, family="multinomial", offset=["a", "b", "c"])
    by_array = fp.fit(fp.BSpline(5, on="x"), table, y, family="multinomial", offset=offsets)
    assert_close(by_name.predict(table), by_array.predict(table, offset=offsets), 1e-12)


def test_default_penalty_bounds_a_separated_level_of_an_ordinal_model():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=600), "g": np.arange(600) % 4}
    y = np.where(table["g"] == 3, 3, draw_ordinal_targets(table["x"], rng))
    with pytest.warns(fp.SeparationWarning, match=r"Categorical\(g\) at g=3 predicts"):
        model = fp.fit(fp.Linear(on="x") + fp.Categorical(on="g"), table, y, family="ordinal")
    assert model.converged
    is_mixed = table["g"] < 3
    mixed_table = {key: values[is_mixed] for key, values in table.items()}
    expected = fp.fit(fp.Linear(on="x") + fp.Categorical(on="g"), mixed_table, y[is_mixed], family="ordinal")
    assert_close(model.predict(mixed_table), expected.predict(mixed_table), 0.01)


def test_default_penalty_smooths_a_gap_of_an_ordinal_model():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(0, 4, 1000), [9.8, 10] * 10)
    with pytest.warns((fp.GapWarning, fp.SeparationWarning), match="only what is undetermined gets a penalty"):
        model = fp.fit(fp.Gaussian(20), x, draw_ordinal_targets(np.sin(x), rng), family="ordinal")
    assert model.converged and np.abs(model.linear_predictor(np.linspace(0, 10))).max() < 4


def test_auto_finds_an_interaction_in_an_ordinal_model():
    rng = np.random.default_rng(0)
    features = rng.uniform(-1, 1, (3000, 4))
    eta = np.sin(3 * features[:, 0]) + 3 * features[:, 1] * features[:, 2]
    model = fp.fit(fp.Auto(), features, draw_ordinal_targets(eta, rng), family="ordinal")
    assert model.converged and "BSpline(x1) * BSpline(x2)" in model.terms
    assert np.std(model.linear_predictor(features) - eta) < 0.25


@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_ordinal_path_equals_separate_fits(l1_ratio):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 5))
    y = draw_ordinal_targets(features[:, 0] - features[:, 1], rng)
    folds = np.arange(400) % 2
    path = fp.path(fp.Linear(), features, y, family="ordinal", l1_ratio=l1_ratio, strengths=6, folds=folds)
    penalty = fp.Lasso(path.strengths[3], l1_ratio)
    assert_close(path.coefs[3], fp.fit(fp.Linear(), features, y, family="ordinal", penalty=penalty).coef, 1e-5)
    model = fp.fit(fp.Linear(), features[folds == 0], y[folds == 0], family="ordinal", penalty=penalty)
    probabilities = model.predict(features[folds == 1])[np.arange(200), y[folds == 1]]
    assert path.losses[1, 3] == pytest.approx(-np.log(probabilities).sum(), rel=1e-5)
    assert path.best.coef[1:3] == pytest.approx([1, -1], abs=0.3)
