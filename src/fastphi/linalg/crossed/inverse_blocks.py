"""Compute and invert the diagonal blocks of a `LevelSystem` and of its Schur complement."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.blocks import add_schur_blocks, add_schur_diagonal
from .level_blocks import factorize_equilibrated_blocks
from .row_products import RowProduct

# Curvatures here are relative to the diagonal of the system before any elimination, as their rounding errors are.
MIN_SCHUR_PIVOT = 1e-12  # a smaller pivot of the Schur complement may be the rounding error of a sum over many rows
MIN_SEMIDEFINITE_CURVATURE = -1e-8  # a lower one is not rounding error, even with ill-conditioned eliminated blocks


class InverseFactor(NamedTuple):
    """Upper triangular blocks W such that W·Wᵀ is a generalised inverse, which is 0 for the inactive features."""

    values: Array  # (width, width, level_count)
    is_semidefinite: bool

    def compute_inverse(self) -> Array:
        return np.einsum("jcg,kcg->jkg", self.values, self.values)


def compute_inverse_factor(blocks: Array, diagonal: Array, is_active: Array, min_pivot: float) -> InverseFactor:
    """Factorise blocks (width, width, level_count), with `min_pivot` relative to `diagonal` (width, level_count)."""
    with np.errstate(divide="ignore"):
        scales = np.where(is_active & (diagonal != 0), 1 / np.sqrt(np.abs(diagonal)), 0.0)
    scaled = blocks * scales * scales[:, None]
    if len(blocks) == 1:  # the same result in a third of the time
        factor = scales / np.sqrt(np.where(scaled > min_pivot, scaled, np.inf))
        return InverseFactor(factor, bool(scaled.min() >= MIN_SEMIDEFINITE_CURVATURE))
    factor, null_vectors = factorize_equilibrated_blocks(scaled, min_pivot)
    singular_levels = np.flatnonzero(null_vectors.any((0, 1)))
    null_vectors = null_vectors[:, :, singular_levels]
    products = np.einsum("jkg,kcg->jcg", scaled[:, :, singular_levels], null_vectors)
    is_semidefinite = (null_vectors * (products - MIN_SEMIDEFINITE_CURVATURE * null_vectors)).sum(0) >= 0
    return InverseFactor(factor * scales[:, None], bool(is_semidefinite.all()))


def compute_schur_blocks(product: RowProduct, category: int) -> Array:
    """Return a crossed category's blocks of the Schur complement, without that category's extra blocks."""
    rows = product.rows
    width, level_count = rows.category_indices[category].shape
    runs = (rows.get_levels(category), rows.run_bounds, rows.run_levels, product.weights)
    if rows.values[0] is None and rows.values[category] is None:
        sums = np.zeros((level_count, 2))
        add_schur_diagonal(*runs, product.eliminated_blocks, sums)
        return sums[None, None, :, 0]
    eliminated_width = len(rows.category_indices[0])
    factors = product.eliminated_blocks.reshape(-1, eliminated_width, eliminated_width)
    couplings = np.zeros((level_count, width, eliminated_width))
    blocks = np.zeros((level_count, width, width))
    add_schur_blocks(rows.table, category, *runs, factors, couplings, np.full(level_count, -1, np.int32), blocks)
    return np.ascontiguousarray(blocks.transpose(1, 2, 0))
