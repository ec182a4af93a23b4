"""`Auto` against LightGBM and the Explainable Boosting Machine on real tables, as in docs/performance.md.

python -m benchmarks.reports.automatic [--ebm] [table ...]
"""

import sys
import time

import numpy as np
from scipy.stats import gmean

import fastphi as fp
from fastphi.sklearn import BasisClassifier, BasisRegressor

from .tables import OTHERS, TUNED, UNSEEN, compute_error, split
from .timing import format_seconds, print_header, print_row


def fit_auto(X, y):
    return (BasisClassifier if y.dtype == object else BasisRegressor)(fp.Auto()).fit(X, y)


def fit_lightgbm(X, y):
    """Stopped early on 15% of the rows."""
    import lightgbm

    estimator_type = lightgbm.LGBMClassifier if y.dtype == object else lightgbm.LGBMRegressor
    is_validation_row = np.random.default_rng(1).random(len(y)) < 0.15
    model = estimator_type(n_estimators=3000, learning_rate=0.05, verbose=-1)
    codes = np.unique(y, return_inverse=True)[1] if y.dtype == object else y
    return model.fit(
        X[~is_validation_row],
        y[~is_validation_row],
        eval_X=(X[is_validation_row],),
        eval_y=(codes[is_validation_row],),
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )


def fit_ebm(X, y):
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    return (ExplainableBoostingClassifier if y.dtype == object else ExplainableBoostingRegressor)(n_jobs=-1).fit(X, y)


def measure_fit(fit, name):
    """The held-out error, and the seconds of the fit."""
    (X, y), (X_test, y_test) = split(name)
    if fit is fit_lightgbm:
        category_dtypes = {key: X[key].astype("category").dtype for key in X if X[key].dtype.kind not in "fiub"}
        X, X_test = (
            frame.assign(
                **{k: frame[k].where(frame[k].isin(t.categories)).astype(t) for k, t in category_dtypes.items()}
            )
            for frame in (X, X_test)
        )
    start = time.perf_counter()
    model = fit(X, y)
    seconds = time.perf_counter() - start
    if y.dtype == object:
        return compute_error(y_test, model.predict_proba(X_test), model.classes_), seconds
    return compute_error(y_test, model.predict(X_test)), seconds


def report(names, fits):
    print_header(
        "Table", *(f"{title}: error, time" for title in fits), *(f"Against {title}" for title in list(fits)[1:])
    )
    results = []
    for name in names:
        measurements = [measure_fit(fit, name) for fit in fits.values()]
        results.append(measurements)
        print_row(
            name,
            *(f"{error:.4g}, {format_seconds(seconds)}" for error, seconds in measurements),
            *(f"{measurements[0][0] / error:.3f}" for error, _ in measurements[1:]),
        )
    errors, seconds = np.transpose(results)
    print_row(
        "total time, geometric mean",
        *map(format_seconds, seconds.sum(1)),
        *(f"**{ratio:.3f}**" for ratio in gmean(errors[0] / errors[1:], 1)),
    )


if __name__ == "__main__":
    fits = {"Auto": fit_auto, "LightGBM": fit_lightgbm} | ({"EBM": fit_ebm} if "--ebm" in sys.argv else {})
    for name in ("credit", "sacramento"):  # loads the kernels
        measure_fit(fit_auto, name)
    requested_names = [name for name in sys.argv[1:] if name != "--ebm"]
    for names in [requested_names] if requested_names else [TUNED, OTHERS, UNSEEN]:
        report(names, fits)
