"""Build the penalty that `penalty="auto"` gives a bound basis (docs/method.md)."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..bases import AtomicBasis
from ..bases.lowered import Roughness
from ..engine.layout import DesignLayout
from ..engine.terms import LayoutTerm, build_terms, can_represent, get_random_slope_columns, is_linear
from ..families import Family
from ..linalg.quadratic_penalty import BlockDiagonalTransform
from ..solvers.hyperparameters.average_information import AverageInformationEstimator
from ..solvers.hyperparameters.fellner_schall import FellnerSchallEstimator
from ..solvers.hyperparameters.reml import RemlEstimator
from ..solvers.penalties.smoothing import Smoothing, SmoothingEstimator
from ..sources.chunk import Interval
from ..sources.sampling import MAX_SAMPLE_ROW_COUNT
from ..sources.schema import Key
from .extrapolation import ExtrapolationCheck
from .fallback import is_penalized_by_feature, mark_terms
from .feature_statistics import FeatureStatistics
from .result import TrainingSummary
from .roughness import compute_axis_roughness, select_reference_level
from .specification import Specification

type SmoothingMethod = Literal["reml", "fellner_schall"]

# Where the targets can be separated, every direction also has a prior standard deviation of 10 in η, to keep it finite.
_WEAK_PRECISION = 0.01
_MIN_WEIGHT_SUM = 10  # exposures or numbers of trials with a smaller sum have probably been normalised
# The distance from x = 0 to a column's range, in widths of that range. Beyond it, random slopes and intercepts that are
# independent at x = 0 are implausible.
_MAX_ORIGIN_DISTANCE = 2


def get_smoothing_error(family: Family, summary: TrainingSummary) -> str | None:
    """Return the reason why these rows cannot be smoothed, if there is one."""
    if family.has_dispersion or summary.weight_sum >= min(_MIN_WEIGHT_SUM, summary.row_count / 2):
        return None
    return (
        f"the weights of the {summary.row_count:,} rows sum to {summary.weight_sum:.3g}, but smoothing the "
        f"{family.name} family takes sample_weight as exposures or numbers of trials; scale them to those, or to a "
        "mean of 1"
    )


def get_weak_precision(family: Family) -> float:
    """Return the prior precision that every penalised coefficient has in addition to its estimated one."""
    return _WEAK_PRECISION if family.can_separate else 0.0


def select_uncentred_columns(specification: Specification, ranges: dict[Key, Interval]) -> tuple[Key, ...]:
    """Return the columns whose random slopes are independent of the random intercepts at x = 0, as in lme4's `x || g`.

    The other columns are centred, so that the independence holds at the middle of their range. These are columns far
    from 0, such as years or dates, and columns in no fixed term, whose slopes are not deviations from a mean slope.
    """
    if specification.penalty != "auto":
        return ()
    terms = build_terms(specification.basis, specification.intercept, False)
    fixed_columns = {key for term in terms if not term.has_shrunk_category for atom in term.atoms for key in atom.keys}
    slope_columns = fixed_columns & {*get_random_slope_columns(term) for term in terms}
    return tuple(
        key
        for key, (lower, upper) in ranges.items()
        if key in slope_columns and max(lower, -upper) <= _MAX_ORIGIN_DISTANCE * (upper - lower)
    )


def build_smoothing_penalty(
    layout: DesignLayout,
    specification: Specification,
    summary: TrainingSummary,
    statistics: FeatureStatistics,
    method: SmoothingMethod = "reml",
) -> Smoothing:
    """Return the penalty, whose smoothing parameters `method` will estimate."""
    family = specification.family
    error = get_smoothing_error(family, summary)
    if error:
        raise ValueError(error)
    builder = _PenaltyBuilder(layout, specification, summary.ranges, statistics)
    for term_index, term in enumerate(layout.terms):
        if term.atoms:
            builder.add_term(term_index)

    observation_count = summary.weight_summary.observation_count
    estimator: SmoothingEstimator
    if method == "reml":
        is_smoothed = mark_terms(layout, [term for term in layout.terms if term.features in builder.term_features])
        check = ExtrapolationCheck(layout, family, summary, statistics.means, is_smoothed)
        # An iterative Hessian has no determinant or exact traces.
        estimator_type = AverageInformationEstimator if layout.is_iterative else RemlEstimator
        estimator = estimator_type(
            observation_count=observation_count,
            is_least_squares=family.is_least_squares,
            find_constraints=check.find_violated_constraints,
        )
    else:
        estimator = FellnerSchallEstimator(
            observation_count=observation_count,
            is_least_squares=family.is_least_squares,
            allows_overdispersion=family.is_count,
            starts_from_sample=observation_count > MAX_SAMPLE_ROW_COUNT,
        )

    is_zero = ~builder.is_free
    if layout.has_intercept:  # if it is not free, it keeps its initial value
        is_zero[0] = False
    fixed_terms = [term for term in layout.terms if not specification.is_random(term.definition)]
    return Smoothing(
        to_coef=BlockDiagonalTransform(tuple(builder.to_coef_blocks)),
        from_coef=BlockDiagonalTransform(tuple(builder.from_coef_blocks)),
        is_free=builder.is_free,
        is_zero=is_zero,
        components=builder.stack_components(),
        term_features=builder.term_features,
        fixed_strengths=np.where(builder.is_free, builder.fixed_strengths, 0),
        estimator=estimator,
        constant_terms=tuple(term.features for term in fixed_terms if term.sums_to_one),
        dispersion=family.get_dispersion(summary.weight_summary),
    )


class _PenaltyBuilder:
    """Collects the fields of a `Smoothing`, term by term."""

    def __init__(
        self,
        layout: DesignLayout,
        specification: Specification,
        ranges: dict[Key, Interval],
        statistics: FeatureStatistics,
    ) -> None:
        self._layout = layout
        self._specification = specification
        self._ranges = ranges
        self._statistics = statistics
        self._is_penalized = _mark_penalized(specification, layout)
        self._constant_candidates = _list_constant_candidates(layout, specification.family, self._is_penalized)
        self._constant_category = next(iter(self._constant_candidates), None)
        self._random_columns = {
            _get_numeric_columns(term) for term in layout.terms if specification.is_random(term.definition)
        }
        self._spanned = [term.atoms for term in layout.terms]  # the products of atoms that some term represents
        if self._constant_category is not None:
            self._spanned.append(())

        self.to_coef_blocks: list[tuple[slice, Any]] = []
        self.from_coef_blocks: list[tuple[slice, Any]] = []
        self._components: list[Array] = []  # each over its term's features
        self.term_features: list[slice] = []
        self.is_free = np.ones(layout.feature_count, bool)
        self.fixed_strengths = _compute_weak_ridge(specification, layout, self._is_penalized)
        if layout.has_intercept:
            self.is_free[0] = self._constant_category is None
            self.fixed_strengths[0] = 0

    def add_term(self, term_index: int) -> None:
        term = self._layout.terms[term_index]
        is_random = self._specification.is_random(term.definition)
        is_penalized = self._is_penalized[term.features]
        keeps_levels = is_random or term is self._constant_category or self._layout.is_grouped(term)
        level_mask = None if keeps_levels else is_penalized
        axes = [
            compute_axis_roughness(self._layout, term_index, axis, self._ranges, self._statistics, level_mask)
            for axis in range(len(term.factors))
        ]
        if not is_random and _get_numeric_columns(term) in self._random_columns:
            axes = [_drop_first_order_penalty(roughness) for roughness in axes]

        if term.atoms[0].is_categorical and is_penalized_by_feature(term) and axes[0].directions is not None:
            # Its coordinates are the constant, and then each other level's contrast with the reference level.
            reference = select_reference_level(self._statistics.means[term.features], is_penalized)
            contrast_strengths = np.delete(self.fixed_strengths[term.features], reference)
            self.fixed_strengths[term.features] = np.append(0, contrast_strengths)
        if any(roughness.directions is not None for roughness in axes):
            self._add_transform(term, axes)
        self._remove_redundant_margins(term, axes)
        if keeps_levels and any(term is other for other in self._constant_candidates[1:]):
            self._fix_reference_level(term)
        if is_penalized.all():
            self._add_components(term, axes, is_random=is_random)

    def stack_components(self) -> Array:
        """Return the components as a matrix (component_count, features)."""
        components = np.zeros((len(self._components), self._layout.feature_count))
        for row, features, values in zip(components, self.term_features, self._components, strict=True):
            row[features] = values
        return components

    def _fix_reference_level(self, term: LayoutTerm) -> None:
        """Fix one level of a large fixed category at 0, since `_constant_category` represents its constant."""
        reference = select_reference_level(self._statistics.means[term.features], self._is_penalized[term.features])
        self.is_free[term.features][reference] = False

    def _add_transform(self, term: LayoutTerm, axes: Sequence[Roughness]) -> None:
        """Add the Kronecker product of the axes' directions. The levels of a large category share one small block."""
        category_count = len(term.definition.categories) if self._layout.is_grouped(term) else 0
        directions = [
            np.eye(factor.feature_count) if roughness.directions is None else roughness.directions
            for factor, roughness in zip(term.factors[category_count:], axes[category_count:], strict=True)
        ]
        inverses = [np.linalg.inv(matrix) for matrix in directions]
        for blocks, matrices in ((self.to_coef_blocks, directions), (self.from_coef_blocks, inverses)):
            block = functools.reduce(np.kron, matrices)
            if category_count:
                block = scipy.sparse.kron(scipy.sparse.eye_array(term.definition.level_count), block, "csr")
            blocks.append((term.features, block))

    def _remove_redundant_margins(self, term: LayoutTerm, axes: Sequence[Roughness]) -> None:
        """Fix at 0 the term's lower-order margins that another term represents, which makes the fit identifiable."""
        shape = _get_shape(term)
        for atoms, index in _iter_margins(term, axes):
            if any(can_represent(spanned, atoms, by_size=True) for spanned in self._spanned):
                self.is_free[term.features].reshape(shape)[index] = False
                continue
            self._spanned.append(atoms)
            if not atoms:  # this is the model's constant, which has no prior
                self.fixed_strengths[term.features].reshape(shape)[index] = 0

    def _add_components(self, term: LayoutTerm, axes: Sequence[Roughness], *, is_random: bool) -> None:
        """Add each axis's second-order penalty, a ridge for random effects, and last the first-order penalties' sum.

        The last two together cover every direction, so that a term can vanish. A product's penalties are those of a
        tensor product smooth: Wood (2006), "Low-rank scale-invariant tensor product smooths for generalized additive
        mixed models".
        """
        shape = _get_shape(term)
        penalties = [
            _broadcast_penalty(roughness.second_order_penalty, axis, shape) for axis, roughness in enumerate(axes)
        ]
        first_order = np.zeros(shape)
        for axis, roughness in enumerate(axes):
            first_order += _broadcast_penalty(roughness.first_order_penalty, axis, shape)
        if any(roughness.ridge is not None for roughness in axes):
            ridge = (first_order == 0).astype(float)
            penalties += _split_by_column(term, ridge) if is_random else [ridge]
        penalties.append(first_order)

        for penalty in penalties:
            component = np.where(self.is_free[term.features], penalty.ravel(), 0)
            if component.any():
                self._components.append(component)
                self.term_features.append(term.features)


