"""A singular `LevelSystem`, made nonsingular by holding one more feature at 0 for each null vector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy import ndarray as Array

from .system import LevelSystem, SolveReport


class NullVectors(NamedTuple):
    """Null vectors that are 0 at the pins of all earlier ones."""

    pins: Array  # (count,)
    vectors: Any  # a sparse array (size, count), whose rows at `pins` are the identity


class PinnedSystem:
    """`parent` with only the features `is_free` active.

    If `null_vectors` are given, they must be those of all the new pins. A solve then uses the parent and its
    preconditioner: the inverse is P·A⁻·Pᵀ, where P subtracts the null vectors that bring the pins to 0.
    """

    def __init__(
        self, parent: LevelSystem, is_free: Array, null_vectors: Sequence[NullVectors] | None, is_nonsingular: bool
    ) -> None:
        has_pins = (is_free != parent.is_active).any()
        self.system = LevelSystem(parent.matrix, parent.penalty_blocks, is_free) if has_pins else parent
        self.is_nonsingular = is_nonsingular  # False if the null space is too large to pin
        self._solver = self.system if null_vectors is None else parent
        self._null_vectors = null_vectors or ()

    def solve(self, right_sides: Array, out: Array, atol: Array | float) -> SolveReport:
        """Solve as `LevelSystem.solve` does."""
        if self._null_vectors:
            right_sides = right_sides.copy()
        for pins, vectors in reversed(self._null_vectors):
            right_sides[pins] -= vectors.T @ right_sides
        report = self._solver.solve(right_sides, out, atol=atol)
        for pins, vectors in self._null_vectors:
            out -= vectors @ out[pins]
        return report
