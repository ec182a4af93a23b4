"""Ordered classes, by the proportional odds model: McCullagh (1980), "Regression models for ordinal data"."""

import functools
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_finite_array
from ..kernels.elementary import exp_negative, log1p_unit
from ..kernels.losses import Loss, dot, get_gradient_slot, get_hessian_slot, get_scratch_slot
from ..kernels.runtime.compiler import inlined, prefer_wide_vectors, routine
from ..kernels.runtime.records import (
    ETA,
    LOSS_FUNCTION,
    TARGET,
    WEIGHT,
    WORK,
    call_loss,
    get_arguments,
    get_loss_parameters,
)
from ..sources.levels import Level
from ..sources.weights import WeightSummary
from .base import TargetSummary
from .bernoulli import compute_bernoulli_loss
from .classes import ClassFamily, impute_empty_classes
from .links import LOGIT, Link
from .structure import ClassOdds

_BERNOULLI_LOSS = compute_bernoulli_loss.slot


@functools.cache
def _list_hessian_entries(predictor_count: int) -> Array:
    """A threshold is coupled only with η and its neighbours, so a row's Hessian has O(K) entries (j, k)."""
    j, k = np.tril_indices(predictor_count)
    return np.flatnonzero((k == 0) | (k >= j - 1))


@inlined
def _get_hessian_slot(predictor_count: int, j: int, k: int) -> int:
    """Locate an entry of `_list_hessian_entries`. From j = 2 on, each row has three: k = 0, j − 1 and j."""
    position = j + k if j < 2 else 3 * j - 1 - min(j - k, 2)
    return int(get_hessian_slot(predictor_count, 0, 0)) + position


@inlined
def _fill(out: Array, value: float, row_count: int) -> None:
    for i in range(row_count):
        out[i] = value


@inlined
def _add_scaled(out: Array, factor: float, values: Array, row_count: int) -> None:
    for i in range(row_count):
        out[i] += factor * values[i]


@inlined
def _add_difference_term(
    tile: Array,
    predictor_count: int,
    j: int,
    k: int,
    gradient: Array,
    hessian: Array,
    with_hessian: bool,
    row_count: int,
) -> None:
    """Add the derivatives of a function of (predictor k − predictor j), where k < j. The index −1 is the constant 0."""
    if j >= 0:
        _add_scaled(tile[get_gradient_slot(predictor_count, j)], -1.0, gradient, row_count)
    if k >= 0:
        _add_scaled(tile[get_gradient_slot(predictor_count, k)], 1.0, gradient, row_count)
    if with_hessian and j >= 0:
        _add_scaled(tile[_get_hessian_slot(predictor_count, j, j)], 1.0, hessian, row_count)
    if with_hessian and k >= 0:
        _add_scaled(tile[_get_hessian_slot(predictor_count, k, k)], 1.0, hessian, row_count)
    if with_hessian and j >= 0 and k >= 0:
        mixed_hessian = tile[_get_hessian_slot(predictor_count, j, k)]
        for i in range(row_count):
            mixed_hessian[i] = -hessian[i]


