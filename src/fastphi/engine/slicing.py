"""Split a chunk into slices of rows, so that a pass's temporary arrays stay small."""

from collections.abc import Iterator

from ..sources.chunk import Chunk

SLICE_VALUE_COUNT = 1 << 18  # float64 values in a temporary matrix: 2 MB, about the size of an L2 cache
SLICE_ROW_COUNT = 1 << 16  # for passes that hold only a few values for each row
PARENT_KEY = "parent"  # in the cache of a slice: the chunk that it is part of
_MIN_SLICE_ROW_COUNT = 256  # with fewer rows, the Python overhead of each slice dominates


def iter_row_slices(chunk: Chunk, row_count: int | None = None) -> Iterator[Chunk]:
    """Yield consecutive slices of at most `row_count` rows, which share the chunk's lookup tables.

    A pass over a slice copies or sums a value for each level, so by default a slice has at least that many rows.
    """
    if row_count is None:
        row_count = max(SLICE_ROW_COUNT, sum(len(labels.levels) for labels in chunk.label_columns.values()))
    if 0 < chunk.row_count <= row_count:
        yield chunk
        return
    for start in range(0, chunk.row_count, row_count):
        chunk_slice = chunk.take(slice(start, start + row_count))
        chunk_slice.cache[PARENT_KEY] = chunk
        yield chunk_slice


def iter_matrix_slices(column_count: int, chunk: Chunk) -> Iterator[tuple[slice, Chunk]]:
    """Yield (row range, those rows), sized for a temporary matrix with `column_count` columns."""
    row_count = max(_MIN_SLICE_ROW_COUNT, SLICE_VALUE_COUNT // max(1, column_count))
    for start in range(0, chunk.row_count, row_count):
        row_slice = slice(start, start + row_count)
        yield row_slice, chunk.take(row_slice) if chunk.row_count > row_count else chunk
