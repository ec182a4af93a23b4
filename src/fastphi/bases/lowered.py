"""What a bound atom gives the higher layers: its kernel formulas, its tabulation and its roughness penalties."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import linalg

from ..kernels.runtime.compiler import Routine
from ..sources.chunk import Interval

MIN_SHRUNK_SIZE = 6  # columns or levels; fewer cannot estimate the variance of a random effect
_NULL_EIGENVALUE_RTOL = 1e-13  # relative to the largest eigenvalue; smaller ones are rounding error


class LoweringOptions(NamedTuple):
    """The caller's requirements for `AtomicBasis.lower`."""

    input_slots: Sequence[int]  # the tile slot of each of the atom's columns
    ranges: Sequence[Interval] | None = None  # if given, use well-conditioned coordinates for data in these ranges
    has_constant: bool = False  # another term can absorb a shift of the features
    derivative_column: int | None = None  # if given, differentiate by the atom's column with this index
    is_truncated: bool = False  # omit values below 10⁻¹⁷, if that makes the features sparse


class SparseEntries(NamedTuple):
    """A sparse matrix from the fitted coefficients to those that the user sees. Row −1 is the constant."""

    row_indices: Array
    column_indices: Array
    values: Array


class LoweredFactor(NamedTuple):
    """The kernel steps that fill a tile with one atom's features."""

    steps: Sequence[tuple[Routine, Sequence[float] | Array]]  # formulas, each with its parameters
    feature_count: int
    slot_count: int  # the number of values that it writes for each row
    run_length: int = 0  # 0 if dense; if sparse, its slots hold runs of this many consecutive features
    scratch_slot_count: int = 0
    # If the coordinates are not the user's, this builds the map to them. Its argument is float or Fraction.
    conversion: Callable[[type], SparseEntries] | None = None
    function: Callable[[Array], Array] | None = None  # computes the features in Python, for `Custom`
    limits: Interval | None = None  # an input outside them is an error


class FeatureBands(NamedTuple):
    """Feature j equals `left` below starts[j] and `right` above ends[j], to within 10⁻¹⁷."""

    starts: Array
    ends: Array
    left: float
    right: float


class Tabulation(NamedTuple):
    """How to approximate an atom's features by piecewise polynomials."""

    cell_width: float  # a polynomial of degree 7 should be exact to rounding on a cell of this width
    window: Interval | None = None  # if given, the cells must divide exactly this interval
    is_bounded: bool = True  # the features have magnitude 1 by construction
    bands: FeatureBands | None = None


class Roughness(NamedTuple):
    """Smoothing penalties that are diagonal in coordinates θ, where coef = directions @ θ. Each is Σ penaltyⱼ·θⱼ².

    A penalty has shape (m,), or is None if it is absent. `directions` has shape (m, m), or is None for the identity.
    If the features sum to 1, the first direction is the constant function.
    """

    second_order_penalty: Array | None = None
    first_order_penalty: Array | None = None
    ridge: Array | None = None  # for a random effect
    directions: Array | None = None

    @classmethod
    def from_matrices(cls, second_order: Array, first_order: Array, metric: Array | None = None) -> Roughness:
        """Diagonalise two (m, m) penalty matrices together, by the generalised eigenproblem S₂·v = λ·S₁·v.

        `first_order` must be positive definite, and both are overwritten. Each v is scaled so that vᵀ·metric·v = 1.
        """
        eigenvalues, directions = linalg.eigh(
            second_order.T, first_order.T, overwrite_a=True, overwrite_b=True, check_finite=False
        )
        eigenvalues[eigenvalues < _NULL_EIGENVALUE_RTOL * eigenvalues[-1]] = 0
        squared_norms = np.einsum("ij,ij->j", directions, directions if metric is None else metric @ directions)
        return cls(eigenvalues / squared_norms, 1 / squared_norms, None, directions / np.sqrt(squared_norms))
