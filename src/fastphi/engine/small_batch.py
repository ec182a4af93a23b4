"""Predict a small array of numbers without a source, whose set-up would take far longer than the work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..kernels import row
from ..sources.schema import Key
from .layout import DesignLayout

_MAX_NANOSECONDS = 200_000  # for more work than this, threads and lookup tables save more than the set-up costs


class SmallBatchPredictor:
    """Computes η for a few rows that contain `columns`."""

    def __init__(self, layout: DesignLayout, columns: Sequence[Key]) -> None:
        self._max_row_count = 0
        if layout.accepts_numeric_rows:
            layout.ensure_compiled()
            self._program = layout.build_row_program(columns)
            row_nanoseconds = layout.nanoseconds + len(layout.inputs)  # validating an input takes about 1 ns
            self._max_row_count = int(_MAX_NANOSECONDS / row_nanoseconds) + 1

    def predict(self, X: Any, coef: Array) -> Array | None:
        """Return Φ·coef, or None unless X is a small array of valid numbers. The general path reports errors."""
        if type(X) is not Array or X.ndim not in (1, 2) or X.dtype.kind not in "fi":
            return None
        if not 0 < len(X) <= self._max_row_count:
            return None
        x = X.astype(np.float64, copy=not X.flags.aligned)
        eta = np.empty(len(X))
        is_valid = row.predict(self._program, coef, x if x.ndim == 2 else x[:, None], eta)
        return eta if is_valid else None
