"""Choose a spline's breakpoints from the distribution of a column (docs/method.md, "Knots").

A *cell* is the interval between adjacent breakpoints.
"""

import math

import numpy as np
from numpy import ndarray as Array
from scipy import special

# A column is evenly spread if its blended scale deviates from a line by at most
# _MAX_SCALE_DEVIATION + _SAMPLING_NOISE/√(distinct values). The second term is about the 90% quantile of that deviation
# in a uniform sample.
_MAX_SCALE_DEVIATION = 0.04
_SAMPLING_NOISE = 0.8
_MAX_WIDTH_RATIO = 5  # of adjacent cells; a larger ratio marks the edge of a cluster
_MAX_EXTENSION_KNOTS = 3  # knots that may move to continue a cluster's spacing; 3 is the degree of a cubic
_MAX_EMPTY_CELLS = 2  # adjacent cells without a row; a cubic spline spans four
_EXTREME_RANK_STEP = 1e-9  # relative; it keeps the ranks strictly increasing at an extreme that the sample lacks
_TAIL_VALUE_COUNT = 12  # distinct values in the two outermost cells, which then determine an unpenalised curve there
_MAX_TAIL_FRACTION = 1 / 16  # of the distinct values, in each tail of a small sample
_MAX_RANGE_RATIO = 3  # range / range without the tails; above this, the extremes are outliers
_MAX_GAP_RATIO = 0.5  # largest gap / range without the tails; one cubic piece cannot span a wider gap
_MAX_PEAKEDNESS = 1.6  # a normal has 1, a gamma of shape 3 has 1.3, and an exponential has 2 to 3
_MAX_CELL_FRACTION = 0.45  # of the rows in one cell; coarser equal cells cannot resolve the curve around the mode
_QUANTILE_LEVELS = np.linspace(0, 1, 33)
_NORMAL_QUARTER_WIDTH = 2 * special.ndtri(0.625)  # of the shortest interval that holds 1/4 of a standard normal


def compute_quantile_knots(x: Array, sample_weight: Array | None, uniform_knots: Array) -> Array:
    """Return strictly increasing knots with the count and the ends of `uniform_knots`. `x` may be sorted in place.

    They are quantiles of the rows; if those tie, quantiles of the distinct values; if those tie too, uniform.
    """
    levels = np.linspace(0, 1, len(uniform_knots))
    ends = uniform_knots[[0, -1]]
    knots = _interpolate_quantiles(x, sample_weight, levels)
    knots[[0, -1]] = ends
    if (np.diff(knots) > 0).all():
        return knots
    knots = np.quantile(np.union1d(x, ends), levels)
    knots[[0, -1]] = ends
    return knots if (np.diff(knots) > 0).all() else uniform_knots


def _interpolate_quantiles(x: Array, sample_weight: Array | None, levels: Array) -> Array:
    """Return linearly interpolated quantiles, where a weight counts as that many repeated rows.

    `np.quantile` does not interpolate with weights.
    """
    cumulative_counts = None
    if sample_weight is None:
        x.sort()
        total_count = float(len(x))
    else:
        order = np.argsort(x)
        x = x[order]
        cumulative_counts = np.cumsum(sample_weight[order], dtype=np.float64)
        cumulative_counts *= max(1.0, len(x) / cumulative_counts[-1])  # weights below 1 on average cannot be counts
        total_count = cumulative_counts[-1]
    lower_ranks, fractions = np.divmod(levels * (total_count - 1), 1)
    ranks = np.stack([lower_ranks, lower_ranks + 1])
    indices = ranks.astype(np.intp) if cumulative_counts is None else cumulative_counts.searchsorted(ranks, "right")
    lower, upper = x.take(indices, mode="clip")
    return np.asarray(lower + fractions * (upper - lower))


def compute_blended_scale(x: Array, sample_weight: Array | None, low: float, high: float) -> tuple[Array, Array, Array]:
    """Return the distinct values of x, with `low` and `high`; and at each, the empirical CDF and the blended scale.

    The blended scale is the mean of three scales, each normalised to [0, 1]: the rank among the rows, the rank among
    the distinct values, and the value itself.
    """
    counts: Array
    if sample_weight is None:
        values, counts = np.unique(x, return_counts=True)
    else:
        values, codes = np.unique(x, return_inverse=True)
        counts = np.bincount(codes, sample_weight)
    ranks = [np.cumsum(counts) - counts / 2, np.arange(1.0, len(values) + 1)]
    # A sample may lack the extremes of all the rows.
    if values[0] != low:
        values = np.insert(values, 0, low)
        counts = np.insert(counts, 0, 0)
        ranks = [np.insert(rank, 0, rank[0] - _EXTREME_RANK_STEP * rank[-1]) for rank in ranks]
    if values[-1] != high:
        values = np.append(values, high)
        counts = np.append(counts, 0)
        ranks = [np.append(rank, rank[-1] + _EXTREME_RANK_STEP * rank[-1]) for rank in ranks]
    scales = [(scale - scale[0]) / (scale[-1] - scale[0]) for scale in (*ranks, values)]
    return values, np.cumsum(counts) / counts.sum(), np.mean(scales, 0)


