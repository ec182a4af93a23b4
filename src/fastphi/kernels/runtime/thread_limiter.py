"""Decide how many threads a call may use, given the host's limits, other calls, forks and contention."""

import contextlib
import functools
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import numba
from threadpoolctl import ThreadpoolController

from .compiler import Routine
from .internals import compiler_lock, disable_pool_process_lock, is_pool_started

_STALL_NANOSECONDS = 8_000_000  # about what a call loses when one of its threads must wait for a core
_MIN_STALL_NANOSECONDS = 2_000_000  # a smaller overrun may be an error of the cost estimate
_CONTENTION_BACKOFF_NANOSECONDS = 200_000_000  # after a stall, short calls stay on one thread for this long
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the process flags in /proc/self/stat


def _is_forked() -> bool:
    """Return whether this process was forked, perhaps before this module was imported."""
    with contextlib.suppress(OSError):
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        process_flags = int(fields_after_name[6])
        if process_flags & _FORKED_WITHOUT_EXEC:
            return True
    return multiprocessing.parent_process() is not None and multiprocessing.get_start_method(True) != "spawn"


def _start_pool() -> None:
    """Start Numba's pool, and restore OpenMP's thread count, which that overwrites."""
    with compiler_lock, ThreadpoolController().select(user_api="openmp").limit():
        disable_pool_process_lock()
        numba.get_num_threads()


@functools.cache
def _count_usable_cpus() -> int:
    """Return the CPU count under a cgroup quota, which Numba's default ignores."""
    with compiler_lock:  # a forked child must not inherit an unfinished import
        import joblib  # on first use, since the import is slow and sets an environment variable

    return int(joblib.cpu_count())


def get_max_thread_count() -> int:
    """Return Numba's thread count. Unless NUMBA_NUM_THREADS is set, OMP_NUM_THREADS or else the CPU quota caps it."""
    thread_count = int(numba.get_num_threads())
    if "NUMBA_NUM_THREADS" in os.environ:
        return thread_count
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limit = int(openmp_limit) if openmp_limit.isdigit() else _count_usable_cpus()
    return max(1, min(thread_count, limit))


class ThreadLimiter:
    """Gives the threads to one call at a time. Calls that overlap it run on their caller's thread."""

    def __init__(self, parallel_loop: Routine, single_threaded: ContextVar[bool]) -> None:
        self.is_forked = _is_forked()
        self._parallel_loop = parallel_loop
        self._single_threaded = single_threaded
        self.lock = threading.Lock()
        self._contended_until = 0

    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        self.is_forked = True

    @contextlib.contextmanager
    def reserve_threads(self, task_count: int, nanoseconds: float) -> Iterator[int]:
        """Yield the thread count for `task_count` tasks that take an estimated `nanoseconds` in all."""
        lock = self.lock  # a fork replaces the attribute
        is_short = nanoseconds < _STALL_NANOSECONDS
        is_contended = is_short and time.monotonic_ns() < self._contended_until
        if is_contended or self._single_threaded.get() or not lock.acquire(blocking=False):
            yield 1
            return
        try:
            if not is_pool_started():
                _start_pool()
            thread_count = min(task_count, get_max_thread_count())
            if thread_count > 1 and not self.is_forked:
                self._parallel_loop.ensure_compiled()  # before the clock starts, so that it is not taken for a stall
            start_time = time.perf_counter_ns()
            yield thread_count
            # Other threads may occupy the cores: those of BLAS spin for a while after the caller's last product.
            if is_short and time.perf_counter_ns() - start_time > _MIN_STALL_NANOSECONDS + 2 * nanoseconds:
                self._contended_until = time.monotonic_ns() + _CONTENTION_BACKOFF_NANOSECONDS
        finally:
            lock.release()
