"""Initial coefficients and smoothing parameters from a fit of similar terms."""

from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis, Basis
from ..bases.combinations import Combinations
from ..engine.inputs import compute_features_at
from ..engine.layout import DesignLayout
from ..engine.terms import build_terms
from ..solvers import SolverResult
from ..solvers.penalties import Smoothing

type TermKey = tuple[AtomicBasis, ...]  # a term's atoms, in the layout's order

_GRID_POINTS_PER_INTERVAL = 3  # between two knots; with the ends, they determine a cubic


@dataclass
class WarmStart:
    log_lambda: dict[TermKey, Array] = field(default_factory=dict)  # (the term's penalty components,)
    coefs: dict[TermKey, Array] = field(default_factory=dict)  # (outputs, the term's features)

    @classmethod
    def from_solutions(cls, layout: DesignLayout, solutions: list[SolverResult]) -> WarmStart:
        """`solutions` are those of each output of a smoothed fit. The first gives the smoothing parameters."""
        penalty = solutions[0].penalty
        assert isinstance(penalty, Smoothing) and penalty.log_lambda is not None
        component_starts = _list_component_starts(penalty)
        warm_start = cls()
        for term in layout.terms:
            warm_start.log_lambda[term.atoms] = penalty.log_lambda[component_starts == term.features.start]
            warm_start.coefs[term.atoms] = np.array([solution.coef[term.features] for solution in solutions])
        return warm_start

    def project_term(self, old_atoms: TermKey, new_atoms: TermKey) -> None:
        """Start a new term at the function of an old one, from which it differs only in its splines' knots."""
        coefs = self.coefs[old_atoms].reshape(-1, *(atom.count_features(0) for atom in old_atoms))
        for axis, (old_atom, new_atom) in enumerate(zip(old_atoms, new_atoms, strict=True), start=1):
            if old_atom != new_atom:
                projection = _compute_projection(old_atom, new_atom)
                coefs = np.moveaxis(np.tensordot(projection, coefs, (1, axis)), 0, axis)
        self.coefs[new_atoms] = coefs.reshape(len(coefs), -1)
        self.log_lambda[new_atoms] = self.log_lambda[old_atoms]

    def select_combinations(self, basis: Basis) -> None:
        """Start each product of categories in `basis` at the stored term that has their full grid, if there is one."""
        for term in build_terms(basis, intercept=False, centres_products=False):
            combinations, *other_atoms = term.atoms
            if not isinstance(combinations, Combinations):
                continue
            grid_atoms = (*combinations.factors, *other_atoms)
            if grid_atoms not in self.coefs:
                continue
            shape = [atom.count_features(0) for atom in grid_atoms]
            coefs = self.coefs[grid_atoms].reshape(-1, *shape)[:, *combinations.codes]
            self.coefs[term.atoms] = coefs.reshape(len(coefs), -1)
            self.log_lambda[term.atoms] = self.log_lambda[grid_atoms]

    def initialize_penalty(self, penalty: Smoothing, layout: DesignLayout) -> Smoothing:
        """Return the penalty with the stored smoothing parameters as initial values. Those of new terms are NaN."""
        component_starts = _list_component_starts(penalty)
        log_lambda = np.full(len(component_starts), np.nan)
        for term in layout.terms:
            is_in_term = component_starts == term.features.start
            stored_log_lambda = self.log_lambda.get(term.atoms, ())
            if len(stored_log_lambda) == np.count_nonzero(is_in_term):
                log_lambda[is_in_term] = stored_log_lambda
        return penalty.with_initial_log_lambda(log_lambda)

    def build_initial_coefs(self, layout: DesignLayout) -> Array | None:
        """Return the coefficients (outputs, features), with 0 for new terms. Return None if nothing is stored."""
        if not self.coefs:
            return None
        output_count = len(next(iter(self.coefs.values())))
        coefs = np.zeros((output_count, layout.feature_count))
        for term in layout.terms:
            coefs[:, term.features] = self.coefs.get(term.atoms, 0)
        return coefs


def _list_component_starts(penalty: Smoothing) -> Array:
    """Return the index of the first feature of the term that each penalty component belongs to."""
    return np.array([features.start for features in penalty.term_features])


def _compute_projection(old_spline: AtomicBasis, new_spline: AtomicBasis) -> Array:
    """Return the (new size, old size) matrix that maps coefficients by least squares on a grid."""
    if old_spline.period:
        breakpoints = np.linspace(0, old_spline.period, old_spline.size + new_spline.size)
    else:
        breakpoints = np.union1d(old_spline.get_landmarks(), new_spline.get_landmarks())
    point_count = _GRID_POINTS_PER_INTERVAL * (len(breakpoints) - 1) + 1
    fractional_indices = np.arange(point_count) / _GRID_POINTS_PER_INTERVAL
    grid = {old_spline.keys[0]: np.interp(fractional_indices, np.arange(len(breakpoints)), breakpoints)}
    old_features = compute_features_at(DesignLayout.from_basis(old_spline, False), grid)
    new_features = compute_features_at(DesignLayout.from_basis(new_spline, False), grid)
    return np.linalg.lstsq(new_features, old_features)[0]
