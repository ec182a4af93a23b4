"""The null space of A = C + S, found by pinning one feature to 0 for each of its dimensions.

Pinning a feature at which a null vector is nonzero lowers the nullity by one, and keeps the rank. So the inverse of the
pinned system is a generalised inverse of A. Three searches run in order of cost: within each level's block, among the
connected components of each pair of categories, and by random probes.
"""

import itertools
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy
from numpy import ndarray as Array

from ...errors import ConvergenceWarning, emit_warning
from ...kernels.crossed.sampling import add_level_keys, merge_by_keys, merge_components
from .level_blocks import factorize_blocks, get_block_diagonals, mask_blocks
from .matrix import CategoryRows, CrossedMatrix, RowPattern
from .pinned_system import NullVectors, PinnedSystem
from .sampler import BATCH_SIZE
from .system import LevelSystem

# A probe has equilibrated entries of variance 1, so its projection onto any null vector has a norm of about 1.
_MIN_NULL_NORM = 1e-2  # a smaller projection of a batch is the solver's error
_MIN_SUPPORT_ENTRY = 1e-8  # a smaller equilibrated entry of a null vector is the solver's error
_PROBE_RTOLS = (1e-5, 1e-12)  # the first suffices to show that a well-conditioned system has no null vector
_MAX_CERTAIN_RANK = 5  # a batch of 8 probes may miss a direction only if it finds more than this many
_MAX_PROBE_BATCH_COUNT = 64  # beyond this, the remaining nullity is estimated
_MAX_WEIGHT_RATIO = 1e4  # beyond it, probes use unit weights, so that a weak link is not mistaken for none
_MAX_MERGE_ROUND_COUNT = 3  # of `_reduces_to_pair`; more would cost as much as a batch of probes
_RECENT_ROW_COUNT = 1 << 12  # the rows among which it finds repeated levels; the table fits the L1 cache
_COMPARED_ROW_COUNT = 64  # comparing this many rows rejects most pairs of unequal columns


class LevelNullSpace(NamedTuple):
    vector: Array  # (size,): a generic null vector, or zeros if there is none
    estimable_fraction: Array  # (size,): it sums to the rank; the later of two dependent categories has the deficit


