"""The category whose levels are the combinations that a product of categories has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from ..kernels import formulas
from ..kernels.crossed.combinations import build_parameters, fill_combination
from ..sources.chunk import Chunk
from ..sources.levels import UNSEEN
from ..sources.schema import Key
from ..sources.values import Labels
from .base import AtomicBasis
from .lowered import LoweredFactor, LoweringOptions, Roughness

_HASHED_COMBINATION_COUNT = 64  # a sample of this size tells products apart, at a cost that does not grow with them
_LOOKUP_ROW_COUNT = 4096  # for one call of the kernel; the part of the trie that they search then stays in the L2 cache


@dataclass(frozen=True, eq=False, repr=False)
class CombinationLevels(Sequence[Any]):
    """The levels of `Combinations`: a tuple of the factors' levels for each, which is built only when it is read."""

    keys: tuple[Key, ...]  # the factors' columns, since equal levels must imply equal codes for every row
    factor_levels: tuple[Sequence[Any], ...]
    codes: Array  # (factors, combinations) int32, with its columns in lexicographic order
    has_unseen_level: bool  # whether UNSEEN follows the combinations

    def __len__(self) -> int:
        return self.codes.shape[1] + self.has_unseen_level

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return tuple(map(self.__getitem__, selection))
        if selection == self.codes.shape[1]:
            return UNSEEN
        return tuple(levels[code] for levels, code in zip(self.factor_levels, self.codes[:, selection], strict=True))

    def __contains__(self, level: object) -> bool:
        if isinstance(level, tuple):
            return super().__contains__(level)
        return self.has_unseen_level and level == UNSEEN

    def __hash__(self) -> int:
        return hash((len(self), self.codes[:, :: 1 + len(self) // _HASHED_COMBINATION_COUNT].tobytes()))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CombinationLevels)
            and (self.keys, len(self)) == (other.keys, len(other))
            and (self.codes is other.codes or np.array_equal(self.codes, other.codes))
            and self.factor_levels == other.factor_levels
        )


@dataclass(frozen=True, eq=False, repr=False)
class Combinations(AtomicBasis):
    """One indicator for each of some combinations of the levels of several categories, its `factors`.

    It replaces those categories in a term of a `BoundProduct`. An unseen combination is an error if every factor has
    unseen="error", unless it has a missing value that its factor accepts. Otherwise it is an unseen level.
    """

    factors: tuple[AtomicBasis, ...]
    codes: Array  # as in `CombinationLevels`
    has_unseen_level: bool = False
    is_categorical = True
    is_multivariate = True
    sums_to_one = True
    is_parametric = True

    def __post_init__(self) -> None:
        keys = tuple(factor.keys[0] for factor in self.factors)
        factor_levels = tuple(factor.levels for factor in self.factors)
        self.store(on=keys, levels=CombinationLevels(keys, factor_levels, self.codes, self.has_unseen_level))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lookup_parameters"}

    def __repr__(self) -> str:
        return " * ".join(map(repr, self.factors))

    def _get_identity(self) -> tuple[Any, ...]:
        return type(self), self.levels, self.factors

    @property
    def label(self) -> str:
        return " * ".join(factor.label for factor in self.factors)

    def list_atoms(self) -> list[AtomicBasis]:
        return list(self.factors)

    def list_inputs(self) -> list[tuple[Key, AtomicBasis]]:
        return [(self.keys[0], self)]

    def strip_options(self) -> Self:
        return type(self)(tuple(factor.strip_options() for factor in self.factors), self.codes, self.has_unseen_level)

    def with_unseen_level(self) -> Self:
        factors = [factor.with_unseen_level() if factor.accepts_unseen_levels else factor for factor in self.factors]
        return type(self)(tuple(factors), self.codes, has_unseen_level=True)

    def count_term_features(self, column_count: int) -> int:
        return len(self.levels)

    def list_feature_names(self) -> list[str]:
        pairs = zip(self.factors, self.codes, strict=True)
        factor_names = [np.array(factor.list_feature_names(), object)[codes] for factor, codes in pairs]
        return [" * ".join(names) for names in zip(*factor_names, strict=True)]

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        return LoweredFactor([(formulas.fill_indicator, ())], len(self.levels), slot_count=1, run_length=1)

    @property
    def is_shrunk(self) -> bool:
        return any(factor.is_shrunk for factor in self.factors)

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        return Roughness(ridge=np.ones(len(self.levels))) if self.is_shrunk else Roughness()

    def can_represent(self, other: AtomicBasis) -> bool:
        return other.is_categorical and set(other.keys) == set(self.keys)

    @property
    def accepts_unseen_levels(self) -> bool:
        return self._accepts_any_combination or any(factor.fills for factor in self.factors)

    @property
    def _accepts_any_combination(self) -> bool:
        return any(factor.get_arguments()["unseen"] != "error" for factor in self.factors)

    def build_labels(self, codes: Array) -> dict[Key, Labels]:
        labels: dict[Key, Labels] = {}
        for factor, factor_codes in zip(self.factors, self.codes, strict=True):
            labels |= factor.build_labels(factor_codes[codes])
        return labels

    def encode(self, chunk: Chunk) -> Array:
        codes, is_rejected = self.find_combinations([factor.encode(chunk) for factor in self.factors])
        is_fit = bool(chunk.targets) and not self.has_unseen_level
        if is_fit:  # it has no coefficient for any unseen combination
            is_rejected = codes < 0
        if is_rejected.any():
            row = int(is_rejected.argmax())
            labels = [chunk.label_columns[key] for key in self.keys]
            combination = tuple(column.levels[column.codes[row]] for column in labels)
            advice = "" if chunk.targets else '; Categorical(unseen="mean") on any factor accepts such combinations'
            raise ValueError(
                f"X columns {self.keys!r} have the combination of levels {combination!r} at {chunk.locator(row)}, "
                f"which the basis has not seen{advice}"
            )
        return codes

    def find_combinations(self, factor_codes: Sequence[Array]) -> tuple[Array, Array]:
        """Return each row's code, as `encode` defines it, and a mask of the rows that a prediction must reject."""
        row_count = len(factor_codes[0])
        codes = np.empty(row_count, np.int32)
        is_rejected = np.empty(row_count, bool)
        out_slot = len(self.factors)
        scratch_slot = out_slot + 1
        tile = np.empty((scratch_slot + 1, min(row_count, _LOOKUP_ROW_COUNT)))
        index = np.empty(tile.shape, np.int32)
        for start in range(0, row_count, _LOOKUP_ROW_COUNT):
            count = min(_LOOKUP_ROW_COUNT, row_count - start)
            row_slice = slice(start, start + count)
            for slot, column in enumerate(factor_codes):
                tile[slot, :count] = column[row_slice]
            fill_combination(self._lookup_parameters, tile, index, 0, out_slot, scratch_slot, count)
            values = tile[out_slot, :count]
            codes[row_slice] = np.where(values == 1, index[out_slot, :count], -1)
            is_rejected[row_slice] = np.isnan(values)
        return codes, is_rejected

    @cached_property
    def _lookup_parameters(self) -> Array:
        return self._build_parameters(range(len(self.factors)))

    def _build_parameters(self, slots: Sequence[int]) -> Array:
        return build_parameters(
            self.codes,
            list(slots),
            [_get_missing_code(factor) for factor in self.factors],
            accepts_unseen=self._accepts_any_combination,
            has_unseen_level=self.has_unseen_level,
        )


class RowCombinations(Combinations):
    """The same features for `kernels.row`, which has no Python to encode a row: the kernel finds the combination."""

    def list_inputs(self) -> list[tuple[Key, AtomicBasis]]:
        return [*factor.list_inputs() for factor in self.factors]

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        steps = [(fill_combination, self._build_parameters(options.input_slots))]
        return super().lower(options)._replace(steps=steps, scratch_slot_count=1)


def _get_missing_code(category: AtomicBasis) -> int:
    """Return the code of a missing value if the category accepts those; otherwise −1, which is that of no level."""
    if not category.fills:
        return -1
    return next((category.levels.index(level) for level in (None, UNSEEN) if level in category.levels), -1)
