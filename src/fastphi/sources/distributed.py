"""Dask collections: each partition is a chunk, read and reduced on the workers.

Dask optimises each collection separately: it may fuse one's partitions, and it gives each its own run of a shuffle,
whose row order is not fixed. So several collections are read from their unoptimised graphs, which share every step.
"""

import contextlib
import copy
import itertools
import math
import operator
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
lazy import pandas as pd

from ..kernels.runtime.blas import limit_blas_threads
from ..kernels.runtime.launch import single_threaded
from .base import RowTask, Source
from .chunk import Chunk, Interval, RowLocator
from .data_summary import DataSummary
from .frames import Frame, as_frame, describe_xarray, is_chunked_xarray, is_dask, require_aligned, unwrap_xarray
from .local import is_vector
from .reader import RawBatch, Reader, as_matching_frame, is_data
from .sampling import SAMPLE_ROW_COUNT, RowSample
from .schema import Key, get_data_positions, make_keys
from .shared_levels import PickledTask, SharedLevels

_FAN_IN = 8  # the number of results that one task merges
_PARTITION_INDEX_SHIFT = 36  # partition lengths may be unknown, so partition k numbers its rows from k·2³⁶
_FIRST_CHUNK_ROW_COUNT = 128  # enough to find units and probe a function, and cheap to transfer
# The names of graph steps that leave the rows in no fixed order. It excludes the disk shuffle's inner steps, which get
# new names at every call, and the steps of an array's shuffle, which is indexing in a fixed order.
_SHUFFLE_PATTERN = re.compile(r"shuffle-(?!partition|taker|sorter|split)|hash-?join")


