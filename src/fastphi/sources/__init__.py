"""Data sources: arrays, tables, files, chunk functions and Dask collections. All validation of data happens here."""

from collections.abc import Collection, Iterator

from .base import Source
from .columns import is_instance
from .frames import as_frame, is_dask, unwrap_xarray
from .local import FunctionSource, MemorySource, SlicedSource, needs_slices
from .reader import RawBatch
from .schema import Key
lazy from .datasets import DatasetSource
lazy from .distributed import DaskSource

__all__ = ["Source", "is_dask", "open_source"]


def open_source(batch: RawBatch, *, drop_missing: bool = False, required_keys: Collection[Key] = ()) -> Source:
    """Wrap the user's data in the source that suits the type of X.

    `required_keys` are the columns that will be read, if the caller knows them.
    """
    if is_dask(batch.X):
        return DaskSource(batch)
    batch = RawBatch(*map(unwrap_xarray, batch))
    for name, value in zip(RawBatch._fields, batch, strict=True):
        if is_instance(value, "dask.dataframe", "Series", "DataFrame"):
            raise TypeError(f"{name} is a Dask frame but X is not, so their rows may be misaligned; compute it first")
    if is_instance(batch.X, "pyarrow.dataset", "Dataset"):
        return DatasetSource(batch)
    if isinstance(batch.X, Iterator):
        raise TypeError(
            "X is a one-shot iterator, and a fit may need several passes; "
            "pass a function that returns a fresh iterator of (X, y) chunks"
        )
    if callable(batch.X):
        return FunctionSource(batch)
    frame = as_frame(batch.X, "X", required_keys)
    return SlicedSource(batch, frame) if needs_slices(batch, drop_missing) else MemorySource(batch, frame)
