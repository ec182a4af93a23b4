"""The smoothing penalty, and the interface of the estimators of its parameters (docs/method.md)."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy import ndarray as Array
from scipy import linalg

from ...linalg.factorization import Factorization
from ...linalg.quadratic_penalty import BlockDiagonalTransform, QuadraticPenalty, shift_slice
from ...objective.quadratic_model import QuadraticModel
from ..hyperparameter_optimizer import HyperparameterOptimizer, Update
from .base import NewtonStep, Penalty

_SAMPLE_LOG_LAMBDA = -8.0  # an offset from the median reference, which stabilises a sample's fit without bias
_MIN_RELATIVE_DIAGONAL = 1e-9  # of the median; it gives features without rows a finite reference


class ReferenceLogLambda(NamedTuple):
    """The log λ at which a component's penalty on a coefficient equals the Hessian's diagonal entry.

    These are statistics over the component's coefficients, each of the shape (component_count,). Starting values and
    bounds are relative to them, which makes them independent of the data's scale.
    """

    minimum: Array
    median: Array
    maximum: Array

    @classmethod
    def from_diagonal(cls, hessian_diagonal: Array, components: Array) -> ReferenceLogLambda:
        floor = 1.0
        if hessian_diagonal.any():
            floor = _MIN_RELATIVE_DIAGONAL * float(np.median(hessian_diagonal[hessian_diagonal > 0]))
        diagonal = np.maximum(hessian_diagonal, floor)
        statistics = np.empty((3, len(components)))
        for index, component in enumerate(components):
            is_penalized = component > 0
            log_ratios = np.sort(np.log(diagonal[is_penalized] / component[is_penalized]))
            statistics[:, index] = log_ratios[0], log_ratios[len(log_ratios) // 2], log_ratios[-1]
        return cls(*statistics)


@dataclass
class Smoothing(Penalty):
    """½·Σⱼ sⱼ·θⱼ², where coef = to_coef·θ and s = λ·components + dispersion·fixed_strengths.

    θ are the coordinates in which every component of the penalty is diagonal. Each component belongs to one term and
    has one smoothing parameter λ. Masks and strengths have the shape (size,) and refer to θ.
    """

    to_coef: BlockDiagonalTransform
    from_coef: BlockDiagonalTransform
    is_free: Array  # False for the redundant θ, which are fixed
    is_zero: Array  # the fixed θ whose value is 0; a fixed intercept keeps its initial value
    components: Array  # (component_count, size)
    term_features: list[slice]  # of each component's term; a term's last component is the one that makes it flat
    fixed_strengths: Array  # prior precisions that are not estimated
    estimator: SmoothingEstimator
    constant_terms: tuple[slice, ...] = ()
    output: int = 0
    dispersion: float | None = None  # if it is known
    pearson_dispersion: float = 1.0  # the latest estimate of an unknown dispersion; not updated for least squares
    log_lambda: Array | None = None  # (component_count,); None before the first estimate
    estimates_smoothing: bool = True

    def __post_init__(self) -> None:
        self.is_approximate = self.estimator.is_approximate

    @property
    def size(self) -> int:
        return len(self.is_free)

    @property
    def scaled_fixed_strengths(self) -> Array:
        """In the units of the loss, which is the dispersion times the negative log-likelihood."""
        return self.fixed_strengths * (self.dispersion or self.pearson_dispersion)

    def compute_strengths(self, log_lambda: Array) -> Array:
        """Return Σⱼ λⱼ·components[j] plus the fixed strengths, of the shape (size,)."""
        return np.asarray(np.exp(log_lambda) @ self.components + self.scaled_fixed_strengths)

    @cached_property
    def quadratic_part(self) -> QuadraticPenalty:  # type: ignore[override]
        if self.log_lambda is None:
            return QuadraticPenalty(None, self.from_coef)
        return QuadraticPenalty(self.compute_strengths(self.log_lambda), self.from_coef)

    @property
    def smoothing_optimizer(self) -> SmoothingEstimator | None:
        return self.estimator if self.estimates_smoothing else None

    def solve_subproblem(self, model: QuadraticModel, factorization: Factorization | None = None) -> NewtonStep:
        if self.log_lambda is None:
            return self.estimator.update(self, model).value
        if factorization is None:
            return self.solve_transformed(model, self.transform_model(model))
        direction, decrement = model.compute_newton_step(factorization, self.quadratic_part)
        return NewtonStep(direction, decrement, factorization, self)

    def transform_model(self, model: QuadraticModel) -> QuadraticModel:
        """Return the model as a function of θ."""
        model.require_finite()
        transpose = self.to_coef.T
        return replace(
            model,
            expansion_point=self.from_coef @ model.expansion_point,
            gradient=transpose @ model.gradient,
            hessian=model.hessian.transform(self.to_coef),
            # The new Hessian's own diagonal could cancel to rounding error, which scaling by it would magnify.
            hessian_diagonal=transpose**2 @ model.hessian_diagonal,
            r_factor=None if model.r_factor is None else model.hessian.transform_r_factor(model.r_factor, self.to_coef),
        )

    def solve_transformed(
        self, model: QuadraticModel, theta_model: QuadraticModel, theta_factorization: Factorization | None = None
    ) -> NewtonStep:
        """Solve the subproblem, given `theta_model = transform_model(model)` and optionally its factorisation."""
        if theta_factorization is None:
            theta_factorization = theta_model.factorize(QuadraticPenalty(self.quadratic_part.strengths), self.is_free)
        factorization = theta_factorization.map_rows(self.to_coef)
        direction, decrement = model.compute_newton_step(factorization, self.quadratic_part)
        return NewtonStep(direction, decrement, factorization, self)

    def project(self, coef: Array) -> Array:
        return self.to_coef @ np.where(self.is_zero, 0, self.from_coef @ coef)

    def with_output(self, output: int) -> Smoothing:
        return self if output == self.output else replace(self, output=output)

    def with_dispersion(self, dispersion: float | None) -> Smoothing:
        """Replace the dispersion if it is a known one, and restart the estimation of λ."""
        return replace(
            self,
            dispersion=dispersion if self.dispersion else None,
            estimator=replace(self.estimator, update_count=0),
            estimates_smoothing=True,
        )

    def with_pearson_dispersion(self, model: QuadraticModel) -> Smoothing:
        dispersion = model.pearson_chi2 / max(self.estimator.observation_count - self.estimator.edf, 1)
        return replace(self, pearson_dispersion=dispersion) if 0 < dispersion < np.inf else self

    def with_fixed_smoothing(self) -> Smoothing:
        return replace(self, estimates_smoothing=False)

    def with_sample_smoothing(self, model: QuadraticModel) -> Smoothing:
        reference = ReferenceLogLambda.from_diagonal(self.to_coef.T**2 @ model.hessian_diagonal, self.components)
        log_lambda = reference.median + _SAMPLE_LOG_LAMBDA
        return replace(self.with_pearson_dispersion(model), log_lambda=log_lambda, estimates_smoothing=False)

    def with_initial_log_lambda(self, log_lambda: Array) -> Smoothing:
        """Warm-start the estimator. A component with NaN gets the estimator's default."""
        return replace(self, estimator=replace(self.estimator, start=log_lambda))

    def stack(self, others: Sequence[Smoothing], *, is_shared: bool) -> Smoothing:
        penalties = [self, *others]
        *offsets, _ = itertools.accumulate((penalty.size for penalty in penalties), initial=0)
        if is_shared:
            components = np.hstack([penalty.components for penalty in penalties])
            term_features = self.term_features
        else:
            components = linalg.block_diag(*(penalty.components for penalty in penalties))
            term_features = [
                shift_slice(features, offset)
                for penalty, offset in zip(penalties, offsets, strict=True)
                for features in penalty.term_features
            ]
        return replace(
            self,
            to_coef=_stack_transforms([penalty.to_coef for penalty in penalties], offsets),
            from_coef=_stack_transforms([penalty.from_coef for penalty in penalties], offsets),
            is_free=np.concatenate([penalty.is_free for penalty in penalties]),
            is_zero=np.concatenate([penalty.is_zero for penalty in penalties]),
            components=components,
            term_features=term_features,
            fixed_strengths=np.concatenate([penalty.fixed_strengths for penalty in penalties]),
            estimator=self.estimator.extend_to_stack(len(components)),
        )

    def split(self, parts: Sequence[Smoothing], *, is_shared: bool) -> list[Smoothing]:
        assert self.log_lambda is not None
        if is_shared:
            log_lambdas = [self.log_lambda] * len(parts)
        else:
            log_lambdas = np.split(self.log_lambda, np.cumsum([len(part.components) for part in parts[:-1]], dtype=int))
        return [
            replace(part, log_lambda=log_lambda, dispersion=self.dispersion)
            for part, log_lambda in zip(parts, log_lambdas, strict=True)
        ]

    def append_unpenalized(self, count: int) -> Smoothing:
        return replace(
            self,
            is_free=np.append(self.is_free, np.ones(count, bool)),
            is_zero=np.append(self.is_zero, np.zeros(count, bool)),
            components=np.pad(self.components, ((0, 0), (0, count))),
            fixed_strengths=np.append(self.fixed_strengths, np.zeros(count)),
            estimator=self.estimator.extend_to_stack(len(self.components)),
        )

    def drop_unpenalized(self, original: Smoothing) -> Smoothing:
        return replace(original, log_lambda=self.log_lambda, dispersion=self.dispersion)


