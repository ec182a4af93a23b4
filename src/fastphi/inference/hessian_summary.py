"""Replace an iterative Hessian, which refers to the rows' level codes, by the statistics that a model shows of it."""

from dataclasses import replace

import numpy as np

from ..engine.layout import DesignLayout
from ..engine.terms import collect_columns
from ..fitting.result import Estimate, HessianSummary
from .effects import Effects


def summarize_hessians(effects: Effects) -> list[Estimate]:
    """Return the estimates, with a `hessian_summary` in place of each quadratic model that is not direct."""
    return [_summarize_hessian(effects, output) for output in range(len(effects.result.estimates))]


def _summarize_hessian(effects: Effects, output: int) -> Estimate:
    estimate = effects.result.estimates[output]
    if estimate.quadratic_model is None or estimate.quadratic_model.hessian.is_direct:
        return estimate
    hessian = estimate.quadratic_model.hessian
    dense_block = hessian.get_submatrix(np.arange(hessian.dense_size)) if _has_surface(effects.result.layout) else None
    deviance_explained = effects.inference.compute_deviance_explained(output)
    return replace(
        estimate,
        quadratic_model=None,
        hessian_summary=HessianSummary(effects.get_variances(output), dense_block),
        deviance_explained=None if np.isnan(deviance_explained) else deviance_explained,
    )


def _has_surface(layout: DesignLayout) -> bool:
    """Return whether an ungrouped term has several numeric columns. Its plot needs the dense block for leverages."""
    return any(
        len(collect_columns([atom for atom in term.atoms if not atom.is_categorical])) > 1
        for term in layout.terms
        if not layout.is_grouped(term)
    )
