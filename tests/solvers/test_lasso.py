"""The lasso and its path."""

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
from cases import CASES, FAMILIES, assert_close, generate_data
from families.family_cases import LINKLESS_FAMILIES, NUISANCE_FAMILIES, SPECIAL_FAMILIES, draw_data
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import GridSearchCV

import fastphi as fp
from fastphi.sklearn import BasisRegressor
from fastphi.solvers.penalties import GroupLassoPenalty


def get_stacked_coef(model):
    """Return the argument of an `Objective`: `coef`, then a scale model's coefficients or an ordinal's thresholds."""
    if isinstance(model.family, fp.Ordinal):
        return np.append(model.coef, model.family.thresholds)
    return np.append(model.coef, model.scale.coef if hasattr(model, "scale") else [])


def assert_optimal(model, X, y, group_sizes=None, **options):
    """Check the optimality conditions with the reference's gradient."""
    lasso = model.penalty
    coef = get_stacked_coef(model)
    gradient = fp.reference.Objective(model.basis, X, y, family=model.family, **options).gradient(coef)
    is_unpenalized = np.arange(len(coef)) < model.coef[0].size
    if isinstance(model.family, fp.Ordinal):
        is_unpenalized[model.coef.size :] = True
    elif hasattr(model, "scale"):
        is_unpenalized[model.coef.size] = True
    assert model.converged and np.abs(gradient[is_unpenalized]).max() < 1e-6 * lasso.strength
    coef = coef[~is_unpenalized]
    gradient = gradient[~is_unpenalized] + lasso.strength * (1 - lasso.l1_ratio) * coef
    bounds = np.cumsum(group_sizes or [1] * len(coef))[:-1]
    for group_coef, group_gradient in zip(np.split(coef, bounds), np.split(gradient, bounds), strict=True):
        strength = lasso.strength * lasso.l1_ratio * len(group_coef) ** 0.5
        norm = np.linalg.norm(group_coef)
        if norm:
            violation = np.linalg.norm(group_gradient + strength * group_coef / norm)
        else:
            violation = np.linalg.norm(group_gradient) - strength
        assert violation < 1e-6 * lasso.strength + 1e-8


@pytest.mark.parametrize(("case", "family"), [(case, FAMILIES[k % 4]) for k, case in enumerate(CASES)])
@pytest.mark.parametrize("lasso", [fp.Lasso(8.0), fp.Lasso(0.01), fp.Lasso(2.0, 0.4)], ids=str)
def test_every_basis_meets_the_optimality_conditions(case, family, lasso):
    X, y = generate_data(500, family)
    sample_weight = np.random.default_rng(0).uniform(0.5, 2, 500)
    options = {"sample_weight": sample_weight, "offset": 0.1 * X[:, 2]}
    assert_optimal(fp.fit(CASES[case], X, y, family=family, penalty=lasso, **options), X, y, **options)


@pytest.mark.parametrize("family", [family for family in SPECIAL_FAMILIES if family.name != "quantile"], ids=repr)
@pytest.mark.parametrize("row_count", [500, 120_000])
def test_every_family_meets_the_optimality_conditions(family, row_count):
    X, y = draw_data(family, row_count)
    model = fp.fit(fp.Gaussian(8, on=[0, 1]), X, y, family=family, penalty=fp.Lasso(row_count / 300))
    assert_optimal(model, X, y)
    assert 0 < np.count_nonzero(model.coef[1:]) < model.coef[1:].size


@pytest.mark.parametrize("strength", [1e-4, 0.1, 100])
@pytest.mark.parametrize("basis", [fp.Polynomial(9), fp.Gaussian(60, 0.5), fp.Polynomial(5, True)], ids=repr)
def test_nearly_collinear_features(basis, strength):
    X = np.random.default_rng(0).uniform(0, 2, (300, 3))
    y = np.sin(3 * X[:, 0]) * X[:, 1] + X[:, 2]
    assert_optimal(fp.fit(basis, X, y, penalty=fp.Lasso(strength)), X, y)


@pytest.mark.parametrize("family", ["normal", "bernoulli"])
@pytest.mark.parametrize("strength", [0.01, 6.0])
def test_by_term_keeps_or_drops_whole_terms(family, strength):
    X, y = generate_data(600, family)
    basis = fp.Gaussian(12, on=[0, 2]) + fp.Categorical(on=4) + fp.Linear(on=[1, 3])
    model = fp.fit(basis, X, y, family=family, penalty=fp.Lasso(strength, by_term=True))
    assert_optimal(model, X, y, [12, 12, 3, 1, 1])
    assert model.coef[1:13].all() and model.coef[13:25].any() == (strength < 1)


