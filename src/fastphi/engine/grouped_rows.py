"""Launch the kernels that read a layout's grouped features from one chunk, without an accumulator for each block."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from ..kernels.crossed import category_rows, coupling
from ..kernels.losses import Loss
from ..kernels.runtime.compiler import Routine
from ..kernels.runtime.internals import get_address
from ..kernels.runtime.launch import INITIAL_HEADER, LaunchConfig, run_worker, sum_blocks
from ..kernels.runtime.records import HEADER, TARGET, KernelArguments, build_job, encode_column
from ..linalg.crossed.matrix import CategoryRows
from ..sources.chunk import Chunk
from . import costs
from .inputs import NO_VECTORS, choose_tile_row_count
from .layout import DesignLayout
from .matvec import expand_coefs, get_prepared

_MAX_PRESENT_FRACTION = 1 / 2  # if a chunk has more of the grouped features, omitting the others saves little


class GroupedRows:
    """The rows of Z over one chunk, where Φ = [X, Z] and Z has the t grouped features."""

    def __init__(self, layout: DesignLayout, chunk: Chunk) -> None:
        self.layout = layout
        self._inputs = get_prepared(layout, chunk).inputs
        self._is_reused = chunk.is_reused
        self._ungrouped_term_count = len(layout.terms) - sum(map(len, layout.category_terms))

    @cached_property
    def categories(self) -> list[CategoryRows]:
        """Each row's level and values, for each grouped category."""
        categories = []
        for category_index, indices in enumerate(self.layout.category_indices):
            levels = np.empty(self._inputs.row_count, np.int32)
            values = None
            if len(indices) > 1 or not self._write_category(category_index, levels):
                values = np.zeros((len(levels), len(indices)))
                self._write_category(category_index, levels, values)
            categories.append(CategoryRows(indices, self._deduplicate_codes(levels), values))
        return categories

    def _deduplicate_codes(self, levels: Array) -> Array:
        """Return the chunk's codes if they equal `levels`. A view is never shared, since the user could change it."""
        for codes in self._inputs.arrays.values():
            if codes.dtype == levels.dtype and codes.flags.owndata and np.array_equal(codes, levels):
                return codes
        return levels

    @cached_property
    def present_features(self) -> Array | slice:
        """The grouped features for which the coupling block B has a row. The other rows would be zero.

        A streamed chunk may contain few of the levels, and its cost should not grow with the total level count.
        """
        if self._is_reused:
            return slice(0, self.layout.grouped_count)
        is_present = np.zeros(self.layout.grouped_count, bool)
        levels = np.empty(self._inputs.row_count, np.int32)
        for category_index, indices in enumerate(self.layout.category_indices):
            self._write_category(category_index, levels)
            has_rows = np.zeros(indices.shape[1], bool)
            has_rows[levels] = True
            is_present[indices[:, has_rows]] = True
        features = np.flatnonzero(is_present)
        return features if len(features) < _MAX_PRESENT_FRACTION * len(is_present) else slice(0, len(is_present))

    @property
    def present_count(self) -> int:
        features = self.present_features
        return self.layout.grouped_count if isinstance(features, slice) else len(features)

    @cached_property
    def _row_by_feature(self) -> Array:
        """The row of B for each grouped feature. The kernels do not read it if all are present."""
        if isinstance(self.present_features, slice):
            return np.zeros(1, np.int32)
        rows = np.zeros(self.layout.grouped_count, np.int32)
        rows[self.present_features] = np.arange(self.present_count)
        return rows

    def add_coupling(self, row_weights: Array, out: Array) -> None:
        """Add Zᵀ·diag(row_weights)·X to `out`, which has a contiguous row for each of `present_features`."""
        config = self._build_in_place_config(coupling.run_weighted_coupling_pass)
        arguments = KernelArguments(
            self._ungrouped_term_count, output=get_address(out), output_stride=out.strides[0], row_count=len(out)
        )
        for first_row, row_count, columns in self._inputs.iter_slices():
            weight_column = encode_column(row_weights, TARGET, first_row)
            job = build_job(arguments, columns + weight_column, encode_column(self._row_by_feature, TARGET))
            run_worker(config, self.layout.program, job, NO_VECTORS, row_count)

    def expand_loss(self, loss: Loss, coefs: Array, targets: Sequence[Array], out: Array) -> tuple[Array, Array]:
        """Run `add_coupling` with a compiled loss's second derivatives. Return them, and the kernel's accumulator."""
        row_hessians = np.empty(self._inputs.row_count)
        config = self._build_in_place_config(coupling.run_loss_coupling_pass)._replace(
            accumulator_size=HEADER + coefs.size + len(coefs), initial_values=INITIAL_HEADER, silent=False
        )
        vectors, _ = expand_coefs(coefs, None)
        totals = None
        for first_row, row_count, columns in self._inputs.iter_slices():
            arguments = loss.build_arguments(
                self._ungrouped_term_count,
                output=get_address(out),
                output_stride=out.strides[0],
                row_count=len(out),
                second_output=get_address(row_hessians[first_row:]),
            )
            target_columns = [encode_column(self._row_by_feature, TARGET)]
            target_columns += [encode_column(target, TARGET, first_row) for target in targets]
            job = build_job(arguments, columns, b"".join(target_columns), loss_parameters=loss.parameters)
            totals = sum_blocks(run_worker(config, self.layout.program, job, vectors, row_count), totals)
        assert totals is not None
        return row_hessians, totals

    def compute_level_blocks(self, row_weights: Array) -> Array:
        """Return the eliminated category's blocks of Zᵀ·diag(row_weights)·Z, shape (width, width, level_count)."""
        width, level_count = self.layout.block_indices.shape
        blocks = np.zeros((level_count, width, width))
        config = self._build_in_place_config(category_rows.add_level_blocks)
        arguments = KernelArguments(width, output=get_address(blocks), row_count=level_count)
        for first_row, row_count, columns in self._inputs.iter_slices():
            job = build_job(arguments, columns + encode_column(row_weights, TARGET, first_row))
            run_worker(config, self.layout.program, job, self._encode_terms(0), row_count)
        return np.ascontiguousarray(blocks.transpose(1, 2, 0))

    def _write_category(self, category_index: int, levels: Array, values: Array | None = None) -> bool:
        """Fill a category's `levels`, and its `values` if given. Return whether every value is 1."""
        config = self._build_config(category_rows.write_category_rows)._replace(accumulator_size=1)
        are_all_one = True
        for first_row, row_count, columns in self._inputs.iter_slices():
            arguments = KernelArguments(output=get_address(levels[first_row:]))
            if values is not None:
                arguments = arguments._replace(
                    second_output=get_address(values[first_row:]), output_stride=values.strides[0]
                )
            job = build_job(arguments, columns)
            counts = run_worker(config, self.layout.program, job, self._encode_terms(category_index), row_count)
            are_all_one &= not counts.any()
        return are_all_one

    def _encode_terms(self, category_index: int) -> Array:
        """Return the `vectors` of `kernels.crossed.category_rows`: each term's index, first column and width."""
        category_terms = self.layout.category_terms
        first_term = self._ungrouped_term_count + sum(map(len, category_terms[:category_index]))
        widths = np.array(
            [len(term.positions) // term.definition.level_count for term in category_terms[category_index]]
        )
        return np.column_stack([first_term + np.arange(len(widths)), widths.cumsum() - widths, widths]).astype(float)

    def _build_config(self, worker: Routine) -> LaunchConfig:
        slot_count = self.layout.shape.slot_count
        return LaunchConfig(
            worker, slot_count, choose_tile_row_count(slot_count), 0, self.layout.nanoseconds, silent=True
        )

    def _build_in_place_config(self, worker: Routine) -> LaunchConfig:
        """Return the configuration of a launch with `batch_size=1`, which an in-place sum requires."""
        nanoseconds = self.layout.nanoseconds + costs.estimate_coupling_row(*self.layout.count_slots())
        return self._build_config(worker)._replace(nanoseconds=nanoseconds, batch_size=1)


def get_grouped_rows(layout: DesignLayout, chunk: Chunk) -> GroupedRows:
    if (GroupedRows, layout) not in chunk.cache:
        chunk.cache[GroupedRows, layout] = GroupedRows(layout, chunk)
    grouped_rows: GroupedRows = chunk.cache[GroupedRows, layout]
    return grouped_rows
