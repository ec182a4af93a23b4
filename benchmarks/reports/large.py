"""Data larger than memory: Parquet, a chunk function and Dask. It writes 4.5 GB to the temporary directory.

python -m benchmarks.reports.large [section ...]
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import fastphi as fp

from ..workloads import WORKLOADS
from . import peers
from .timing import format_seconds, print_header, print_row, time_call

SPLINES, COLUMNS = fp.BSpline(16), ["a", "b", "c", "d"]


def compute_true_eta(X):
    return sum(x * (1 - x) * (k - 4 * x) for k, x in enumerate(X.T))


def draw_chunk(seed, row_count=1_000_000):
    rng = np.random.default_rng(seed)
    X = rng.random((row_count, 4))
    return X, compute_true_eta(X) + rng.standard_normal(row_count)


def run_in_new_process(function, *arguments):
    """The result, and that process's peak resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        future = pool.submit(function, *arguments)
        while not future.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        return future.result(), f"{peak / 1e6:.0f} MB"


def fit_parquet(paths):
    return time_call(partial(fp.fit, SPLINES, ds.dataset(paths), "y"), 0, 3)[0]


def scan_twice(paths):
    return time_call(lambda: [sum(batch.num_rows for batch in ds.dataset(paths).to_batches()) for _ in range(2)], 0, 3)[
        0
    ]


def decode_twice(paths):
    """The quickest way found to read these files: one on each thread, in batches that stay in its cache."""

    def decode(path):
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        return sum(batch.num_rows for batch in file.iter_batches(1 << 16, use_threads=False))

    with ThreadPoolExecutor(psutil.cpu_count()) as pool:
        return time_call(lambda: sum(pool.map(decode, 2 * paths)), 0, 3)[0]


def report_parquet():
    print_header(
        "Rows in Parquet",
        "Fit",
        "Two scans of the dataset",
        "Ratio",
        "Decoding alone",
        "Ratio",
        "Peak memory of the process",
    )
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, f"{index}.parquet")) for index in range(100)]
        for index, path in enumerate(paths):
            X, y = draw_chunk(index)
            pq.write_table(pa.table({**dict(zip(COLUMNS, X.T, strict=True)), "y": y}), path)
        for title, selected_paths in (("10⁷", paths[:10]), ("10⁸", paths)):
            # In turns, since the host's load drifts.
            runs = [
                [run_in_new_process(call, selected_paths) for call in (fit_parquet, scan_twice, decode_twice)]
                for _ in range(3)
            ]
            (ours, memory), (scans, _), (decoding, _) = map(min, zip(*runs, strict=True))
            print_row(
                title,
                format_seconds(ours),
                format_seconds(scans),
                f"{ours / scans:.2f}",
                format_seconds(decoding),
                f"{ours / decoding:.2f}",
                memory,
            )


def fit_generated(chunk_count):
    drawing, basis = [], fp.BSpline(16, knots=np.linspace(0, 1, 14))

    def generate():
        for seed in range(chunk_count):
            start = time.perf_counter()
            chunk = draw_chunk(seed, 250_000)
            drawing.append(time.perf_counter() - start)
            yield chunk

    seconds, model = time_call(partial(fp.fit, basis, generate), 0, 1)
    X, _ = draw_chunk(chunk_count, 10_000)
    return seconds, sum(drawing), np.abs(model.predict(X) - compute_true_eta(X)).max()


def report_generated():
    print_header(
        "Generated rows", "Time", "Of which drawing them", "Rows a second", "Largest error of the curve", "Peak memory"
    )
    for title, chunk_count in (("10⁸", 400), ("10⁹", 4000)):
        (seconds, drawing, error), memory = run_in_new_process(fit_generated, chunk_count)
        print_row(
            title,
            format_seconds(seconds),
            format_seconds(drawing),
            f"{chunk_count / 4 / seconds:.0f} million",
            f"{error:.1g}",
            memory,
        )


def report_cluster():
    import dask.array as da
    from dask_glm import algorithms
    from distributed import Client, LocalCluster, wait

    from fastphi.sources.distributed import DaskSource

    data, row_count = WORKLOADS["logistic"].generate_data(), 125_000
    data_without_rows = data._replace(X=None, y=None, eta=None)  # so that the tasks carry no rows
    objective = fp.Objective(data.basis, data.X, data.y, family="bernoulli")
    options = {"n_workers": psutil.cpu_count(), "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as local,
        Client(local) as client,
    ):

        def scatter_array(array):
            parts = np.split(array, len(array) // row_count)
            futures = client.scatter(parts)
            blocks = [da.from_delayed(f, part.shape, float) for f, part in zip(futures, parts, strict=True)]
            return da.concatenate(blocks).persist()

        def build_features(block):
            return peers.build_design_matrix(data_without_rows._replace(X=block), ones=True)

        def run_peer():
            phi = X.map_blocks(
                build_features, chunks=(row_count, objective.size), dtype=float, name=f"phi-{time.time()}"
            ).persist()
            wait(phi)
            return algorithms.newton(phi, y)

        X, y = scatter_array(data.X), scatter_array(data.y)
        seconds, model = time_call(partial(fp.fit, data.basis, X, y, family="bernoulli"))
        print_header("Logistic fit on Dask, 10⁶ rows, 8 × 16 Gaussians", "Time", "Loss above fastphi's", "Ratio")
        print_row("fastphi", format_seconds(seconds), "", "")
        other, coef = time_call(run_peer, 0, 2)
        excess = objective.value(coef) - objective.value(model.coef)
        print_row("dask-glm, `newton`", format_seconds(other), f"{excess:.1g}", f"**{other / seconds:.1f}×**")

        reduce, sizes = DaskSource._reduce, set()

        def reduce_and_measure(source, task, combine):
            result = reduce(source, task, combine)
            sizes.add((len(pickle.dumps(result)), len(pickle.dumps(task))))
            return result

        DaskSource._reduce = reduce_and_measure
        fp.fit(data.basis, X, y, family="bernoulli", solver="lbfgs")
        print("\nBytes of each kind of pass (one partition's result, the task):", sorted(sizes))


if __name__ == "__main__":
    sections = {
        section.__name__.removeprefix("report_"): section
        for section in (report_parquet, report_generated, report_cluster)
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
