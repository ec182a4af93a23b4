"""Time every basis, family, solver, source and interface beside what a user would otherwise write.

python -m benchmarks.reports.survey [part of a name ...]

Each cell of the table is the lowest ratio over float32 and float64, and uniform, skewed and sorted rows.
"""

import itertools
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import dask.array as da
import numba
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.polynomial import chebyshev, legendre
from scipy.interpolate import BSpline
from scipy.sparse.linalg import lsqr
from scipy.special import expit
from sklearn import linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import fastphi as fp
from fastphi.sklearn import BasisFeatures, BasisRegressor

from .timing import format_seconds, print_header, print_row, time_call

SIZES = (1, 10**3, 10**5, 10**7)
SHAPES = ("uniform", "skewed", "sorted")
CENTERS, WIDTH = np.linspace(0, 1, 12), 1 / 11
KNOTS = np.arange(-3, 13) / 9
POINTS = np.random.default_rng(0).random((12, 2))
GAUSSIANS, SPLINES = fp.Gaussian(CENTERS, on=0), fp.BSpline(12, knots=KNOTS, on=0)


@cache
def make_rows(n, shape, dtype):
    """Two numbers in [0, 1] and a label."""
    rng = np.random.default_rng(n)
    X = rng.random((n, 3))
    X[:, :2] **= 6 if shape == "skewed" else 1
    X[:, 2] = np.floor(12 * X[:, 2])
    if shape == "sorted":
        X.sort(0)
    return X.astype(dtype)


def draw_targets(X, family="normal"):
    rng, eta = np.random.default_rng(1), np.sin(5.0 * X[:, 0], dtype=float)
    draw = {
        "normal": lambda: rng.normal(eta, 0.5),
        "bernoulli": lambda: rng.logistic(size=len(X)) < eta,
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gamma": lambda: rng.gamma(4, np.exp(eta) / 4),
    }
    return draw[family]().astype(X.dtype)


def scale_inputs(X):
    return (X[:, :1] - CENTERS.astype(X.dtype)) / WIDTH


def compute_gaussians(X):
    return np.exp(-0.5 * scale_inputs(X) ** 2)


def compute_splines(X):
    return BSpline.design_matrix(X[:, 0], KNOTS, 3)


def compute_sines(x):
    return np.sin(x[:, None] * np.arange(1, 13))


def compute_fourier(X):
    angles = X[:, :1] * (2 * np.pi * np.arange(1, 7)).astype(X.dtype)
    return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(len(X), -1)


def compute_indicators(X):
    return (X[:, 2:] == np.arange(12, dtype=X.dtype)).astype(X.dtype)


def compute_radial(X):
    points = POINTS.astype(X.dtype)
    return np.exp(-8 * ((X[:, :1] - points[:, 0]) ** 2 + (X[:, 1:2] - points[:, 1]) ** 2))


BASES = {
    "Linear": (fp.Linear(on=[0, 1]), lambda X: X[:, :2].copy()),
    "Polynomial": (fp.Polynomial(6, on=0), lambda X: np.polynomial.polynomial.polyvander(X[:, 0], 6)[:, 1:]),
    "Chebyshev": (fp.Chebyshev(12, (0, 1), on=0), lambda X: chebyshev.chebvander(2 * X[:, 0] - 1, 12)[:, 1:]),
    "Legendre": (fp.Legendre(12, (0, 1), on=0), lambda X: legendre.legvander(2 * X[:, 0] - 1, 12)[:, 1:]),
    "Gaussian": (GAUSSIANS, compute_gaussians),
    "Sigmoid": (fp.Sigmoid(CENTERS, on=0), lambda X: expit(scale_inputs(X))),
    "Tanh": (fp.Tanh(CENTERS, on=0), lambda X: np.tanh(scale_inputs(X))),
    "Radial": (fp.Radial(POINTS, 0.25, on=[0, 1]), compute_radial),
    "BSpline": (SPLINES, lambda X: compute_splines(X).toarray()),
    "Fourier": (fp.Fourier(6, 1, on=0), compute_fourier),
    "Categorical": (fp.Categorical(on=2, levels=range(12)), compute_indicators),
    "Custom": (fp.Custom(compute_sines, on=0, outputs=12), lambda X: compute_sines(X[:, 0].astype(float))),
    "product": (GAUSSIANS * fp.Linear(on=1), lambda X: compute_gaussians(X) * X[:, 1:2]),
}


# Each case takes the rows, and returns fastphi's call and the other one.


def prepare_design(basis, features, X):
    return partial(fp.design_matrix, basis, X, intercept=False, dtype=X.dtype), partial(features, X)


def prepare_sparse_design(X):
    return partial(fp.design_matrix, SPLINES, X, intercept=False, sparse=True), partial(compute_splines, X)


def fit_ridge(features, X, y):
    return linear_model.Ridge(copy_X=False).fit(features(X), y)


