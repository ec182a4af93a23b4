"""Fast, accurate linear models on basis functions: η(x) = w₀ + Σ wⱼ φⱼ(x), fitted by maximum likelihood."""

from . import jit, reference
from .api import fit, load, path
from .api.design import design_matrix, operator
from .api.objective import Objective
from .bases import (
    Auto,
    Basis,
    BSpline,
    Categorical,
    Chebyshev,
    Custom,
    Fourier,
    Gaussian,
    Hermite,
    Legendre,
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
    Tanh,
)
from .errors import BoundaryWarning, ConvergenceWarning, DivergenceError, GapWarning, SeparationWarning
from .families import (
    Bernoulli,
    CustomFamily,
    Family,
    Gamma,
    Multinomial,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    Quantile,
    StudentT,
    Tweedie,
)
from .model.model import Model
from .model.path import Path
from .solvers.penalties import Lasso

__version__ = "0.1.0"
__all__ = [
    "Auto",
    "BSpline",
    "Basis",
    "Bernoulli",
    "BoundaryWarning",
    "Categorical",
    "Chebyshev",
    "ConvergenceWarning",
    "Custom",
    "CustomFamily",
    "DivergenceError",
    "Family",
    "Fourier",
    "Gamma",
    "GapWarning",
    "Gaussian",
    "Hermite",
    "Lasso",
    "Legendre",
    "Linear",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "Objective",
    "Ordinal",
    "Path",
    "Poisson",
    "Polynomial",
    "Quantile",
    "Radial",
    "SeparationWarning",
    "Sigmoid",
    "StudentT",
    "Tanh",
    "Tweedie",
    "design_matrix",
    "fit",
    "jit",
    "load",
    "operator",
    "path",
    "reference",
]
