"""Unordered classes, with the softmax of one linear predictor for each class."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
from scipy import linalg, special

from ..kernels.elementary import exp_negative, log_near_one
from ..kernels.losses import Loss, dot, get_gradient_slot, get_hessian_slot, get_scratch_slot
from ..kernels.runtime.compiler import inlined, prefer_wide_vectors, routine
from ..kernels.runtime.records import ETA, LOSS_FUNCTION, TARGET, WEIGHT, WORK, get_arguments
from ..sources.levels import Level
from .base import TargetSummary
from .classes import ClassFamily, impute_empty_classes
from .links import LOGIT, Link
from .structure import ClassOdds


@inlined
def _write_hessian(tile: Array, class_count: int, row_count: int) -> None:
    """Hⱼₖ = −w·pⱼ·pₖ, with p in the slots of η. The diagonal is minus the sum of its row, since 1 − pⱼ would cancel."""
    sample_weight = tile[WEIGHT]
    for j in range(class_count):
        diagonal_j = tile[get_hessian_slot(class_count, j, j)]
        for i in range(row_count):
            diagonal_j[i] = 0.0
        probability_j = tile[ETA + j]
        for k in range(j):
            probability_k = tile[ETA + k]
            diagonal_k = tile[get_hessian_slot(class_count, k, k)]
            off_diagonal = tile[get_hessian_slot(class_count, j, k)]
            for i in range(row_count):
                product = sample_weight[i] * probability_j[i] * probability_k[i]
                off_diagonal[i] = -product
                diagonal_j[i] += product
                diagonal_k[i] += product


@routine(LOSS_FUNCTION)
def compute_multinomial_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = log Σₖ exp(ηₖ) − η_y.

    The row's class and the other classes are summed separately, so a row near certainty keeps its relative precision.
    """
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    class_count = arguments.predictor_count
    y = tile[TARGET]
    sample_weight = tile[WEIGHT]
    max_eta = tile[get_scratch_slot(tile, 0)]
    target_eta = tile[get_scratch_slot(tile, 1)]  # η_y − max η
    target_term = tile[get_scratch_slot(tile, 2)]  # its exponential
    other_terms = tile[get_scratch_slot(tile, 3)]  # the sum of the other classes' exponentials
    work = tile[WORK]

    for i in range(row_count):
        max_eta[i] = -math.inf
        target_eta[i] = target_term[i] = other_terms[i] = 0.0
    for k in range(class_count):
        eta = tile[ETA + k]
        for i in range(row_count):
            max_eta[i] = eta[i] if eta[i] > max_eta[i] else max_eta[i]
    for k in range(class_count):
        eta = tile[ETA + k]
        for i in range(row_count):
            shifted_eta = eta[i] - max_eta[i]
            term = exp_negative(shifted_eta)
            is_target = y[i] == k
            target_eta[i] += shifted_eta if is_target else 0.0
            target_term[i] += term if is_target else 0.0
            other_terms[i] += 0.0 if is_target else term
            eta[i] = term

    for i in range(row_count):
        work[i] = 1.0 / (target_term[i] + other_terms[i])
    for k in range(class_count):
        probability = tile[ETA + k]
        gradient = tile[get_gradient_slot(class_count, k)]
        for i in range(row_count):
            normalizer = work[i]
            other_probability = other_terms[i] * normalizer
            class_probability = probability[i] * normalizer
            probability[i] = class_probability
            gradient[i] = sample_weight[i] * (-other_probability if y[i] == k else class_probability)
    if arguments.with_hessian:
        _write_hessian(tile, class_count, row_count)
    if not arguments.with_value:
        return 0.0

    for i in range(row_count):
        total = target_term[i] + other_terms[i]
        work[i] = log_near_one(total, other_terms[i] + (target_term[i] - 1.0)) - target_eta[i]
    value: float = dot(sample_weight, work, row_count)
    return math.inf if math.isnan(value) else value


@dataclass(frozen=True, repr=False)
class Multinomial(ClassFamily):
    """Two or more classes, with labels of any type. A plain sample's parameter is the classes' probabilities.

    An `offset` has one column for each class. With two classes it may be a vector: the log-odds of the second.

    Parameters
    ----------
    classes : list, optional
        By default the labels in the data, sorted.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Multinomial().mle(["b", "a", "c", "a"])
    array([0.5 , 0.25, 0.25])
    """

    kernel = compute_multinomial_loss
    has_class_outputs = True

    def bind_labels(self, labels: list[Level], declared_order: tuple[Level, ...]) -> Self:
        return replace(self, classes=labels)

    def get_output_count(self, target_count: int) -> int:
        return 2 if self.classes is None else len(self.classes)  # a lower bound, until the classes are known

    @property
    def basis_copy_count(self) -> int:
        return self.get_output_count(1) - 1

    def get_contrasts(self, *, is_sparse: bool) -> Array:
        """Helmert contrasts: the classes' η sum to 0, and a ridge on the free coefficients equals scikit-learn's."""
        class_count = len(self.classes)
        if class_count == 2:  # the free predictor is the log-odds, as for `Bernoulli`
            return np.asarray(linalg.helmert(2).T * np.sqrt(0.5))
        if is_sparse:  # the zeros must be those of the classes' coefficients, and the penalty makes them unique
            return np.eye(class_count)
        return np.asarray(linalg.helmert(class_count).T)

    @property
    def link_function(self) -> Link:
        return LOGIT._replace(effect_label="effect on the log-odds against the average class")

    def compute_mean(self, eta: Array) -> Array:
        """The classes are along the last axis."""
        return special.softmax(eta, -1)

    def get_class_odds(self, class_index: int) -> ClassOdds:
        identity = np.eye(len(self.classes))
        loadings = np.delete(identity, class_index, 0) - identity[class_index]
        return ClassOdds(loadings, np.zeros(len(loadings)), np.zeros((len(loadings), 0)))

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        return Loss(self.kernel, use_expected_hessian=use_expected_hessian, is_shift_invariant=True)

    def get_initial_candidates(self, targets: TargetSummary, class_weights: Array, mean_offset: Any) -> Array:
        eta = np.log(impute_empty_classes(class_weights)) - mean_offset
        return np.asarray(eta - eta.mean())[None]

    def compute_margin_changes(self, codes: Array, eta: Array, eta_step: Array) -> tuple[Array, Array]:
        return eta_step[codes, np.arange(len(codes))] - eta_step, special.softmax(eta, 0)

    def build_unsupported_error(self, quantity: str) -> ValueError:
        return ValueError(f"classes have no order, so the multinomial family has no {quantity}")
