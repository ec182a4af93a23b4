"""Correct digits on NIST's linear regression problems, for the table in docs/accuracy.md.

python -m benchmarks.reports.nist DATA_DIRECTORY
"""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LinearRegression

import fastphi as fp

from .timing import print_header, print_row


def format_correct_digits(actual, certified):
    errors = np.abs(actual - certified) / np.where(certified == 0, 1, np.abs(certified))
    return f"{max(0, -np.log10(max(errors.max(), 1e-15))):.1f}"


def split_into_chunks(X, y):
    return ((X[start : start + 5], y[start : start + 5]) for start in range(0, len(y), 5))


if __name__ == "__main__":
    print_header(
        "Problem",
        "Coefficients",
        "Standard errors",
        "The same, in chunks of 5 rows",
        "`LinearRegression`'s coefficients",
    )
    for path in sorted(Path(sys.argv[1]).glob("*.dat")):
        numbers, coef, stderr = np.array(re.findall(r"^ +B(\d+) +(\S+) +(\S+)\s*$", path.read_text(), re.M), float).T
        table, intercept = np.loadtxt(path, skiprows=60), bool(numbers[0] == 0)
        X, y = table[:, 1:], table[:, 0]
        basis = fp.Polynomial(int(numbers[-1]) // X.shape[1])
        in_memory, chunked = (
            fp.fit(basis, *data, intercept=intercept) for data in ([X, y], [partial(split_into_chunks, X, y)])
        )
        peer = LinearRegression(fit_intercept=intercept).fit(fp.reference.design_matrix(basis, X, intercept=False), y)
        print_row(
            path.stem,
            format_correct_digits(in_memory.coef, coef),
            format_correct_digits(in_memory.stderr, stderr),
            f"{format_correct_digits(chunked.coef, coef)}, {format_correct_digits(chunked.stderr, stderr)}",
            format_correct_digits(np.append([peer.intercept_] * intercept, peer.coef_), coef),
        )
