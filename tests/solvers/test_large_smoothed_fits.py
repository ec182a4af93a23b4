"""Fits that update their smoothing parameters many times, and Hessians that are corrected instead of recomputed."""

import logging

import numpy as np
import pytest
from cases import generate_targets
from scipy import linalg, stats

import fastphi as fp
from fastphi.objective.data_objective import DataObjective
from fastphi.solvers.hyperparameters import reml
from fastphi.solvers.newton import NewtonRule


def test_a_fit_restarts_when_new_smoothing_parameters_make_it_diverge(monkeypatch, caplog):
    rng = np.random.default_rng(0)
    x = rng.random(500)
    y = rng.poisson(np.exp(np.sin(6 * x)))
    expected = fp.fit(fp.BSpline(8), x, y, family="poisson", penalty="auto")
    run_line_search = NewtonRule.run_line_search

    def run_line_search_and_overshoot(rule, step):
        """Newton's method alone would need 80 iterations to return from this η."""
        run_line_search(rule, step)
        rule.state.coef = rule.state.coef + 80 * np.eye(len(step.direction))[-1]
        rule.hessian.next_model = None
        monkeypatch.undo()

    monkeypatch.setattr(NewtonRule, "run_line_search", run_line_search_and_overshoot)
    with caplog.at_level(logging.DEBUG, "fastphi"):
        model = fp.fit(fp.BSpline(8), x, y, family="poisson", penalty="auto")
    assert caplog.text.count("restart from the origin") == 1
    assert model.converged and len(model.history) < 25
    assert model.predict(x) == pytest.approx(expected.predict(x), rel=1e-3)


def test_range_constraint_cost_is_bounded(monkeypatch):
    """Once smoothing parameters may only increase, a constraint that is still violated must not increase them again.

    Otherwise each iteration pays the constraint's maximum cost anew, and this fit ends 20 above its lowest objective.
    """
    rng = np.random.default_rng(19)
    row_count = 30_000
    X = np.column_stack([rng.standard_t(3, row_count), rng.lognormal(0, 1, (row_count, 2))])
    eta = sum(np.sin((3 + k) * stats.rankdata(x) / row_count) for k, x in enumerate(X.T)) / 3**0.5
    basis = fp.Gaussian(29, on=0) + fp.BSpline(26, on=1) + fp.BSpline(5, on=2)
    monotone_costs = []
    update = reml.RangeConstraintOptimizer.update

    def record_violated_constraints(optimizer, step, model):
        if optimizer.is_monotone:
            constraints = optimizer.find_constraints(model.expansion_point + step.direction, model.hessian, 0)
            monotone_costs.extend(constraint.max_cost for constraint in constraints)
        return update(optimizer, step, model)

    monkeypatch.setattr(reml, "_MAX_UNRESTRICTED_UPDATES", 2)
    monkeypatch.setattr(reml.RangeConstraintOptimizer, "update", record_violated_constraints)
    model = fp.fit(basis, X, rng.poisson(np.exp(eta)), family="poisson", penalty="auto")
    assert np.isfinite(monotone_costs).sum() >= 2
    assert model.converged and model.history[-1] < min(model.history) + 1


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "gamma"])
def test_a_corrected_hessian_is_accurate_in_every_direction(family, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.lognormal(0, 1, (110_000, 2)), rng.zipf(2.2, 110_000) % 30])
    y = generate_targets(family, np.sin(np.log(X[:, 0])) * np.tanh(X[:, 1]), 1)
    basis = fp.BSpline(8, on=[0, 1]) + fp.BSpline(5, on=0) * fp.BSpline(5, on=1) + fp.Categorical(on=2)
    expected = fp.fit(basis, X, y, family=family, penalty="auto")
    model_pairs = []
    correct_quadratic_model = DataObjective.correct_quadratic_model

    def record_correction(objective, base_model, coef, **options):
        corrected = correct_quadratic_model(objective, base_model, coef, **options)
        if corrected is not None:
            model_pairs.append((corrected, objective.compute_quadratic_model(coef)))
        return corrected

    monkeypatch.setattr(DataObjective, "can_correct_hessian", True)
    monkeypatch.setattr(DataObjective, "correct_quadratic_model", record_correction)
    model = fp.fit(basis, X, y, family=family, penalty="auto")
    assert model_pairs and model.converged
    for corrected, exact in model_pairs:
        floor = 1e-9 * np.diag(exact.hessian_diagonal + exact.hessian_diagonal.mean())
        ratios = linalg.eigvalsh(corrected.hessian.to_dense() + floor, exact.hessian.to_dense() + floor)
        np.testing.assert_allclose(ratios, 1, atol=0.0203)
        np.testing.assert_allclose(corrected.gradient, exact.gradient, atol=1e-7)
    lower, upper = expected.interval(X[:500])
    assert (np.abs(model.predict(X[:500]) - expected.predict(X[:500])) < 0.05 * (upper - lower)).all()
    np.testing.assert_allclose(np.diff(model.interval(X[:500]), axis=0)[0], upper - lower, rtol=0.05)