def _get_shape(term: LayoutTerm) -> tuple[int, ...]:
    return tuple(factor.feature_count for factor in term.factors)


def _get_numeric_columns(term: LayoutTerm) -> frozenset[Key]:
    return frozenset(key for atom in term.atoms if not atom.is_categorical for key in atom.keys)


def _iter_margins(
    term: LayoutTerm, axes: Sequence[Roughness]
) -> Iterator[tuple[tuple[AtomicBasis, ...], tuple[slice, ...]]]:
    """Yield each part of a term that is constant along some axes: the atoms that it varies with, and its index in θ."""
    choices: list[list[tuple[AtomicBasis | None, slice]]] = []
    for atom, roughness in zip(term.atoms, axes, strict=True):
        has_constant_direction = atom.sums_to_one and roughness.directions is not None
        choices.append([(None, slice(1)), (atom, slice(1, None))] if has_constant_direction else [(atom, slice(None))])
    for choice in itertools.product(*choices):
        atoms = tuple(atom for atom, _ in choice if atom is not None)
        if len(atoms) < len(term.atoms):
            yield atoms, tuple(index for _, index in choice)


def _broadcast_penalty(strengths: Array | None, axis: int, shape: tuple[int, ...]) -> Array:
    """Extend one axis's diagonal penalty to the whole term, scaled so that its smallest positive entry is 1."""
    if strengths is None or not strengths.any():
        return np.zeros(shape)
    axis_shape = [-1 if other == axis else 1 for other in range(len(shape))]
    return np.broadcast_to(strengths.reshape(axis_shape) / strengths[strengths > 0].min(), shape)


