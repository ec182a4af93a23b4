"""The ridge penalty on the reported coefficients. At strength 0, it only fixes redundant coefficients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ...linalg.factorization import Factorization
from ...linalg.quadratic_penalty import QuadraticPenalty, shift_slice
from ...objective.quadratic_model import QuadraticModel
from ..reparameterization import Reparameterization
from .base import NewtonStep, Penalty


@dataclass
class Ridge(Penalty):
    """½·strength·‖reported coefficients‖², without the intercept.

    Without a penalty, every term whose features sum to 1 can represent the constant, so that several such terms are
    collinear. One coefficient of each, except in the largest, is then fixed. That does not restrict η.
    """

    quadratic_part: QuadraticPenalty
    size: int
    constant_terms_by_predictor: tuple[tuple[slice, ...], ...] = ((),)
    is_null_prior: bool = False  # see `with_null_prior`

    def __post_init__(self) -> None:
        self.constant_terms = self.constant_terms_by_predictor[0]

    @classmethod
    def from_strength(cls, reparameterization: Reparameterization, strength: float) -> Ridge:
        layout = reparameterization.layout
        if not strength:
            constant_terms = tuple(term.features for term in layout.terms if term.sums_to_one)
            return cls(QuadraticPenalty(), layout.feature_count, (constant_terms,))
        strengths = np.full(layout.feature_count, float(strength))
        if layout.has_intercept:
            strengths[0] = 0
        return cls(QuadraticPenalty(strengths, reparameterization.matrix), layout.feature_count)

    def with_null_prior(self, strengths: Array) -> Ridge:
        """Give a ridge of strength 0 a prior on some coefficients, each of which removes one null direction.

        That changes no η of the training rows, and makes the variances in those directions finite.
        """
        return replace(self, quadratic_part=QuadraticPenalty(strengths), is_null_prior=True)

    def solve_subproblem(self, model: QuadraticModel, factorization: Factorization | None = None) -> NewtonStep:
        if factorization is None:
            factorization = model.factorize(self.quadratic_part, self._mark_free(model.hessian_diagonal))
        direction, decrement = model.compute_newton_step(factorization, self.quadratic_part)
        return NewtonStep(direction, decrement, factorization, self)

    def _find_collinear_terms(self) -> list[tuple[tuple[slice, ...], slice]]:
        """Return each predictor's collinear terms, and the largest. Leaving it free minimises the condition number."""
        return [
            (terms, max(terms, key=lambda features: features.stop - features.start))
            for terms in self.constant_terms_by_predictor
            if len(terms) > 1
        ]

    def _mark_free(self, hessian_diagonal: Array) -> Array | None:
        """Return the mask of free coefficients, or None for all. A term fixes the one with the largest diagonal."""
        collinear_terms = self._find_collinear_terms()
        if not collinear_terms:
            return None
        is_free = np.ones(len(hessian_diagonal), bool)
        for terms, largest in collinear_terms:
            for features in terms:
                if features != largest:
                    is_free[features.start + hessian_diagonal[features].argmax()] = False
        return is_free

    def compute_edf(self, factorization: Factorization) -> Array:
        edf = factorization.compute_edf(self.quadratic_part)
        if self.is_null_prior:
            edf[self.quadratic_part.strengths != 0] = 0  # exactly, where the variances are estimates
        for terms, largest in self._find_collinear_terms():  # the constant is reported in the first term
            edf[largest.start] -= 1
            edf[terms[0].start] += 1
        return edf

    def with_sample_smoothing(self, model: QuadraticModel) -> Ridge:
        return replace(self, constant_terms_by_predictor=((),))  # the sample's proximal term determines the constants

    def stack(self, others: Sequence[Ridge], *, is_shared: bool) -> Ridge:
        ridges = [self, *others]
        *offsets, size = itertools.accumulate((ridge.size for ridge in ridges), initial=0)
        constant_terms = tuple(
            tuple(shift_slice(features, offset) for features in terms)
            for ridge, offset in zip(ridges, offsets, strict=True)
            for terms in ridge.constant_terms_by_predictor
        )
        if self.quadratic_part.strengths is None:
            return Ridge(QuadraticPenalty(), size, constant_terms)
        strengths = np.zeros(size)
        for ridge, offset in zip(ridges, offsets, strict=True):
            if ridge.quadratic_part.strengths is not None:
                strengths[offset : offset + ridge.size] = ridge.quadratic_part.strengths
        return Ridge(QuadraticPenalty(strengths, _stack_transforms(ridges)), size, constant_terms)

    def append_unpenalized(self, count: int) -> Ridge:
        return self.stack([Ridge(QuadraticPenalty(), count)], is_shared=False)


def _stack_transforms(ridges: Sequence[Ridge]) -> Any:
    """Return the sparse block-diagonal matrix of their transforms, or None for the identity."""
    transforms = [ridge.quadratic_part.transform for ridge in ridges]
    if all(transform is None for transform in transforms):
        return None
    blocks = [
        scipy.sparse.eye_array(ridge.size) if transform is None else scipy.sparse.csr_array(transform)
        for ridge, transform in zip(ridges, transforms, strict=True)
    ]
    return scipy.sparse.block_diag(blocks, "csr")
