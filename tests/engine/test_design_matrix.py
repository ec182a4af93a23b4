"""Each pass of `DesignMatrix` against plain NumPy, for one predictor and for several."""

import math
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from cases import CASES, assert_close, generate_inputs
from scipy import linalg, special

import fastphi as fp
from fastphi.engine import gram, gram_accumulator, matvec, staged
from fastphi.engine.design_matrix import SQUARED_LOSS, DesignMatrix, Loss, build_task
from fastphi.engine.layout import DesignLayout
from fastphi.engine.sgd import SgdState
from fastphi.engine.stacked_layout import StackedLayout
from fastphi.engine.terms import INTERCEPT
from fastphi.kernels.gram_products import USE_OUTER, USE_STRIPS
from fastphi.kernels.losses import get_gradient_slot, get_hessian_slot
from fastphi.kernels.runtime.compiler import routine
from fastphi.kernels.runtime.records import (
    AUXILIARY,
    ETA,
    LOSS_FUNCTION,
    TARGET,
    WEIGHT,
    get_arguments,
    get_loss_parameters,
)
from fastphi.sources.chunk import Chunk
from fastphi.sources.values import from_codes

LEVEL_COUNT = 600  # enough for the category to be grouped
SPLINES = fp.BSpline(7, on=[0, 1]) + fp.Linear(on=2)
GROUPED = fp.BSpline(6, on=0) + fp.Categorical(on=5) + fp.Categorical(on=5) * fp.Linear(on=1)
INTERCEPT_LAYOUT = DesignLayout([INTERCEPT])


@routine(LOSS_FUNCTION)
def compute_coupled_loss(job, tile, row_count):
    """ℓ = Σ ηⱼ²/2 + c·y·Σ ηⱼ·ηₖ (k < j) + auxiliary·Σ ηⱼ. Its off-diagonal Hessian entries have both signs."""
    arguments = get_arguments(job)[0]
    count = arguments.predictor_count
    total = 0.0
    for i in range(row_count):
        weight = tile[WEIGHT, i]
        coupling = get_loss_parameters(job)[0] * tile[TARGET, i]
        eta_sum = tile[ETA : ETA + count, i].sum()
        for j in range(count):
            eta = tile[ETA + j, i]
            total += weight * eta * (0.5 * eta + 0.5 * coupling * (eta_sum - eta) + tile[AUXILIARY, i])
            tile[get_gradient_slot(count, j), i] = weight * (eta + coupling * (eta_sum - eta) + tile[AUXILIARY, i])
            if arguments.with_hessian:
                tile[get_hessian_slot(count, j, j), i] = weight
                for k in range(j if coupling else 0):  # entries that are never written stay 0
                    tile[get_hessian_slot(count, j, k), i] = weight * coupling
    return total


def evaluate_coupled_loss(y, eta, coupling, auxiliary):
    """Return each row's value (n,), gradient (K, n) and Hessian (K, K, n)."""
    identity = np.eye(len(eta))[:, :, None]
    hessian = identity + (1 - identity) * coupling * y
    product = np.einsum("jki,ki->ji", hessian, eta)
    return (eta * (product / 2 + auxiliary)).sum(0), product + auxiliary, hessian


def evaluate_softmax_loss(y, eta):
    probabilities = special.softmax(eta, 0)
    indicators = np.arange(len(eta))[:, None] == y
    hessian = probabilities * (np.eye(len(eta))[:, :, None] - probabilities[:, None])
    return -np.log(probabilities[indicators.argmax(0), np.arange(len(y))]), probabilities - indicators, hessian


def evaluate_packed_softmax_loss(y, eta, use_expected_hessian):
    values, gradient, hessian = evaluate_softmax_loss(y, eta)
    return values, gradient, hessian[np.tril_indices(len(eta))]


def get_first_column(chunk):
    return chunk.numeric_columns[0]


def make_chunk(row_count):
    """Return X, and a chunk of it with a target, weights and an offset. Column 5 is a large category."""
    rng = np.random.default_rng(row_count)
    X = np.column_stack([generate_inputs(row_count), np.arange(row_count) % LEVEL_COUNT])
    labels = {
        key: from_codes(X[:, key].astype(np.int32), list(range(int(X[:, key].max()) + 1)), "X") for key in (3, 4, 5)
    }
    chunk = Chunk(row_count, {key: X[:, key] for key in range(3)}, labels, [rng.normal(size=row_count)])
    return X, replace(chunk, sample_weight=rng.uniform(0.5, 2, row_count), offset=rng.normal(0, 0.3, row_count))


