"""Predict inside your own Numba code: `predict_row(model.pack(), x)`."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload
from numpy import ndarray as Array

from .kernels import packed
from .kernels.runtime.compiler import PACKED_SLOT, is_available
from .kernels.runtime.internals import get_runtime_options
from .kernels.runtime.records import STACK_VALUES, allocate_stack, view

__all__ = ["predict_row"]


def predict_row(model: Array, x: Any, offset: float | None = None) -> float:
    """The mean for one row, in Python or in `@njit` and `prange` code.

    Parameters
    ----------
    model : array
        From `Model.pack()` in this process.
    x : sequence of numbers
        The values of the model's `columns`. A level that is text is given by its index in the basis's `levels`.
    offset : float, optional

    Returns
    -------
    float
        NaN for a row that `predict` would reject.

    Examples
    --------
    >>> import fastphi as fp
    >>> round(fp.jit.predict_row(fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5]).pack(), [4]), 9)
    9.0
    """
    if not (isinstance(model, Array) and model.dtype == np.int64 and model.ndim == 1 and model.flags.c_contiguous):
        raise TypeError("model must come from Model.pack()")
    packed.ensure_compiled()
    row = np.array(x, np.float64, ndmin=1)
    if row.ndim != 1:
        raise ValueError(f"x must be one row, but has shape {row.shape}")
    return float(packed.predict(model, row, 0.0 if offset is None else offset, offset is not None))


@numba.njit(**get_runtime_options(allocates=True))
def _predict_from_heap_copy(model: Array, x: Any, offset: float | None) -> float:
    return predict_row(model, np.atleast_1d(np.asarray(x, np.float64)), offset)


# Reference counting would take longer than predicting, and the threads of a `prange` would contend on the counts.
@overload(predict_row, jit_options=get_runtime_options(allocates=False))
def _select_implementation(model: Any, x: Any, offset: Any = None) -> Any:
    """Return the compiled `predict_row` for these Numba types, or None if they are invalid."""
    if not (isinstance(model, types.Array) and model.dtype == types.int64 and model.ndim == 1 and model.layout == "C"):
        return None
    if isinstance(x, types.Array) and (x.ndim > 1 or isinstance(x.dtype, types.Complex)):
        return None
    packed.ensure_compiled()

    def predict_from_float64(model: Any, x: Any, offset: Any = None) -> float:
        if not is_available(PACKED_SLOT):
            raise RuntimeError("call Model.pack() in this process before cached code calls predict_row")
        return packed.call_predict(PACKED_SLOT, (model, x, 0.0 if offset is None else offset, offset is not None))

    def predict_from_other_dtype(model: Any, x: Any, offset: Any = None) -> float:
        if x.size > STACK_VALUES:
            return _predict_from_heap_copy(model, x, offset)
        row = view(allocate_stack(), x.size, np.float64)
        for k in range(x.size):
            row[k] = x[k]
        return predict_row(model, row, offset)

    def predict_from_sequence(model: Any, x: Any, offset: Any = None) -> float:
        return _predict_from_heap_copy(model, x, offset)

    if isinstance(x, types.Array) and x.ndim == 1:
        return predict_from_float64 if x.dtype == types.float64 else predict_from_other_dtype
    return predict_from_sequence
