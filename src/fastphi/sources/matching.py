"""Detect one value that arrives under two types, such as 100 and "100", and would silently become two levels."""

import contextlib
import datetime
import decimal
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from .levels import PLACEHOLDERS, Level, Levels, as_levels
from .values import Labels, RowDescriber, to_level

_NUMBER_TYPES = {int, float, bool}
_BOOLEANS = {"true": True, "false": False}
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_DATE_LEVEL_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(T\d\d:[\d:.]+)?")  # as `to_level` writes a date
# A date in whole seconds without trailing fields of 0. It parses to itself, so it need not be parsed.
_SHORTEST_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(T(?!24|00:00$)\d\d:\d\d(:(?!00)\d\d)?)?", re.ASCII)
_NANOSECONDS_PATTERN = re.compile(r"\.\d{6}0*[1-9]")  # digits that `datetime` would truncate
# The exponent has at most 3 digits, as in a float, so that parsing cannot build a huge integer.
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")


def _parse_text(text: str) -> Level:
    """Return the level that a CSV reader would make of `text`: a boolean, a number, a date, or else the text itself."""
    normalized = text.strip().lower()
    with contextlib.suppress(ValueError, OverflowError):
        if _NUMBER_PATTERN.fullmatch(normalized):
            number = decimal.Decimal(normalized)
            return to_level(number if number == number.to_integral_value() else float(number), "text")
        if _DATE_PATTERN.match(text) and not _NANOSECONDS_PATTERN.search(text):
            return to_level(datetime.datetime.fromisoformat(text), "text")
    return _BOOLEANS.get(normalized, text)


def _find_spellings(levels: Levels, others: Levels) -> Iterator[tuple[str, Level]]:
    """Yield each text in `levels` that parses to a different level in `others`, with that level."""
    texts = levels.texts
    if _NUMBER_TYPES.isdisjoint(others.value_types):  # only a date parses to a level that is text
        texts = list(filter(_DATE_PATTERN.match, levels.list_texts_starting_with_digit()))
    for text in itertools.filterfalse(_SHORTEST_DATE_PATTERN.fullmatch, texts):
        parsed = _parse_text(text)
        if parsed != text and parsed in others:
            yield text, parsed


def _get_type_name(level: Level) -> str:
    """Return "date", "text" or "number". A boolean is a number, since True and 1 are one level."""
    if isinstance(level, str):
        return "date" if _DATE_LEVEL_PATTERN.fullmatch(level) else "text"
    return "number"


def _list_type_names(levels: Levels) -> set[str]:
    """Return the distinct results of `_get_type_name` for levels without placeholders."""
    date_count = sum(map(bool, map(_DATE_LEVEL_PATTERN.fullmatch, levels.texts)))
    counts = {"date": date_count, "text": len(levels.texts) - date_count, "number": len(levels) - len(levels.texts)}
    return {type_name for type_name, count in counts.items() if count}


def _describe_level(level: Level) -> str:
    if isinstance(level, str) and _parse_text(level) != level:  # such as a date that `to_level` did not write
        return f"the text {level!r}"
    return f"the {'boolean' if isinstance(level, bool) else _get_type_name(level)} {level!r}"


def require_distinct_values(levels: Levels, name: str) -> None:
    """Refuse a column whose `levels` hold a value both as text and as a number, boolean or date."""
    spellings = dict(_find_spellings(levels, levels))
    if spellings:
        text = min(spellings)
        parsed = next(level for level in levels if level == spellings[text])
        raise ValueError(
            f"{name} holds both {_describe_level(parsed)} and {_describe_level(text)}, which would be two levels; "
            "give the column one type in all rows and chunks, for example with dtype= in pandas.read_csv"
        )


def _find_conflicts(levels: Levels, known_levels: Levels) -> dict[Level, Level]:
    """Map each of `levels` that `known_levels` lacks because of its type to a known level of the other type."""
    if levels.value_types | known_levels.value_types <= _NUMBER_TYPES:
        return {}
    is_known = known_levels.find_codes(levels) >= 0
    is_value = np.ones(len(levels), bool)
    is_value[[levels.index(placeholder) for placeholder in PLACEHOLDERS if placeholder in levels]] = False
    has_known_level = (is_known & is_value).any()
    unseen = levels.take(np.flatnonzero(~is_known & is_value))
    if not unseen:
        return {}
    conflicts: dict[Level, Level] = {}
    type_names = _list_type_names(unseen)
    if not has_known_level and type_names.isdisjoint(map(_get_type_name, _skip_placeholders(known_levels))):
        example = next(_skip_placeholders(known_levels), None)
        conflicts = {} if example is None else dict.fromkeys(unseen, example)
    conflicts.update(_find_spellings(unseen, known_levels))
    if type_names != {"text"}:
        conflicts.update((parsed, text) for text, parsed in _find_spellings(known_levels, unseen))
    return conflicts


def _skip_placeholders(levels: Iterable[Level]) -> Iterator[Level]:
    return (level for level in levels if level not in PLACEHOLDERS)


def require_matching_types(
    labels: Labels, known_levels: Iterable[Level], name: str, describe_row: RowDescriber
) -> None:
    """Refuse levels that are not among the `known_levels` of a basis because they have another type.

    A level is refused if it equals a known one after parsing, such as "100" and 100. All levels are refused if the
    column and the basis have no type (number, date or text) in common. Any other level is an ordinary unseen level.
    """
    known_levels = as_levels(known_levels)
    conflicts = _find_conflicts(as_levels(labels.levels), known_levels)
    if not conflicts:
        return
    # Test the rows, since `labels.levels` may include the levels of dropped rows.
    is_refused = np.array([level in conflicts for level in labels.levels])[labels.codes]
    if is_refused.any():
        row = int(is_refused.argmax())
        level = labels.levels[labels.codes[row]]
        example = next(candidate for candidate in known_levels if candidate == conflicts[level])
        raise ValueError(
            f"{name} holds {_describe_level(level)} at {describe_row(row)}, but the basis has levels such as "
            f"{_describe_level(example)}; convert the column to the type that the basis was bound to"
        )
