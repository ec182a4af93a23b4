"""The totals of the sample weights, and the part of the likelihood that depends only on them and the target."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy import ndarray as Array

from .chunk import Chunk

_SLICE_ROW_COUNT = 1 << 16  # bounds the size of temporary arrays


@dataclass
class WeightSummary:
    """Totals over the rows of positive weight.

    A row with the frequency weight w stands for w observations of precision 1. A row with the precision weight w is one
    observation, whose variance is dispersion·V(μ)/w.
    """

    row_count: int
    total: float
    are_frequencies: bool = False
    log_total: float = 0.0  # Σ log(precision) over the observations

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> WeightSummary:
        weights = chunk.sample_weight
        if weights is None:
            return cls(chunk.row_count, chunk.row_count, chunk.has_frequency_weights)
        statistics = chunk.statistics.sample_weight
        assert statistics is not None
        if chunk.has_frequency_weights:
            return cls(chunk.row_count, statistics.total, are_frequencies=True)
        parts = (weights[start : start + _SLICE_ROW_COUNT] for start in range(0, chunk.row_count, _SLICE_ROW_COUNT))
        return cls(chunk.row_count, statistics.total, log_total=sum(np.log(part, dtype=float).sum() for part in parts))

    def merge(self, other: WeightSummary) -> WeightSummary:
        return WeightSummary(
            self.row_count + other.row_count,
            self.total + other.total,
            self.are_frequencies,
            self.log_total + other.log_total,
        )

    @property
    def observation_count(self) -> float:
        return self.total if self.are_frequencies else self.row_count

    @property
    def are_all_one(self) -> bool:
        return self.total == self.row_count and self.log_total == 0

    @property
    def mean_precision(self) -> float:
        """The mean over the observations, which is also the precision of a new observation."""
        return self.total / self.observation_count


class HasLossConstant(Protocol):
    def compute_loss_constant(self, y: Array, /) -> Array | None: ...


def sum_loss_constant(chunk: Chunk, target: HasLossConstant) -> float:
    """Return the negative log-likelihood minus the kernel's loss, summed over the chunk's rows and outputs."""
    total = 0.0
    for part in chunk.split(_SLICE_ROW_COUNT):
        for y in part.targets:
            constant = target.compute_loss_constant(y)
            if constant is None:
                return total
            total += float(np.sum(constant if part.sample_weight is None else constant * part.sample_weight))
    return total
