"""Estimated times of an objective's passes, from which solvers choose between Hessians and gradients."""

from ..engine import costs
from ..engine.gram_accumulator import estimate_gram_nanoseconds
from ..engine.layout import DesignLayout
from ..sources import Source

_MIN_EXPENSIVE_HESSIAN_RATIO = 5  # the time to sum a Hessian, divided by the time to read its rows
# Correcting a Hessian saves time only if a new one takes longer than both of these: seconds, and gradient passes.
_MIN_CORRECTED_HESSIAN_SECONDS = 0.3
_MIN_CORRECTED_HESSIAN_RATIO = 3


class PassCosts:
    """The part of `DataObjective` that estimates costs. They are for one predictor on the main basis, on one thread."""

    source: Source
    layout: DesignLayout

    @property
    def is_in_memory(self) -> bool:
        return self.source.is_in_memory

    @property
    def hessian_seconds(self) -> float:
        return 1e-9 * self.source.get_summary().row_count * estimate_gram_nanoseconds(self.layout)

    @property
    def gradient_seconds(self) -> float:
        """A term of one atom can have a lookup table, which bounds its cost at one lookup for Φ and one for Φᵀ."""
        nanoseconds = sum(
            min(term.nanoseconds, 2 * costs.TABLE_ROW) if len(term.atoms) == 1 else term.nanoseconds
            for term in self.layout.terms
        )
        return 1e-9 * self.source.get_summary().row_count * nanoseconds

    @property
    def has_expensive_hessian(self) -> bool:
        """Whether summing a Hessian takes much longer than reading the inputs and y from disk."""
        read_nanoseconds = costs.READ_VALUE * (len(self.layout.inputs) + 1)
        return estimate_gram_nanoseconds(self.layout) >= _MIN_EXPENSIVE_HESSIAN_RATIO * read_nanoseconds

    @property
    def has_cheap_gradients(self) -> bool:
        """Whether several gradients cost less than one Hessian."""
        return self.is_in_memory or (self.source.is_persisted and self.has_expensive_hessian)

    @property
    def is_correction_faster(self) -> bool:
        """Whether `hessian_correction` takes much less time than a new Hessian."""
        min_seconds = max(_MIN_CORRECTED_HESSIAN_SECONDS, _MIN_CORRECTED_HESSIAN_RATIO * self.gradient_seconds)
        return self.hessian_seconds > min_seconds