def _split_by_column(term: LayoutTerm, ridge: Array) -> list[Array]:
    """Give each column's random slopes a separate variance, unless `Linear` shrinks its columns together."""
    last_atom = term.atoms[-1]
    if not is_linear(last_atom) or last_atom.is_shrunk:
        return [ridge]
    return [ridge * indicator for indicator in np.eye(ridge.shape[-1])]


def _drop_first_order_penalty(roughness: Roughness) -> Roughness:
    """Penalise only the curvature of a curve about which groups have random curves, as mgcv does beside an `fs` term.

    Its trend is then a fixed effect. The groups' curves would absorb whatever a penalty removed from that trend, which
    biases the population's curve.
    """
    return roughness if roughness.second_order_penalty is None else roughness._replace(first_order_penalty=None)


def _mark_penalized(specification: Specification, layout: DesignLayout) -> Array:
    """Return a mask of the features that get a penalty. It has entire terms, unless `is_penalized_by_feature`."""
    if specification.penalized_features is None:
        is_screened = specification.screened_levels
        mask = np.ones(layout.feature_count, bool) if is_screened is None else ~is_screened
    else:
        mask = specification.penalized_features.copy()
    for term in layout.terms:
        if term.definition.has_shrunk_category or (mask[term.features].any() and not is_penalized_by_feature(term)):
            mask[term.features] = True
    return mask if specification.undetermined_levels is None else mask | specification.undetermined_levels


