"""The default grid of a path, its limits and weights, and the lasso's convergence where the loss is not convex."""

import tracemalloc

import numpy as np
import pytest
from cases import assert_close

import fastphi as fp
from fastphi.engine.design_matrix import GramResult
from fastphi.selection import gram_path

SCALES = np.array([2e4, 12, 1, 0.06])


def draw_targets(family, eta, rng):
    samplers = {
        "bernoulli": lambda: 1.0 * (rng.logistic(size=len(eta)) < eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gamma": lambda: rng.gamma(4, np.exp(eta) / 4),
        "negative_binomial": lambda: rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
        "student_t": lambda: eta + 0.5 * rng.standard_t(2, len(eta)),
        "multinomial": lambda: np.argmax(np.outer(eta, [1, -1, 0]) + rng.gumbel(size=(len(eta), 3)), 1),
    }
    return samplers.get(family.name, lambda: rng.normal(eta, 0.5))()


def compute_rmse(model, X, expected):
    return np.sqrt(np.mean((model.predict(X) - expected) ** 2))


def compute_kkt_violation(model, X, y, intercept=True):
    """The largest violation of the lasso's optimality conditions, relative to the strength."""
    coef = np.append(model.coef, model.scale.coef if hasattr(model, "scale") else [])
    gradient = fp.reference.Objective(model.basis, X, y, family=model.family, intercept=intercept).gradient(coef)
    strengths = np.full(len(coef), model.penalty.strength)
    strengths[: int(intercept)] = 0
    strengths[model.coef.size :][:1] = 0  # the intercept of the scale
    violations = np.where(coef == 0, np.abs(gradient) - strengths, np.abs(gradient + strengths * np.sign(coef)))
    return violations.max() / model.penalty.strength


@pytest.mark.parametrize(("degree", "x_max"), [(5, 100), (5, 0.01), (7, 1000)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_polynomial_path_is_as_accurate_as_least_squares(degree, x_max, l1_ratio):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, x_max, 1000)
    expected = np.sin(5 * x / x_max)
    y = rng.normal(expected, 0.1)
    path = fp.path(fp.Polynomial(degree), x, y, l1_ratio=l1_ratio)
    assert compute_rmse(path.best, x, expected) < 1.2 * compute_rmse(fp.fit(fp.Polynomial(degree), x, y), x, expected)
    assert len(path.strengths) == 50
    assert_close(np.diff(np.log(path.strengths)), np.full(49, np.log(path.strengths[1] / path.strengths[0])), 1e-9)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (fp.Normal(), {}),
        (fp.Normal(), {"l1_ratio": 0}),
        (fp.Normal(), {"by_term": True, "intercept": False}),
        (fp.Bernoulli(), {}),
        (fp.Poisson(), {"l1_ratio": 0.5, "by_term": True}),
        (fp.Gamma(), {"l1_ratio": 0}),
        (fp.NegativeBinomial(), {}),
        (fp.StudentT(2), {}),
        (fp.Quantile(0.5), {}),
        (fp.Multinomial(), {}),
        (fp.Normal(scale=fp.Linear(on=2)), {"intercept": False}),
    ],
    ids=str,
)
def test_default_grid_reaches_columns_of_every_scale(family, options):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(800, 4)) * SCALES
    eta = X @ (0.5 / SCALES)
    y = draw_targets(family, eta, rng)
    path = fp.path(fp.Linear(), X, y, family=family, strengths=10, folds=2, **options)
    unpenalised = fp.fit(fp.Linear(), X, y, family=family, penalty=0, intercept=options.get("intercept", True))
    deviations = path.best.linear_predictor(X) - unpenalised.linear_predictor(X)
    assert np.sqrt(np.mean(deviations**2)) < 0.1  # one omitted column gives 0.5


@pytest.mark.parametrize("family", [fp.Normal(), fp.Poisson()], ids=repr)
def test_default_grid_reaches_a_small_column_outside_the_working_set(family):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(600, 320))
    y = draw_targets(family, 0.5 * X[:, 0] + 0.5 * X[:, 1], rng)
    X[:, 0] *= 1e6
    X[:, 1] = 1e-2 * X[:, 1] + 10  # its mean is 1,000 standard deviations
    X[:, 2:] *= 1e-6
    path = fp.path(fp.Linear(), X, y, family=family, strengths=10, folds=None)
    assert path.coefs[-1, 1:3] == pytest.approx([0.5e-6, 50], rel=0.15)


def test_wide_poisson_path_recovers_large_coefficients():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 600))
    y = rng.poisson(np.exp(X[:, :3] @ [4, 2.5, -2]))
    path = fp.path(fp.Linear(), X, y, family="poisson", strengths=25, folds=3)
    assert path.best.coef[1:4] == pytest.approx([4, 2.5, -2], rel=0.15)
    assert path.coefs[-1, 1:4] == pytest.approx([4, 2.5, -2], rel=0.15)


