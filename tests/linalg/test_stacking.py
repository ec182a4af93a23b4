"""Hessians of several predictors, against the dense matrix of their blocks."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastphi.linalg.assembly import build_hessian_from_products
from fastphi.linalg.hessian import HessianStructure
from fastphi.linalg.quadratic_penalty import QuadraticPenalty
from fastphi.linalg.stacking import extract_factorization, extract_hessian, stack_hessians, stack_structures

ROW_COUNT = 300


class Predictor:
    """A random design matrix with the given numbers of dense features, levels and features for each level."""

    def __init__(self, dense_size, level_count=0, width=1, seed=0):
        rng = np.random.default_rng(seed)
        indices = np.arange(level_count * width).reshape(-1, width).T
        self.structure = HessianStructure.from_trailing_blocks(dense_size + indices.size, indices)
        self.design = rng.normal(size=(ROW_COUNT, self.structure.size))
        row_levels = rng.integers(max(level_count, 1), size=ROW_COUNT)
        for level, features in enumerate(self.structure.block_indices.T):
            self.design[np.ix_(row_levels != level, features)] = 0


DENSE = Predictor(3)
INTERCEPTS = Predictor(2, 6)
OTHER_INTERCEPTS = Predictor(1, 4, seed=1)
EQUALLY_MANY_INTERCEPTS = Predictor(1, 6, seed=2)
SLOPES = Predictor(2, 5, width=2)
# The predictors, whether they are coupled, and the expected (width, level_count) of the stacked blocks.
CASES = {
    "dense": ([DENSE] * 3, True, (1, 0)),
    "one layout": ([INTERCEPTS] * 3, True, (3, 6)),
    "one layout with slopes": ([SLOPES] * 2, True, (4, 5)),
    "category first": ([SLOPES, DENSE, DENSE], True, (2, 5)),
    "category last": ([DENSE, INTERCEPTS], True, (1, 6)),
    "uncoupled categories": ([INTERCEPTS, OTHER_INTERCEPTS], False, (1, 10)),
    "uncoupled categories of one size": ([INTERCEPTS, EQUALLY_MANY_INTERCEPTS], False, (2, 6)),
    "uncoupled widths": ([OTHER_INTERCEPTS, SLOPES], False, (2, 5)),
    "coupled categories": ([OTHER_INTERCEPTS, INTERCEPTS], True, (1, 6)),
    "coupled categories of one size": ([INTERCEPTS, EQUALLY_MANY_INTERCEPTS], True, (1, 6)),
}


def build_blocks(predictors, is_coupled):
    """Return the blocks of a positive definite Hessian, the dense matrix, and each predictor's slice of it."""
    roots = np.random.default_rng(3).normal(size=(ROW_COUNT, len(predictors), len(predictors)))
    row_hessians = roots @ roots.mT
    bounds = np.cumsum([0, *(predictor.structure.size for predictor in predictors)])
    coef_slices = [slice(*pair) for pair in itertools.pairwise(bounds)]
    matrix = np.zeros((bounds[-1], bounds[-1]))
    blocks = {}
    for (j, first), (k, second) in itertools.combinations_with_replacement(enumerate(predictors), 2):
        if is_coupled or j == k:
            block = first.design.T @ (row_hessians[:, j, k, None] * second.design)
            matrix[coef_slices[j], coef_slices[k]] = block
            matrix[coef_slices[k], coef_slices[j]] = block.T
            blocks[j, k] = build_hessian_from_products(block.dot, first.structure) if first is second else block
    return blocks, matrix, coef_slices


@pytest.mark.parametrize("name", CASES)
def test_stacked_hessian(name):
    predictors, is_coupled, expected_shape = CASES[name]
    blocks, matrix, _ = build_blocks(predictors, is_coupled)
    hessian = stack_hessians(blocks)
    structure = stack_structures([predictor.structure for predictor in predictors], blocks.keys())
    assert hessian.structure.block_indices.shape == expected_shape
    assert np.array_equal(structure.block_indices, hessian.structure.block_indices)
    assert_allclose(hessian.to_dense(), matrix, atol=1e-10)


@pytest.mark.parametrize("name", CASES)
def test_extraction_of_each_predictor(name):
    predictors, is_coupled, _ = CASES[name]
    blocks, matrix, coef_slices = build_blocks(predictors, is_coupled)
    hessian = stack_hessians(blocks)
    factorization = hessian.factorize(QuadraticPenalty(), hessian.get_diagonal())
    for predictor, coef_slice, contrast in zip(predictors, coef_slices, np.eye(len(predictors)), strict=True):
        block = extract_hessian(hessian, coef_slices, contrast, predictor.structure)
        assert block.dense_size == predictor.structure.dense_size
        assert_allclose(block.to_dense(), matrix[coef_slice, coef_slice], atol=1e-10)
        variances = extract_factorization(factorization, coef_slices, contrast).compute_inverse_diagonal()
        assert_allclose(variances, np.linalg.inv(matrix).diagonal()[coef_slice])


@pytest.mark.parametrize("predictor", [DENSE, INTERCEPTS, SLOPES])
def test_contrasts_share_the_columns_of_their_factors(predictor):
    blocks, matrix, coef_slices = build_blocks([predictor] * 3, is_coupled=True)
    hessian = stack_hessians(blocks)
    factorization = hessian.factorize(QuadraticPenalty(), hessian.get_diagonal())
    contrasts = np.array([[1, -2, 0.5], [0, 1, 3]])
    first_map, second_map = (np.kron(contrast, np.eye(predictor.structure.size)) for contrast in contrasts)
    first, second = (extract_factorization(factorization, coef_slices, contrast) for contrast in contrasts)
    covariance = first.dense_factor @ second.dense_factor.T + first.sparse_factor @ second.sparse_factor.T
    assert_allclose(covariance, first_map @ np.linalg.inv(matrix) @ second_map.T, atol=1e-12)
    combined = extract_hessian(hessian, coef_slices, contrasts[0], predictor.structure)
    assert_allclose(combined.to_dense(), first_map @ matrix @ first_map.T, atol=1e-9)
