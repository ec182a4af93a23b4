"""The interface to every pass over the rows. The layers above import no kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..kernels import matvec
from ..kernels.losses import SQUARED_LOSS, Loss
from ..linalg.hessian import Hessian
from ..sources.chunk import Chunk
from . import active_set, exact_gradient, gram, grouped_gram, qr, sgd, stacked_qr, staged
from .gram import GramResult
from .inputs import KernelInputs, compute_features
from .layout import DesignLayout
from .matvec import get_prepared
from .partial_sums import ChunkResult, merge_results
from .slicing import iter_matrix_slices
from .stacked_gram import StackedGram
from .stacked_layout import StackedLayout
from .staged import RowDerivatives

# `Loss` and `GramResult` are the argument and result types of the interface.
__all__ = [
    "SQUARED_LOSS",
    "ChunkResult",
    "DesignMatrix",
    "GramResult",
    "Loss",
    "RowDerivatives",
    "build_task",
    "merge_results",
]

_MAX_KERNEL_VECTOR_COUNT = 4  # with more vectors and mostly dense features, a BLAS matrix product is faster


class DesignMatrix:
    """The design matrix Φ, shape (n, m), of a layout over one chunk of rows, as an operator: Φ is never stored.

    With a `StackedLayout` it maps the concatenated coefficients to K predictors. Values for each row then have a
    leading axis of length K, or K(K + 1)/2 for the packed lower triangle of a row's Hessian.

    Features and coefficients are in the layout's order. Every sum over rows adds up over chunks. `output` is the index
    of a column of y. An instance is cheap, since what the passes share is cached on the chunk.

    A compiled loss of one predictor is *fused*: one kernel computes η, the loss and the sums within each tile. Any
    other loss is `staged`. A trial step may overflow, so no loss raises floating-point warnings.
    """

    def __init__(self, layout: DesignLayout | StackedLayout, chunk: Chunk) -> None:
        self.layout = layout
        self.chunk = chunk

    def matvec(self, coef: Array, *, with_offset: bool = True, use_tables: bool = True) -> Array:
        """Return η = offset + Φ·coef. For a plain layout, `coef` may also have shape (r, m), which gives (r, n).

        Without `use_tables`, a plain layout's formulas are evaluated at every row.
        """
        layout, chunk = self.layout, self.chunk
        if isinstance(layout, StackedLayout):
            return layout.multiply(coef, chunk, with_offset)
        coefs = coef[None] if coef.ndim == 1 else coef
        eta = np.empty((len(coefs), chunk.row_count))
        offset = chunk.offset if with_offset else None
        use_blas = len(coefs) > _MAX_KERNEL_VECTOR_COUNT and layout.shape.dense_count > layout.feature_count / 2
        kernel_adds_offset = offset is not None and offset.ndim == 1 and not use_blas
        if use_blas:
            user_order_coefs = np.empty_like(coefs)
            user_order_coefs[:, layout.positions] = coefs
            for row_slice, chunk_slice in iter_matrix_slices(layout.feature_count, chunk):
                eta[:, row_slice] = user_order_coefs @ KernelInputs(layout, chunk_slice).build_dense_matrix().T
        else:
            prepared = get_prepared(layout, chunk)
            prepared.multiply(coefs, eta, prepared.tables if use_tables else None, kernel_adds_offset)
        if offset is not None and not kernel_adds_offset:
            eta += offset.T  # an offset of shape (n, r) has a column for each row of `coef`
        return eta[0] if coef.ndim == 1 else eta

    def transpose_matvec(self, values: Array | None = None, *, squared: bool = False) -> Array:
        """Return Φᵀ·(sample_weight·values). For a plain layout, `values` may also have shape (r, n), giving (r, m).

        For a plain layout, `values` defaults to ones, and `squared` squares each entry of Φ.
        """
        layout, chunk = self.layout, self.chunk
        if isinstance(layout, StackedLayout):
            assert values is not None and not squared
            weighted = values if chunk.sample_weight is None else values * chunk.sample_weight
            return layout.multiply_transposed(weighted, chunk)
        if values is None:
            values = np.broadcast_to(1.0, chunk.row_count)
        matrix = values[None] if values.ndim == 1 else values
        products = get_prepared(layout, chunk).multiply_transposed(matrix, with_weight=True, squared=squared)
        return products[0] if values.ndim == 1 else products

    def compute_gram(self, row_weights: Array | None = None) -> Hessian:
        """Return Φᵀ·diag(row_weights)·Φ. `row_weights` may have any sign, and replace the sample weight."""
        if row_weights is None:
            row_weights = self.chunk.sample_weight
        if row_weights is None:
            row_weights = np.broadcast_to(1.0, self.chunk.row_count)
        if self.layout.sums_in_place:
            return grouped_gram.compute_gram(self._get_stack(), np.atleast_2d(row_weights), self.chunk).to_hessian()
        accumulator = StackedGram(self._get_stack())
        accumulator.add_rows(np.atleast_2d(row_weights), self.chunk)
        return accumulator.to_hessian()

    def materialize(self, *, sparse: bool = False) -> Any:
        """Return Φ for a plain layout, as an array or a SciPy CSR array."""
        layout = self.layout
        assert isinstance(layout, DesignLayout)
        if not sparse:
            return compute_features(layout, self.chunk)
        features = KernelInputs(layout, self.chunk).build_sparse_matrix()
        return features if layout.is_in_order else features[:, layout.positions]

    def evaluate_loss(
        self, loss: Loss, coef: Array, output: int = 0, *, with_value: bool = True, with_gradient: bool = True
    ) -> Array:
        """Return the loss, followed by its gradient if `with_gradient`. Without `with_value`, the loss is undefined."""
        layout = self._get_fused_layout(loss)
        if layout is not None:
            mode = matvec.GRADIENT if with_gradient else matvec.VALUE
            target = loss.select_target(self.chunk, output)
            return get_prepared(layout, self.chunk).sum_loss(mode, loss, coef[None], target, with_value)
        stack = self._get_stack()
        result = np.zeros(1 + stack.size if with_gradient else 1)
        with np.errstate(all="ignore"):
            for chunk_slice in staged.iter_slices(stack, self.chunk, with_hessian=False):
                eta = stack.multiply(coef, chunk_slice)
                derivatives = staged.evaluate_rows(loss, eta, output, chunk_slice, with_hessian=False)
                result[0] += derivatives.value
                if with_gradient:
                    result[1:] += stack.multiply_transposed(derivatives.gradient, chunk_slice)
        return result

    def multiply_hessian(self, loss: Loss, coef: Array, vector: Array, output: int = 0) -> Array:
        """Return the product of the loss's Hessian at `coef` with `vector`."""
        layout = self._get_fused_layout(loss)
        if layout is not None:
            target = loss.select_target(self.chunk, output)
            prepared = get_prepared(layout, self.chunk)
            vectors = np.stack([coef, vector])
            return prepared.sum_loss(matvec.HESSIAN_PRODUCT, loss, vectors, target, with_value=False)[1:]
        stack = self._get_stack()
        result = np.zeros(stack.size)
        with np.errstate(all="ignore"):
            for chunk_slice in staged.iter_slices(stack, self.chunk):
                derivatives = staged.evaluate_rows(loss, stack.multiply(coef, chunk_slice), output, chunk_slice)
                direction = stack.multiply(vector, chunk_slice, with_offset=False)
                products = staged.multiply_row_hessians(derivatives.hessian, direction)
                result += stack.multiply_transposed(products, chunk_slice)
        return result

    def compute_hessian_diagonal(self, loss: Loss, coef: Array, output: int = 0) -> Array:
        """Return the diagonal of the loss's Hessian at `coef`, without forming that matrix."""
        layout = self._get_fused_layout(loss)
        if layout is not None:
            target = loss.select_target(self.chunk, output)
            prepared = get_prepared(layout, self.chunk)
            return prepared.sum_loss(matvec.HESSIAN_DIAGONAL, loss, coef[None], target, with_value=False)[1:]
        stack = self._get_stack()
        result = np.zeros(stack.size)
        with np.errstate(all="ignore"):
            for chunk_slice in staged.iter_slices(stack, self.chunk):
                derivatives = staged.evaluate_rows(loss, stack.multiply(coef, chunk_slice), output, chunk_slice)
                row_weights = staged.compute_block_diagonals(stack, derivatives.hessian)
                result += stack.multiply_transposed(row_weights, chunk_slice, squared=True)
        return result

    def evaluate_rows(self, loss: Loss, coef: Array, output: int = 0) -> RowDerivatives:
        """Return the loss, and each row's first and second derivatives in η, times its sample weight."""
        layout = self._get_fused_layout(loss)
        if layout is not None:
            target = loss.select_target(self.chunk, output)
            value, derivatives = get_prepared(layout, self.chunk).evaluate_rows(loss, coef, target)
            gradient, hessian = derivatives[:1], derivatives[1:]
        else:
            with np.errstate(all="ignore"):
                eta = self._get_stack().multiply(coef, self.chunk)
                value, gradient, hessian = staged.evaluate_rows(loss, eta, output, self.chunk)
        if isinstance(self.layout, StackedLayout):
            return RowDerivatives(value, gradient, hessian)
        return RowDerivatives(value, gradient[0], hessian[0])

    def expand_loss(
        self, loss: Loss, coefs: Array, output: int | None = 0, *, use_qr: bool = False, hessian_floor: float = 0.0
    ) -> GramResult:
        """Return the loss, its gradient and its Hessian.

        `coefs`, shape (r, size), has a row for each of r columns of y from `output` on, or for all of them if `output`
        is None. They share one Hessian, so r > 1 requires least squares. `use_qr` and `hessian_floor` are described in
        `engine.qr` and `engine.stacked_qr`. A staged pass reports Pearson's statistic as 0.
        """
        return self.expand_loss_partially(loss, coefs, output, use_qr=use_qr, hessian_floor=hessian_floor).assemble()

    def expand_loss_partially(
        self, loss: Loss, coefs: Array, output: int | None = 0, *, use_qr: bool = False, hessian_floor: float = 0.0
    ) -> ChunkResult:
        """Return `expand_loss` unassembled. Combine the chunks' results with `merge_results`, then call `assemble`."""
        chunk = self.chunk
        outputs = range(len(chunk.targets)) if output is None else range(output, output + len(coefs))
        if loss.get_target is None and (len(outputs) != len(coefs) or outputs.stop > len(chunk.targets)):
            raise ValueError(f"y has {len(chunk.targets)} column(s) at {chunk.locator(0)}, but {len(coefs)} elsewhere")
        layout = self._get_single_layout()
        if layout is not None and use_qr:
            evaluate_rows = partial(_evaluate_rows, layout, loss)
            return qr.expand_loss_by_qr(layout, evaluate_rows, coefs, outputs, hessian_floor, chunk)
        if layout is not None and loss.kernel is not None:
            targets = [loss.select_target(chunk, k) for k in outputs]
            if layout.sums_in_place:
                return grouped_gram.expand_fused_loss(self._get_stack(), loss, coefs, targets, chunk)
            return gram.expand_loss(layout, loss, coefs, targets, chunk)
        stack = self._get_stack()
        if use_qr:
            return stacked_qr.expand_loss_by_qr(stack, loss, coefs[0], outputs.start, hessian_floor, chunk)
        if stack.sums_in_place:
            return grouped_gram.expand_staged_loss(stack, loss, coefs[0], outputs.start, chunk)
        value = 0.0
        gradient = np.zeros(stack.size)
        hessian = StackedGram(stack, loss.is_shift_invariant, staged.list_hessian_entries(loss, stack.predictor_count))
        min_row_hessian = math.inf
        with np.errstate(all="ignore"):
            for chunk_slice in staged.iter_slices(stack, chunk):
                eta = stack.multiply(coefs[0], chunk_slice)
                derivatives = staged.evaluate_rows(loss, eta, outputs.start, chunk_slice, is_compact=True)
                value += derivatives.value
                gradient += stack.multiply_transposed(derivatives.gradient, chunk_slice)
                hessian.add_rows(derivatives.hessian, chunk_slice)
                min_row_hessian = min(min_row_hessian, staged.find_min_row_hessian(stack, loss, derivatives.hessian))
            return GramResult(hessian.to_hessian(), gradient[None], np.zeros(1), value, min_row_hessian)

    def compute_active_hessian(self, loss: Loss, coef: Array, indices: Array, output: int = 0) -> Array:
        """Return the rows and columns `indices` of the Hessian, as a dense matrix. See also `prune_design`."""
        layout = self._get_fused_layout(loss)
        if layout is None:
            return self.expand_loss(loss, coef[None], output).hessian.get_submatrix(indices)
        return active_set.compute_active_hessian(layout, loss, coef, indices, output, self.chunk)

    def compute_exact_gradient(self, coef_parts: Array, output: int = 0) -> Array:
        """Return rows whose exact sum is the squared loss followed by its gradient, the latter to about 32 digits.

        `coef_parts`, shape (2, m), holds the high and low parts of the coefficients. The layout must pass
        `supports_exact_gradient`.
        """
        layout = self._get_single_layout()
        assert layout is not None
        return exact_gradient.compute_exact_gradient(layout, coef_parts, self.chunk.targets[output], self.chunk)

    def run_sgd_epoch(self, loss: Loss, state: sgd.SgdState, rng: np.random.Generator, output: int = 0) -> None:
        """Update `state` with one mini-batch step after another, over the rows in a shuffled order."""
        layout = self._get_fused_layout(loss)
        if layout is None:
            sgd.run_staged_epoch(self._get_stack(), loss, state, output, rng, self.chunk)
        else:
            sgd.run_fused_epoch(layout, loss, state, loss.select_target(self.chunk, output), rng, self.chunk)

    def _get_stack(self) -> StackedLayout:
        return self.layout if isinstance(self.layout, StackedLayout) else StackedLayout([self.layout])

    def _get_single_layout(self) -> DesignLayout | None:
        """Return the layout of the only predictor, or None if there are several."""
        layout = self.layout
        if isinstance(layout, DesignLayout):
            return layout
        return layout.layouts[0] if layout.predictor_count == 1 and layout.contrasts is None else None

    def _get_fused_layout(self, loss: Loss) -> DesignLayout | None:
        """Return the layout if the kernels evaluate this loss inside each tile, or None if the pass is `staged`."""
        return None if loss.kernel is None else self._get_single_layout()


def _evaluate_rows(layout: DesignLayout, loss: Loss, coef: Array, output: int, chunk: Chunk) -> RowDerivatives:
    return DesignMatrix(layout, chunk).evaluate_rows(loss, coef, output)


def build_task[T](
    method: Callable[..., T], layout: DesignLayout | StackedLayout, /, *args: Any, **kwargs: Any
) -> Callable[[Chunk], T]:
    """Return a picklable function that calls a `DesignMatrix` method on a chunk, for `Source.reduce`."""
    return partial(_call_method, method, layout, args, kwargs)


def _call_method[T](
    method: Callable[..., T],
    layout: DesignLayout | StackedLayout,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    chunk: Chunk,
) -> T:
    return method(DesignMatrix(layout, chunk), *args, **kwargs)