@pytest.mark.parametrize("family", [fp.Normal(), fp.Bernoulli()], ids=repr)
@pytest.mark.parametrize("shape", [(2000, 20), (80, 200)])
def test_default_grid_of_standardised_columns_spans_three_decades(family, shape):
    rng = np.random.default_rng(3)
    X = rng.normal(size=shape)
    y = draw_targets(family, X[:, 0] - X[:, 1], rng)
    path = fp.path(fp.Linear(), X, y, family=family, strengths=8, folds=None)
    assert_close(path.strengths, np.abs((y - y.mean()) @ X).max() * np.geomspace(1, 1e-3, 8), 1e-6)


def test_default_grid_ends_on_data_without_noise():
    X = np.random.default_rng(4).normal(size=(100, 3))
    path = fp.path(fp.Linear(), X, X @ [1, 0, -2])
    assert_close(path.best.coef, [0, 1, 0, -2], 1e-6)
    assert path.strengths[-1] > 1e-10 * path.strengths[0]


@pytest.mark.filterwarnings("error")
def test_constant_output_does_not_extend_the_grid():
    x = np.arange(30.0)
    path = fp.path(fp.Linear(), x, np.ones(30), strengths=4)
    assert_close(path.strengths, [1, 0.1, 0.01, 0.001], 1e-12)


def test_explicit_strengths_are_not_extended():
    rng = np.random.default_rng(5)
    X = rng.normal(size=(200, 4)) * SCALES
    y = rng.normal(X @ (1 / SCALES))
    path = fp.path(fp.Linear(), X, y, strengths=[1e3, 1e5])
    assert path.strengths.tolist() == [1e3, 1e5]
    assert_close(path.best.coef, fp.fit(fp.Linear(), X, y, penalty=fp.Lasso(1e3)).coef, 1e-6)


def test_leave_one_out_losses_take_far_fewer_than_quadratically_many_additions(monkeypatch):
    rng = np.random.default_rng(6)
    X = np.column_stack([np.ones(1000), rng.normal(size=(1000, 2))])
    y = rng.normal(X[:, 1])
    additions = []
    merge = GramResult.merge
    monkeypatch.setattr(GramResult, "merge", lambda first, second: additions.append(1) or merge(first, second))
    path = fp.path(fp.Linear(), X[:, 1:], y, strengths=[0], folds=np.arange(1000))
    hat_matrix = X @ np.linalg.pinv(X)
    assert_close(path.losses[:, 0], ((y - hat_matrix @ y) / (1 - hat_matrix.diagonal())) ** 2 / 2, 1e-9)
    assert 1000 < len(additions) < 12 * 1000


def test_random_folds_are_balanced(monkeypatch):
    fold_sizes = []
    accumulate_fold_grams = gram_path._accumulate_fold_grams

    def record_fold_sizes(plan, coefs, folds, chunk):
        fold_sizes.extend(np.bincount(folds(chunk)))
        return accumulate_fold_grams(plan, coefs, folds, chunk)

    monkeypatch.setattr(gram_path, "_accumulate_fold_grams", record_fold_sizes)
    fp.path(fp.Linear(), np.arange(2500.0), np.arange(2500.0) % 7, strengths=[1], folds=1000)
    assert np.bincount(fold_sizes).tolist() == [0, 0, 500, 500]


def test_huge_strength_count_is_refused_before_allocation():
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="strengths must be a count of at most 10,000, not 1,000,000,000"):
            fp.path(fp.Linear(), [0, 1, 2], [0, 1, 2], strengths=10**9, folds=None)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("argument", ["y", "folds"])
def test_million_distinct_labels_are_refused_before_conversion(argument):
    x = np.random.default_rng(0).normal(size=10**6)
    arguments = {"y": x > 0, "folds": 2, argument: x}
    with pytest.raises(ValueError, match=f"{argument} has 1,000,000 distinct values"):
        fp.path(fp.Linear(), x, family="multinomial", **arguments)


@pytest.mark.parametrize("family", [fp.Normal(), fp.Poisson(), fp.NegativeBinomial(), fp.StudentT()], ids=repr)
@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_frequency_weights_equal_repeated_rows(family, l1_ratio):
    rng = np.random.default_rng(7)
    X, counts, folds = rng.normal(size=(150, 3)), rng.integers(1, 5, 150), np.arange(150) % 3
    y, repeated = draw_targets(family, 1 + 0.5 * X[:, 0], rng), np.arange(150).repeat(counts)
    options = {"family": family, "l1_ratio": l1_ratio, "strengths": 4}
    expected = fp.path(fp.Linear(), X[repeated], y[repeated], folds=folds[repeated], **options)
    path = fp.path(fp.Linear(), X, y, sample_weight=counts, weight_type="frequency", folds=folds, **options)
    for name in ("strengths", "coefs", "losses"):
        assert_close(getattr(path, name), getattr(expected, name), 1e-4)
    assert path.best.log_likelihood == pytest.approx(expected.best.log_likelihood, rel=1e-5)
    if not l1_ratio:
        assert_close(path.best.stderr, expected.best.stderr, 1e-4)