def make_layout(basis, X, intercept=True):
    """Return the layout, and the reference design matrix in its order."""
    basis = basis.bind(X)
    layout = DesignLayout.from_basis(basis, intercept)
    return layout, fp.reference.design_matrix(basis, X, intercept=intercept)[:, layout.positions]


@pytest.fixture
def launches(monkeypatch):
    """Count the launches of each worker."""
    counts = Counter()
    run_worker = matvec.run_worker

    def run_and_count(config, *arguments):
        counts[config.worker.function.__name__] += 1
        return run_worker(config, *arguments)

    for module in (gram, matvec, staged):
        monkeypatch.setattr(module, "run_worker", run_and_count)
    return counts


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("row_count", "intercept"), [(13, True), (1030, False), (5003, True)])
def test_products_of_one_layout(case, row_count, intercept, launches):
    X, chunk = make_chunk(row_count)
    layout, features = make_layout(CASES[case], X, intercept)
    matrix = DesignMatrix(layout, chunk)
    rng = np.random.default_rng(0)
    coefs = rng.normal(size=(6, layout.feature_count))
    values = rng.normal(size=(3, row_count))
    assert_close(matrix.materialize(), features, 1e-12)
    assert_close(matrix.materialize(sparse=True).toarray(), features, 1e-12)
    for coef in (coefs[0], coefs[:3], coefs):
        assert_close(matrix.matvec(coef), coef @ features.T + chunk.offset, 1e-12)
        assert_close(matrix.matvec(coef, with_offset=False), coef @ features.T, 1e-12)
    assert_close(matrix.transpose_matvec(), chunk.sample_weight @ features, 1e-12)
    assert_close(matrix.transpose_matvec(values), (values * chunk.sample_weight) @ features, 1e-12)
    assert_close(matrix.transpose_matvec(squared=True), chunk.sample_weight @ features**2, 1e-12)
    for row_weights in (values[0], np.abs(values[0]), -np.abs(values[0])):
        assert_close(matrix.compute_gram(row_weights).to_dense(), features.T * row_weights @ features, 1e-12)
    assert_close(matrix.compute_gram().to_dense(), features.T * chunk.sample_weight @ features, 1e-12)
    assert launches["run_weighted_gram_pass"] >= 5


