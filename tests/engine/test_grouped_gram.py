"""The passes that sum the coupling block in place, and the selection of their layouts, against plain NumPy."""

import functools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from cases import assert_close
from scipy import linalg, special

import fastphi as fp
from fastphi.engine.design_matrix import SQUARED_LOSS, DesignMatrix, Loss, merge_results
from fastphi.engine.grouping import choose_category_count
from fastphi.engine.layout import DesignLayout
from fastphi.engine.stacked_layout import INTERCEPT_LAYOUT, StackedLayout
from fastphi.engine.terms import build_terms
from fastphi.linalg.stacking import extract_hessian
from fastphi.objective.quadratic_model import get_hessian_structure
from fastphi.sources.chunk import Chunk
from fastphi.sources.values import from_codes

ROW_COUNT = 700
LEVEL_COUNTS = {2: 90, 3: 60, 4: 50, 5: 3}  # by column
USERS, ITEMS, DAYS, SMALL = (fp.Categorical(on=key, levels=range(count)) for key, count in LEVEL_COUNTS.items())
SLOPE = fp.Linear(on=1)
CURVE = fp.BSpline(5, on=0)
# The basis, whether it has an intercept, and its `category_count`.
MODELS = {
    "three categories": (USERS + CURVE + ITEMS + SLOPE + DAYS + SMALL, True, 3),
    "slopes and curves": (USERS + USERS * SLOPE + ITEMS * CURVE + ITEMS + CURVE * SMALL + DAYS, True, 2),
    "only slopes": (USERS * SLOPE + ITEMS * SLOPE, True, 2),
    "no other terms": (USERS + ITEMS, False, 2),
    "custom": (USERS + ITEMS + fp.Custom(lambda x: np.column_stack([np.sin(x), x**2]), on=0), True, 2),
    "one category": (USERS + USERS * CURVE + SLOPE + CURVE + ITEMS, True, 1),
}


@pytest.fixture(autouse=True)
def sum_every_coupling_in_place(monkeypatch):
    monkeypatch.setattr("fastphi.engine.layout.MAX_ACCUMULATED_COUPLING", 0)


def make_chunk(row_count=ROW_COUNT, level_counts=LEVEL_COUNTS):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.random((row_count, 2)), *(rng.integers(n, size=row_count) for n in level_counts.values())])
    labels = {key: from_codes(X[:, key].astype(np.int32), list(range(n)), "X") for key, n in level_counts.items()}
    targets = list(rng.poisson(2.0, (2, row_count)).astype(float))
    sample_weight, offset = rng.uniform(0.5, 2, row_count), rng.normal(0, 0.3, row_count)
    return X, Chunk(row_count, {0: X[:, 0], 1: X[:, 1]}, labels, targets, sample_weight, offset)


def make_layout(X, basis, intercept, category_count):
    """Return the layout, and the reference design matrix in its order."""
    basis = basis.bind(X)
    layout = DesignLayout.from_basis(basis, intercept, category_count=category_count)
    assert len(layout.category_indices) == category_count
    return layout, fp.reference.design_matrix(basis, X, intercept=intercept)[:, layout.positions]


def expand_in_chunks(design, loss, coefs, chunk, chunk_row_count):
    parts = [DesignMatrix(design, part).expand_loss_partially(loss, coefs) for part in chunk.split(chunk_row_count)]
    return functools.reduce(merge_results, parts).assemble()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("chunk_row_count", [ROW_COUNT, 20])
def test_a_compiled_loss(model, chunk_row_count):
    X, chunk = make_chunk()
    layout, features = make_layout(X, *MODELS[model])
    coef = np.random.default_rng(1).normal(0, 0.1, layout.feature_count)
    result = expand_in_chunks(layout, fp.Poisson().get_loss(), coef[None], chunk, chunk_row_count)

    mean = np.exp(features @ coef + chunk.offset)
    residuals = mean - chunk.targets[0]
    row_hessians = chunk.sample_weight * mean
    assert layout.sums_in_place and result.hessian.is_direct == (model == "one category")
    assert_close(result.hessian.to_dense(), features.T @ (row_hessians[:, None] * features), 1e-12)
    assert_close(result.gradients[0], (chunk.sample_weight * residuals) @ features, 1e-12)
    assert result.pearson_chi2[0] == pytest.approx(chunk.sample_weight @ (residuals**2 / mean))
    assert result.min_row_hessian == pytest.approx(row_hessians.min())
    assert result.loss == pytest.approx(DesignMatrix(layout, chunk).evaluate_loss(fp.Poisson().get_loss(), coef)[0])


@pytest.mark.parametrize("model", MODELS)
def test_signed_weights_and_several_outputs(model):
    X, chunk = make_chunk()
    layout, features = make_layout(X, *MODELS[model])
    matrix = DesignMatrix(layout, replace(chunk, is_reused=True))
    assert_close(matrix.compute_gram(chunk.offset).to_dense(), features.T @ (chunk.offset[:, None] * features), 1e-12)

    coefs = np.random.default_rng(1).normal(size=(2, layout.feature_count))
    result = matrix.expand_loss(SQUARED_LOSS, coefs)
    residuals = coefs @ features.T + chunk.offset - chunk.targets
    assert_close(result.gradients, (chunk.sample_weight * residuals) @ features, 1e-12)
    assert_close(result.pearson_chi2, residuals**2 @ chunk.sample_weight, 1e-12)
    assert_close(result.hessian.to_dense(), matrix.compute_gram().to_dense(), 1e-12)