class _NullSpaceSearch:
    """Pins features of a system until it is nonsingular. It keeps no reference to the system."""

    def __init__(self, system: LevelSystem) -> None:
        self._matrix = system.matrix
        self._layout = system.matrix.level_layout
        self._extra_blocks = system.extra_blocks or [
            np.zeros((len(indices), *indices.shape)) for indices in self._layout.category_indices
        ]
        self._rng = np.random.default_rng(0)
        self.vector = np.zeros(self._layout.size)
        self.null_vectors: list[NullVectors] = []  # all but those of the probes, which can be dense
        self.has_probed_vectors = False
        self.is_free = system.is_active.copy()  # active and not pinned
        self.unpinned_nullity = np.zeros(self._layout.size)  # each feature's estimated fraction of what was not pinned
        self._is_unpenalized = np.zeros(self._layout.size, bool)  # whether a null vector of S is nonzero there
        for blocks, indices in zip(self._extra_blocks, self._layout.category_indices, strict=True):
            self._is_unpenalized[indices] = _find_unpenalized_features(blocks, self.is_free[indices])

        if not self._is_unpenalized.any():
            return
        self._scales = _compute_scales(self._matrix)
        self._pin_block_null_vectors(system)
        categories = self._list_candidate_categories()
        if len(categories) < 2:
            return
        have_equal_columns = [self._pin_components(*pair) for pair in itertools.combinations(categories, 2)]
        is_scalar = all(have_equal_columns) and all(len(self._extra_blocks[c]) == 1 for c in categories)
        if not (is_scalar and self._reduces_to_pair()):
            self._pin_by_probes(system)

    def _list_candidate_categories(self) -> list[int]:
        """Return the categories in which a null vector may be nonzero."""
        is_candidate = self.is_free & self._is_unpenalized
        return [category for category, features in enumerate(self._layout.features) if is_candidate[features].any()]

    def _pin_features(self, pins: Array, features: Array, columns: Array, values: Array) -> None:
        """Record one null vector for each pin, from the entries (features[i], columns[i]) of their sparse array."""
        vectors = scipy.sparse.csr_array((values, (features, columns)), (self._layout.size, len(pins)))
        self.null_vectors.append(NullVectors(pins, vectors))
        self.vector += vectors @ (self._scales[pins] * self._rng.uniform(1, 2, len(pins)))
        self.is_free[pins] = False

    def _pin_block_null_vectors(self, system: LevelSystem) -> None:
        """Pin each feature that depends on the earlier ones of its level, such as the slope of a level of one row."""
        for category in self._list_candidate_categories():
            indices = self._layout.category_indices[category]
            factor, null_vectors = factorize_blocks(mask_blocks(system.compute_blocks(category), self.is_free[indices]))
            pinned_rows, levels = np.nonzero((get_block_diagonals(factor) == 0) & self.is_free[indices])
            if levels.size:
                values = null_vectors[:, pinned_rows, levels] / null_vectors[pinned_rows, pinned_rows, levels]
                columns = np.tile(np.arange(len(levels)), len(indices))
                self._pin_features(indices[pinned_rows, levels], indices[:, levels].ravel(), columns, values.ravel())

    def _pin_components(self, first_category: int, second_category: int) -> bool:
        """Pin the null vectors that two categories have through equal columns, and return whether they have any.

        The rows link the features of two such columns into a bipartite graph. A connected component whose features are
        all free and unpenalised has the null vector 1 on one side and −1 on the other.
        """
        categories, weights, _ = self._matrix.get_rows()
        first, second = categories[first_category], categories[second_category]
        column_pairs = _match_columns(first, second)
        can_be_nonzero = self.is_free & (self._layout.get_diagonal(self._extra_blocks) == 0)
        first_count = first.indices.shape[1]
        for first_column, second_column in column_pairs:
            features = np.concatenate([first.indices[first_column], second.indices[second_column]])
            edges = _select_nonzero_rows(weights, first, first_column)
            roots = np.arange(len(features))
            merge_components(roots, first.levels[edges], 0, second.levels[edges], first_count)
            is_null = np.ones(len(features), bool)
            is_null[roots[~can_be_nonzero[features]]] = False
            nodes = np.flatnonzero(is_null[roots])
            if nodes.size:
                columns = np.unique(roots[nodes], return_inverse=True)[1]
                is_second = nodes >= first_count
                first_occurrences = np.unique(columns[is_second], return_index=True)[1]
                pins = features[nodes[is_second][first_occurrences]]  # one in each component, of the second category
                self._pin_features(pins, features[nodes], columns, np.where(is_second, 1.0, -1.0))
                can_be_nonzero[pins] = False
        return bool(column_pairs)

    def _reduces_to_pair(self) -> bool:
        """Try to prove that every null vector is 0 outside two categories, for which the components are complete.

        The candidate categories must have width 1 and equal values. Two rows that differ in one category only force a
        null vector to be equal at their levels of it, which then count as one level. A category is 0 once it has a
        single level, since `_pin_components` leaves a feature of each that is held at 0.
        """
        candidates = self._list_candidate_categories()
        if len(candidates) <= 2:
            return True
        categories, weights, _ = self._matrix.get_rows()
        rows = _select_nonzero_rows(weights, categories[candidates[0]], 0)
        levels = {c: categories[c].levels[rows] for c in candidates}
        roots = {}
        for c in candidates:
            is_zero = ~(self.is_free & self._is_unpenalized)[categories[c].indices[0]]
            roots[c] = np.where(is_zero, is_zero.argmax(), np.arange(len(is_zero)))
        later_candidates = candidates[1:]
        for target in _MAX_MERGE_ROUND_COUNT * later_candidates[::-1]:
            if target not in roots:
                continue
            keys = np.zeros(len(levels[target]), np.int64)
            for c in roots.keys() - {target}:
                add_level_keys(levels[c], self._rng.integers(1 << 63, size=len(roots[c]))[roots[c]], keys)
            merge_by_keys(roots[target], levels[target], keys, np.zeros(_RECENT_ROW_COUNT, np.int64))
            if not roots[target].any():
                del roots[target]
            if len(roots) == 2:
                return True
        return False

    def _build_probed_parts(self) -> tuple[CrossedMatrix, list[Array] | None]:
        """Return a matrix and penalty blocks of comparable magnitudes, whose sum has the null space of A."""
        matrix = self._matrix
        categories, weights, _ = matrix.get_rows()
        magnitudes = np.abs(weights[weights != 0])
        if magnitudes.size and magnitudes.max() > _MAX_WEIGHT_RATIO * magnitudes.min():
            matrix = CrossedMatrix(RowPattern(categories, None), (weights != 0).astype(float))
        if not self._layout.get_diagonal(self._extra_blocks)[self._is_unpenalized].any():
            return matrix, None
        penalty_blocks = []
        for extra_blocks, matrix_blocks in zip(self._extra_blocks, matrix.blocks, strict=True):
            extra_traces, matrix_traces = extra_blocks.trace(), matrix_blocks.trace()
            is_scalable = (extra_traces > 0) & (matrix_traces > 0)
            scales = np.divide(matrix_traces, extra_traces, np.ones(len(is_scalable)), where=is_scalable)
            penalty_blocks.append(extra_blocks * scales)
        return matrix, penalty_blocks

    def _pin_by_probes(self, system: LevelSystem) -> None:
        """Pin the remaining null vectors. For a random v, v − A⁻·A·v is a random null vector."""
        matrix, penalty_blocks = self._build_probed_parts()
        scales = _compute_scales(matrix)[:, None]
        for batch_index in itertools.count():
            if len(self._list_candidate_categories()) < 2:
                return
            is_candidate = self.is_free & self._is_unpenalized
            is_unchanged = (
                matrix is system.matrix and penalty_blocks is None and (is_candidate == system.is_active).all()
            )
            probed = system if is_unchanged else LevelSystem(matrix, penalty_blocks, is_candidate)
            probes = np.zeros((matrix.size, BATCH_SIZE))
            is_probed = is_candidate.copy()
            is_probed[self._layout.features[0]] = False  # the crossed features determine a null vector
            probes[is_probed] = self._rng.standard_normal((np.count_nonzero(is_probed), BATCH_SIZE))
            null_vectors = _project_onto_null_space(probed, probes * scales, scales)
            if null_vectors is None:
                return
            self.has_probed_vectors = True
            self.vector += null_vectors.sum(1)
            null_vectors /= scales
            if batch_index == _MAX_PROBE_BATCH_COUNT:
                self._estimate_nullity((probes * null_vectors).mean(1), is_probed)
                return
            features = np.flatnonzero(is_probed & null_vectors.any(1))
            components = self._label_support(null_vectors.any(1))[features]
            pivots, max_rank = _select_pivots(null_vectors[features], components)
            self.is_free[features[pivots]] = False
            if max_rank <= _MAX_CERTAIN_RANK:
                return

    def _label_support(self, is_nonzero: Array) -> Array:
        """Label the connected components of a set of features. Their parts of a null vector are null vectors too."""
        categories, weights, _ = self._matrix.get_rows()
        offsets = np.cumsum([0, *(category.indices.shape[1] for category in categories)])
        has_level = [is_nonzero[category.indices].any(0)[category.levels] for category in categories]
        roots = np.arange(offsets[-1])
        for a, b in itertools.combinations(range(len(categories)), 2):
            is_edge = has_level[a] & has_level[b] & (weights != 0)
            merge_components(
                roots, categories[a].levels[is_edge], offsets[a], categories[b].levels[is_edge], offsets[b]
            )
        labels = np.empty(len(is_nonzero), int)
        for category, (start, stop) in zip(categories, itertools.pairwise(offsets), strict=True):
            labels[category.indices] = roots[start:stop]
        return labels

    def _estimate_nullity(self, projector_diagonal: Array, is_probed: Array) -> None:
        """Divide each category's part of a stochastic estimate of the nullity evenly among its probed features."""
        for indices in self._layout.category_indices:
            features = indices[is_probed[indices]]
            if features.size:
                self.unpinned_nullity[features] = np.clip(projector_diagonal[features].mean(), 0, 1)


