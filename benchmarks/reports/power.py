"""The power of the test of a smoothed term, beside that of mgcv on the same data.

python -m benchmarks.reports.power [DATA_FILE]

With DATA_FILE, it writes the input of power_mgcv.R instead of the table.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import special

import fastphi as fp

from .calibration import compute_term_p_value
from .timing import print_header, print_row

BASIS_SIZE = 10
STORED_REPLICATE_COUNT = 500
MGCV_RESULTS = Path(__file__).with_name("power_mgcv.json")

# For each family: the row count, and Fisher's information of one row at η = 0.
POWER_FAMILIES = {"normal": (200, 1.0), "bernoulli": (400, 0.25)}

# For each alternative: the curve on 0 … 1, and a noncentrality that gives a power of about one half.
ALTERNATIVES = {
    "null": (lambda x: x, 0),
    "linear": (lambda x: x, 6),
    "bump": (lambda x: np.exp(-0.5 * ((x - 0.5) / 0.2) ** 2), 9),
    "sine, 1 period": (lambda x: np.sin(2 * np.pi * x), 8),
    "sine, 2 periods": (lambda x: np.sin(4 * np.pi * x), 13),
    "sine, 3 periods": (lambda x: np.sin(6 * np.pi * x), 18),
    "local feature": (lambda x: np.exp(-0.5 * ((x - 0.7) / 0.05) ** 2), 16),
}


def draw_power_data(family, alternative, seed):
    """Return x and y, each of the shape (row_count,)."""
    row_count, information = POWER_FAMILIES[family]
    curve, noncentrality = ALTERNATIVES[alternative]
    rng = np.random.default_rng([list(ALTERNATIVES).index(alternative), seed])
    x = rng.random(row_count)
    values = curve(x)
    eta = (values - values.mean()) / values.std() * np.sqrt(noncentrality / (information * row_count))
    if family == "normal":
        return x, eta + rng.standard_normal(row_count)
    return x, 1.0 * (rng.random(row_count) < special.expit(eta))


def write_power_data(path):
    """Write one JSON object a line, for each replicate."""
    with open(path, "w", encoding="utf-8") as file:
        for family in POWER_FAMILIES:
            for alternative in ALTERNATIVES:
                for seed in range(STORED_REPLICATE_COUNT):
                    x, y = draw_power_data(family, alternative, seed)
                    case = {"family": family, "alternative": alternative, "size": BASIS_SIZE}
                    print(json.dumps(case | {"x": x.tolist(), "y": y.tolist()}), file=file)


def load_mgcv_rejections(family, alternative, replicate_count):
    """Return for each seed whether mgcv rejects at the 5% level."""
    digits = json.loads(MGCV_RESULTS.read_text(encoding="utf-8"))["rejections"][family][alternative]
    return np.array([digit == "1" for digit in digits[:replicate_count]])


def simulate_rejections(family, alternative, replicate_count):
    """Return for each seed whether fastphi rejects at the 5% level."""
    p_values = []
    for seed in range(replicate_count):
        model = fp.fit(
            fp.BSpline(BASIS_SIZE), *draw_power_data(family, alternative, seed), family=family, penalty="auto"
        )
        p_values.append(compute_term_p_value(model, 0))
    return np.array(p_values) < 0.05


def print_power_table():
    print_header("Family", "Alternative", "fastphi rejects", "mgcv rejects", "Standard error of the difference")
    for family in POWER_FAMILIES:
        for alternative in ALTERNATIVES:
            rejections = simulate_rejections(family, alternative, STORED_REPLICATE_COUNT)
            mgcv_rejections = load_mgcv_rejections(family, alternative, STORED_REPLICATE_COUNT)
            stderr = np.std(1.0 * rejections - mgcv_rejections) / np.sqrt(STORED_REPLICATE_COUNT)
            print_row(family, alternative, f"{rejections.mean():.1%}", f"{mgcv_rejections.mean():.1%}", f"{stderr:.1%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_power_data(sys.argv[1])
    else:
        print_power_table()
