"""Test whether the residuals of a fit still depend on a column, as they do if its basis is too small."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..engine.design_matrix import DesignMatrix
from ..engine.terms import LayoutTerm
from ..families import Family
from ..objective.data_objective import DataObjective
from ..sources.chunk import Chunk

_INITIAL_ROW_COUNT = 4096
_MAX_ROW_COUNT = 65_536  # bounds the cost, which is one sort for each term
_MIN_EFFECTIVE_COUNT = 1024  # more rows are read if `Residuals.effective_count` is lower, as for rare events
_BINS_PER_FEATURE = 3  # so that the bins resolve a curve that the basis does not
_MIN_BIN_ROW_COUNT = 8
_SIGNIFICANCE_LEVEL = 1e-4  # low, since every smoothed term of every fit is tested
_TIE_TOLERANCE = 0.01  # of the mean absolute error; about the solver's accuracy for a quantile at a tied target


class Residuals(NamedTuple):
    """Each array has one value for each row of `chunk`."""

    chunk: Chunk
    values: Array  # the derivative of the loss in η
    relative_variances: Array  # under the model, up to one factor
    half_widths: Array | None = None  # of the interval of subgradients about `values`, for a non-smooth loss

    @property
    def effective_count(self) -> float:
        """(Σ|r|)² / Σr², which is 0.64 of the rows for normal residuals and 4 times the count of rare events."""
        return float(np.abs(self.values).sum() ** 2 / max(self.values @ self.values, np.finfo(float).tiny))


def _compute_quantile_residuals(chunk: Chunk, errors: Array, q: float) -> Residuals:
    """The subgradient of the pinball loss is 1 − q if error > 0, −q if error < 0, and anything between at a tie."""
    sample_weight = np.ones(chunk.row_count) if chunk.sample_weight is None else chunk.sample_weight
    is_tie = np.abs(errors) <= _TIE_TOLERANCE * np.abs(errors).mean()
    values = sample_weight * (np.where(is_tie, 0.5, errors > 0) - q)
    return Residuals(chunk, values, sample_weight, half_widths=0.5 * sample_weight * is_tie)


def _compute_residuals(objective: DataObjective, family: Family, coef: Array, max_row_count: int) -> Residuals:
    sample = objective.source.get_sample()
    chunk = sample.take(slice(0, None, math.ceil(sample.row_count / max_row_count)))
    design_matrix = DesignMatrix(objective.layout, chunk)
    if family.has_bandwidth:  # the solver's loss is smoothed, so the pinball loss is evaluated here
        errors = family.compute_mean(design_matrix.matvec(coef)) - chunk.targets[objective.output]
        assert family.robust_quantile_level is not None
        return _compute_quantile_residuals(chunk, errors, family.robust_quantile_level)
    derivatives = design_matrix.evaluate_rows(family.get_loss(use_expected_hessian=True), coef, objective.output)
    return Residuals(chunk, derivatives.gradient, derivatives.hessian)


def sample_residuals(objective: DataObjective, family: Family, coef: Array) -> Residuals:
    """Return the residuals of evenly spaced rows of the source's sample."""
    residuals = _compute_residuals(objective, family, coef, _INITIAL_ROW_COUNT)
    row_multiplier = _MIN_EFFECTIVE_COUNT / max(residuals.effective_count, 1)
    if row_multiplier <= 1 or residuals.chunk.row_count == objective.source.get_sample().row_count:
        return residuals
    row_count = min(math.ceil(row_multiplier) * _INITIAL_ROW_COUNT, _MAX_ROW_COUNT)
    return _compute_residuals(objective, family, coef, row_count)


def has_lack_of_fit(term: LayoutTerm, residuals: Residuals) -> bool:
    """Test Σ s² / v against χ², where s is the sum of the residuals in a bin of the term's one column.

    v = (Σr² + 2·σ²) / 3, where σ² is the variance of s under the model. Since exp(x − x²/6) ≤ 1 + x + x²/3, this gives
    E exp(t·s − t²·v/2) ≤ 1 for every t, so s has normal tails however skewed the residuals are. Σr² alone is too small
    in a bin that lacks a rare event, and σ² alone in a bin that has one.
    """
    (atom,) = term.atoms
    row_count = residuals.chunk.row_count
    bin_count = min(_BINS_PER_FEATURE * len(term.positions), row_count // _MIN_BIN_ROW_COUNT)
    if bin_count < 2:
        return False
    x = residuals.chunk.numeric_columns[atom.keys[0]]
    if atom.period:
        x = x % atom.period
    order = np.argsort(x)
    sorted_x = x[order]
    sorted_values = residuals.values[order]
    # Equal values of x share a bin, since rows that are adjacent in a table often have correlated residuals.
    starts = np.unique(sorted_x.searchsorted(sorted_x[np.arange(bin_count) * row_count // bin_count]))

    tiny = np.finfo(float).tiny
    sums = np.add.reduceat(sorted_values, starts)
    if residuals.half_widths is not None:
        sums = (np.abs(sums) - np.add.reduceat(residuals.half_widths[order], starts)).clip(0)
    squares = np.add.reduceat(sorted_values**2, starts)
    relative_variances = np.add.reduceat(residuals.relative_variances[order], starts)
    model_variances = relative_variances / max(relative_variances.sum(), tiny) * squares.sum()
    statistic = np.sum(sums**2 / np.maximum((squares + 2 * model_variances) / 3, tiny))
    return bool(special.chdtrc(len(starts), statistic) < _SIGNIFICANCE_LEVEL)
