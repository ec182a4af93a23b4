"""How time and memory grow, the distance to the machine's limits, and start-up. It also draws docs/scaling.svg.

python -m benchmarks.reports.scaling [section ...]
"""

import os
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numba
import numpy as np

import fastphi as fp

from ..workloads import START_UP, WORKLOADS, build_gradient_call, fit_ridge, make_data, measure_peak_bytes, time_process
from . import peers
from .timing import format_seconds, print_header, print_row, time_call


def time_gradient(features, row_count):
    return time_call(build_gradient_call(features, row_count), 0.5)[0]


def time_stored_gradient(features, row_count):
    data = make_data(fp.Gaussian(features), 1, row_count=row_count)
    phi, w = peers.build_design_matrix(data, ones=True), data.draw_coefs()[0]
    return time_call(lambda: (phi @ w - data.y) @ phi, 0.5)[0]


def report_chart():
    figure, axes = plt.subplots(1, 2, figsize=(8.4, 3.2), layout="constrained", sharey=True)
    by_features, by_rows = [(m, 10**6) for m in (8, 16, 32, 64, 128, 256, 512)], [(64, 10**k) for k in range(3, 8)]
    for axis, (label, sizes) in enumerate({"features (10⁶ rows)": by_features, "rows (64 features)": by_rows}.items()):
        for name, measure in (("fastphi", time_gradient), ("BLAS on a stored Φ", time_stored_gradient)):
            axes[axis].loglog(
                [size[axis] for size in sizes], [1e3 * measure(*size) for size in sizes], "o-", label=name
            )
        axes[axis].set_xlabel(label)
        axes[axis].grid(alpha=0.3)
    axes[0].set_xticks([m for m, _ in by_features], [m for m, _ in by_features])
    axes[0].set_ylabel("one gradient, ms")
    axes[0].legend(loc="lower right")
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastphi"}):
        figure.savefig(Path(__file__).parents[2] / "docs" / "scaling.svg", metadata={"Date": None, "Creator": None})


def report_features():
    calls = [build_gradient_call(size, 5_000_000) for size in (24, 256)]
    # In turns, so that both see the same load on the machine.
    few, many = np.min([[time_call(call, 0, 2, pause=False)[0] for call in calls] for _ in range(100)], 0)
    print_header("One gradient, 5·10⁶ rows", "24 features", "256 features", "Ratio")
    print_row("Gaussians", format_seconds(few), format_seconds(many), f"{many / few:.2f}")
    data = WORKLOADS["gradients_gaussian"].generate_data()
    run = partial(fp.fit, data.basis, data.X, data.y, solver="gd", step=1e-7, tol=0, max_iter=1000)
    with warnings.catch_warnings(action="ignore", category=fp.ConvergenceWarning):
        print(f"\n1,000 epochs of gd with a step, from the Gram matrix: {format_seconds(time_call(run)[0])}")


def report_memory():
    print_header("Work", "Memory, n = 10⁶", "Memory, n = 10⁷")
    for name in ("gradients_gaussian", "gradients_additive", "ridge", "logistic", "sgd"):
        workload = WORKLOADS[name]
        workload.run(workload.generate_data())
        sizes = (measure_peak_bytes(workload.run, workload.generate_data(row_count)) for row_count in (10**6, 10**7))
        print_row(workload.title, *(f"{size / 1e6:.0f} MB" for size in sizes))


def report_growth():
    print_header("Ridge fit", "Time", "Memory")
    for title, basis, column_count, row_count in (
        ("10⁶ rows, 80 × 16 Gaussians", fp.Gaussian(16), 80, 10**6),
        ("8 × 16 B-splines", fp.BSpline(16), 8, 10**6),
        ("8 × 160 B-splines", fp.BSpline(160), 8, 10**6),
        ("8 × 625 B-splines: 5,000 features", fp.BSpline(625), 8, 10**6),
        ("10⁵ rows, 50 × 100 Gaussians: 5,000 features", fp.Gaussian(100), 50, 10**5),
        ("10,000 levels + 16 B-splines", fp.Categorical(on=0) + fp.BSpline(16, on=1), 2, 10**6),
    ):
        data = make_data(fp.Linear(), column_count, row_count=row_count)
        if "levels" in title:
            data.X[:, 0] = np.floor(10_000 * data.X[:, 0])
        data = data._replace(basis=basis)
        print_row(
            title,
            format_seconds(time_call(partial(fit_ridge, data), 0, 2)[0]),
            f"{measure_peak_bytes(fit_ridge, data) / 1e6:.0f} MB",
        )


def report_limits():
    count = numba.get_num_threads()
    print_header("Work", "fastphi", "The machine's limit", "Its time")
    with ThreadPoolExecutor(count) as pool:
        data = WORKLOADS["design_gaussian"].generate_data()
        ours = time_call(partial(WORKLOADS["design_gaussian"].run, data))[0]
        fill = time_call(
            lambda: list(pool.map(lambda part: part.fill(1), np.array_split(np.empty((10**6, 65)), count)))
        )[0]
        print_row(
            "Design matrix, 64 Gaussians",
            format_seconds(ours),
            "filling fresh memory of that size",
            format_seconds(fill),
        )
        parts = np.array_split(np.ones(2 * 5 * 10**7), count)
        read = time_call(lambda: list(pool.map(np.max, parts)))[0]
        print_row(
            "One gradient, 5·10⁷ rows",
            format_seconds(time_gradient(64, 5 * 10**7)),
            "reading x and y",
            format_seconds(read),
        )
    square = np.ones((3000, 3000))
    rate = 2 * 3000**3 / time_call(lambda: square @ square.copy())[0]
    ours = time_call(partial(fit_ridge, WORKLOADS["ridge"].generate_data()))[0]
    print_row(
        "Ridge fit, 8 × 16 Gaussians",
        format_seconds(ours),
        "its n·m² operations at `dgemm`'s rate",
        format_seconds(10**6 * 130**2 / rate),
    )


def report_start_up():
    unit = min(time_process("import numba, scipy.linalg; numba.njit(lambda x: x + 1)(1)") for _ in range(5))
    other = START_UP.replace(
        "Gaussian(16, on=0) + fp.Polynomial(3", "Gaussian(40, on=1) + fp.Gaussian(7, on=0) + fp.Polynomial(5"
    )
    print_header("Fit and predict 300,000 rows in a new process", "Time", f"Units of {format_seconds(unit)}")
    with tempfile.TemporaryDirectory() as directory:
        run = partial(time_process, environment=os.environ | {"NUMBA_CACHE_DIR": directory})
        for title, seconds in (
            ("The first time ever", run(START_UP)),
            ("Other sizes and sums of the same bases", run(other)),
            ("Again", min(run(START_UP) for _ in range(5))),
        ):
            print_row(title, format_seconds(seconds), f"{seconds / unit:.1f}")


if __name__ == "__main__":
    sections = {
        section.__name__.removeprefix("report_"): section
        for section in (report_features, report_memory, report_growth, report_limits, report_start_up, report_chart)
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
