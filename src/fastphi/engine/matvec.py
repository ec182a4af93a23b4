"""Launch the matvec kernel for one layout over one chunk, through lookup tables where they are faster."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from ..kernels import matvec
from ..kernels.losses import Loss
from ..kernels.runtime.internals import get_address
from ..kernels.runtime.launch import INITIAL_HEADER, LaunchConfig, run_worker, sum_blocks
from ..kernels.runtime.records import HEADER, LOSS, TARGET, KernelArguments, build_job, encode_column
from ..sources.chunk import Chunk
from . import costs
from .inputs import KernelInputs, choose_tile_row_count
from .layout import DesignLayout
from .lookup_tables import LookupTables
from .slicing import PARENT_KEY, SLICE_VALUE_COUNT

_MAX_BATCH_VALUES = 1 << 17  # in the vectors or totals of one launch, so that they stay in the L2 cache
_TABLE_TOLERANCE = 4e-13  # the largest error of a Custom function's table, for each feature scaled to about 1
_MIN_FEATURE_MAGNITUDE = 1e-300  # keeps the reciprocal finite


class PreparedChunk:
    """The kernel inputs and lookup tables that all passes of one layout over one chunk share."""

    def __init__(self, layout: DesignLayout, chunk: Chunk) -> None:
        self.layout = layout
        self.inputs = KernelInputs(layout, chunk)
        self._chunk = copy.copy(chunk)  # avoids a reference cycle, since `chunk.cache` holds this object
        self._parent = chunk.cache.get(PARENT_KEY)

    @cached_property
    def tables(self) -> LookupTables | None:
        if self._parent is not None:
            return get_prepared(self.layout, self._parent).tables
        tables = LookupTables.build(self.layout, self._chunk)
        for term_index, *_ in self.layout.functions:
            if tables is not None and term_index in tables.tables and not self._is_accurate(tables, term_index):
                tables = tables.drop_term(term_index)
        return tables

    def _is_accurate(self, tables: LookupTables, term_index: int) -> bool:
        """Compare a Custom function with its table at every row, since it need not be smooth between the nodes."""
        layout = self.layout.isolate_term(self.layout.terms[term_index].definition)
        table = tables.tables[term_index]
        term_tables = LookupTables(layout, {0: table})
        coef = np.random.default_rng(0).uniform(1, 2, layout.feature_count)
        coef /= np.maximum(table.feature_magnitudes, _MIN_FEATURE_MAGNITUDE)
        for chunk_slice in self._chunk.split(SLICE_VALUE_COUNT):
            columns = Chunk(chunk_slice.row_count, chunk_slice.numeric_columns, locator=chunk_slice.locator)
            exact = compute_eta_with_tables(layout, coef, columns, None)
            errors = exact - compute_eta_with_tables(layout, coef, columns, term_tables)
            if not np.abs(errors).max() <= _TABLE_TOLERANCE * np.sqrt(layout.feature_count):
                return False
        return True

    def multiply(self, coefs: Array, out: Array, tables: LookupTables | None, with_offset: bool) -> None:
        """Set each row of `out`, shape (r, n), to Φ times that row of `coefs`, shape (r, m)."""
        arguments = KernelArguments(matvec.MATVEC, with_offset=with_offset)
        batch_size = self._get_batch_size(tables)
        for start in range(0, len(coefs), batch_size):
            batch = slice(start, start + batch_size)
            vectors, batch_tables = expand_coefs(coefs[batch], tables)
            if batch_tables is tables or len(vectors) == 1:
                self.launch(arguments, vectors, batch_tables, out=out[batch])
                continue
            for k in range(start, start + len(vectors)):  # some vector cannot use the tables, but the others can
                self.launch(arguments, *expand_coefs(coefs[k : k + 1], tables), out=out[k : k + 1])

    def multiply_transposed(self, values: Array, *, with_weight: bool, squared: bool = False) -> Array:
        """Return values·Φ, shape (r, m), for `values` of shape (r, n). `squared` squares each entry of Φ."""
        tables = None if squared else self.tables
        length = self.layout.feature_count if tables is None else tables.length
        arguments = KernelArguments(matvec.SQUARED_TRANSPOSE if squared else matvec.TRANSPOSE, with_weight=with_weight)
        unused_vectors = np.empty((1, length))  # the kernel reads only their length
        result = np.empty((len(values), self.layout.feature_count))
        batch_size = self._get_batch_size(tables)
        for start in range(0, len(values), batch_size):
            targets = [values[k] for k in range(start, min(start + batch_size, len(values)))]
            accumulator = self.launch(arguments, unused_vectors, tables, totals_count=len(targets), targets=targets)
            totals = accumulator[HEADER : HEADER + len(targets) * length].reshape(-1, length)
            result[start : start + batch_size] = totals if tables is None else list(map(tables.gather, totals))
        return result

    def sum_loss(self, mode: int, loss: Loss, coefs: Array, target: Array, with_value: bool = True) -> Array:
        """Return the loss, followed by the mode's total for each feature unless the mode is VALUE."""
        vectors, tables = expand_coefs(coefs, None if mode == matvec.HESSIAN_DIAGONAL else self.tables)
        arguments = loss.build_arguments(mode, with_value)
        totals_count = 0 if mode == matvec.VALUE else 1
        accumulator = self.launch(arguments, vectors, tables, totals_count, [(target, TARGET)], loss.parameters)
        if mode == matvec.VALUE:
            return accumulator[LOSS : LOSS + 1]
        result = np.empty(1 + self.layout.feature_count)
        result[0] = accumulator[LOSS]
        totals = accumulator[HEADER:]
        result[1:] = totals[: self.layout.feature_count] if tables is None else tables.gather(totals)
        return result

    def evaluate_rows(self, loss: Loss, coef: Array, target: Array) -> tuple[float, Array]:
        """Return the loss, and each row's weighted first and second derivative, shape (2, n)."""
        derivatives = np.empty((2, self.inputs.row_count))
        vectors, _ = expand_coefs(coef[None], None)
        arguments = loss.build_arguments(matvec.ROW_DERIVATIVES)
        accumulator = self.launch(arguments, vectors, None, 0, [(target, TARGET)], loss.parameters, out=derivatives)
        return float(accumulator[LOSS]), derivatives

    def launch(
        self,
        arguments: KernelArguments,
        vectors: Array,
        tables: LookupTables | None,
        totals_count: int = 0,
        extra_columns: Sequence[tuple[Array, int]] = (),
        loss_parameters: Sequence[float] = (),
        *,
        targets: Sequence[Array] = (),
        out: Array | None = None,
    ) -> Array:
        """Run the kernel, and return its accumulator: the header, then `totals_count` × vectors.shape[1] sums.

        `extra_columns` are (values, slot) pairs, which take precedence over the chunk's columns. `out` has contiguous
        rows of n values.
        """
        layout, shape = self.layout, self.layout.shape
        nanoseconds = (layout.nanoseconds if tables is None else tables.nanoseconds) + costs.LOSS
        product_count = max(len(vectors), len(targets))
        if product_count > 1:
            local_slot_count = shape.first_dense_slot - shape.first_local_slot
            product_cost = costs.DENSE_VALUE * shape.dense_count + costs.LOCAL_VALUE * local_slot_count + costs.LOSS
            nanoseconds += (product_count - 1) * product_cost
        config = LaunchConfig(
            matvec.run_matvec_pass,
            shape.slot_count,
            choose_tile_row_count(shape.slot_count if tables is None else tables.slot_count),
            HEADER + totals_count * vectors.shape[1],
            nanoseconds,
            INITIAL_HEADER,
        )
        grids = b"" if tables is None else tables.grids
        accumulator = None
        for first_row, row_count, columns in self.inputs.iter_slices(() if tables is None else tables.tables):
            for values, slot in extra_columns:
                columns += encode_column(values, slot, first_row)
            if out is not None:
                arguments = arguments._replace(output=get_address(out) + 8 * first_row, output_stride=out.strides[0])
            target_columns = b"".join([encode_column(target, TARGET, first_row) for target in targets])
            job = build_job(arguments, columns, target_columns, grids, loss_parameters)
            accumulator = sum_blocks(run_worker(config, layout.program, job, vectors, row_count), accumulator)
        assert accumulator is not None
        return accumulator

    def _get_batch_size(self, tables: LookupTables | None) -> int:
        return max(1, _MAX_BATCH_VALUES // (self.layout.feature_count if tables is None else tables.length))


def get_prepared(layout: DesignLayout, chunk: Chunk) -> PreparedChunk:
    if layout not in chunk.cache:
        chunk.cache[layout] = PreparedChunk(layout, chunk)
    prepared: PreparedChunk = chunk.cache[layout]
    return prepared


def expand_coefs(coefs: Array, tables: LookupTables | None) -> tuple[Array, LookupTables | None]:
    """Return the kernel's `vectors` for `coefs`, and the tables to use: None if `tables` would lose accuracy."""
    vectors = None if tables is None else tables.expand(coefs)
    if vectors is None:
        if not coefs.flags.carray:  # kernels need C order and write access
            coefs = np.array(coefs, order="C")
        return coefs, None
    return vectors, tables


def compute_eta_with_tables(layout: DesignLayout, coef: Array, chunk: Chunk, tables: LookupTables | None) -> Array:
    """Return offset + Φ·coef, using exactly these tables. Nothing is cached on the chunk."""
    eta = np.empty((1, chunk.row_count))
    PreparedChunk(layout, chunk).multiply(coef[None], eta, tables, with_offset=True)
    return eta.ravel()