@pytest.mark.parametrize("weight_type", ["precision", "frequency"])
@pytest.mark.parametrize("family", [fp.Normal(), fp.Gamma(), fp.StudentT()], ids=repr)
def test_folds_and_best_of_a_chunked_source_keep_the_weight_type(family, weight_type):
    rng = np.random.default_rng(8)
    x, weight, folds = rng.normal(size=120), rng.integers(1, 9, 120), np.arange(120) % 2
    y = draw_targets(family, 0.5 * x, rng)
    options = {"family": family, "weight_type": weight_type}

    def read_chunks():
        return ((x[start : start + 50], y[start : start + 50]) for start in range(0, 120, 50))

    def fit_rows(rows):
        return fp.fit(fp.Linear(), x[rows], y[rows], penalty=2.0, sample_weight=weight[rows], **options)

    path = fp.path(fp.Linear(), read_chunks, l1_ratio=0, strengths=[2], folds=folds, sample_weight=weight, **options)
    assert_close(path.best.stderr, fit_rows(folds >= 0).stderr, 1e-5)
    model, is_held_out = fit_rows(folds == 0), folds == 1
    x_test, y_test, weight_test = x[is_held_out], y[is_held_out], weight[is_held_out]
    objective = fp.Objective(fp.Linear(), x_test, y_test, family=model.family, sample_weight=weight_test)
    assert path.losses[1, 0] == pytest.approx(objective.value(model.coef), rel=1e-5)


@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_scale_of_precision_weights_only_scales_the_strengths(l1_ratio):
    rng = np.random.default_rng(9)
    X, weight = rng.normal(size=(200, 4)) * SCALES, rng.integers(1, 9, 200)
    y = rng.normal(X @ (1 / SCALES))
    expected = fp.path(fp.Linear(), X, y, l1_ratio=l1_ratio, sample_weight=weight)
    path = fp.path(fp.Linear(), X, y, l1_ratio=l1_ratio, sample_weight=1e-6 * weight)
    assert path.strengths == pytest.approx(1e-6 * expected.strengths, rel=1e-9)
    assert_close(path.coefs, expected.coefs, 1e-6)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(("mean", "unit"), [(0, 1), (5, 1), (0, 1e-3)])
@pytest.mark.parametrize("strength", [1, 5])
def test_lasso_with_a_scale_model_meets_the_kkt_conditions(intercept, mean, unit, strength):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = unit * rng.normal(mean + 2 * X[:, 0] - X[:, 1], np.exp(0.4 * X[:, 2]))
    family = fp.Normal(scale=fp.Linear())
    model = fp.fit(fp.Linear(), X, y, family=family, penalty=fp.Lasso(strength), intercept=intercept)
    assert model.converged and model.coef[int(intercept) :].any()
    assert compute_kkt_violation(model, X, y, intercept) < 1e-6


def test_lasso_with_a_scale_model_recovers_from_a_poor_start():
    """Without an intercept the mean 100 is noise, so σ is 100 and the first Fisher step in log σ overshoots."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = rng.normal(100 + X[:, 0])
    model = fp.fit(fp.Linear(), X, y, family=fp.Normal(scale=fp.Linear()), penalty=fp.Lasso(10), intercept=False)
    assert model.converged and compute_kkt_violation(model, X, y, intercept=False) < 1e-6
    assert np.exp(model.scale.coef[0]) == pytest.approx(np.sqrt(np.mean(y**2)))


def test_lasso_fits_the_intercept_of_a_mean_in_large_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    y = 1e9 * rng.normal(0, np.exp(X[:, 0]))
    model = fp.fit(fp.Linear(), X, y, family=fp.Normal(scale=fp.Linear()), penalty=fp.Lasso(1))
    assert model.coef[0] == pytest.approx(np.average(y, weights=model.scale.predict(X) ** -2.0), rel=1e-5)


@pytest.mark.parametrize("family", [fp.StudentT(2), fp.StudentT(2, 0.1), fp.StudentT(1, 0.1)], ids=repr)
@pytest.mark.parametrize("shape", [(300, 4), (100, 30)])
@pytest.mark.parametrize("strength", [0.1, 10])
def test_lasso_with_heavy_tails_meets_the_kkt_conditions(family, shape, strength):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = 2 * X[:, 0] - X[:, 1] + rng.standard_t(2, len(X))
    model = fp.fit(fp.Linear(), X, y, family=family, penalty=fp.Lasso(strength))
    assert model.converged and compute_kkt_violation(model, X, y) < 1e-6
