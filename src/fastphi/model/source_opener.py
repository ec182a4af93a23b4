"""Open the rows that are passed to a fitted model's methods, with the columns and defaults of its fit."""

from typing import Any

from ..bases import Basis, build_reader, list_required_keys
from ..checks import check_choice
from ..families import Family
from ..fitting.result import FitResult
from ..sources import Source, open_source
from ..sources.chunk import Chunk
from ..sources.reader import RawBatch
from ..sources.schema import Key

MISSING_CHOICES = ("raise", "nan")  # for the methods that return a value for each row


class SourceOpener:
    """Opens sources for the model of `result`. `family` determines the shape of the offset."""

    def __init__(self, result: FitResult, family: Family) -> None:
        self._specification = result.specification
        self._has_frequency_weights = result.training_summary.weight_summary.are_frequencies
        self._family = family

    def resolve_offset(self, offset: Any) -> Any:
        """Return the caller's offset, or else the column, columns or constant that `fit` was given."""
        if offset is not None:
            return offset
        specification = self._specification
        if specification.needs_offset:
            raise ValueError("offset is required, since the model was fitted with an offset array; pass 0 for none")
        return list(specification.offset) if isinstance(specification.offset, tuple) else specification.offset

    def resolve_sample_weight(self, sample_weight: Any) -> Any:
        """Return the caller's weights, or else the name of the column that `fit` was given."""
        return self._specification.weight_name if sample_weight is None else sample_weight

    def open_source(self, X: Any, offset: Any, missing: str, basis: Basis) -> Source:
        """Open a source that reads the columns of `basis`, and no target."""
        source = open_source(RawBatch(X, None, None, offset), required_keys=self._list_required_keys(basis))
        missing = check_choice("missing", missing, MISSING_CHOICES)
        source.select(build_reader(basis, self._specification.columns, None, missing, family=self._family))
        return source

    def open_source_with_target(
        self, batch: RawBatch, missing: str, basis: Basis | None = None, *, keep_sample: bool = False
    ) -> Source:
        """Open a source that reads y and the columns of `basis`; by default those of all predictors."""
        specification = self._specification
        basis = basis or specification.combined_basis
        source = open_source(batch, drop_missing=missing == "drop", required_keys=self._list_required_keys(basis))
        source.require_target(specification.target_names)
        source.has_frequency_weights = self._has_frequency_weights
        reader = build_reader(basis, specification.columns, specification.family, missing)
        source.select(reader, keep_sample=keep_sample)
        return source

    def draw_sample(self, X: Any, y: Any) -> Chunk:
        """Sample the rows to plot. Targets are omitted if the model needs an offset array, since η is then unknown."""
        specification = self._specification
        source = open_source(RawBatch(X, y), required_keys=specification.columns)
        target_names = set(specification.target_names)
        has_target = source.has_target or (bool(target_names) and target_names <= set(source.schema.keys))
        if has_target and not specification.needs_offset:
            batch = RawBatch(X, y, None, self.resolve_offset(None))
            return self.open_source_with_target(batch, "drop", keep_sample=True).get_sample()
        source.select(build_reader(specification.basis, specification.columns, None, "nan"), keep_sample=True)
        return source.get_sample()

    def _list_required_keys(self, basis: Basis) -> tuple[Key, ...]:
        """Return the columns that X must have: those of `basis` if they match by name, and otherwise all."""
        return tuple(key for key in list_required_keys(basis) if isinstance(key, str)) or self._specification.columns
