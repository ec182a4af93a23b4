"""Every form of Hessian, and its factorisations, against dense NumPy arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastphi.linalg.assembly import build_diagonal_hessian, build_hessian_from_products, read_hessian
from fastphi.linalg.hessian import HessianStructure
from fastphi.linalg.quadratic_penalty import BlockDiagonalTransform, QuadraticPenalty

SIZE = 16
STRUCTURES = {
    "dense": HessianStructure(SIZE, np.zeros((1, 0), int)),
    "diagonal": HessianStructure(SIZE, np.arange(SIZE)[None]),
    "trailing, width 1": HessianStructure(SIZE, np.arange(4, SIZE)[None]),
    "trailing, width 3": HessianStructure(SIZE, np.arange(4, SIZE).reshape(-1, 3).T),
    "interleaved, width 1": HessianStructure(SIZE, np.r_[4:8, 12:16][None]),
    "interleaved, width 2": HessianStructure(SIZE, np.r_[4:8, 12:16].reshape(2, 4)),
}
QR_STRUCTURES = ["dense", "trailing, width 1", "interleaved, width 1"]
each_structure = pytest.mark.parametrize("name", STRUCTURES)


def draw_design(structure, seed=0, row_count=200):
    """Return a design matrix whose rows each have one level."""
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(row_count, structure.size))
    level_count = structure.block_indices.shape[1]
    for level, features in enumerate(structure.block_indices.T):
        design[np.ix_(np.arange(row_count) % level_count != level, features)] = 0
    return design


def build_gram(design, structure):
    matrix = design.T @ design
    return build_hessian_from_products(matrix.dot, structure), matrix


def draw_gram(name, seed=0):
    return build_gram(draw_design(STRUCTURES[name], seed), STRUCTURES[name])


def draw_transform(structure):
    """Return a matrix that combines the dense features with each other, and each level's features likewise."""
    mask = np.zeros((SIZE, SIZE), bool)
    for features in (np.arange(SIZE)[structure.dense_indices], *structure.block_indices.T):
        mask[np.ix_(features, features)] = True
    return mask * np.random.default_rng(2).normal(0, 0.2, (SIZE, SIZE)) + np.eye(SIZE)


def compute_inverse(factorization):
    factor = np.column_stack([factorization.multiply_factor(unit) for unit in np.eye(factorization.factor_rank)])
    return factor @ factor.T


@each_structure
def test_products_and_entries(name):
    hessian, matrix = draw_gram(name)
    operand = np.random.default_rng(1).normal(size=(SIZE, 3))
    assert (hessian.size, hessian.dense_size) == (SIZE, STRUCTURES[name].dense_size)
    assert_allclose(hessian.to_dense(), matrix)
    assert_allclose(hessian.get_diagonal(), matrix.diagonal())
    assert_allclose(hessian @ operand, matrix @ operand)
    assert_allclose(hessian @ operand[:, 0], matrix @ operand[:, 0])
    for features in (slice(1, 3), slice(8, 11), slice(2, 9)):
        indices = np.arange(SIZE)[features]
        assert_allclose(hessian.multiply_rows(features, operand), matrix[features] @ operand)
        assert_allclose(hessian.get_submatrix(indices), matrix[features, features])


@each_structure
def test_arithmetic(name):
    hessian, matrix = draw_gram(name)
    other, other_matrix = draw_gram(name, seed=1)
    diagonal = np.arange(1.0, SIZE + 1)
    assert_allclose((hessian - other.scale(3)).to_dense(), matrix - 3 * other_matrix)
    assert_allclose((hessian + hessian.with_diagonal_only(diagonal)).to_dense(), matrix + np.diag(diagonal))


@each_structure
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_transform(name, convert):
    hessian, matrix = draw_gram(name)
    transform = draw_transform(STRUCTURES[name])
    assert_allclose(hessian.transform(convert(transform)).to_dense(), transform.T @ matrix @ transform)


@pytest.mark.parametrize("name", [name for name in STRUCTURES if name != "diagonal"])
def test_block_diagonal_transform(name):
    hessian, matrix = draw_gram(name)
    dense_block = np.random.default_rng(1).normal(size=(3, 3))
    transform = BlockDiagonalTransform(((slice(1, 4), dense_block), (slice(12, 16), 2 * sparse.eye_array(4).tocsr())))
    expected = transform @ np.eye(SIZE)
    assert_allclose(hessian.transform(transform).to_dense(), expected.T @ matrix @ expected)


@each_structure
def test_select_features(name):
    hessian, matrix = draw_gram(name)
    block_indices = STRUCTURES[name].block_indices
    dropped = block_indices[0] if len(block_indices) > 1 else block_indices[0, :2]
    indices = np.setdiff1d(np.arange(1, SIZE), dropped)
    scales = np.linspace(1, 2, len(indices))
    expected = matrix[np.ix_(indices, indices)] * np.outer(scales, scales)
    assert_allclose(hessian.select_features(indices, scales).to_dense(), expected)


