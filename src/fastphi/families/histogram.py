"""Sum a smooth function over the rows before its parameters are known, from a histogram of its argument."""

import numpy as np
from numpy import ndarray as Array

_MAX_MAGNITUDE = 128  # the arguments are logarithms
_NODES_PER_UNIT = 32  # the interpolation error is of the order of this to the power −4
_NODE_COUNT = 2 * _MAX_MAGNITUDE * _NODES_PER_UNIT
# Maps the moments of the positions in a cell to the weights of its four nearest nodes.
_MOMENTS_TO_WEIGHTS = np.linalg.inv(np.vander([-1, 0, 1, 2], increasing=True)).T


def build_histogram(values: Array, counts: Array) -> Array:
    """Return weights hₖ at evenly spaced nodes tₖ, with Σ hₖ·f(tₖ) ≈ Σ countsᵢ·f(valuesᵢ) for any smooth f.

    Each value is distributed over its four nearest nodes by cubic Lagrange interpolation. `values` and `counts` have
    the shape (n,). The histograms of separate rows add up.
    """
    cell_count = _NODE_COUNT - 3
    positions = ((values + _MAX_MAGNITUDE) * _NODES_PER_UNIT).clip(0, cell_count - 1)
    cells = positions.astype(np.intp)
    positions -= cells
    moments = np.empty((4, cell_count))
    weighted_powers = counts.astype(float)
    for moment in moments:
        moment[:] = np.bincount(cells, weighted_powers, cell_count)
        weighted_powers *= positions
    histogram = np.zeros(_NODE_COUNT)
    for shift, node_weights in enumerate(_MOMENTS_TO_WEIGHTS @ moments):
        histogram[shift : shift + cell_count] += node_weights
    return histogram


def get_nodes(histogram: Array) -> tuple[Array, Array]:
    """Return the nodes whose weight is not 0, and those weights."""
    indices = np.flatnonzero(histogram)
    return (indices - 1) / _NODES_PER_UNIT - _MAX_MAGNITUDE, histogram[indices]
