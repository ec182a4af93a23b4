"""Features that the user's NumPy function computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_bool, check_integer
from ..kernels import formulas
from ..sources import Source
from ..sources.chunk import Interval
from .base import AtomicBasis, ColumnSelector
from .lowered import LoweredFactor, LoweringOptions, Tabulation

_PROBE_ROW_COUNT = 16  # enough to reveal a function that depends on the other rows
_ROW_INDEPENDENCE_RTOL = 1e-5  # allows for the rounding of a function that computes in float32
_RELATIVE_STEPS = (1e-4, 1e-6, 1e-8, 1e-10)  # of finite differences, relative to the column's range
_MIN_STEP_ULPS = 4  # so that x ± step differs from x
_DERIVATIVE_RTOL = 1e-4  # between two step sizes; extrapolation then leaves a far smaller error
_INITIAL_CELL_COUNT = 64  # of a lookup table, since the function's smoothness is unknown


@dataclass(frozen=True, eq=False, repr=False)
class Custom(AtomicBasis):
    """Features that your own NumPy function computes. Such a model can be pickled, but not saved or packed.

    Parameters
    ----------
    function : callable
        From a column, (n,), to (n, m). A row's features must depend on its own x alone.
    joint : bool
        Whether the function gets the selected columns together, as (n, d).
    outputs : int, optional
        m; by default binding calls the function to find it.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Custom(abs), [-2])
    array([[1., 2.]])
    """

    function: Callable[[Array], Any]
    on: ColumnSelector = None
    joint: bool = False
    outputs: int | None = field(default=None, kw_only=True)
    learns_by_probing = True
    is_parametric = True

    def validate_arguments(self) -> dict[str, Any]:
        if not callable(self.function):
            raise TypeError(f"function must be callable, not {self.function!r}")
        outputs = None if self.outputs is None else check_integer("outputs", self.outputs, 1)
        return {"outputs": outputs, "joint": check_bool("joint", self.joint)}

    @property
    def is_multivariate(self) -> bool:
        return self.joint

    @property
    def unlearned_parameter(self) -> str:
        return "number of features" if self.outputs is None else ""

    def learn(self, source: Source) -> Self:
        """Find the number of features, and check that a row's features do not depend on the other rows."""
        if not self.unlearned_parameter:
            return self
        chunk = source.get_first_chunk().drop_missing(self.keys)
        stride = chunk.row_count // _PROBE_ROW_COUNT | 1
        x = np.column_stack([chunk.numeric_columns[key][::stride] for key in self.keys])
        x = x[np.argsort(x[:, 0])]
        features = np.nan_to_num(self._evaluate(x))
        learned = self.replace(outputs=features.shape[1])
        half_count = (len(x) + 1) // 2
        half_features = np.nan_to_num(learned._evaluate(x[:half_count]))
        # Both sides are halved, so that the difference cannot overflow.
        differences = np.abs(half_features / 2 - features[:half_count] / 2)
        if (differences > _ROW_INDEPENDENCE_RTOL * np.abs(features).max(0) / 2).any():
            raise ValueError(
                f"the function of {self.label} returns different features for a row when the other rows change; "
                "compute statistics such as means and ranges once, outside the function"
            )
        return learned

    def _evaluate(self, x: Array) -> Array:
        """Return the (n, outputs) features of (n, columns) inputs."""
        result = self.function(np.array(x if self.joint else x[:, 0], np.float64))  # a copy, safe to mutate
        values = np.asarray(result)
        if values.dtype.kind not in "fiub":
            raise TypeError(f"the function of {self.label} must return real numbers, not {values.dtype}")
        output_count = values.shape[1] if values.ndim == 2 else 1
        has_valid_count = output_count > 0 and self.outputs in (None, output_count)
        if values.ndim not in (1, 2) or len(values) != len(x) or not has_valid_count:
            raise ValueError(
                f"the function of {self.label} returned shape {values.shape} for {len(x)} rows, "
                f"but ({len(x)}, {self.outputs or 'm'}) is needed"
            )
        values = values.astype(np.float64, copy=False)
        if np.ma.is_masked(result):
            values = np.where(result.mask, np.nan, values)
        return values.reshape(len(x), output_count)

    def _differentiate(self, column: int, column_range: Interval, x: Array) -> Array:
        """Return the (n, outputs) derivatives with respect to one column.

        Central differences D(h) and D(2h) give D(h) + (D(h) − D(2h))/3 by Richardson extrapolation. The step h shrinks
        in the rows where the two disagree, as they do if h leaves the function's domain or is too coarse.
        """
        x = x.astype(np.float64)
        range_width = column_range[1] - column_range[0] or 1.0
        derivatives = np.full((len(x), self.count_term_features(1)), np.nan)
        min_errors = np.full(len(x), np.inf)
        pending = np.arange(len(x))
        with np.errstate(all="ignore"):
            for relative_step in _RELATIVE_STEPS:
                points = x[pending]
                min_steps = _MIN_STEP_ULPS * np.spacing(np.abs(points[:, column]))
                steps = np.zeros(points.shape)
                steps[:, column] = np.maximum(relative_step * range_width, min_steps)
                fine = self._compute_difference_quotient(points - steps, points + steps)
                coarse = self._compute_difference_quotient(points - 2 * steps, points + 2 * steps)
                errors = np.abs(fine - coarse).max(1)
                is_improved = errors < min_errors[pending]
                derivatives[pending[is_improved]] = (fine + (fine - coarse) / 3)[is_improved]
                min_errors[pending[is_improved]] = errors[is_improved]
                has_converged = errors <= _DERIVATIVE_RTOL * np.abs(fine).max(1)
                pending = pending[~has_converged]
                if not pending.size:
                    break
        return derivatives

    def _compute_difference_quotient(self, low: Array, high: Array) -> Array:
        return np.asarray((self._evaluate(high) - self._evaluate(low)) / (high - low).sum(1, keepdims=True))

    def count_term_features(self, column_count: int) -> int:
        return self.outputs or 1

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        function: Callable[[Array], Array] = self._evaluate
        column = options.derivative_column
        if column is not None:
            function = partial(self._differentiate, column, options.ranges[column] if options.ranges else (0.0, 1.0))
        feature_count = self.count_term_features(1)
        return LoweredFactor([(formulas.fill_copies, [feature_count])], feature_count, feature_count, function=function)

    def get_tabulation(self, interval: Interval) -> Tabulation:
        low, high = interval
        return Tabulation((high - low) / _INITIAL_CELL_COUNT, window=interval, is_bounded=False)
