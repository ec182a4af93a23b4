"""Run a worker over blocks of rows, in the package's only parallel loop.

The blocks depend only on the shape of the work, so results have the same bits at any thread count.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange, types
from numpy import ndarray as Array

from .blas import limit_blas_threads
from .compiler import Routine, make_caller, routine
from .internals import get_address
from .records import LANES, MIN_ROW_HESSIAN, PAD, Buffer, Int, Matrix, call_worker
from .thread_limiter import ThreadLimiter

INITIAL_HEADER = (0.0, math.inf)  # the start of most accumulators: the loss and the minimum row Hessian
_MAX_BLOCK_COUNT = 64  # and so the most threads that one call can use
_MAX_MAPPED_THREAD_COUNT = 16  # each thread of `map_in_threads` keeps a chunk in memory
_MIN_BLOCK_NANOSECONDS = 60_000  # less work than this does not pay for waking a thread
# What a block's work must add to that for each value that it clears and sums: in its accumulator, and in its scratch.
_ACCUMULATOR_VALUE_NANOSECONDS = 60
_SCRATCH_VALUE_NANOSECONDS = 15
_MAX_CALL_NANOSECONDS = 400_000_000  # Python sees Ctrl-C only between calls
_MAX_ACCUMULATOR_BYTES = 32 << 20  # of all the blocks together
_CACHE_LINE_BYTES = 64

# (worker's slot, program, job, vectors, a tile and an index for each thread, an accumulator for each block, bounds)
_BLOCK_ARGUMENTS = (Int, Buffer, Buffer, Matrix, types.float64[:, :, ::1], types.int32[:, :, ::1], Matrix, Buffer)
_RUN_BLOCKS_SIGNATURE = types.void(*_BLOCK_ARGUMENTS, Int)
_call_run_blocks = make_caller(_RUN_BLOCKS_SIGNATURE)

# Set where the caller already runs one task on each core, as a Dask worker does.
single_threaded: ContextVar[bool] = ContextVar("single_threaded", default=False)
# Called with the number of rows after each call of a kernel.
progress_callback: ContextVar[Callable[[int], None] | None] = ContextVar("progress_callback", default=None)


class LaunchConfig(NamedTuple):
    """A worker, and the memory and time that it needs."""

    worker: Routine
    slot_count: int  # of a tile
    tile_row_count: int
    accumulator_size: int  # the length of a block's result
    nanoseconds: float  # the estimated cost of a row, which sets the number of blocks
    initial_values: tuple[float, ...] = ()  # of the accumulator's first entries; the others start at 0
    batch_size: int = 0  # if set, there is one block, and each call covers a multiple of this many rows
    scratch_size: int = 0  # values after the tile's slots, which each block clears and sums
    silent: bool = False  # whether to omit its rows from the reported progress


@routine(_RUN_BLOCKS_SIGNATURE, from_python=True)
def _run_blocks(
    worker: int,
    program: Array,
    job: Array,
    vectors: Array,
    tiles: Array,
    indices: Array,
    accumulators: Array,
    bounds: Array,
    thread: int,
) -> None:
    """Run one thread's blocks. Block b is the rows from bounds[b] to bounds[b + 1]."""
    thread_count = tiles.shape[0]
    for block in range(thread, accumulators.shape[0], thread_count):
        start, stop = bounds[block], bounds[block + 1]
        call_worker(worker, (program, job, vectors, tiles[thread], indices[thread], accumulators[block], start, stop))


_RUN_BLOCKS = _run_blocks.slot


@routine(types.void(*_BLOCK_ARGUMENTS), calls=(_run_blocks,), from_python=True, parallel=True, allocates=True)
def _run_parallel_loop(
    worker: int,
    program: Array,
    job: Array,
    vectors: Array,
    tiles: Array,
    indices: Array,
    accumulators: Array,
    bounds: Array,
) -> None:
    for thread in prange(tiles.shape[0]):
        _call_run_blocks(_RUN_BLOCKS, (worker, program, job, vectors, tiles, indices, accumulators, bounds, thread))


@routine(types.void(Int, Buffer, Buffer, Matrix, Int, Int, Matrix, Int), from_python=True, allocates=True)
def _run_small_block(
    worker: int,
    program: Array,
    job: Array,
    vectors: Array,
    slot_count: int,
    slot_size: int,
    accumulators: Array,
    row_count: int,
) -> None:
    """Run all the rows as one block. It allocates the tile itself, which is faster than doing so in Python."""
    tile = np.empty((slot_count, slot_size))
    index = np.empty((slot_count, slot_size), np.int32)
    call_worker(worker, (program, job, vectors, tile, index, accumulators[0], 0, row_count))


_thread_limiter = ThreadLimiter(_run_parallel_loop, single_threaded)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_limiter.reset_after_fork)


def _run_in_threads(thread_count: int, arguments: tuple[object, ...]) -> None:
    # Numba's `workqueue` layer aborts when two threads enter it, and the host's threads bypass the limiter.
    # GNU OpenMP hangs in a child whose parent used it, through Numba or any other library.
    if _thread_limiter.is_forked or (numba.threading_layer() == "workqueue" and threading.active_count() > 1):
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(lambda thread: _run_blocks(*arguments, thread), range(thread_count)))
        return
    previous_thread_count = numba.get_num_threads()
    if previous_thread_count == thread_count:
        _run_parallel_loop(*arguments)
        return
    numba.set_num_threads(thread_count)  # for this thread only; idle threads would spin
    try:
        _run_parallel_loop(*arguments)
    finally:
        numba.set_num_threads(previous_thread_count)


