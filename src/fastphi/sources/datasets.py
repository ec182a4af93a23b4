"""Arrow datasets, such as directories of Parquet files, read in bounded memory."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from ..kernels.runtime.launch import map_in_threads
from .arrow import get_column_keys
from .base import combine_pairwise
from .chunk import Chunk, RowLocator
from .frames import Frame
from .local import StreamSource, is_vector
from .reader import RawBatch
from .schema import make_keys

_CHUNK_VALUE_COUNT = 1 << 22  # 32 MB of float64
_MIN_CHUNK_ROW_COUNT = 4096  # amortises the overhead for each column of a wide table
_PREFETCH_COUNT = 2  # chunks that are decoded while one is in use
_LOCAL_BUFFER_SIZE = 1 << 16  # pages larger than the buffer are read without a copy
_REMOTE_BUFFER_SIZE = 1 << 20  # remote stores have a cost for each request
_SUPPORTED_SCAN_OPTIONS = ("pre_buffer", "use_buffered_stream", "buffer_size", "page_checksum_verification")

type _FragmentTables = Iterator[tuple[Any, Any]]  # pairs of a fragment and a table or record batch read from it


class DatasetSource(StreamSource):
    def __init__(self, batch: RawBatch) -> None:
        super().__init__(batch, get_column_keys(batch.X.schema), is_vector(batch.y))
        self._file_versions: dict[str, tuple[int, int]] = {}  # size and modification time, by path

    def _reduce_io_bound[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        """Give each chunk one thread. Threads that shared a chunk would stall whenever Arrow's readers took a core."""
        chunks = self.iter_chunks()
        first_chunks = list(itertools.islice(chunks, 2))
        if len(first_chunks) == 1:
            return task(first_chunks[0])
        chunks = itertools.chain(iter(first_chunks), chunks)
        del first_chunks  # so that their memory is released during the pass
        with map_in_threads(task, chunks) as results:
            return combine_pairwise(results, combine)

    def iter_batches(self) -> Iterator[tuple[RawBatch, RowLocator]]:
        current_path = ""
        first_row = 0
        for fragment, table in self._read_tables():
            path = getattr(fragment, "path", "the dataset")
            if path != current_path:
                current_path = path
                first_row = 0
                self._require_unchanged(fragment)
            yield RawBatch(_convert_numeric_table(table)), RowLocator(path, first_row)
            first_row += table.num_rows

    def _require_unchanged(self, fragment: Any) -> None:
        if getattr(fragment, "filesystem", None) is None:
            return
        file_info = fragment.filesystem.get_file_info(fragment.path)
        version = file_info.size, file_info.mtime_ns
        if self._file_versions.setdefault(fragment.path, version) != version:
            raise ValueError(f"the data changed between passes: {fragment.path} was modified")

    def _read_tables(self) -> _FragmentTables:
        """Read the used columns. A threaded scanner of the whole dataset would read ahead without bound."""
        dataset = self.batch.X
        positions = self.list_used_positions() if self.reads_by_name else self.schema.data_positions
        names = [str(self.schema.keys[position]) for position in positions]
        chunk_row_count = max(_MIN_CHUNK_ROW_COUNT, _CHUNK_VALUE_COUNT // len(names))
        scan_options = _build_parquet_options(dataset)
        with contextlib.suppress(ValueError):  # a filtered dataset does not list its files
            if scan_options is not None:
                files = list(dataset.get_fragments())
                if files and (files[0].filesystem is None or files[0].filesystem.type_name == "local"):
                    scan_options.buffer_size = _LOCAL_BUFFER_SIZE
                return _read_parquet_files(files, dataset.schema, names, chunk_row_count, scan_options)
            if isinstance(getattr(dataset, "format", None), ds.IpcFileFormat):
                return _read_ipc_files(dataset.get_fragments(), dataset.schema, names, chunk_row_count)
        scanner = dataset.scanner(
            columns=names,
            batch_size=chunk_row_count,
            batch_readahead=1,
            fragment_readahead=1,
            fragment_scan_options=scan_options,
            use_threads=False,
        )
        return ((fragment, record_batch) for record_batch, fragment in scanner.scan_batches())


def _build_parquet_options(dataset: Any) -> Any:
    """Return options for a streaming scan; None unless the dataset is Parquet with only supported options."""
    if not isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat):
        return None
    options = dataset.format.default_fragment_scan_options
    is_encrypted = options.parquet_decryption_config is not None or options.decryption_properties is not None
    supported = ds.ParquetFragmentScanOptions(**{name: getattr(options, name) for name in _SUPPORTED_SCAN_OPTIONS})
    if is_encrypted or not options.equals(supported):
        return None
    return ds.ParquetFragmentScanOptions(
        pre_buffer=False,
        use_buffered_stream=True,
        buffer_size=_REMOTE_BUFFER_SIZE,
        page_checksum_verification=options.page_checksum_verification,
    )