def prepare_fit(basis, features, X):
    y = draw_targets(X)
    return lambda: fp.fit(basis, X, y, penalty=1.0).coef, partial(fit_ridge, features, X, y)


def fit_small_model(basis):
    X = make_rows(1000, "uniform", np.float64)
    return fp.fit(basis, X, draw_targets(X), penalty=1.0)


def prepare_predict(basis, features, X):
    model = fit_small_model(basis)
    coef = model.coef.astype(X.dtype)
    return partial(model.predict, X), lambda: features(X) @ coef[1:] + coef[0]


def prepare_estimator(family, solver, X):
    y, alpha = draw_targets(X, family), 1 / len(X)
    tol = 1e-4 if X.dtype == np.float32 else 1e-8 if solver == "auto" else 1e-6  # float32 cannot reach more
    options = {"solver": "newton-cholesky" if solver == "auto" else "lbfgs", "tol": tol}
    peer = {
        "normal": linear_model.SGDRegressor(alpha=alpha),
        "bernoulli": linear_model.LogisticRegression(**options),
        "poisson": linear_model.PoissonRegressor(alpha=alpha, **options),
        "gamma": linear_model.GammaRegressor(alpha=2 * alpha, **options),
    }[family]
    fit_fastphi = partial(fp.fit, GAUSSIANS, X, y, family=family, solver=solver, penalty=1.0)
    return fit_fastphi, lambda: peer.fit(compute_gaussians(X), y)


ESTIMATORS = [
    *itertools.product(("bernoulli", "poisson", "gamma"), ["auto"]),
    ("bernoulli", "lbfgs"),
    ("bernoulli", "gd"),
    ("normal", "sgd"),
]


def prepare_table(make, X):
    frame = make({"x": X[:, 0].copy(), "y": draw_targets(X)})
    ours = partial(fp.fit, fp.Gaussian(CENTERS, on="x"), frame, "y", penalty=1.0)
    return ours, lambda: fit_ridge(compute_gaussians, frame["x"].to_numpy()[:, None], frame["y"].to_numpy())


def solve_normal_equations(iter_chunks):
    gram = np.diag(1.0 * (np.arange(14) > 0))
    for X, y in iter_chunks():
        augmented = np.column_stack([np.ones(len(X)), compute_gaussians(X), y])
        gram += augmented.T @ augmented
    return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])


def slice_chunks(X, y):
    return ((X[start : start + 65_536], y[start : start + 65_536]) for start in range(0, len(X), 65_536))


def prepare_chunk_function(X):
    iter_chunks = partial(slice_chunks, X, draw_targets(X))
    return partial(fp.fit, GAUSSIANS, iter_chunks, penalty=1.0), partial(solve_normal_equations, iter_chunks)


def prepare_memmap(X):
    np.save(Path(DIRECTORY.name, "rows.npy"), X)
    X, y = np.load(Path(DIRECTORY.name, "rows.npy"), mmap_mode="r"), draw_targets(X)
    return partial(fp.fit, GAUSSIANS, X, y, penalty=1.0), partial(solve_normal_equations, partial(slice_chunks, X, y))


def prepare_parquet(X):
    pq.write_table(pa.table({"x": X[:, 0], "y": draw_targets(X)}), Path(DIRECTORY.name, "rows.parquet"))
    dataset = ds.dataset(Path(DIRECTORY.name, "rows.parquet"))

    def iter_chunks():
        return ((batch["x"].to_numpy()[:, None], batch["y"].to_numpy()) for batch in dataset.to_batches())

    return partial(fp.fit, fp.Gaussian(CENTERS, on="x"), dataset, "y", penalty=1.0), partial(
        solve_normal_equations, iter_chunks
    )


def prepare_dask_array(X):
    X, y = da.from_array(X, (500_000, 3), name=False), da.from_array(draw_targets(X), 500_000, name=False)

    def run_peer():
        augmented = da.hstack([da.ones_like(y)[:, None], compute_gaussians(X), y[:, None]]).rechunk({1: -1})
        gram = (augmented.T @ augmented).compute() + np.eye(14)
        return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])

    return partial(fp.fit, GAUSSIANS, X, y, penalty=1.0), run_peer


def prepare_gradients(X):
    y, coefs = draw_targets(X, "bernoulli"), np.random.default_rng(0).normal(size=(10, 12)).astype(X.dtype)

    def run_fastphi():
        return list(map(fp.Objective(GAUSSIANS, X, y, family="bernoulli", intercept=False).gradient, coefs))

    def run_peer():
        phi = compute_gaussians(X)
        return [(expit(phi @ w) - y) @ phi for w in coefs]

    return run_fastphi, run_peer


def prepare_operator(X):
    solve = partial(lsqr, b=draw_targets(X), atol=0, btol=0, iter_lim=10)
    return lambda: solve(fp.operator(GAUSSIANS, X, intercept=False)), lambda: solve(compute_gaussians(X))


