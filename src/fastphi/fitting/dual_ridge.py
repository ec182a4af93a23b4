"""Ridge regression in its dual form, for far more features than rows."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import blas, lapack

from ..engine.inputs import compute_features
from ..engine.layout import DesignLayout
from ..engine.threads import limit_blas_threads
from ..linalg.factorization import MAX_UNREFINED_CONDITION
from ..sources.chunk import Chunk, concatenate_chunks
from ..sources.local import MemorySource
from .context import FitContext, prepare_fit
from .covariance_factor import Centring
from .result import Estimate, FitResult
from .result_builder import build_result
from .solving import solve_closed_form
from .specification import Specification
from .strategy import Strategy
from .term_statistics import TermStatistics


def fit_dual_ridge(context: FitContext) -> FitResult | None:
    """Fit rows that are in memory. Return None if the ridge is too weak for the dual form to be accurate.

    The covariance needs (features, features) matrices, so it is computed on first use.
    """
    source = context.objective.source
    chunk = concatenate_chunks([source.get_first_chunk()])  # a copy, since the user may change X after the fit
    solution = _solve_dual_problem(context, chunk)
    if solution is None:
        return None
    raw_coefs, losses = solution
    coefs = context.reparameterization.from_coefficients(raw_coefs.T).T

    primal_strategy = replace(context.strategy, method="closed_form")
    primal_fit = _LazyPrimalFit(context.specification, MemorySource.from_chunk(chunk, source.reader), primal_strategy)
    term_statistics = [TermStatistics()] * len(context.layout.terms)
    estimates: list[Estimate] = [
        _LazyEstimate(Estimate(coef, None, loss, 2 * loss, None, None, term_statistics), primal_fit, output)
        for output, (coef, loss) in enumerate(zip(coefs, losses, strict=True))
    ]
    penalized_coefs = raw_coefs[:, 1:] if context.layout.has_intercept else raw_coefs
    objective_value = losses.sum() + _get_strength(context) / 2 * np.sum(penalized_coefs**2)
    return FitResult(
        context.specification,
        context.reparameterization,
        context.training_summary,
        context.feature_statistics,
        Centring((), context.feature_statistics.means),
        estimates,
        history=[float(objective_value)],
        converged=True,
    )


def _get_strength(context: FitContext) -> float:
    strength = context.specification.penalty
    assert isinstance(strength, float)
    return strength


def _solve_dual_problem(context: FitContext, chunk: Chunk) -> tuple[Array, Array] | None:
    """Return the raw coefficients (outputs, features) and the losses (outputs,), or None if they would be inaccurate.

    With the features Φ and the targets y, centred if there is an intercept and scaled by √sample_weight, the dual
    variables are α = (Φ·Φᵀ + strength·I)⁻¹·y. The coefficients are Φᵀ·α, and the residuals are strength·α.

    Saunders, Gammerman and Vovk (1998), "Ridge regression learning algorithm in dual variables".
    """
    specification = context.specification
    strength = _get_strength(context)
    raw_layout = context.layout
    if context.reparameterization.terms:
        raw_layout = DesignLayout.from_basis(specification.basis, specification.intercept)
    features = compute_features(raw_layout, chunk)
    targets = np.column_stack(chunk.targets).astype(float)
    if chunk.offset is not None:
        targets -= chunk.offset[:, None]
    sample_weight = np.ones(chunk.row_count) if chunk.sample_weight is None else chunk.sample_weight

    row_fractions = sample_weight / context.training_summary.weight_sum
    if not specification.intercept:
        row_fractions = np.zeros(chunk.row_count)
    feature_means = row_fractions @ features
    target_means = row_fractions @ targets
    features -= feature_means
    targets -= target_means

    sqrt_weights = np.sqrt(sample_weight)[:, None]
    kernel = blas.dsyrk(1.0, features.T, trans=True) * sqrt_weights * sqrt_weights.T
    if not kernel.trace() < MAX_UNREFINED_CONDITION * strength:  # trace/strength bounds the condition number
        return None
    kernel[np.diag_indices_from(kernel)] += strength
    _, duals, _ = lapack.dposv(kernel, sqrt_weights * targets, overwrite_a=True)
    coefs = (sqrt_weights * duals).T @ features
    if specification.intercept:
        coefs[:, 0] = target_means - coefs[:, 1:] @ feature_means[1:]
    return coefs, strength**2 / 2 * np.sum(duals**2, axis=0)


@dataclass
class _LazyPrimalFit:
    """The closed-form fit of the same rows, which runs on first use and then releases them."""

    specification: Specification
    source: MemorySource
    strategy: Strategy

    @cached_property
    def estimates(self) -> list[Estimate]:
        with limit_blas_threads():
            context = prepare_fit(self.specification, self.source, self.strategy)
            solve_closed_form(context)
            estimates = build_result(context).estimates
        del self.source
        return estimates


class _LazyEstimate(Estimate):
    """An estimate whose `covariance` and `quadratic_model` come from the primal fit. It pickles as an `Estimate`."""

    def __init__(self, estimate: Estimate, primal_fit: _LazyPrimalFit, output: int) -> None:
        vars(self).update(vars(estimate))
        self._primal_fit = primal_fit
        self._output = output

    def __getattribute__(self, name: str) -> Any:
        if name in ("covariance", "quadratic_model"):
            return getattr(self._primal_fit.estimates[self._output], name)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Estimate, tuple(getattr(self, field.name) for field in fields(self))