def _merge_row_groups(files: Iterable[Any], max_row_count: int) -> Iterator[tuple[Any, int]]:
    """Yield fragments of consecutive row groups with their row counts. Only a single group may exceed the maximum."""
    for file in files:
        group_ids: list[int] = []
        row_count = 0
        for group in file.row_groups:
            if row_count and row_count + group.num_rows > max_row_count:
                yield file.subset(row_group_ids=group_ids), row_count
                group_ids = []
                row_count = 0
            group_ids.append(group.id)
            row_count += group.num_rows
        if row_count:
            yield file.subset(row_group_ids=group_ids), row_count


def _read_parquet_files(
    files: Iterable[Any], schema: Any, names: list[str], chunk_row_count: int, options: Any
) -> _FragmentTables:
    """Yield tables of merged row groups, and stream any row group that is larger than two chunks.

    A scan decodes its fragment in the background, so starting the next few overlaps reading with computing.
    """
    scans: deque[tuple[Any, Any]] = deque()
    for fragment, row_count in _merge_row_groups(files, chunk_row_count):
        if row_count > 2 * chunk_row_count:
            while scans:
                yield _finish_scan(*scans.popleft())
            record_batches = _stream_row_groups(fragment, names, chunk_row_count, options)
            yield from _cast_to_schema(fragment, schema, names, record_batches)
            continue
        scanner = fragment.scanner(schema, columns=names, batch_size=row_count, fragment_scan_options=options)
        scans.append((fragment, scanner.scan_batches()))
        if len(scans) > _PREFETCH_COUNT:
            yield _finish_scan(*scans.popleft())
    while scans:
        yield _finish_scan(*scans.popleft())


def _finish_scan(fragment: Any, scan: Any) -> tuple[Any, Any]:
    return fragment, pa.Table.from_batches([record_batch for record_batch, _ in scan])


def _stream_row_groups(fragment: Any, names: list[str], chunk_row_count: int, options: Any) -> Iterator[Any]:
    """Yield record batches from a row group that is too large to decode at once."""
    with fragment.open() as stream:
        file = pq.ParquetFile(
            stream,
            metadata=fragment.metadata,
            buffer_size=options.buffer_size,
            pre_buffer=False,
            page_checksum_verification=options.page_checksum_verification,
            coerce_int96_timestamp_unit=fragment.format.read_options.coerce_int96_timestamp_unit,
        )
        stored_names = [name for name in names if name in fragment.physical_schema.names]
        yield from file.iter_batches(chunk_row_count, [group.id for group in fragment.row_groups], stored_names)


def _read_ipc_files(files: Iterable[Any], schema: Any, names: list[str], chunk_row_count: int) -> _FragmentTables:
    """Read one record batch at a time, since Arrow's scanner may read an entire IPC file ahead."""
    for file in files:
        yield from _cast_to_schema(file, schema, names, _stream_ipc_file(file, chunk_row_count))


def _stream_ipc_file(file: Any, chunk_row_count: int) -> Iterator[Any]:
    with file.open() as stream:
        reader = pa.ipc.open_file(stream)
        for record_batch in map(reader.get_batch, range(reader.num_record_batches)):
            for start in range(0, len(record_batch), chunk_row_count):
                yield record_batch.slice(start, chunk_row_count)


def _cast_to_schema(fragment: Any, schema: Any, names: list[str], record_batches: Iterator[Any]) -> _FragmentTables:
    """Convert record batches as a scanner would: to the dataset's types, with partition keys as constant columns."""
    partition_keys = ds.get_partition_keys(fragment.partition_expression)
    fields = [schema.field(name) for name in names]
    for record_batch in record_batches:
        columns = []
        for field in fields:
            if field.name in record_batch.schema.names and field.name not in partition_keys:
                column = record_batch[field.name]
            else:
                column = pa.repeat(partition_keys.get(field.name), len(record_batch))
            lacks_dictionary = pa.types.is_dictionary(field.type) and column.type != field.type
            columns.append(column.cast(field.type.value_type if lacks_dictionary else field.type))
        # Keep each field's metadata, which may name its extension type.
        cast_fields = [field.with_type(column.type) for field, column in zip(fields, columns, strict=True)]
        yield fragment, pa.table(columns, pa.schema(cast_fields))


def _convert_numeric_table(table: Any) -> Any:
    """Convert a table of numbers without nulls to a frame of NumPy arrays, which has far less overhead."""
    columns = table.columns
    for column in columns:
        if column.null_count or not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
            return table
    if any(b"ARROW:extension:name" in (field.metadata or ()) for field in table.schema):
        return table
    return Frame([column.to_numpy() for column in columns].__getitem__, make_keys(table.schema.names), table.shape)
