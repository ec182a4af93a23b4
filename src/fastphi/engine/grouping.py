"""Select the categories whose features are grouped by level, which decides the form of the Hessian.

With at most one grouped category, the Hessian is factorised directly. With t grouped and d other features, that costs
about t·d² + d³/3 operations. Grouping further categories reduces d, but they must then be solved for iteratively.
"""

from collections.abc import Sequence

from ..checks import MAX_FEATURES_FOR_HESSIAN
from .terms import Term

MANY_LEVELS = 512  # a category with more levels is always worth eliminating; up to here, a dense Hessian is cheap
MAX_DIRECT_COST = 3e7  # operations; from here on, the iterative form is faster, by 2 to 10 times at 2e8
# Without a category of many levels, the Hessian stays dense, and the levels' errors exact, up to these multiples of it.
_DENSE_COST_FACTOR = 12  # 1,026 features
_SANDWICH_COST_FACTOR = 800  # 4,160 features, since only a dense Hessian has a sandwich covariance
# Each dense feature is a right-hand side of the iterative solves, which cost MAX_DIRECT_COST at this features × rows.
_ITERATIVE_VALUES_PER_COST = 5e5
_MAX_PREFERRED_ENTRIES = MAX_FEATURES_FOR_HESSIAN**2 / 4  # 290 MB; a larger direct Hessian is not kept to save time
# Products of grouped with other features: 128 MB. A direct Hessian of one category holds several arrays of that size,
# and its model saves two, so a larger one takes the iterative form, although it has nothing to iterate over.
_MAX_DIRECT_COUPLING = 1.6e7
_MAX_DIRECT_GROUPED_COUNT = 200_000  # up to this many features, it stays direct, so a saved model keeps `update`
_MIN_CROSSED_LEVELS = 50  # a smaller category adds little to d, and needs exact traces for its variance
_MIN_COST_RATIO = 2  # grouping further categories must divide the direct cost by at least this
MAX_BLOCK_SIZE = 64  # features for each level; factorising a block costs the cube of this
_MAX_WIDE_BLOCK_SIZE = 256  # the same, where the alternative exceeds MAX_DIRECT_COST


def select_grouped_categories(
    definitions: Sequence[Term], has_blocks: bool = True, category_count: int | None = None
) -> list[list[Term]]:
    """Return the terms of each grouped category, starting with the category that has the most features.

    These are the first `category_count` candidates. If that is None, only one category of many levels is grouped.
    With `has_blocks`, a category's terms include its products, if a level's block is not too large.
    """
    if category_count is None:
        return _list_candidates(definitions, MANY_LEVELS + 1, MAX_BLOCK_SIZE if has_blocks else 0)[:1]
    return _list_candidates(definitions, _MIN_CROSSED_LEVELS, _MAX_WIDE_BLOCK_SIZE)[:category_count]


def choose_category_count(
    definitions: Sequence[Term], copy_count: int = 1, row_count: int = 0, *, has_sandwich: bool = False
) -> int | None:
    """Return the `category_count` of the cheapest form, for `copy_count` predictors that share these terms.

    `row_count` may be a lower bound. A larger one favours the direct form, but never beyond its limit.
    """
    feature_count = count_features(definitions)

    def estimate_cost(categories: Sequence[Sequence[Term]]) -> float:
        return _estimate_direct_cost(copy_count * feature_count, copy_count * sum(map(count_features, categories)))

    direct_categories = select_grouped_categories(definitions)
    direct_cost = estimate_cost(direct_categories)
    dense_factor = _SANDWICH_COST_FACTOR if has_sandwich else _DENSE_COST_FACTOR
    if direct_cost <= MAX_DIRECT_COST * (1 if direct_categories else dense_factor):
        return None
    # Once the solves are iterative, each dense feature is a right-hand side, so every candidate is grouped.
    candidates = select_grouped_categories(definitions, category_count=len(definitions))
    if _MIN_COST_RATIO * estimate_cost(candidates) > direct_cost:
        grouped_count = count_features(candidates[0]) if direct_categories else 0
        return 1 if has_large_coupling(grouped_count, feature_count - grouped_count) else None
    if estimate_cost(candidates[:1]) <= MAX_DIRECT_COST:
        return 1
    size = copy_count * feature_count
    direct_dense_count = size - copy_count * sum(map(count_features, direct_categories))
    dense_count = size - copy_count * sum(map(count_features, candidates))
    iterative_cost = MAX_DIRECT_COST * copy_count**2 * dense_count * row_count / _ITERATIVE_VALUES_PER_COST
    if direct_cost < iterative_cost and size * direct_dense_count <= _MAX_PREFERRED_ENTRIES:
        return None
    return len(candidates)


def has_large_coupling(grouped_count: int, dense_count: int) -> bool:
    """Return whether one category of `grouped_count` features takes the iterative form, to save memory."""
    return grouped_count > _MAX_DIRECT_GROUPED_COUNT and grouped_count * dense_count > _MAX_DIRECT_COUPLING


def should_cross_predictors(predictor_definitions: Sequence[Sequence[Term]]) -> bool:
    """Return whether predictors on different bases need an iterative Hessian, although each one alone would not.

    A direct Hessian groups all their categories only if they have equally many levels, or one feature for each level.
    """
    categories = [*select_grouped_categories(definitions) for definitions in predictor_definitions]
    if len({category[0].level_count for category in categories}) <= 1 or max(map(get_block_size, categories)) == 1:
        return False
    feature_count = sum(map(count_features, predictor_definitions))
    return _estimate_direct_cost(feature_count, max(map(count_features, categories))) > MAX_DIRECT_COST


def _estimate_direct_cost(feature_count: int, grouped_count: int) -> float:
    dense_count = feature_count - grouped_count
    return grouped_count * dense_count**2 + dense_count**3 / 3


def count_features(terms: Sequence[Term]) -> int:
    return sum(len(term.positions) for term in terms)


def get_block_size(category: Sequence[Term]) -> int:
    """Return the number of features for each level of a grouped category."""
    return count_features(category) // category[0].level_count


def _list_candidates(definitions: Sequence[Term], min_level_count: int, max_block_size: int) -> list[list[Term]]:
    """List the categories that can be grouped, by decreasing feature count. Each has its terms, smallest first."""
    terms = [term for term in definitions if term.categories and term.level_count >= min_level_count]
    groupings = list(map(_get_grouping, terms))
    candidates: dict[int, list[Term]] = {}  # by the id of the first term, in the order of the last
    for term, grouping in zip(terms, groupings, strict=True):
        members = [other for other, other_grouping in zip(terms, groupings, strict=True) if other_grouping == grouping]
        key = id(members[0])
        if count_features(members) > max_block_size * term.level_count:
            # Group this term alone, which requires exactly one feature for each level.
            if term.categories != term.atoms or len(term.positions) != term.level_count:
                continue
            members = [term]
        candidates.pop(key, None)
        candidates[key] = sorted(members, key=lambda member: len(member.positions))
    return sorted(candidates.values(), key=count_features)[::-1]  # the last of equal candidates comes first


def _get_grouping(term: Term) -> list[object]:
    return [(atom.keys, atom.levels) for atom in term.categories]