def compute_automatic_knots(
    x: Array, sample_weight: Array | None, uniform_knots: Array, sampled_fraction: float
) -> Array:
    """Return uniform knots on an evenly spread column, and equal cells on a bell-shaped one.

    On any other column, the knots are equally spaced on the scale of `compute_blended_scale`.

    The difference penalty measures roughness on the scale on which the knots are equally spaced. A bell-shaped column
    keeps its original scale: on the blended one, a curve that is smooth in x is rough in the tails and so is
    undersmoothed. `x` holds `sampled_fraction` of the rows.
    """
    low, high = uniform_knots[[0, -1]]
    knot_count = len(uniform_knots)
    values, cdf, blended_scale = compute_blended_scale(x, sample_weight, low, high)
    is_continuous = len(values) > 2 * knot_count  # fewer distinct values are treated as a fixed grid
    if _is_evenly_spread((values - low) / (high - low), blended_scale, knot_count, is_continuous):
        return uniform_knots
    tail_count = min(_TAIL_VALUE_COUNT, int(_MAX_TAIL_FRACTION * len(values)))
    if is_continuous and _is_bell_shaped(values, cdf, tail_count):
        # Scale the rank to the sample. Rank 1 is the extreme of all rows, not a sampled value, so 2 is the minimum.
        tail_rank = max(2, math.ceil(tail_count * sampled_fraction))
        knots = _build_equal_cells(uniform_knots, values[tail_rank - 1], values[-tail_rank])
        has_gap = np.diff(values[tail_count:-tail_count]).max() > np.diff(knots).min()
        if not has_gap and np.diff(np.interp(knots, values, cdf)).max() <= _MAX_CELL_FRACTION:
            return knots
    knots = np.interp(np.linspace(0, 1, knot_count), blended_scale, values)
    knots = _extend_clusters_leftward(knots, values)
    return -_extend_clusters_leftward(-knots[::-1], -values[::-1])[::-1]  # the mirror image extends them rightward


def _is_evenly_spread(positions: Array, blended_scale: Array, knot_count: int, is_continuous: bool) -> bool:
    """Whether the distinct values, at `positions` in [0, 1], are nearly uniform and leave no wide gap."""
    value_count = len(positions)
    noise = _SAMPLING_NOISE / np.sqrt(value_count) if is_continuous else 0.0
    # The largest gap in a uniform sample of n values is about log(n)/n.
    max_gap = max(_MAX_EMPTY_CELLS / (knot_count - 1), 2 * np.log(value_count) / value_count)
    deviation = np.abs(blended_scale - positions).max()
    return bool(deviation <= _MAX_SCALE_DEVIATION + noise and np.diff(positions).max() <= max_gap)


def _is_bell_shaped(values: Array, cdf: Array, tail_count: int) -> bool:
    """Whether a column has no far outliers, and no peak that is much sharper than that of a normal distribution.

    Peakedness is the ratio of two estimates of a normal's σ: from the range without `tail_count` values at each end,
    and from the shortest interval that holds a quarter of the rows. Skewness, heavy tails and ties all raise it.
    """
    if tail_count < 2:
        return False
    trimmed_range = values[-tail_count] - values[tail_count - 1]
    has_outliers = values[-1] - values[0] > _MAX_RANGE_RATIO * trimmed_range
    if has_outliers or np.diff(values).max() > _MAX_GAP_RATIO * trimmed_range:
        return False
    quantiles = values.take(cdf.searchsorted(_QUANTILE_LEVELS), mode="clip")
    quarter = len(quantiles) // 4
    peak_sigma = float(np.min(quantiles[quarter:] - quantiles[:-quarter]) / _NORMAL_QUARTER_WIDTH)
    lower_score, upper_score = special.ndtri(cdf[[tail_count - 1, -tail_count - 1]]).tolist()
    return bool(trimmed_range <= _MAX_PEAKEDNESS * peak_sigma * (upper_score - lower_score))


def _build_equal_cells(uniform_knots: Array, lower_tail: float, upper_tail: float) -> Array:
    """Return the widest equal cells with at most two beyond each tail bound. The end cells extend to the extremes."""
    low, high = uniform_knots[[0, -1]]
    cell_count = len(uniform_knots) - 1
    lengths_and_cell_counts = [
        (high - low, cell_count),
        (upper_tail - low, cell_count - 2),
        (high - lower_tail, cell_count - 2),
        (upper_tail - lower_tail, cell_count - 4),
    ]
    width = min(length / count for length, count in lengths_and_cell_counts if count > 0)
    knots = np.linspace(max(low, lower_tail - 2 * width), min(high, upper_tail + 2 * width), len(uniform_knots))
    knots[[0, -1]] = low, high
    return knots


def _extend_clusters_leftward(knots: Array, values: Array) -> Array:
    """Continue the spacing of each cluster of knots into the empty cells to its left.

    A cubic spline is nearly flat where closely spaced knots meet a distant one, and could not follow the data there.
    """
    widths = np.diff(knots)
    knots = knots.copy()
    for wide_cell in np.flatnonzero(widths[:-1] > _MAX_WIDTH_RATIO * widths[1:]).tolist():
        for index in range(wide_cell, max(wide_cell - _MAX_EXTENSION_KNOTS, 0), -1):
            if values.searchsorted(knots[index], "right") > values.searchsorted(knots[index - 1], "right"):
                break  # the cell to the left of this knot has rows, which need it
            knots[index] = knots[index + 1] - widths[wide_cell + 1]
    return knots
