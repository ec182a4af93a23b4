"""The design matrix, stored or as an operator."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array
lazy from scipy.sparse import csr_array, vstack
lazy from scipy.sparse.linalg import LinearOperator

from ..bases import Basis, as_basis, learn_basis, list_required_keys, resolve_bound_basis, select_columns
from ..checks import check_bool, check_finite_array
from ..engine.design_matrix import DesignMatrix
from ..engine.inputs import KernelInputs
from ..engine.layout import DesignLayout
from ..engine.rowwise import map_rows
from ..sources import Source, is_dask, open_source
from ..sources.chunk import Chunk
from ..sources.local import LocalSource
from ..sources.reader import RawBatch

_DTYPES = {np.dtype(np.float64), np.dtype(np.float32)}


def _build_dense_rows(layout: DesignLayout, dtype: Any, chunk: Chunk, out: Array | None = None) -> Array:
    if out is None:
        out = np.empty((chunk.row_count, layout.feature_count), dtype)
    KernelInputs(layout, chunk).build_dense_matrix(out)
    _check_overflow(layout, chunk, out)
    return out


def _check_overflow(layout: DesignLayout, chunk: Chunk, values: Array) -> None:
    """Raise if a feature is not finite. Only polynomials can overflow, and a cheap bound usually excludes that."""
    max_abs_x = max((max(-low, high) for low, high, _ in chunk.statistics.numeric_columns.values()), default=0)
    # For a polynomial of this degree, the bound on the features is (2 + 2·max|x|)^degree.
    if layout.degree * math.log(2 + 2 * max_abs_x) > math.log(np.finfo(values.dtype).max):
        is_row_finite = np.isfinite(values.reshape(chunk.row_count, -1)).all(1)
        if not is_row_finite.all():
            location = chunk.locator(int(is_row_finite.argmin()))
            raise ValueError(f"a feature overflows {values.dtype} at {location}; rescale X")


def _iter_nonempty_chunks(source: Source) -> Iterator[Chunk]:
    """Yield the chunks of a local source. Unlike `iter_chunks`, this accepts a source with no rows."""
    assert isinstance(source, LocalSource)
    for batch, locator in source.iter_complete_batches():
        chunk = source.reader.read(batch, locator)
        if chunk.row_count:
            yield chunk


def _fill_dense_matrix(layout: DesignLayout, source: Source, out: Array) -> Array:
    start = 0
    for chunk in _iter_nonempty_chunks(source):
        stop = start + chunk.row_count
        _build_dense_rows(layout, out.dtype, chunk, out[start:stop])
        start = stop
    return out


def _build_sparse_matrix(layout: DesignLayout, source: Source, dtype: Any) -> Any:
    blocks = []
    for chunk in _iter_nonempty_chunks(source):
        block = KernelInputs(layout, chunk).build_sparse_matrix().astype(dtype, copy=False)
        _check_overflow(layout, chunk, block.data)
        blocks.append(block)
    if not blocks:
        return csr_array((0, layout.feature_count), dtype=dtype)
    matrix = blocks[0] if len(blocks) == 1 else vstack(blocks, format="csr")
    matrix.sort_indices()
    return matrix


def _check_out(out: Any, layout: DesignLayout, source: Source, dtype: Any) -> None:
    """Validate `out`, and then all the data, so that an invalid row cannot leave `out` partly written."""
    X = source.batch.X
    row_count = X.shape[0] if hasattr(X, "shape") else source.get_summary().row_count
    shape = (row_count, layout.feature_count)
    if not isinstance(out, Array) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the design matrix has shape {shape}")
    if out.dtype not in (_DTYPES if dtype is None else (dtype,)):
        raise TypeError(f"out has dtype {out.dtype}, but {dtype or 'float64 or float32'} is needed")
    if not (out.flags.c_contiguous and out.flags.writeable and out.flags.aligned):
        raise ValueError("out must be writeable, aligned and in C order")
    if not row_count:
        return
    for chunk in source.iter_chunks():
        if any(np.may_share_memory(out, column) for column in KernelInputs(layout, chunk).arrays.values()):
            raise ValueError("out overlaps X in memory")


def design_matrix(
    basis: Basis, X: Any, *, intercept: bool = True, out: Array | None = None, dtype: Any = None, sparse: bool = False
) -> Any:
    """Φ: a row of features for each row of X.

    Parameters
    ----------
    basis : Basis
        One that learns from data, such as knots or levels, must be bound first.
    X : array, table or large source
    intercept : bool
        Whether a column of ones comes first.
    out : array, optional
        A C-ordered array for the result.
    dtype : float64 or float32, optional
    sparse : bool
        Whether to return a SciPy CSR array.

    Returns
    -------
    array of shape (n, features), lazy on Dask

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Linear(), [[2, 3]])
    array([[1., 2., 3.]])
    """
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype not in _DTYPES:
            raise TypeError(f"dtype must be float64 or float32, not {dtype}")
    intercept = check_bool("intercept", intercept)
    sparse = check_bool("sparse", sparse)
    source = open_source(RawBatch(X), required_keys=list_required_keys(as_basis(basis)))
    layout = DesignLayout.from_basis(resolve_bound_basis(basis, source), intercept)
    if sparse and out is not None:
        raise ValueError("out is not supported with sparse=True")
    if (sparse or out is not None) and is_dask(X):
        raise ValueError("out and sparse=True are not supported when X is a Dask collection")

    if out is not None:
        _check_out(out, layout, source, dtype)
        return _fill_dense_matrix(layout, source, out)
    dtype = dtype or np.float64
    if sparse:
        return _build_sparse_matrix(layout, source, dtype)
    if not hasattr(source.batch.X, "shape") or is_dask(X):  # a stream's row count is unknown, and Dask stays lazy
        return map_rows(source, partial(_build_dense_rows, layout, dtype), (layout.feature_count,), dtype)
    return _fill_dense_matrix(layout, source, np.empty((source.batch.X.shape[0], layout.feature_count), dtype))


def operator(basis: Basis, X: Any, *, intercept: bool = True) -> Any:
    """Φv and Φᵀr without storing Φ. Arrays are not copied, so leave them unchanged.

    Parameters
    ----------
    basis, X, intercept
        As for `fit`, but not on Dask.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator
        Its `basis` is the bound one.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.operator(fp.Linear(), [1, 2]) @ [10, 1]
    array([11., 12.])
    """
    if is_dask(X):
        raise TypeError("X is a Dask collection, but an operator's vectors have a value for each row; use Objective")
    source = open_source(RawBatch(X))
    basis = learn_basis(select_columns(as_basis(basis), source, is_ordered=True), source)
    layout = DesignLayout.from_basis(basis, check_bool("intercept", intercept))
    row_count = source.get_summary().row_count

    def iter_chunks_with_slices() -> Iterator[tuple[Chunk, slice]]:
        start = 0
        for chunk in source.iter_chunks():
            stop = start + chunk.row_count
            if stop <= row_count:  # a source that has grown raises at the end of the pass
                yield chunk, slice(start, stop)
            start = stop

    def multiply(v: Array) -> Array:
        coef = check_finite_array("v", np.ravel(v), copy=False)[layout.positions]
        products = [DesignMatrix(layout, chunk).matvec(coef) for chunk, _ in iter_chunks_with_slices()]
        return products[0] if len(products) == 1 else np.concatenate(products)

    def multiply_transposed(r: Array) -> Array:
        r = check_finite_array("r", np.ravel(r), copy=False)
        product = np.zeros(layout.feature_count)
        for chunk, row_slice in iter_chunks_with_slices():
            product[layout.positions] += DesignMatrix(layout, chunk).transpose_matvec(r[row_slice])
        return product

    shape = (row_count, layout.feature_count)
    linear_operator: Any = LinearOperator(shape, multiply, multiply_transposed, dtype=np.float64)
    linear_operator.basis = basis
    return linear_operator
