"""Square roots R of a Gram matrix, with Rᵀ·R = Φᵀ·Φ."""

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack

_PANEL_WIDTH = 32  # the block size of LAPACK's blocked QR
_MIN_RELATIVE_EIGENVALUE = 1e-14  # of a Gram matrix with a unit diagonal; a smaller one has no correct digit


def compute_r_factor(matrix: Array) -> Array:
    """Return R of the QR factorisation of an (n, p) matrix, as (min(n, p), p). This may overwrite `matrix`."""
    reflectors, *_ = lapack.dgeqrt(min(_PANEL_WIDTH, *matrix.shape), matrix, overwrite_a=True)
    return np.triu(reflectors[: matrix.shape[1]])


def compute_gram_root(gram: Array, diagonal: Array) -> tuple[Array, Array]:
    """Return R (rank, p) with Rᵀ·R = gram, and a right inverse of R (p, rank), from an eigendecomposition.

    The rounding error of gram[i, j] is proportional to √(diagonal[i]·diagonal[j]).
    """
    norms = np.sqrt(diagonal)
    scales = 1 / np.where(norms > 0, norms, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(gram * scales * scales[:, None])
    is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * max(eigenvalues[-1], 1.0)
    singular_values = np.sqrt(eigenvalues[is_significant])
    eigenvectors = eigenvectors[:, is_significant]
    return (eigenvectors * singular_values).T * norms, scales[:, None] * eigenvectors / singular_values
