"""The levels of a category, with the indexes that keep millions of them quick to look up, compare and merge."""

import bisect
import itertools
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray as Array

from .factorization import IntegerIndex, factorize_integers

Level = str | int | float | bool | None  # None is the level of missing values, where they have one
UNSEEN = "\0unseen"  # the level that pools all levels that a basis does not list
PLACEHOLDERS = (None, UNSEEN)  # the levels that are not values, and so have no type

_MIN_INDEXED_LEVEL_COUNT = 256  # for fewer levels, a dict has less overhead than NumPy
_FINGERPRINT_MODULUS = 2**32 - 5  # the largest 32-bit prime
_INT64_RANGE = range(-(2**63), 2**63)
_MAX_EXACT_INTEGER = 2**53  # from here on, float64 cannot tell consecutive integers apart

_tokens = itertools.count()


def sort_levels(levels: Iterable[Level]) -> list[Level]:
    """Return the numbers in order, then the strings in order, then None."""
    items: list[Any] = list(levels)
    value_types = set(map(type, items))
    if value_types == {str} or value_types <= {int, float, bool}:
        return sorted(items)
    result = sorted([level for level in items if not isinstance(level, str) and level is not None])
    result += sorted([level for level in items if isinstance(level, str)])
    return [*result, None] if None in items else result


def hash_levels(levels: Iterable[Level]) -> list[int]:
    """Return a 32-bit hash of each level. Unlike `hash`, it is the same in every process."""
    return list(map(zlib.crc32, map(str.encode, map(repr, levels))))


