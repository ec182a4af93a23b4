"""Robust estimates of the targets' location and scale, for the families whose fit must resist outliers."""

import operator

import numpy as np
from numpy import ndarray as Array

from ..families import Family
from ..families.base import TargetSummary
from ..families.links import Link
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.sampling import SAMPLE_ROW_COUNT

_TRIMMED_FRACTION = 0.05  # of the rows, outside each end of `TargetSummary.interval`
_TIE_BREAK = 1e-9  # added to a level, so that rounding in the cumulative weights never chooses between two rows
_MIN_SUBSAMPLED_ROW_COUNT = 3 * SAMPLE_ROW_COUNT  # with fewer rows, a subsample saves too little


def summarize_robustly(source: Source, family: Family) -> list[TargetSummary]:
    """Return each output's summary from weighted order statistics; or [] if the best constant is the mean.

    It takes one pass, over a subsample if there are many rows. The result does not depend on the chunks.
    """
    level = family.robust_quantile_level
    if level is None:
        return []
    if source.get_summary().row_count >= _MIN_SUBSAMPLED_ROW_COUNT:
        source = source.draw_subsample()
    sample_weight, *outputs = np.hstack(source.reduce(_copy_weights_and_targets, operator.add, is_io_bound=True))
    return [_summarize_output(y, sample_weight, level, family.link_function) for y in outputs]


def _copy_weights_and_targets(chunk: Chunk) -> list[Array]:
    sample_weight = np.ones(chunk.row_count) if chunk.sample_weight is None else chunk.sample_weight
    return [np.array([sample_weight, *chunk.targets], dtype=float)]


def _compute_quantiles(values: Array, sample_weight: Array, levels: list[float]) -> list[float]:
    shifted_levels = np.minimum(np.add(levels, _TIE_BREAK), 1.0)
    return list(map(float, np.quantile(values, shifted_levels, weights=sample_weight, method="inverted_cdf")))


def _summarize_output(y: Array, sample_weight: Array, level: float, link: Link) -> TargetSummary:
    """`mean` is the quantile at `level`, `magnitude` is |median|, and `spread` is the median non-zero |y − median|."""
    levels = [level, 0.5, _TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION]
    centre, median, low, high = _compute_quantiles(y, sample_weight, levels)
    with np.errstate(all="ignore"):
        if not np.isfinite(link.compute_eta(np.array([centre]))).all():  # use only the y in the link's domain
            is_in_domain = np.isfinite(link.compute_eta(y))
            if is_in_domain.any():
                (centre,) = _compute_quantiles(y[is_in_domain], sample_weight[is_in_domain], [level])
    distances = np.abs(y - median)
    is_nonzero = distances > 0
    if not is_nonzero.any():
        return TargetSummary(centre, (low, high), abs(median), abs(median) or 1.0)
    (spread,) = _compute_quantiles(distances[is_nonzero], sample_weight[is_nonzero], [0.5])
    return TargetSummary(centre, (min(low, median - spread), max(high, median + spread)), abs(median), spread)
