"""Several large fixed categories: rank, separated levels and the fallback, against the direct solver and pyfixest."""

import numpy as np
import pytest
from scipy import optimize, special

import fastphi as fp
from fastphi.linalg.crossed import factorization
from fastphi.objective.recession_direction import SignedRows, find_recession

CATEGORIES = ["user", "item", "store"]
BASIS = fp.Linear(on="x") + fp.Categorical(on=CATEGORIES)
SEPARATED_ETA = 8  # in these tables, exactly the separated rows have a larger |η|


@pytest.fixture
def small_categories(monkeypatch):
    """Treat categories of over 50 levels as large, so that the direct reference fit is quick."""
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)
    monkeypatch.setattr("fastphi.fitting.separated_levels.MANY_LEVELS", 50)


def make_table(family, row_count=6000, level_counts=(900, 550, 8), seed=0):
    """Level frequencies are skewed, so that many rare levels are separated."""
    rng = np.random.default_rng(seed)
    table = {"x": rng.normal(size=row_count)}
    eta = 0.4 * table["x"]
    for name, level_count in zip(CATEGORIES, level_counts, strict=True):
        table[name] = (level_count * rng.random(row_count) ** 2).astype(int)
        eta += rng.normal(0, 0.4, level_count)[table[name]]
    draws = {
        "normal": lambda: eta + rng.normal(size=row_count),
        "poisson": lambda: rng.poisson(np.exp(eta - 0.5)),
        "bernoulli": lambda: rng.random(row_count) < special.expit(eta),
    }
    return table | {"y": 1.0 * draws[family]()}


def make_small_table(family):
    return make_table(family, 1600, (240, 90, 8))


def select_rows(table, selection):
    return {name: column[selection] for name, column in table.items()}


def is_iterative(model):
    return bool(model._result.layout.crossed_indices)


def fit_separated(basis, table, **options):
    with pytest.warns(fp.SeparationWarning, match="predicts some targets perfectly, so the other") as records:
        model = fp.fit(basis, table, "y", **options)
    assert len(records) == 1
    return model


def compute_rank(table, categories=CATEGORIES, columns=("x",)):
    indicators = [table[name][:, None] == np.unique(table[name]) for name in categories]
    design = np.column_stack([*indicators, *(table[name] for name in columns)]).astype(float)
    return np.linalg.matrix_rank(design.T @ design, hermitian=True)


@pytest.mark.parametrize("seed", range(40))
def test_screen_finds_the_rows_of_the_linear_program(seed):
    rng = np.random.default_rng(seed)
    level_counts = (14, 10)
    levels = [rng.integers(count, size=45) for count in level_counts]
    signs = rng.choice([-1, 1] if seed % 2 else [-1, -1, 0], 45).astype(np.int8)
    design = np.hstack([np.eye(count)[codes] for count, codes in zip(level_counts, levels, strict=True)])
    # Maximise Σ min(margin, 1), which is 1 on exactly the separated rows.
    solution = optimize.linprog(
        np.append(np.zeros(24), -np.ones(45)),
        A_ub=np.hstack([-signs[:, None] * design, np.eye(45)]),
        b_ub=np.zeros(45),
        A_eq=np.hstack([design, np.zeros((45, 45))])[signs == 0],
        b_eq=np.zeros(np.count_nonzero(signs == 0)),
        bounds=[(None, None)] * 24 + [(0, 1)] * 45,
    )
    is_separated = solution.x[24:] > 0.5

    recession = find_recession(SignedRows(levels, signs), level_counts)
    if is_separated.all():
        assert recession is None
        return
    changes = design @ np.concatenate(recession.directions)
    assert not changes[~is_separated].any()
    assert ((signs * changes)[is_separated] >= 1).all()
    # The undetermined levels are independent of the remaining rows, and restore the rank of all rows.
    indicators = np.eye(24)[np.concatenate(recession.is_undetermined)]
    rank = np.linalg.matrix_rank(np.vstack([design[~is_separated], indicators]))
    assert rank == np.linalg.matrix_rank(design[~is_separated]) + len(indicators)
    assert rank >= np.linalg.matrix_rank(design)


