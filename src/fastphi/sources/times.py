"""The unit of a numeric column, and the UTC offsets of time zones.

A column's *unit* is NUMBER, SECONDS, DURATION, or for dates the name of their time zone.
"""

import datetime
import functools
import os
import re
import sys
import zoneinfo
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .values import is_missing

NUMBER = "number"
SECONDS = "seconds"  # numbers that may be dates, in seconds since 1970
DURATION = "duration"
UTC = "UTC"
SECONDS_PER_DAY = 86_400
_PLAUSIBLE_SECONDS = 1e8, 1e10  # 1973 to 2286
_TRANSITION_YEARS = 1900, 2200  # outside these, a zone keeps its nearest offset
_TRANSITION_SEARCH_STEP = 7 * SECONDS_PER_DAY  # no zone changes its offset twice within a week


def is_date(unit: str) -> bool:
    return unit not in (NUMBER, SECONDS, DURATION)


def infer_unit(values: Array) -> str:
    if values.dtype != object:
        return {"M": UTC, "m": DURATION}.get(values.dtype.kind, NUMBER)
    first_value = next((value for value in values if not is_missing(value)), None)
    if not isinstance(first_value, datetime.date | np.datetime64):
        return DURATION if isinstance(first_value, datetime.timedelta | np.timedelta64) else NUMBER
    # Naming the local zone reads a file, so name each zone once. dateutil's zones cannot be hashed.
    tzinfos = (getattr(value, "tzinfo", None) for value in values if not is_missing(value))
    distinct_tzinfos = {repr(tzinfo): tzinfo for tzinfo in tzinfos}.values()
    zones = set(map(get_zone_name, distinct_tzinfos))
    return zones.pop() if len(zones) == 1 else UTC


def learn_unit(unit: str, example: float, has_names: bool) -> str:
    """Return the unit that later rows must match, given a training column's unit and one of its values."""
    could_be_dates = not has_names or _PLAUSIBLE_SECONDS[0] <= example <= _PLAUSIBLE_SECONDS[1]
    return SECONDS if unit == NUMBER and could_be_dates else unit


def describe_unit_mismatch(unit: str, learned_unit: str, has_names: bool) -> str | None:
    """Return why a column cannot replace the training column, or None. An unnamed numeric array holds seconds."""
    kind = _describe_unit(unit)
    learned_kind = _describe_unit(learned_unit)
    if kind == learned_kind or learned_unit == SECONDS or (unit == NUMBER and not has_names):
        return None
    if unit == DURATION and learned_unit == NUMBER:
        return None
    return f"holds {kind}, but it held {learned_kind} in the rows that the basis learned from; convert the column"


def _describe_unit(unit: str) -> str:
    if is_date(unit):
        return "dates"
    return "durations" if unit == DURATION else "numbers"


def get_zone_name(zone: Any) -> str:
    """Return the canonical name of a zone, given as a name or as a `tzinfo` of zoneinfo, pytz, dateutil or datetime."""
    if zone is None or isinstance(zone, str):
        name = re.sub(r"^dateutil/|(?<=^[+-]\d\d):", "", zone or UTC).replace("+0000", UTC)
        # A path, such as /etc/localtime, links to a file of the time zone database.
        path = os.path.realpath(name) if os.path.isabs(name) and "zoneinfo/" not in name else name
        return re.sub(r".*zoneinfo[^/]*/", "", path)
    fixed_offset = zone.utcoffset(None)
    if fixed_offset is not None:
        return f"{datetime.datetime(1970, 1, 1, tzinfo=zone):%z}" if fixed_offset else UTC
    if type(zone).__name__ == "tzlocal":  # it has no name, so load the same zone from TZ or /etc/localtime
        zone = sys.modules["dateutil.tz"].gettz()
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or re.sub(r".*\('|'\)", "", repr(zone))
    return get_zone_name(name)


def load_time_zone(name: str) -> datetime.tzinfo | None:
    try:
        return datetime.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)
    except ValueError, KeyError, OSError:
        raise ValueError(
            f"the time zone {name!r} is unknown; convert the column to one such as 'Europe/Paris', or install tzdata"
        ) from None


@functools.cache
def compute_utc_offsets(zone_name: str) -> Array:
    """Return a (2, transitions) array: the instants at which a zone's UTC offset changes, and the new offsets.

    Both are in seconds. The first instant is the lowest float. Each transition is found by bisection.
    """
    zone = load_time_zone(zone_name)

    def get_offset(instant: int) -> float:
        return datetime.datetime.fromtimestamp(instant, zone).utcoffset().total_seconds()  # type: ignore[union-attr]

    first, last = (int(datetime.datetime(year, 1, 1, tzinfo=datetime.UTC).timestamp()) for year in _TRANSITION_YEARS)
    instants = [-sys.float_info.max]
    offsets = [get_offset(first)]
    for start in range(first, last, _TRANSITION_SEARCH_STEP):
        stop = start + _TRANSITION_SEARCH_STEP
        offset = get_offset(stop)
        if offset == offsets[-1]:
            continue
        while stop - start > 1:
            middle = (start + stop) // 2
            if get_offset(middle) == offset:
                stop = middle
            else:
                start = middle
        instants.append(stop)
        offsets.append(offset)
    return np.array([instants, offsets])
