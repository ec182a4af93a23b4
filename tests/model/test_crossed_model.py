"""A model of several large categories: its errors against the direct form's, its file, and `update`."""

import copy
import functools
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastphi as fp

L, S, C = fp.Linear, fp.BSpline, fp.Categorical
USERS, ITEMS = C("user", unseen="mean"), C("item")
FIXED = C("user", shrink=False) + C("item", shrink=False, reference=3)


@pytest.fixture(autouse=True)
def force_iterative_form(monkeypatch):
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)


def draw_table(user_count=120, item_count=50, row_count=2500, seed=0):
    """`age` is constant for each user, and `x` is correlated with the items' effects."""
    rng = np.random.default_rng(seed)
    user = np.append(np.arange(user_count).repeat(4), rng.integers(user_count, size=row_count))
    frequencies = 1 / np.arange(3, item_count + 3)
    item = rng.choice(item_count, len(user), p=frequencies / frequencies.sum())
    item_effects = rng.normal(0, 0.5, item_count)
    x, z, w = rng.uniform(0, 2, (3, len(user)))
    x += item_effects[item]
    age = rng.uniform(size=user_count)[user]
    y = rng.normal(0, 0.7, user_count)[user] + item_effects[item] + 0.5 * x + np.sin(3 * z) + age
    y += rng.normal(size=len(user))
    table = pd.DataFrame({"x": x, "z": z, "w": w, "age": age, "user": user, "item": item, "y": y})
    return table.assign(count=1 + rng.poisson(np.exp(y / 3)), label=np.digitize(y + rng.logistic(size=len(y)), [0, 2]))


TABLE = draw_table()
LARGE_TABLE = draw_table(520, row_count=1000)  # its users exceed the limit for listing levels
MODELS = {
    "random": (L("x") + S(8, on="z") + S(5, on="age") + USERS + ITEMS, "y", {"penalty": "auto"}),
    "fixed": (L("x") + S(8, on="z") + FIXED, "y", {}),
    "smoothed_fixed": (L("x") + S(8, on="z") + FIXED, "count", {"penalty": "auto", "family": "poisson"}),
    "no_intercept": (S(6, on="z") + FIXED, "y", {"intercept": False}),
    "ridge": (L(["x", "age"]) + USERS + ITEMS, "y", {"penalty": 2.0}),
    "slopes": (L("x") + L("z") + USERS + ITEMS + L("z") * ITEMS, "y", {"penalty": "auto"}),
    "fixed_slopes": (L("x") + L("z") + FIXED + L("z") * C("item", shrink=False), "y", {}),
    "outputs": (L("x") + USERS + ITEMS, ["y", "count"], {}),
}


def fit_iteratively(basis, table, target, **options):
    model = fp.fit(basis, table, target, **options)
    assert not model._result.estimates[0].quadratic_model.hessian.is_direct
    return model


@functools.cache
def fit_case(name, solver="auto"):
    basis, target, options = MODELS[name]
    return (fit_iteratively if solver == "auto" else fp.fit)(basis, TABLE, target, solver=solver, **options)


def get_widths(bounds):
    lower, upper = (bounds["lower"], bounds["upper"]) if isinstance(bounds, dict) else bounds
    return upper - lower


