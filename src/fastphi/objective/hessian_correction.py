"""Update an expensive Hessian by recomputing only the rows whose η has changed since it was taken.

A row's Hessian changes by a fraction of at most about |Δη|. So if each row with |Δη| > δ is recomputed,
the Hessian has a relative error of at most about δ.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix, Loss
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..linalg.hessian import Hessian
from ..sources.chunk import Chunk
from ..sources.sampling import SAMPLE_ROW_COUNT
from .quadratic_model import QuadraticModel

_ETA_TOLERANCE = 0.02  # δ
_APPROXIMATE_ETA_TOLERANCE = 0.1  # δ for approximate smoothing parameters
_MAX_CHANGED_FRACTION = 1 / 3  # of a chunk's rows; each costs two evaluations, so more would save little
_MAX_CHEAP_ROW_COUNT = SAMPLE_ROW_COUNT / 8  # up to this many rows are recomputed, whatever their fraction
_MAX_CANCELLATION = 1e4  # a correction that shrinks a diagonal entry by more leaves too few of its digits


class Correction(NamedTuple):
    loss_and_gradient: Array
    hessian_change: Hessian | None  # None if no row has changed


def build_correction_task(
    layout: DesignLayout, loss: Loss, output: int, base: QuadraticModel, coef: Array, is_approximate: bool
) -> Callable[[Chunk], Correction | None]:
    """Return the task for `Source.reduce`. It returns None for a chunk in which too many rows have changed."""
    tolerance = _APPROXIMATE_ETA_TOLERANCE if is_approximate else _ETA_TOLERANCE
    return partial(_compute_correction, layout, loss, output, tolerance, base.expansion_point, coef)


def _compute_correction(
    layout: DesignLayout, loss: Loss, output: int, tolerance: float, base_coef: Array, coef: Array, chunk: Chunk
) -> Correction | None:
    step = coef - base_coef
    masks = [
        np.abs(DesignMatrix(layout, chunk_slice).matvec(step, with_offset=False)) > tolerance
        for chunk_slice in iter_row_slices(chunk)
    ]
    changed_indices = np.flatnonzero(np.concatenate(masks))
    if changed_indices.size > max(_MAX_CHANGED_FRACTION * chunk.row_count, _MAX_CHEAP_ROW_COUNT):
        return None
    hessian_change = None
    if changed_indices.size:
        changed_rows = DesignMatrix(layout, chunk.take(changed_indices))
        new_hessian = changed_rows.expand_loss(loss, coef[None], output).hessian
        hessian_change = new_hessian - changed_rows.expand_loss(loss, base_coef[None], output).hessian
    return Correction(DesignMatrix(layout, chunk).evaluate_loss(loss, coef, output), hessian_change)


def merge_corrections(first: Correction | None, second: Correction | None) -> Correction | None:
    if first is None or second is None:
        return None
    hessian_change = first.hessian_change or second.hessian_change
    if first.hessian_change is not None and second.hessian_change is not None:
        hessian_change = first.hessian_change + second.hessian_change
    return Correction(first.loss_and_gradient + second.loss_and_gradient, hessian_change)


def apply_correction(base: QuadraticModel, coef: Array, correction: Correction | None) -> QuadraticModel | None:
    """Return the model at `coef`, with the `hessian_diagonal` of `base`, or None if the correction is unusable."""
    if correction is None:
        return None
    hessian = base.hessian if correction.hessian_change is None else base.hessian + correction.hessian_change
    if not (base.hessian.get_diagonal() <= _MAX_CANCELLATION * hessian.get_diagonal()).all():
        return None
    totals = correction.loss_and_gradient
    return replace(base, expansion_point=coef, loss=float(totals[0]), gradient=totals[1:], hessian=hessian)