@routine(LOSS_FUNCTION, calls=(compute_bernoulli_loss,))
def compute_ordinal_loss(job: Array, tile: Array, row_count: int) -> float:
    """For class c: ℓ = −log σ(θ_c − η) − log σ(η − θ_{c−1}) − log(1 − exp(θ_{c−1} − θ_c)), with θ_{−1}, θ_last = ∓∞.

    The predictors are η and the thresholds. If there is one too few, θ₀ is fixed at 0 and η's intercept replaces it.
    The first parameter is the number of classes. A fit appends, for each class, the fraction of every row that counts
    as that class: it is positive for a class without rows, whose thresholds would otherwise cross.
    """
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    predictor_count = arguments.predictor_count
    if predictor_count == 1:
        return float(call_loss(_BERNOULLI_LOSS, (job, tile, row_count)))
    parameters = get_loss_parameters(job)
    class_count = int(parameters[0])
    fixed_count = class_count - predictor_count
    has_fractions = len(parameters) > 1
    with_hessian = arguments.with_hessian != 0
    y = tile[TARGET]
    sample_weight = tile[WEIGHT]
    eta = tile[ETA]
    losses = tile[WORK]
    gradient = tile[get_scratch_slot(tile, 0)]
    hessian = tile[get_scratch_slot(tile, 1)]

    _fill(losses, 0.0, row_count)
    for k in range(predictor_count):
        _fill(tile[get_gradient_slot(predictor_count, k)], 0.0, row_count)
        if with_hessian:
            _fill(tile[_get_hessian_slot(predictor_count, k, k)], 0.0, row_count)

    previous_predictor, previous_threshold = -1, 0.0
    for c in range(class_count - 1):  # the threshold between the classes c and c + 1
        predictor = c + 1 - fixed_count if c >= fixed_count else -1
        threshold = tile[ETA + predictor, 0] if predictor >= 0 else 0.0
        lower_fraction = parameters[1 + c] if has_fractions else 0.0
        upper_fraction = parameters[2 + c] if has_fractions else 0.0
        for i in range(row_count):
            lower_indicator = 1.0 if y[i] == c else lower_fraction
            upper_indicator = 1.0 if y[i] == c + 1 else upper_fraction
            margin = eta[i] - threshold
            odds = exp_negative(-abs(margin))
            larger = 1.0 / (1.0 + odds)
            smaller = odds * larger
            upper_probability = smaller if margin < 0.0 else larger
            lower_probability = larger if margin < 0.0 else smaller
            weight = sample_weight[i]
            gradient[i] = weight * (lower_indicator * upper_probability - upper_indicator * lower_probability)
            hessian[i] = weight * (lower_indicator + upper_indicator) * smaller * larger
            linear_part = margin * (-upper_indicator if margin < 0.0 else lower_indicator)
            losses[i] += (lower_indicator + upper_indicator) * log1p_unit(odds) + linear_part
        _add_difference_term(tile, predictor_count, predictor, 0, gradient, hessian, with_hessian, row_count)

        if c > 0:  # the term of class c's two thresholds
            gap = threshold - previous_threshold
            if not gap > 0.0:
                return math.inf
            gap_loss = -math.log(-math.expm1(-gap))
            gap_gradient = 1.0 / math.expm1(gap)
            for i in range(row_count):
                lower_indicator = 1.0 if y[i] == c else lower_fraction
                gradient[i] = sample_weight[i] * lower_indicator * gap_gradient
                hessian[i] = gradient[i] * (1.0 + gap_gradient)
                losses[i] += lower_indicator * gap_loss
            _add_difference_term(
                tile, predictor_count, predictor, previous_predictor, gradient, hessian, with_hessian, row_count
            )
        previous_predictor, previous_threshold = predictor, threshold

    value: float = dot(sample_weight, losses, row_count)
    return math.inf if math.isnan(value) else value


