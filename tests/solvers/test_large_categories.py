"""A curve for each of many groups: the bordered Hessian against the same fit with a dense Hessian."""

import numpy as np
import pytest
from cases import assert_close, generate_targets

import fastphi as fp
from fastphi.engine import grouping

GROUP = fp.Categorical(on="g", unseen="mean")
BASES = {
    "cubics": fp.Polynomial(3, on="x") * GROUP + GROUP,
    "with other terms": fp.BSpline(6, on="z") + fp.Linear(on="x") + fp.Linear(on="x") * GROUP + GROUP,
    "splines": fp.BSpline(4, degree=2, on="x") * GROUP + fp.Gaussian(4, on="z"),
}


def generate_table(level_count, rows_per_level, family="normal"):
    rng = np.random.default_rng(0)
    row_count = level_count * rows_per_level
    g = rng.permutation(row_count) % level_count
    x, z = rng.uniform(1, 3, (2, row_count))
    eta = rng.normal(0, 0.3, level_count)[g] + rng.normal(0, 0.5, level_count)[g] * (x - 2) + np.sin(3 * z) / 2
    return {"g": g, "x": x, "z": z, "y": generate_targets(family, eta), "w": rng.integers(1, 4, row_count)}


def select_rows(table, index):
    return {name: values[index] for name, values in table.items()}


def fit_bordered_and_dense(monkeypatch, fit):
    monkeypatch.setattr(grouping, "MANY_LEVELS", 20)
    bordered = fit()
    assert bordered._result.estimates[0].quadratic_model.hessian.grouped_blocks.width > 1
    monkeypatch.undo()
    return bordered, fit()


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("penalty", [0, 0.5, "auto"])
@pytest.mark.parametrize("name", BASES)
def test_bordered_and_dense_hessians_give_the_same_fit(monkeypatch, name, penalty, family):
    table = generate_table(70, 60, family)
    bordered, dense = fit_bordered_and_dense(
        monkeypatch, lambda: fp.fit(BASES[name], table, "y", family=family, penalty=penalty, sample_weight="w")
    )
    rtol = 1e-3 if penalty == "auto" else 1e-7
    assert_close(bordered.interval(table), dense.interval(table), rtol)
    assert bordered.edf == pytest.approx(dense.edf, rel=rtol)
    if penalty or name == "cubics":
        assert_close(bordered.stderr, dense.stderr, 10 * rtol)
        assert_close(np.sqrt(bordered.covariance.diagonal()), bordered.stderr, 1e-9)
    assert "p-value" in bordered.summary()


@pytest.mark.parametrize("solver", ["gd", "lbfgs"])
def test_first_order_solvers(solver):
    table = generate_table(600, 20)
    exact = fp.fit(BASES["cubics"], table, "y", penalty="auto")
    model = fp.fit(BASES["cubics"], table, "y", penalty="auto", solver=solver)
    assert_close(model.predict(table), exact.predict(table), 1e-4)


def test_ten_thousand_cubics_equal_polyfit(tmp_path):
    table = generate_table(10_000, 12)
    fp.fit(BASES["cubics"], table, "y").save(tmp_path / "model")
    model = fp.load(tmp_path / "model")
    for level in (0, 4321, 9999):
        x, y = (table[name][table["g"] == level] for name in "xy")
        expected, unscaled = np.polyfit(x, y, 3, cov="unscaled")
        indices = [model.names.index(f"{power} * g={level}") for power in ("x^3", "x^2", "x")]
        assert_close(model.coef[indices], expected[:3], 1e-8)
        assert_close(model.stderr[indices], np.sqrt(model.dispersion * unscaled.diagonal()[:3]), 1e-6)
        assert_close(model.predict({"x": x, "g": np.full(12, level)}), np.polyval(expected, x), 1e-8)


def test_a_group_with_too_few_rows_has_an_infinite_interval():
    table = generate_table(600, 20)
    is_kept = (table["g"] != 7) | (np.cumsum(table["g"] == 7) <= 2)
    model = fp.fit(BASES["cubics"], select_rows(table, is_kept), "y")
    lower, _ = model.interval({"g": [7, 8], "x": [2.0, 2.0]})
    assert lower[0] == -np.inf < lower[1]
    assert model.edf == pytest.approx(2398)


@pytest.mark.parametrize("penalty", [0, "auto"])
def test_update_equals_one_fit(penalty):
    table = generate_table(600, 40)
    table["x"][-100:] += 0.5
    first = select_rows(table, slice(12_000))
    second = select_rows(table, slice(12_000, None))
    updated = fp.fit(BASES["cubics"], first, "y", penalty=penalty).update(second)
    assert_close(updated.interval(table), fp.fit(BASES["cubics"], table, "y", penalty=penalty).interval(table), 1e-4)


RANDOM_GROUP = fp.Categorical(on="g", shrink=True)
OTHER_RANDOM_GROUP = fp.Categorical(on="h", shrink=True)
RANDOM_SLOPES = fp.BSpline(6, on="z") + fp.Linear(on="x") * RANDOM_GROUP + RANDOM_GROUP


@pytest.mark.parametrize("penalty", [0.5, "auto"])
@pytest.mark.parametrize(
    ("basis", "family"),
    [
        pytest.param(fp.BSpline(6, on="z") + RANDOM_GROUP, fp.Multinomial(), id="multinomial"),
        pytest.param(RANDOM_SLOPES, fp.Multinomial(), id="multinomial with slopes"),
        pytest.param(RANDOM_SLOPES, fp.Ordinal(), id="ordinal"),
        pytest.param(RANDOM_SLOPES, fp.Normal(scale=fp.Linear(on="z")), id="dense scale"),
        pytest.param(RANDOM_SLOPES, fp.Normal(scale=RANDOM_GROUP), id="scale by the same category"),
        pytest.param(RANDOM_SLOPES, fp.Normal(scale=OTHER_RANDOM_GROUP), id="scale by another category"),
        pytest.param(RANDOM_GROUP, fp.Normal(scale=OTHER_RANDOM_GROUP), id="two diagonal categories"),
    ],
)
def test_several_predictors_give_the_fit_of_a_dense_hessian(monkeypatch, basis, family, penalty):
    table = generate_table(30, 60)
    table["h"] = np.arange(1800) % 25
    table["y"] *= np.exp(np.sin(table["g"]) / 3 + np.cos(table["h"]) / 3)
    if family.has_class_target:
        table["y"] = np.digitize(table["y"], np.quantile(table["y"], [0.3, 0.7]))
    dense = fp.fit(basis, table, "y", family=family, penalty=penalty)
    monkeypatch.setattr(grouping, "MANY_LEVELS", 20)
    bordered = fp.fit(basis, table, "y", family=family, penalty=penalty)
    assert not bordered._result.estimates[0].quadratic_model.hessian.is_dense
    rtol = 1e-3 if penalty == "auto" else 1e-6
    assert_close(bordered.interval(table), dense.interval(table), rtol)
    assert_close(bordered.stderr, dense.stderr, 10 * rtol)
    assert bordered.edf == pytest.approx(dense.edf, rel=rtol)