def _compute_scales(matrix: CrossedMatrix) -> Array:
    """Return the scales that equilibrate the matrix, and 1 for an empty feature."""
    diagonal = matrix.get_diagonal()
    return 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))


def _find_unpenalized_features(blocks: Array, is_active: Array) -> Array:
    """Return where the null vectors of the penalty blocks are nonzero: (width, level_count)."""
    if len(blocks) == 1 or not blocks.any():
        return np.asarray(is_active & (get_block_diagonals(blocks) == 0))
    return np.asarray(is_active & factorize_blocks(mask_blocks(blocks, is_active))[1].any(1))


def _select_nonzero_rows(weights: Array, category: CategoryRows, column: int) -> slice | Array:
    """Return an index of the rows whose weight and value are nonzero; a slice if all are, which avoids copies."""
    is_nonzero = weights != 0
    if category.values is not None:
        is_nonzero &= category.values[:, column] != 0
    return slice(None) if is_nonzero.all() else is_nonzero


def _match_columns(first: CategoryRows, second: CategoryRows) -> list[tuple[int, int]]:
    """Return the pairs of columns of two categories' values that are equal in every row."""
    if first.values is None and second.values is None:
        return [(0, 0)]
    ones = np.broadcast_to(1.0, (len(first.levels), 1))
    first_columns = (ones if first.values is None else first.values).T
    second_columns = (ones if second.values is None else second.values).T
    sample = slice(None, None, 1 + len(ones) // _COMPARED_ROW_COUNT)
    is_equal = (first_columns[:, None, sample] == second_columns[:, sample]).all(2)
    return [(a, b) for a, b in np.argwhere(is_equal) if np.array_equal(first_columns[a], second_columns[b])]


def _project_onto_null_space(system: LevelSystem, probes: Array, scales: Array) -> Array | None:
    """Return probes − A⁻·A·probes without the solver's error, or None if there is nothing else."""
    right_sides = system.matvec(probes)
    solutions = np.zeros_like(probes)
    for rtol in _PROBE_RTOLS:
        report = system.solve(right_sides, solutions, rtol=rtol)
        null_vectors = probes - solutions
        squared_norms = np.einsum("ij,ij->i", null_vectors, null_vectors) / scales[:, 0] ** 2
        if squared_norms[system.matrix.crossed_features].sum() < _MIN_NULL_NORM**2:
            return None
    if not report.is_converged:
        message = "the rank of the crossed levels may be too low, since an iterative solve did not converge"
        emit_warning(ConvergenceWarning, f"{message}; it affects the degrees of freedom and the standard errors")
    null_vectors[squared_norms < _MIN_SUPPORT_ENTRY**2] = 0
    return np.asarray(null_vectors)


def _select_pivots(rows: Array, components: Array) -> tuple[Array, int]:
    """Return a maximal set of independent rows in each component, and the size of the largest such set.

    This is Gram–Schmidt with pivoting, in all the components at once. It overwrites `rows`, (count, BATCH_SIZE).
    """
    components = np.unique(components, return_inverse=True)[1]
    pivots = [np.zeros(0, int)]
    for _ in range(BATCH_SIZE):
        squared_norms = np.einsum("ij,ij->i", rows, rows)
        is_null = np.bincount(components, squared_norms) > _MIN_NULL_NORM**2
        if not is_null.any():
            break
        order = np.lexsort((-squared_norms, components))
        largest = order[np.flatnonzero(np.diff(components[order], prepend=-1))]
        pivots.append(largest[is_null])
        directions = rows[largest] / np.sqrt(np.where(is_null, squared_norms[largest], np.inf))[:, None]
        rows -= np.einsum("ij,ij->i", rows, directions[components])[:, None] * directions[components]
    return np.concatenate(pivots), len(pivots) - 1


# The covariance and the rank of a system both need its search.
_searches: WeakKeyDictionary[LevelSystem, _NullSpaceSearch] = WeakKeyDictionary()


def _get_search(system: LevelSystem) -> _NullSpaceSearch:
    if system not in _searches:
        _searches[system] = _NullSpaceSearch(system)
    return _searches[system]


def find_null_space(system: LevelSystem) -> LevelNullSpace:
    """Return a generic null vector of C + S on the active features, and each feature's contribution to the rank.

    The rank is exact, unless the probes find several hundred null vectors with overlapping supports.
    """
    search = _get_search(system)
    return LevelNullSpace(search.vector, search.is_free - search.unpinned_nullity)


def pin_null_space(system: LevelSystem) -> PinnedSystem:
    """Return a system whose inverse is a generalised inverse of C + S."""
    search = _get_search(system)
    null_vectors = None if search.has_probed_vectors else search.null_vectors
    return PinnedSystem(system, search.is_free, null_vectors, not search.unpinned_nullity.any())
