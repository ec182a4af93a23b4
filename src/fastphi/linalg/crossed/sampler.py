"""Repeatable random right sides b with the covariance A = C + S, so that A⁻¹·b has the covariance A⁻¹.

With C = Zᵀ·diag(w)·Z and S = R·Rᵀ, b = Zᵀ·√w·e + R·e′ for independent random signs e and e′ (Papandreou and Yuille,
2010, "Gaussian sampling by local perturbations").
"""

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.sampling import add_signed_rows
from ...kernels.runtime.records import LANES
from .level_blocks import compute_block_roots
from .system import LevelSystem

BATCH_SIZE = LANES  # samples that share a pass over the rows
_SIGNS = 1.0 - 2.0 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)  # (256, 8): the bits of a byte
_UNIT_VALUES = np.zeros((0, 1))


class RightSideSampler:
    """Draws batches of right sides. The random signs depend only on the batch index."""

    def __init__(self, system: LevelSystem) -> None:
        self._layout = system.matrix.level_layout
        self._inactive_features = np.flatnonzero(~system.is_active)
        self._categories, self._weights, _ = system.matrix.get_rows()
        self._penalty_roots = {
            category: compute_block_roots(blocks)
            for category, blocks in enumerate(system.extra_blocks or ())
            if blocks.any()
        }

    def _compute_row_scales(self) -> list[Array]:
        """Return √|w|, and its signed copy if a weight is negative. They are not cached, to lower the solves' peak."""
        roots = np.abs(self._weights)
        np.sqrt(roots, out=roots)
        return [roots, np.copysign(roots, self._weights)] if self._weights.min(initial=0) < 0 else [roots]

    def draw_batch(self, batch_index: int) -> list[Array]:
        """Return [b], of the shape (size, BATCH_SIZE), with E[b·bᵀ] = A in each column.

        Negative weights have no square root. The result is then a pair [b, c] with E[b·cᵀ] = A.
        """
        layout = self._layout
        rng = np.random.default_rng(batch_index)
        feature_codes = rng.integers(len(_SIGNS), size=layout.size, dtype=np.uint8)
        row_codes = rng.integers(len(_SIGNS), size=len(self._weights), dtype=np.uint8)
        feature_signs = _SIGNS.take(feature_codes, 0) if self._penalty_roots else _SIGNS
        result = []
        for scales in self._compute_row_scales():
            right_sides = np.empty((layout.size, BATCH_SIZE))
            for category, (indices, levels, values) in enumerate(self._categories):
                if category in self._penalty_roots:
                    sums = layout.multiply_blocks(self._penalty_roots[category], feature_signs, category)
                else:
                    sums = np.zeros((indices.size, BATCH_SIZE))
                add_signed_rows(levels, _UNIT_VALUES if values is None else values, scales, row_codes, _SIGNS, sums)
                right_sides[layout.features[category]] = sums
            right_sides[self._inactive_features] = 0
            result.append(right_sides)
        return result
