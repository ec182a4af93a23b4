"""The iterative form of the Hessian, against dense linear algebra."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from fastphi.linalg.assembly import build_hessian
from fastphi.linalg.crossed.matrix import CategoryRows, CrossedMatrix, RowPattern
from fastphi.linalg.quadratic_penalty import BlockDiagonalTransform, QuadraticPenalty

ROW_COUNT = 3000
DENSE_SIZE = 11  # more than one batch of right-hand sides
FIRST_LEVEL_COUNT = 150
SECOND_LEVEL_COUNT = 40  # each has an intercept and a slope
SLOPE_FEATURES = slice(DENSE_SIZE + FIRST_LEVEL_COUNT, DENSE_SIZE + FIRST_LEVEL_COUNT + 2 * SECOND_LEVEL_COUNT)


def build_design(seed=0, dense_size=DENSE_SIZE, has_level_covariate=False):
    """Return an iterative Hessian and the same matrix as an array."""
    rng = np.random.default_rng(seed)
    first = rng.integers(FIRST_LEVEL_COUNT, size=ROW_COUNT).astype(np.int32)
    second = rng.integers(SECOND_LEVEL_COUNT, size=ROW_COUNT).astype(np.int32)
    values = np.column_stack([np.ones(ROW_COUNT), rng.normal(size=ROW_COUNT)])
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    dense = rng.normal(1, 1, (ROW_COUNT, dense_size))
    if has_level_covariate:
        dense[:, -1] = rng.normal(size=FIRST_LEVEL_COUNT)[first] + rng.normal(size=SECOND_LEVEL_COUNT)[second]
    second_features = np.eye(SECOND_LEVEL_COUNT)[second][:, :, None] * values[:, None]
    features = np.hstack([dense, np.eye(FIRST_LEVEL_COUNT)[first], second_features.reshape(ROW_COUNT, -1)])
    matrix = features.T @ (weights[:, None] * features)
    categories = [
        CategoryRows(np.arange(FIRST_LEVEL_COUNT)[None], first, None),
        CategoryRows(FIRST_LEVEL_COUNT + np.arange(2 * SECOND_LEVEL_COUNT).reshape(-1, 2).T, second, values),
    ]
    crossed = CrossedMatrix(RowPattern(categories, None), weights)
    hessian = build_hessian(matrix[:dense_size, :dense_size], matrix[dense_size:, :dense_size].copy(), crossed)
    assert not hessian.is_direct
    return hessian, matrix


def test_arithmetic_equals_that_of_the_dense_matrix():
    hessian, matrix = build_design()
    other, other_matrix = build_design(seed=1)
    rng = np.random.default_rng(2)
    operand = rng.normal(size=(hessian.size, 3))
    level_blocks = scipy.sparse.kron(scipy.sparse.eye_array(SECOND_LEVEL_COUNT), rng.normal(size=(2, 2)), "csr")
    transform = BlockDiagonalTransform(((slice(2, 6), rng.normal(size=(4, 4))), (SLOPE_FEATURES, level_blocks)))
    dense_transform = transform @ np.eye(hessian.size)
    result = hessian.transform(transform).scale(3.0) + other
    expected = 3 * dense_transform.T @ matrix @ dense_transform + other_matrix
    assert_allclose(result.to_dense(), expected, atol=1e-8)
    assert_allclose(result @ operand, expected @ operand, atol=1e-8)
    assert_allclose(result.get_diagonal(), expected.diagonal())
    assert_allclose(result.multiply_rows(slice(2, 6), operand), expected[2:6] @ operand)
    assert_allclose(hessian.with_diagonal_only(operand[:, 0]).to_dense(), np.diag(operand[:, 0]))


@pytest.mark.parametrize("dense_size", [0, DENSE_SIZE])
@pytest.mark.parametrize("strength", [1e-3, 3.0])
def test_factorization_inverts_the_penalized_matrix(dense_size, strength):
    hessian, matrix = build_design(dense_size=dense_size, has_level_covariate=dense_size > 0)
    strengths = np.where(np.arange(hessian.size) < dense_size, 0, strength)
    penalty = QuadraticPenalty(strengths)
    factorization = hessian.factorize(penalty, hessian.get_diagonal())
    inverse = np.linalg.inv(matrix + np.diag(strengths))
    right_sides = matrix @ np.random.default_rng(1).normal(size=(hessian.size, 3))
    assert_allclose(factorization.solve(right_sides), inverse @ right_sides, atol=1e-6)
    assert_allclose(factorization @ right_sides[:, 0], inverse @ right_sides[:, 0], atol=1e-6)
    variances = factorization.compute_inverse_diagonal()
    assert_allclose(variances[:dense_size], inverse.diagonal()[:dense_size], rtol=1e-3)
    assert_allclose(np.sqrt(variances), np.sqrt(inverse.diagonal()), rtol=0.1)
    assert_allclose(factorization.compute_edf(penalty).sum(), np.trace(inverse @ matrix), rtol=1e-3)
    assert factorization.has_converged


def test_dense_feature_that_the_levels_represent_is_a_null_vector():
    hessian, matrix = build_design(has_level_covariate=True)
    is_free = np.arange(hessian.size) != SLOPE_FEATURES.start  # the two categories' constants are redundant
    factorization = hessian.factorize(QuadraticPenalty(), hessian.get_diagonal(), is_free)
    assert factorization.nullity == 1
    assert_allclose(matrix @ factorization.null_space, 0, atol=1e-7)
    assert_allclose(factorization.estimable_fraction.sum(), np.linalg.matrix_rank(matrix))
    slopes = slice(DENSE_SIZE - 1)
    expected_variances = np.linalg.pinv(matrix, 1e-12, hermitian=True).diagonal()[slopes]
    assert_allclose(factorization.compute_inverse_diagonal(slopes), expected_variances, rtol=1e-3)


def test_mapped_factorization_is_the_same_before_and_after_it_is_materialized():
    hessian, matrix = build_design()
    rng = np.random.default_rng(3)
    features = slice(2, 6)
    transform = BlockDiagonalTransform(((features, rng.normal(size=(4, 4))),))
    mapped = hessian.factorize(QuadraticPenalty(np.ones(hessian.size)), hessian.get_diagonal()).map_rows(transform)
    covariance = transform @ (transform @ np.linalg.inv(matrix + np.eye(hessian.size))).T
    row = rng.normal(size=hessian.size)
    assert_allclose(mapped.solve(row), covariance @ row, atol=1e-7)
    factor_rows = mapped.get_factor_rows(features)
    assert_allclose(factor_rows @ factor_rows.T, covariance[features, features], rtol=1e-3)
    explicit = mapped.materialize()
    assert_allclose(
        factor_rows @ mapped.multiply_dense_factor(row),
        explicit.get_factor_rows(features) @ explicit.multiply_dense_factor(row),
    )