class DaskSource(Source):
    is_remote = True
    _sampled_fraction = 1.0  # the fraction of each partition's rows that a pass uses
    _shared_levels = SharedLevels()
    _shared_levels_argument: Any = _shared_levels  # for tasks: that object, or a reference to the workers' copy

    def __init__(self, batch: RawBatch) -> None:
        frames = _describe_arguments(batch)
        require_aligned(frames)
        self._is_xarray = is_chunked_xarray(batch.X)
        batch = RawBatch(*(value.data if is_chunked_xarray(value) else unwrap_xarray(value) for value in batch))
        X = batch.X
        if not isinstance(X, da.Array):
            X = X.to_frame() if X.ndim == 1 else X
            keys = make_keys(list(X.columns))
        elif X.ndim not in (1, 2):
            raise ValueError(f"X must be 1-D or 2-D, but has shape {X.shape}")
        elif self._is_xarray:
            keys = frames["X"].keys
        else:
            keys = tuple(range(X.shape[1] if X.ndim == 2 else 1))
        has_vector_target = batch.y.ndim == 1 if is_dask(batch.y) else is_vector(batch.y)
        super().__init__(batch._replace(X=X), keys, has_vector_target)
        self._partition_lengths = X.chunks[0] if isinstance(X, da.Array) else (np.nan,)
        self._has_known_lengths = not np.isnan(sum(self._partition_lengths))
        self.is_persisted = "distributed" in sys.modules and bool(sys.modules["distributed"].futures_of(X))

    def select(self, reader: Reader, *, keep_sample: bool = False, is_ordered: bool = False) -> None:
        X = self.batch.X
        shape = X.shape if isinstance(X, da.Array) else ("n", len(X.columns))
        reader.build_schema(self.schema.typed_keys, shape)  # refuses a wrong column count before any task runs
        super().select(replace(reader, computes_fingerprint=not self.is_persisted), keep_sample=keep_sample)
        vars(self).pop("_partitions", None)  # they hold only the columns of the previous reader

    def _discard_cached_chunks(self) -> None:
        vars(self).pop("_first_chunk", None)

    def _select_used_columns(self) -> Any:
        X = self.batch.X
        if isinstance(X, da.Array) or not self.reads_by_name:
            return X
        return X[[X.columns[position] for position in self.list_used_positions()]]

    @cached_property
    def _partitions(self) -> list[tuple[Any, ...]]:
        """For each partition, its block of every field of `RawBatch`."""
        arguments = self.batch._replace(X=self._select_used_columns())._asdict()
        collections = {name: value for name, value in arguments.items() if is_dask(value)}
        if len(collections) > 1:
            _require_same_shuffles(collections)
        may_optimize = len(collections) == 1 or self._has_known_lengths
        x_blocks = self._split_collection(arguments.pop("X"), "X", may_optimize)
        if self._is_xarray:
            attach_keys = dask.delayed(partial(_attach_keys, self.schema.typed_keys), name=_make_task_name("keys"))
            x_blocks = [attach_keys(block) for block in x_blocks]
        argument_blocks = [
            self._split_argument(value, name, may_optimize, len(x_blocks)) for name, value in arguments.items()
        ]
        return list(zip(x_blocks, *argument_blocks, strict=True))

    def _split_argument(self, value: Any, name: str, may_optimize: bool, partition_count: int) -> list[Any]:
        """Return one block of an argument for each partition of X."""
        if not is_data(value):
            return [value] * partition_count
        if not is_dask(value):
            return self._split_local_argument(value, name)
        blocks = self._split_collection(value, name, may_optimize)
        if len(blocks) != partition_count:
            raise ValueError(
                f"{name} has {len(blocks)} partitions, but X has {partition_count}; pass one frame and name columns"
            )
        return blocks

    def _require_known_lengths(self, name: str) -> None:
        if not self._has_known_lengths:
            raise TypeError(
                f"{name} must be a column name or a Dask collection, since X's partitions have unknown lengths"
            )

    def _split_local_argument(self, value: Any, name: str) -> list[Any]:
        self._require_known_lengths(name)
        frame = as_matching_frame(value, name, self.batch.X.shape)
        boundaries = np.cumsum([0, *self._partition_lengths]).tolist()
        if len(frame.keys) == 1:  # the column keeps its type, which may declare an order of levels
            return [frame.slice(start, stop).column(0) for start, stop in itertools.pairwise(boundaries)]
        if not isinstance(value, np.ndarray):
            value = np.column_stack([frame.column(position) for position in get_data_positions(frame.keys)])
        return np.split(value, boundaries[1:-1])

    def _split_collection(self, collection: Any, name: str, may_optimize: bool) -> list[Any]:
        """Return the delayed blocks of a Dask collection. An array is first rechunked like the rows of X."""
        if not isinstance(collection, da.Array):
            return list(collection.to_delayed(optimize_graph=may_optimize and not self._has_known_lengths))
        chunks: dict[int, Any] = {axis: -1 for axis in range(1, collection.ndim) if collection.numblocks[axis] > 1}
        if self._has_known_lengths and not np.isnan(collection.shape[0]):
            if collection.shape[0] != sum(self._partition_lengths):
                raise ValueError(
                    f"{name} has shape {collection.shape}, but X has shape {self.batch.X.shape}: the rows must match"
                )
            chunks[0] = self._partition_lengths
        if chunks:
            collection = collection.rechunk(chunks)
        return list(np.ravel(collection.to_delayed(optimize_graph=may_optimize)))

    def _share_known_levels(self) -> None:
        """Send the reader's large `Levels` to the workers, unless they already hold them."""
        shared = SharedLevels(self.reader.known_levels.values())
        if shared.items != self._shared_levels.items:
            self._shared_levels = shared
            with _allow_large_graph(shared):
                self._shared_levels_argument = dask.delayed(shared, name=_make_task_name("levels")).persist()

    def _delay_partition_task(self, task: _PartitionTask, purpose: str) -> Callable[..., Any]:
        """Return a function from a partition's index and blocks to the delayed result of `_process_partition`."""
        self._share_known_levels()
        task_argument = _embed_task(partial(_process_partition, task), self._shared_levels)
        return partial(_delay_call(purpose), task_argument, self._shared_levels_argument)

    def _reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        if self._sampled_fraction != 1:
            task = partial(_apply_to_subsample, self._sampled_fraction, task)
        partition_task = _PartitionTask(
            self.reader,
            task,
            bounds=self._get_trusted_bounds(),
            builds_summary=self._summary is None,
            keeps_sample=self.keeps_sample,
        )
        process = self._delay_partition_task(partition_task, "chunk")
        merge = dask.delayed(partial(_merge_results, combine), name=_make_task_name("merge"))
        results = [process(index, *blocks) for index, blocks in enumerate(self._partitions)]
        while len(results) > _FAN_IN:
            results = [merge(*group) for group in itertools.batched(results, _FAN_IN, strict=False)]
        with _allow_large_graph(self._shared_levels):
            total = _merge_results(combine, *dask.compute(*results))
        if total is None:
            raise self.make_no_rows_error()
        self._require_same_rows(total.row_count, total.fingerprint, "leave files unchanged, or persist the collection")
        self._store_summary(total.summary)
        value: T = total.value
        return value

    def draw_subsample(self) -> Source:
        """Return a source that draws the subsample again in each pass, so that the rows stay on the workers."""
        summary = self.get_summary()
        self._share_known_levels()
        subsample = copy.copy(self)
        subsample._sampled_fraction = SAMPLE_ROW_COUNT / summary.row_count
        subsample._summary = replace(
            summary, weight_summary=replace(summary.weight_summary, row_count=SAMPLE_ROW_COUNT)
        )
        return subsample

    def iter_chunks(self) -> Iterator[Chunk]:
        raise ValueError('solver="sgd" is sequential, so it cannot run on Dask; use solver="lbfgs"')

    @cached_property
    def _first_chunk(self) -> Chunk:
        partition_task = _PartitionTask(self.reader, _take_strided_rows)
        process = self._delay_partition_task(partition_task, "first")
        for index, blocks in enumerate(self._partitions):
            result = process(index, *blocks).compute()
            if result is not None:
                chunk: Chunk = result.value
                return chunk
        raise self.make_no_rows_error()

    def get_first_chunk(self) -> Chunk:
        return self._first_chunk

    def map_rows(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a lazy result. A frame gives a Series or a frame, whose rows stay aligned through a shuffle."""
        if len(row_shape) > 1 or any(isinstance(value, da.Array) for value in self.batch):
            return self._map_to_array(task, row_shape, dtype)
        return self._map_to_frame(task, row_shape, dtype)

    def _embed_row_task(self, task: RowTask) -> tuple[Any, Any]:
        """Return `_map_partition` of `task` and its shared levels. These are not persisted, as the result is lazy."""
        shared = SharedLevels(self.reader.known_levels.values())
        levels_argument = dask.delayed(shared, name=_make_task_name("levels")) if shared.items else shared
        return _embed_task(partial(_map_partition, task), shared), levels_argument

    def _map_to_array(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        apply_task = partial(_delay_call("rows"), *self._embed_row_task(task))
        is_array = isinstance(self.batch.X, da.Array)
        lengths = self._partition_lengths if is_array else [np.nan] * len(self._partitions)
        results = [
            da.from_delayed(apply_task(index, *blocks), (lengths[index], *row_shape), dtype)
            for index, blocks in enumerate(self._partitions)
        ]
        return da.concatenate(results)

    def _map_to_frame(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        X, *arguments = self.batch
        for name, value in self.batch._asdict().items():
            if is_data(value) and not is_dask(value):
                self._require_known_lengths(name)
        # Dask shuffles once for all the columns that are requested by name, so request each of them.
        shuffled_columns = [X[name] for name in X.columns] if _find_shuffles(X) else []
        meta = _to_pandas(np.empty((0, *row_shape), dtype), dask.dataframe.utils.make_meta(X).index)
        mapper_arguments = (*self._embed_row_task(task), *arguments, *shuffled_columns)
        return self._select_used_columns().map_partitions(_map_frame_partition, *mapper_arguments, meta=meta)


# Building the graph


def _make_task_name(purpose: str) -> str:
    return f"fastphi-{purpose}-{uuid.uuid4().hex}"


def _delay_call(purpose: str) -> Any:
    """Return a function from a callable and its arguments to the delayed result."""
    return dask.delayed(operator.call, name=_make_task_name(purpose))


def _embed_task(task: Callable[..., Any], shared: SharedLevels) -> Any:
    """Return `task` as an argument for the tasks of all partitions.

    With many levels, it holds arrays with an entry for each. It is then a node of the graph, which each worker receives
    and unpickles once.
    """
    pickled_task = PickledTask(task, shared)
    return dask.delayed(pickled_task, name=_make_task_name("task")) if shared.items else pickled_task


def _allow_large_graph(shared: SharedLevels) -> contextlib.AbstractContextManager[Any]:
    """Silence Dask's advice to keep data out of the graph, if the graph is large because of a model's levels."""
    if not shared.items:
        return contextlib.nullcontext()
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"})


def _describe_arguments(batch: RawBatch) -> dict[str, Frame]:
    """Return frames of the arguments whose row labels are available in this process."""
    return {
        name: describe_xarray(value) if is_chunked_xarray(value) else as_frame(value, name)
        for name, value in batch._asdict().items()
        if is_chunked_xarray(value) or (is_data(value) and not is_dask(value))
    }


def _find_shuffles(collection: Any) -> set[str]:
    """Return the names of the steps in a collection's graph that leave the rows in no fixed order."""
    names = {key[0] if isinstance(key, tuple) else key for key in collection.__dask_graph__()}
    return set(filter(_SHUFFLE_PATTERN.search, names))


def _require_same_shuffles(collections: dict[str, Any]) -> None:
    first_name, *other_names = collections
    expected_shuffles = _find_shuffles(collections[first_name])
    for name in other_names:
        if _find_shuffles(collections[name]) != expected_shuffles:
            raise ValueError(
                f"{name} and {first_name} come from different runs of a Dask shuffle, so their rows are misaligned; "
                "pass one frame and name its columns, or persist the frame first"
            )


# Tasks that run on the workers


class _PartitionTask(NamedTuple):
    reader: Reader
    function: Callable[[Chunk], Any]
    bounds: dict[Key, Interval] | None = None
    builds_summary: bool = False
    keeps_sample: bool = False


class _PartitionResult(NamedTuple):
    value: Any
    summary: DataSummary | None
    row_count: int
    fingerprint: int


@contextlib.contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    """Run kernels and BLAS on one thread, since Dask already runs one task on each core."""
    token = single_threaded.set(True)
    try:
        with limit_blas_threads():
            yield
    finally:
        single_threaded.reset(token)


def _process_partition(task: _PartitionTask, index: int, *blocks: Any) -> _PartitionResult | None:
    """Read a partition and apply the task to it. Return None if it has no rows."""
    with _limit_to_one_thread():
        chunk = task.reader.read(RawBatch(*blocks), RowLocator(f"partition {index}"), task.bounds)
        if not chunk.row_count:
            return None
        summary = None
        if task.builds_summary:
            sample = RowSample.draw(chunk, index << _PARTITION_INDEX_SHIFT, 0) if task.keeps_sample else None
            summary = DataSummary.from_chunk(chunk, task.reader.target, sample)
        return _PartitionResult(task.function(chunk), summary, chunk.row_count, chunk.fingerprint)


def _merge_results(combine: Callable[[Any, Any], Any], *results: _PartitionResult | None) -> _PartitionResult | None:
    total = None
    with _limit_to_one_thread():
        for result in filter(None, results):
            if total is None:
                total = result
                continue
            summary = total.summary.merge(result.summary) if total.summary and result.summary else None
            total = _PartitionResult(
                combine(total.value, result.value),
                summary,
                total.row_count + result.row_count,
                total.fingerprint + result.fingerprint,
            )
    return total


def _take_strided_rows(chunk: Chunk) -> Chunk:
    return chunk.take(np.arange(0, chunk.row_count, chunk.row_count // _FIRST_CHUNK_ROW_COUNT | 1))


def _apply_to_subsample[T](fraction: float, task: Callable[[Chunk], T], chunk: Chunk) -> T:
    return task(chunk.draw_subsample(math.ceil(fraction * chunk.row_count)))


def _attach_keys(keys: tuple[Key, ...], block: Any) -> Frame:
    return as_frame(block, "X")._replace(keys=keys)


def _map_partition(task: RowTask, index: int, *blocks: Any) -> Any:
    with _limit_to_one_thread():
        return task(RawBatch(*blocks), RowLocator(f"partition {index}"))


def _to_pandas(values: Any, index: Any) -> Any:
    return (pd.Series if values.ndim == 1 else pd.DataFrame)(values, index, copy=False)


def _map_frame_partition(
    X: Any, task: PickledTask, shared: SharedLevels, *arguments: Any, partition_info: Any = None
) -> Any:
    index = partition_info["number"] if partition_info else 0
    batch_arguments = arguments[: len(RawBatch._fields) - 1]  # any others are the shuffled columns
    return _to_pandas(task(shared, index, X, *batch_arguments), X.index)
