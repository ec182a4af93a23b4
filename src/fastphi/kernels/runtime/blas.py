"""Limit BLAS to one thread while kernels run, since its idle threads spin on the cores that the kernels need."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

_lock = threading.RLock()  # a fork waits for it, so a child never inherits threadpoolctl's locks in the locked state
_active_limiters: list[Any] = []


@functools.cache
def _get_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the BLAS libraries that are multithreaded in this thread to one thread, and restore only those.

    The limit of MKL, and of OpenBLAS on OpenMP, is per thread, so each thread must set it. That of other libraries
    is process-wide, so a call that overlaps an earlier one finds it at 1 and must not restore that value later.
    """
    limiter = None
    try:
        with _lock:
            controller = _get_controller()
            paths = [library.filepath for library in controller.lib_controllers if library.num_threads != 1]
            if paths:
                limiter = controller.select(filepath=paths).limit(limits=1).__enter__()
                _active_limiters.append(limiter)
        yield
    finally:
        with _lock:
            if limiter is not None and limiter in _active_limiters:  # a forked child has restored it already
                _active_limiters.remove(limiter)
                limiter.__exit__(None, None, None)


def _restore_limits_after_fork() -> None:
    # Leaving a context, even one with no library, releases this thread's claim on a process-wide limit.
    while _active_limiters:
        with _get_controller().select(user_api="none").limit():
            _active_limiters.pop().restore_original_limits()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_restore_limits_after_fork)
