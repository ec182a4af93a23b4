"""Time fastphi and its peers on several large categories, from the table to the model with its errors.

python -m benchmarks.reports.crossed [--scale 0.1] [--peer-python PATH] [workload ...]

`--scale` multiplies the numbers of rows and of levels. At the full size GPBoost takes minutes for each workload.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from ..crossed_workloads import CROSSED_WORKLOADS
from ..workloads import measure_peak_bytes
from .peers import PEER_PYTHON, ROOT
from .timing import format_seconds, print_header, print_row, time_call

_OBJECTIVE_RTOL = 1e-6  # a scikit-learn solver counts only if it comes this close to the lowest objective
_SKLEARN_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)  # each solver gets the loosest that meets that requirement

_LMER = """
suppressMessages(library(lme4))
control <- lmerControl(calc.derivs=FALSE)
seconds <- replicate(2, system.time(
    errors <<- vcov(fit <<- lmer(y ~ service + (1 | s) + (1 | d), InstEval, control=control)))[3])
cat(format(c(min(seconds), unlist(VarCorr(fit))[c("s", "d")], sqrt(errors[2, 2])), digits=12))
"""


class Comparison(NamedTuple):
    peer: str
    seconds: float
    accuracy: str


def _describe_difference(name, values, expected):
    return f"{name} within {np.abs(np.divide(values, expected) - 1).max():.1e}"


def _get_variances(model, data):
    return [model.variance_components[f"Categorical({name})"] for name in data.categories]


def _select_slopes(model, data, values):
    return values[1 : 1 + len(data.numeric_columns)]


def _run_in_peer_environment(python, function_name, data):
    """Return the results of a function of `isolated_crossed_peers`."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "table.npz"), **data.table)
        np.savez(Path(directory, "held_out.npz"), **(data.held_out or {}))
        arguments = [function_name, directory, data.family, *data.categories]
        subprocess.run([python, "-m", "benchmarks.reports.isolated_crossed_peers", *arguments], check=True, cwd=ROOT)
        return dict(np.load(Path(directory, "result.npz")))


def compare_lme4(model, data, python):
    """R has the table already, and times itself."""
    process = subprocess.run(["Rscript", "-"], input=_LMER, check=True, capture_output=True, text=True)
    seconds, *variances, error = map(float, process.stdout.split())
    differences = [
        _describe_difference("variances", _get_variances(model, data), variances),
        _describe_difference("error", _select_slopes(model, data, model.stderr), error),
    ]
    return Comparison("lme4", seconds, ", ".join(differences))


def _compute_mean_loss(family, y, means):
    """Return the mean negative log-likelihood, or the mean squared error for the normal family."""
    if family == "normal":
        return np.mean((y - means) ** 2)
    if family == "poisson":
        return np.mean(means - special.xlogy(y, means) + special.gammaln(y + 1))
    return -np.mean(np.log(np.where(y > 0, means, 1 - means)))


def compare_gpboost(model, data, python):
    """The held-out loss is compared with that of GPBoost's posterior modes, and on few rows its posterior means."""
    result = _run_in_peer_environment(python, "run_gpboost", data)
    compute_loss = partial(_compute_mean_loss, data.family, data.held_out["y"])
    loss = compute_loss(model.predict(data.held_out))
    mode_loss = compute_loss(model.family.link_function.compute_mean(result["held_out_eta"]))
    ratios = ", ".join(f"{ratio:.3f}" for ratio in _get_variances(model, data) / result["variances"])
    losses = f"{loss / mode_loss - 1:+.3%} (modes)"
    if "held_out_means" in result:
        losses += f", {loss / compute_loss(result['held_out_means']) - 1:+.3%} (means)"
    return Comparison("GPBoost", float(result["seconds"]), f"variances × {ratios}; held-out loss {losses}")


