"""What a step does to each row's η. `solvers.separation` decides from this whether a finite optimum exists."""

import functools
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..engine.stacked_layout import StackedLayout
from ..families import Family
from ..sources.chunk import Chunk

_MIN_RECESSION_STEP = 0.25  # in η; Newton's step moves a separated row by about 1


class SeparationStatistics(NamedTuple):
    """A row *recedes* if its η moves in a direction of recession: one in which its loss always decreases."""

    max_recession: float  # the largest such change
    max_other_change: float  # the largest change in any other direction
    recession_decrement: float  # Σ row_hessian·Δη² over the rows that recede by more than `_MIN_RECESSION_STEP`

    def merge(self, other: SeparationStatistics) -> SeparationStatistics:
        return SeparationStatistics(
            max(self.max_recession, other.max_recession),
            max(self.max_other_change, other.max_other_change),
            self.recession_decrement + other.recession_decrement,
        )


@np.errstate(invalid="ignore", over="ignore")
def compute_statistics(
    design: DesignLayout | StackedLayout, family: Family, output: int, coef: Array, step: Array, chunk: Chunk
) -> SeparationStatistics:
    measure_recession = _measure_class_recession if family.has_class_target else _measure_mean_recession
    statistics = [SeparationStatistics(0.0, 0.0, 0.0)]
    for chunk_slice in iter_row_slices(chunk):
        recession, decrements = measure_recession(DesignMatrix(design, chunk_slice), family, output, coef, step)
        recession_decrement = decrements[recession > _MIN_RECESSION_STEP].sum()
        statistics.append(SeparationStatistics(recession.max(), -recession.min(), recession_decrement))
    return functools.reduce(SeparationStatistics.merge, statistics)


def _measure_mean_recession(
    matrix: DesignMatrix, family: Family, output: int, coef: Array, step: Array
) -> tuple[Array, Array]:
    """Return how far each row recedes, negative for any other change, and its row_hessian·Δη²."""
    _, row_gradient, row_hessian = matrix.evaluate_rows(family.get_loss(family.uses_fisher_scoring), coef, output)
    eta_step = matrix.matvec(step, with_offset=False)
    direction = family.get_recession_direction(matrix.chunk.targets[output])
    recession = np.where(direction == 0, -np.abs(eta_step), direction * eta_step)
    if not family.has_default_link:
        # In units of the row's own Newton step, which is about 1 for the default link but 1/|η| for the probit.
        is_receding = (recession > 0) & (row_gradient != 0)
        recession[is_receding] *= row_hessian[is_receding] / np.abs(row_gradient[is_receding])
    return recession, row_hessian * eta_step**2


def _measure_class_recession(
    matrix: DesignMatrix, family: Family, output: int, coef: Array, step: Array
) -> tuple[Array, Array]:
    """Return the recession and the decrement of each margin of each row, both of the shape (margins, n)."""
    chunk = matrix.chunk
    eta_step = matrix.matvec(step, with_offset=False)
    recession, margin_hessian = family.compute_margin_changes(chunk.targets[output], matrix.matvec(coef), eta_step)
    decrements = margin_hessian * recession**2
    return recession, decrements if chunk.sample_weight is None else decrements * chunk.sample_weight


def compute_max_relative_change(design: DesignLayout | StackedLayout, coef: Array, step: Array, chunk: Chunk) -> float:
    """Return the maximum over the rows of |Δη|/(1 + |η|), each in the maximum norm over the predictors."""
    changes = []
    for chunk_slice in iter_row_slices(chunk):
        matrix = DesignMatrix(design, chunk_slice)
        eta_norms = np.abs(np.atleast_2d(matrix.matvec(coef))).max(0)
        step_norms = np.abs(np.atleast_2d(matrix.matvec(step, with_offset=False))).max(0)
        changes.append(float((step_norms / (1 + eta_norms)).max()))
    return max(changes)