@pytest.mark.parametrize("name", MODELS)
def test_errors_match_the_direct_form(name):
    model = fit_case(name)
    direct = fit_case(name, "newton")
    is_level = np.array(["=" in name for name in model.names])
    assert_allclose(model.stderr[~is_level], direct.stderr[~is_level], rtol=0.01)
    assert_allclose(model.stderr[is_level], direct.stderr[is_level], rtol=0.1)

    categorical_terms = [term for term in model.terms if "Categorical" in term]
    for term in model.terms:
        actual, expected = (get_widths(fitted.effect(term)) for fitted in (model, direct))
        if term in categorical_terms:  # the band of a level's slope nearly vanishes at the mean
            assert_allclose(actual, expected, rtol=0.1, atol=0.01 * expected.max(), err_msg=term)
        else:
            assert_allclose(actual, expected, rtol=0.01, err_msg=term)
    rows = TABLE[::20]
    widths = [get_widths(fitted.interval(rows, exclude=categorical_terms)) for fitted in (model, direct)]
    # The mean of a fixed slope's contribution is not a mean over the levels, so part of its variance is sampled.
    assert_allclose(*widths, rtol=0.025 if name == "fixed_slopes" else 0.01)
    if USERS in MODELS[name][0].parts:
        rows = pd.concat([rows, rows.assign(user=-1)])
    assert_allclose(get_widths(model.interval(rows)), get_widths(direct.interval(rows)), rtol=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_has_the_same_results(name, tmp_path):
    model = fit_case(name)
    model.save(tmp_path / "model")
    for loaded in (fp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.basis == model.basis and loaded.summary() == model.summary()
        assert_array_equal(loaded.stderr, model.stderr)
        assert_array_equal(loaded.interval(TABLE), model.interval(TABLE))
        assert_array_equal(get_widths(loaded.effect("item")), get_widths(model.effect("item")))


@pytest.mark.parametrize(
    ("basis", "family", "penalty"),
    [
        (L("x") + S(5, on="z") + USERS + ITEMS, "multinomial", 3.0),
        (L("x") + S(5, on="z") + USERS + ITEMS, "ordinal", "auto"),
        (L("x") + S(5, on="z") + C("user") + C("item", shrink=False), "ordinal", "auto"),
    ],
    ids=["multinomial", "ordinal", "ordinal_fixed"],
)
def test_the_errors_of_classes_match_the_direct_form(basis, family, penalty, tmp_path):
    fit_iteratively(basis, TABLE, "label", family=family, penalty=penalty).save(tmp_path / "model")
    models = fp.load(tmp_path / "model"), fp.fit(basis, TABLE, "label", family=family, penalty=penalty, solver="newton")
    assert_allclose(*(model.stderr[:7] for model in models), rtol=0.01)
    assert_allclose(*(model.stderr for model in models), rtol=0.1)
    assert_allclose(*(get_widths(model.interval(TABLE[::20])) for model in models), rtol=0.1)
    assert_allclose(*(get_widths(model.interval(TABLE[::20], exclude=["user", "item"])) for model in models), rtol=0.01)


@pytest.mark.parametrize("scale", [L("w"), L("w") + ITEMS], ids=["dense", "grouped"])
def test_a_model_of_the_scale(scale, tmp_path):
    options = {"family": fp.Normal(scale=scale), "penalty": 5.0}
    fit_iteratively(L("x") + USERS + ITEMS, TABLE, "y", **options).save(tmp_path / "model")
    models = fp.load(tmp_path / "model"), fp.fit(L("x") + USERS + ITEMS, TABLE, "y", solver="newton", **options)
    assert_allclose(*(model.scale.stderr[:2] for model in models), rtol=0.01)
    assert_allclose(*(get_widths(model.interval(TABLE[::20], kind="observation")) for model in models), rtol=0.02)
    assert "log σ" in models[0].summary()


def test_the_intercept_beside_a_curve_for_each_level():
    basis = S(4, on="z") + FIXED + S(4, on="z") * C("item", shrink=False)
    models = (
        fit_iteratively(basis, TABLE, "y", penalty="auto"),
        fp.fit(basis, TABLE, "y", penalty="auto", solver="newton"),
    )
    assert_allclose(*(model.stderr[:5] for model in models), rtol=0.01)


@pytest.mark.parametrize("kind", ["integers", "text", "missing", "combinations"])
def test_many_levels_are_saved_once_as_arrays(kind, tmp_path):
    users = {
        "text": LARGE_TABLE.user.map("é{}".format),
        "missing": (LARGE_TABLE.user * 2**40).astype("Int64").where(LARGE_TABLE.user > 0),
    }
    table = LARGE_TABLE.assign(user=users.get(kind, LARGE_TABLE.user))
    basis = C("user") + C("user") * (C("label") if kind == "combinations" else L("x"))
    model = fp.fit(basis, table, "y", penalty=1.0, missing="indicator")
    model.save(tmp_path / "model")
    loaded = fp.load(tmp_path / "model")
    assert loaded.basis == model.basis and loaded.names == model.names
    assert_array_equal(loaded.predict(table), model.predict(table))
    with zipfile.ZipFile(tmp_path / "model") as archive:
        description = archive.read("model.json")
    main_effect, product = json.loads(description)["basis"]["parts"]
    assert len(description) < 4000 and main_effect["arguments"]["levels"] == product["parts"][0]["arguments"]["levels"]


def test_a_large_category_is_neither_listed_nor_drawn_level_by_level():
    model = fp.fit(C("user") + L("x"), LARGE_TABLE, "y")
    coefficients, note = model.summary().tables[2:4]
    assert [row[0] for row in coefficients[1:]] == ["intercept", "x"] and "520 more" in note[0][0]
    axes = model.plot(LARGE_TABLE).axes[0]
    assert axes.get_title() == "Categorical(user)\n(100 of 520 levels)"
    percentiles, effects = axes.lines[0].get_data()
    assert_allclose(np.array(effects, float), np.percentile(model.effect("user")["effect"], percentiles), atol=0.1)


def test_the_summary_matches_the_direct_form():
    basis = L("w") + S(8, on="z") + FIXED
    summaries = [fp.fit(basis, TABLE, "y", solver=solver).summary() for solver in ("auto", "newton")]
    assert summaries[0].tables[:2] == summaries[1].tables[:2]
    baselines = [[float(cell) for cell in summary.tables[2][1][1:]] for summary in summaries]
    assert_allclose(*baselines, rtol=0.05)  # the intercept at the reference level, and its error


def test_the_file_and_the_pickle_grow_with_neither_the_rows_nor_the_dense_features(tmp_path):
    sizes = []
    for row_count, spline_size in ((15_000, 5), (30_000, 20)):
        table = draw_table(5000, 500, row_count)
        model = fit_iteratively(S(spline_size, on="z") + USERS + ITEMS, table, "y", penalty=1.0)
        model.save(tmp_path / "model")
        sizes.append([(tmp_path / "model").stat().st_size, len(pickle.dumps(model))])
    assert_allclose(*sizes, rtol=0.15)
    assert sizes[1][0] < 100 * len(model.coef)
    with zipfile.ZipFile(tmp_path / "model") as archive:
        assert json.loads(archive.read("model.json"))["outputs"][0]["quadratic"] is None


def test_the_memory_of_a_band_does_not_grow_with_the_levels():
    table = draw_table(5000, 500, 10_000)
    model = fit_iteratively(S(5, on="z") + USERS + ITEMS, table, "y", penalty=1.0)
    model.interval(table[:1], exclude=["user", "item"])
    tracemalloc.start()
    model.interval(table[:2000], exclude=["user", "item"])
    model.effect("z", at=table.z[:2000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


def test_a_loaded_surface_is_masked_where_there_were_no_rows(tmp_path):
    table = TABLE.query("z + w < 2.5")
    model = fit_iteratively(S(5, on="z") * S(5, on="w") + USERS + ITEMS, table, "y", penalty=1.0)
    model.save(tmp_path / "model")
    figures = [fitted.plot(terms=model.terms[0]) for fitted in (model, fp.load(tmp_path / "model"))]
    masks = [figure.axes[0].collections[0].get_array().mask for figure in figures]
    assert masks[0].any()
    assert_array_equal(*masks)


@pytest.mark.parametrize("name", ["fixed", "ridge", "slopes", "outputs"])
def test_update_equals_one_fit(name):
    _, target, options = MODELS[name]
    single_fit = fit_case(name)
    first = fit_iteratively(single_fit.basis, TABLE[:2000], target, **options)
    updated = copy.deepcopy(first).update(TABLE[2000:])
    assert_allclose(updated.coef, single_fit.coef, atol=2e-3 if name == "slopes" else 1e-7)
    assert_allclose(updated.stderr, single_fit.stderr, rtol=0.1)


def test_a_loaded_model_refuses_what_needs_the_rows(tmp_path):
    basis = L("x") + USERS + ITEMS
    fit_iteratively(basis, TABLE, "y").save(tmp_path / "model")
    with pytest.raises(ValueError, match=r'update before saving.*solver="newton"'):
        fp.load(tmp_path / "model").update(TABLE)
    with pytest.raises(ValueError, match=r'covariance needs.*solver="newton"'):
        _ = fp.load(tmp_path / "model").covariance
    fp.fit(basis, TABLE, "y", solver="newton").save(tmp_path / "model")
    assert fp.load(tmp_path / "model").update(TABLE).covariance.shape == (172, 172)


@pytest.mark.parametrize("name", ["fixed", "ridge", "smoothed_fixed", "fixed_slopes"])
def test_the_covariance_is_exact(name):
    assert_allclose(
        fit_case(name).covariance, fit_case(name, "newton").covariance, atol=1e-4 if name == "smoothed_fixed" else 1e-6
    )


def build_overflowing_row_starts(row_starts):
    """Return row starts that are out of bounds, although none of their int64 differences is negative."""
    result = row_starts.astype(np.int64)
    result[1:4] = 2**62, -(2**63), -(2**62)
    assert (np.diff(result) >= 0).all()
    return result


@pytest.mark.parametrize(
    ("member", "corrupt", "message"),
    [
        (lambda keys: keys["outputs"][0]["uncertainty"]["local"][1], lambda array: array + 1000, "indices"),
        (lambda keys: keys["outputs"][0]["uncertainty"]["local"][2], lambda array: array[::-1], "row starts"),
        (lambda keys: keys["outputs"][0]["uncertainty"]["local"][2], build_overflowing_row_starts, "row starts"),
        (lambda keys: keys["outputs"][0]["hessian_summary"]["effect_variances"], lambda array: array[1:], "shape"),
        (lambda keys: keys["basis"]["parts"][0]["arguments"]["levels"]["integers"], np.zeros_like, "distinct"),
    ],
)
def test_inconsistent_arrays_are_refused(member, corrupt, message, tmp_path):
    fit_iteratively(USERS + ITEMS, LARGE_TABLE, "y", penalty=1.0).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as original, zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
        damaged_name = member(json.loads(original.read("model.json"))) + ".npy"
        for name in original.namelist():
            with original.open(name) as source, damaged.open(name, "w") as target:
                if name == damaged_name:
                    np.save(target, corrupt(np.lib.format.read_array(source)))
                else:
                    target.write(source.read())
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        fp.load(tmp_path / "damaged")
