"""How a penalised estimate responds to the gradient of the loss, which is what score tests need."""

from typing import NamedTuple

from numpy import ndarray as Array


class Influence(NamedTuple):
    """The inputs of a score test. H is the Hessian, S the penalty and M the gradient's covariance, at dispersion 1.

    `SolverResult.influence` is set only if the result's quadratic model and factorisation do not give these matrices:
    for a sandwich covariance, and for one class of a multinomial model.
    """

    inverse_factor: Array  # R, of the shape (features, rank), with R·Rᵀ = (H + S)⁻¹
    hessian_product: Array  # H·R, of the same shape
    excess_covariance: Array | None = None  # Rᵀ·(M − H)·R, of the shape (rank, rank); None if M = H
