"""The rank and the null vector of several large categories, against a dense factorisation."""

import numpy as np
import pytest
from level_systems import build_system, compute_dense_matrix, draw_panel, draw_skewed_levels

from fastphi import ConvergenceWarning
from fastphi.linalg.crossed import conjugate_gradient, null_space
from fastphi.linalg.crossed.null_space import find_null_space
from fastphi.linalg.crossed.system import LevelSystem

ROW_COUNT = 1500


def build_design(name):
    rng = np.random.default_rng(0)
    users, items, stores = (draw_skewed_levels(rng, count, ROW_COUNT) for count in (200, 60, 10))
    line = np.column_stack([np.ones(ROW_COUNT), rng.normal(size=ROW_COUNT)])
    panel = draw_panel(rng, 250, 80, 0.04)
    match name:
        case "connected":
            return build_system([users, items, stores])
        case "no reference":
            return build_system([users, items, stores], has_reference=False)
        case "nested":
            return build_system([users, users // 4, users // 20, stores])
        case "disconnected":
            return build_system(panel[:2])
        case "disconnected with periods":
            return build_system(panel)
        case "zero weights":
            return build_system([users, items, stores], weights=1.0 * (rng.random(ROW_COUNT) < 0.2))
        case "penalized beside nested":
            return build_system([users, items, items // 5], [1, 0, 0])
        case "slopes":
            return build_system([users, items], values=[line, line])
        case "different slopes":
            return build_system([users, users // 4], values=[line, line @ np.array([[1.0, 2.0], [0.5, 3.0]])])
        case "partly penalized curves":
            values = rng.dirichlet(np.ones(4), ROW_COUNT)
            differences = np.diff(np.eye(4), 2, axis=0)
            return build_system([items, stores], 2 * [differences.T @ differences], [values, values])
        case "age, period and cohort":
            ages, periods = rng.integers(25, size=(2, ROW_COUNT))
            return build_system([periods - ages, ages, periods], has_reference=False)
        case "gravity":
            exporters, importers, years = rng.integers(10, size=(3, 700))
            return build_system([10 * exporters + importers, 10 * exporters + years, 10 * importers + years])
        case "few rows":
            return build_system(list(rng.integers(120, size=(3, 300))))
    raise ValueError(name)


def compute_dense_null_space(system):
    """Return the null space as orthonormal columns, on the active features after equilibration, and their norms."""
    matrix = compute_dense_matrix(system)[np.ix_(system.is_active, system.is_active)]
    norms = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    values, vectors = np.linalg.eigh(matrix / norms / norms[:, None])
    return vectors[:, values < 1e-11], norms


@pytest.fixture
def forbid_solves(monkeypatch):
    monkeypatch.setattr(LevelSystem, "solve", lambda *_, **__: pytest.fail("the search ran the iterative solver"))


@pytest.mark.parametrize(
    "name",
    [
        "connected",
        "no reference",
        "nested",
        "disconnected",
        "disconnected with periods",
        "zero weights",
        "penalized beside nested",
        "slopes",
        "different slopes",
        "partly penalized curves",
        "age, period and cohort",
        "gravity",
        "few rows",
    ],
)
def test_rank_is_exact_and_null_vector_is_generic(name):
    system = build_design(name)
    expected, norms = compute_dense_null_space(system)
    assert (expected.shape[1] == 0) == (name == "connected")
    result = find_null_space(system)
    assert result.estimable_fraction.sum() == len(expected) - expected.shape[1]
    assert not result.vector[~system.is_active].any()
    vector = result.vector[system.is_active] * norms
    np.testing.assert_allclose(expected @ (vector @ expected), vector, atol=1e-7)
    assert (np.abs(vector[np.linalg.norm(expected, axis=1) > 1e-3]) > 1e-7).all()


@pytest.mark.parametrize("name", ["connected", "nested", "disconnected", "disconnected with periods"])
def test_common_designs_need_no_solve(name, forbid_solves):
    find_null_space(build_design(name))


def test_penalized_system_has_full_rank(forbid_solves):
    users = np.arange(100) // 2
    result = find_null_space(build_system([users, users // 5], [1e-9, 1e-9]))
    assert (result.estimable_fraction == 1).all()
    assert not result.vector.any()


def test_outer_category_loses_its_degrees_of_freedom():
    classes = np.arange(400) // 4
    system = build_system([classes, classes // 10], has_reference=False)
    fractions = find_null_space(system).estimable_fraction
    assert [fractions[indices].sum() for indices in system.matrix.category_indices] == [100, 0]


def test_rank_does_not_depend_on_the_weights():
    rng = np.random.default_rng(1)
    levels = list(rng.integers(120, size=(3, 330)))
    weighted = build_system(levels, weights=10 ** rng.uniform(-5, 5, 330))
    expected, _ = compute_dense_null_space(build_system(levels))
    assert find_null_space(weighted).estimable_fraction.sum() == len(expected) - expected.shape[1]


def test_many_separate_null_vectors_take_one_batch_of_probes(monkeypatch):
    monkeypatch.setattr(null_space, "_MAX_PROBE_BATCH_COUNT", 1)
    regions, ages, periods = np.indices((300, 4, 4)).reshape(3, -1)
    system = build_system([7 * regions + periods - ages, 4 * regions + ages, 4 * regions + periods])
    assert find_null_space(system).estimable_fraction.sum() == 300 * (7 + 4 + 4 - 3)


def test_unconverged_probe_warns(monkeypatch):
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATION_COUNT", 1)
    with pytest.warns(ConvergenceWarning, match="rank of the crossed levels may be too low"):
        find_null_space(build_design("age, period and cohort"))


def test_remaining_nullity_is_estimated_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(null_space, "_MAX_PROBE_BATCH_COUNT", 1)
    system = build_system(list(np.random.default_rng(2).integers(150, size=(3, 300))))
    expected, _ = compute_dense_null_space(system)
    nullity = len(expected) - find_null_space(system).estimable_fraction.sum()
    assert nullity != round(nullity)
    assert nullity == pytest.approx(expected.shape[1], rel=0.2)
