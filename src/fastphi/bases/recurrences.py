"""Polynomials as lists of operations for `formulas.fill_polynomial`, and their conversion to monomials.

A monomial is a sorted tuple of column indices: (0, 0, 2) is x₀²·x₂. An operation is a row (out, a, b, c, α, β, γ):

    out = α·(input a − β)   if b is FROM_INPUT
    out = α·a·b − β         if c is ABSENT
    out = α·a·b − γ·c       otherwise

Its operands are tile slots: 0, 1, … hold the features, and −1, −2, … are scratch space.
"""

import functools
import itertools
from collections import Counter
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..kernels.formulas import ABSENT, FROM_INPUT
from .lowered import SparseEntries

type Monomial = tuple[int, ...]
type AffineMap = tuple[float, float]  # (scale, center) of x ↦ scale·(x − center)

# Indices of an operation's fields
FIRST_OPERAND = 1
SECOND_OPERAND = 2
ALPHA = 4
BETA = 5

# For each k, the α and γ of the three-term recurrence Pₖ = α·P₁·Pₖ₋₁ − γ·Pₖ₋₂.
_RECURRENCES = {
    "monomial": lambda k: (1.0, 0.0),
    "chebyshev": lambda k: (2.0, 1.0),
    "hermite": lambda k: (1.0, k - 1.0),
    "legendre": lambda k: ((2 * k - 1) / k, (k - 1) / k),
}


def list_monomials(column_count: int, degree: int) -> list[Monomial]:
    """Return all monomials of total degree 1 … `degree`, in scikit-learn's order."""
    return [*itertools.combinations_with_replacement(range(column_count), total) for total in range(1, degree + 1)]


@functools.lru_cache(maxsize=32)
def build_operations(kind: str, column_count: int, degree: int) -> tuple[Array, list[int], int]:
    """Return the (operations, 7) table, the indices of its rows that read an input, and its scratch slot count.

    The caller sets a, α and β of the rows that read an input. `kind` is a key of `_RECURRENCES`, or "anchored": each
    feature is then its monomial's first column times the Chebyshev form of the other factors.
    """
    slots = {monomial: slot for slot, monomial in enumerate(list_monomials(column_count, degree))}
    scratch_slots = {}
    if kind == "anchored":
        cofactors = list_monomials(column_count, max(1, degree - 1))
        scratch_slots = {monomial: -1 - index for index, monomial in enumerate(cofactors)}
        operations = _list_operations("chebyshev", scratch_slots)
        operations += _list_operations("monomial", dict(itertools.islice(slots.items(), column_count)))
        operations += [
            (slot, monomial[0], scratch_slots[monomial[1:]], ABSENT, 1, 0, 0)
            for monomial, slot in slots.items()
            if len(monomial) > 1
        ]
    else:
        operations = _list_operations(kind, slots)
    table = np.array(operations, np.float64)
    return table, np.flatnonzero(table[:, SECOND_OPERAND] == FROM_INPUT).tolist(), len(scratch_slots)


def _list_operations(kind: str, slots: dict[Monomial, int]) -> list[tuple[float, ...]]:
    """Return one operation for each monomial. `slots` lists every monomial after its factors."""
    operations: list[tuple[float, ...]] = []
    for monomial, slot in slots.items():
        power = monomial.count(monomial[0])  # of its first column
        if len(monomial) == 1:
            operations.append((slot, 0, FROM_INPUT, ABSENT, 1, 0, 0))
        elif power < len(monomial):
            operations.append((slot, slots[monomial[:power]], slots[monomial[power:]], ABSENT, 1, 0, 0))
        else:
            alpha, gamma = _RECURRENCES[kind](power)
            operands = slots[monomial[:1]], slots[monomial[1:]]
            if power > 2 and gamma:
                operations.append((slot, *operands, slots[monomial[2:]], alpha, 0, gamma))
            else:  # k = 2 or γ = 0, so γ·Pₖ₋₂ is the constant γ
                operations.append((slot, *operands, ABSENT, alpha, gamma, 0))
    return operations


