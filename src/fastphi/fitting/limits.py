"""Refuse a model that its solver does not support or cannot store, before anything is allocated."""

from collections.abc import Sequence
from typing import NamedTuple

from ..bases import AtomicBasis, Basis, BSpline
from ..checks import (
    MAX_DENSE_SIZE_AT_MAX_LEVELS,
    MAX_FEATURES,
    MAX_FEATURES_FOR_HESSIAN,
    MAX_FEATURES_WITH_LEVELS,
    MAX_LEVELS,
)
from ..engine.grouping import (
    MAX_BLOCK_SIZE,
    choose_category_count,
    count_features,
    get_block_size,
    select_grouped_categories,
    should_cross_predictors,
)
from ..engine.layout import DesignLayout
from ..engine.terms import Term, build_terms
from ..families import Family
from ..solvers import NEWTON_METHODS
from ..solvers.penalties import Lasso
from .specification import PenaltyArgument, Specification


def list_shapes(basis: Basis) -> list[str]:
    """Return the `shape` of each spline that has a shape constraint."""
    return [atom.shape for atom in basis.list_atoms() if isinstance(atom, BSpline) and atom.shape]


def check_solver_limits(basis: Basis, family: Family, solver: str, penalty: PenaltyArgument) -> None:
    """Raise ValueError for an unsupported shape constraint, or a Hessian that is too large.

    `basis` includes the bases of the secondary predictors. It and `family` may be unbound.
    """
    shapes = list_shapes(basis)
    if shapes and isinstance(penalty, Lasso):
        raise ValueError(f"BSpline(shape={shapes[0]!r}) is not supported under a lasso (penalty={penalty!r})")
    if shapes and not family.supports_shapes:
        class_count = family.get_output_count(1)
        raise ValueError(f"BSpline(shape={shapes[0]!r}) is not supported for over two classes (got {class_count})")
    remedies = _find_hessian_remedies(solver, penalty, has_shape=bool(shapes))
    if remedies:
        _check_hessian_size(basis, family, remedies)


def allows_iterative_hessian(specification: Specification) -> bool:
    """Return whether the Hessian may be iterative. Unless `solver` is "auto", it is direct if within the limit."""
    basis = specification.combined_basis
    if not _has_categories(basis):
        return False
    if specification.solver == "auto":
        return True
    remedies = _find_hessian_remedies(specification.solver, specification.penalty, has_shape=bool(list_shapes(basis)))
    return bool(remedies) and not can_store_direct_hessian(basis, specification.family)


def select_category_count(specification: Specification, row_count: int) -> int | None:
    """Return the `category_count` of the layout that has the cheapest Hessian."""
    if not _has_categories(specification.basis):
        return None
    terms = build_terms(specification.basis, specification.intercept, False)
    family = specification.family
    has_sandwich = family.covariance_estimator != "fisher"
    category_count = choose_category_count(terms, family.basis_copy_count, row_count, has_sandwich=has_sandwich)
    if category_count is not None or not family.secondary_bases:
        return category_count
    secondary_terms = [build_terms(basis, True, False) for basis in family.secondary_bases]
    return 1 if should_cross_predictors([terms, *secondary_terms]) else None


def can_store_direct_hessian(basis: Basis, family: Family) -> bool:
    """Return whether the Hessian is within the limit if at most one category is grouped."""
    terms = build_terms(basis, False, False)
    return _HessianSize.from_terms(terms, select_grouped_categories(terms), family.basis_copy_count).is_within_limit


def can_store_hessian(layouts: Sequence[DesignLayout]) -> bool:
    """Return whether the joint Hessian of predictors with these layouts is within the limit."""
    size = sum(layout.feature_count for layout in layouts)
    dense_size = sum(layout.ungrouped_count for layout in layouts)
    return _HessianSize(size - 1, dense_size - 1).is_within_limit  # the limit allows for one intercept


