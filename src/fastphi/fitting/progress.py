"""A progress bar that, by default, appears only in a long fit."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self

lazy from tqdm.auto import tqdm

from ..engine.threads import track_progress
from ..sources import Source

_DELAY_SECONDS = 2.0


class Progress:
    """A context manager that shows the passes over a source.

    With `is_enabled` None, the bar appears after a delay, and only on a terminal or in a notebook.
    """

    def __init__(self, source: Source, is_enabled: bool | None) -> None:
        self._source = source
        self._is_enabled = is_enabled
        self._display_time = time.monotonic() + (0 if is_enabled else _DELAY_SECONDS)
        self._stage_label = ""
        self._pass_count = 0
        self._processed_row_count = 0  # in the current pass
        self._total_row_count: int | None = None
        self._bar: Any = None
        self._lock = threading.Lock()  # chunks may be processed in several threads
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        is_disabled = self._is_enabled is False
        self._source.on_pass = None if is_disabled else self.start_pass
        self._exit_stack.enter_context(track_progress(None if is_disabled else self.advance))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._source.on_pass = None
        if self._bar is not None:
            self._bar.close()

    def start_pass(self, total_row_count: int | None) -> None:
        self._pass_count += 1
        self._processed_row_count = 0
        self._total_row_count = total_row_count
        self.advance(0)

    def track_strengths[T](self, stage: str, items: Iterable[T], strength_count: int) -> Iterator[T]:
        """Yield one item for each strength of a path, and show the stage and the item's number."""
        for number, item in enumerate(items, start=1):
            self._stage_label = f"{stage}, strength {number} of {strength_count}, "
            if self._is_enabled is not False:
                self.advance(0)
            yield item

    def advance(self, row_count: int) -> None:
        with self._lock:
            self._processed_row_count += row_count
            if self._bar is None and time.monotonic() >= self._display_time:
                self._bar = _create_bar(is_forced=bool(self._is_enabled))
            if self._bar is not None:
                self._update_bar()

    def _update_bar(self) -> None:
        self._bar.total = self._total_row_count
        self._bar.desc = f"fastphi, {self._stage_label}pass {self._pass_count}"
        row_count = min(self._processed_row_count, self._total_row_count or self._processed_row_count)
        self._bar.update(row_count - self._bar.n)


def _create_bar(*, is_forced: bool) -> Any:
    # tqdm's default lock would fix multiprocessing's start method, and its monitor thread would outlive the fit.
    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    disable = False if is_forced else None  # with None, tqdm draws only on a terminal or in a notebook
    return bar_class(desc="fastphi", unit=" rows", unit_scale=True, leave=False, disable=disable, miniters=0)
