"""Encode a model's terms as the program that the kernels interpret, so that a new model compiles nothing.

`kernels.runtime.records` defines the records. The slots of a tile are, in order: the fixed slots; the inputs; the
formulas' scratch; the factors of a product; two for each term's lookup table; the local terms; the dense terms.
"""

import array
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..bases.lowered import LoweredFactor
from ..kernels import formulas
from ..kernels.runtime import records
from ..kernels.runtime.compiler import Routine
from ..sources.chunk import Interval
from ..sources.levels import UNSEEN, as_levels
from ..sources.schema import Key
from ..sources.times import UTC, compute_utc_offsets
from .terms import LayoutTerm

_GROUP_SIZE = 4  # the Gram kernel multiplies up to this many consecutive local features as one vector
_CELL_SLOT_COUNT = 2  # see `kernels.cells`
# A local term is *wide*, and faster in the Gram matrix's strip kernel, from this run length and this many slots.
_MIN_WIDE_RUN_LENGTH = 3
_MIN_WIDE_SLOT_COUNT = 12
_MAX_FLOAT = sys.float_info.max


class KernelInput(NamedTuple):
    """A column that is loaded into a slot of the tile, as `atom` reads it."""

    slot: int
    key: Key
    atom: AtomicBasis

    @property
    def levels(self) -> tuple[Any, ...] | None:
        levels: tuple[Any, ...] | None = self.atom.levels
        return levels


class InputAllocator:
    """Assigns slots to the columns that atoms read. Atoms that read a column in the same way share its slot."""

    def __init__(self) -> None:
        self.inputs: list[KernelInput] = []
        self.next_slot = records.FIRST_INPUT
        self._slots_by_encoding: dict[object, int] = {}

    def assign_slots(self, atom: AtomicBasis) -> list[int]:
        """Return the slot of each of the atom's columns."""
        if atom.outputs:  # a Custom function: its inputs are consecutive, and the features from Python follow them
            slots = [self._add_input(key, atom) for key in atom.keys]
            self.next_slot += atom.outputs
            return slots
        slots = []
        for key, reader in atom.list_inputs():
            encoding = (key, reader.levels, reader.is_missing_indicator, reader.accepts_unseen_levels)
            slot = self._slots_by_encoding.get(encoding)
            if slot is None:
                slot = self._slots_by_encoding[encoding] = self._add_input(key, reader)
            slots.append(slot)
        return slots

    def _add_input(self, key: Key, atom: AtomicBasis) -> int:
        slot = self.next_slot
        self.inputs.append(KernelInput(slot, key, atom))
        self.next_slot += 1
        return slot


