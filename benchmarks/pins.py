"""Each workload's pinned result and pass count, which a change to the fitting code must keep.

    python -m benchmarks.pins [--size full] [--write] [workload ...]

compares the workloads with `pins.json`, or with `--write` stores them there. The tests check the size "reduced".
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import fastphi as fp
from fastphi.sources import Source

from .workloads import WORKLOADS

PIN_FILE = Path(__file__).with_name("pins.json")
REDUCED_ROW_COUNT = 100_000  # enough for solvers to start from a sample, as they do at the full size
REDUCED_VALUE_COUNT = 1_500_000  # of X, which limits the rows of the widest workloads
PINNED_VALUE_COUNT = 12
RESULT_RTOL = 1e-5  # of the largest value; the solvers stop within about 1e-6, and smoothing adds to that


class Pin(NamedTuple):
    values: list[float]
    pass_count: float  # a pass over a sample or a fold counts as its fraction of the rows


def summarize_result(result, data):
    """Return evenly spaced values of a workload's result, and its root mean square."""
    if isinstance(result, fp.Model):
        result = result.predict(data.X[:1000])
    elif isinstance(result, fp.Path):
        result = result.coefs
    values = np.ravel(result)
    indices = np.linspace(0, values.size - 1, PINNED_VALUE_COUNT).astype(int)
    return [*values[indices].tolist(), float(np.sqrt(np.mean(values**2)))]


def measure_pin(name, size):
    workload = WORKLOADS[name]
    row_count = workload.row_count
    if size == "reduced":
        row_count = min(row_count, REDUCED_ROW_COUNT, REDUCED_VALUE_COUNT // workload.column_count)
    data = workload.generate_data(row_count)
    row_counts = []
    reduce = Source.reduce

    def reduce_and_count(source, *arguments, **options):
        total = reduce(source, *arguments, **options)
        row_counts.append(source.get_summary().row_count)
        return total

    with mock.patch.object(Source, "reduce", reduce_and_count):
        result = workload.run(data)
    return Pin(summarize_result(result, data), round(sum(row_counts) / row_count, 2))


def read_pins(size):
    return {name: Pin(**pin) for name, pin in json.loads(PIN_FILE.read_text())[size].items()}


def write_pin(name, size, pin):
    pins = json.loads(PIN_FILE.read_text())
    pins[size][name] = pin._asdict()
    sections = []
    for section, section_pins in pins.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in section_pins.items())
        sections.append(f'"{section}": {{\n{lines}\n}}')
    PIN_FILE.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def compute_relative_error(pin, expected):
    return np.abs(np.subtract(pin.values, expected.values)).max() / np.abs(expected.values).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--size", choices=["reduced", "full"], default="reduced")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.workloads or read_pins(arguments.size):
        pin = measure_pin(name, arguments.size)
        if arguments.write:
            write_pin(name, arguments.size, pin)
        expected = read_pins(arguments.size)[name]
        error = compute_relative_error(pin, expected)
        verdict = "ok" if error <= RESULT_RTOL and pin.pass_count <= expected.pass_count else "CHANGED"
        print(
            f"{name:28} error {error:.1e}  passes {pin.pass_count:g} / {expected.pass_count:g}  {verdict}", flush=True
        )


if __name__ == "__main__":
    main()
