"""Build each output's covariance factor from the solver's factorisation."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..checks import MAX_FEATURES_FOR_HESSIAN
from ..engine.threads import limit_blas_threads
from ..objective.quadratic_model import get_hessian_structure
from ..solvers import SolverResult
from .compression import compress_factors
from .context import FitContext
from .covariance_factor import Centring, CovarianceFactor, DeferredCovarianceFactor
from .level_means import build_level_mean_matrix


class OutputFactors(NamedTuple):
    """The covariance factors of one output, named as the fields of `Estimate`."""

    covariance: CovarianceFactor | None = None
    joint_parameter_factor: CovarianceFactor | None = None


def build_covariance_factors(context: FitContext, centring: Centring) -> list[OutputFactors]:
    """Return the factors of each output. The outputs of least squares may share one."""
    solutions = context.solutions
    if context.specification.family.has_class_outputs:
        return _build_joint_factors(context, solutions, centring)
    factors = _build_joint_factors(context, solutions[:1], centring)
    for solution in solutions[1:]:
        is_shared = solution.factorization is solutions[0].factorization
        factors += factors[:1] if is_shared else _build_joint_factors(context, [solution], centring)
    return factors


def _build_joint_factors(
    context: FitContext, solutions: Sequence[SolverResult], centring: Centring
) -> list[OutputFactors]:
    """Return the factors of outputs that were fitted together, which share their columns."""
    factorization = solutions[0].factorization
    if factorization is None or not factorization.is_conditional:
        return [_extract_factors(solution) for solution in solutions]
    if not context.layout.grouped_count:  # only another predictor has large categories
        return [_drop_sparse_factor(_extract_factors(solution)) for solution in solutions]

    compression = _DeferredCompression(context, solutions, centring)
    if solutions[0].joint_factorization is not None:
        coef_factor = DeferredCovarianceFactor(partial(compression.get_factor, 0))
        parameter_factor = DeferredCovarianceFactor(partial(compression.get_factor, 1))
        return [OutputFactors(coef_factor, parameter_factor)]
    # The factorisation is large, so it is kept only where `covariance` can use it.
    can_solve = not factorization.is_direct and len(solutions) == 1
    is_small = context.layout.feature_count <= MAX_FEATURES_FOR_HESSIAN + 1
    solve = factorization.solve if can_solve and is_small else None
    return [
        OutputFactors(DeferredCovarianceFactor(partial(compression.get_factor, index), solve))
        for index in range(len(solutions))
    ]


def _extract_factors(solution: SolverResult) -> OutputFactors:
    if solution.factorization is None:
        return OutputFactors()
    edf = solution.penalty.compute_edf(solution.factorization) if solution.edf is None else solution.edf
    if solution.joint_factorization is None:
        return OutputFactors(CovarianceFactor.from_factorization(solution.factorization.materialize(), edf))
    joint = solution.joint_factorization.materialize()
    size = len(solution.coef)
    return OutputFactors(
        CovarianceFactor.from_factorization(joint, edf, slice(size)),
        CovarianceFactor.from_factorization(joint, np.ones_like(joint.scales[size:]), slice(size, None)),
    )


def _drop_sparse_factor(factors: OutputFactors) -> OutputFactors:
    """Make a conditional factor of dense features a plain one. Its dense part is exact, and its sparse part is 0."""
    factor = factors.covariance
    assert factor is not None
    return OutputFactors(replace(factor, sparse_factor=np.zeros((len(factor.scales), 0)), is_conditional=False))


class _DeferredCompression:
    """Compresses the solutions' factors on first use, and then releases the solutions."""

    def __init__(self, context: FitContext, solutions: Sequence[SolverResult], centring: Centring) -> None:
        self._layout = context.layout
        self._statistics = context.feature_statistics
        self._solutions = solutions
        self._centring = centring
        self._factors: list[CovarianceFactor] = []
        self._lock = threading.Lock()

    def get_factor(self, index: int) -> CovarianceFactor:
        """Return the factor of an output. After those comes the factor of any joint parameters."""
        with self._lock:
            if not self._factors:
                with limit_blas_threads():
                    self._factors = self._compress()
                self._solutions = ()
        return self._factors[index]

    def _compress(self) -> list[CovarianceFactor]:
        outputs = [_extract_factors(solution) for solution in self._solutions]
        return compress_factors(
            [output.covariance for output in outputs if output.covariance is not None],
            outputs[0].joint_parameter_factor,
            self._centring,
            get_hessian_structure(self._layout),
            build_level_mean_matrix(self._layout, self._statistics),
        )