@contextlib.contextmanager
def map_in_threads[T](task: Callable[[Any], T], items: Iterator[Any]) -> Iterator[Iterator[T]]:
    """Yield an iterator over task(item), in the order of `items`.

    Each task has one thread, on which its kernels and BLAS calls also run, and a copy of the caller's context
    variables. At most one item more than there are threads is read ahead.
    """
    context = copy_context()

    def run_task(item: Any) -> T:
        with limit_blas_threads():  # a per-thread limit is not inherited from the caller
            return context.copy().run(task, item)

    with _thread_limiter.reserve_threads(_MAX_MAPPED_THREAD_COUNT, math.inf) as thread_count:
        if thread_count == 1:
            yield map(task, items)
            return
        with ThreadPoolExecutor(thread_count) as pool:
            yield pool.map(run_task, items, buffersize=thread_count)


def allocate_aligned(shape: tuple[int, ...], allocate: Callable[..., Array] = np.empty) -> Array:
    """Return a float64 array that starts on a cache line. So do its rows, if their length is a multiple of 8."""
    size = math.prod(shape)
    buffer = allocate(size + LANES)
    start = -get_address(buffer) % _CACHE_LINE_BYTES // 8
    return buffer[start : start + size].reshape(shape)


def _choose_block_count(config: LaunchConfig, row_count: int, accumulator_size: int) -> int:
    """Return the largest power of two for which each block outweighs its overhead, within the limits."""
    min_block_nanoseconds = (
        _MIN_BLOCK_NANOSECONDS
        + _ACCUMULATOR_VALUE_NANOSECONDS * accumulator_size
        + _SCRATCH_VALUE_NANOSECONDS * config.scratch_size
    )
    limit_from_work = int(row_count * config.nanoseconds / min_block_nanoseconds)
    if limit_from_work <= 1 or config.batch_size:
        return 1
    limit_from_memory = max(2, _MAX_ACCUMULATOR_BYTES // (8 * accumulator_size + 1))
    limit = min(limit_from_work, limit_from_memory, _MAX_BLOCK_COUNT, row_count)
    return 1 << (limit.bit_length() - 1)


def run_worker(config: LaunchConfig, program: Array, job: Array, vectors: Array, row_count: int) -> Array:
    """Run `config.worker` over `row_count` rows, and return the accumulators, of shape (blocks, padded size)."""
    worker = config.worker.ensure_compiled()
    report_progress = None if config.silent else progress_callback.get()
    accumulator_size = config.accumulator_size + -config.accumulator_size % LANES
    tile_row_count = min(config.tile_row_count, row_count + -row_count % LANES)
    slot_size = tile_row_count + PAD
    slot_count = config.slot_count + (config.scratch_size + slot_size - 1) // slot_size
    nanoseconds = row_count * config.nanoseconds

    if nanoseconds < _MIN_BLOCK_NANOSECONDS:  # even aligning the arrays would cost more than it saves
        accumulators = np.zeros((1, accumulator_size))
        accumulators[0, : len(config.initial_values)] = config.initial_values
        _run_small_block(worker, program, job, vectors, slot_count, slot_size, accumulators, row_count)
        if report_progress is not None:
            report_progress(row_count)
        return accumulators

    block_count = _choose_block_count(config, row_count, accumulator_size)
    rows_per_call = max(int(_MAX_CALL_NANOSECONDS / config.nanoseconds), block_count * tile_row_count)
    rows_per_call += -rows_per_call % (config.batch_size or 1)
    accumulators = allocate_aligned((block_count, accumulator_size), np.zeros)
    accumulators[:, : len(config.initial_values)] = config.initial_values
    threads = (
        _thread_limiter.reserve_threads(block_count, nanoseconds) if block_count > 1 else contextlib.nullcontext(1)
    )
    with threads as thread_count:
        tiles = allocate_aligned((thread_count, slot_count, slot_size))
        indices = np.empty(tiles.shape, np.int32)
        for start in range(0, row_count, rows_per_call):
            call_row_count = min(rows_per_call, row_count - start)
            bounds = [start + call_row_count * block // block_count for block in range(block_count + 1)]
            arguments = (worker, program, job, vectors, tiles, indices, accumulators, np.array(bounds, np.int64))
            if thread_count == 1:
                _run_blocks(*arguments, 0)
            else:
                _run_in_threads(thread_count, arguments)
            if report_progress is not None:
                report_progress(call_row_count)
    return accumulators


def sum_blocks(blocks: Array, previous: Array | None = None) -> Array:
    """Add accumulators that start with `INITIAL_HEADER` into blocks[0], in order, and then `previous`."""
    total: Array = blocks[0]
    if len(blocks) == 1 and previous is None:
        return total
    addends = list(blocks[1:])
    if previous is not None:
        addends.append(previous)
    for block in addends:
        min_row_hessian = min(total[MIN_ROW_HESSIAN], block[MIN_ROW_HESSIAN])
        total += block
        total[MIN_ROW_HESSIAN] = min_row_hessian
    return total