@pytest.mark.parametrize(
    ("basis", "mode"),
    [
        (SPLINES, USE_OUTER),
        (fp.BSpline(6, on=0) * fp.BSpline(5, on=1) + fp.Categorical(on=3), USE_STRIPS),
        (fp.Gaussian(61, on=[0, 1]), USE_STRIPS),
    ],
    ids=["outer", "strips", "truncated"],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_that_share_a_launch_have_separate_scratch(basis, mode, intercept, launches, monkeypatch):
    X, chunk = make_chunk(9003)
    layout, features = make_layout(basis, X, intercept)
    monkeypatch.setattr(gram, "_MAX_BATCH_VALUES", 1 << 24)
    monkeypatch.setattr(gram_accumulator, "_MIN_TRUNCATION_PRODUCTS", 0)
    row_weights = np.random.default_rng(0).normal(size=(3, len(X)))
    actual = DesignMatrix(StackedLayout([layout] * 2), chunk).compute_gram(row_weights).to_dense()
    first, cross, second = (features.T * weights @ features for weights in row_weights)
    assert_close(actual, np.block([[first, cross], [cross, second]]), 1e-12)
    assert launches == {"run_weighted_gram_pass": 2}  # one for each sign
    kernel_layout, _ = layout.truncated_selection or (layout, None)
    dense_slot_count = max(kernel_layout.shape.dense_count, 1)
    assert gram_accumulator.select_local_method(kernel_layout, dense_slot_count, len(X))[0] == mode


def test_gram_of_one_tabulated_curve_comes_from_moments(launches):
    X, chunk = make_chunk(200_000)
    layout, features = make_layout(fp.Gaussian(24, on=0), X)
    row_weights = chunk.targets[0]
    actual = DesignMatrix(layout, replace(chunk, is_reused=True)).compute_gram(row_weights).to_dense()
    assert_close(actual, features.T * row_weights @ features, 1e-10)
    assert launches == {"run_matvec_pass": 2}


def test_zero_weights_launch_no_kernel_and_nan_weights_propagate(launches):
    X, chunk = make_chunk(100)
    matrix = DesignMatrix(make_layout(SPLINES, X)[0], chunk)
    assert not matrix.compute_gram(np.zeros(100)).to_dense().any()
    assert not launches
    assert np.isnan(matrix.compute_gram(np.append(np.zeros(99), np.nan)).get_diagonal()[0])


def assert_passes_match(stack, features, loss, evaluate_reference, chunk):
    """Compare each pass with NumPy, where `features` has each block's design matrix."""
    rng = np.random.default_rng(1)
    coef, vector = rng.normal(size=(2, stack.size)) / math.sqrt(stack.size)
    contrasts = np.eye(len(features)) if stack.contrasts is None else stack.contrasts
    jacobians = [np.hstack([c * block for c, block in zip(row, features, strict=True)]) for row in contrasts]
    eta = np.array([jacobian @ coef for jacobian in jacobians])
    if chunk.offset.ndim == 1:
        eta[0] += chunk.offset
    else:
        eta += chunk.offset.T
    values, row_gradient, row_hessian = (part * chunk.sample_weight for part in evaluate_reference(eta))
    gradient = sum(map(np.matmul, row_gradient, jacobians, strict=True))
    hessian = sum(
        jacobians[j].T @ sum(row_hessian[j, k][:, None] * jacobians[k] for k in range(len(eta)))
        for j in range(len(eta))
    )

    matrix = DesignMatrix(stack, chunk)
    assert_close(matrix.matvec(coef), eta, 1e-12)
    assert_close(matrix.transpose_matvec(row_gradient / chunk.sample_weight), gradient, 1e-12)
    assert_close(matrix.evaluate_loss(loss, coef, with_gradient=False), [values.sum()], 1e-12)
    task = pickle.loads(pickle.dumps(build_task(DesignMatrix.evaluate_loss, stack, loss, coef)))
    assert_close(task(chunk)[1:], gradient, 1e-12)
    assert_close(matrix.multiply_hessian(loss, coef, vector), hessian @ vector, 1e-12)
    assert_close(matrix.compute_hessian_diagonal(loss, coef), hessian.diagonal(), 1e-12)
    assert_close(matrix.evaluate_rows(loss, coef).hessian, row_hessian[np.tril_indices(len(eta))], 1e-12)
    indices = np.arange(0, stack.size, 3)
    assert_close(matrix.compute_active_hessian(loss, coef, indices), hessian[np.ix_(indices, indices)], 1e-12)
    result = matrix.expand_loss(loss, coef[None])
    assert result.loss == pytest.approx(values.sum(), rel=1e-12)
    assert_close(result.gradients[0], gradient, 1e-12)
    assert_close(result.hessian.to_dense(), hessian, 1e-12)
    return result


@pytest.mark.parametrize(
    "bases",
    [[SPLINES] * 3, [SPLINES, fp.Polynomial(2, on=1)], [SPLINES, None, None], [None, SPLINES], [GROUPED, None]],
    ids=["shared", "different", "thresholds", "constant first", "grouped"],
)
@pytest.mark.parametrize("coupling", [0.0, 0.3])
def test_compiled_loss_of_several_predictors(bases, coupling, launches, monkeypatch):
    X, chunk = make_chunk(1501)
    monkeypatch.setattr(staged, "SLICE_ROW_COUNT", 700)
    blocks = {None: (INTERCEPT_LAYOUT, np.ones((len(X), 1)))}
    blocks |= {basis: make_layout(basis, X) for basis in bases if basis is not None}
    layouts, features = zip(*(blocks[basis] for basis in bases), strict=True)
    loss = Loss(compute_coupled_loss, (coupling,), get_auxiliary=get_first_column)
    result = assert_passes_match(
        StackedLayout(layouts),
        features,
        loss,
        lambda eta: evaluate_coupled_loss(chunk.targets[0], eta, coupling, X[:, 0]),
        chunk,
    )
    assert result.min_row_hessian == chunk.sample_weight.min()
    assert result.hessian.is_dense == (GROUPED not in bases)
    assert launches["run_row_loss_pass"] and launches["run_weighted_gram_pass"]


@pytest.mark.parametrize(("basis", "class_count"), [(SPLINES, 2), (SPLINES, 7), (GROUPED, 3)])
@pytest.mark.parametrize("has_contrasts", [True, False])
def test_shift_invariant_loss_with_an_offset_for_each_predictor(basis, class_count, has_contrasts):
    X, chunk = make_chunk(700)
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=len(X))
    chunk = replace(chunk, targets=[y], offset=rng.normal(size=(len(X), class_count)))
    layout, features = make_layout(basis, X)
    contrasts = linalg.helmert(class_count).T if has_contrasts else None
    block_count = class_count - 1 if has_contrasts else class_count
    loss = Loss(None, is_shift_invariant=True, function=evaluate_packed_softmax_loss)
    stack = StackedLayout([layout] * block_count, contrasts)
    result = assert_passes_match(
        stack, [features] * block_count, loss, lambda eta: evaluate_softmax_loss(y, eta), chunk
    )
    assert result.hessian.dense_size == block_count * (layout.feature_count - layout.grouped_count)
    assert result.min_row_hessian > 0
    if not layout.grouped_count:
        coefs = rng.normal(0, 0.1, (1, stack.size))
        by_qr, by_gram = (DesignMatrix(stack, chunk).expand_loss(loss, coefs, use_qr=flag) for flag in (True, False))
        assert_close(by_qr.r_factor.T @ by_qr.r_factor, by_gram.hessian.to_dense(), 1e-12)
        assert_close(by_qr.gradients, by_gram.gradients, 1e-12)