class KernelProgram:
    """The records that tell the kernels how to fill a tile with a layout's features.

    Parameters
    ----------
    terms
        The lowered terms, in the layout's order: dense, local, grouped.
    input_slots
        For each term, the slot that each of its factors reads.
    first_free_slot
        The slot after the inputs.
    positions : (features,)
        The index of each feature in the user's order.
    block_shape
        The number of grouped features for each level, and the number of levels.
    """

    def __init__(
        self,
        terms: Sequence[LayoutTerm],
        input_slots: Sequence[Sequence[int]],
        first_free_slot: int,
        positions: Array,
        block_shape: tuple[int, ...],
    ) -> None:
        self.routines: set[Routine] = set()
        self._positions = positions
        self._steps: list[records.Step] = []
        self._parameters = bytearray()

        scratch_count, product_count, local_count, dense_count = _count_slots(terms)
        self._first_product_slot = first_free_slot + scratch_count
        first_cell_slot = self._first_product_slot + product_count
        first_local_slot = first_cell_slot + _CELL_SLOT_COUNT * len(terms)
        first_dense_slot = first_local_slot + local_count
        block_size, level_count = block_shape
        first_grouped_feature = len(positions) - block_size * level_count

        term_records = []
        wide_groups: list[records.Group] = []
        narrow_groups: list[records.Group] = []
        next_local_slot = first_local_slot
        for term_index, term in enumerate(terms):
            feature = term.features.start
            is_local = term.factors[0].run_length > 0
            if is_local:
                slot = next_local_slot
                next_local_slot += term.slot_count
            else:
                slot = first_dense_slot + feature
            first_step = len(self._steps)
            run_length = self._emit_term(term, input_slots[term_index], slot)

            is_wide = False
            if feature >= first_grouped_feature:
                narrow_groups += _build_level_groups(term, slot, first_grouped_feature, level_count)
            elif is_local:
                is_wide = run_length >= _MIN_WIDE_RUN_LENGTH and term.slot_count >= _MIN_WIDE_SLOT_COUNT
                groups = wide_groups if is_wide else narrow_groups
                groups += _build_run_groups(term, slot, run_length)
            cell_slot = first_cell_slot + _CELL_SLOT_COUNT * term_index
            term_records.append(
                records.TermRecord(
                    first_step, len(self._steps), slot, term.slot_count, feature, run_length, is_wide, cell_slot
                )
            )

        self.groups = wide_groups + narrow_groups
        self.shape = records.ProgramShape(
            feature_count=len(positions),
            slot_count=first_dense_slot + dense_count,
            scratch_slot=first_free_slot,
            first_local_slot=first_local_slot,
            first_dense_slot=first_dense_slot,
            dense_count=dense_count,
            grouped_count=block_size * level_count,
            block_size=block_size,
            input_count=0,
            wide_group_count=len(wide_groups),
        )
        self._encoded_records = records.encode(self._steps), records.encode(term_records), records.encode(self.groups)

    def encode(self) -> Array:
        """Return the int64 buffer for the passes, which load their inputs from the columns of a job."""
        return self._join_sections(self.shape, b"", b"")

    def encode_for_rows(
        self, inputs: Sequence[KernelInput], limits: Mapping[Key, Interval], columns: Sequence[Key]
    ) -> Array:
        """Return the buffer for `kernels.row`, which loads and validates `inputs` from rows that contain `columns`."""
        column_indices = {key: column_index for column_index, key in enumerate(columns)}
        first_level_parameter = len(self._parameters) // 8
        level_parameters = array.array("d")
        guards = []
        for _, key, atom in inputs:
            start = first_level_parameter + len(level_parameters)
            if atom.levels is None:
                missing_value = atom.fills[atom.keys.index(key)] if atom.fills else math.nan
                unseen_value = math.nan
            else:
                level_parameters.frombytes(_build_level_table(atom.levels).tobytes())
                missing_value, unseen_value = _get_fallback_codes(atom)
            stop = first_level_parameter + len(level_parameters)
            is_code = atom.levels is not None or atom.is_missing_indicator
            low, high = (0, _MAX_FLOAT) if is_code else limits.get(key, (-_MAX_FLOAT, _MAX_FLOAT))
            guards.append(
                records.Guard(
                    column_indices[key], start, stop, low, high, missing_value, unseen_value, atom.is_missing_indicator
                )
            )
        shape = self.shape._replace(input_count=len(columns))
        return self._join_sections(shape, records.encode(guards), level_parameters.tobytes())

    def _join_sections(self, shape: records.ProgramShape, guards: bytes, level_parameters: bytes) -> Array:
        return records.join_sections(
            records.encode([shape]),
            *self._encoded_records,
            guards,
            self._parameters + level_parameters,
            self._positions.astype(np.int64, copy=False).tobytes(),
        )

    def _emit_term(self, term: LayoutTerm, input_slots: Sequence[int], out_slot: int) -> int:
        """Add the steps that fill a term's slots. Return the length of its runs of consecutive features; 0 if dense."""
        factors = term.factors
        run_length = factors[0].run_length
        if len(factors) == 1:
            self._emit_factor(term, 0, input_slots[0], out_slot)
            return run_length

        # Multiply from the left. The factors and the partial products take consecutive slots.
        left_slot = self._first_product_slot
        left_slot_count = factors[0].slot_count
        self._emit_factor(term, 0, input_slots[0], left_slot)
        for axis, right in enumerate(factors[1:], 1):
            right_slot = left_slot + left_slot_count
            self._emit_factor(term, axis, input_slots[axis], right_slot)
            product_slot = out_slot if axis == len(factors) - 1 else right_slot + right.slot_count
            right_parameters = (right_slot, right.slot_count, right.feature_count, right.run_length)
            parameters = (left_slot_count, run_length, *right_parameters)
            self._emit_step(formulas.fill_product, parameters, left_slot, product_slot)
            left_slot = product_slot
            left_slot_count *= right.slot_count
            run_length = right.run_length or run_length * right.slot_count
        return run_length

    def _emit_factor(self, term: LayoutTerm, axis: int, input_slot: int, out_slot: int) -> None:
        atoms = term.definition.atoms
        if atoms and atoms[axis].zone != UTC:
            utc_offsets = compute_utc_offsets(atoms[axis].zone).ravel()
            self._emit_step(formulas.fill_local_time, utc_offsets, input_slot, records.GATHERED)
            input_slot = records.GATHERED
        for formula, parameters in term.factors[axis].steps:
            self._emit_step(formula, parameters, input_slot, out_slot)

    def _emit_step(self, formula: Routine, parameters: Sequence[float] | Array, input_slot: int, out_slot: int) -> None:
        start = len(self._parameters) // 8
        self._parameters += np.asarray(parameters, np.float64).tobytes()
        self._steps.append(records.Step(formula.slot, input_slot, out_slot, start, len(self._parameters) // 8))
        self.routines.add(formula)


def _count_slots(terms: Sequence[LayoutTerm]) -> tuple[int, int, int, int]:
    """Count the slots for scratch and for a product's factors, which terms share; and of local and dense terms."""
    scratch_count = product_count = local_count = dense_count = 0
    for term in terms:
        for factor in term.factors:
            scratch_count = max(scratch_count, factor.scratch_slot_count)
        if len(term.factors) > 1:
            product_count = max(product_count, _count_product_slots(term.factors))
        if term.factors[0].run_length:
            local_count += term.slot_count
        else:
            dense_count += term.slot_count
    return scratch_count, product_count, local_count, dense_count


def _count_product_slots(factors: Sequence[LoweredFactor]) -> int:
    """Count the slots of a product's factors and partial products."""
    slot_counts = [factor.slot_count for factor in factors]
    return sum(slot_counts) + sum(math.prod(slot_counts[:stop]) for stop in range(2, len(slot_counts)))


def _build_run_groups(term: LayoutTerm, first_slot: int, run_length: int) -> list[records.Group]:
    """Split each run of a local term into groups of at most `_GROUP_SIZE` slots."""
    return [
        records.Group(run_start + offset, min(_GROUP_SIZE, run_length - offset), term.features.start)
        for run_start in range(first_slot, first_slot + term.slot_count, run_length)
        for offset in range(0, run_length, _GROUP_SIZE)
    ]


def _build_level_groups(
    term: LayoutTerm, first_slot: int, first_grouped_feature: int, level_count: int
) -> list[records.Group]:
    """Make each slot of a grouped term a group that knows the term's offset in a level's block."""
    block_offset = (term.features.start - first_grouped_feature) // level_count
    features_per_level = len(term.positions) // level_count
    return [
        records.Group(slot, 1, term.features.start, block_offset, features_per_level)
        for slot in range(first_slot, first_slot + term.slot_count)
    ]


def _build_level_table(levels: Sequence[Any]) -> Array:
    """Return the sorted numbers by which a row gives these levels, then the code of each.

    If any level is text, a row gives each level by its code.
    """
    integers = as_levels(levels).integers
    if integers is not None:
        order = np.argsort(integers)
        return np.concatenate([integers[order], order], dtype=float)
    codes_by_level = {level: code for code, level in enumerate(levels)}
    codes_by_level.pop(None, None)
    codes_by_level.pop(UNSEEN, None)
    if not codes_by_level:
        return np.array([math.inf, 0])  # matches no valid input; with no table, the input would be read as a code
    codes = np.array(list(codes_by_level.values()), float)
    has_text = any(isinstance(level, str) for level in codes_by_level)
    row_values = codes if has_text else np.array(list(codes_by_level), float)
    order = np.argsort(row_values)
    return np.concatenate([row_values[order], codes[order]])


def _get_fallback_codes(atom: AtomicBasis) -> tuple[float, float]:
    """Return a category's codes for a missing value and for an unseen level. NaN rejects the row."""
    levels = atom.levels
    pooled_code = levels.index(UNSEEN) if UNSEEN in levels else math.nan
    imputed_code = pooled_code if atom.fills else math.nan
    missing_code = levels.index(None) if None in levels else imputed_code
    accepts_unseen = UNSEEN in levels and atom.get_arguments()["unseen"] != "error"
    return missing_code, pooled_code if accepts_unseen else math.nan
