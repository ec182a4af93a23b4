"""The result of `engine.grouped_gram` for some chunks. The cost of a merge grows with their rows, not the levels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..linalg.assembly import build_hessian
from ..linalg.block_diagonal import BlockDiagonal
from ..linalg.crossed.matrix import CrossedMatrix
from ..linalg.hessian import Hessian, HessianStructure
from .gram import GramResult

_BATCH_VALUE_COUNT = 1 << 18  # indexed addition copies the rows that it adds to, so it runs in batches of 2 MB


class CouplingRows(NamedTuple):
    """A term of the coupling block B that is zero outside some rows."""

    features: Array | slice  # distinct indices among the grouped features; a slice if it has them all
    values: Array  # (features, dense_size)


@dataclass
class PartialHessian:
    """The Hessian [[A, Bᵀ], [B, C]], in which B is still a sum of terms."""

    dense_block: Array
    coupling_terms: list[CouplingRows]
    grouped_block: BlockDiagonal | CrossedMatrix
    structure: HessianStructure

    def __add__(self, other: Any) -> PartialHessian:
        total = PartialHessian(
            self.dense_block + other.dense_block,
            self.coupling_terms + other.coupling_terms,
            self.grouped_block + other.grouped_block,
            self.structure,
        )
        # The terms are summed once they take twice the memory of B.
        grouped_size = self.grouped_block.size
        if sum(len(term.values) for term in total.coupling_terms) < 2 * grouped_size:
            return total
        return replace(total, coupling_terms=[CouplingRows(slice(0, grouped_size), total._sum_coupling_terms())])

    def _sum_coupling_terms(self) -> Array:
        if len(self.coupling_terms) == 1 and isinstance(self.coupling_terms[0].features, slice):
            return self.coupling_terms[0].values
        total = np.zeros((self.grouped_block.size, len(self.dense_block)))
        batch_size = max(1, _BATCH_VALUE_COUNT // max(1, len(self.dense_block)))
        for features, values in self.coupling_terms:
            if isinstance(features, slice):
                total += values
                continue
            for start in range(0, len(features), batch_size):
                total[features[start : start + batch_size]] += values[start : start + batch_size]
        return total

    def to_hessian(self) -> Hessian:
        return build_hessian(self.dense_block, self._sum_coupling_terms(), self.grouped_block, self.structure)


class PartialGramResult(NamedTuple):
    """A `GramResult` whose Hessian is not yet assembled."""

    hessian: PartialHessian
    gradients: Array
    pearson_chi2: Array
    loss: float
    min_row_hessian: float

    def merge(self, other: PartialGramResult) -> PartialGramResult:
        """Combine the results for two disjoint sets of rows."""
        return PartialGramResult(
            self.hessian + other.hessian,
            self.gradients + other.gradients,
            self.pearson_chi2 + other.pearson_chi2,
            self.loss + other.loss,
            min(self.min_row_hessian, other.min_row_hessian),
        )

    def assemble(self) -> GramResult:
        return GramResult(self.hessian.to_hessian(), self.gradients, self.pearson_chi2, self.loss, self.min_row_hessian)


type ChunkResult = GramResult | PartialGramResult  # all the chunks of a pass return the same type


def merge_results(first: ChunkResult, second: Any) -> ChunkResult:
    return first.merge(second)
