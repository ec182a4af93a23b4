"""The headline workloads. asv times fastphi's side of each, and `compare` sets the peers beside it."""

import subprocess
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

import fastphi as fp

ROW_COUNT = 1_000_000


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    eta: np.ndarray  # the true linear predictor
    basis: fp.Basis
    family: str | fp.Family
    unbound: fp.Basis  # a smoothed fit places its own knots
    is_skewed: bool  # the peers' knots are then at quantiles

    def draw_coefs(self):
        """Return ten coefficient vectors, so that each gradient is a real pass."""
        return np.random.default_rng(1).normal(0, 0.1, (10, self.basis.size + 1))


def draw_target(family, X, eta, rng):
    row_count, name = len(eta), getattr(family, "name", family)
    if name == "multinomial":
        return np.argmax(
            np.column_stack([eta, -eta, np.sin(4 * X[:, 0]), 0 * eta]) + rng.gumbel(size=(row_count, 4)), 1
        )
    draws = {
        "bernoulli": lambda: 1.0 * (rng.logistic(size=row_count) < eta),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2)),
        "negative_binomial": lambda: 1.0 * rng.poisson(rng.gamma(2, np.exp(eta))),
        "student_t": lambda: eta + 0.5 * rng.standard_t(4, row_count),
    }
    deviation = 0.5 * np.exp(X[:, 0] - 0.5) if getattr(family, "scale", None) else 0.5
    return draws.get(name, lambda: eta + rng.normal(0, deviation, row_count))()


def make_data(
    basis,
    column_count,
    family="normal",
    row_count=ROW_COUNT,
    *,
    is_skewed=False,
    pairs=(),
    output_count=1,
    active_column_count=None,
):
    """Columns are uniform, or lognormal if skewed. The true η is smooth in their ranks, or linear in active ones."""
    rng = np.random.default_rng(0)
    X, eta = rng.random((row_count, column_count)), np.zeros(row_count)
    for k, x in enumerate(X.T[:active_column_count]):
        eta += (x - 0.5) * (-1) ** k if active_column_count else np.sin((3 + k) * x + k) / column_count**0.5
    for a, b in pairs:
        eta += np.sin(3 * X[:, a] + a) * np.cos(4 * X[:, b]) / 3
    y = draw_target(family, X, eta, rng)
    if output_count > 1:
        y = eta[:, None] + rng.normal(0, 0.5, (row_count, output_count))
    X = np.exp(ndtri(X)) if is_skewed else X
    return Data(X, y, eta, basis.bind(X), family, basis, is_skewed)


def make_group_data(row_count=ROW_COUNT, group_count=10_000):
    """Column 1 is the group, and the rows are shuffled."""
    rng = np.random.default_rng(0)
    x, group = rng.random(row_count), rng.integers(group_count, size=row_count)
    eta = np.polynomial.polynomial.polyval(x, rng.normal(size=(4, group_count))[:, group], tensor=False)
    X, basis = np.column_stack([x, group]), fp.Polynomial(3, on=0) * fp.Categorical(on=1) + fp.Categorical(on=1)
    return Data(X, eta + rng.normal(0, 0.5, row_count), eta, basis.bind(X), "normal", basis, False)


def fit_with_errors(data):
    model = fp.fit(data.unbound, data.X, data.y)
    return model.stderr is not None and model


def build_design_matrix(data):
    return fp.design_matrix(data.basis, data.X)


def compute_ten_gradients(data):
    objective = fp.Objective(data.basis, data.X, data.y, family=data.family)
    return [objective.gradient(w) for w in data.draw_coefs()]


def compute_one_gradient(data):
    return fp.Objective(data.basis, data.X, data.y, family=data.family).gradient(data.draw_coefs()[0])


def build_gradient_call(feature_count, row_count):
    data = make_data(fp.Gaussian(feature_count), 1, row_count=row_count)
    return partial(fp.Objective(data.basis, data.X, data.y).gradient, data.draw_coefs()[0])


def fit_ridge(data):
    return fp.fit(data.basis, data.X, data.y, family=data.family, penalty=1.0).coef


def run_sgd_epoch(data):
    with warnings.catch_warnings(action="ignore", category=fp.ConvergenceWarning):
        return fp.fit(data.basis, data.X, data.y, solver="sgd", max_iter=1).coef


def fit_smoothed(data):
    return fp.fit(data.unbound, data.X, data.y, family=data.family, penalty="auto")


def fit_auto(data):
    return fp.fit(fp.Auto(), data.X, data.y, family=data.family)