def prepare_interval(X):
    model, covariance = fit_small_model(GAUSSIANS), np.eye(13)

    def run_peer():
        phi = np.column_stack([np.ones(len(X)), compute_gaussians(X)])
        eta, half = phi @ model.coef, 1.96 * np.sqrt(np.einsum("ij,ij->i", phi @ covariance, phi))
        return eta - half, eta + half

    return partial(model.interval, X), run_peer


def prepare_derivative(X):
    model = fit_small_model(GAUSSIANS)
    return partial(model.derivative, X), lambda: (compute_gaussians(X) * scale_inputs(X)) @ (model.coef[1:] / -WIDTH)


def prepare_regressor(X):
    x, y = X[:, :1], draw_targets(X)
    ours, peer = (
        BasisRegressor(fp.BSpline(12)),
        make_pipeline(preprocessing.SplineTransformer(10), linear_model.Ridge()),
    )
    return lambda: ours.fit(x, y).predict(x), lambda: peer.fit(x, y).predict(x)


def prepare_transformer(X):
    ours, peer = (
        BasisFeatures(fp.Polynomial(3, interactions=True)),
        preprocessing.PolynomialFeatures(3, include_bias=False),
    )
    return partial(ours.fit(X).transform, X), partial(peer.fit(X).transform, X)


@numba.njit
def _sum_packed_predictions(packed, X):
    total = 0.0
    for x in X:
        total += fp.jit.predict_row(packed, x)
    return total


@numba.njit
def _sum_loop_predictions(coef, X):
    total = 0.0
    for x in X:
        total += coef[0]
        for j in range(12):
            total += coef[j + 1] * np.exp(-0.5 * ((x[0] - CENTERS[j]) / WIDTH) ** 2)
    return total


def prepare_compiled(X):
    model = fit_small_model(GAUSSIANS)
    return partial(_sum_packed_predictions, model.pack(), X), partial(_sum_loop_predictions, model.coef, X)


# name: (case, the other side, whether one row makes sense)
CASES = {
    **{
        f"design_matrix, {name}": (partial(prepare_design, *pair), "NumPy, SciPy", True) for name, pair in BASES.items()
    },
    "design_matrix, sparse": (prepare_sparse_design, "SciPy", True),
    **{f"predict, {name}": (partial(prepare_predict, *pair), "NumPy, SciPy", True) for name, pair in BASES.items()},
    **{f"fit, {name}": (partial(prepare_fit, *pair), "NumPy + Ridge", True) for name, pair in BASES.items()},
    **{f"fit, {', '.join(key)}": (partial(prepare_estimator, *key), "scikit-learn", False) for key in ESTIMATORS},
    "source, pandas": (partial(prepare_table, pd.DataFrame), "NumPy + Ridge", True),
    "source, polars": (partial(prepare_table, pl.DataFrame), "NumPy + Ridge", True),
    "source, pyarrow": (partial(prepare_table, pa.table), "NumPy + Ridge", True),
    "source, chunk function": (prepare_chunk_function, "blocked NumPy", True),
    "source, memmap": (prepare_memmap, "blocked NumPy", True),
    "source, Parquet": (prepare_parquet, "blocked NumPy", True),
    "source, Dask": (prepare_dask_array, "dask.array", True),
    "Objective, ten gradients": (prepare_gradients, "BLAS on a stored Φ", True),
    "operator, ten steps of lsqr": (prepare_operator, "BLAS on a stored Φ", True),
    "interval": (prepare_interval, "NumPy", True),
    "derivative": (prepare_derivative, "NumPy", True),
    "BasisRegressor": (prepare_regressor, "SplineTransformer + Ridge", False),
    "BasisFeatures": (prepare_transformer, "PolynomialFeatures", True),
    "jit.predict_row": (prepare_compiled, "a Numba loop", True),
}
DIRECTORY = tempfile.TemporaryDirectory()


def measure_min_ratio(case, n):
    """The lowest ratio, and fastphi's time for that input."""
    measurements = []
    for shape, dtype in itertools.product(SHAPES[: 1 if n == 1 else None], (np.float64, np.float32)):
        calls = case(make_rows(n, shape, dtype))
        ours, peer = (time_call(call, 0.03, min_run_count=1 if n > 10**6 else 4, pause=n == 10**5)[0] for call in calls)
        measurements.append((peer / ours, ours))
    return min(measurements)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn's, about float32
    sizes = [int(float(word)) for word in sys.argv[1:] if word[0].isdigit()] or SIZES
    parts = [word for word in sys.argv[1:] if not word[0].isdigit()] or [""]
    print_header("Call", "Against", *(f"n = {n:,}" for n in sizes))
    for name, (case, other, takes_one_row) in CASES.items():
        if any(part in name for part in parts):
            cells = (measure_min_ratio(case, n) if n > 1 or takes_one_row else None for n in sizes)
            print_row(
                name, other, *("" if cell is None else f"{cell[0]:.2g}× ({format_seconds(cell[1])})" for cell in cells)
            )