def differentiate_operations(
    table: Array, variable_rows: list[int], feature_count: int, scratch_slot_count: int
) -> tuple[Array, int]:
    """Return operations that compute the features' derivatives, and their scratch slot count.

    This is forward-mode differentiation: each slot receives its derivative, and its value moves to a new scratch slot.
    `variable_rows` are the rows of `table` that read the variable of differentiation.
    """
    slot_count = feature_count + scratch_slot_count
    temporary = -1 - scratch_slot_count - slot_count

    def get_value_slot(slot: float) -> float:
        return ABSENT if slot == ABSENT else -1 - scratch_slot_count - slot % slot_count

    operations = []
    for row, (out, a, b, c, alpha, beta, gamma) in enumerate(table.tolist()):
        value = get_value_slot(out)
        if b == FROM_INPUT:
            derivative = alpha if row in variable_rows else 0
            operations.append((value, a, b, c, alpha, beta, gamma))
            operations.append((out, value, value, ABSENT, 0, -derivative, 0))
        else:  # (α·a·b − γ·c)′ = α·a·b′ + (α·a′·b − γ·c′)
            operations.append((value, get_value_slot(a), get_value_slot(b), get_value_slot(c), alpha, beta, gamma))
            operations.append((temporary, a, get_value_slot(b), c, alpha, 0, gamma))
            operations.append((out, get_value_slot(a), b, temporary, alpha, 0, -1))
    return np.array(operations, np.float64), -temporary


def to_monomials(column_count: int, degree: int, maps: list[AffineMap], number_type: type) -> SparseEntries:
    """Return the coefficient of each monomial (row) in each Chebyshev or anchored feature (column).

    `maps` has each column's map to [−1, 1], followed for anchored features by each column's scaling as an anchor.
    `number_type` is float, or Fraction for exact results.
    """
    factors: list[Any] = []
    for scale, center in maps[:column_count]:
        slope = number_type(scale)
        factors += _expand_chebyshev(slope, -slope * number_type(center), degree)
    factors += [1, *(number_type(scale) for scale, _ in maps[column_count:])]
    rows, features, factor_indices = _build_conversion_pattern(column_count, degree, len(maps) > column_count)
    entry_factors = np.array(factors, float if number_type is float else object)[factor_indices]
    if factor_indices.shape[1] == 1:
        return SparseEntries(rows, features, entry_factors[:, 0])
    with np.errstate(over="ignore", invalid="ignore"):
        return SparseEntries(rows, features, entry_factors.prod(1))


def _expand_chebyshev(slope: Any, shift: Any, degree: int) -> list[Any]:
    """Return the flattened (degree + 1, degree + 1) table of the coefficient of xᵏ in Tₙ(slope·x + shift)."""
    previous = [1] + [0] * degree
    current = [shift, slope] + [0] * (degree - 1)
    table = previous + current
    for order in range(2, degree + 1):
        following = previous  # Tₙ₊₁ = 2·(slope·x + shift)·Tₙ − Tₙ₋₁ overwrites Tₙ₋₁
        for k in range(order + 1):
            following[k] = 2 * (shift * current[k] + (slope * current[k - 1] if k else 0)) - previous[k]
        table += following
        previous, current = current, following
    return table


@functools.lru_cache(maxsize=32)
def _build_conversion_pattern(column_count: int, degree: int, is_anchored: bool) -> tuple[Array, Array, Array]:
    """Return each entry's row, its column, and the indices of its factors in the list that `to_monomials` builds.

    That list holds a table from `_expand_chebyshev` for each column, then 1, then each anchor's scale.
    """
    monomials = list_monomials(column_count, degree)
    row_by_monomial = {monomial: row for row, monomial in enumerate(monomials)} | {(): -1}
    table_size = degree + 1
    index_of_one = column_count * table_size**2
    anchor_count = 1 if is_anchored else 0
    factor_count = min(column_count, degree) + anchor_count
    entries = []
    for feature, monomial in enumerate(monomials):
        anchor = monomial[:anchor_count]
        orders = Counter(monomial[anchor_count:])  # of each column's Chebyshev polynomial
        for powers in itertools.product(*(range(order + 1) for order in orders.values())):
            term = anchor
            indices = []
            for (column, order), power in zip(orders.items(), powers, strict=True):
                term += (column,) * power
                indices.append((column * table_size + order) * table_size + power)
            indices += [index_of_one + 1 + column for column in anchor]
            indices += [index_of_one] * (factor_count - len(indices))
            entries.append([row_by_monomial[term], feature, *indices])
    table = np.array(entries)
    return table[:, 0].copy(), table[:, 1].copy(), table[:, 2:].copy()