def compare_pyfixest(model, data, python):
    """For the normal family the errors can differ, since pyfixest's degrees of freedom assume connected levels."""
    result = _run_in_peer_environment(python, "run_pyfixest", data)
    differences = [
        _describe_difference("slopes", _select_slopes(model, data, model.coef), result["slopes"]),
        _describe_difference("errors", _select_slopes(model, data, model.stderr), result["errors"]),
    ]
    return Comparison("pyfixest", float(result["seconds"]), ", ".join(differences))


def compare_sklearn(model, data, python):
    """The peer is the fastest solver that reaches the optimum. Its time includes the one-hot encoding."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import OneHotEncoder

    y = data.table["y"]
    codes = np.column_stack([data.table[name] for name in data.categories])
    encoding_seconds, features = time_call(lambda: OneHotEncoder().fit_transform(codes), 0, 2)

    def compute_objective(coef):
        eta = coef[0] + features @ coef[1:]
        losses = (y - eta) ** 2 / 2 if data.family == "normal" else np.logaddexp(0, eta) - y * eta
        return losses.sum() + coef[1:] @ coef[1:] / 2

    is_normal = data.family == "normal"
    objective = compute_objective(model.coef)
    comparisons = []
    for solver in ("sparse_cg", "lsqr") if is_normal else ("lbfgs", "newton-cg"):
        for tol in _SKLEARN_TOLERANCES:
            estimator = (Ridge if is_normal else LogisticRegression)(solver=solver, tol=tol, max_iter=10_000)
            seconds, _ = time_call(partial(estimator.fit, features, y), 0, 1)
            excess = compute_objective(np.append(estimator.intercept_, estimator.coef_)) / objective - 1
            if excess <= _OBJECTIVE_RTOL:
                peer = f"scikit-learn, {solver}, tol={tol:g}"
                comparisons.append(Comparison(peer, encoding_seconds + seconds, f"its objective {excess:+.1e}"))
                print(comparisons[-1], file=sys.stderr)
                break
    return min(comparisons, key=lambda comparison: comparison.seconds)


_PEERS = {"lectures": compare_lme4, "random": compare_gpboost, "fixed": compare_pyfixest, "ridge": compare_sklearn}


def time_workload(workload, scale):
    """Return the seconds of the best of three runs, the model and the data."""
    data = workload.generate_data(scale)
    return *time_call(partial(workload.run, data), min_run_count=3), data


def report_peer(name, scale, python):
    workload = CROSSED_WORKLOADS[name]
    seconds, model, data = time_workload(workload, scale)
    fit_seconds, _ = time_call(partial(workload.run, data, skip_errors=True), min_run_count=3)
    peer, peer_seconds, accuracy = _PEERS[name.split("_")[0]](model, data, python)
    ratio = f"**{peer_seconds / seconds:.3g}×**"
    times = map(format_seconds, (seconds, fit_seconds))
    print_row(workload.title, *times, f"{peer}: {format_seconds(peer_seconds)}", ratio, accuracy)


def report_scaling(name, scale):
    """Compare with a tenth of the rows and levels."""
    workload = CROSSED_WORKLOADS[name]
    tenth_seconds, _, _ = time_workload(workload, scale / 10)
    data = workload.generate_data(scale)
    seconds = time_call(partial(workload.run, data), 0, 3)[0]
    table_bytes = sum(column.nbytes for column in data.table.values())
    memory = f"peak {measure_peak_bytes(workload.run, data) / 1e9:.2f} GB beyond the table's {table_bytes / 1e9:.2f} GB"
    ratio = f"**{seconds / tenth_seconds:.3g}× the time**"
    print_row(workload.title, format_seconds(seconds), "", f"a tenth: {format_seconds(tenth_seconds)}", ratio, memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=CROSSED_WORKLOADS)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--peer-python", default=PEER_PYTHON, help="the Python that has GPBoost and pyfixest")
    arguments = parser.parse_args()
    print_header("Work", "fastphi", "Without errors", "Peer", "Ratio", "Agreement")
    for name in arguments.workloads or CROSSED_WORKLOADS:
        if name == "large":
            report_scaling(name, arguments.scale)
        else:
            report_peer(name, arguments.scale, arguments.peer_python)


if __name__ == "__main__":
    main()
