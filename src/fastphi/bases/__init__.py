"""Bases: immutable descriptions of features, one file for each kind."""

from .auto import Auto
from .base import AtomicBasis, Basis, Product, Sum, as_basis
from .binding import build_reader, learn_basis, list_required_keys, resolve_bound_basis, resolve_columns, select_columns
from .categorical import Categorical, Missing
from .centered import Gaussian, Sigmoid, Tanh
from .custom import Custom
from .fourier import Fourier
from .polynomial import Chebyshev, Hermite, Legendre, Linear, Polynomial
from .radial import Radial
from .spline import BSpline

__all__ = [
    "AtomicBasis",
    "Auto",
    "BSpline",
    "Basis",
    "Categorical",
    "Chebyshev",
    "Custom",
    "Fourier",
    "Gaussian",
    "Hermite",
    "Legendre",
    "Linear",
    "Missing",
    "Polynomial",
    "Product",
    "Radial",
    "Sigmoid",
    "Sum",
    "Tanh",
    "as_basis",
    "build_reader",
    "learn_basis",
    "list_required_keys",
    "resolve_bound_basis",
    "resolve_columns",
    "select_columns",
]