def fit_lasso_path(data, folds=5, **options):
    return fp.path(data.basis, data.X, data.y, family=data.family, folds=folds, **options)


def fit_lasso(data):
    return fp.fit(data.basis, data.X, data.y, penalty=fp.Lasso(0.01 * len(data.y))).coef


def measure_peak_bytes(run, data):
    """Return the peak memory of a warm run. NumPy allocates all of it, so tracemalloc sees it."""
    tracemalloc.start()
    run(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


START_UP = """
import numpy as np, fastphi as fp
X = np.random.default_rng(0).random((300_000, 2))
fp.fit(fp.Gaussian(16, on=0) + fp.Polynomial(3, on=1), X, np.sin(6 * X[:, 0]) + X[:, 1] > 0.5, penalty=1.0).predict(X)
"""


def time_process(code, environment=None):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    return time.perf_counter() - start


class Workload(NamedTuple):
    title: str
    run: Callable
    basis: fp.Basis | None
    column_count: int
    family: str | fp.Family = "normal"
    row_count: int = ROW_COUNT
    options: dict = {}  # noqa: RUF012

    def generate_data(self, row_count=None):
        if self.basis is None:
            return make_group_data(row_count or self.row_count)
        return make_data(self.basis, self.column_count, self.family, row_count or self.row_count, **self.options)


PAIRS = [(k, (k + 1) % 8) for k in range(8)] + [(k, k + 4) for k in range(4)]
SIX_PAIRS = {"pairs": [(0, 1), (2, 3), (4, 5), (1, 6), (7, 8), (0, 9)]}
PRODUCTS = fp.BSpline(24) + sum(fp.BSpline(8, on=a) * fp.BSpline(8, on=b) for a, b in PAIRS)
SKEWED, SPARSE = {"is_skewed": True}, {"active_column_count": 20}
RIDGE_PATH, NO_FOLDS = partial(fit_lasso_path, l1_ratio=0, strengths=20), partial(fit_lasso_path, folds=None)
CUBIC = fp.Polynomial(3, interactions=True)
RADIAL = fp.Radial(np.random.default_rng(2).random((64, 4)), 0.3)
WORKLOADS = {
    "design_gaussian": Workload("Design matrix, 64 Gaussians", build_design_matrix, fp.Gaussian(64), 1),
    "design_sigmoid": Workload("Design matrix, 64 sigmoids", build_design_matrix, fp.Sigmoid(64), 1),
    "design_tanh": Workload("Design matrix, 64 tanh", build_design_matrix, fp.Tanh(64), 1),
    "design_polynomial": Workload(
        "Design matrix, degree 3 with interactions, 8 columns", build_design_matrix, CUBIC, 8
    ),
    "design_spline": Workload("Design matrix, 8 × 16 B-splines", build_design_matrix, fp.BSpline(16), 8),
    "design_radial": Workload("Design matrix, 64 radial in 4 dimensions", build_design_matrix, RADIAL, 4),
    "gradient_radial": Workload("Set-up and one gradient, the same", compute_one_gradient, RADIAL, 4),
    "gradients_gaussian": Workload("Set-up and ten gradients, 64 Gaussians", compute_ten_gradients, fp.Gaussian(64), 1),
    "gradients_sigmoid": Workload(
        "The same, 64 sigmoids, Bernoulli", compute_ten_gradients, fp.Sigmoid(64), 1, "bernoulli"
    ),
    "gradients_additive": Workload(
        "The same, 8 × 16 Gaussians, Bernoulli", compute_ten_gradients, fp.Gaussian(16), 8, "bernoulli"
    ),
    "ridge": Workload("Ridge fit, 8 × 16 Gaussians", fit_ridge, fp.Gaussian(16), 8),
    "logistic": Workload("Logistic fit, the same basis", fit_ridge, fp.Gaussian(16), 8, "bernoulli"),
    "sgd": Workload("One `sgd` epoch, the same basis", run_sgd_epoch, fp.Gaussian(16), 8),
    "smooth_normal": Workload('`penalty="auto"`, 8 × 16 B-splines', fit_smoothed, fp.BSpline(16), 8),
    "smooth_bernoulli": Workload("The same, Bernoulli", fit_smoothed, fp.BSpline(16), 8, "bernoulli"),
    "smooth_normal_skewed": Workload(
        "The same, normal, skewed columns", fit_smoothed, fp.BSpline(16), 8, options=SKEWED
    ),
    "smooth_bernoulli_skewed": Workload(
        "The same, Bernoulli, skewed columns", fit_smoothed, fp.BSpline(16), 8, "bernoulli", options=SKEWED
    ),
    "products_normal": Workload(
        '`"auto"`, 8 × 24 B-splines and 12 products of 8 × 8', fit_smoothed, PRODUCTS, 8, options={"pairs": PAIRS}
    ),
    "products_bernoulli": Workload(
        "The same, Bernoulli", fit_smoothed, PRODUCTS, 8, "bernoulli", options={"pairs": PAIRS}
    ),
    "products_normal_skewed": Workload(
        "The same, normal, skewed columns", fit_smoothed, PRODUCTS, 8, options={"pairs": PAIRS} | SKEWED
    ),
    "products_bernoulli_skewed": Workload(
        "The same, Bernoulli, skewed columns", fit_smoothed, PRODUCTS, 8, "bernoulli", options={"pairs": PAIRS} | SKEWED
    ),
    "tweedie": Workload("Tweedie, fixed power, 8 × 16 Gaussians", fit_ridge, fp.Gaussian(16), 8, fp.Tweedie(1.5)),
    "multinomial": Workload("Multinomial, 4 classes, the same basis", fit_ridge, fp.Gaussian(16), 8, "multinomial"),
    "quantile": Workload("Quantile 0.9, the same basis", fit_ridge, fp.Gaussian(16), 8, fp.Quantile(0.9)),
    "student": Workload("Student's t, the same basis", fit_ridge, fp.Gaussian(16), 8, "student_t"),
    "scale": Workload(
        "Normal, that basis for the scale too", fit_ridge, fp.Gaussian(16), 8, fp.Normal(fp.Gaussian(16))
    ),
    "counts": Workload(
        'Negative binomial, θ estimated, `"auto"`, 8 × 16 B-splines',
        fit_smoothed,
        fp.BSpline(16),
        8,
        "negative_binomial",
    ),
    "lasso_path": Workload("Lasso, 50 strengths × 5 folds, 8 × 16 Gaussians", fit_lasso_path, fp.Gaussian(16), 8),
    "ridge_path": Workload("Ridge, 20 strengths × 5 folds, the same basis", RIDGE_PATH, fp.Gaussian(16), 8),
    "logistic_path": Workload(
        "Logistic lasso, 50 strengths, the same basis", NO_FOLDS, fp.Gaussian(16), 8, "bernoulli"
    ),
    **{
        f"{name}_{size}": Workload(
            f"{title}, {row_count:,} rows × {column_count:,} columns",
            run,
            fp.Linear(),
            column_count,
            family,
            row_count,
            SPARSE,
        )
        for size, row_count, column_count in (("small", 1000, 500), ("wide", 100_000, 3000))
        for name, title, run, family in (
            ("lasso", "One lasso", fit_lasso, "normal"),
            ("lasso_path", "Lasso, 50 × 5", fit_lasso_path, "normal"),
            ("ridge_path", "Ridge, 20 × 5", RIDGE_PATH, "normal"),
            ("logistic_path", "Logistic lasso, 50 strengths", NO_FOLDS, "bernoulli"),
        )
    },
    "monotone": Workload('`"auto"`, 8 × 16 increasing B-splines', fit_smoothed, fp.BSpline(16, shape="increasing"), 8),
    "monotone_bernoulli": Workload(
        "The same, Bernoulli", fit_smoothed, fp.BSpline(16, shape="increasing"), 8, "bernoulli"
    ),
    "auto_normal": Workload("`Auto`, 12 columns with 6 interactions", fit_auto, fp.Linear(), 12, options=SIX_PAIRS),
    "auto_bernoulli": Workload("The same, Bernoulli", fit_auto, fp.Linear(), 12, "bernoulli", options=SIX_PAIRS),
    "groups": Workload("A cubic for each of 10,000 groups, with errors", fit_with_errors, None, 2),
    "groups_smoothed": Workload("The same, smoothed", fit_smoothed, None, 2),
    "ridge_banded": Workload("Ridge fit, 8 × 128 Gaussians", fit_ridge, fp.Gaussian(128), 8),
    "ridge_wide": Workload("Ridge fit, 500 rows, 50 × 100 Gaussians", fit_ridge, fp.Gaussian(100), 50, row_count=500),
    "ridge_outputs": Workload(
        "Ridge fit, 1,000 rows, 64 Gaussians, 5,000 outputs",
        fit_ridge,
        fp.Gaussian(64),
        1,
        row_count=1000,
        options={"output_count": 5000},
    ),
    "small_fit": Workload("Ridge fit, cubic, 1,000 rows", fit_ridge, fp.Polynomial(3), 1, row_count=1000),
}
