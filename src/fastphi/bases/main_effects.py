"""The initial main effect that `Auto` gives each kind of column (docs/method.md, "Auto")."""

from collections import Counter
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..sources import Source
from ..sources.data_summary import DataSummary
from ..sources.levels import sort_levels
from ..sources.schema import Key
from ..sources.times import NUMBER, SECONDS_PER_DAY, is_date
from .base import AtomicBasis, format_column_name
from .categorical import Categorical, Missing
from .column_profile import ColumnProfile, count_levels, profile_columns
from .lowered import MIN_SHRUNK_SIZE
from .misread_text import check_text_column
from .polynomial import Linear
from .spline import BSpline

# Feature budgets, which bound the cost of factorising the first model's Hessian.
_SPLINE_BUDGET = 900
_LEVEL_BUDGET = 1200  # the largest category is exempt, since its block of the Hessian is diagonal
_MIN_SPLINE_SIZE = 3
_MIN_LEVEL_QUOTA = 4

_MAX_KNOT_VALUES = 5  # up to this many distinct values, a knot at each one costs less than a cubic spline
_SPLINE_SIZES = ((8000, 16), (300, 12), (0, 8))  # (minimum row count, initial size); selection can enlarge a spline
_MIN_UNPOOLED_LEVELS = 50  # this many of the most frequent levels are kept, however rare they are
_MIN_LEVEL_FREQUENCY = 6  # other levels with fewer rows are pooled
_POOLING_ROW_LIMIT = 200_000  # from here on, passes cost more than factorisations, so pooling rare levels saves little
_IDENTIFIER_FRACTION = 0.9  # a text column with more distinct values per row is treated as row identifiers
_MIN_IDENTIFIER_LEVELS = 10  # a column with fewer levels never is
_MIN_ROWS_PER_FIXED_EFFECT = 10  # fixed effects then raise the expected RMSE by at most 5%, even if all are noise

_SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
_SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
_CYCLES = ((SECONDS_PER_DAY, 24), (_SECONDS_PER_WEEK, 28), (_SECONDS_PER_YEAR, 24))  # (period, maximum spline size)
_MIN_CYCLE_COUNT = 1.5  # in the data's range; fewer cannot be distinguished from the trend
_MIN_TIMES_PER_FEATURE = 4  # distinct times for each feature of a cycle
_MIN_CYCLE_SIZE = 4
_MIN_CUBIC_CYCLE_SIZE = 8  # smaller periodic splines are piecewise linear


def build_main_effects(source: Source) -> tuple[list[AtomicBasis], list[str]]:
    """Return the main effects of an untyped reader's columns, and notes on the columns that get none."""
    profiles = profile_columns(source)
    summary = source.get_summary()
    row_count = int(summary.weight_summary.observation_count)
    kinds = {key: _classify_column(key, profile, summary) for key, profile in profiles.items()}
    level_counts = {key: _collect_level_counts(key, profiles[key], source) for key in kinds if kinds[key] == "labels"}
    categories = _build_categories(level_counts, row_count)
    max_spline_size = _choose_spline_size(profiles, row_count)
    effects: list[AtomicBasis] = []
    unused_columns: dict[str, list[str]] = {}
    for key, kind in kinds.items():
        if kind == "labels":
            effects.append(categories[key])
        elif kind == "numbers":
            effects.append(_build_numeric_effect(key, profiles[key], max_spline_size))
            if is_date(summary.units.get(key, NUMBER)):
                sampled_times = source.get_sample().drop_missing([key]).numeric_columns[key]
                effects += _build_cycles(key, np.union1d(sampled_times, summary.ranges[key]))
        else:
            unused_columns.setdefault(kind, []).append(format_column_name(key))
    notes = [f"Left out as {kind}: {', '.join(names)}." for kind, names in unused_columns.items()]
    return _make_small_effects_fixed(effects, level_counts, row_count), notes


def build_pooled_category(key: Key, counts: Counter[Any], size: int) -> Categorical:
    """Keep the size − 1 most frequent levels, with ties in sorted order, and pool all others in one feature."""
    by_frequency = sorted(sort_levels(counts), key=counts.__getitem__, reverse=True)
    return Categorical(key, sort_levels(by_frequency[: size - 1]), unseen="pool", shrink=True)


def _classify_column(key: Key, profile: ColumnProfile, summary: DataSummary) -> str:
    """Return one of "labels", "numbers", "identifiers", "constant" and "empty"."""
    levels = profile.levels
    if levels.row_count:
        if not profile.is_declared_categorical:
            check_text_column(key, levels.counts)
        if levels.level_count == 1 and levels.row_count == summary.weight_summary.observation_count:
            return "constant"
        is_unique = levels.level_count > _IDENTIFIER_FRACTION * levels.row_count
        return "identifiers" if is_unique and levels.level_count >= _MIN_IDENTIFIER_LEVELS else "labels"
    if not len(profile.distinct_values):
        return "empty"
    return "constant" if len(profile.distinct_values) == 1 and key not in summary.incomplete_keys else "numbers"


