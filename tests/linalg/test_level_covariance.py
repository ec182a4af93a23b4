"""The sampled covariance of several large categories, against dense inverses."""

import numpy as np
import pytest
import scipy
from level_systems import build_system, compute_dense_matrix, draw_panel, draw_skewed_levels

from fastphi import ConvergenceWarning
from fastphi.linalg.crossed import conjugate_gradient, covariance_estimator, level_covariance
from fastphi.linalg.crossed.level_covariance import estimate_level_covariance, refine_level_covariance
from fastphi.linalg.crossed.null_space import pin_null_space
from fastphi.linalg.crossed.partial_inverse import PartialInverse, SparseEntries
from fastphi.linalg.crossed.system import LevelSystem

ROW_COUNT = 3000
DESIGN_NAMES = [
    "random",
    "fixed",
    "weak ridge",
    "slopes",
    "fixed slopes",
    "curves",
    "extreme weights",
    "signed weights",
    "nested",
    "nested with weak ridge",
    "nested fixed",
    "panel",
    "chain",
    "chain of periods",
    "crossed with nested",
]


def build_design(name, penalty=1.0):
    rng = np.random.default_rng(0)
    levels = users, items, stores = [draw_skewed_levels(rng, count, ROW_COUNT) for count in (300, 90, 20)]
    line = np.column_stack([np.ones(ROW_COUNT), rng.normal(1, size=ROW_COUNT)])
    match name:
        case "random":
            return build_system(levels, 3 * [penalty])
        case "fixed":
            return build_system(levels)
        case "weak ridge":
            return build_system(levels, 3 * [1e-6])
        case "slopes":
            return build_system(levels, 3 * [penalty], [line, line, None])
        case "fixed slopes":
            return build_system(levels[:2], values=[line, None])
        case "curves":
            values = rng.dirichlet(np.ones(5), ROW_COUNT)
            differences = np.diff(np.eye(5), 2, axis=0)
            return build_system([items, stores], 2 * [differences.T @ differences + np.eye(5) / 100], [values, values])
        case "extreme weights":
            return build_system(levels, weights=10 ** rng.uniform(-5, 5, ROW_COUNT))
        case "signed weights":
            return build_system(levels, [4, 4, 4], weights=rng.uniform(-0.3, 1, ROW_COUNT))
        case "nested":
            return build_system([users, users // 4, users // 20], 3 * [penalty])
        case "nested with weak ridge":
            return build_system([users, users // 4], [1e-6, 1e-6])
        case "nested fixed":
            return build_system([users, users // 4, stores])
        case "panel":
            return build_system(draw_panel(rng, 400, 100, 0.05))
        case "chain of periods":
            periods = (rng.integers(100, size=300)[users] + rng.integers(4, size=ROW_COUNT)) % 100
            return build_system([users, items, periods])
        case "crossed with nested":
            return build_system([users, items, items // 6], [1, 0.2, 0.2])
        case "chain":
            return build_system(draw_panel(rng, 400, 80, 0.2, max_distance=2)[:2])
    raise ValueError(name)


def compute_exact_parts(system):
    """Return the covariance through the means, and the covariance given them."""
    is_free = pin_null_space(system).system.is_active
    free = np.ix_(is_free, is_free)
    covariance = np.zeros((len(is_free), len(is_free)))
    covariance[free] = np.linalg.inv(compute_dense_matrix(system)[free])
    mean_weights = []
    for indices, level_weights in zip(system.matrix.category_indices, system.matrix.level_weights, strict=True):
        mean_weights += [np.bincount(row, level_weights, len(is_free)) * is_free for row in indices]
    basis = scipy.linalg.null_space(np.array(mean_weights)[:, is_free])
    conditional = np.zeros_like(covariance)
    conditional[free] = basis @ np.linalg.solve(basis.T @ compute_dense_matrix(system)[free] @ basis, basis.T)
    return covariance - conditional, conditional


def assert_errors_within_tolerance(system, result):
    through_means, conditional = compute_exact_parts(system)
    deviations = np.sqrt(np.abs(conditional.diagonal()))
    total_variances = through_means.diagonal() + conditional.diagonal()
    mean_errors = (result.mean_factor**2).sum(1) - through_means.diagonal()
    assert (np.abs(mean_errors) <= 0.01 * total_variances).all()
    for indices, blocks in zip(system.matrix.category_indices, result.blocks, strict=True):
        np.testing.assert_allclose(np.sqrt(blocks.diagonal().T), deviations[indices], rtol=0.1, atol=1e-7)
        errors = np.abs(blocks - conditional[indices[:, None], indices])
        assert (errors <= 0.21 * deviations[indices] * deviations[indices][:, None] + 1e-12).all()
        assert (np.linalg.eigvalsh(blocks.T) >= -1e-12 * blocks.trace()[:, None]).all()


@pytest.mark.parametrize("name", DESIGN_NAMES)
def test_every_standard_error_is_within_ten_percent(name):
    system = build_design(name)
    assert_errors_within_tolerance(system, refine_level_covariance(system))


@pytest.mark.parametrize("name", DESIGN_NAMES)
def test_sampling_alone_is_within_ten_percent(name, monkeypatch):
    monkeypatch.setattr(level_covariance, "_improve_control", lambda _: None)
    system = build_design(name)
    result = refine_level_covariance(system)
    assert result.sample_count > 0
    assert_errors_within_tolerance(system, result)


@pytest.mark.parametrize("name", ["fixed", "slopes", "fixed slopes", "nested", "panel", "chain"])
def test_partial_factorization_is_within_ten_percent(name, monkeypatch):
    """A large system has no budget for a dense core."""
    monkeypatch.setattr("fastphi.linalg.crossed.partial_inverse._MAX_DENSE_SIZE", 0)
    monkeypatch.setattr("fastphi.linalg.crossed.partial_inverse._MAX_FILL_RATIO", 1)
    system = build_design(name)
    assert_errors_within_tolerance(system, refine_level_covariance(system))


@pytest.mark.parametrize("name", ["chain of periods", "crossed with nested"])
def test_correlated_categories_need_no_joint_factorization(name, monkeypatch):
    monkeypatch.setattr(level_covariance, "_invert_exactly", lambda *_: False)
    monkeypatch.setattr(level_covariance, "_BUDGET_GROWTH", 1000)
    monkeypatch.setattr(level_covariance, "_MIN_INFLUENCE", np.inf)
    system = build_design(name)
    result = refine_level_covariance(system)
    assert_errors_within_tolerance(system, result)
    monkeypatch.setattr(level_covariance, "_improve_control", lambda _: None)
    assert 0 < result.sample_count < refine_level_covariance(system).sample_count / 2


@pytest.mark.parametrize("name", ["random", "nested", "panel", "chain"])
def test_few_samples_suffice(name):
    assert refine_level_covariance(build_design(name)).sample_count <= 24


@pytest.mark.parametrize("has_converged_means", [False, True])
def test_unconverged_solve_warns(has_converged_means, monkeypatch):
    solve_level_means = covariance_estimator.solve_level_means

    def solve_means_and_limit_iterations(*arguments):
        means = solve_level_means(*arguments)
        monkeypatch.setattr(conjugate_gradient, "MAX_ITERATION_COUNT", 0)
        return means

    if has_converged_means:
        monkeypatch.setattr(covariance_estimator, "solve_level_means", solve_means_and_limit_iterations)
        monkeypatch.setattr(level_covariance, "_improve_control", lambda _: None)
    else:
        monkeypatch.setattr(conjugate_gradient, "MAX_ITERATION_COUNT", 0)
    with pytest.warns(ConvergenceWarning, match="more than 10%, since an iterative solve did not converge") as caught:
        refine_level_covariance(build_design("random"))
    assert caught[0].filename == __file__


def test_sample_limit_warns(monkeypatch):
    monkeypatch.setattr(level_covariance, "_improve_control", lambda _: None)
    for module in (covariance_estimator, level_covariance):
        monkeypatch.setattr(module, "MAX_SAMPLE_COUNT", 32)
    with pytest.warns(ConvergenceWarning, match="limit of 32 samples"):
        assert refine_level_covariance(build_design("nested")).sample_count == 32


def compute_traces(system, result, diagonals):
    variances = system.matrix.level_layout.get_diagonal(result.blocks)
    return diagonals @ (variances + (result.mean_factor**2).sum(1))


def build_indicators(system):
    return np.array(
        [np.isin(np.arange(system.matrix.size), indices) for indices in system.matrix.category_indices], float
    )


@pytest.mark.parametrize("name", ["random", "slopes", "signed weights", "nested"])
@pytest.mark.parametrize("sample_count", [16, 256])
def test_traces_are_within_their_errors(name, sample_count):
    system = build_design(name)
    diagonals = build_indicators(system)
    result = estimate_level_covariance(system, diagonals, sample_count)
    expected = diagonals @ np.linalg.inv(compute_dense_matrix(system)).diagonal()
    assert (
        np.abs(compute_traces(system, result, diagonals) - expected) <= 4 * result.trace_errors + 1e-4 * expected
    ).all()
    assert (result.trace_errors < 0.1 * expected).all()


def test_small_system_is_inverted_instead_of_sampled():
    system = build_design("nested")
    result = estimate_level_covariance(system, build_indicators(system), 256)
    assert result.sample_count == 0
    assert not result.trace_errors.any()


def test_estimate_is_repeatable():
    first, second = (refine_level_covariance(build_design("random")) for _ in range(2))
    for expected, actual in zip(first.blocks, second.blocks, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_warm_start_saves_iterations_and_keeps_the_samples(monkeypatch):
    system = build_design("random", 1.02)
    diagonals = build_indicators(system)
    previous = estimate_level_covariance(build_design("random"), diagonals, 16)
    reports = []
    solve = LevelSystem.solve

    def record_solve(*arguments, **options):
        reports.append(solve(*arguments, **options))
        return reports[-1]

    monkeypatch.setattr(LevelSystem, "solve", record_solve)
    cold, warm = (estimate_level_covariance(system, diagonals, 16, start) for start in (None, previous))
    cold_count, warm_count = np.reshape([report.iteration_count for report in reports], (2, -1)).sum(1)
    assert warm_count < cold_count
    np.testing.assert_allclose(compute_traces(system, warm, diagonals), compute_traces(system, cold, diagonals), 1e-3)


@pytest.mark.parametrize(("budget", "is_exact"), [(2e4, False), (1e9, True)])
def test_partial_inverse_entries_match_dense(budget, is_exact):
    rng = np.random.default_rng(0)
    upper = np.triu(rng.normal(size=(200, 200)) * (rng.random((200, 200)) < 0.04), 1)
    matrix = upper + upper.T
    matrix += np.diag(0.1 + np.abs(matrix).sum(1))
    rows, columns = np.nonzero(upper)
    entries = SparseEntries(rows, columns, upper[rows, columns])
    inverse = PartialInverse(matrix.diagonal(), entries, np.ones(200, bool), budget)
    assert inverse.is_exact == is_exact
    assert 0 < len(inverse.core) < 200
    approximation = inverse.multiply(np.eye(200))
    expected = np.linalg.inv(matrix) if is_exact else 2 * approximation - approximation @ matrix @ approximation
    np.testing.assert_allclose(inverse.known_diagonal, expected.diagonal(), atol=1e-12)
    np.testing.assert_allclose(inverse.known_values, expected[rows, columns], atol=1e-12)


@pytest.mark.parametrize("active_counts", [(0, 0), (50, 0), (0, 5), (50, 1), (1, 5)])
def test_categories_with_few_active_levels(active_counts):
    rng = np.random.default_rng(0)
    matrix = build_system([rng.integers(60, size=600), rng.integers(10, size=600)]).matrix
    is_active = np.concatenate([np.arange(60) < active_counts[0], np.arange(10) < active_counts[1]])
    system = LevelSystem(matrix, None, is_active)
    result = refine_level_covariance(system)
    variances = matrix.level_layout.get_diagonal(result.blocks) + (result.mean_factor**2).sum(1)
    expected = np.linalg.pinv(compute_dense_matrix(system)).diagonal()
    np.testing.assert_allclose(variances, expected, rtol=0.19, atol=1e-12)
    assert result.sample_count <= 24
