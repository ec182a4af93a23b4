"""Seeded level systems of each kind of connectivity, with their dense matrices."""

import numpy as np
import scipy

from fastphi.linalg.crossed.matrix import CategoryRows, CrossedMatrix, RowPattern
from fastphi.linalg.crossed.system import LevelSystem


def draw_skewed_levels(rng, level_count, row_count):
    frequencies = rng.lognormal(size=level_count)
    return rng.choice(level_count, row_count, p=frequencies / frequencies.sum())


def draw_panel(rng, worker_count, firm_count, move_probability, max_distance=None, period_count=6):
    """Return each row's worker, firm and period. A worker moves by at most `max_distance` along a chain of firms."""
    firms = np.empty((worker_count, period_count), int)
    firms[:, 0] = draw_skewed_levels(rng, firm_count, worker_count)
    for period in range(1, period_count):
        if max_distance is None:
            destinations = rng.choice(firms[:, 0], worker_count)
        else:
            steps = rng.integers(-max_distance, max_distance + 1, worker_count)
            destinations = np.clip(firms[:, period - 1] + steps, 0, firm_count - 1)
        firms[:, period] = np.where(rng.random(worker_count) < move_probability, destinations, firms[:, period - 1])
    workers, periods = np.indices(firms.shape)
    return workers.ravel(), firms.ravel(), periods.ravel()


def build_system(levels, penalties=None, values=None, weights=None, has_reference=True):
    """`penalties` has a number or a (width, width) matrix for each category. `values` has a matrix or None for each.

    With `has_reference`, the first feature of each unpenalised category is inactive.
    """
    penalties = penalties or [0] * len(levels)
    values = values or [None] * len(levels)
    categories, penalty_blocks, references = [], [], []
    size = 0
    for labels, penalty, row_values in zip(levels, penalties, values, strict=True):
        codes = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        width = 1 if row_values is None else row_values.shape[1]
        level_count = int(codes.max()) + 1
        indices = size + np.arange(width * level_count).reshape(level_count, width).T
        categories.append(CategoryRows(np.ascontiguousarray(indices), codes, row_values))
        block = penalty if np.ndim(penalty) else penalty * np.eye(width)
        penalty_blocks.append(np.repeat(block[:, :, None], level_count, 2))
        if has_reference and not block.any():
            references.append(size)
        size += indices.size
    is_active = np.ones(size, bool)
    is_active[references] = False
    weights = np.ones(len(levels[0])) if weights is None else weights
    is_penalized = any(blocks.any() for blocks in penalty_blocks)
    matrix = CrossedMatrix(RowPattern(categories, None), weights)
    return LevelSystem(matrix, penalty_blocks if is_penalized else None, is_active)


def compute_dense_matrix(system):
    """Return C + S, with zeros in the rows and columns of the inactive features."""
    total = scipy.sparse.csr_array(system.matrix.to_sparse()).toarray()
    for blocks, indices in zip(system.penalty_blocks or (), system.matrix.category_indices, strict=False):
        total[indices[:, None], indices] += blocks
    return total * system.is_active * system.is_active[:, None]
