"""The standard errors and degrees of freedom of an iterative fit against the direct form's, by connectivity."""

import numpy as np
import pytest
from linalg.level_systems import draw_panel, draw_skewed_levels
from numpy.testing import assert_allclose, assert_array_equal

import fastphi as fp
from fastphi.linalg.crossed import factorization

ROW_COUNT = 4200


def draw_levels(design):
    """Return the levels of each category, largest first."""
    rng = np.random.default_rng(0)
    users, items, stores = (draw_skewed_levels(rng, count, ROW_COUNT) for count in (700, 150, 40))
    match design:
        case "skewed":
            return [users, items, stores]
        case "nested":
            return [users, users // 4, users // 16]
        case "nested and crossed":
            return [users, users // 8, stores]
        case "disconnected panel":
            return draw_panel(rng, 700, 150, 0.04)[:2]
        case "chain":
            return draw_panel(rng, 700, 60, 0.3, max_distance=3)[:2]
        case "two clusters":
            return [users, 50 * ((users % 2) ^ (np.arange(ROW_COUNT) == 0)) + items % 50]  # one row links them
        case "gravity":
            exporters, importers, years = rng.integers([25, 25, 4], size=(ROW_COUNT, 3)).T
            return [25 * exporters + importers, 4 * exporters + years, 4 * importers + years]
    raise ValueError(design)


def draw_table(design, family):
    rng = np.random.default_rng(1)
    table = {f"c{index}": levels for index, levels in enumerate(draw_levels(design))}
    effects = sum(rng.normal(0, 0.4, levels.max() + 1)[levels] for levels in table.values())
    x = effects + rng.normal(size=ROW_COUNT)
    eta = effects + 0.3 * x
    y = eta + rng.normal(0, 0.5, ROW_COUNT) if family == "normal" else 1 + rng.poisson(np.exp(eta + 1))
    return table | {"x": x, "y": y}


@pytest.mark.parametrize(
    ("design", "family", "penalty"),
    [
        ("skewed", "normal", 0),
        ("skewed", "poisson", 0),
        ("skewed", "normal", 1e-4),
        ("skewed", "normal", "auto"),
        ("nested", "normal", 0),
        ("nested", "normal", "auto"),
        ("nested", "poisson", 0.1),
        ("nested and crossed", "normal", 0),
        ("disconnected panel", "normal", 0),
        ("disconnected panel", "poisson", 0),
        ("disconnected panel", "normal", "auto"),
        ("chain", "normal", 0),
        ("two clusters", "normal", 0),
        ("gravity", "poisson", 0),
    ],
)
def test_errors_and_edf_match_the_direct_form(monkeypatch, design, family, penalty):
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)
    refined = []
    refine = factorization.refine_level_covariance
    monkeypatch.setattr(factorization, "refine_level_covariance", lambda *args: refined.append(args) or refine(*args))
    table = draw_table(design, family)
    basis = fp.Linear("x") + fp.Categorical(on=[name for name in table if name.startswith("c")], shrink=penalty != 0)
    expected = fp.fit(basis, table, "y", family=family, penalty=penalty, solver="newton")
    expected_errors = expected.stderr
    assert not refined
    model = fp.fit(basis, table, "y", family=family, penalty=penalty)
    errors = model.stderr
    assert refined

    assert model.edf == pytest.approx(expected.edf, rel=0.01 if penalty else 1e-9)
    assert_array_equal(np.isfinite(errors), np.isfinite(expected_errors))
    assert_allclose(errors[:2], expected_errors[:2], rtol=0.01)
    assert_allclose(errors, expected_errors, rtol=0.1)
