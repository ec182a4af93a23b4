"""The limits on the size of a basis."""

from ..checks import MAX_FEATURES, MAX_FEATURES_WITH_LEVELS, check_feature_count, check_level_count
from .base import AtomicBasis, Basis


def check_basis_size(basis: Basis, column_count: int = 0) -> None:
    """Raise ValueError if the basis has too many features or levels. `column_count` is as in `count_features`."""
    feature_count = basis.count_features(column_count)
    if feature_count <= MAX_FEATURES:
        return
    if strip_levels(basis).count_features(column_count) > MAX_FEATURES:
        check_feature_count(feature_count)
    check_level_count(_count_levels(basis.list_atoms()))
    check_feature_count_with_levels(feature_count)
    check_level_count(_count_levels([*atoms for atoms, _ in basis.expand_products()]))  # with products' combinations


def check_feature_count_with_levels(feature_count: int) -> None:
    check_feature_count(feature_count, MAX_FEATURES_WITH_LEVELS, "a basis with categories")


def strip_levels(basis: Basis) -> Basis:
    """Return the basis with unlearned levels, so that `count_features` counts each category as one level."""
    return basis.map_atoms(lambda atom: atom.replace(levels=None) if atom.is_categorical else atom)


def _count_levels(atoms: list[AtomicBasis]) -> int:
    """Return the total level count. A category counts once, however many of `atoms` have its columns."""
    return sum({atom.keys: atom.count_term_features(1) for atom in atoms if atom.is_categorical}.values())