def _stack_transforms(transforms: Sequence[BlockDiagonalTransform], offsets: Sequence[int]) -> BlockDiagonalTransform:
    blocks = tuple(
        (shift_slice(features, offset), block)
        for transform, offset in zip(transforms, offsets, strict=True)
        for features, block in transform.blocks
    )
    return BlockDiagonalTransform(blocks)


@dataclass(frozen=True, kw_only=True)
class SmoothingEstimator(HyperparameterOptimizer[Smoothing, QuadraticModel, NewtonStep]):
    """Estimates λ from a quadratic model, and solves the subproblem at the estimate.

    For a loss that is not quadratic, each Newton iteration does this once, with the working model: the performance
    iteration of Gu (1992), "Cross-validating non-Gaussian data". The returned penalty holds the estimator's new state.
    """

    observation_count: float
    is_least_squares: bool  # the quadratic model is then the exact loss, and the dispersion is estimated with λ
    start: Array | None = None  # log λ for the next update
    update_count: int = 0
    edf: float = 0.0  # of the latest step, for Pearson's estimate of the dispersion

    is_approximate = False  # whether it estimates λ only as precisely as predictions need

    def update(self, penalty: Smoothing, model: QuadraticModel) -> Update[NewtonStep]:
        if penalty.dispersion or self.is_least_squares:
            step = self._estimate(penalty, model, penalty.dispersion)
        else:  # standard errors use Pearson's dispersion, so λ does too
            penalty = penalty.with_pearson_dispersion(model)
            step = self._estimate(penalty, model, penalty.pearson_dispersion)
            assert isinstance(step.penalty, Smoothing)
            estimator = step.penalty.estimator.with_edf(step)
            step = step._replace(penalty=replace(step.penalty, estimator=estimator))
        assert isinstance(step.penalty, Smoothing)
        return Update(step, step.decrement, step.penalty.estimator.get_tolerance(model))

    @property
    def has_converged(self) -> bool:
        """False if the latest update stopped at its iteration limit while λ was still changing."""
        return True

    def with_edf(self, step: NewtonStep) -> Self:
        """Return the estimator with the `edf` of the step that it has just computed."""
        return replace(self, edf=float(step.penalty.compute_edf(step.factorization).sum()))

    @abstractmethod
    def _estimate(self, penalty: Smoothing, model: QuadraticModel, dispersion: float | None) -> NewtonStep:
        """Return the Newton step under new λ. `dispersion` is None if it must be estimated with λ."""

    def get_tolerance(self, model: QuadraticModel) -> float:
        """Return the Newton decrement below which λ needs no more updates, although the fit has not converged."""
        return 0.0

    def extend_to_stack(self, component_count: int) -> Self:
        """Return the estimator for a stacked penalty, whose first predictor is this one's."""
        if self.start is None:
            return self
        return replace(self, start=np.append(self.start, np.full(component_count - len(self.start), np.nan)))