@dataclass(frozen=True, repr=False)
class Ordinal(ClassFamily):
    """Ordered classes with proportional odds: P(y ≤ k) = σ(θₖ − η).

    `predict` has a column for each class. The thresholds θ take the role of the intercept, whose entry in `coef` is 0.
    A plain sample's parameter is the classes' probabilities.

    Parameters
    ----------
    classes : list, optional
        From the lowest to the highest. By default the order of an ordered categorical, or sorted numbers.
    thresholds : tuple of float, optional
        A fit estimates them, and `model.family.thresholds` holds the estimates.

    Examples
    --------
    >>> import fastphi as fp
    >>> model = fp.fit(fp.Linear(), [0, 0, 0, 1, 1, 1, 1], [1, 2, 3, 1, 2, 3, 3], family="ordinal")
    >>> model.predict([0]).round(2)
    array([[0.35, 0.3 , 0.35]])
    """

    thresholds: Any = field(default=None, kw_only=True, repr=False)

    kernel = compute_ordinal_loss
    absorbs_intercept = True

    def validate_arguments(self) -> dict[str, Any]:
        arguments = super().validate_arguments()
        if self.thresholds is None:
            return arguments
        if self.classes is None:
            raise ValueError("thresholds requires classes; a fit estimates the thresholds, so omit them")
        thresholds = check_finite_array("thresholds", self.thresholds, (len(arguments["classes"]) - 1,))
        if (np.diff(thresholds) < 0).any():
            raise ValueError(f"thresholds must be increasing, not {thresholds.tolist()}")
        return arguments | {"thresholds": tuple(thresholds.tolist())}

    def bind_labels(self, labels: list[Level], declared_order: tuple[Level, ...]) -> Self:
        if declared_order:
            observed_labels = set(labels)
            return replace(self, classes=[label for label in declared_order if label in observed_labels])
        if any(isinstance(label, str) for label in labels):
            raise ValueError(
                f"y has the text labels {labels[:20]}, whose order is unknown; "
                "pass family=Ordinal(classes=[lowest, ..., highest]), or make y an ordered categorical"
            )
        return replace(self, classes=labels)

    @property
    def joint_parameter_count(self) -> int:
        return 1 if self.classes is None else len(self.classes) - 1

    def get_joint_parameters(self) -> dict[str, float]:
        labels = [f"threshold {lower}|{upper}" for lower, upper in itertools.pairwise(self.classes)]
        return dict(zip(labels, self.thresholds, strict=True))

    def with_joint_parameters(self, values: Array) -> Self:
        return replace(self, thresholds=values)

    @property
    def link_function(self) -> Link:
        return LOGIT._replace(effect_label="effect on the log-odds of a higher class")

    def compute_mean(self, eta: Array) -> Array:
        """Return the probabilities, with the classes along a new last axis."""
        bounds = np.array([-np.inf, *self.thresholds, np.inf])
        margins = bounds - np.asarray(eta)[..., None]
        # σ(a) − σ(b) = σ(a)·σ(−b)·(1 − exp(b − a)), which does not cancel in the tails.
        gap_factors = -np.expm1(-np.diff(bounds))
        return np.asarray(special.expit(margins[..., 1:]) * special.expit(-margins[..., :-1]) * gap_factors)

    def get_plausible_range(self, low: float, high: float) -> tuple[float, float]:
        min_margin, max_margin = super().get_plausible_range(low, high)
        if self.thresholds is None:
            return -math.inf, math.inf
        return self.thresholds[0] + min_margin, self.thresholds[-1] + max_margin

    def get_class_odds(self, class_index: int) -> ClassOdds:
        thresholds = np.array(self.thresholds)
        unit_vectors = np.eye(len(thresholds))
        if class_index == 0:
            return ClassOdds(np.ones((1, 1)), -thresholds[:1], -unit_vectors[:1])
        if class_index == len(thresholds):
            return ClassOdds(-np.ones((1, 1)), thresholds[-1:], unit_vectors[-1:])
        # With lower and upper thresholds b < a, the odds are (exp(η − a) + exp(b − η) + 2·exp(b − a))/(1 − exp(b − a)).
        lower, upper = thresholds[class_index - 1 : class_index + 1]
        lower_vector, upper_vector = unit_vectors[class_index - 1 : class_index + 1]
        gap = upper - lower
        gap_vector = upper_vector - lower_vector
        gap_factor = -math.expm1(-gap)
        constants = np.array([-upper, lower, math.log(2) - gap]) - math.log(gap_factor)
        jacobian = np.array([-upper_vector, lower_vector, -gap_vector]) - gap_vector * math.exp(-gap) / gap_factor
        return ClassOdds(np.array([[1.0], [-1.0], [0.0]]), constants, jacobian)

    @property
    def kernel_parameters(self) -> tuple[float]:
        return (float(len(self.classes)),)

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        return super().get_loss(use_expected_hessian)._replace(list_hessian_entries=_list_hessian_entries)

    def get_data_parameters(
        self, weight_summary: WeightSummary, class_weights: Array | None, target_unit: float
    ) -> tuple[float, ...]:
        if class_weights is None or class_weights.all():
            return ()
        fractions = np.where(class_weights > 0, 0.0, impute_empty_classes(class_weights) / class_weights.sum())
        return tuple(fractions.tolist())

    def get_initial_candidates(self, targets: TargetSummary, class_weights: Array, mean_offset: Any) -> Array:
        class_weights = impute_empty_classes(class_weights)
        lower_weights = class_weights.cumsum()[:-1]
        upper_weights = class_weights[::-1].cumsum()[::-1][1:]
        return np.append(0.0, np.log(lower_weights / upper_weights) + mean_offset)[None]

    def compute_margin_changes(self, codes: Array, eta: Array, eta_step: Array) -> tuple[Array, Array]:
        """The two margins of class c are θ_c − η and η − θ_{c−1}. The first and last classes have only one."""
        threshold_indices = np.array([codes, codes - 1])
        is_present = (threshold_indices >= 0) & (threshold_indices < self.joint_parameter_count)

        def compute_margins(predictors: Array) -> Array:
            thresholds = np.append(0.0, predictors[1:, 0])[-self.joint_parameter_count :]  # θ₀ may be fixed at 0
            return np.asarray([[1], [-1]] * (thresholds.take(threshold_indices, mode="clip") - predictors[0]))

        margins = compute_margins(eta)
        return np.where(is_present, compute_margins(eta_step), 0.0), special.expit(margins) * special.expit(-margins)

    def build_unsupported_error(self, quantity: str) -> ValueError:
        return ValueError(f"classes are not numbers, so the ordinal family has no {quantity}")
