"""Time the kernels and the reference. These run only with `pytest --benchmark-only`, and assert no times."""

import pytest
from cases import CASES, assert_close, generate_coef, generate_data

import fastphi as fp

pytestmark = [
    pytest.mark.benchmark(max_time=0.2, warmup=False),
    pytest.mark.parametrize("module", [fp, fp.reference], ids=["kernel", "reference"]),
    pytest.mark.parametrize("case", CASES),
]


def test_design_matrix(benchmark, case, module):
    X, _ = generate_data(100_000)
    basis = CASES[case].bind(X)
    benchmark.group = f"design matrix, {case}"
    assert_close(benchmark(module.design_matrix, basis, X), fp.reference.design_matrix(basis, X), 1e-12)


def test_set_up_and_gradient(benchmark, case, module):
    X, y = generate_data(100_000, "bernoulli")
    reference = fp.reference.Objective(CASES[case], X, y, family="bernoulli")
    benchmark.group = f"gradient, {case}"
    coef = generate_coef(reference)
    gradient = benchmark(lambda: module.Objective(reference.basis, X, y, family="bernoulli").gradient(coef))
    assert_close(gradient, reference.gradient(coef), 1e-11)
