"""One adapter for each peer. Each of `PEERS` takes a workload's data and returns the call to time.

Compilation and the transfer of X to a peer's own array type are left out of its time.
"""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import fastphi as fp

from .timing import time_call

ROOT = Path(__file__).parents[2]
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"  # for the peers that have no build for our Python


def _build_feature_function(xp, basis):
    """X → features without the intercept, in NumPy, JAX or PyTorch."""
    leaves = getattr(basis, "parts", (basis,))
    kind = type(leaves[0])
    centers = xp.asarray(np.array([leaf.centers for leaf in leaves]))
    inverse = xp.asarray(np.array([[1 / leaf.width] for leaf in leaves]))

    def compute_features(X):
        if kind is fp.Radial:
            squares = sum((X[:, k, None] - centers[0, :, k]) ** 2 for k in range(X.shape[1]))
            return xp.exp(squares * (-0.5 * inverse[0, 0] ** 2))
        z = ((X[:, :, None] - centers) * inverse).reshape(len(X), -1)
        return xp.exp(-0.5 * z * z) if kind is fp.Gaussian else xp.tanh(z) if kind is fp.Tanh else 1 / (1 + xp.exp(-z))

    return compute_features


def _with_ones(xp, features):
    return xp.concatenate([xp.ones_like(features[:, :1]), features], axis=1)


def _compute_gradient(xp, family, phi, y, w):
    eta = phi @ w[1:] + w[0]
    row_gradient = (eta if family == "normal" else 1 / (1 + xp.exp(-eta))) - y
    return xp.concatenate([row_gradient.sum()[None], row_gradient @ phi])


def _slice_blocks(row_count, block_size=1000):
    return (slice(start, start + block_size) for start in range(0, row_count, block_size))


def _build_buffered_gaussians(basis, block_size):
    """Rows → the transpose of their Gaussians, under a row of ones, in one buffer."""
    leaves, buffer = basis.parts, np.ones((basis.size + 1, block_size))
    scales = np.array([[0.5**0.5 / leaf.width] for leaf in leaves])
    centers = (np.array([leaf.centers for leaf in leaves]) * scales)[:, :, None]

    def compute_features(X):
        z = buffer[1:].reshape(len(leaves), -1, block_size)[:, :, : len(X)]
        np.subtract(np.multiply(X.T, scales, order="C")[:, None], centers, out=z)
        np.exp(np.negative(np.square(z, out=z), out=z), out=z)
        return buffer[:, : len(X)]

    return compute_features


