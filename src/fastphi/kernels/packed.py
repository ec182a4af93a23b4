"""A model as one int64 array, and its prediction for one row.

Running a program for one row leaves the vector units idle, so smooth terms of one variable are also packed as
*curves*: a polynomial for each cell of their range. η is the constant, plus the curves, plus the program of the
remaining terms. A row outside any curve, or in a cell of NaN, runs the program of the full model instead.

Users' cached code contains the slot and the signature of `predict`, so no release may change either.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types
from numpy import ndarray as Array

from . import formulas, links, row
from .elementary import as_float, floor
from .runtime.compiler import PACKED_SLOT, Routine, compute_digest, inlined, make_caller, routine
from .runtime.records import ETA, LANES, STACK_VALUES, Int, allocate_stack, get_shape, view_one_row_tile

# The header has these entries, then the start of each section. A program's coefficients are the section after it.
_VERSION, _LENGTH, _COLUMN_COUNT, _LINK, _OFFSET, _CONSTANT = range(6)
_JOB, _FULL_PROGRAM, _FULL_COEF, _REMAINING_PROGRAM, _REMAINING_COEF, _CURVES, _CELLS, _HEADER_SIZE = range(6, 14)
# A curve's record: two integers, then five floats.
_COLUMN, _FIRST_VALUE, _LOW, _HIGH, _CELL_WIDTH, _CELL_DENSITY, _LAST_CELL, _CURVE_SIZE = range(8)

_CURRENT_VERSION = int(compute_digest()[:15], 16)
_CLASS_PROBABILITY = -1  # as the _LINK of a model from `pack_class_probability`
_MAX_STACK_SLOT_COUNT = 2 * STACK_VALUES // 3  # a slot takes 8 bytes in the tile and 4 in the index

_MODEL_TYPE = types.Array(types.int64, 1, "C", readonly=True)
_ROW_TYPE = types.Array(types.float64, 1, "A", readonly=True)
_PREDICT_SIGNATURE = types.float64(_MODEL_TYPE, _ROW_TYPE, types.float64, types.boolean)
_RUN_SIGNATURE = types.float64(_MODEL_TYPE, Int, _ROW_TYPE)
call_predict = make_caller(_PREDICT_SIGNATURE)
_call_run = make_caller(_RUN_SIGNATURE)


class Curve(NamedTuple):
    """A term of one variable, times its coefficients, as a piecewise polynomial from `low` to `high`."""

    column: int
    low: float
    high: float
    cell_width: float
    polynomials: Array  # (cells, 8), in u from −½ to ½


class Predictor(NamedTuple):
    """A program for `row.compute_eta`, and its coefficients."""

    program: Array
    coef: Array


def _to_bits(*values: float) -> Array:
    return np.array(values, np.float64).view(np.int64)


def pack_model(
    full_predictor: Predictor,
    remaining_predictor: Predictor | None,
    curves: Sequence[Curve],
    *,
    constant: float,
    column_count: int,
    inverse_link: Routine,
    offset: float,
) -> Array:
    """Return the array that `predict` reads. `offset` is a constant, or NaN if each call must give it."""
    empty_section = np.zeros(0, np.int64)
    curve_records = [empty_section]
    cell_values = [np.zeros(0)]
    value_count = 0
    for column, low, high, cell_width, polynomials in curves:
        curve_records.append(np.array([column, value_count]))
        curve_records.append(_to_bits(low, high, cell_width, 1 / cell_width, len(polynomials) - 1))
        cell_values.append(polynomials.ravel())
        value_count += polynomials.size
    sections = [
        row.EMPTY_JOB,
        *full_predictor,
        *(remaining_predictor or (empty_section, empty_section)),
        np.concatenate(curve_records),
        np.concatenate(cell_values),
    ]
    *section_starts, length = np.cumsum([_HEADER_SIZE, *map(len, sections)])
    header = [_CURRENT_VERSION, length, column_count, inverse_link.slot, *_to_bits(offset, constant), *section_starts]
    return np.concatenate([np.array(header, np.int64), *(section.view(np.int64) for section in sections)])


def pack_class_probability(odds: Sequence[Array], *, offset: float) -> Array:
    """Return a packed model that predicts 1 / (1 + the sum of the packed models in `odds`).

    `offset` is as for `pack_model`. Each model in `odds` receives it multiplied by that model's constant offset.
    """
    header = odds[0][:_HEADER_SIZE].copy()
    header[_LENGTH] = _HEADER_SIZE + sum(map(len, odds))
    header[_LINK] = _CLASS_PROBABILITY
    header[_OFFSET] = _to_bits(offset)[0]
    return np.concatenate([header, *odds])


@inlined
def _run_program_in_tile(model: Array, section: int, x: Array, tile: Array, index: Array) -> float:
    job = model[model[_JOB] : model[_FULL_PROGRAM]]
    program = model[model[section] : model[section + 1]]
    coef = model[model[section + 1] :].view(np.float64)
    if not row.call_read_inputs(row.READ_INPUTS, (program, x[None, :], tile, 0, 1)):
        return math.nan
    row.call_compute_eta(row.COMPUTE_ETA, (program, job, coef, tile, index, 1))
    return float(tile[ETA, 0])


@routine(_RUN_SIGNATURE, calls=(row.read_inputs, row.compute_eta), allocates=True)
def _run_large_program(model: Array, section: int, x: Array) -> float:
    tile_shape = (get_shape(model[model[section] :])[0].slot_count, 1)
    return float(_run_program_in_tile(model, section, x, np.empty(tile_shape), np.empty(tile_shape, np.int32)))


_RUN_LARGE_PROGRAM = _run_large_program.slot


@routine(_RUN_SIGNATURE, calls=(_run_large_program,))
def _run_program(model: Array, section: int, x: Array) -> float:
    """Return η from the program in `section`, or NaN for an invalid row. The tile is on the stack if it fits."""
    slot_count = get_shape(model[model[section] :])[0].slot_count
    address = allocate_stack()
    if slot_count > _MAX_STACK_SLOT_COUNT:
        return float(_call_run(_RUN_LARGE_PROGRAM, (model, section, x)))
    tile = view_one_row_tile(address, slot_count, np.float64)
    index = view_one_row_tile(address + 8 * slot_count, slot_count, np.int32)
    return float(_run_program_in_tile(model, section, x, tile, index))


_RUN_PROGRAM = _run_program.slot


@inlined
def _sum_curves(model: Array, x: Array) -> float:
    """Return the constant plus the curves, or NaN for a row outside any curve."""
    total: float = as_float(model[_CONSTANT])
    for start in range(model[_CURVES], model[_CELLS], _CURVE_SIZE):
        curve = model[start:]
        value = x[curve[_COLUMN]]
        low = as_float(curve[_LOW])
        cell_width = as_float(curve[_CELL_WIDTH])
        density = as_float(curve[_CELL_DENSITY])
        if not low <= value <= as_float(curve[_HIGH]):
            return math.nan
        cell = min(floor((value - low) * density), as_float(curve[_LAST_CELL]))
        u = (value - (low + cell * cell_width)) * density - 0.5
        polynomial = model[model[_CELLS] + curve[_FIRST_VALUE] + LANES * int(cell) :]
        # Horner's rule in u² for the even and the odd powers, which halves the latency.
        u_squared = u * u
        even = as_float(polynomial[LANES - 2])
        odd = as_float(polynomial[LANES - 1])
        for k in range(LANES - 4, -1, -2):
            even = even * u_squared + as_float(polynomial[k])
            odd = odd * u_squared + as_float(polynomial[k + 1])
        total += even + u * odd
    return total


@routine(_PREDICT_SIGNATURE, calls=(_run_program,), from_python=True, slot=PACKED_SLOT)
def predict(model: Array, x: Array, offset: float, has_offset: bool) -> float:
    """Return the mean for the row `x`, or NaN if the row is invalid."""
    if model.size < _HEADER_SIZE or model[_VERSION] != _CURRENT_VERSION or model[_LENGTH] != model.size:
        raise ValueError("the model must come from Model.pack() in this installation of fastphi")
    if not has_offset:
        offset = as_float(model[_OFFSET])
        if math.isnan(offset):
            raise ValueError("the model was fitted with an offset, so predict_row needs one too; pass 0 for none")
    if x.size != model[_COLUMN_COUNT]:
        raise ValueError("x must have one value for each of the model's columns")
    if model[_LINK] == _CLASS_PROBABILITY:
        denominator = 1.0
        start = _HEADER_SIZE
        while start < model.size:
            stop = start + model[start + _LENGTH]
            offset_loading = as_float(model[start + _OFFSET])
            denominator += call_predict(PACKED_SLOT, (model[start:stop], x, offset_loading * offset, True))
            start = stop
        return 1.0 / denominator
    eta: float = _sum_curves(model, x)
    if math.isnan(eta):
        eta = _call_run(_RUN_PROGRAM, (model, _FULL_PROGRAM, x))
    elif model[_REMAINING_PROGRAM] < model[_CURVES]:
        eta += _call_run(_RUN_PROGRAM, (model, _REMAINING_PROGRAM, x))
    return float(links.call_inverse_link(model[_LINK], (eta + offset,)))


def ensure_compiled() -> None:
    """Compile or load `predict` and every formula and link, since compiled code may be given any packed model."""
    for member in (predict, *vars(formulas).values(), *links.INVERSE_LINKS):
        if isinstance(member, Routine):
            member.ensure_compiled()
