"""Select the terms of `Auto` by forward selection, in rounds of smoothed fits to a sample (docs/method.md, "Auto")."""

import functools
import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis, Basis, BSpline, Missing
from ..bases.auto import AutoExpansion
from ..bases.base import Product, Sum, concatenate_bases
from ..bases.column_profile import count_levels
from ..bases.main_effects import build_pooled_category
from ..bases.products import learn_combinations
from ..engine.terms import rank_atom
from ..engine.threads import limit_blas_threads
from ..fitting.context import FitContext, prepare_fit
from ..fitting.solving import solve_closed_form, solve_iteratively
from ..fitting.specification import Specification
from ..fitting.strategy import select_strategy
from ..fitting.warm_start import WarmStart
from ..solvers import SolverSettings
from ..sources import Source
from ..sources.local import MemorySource
from .screening import InteractionScreen, Variables, compute_residuals

_logger = logging.getLogger("fastphi")

# With its many terms, `Auto` estimates smoothing parameters only as accurately as predictions need.
AUTO_SMOOTHING_METHOD: Final = "fellner_schall"

_ROUND_SETTINGS = SolverSettings(tol=1e-3, max_iter=30)
_MAX_ROUND_COUNT = 4  # rounds that may change the terms; one more fit follows the last
_MAX_PRODUCT_FEATURES = 1500  # of all the products, summed over the linear predictors

_MIN_SPLINE_SIZE = 4
_MAX_SPLINE_SIZE = 64
_MAX_MARGIN_SIZE = 17  # a *margin* is one factor of a product
_MIN_OBSERVATIONS_PER_FEATURE = 4  # of a main effect's spline
_MIN_PRODUCT_EDF = 0.5  # a product that uses fewer effective degrees of freedom is removed
_MIN_CURVE_EDF = 0.3  # a main effect that uses fewer gets the minimum size


class _GrowthThresholds(NamedTuple):
    """The edf, as a fraction of a term's size, above which the term doubles."""

    curve: float
    product: float


_GROWTH_THRESHOLDS = _GrowthThresholds(curve=0.25, product=0.15)
_SAMPLED_GROWTH_THRESHOLDS = _GrowthThresholds(curve=0.7, product=0.5)  # on many rows a larger term costs much more


class _InteractionRule(NamedTuple):
    """How the interactions of one order are added."""

    # A new product's margins, for each of the four intervals that `_SCORE_BREAKPOINTS` defines.
    spline_sizes: tuple[int, int, int, int]
    max_level_counts: tuple[int, int, int, int]
    max_additions: int  # in one round
    shortlist_discount: float  # subtracted from the minimum log Bayes factor of the shortlist


_SCORE_BREAKPOINTS = 8, 30, 150  # log Bayes factors
_INTERACTION_RULES = frozendict(
    {
        2: _InteractionRule((5, 6, 7, 9), (14, 14, 14, 50), max_additions=8, shortlist_discount=0),
        3: _InteractionRule((3, 3, 4, 5), (8, 8, 8, 8), max_additions=4, shortlist_discount=3),
    }
)
_SHORTLIST_FRACTION = 0.4  # a shortlisted candidate's score exceeds this fraction of the log prior odds against it
_LOG_ODDS_PER_SELECTION = 3  # each selected interaction makes another of its order likelier

type TermEdfs = dict[frozenset[AtomicBasis], float]  # by each term's atoms, averaged over the linear predictors


def select_terms(
    specification: Specification, source: Source, expansion: AutoExpansion
) -> tuple[Specification, WarmStart]:
    """Return the specification with resized main effects and the selected products, and a start for its fit."""
    selector = TermSelector(specification, source, expansion.part_indices)
    max_product_count: float
    if isinstance(expansion.pairs, list):
        max_product_count = 0
        keys = [variable.keys[0] for variable in selector.variables]
        for pair in expansion.pairs:
            selector.add_product(tuple(sorted(map(keys.index, pair))), _SCORE_BREAKPOINTS[-1])
    else:
        max_product_count = math.inf if expansion.pairs == "auto" else int(expansion.pairs)

    sample = selector.sample.chunk
    with limit_blas_threads():
        screen = None
        if max_product_count and len(selector.variables) > 1:
            screen = InteractionScreen(selector.variables, sample)
        for round_index in range(_MAX_ROUND_COUNT + 1):
            context = selector.fit_sample()
            term_edfs = selector.compute_term_edfs(context)
            _logger.debug("Auto, round %d: %d features", round_index, context.layout.feature_count)
            if screen is not None:
                selector.prune_products(term_edfs)
            if round_index == _MAX_ROUND_COUNT:
                break
            # On many rows, a change of size alone is left to the final fit.
            needs_refit = selector.resize_terms(term_edfs) and selector.has_all_rows
            if screen is not None:
                needs_refit |= selector.add_interactions(screen, compute_residuals(context, sample), max_product_count)
            if not needs_refit:
                break
    # The sample may lack combinations of levels, so until now each new product has had the full grid.
    basis = learn_combinations(selector.build_specification().basis, source)
    selector.warm_start.select_combinations(basis)
    return replace(specification, basis=basis), selector.warm_start