def build_design_matrix(data, ones=False):
    """NumPy at its best: in blocks that stay in the cache."""
    if isinstance(data.basis, fp.Linear):
        return data.X
    compute_features, phi = _build_feature_function(np, data.basis), np.empty((len(data.X), data.basis.size + ones))
    for row_slice in _slice_blocks(len(phi), min(1000, 1 + 2**17 // data.basis.size)):
        phi[row_slice, 0], phi[row_slice, int(ones) :] = 1, compute_features(data.X[row_slice])
    return phi


def _load_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax, jax.numpy


def _load_torch():
    import torch

    torch.compiler.reset()
    return torch


def prepare_numpy_design(data):
    return partial(build_design_matrix, data, ones=True)


def prepare_jax_design(data):
    jax, xp = _load_jax()
    compute_features, X = _build_feature_function(xp, data.basis), xp.asarray(data.X)
    compiled = jax.jit(lambda X: _with_ones(xp, compute_features(X)))
    return lambda: compiled(X).block_until_ready()


def prepare_torch_design(data):
    xp = _load_torch()
    compute_features = _build_feature_function(xp, data.basis)
    return partial(xp.compile(lambda X: _with_ones(xp, compute_features(X))), xp.asarray(data.X))


def _build_transformer(data):
    from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

    if isinstance(data.basis, fp.Polynomial):
        return PolynomialFeatures(data.basis.degree)
    return SplineTransformer(data.basis.parts[0].size - 2)


def prepare_sklearn_design(data):
    return partial(_build_transformer(data).fit(data.X).transform, data.X)


def prepare_blas_gradients(data, count=10):
    def run():
        phi = build_design_matrix(data)
        return [_compute_gradient(np, data.family, phi, data.y, w) for w in data.draw_coefs()[:count]]

    return run


def prepare_jax_gradients(data, count=10, block_size=1000):
    jax, xp = _load_jax()
    compute_features = _build_feature_function(xp, data.basis)
    blocks = xp.asarray(data.X.reshape(-1, block_size, data.X.shape[1])), xp.asarray(data.y.reshape(-1, block_size))

    @jax.jit
    def compute_gradient(w, blocks):
        def add(total, block):
            return total + _compute_gradient(xp, data.family, compute_features(block[0]), block[1], w), None

        return jax.lax.scan(add, xp.zeros_like(w), blocks)[0]

    return lambda: [np.asarray(compute_gradient(w, blocks)) for w in data.draw_coefs()[:count]]


def prepare_torch_gradients(data, count=10):
    xp = _load_torch()
    compute_features, X, y = _build_feature_function(xp, data.basis), xp.asarray(data.X), xp.asarray(data.y)
    compute_gradient = xp.compile(lambda X, y, w: _compute_gradient(xp, data.family, compute_features(X), y, w))
    return lambda: [
        sum(compute_gradient(X[row_slice], y[row_slice], w) for row_slice in _slice_blocks(len(X), 10_000)).numpy()
        for w in xp.asarray(data.draw_coefs()[:count])
    ]


def prepare_blocked_ridge(data, block_size):
    def run():
        size, compute_features = data.basis.size + 1, _build_buffered_gaussians(data.basis, block_size)
        gram, moment = np.diag(1.0 * (np.arange(size) > 0)), np.zeros(size)
        for row_slice in _slice_blocks(len(data.X), block_size):
            phi = compute_features(data.X[row_slice])
            gram += phi @ phi.T
            moment += phi @ data.y[row_slice]
        return np.linalg.solve(gram, moment)

    return run


def _prepare_estimator(make, data):
    def run():
        model = make().fit(build_design_matrix(data), data.y)
        return np.column_stack([model.intercept_, np.atleast_2d(model.coef_)]).squeeze().T

    return run


def prepare_sklearn_ridge(data):
    from sklearn.linear_model import Ridge

    return _prepare_estimator(partial(Ridge, copy_X=False), data)


def prepare_sklearn_logistic(data):
    from sklearn.linear_model import LogisticRegression

    return _prepare_estimator(partial(LogisticRegression, solver="newton-cholesky", tol=1e-8), data)


def prepare_sklearn_tweedie(data):
    from sklearn.linear_model import TweedieRegressor

    return _prepare_estimator(
        partial(TweedieRegressor, power=1.5, alpha=1 / len(data.X), solver="newton-cholesky", tol=1e-8), data
    )


def prepare_fastphi_logistic(data):
    """For families that have no peer near their speed."""
    return partial(
        fp.fit,
        data.basis,
        data.X,
        data.eta + np.random.default_rng(0).logistic(size=len(data.X)) > 0,
        family="bernoulli",
        penalty=1.0,
    )


def prepare_fastphi_unconstrained(data):
    return partial(fp.fit, fp.BSpline(16), data.X, data.y, family=data.family, penalty="auto")


def prepare_sklearn_lasso(data):
    from sklearn.linear_model import Lasso

    return _prepare_estimator(partial(Lasso, 0.01, tol=1e-8), data)


def prepare_skglm_lasso(data):
    from skglm import Lasso

    return _prepare_estimator(partial(Lasso, 0.01, tol=1e-8), data)


def prepare_sklearn_lasso_path(data, tol=1e-8):
    """At this `tol` it meets the optimality conditions to a few times 10⁻⁶. Its default leaves 4%."""
    from sklearn.linear_model import LassoCV

    return lambda: LassoCV(alphas=50, cv=5, precompute=True, copy_X=False, tol=tol).fit(
        build_design_matrix(data), data.y
    )


def prepare_sklearn_ridge_path(data):
    from sklearn.linear_model import RidgeCV

    return lambda: RidgeCV(np.geomspace(1e-3, 1e6, 20)).fit(build_design_matrix(data), data.y)


def prepare_skglm_logistic_path(data):
    from skglm import SparseLogisticRegression

    def run():
        phi, model = np.asfortranarray(build_design_matrix(data)), SparseLogisticRegression(warm_start=True)
        for alpha in np.abs((data.y - data.y.mean()) @ phi).max() / len(phi) * np.geomspace(1, 1e-3, 50):
            model.set_params(alpha=alpha).fit(phi, data.y)
        return model

    SparseLogisticRegression(warm_start=True).fit(
        np.asfortranarray(build_design_matrix(data)[:100]), data.y[:100]
    )  # compiles
    return run


_GLMNET = """
arguments <- commandArgs(TRUE); rows <- as.integer(arguments[2]); file <- file(arguments[1], "rb")
y <- readBin(file, "double", rows); x <- matrix(readBin(file, "double", rows * as.integer(arguments[3])), rows)
glmnet::glmnet.control(fdev=0, devmax=1)
cat(system.time(glmnet::glmnet(x, y, "binomial", nlambda=50, lambda.min.ratio=1e-3, standardize=FALSE))[3])
"""


def run_glmnet(data):
    """Return the seconds of building the features and of the path, as R times it; and no coefficients."""
    seconds, phi = time_call(partial(build_design_matrix, data), 0, 1)
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory, "data"), Path(directory, "glmnet.R")
        with open(path, "wb") as file:
            for column in (data.y, *phi.T):
                file.write(column.tobytes())
        script.write_text(_GLMNET)
        process = subprocess.run(["Rscript", script, path, *map(str, phi.shape)], check=True, capture_output=True)
    return seconds + float(process.stdout), None


def prepare_sklearn_sgd(data):
    from sklearn.linear_model import SGDRegressor

    return _prepare_estimator(partial(SGDRegressor, penalty=None, max_iter=1, tol=None, random_state=0), data)


def prepare_sklearn_small_fit(data):
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import PolynomialFeatures

    def run():
        model = Ridge().fit(PolynomialFeatures(3, include_bias=False).fit_transform(data.X), data.y)
        return np.append(model.intercept_, model.coef_)

    return run


_BAM = """
library(mgcv)
arguments <- commandArgs(TRUE); rows <- as.integer(arguments[2])
d <- as.data.frame(matrix(readBin(arguments[1], "double", 9 * rows), rows))
formula <- reformulate(sprintf("s(V%d, bs='%s', k=16)", 1:8, arguments[4]), "V9")
seconds <- replicate(2, system.time(fit <<- bam(formula, get(arguments[3])(), d, discrete=TRUE, nthreads=2))[3])
writeBin(c(min(seconds), fit$linear.predictors), arguments[1])
"""


def run_bam(data):
    """R times itself, so this returns the seconds and η."""
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory, "data"), Path(directory, "bam.R")
        np.vstack([data.X.T, data.y]).tofile(path)
        script.write_text(_BAM)
        family = {"normal": "gaussian", "bernoulli": "binomial", "negative_binomial": "nb"}[data.family]
        arguments = [path, str(len(data.y)), family, "cr" if data.is_skewed else "ps"]
        subprocess.run(["Rscript", script, *arguments], check=True, capture_output=True)
        result = np.fromfile(path)
    return result[0], result[1:]


