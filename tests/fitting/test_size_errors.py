"""A size error counts the features that the user gave, and its advice leads to a fit."""

import re

import numpy as np
import pytest

import fastphi as fp

pytestmark = pytest.mark.filterwarnings("ignore::fastphi.ConvergenceWarning")  # fits stop after two iterations

ROW_COUNT = 300
rng = np.random.default_rng(0)
TABLE = {"x": rng.random(ROW_COUNT), "g": rng.integers(9000, size=ROW_COUNT), "h": rng.integers(3000, size=ROW_COUNT)}
Y = np.arange(ROW_COUNT) % 4


def make_category(column, level_count):
    return fp.Categorical(on=column, levels=range(level_count))


LARGE = fp.Gaussian(13_000, on="x")
SMALL = fp.BSpline(5, on="x")
LBFGS, RIDGE, UNSHAPED = 'solver="lbfgs"', "a number as penalty", "shape=None"
# The arguments of `fit`, the expected count and limit, and the expected advice.
CASES = {
    "exact": ({"basis": LARGE}, "has 13,000 features, and the limit is 12,000", [LBFGS]),
    "smoothed": ({"basis": LARGE, "penalty": "auto"}, "has 13,000 features", [LBFGS, RIDGE]),
    "smoothed by lbfgs": ({"basis": LARGE, "penalty": "auto", "solver": "lbfgs"}, "has 13,000 features", [RIDGE]),
    "shape by lbfgs": (
        {"basis": LARGE + fp.BSpline(5, shape="convex", on="x"), "solver": "lbfgs"},
        "has 13,005 features",
        [UNSHAPED],
    ),
    "levels not yet learned": ({"basis": LARGE + fp.Categorical(on="g")}, "has at least 13,001 features", [LBFGS]),
    "two categories": (
        {"basis": make_category("g", 20_000) + make_category("h", 9000) + fp.Gaussian(5000, on="x")},
        "has 34,000 features, 5,000 of them outside its 2 large categories of 29,000 levels, and the limit is 4,235",
        [LBFGS],
    ),
    "classes": (
        {"basis": fp.Gaussian(9000, on="x"), "family": "multinomial"},
        "has 9,000 features, which count as 27,000 for 4 classes",
        [LBFGS],
    ),
    "classes and a category": (
        {"basis": make_category("g", 20_000) + fp.Gaussian(3000, on="x"), "family": "multinomial"},
        "count as 69,000 for 4 classes, 9,002 of them outside its largest category of 20,000 levels",
        [LBFGS],
    ),
    "scale": (
        {"basis": LARGE, "family": fp.Normal(scale=SMALL)},
        "the mean and the scale have 13,005 features",
        [LBFGS],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_count_is_right_and_the_advice_works(case):
    arguments, expected_count, advice = CASES[case]
    expected_advice = re.escape(f"or {' and '.join(advice)} for up to")
    with pytest.raises(ValueError, match=f"{expected_count}.*{expected_advice}"):
        fp.fit(X=TABLE, y=Y, **arguments)
    changes = {LBFGS: {"solver": "lbfgs"}, RIDGE: {"penalty": 1.0}, UNSHAPED: {"basis": LARGE + SMALL}}
    for remedy in advice:
        arguments = arguments | changes[remedy]
    model = fp.fit(X=TABLE, y=Y, max_iter=2, **arguments)
    assert np.isfinite(model.predict(TABLE)).all()


def test_a_multinomial_lasso_needs_only_its_working_set():
    model = fp.fit(make_category("g", 9000), TABLE, Y, family="multinomial", penalty=fp.Lasso(1.0))
    assert model.converged and np.isfinite(model.predict(TABLE)).all()


def test_a_hessian_that_is_too_large_names_the_product():
    objective = fp.Objective(make_category("g", 13_000), TABLE, Y)
    zeros, intercept_direction = np.zeros(objective.size), np.eye(1, objective.size)[0]
    with pytest.raises(ValueError, match=r"13,000 features.*12,000; use hessian_product"):
        objective.hessian(zeros)
    assert objective.hessian_product(zeros, intercept_direction)[0] == pytest.approx(ROW_COUNT)


def test_a_covariance_that_is_too_large_advises_no_solver():
    model = fp.fit(make_category("g", 13_000), TABLE, Y, penalty=1.0)
    with pytest.raises(ValueError, match=r"13,000 features.*covariance") as caught:
        _ = model.covariance
    assert "solver" not in str(caught.value)
