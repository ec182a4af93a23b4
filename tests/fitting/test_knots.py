"""Default knots are as accurate as uniform ones on bell-shaped columns, and follow the rows on other columns."""

import numpy as np
import pytest

import fastphi as fp

BELL_SHAPED = {
    "normal": lambda rng, size: rng.normal(size=size),
    "gamma": lambda rng, size: rng.gamma(8, 8**-0.5, size),
    "lognormal": lambda rng, size: 4 * rng.lognormal(0, 0.25, size),
    "left-skewed": lambda rng, size: 6 * rng.beta(5, 2, size),
}
OTHER_SHAPES = {
    "heavily skewed": lambda rng, size: rng.lognormal(size=size),
    "zero-inflated": lambda rng, size: rng.gamma(8, size=size) * (rng.random(size) < 0.6),
    "two clusters": lambda rng, size: rng.normal(size=size) + 14 * rng.integers(2, size=size),
    "far outlier": lambda rng, size: np.append(rng.normal(size=size), -999),
}


def has_equal_inner_cells(x):
    widths = np.diff(fp.BSpline(18).bind(x).knots)[1:-1]
    return np.allclose(widths, widths[0])


@pytest.mark.parametrize("row_count", [3000, 200_000])
@pytest.mark.parametrize("shape", BELL_SHAPED | OTHER_SHAPES)
def test_only_bell_shaped_columns_get_equal_cells(shape, row_count):
    x = (BELL_SHAPED | OTHER_SHAPES)[shape](np.random.default_rng(0), row_count)
    assert has_equal_inner_cells(x) == (shape in BELL_SHAPED)


def test_default_knots_are_as_accurate_as_uniform_ones():
    rng, row_count = np.random.default_rng(0), 200_000
    X = np.column_stack([draw(rng, row_count) for draw in BELL_SHAPED.values()])
    truth = np.sin(X * [1.0, 1.2, 1.4, 1.6]).sum(1)
    y = truth + rng.normal(size=row_count)
    default_error, uniform_error = (
        np.std(fp.fit(fp.BSpline(18, knots=knots), X, y, penalty="auto").predict(X) - truth)
        for knots in ("auto", "uniform")
    )
    assert default_error < 1.03 * uniform_error


@pytest.mark.parametrize("shape", BELL_SHAPED)
def test_sparse_tails_leave_the_exact_fit_determined(shape):
    rng = np.random.default_rng(0)
    for row_count in (200, 500, 2000, 5000):
        x = BELL_SHAPED[shape](rng, row_count)
        assert fp.fit(fp.BSpline(18), x, np.sin(x) + rng.normal(size=row_count)).penalty == 0


def test_weights_and_chunks_give_the_knots_of_the_same_rows():
    rng = np.random.default_rng(0)
    x, counts = rng.gamma(8, size=2000), rng.integers(4, size=2000)
    assert fp.BSpline(18).bind(x, counts) == fp.BSpline(18).bind(x.repeat(counts))
    x = rng.gamma(8, size=200_000)
    assert fp.BSpline(18).bind(x) == fp.BSpline(18).bind(lambda: np.split(x, [7, 50_000, 130_000]))