def _time_fit(fit, predict):
    seconds, model = time_call(fit, 0, 2)
    return seconds, predict(model)


def run_lightgbm(data):
    from lightgbm import Dataset, train

    options = {"objective": "regression" if data.family == "normal" else "binary", "verbose": -1}
    return _time_fit(
        lambda: train(options, Dataset(data.X, data.y)), lambda model: model.predict(data.X, raw_score=True)
    )


def run_in_peer_environment(function_name, data):
    """Return the seconds and the result of a function of `isolated_peers`, which runs in a process of its own."""
    if not PEER_PYTHON.exists():
        raise FileNotFoundError(f"{PEER_PYTHON} does not exist; docs/performance.md has the command that creates it")
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "X.npy"), data.X)
        np.save(Path(directory, "y.npy"), data.y)
        family = getattr(data.family, "name", data.family)
        knots = "quantile" if data.is_skewed else "uniform"
        command = [PEER_PYTHON, "-m", "benchmarks.reports.isolated_peers", function_name, directory, family, knots]
        subprocess.run(command, check=True, cwd=ROOT)
        result = np.load(Path(directory, "result.npy"))
    return result[0], result[1:]


def run_glum(data):
    """Return the seconds of building the features and of glum's fit, and the coefficients."""
    feature_seconds, phi = time_call(partial(build_design_matrix, data), 0, 3)
    fit_seconds, coef = run_in_peer_environment("run_glum", data._replace(X=phi))
    return feature_seconds + fit_seconds, coef


