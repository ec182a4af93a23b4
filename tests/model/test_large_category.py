"""One category whose coupling block is large takes the iterative form, which must agree with the bordered one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastphi as fp

L, S, C = fp.Linear, fp.BSpline, fp.Categorical
LEVEL_COUNT = 600
CURVES = S(8, on="x") + S(8, on="z")
BASIS = CURVES + C("user")
SLOPES = L("z") + S(8, on="x") + C("user") + L("z") * C("user")
MODELS = {
    "fixed": (BASIS, "y", {}),
    "ridge": (BASIS, "y", {"penalty": 2.0}),
    "random": (BASIS, "y", {"penalty": "auto"}),
    "random_slopes": (SLOPES, "y", {"penalty": "auto"}),
    "fixed_slopes": (SLOPES, "y", {}),
    "poisson": (BASIS, "count", {"penalty": "auto", "family": "poisson"}),
}


@pytest.fixture(autouse=True)
def force_iterative_form(monkeypatch):
    monkeypatch.setattr("fastphi.engine.grouping.MAX_DIRECT_COST", 0)
    monkeypatch.setattr("fastphi.engine.grouping._MAX_DIRECT_COUPLING", 0)
    monkeypatch.setattr("fastphi.engine.grouping._MAX_DIRECT_GROUPED_COUNT", 0)


def draw_table():
    rng = np.random.default_rng(0)
    user = np.append(np.arange(LEVEL_COUNT).repeat(4), rng.integers(LEVEL_COUNT, size=3000))
    x, z = rng.uniform(size=(2, len(user)))
    intercepts, slopes = rng.normal(0, 0.7, (2, LEVEL_COUNT))[:, user]
    y = intercepts + slopes * z + np.sin(4 * x) + z**2 + rng.normal(size=len(user))
    return pd.DataFrame({"x": x, "z": z, "user": user, "y": y, "count": 1 + rng.poisson(np.exp(y / 3))})


TABLE = draw_table()


def is_direct(model):
    return model._result.estimates[0].quadratic_model.hessian.is_direct


@pytest.mark.parametrize("name", MODELS)
def test_the_iterative_form_agrees_with_the_bordered_form(name):
    basis, target, options = MODELS[name]
    model = fp.fit(basis, TABLE, target, **options)
    expected = fp.fit(basis, TABLE, target, solver="newton", **options)
    assert is_direct(expected) and not is_direct(model)
    assert model.converged
    assert_allclose(model.predict(TABLE), expected.predict(TABLE), atol=5e-3)
    assert_allclose(model.stderr, expected.stderr, rtol=0.01)


def test_the_file_is_smaller_and_keeps_the_errors(tmp_path):
    model = fp.fit(BASIS, TABLE, "y", penalty="auto")
    model.save(tmp_path / "iterative")
    fp.fit(BASIS, TABLE, "y", penalty="auto", solver="newton").save(tmp_path / "direct")
    assert (tmp_path / "iterative").stat().st_size < (tmp_path / "direct").stat().st_size
    loaded = fp.load(tmp_path / "iterative")
    assert_allclose(loaded.stderr, model.stderr)
    assert str(loaded.summary()) == str(model.summary())


def test_update_equals_one_fit_of_all_rows():
    model = fp.fit(BASIS, TABLE[:4000], "y", penalty=2.0)
    updated = model.update(TABLE[4000:], "y")
    expected = fp.fit(model.basis, TABLE, "y", penalty=2.0, solver="newton")
    assert not is_direct(updated)
    assert_allclose(updated.coef, expected.coef, atol=1e-8)