def test_elastic_net_equals_scikit_learn():
    X, y = generate_data(400)
    basis = CASES["interactions"]
    model = fp.fit(basis, X, y, penalty=fp.Lasso(20, 0.7))
    peer = ElasticNet(20 / 400, l1_ratio=0.7, tol=1e-14).fit(fp.design_matrix(basis, X, intercept=False), y)
    assert_close(model.coef, np.append(peer.intercept_, peer.coef_), 1e-7)
    assert ((model.coef[1:] == 0) == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("basis", [fp.Polynomial(3, True), fp.Linear(), fp.BSpline(400)], ids=repr)
def test_many_features_take_a_working_set(basis, monkeypatch):
    X = np.random.default_rng(0).normal(size=(150, 13_000 if isinstance(basis, fp.Linear) else 42))
    y = 3 * X[:, 0] - X[:, 5] * X[:, 7]
    sizes = []
    build_subproblem = GroupLassoPenalty.build_subproblem

    def record_size(penalty, hessian, rtol):
        sizes.append(hessian.size)
        return build_subproblem(penalty, hessian, rtol)

    monkeypatch.setattr(GroupLassoPenalty, "build_subproblem", record_size)
    model = fp.fit(basis, X, y, penalty=fp.Lasso(3.0))
    assert_optimal(model, X, y)
    assert model.basis.size > 12_000 and 0 < max(sizes) < 600
    assert_close(model.predict(X), fp.design_matrix(model.basis, X) @ model.coef, 1e-12)


def test_a_sparse_model(tmp_path):
    X, y = generate_data(500)
    model = fp.fit(fp.Linear(on=[1, 2]) + fp.Gaussian(9, on=[0, 2]), X, y, penalty=fp.Lasso(30, by_term=True))
    expected = fp.design_matrix(model.basis, X) @ model.coef
    X[:, 2] = np.nan
    model.save(tmp_path / "model")
    loaded = fp.load(tmp_path / "model")
    for predictor in (model, loaded):
        assert_close(predictor.predict(X), expected, 1e-12)  # so the dropped column is not even read
        assert fp.jit.predict_row(predictor.pack(), X[0]) == pytest.approx(expected[0])
    assert loaded.penalty == model.penalty and "deviance explained" in loaded.summary()
    assert np.ptp(model.effect(0)["effect"]) > 0.5 and len(model.plot().axes) == 4
    for unsupported_call in (lambda: model.stderr, lambda: model.interval(X), lambda: model.update(X, y)):
        with pytest.raises(ValueError, match="a lasso chooses"):
            unsupported_call()
    with pytest.raises(ValueError, match="exact zeros"):
        fp.fit(fp.Linear(), y, y, penalty=fp.Lasso(1), solver="gd")


BASIS = fp.Gaussian(6, on=0) + fp.Polynomial(3, on=1)


@pytest.mark.parametrize(
    "family", [fp.Normal(), fp.Bernoulli(), *NUISANCE_FAMILIES[:4], *LINKLESS_FAMILIES[:3]], ids=repr
)
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 0}, {"l1_ratio": 0.5, "by_term": True}], ids=str)
def test_a_paths_losses_are_those_of_refits(family, options):
    X, y = draw_data(family, 450)
    folds = np.arange(450) % 3
    sample_weight = np.arange(450) % 2 + 1
    # An Objective multiplies each row's loss by its sample_weight. So do frequencies, and least squares' precisions.
    weight_type = "precision" if family.is_least_squares else "frequency"
    path = fp.path(
        BASIS,
        X,
        y,
        family=family,
        strengths=4,
        folds=folds,
        sample_weight=sample_weight,
        weight_type=weight_type,
        **options,
    )
    basis = path.best.basis
    family = path.best._result.specification.family

    def refit(strength, mask):
        penalty = fp.Lasso(strength, **options)
        weight_options = {"sample_weight": sample_weight[mask], "weight_type": weight_type}
        return fp.fit(basis, X[mask], y[mask], family=family, penalty=penalty, **weight_options)

    for strength, coef, loss in zip(path.strengths, path.coefs, path.losses[1], strict=True):
        assert_close(coef, refit(strength, folds >= 0).coef, 1e-4)
        model = refit(strength, folds != 1)
        is_held_out = folds == 1
        objective = fp.Objective(
            basis, X[is_held_out], y[is_held_out], family=model.family, sample_weight=sample_weight[is_held_out]
        )
        assert loss == pytest.approx(objective.value(get_stacked_coef(model)), rel=1e-5)
    assert_close(path.best.coef, path.coefs[path.losses.sum(0).argmin()], 1e-4)
    if options.get("l1_ratio", 1) and not hasattr(path.best, "scale"):
        assert not path.coefs[0, 1:].any() and refit(0.99 * path.strengths[0], folds >= 0).coef[1:].any()
        assert path.strengths[-1] == pytest.approx(path.strengths[0] / 1000)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("folds", [3, "shop"])
def test_a_path_is_the_same_from_every_source(family, folds, tmp_path):
    import dask.dataframe as dd

    X, y = generate_data(700, family)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y, "shop": np.array(list("pqr"))[X[:, 4].astype(int)]})
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=300)
    basis = fp.Gaussian(5, on=["a", "b"])
    options = {"family": family, "strengths": 3, "folds": folds}
    expected = fp.path(basis, table, "y", **options)

    def iter_chunks():
        return (table[start : start + 101] for start in range(0, 700, 101))

    for source in (iter_chunks, ds.dataset(tmp_path), dd.from_pandas(table, 2)):
        assert_close(fp.path(basis, source, "y", **options).losses, expected.losses, 1e-6)
    assert len(expected.plot().axes) == 2


def test_a_normal_path_reads_the_rows_no_more_often_for_more_folds(capsys):
    X, y = generate_data(600)
    passes = []

    def iter_chunks():
        passes.append(1)
        return iter([(X, np.column_stack([y, -y]))])

    path = fp.path(BASIS, iter_chunks, folds=10, strengths=[1.0, 30.0, 5.0], progress=True)
    assert len(passes) <= 8 and path.losses.shape == (10, 3) and "fastphi" in capsys.readouterr().err
    assert_close(path.coefs[1, :, 1], fp.fit(BASIS, X, -y, penalty=fp.Lasso(30)).coef, 1e-6)


def test_a_grid_search_varies_the_penalty():
    X, y = generate_data(300)
    search = GridSearchCV(BasisRegressor(BASIS, penalty=fp.Lasso(1.0)), {"penalty__strength": [1e4, 0.5]}).fit(X, y)
    assert search.best_estimator_.model_.penalty == fp.Lasso(0.5)