@pytest.mark.parametrize("family", ["quasipoisson", "bernoulli"])
def test_separated_levels_leave_the_fit_of_the_other_rows(family, small_categories):
    table = make_small_table(family.removeprefix("quasi"))
    model = fit_separated(BASIS, table, family=family)
    eta = model.linear_predictor(table)
    is_separated = np.abs(eta) > SEPARATED_ETA
    assert is_iterative(model) and model.converged and is_separated.sum() > 20
    assert np.abs(model.predict(table) - table["y"])[is_separated].sum() < 0.01
    assert np.isfinite(model.stderr).all()
    assert f"separated: {is_separated.sum():,} of 1,600 rows" in model.summary()

    other_rows = select_rows(table, ~is_separated)
    expected = fp.fit(BASIS, other_rows, "y", family=family, solver="newton")
    assert not is_iterative(expected)
    assert model.coef[1] == pytest.approx(expected.coef[1], rel=1e-7)
    assert model.stderr[1] == pytest.approx(expected.stderr[1], rel=1e-3)
    assert model.edf == pytest.approx(expected.edf, abs=1e-6)
    assert eta[~is_separated] == pytest.approx(expected.linear_predictor(other_rows), abs=1e-6)


@pytest.mark.parametrize(
    ("family", "slope", "error"),
    [("normal", 0.3867192957822604, 0.0150147005), ("poisson", 0.40193391270177514, 0.0157212344)],
)
def test_slope_and_error_match_pyfixest(family, slope, error):
    """The values are from pyfixest 0.70.1, with vcov="iid" and fixef_rm="none"; for Poisson, without adjustment."""
    table = make_table(family)
    fit = fit_separated if family == "poisson" else lambda *arguments, family: fp.fit(*arguments, "y")
    model = fit(BASIS, table, family=family)
    assert is_iterative(model)
    assert model.coef[1] == pytest.approx(slope, rel=1e-6)
    assert model.stderr[1] == pytest.approx(error, rel=1e-3)


def test_screen_applies_to_a_stream_with_weights_and_an_offset():
    table = make_table("poisson")
    rng = np.random.default_rng(1)
    table |= {"weight": rng.integers(3, size=6000).astype(float), "exposure": rng.normal(-0.2, 0.3, 6000)}
    options = {"family": "poisson", "sample_weight": "weight", "offset": "exposure"}
    expected = fit_separated(BASIS, table, **options)
    model = fit_separated(BASIS, lambda: (select_rows(table, slice(k, None, 3)) for k in range(3)), **options)
    assert is_iterative(model) and model.edf == pytest.approx(expected.edf)
    assert model.coef[1] == pytest.approx(expected.coef[1], rel=1e-8)
    fitted_rows = select_rows(table, table["weight"] > 0)
    assert model.predict(fitted_rows) == pytest.approx(expected.predict(fitted_rows), rel=1e-6, abs=1e-5)


def test_screen_applies_to_one_large_category():
    table = make_table("bernoulli")
    basis = fp.Linear(on="x") + fp.Categorical(on=["user", "store"])
    model = fit_separated(basis, table, family="bernoulli")
    level_means = np.bincount(table["user"], table["y"]) / np.bincount(table["user"]).clip(1)
    expected = fp.fit(basis, select_rows(table, level_means[table["user"]] % 1 > 0), "y", family="bernoulli")
    assert model.coef[:2] == pytest.approx(expected.coef[:2])
    assert model.stderr[:2] == pytest.approx(expected.stderr[:2])
    assert model.edf == pytest.approx(expected.edf)


@pytest.mark.parametrize("item_is_random", [False, True])
def test_smoothing_leaves_large_fixed_categories_without_a_prior(item_is_random):
    table = make_table("bernoulli", row_count=9000)
    basis = fp.BSpline(8, on="x") + fp.Categorical(on="user", shrink=False)
    basis += fp.Categorical(on="item", shrink=item_is_random)
    basis = basis.bind(table)
    model = fp.fit(basis, table, "y", family="bernoulli", penalty="auto")
    residuals = table["y"] - model.predict(table)
    is_separated = np.abs(model.linear_predictor(table)) > SEPARATED_ETA
    assert is_iterative(model) and model.converged and is_separated.any()
    assert np.abs(np.bincount(table["user"], residuals * ~is_separated)).max() < 1e-6


