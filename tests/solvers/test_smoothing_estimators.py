"""REML and the Fellner-Schall iteration on a small quadratic model, whose criterion is also computed directly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from fastphi.linalg.assembly import build_hessian_from_products
from fastphi.linalg.hessian import HessianStructure
from fastphi.linalg.quadratic_penalty import BlockDiagonalTransform
from fastphi.objective.quadratic_model import QuadraticModel
from fastphi.solvers.hyperparameters.fellner_schall import FellnerSchallEstimator
from fastphi.solvers.hyperparameters.reml import RemlEstimator
from fastphi.solvers.hyperparameters.reml_criterion import RemlCriterion
from fastphi.solvers.penalties.smoothing import Smoothing

ROW_COUNT = 400
SIZE = 29  # an intercept, 8 slopes and 20 levels
TERM_FEATURES = [slice(1, 9), slice(9, SIZE)]
COMPONENTS = np.repeat(np.eye(3), [1, 8, 20], axis=1)[1:]
RNG = np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(ROW_COUNT), RNG.normal(size=(ROW_COUNT, 8)), np.tile(np.eye(20), (20, 1))])
TARGET = DESIGN @ RNG.normal(0, 0.4, SIZE) + RNG.normal(size=ROW_COUNT)
each_structure = pytest.mark.parametrize("level_count", [0, 20], ids=["dense", "bordered"])
each_dispersion = pytest.mark.parametrize("dispersion", [None, 1.3])


def build_model(level_count):
    structure = HessianStructure.from_trailing_blocks(SIZE, np.arange(level_count)[None])
    hessian = build_hessian_from_products((DESIGN.T @ DESIGN).dot, structure)
    sum_of_squares = TARGET @ TARGET
    return QuadraticModel(
        np.zeros(SIZE), sum_of_squares / 2, -TARGET @ DESIGN, hessian, hessian.get_diagonal(), sum_of_squares
    )


def build_penalty(estimator_type, dispersion=None):
    return Smoothing(
        to_coef=BlockDiagonalTransform(),
        from_coef=BlockDiagonalTransform(),
        is_free=np.ones(SIZE, bool),
        is_zero=np.zeros(SIZE, bool),
        components=COMPONENTS,
        term_features=TERM_FEATURES,
        fixed_strengths=np.zeros(SIZE),
        estimator=estimator_type(observation_count=ROW_COUNT, is_least_squares=True),
        dispersion=dispersion,
    )


def estimate_log_lambda(penalty, model):
    return penalty.smoothing_optimizer.update(penalty, model).value.penalty.log_lambda


def compute_reference_criterion(log_lambda, dispersion):
    strengths = np.exp(log_lambda) @ COMPONENTS
    matrix = DESIGN.T @ DESIGN + np.diag(strengths)
    deviance = TARGET @ TARGET - TARGET @ DESIGN @ np.linalg.solve(matrix, TARGET @ DESIGN)
    fit_term = deviance / dispersion if dispersion else (ROW_COUNT - 1) * np.log(deviance)
    return fit_term + np.linalg.slogdet(matrix).logabsdet - np.log(strengths[1:]).sum()


@each_structure
@each_dispersion
def test_reml_derivatives(level_count, dispersion):
    criterion = RemlCriterion(build_penalty(RemlEstimator), build_model(level_count), ROW_COUNT, dispersion)
    log_lambda = np.array([3.0, 0.5])
    gradient, hessian = criterion.differentiate(criterion.evaluate(log_lambda))
    step = 1e-4
    for index, unit in enumerate(np.eye(2)):
        points = log_lambda + step * unit, log_lambda - step * unit
        right, left = (compute_reference_criterion(point, dispersion) for point in points)
        assert gradient[index] == pytest.approx((right - left) / (2 * step), rel=1e-6)
        right, left = (criterion.differentiate(criterion.evaluate(point))[0] for point in points)
        assert_allclose(hessian[index], (right - left) / (2 * step), rtol=1e-5)


@each_structure
@each_dispersion
@pytest.mark.parametrize(("estimator_type", "atol"), [(RemlEstimator, 1e-4), (FellnerSchallEstimator, 0.03)])
def test_estimates_minimize_the_criterion(level_count, dispersion, estimator_type, atol):
    expected = optimize.minimize(compute_reference_criterion, np.zeros(2), (dispersion,), jac="3-point").x
    actual = estimate_log_lambda(build_penalty(estimator_type, dispersion), build_model(level_count))
    assert_allclose(actual, expected, atol=atol)


def test_a_warm_start_keeps_the_estimator():
    penalty = build_penalty(RemlEstimator)
    warm_started = penalty.with_initial_log_lambda(np.array([5.0, np.nan]))
    model = build_model(0)
    assert not warm_started.is_approximate
    assert_allclose(estimate_log_lambda(warm_started, model), estimate_log_lambda(penalty, model), atol=1e-5)


def test_the_subproblem_keeps_the_smoothing_parameters():
    model = build_model(0)
    penalty = build_penalty(RemlEstimator).solve_subproblem(model).penalty
    assert penalty.estimates_smoothing
    assert penalty.solve_subproblem(model.scale_hessian(2)).penalty is penalty
