"""Every method of `Model` on the ordinal family, which model/ and inference/ know only through `Family`."""

import pickle

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from cases import assert_close
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

import fastphi as fp
from fastphi.inference.significance import compute_p_value
from fastphi.sklearn import BasisClassifier

GRADES = ["poor", "fair", "good", "best"]


def generate_table(row_count=800, level_count=3):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.normal(2, 1, row_count), "b": rng.random(row_count), "g": np.arange(row_count) % level_count}
    )
    latent = table.a + np.sin(5 * table.b) + np.cos(table.g) + rng.logistic(size=row_count)
    table["y"] = pd.Categorical.from_codes(np.digitize(latent, [1, 2, 3.5]), GRADES, ordered=True)
    return table


TABLE = generate_table()
LINEAR = fp.Linear(on=["a", "b"])
SMOOTH = fp.Linear(on="a") + fp.BSpline(8, on="b") + fp.Categorical(on="g", unseen="mean")


@pytest.fixture(scope="module")
def peer():
    return OrderedModel(TABLE.y, TABLE[["a", "b"]], distr="logit").fit(method="newton", disp=0)


def compute_log_p_values(model):
    p_values = [compute_p_value(model._effects, effect, 0) for effect in model._effects.by_label.values()]
    return np.log(np.maximum(p_values, 1e-100))


def read_summary_row(model, name):
    (line,) = [line for line in model.summary().splitlines() if line.startswith(f"{name}  ")]
    return [float(cell) for cell in line.removeprefix(name).split()]


@pytest.mark.parametrize("intercept", [True, False])
def test_errors_and_intervals_equal_statsmodels(intercept, peer):
    model = fp.fit(LINEAR, TABLE, "y", family="ordinal", intercept=intercept)
    covariance = peer.cov_params().to_numpy()
    assert model.classes.tolist() == GRADES
    assert_close(model.covariance[-2:, -2:], covariance[:2, :2], 1e-4)
    assert model.aic == pytest.approx(peer.aic)
    if intercept:
        assert model.coef[0] == model.stderr[0] == 0 and not model.covariance[0].any()
    assert "intercept" not in model.summary()

    def compute_thresholds(parameters):
        return peer.model.transform_threshold_params(parameters)[1:-1]

    def compute_log_odds(parameters):
        return special.logit(peer.model.predict(parameters, TABLE[["a", "b"]].to_numpy()[:9])).ravel()

    def compute_errors(function):
        jacobian = approx_fprime(peer.params.to_numpy(), function, centered=True)
        return np.sqrt(np.vecdot(jacobian @ covariance, jacobian))

    expected_rows = np.column_stack([compute_thresholds(peer.params), compute_errors(compute_thresholds)])
    assert_allclose(
        [read_summary_row(model, name) for name in model.family.get_joint_parameters()], expected_rows, 1e-3
    )
    half_widths = special.ndtri(0.975) * compute_errors(compute_log_odds)
    expected = special.expit(compute_log_odds(peer.params.to_numpy()) + np.outer([-1, 1], half_widths))
    assert_close(model.interval(TABLE[:9]), expected.reshape(2, 9, 4), 1e-5)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_summary_has_the_thresholds_at_the_reference_level(intercept):
    basis = fp.Linear(on="a") + fp.Categorical(on="g", reference=1)
    model = fp.fit(basis, TABLE, "y", family="ordinal", intercept=intercept, penalty=0)
    dummies = np.column_stack([TABLE.a, TABLE.g == 0, TABLE.g == 2])
    peer = OrderedModel(TABLE.y, dummies, distr="logit").fit(method="newton", disp=0)

    def compute_estimates(parameters):
        return np.append(parameters[:3], peer.model.transform_threshold_params(parameters)[1:-1])

    parameters = peer.params.to_numpy()
    jacobian = approx_fprime(parameters, compute_estimates, centered=True)
    errors = np.sqrt(np.vecdot(jacobian @ peer.cov_params().to_numpy(), jacobian))
    rows = [
        read_summary_row(model, name) for name in ["a", "g=0 vs 1", "g=2 vs 1", *model.family.get_joint_parameters()]
    ]
    assert_allclose(rows, np.column_stack([compute_estimates(parameters), errors]), rtol=1e-3)
    assert "intercept" not in model.summary()


def test_residuals_follow_from_the_probabilities():
    model = fp.fit(SMOOTH, TABLE, "y", family="ordinal", penalty="auto")
    probabilities = model.predict(TABLE)
    errors = np.eye(4)[TABLE.y.cat.codes] - probabilities
    assert_close(model.residuals(TABLE, kind="response"), errors, 1e-12)
    assert_close(model.residuals(TABLE, kind="pearson"), errors / np.sqrt(probabilities), 1e-12)
    assert np.sum(model.residuals(TABLE) ** 2) == pytest.approx(model.deviance)
    assert model.deviance == pytest.approx(-2 * model.log_likelihood)


