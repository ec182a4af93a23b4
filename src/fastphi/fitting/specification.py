"""The model that the user asked for, with its basis bound to the data."""

from dataclasses import dataclass, replace

from numpy import ndarray as Array

from ..bases import Basis
from ..bases.base import concatenate_bases
from ..engine.terms import Term
from ..families import Family
from ..solvers.penalties import Lasso
from ..sources.schema import Key

type PenaltyArgument = float | str | Lasso  # a ridge's strength, "auto" or a `Lasso`


@dataclass
class Specification:
    """The arguments of `fit` that refits, predictions and summaries need."""

    basis: Basis
    family: Family
    intercept: bool
    penalty: PenaltyArgument
    solver: str
    columns: tuple[Key, ...]  # the keys of the columns of an X without names, in order
    has_vector_target: bool  # whether `coef` has the shape (features,), and not (features, outputs)
    target_names: tuple[str, ...]
    weight_name: str | None
    offset: str | tuple[str, ...] | float | None  # a column, a column for each class, or a constant
    needs_offset: bool  # whether the offset was an array, which predictions must then be given too
    is_default: bool = False  # whether `penalty` was None
    notes: tuple[str, ...] = ()  # lines for the summary
    # Whether the levels of a shrunk category have the mean 0 over the training rows, and not over the population.
    centres_shrunk_levels: bool = False
    # The mask of the features, in the layout's order, that the fallback penalises. None if there was no fallback.
    penalized_features: Array | None = None
    # Two masks from `separated_levels`: the levels that it has screened, which need no prior to stay finite, and those
    # that only the excluded rows determine, which get a weak ridge. None if there are no such levels.
    screened_levels: Array | None = None
    undetermined_levels: Array | None = None

    def is_random(self, term: Term) -> bool:
        """Return whether the term is a random effect with the population mean 0."""
        return self.is_smoothed and term.has_shrunk_category and not self.centres_shrunk_levels

    @property
    def is_smoothed(self) -> bool:
        return self.penalty == "auto"

    @property
    def allows_fallback(self) -> bool:
        """Whether this is the default's first, unpenalised attempt."""
        return self.is_default and self.penalty == 0

    @property
    def secondary_specifications(self) -> list[Specification]:
        """One for each linear predictor that has a basis of its own, such as the log σ of `Normal(scale=...)`."""
        return [
            replace(
                self,
                basis=basis,
                family=family,
                intercept=True,
                has_vector_target=True,
                target_names=(),
                offset=None,
                needs_offset=False,
                penalized_features=None,
                screened_levels=None,
                undetermined_levels=None,
            )
            for basis, family in zip(self.family.secondary_bases, self.family.secondary_families, strict=True)
        ]

    @property
    def combined_basis(self) -> Basis:
        """The sum of the main basis and those of the secondary predictors."""
        secondary_bases = self.family.secondary_bases
        return concatenate_bases([self.basis, *secondary_bases]) if secondary_bases else self.basis
