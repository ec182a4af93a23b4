"""`CrossedMatrix` and `LevelSystem` against dense NumPy."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastphi.linalg.crossed import conjugate_gradient, graph
from fastphi.linalg.crossed.matrix import CategoryRows, CrossedMatrix, RowPattern
from fastphi.linalg.crossed.rows import SortedRows
from fastphi.linalg.crossed.system import LevelSystem

WIDTHS = [(1, 1), (1, 1, 1), (1, 1, 1, 1, 1), (3, 1), (1, 2, 1), (5, 4, 2)]


def build_categories(rng, all_levels, widths=None):
    """Return categories whose features are shuffled. Each has an intercept, and slopes if its width exceeds 1."""
    widths = widths or [1] * len(all_levels)
    sizes = [width * (levels.max() + 1) for width, levels in zip(widths, all_levels, strict=True)]
    all_indices = np.split(rng.permutation(sum(sizes)), np.cumsum(sizes)[:-1])
    categories = []
    for indices, levels, width in zip(all_indices, all_levels, widths, strict=True):
        values = None if width == 1 else np.c_[np.ones(len(levels)), rng.normal(size=(len(levels), width - 1))]
        categories.append(CategoryRows(indices.reshape(width, -1), levels.astype(np.int32), values))
    return categories


def draw_categories(rng, widths, row_count=900):
    """Draw skewed levels, some of which have one row or none."""
    level_counts = [80, 25, 12, 7, 5][: len(widths)]
    return build_categories(rng, [(count * rng.random(row_count) ** 3).astype(int) for count in level_counts], widths)


def draw_panel_levels(rng, worker_count, firm_count, move_probability, max_distance, period_count=6):
    moves = rng.integers(-max_distance, max_distance + 1, (worker_count, period_count))
    moves *= rng.random(moves.shape) < move_probability
    firms = np.clip(rng.integers(0, firm_count, (worker_count, 1)) + moves.cumsum(1), 0, firm_count - 1)
    return [np.repeat(np.arange(worker_count), period_count), firms.ravel()]


def build_design(categories):
    row_count = len(categories[0].levels)
    design = np.zeros((row_count, sum(category.indices.size for category in categories)))
    for indices, levels, values in categories:
        design[np.arange(row_count)[:, None], indices.T[levels]] = 1 if values is None else values
    return design


def build_matrices(categories, weights):
    design = build_design(categories)
    return CrossedMatrix(RowPattern(categories, None), weights), design.T @ (weights[:, None] * design)


def build_ridge(categories, strength):
    return [strength * np.eye(len(indices))[:, :, None].repeat(indices.shape[1], 2) for indices, _, _ in categories]


def assemble_blocks(category_blocks, categories):
    size = sum(category.indices.size for category in categories)
    dense = np.zeros((size, size))
    for blocks, (indices, _, _) in zip(category_blocks, categories, strict=True):
        dense[indices[:, None], indices] = blocks
    return dense


def compute_energies(dense, vectors):
    return np.einsum("ij,ij->j", vectors, dense @ vectors)


def solve_from_zero(system, right_sides, **tolerances):
    solution = np.zeros(right_sides.shape)
    return solution, system.solve(right_sides, solution, **tolerances)


@pytest.mark.parametrize("widths", WIDTHS)
def test_matrix_matches_dense(widths):
    rng = np.random.default_rng(0)
    categories = draw_categories(rng, widths)
    matrix, dense = build_matrices(categories, rng.normal(size=900))
    for shape in [(), (0,), (3,), (9,)]:
        operand = rng.normal(size=(matrix.size, *shape))
        assert_allclose(matrix.matvec(operand), dense @ operand, atol=1e-10)
    assert_allclose(matrix.to_sparse().toarray(), dense, atol=1e-11)
    assert_allclose(matrix.get_diagonal(), dense.diagonal(), atol=1e-11)
    for blocks, indices in zip(matrix.blocks, matrix.category_indices, strict=True):
        assert_allclose(blocks, dense[indices[:, None], indices], atol=1e-11)


@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 1)])
def test_sums_of_chunks_scale_transform_and_pickle(widths):
    rng = np.random.default_rng(1)
    categories = draw_categories(rng, widths)
    weights, sample_weight = rng.random((2, 900))
    dense = build_matrices(categories, weights)[1]
    chunks = []
    for rows in (slice(0, 500), slice(500, 500), slice(500, 900)):
        parts = [CategoryRows(i, levels[rows], v if v is None else v[rows]) for i, levels, v in categories]
        chunks.append(CrossedMatrix(RowPattern(parts, sample_weight[rows]), weights[rows]))
    matrix = chunks[0] + chunks[1] + chunks[2]
    diagonal = rng.random(matrix.size)
    identity = np.eye(matrix.size)
    assert_allclose(matrix.with_diagonal_only(diagonal).matvec(identity), np.diag(diagonal))

    transforms = [rng.normal(size=(width, width)) for width in widths[:-1]]
    result = (matrix.scale(2) + matrix.with_diagonal_only(diagonal) + matrix).scale(0.5).transform([*transforms, None])
    transform = assemble_blocks([block[:, :, None] for block in (*transforms, np.eye(1))], categories)
    expected = transform.T @ (1.5 * dense + np.diag(diagonal) / 2) @ transform
    assert_allclose(result.matvec(identity), expected, atol=1e-10)
    result = pickle.loads(pickle.dumps(result))
    assert_allclose(result.matvec(identity), expected, atol=1e-10)
    assert_allclose(result.to_sparse().toarray(), expected, atol=1e-10)
    for level_weights, category in zip(result.level_weights, categories, strict=True):
        assert_allclose(level_weights, np.bincount(category.levels, sample_weight))


@pytest.mark.parametrize("widths", WIDTHS)
def test_penalised_solve_matches_dense(widths):
    rng = np.random.default_rng(2)
    categories = draw_categories(rng, widths)
    matrix, dense = build_matrices(categories, rng.random(900))
    roots = [rng.normal(size=(len(indices) + 2, *indices.shape)) for indices in matrix.category_indices]
    penalty_blocks = [np.einsum("cjg,ckg->jkg", root, root) for root in roots]
    is_active = rng.random(matrix.size) < 0.9
    dense = (dense + assemble_blocks(penalty_blocks, categories)) * is_active * is_active[:, None]
    inverse = np.linalg.pinv(dense, hermitian=True)
    system = LevelSystem(matrix, penalty_blocks, is_active)
    for column_count in (1, 11):
        right_sides, solution = rng.normal(size=(2, 2 * column_count, matrix.size)).mT[:, :, ::2]
        report = system.solve(right_sides, solution)
        assert report.is_converged
        assert_allclose(solution, inverse @ right_sides, atol=1e-10)
        assert system.solve(right_sides, solution, rtol=1e-9).iteration_count == 0

    solution, report = solve_from_zero(system, right_sides, atol=np.inf)
    residuals = right_sides * is_active[:, None] - dense @ solution
    assert_allclose(residuals[matrix.category_indices[0]], 0, atol=1e-10)
    assert_allclose(report.residuals, residuals[matrix.crossed_features], atol=1e-10)
    substituted = inverse @ right_sides
    substituted[matrix.category_indices[0]] = np.nan
    system.substitute(right_sides, substituted)
    assert_allclose(substituted, inverse @ right_sides, atol=1e-10)
    assert_allclose(system.reduce(right_sides)[matrix.crossed_features], report.residuals, atol=1e-10)

    eliminated = matrix.category_indices[0].ravel()
    eliminated_inverse = np.linalg.pinv(dense[np.ix_(eliminated, eliminated)], hermitian=True)
    schur = dense - dense[:, eliminated] @ eliminated_inverse @ dense[eliminated]
    for category, indices in enumerate(matrix.category_indices):
        blocks = (schur if category else dense)[indices[:, None], indices]
        assert_allclose(system.inverse_blocks[category].T, np.linalg.pinv(blocks.T, hermitian=True), atol=1e-9)


def draw_ill_conditioned_levels(rng, design_name):
    workers, firms = draw_panel_levels(rng, 400, 120, 0.15, 2)
    random_levels = [rng.integers(0, count, len(workers)) for count in (400, 120, 15)]
    return {
        "random": random_levels,
        "chain": [workers, firms],
        "chain_and_random": [workers, firms, random_levels[2]],
        "nested_in_eliminated": [workers, workers // 7, random_levels[2]],
        "nested_in_crossed": [workers, random_levels[1], random_levels[1] // 6],
        "disconnected": [workers, random_levels[1] // 4 * 4 + workers % 4, random_levels[2]],
        "age_period_cohort": [workers, np.arange(len(workers)) % 6 + workers % 30, np.arange(len(workers)) % 6],
    }[design_name]


ILL_CONDITIONED_DESIGNS = [
    "random",
    "chain",
    "chain_and_random",
    "nested_in_eliminated",
    "nested_in_crossed",
    "disconnected",
    "age_period_cohort",
]


@pytest.mark.parametrize("design_name", ILL_CONDITIONED_DESIGNS)
@pytest.mark.parametrize("constraint", ["none", "reference_levels", "weak_ridge", "separated_levels", "slopes"])
def test_error_estimates_bound_the_errors(design_name, constraint):
    rng = np.random.default_rng(3)
    all_levels = draw_ill_conditioned_levels(rng, design_name)
    categories = build_categories(rng, all_levels, [2, 2, 1][: len(all_levels)] if constraint == "slopes" else None)
    weights = rng.uniform(0.2, 1, len(all_levels[0]))
    if constraint == "separated_levels":
        weights[(all_levels[0] % 9 == 0) | (all_levels[1] % 11 == 0)] *= 1e-10
    matrix, dense = build_matrices(categories, weights)
    strength = 1e-4 * (constraint == "weak_ridge")
    is_active = np.ones(matrix.size, bool)
    if constraint == "reference_levels":
        is_active[[category.indices[0, 0] for category in categories]] = False
    system = LevelSystem(matrix, build_ridge(categories, strength), is_active)
    expected = rng.normal(size=(matrix.size, 4)) * is_active[:, None]
    right_sides = dense @ expected + strength * expected
    design = build_design(categories)
    # Levels that only separated rows connect count as disconnected.
    min_rtol = 1e-6 if constraint == "separated_levels" else 1e-10
    for rtol in (1e-3, 1e-6, 0.0):
        solution, report = solve_from_zero(system, right_sides, rtol=rtol)
        errors = solution - expected
        squared_errors = weights @ (design @ errors) ** 2 + strength * (errors**2).sum(0)
        assert report.is_converged
        assert (squared_errors <= max(rtol, min_rtol) ** 2 * (expected * right_sides).sum(0)).all()
        assert np.abs(solution).max() < 1e3  # no drift along the null vectors
    row_errors = np.abs(design @ errors).max(1)
    assert row_errors[weights > 0.1].max() < 1e-7
    assert design_name.startswith("chain") or row_errors.max() < 1e-3


@pytest.mark.parametrize(("move_probability", "is_factorized_at_once"), [(0.05, True), (1.0, False)])
def test_a_weakly_connected_panel_gets_a_graph_factor(move_probability, is_factorized_at_once):
    rng = np.random.default_rng(4)
    all_levels = draw_panel_levels(rng, 20_000, 2_000, move_probability, 3)
    matrix = CrossedMatrix(RowPattern(build_categories(rng, all_levels), None), rng.uniform(0.2, 1, 120_000))
    system = LevelSystem(matrix, None, np.ones(matrix.size, bool))
    assert bool(system.preconditioner.graph_factors) == is_factorized_at_once
    right_sides = matrix.matvec(rng.normal(size=(matrix.size, 1)))
    solution, report = solve_from_zero(system, right_sides, rtol=1e-10)
    assert report.is_converged
    assert report.iteration_count < 50  # block Jacobi takes over 1,000
    assert_allclose(matrix.matvec(solution), right_sides, atol=1e-6)


def test_workers_in_few_periods_get_a_subsampled_graph_factor():
    rng = np.random.default_rng(9)
    workers, firms = draw_panel_levels(rng, 20_000, 2_000, 0.05, 3)
    periods = (rng.integers(0, 200, 20_000)[:, None] + np.arange(6)).ravel()
    matrix = CrossedMatrix(RowPattern(build_categories(rng, [workers, firms, periods]), None), np.ones(120_000))
    system = LevelSystem(matrix, None, np.ones(matrix.size, bool))
    right_sides = matrix.matvec(rng.normal(size=(matrix.size, 1)))
    solution, report = solve_from_zero(system, right_sides, rtol=1e-10)
    assert list(system.preconditioner.graph_factors) == [(0, 1), (0, 2)]
    assert report.is_converged
    assert report.iteration_count < 80
    assert_allclose(matrix.matvec(solution), right_sides, atol=1e-6)


def test_a_graph_factor_without_capacity_for_fill_still_preconditions(monkeypatch):
    monkeypatch.setattr(graph, "_MAX_FILL_RATIO", 0.5)
    rng = np.random.default_rng(5)
    matrix, dense = build_matrices(build_categories(rng, draw_panel_levels(rng, 300, 100, 0.15, 30)), np.ones(1800))
    system = LevelSystem(matrix, None, np.ones(matrix.size, bool))
    right_sides = dense @ rng.normal(size=(matrix.size, 1))
    solution, report = solve_from_zero(system, right_sides, rtol=1e-10)
    assert system.preconditioner.graph_factors
    assert report.is_converged
    assert_allclose(dense @ solution, right_sides, atol=1e-7)


@pytest.mark.parametrize("design_name", ILL_CONDITIONED_DESIGNS)
def test_rounding_error_outside_the_range_causes_no_drift(design_name):
    rng = np.random.default_rng(6)
    matrix, dense = build_matrices(
        build_categories(rng, draw_ill_conditioned_levels(rng, design_name)), rng.uniform(0.2, 1, 2400)
    )
    right_sides = dense @ rng.normal(size=(matrix.size, 4)) + 1e-6 * rng.normal(size=(matrix.size, 4))
    solution, report = solve_from_zero(LevelSystem(matrix, None, np.ones(matrix.size, bool)), right_sides)
    assert report.is_converged
    assert np.abs(solution).max() < 100
    assert_allclose(dense @ solution, right_sides, atol=1e-4)


@pytest.mark.parametrize("widths", [(1, 1), (3, 1)])
def test_failures_are_reported(widths, monkeypatch):
    rng = np.random.default_rng(7)
    categories = draw_categories(rng, widths)
    matrix = build_matrices(categories, rng.random(900))[0]
    is_active = np.ones(matrix.size, bool)
    ridge = build_ridge(categories, 1.0)
    right_sides = rng.normal(size=(matrix.size, 1))

    def is_converged(matrix, penalty_blocks, right_sides):
        return solve_from_zero(LevelSystem(matrix, penalty_blocks, is_active), right_sides)[1].is_converged

    assert is_converged(matrix, ridge, right_sides)
    assert not is_converged(matrix, ridge, right_sides * np.nan)
    assert not is_converged(matrix.scale(np.nan), ridge, right_sides)
    assert not is_converged(matrix.scale(-1), ridge, right_sides)
    assert not is_converged(matrix, build_ridge(categories, -1e-3), right_sides)
    assert not is_converged(
        matrix, None, right_sides + 1e3 * np.isin(np.arange(matrix.size), categories[1][0])[:, None]
    )
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATION_COUNT", 2)
    assert not is_converged(matrix, ridge, right_sides)


def test_row_count_beyond_int32_is_rejected():
    levels = np.broadcast_to(np.int32(0), 2**31)
    with pytest.raises(ValueError, match="at most 2,147,483,647 rows"):
        SortedRows([CategoryRows(np.array([[feature]]), levels, None) for feature in range(2)])


def test_concurrent_solves_converge_while_the_preconditioner_adapts():
    rng = np.random.default_rng(4)
    categories = build_categories(rng, draw_panel_levels(rng, 5_000, 500, 1.0, 3))
    matrix = CrossedMatrix(RowPattern(categories, None), np.ones(30_000))
    system = LevelSystem(matrix, None, np.ones(matrix.size, bool))
    assert not system.preconditioner.graph_factors
    right_sides = matrix.matvec(rng.normal(size=(matrix.size, 1)))
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: solve_from_zero(system, right_sides, rtol=1e-10), range(4)))
    assert system.preconditioner.graph_factors
    for solution, report in results:
        assert report.is_converged
        assert_allclose(matrix.matvec(solution), right_sides, atol=1e-6)


def test_solutions_have_the_same_bits_at_any_thread_count():
    rng = np.random.default_rng(8)
    categories = build_categories(rng, [rng.integers(0, count, 250_000) for count in (20_000, 500, 40)])
    matrix = CrossedMatrix(RowPattern(categories, None), rng.random(250_000))
    system = LevelSystem(matrix, build_ridge(categories, 1.0), np.ones(matrix.size, bool))
    expected = rng.normal(size=(matrix.size, 8))
    right_sides = matrix.to_sparse() @ expected + expected
    thread_count = numba.get_num_threads()
    solution = solve_from_zero(system, right_sides, rtol=1e-12)[0]
    numba.set_num_threads(1)
    try:
        assert_array_equal(solve_from_zero(system, right_sides, rtol=1e-12)[0], solution)
    finally:
        numba.set_num_threads(thread_count)
    assert_allclose(solution, expected, atol=1e-7)