def run_polyfits(data):
    from pandas import DataFrame

    frame = DataFrame({"x": data.X[:, 0], "group": data.X[:, 1].astype(int), "y": data.y})

    def fit():
        x, y = frame.x.to_numpy(), frame.y.to_numpy()
        return [
            np.polyfit(x[row_slice], y[row_slice], 3, cov=True) for row_slice in frame.groupby("group").indices.values()
        ]

    return _time_fit(fit, lambda fits: np.polyval(np.array([coef for coef, _ in fits])[frame.group].T, frame.x))


# Each gives its seconds and η. They fit other models than fastphi's, so errors are compared instead of coefficients.
SMOOTHERS = {
    "smooth": {
        "mgcv's bam": run_bam,
        "superglm": partial(run_in_peer_environment, "run_superglm"),
        "gamrs": partial(run_in_peer_environment, "run_gamrs"),
    },
    "counts": {"mgcv's bam": run_bam},
    "products": {"LightGBM": run_lightgbm},
    "auto": {"LightGBM": run_lightgbm},
    "groups": {"groupby + polyfit": run_polyfits},
}
_DESIGN = {"NumPy": prepare_numpy_design, "JAX": prepare_jax_design, "torch.compile": prepare_torch_design}
_GRADIENTS = {
    "BLAS on a stored Φ": prepare_blas_gradients,
    **{
        f"JAX, blocks of {block_size:,}": partial(prepare_jax_gradients, block_size=block_size)
        for block_size in (250, 1000, 10_000)
    },
    "torch.compile": prepare_torch_gradients,
}
_SIZES = "", "_small", "_wide"
# Each runs in another process, and returns its seconds and its coefficients (or None).
SELF_TIMED = {
    **{f"logistic_path{size}": {"glmnet": run_glmnet} for size in _SIZES},
    **{name: {"glum": run_glum} for name in ("logistic", "tweedie")},
}
PEERS = {
    **dict.fromkeys(("design_gaussian", "design_sigmoid", "design_tanh", "design_radial"), _DESIGN),
    "design_polynomial": {"PolynomialFeatures": prepare_sklearn_design},
    "design_spline": {"SplineTransformer": prepare_sklearn_design},
    "gradient_radial": {name: partial(adapter, count=1) for name, adapter in _GRADIENTS.items()},
    **dict.fromkeys(("gradients_gaussian", "gradients_sigmoid", "gradients_additive"), _GRADIENTS),
    "ridge": {
        **{
            f"NumPy, blocks of {block_size:,}": partial(prepare_blocked_ridge, block_size=block_size)
            for block_size in (1024, 2048, 4096, 8192)
        },
        "NumPy + Ridge": prepare_sklearn_ridge,
    },
    "ridge_banded": {"NumPy, blocks of 2,048": partial(prepare_blocked_ridge, block_size=2048)},
    "ridge_wide": {"NumPy + Ridge": prepare_sklearn_ridge},
    "ridge_outputs": {"NumPy + Ridge": prepare_sklearn_ridge},
    "logistic": {"newton-cholesky": prepare_sklearn_logistic},
    "tweedie": {"newton-cholesky": prepare_sklearn_tweedie},
    "multinomial": {"newton-cholesky": prepare_sklearn_logistic},
    **{name: {"fastphi's Bernoulli fit": prepare_fastphi_logistic} for name in ("quantile", "student", "scale")},
    **{
        f"lasso_{size}": {"scikit-learn": prepare_sklearn_lasso, "skglm": prepare_skglm_lasso}
        for size in ("small", "wide")
    },
    **{f"lasso_path{size}": {"LassoCV": prepare_sklearn_lasso_path} for size in _SIZES},
    **{f"ridge_path{size}": {"RidgeCV": prepare_sklearn_ridge_path} for size in _SIZES},
    "logistic_path_small": {"skglm": prepare_skglm_logistic_path},  # too slow for the larger sizes
    **{
        name: {"fastphi without the shape": prepare_fastphi_unconstrained}
        for name in ("monotone", "monotone_bernoulli")
    },
    "sgd": {"NumPy + SGDRegressor": prepare_sklearn_sgd},
    "small_fit": {"PolynomialFeatures + Ridge": prepare_sklearn_small_fit},
}
