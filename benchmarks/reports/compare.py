"""Time fastphi and its peers in one run, check that the answers agree, and print the table in docs/performance.md.

python -m benchmarks.reports.compare [workload ...]
"""

import sys
from functools import partial

import numba
import numpy as np
from threadpoolctl import threadpool_limits

import fastphi as fp

from ..workloads import WORKLOADS, make_data
from . import peers
from .timing import format_seconds, print_header, print_row, time_call


def check(name, data, result, peer_result):
    if isinstance(peer_result, fp.Model) or "path" in name:  # another model, or other folds; the tests check these
        return
    if name.startswith("lasso"):
        np.testing.assert_allclose(result, peer_result, atol=1e-5)
        return
    if name in ("ridge", "ridge_banded", "ridge_wide", "logistic", "small_fit", "sgd", "tweedie", "multinomial"):
        result, peer_result = result.ravel(), peer_result.ravel()
        objective = fp.Objective(data.basis, data.X, data.y, family=data.family, penalty=float(name != "sgd"))
        assert objective.value(result) <= objective.value(peer_result) * (1 + 1e-13), "fastphi's loss is higher"
        assert objective.value(peer_result) <= objective.value(result) * (1.1 if name == "sgd" else 1 + 1e-9)
        return
    result, peer_result = (np.atleast_2d(result) for result in (result, peer_result))
    result, peer_result = (
        result[:: len(result) // 1000 | 1, -peer_result.shape[1] :],
        peer_result[:: len(result) // 1000 | 1],
    )
    np.testing.assert_allclose(result, peer_result, rtol=0, atol=1e-11 * np.abs(peer_result).max())


def report(title, seconds, others, serial=""):
    fastest = min(others, key=others.get)
    ratio = others[fastest] / seconds
    print_row(
        title, format_seconds(seconds), f"{fastest}: {format_seconds(others[fastest])}", f"**{ratio:.3g}×**", serial
    )


def measure_serial_fraction(call, seconds):
    """By Amdahl's law, from the time on one thread."""
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    with threadpool_limits(1, "blas"):
        serial_seconds = time_call(call, 0.5, 1 if seconds > 1 else 3)[0]
    numba.set_num_threads(thread_count)
    return (
        f"{np.clip((thread_count * seconds / serial_seconds - 1) / (thread_count - 1), 0, 1):.0%}"
        if thread_count > 1
        else ""
    )


def compare(name):
    workload = WORKLOADS[name]
    data = workload.generate_data()
    title = workload.title
    others, errors = {}, {}
    call = partial(workload.run, data)
    seconds, result = time_call(call, min_run_count=3 if workload.column_count < 1000 else 1)
    serial = measure_serial_fraction(call, seconds)
    for peer, adapter in peers.SMOOTHERS.get(name.split("_")[0], {}).items():
        others[peer], eta = adapter(data)
        errors[peer] = np.std(eta - data.eta)
    if errors:
        error = np.std(result.linear_predictor(data.X) - data.eta)
        title += f" (error {error / errors[min(others, key=others.get)]:.2f} of the peer's)"
    for peer, adapter in peers.PEERS.get(name, {}).items():
        others[peer], peer_result = time_call(
            adapter(data),
            min_run_count=1 if name in ("ridge_banded", "multinomial") or ("path" in name and seconds > 0.2) else 3,
        )
        check(name, data, result, peer_result)
    for peer, adapter in peers.SELF_TIMED.get(name, {}).items():
        others[peer], peer_result = adapter(data)
        check(name, data, result, peer_result)
    print(name, {peer: format_seconds(peer_seconds) for peer, peer_seconds in others.items()}, file=sys.stderr)
    report(title, seconds, others, serial)


def compare_one_row():
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import SplineTransformer

    data = make_data(fp.BSpline(16), 1, row_count=1000)
    model, splines, x = fp.fit(data.basis, data.X, data.y, penalty=1.0), SplineTransformer(14).fit(data.X), data.X[:1]
    ridge = Ridge().fit(splines.transform(data.X), data.y)
    (seconds, result), (other, peer_result) = (
        time_call(lambda: model.predict(x)),
        time_call(lambda: ridge.predict(splines.transform(x))),
    )
    np.testing.assert_allclose(result, peer_result, rtol=1e-10)
    report("`predict`, one row, 16 B-splines", seconds, {"SplineTransformer + Ridge": other})


def compare_auto_predict():
    from lightgbm import Dataset, train

    data = WORKLOADS["auto_normal"].generate_data()
    model, trees = WORKLOADS["auto_normal"].run(data), train({"verbose": -1}, Dataset(data.X, data.y))
    seconds, other = (time_call(partial(fitted.predict, data.X), min_run_count=2)[0] for fitted in (model, trees))
    report("`predict`, the `Auto` model of 12 columns", seconds, {"LightGBM": other})


if __name__ == "__main__":
    print_header("Work", "fastphi", "Fastest peer", "Ratio", "Serial fraction")
    others = {"auto_predict": compare_auto_predict, "one_row": compare_one_row}
    for name in sys.argv[1:] or [*WORKLOADS, *others]:
        others.get(name, partial(compare, name))()
