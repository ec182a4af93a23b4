"""Passes over a subset of a layout's features, such as the active set of a lasso."""

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import blas

from ..bases import Linear
from ..kernels.losses import Loss
from ..sources.chunk import Chunk
from .gram import expand_loss
from .inputs import KernelInputs
from .layout import DesignLayout
from .matvec import get_prepared
from .stacked_layout import StackedLayout

_SLICE_VALUE_COUNT = 1 << 21  # in a materialised slice: large enough for an efficient rank-k update
_MIN_SLICE_ROW_COUNT = 256


def prune_layout(layout: DesignLayout, is_used: Array) -> tuple[DesignLayout, Array]:
    """Drop the terms, and the columns of `Linear`, that have no used feature. The intercept always stays.

    Return the new layout, and the index in `layout` of each of its features.
    """
    selection = []
    kept_indices: list[Array] = []
    kept_count = 0
    for term in layout.terms:
        definition = term.definition
        used_indices = np.flatnonzero(is_used[term.features])
        if term.atoms and not used_indices.size:
            continue
        if len(term.atoms) == 1 and isinstance(term.atoms[0], Linear):
            pruned_atom = term.atoms[0].take_columns(used_indices.tolist())
            definition = definition._replace(atoms=(pruned_atom,), positions=used_indices)
        else:
            used_indices = np.arange(len(term.positions))
        selection.append((definition, slice(kept_count, kept_count + len(used_indices))))
        kept_indices.append(term.features.start + used_indices)
        kept_count += len(used_indices)
    if not selection:  # a layout cannot be empty
        return layout.select_terms([(layout.terms[0].definition, layout.terms[0].features)])
    pruned_layout, order = layout.select_terms(selection)
    return pruned_layout, np.concatenate(kept_indices)[order]


def prune_design(design: DesignLayout | StackedLayout, indices: Array) -> tuple[DesignLayout | StackedLayout, Array]:
    """Return a smaller design that has the coefficients at `indices`, and the index of each of its coefficients.

    Predictors that share a layout keep the union of their features, so that they still share one.
    """
    stack = design if isinstance(design, StackedLayout) else StackedLayout([design])
    is_used = np.zeros(stack.size, bool)
    is_used[indices] = True
    layouts = []
    kept_indices = []
    for run in stack.runs:
        is_feature_used = is_used[run.coef_slice].reshape(-1, run.layout.feature_count).any(0)
        layout, feature_indices = prune_layout(run.layout, is_feature_used)
        for block in stack.coef_slices[run.blocks]:
            layouts.append(layout)
            kept_indices.append(block.start + feature_indices)
    pruned_design = StackedLayout(layouts, stack.contrasts) if design is stack else layouts[0]
    return pruned_design, np.concatenate(kept_indices)


def compute_active_hessian(
    layout: DesignLayout, loss: Loss, coef: Array, indices: Array, output: int, chunk: Chunk
) -> Array:
    """Return the rows and columns `indices` of the Hessian of a compiled loss of one predictor."""
    is_sparse = layout.is_sparse
    if not is_sparse and layout.feature_count < 2 * len(indices):  # most features are active: sum the full Hessian
        result = expand_loss(layout, loss, coef[None], [loss.select_target(chunk, output)], chunk)
        return result.hessian.get_submatrix(indices)
    upper = np.zeros((len(indices), len(indices)), order="F")
    slice_row_count = max(_MIN_SLICE_ROW_COUNT, _SLICE_VALUE_COUNT // layout.shape.slot_count)
    for chunk_slice in chunk.split(slice_row_count):
        target = loss.select_target(chunk_slice, output)
        _, (_, row_hessian) = get_prepared(layout, chunk_slice).evaluate_rows(loss, coef, target)
        inputs = KernelInputs(layout, chunk_slice)
        features = inputs.build_sparse_matrix() if is_sparse else inputs.build_dense_matrix()
        scaled = features[:, layout.positions[indices]] * np.sqrt(row_hessian)[:, None]
        upper += np.triu((scaled.T @ scaled).toarray()) if is_sparse else blas.dsyrk(1.0, scaled.T)
    return upper + np.triu(upper, 1).T