@each_structure
def test_saved_arrays_round_trip(name):
    hessian, matrix = draw_gram(name)
    arrays = hessian.to_arrays()

    def read_array(key, *shape):
        assert arrays[key].shape == shape
        return arrays[key]

    assert_allclose(read_hessian(STRUCTURES[name], read_array).to_dense(), matrix)


@each_structure
@pytest.mark.parametrize("has_transform", [False, True])
def test_factorization(name, has_transform):
    hessian, matrix = draw_gram(name)
    transform = draw_transform(STRUCTURES[name]) if has_transform else None
    penalty = QuadraticPenalty(np.linspace(0, 30, SIZE), transform)
    expected = np.linalg.inv(matrix + penalty.compute_gradient(np.eye(SIZE)))
    factorization = hessian.factorize(penalty, hessian.get_diagonal())
    vector = np.arange(1.0, SIZE + 1)
    assert factorization.nullity == 0
    assert_allclose(compute_inverse(factorization), expected, atol=1e-14)
    assert_allclose(factorization.solve(vector), expected @ vector)
    assert_allclose(factorization.multiply_factor(factorization.multiply_factor_transpose(vector)), expected @ vector)
    assert_allclose(factorization.compute_inverse_diagonal(), expected.diagonal())
    assert factorization.compute_edf(penalty).sum() == pytest.approx(np.trace(expected @ matrix))


@each_structure
def test_factorization_holds_coefficients_constant(name):
    hessian, matrix = draw_gram(name)
    is_free = ~np.isin(np.arange(SIZE), [1, 13])
    expected = np.zeros((SIZE, SIZE))
    expected[np.ix_(is_free, is_free)] = np.linalg.inv(matrix[np.ix_(is_free, is_free)])
    factorization = hessian.factorize(QuadraticPenalty(), hessian.get_diagonal(), is_free)
    assert_allclose(compute_inverse(factorization), expected, atol=1e-14)


@pytest.mark.parametrize("name", [name for name in STRUCTURES if name != "diagonal"])
def test_factorization_reveals_the_rank(name):
    design = draw_design(STRUCTURES[name])
    design[:, 0] = design[:, 1] - design[:, 6]
    design[:, [2, 13]] = 0
    hessian, matrix = build_gram(design, STRUCTURES[name])
    factorization = hessian.factorize(QuadraticPenalty(), hessian.get_diagonal())
    assert factorization.nullity == 2  # both empty features share one vector
    assert factorization.estimable_fraction.sum() == pytest.approx(SIZE - 3)
    assert_allclose(matrix @ factorization.null_space, 0, atol=1e-10)
    assert_allclose(matrix @ compute_inverse(factorization) @ matrix, matrix, atol=1e-9)


@pytest.mark.parametrize("name", QR_STRUCTURES)
def test_r_factor(name):
    hessian, matrix = draw_gram(name)
    other, other_matrix = draw_gram(name, seed=1)
    r_factor = hessian.merge_r_factors(hessian.compute_r_factor()[0], other, other.compute_r_factor()[0])
    total = hessian + other
    expected = matrix + other_matrix
    vector = np.linspace(0, 3, SIZE)
    assert total.supports_qr
    assert_allclose(total.with_dense_block_from(r_factor).to_dense(), expected)
    product, curvature = total.multiply_factored(r_factor, vector)
    assert_allclose(product, expected @ vector)
    assert curvature == pytest.approx(vector @ expected @ vector)
    factorization = total.factorize(QuadraticPenalty(vector), total.get_diagonal(), r_factor=r_factor)
    assert_allclose(compute_inverse(factorization), np.linalg.inv(expected + np.diag(vector)), atol=1e-14)


@each_structure
def test_cholesky_decomposition(name):
    hessian, matrix = draw_gram(name)
    diagonals = np.random.default_rng(1).random((3, SIZE))
    diagonals[0, 4:] = 0
    shifted = matrix + np.diag(diagonals.sum(0))
    inverse = np.linalg.inv(shifted)
    decomposition = hessian.decompose(diagonals.sum(0))
    assert decomposition.log_determinant == pytest.approx(np.linalg.slogdet(shifted).logabsdet)
    assert_allclose(decomposition.solve(diagonals.T), inverse @ diagonals.T)
    traces, product_traces = decomposition.compute_traces(diagonals)
    products = inverse * diagonals[:, None]
    assert_allclose(traces, np.einsum("kii->k", products))
    assert_allclose(product_traces, np.einsum("kij,lji->kl", products, products))
    block = decomposition.get_inverse_block(np.array([1, 3]))
    assert block is None if name == "diagonal" else np.allclose(block, inverse[1:4:2, 1:4:2])


def test_an_indefinite_matrix_has_no_cholesky_decomposition():
    assert draw_gram("dense")[0].decompose(np.full(SIZE, -1e4)) is None


def test_a_diagonal_hessian_of_a_million_features():
    diagonal = np.arange(1.0, 1e6)
    factorization = build_diagonal_hessian(diagonal).factorize(QuadraticPenalty(), diagonal)
    assert_allclose(factorization.solve(diagonal), 1)
