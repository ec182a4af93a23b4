"""Each level's block of V = A⁻¹, where A = C + S, from samples x = A⁻¹·b with the covariance V.

The part that belongs to the categories' weighted means Mᵀ·x is exact (level_means.py):

    V = F·Fᵀ + W,   where F = V·M·(Mᵀ·V·M)^(−1/2), and W is the covariance given Mᵀ·x = 0.

With U = A·F, the right side b − U·Fᵀ·b gives a sample x of W. With the B₁ and B₂ of control_variates.py and Gᵢ = Bᵢ·U,

    W = cov(x − B₁·A·x, x − B₂·A·x) + (B₁ + B₂ᵀ − B₁·A·B₂ᵀ) + (G₁·G₂ᵀ − G₁·Fᵀ − F·G₂ᵀ),

and only the first term is random. If A is singular, V is the inverse of the system of `pin_null_space`.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy import ndarray as Array

from ..factorization import EPSILON
from .control_variates import BlockControlVariate, ControlVariate
from .level_blocks import clip_to_semidefinite, mask_blocks
from .level_means import orthonormalize_vectors, solve_level_means
from .null_space import pin_null_space
from .sampler import BATCH_SIZE, RightSideSampler
from .system import LevelSystem

# A sample has the energy 1 along each eigenvector, so this squared error is small even if it all lies along one.
_MAX_SAMPLE_ATOL = 0.05
# Its residual along an eigenvector is √λ, so the solver overlooks an eigenvalue λ at a tolerance above about 100·λ.
_MAX_ATOL_EIGENVALUE_RATIO = 10
_MAX_STORED_VALUE_COUNT = 1 << 23  # of the samples that are kept for a warm start, in float32

_ROW_NANOSECONDS = 2.5  # of one pass over one feature of one row, for a batch
_OVERHEAD_PASS_COUNT = 6  # a batch's cost beyond its iterations
_OVERHEAD_NANOSECONDS = 500_000  # of a batch in Python
_MIN_DEFLATED_FRACTION = 0.05  # deflation ignores a smaller sampled fraction, for which one batch suffices
_DEFLATION_RELATIVE_ATOL = 1e-3  # an inexact direction only removes less noise
_MAX_CANCELLATION_ERROR = 0.01  # relative to a variance

# Of estimate / exact value. The margin below an error of 10% covers the solver, and stopping on a noisy estimate.
_VARIANCE_LIMITS = (0.91**2, 1.09**2)
_MAX_EXPECTED_OUTLIER_COUNT = 0.02  # the expected number of features outside those limits
MAX_SAMPLE_COUNT = 2048  # enough for 10⁷ features whose variances are entirely sampled
_MAX_FRACTION = 2  # a sampled part can exceed its variance, since the known part can be negative
_FRACTION_BIN_COUNT = 200  # for each unit of the histogram of sampled fractions


class LevelCovariance(NamedTuple):
    """(C + S)⁻¹ ≈ mean_factor·mean_factorᵀ + blockdiag(blocks)."""

    mean_factor: Array  # (size, k): F, which is exact
    blocks: list[Array]  # (width, width, level_count) for each category: those of W, positive semidefinite
    trace_errors: Array  # (len(diagonals),): the Monte Carlo standard errors of diagonals·diag((C + S)⁻¹)
    sample_count: int
    state: _WarmStart


class _WarmStart(NamedTuple):
    """Earlier solutions, on the crossed features."""

    means: Array  # see `LevelMeans.solutions`
    batches: list[Array]  # of the first samples


class CovarianceEstimator:
    """Sums over batches of samples, for one control variate at a time."""

    def __init__(self, system: LevelSystem, diagonals: Array, previous: LevelCovariance | None) -> None:
        self._pinned = pin_null_space(system)
        self.system = self._pinned.system
        self._sampler = RightSideSampler(self.system)
        self.layout = system.matrix.level_layout
        self._diagonals = diagonals
        self._crossed = system.matrix.crossed_features
        self._stored_batches: list[Array] = [] if previous is None else list(previous.state.batches)
        self._first_batch: tuple[list[Array], list[Array]] | None = None  # (b, x), which each control variate reuses
        self._system_diagonal = np.abs(system.matrix.get_diagonal())
        if system.penalty_blocks is not None:
            self._system_diagonal += self.layout.get_diagonal(system.penalty_blocks)
        start = None if previous is None else previous.state.means
        self._means = solve_level_means(self._pinned, self._system_diagonal, start)
        self._exact_factor, self._exact_product = self._means.factor, self._means.product  # `deflate` adds columns
        self._latest_residuals = np.zeros((self.layout.size, 0))  # x − B₁·b
        self._first_batch_index = 0  # the earlier batches were spent on deflation
        self._iteration_count = self._means.iteration_count  # of the latest solve
        self._are_samples_converged = True
        self._atol = 1 / max(1 / _MAX_SAMPLE_ATOL, self._means.inverse_eigenvalue / _MAX_ATOL_EIGENVALUE_RATIO)
        control = BlockControlVariate(self.system)
        self._restart(control, control.multiply(self._exact_product))

    def _restart(self, control: ControlVariate, controlled_means: tuple[Array, Array]) -> None:
        """Discard the sums, and use this control variate from now on. `controlled_means` are G₁ and G₂."""
        self.control = control
        first, second = controlled_means
        factor = self._exact_factor
        deflated = factor[:, self._means.factor.shape[1] :]  # these columns belong to W
        products = [(first, second - factor), (second, -factor), (deflated, deflated)]
        terms = [self.layout.compute_outer_blocks(left, right) for left, right in products if left.size]
        self._known_blocks = [sum(addends, known) for known, *addends in zip(control.known_blocks, *terms, strict=True)]
        self._controlled_means = controlled_means
        self._sampled_sums = [np.zeros(blocks.shape) for blocks in control.known_blocks]
        self._squared_sums = np.zeros((2, self.layout.size))  # of x − B₁·b and of x − B₂·b
        self._sample_traces: list[Array] = []  # (len(diagonals), BATCH_SIZE) for each batch

    def try_control(self, control: ControlVariate | None) -> bool:
        """Restart with a control variate, if there is one and it is accurate, and return whether it was.

        Under a very weak ridge, B can hold the means' huge variance, with a rounding error that G does not cancel.
        """
        if control is None:
            return False
        controlled_means = control.multiply(self._exact_product)
        squares = controlled_means[0] ** 2
        errors = squares @ (EPSILON * (self._system_diagonal @ squares))
        if (errors * self._system_diagonal).max() > _MAX_CANCELLATION_ERROR:
            return False
        self._restart(control, controlled_means)
        return True

    def deflate(self) -> None:
        """Solve exactly for the directions that dominate the latest batch's noise, and restart with new samples.

        The directions join F, so later samples lack them (Gambhir, Stathopoulos and Orginos, 2017, "Deflation as a
        method of variance reduction for estimating the trace of a matrix inverse").
        """
        variances, sampled = map(self.layout.get_diagonal, self.compute_blocks())
        is_noisy = (sampled > _MIN_DEFLATED_FRACTION * variances) & (variances > 0) & ~self._means.is_determined
        right_sides = self._latest_residuals / np.where(is_noisy, variances, np.inf)[:, None]
        solutions = np.zeros(right_sides.shape)
        self._pinned.solve(right_sides, solutions, _DEFLATION_RELATIVE_ATOL * (np.abs(variances) @ right_sides**2))
        solutions -= self._exact_factor @ (self._exact_product.T @ solutions)
        factor, product = orthonormalize_vectors(self.system, solutions)
        self._exact_factor = np.hstack([self._exact_factor, factor])
        self._exact_product = np.hstack([self._exact_product, product])
        self._first_batch_index += len(self._sample_traces)
        self._first_batch = None
        first, second = map(np.hstack, zip(self._controlled_means, self.control.multiply(product), strict=True))
        self._restart(self.control, (first, second))

    @property
    def has_converged(self) -> bool:
        """Whether every solve on which the result depends met its tolerance. Deflation is valid with any error."""
        return self._means.is_converged and (self._are_samples_converged or self.control.is_exact)

    @property
    def deflated_value_count(self) -> int:
        return int(self._exact_factor.size - self._means.factor.size)

    @property
    def sample_count(self) -> int:
        return BATCH_SIZE * len(self._sample_traces)

    @property
    def batch_nanoseconds(self) -> float:
        """The estimated cost of a batch."""
        row_width = sum(len(indices) for indices in self.layout.category_indices)
        entry_count = len(self.system.matrix.get_rows()[1]) * row_width + BATCH_SIZE * self.layout.size // 2
        return _OVERHEAD_NANOSECONDS + _ROW_NANOSECONDS * entry_count * (self._iteration_count + _OVERHEAD_PASS_COUNT)

    def extend(self, sample_count: int) -> None:
        """Add batches until there are at least `sample_count` samples, unless nothing is left to sample."""
        while self.sample_count < sample_count and not self.control.is_exact:
            self._add_batch()

    def _add_batch(self) -> None:
        self._latest_residuals = np.zeros((self.layout.size, 0))  # which frees the previous ones first
        left, right = self._compute_residuals(self._first_batch_index + len(self._sample_traces))
        self._latest_residuals = left
        self._squared_sums += [np.einsum("ij,ij->i", residuals, residuals) for residuals in (left, right)]
        for total, blocks in zip(self._sampled_sums, self.layout.compute_outer_blocks(left, right), strict=True):
            total += blocks
        has_traces = len(self._diagonals) > 0
        self._sample_traces.append(self._diagonals @ (left * right) if has_traces else np.zeros((0, BATCH_SIZE)))

    def _compute_residuals(self, batch_index: int) -> tuple[Array, Array]:
        """Return x − B₁·b and x − B₂·b. With negative weights, each has a right side of its own."""
        is_first = batch_index == self._first_batch_index
        if is_first and self._first_batch is not None:
            right_sides, solutions = self._first_batch
            products = [self.control.multiply(b) for b in right_sides]
        else:
            self._first_batch = None
            right_sides = self._sampler.draw_batch(batch_index)
            for b in right_sides:
                b -= self._exact_product @ (self._exact_factor.T @ b)
            products = [self.control.multiply(b) for b in right_sides]
            solutions = [
                self._solve_batch(batch_index, b, pair[0]) for b, pair in zip(right_sides, products, strict=True)
            ]
        if is_first:
            self._first_batch = (right_sides, solutions)
        left, right = products[0][0], products[-1][1]
        return np.subtract(solutions[0], left, out=left), np.subtract(solutions[-1], right, out=right)

    def _solve_batch(self, batch_index: int, right_sides: Array, approximation: Array) -> Array:
        """Return A⁻¹·right_sides. It starts from the stored solutions of this batch, or else from `approximation`."""
        stored = self._stored_batches
        solutions = approximation.copy()
        if batch_index < len(stored):
            solutions[self._crossed] = stored[batch_index]
        report = self._pinned.solve(right_sides, solutions, self._atol)
        self._iteration_count = report.iteration_count
        self._are_samples_converged &= report.is_converged
        crossed_rows = solutions[self._crossed]
        if (batch_index + 1) * crossed_rows.size <= _MAX_STORED_VALUE_COUNT:
            stored[batch_index : batch_index + 1] = [crossed_rows.astype(np.float32)]
        return solutions

    def compute_blocks(self) -> tuple[list[Array], list[Array]]:
        """Return the blocks of W, and their sampled parts."""
        sampled = [total / max(self.sample_count, 1) for total in self._sampled_sums]
        return [a + b for a, b in zip(self._known_blocks, sampled, strict=True)], sampled

    def count_required_samples(self) -> int:
        """Return the estimated number of samples that `_VARIANCE_LIMITS` needs, capped at `MAX_SAMPLE_COUNT`."""
        if self.control.is_exact:
            return 0
        variances, sampled = map(self.layout.get_diagonal, self.compute_blocks())
        # A product of normal variables with the variances a and b and the covariance c has the variance a·b + c².
        noise = np.sqrt((self._squared_sums.prod(0) / self.sample_count**2 + sampled**2) / 2)
        is_random = ~self._means.is_determined
        return _count_required_samples(variances[is_random], noise[is_random])

    def build_result(self) -> LevelCovariance:
        blocks = [
            clip_to_semidefinite(mask_blocks(values, ~self._means.is_determined[indices]))
            for values, indices in zip(self.compute_blocks()[0], self.layout.category_indices, strict=True)
        ]
        trace_errors = np.zeros(len(self._diagonals))
        if self._sample_traces:
            trace_errors = np.hstack(self._sample_traces).std(1, ddof=1) / math.sqrt(self.sample_count)
        state = _WarmStart(self._means.solutions, self._stored_batches)
        return LevelCovariance(self._means.factor, blocks, trace_errors, self.sample_count, state)


def _count_required_samples(variances: Array, sampled_parts: Array) -> int:
    """Return the fewest samples with which every variance is probably within `_VARIANCE_LIMITS`.

    With n samples, a variance whose sampled fraction is f has the relative error f·(χ²ₙ/n − 1). The fractions are
    estimates, whose noise makes the largest of them, and so the result, too large rather than too small.
    """
    bounded_variances = np.maximum(variances, sampled_parts / _MAX_FRACTION)
    fractions = sampled_parts / np.maximum(bounded_variances, np.finfo(float).tiny)
    counts = np.bincount(np.rint(fractions * _FRACTION_BIN_COUNT).astype(int), minlength=2)[1:]
    bins = np.flatnonzero(counts)
    lower, upper = (np.maximum(1 + (limit - 1) * _FRACTION_BIN_COUNT / (bins + 1), 0) for limit in _VARIANCE_LIMITS)
    for sample_count in range(BATCH_SIZE, MAX_SAMPLE_COUNT, BATCH_SIZE):
        shape = sample_count / 2
        probabilities = scipy.special.gammainc(shape, shape * lower) + scipy.special.gammaincc(shape, shape * upper)
        if counts[bins] @ probabilities <= _MAX_EXPECTED_OUTLIER_COUNT:
            return sample_count
    return MAX_SAMPLE_COUNT