def assemble_hessian(row_hessians, features):
    """Return the stacked Hessian for `row_hessians` of shape (K, K, n), and each predictor's design matrix."""
    return np.block(
        [
            [first.T @ (weights[:, None] * second) for weights, second in zip(rows, features, strict=True)]
            for rows, first in zip(row_hessians, features, strict=True)
        ]
    )


@pytest.mark.parametrize("model", ["slopes and curves", "no other terms"])
@pytest.mark.parametrize("contrasts", [linalg.helmert(3).T, np.eye(3)], ids=["contrasts", "singular"])
def test_classes_that_share_crossed_categories(model, contrasts):
    X, chunk = make_chunk()
    layout, features = make_layout(X, *MODELS[model])
    stack = StackedLayout([layout] * contrasts.shape[1], contrasts)
    probabilities = special.softmax(np.random.default_rng(1).normal(0, 3, (3, ROW_COUNT)), 0)
    class_hessians = probabilities * (np.eye(3)[:, :, None] - probabilities[:, None])
    hessian = DesignMatrix(stack, chunk).compute_gram(class_hessians[np.tril_indices(3)])

    row_hessians = np.einsum("ja,jki,kb->abi", contrasts, class_hessians, contrasts)
    assert not hessian.is_direct
    assert_close(hessian.to_dense(), assemble_hessian(row_hessians, [features] * len(stack.layouts)), 1e-12)
    extracted = extract_hessian(hessian, stack.coef_slices, contrasts[2], get_hessian_structure(layout))
    weights = np.einsum("a,abi,b->i", contrasts[2], row_hessians, contrasts[2])
    assert_close(extracted.to_dense(), features.T @ (weights[:, None] * features), 1e-12)


@pytest.mark.parametrize("chunk_row_count", [ROW_COUNT, 20])
def test_predictors_with_their_own_categories_and_a_constant(chunk_row_count):
    X, chunk = make_chunk()
    first, first_features = make_layout(X, *MODELS["slopes and curves"])
    second, second_features = make_layout(X, DAYS + SLOPE, True, 1)
    stack = StackedLayout([first, second, INTERCEPT_LAYOUT])
    pattern = np.array([[2.0, 0.0, 0.5], [0.0, 3.0, -0.5], [0.5, -0.5, 1.0]])[:, :, None]
    loss = Loss(None, function=lambda y, eta, _: (y, eta, (pattern * (1 + y))[np.tril_indices(3)]))
    hessian = expand_in_chunks(stack, loss, np.zeros((1, stack.size)), chunk, chunk_row_count).hessian

    row_hessians = pattern * (1 + chunk.targets[0]) * chunk.sample_weight
    expected = assemble_hessian(row_hessians, [first_features, second_features, np.ones((ROW_COUNT, 1))])
    assert len(hessian.structure.crossed_indices) == 2
    assert_close(hessian.to_dense(), expected, 1e-12)
    for layout, block, contrast in zip([first, second], stack.coef_slices, np.eye(3), strict=False):
        extracted = extract_hessian(hessian, stack.coef_slices, contrast, get_hessian_structure(layout))
        assert_close(extracted.to_dense(), expected[block, block], 1e-12)


def make_categories(*level_counts):
    categories = [fp.Categorical(on=2 + index, levels=range(count)) for index, count in enumerate(level_counts)]
    return sum(categories[1:], categories[0])


@pytest.mark.parametrize("category_count", [1, 2])
def test_a_small_chunk_has_no_row_of_the_coupling_block_for_absent_levels(category_count):
    X, chunk = make_chunk(100, {2: 50_000, 3: 50})
    basis = (make_categories(50_000, 50) + fp.BSpline(200, on=0)).bind(X)
    layout = DesignLayout.from_basis(basis, True, category_count=category_count)
    expand = functools.partial(DesignMatrix(layout, chunk).expand_loss_partially, SQUARED_LOSS)
    coefs = np.zeros((1, layout.feature_count))
    expand(coefs)  # compiles
    tracemalloc.start()
    expand(coefs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * layout.grouped_count * layout.ungrouped_count / 10


@pytest.mark.parametrize(
    ("basis", "copy_count", "expected"),
    [
        (make_categories(100_000, 20_000, 500, 14) + SLOPE, 1, 3),
        (make_categories(100_000, 14, 30, 49) + CURVE, 1, None),
        (make_categories(2972, 1128), 1, 2),
        (make_categories(1000, 100), 1, None),
        (make_categories(1000, 100), 5, 2),
        (make_categories(*[300] * 3), 1, None),
        (make_categories(*[400] * 30), 1, 30),
        (make_categories(20_000, 60) + fp.BSpline(1000, on=0), 1, None),
        (make_categories(1000) + make_categories(1000) * fp.BSpline(80, on=0), 1, 1),
    ],
    ids=lambda value: None if isinstance(value, int | None) else str(value.count_features(0)),
)
def test_categories_are_crossed_once_the_direct_form_is_expensive(basis, copy_count, expected):
    X = np.zeros((50, 32))
    X[:, :2] = np.random.default_rng(0).random((50, 2))
    assert choose_category_count(build_terms(basis.bind(X), True, False), copy_count) == expected


def test_many_rows_and_dense_features_favour_the_direct_form():
    basis = make_categories(3000, 400) + fp.BSpline(300, on=0)
    terms = build_terms(basis.bind(make_chunk()[0][:, :4]), True, False)
    assert choose_category_count(terms, row_count=10_000) == 2
    assert choose_category_count(terms, row_count=1_000_000) is None