class TermSelector:
    """The state of the selection: the current main effects and products, and the last fit of them.

    A *variable* is a main effect that `Auto` created, or the indicator of its missing values, so that an effect may
    differ where a column is missing. A product is identified by the sorted indices of its variables. Its *companions*
    are the products in which indicators replace some of its variables. Without them, the rows where a column is missing
    would distort the product at the imputed median.
    """

    def __init__(self, specification: Specification, source: Source, auto_indices: range) -> None:
        self.specification = specification
        self.source = source
        self.sample = MemorySource.from_chunk(source.get_sample(), source.reader)
        self.has_all_rows = self.sample.chunk.row_count == source.get_summary().row_count
        self.predictor_count = specification.family.basis_copy_count * len(source.get_summary().target_totals)
        self.warm_start = WarmStart()

        basis = specification.basis
        self.parts: list[Any] = list(basis.parts) if isinstance(basis, Sum) else [basis]  # the user's terms too
        auto_keys = {self.parts[index].keys for index in auto_indices}
        self.variable_part_indices = [
            index
            for index, part in enumerate(self.parts)
            if index in auto_indices
            or (index > auto_indices.start and isinstance(part, Missing) and part.keys in auto_keys)
        ]
        indicators = {atom.keys: index for index, atom in enumerate(self.variables) if atom.is_missing_indicator}
        self.indicator_indices = {  # of each variable that has an indicator
            index: indicators[atom.keys]
            for index, atom in enumerate(self.variables)
            if atom.keys in indicators and not atom.is_missing_indicator
        }

        self.products: dict[Variables, Basis] = {}
        self.companions: set[Variables] = set()  # the products that are present only as companions
        self.attempted: set[Variables] = set()  # the products that have been selected once; none is selected again
        self._resized_atoms: dict[tuple[AtomicBasis, int, int], AtomicBasis] = {}

    @property
    def variables(self) -> list[AtomicBasis]:
        return [self.parts[index] for index in self.variable_part_indices]

    @property
    def selected_products(self) -> list[Variables]:
        return [variables for variables in self.products if variables not in self.companions]

    @property
    def feature_budget(self) -> float:
        """The number of features that products may still add."""
        feature_count = sum(product.count_features(0) for product in self.products.values())
        return _MAX_PRODUCT_FEATURES / self.predictor_count - feature_count

    def build_specification(self) -> Specification:
        return replace(self.specification, basis=concatenate_bases([*self.parts, *self.products.values()]))

    # Fitting

    def fit_sample(self) -> FitContext:
        """Fit the current terms to the sample. Unlike `fit_model`, this runs no diagnostics and builds no result."""
        # An iterative Hessian needs a solve for each feature of the products, so they keep the direct form if it fits.
        solver = "newton" if self.products else "auto"
        specification = replace(self.build_specification(), penalty="auto", solver=solver)
        strategy = select_strategy(specification, self.sample, smoothing_method=AUTO_SMOOTHING_METHOD)
        context = prepare_fit(specification, self.sample, strategy)
        if strategy.method == "iterative":
            solve_iteratively(context, _ROUND_SETTINGS, warm_start=self.warm_start)
        else:
            solve_closed_form(context, self.warm_start)
        self.warm_start = WarmStart.from_solutions(context.layout, context.solutions)
        return context

    def compute_term_edfs(self, context: FitContext) -> TermEdfs:
        edf = np.zeros(context.layout.feature_count)
        for solution in context.solutions:
            assert solution.factorization is not None
            edf += solution.penalty.compute_edf(solution.factorization) if solution.edf is None else solution.edf
        return {frozenset(term.atoms): edf[term.features].sum() / self.predictor_count for term in context.layout.terms}

    # Removing and resizing terms

    def prune_products(self, term_edfs: TermEdfs) -> None:
        """Remove the products that smoothing has shrunk to almost 0, unless they are companions of the others."""
        active = {
            variables
            for variables, product in self.products.items()
            if term_edfs[frozenset(product.list_atoms())] > _MIN_PRODUCT_EDF
        }
        required = {*self._list_companions(variables) for variables in active}
        retained = active | required
        self.products = {variables: product for variables, product in self.products.items() if variables in retained}
        self.companions = required & (self.companions | (self.products.keys() - active))

    def resize_terms(self, term_edfs: TermEdfs) -> bool:
        """Adapt each term's size to its effective degrees of freedom. Return whether any size has changed."""
        old_basis = self.build_specification().basis
        thresholds = _GROWTH_THRESHOLDS if self.has_all_rows else _SAMPLED_GROWTH_THRESHOLDS
        for variables, product in self.products.items():
            if term_edfs[frozenset(product.list_atoms())] > thresholds.product * product.count_features(0):
                self._refine_product(variables)
        for index in self.variable_part_indices:
            if _is_resizable(self.parts[index]):
                self._resize_curve(index, term_edfs[frozenset([self.parts[index]])], thresholds.curve)
        return self.build_specification().basis != old_basis

    def _refine_product(self, variables: Variables) -> None:
        """Halve the knot intervals of its splines, if the budget allows."""
        old_product = self.products[variables]
        old_atoms = tuple(old_product.list_atoms())
        new_atoms = tuple(
            atom if atom.is_categorical else self._resize_atom(atom, min(2 * atom.size - 1, _MAX_MARGIN_SIZE), degree=1)
            for atom in old_atoms
        )
        new_product = _multiply_atoms(new_atoms)
        if new_product.count_features(0) - old_product.count_features(0) < self.feature_budget:
            self.products[variables] = new_product
            self.warm_start.project_term(old_atoms, new_atoms)

    def _resize_curve(self, part_index: int, edf: float, growth_threshold: float) -> None:
        spline = self.parts[part_index]
        observation_count = int(self.sample.get_summary().weight_summary.observation_count)
        max_size = min(_MAX_SPLINE_SIZE, observation_count // _MIN_OBSERVATIONS_PER_FEATURE)
        if edf > growth_threshold * spline.size and spline.size < max_size and not spline.period:
            self.parts[part_index] = self._resize_atom(spline, min(2 * spline.size, max_size), degree=3)
        elif edf < _MIN_CURVE_EDF and spline.size > _MIN_SPLINE_SIZE and self.has_all_rows:
            self.parts[part_index] = self._resize_atom(spline, _MIN_SPLINE_SIZE, degree=3)
        self.warm_start.project_term((spline,), (self.parts[part_index],))

    def _resize_atom(self, atom: AtomicBasis, size: int, degree: int) -> AtomicBasis:
        """Return a basis of the same column with at most `size` features. Results are cached."""
        key = atom, size, degree
        if key not in self._resized_atoms:
            if atom.is_missing_indicator:
                self._resized_atoms[key] = atom
            elif atom.is_categorical:
                self._resized_atoms[key] = self._pool_levels(atom, size)
            else:
                self._resized_atoms[key] = self._build_spline(atom, size, degree)
        return self._resized_atoms[key]

    def _pool_levels(self, category: Any, max_level_count: int) -> AtomicBasis:
        if len(category.levels) <= max_level_count:
            return category
        (key,) = category.keys
        level_counts = count_levels(self.sample.chunk, key)
        return build_pooled_category(key, level_counts, max_level_count).replace(fills=category.fills)

    def _build_spline(self, atom: AtomicBasis, size: int, degree: int) -> AtomicBasis:
        """Return a bound spline of the atom's column, with `size` limited by the number of distinct values."""
        (key,) = atom.keys
        values = self.sample.chunk.numeric_columns[key]
        if atom.period:
            size = max(min(size, len(np.unique(values % atom.period))), degree + 1)
            spline = BSpline(size, degree, "auto", atom.period, "linear", key)
        else:
            distinct_values = np.union1d(values, self.source.get_summary().ranges[key])
            size = max(min(size, len(distinct_values) + degree - 1), degree + 1)
            knots = distinct_values if degree == 1 and size == len(distinct_values) else "auto"
            spline = BSpline(size, degree, knots, atom.period, "constant", key)
        return spline.replace(units=atom.units, fills=atom.fills).learn(self.source)

    # Adding products

    def add_interactions(self, screen: InteractionScreen, residuals: Array, max_product_count: float) -> bool:
        """Add pairs, and without a limit also triples that extend a fitted pair. Return whether any was added."""
        fitted_pairs = [variables for variables in self.selected_products if len(variables) == 2]
        has_added = self._add_candidates(screen, 2, screen.score_pairs(residuals), residuals, max_product_count)
        if max_product_count == math.inf:
            scores = screen.score_triples(fitted_pairs, residuals)
            has_added |= self._add_candidates(screen, 3, scores, residuals, max_product_count)
        return has_added

    def _add_candidates(
        self,
        screen: InteractionScreen,
        order: int,
        scores: dict[Variables, float],
        residuals: Array,
        max_product_count: float,
    ) -> bool:
        """Accept a candidate if its log Bayes factor is at least log(candidate_count + 1) + 1 − 3·selected_count."""
        rule = _INTERACTION_RULES[order]
        selected = self.selected_products
        initial_count = len(selected)
        max_count = min(max_product_count, initial_count + rule.max_additions)
        log_prior_odds = math.log(len(scores) + 1)
        min_score = _SHORTLIST_FRACTION * log_prior_odds - rule.shortlist_discount
        candidates = {
            variables: score
            for variables, score in scores.items()
            if score > min_score and self._is_candidate(variables)
        }
        for variables, score in screen.iter_best_candidates(candidates, min_score, residuals):
            same_order_count = sum(len(other) == order for other in selected)
            if score < log_prior_odds + 1 - _LOG_ODDS_PER_SELECTION * same_order_count or len(selected) >= max_count:
                break
            if self._build_product(variables, score).count_features(0) <= self.feature_budget:
                self.add_product(variables, score)
                self.attempted.add(variables)
                selected.append(variables)
        return len(selected) > initial_count

    def _is_candidate(self, variables: Variables) -> bool:
        if variables in self.attempted or variables in self.products:
            return False
        # A column is constant where its own indicator is 1, so their product is redundant.
        return not any(self.indicator_indices.get(index) in variables for index in variables)

    def add_product(self, variables: Variables, score: float) -> None:
        """Add the product and its companions, at the size that the log Bayes factor `score` justifies."""
        self.products[variables] = self._build_product(variables, score)
        self.companions.discard(variables)
        for companion in self._list_companions(variables):
            if companion not in self.products:
                self.products[companion] = self._build_product(companion, score)
                self.companions.add(companion)

    def _build_product(self, variables: Variables, score: float) -> Basis:
        """Return the product of the resized variables. Its splines have degree 1, so that a row stays sparse."""
        rule = _INTERACTION_RULES[len(variables)]
        interval = int(np.searchsorted(_SCORE_BREAKPOINTS, score))
        margins = []
        for index in variables:
            atom = self.parts[self.variable_part_indices[index]]
            sizes = rule.max_level_counts if atom.is_categorical else rule.spline_sizes
            margins.append(self._resize_atom(atom, sizes[interval], degree=1))
        return _multiply_atoms(margins)

    def _list_companions(self, variables: Variables) -> list[Variables]:
        alternatives = [{index, self.indicator_indices.get(index, index)} for index in variables]
        combinations = {tuple(sorted(set(indices))) for indices in itertools.product(*alternatives)}
        return sorted(indices for indices in combinations - {variables} if len(indices) > 1)


def _multiply_atoms(atoms: Iterable[AtomicBasis]) -> Basis:
    """Return their product with the atoms in the layout's order, by which a `WarmStart` finds the term."""
    ordered_atoms: list[Basis] = [*sorted(atoms, key=rank_atom)]
    return functools.reduce(Product, ordered_atoms)


def _is_resizable(main_effect: AtomicBasis) -> bool:
    """Whether it is a spline, other than a non-periodic linear one, which already has a knot at each value."""
    return isinstance(main_effect, BSpline) and (main_effect.degree > 1 or bool(main_effect.period))
