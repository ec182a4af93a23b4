"""The summary that the first pass builds: ranges, levels, totals and a sample of the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from .chunk import CLASS_KEY, Chunk, Interval
from .levels import Level, Levels, LevelUnion, merge_levels
from .reader import Target
from .sampling import RowSample
from .schema import Key
from .times import is_date
from .weights import WeightSummary, sum_loss_constant

_DECILE_SAMPLE_SIZE = 128  # enough for a robust range, whose ends need only be approximate


def merge_intervals(left: Interval, right: Interval) -> Interval:
    """Return the smallest interval that contains both."""
    return min(left[0], right[0]), max(left[1], right[1])


def merge_ranges(left: dict[Key, Interval], right: dict[Key, Interval]) -> dict[Key, Interval]:
    return {key: merge_intervals(interval, right[key]) for key, interval in left.items()}


def draw_sorted_sample(values: Array, count: int) -> Array:
    """Return about `count` values, sorted. The stride is odd, so that it cannot alias with an even period."""
    sample = values[:: len(values) // count | 1].astype(np.float64)
    sample.sort()
    return sample


def _compute_robust_range(values: Array, low: float, high: float) -> Interval:
    """Clip the range [low, high] of `values` to three times their interdecile range, which excludes far outliers."""
    if not len(values):
        return low, high
    sample = draw_sorted_sample(values, _DECILE_SAMPLE_SIZE)
    lower_decile = float(sample[len(sample) // 10])
    upper_decile = float(sample[-1 - len(sample) // 10])
    width = upper_decile - lower_decile
    return (max(low, lower_decile - width), min(high, upper_decile + width)) if width > 0 else (low, high)


def _sum_offsets(chunk: Chunk) -> float | Array:
    if chunk.offset is None:
        return 0.0
    totals = [statistics.total for statistics in chunk.statistics.offsets]
    return totals[0] if chunk.offset.ndim == 1 else np.array(totals)


def _sum_class_weights(chunk: Chunk) -> dict[Level, float]:
    if CLASS_KEY not in chunk.label_columns:
        return {}
    codes, levels, _ = chunk.label_columns[CLASS_KEY]
    totals = np.bincount(codes, chunk.sample_weight).tolist()
    return {level: float(total) for level, total in zip(levels, totals, strict=False) if total}


def _find_levels(chunk: Chunk, key: Key) -> Levels:
    # An untyped column may have as many levels as rows.
    return Levels() if chunk.is_untyped else chunk.find_used_levels(key)


def _merge_orders(left: tuple[Level, ...], right: tuple[Level, ...]) -> tuple[Level, ...]:
    return left if left == right else Levels(dict.fromkeys(left + right))


@dataclass
class DataSummary:
    """Statistics of some rows. The summaries of disjoint chunks merge into that of their union."""

    weight_summary: WeightSummary
    ranges: dict[Key, Interval]
    robust_ranges: dict[Key, Interval]  # without far outliers
    level_unions: dict[Key, LevelUnion]  # see `levels`
    level_orders: dict[Key, tuple[Level, ...]]  # as an ordered categorical declares them; otherwise empty
    units: dict[Key, str]
    incomplete_keys: set[Key]  # the numeric columns with missing values
    target_totals: list[float]  # the weighted sum of each output; 0 for class labels
    target_ranges: list[Interval]  # (0, 0) for class labels
    class_weights: dict[Level, float]  # the weight sum of each class label
    offset_total: float | Array  # weighted; (classes,) if the offset has a column for each class
    loss_constant: float  # see `sum_loss_constant`
    chunk_sizes: list[tuple[tuple[str, int], int]]  # each chunk's (part, first row), and its row count
    sample: RowSample | None = None

    @classmethod
    def from_chunk(cls, chunk: Chunk, target: Target | None, sample: RowSample | None = None) -> DataSummary:
        statistics = chunk.statistics
        ranges = {}
        robust_ranges = {}
        for key, (low, high, _) in statistics.numeric_columns.items():
            values = chunk.numeric_columns[key]
            if key in chunk.missing_masks and not chunk.is_imputed:
                values = values[~chunk.missing_masks[key]]
                low = float(values.min(initial=np.inf))
                high = float(values.max(initial=-np.inf))
            ranges[key] = low, high
            robust_ranges[key] = _compute_robust_range(values, low, high)
        return cls(
            weight_summary=WeightSummary.from_chunk(chunk),
            ranges=ranges,
            robust_ranges=robust_ranges,
            level_unions={key: LevelUnion.from_levels(_find_levels(chunk, key)) for key in chunk.label_columns},
            level_orders={key: labels.order for key, labels in chunk.label_columns.items()},
            units=chunk.units,
            incomplete_keys={key for key, mask in chunk.missing_masks.items() if mask.any()},
            target_totals=[total for _, _, total in statistics.targets],
            target_ranges=[(low, high) for low, high, _ in statistics.targets],
            class_weights=_sum_class_weights(chunk),
            offset_total=_sum_offsets(chunk),
            loss_constant=0.0 if target is None else sum_loss_constant(chunk, target),
            chunk_sizes=[((chunk.locator.part, chunk.locator.first_row), chunk.row_count)],
            sample=sample,
        )

    @cached_property
    def levels(self) -> dict[Key, Levels]:
        """The sorted levels that occur in each label column."""
        return {key: merge_levels(union.parts) for key, union in self.level_unions.items()}

    @property
    def row_count(self) -> int:
        return self.weight_summary.row_count

    @property
    def weight_sum(self) -> float:
        return self.weight_summary.total

    @property
    def date_keys(self) -> frozenset[Key]:
        return frozenset(key for key, unit in self.units.items() if is_date(unit))

    def merge(self, other: DataSummary) -> DataSummary:
        self._require_compatible(other)
        sample = None
        if self.sample is not None and other.sample is not None:
            sample = self.sample.merge(other.sample, self.row_count + other.row_count)
        return DataSummary(
            weight_summary=self.weight_summary.merge(other.weight_summary),
            ranges=merge_ranges(self.ranges, other.ranges),
            robust_ranges=merge_ranges(self.robust_ranges, other.robust_ranges),
            level_unions={key: union.merge(other.level_unions[key]) for key, union in self.level_unions.items()},
            level_orders={
                key: _merge_orders(order, other.level_orders[key]) for key, order in self.level_orders.items()
            },
            units=other.units | self.units,
            incomplete_keys=self.incomplete_keys | other.incomplete_keys,
            target_totals=[left + right for left, right in zip(self.target_totals, other.target_totals, strict=True)],
            target_ranges=list(map(merge_intervals, self.target_ranges, other.target_ranges, strict=True)),
            class_weights={
                level: self.class_weights.get(level, 0.0) + other.class_weights.get(level, 0.0)
                for level in self.class_weights | other.class_weights
            },
            offset_total=self.offset_total + other.offset_total,
            loss_constant=self.loss_constant + other.loss_constant,
            chunk_sizes=self.chunk_sizes + other.chunk_sizes,
            sample=sample,
        )

    def _require_compatible(self, other: DataSummary) -> None:
        if len(self.target_totals) != len(other.target_totals):
            raise ValueError(
                f"y has {len(self.target_totals)} column(s) in one chunk and {len(other.target_totals)} in another"
            )
        for key, unit in self.units.items():
            if is_date(unit) != is_date(other.units.get(key, unit)):
                raise ValueError(f"X column {key!r} holds dates in one chunk and not in another")