def _collect_level_counts(key: Key, profile: ColumnProfile, source: Source) -> Counter[Any]:
    """Count each level, the missing one too. If there are too many, the sample supplies the frequent ones."""
    missing_count = int(source.get_summary().weight_summary.observation_count) - profile.levels.row_count
    counts = profile.levels.counts + Counter[Any]({None: missing_count})
    return counts if profile.levels.stride == 1 else Counter(count_levels(source.get_sample(), key) | counts)


def _build_categories(level_counts: dict[Key, Counter[Any]], row_count: int) -> dict[Key, AtomicBasis]:
    """Divide the level budget among the columns, fewest levels first. Pool the rarest levels that exceed a quota."""
    categories: dict[Key, AtomicBasis] = {}
    level_budget = _LEVEL_BUDGET
    for key, counts in sorted(level_counts.items(), key=lambda item: len(item[1])):
        remaining_count = len(level_counts) - len(categories)
        quota = len(counts) if remaining_count == 1 else max(_MIN_LEVEL_QUOTA, level_budget // remaining_count)
        if row_count < _POOLING_ROW_LIMIT:
            frequent_count = sum(count >= _MIN_LEVEL_FREQUENCY for count in counts.values())
            quota = min(quota, 1 + max(_MIN_UNPOOLED_LEVELS, frequent_count))
        if len(counts) > quota:
            categories[key] = build_pooled_category(key, counts, quota)
        else:
            categories[key] = Categorical(key, unseen="mean", shrink=True)
        level_budget -= min(quota, len(counts))
    return categories


def _choose_spline_size(profiles: dict[Key, ColumnProfile], row_count: int) -> int:
    curve_count = sum(len(profile.distinct_values) > _MAX_KNOT_VALUES for profile in profiles.values())
    size_for_rows = next(size for min_row_count, size in _SPLINE_SIZES if row_count >= min_row_count)
    return min(size_for_rows, max(_MIN_SPLINE_SIZE, _SPLINE_BUDGET // max(curve_count, 1)))


def _build_numeric_effect(key: Key, profile: ColumnProfile, max_spline_size: int) -> AtomicBasis:
    values = profile.distinct_values
    if len(values) == 1:
        return Missing(key)
    if profile.is_boolean:
        return Categorical(key, unseen="mean", shrink=True)
    if len(values) == 2:
        return Linear(key, shrink=True)
    if len(values) <= _MAX_KNOT_VALUES:
        return BSpline(len(values), 1, knots=values, extrapolate="constant", on=key)
    size = min(max_spline_size, len(values) + 2)  # a cubic with a knot at each value has 2 more features than values
    return BSpline(size, min(3, size - 1), extrapolate="constant", on=key)


def _build_cycles(key: Key, times: Array) -> list[AtomicBasis]:
    """Return a periodic spline for each calendar cycle that the sorted, distinct times cover at several phases."""
    cycles: list[AtomicBasis] = []
    for period, max_size in _CYCLES:
        phase_count = len(np.unique(np.round(times % period / period * max_size) % max_size))
        # Daily data already have two phases of the day, if a clock change moves midnight by an hour.
        min_phase_count = 3 if period == SECONDS_PER_DAY else 2
        if times[-1] - times[0] < _MIN_CYCLE_COUNT * period or phase_count < min_phase_count:
            continue
        if period == _SECONDS_PER_WEEK and phase_count <= 2 * 7:  # daily data, with up to two phases for each day
            size = 7  # one feature for each weekday
        else:
            size = int(np.clip(min(phase_count, len(times) // _MIN_TIMES_PER_FEATURE), _MIN_CYCLE_SIZE, max_size))
        cycles.append(BSpline(size, 1 if size < _MIN_CUBIC_CYCLE_SIZE else 3, period=period, on=key))
    return cycles


def _make_small_effects_fixed(
    effects: list[AtomicBasis], level_counts: dict[Key, Counter[Any]], row_count: int
) -> list[AtomicBasis]:
    """Make binary columns and categories of few levels fixed effects, if there are enough rows for all of them.

    The estimated variance of so few random effects is often 0, and their intervals then have no width.
    """
    contrast_counts = {}
    for index, effect in enumerate(effects):
        if isinstance(effect, Linear | Categorical):
            key = effect.keys[0]
            level_count = len(level_counts[key]) if key in level_counts else 2
            if level_count < MIN_SHRUNK_SIZE:
                contrast_counts[index] = level_count - 1
    if sum(contrast_counts.values()) * _MIN_ROWS_PER_FIXED_EFFECT > row_count:
        return effects
    return [effect.replace(shrink=None) if index in contrast_counts else effect for index, effect in enumerate(effects)]
