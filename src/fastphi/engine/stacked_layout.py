"""The linear map from the coefficients of a model with several linear predictors to those predictors."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..linalg.crossed.stacked_rows import stack_category_indices
from ..linalg.hessian import HessianStructure
from ..sources.chunk import Chunk
from .layout import DesignLayout
from .matvec import get_prepared
from .terms import INTERCEPT

INTERCEPT_LAYOUT = DesignLayout([INTERCEPT])


class LayoutRun(NamedTuple):
    """Consecutive blocks that share one layout, so that one tile of features serves them all."""

    layout: DesignLayout
    blocks: slice
    coef_slice: slice
    predictors: slice  # those that depend on these blocks: the blocks themselves, unless there are contrasts

    @property
    def predictor_count(self) -> int:
        return int(self.predictors.stop - self.predictors.start)

    @property
    def is_constant(self) -> bool:
        """Whether the layout is just an intercept, which needs no kernel."""
        return self.layout.has_intercept and self.layout.feature_count == 1


class StackedLayout:
    """Blocks of coefficients, concatenated, each with a layout. Block b gives the values Φ_b·coef_b for each row.

    These values are the K predictors. If `contrasts`, of shape (K, block count), is given, then all blocks must share
    one layout, and the predictors are contrasts·values. An offset of shape (n,) is added to the first predictor, and
    one of shape (n, K) to each.
    """

    def __init__(self, layouts: Sequence[DesignLayout], contrasts: Array | None = None) -> None:
        self.layouts = list(layouts)
        self.contrasts = contrasts
        self.predictor_count = len(layouts if contrasts is None else contrasts)
        bounds = list(itertools.accumulate((layout.feature_count for layout in layouts), initial=0))
        self.size = bounds[-1]
        self.coef_slices = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        self.runs: list[LayoutRun] = []
        start = 0
        for _, run in itertools.groupby(layouts, key=id):
            stop = start + len(list(run))
            blocks = slice(start, stop)
            predictors = blocks if contrasts is None else slice(0, self.predictor_count)
            self.runs.append(LayoutRun(layouts[start], blocks, slice(bounds[start], bounds[stop]), predictors))
            start = stop
        if contrasts is not None and len(self.runs) > 1:
            raise ValueError(f"contrasts require one shared layout, but layouts has {len(self.runs)} different ones")

    @property
    def sums_in_place(self) -> bool:
        """Whether the Hessian comes from `engine.grouped_gram`. With several predictors, only an iterative one does."""
        if len(self.layouts) == 1:
            return self.layouts[0].sums_in_place
        return self.is_iterative

    @property
    def is_iterative(self) -> bool:
        """Whether a layout is iterative, or the categories of different predictors are crossed."""
        grouped_layouts = [run.layout for run in self.runs if run.layout.grouped_count]
        if len(grouped_layouts) > 1:
            return any(layout.category_count is not None for layout in grouped_layouts)
        return any(layout.is_iterative for layout in grouped_layouts)

    def get_grouped_structure(self) -> HessianStructure:
        """Return the structure of a Hessian in which each layout's grouped features are grouped."""
        if len(self.layouts) == 1:
            (layout,) = self.layouts
            return HessianStructure.from_trailing_blocks(self.size, layout.block_indices, layout.crossed_indices)
        blocks = zip(self.layouts, self.coef_slices, strict=True)
        features = np.concatenate(
            [np.arange(block.stop - layout.grouped_count, block.stop) for layout, block in blocks]
        )
        runs = [run for run in self.runs if run.layout.grouped_count]
        groups = [(run.layout.category_indices, run.blocks.stop - run.blocks.start) for run in runs]
        block_indices, *crossed_indices = (features[indices] for indices in stack_category_indices(groups))
        return HessianStructure(self.size, block_indices, tuple(crossed_indices))

    def select_ungrouped(self) -> tuple[StackedLayout, Array]:
        """Return the stack of the terms that are not grouped, and the indices of its coefficients that are in this one.

        A block needs at least one feature, so one that has no such term gets an intercept, which the indices omit.
        """
        layouts = []
        is_kept = []
        for layout in self.layouts:
            if not layout.grouped_count:
                layouts.append(layout)
            else:
                layouts.append(
                    INTERCEPT_LAYOUT if layout.ungrouped_selection is None else layout.ungrouped_selection[0]
                )
            is_kept += [layout.ungrouped_count > 0] * layouts[-1].feature_count
        return StackedLayout(layouts, self.contrasts), np.flatnonzero(is_kept)

    def multiply(self, coef: Array, chunk: Chunk, with_offset: bool = True) -> Array:
        """Return the predictors η, shape (K, n)."""
        eta = np.empty((len(self.layouts), chunk.row_count))
        for run in self.runs:
            coefs = coef[run.coef_slice].reshape(-1, run.layout.feature_count)
            if run.is_constant:
                eta[run.blocks] = coefs
            else:
                prepared = get_prepared(run.layout, chunk)
                prepared.multiply(coefs, eta[run.blocks], prepared.tables, with_offset=False)
        if self.contrasts is not None:
            eta = self.contrasts @ eta
        if with_offset and chunk.offset is not None:
            if chunk.offset.ndim == 1:
                eta[0] += chunk.offset
            else:
                eta += chunk.offset.T
        return eta

    def multiply_transposed(self, values: Array, chunk: Chunk, squared: bool = False) -> Array:
        """Apply the transpose of the linear map in `multiply` to `values`, shape (K, n). No sample weight is applied.

        If `squared`, `values` has a row for each block instead, and multiplies the squares of that block's features.
        """
        if self.contrasts is not None and not squared:
            values = self.contrasts.T @ values
        result = np.empty(self.size)
        for run in self.runs:
            if run.is_constant:
                products = values[run.blocks].sum(1)
            else:
                prepared = get_prepared(run.layout, chunk)
                products = prepared.multiply_transposed(values[run.blocks], with_weight=False, squared=squared)
            result[run.coef_slice] = products.ravel()
        return result