def _compute_weak_ridge(specification: Specification, layout: DesignLayout, is_penalized: Array) -> Array:
    """Return the strengths that keep separated coefficients finite.

    Each separated level biases the other coefficients in proportion to its strength. So the levels of a term that is
    only partly separated divide one strength among them, and their total bias is that of one level.
    """
    strengths = np.where(is_penalized, get_weak_precision(specification.family), 0.0)
    if specification.penalized_features is None:
        return strengths
    for term in layout.terms:
        is_fixed = term.definition.is_linear_or_categorical and not term.definition.has_shrunk_category
        if is_fixed and not specification.penalized_features[term.features].all():
            strengths[term.features] /= max(1, np.count_nonzero(is_penalized[term.features]))
    if specification.undetermined_levels is not None:  # these have no separated rows left, so they bias nothing
        strengths[specification.undetermined_levels] = get_weak_precision(specification.family)
    return strengths


def _list_constant_candidates(layout: DesignLayout, family: Family, is_penalized: Array) -> list[LayoutTerm]:
    """Return the fixed categories whose levels could represent the constant. The first replaces the intercept.

    Contrasts between a large category's levels would make its Hessian dense. And a prior on only some levels, relative
    to a free intercept or a reference level, would bias the other levels too.
    """
    candidates = []
    for term in layout.terms:
        if not term.atoms or term.atoms != term.definition.categories or term.definition.has_shrunk_category:
            continue
        has_prior = is_penalized[term.features] & family.can_separate
        if not has_prior.all() and (layout.is_grouped(term) or (has_prior.any() and len(term.atoms) == 1)):
            candidates.append(term)
    return sorted(candidates, key=lambda term: (layout.is_grouped(term), len(term.positions)), reverse=True)
