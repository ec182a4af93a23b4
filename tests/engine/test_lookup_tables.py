"""The tabulated path gives the results of the formulas, on easy and hard distributions of x."""

import numpy as np
import pytest
from cases import FAMILIES, assert_close, compute_waves, generate_coef, generate_targets
from hypothesis import given, settings
from hypothesis import strategies as st

import fastphi as fp
from fastphi.engine import gram, lookup_tables
from fastphi.engine.interpolation import interpolate_basis
from fastphi.engine.matvec import get_prepared

ROW_COUNT = 150_000
DISTRIBUTIONS = {
    "uniform": lambda rng: rng.uniform(-3, 3, ROW_COUNT),
    "sorted": lambda rng: np.linspace(-3, 3, ROW_COUNT),
    "heavy_tailed": lambda rng: rng.standard_cauchy(ROW_COUNT),
    "skewed": lambda rng: rng.lognormal(size=ROW_COUNT),
    "outliers": lambda rng: np.append(rng.normal(size=ROW_COUNT - 3), [1e9, -1e7, 1e15]),
    "far_from_zero": lambda rng: 1.7e9 + rng.uniform(0, 100, ROW_COUNT),
    "integer": lambda rng: rng.integers(0, 30, ROW_COUNT).astype(np.float32),
}


def count_tabulated_terms(objective):
    data_objective = objective._objective
    tables = get_prepared(data_objective.layout, data_objective.source.chunk).tables
    return 0 if tables is None else len(tables.tables)


def check_against_reference(basis, x, family="normal"):
    y = generate_targets(family, np.sin(x.astype(float)))
    actual, expected = (module.Objective(basis, x, y, family=family) for module in (fp, fp.reference))
    coef = generate_coef(actual)
    vector = generate_coef(actual, 3)
    assert actual.value(coef) == pytest.approx(expected.value(coef), rel=1e-11)
    assert_close(actual.gradient(coef), expected.gradient(coef), 1e-11)
    assert_close(actual.hessian_product(coef, vector), expected.hessian_product(coef, vector), 1e-11)
    assert_close(actual.hessian(coef), expected.hessian(coef), 1e-11)
    (expected_eta,) = expected._multiply("w", coef)  # with the Φ that it has already built
    assert_close(fp.operator(actual.basis, x) @ coef, expected_eta, 1e-11)
    return actual


@pytest.mark.parametrize(
    "basis",
    [fp.Gaussian(40), fp.Sigmoid(40), fp.Tanh(64), fp.BSpline(30), fp.Fourier(24, 6), fp.Custom(compute_waves)],
    ids=repr,
)
def test_smooth_bases_are_tabulated(basis):
    assert (
        count_tabulated_terms(
            check_against_reference(basis, np.random.default_rng(0).uniform(-3, 3, 400_000), "bernoulli")
        )
        == 1
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from([fp.Gaussian, fp.Sigmoid, fp.Tanh]),
    st.sampled_from(list(DISTRIBUTIONS)),
    st.integers(8, 50),
    st.sampled_from([1e-6, 0.02, 0.1, 1, 30]),
    st.sampled_from(FAMILIES),
    st.integers(0, 99),
)
def test_any_centres_widths_and_data(basis_type, distribution, size, width, family, seed):
    rng = np.random.default_rng(seed)
    x = DISTRIBUTIONS[distribution](rng)
    check_against_reference(basis_type(rng.choice(x, size) + width * rng.normal(size=size), width), x, family)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("basis", [fp.Gaussian(30), fp.BSpline(25), fp.Fourier(14, 7.0)], ids=repr)
def test_default_bases_on_hard_data(basis, distribution):
    check_against_reference(basis, DISTRIBUTIONS[distribution](np.random.default_rng(1)))


def test_outliers_do_not_prevent_a_table():
    x = DISTRIBUTIONS["heavy_tailed"](np.random.default_rng(0))
    assert count_tabulated_terms(check_against_reference(fp.Gaussian(np.linspace(-5, 5, 40)), x)) == 1


@pytest.mark.parametrize(
    "nonsmooth_function",
    [
        np.abs,
        np.floor,
        lambda x: 1.0 * (x == 0.123),
        lambda x: np.exp(-(((x - 0.123) / 1e-6) ** 2)),
        lambda x: np.sin(1e5 * x),
    ],
)
def test_nonsmooth_custom_functions_are_accurate(nonsmooth_function):
    x = np.append(np.random.default_rng(0).uniform(-3, 3, ROW_COUNT), 0.123)
    check_against_reference(fp.Custom(lambda x: np.column_stack([compute_waves(x), nonsmooth_function(x)])), x)


def test_cancelling_coefficients_bypass_the_table():
    x = np.random.default_rng(0).uniform(0, 1, 2 * ROW_COUNT)
    basis = fp.Gaussian(30, width=0.2).bind(x)
    phi = fp.reference.design_matrix(basis, x)
    coef = np.linalg.lstsq(phi[:3000], np.sign(x[:3000] - 0.5), rcond=1e-9)[0]
    assert np.abs(fp.operator(basis, x) @ coef - phi @ coef).max() < 4e-16 * (np.abs(phi) @ np.abs(coef)).max()


def test_a_huge_coefficient_away_from_the_rows_keeps_them_accurate():
    x = np.random.default_rng(0).random(300_000)
    x[0] = 6
    basis = fp.Gaussian(20).bind(x)
    coef = np.ones(21)
    coef[12] = 1e10
    assert_close(fp.operator(basis, x) @ coef, fp.reference.design_matrix(basis, x) @ coef, 1e-11)


@pytest.mark.parametrize(
    "basis_type", [fp.Gaussian, fp.Sigmoid, fp.Tanh, fp.Chebyshev, fp.Legendre, lambda k: fp.Fourier(k, 1.3)]
)
def test_the_proposed_cell_width_meets_the_tolerance(basis_type):
    for size in range(5, 30):
        atom = basis_type(size).bind([0.0, 1.0])
        tabulation = atom.get_tabulation((0, 1))
        grid = lookup_tables._build_grid(tabulation, (0, 1), lookup_tables._round_cell_width(tabulation.cell_width))
        assert interpolate_basis(atom, False, None, grid) is not None, size


def test_gram_from_moments_gives_pearsons_dispersion(monkeypatch):
    results = []
    expand = gram._expand_from_moments
    monkeypatch.setattr(gram, "_expand_from_moments", lambda *args: results.append(expand(*args)) or results[-1])
    rng = np.random.default_rng(0)
    x = rng.random(90_000)
    counts = rng.poisson(0.1 * np.exp(np.sin(5 * x)) * rng.gamma(0.1, 10, len(x)))
    model = fp.fit(fp.Gaussian(30), x, counts, family="poisson", penalty=100.0)
    assert results[-1] is not None
    means = model.predict(x)
    expected = np.sum((counts - means) ** 2 / means) / (len(x) - model.edf)
    assert f"they vary {expected:.3g} times" in model.summary()
