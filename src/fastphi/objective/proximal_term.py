"""The quadratic term that determines the coefficients of features with few or no rows in a subsample."""

from collections.abc import Sequence

import numpy as np

from ..engine.layout import DesignLayout
from .quadratic_model import QuadraticModel

_MIN_FEATURE_ROW_COUNT = 3  # a feature with less information than this many rows is rare
_WEAK_PROXIMAL_WEIGHT = 0.003  # in rows, for a feature that is not rare


def build_proximal_term(
    model: QuadraticModel, layouts: Sequence[DesignLayout], coef_slices: Sequence[slice], row_count: int
) -> QuadraticModel:
    """Return ½·Σⱼ strengthⱼ·(coefⱼ − expansion_pointⱼ)², for a subsample of `row_count` rows with this `model`.

    A rare feature's strength is the mean information that one row gives to its term.
    """
    diagonal = model.hessian_diagonal
    row_information = np.empty(len(diagonal))
    for layout, block in zip(layouts, coef_slices, strict=True):
        for term in layout.terms:
            term_information = diagonal[block][term.features].sum() or diagonal.max()
            row_information[block][term.features] = term_information / row_count
    is_rare = diagonal < _MIN_FEATURE_ROW_COUNT * row_information
    strengths = row_information * np.where(is_rare, 1.0, _WEAK_PROXIMAL_WEIGHT)
    return QuadraticModel(
        model.expansion_point,
        loss=0.0,
        gradient=np.zeros(len(diagonal)),
        hessian=model.hessian.with_diagonal_only(strengths),
        hessian_diagonal=strengths,
        pearson_chi2=0.0,
    )