def test_predictors_that_share_a_layout_share_each_launch(launches):
    X, chunk = make_chunk(500)
    stack = StackedLayout([make_layout(SPLINES, X)[0]] * 5)
    DesignMatrix(stack, chunk).expand_loss(Loss(compute_coupled_loss, (0.0,)), np.zeros((1, stack.size)))
    assert launches == {"run_matvec_pass": 2, "run_row_loss_pass": 1, "run_weighted_gram_pass": 1}


def test_contrasts_require_one_layout():
    X, _ = make_chunk(20)
    with pytest.raises(ValueError, match="one shared layout"):
        StackedLayout([make_layout(SPLINES, X)[0], INTERCEPT_LAYOUT], np.eye(2))


def evaluate_numpy_squared_loss(y, eta, use_expected_hessian):
    return (eta[0] - y) ** 2 / 2, eta - y, np.ones_like(eta)


@pytest.mark.parametrize("use_qr", [False, True])
def test_numpy_loss_equals_the_compiled_loss(use_qr):
    X, chunk = make_chunk(900)
    layout, _ = make_layout(fp.Polynomial(3, on=[0, 1]), X)
    coefs = np.random.default_rng(0).normal(size=(1, layout.feature_count))
    actual, expected = (
        DesignMatrix(layout, chunk).expand_loss(loss, coefs, use_qr=use_qr)
        for loss in (Loss(None, function=evaluate_numpy_squared_loss), SQUARED_LOSS)
    )
    assert actual.loss == pytest.approx(expected.loss, rel=1e-12)
    assert_close(actual.gradients, expected.gradients, 1e-12)
    if use_qr:
        assert_close(actual.r_factor, expected.r_factor, 1e-12)
    else:
        assert_close(actual.hessian.to_dense(), expected.hessian.to_dense(), 1e-12)


@pytest.mark.parametrize(
    "loss", [SQUARED_LOSS, Loss(None, function=evaluate_numpy_squared_loss)], ids=["fused", "staged"]
)
@pytest.mark.parametrize("is_anchored", [False, True])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_sgd_epoch_of_one_batch_is_a_preconditioned_gradient_step(loss, is_anchored, is_diagonal):
    X, chunk = make_chunk(300)
    layout, features = make_layout(SPLINES, X)
    rng = np.random.default_rng(0)
    size = layout.feature_count
    coef, drift, ridge = rng.random((3, size))
    factor = rng.normal(0, 0.01, (1 if is_diagonal else size, size))
    state = SgdState(coef, drift, ridge, factor, len(X), is_anchored)
    DesignMatrix(layout, chunk).run_sgd_epoch(loss, state, rng)
    gradient = len(X) * drift
    if not is_anchored:
        gradient += (chunk.sample_weight * (features @ coef + chunk.offset - chunk.targets[0])) @ features
    factor = np.diag(factor[0]) if is_diagonal else factor
    assert_close(state.coef, coef - factor @ factor.T @ gradient, 1e-12)