class _HessianSize(NamedTuple):
    """Feature counts without the first intercept. The Hessian stores about size·dense_size entries."""

    size: int
    dense_size: int  # a category's small blocks are negligible, but wider ones add their share of a row's entries

    @classmethod
    def from_terms(cls, terms: Sequence[Term], categories: Sequence[Sequence[Term]], copy_count: int) -> _HessianSize:
        size = copy_count * count_features(terms)
        dense_size = size - copy_count * sum(map(count_features, categories))
        if categories:
            dense_size += copy_count - 1  # the other intercepts
        for category in categories:
            if get_block_size(category) > MAX_BLOCK_SIZE:
                dense_size += copy_count**2 * get_block_size(category) * count_features(category) // size
        return cls(size, dense_size)

    @property
    def max_dense_size(self) -> int:
        if self.size <= MAX_FEATURES_FOR_HESSIAN or self.size == self.dense_size:
            return MAX_FEATURES_FOR_HESSIAN
        grouped_size = self.size - self.dense_size
        small_model_limit = MAX_DENSE_SIZE_AT_MAX_LEVELS * MAX_LEVELS // max(grouped_size, MAX_LEVELS)
        return max(MAX_FEATURES_FOR_HESSIAN**2 // self.size, small_model_limit)

    @property
    def is_within_limit(self) -> bool:
        return self.dense_size <= self.max_dense_size


def _has_categories(basis: Basis) -> bool:
    return any(atom.is_categorical for atom in basis.list_atoms())


def _find_hessian_remedies(solver: str, penalty: PenaltyArgument, *, has_shape: bool) -> dict[str, str]:
    """Map each argument that requires the full Hessian to a replacement that does not."""
    if isinstance(penalty, Lasso):  # it needs only the Hessian of its working set
        return {}
    remedies = {}
    if solver in NEWTON_METHODS:
        remedies[f'solver="{solver}"'] = 'solver="lbfgs"'
    if penalty == "auto":
        remedies['penalty="auto"'] = "a number as penalty"
    if has_shape:
        remedies["a BSpline shape"] = "shape=None"
    return remedies


def _check_hessian_size(basis: Basis, family: Family, remedies: dict[str, str]) -> None:
    """Raise ValueError if the cheapest form of the Hessian has too many stored entries."""
    copy_count = family.basis_copy_count
    if basis.count_features(0) * copy_count <= MAX_FEATURES_FOR_HESSIAN:
        return
    terms = build_terms(basis, False, False)
    categories = select_grouped_categories(terms, category_count=choose_category_count(terms, copy_count))
    hessian_size = _HessianSize.from_terms(terms, categories, copy_count)
    if hessian_size.is_within_limit:
        return
    description = _describe_size(basis, family)
    max_feature_count = MAX_FEATURES
    if categories:
        level_count = sum(category[0].level_count for category in categories)
        subject = "largest category" if len(categories) == 1 else f"{len(categories)} large categories"
        description += f", {hessian_size.dense_size:,} of them outside its {subject} of {level_count:,} levels"
        max_feature_count = MAX_FEATURES_WITH_LEVELS
    raise ValueError(
        f"{description}, and the limit is {hessian_size.max_dense_size:,} with {' or '.join(remedies)}; "
        f"use a smaller basis, or {' and '.join(remedies.values())} for up to {max_feature_count:,} features"
    )


def _describe_size(basis: Basis, family: Family) -> str:
    """Describe the feature count for an error. It is a lower bound while levels or classes are not yet learned."""
    is_lower_bound = family.learns_labels or any(map(_has_unlearned_levels, basis.list_atoms()))
    qualifier = "at least " if is_lower_bound else ""
    subject = "the bases of the mean and the scale have" if family.has_scale_predictor else "the basis has"
    feature_count = basis.count_features(0)
    description = f"{subject} {qualifier}{feature_count:,} features"
    if family.basis_copy_count > 1:
        coef_count = feature_count * family.basis_copy_count
        description += f", which count as {coef_count:,} for {family.get_output_count(1)} classes"
    return description


def _has_unlearned_levels(atom: AtomicBasis) -> bool:
    return atom.is_categorical and bool(atom.unlearned_parameter)
