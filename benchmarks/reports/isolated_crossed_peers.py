"""GPBoost and pyfixest, which `crossed_peers` runs with the Python of .venv-peers.

python -m benchmarks.reports.isolated_crossed_peers FUNCTION DIRECTORY FAMILY CATEGORY ...

It reads table.npz and held_out.npz from the directory, and writes the function's results to result.npz.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from .timing import time_call

_LIKELIHOODS = {"normal": "gaussian", "bernoulli": "bernoulli_logit", "poisson": "poisson"}
_MAX_INTEGRATED_ROW_COUNT = 100_000  # GPBoost simulates its posterior means, which takes longer than its fit
_MAX_REPEATED_SECONDS = 20  # a slower form of pyfixest runs once


def run_gpboost(table, held_out, family, categories):
    """Fit random intercepts once, with GPBoost's default: preconditioned conjugate gradients."""
    from gpboost import GPModel

    def fit():
        model = GPModel(_LIKELIHOODS[family], table[categories].to_numpy())
        model.fit(table.y.to_numpy(), np.ones((len(table), 1)))
        return model

    seconds, model = time_call(fit, 0, 1)
    predict = partial(
        model.predict, group_data_pred=held_out[categories].to_numpy(), X_pred=np.ones((len(held_out), 1))
    )
    variances = model.get_cov_pars(format_pandas=False).ravel()[-len(categories) :]
    result = {"seconds": seconds, "variances": variances, "held_out_eta": predict(predict_response=False)["mu"]}
    if len(table) <= _MAX_INTEGRATED_ROW_COUNT:
        result["held_out_means"] = predict(predict_response=True)["mu"]  # integrated over the levels' posterior
    return result


def run_pyfixest(table, held_out, family, categories):
    """Fit with each demeaner, and return the faster one's results. The errors are the model's, as fastphi's are."""
    import pyfixest

    slopes = [name for name in table if name not in (*categories, "y")]
    formula = f"y ~ {' + '.join(slopes)} | {' + '.join(categories)}"
    unadjusted_fepois = partial(pyfixest.fepois, ssc=pyfixest.ssc(k_adj=False))  # its dispersion is then 1
    estimate = pyfixest.feols if family == "normal" else unadjusted_fepois
    runs = []
    for demeaner in (pyfixest.LsmrDemeaner(), pyfixest.MapDemeaner()):
        fit = partial(estimate, formula, table, "iid", demeaner=demeaner, copy_data=False, store_data=False, lean=True)
        try:
            with warnings.catch_warnings(action="ignore"):  # about singletons and separated rows
                seconds, model = time_call(fit, 0, 1)
                if seconds < _MAX_REPEATED_SECONDS:
                    seconds = min(seconds, time_call(fit, 0, 2)[0])
        except ValueError as error:  # alternating projections may not converge on a weakly connected panel
            print(f"pyfixest with {demeaner}: {error}", file=sys.stderr)
            continue
        print(f"pyfixest with {type(demeaner).__name__}: {seconds:.3g} s", file=sys.stderr)
        runs.append({"seconds": seconds, "slopes": model.coef().to_numpy(), "errors": model.se().to_numpy()})
    return min(runs, key=lambda run: run["seconds"])


def main(function_name, directory, family, *categories):
    run_peer = {function.__name__: function for function in (run_gpboost, run_pyfixest)}[function_name]
    table, held_out = (pd.DataFrame(dict(np.load(Path(directory, f"{name}.npz")))) for name in ("table", "held_out"))
    np.savez(Path(directory, "result.npz"), **run_peer(table, held_out, family, list(categories)))


if __name__ == "__main__":
    main(*sys.argv[1:])
