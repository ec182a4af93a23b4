"""The settings, the mutable state and the result of a solver.

Throughout this package, the *value* is the loss plus the penalty. The *decrement* of a Newton step d is dᵀ·(H + S)·d,
with H and S the Hessians of the loss and the penalty. It is twice the predicted decrease of the value, and about
Σ hᵢ·Δηᵢ² over the rows, where hᵢ is the second derivative of row i's loss in its linear predictor ηᵢ. The
*origin* is the default starting point: approximately the coefficients of the best constant model, which need not be 0.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray as Array

from ..families import Family
from ..linalg.factorization import EPSILON, Factorization
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import QuadraticModel
from ..objective.quantile_bandwidth import BandwidthEstimate
from .influence import Influence
from .penalties import Penalty

logger = logging.getLogger("fastphi")

NEWTON_METHODS = ("auto", "newton")
MAX_PRECONDITIONER_FEATURES = 2048  # with more dense features, first-order methods use only the Hessian's diagonal
_NEWTON_TOLERANCE_FACTOR = 101  # of the decrement: Newton's method takes one more step, which squares the error
_SUM_ROUNDOFF = 1e-13  # the relative rounding error of a sum over the rows
_ETA_ROUNDOFF = 4 * EPSILON  # the rounding error of η, relative to Σ |coefⱼ·featureⱼ|
_GRADIENT_ROUNDOFF = 40 * EPSILON  # the rounding error of the gradient, relative to the size of its terms
ROUNDOFF_MARGIN = 10  # a change of the value below this multiple of `value_roundoff` is indistinguishable from 0

type Callback = Callable[[Array], None]


class SolverSettings(NamedTuple):
    tol: float  # of η, relative to its typical size
    max_iter: int
    step: float | None = None  # the fixed learning rate of "gd" or "sgd"; None selects preconditioned steps
    batch_size: int | None = None
    seed: int = 0
    stop_on_separation: bool = False  # the caller discards a separated fit, so it need only be detected
    method: str = "auto"  # one of NEWTON_METHODS, "lbfgs", "gd" or "sgd"


class SolverResult(NamedTuple):
    """The solution for one output. `coef` holds the solver's parameters, which `Reparameterization` converts."""

    coef: Array
    loss: float  # without the penalty
    penalty: Penalty  # with the estimated smoothing parameters
    history: list[float]  # the loss plus the penalty after each iteration
    converged: bool = True
    separated: bool = False
    # These two are None for a lasso, and where a first-order method has no full Hessian.
    quadratic_model: QuadraticModel | None = None  # about a point near `coef`
    factorization: Factorization | None = None  # of its Hessian plus the penalty
    coef_low_part: Array | None = None  # the low word, if the coefficients were refined in double-double
    family: Family | None = None  # with its estimated nuisance parameters, if it has any
    boundary_warning: str | None = None  # the message for an estimate at the end of its range
    log_likelihood: float | None = None  # if it is not a function of the loss alone

    # Read by the next call of `minimize`.
    cache: Any = None  # the `ProximalCache` of a lasso
    origin: Array | None = None  # the origin that was used, which has a valid mean on every row

    # Read by the covariance estimator.
    is_reweighted: bool = False  # the Hessian is that of iteratively reweighted least squares, not Fisher's information
    bandwidth: BandwidthEstimate | None = None  # of a quantile fit, at the bandwidth that suits density estimation
    final_kernel_mass: float = 0.0  # of a quantile fit, at the bandwidth of its last solve

    # Set by `fitting`, where they do not follow from the fields above.
    deviance_explained: float | None = None
    edf: Array | None = None  # of each coefficient
    influence: Influence | None = None
    joint_factorization: Factorization | None = None  # of an ordinal fit: its rows are `coef`, then the thresholds


class Solver(Protocol):
    """Minimises over the coefficients, at fixed nuisance parameters."""

    def solve(self, objective: DataObjective, penalty: Penalty, previous: SolverResult | None) -> SolverResult:
        """`previous` is the solution of a similar problem, to start from."""


class Status(Enum):
    RUNNING = auto()
    CONVERGED = auto()
    SEPARATED = auto()  # no finite optimum exists
    STOPPED = auto()  # at `max_iter`, or without progress


