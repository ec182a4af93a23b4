"""The interface of a penalty."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy import ndarray as Array

from ...linalg.coordinate_descent import GroupLassoSubproblem
from ...linalg.factorization import Factorization
from ...linalg.hessian import Hessian
from ...linalg.quadratic_penalty import QuadraticPenalty
from ...linalg.semismooth_newton import SemismoothSubproblem
from ...objective.quadratic_model import QuadraticModel
from ..hyperparameter_optimizer import HyperparameterOptimizer


class NewtonStep(NamedTuple):
    """The step from a quadratic model's expansion point to the minimum of that model plus a penalty."""

    direction: Array
    decrement: float  # directionᵀ·(H + S)·direction, with H and S the Hessians of the model and the penalty
    factorization: Factorization  # of H + S
    penalty: Penalty  # with the smoothing parameters that were used


# Maps (penalty, model) to the Newton step under new smoothing parameters.
type SmoothingOptimizer = HyperparameterOptimizer[Any, QuadraticModel, NewtonStep]
type Subproblem = GroupLassoSubproblem | SemismoothSubproblem  # a Hessian, prepared for a `NonsmoothPenalty`


class Penalty(ABC):
    """A function of the solver's coefficients that is added to the loss. Its `with_` methods return a copy."""

    quadratic_part: QuadraticPenalty
    estimates_smoothing = False  # whether the solver should update its smoothing parameters
    is_approximate = False  # whether those need only be accurate enough for prediction
    constant_terms: tuple[slice, ...] = ()  # terms that each span the constant, which is identifiable in only one

    @property
    def nonsmooth_part(self) -> NonsmoothPenalty | None:
        """The part that has no gradient at 0 and needs the proximal method, or None if the penalty is smooth."""
        return None

    @property
    def smoothing_optimizer(self) -> SmoothingOptimizer | None:
        """The update of its smoothing parameters. None unless it `estimates_smoothing`."""
        return None

    def evaluate(self, coef: Array) -> float:
        return self.quadratic_part.evaluate(coef)

    @abstractmethod
    def solve_subproblem(self, model: QuadraticModel, factorization: Factorization | None = None) -> NewtonStep:
        """Minimise the model plus the penalty, at the current smoothing parameters.

        `factorization` is that of an earlier call with the same Hessian.
        """

    def project(self, coef: Array) -> Array:
        """Return nearby coefficients that meet its equality constraints."""
        return coef

    def compute_edf(self, factorization: Factorization) -> Array:
        """Return each coefficient's effective degrees of freedom. Their sums over a term are those of (H + S)⁻¹·H."""
        return factorization.compute_edf(self.quadratic_part)

    def with_output(self, output: int) -> Penalty:
        """Return the penalty for this output, whose target range bounds the smoothed curves."""
        return self

    def with_dispersion(self, dispersion: float | None) -> Penalty:
        """Estimate smoothing parameters anew, for a loss that is `dispersion` times the negative log-likelihood.

        A penalty that estimates the dispersion itself ignores the argument.
        """
        return self

    def with_fixed_smoothing(self) -> Penalty:
        """Return the penalty with its smoothing parameters fixed at their current values."""
        return self

    def with_sample_smoothing(self, model: QuadraticModel) -> Penalty:
        """Return the penalty for a preliminary fit of a sample, whose quadratic model is given."""
        return self

    def stack(self, others: Sequence[Any], *, is_shared: bool) -> Penalty:
        """Return the penalty on its coefficients followed by those of `others`, which are of its type.

        With `is_shared`, all have the same terms and share their smoothing parameters.
        """
        raise NotImplementedError

    def split(self, parts: Sequence[Any], *, is_shared: bool) -> Sequence[Penalty]:
        """Invert `stack`: return its `parts`, with the estimated smoothing parameters."""
        return parts

    def append_unpenalized(self, count: int) -> Penalty:
        """Return the penalty with `count` more coefficients at the end, which are not penalised."""
        raise NotImplementedError

    def drop_unpenalized(self, original: Any) -> Penalty:
        """Invert `append_unpenalized`: return the `original` penalty, with the estimated smoothing parameters."""
        return original


class NonsmoothPenalty(Penalty):
    """A penalty that sets consecutive groups of coefficients to exactly 0. The proximal method minimises it."""

    group_sizes: Array
    group_weights: Array  # the multiplier of each group's L1 strength; 0 for a group with no penalty at all

    @property
    def nonsmooth_part(self) -> NonsmoothPenalty:
        return self

    @property
    @abstractmethod
    def strength(self) -> float:
        """The scale of its subgradient, against which violations are measured."""

    @abstractmethod
    def compute_violations(self, coef: Array, gradient: Array) -> Array:
        """Return each group's distance from 0 to the objective's subdifferential, given the loss's gradient."""

    @abstractmethod
    def select_groups(self, mask: Array) -> NonsmoothPenalty:
        """Return the penalty on only these groups."""

    @abstractmethod
    def build_subproblem(self, hessian: Hessian, rtol: float = 0.0) -> Subproblem:
        """Prepare a Hessian for `solve_subproblem`. The result serves every strength.

        Its solves may stop once the violations have fallen to the fraction `rtol`.
        """

    @abstractmethod
    def solve_subproblem(self, model: QuadraticModel, factorization: Any = None) -> NewtonStep:
        """A `Subproblem` has the role of the factorisation. The decrement is that of the loss alone."""
