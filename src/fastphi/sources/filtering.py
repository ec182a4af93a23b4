"""Restrict a source to the rows that a function selects from each chunk."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .base import RowTask, Source
from .chunk import Chunk
from .data_summary import DataSummary
from .local import MemorySource


def filter_rows(source: Source, select_rows: Callable[[Chunk], Chunk]) -> Source:
    """Return a source of the rows that `select_rows` takes from each chunk. Rows in memory are copied."""
    if source.is_in_memory:
        return MemorySource.from_chunk(select_rows(source.get_first_chunk()), source.reader)
    return _FilteredSource(source, select_rows)


def _apply_to_selection[T](select_rows: Callable[[Chunk], Chunk], task: Callable[[Chunk], T], chunk: Chunk) -> list[T]:
    """Return a list of the task's one result, or an empty list if no row is selected."""
    selection = select_rows(chunk)
    return [task(selection)] if selection.row_count else []


def _combine_optional[T](combine: Callable[[T, T], T], left: list[T], right: list[T]) -> list[T]:
    return [combine(left[0], right[0])] if left and right else left or right


class _FilteredSource(Source):
    """Some rows of a source that is not in memory. They are selected again in every pass."""

    def __init__(self, parent: Source, select_rows: Callable[[Chunk], Chunk]) -> None:
        super().__init__(parent.batch, parent.schema.typed_keys, parent.has_vector_target)
        self._parent = parent
        self._select_rows = select_rows
        self.reader = parent.reader
        self.is_remote = parent.is_remote
        self.is_persisted = parent.is_persisted
        summarize = partial(DataSummary.from_chunk, target=self.reader.target)
        self._summary = self.reduce(summarize, DataSummary.merge, is_io_bound=True)

    def _reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        filtered_task = partial(_apply_to_selection, self._select_rows, task)
        return self._parent.reduce(filtered_task, partial(_combine_optional, combine), is_io_bound=False)[0]

    def draw_subsample(self) -> Source:
        """Return a subsample of the unfiltered rows, which suffices for a starting point or an approximate Hessian."""
        return self._parent.draw_subsample()

    def get_first_chunk(self) -> Chunk:
        return self._parent.get_first_chunk()

    def iter_chunks(self) -> Iterator[Chunk]:
        raise NotImplementedError

    def map_rows(self, task: RowTask, row_shape: tuple[int, ...], dtype: Any) -> Any:
        raise NotImplementedError

    def _discard_cached_chunks(self) -> None:
        """This source caches no chunks."""
