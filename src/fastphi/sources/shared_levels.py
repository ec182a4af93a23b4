"""Send the levels of large categories to Dask's workers once, and let the tasks of every pass refer to them.

A worker then also indexes those levels once, and not for each partition and pass.
"""

import io
import pickle
import uuid
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import cloudpickle

from .levels import Levels

_MIN_SHARED_LEVEL_COUNT = 10_000  # fewer levels are unpickled in less time than Dask takes to schedule a task


class SharedLevels:
    """The large ones among some `Levels`. It is not a collection, since Dask would traverse one."""

    def __init__(self, candidates: Iterable[Levels] = ()) -> None:
        self.items = [levels for levels in candidates if len(levels) >= _MIN_SHARED_LEVEL_COUNT]

    def find_index(self, value: Any) -> int | None:
        return self.items.index(value) if type(value) is Levels and value in self.items else None


class PickledTask:
    """A task that stays serialised on the scheduler, which would otherwise pickle it again for each partition.

    The pickle holds only references to the `shared` levels, so each call supplies the worker's copy of them.
    """

    def __init__(self, task: Callable[..., Any], shared: SharedLevels) -> None:
        self._task: Any = task
        self._shared = shared
        self._token = uuid.uuid4().hex  # saves Dask from hashing the task

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getstate__(self) -> dict[str, Any]:
        return {"_task": None, "_pickle": self._pickle, "_token": self._token}

    @cached_property
    def _pickle(self) -> bytes:
        buffer = io.BytesIO()
        pickler = cloudpickle.Pickler(buffer)
        if self._shared.items:
            pickler.persistent_id = self._shared.find_index
        pickler.dump(self._task)
        return buffer.getvalue()

    def __call__(self, shared: SharedLevels, *arguments: Any) -> Any:
        if self._task is None:
            unpickler = pickle.Unpickler(io.BytesIO(self._pickle))
            unpickler.persistent_load = shared.items.__getitem__  # type: ignore[method-assign,assignment]
            self._task = unpickler.load()
        return self._task(*arguments)
