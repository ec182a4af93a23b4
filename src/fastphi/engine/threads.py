"""Threads and progress reports for the layers above `engine`, which import no kernel."""

import contextlib
from collections.abc import Callable, Iterator

from ..kernels.runtime.blas import limit_blas_threads
from ..kernels.runtime.launch import map_in_threads, progress_callback

__all__ = ["limit_blas_threads", "map_in_threads", "track_progress"]


@contextlib.contextmanager
def track_progress(callback: Callable[[int], None] | None) -> Iterator[None]:
    """Call `callback(row_count)` after each call of a kernel in this context. None disables the reports."""
    token = progress_callback.set(callback)
    try:
        yield
    finally:
        progress_callback.reset(token)