@pytest.mark.parametrize("penalty", [0, 1.0, "auto", fp.Lasso(2.0)], ids=str)
def test_predictions_effects_and_derivatives_are_consistent(penalty):
    model = fp.fit(SMOOTH, TABLE, "y", family="ordinal", penalty=penalty)
    eta = model.linear_predictor(TABLE)
    assert_close(eta, fp.reference.design_matrix(model.basis, TABLE) @ model.coef, 1e-10)
    cumulative = special.expit(np.array(model.family.thresholds) - eta[:, None])
    assert_close(model.predict(TABLE), np.diff(cumulative, prepend=0, append=1), 1e-12)
    assert_close(model.predict(TABLE[list(model.columns)].to_numpy()[:2]), model.predict(TABLE[:2]), 1e-12)
    contributions = model.contributions(TABLE)
    assert_close(sum(contributions.values()), eta, 1e-10)
    assert_close(model.effect("b", TABLE.b)["effect"], contributions["BSpline(b)"], 1e-10)
    assert np.corrcoef(contributions["BSpline(b)"], np.sin(5 * TABLE.b))[0, 1] > 0.9
    assert_allclose(model.derivative(TABLE)[:, 0], model.coef[1], rtol=1e-10)
    assert "threshold" in model.summary()


@pytest.mark.parametrize("level_count", [20, 520])
def test_two_classes_have_the_inference_of_bernoulli(level_count):
    table = generate_table(4000, level_count).eval("y = y > 'fair'")
    ordinal = fp.fit(SMOOTH, table, "y", family="ordinal", penalty="auto")
    bernoulli = fp.fit(SMOOTH, table, "y", family="bernoulli", penalty="auto")
    points = {"a": [1.0, 2.0], "b": [0.3, 0.6], "g": [3, -1]}
    assert_allclose(np.array(ordinal.interval(points))[..., 1], bernoulli.interval(points), rtol=5e-3)
    assert_close(ordinal.effect("b")["upper"], bernoulli.effect("b")["upper"], 5e-3)
    assert ordinal.variance_components == pytest.approx(bernoulli.variance_components, rel=0.02)
    assert_allclose(compute_log_p_values(ordinal), compute_log_p_values(bernoulli), rtol=0.01)
    assert ordinal.aic == pytest.approx(bernoulli.aic, abs=0.5)


@pytest.mark.parametrize("intercept", [True, False])
def test_each_class_can_be_packed_with_an_offset(intercept):
    model = fp.fit(LINEAR, TABLE, "y", family="ordinal", intercept=intercept, offset=0.5)
    x = np.array([1.5, 0.2])
    packed_models = [model.pack(output) for output in range(4)]
    assert_allclose([fp.jit.predict_row(packed, x) for packed in packed_models], model.predict(x[None])[0])
    assert_allclose([fp.jit.predict_row(packed, x, -1.0) for packed in packed_models], model.predict(x[None], -1)[0])
    with pytest.raises(ValueError, match=r"4 outputs; choose one with pack\(output=k\)"):
        model.pack()


def test_round_trip(tmp_path):
    model = fp.fit(SMOOTH, TABLE, "y", family="ordinal", penalty="auto")
    model.save(tmp_path / "model")
    for copy in (fp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.family == model.family and copy.summary() == model.summary()
        assert_close(copy.interval(TABLE), model.interval(TABLE), 0)


def test_results_are_lazy_on_dask():
    model = fp.fit(LINEAR, TABLE, "y", family="ordinal")
    lazy_table = dd.from_pandas(TABLE, 2)
    assert_close(np.asarray(model.predict(lazy_table).compute()), model.predict(TABLE), 1e-12)
    assert_close(np.asarray(model.interval(lazy_table)[1].compute()), model.interval(TABLE)[1], 1e-12)


def test_the_plot_shows_the_effects_on_eta():
    model = fp.fit(fp.BSpline(8, on="b"), TABLE, "y", family="ordinal", penalty="auto")
    figure = model.plot(TABLE)
    plt.close(figure)
    x, values = figure.axes[0].lines[0].get_data()
    assert figure.axes[0].get_title() == "BSpline(b)"
    assert_close(values, model.effect("b", x)["effect"], 1e-12)


def test_what_has_no_meaning_is_refused():
    model = fp.fit(LINEAR, TABLE, "y", family="ordinal")
    with pytest.raises(ValueError, match="interval for an observation"):
        model.interval(TABLE, kind="observation")
    with pytest.raises(ValueError, match="only for least squares"):
        model.update(TABLE)


@pytest.mark.parametrize("family", ["ordinal", "multinomial"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_the_classifier_sorts_the_classes_of_its_family(family, class_count):
    table = TABLE[TABLE.y.cat.codes < class_count]
    X, y = table[["a", "b"]], table.y.cat.remove_unused_categories()
    classifier = BasisClassifier(fp.Linear(), family=family, penalty=0).fit(X, y)
    model = fp.fit(fp.Linear(), X, y, family=family, penalty=0)
    assert classifier.classes_.tolist() == sorted(GRADES[:class_count])
    probabilities = pd.DataFrame(model.predict(X), columns=model.classes)[classifier.classes_]
    assert_close(classifier.predict_proba(X), probabilities, 1e-9)
    assert_close(classifier.predict_log_proba(X), np.log(probabilities), 1e-9)
    assert classifier.predict(X).tolist() == probabilities.idxmax(axis=1).tolist()
    if family == "multinomial" or class_count == 2:
        scores = X.to_numpy() @ classifier.coef_.T + classifier.intercept_
        assert_close(scores.squeeze(), classifier.decision_function(X), 1e-9)


def test_the_classifier_refuses_a_family_of_numbers():
    with pytest.raises(ValueError, match='family must be None, "multinomial", "ordinal"'):
        BasisClassifier(family="poisson").fit(TABLE[["a"]], TABLE.y)
