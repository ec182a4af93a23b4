"""Refuse a text column that holds numbers or dates which its reader did not parse."""

import re
from collections import Counter

from ..sources.levels import Level
from ..sources.schema import Key

_NUMBER = r"[-+−(]?[$€£¥]?\s?[-+]?(\d{1,3}([,. ']\d{3})+|\d+)?([.,]\d+)?(?<=\d)([eE][-+]?\d+)?\s?[%$€£)]?"
_DAY_PART = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|\d\d?[ -]\w{3,9}[ -]\d{4}|\w{3,9} \d\d?, \d{4}"
_PATTERNS = {"dates": re.compile(rf"({_DAY_PART})([ T]\d\d?:\d\d.*)?"), "numbers": re.compile(_NUMBER)}
# Markers of missing values are the usual reason that a column stays text, so they do not count against parsing it.
_MISSING_MARKER = re.compile(r"[\W_]*(n[./]?a|nan|null|none|missing|unknown)?[\W_]*", re.IGNORECASE)
_MIN_PARSED_FRACTION = 0.9  # of the rows or of the distinct texts; labels such as 1, 2, 3, "4+" stay below it


def check_text_column(key: Key, level_counts: Counter[Level]) -> None:
    """Raise ValueError if the levels are numbers or dates, apart from markers of missing values and rare exceptions."""
    text_counts: Counter[str] = Counter()
    for level, count in level_counts.items():
        text = str(level).strip()
        if not _MISSING_MARKER.fullmatch(text):
            text_counts[text] += count
    for kind, pattern in _PATTERNS.items():
        parsed_texts = list(filter(pattern.fullmatch, text_counts))
        if len(parsed_texts) < 2:
            continue
        row_fraction = sum(text_counts[text] for text in parsed_texts) / text_counts.total()
        if max(row_fraction, len(parsed_texts) / len(text_counts)) >= _MIN_PARSED_FRACTION:
            raise ValueError(
                f"X column {key!r} is text, but it looks like {kind}, such as {min(parsed_texts)!r}; convert it to "
                f"{kind}, add Categorical(on={key!r}) if they are labels, or exclude it with Auto(on=...)"
            )
