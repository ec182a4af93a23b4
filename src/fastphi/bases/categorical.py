"""Indicators of a column's levels, and of its missing values."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_bool, check_choice, check_level_count
from ..kernels import formulas
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.factorization import take_codes
from ..sources.levels import UNSEEN, Levels, as_levels
from ..sources.matching import require_matching_types
from ..sources.schema import Key
from ..sources.values import Labels, to_level, to_levels
from .base import AtomicBasis, ColumnSelector, format_column_name
from .lowered import MIN_SHRUNK_SIZE, LoweredFactor, LoweringOptions, Roughness


def format_level(level: Any) -> str:
    if level is None:
        return "missing"
    if isinstance(level, tuple):  # a combination of levels
        return ", ".join(map(format_level, level))
    return "(other)" if level == UNSEEN else str(level)


def _parse_levels(values: Iterable[Any]) -> Levels:
    if isinstance(values, Sized):
        check_level_count(len(values), "the argument `levels`")
    levels = Levels(to_levels(values if isinstance(values, Array) else list(values), "levels"))
    if not levels or len(set(levels)) < len(levels):
        raise ValueError("levels must be a list of distinct values")
    return levels


def _apply_declared_order(levels: Levels, order: tuple[Any, ...]) -> Levels:
    """Return the levels that `order` lists, in its order, and then the others."""
    if not order:
        return levels
    codes = levels.find_codes(order)
    ordered_codes = np.concatenate([codes[codes >= 0], np.arange(len(levels))])
    _, first_positions = np.unique(ordered_codes, return_index=True)
    return levels.take(np.argsort(first_positions))


@dataclass(frozen=True, eq=False, repr=False)
class Categorical(AtomicBasis):
    """One indicator for each level of a column.

    Parameters
    ----------
    on : name, position or list, optional
        The columns; by default all.
    levels : list, optional
        By default those in the data: sorted, or in an ordered categorical's own order. None is the missing level.
    reference : level, optional
        `effect`, `summary` and `plot` then give contrasts with this level, not with the mean.
    unseen : {"error", "mean", "pool"}
        How predictions treat any other level: an error, or no effect and a wider interval. With "pool", all other
        levels share one more feature, in the fit too.
        A level of another type, such as "100" for 100, is always refused.
    shrink : bool, optional
        Under smoothing, whether the levels are a random effect. By default they are from six levels up.

    Examples
    --------
    >>> import fastphi as fp
    >>> model = fp.fit(fp.Categorical(unseen="mean"), ["a", "a", "b", "b"], [1, 3, 5, 7])
    >>> model.predict(["a", "b", "c"])
    array([2., 6., 4.])
    """

    on: ColumnSelector = None
    levels: Any = None
    reference: Any = None
    unseen: str = "error"
    shrink: bool | None = None
    is_categorical = True
    sums_to_one = True
    is_parametric = True

    def validate_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "reference": to_level(self.reference, "reference"),
            "unseen": check_choice("unseen", self.unseen, ("error", "mean", "pool")),
            "shrink": None if self.shrink is None else check_bool("shrink", self.shrink),
        }
        if self.levels is None:
            return arguments
        if isinstance(self.levels, str) or not np.iterable(self.levels):
            raise TypeError(f"levels must be a list, not {self.levels!r}")
        levels = self.levels if isinstance(self.levels, Levels) else _parse_levels(self.levels)
        return arguments | {"levels": self._finalize_levels(levels)}

    def store(self, **values: Any) -> None:
        if isinstance(values.get("levels"), tuple):
            values["levels"] = as_levels(values["levels"])
        super().store(**values)

    def _finalize_levels(self, levels: Levels) -> Levels:
        """Check that the levels include the reference, and append the pooled level if there is one."""
        reference = to_level(self.reference, "reference")
        if reference is not None and reference not in levels:
            raise ValueError(f"the reference {self.reference!r} is not among the levels {list(levels[:20])}")
        return levels.with_level(UNSEEN) if self.unseen == "pool" else levels

    @property
    def unlearned_parameter(self) -> str:
        return "levels" if self.levels is None else ""

    @property
    def _lacks_missing_level(self) -> bool:
        """Whether it accepts missing values, but has no level for them."""
        return self.fills is not None and None not in self.levels and UNSEEN not in self.levels

    @property
    def accepts_unseen_levels(self) -> bool:
        """Whether a row may hold none of its levels."""
        return self.unseen == "mean" or self._lacks_missing_level

    def learn(self, source: Source) -> Self:
        key = self.keys[0]
        if self.levels is None:
            summary = source.get_summary()
            levels = _apply_declared_order(summary.levels[key], summary.level_orders.get(key, ()))
        elif self._lacks_missing_level and source.reader.keeps_missing and None in source.get_summary().levels[key]:
            levels = self.levels.with_level(None)
        else:
            return self
        levels = self._finalize_levels(levels)
        # Later passes then encode the column by these levels.
        source.reader.add_known_levels(key, levels)
        source.reader.unlearned_keys.discard(key)
        return self.replace(levels=levels)

    def encode(self, chunk: Chunk) -> Array:
        """Return each row's index in `levels`, as int32. An unseen level has the index of UNSEEN, or else −1."""
        key = self.keys[0]
        labels = chunk.label_columns[key]
        if labels.levels == self.levels:
            return labels.codes
        basis_codes = self.levels.find_codes(labels.levels)
        is_unseen = basis_codes < 0
        if is_unseen.any():
            require_matching_types(labels, self.levels, f"X column {key!r}", chunk.locator)
            self._check_unseen_levels(chunk, is_unseen)
            basis_codes = np.where(is_unseen, np.int32(self.levels.find_code(UNSEEN)), basis_codes)
        elif chunk.is_reused and np.array_equal(basis_codes, np.arange(len(basis_codes))):
            return labels.codes  # a copy would stay in the chunk's cache
        return take_codes(basis_codes, labels.codes)

    def _check_unseen_levels(self, chunk: Chunk, is_unseen: Array) -> None:
        """Raise if a row has an unseen level that is not accepted. `is_unseen` is over the chunk's levels."""
        key = self.keys[0]
        codes, levels, _ = chunk.label_columns[key]
        is_rejected = is_unseen.copy()
        if not chunk.targets or UNSEEN in self.levels:  # otherwise a fit has no coefficient for any unseen level
            if self.unseen != "error":
                return
            if None in levels:
                is_rejected[levels.index(None)] = False
        is_row_rejected = is_rejected[codes]
        if is_row_rejected.any():
            row = int(is_row_rejected.argmax())
            advice = "" if chunk.targets else '; Categorical(unseen="mean") accepts such levels'
            raise ValueError(
                f"X column {key!r} has the level {levels[codes[row]]!r} at {chunk.locator(row)}, "
                f"which the basis has not seen{advice}"
            )

    def build_labels(self, codes: Array) -> dict[Key, Labels]:
        """Return the label column of rows that have these indices in `levels`."""
        return {self.keys[0]: Labels(codes.astype(np.int32), self.levels)}

    def count_term_features(self, column_count: int) -> int:
        return 1 if self.levels is None else len(self.levels)

    def list_feature_names(self) -> list[str]:
        return self.format_feature_names(self.levels)

    def format_feature_names(self, levels: Iterable[Any]) -> list[str]:
        """Return the name of the feature of each of these levels."""
        column_name = format_column_name(self.keys[0])
        return [f"{column_name}={format_level(level)}" for level in levels]

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        return LoweredFactor([(formulas.fill_indicator, ())], len(self.levels), slot_count=1, run_length=1)

    @property
    def is_shrunk(self) -> bool:
        return len(self.levels) >= MIN_SHRUNK_SIZE if self.shrink is None else self.shrink

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        return Roughness(ridge=np.ones(len(self.levels))) if self.is_shrunk else Roughness()

    def can_represent(self, other: AtomicBasis) -> bool:
        return other.is_categorical and other.keys == self.keys


@dataclass(frozen=True, eq=False, repr=False)
class Missing(AtomicBasis):
    """1 where a column of numbers is missing. `missing="indicator"` adds it."""

    on: ColumnSelector = None
    is_missing_indicator = True
    is_parametric = True
    is_shrunk = True

    def count_term_features(self, column_count: int) -> int:
        return 1

    def list_feature_names(self) -> list[str]:
        return [f"{format_column_name(self.keys[0])}=missing"]

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        # The kernel's input is the missing-value mask. This operation (see recurrences.py) copies it.
        copy_input = (0, 0, formulas.FROM_INPUT, formulas.ABSENT, 1, 0, 0)
        return LoweredFactor([(formulas.fill_polynomial, copy_input)], feature_count=1, slot_count=1)

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        return Roughness(ridge=np.ones(1))

    def can_represent(self, other: AtomicBasis) -> bool:
        return self == other