def test_zero_penalty_reports_that_no_estimate_exists():
    table = make_table("poisson")
    with pytest.warns(fp.SeparationWarning, match="^no finite estimate exists"):
        model = fp.fit(BASIS, table, "y", family="poisson", penalty=0)
    assert not model.converged
    assert model.coef[1] == pytest.approx(fit_separated(BASIS, table, family="poisson").coef[1])


def test_separating_column_is_penalised_after_the_screen():
    table = make_table("poisson")
    table["flag"] = 1.0 * ((table["y"] == 0) & (np.arange(6000) % 40 == 0))
    with pytest.warns(fp.SeparationWarning) as records:
        model = fp.fit(fp.Linear(on="flag") + BASIS, table, "y", family="poisson")
    assert any(str(record.message).startswith("Linear(flag) predicts") for record in records)
    expected = fit_separated(BASIS, select_rows(table, table["flag"] == 0), family="poisson")
    assert is_iterative(model) and model.converged and model.coef[1] < -5
    assert model.coef[2] == pytest.approx(expected.coef[1], abs=0.02 * expected.stderr[1])
    assert model.stderr[2] == pytest.approx(expected.stderr[1], rel=0.01)


def make_deficient_table(family, structure):
    table = make_small_table(family)
    if structure == "nested":
        table["store"] = table["user"] % 60
    elif structure == "disconnected":
        table["item"] = table["item"] // 3 * 3 + table["user"] % 3
    else:
        table["x2"] = np.sin(table["user"]) + np.cos(table["item"])
    return table


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("structure", ["nested", "disconnected", "collinear"])
def test_edf_is_the_rank(family, structure, small_categories):
    table = make_deficient_table(family, structure)
    columns = [name for name in ("x", "x2") if name in table]
    basis = fp.Linear(on=columns) + fp.Categorical(on=CATEGORIES)
    if family == "normal":
        model = fp.fit(basis, table, "y")
    else:
        model = fit_separated(basis, table, family=family)
        table = select_rows(table, model.linear_predictor(table) > -SEPARATED_ETA)
    assert is_iterative(model) and model.converged and model.penalty == 0
    assert model.edf == pytest.approx(compute_rank(table, columns=columns), abs=1e-6)
    expected = fp.fit(basis, table, "y", family=family, solver="newton")
    assert model.coef[1] == pytest.approx(expected.coef[1], rel=1e-7)
    assert model.stderr[1] == pytest.approx(expected.stderr[1], rel=1e-3)
    assert structure != "collinear" or np.isnan(model.stderr[2])


@pytest.mark.parametrize("item_is_random", [False, True])
def test_fixed_categories_beside_a_spline(item_is_random, small_categories):
    table = make_small_table("normal")
    table["y"] += np.sin(2 * table["x"])
    basis = fp.BSpline(10, on="x") + fp.Categorical(on=["user", "store"], shrink=False)
    basis += fp.Categorical(on="item", shrink=item_is_random)
    model, expected = (fp.fit(basis, table, "y", penalty="auto", solver=solver) for solver in ("auto", "newton"))
    assert is_iterative(model) and np.isfinite(model.stderr).all()
    assert model.edf == pytest.approx(expected.edf, rel=1e-3)
    assert model.predict(table) == pytest.approx(expected.predict(table), abs=0.01)
    assert model.stderr == pytest.approx(expected.stderr, rel=0.1)


def test_more_features_than_rows_keeps_the_categories_fixed():
    table = make_table("normal", row_count=1500, level_counts=(3000, 2000, 8))
    with pytest.warns(fp.GapWarning, match="1,500 rows cannot determine"):
        model = fp.fit(BASIS, table, "y")
    assert is_iterative(model) and model.converged and not model.variance_components


@pytest.mark.parametrize("family", ["poisson", "bernoulli"])
def test_fit_takes_few_iterations_and_samples_the_covariance_only_for_errors(family, monkeypatch):
    calls = []
    refine = factorization.refine_level_covariance
    monkeypatch.setattr(factorization, "refine_level_covariance", lambda *args: calls.append(1) or refine(*args))
    model = fit_separated(BASIS, make_table(family), family=family)
    assert not calls and len(model.history) <= 7
    assert model.stderr is not None and len(calls) == 1