class Levels(tuple[Any, ...]):
    """A tuple of distinct levels. After their first use, `in`, `index`, `hash` and `==` take constant time.

    Integer levels are also held as an array, so that they are searched and merged without Python objects.
    """

    is_known_sorted = False  # it is in the order of `sort_levels`

    @classmethod
    def from_sorted(cls, items: Iterable[Level]) -> Self:
        levels = cls(items)
        levels.is_known_sorted = True
        return levels

    @classmethod
    def from_integers(cls, integers: Array, placeholders: tuple[Level, ...] = ()) -> Self:
        """Return the levels of a distinct array of any integer dtype, followed by `placeholders`."""
        items = integers.tolist()
        items += placeholders
        levels = cls(items)
        if len(integers) and fits_int64(integers):
            levels.integers = integers.astype(np.int64, copy=False)
        return levels

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the caches. An array is pickled far faster than its integers."""
        if self.integers is None:
            return Levels, (self[:],)
        return Levels.from_integers, (self.integers, self[len(self.integers) :])

    # Cached views

    @cached_property
    def _value_count(self) -> int:
        """The number of levels before the trailing placeholders."""
        count = len(self)
        while count and self[count - 1] in PLACEHOLDERS:
            count -= 1
        return count

    @cached_property
    def value_types(self) -> set[type]:
        """The types of the levels before the trailing placeholders."""
        if vars(self).get("integers") is not None:
            return {int}
        return set(map(type, itertools.islice(self, self._value_count)))

    @cached_property
    def integers(self) -> Array | None:
        """The levels before the trailing placeholders, as int64; None unless all are integers in that range."""
        if self.value_types != {int}:
            return None
        try:
            return np.fromiter(self, np.int64, self._value_count)
        except OverflowError:
            return None

    @cached_property
    def texts(self) -> Sequence[str]:
        """The levels that are strings, except UNSEEN."""
        if self.value_types == {str} and not 0 <= self.find_code(UNSEEN) < self._value_count:
            return self[: self._value_count]
        if str not in self.value_types:
            return ()
        return [level for level in self if isinstance(level, str) and level != UNSEEN]

    def list_texts_starting_with_digit(self) -> Sequence[str]:
        texts = self.texts
        if self.is_known_sorted:
            return texts[bisect.bisect_left(texts, "0") : bisect.bisect_left(texts, chr(ord("9") + 1))]
        return [text for text in texts if text[:1].isdigit()]

    @cached_property
    def fingerprints(self) -> Array:
        """A 32-bit hash of each level, then of None. Equal levels have equal hashes in every process and `Levels`."""
        integers = np.zeros(0, np.int64) if self.integers is None else self.integers
        others = [*self[len(integers) :], None]
        hashes = hash_levels(others)
        if self.integers is None and not self.value_types.isdisjoint((int, bool)):
            # An integer must have the same hash as in `Levels` that hold only integers.
            pairs = zip(others, hashes, strict=True)
            hashes = [level % _FINGERPRINT_MODULUS if isinstance(level, int) else checksum for level, checksum in pairs]
        return np.concatenate([integers % _FINGERPRINT_MODULUS, hashes])

    @cached_property
    def integer_index(self) -> IntegerIndex | None:
        return None if self.integers is None else IntegerIndex(self.integers)

    @cached_property
    def _code_by_level(self) -> dict[Level, int]:
        return dict(zip(self, itertools.count()))

    @cached_property
    def _code_by_placeholder(self) -> dict[Level, int]:
        """The codes of the placeholders, which are found without the index of all levels."""
        start = 0 if self.integers is None else len(self.integers)
        candidates = self[start:]
        return {level: start + candidates.index(level) for level in PLACEHOLDERS if level in candidates}

    @cached_property
    def _cache(self) -> dict[Any, Any]:
        """The results of methods, by name and argument."""
        return {}

    # Comparison

    @cached_property
    def _token(self) -> int:
        """A number that only equal `Levels` share."""
        return next(_tokens)

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Levels):
            return super().__eq__(other)
        if len(self) != len(other):
            return False
        is_equal = self._token == other._token or super().__eq__(other)
        if is_equal:
            self._token = other._token = min(self._token, other._token)
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other

    # Lookup

    @property
    def _uses_integer_index(self) -> bool:
        return len(self) >= _MIN_INDEXED_LEVEL_COUNT and self.integers is not None

    def find_code(self, level: Any) -> int:
        """Return the index of `level`, or −1."""
        if level is None or (isinstance(level, str) and (level == UNSEEN or self._uses_integer_index)):
            return self._code_by_placeholder.get(level, -1)
        if type(level) is int and self._uses_integer_index and self.integer_index:
            return int(self.integer_index.find_codes(np.array([level]))[0]) if level in _INT64_RANGE else -1
        return self._code_by_level.get(level, -1)

    def __contains__(self, level: object) -> bool:
        return self.find_code(level) >= 0

    def index(self, level: Any, *bounds: Any) -> int:
        code = -1 if bounds else self.find_code(level)
        return code if code >= 0 else super().index(level, *bounds)

    def find_codes(self, others: Sequence[Level]) -> Array:
        """Return the index of each of `others` as int32, or −1. The result may be cached, so do not modify it."""
        if not self._uses_integer_index and len(others) < _MIN_INDEXED_LEVEL_COUNT:
            return self._find_codes_in_dict(others)
        others = as_levels(others)
        cache_key = "codes", self._token
        if cache_key not in others._cache:
            others._cache[cache_key] = self._compute_codes(others)
        return others._cache[cache_key]

    def _compute_codes(self, others: Levels) -> Array:
        if self._uses_integer_index and self.integer_index and others.integers is not None:
            placeholder_codes = np.array([self.find_code(level) for level in others[len(others.integers) :]], np.int32)
            return np.concatenate([self.integer_index.find_codes(others.integers), placeholder_codes])
        return self._find_codes_in_dict(others)

    def _find_codes_in_dict(self, others: Sequence[Level]) -> Array:
        return np.fromiter(map(self._code_by_level.get, others, itertools.repeat(-1)), np.int32, len(others))

    # Derived levels

    def with_level(self, placeholder: Level) -> Levels:
        """Return the levels with None or UNSEEN appended, unless they hold it. Every call returns the same object."""
        if placeholder in self:
            return self
        if placeholder not in self._cache:
            levels = Levels((*self, placeholder))
            levels.integers = self.integers
            self._cache[placeholder] = levels
        return self._cache[placeholder]

    def extend(self, others: Levels) -> Levels:
        """Return these levels, followed by those of `others` that they lack."""
        if self is others or self == others:
            return self
        cache_key = "extension", others._token
        if cache_key not in self._cache:
            new_levels = others.take(np.flatnonzero(self.find_codes(others) < 0))
            self._cache[cache_key] = Levels(self + new_levels) if new_levels else None
        return self._cache[cache_key] or self

    def take(self, codes: Array) -> Levels:
        """Return the levels that have these distinct indices."""
        if len(codes) == len(self) and (codes[1:] > codes[:-1]).all():
            return self
        if self._uses_integer_index and self.integers is not None and codes.max(initial=0) < len(self.integers):
            return Levels.from_integers(self.integers[codes])
        return Levels(map(self.__getitem__, codes.tolist()))


def as_levels(levels: Iterable[Level]) -> Levels:
    return levels if isinstance(levels, Levels) else Levels(levels)


def fits_int64(integers: Array) -> bool:
    return integers.dtype.kind == "i" or int(integers.max(initial=0)) in _INT64_RANGE


def are_exact_floats(levels: Iterable[Level]) -> bool:
    """Return whether every level but the placeholders is a number that float64 identifies."""
    levels = as_levels(levels)
    if levels.integers is not None:
        return max(-int(levels.integers.min()), int(levels.integers.max())) < _MAX_EXACT_INTEGER
    values = (level for level in levels if level not in PLACEHOLDERS)
    return not any(isinstance(level, str) or abs(level) >= _MAX_EXACT_INTEGER for level in values)


def merge_levels(parts: Sequence[Levels]) -> Levels:
    """Return the sorted union. If the first part equals it, that part is returned with its caches."""
    if len(parts) == 1 and parts[0].is_known_sorted:
        return parts[0]
    arrays = [part.integers for part in parts if part.integers is not None and len(part.integers) == len(part)]
    if len(arrays) == len(parts) == 1 and (arrays[0][1:] > arrays[0][:-1]).all():
        return parts[0]
    if len(arrays) == len(parts):
        union = Levels.from_integers(factorize_integers(np.concatenate(arrays))[1])
    else:
        # Unlike a set, a dict keeps the parts' sorted runs, which the sort merges.
        union = Levels.from_sorted(sort_levels(parts[0] if len(parts) == 1 else dict.fromkeys(itertools.chain(*parts))))
    return parts[0] if union == parts[0] else union


class LevelUnion(NamedTuple):
    """The union of the levels of several chunks.

    The parts are merged only once the later ones together are as large as the first, so that the total time is linear
    in their sizes, and the memory in the size of the union.
    """

    parts: tuple[Levels, ...]
    size: int  # of all parts together

    @classmethod
    def from_levels(cls, levels: Levels) -> LevelUnion:
        return cls((levels,), len(levels))

    @property
    def min_level_count(self) -> int:
        return len(self.parts[0])

    def merge(self, other: LevelUnion) -> LevelUnion:
        union = LevelUnion(self.parts + other.parts, self.size + other.size)
        return union if union.size < 2 * self.min_level_count else LevelUnion.from_levels(merge_levels(union.parts))