@dataclass
class SolverState:
    """The current iterate of one Newton loop, with the tolerances that depend on it."""

    objective: DataObjective
    penalty: Penalty
    settings: SolverSettings
    coef: Array
    callback: Callback | None = None
    status: Status = Status.RUNNING
    value: float = math.inf
    gradient: Array = field(default_factory=lambda: np.zeros(0))  # of the loss plus the penalty's quadratic part
    history: list[float] = field(default_factory=list)
    initial_value: float = math.inf
    eta_roundoff: float = 0.0  # the rounding error of η, in the norm √(Σ hᵢ·Δηᵢ²)
    decrement_roundoff: float = 0.0  # the decrement that the gradient's rounding error alone would give
    surrogate: QuadraticModel | None = None  # an exact model of a quadratic loss, evaluated in place of the rows

    def __post_init__(self) -> None:
        objective = self.objective
        self.origin = self.coef
        # Σ hᵢ of the constant model, which converts a squared tolerance on η into one on the decrement.
        self.loss_scale = objective.weight_sum * objective.family.get_loss_scale(objective.mean_target)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.settings.seed)

    @property
    def is_running(self) -> bool:
        return self.status is Status.RUNNING

    @property
    def remaining_iterations(self) -> int:
        return self.settings.max_iter - len(self.history)

    @property
    def _requested_decrement(self) -> float:
        """The decrement that corresponds to `tol`. For least squares, η is measured against the residuals."""
        squared_tol = self.settings.tol**2
        if self.objective.family.is_least_squares:
            return 2 * squared_tol * (abs(self.value) + squared_tol * self.initial_value)
        return squared_tol * self.loss_scale

    @property
    def decrement_tolerance(self) -> float:
        return self._requested_decrement + self.eta_roundoff**2

    @property
    def newton_decrement_tolerance(self) -> float:
        """The tolerance for a method that then takes one more Newton step."""
        return _NEWTON_TOLERANCE_FACTOR * self._requested_decrement + self.eta_roundoff**2

    @property
    def value_roundoff(self) -> float:
        """The rounding error of the value: that of the sum, plus the effect of the rounding error of η."""
        magnitude = abs(self.value)
        if self.surrogate is not None:  # its loss is the initial loss minus a decrease, so it has that rounding error
            magnitude += self.initial_value
        # Independent errors of n rows would divide the squared norm by n. The exponent 0.75 allows for correlation.
        gradient_norm = math.sqrt(2 * abs(self.value) / self.objective.row_count**0.75)
        return _SUM_ROUNDOFF * magnitude + self.eta_roundoff * (gradient_norm + self.eta_roundoff)

    def require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ValueError(
                "the objective is not finite at the start; check that start and offset give a valid mean for "
                f'link="{self.objective.family.link_function.name}", or rescale y'
            )

    def update_from_quadratic(self, model: QuadraticModel, factorization: Factorization) -> None:
        """Set the value, the gradient and their rounding errors from a model about `coef`."""
        self.value = model.loss + self.penalty.evaluate(self.coef)
        self.gradient = model.gradient + self.penalty.quadratic_part.compute_gradient(self.coef)
        if self.initial_value == math.inf:
            self.initial_value = self.value
        feature_norms = np.sqrt(np.maximum(model.hessian.get_diagonal(), 0))
        self.eta_roundoff = _ETA_ROUNDOFF * float(np.abs(self.coef) @ feature_norms)
        relative_roundoff = _GRADIENT_ROUNDOFF**2 * factorization.condition / self.objective.row_count**0.5
        self.decrement_roundoff = relative_roundoff * abs(self.value)

    def evaluate(self, coef: Array) -> tuple[float, Array]:
        """Return the value and the gradient at `coef`. It takes one pass, unless there is a surrogate."""
        if self.surrogate is None:
            loss, gradient = self.objective.compute_loss_and_gradient(coef)
        else:
            model = self.surrogate.shift_to(coef)
            loss, gradient = model.loss, model.gradient
        return loss + self.penalty.evaluate(coef), gradient + self.penalty.quadratic_part.compute_gradient(coef)

    def accept(self, coef: Array, value: float, gradient: Array) -> None:
        """Move to `coef`, which completes one iteration."""
        self.coef = coef
        self.value = value
        self.gradient = gradient
        self.history.append(value)
        logger.debug("iteration %d: objective=%.12g", len(self.history), value)
        if self.callback is not None:
            self.callback(coef)

    def build_result(self, loss: float | None = None) -> SolverResult:
        """Return the current iterate. By default, the loss is the value less the penalty."""
        return SolverResult(
            self.coef,
            self.value - self.penalty.evaluate(self.coef) if loss is None else loss,
            self.penalty,
            self.history or [self.value],
            converged=self.status is Status.CONVERGED,
            separated=self.status is Status.SEPARATED,
        )
