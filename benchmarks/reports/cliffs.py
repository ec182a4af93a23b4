"""Time seeded random models, and list those that are far slower than a simple cost model says.

python -m benchmarks.reports.cliffs [models] [seed]
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.optimize import nnls
from scipy.stats import rankdata

import fastphi as fp

from .timing import format_seconds, print_header, print_row, time_call

_MAX_FEATURES, _MAX_PRODUCTS, _SLOW_RATIO = 600, 2e10, 10
_COLUMNS = (
    lambda rng, n: rng.random(n),
    lambda rng, n: rng.lognormal(0, 1, n),
    lambda rng, n: rng.standard_t(3, n),
    lambda rng, n: rng.poisson(30, n),  # ties
    lambda rng, n: rng.normal(8 * (rng.random(n) < 0.2), 1),  # a gap
    lambda rng, n: np.sort(rng.normal(2000, 10, n)),
)
_TARGETS = {
    "normal": lambda rng, eta: rng.normal(eta),
    "bernoulli": lambda rng, eta: rng.logistic(size=len(eta)) < eta,
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "gamma": lambda rng, eta: rng.gamma(3, np.exp(eta) / 3),
}


def draw_basis(rng, column, max_size):
    """A basis, and how many of its features a row touches. Column 0 holds levels."""
    size = int(rng.integers(5, max_size))
    if not column:
        return fp.Categorical(on=0), 1
    return (
        (fp.Linear(on=column), 1),
        (fp.BSpline(size, on=column), 4),
        (fp.BSpline(size, on=column), 4),
        (fp.Polynomial(3, on=column), 3),
        (fp.Chebyshev(5, on=column), 5),
        (fp.Legendre(5, on=column), 5),
        (fp.Fourier(3, period=7.3, on=column), 6),
        *((kind(size, on=column), size) for kind in (fp.Gaussian, fp.Sigmoid, fp.Tanh, fp.Radial)),
    )[rng.integers(11)]


def draw_model(rng):
    """A description, the call to time, and the counts that its time should follow."""
    row_count, column_count = int(10 ** rng.uniform(4, 6)), int(rng.integers(2, 7))
    numbers = [_COLUMNS[k](rng, row_count) for k in rng.integers(len(_COLUMNS), size=column_count)]
    X = np.column_stack([rng.zipf(1.7, row_count) % rng.choice([5, 40]), *numbers]).astype(float)
    terms = [
        draw_basis(rng, int(column), 30)
        for column in rng.permutation(column_count + 1)[: rng.integers(1, column_count + 2)]
    ]
    for _ in range(rng.choice([0, 0, 1, 3])):
        (a, nonzero_count), (b, other_nonzero_count) = (
            draw_basis(rng, int(column), 8) for column in rng.permutation(column_count + 1)[:2]
        )
        terms.append((a * b, nonzero_count * other_nonzero_count))
    basis, nonzero_count = sum(term for term, _ in terms), sum(count for _, count in terms)
    size = basis.bind(X).size
    if size > _MAX_FEATURES or row_count * nonzero_count**2 > _MAX_PRODUCTS:
        return draw_model(rng)
    family, penalty = str(rng.choice(list(_TARGETS))), (None, 1.0, "auto")[rng.integers(3)]
    eta = sum(np.sin((3 + k) * rankdata(x) / row_count) for k, x in enumerate(numbers)) / column_count**0.5
    options = {"family": family} | ({} if penalty is None else {"penalty": penalty})
    call = partial(fp.fit, basis, X, _TARGETS[family](rng, eta), **options)
    counts = np.array([1, row_count * column_count, row_count * nonzero_count, row_count * nonzero_count**2, size**3])
    title = f"{row_count:,} rows, {family}, penalty {penalty or 'default'}: {basis!r}"
    return title, call, np.concatenate([counts * (family == "normal"), counts * (family != "normal")])


def main(model_count=300, seed=0):
    titles, counts, seconds = [], [], []
    for index in range(model_count):
        title, call, operation_counts = draw_model(np.random.default_rng([seed, index]))
        with warnings.catch_warnings(action="ignore"):
            first = time_call(call, 0, 1, pause=False)[0]
            seconds.append(
                first if first < 0.05 else min(first, time_call(call, 0, 1, pause=False)[0])
            )  # it may compile
        titles.append(f"{index}. {title}")
        counts.append(operation_counts)
    relative = np.array(counts) / np.array(seconds)[:, None]
    relative /= relative.max(0) + 1e-300
    ratios = 1 / (relative @ nnls(relative, np.ones(model_count))[0])
    ratios /= np.median(ratios)
    slow_count = np.count_nonzero(ratios > _SLOW_RATIO)
    print(f"{slow_count} of {model_count} models take over {_SLOW_RATIO} times what the cost model says")
    print_header("Model", "Time", "Of the expected time")
    for k in np.argsort(-ratios)[:10]:
        print_row(titles[k], format_seconds(seconds[k]), f"{ratios[k]:.1f}×")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
