"""The peers that need an older Python than fastphi does. `peers` runs this module with the Python of .venv-peers.

python -m benchmarks.reports.isolated_peers FUNCTION DIRECTORY FAMILY KNOTS

It reads X.npy and y.npy from the directory, and writes result.npy: the seconds of the fit, followed by its result.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.special import logit

from .timing import time_call

_FAMILY_NAMES = {"normal": "gaussian", "bernoulli": "binomial"}


def _apply_link(family, means):
    return means if family == "normal" else logit(means)


def run_glum(X, y, family, knots):
    """Return the seconds of a ridge fit with strength 1, and its coefficients."""
    from glum import GeneralizedLinearRegressor, TweedieDistribution

    distribution = TweedieDistribution(1.5) if family == "tweedie" else _FAMILY_NAMES[family]

    def fit():
        return GeneralizedLinearRegressor(family=distribution, alpha=1 / len(X), gradient_tol=1e-8).fit(X, y)

    seconds, model = time_call(fit, min_run_count=3)
    return seconds, np.append(model.intercept_, model.coef_)


def run_superglm(X, y, family, knots):
    """Return the seconds of a smoothed fit, and its η."""
    from pandas import DataFrame
    from superglm import Spline, SuperGLM

    frame = DataFrame(X).add_prefix("x")

    def fit():
        splines = {name: Spline(k=16, knot_strategy=knots) for name in frame}
        return SuperGLM(_FAMILY_NAMES[family], selection_penalty=0, features=splines, discrete=True).fit_reml(frame, y)

    seconds, model = time_call(fit, 0, 2)
    return seconds, _apply_link(family, model.predict(frame))


def run_gamrs(X, y, family, knots):
    """Return the seconds of a smoothed fit, and its η."""
    from gamrs import Gam

    seconds, model = time_call(lambda: Gam(family=_FAMILY_NAMES[family], k_default=16, method="fREML").fit(X, y), 0, 2)
    return seconds, _apply_link(family, model.predict(X))


def main(function_name, directory, family, knots):
    run_peer = {function.__name__: function for function in (run_glum, run_superglm, run_gamrs)}[function_name]
    seconds, result = run_peer(np.load(Path(directory, "X.npy")), np.load(Path(directory, "y.npy")), family, knots)
    np.save(Path(directory, "result.npy"), np.append(seconds, result))


if __name__ == "__main__":
    main(*sys.argv[1:])
