"""The variances of a model's random intercepts and slopes."""

import math

import numpy as np

from ..fitting.result import FitResult
from ..fitting.smoothing_penalty import get_weak_precision
from .decomposition import Effect
from .effects import Effects


def has_variance_component(effect: Effect, result: FitResult) -> bool:
    """Whether the effect's coefficients are i.i.d. under the prior. Those of a random curve are not."""
    term = result.layout.terms[effect.term_index].definition  # `effect.term` also counts the unseen level
    if not (result.specification.is_smoothed and term.has_shrunk_category and term.is_linear_or_categorical):
        return False
    # With `centres_shrunk_levels`, a category of one level has no free coefficient, and so no smoothing parameter.
    return all(estimate.term_statistics[effect.term_index].smoothing_parameters for estimate in result.estimates)


def compute_variance_components(effects: Effects, output: int) -> dict[str, float]:
    """Return the variance of each random term's entries of `coef`, by its label.

    A ridge of strength λ at the dispersion φ is the normal prior of variance φ/λ.
    """
    result = effects.result
    family = effects.inference.family
    # The prior of a model of classes is on the free predictors, and each class's η is a contrast of those.
    contrasts = family.get_contrasts(is_sparse=False)
    squared_loading = 1.0 if contrasts is None else float(np.sum(contrasts[output] ** 2))
    variances = {}
    for label, effect in effects.by_label.items():
        if not has_variance_component(effect, result):
            continue
        feature = effect.features[0]
        index_in_term = feature - result.layout.terms[effect.term_index].features.start
        # A term has one smoothing parameter, or one for each column of its `Linear`.
        smoothing_parameters = result.estimates[output].term_statistics[effect.term_index].smoothing_parameters
        strength = smoothing_parameters[index_in_term % len(smoothing_parameters)]
        dispersion = effects.inference.compute_dispersions()[output]  # 0 for a constant target
        precision = strength / dispersion + get_weak_precision(family) if dispersion else math.inf
        unit_vector = np.eye(1, result.layout.feature_count, feature)[0]
        coefficient_unit = result.reparameterization.compute_magnitudes(unit_vector)[feature]
        variances[label] = float(squared_loading * coefficient_unit**2 / precision)
    return variances
