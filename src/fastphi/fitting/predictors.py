"""Stack a family's linear predictors into one optimisation problem, and split its solution among them again.

`families.structure` defines the three kinds of predictor: outputs, secondary predictors and joint parameters. The
solver's coefficients are the concatenation of these blocks:

- One block on the main basis for each column of the family's contrasts, or just one if it has none.
- One block for each secondary basis.
- One coefficient for each joint parameter. If the parameters absorb the intercept, the solver keeps the intercept and
  fixes the first parameter at 0, so that centring and smoothing work as for every family. `split` then subtracts the
  intercept from η and from the parameters.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse on first use
from numpy import ndarray as Array
from scipy import special

from ..engine.design_matrix import DesignMatrix, build_task
from ..engine.layout import DesignLayout
from ..engine.stacked_layout import INTERCEPT_LAYOUT, StackedLayout
from ..linalg.stacking import combine_predictors, extract_factorization, extract_hessian
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import QuadraticModel, get_hessian_structure, get_masked_diagonal
from ..solvers import SolverResult
from ..solvers.influence import Influence
from ..solvers.penalties import Penalty, Smoothing

# The precision of the normal prior on each contrast of log σ that smoothing would leave unpenalised. It is half the
# information of one row, and keeps a level whose only row is interpolated at 1/e of the reference level's σ.
_SCALE_PRIOR_PRECISION = 1.0
_NULL_LOSS_RTOL = 1e-8  # of the Newton decrement, for the null model under an offset
_MAX_NULL_ITERATIONS = 50
_MAX_NULL_STEP = 2.0  # in log-odds, where Newton's step can overshoot


class PredictorStack:
    """The objective and the penalty of all the predictors of one column of y. With one predictor, both are unchanged.

    Parameters
    ----------
    objective
        The objective on the main basis alone.
    layouts, penalties
        Those of the main basis, then those of each secondary basis.
    get_intercept_row
        Maps a penalty to the vector whose product with the main coefficients is the intercept that the user sees.
        None if that intercept is the first coefficient.
    """

    def __init__(
        self,
        objective: DataObjective,
        layouts: Sequence[DesignLayout],
        penalties: Sequence[Penalty],
        get_intercept_row: Callable[[Penalty], Array] | None = None,
    ) -> None:
        family = objective.family
        self.family = family
        self.objective = objective
        self.penalty = penalties[0]
        self._is_trivial = family.predictor_count == 1
        if self._is_trivial:
            return

        self._layouts = list(layouts)
        self._get_intercept_row = get_intercept_row
        self._contrasts = family.get_contrasts(is_sparse=self.penalty.nonsmooth_part is not None)
        self._is_shared = self._contrasts is not None  # whether the blocks share a layout and smoothing parameters
        self._moves_intercept = family.absorbs_intercept and objective.layout.has_intercept
        self._parameter_count = family.joint_parameter_count - (1 if self._moves_intercept else 0)
        self.objective = objective.with_stack(self._build_stack(layouts))

        copy_count = 1 if self._contrasts is None else self._contrasts.shape[1]
        self._block_penalties = [penalties[0]] * copy_count + [_add_scale_prior(penalty) for penalty in penalties[1:]]
        self._basis_penalty = self.penalty.stack(self._block_penalties[1:], is_shared=self._is_shared)
        self.penalty = self._basis_penalty
        if self._parameter_count:
            self.penalty = self._basis_penalty.append_unpenalized(self._parameter_count)

    def _build_stack(self, layouts: Sequence[DesignLayout]) -> StackedLayout:
        if self._contrasts is not None:
            return StackedLayout([layouts[0]] * self._contrasts.shape[1], self._contrasts)
        return StackedLayout([*layouts, *[INTERCEPT_LAYOUT] * self._parameter_count])

    # Initial values.

    def compute_initial_coef(self) -> Array:
        """Return the stacked coefficients of approximately the best constant model."""
        objective = self.objective
        if self._is_trivial and self.family.has_compiled_loss:
            return np.asarray(objective.compute_null_coefs()[objective.output])
        coef = np.zeros(objective.size)
        constants = self._select_initial_constants()
        for layout, block, constant in zip(objective.layouts, objective.coef_slices, constants, strict=True):
            if layout.has_intercept:
                coef[block.start] = constant
        return coef

    def get_zero_coef(self) -> Array:
        """Return zeros, except for the joint parameters, whose loss may be infinite at 0."""
        coef = np.zeros(self.objective.size)
        if not self._is_trivial and self._parameter_count:
            coef[-self._parameter_count :] = self._select_initial_constants()[-self._parameter_count :]
        return coef

    def _select_initial_constants(self) -> Array:
        """Return the family's best candidate, with one constant for each block of coefficients."""
        objective = self.objective
        summary = objective.source.get_summary()
        mean_offset = summary.offset_total / summary.weight_sum
        candidates = self.family.get_initial_candidates(objective.target_summary, objective.class_weights, mean_offset)
        if not self._is_trivial and self._contrasts is not None:
            candidates = candidates @ np.linalg.pinv(self._contrasts).T
        elif not self._is_trivial and self._moves_intercept:
            candidates = np.delete(candidates - candidates[:, 1:2], 1, axis=1)
        if len(candidates) == 1:
            return np.asarray(candidates[0])
        constant_objective = self._build_constant_objective(objective.draw_subsample() or objective)
        losses = [constant_objective.compute_loss(candidate) for candidate in candidates]
        return np.asarray(candidates[np.nan_to_num(losses, nan=math.inf).argmin()])

    def _build_constant_objective(self, objective: DataObjective) -> DataObjective:
        stack = None if self._is_trivial else self._build_stack([INTERCEPT_LAYOUT] * len(self._layouts))
        return replace(objective, layout=INTERCEPT_LAYOUT, stack=stack)

    def stack_coef(self, output_coefs: Array, initial_coef: Array) -> Array:
        """Convert (outputs, features) to stacked coefficients. The other predictors keep those of `initial_coef`."""
        if self._is_trivial:
            return np.asarray(output_coefs[0])
        if self._contrasts is not None:
            return np.ravel(np.linalg.pinv(self._contrasts) @ output_coefs)
        coef = initial_coef.copy()
        coef[self.objective.coef_slices[0]] = output_coefs[0]
        if self._moves_intercept:  # the outputs have no intercept, so give η the mean that suits the initial parameters
            sample = self.objective.draw_subsample() or self.objective
            feature_sums = sample.reduce(build_task(DesignMatrix.transpose_matvec, sample.layout), operator.add)
            coef[0] += initial_coef[0] - feature_sums @ output_coefs[0] / sample.weight_sum
        return coef

    # Splitting.

    def unstack_coef(self, coef: Array) -> list[Array]:
        """Return the coefficients of each output."""
        if self._is_trivial:
            return [coef]
        if self._contrasts is not None:
            return list(self._contrasts @ coef.reshape(self._contrasts.shape[1], -1))
        if self._moves_intercept:
            coef = self._reporting_matrix @ coef
        return [coef[: self.objective.layout.feature_count]]

    def split(self, result: SolverResult) -> list[SolverResult]:
        """Return a result for each output, then each secondary predictor. Their covariance factors share columns."""
        if self._is_trivial:
            return [result]
        fitted_penalty = result.penalty
        if self._parameter_count:
            fitted_penalty = fitted_penalty.drop_unpenalized(self._basis_penalty)
        penalties = fitted_penalty.split(self._block_penalties, is_shared=self._is_shared)
        contrasts = self._contrasts
        if contrasts is None:  # each predictor is one block
            contrasts = np.eye(len(self._layouts), len(self.objective.coef_slices))
        edf = None if result.factorization is None else result.penalty.compute_edf(result.factorization)
        if self.family.has_class_target:
            result = result._replace(deviance_explained=self._compute_deviance_explained(result.loss))

        results = []
        for index, contrast in enumerate(contrasts):
            # The classes divide the loss equally. Otherwise the first predictor has all of it.
            loss_fraction = 1 / len(contrasts) if self._is_shared else float(index == 0)
            predictor_result = result._replace(
                coef=combine_predictors(result.coef, self.objective.coef_slices, contrast),
                loss=loss_fraction * result.loss,
                history=[loss_fraction * value for value in result.history],
                penalty=penalties[0 if self._is_shared else index],
            )
            if edf is not None and result.quadratic_model is not None:
                predictor_result = self._split_covariance(result, predictor_result, contrasts, index, edf)
            results.append(predictor_result)
        if self.family.joint_parameter_count:
            results[0] = self._add_joint_parameters(result, results[0])
        return results

    def _split_covariance(
        self, stacked: SolverResult, result: SolverResult, contrasts: Array, index: int, edf: Array
    ) -> SolverResult:
        """Give the `result` of predictor `index` its parts of the stacked Hessian, factorisation and edf."""
        assert stacked.quadratic_model is not None and stacked.factorization is not None
        blocks = self.objective.coef_slices
        layout = self._layouts[0 if self._is_shared else index]
        contrast = contrasts[index]
        stacked_hessian = stacked.quadratic_model.hessian
        # This column of the pseudo-inverse is the change of the blocks that changes this predictor most directly.
        direction = np.linalg.pinv(contrasts)[:, index] if self._is_shared else contrast
        hessian = extract_hessian(stacked_hessian, blocks, direction, get_hessian_structure(layout))
        diagonal = get_masked_diagonal(layout, hessian)
        factorization = extract_factorization(stacked.factorization, blocks, contrast)

        influence = None
        # Score tests need the coupling between predictors, which is 0 in the information of a mean and its scale.
        if isinstance(stacked.penalty, Smoothing) and not self.family.has_scale_predictor:
            product = combine_predictors(stacked_hessian @ stacked.factorization.dense_factor, blocks, contrast)
            # A predictor is contrast·blocks, so its prior precision is the penalty divided by ‖contrast‖².
            influence = Influence(factorization.dense_factor, product / (contrast @ contrast))
        return result._replace(
            quadratic_model=QuadraticModel(result.coef, result.loss, np.zeros(len(diagonal)), hessian, diagonal, 0.0),
            factorization=factorization,
            edf=edf.reshape(-1, len(diagonal)).sum(0) / len(contrasts) if self._is_shared else edf[blocks[index]],
            influence=influence,
        )

    def _add_joint_parameters(self, stacked: SolverResult, result: SolverResult) -> SolverResult:
        """Give the first output's `result` the joint parameters, which may absorb its intercept."""
        feature_count = self.objective.layout.feature_count
        values = self._reporting_matrix @ stacked.coef
        family = self.family.with_joint_parameters(values[-self.family.joint_parameter_count :])
        result = result._replace(coef=values[:feature_count], family=family)
        if result.edf is None or stacked.factorization is None:
            return result
        # The family counts each parameter as one degree of freedom, which includes that of a constant in the basis.
        edf = result.edf.copy()
        edf[0] += stacked.factorization.estimable_fraction[feature_count:].sum() - self.family.joint_parameter_count
        return result._replace(edf=edf, joint_factorization=stacked.factorization.map_rows(self._reporting_matrix))

    @cached_property
    def _reporting_matrix(self) -> Any:
        """The sparse map from the stacked coefficients to those that the user sees, followed by all joint parameters.

        It inserts the parameter that the solver has fixed at 0, and subtracts the intercept from η and the parameters.
        """
        size = self.objective.size
        if not self._moves_intercept:
            return scipy.sparse.eye_array(size, format="csr")
        feature_count = self.objective.layout.feature_count
        intercept_row = np.eye(1, size)
        if self._get_intercept_row is not None:
            intercept_row[0, :feature_count] = self._get_intercept_row(self._block_penalties[0])
        is_shifted = np.arange(size + 1) >= feature_count
        is_shifted[0] = True
        insertion = scipy.sparse.eye_array(size + 1, format="csr")[:, np.arange(size + 1) != feature_count]
        shift = scipy.sparse.csr_array(is_shifted[:, None], dtype=float) @ scipy.sparse.csr_array(intercept_row)
        return insertion - shift

    def _compute_deviance_explained(self, loss: float) -> float | None:
        """Return 1 − loss/null loss for a class target, whose saturated loss is 0. None if the null loss is 0."""
        objective = self.objective
        class_weights = objective.class_weights
        null_loss = -special.xlogy(class_weights, class_weights / objective.weight_sum).sum()
        if null_loss and objective.source.batch.offset is not None:
            null_loss = _minimize_loss(self._build_constant_objective(objective), self._select_initial_constants())
        return float(1 - loss / null_loss) if null_loss else None


def _minimize_loss(objective: DataObjective, coef: Array) -> float:
    """Return the minimum of a small convex objective, by Newton's method with bounded steps from `coef`."""
    model = objective.compute_quadratic_model(coef)
    step_size = 1.0
    for _ in range(_MAX_NULL_ITERATIONS):
        step = np.linalg.lstsq(model.hessian.to_dense(), -model.gradient)[0]
        if not -step @ model.gradient > _NULL_LOSS_RTOL * model.loss:
            break
        step *= step_size / max(1.0, np.abs(step).max() / _MAX_NULL_STEP)
        trial_model = objective.compute_quadratic_model(model.expansion_point + step)
        if trial_model.loss < model.loss:
            model = trial_model
            step_size = 1.0
        else:
            step_size /= 2
    return model.loss


def _add_scale_prior(penalty: Penalty) -> Penalty:
    """Bound the smoothed likelihood in the directions of log σ that have no penalty, except the intercept."""
    # If the intercept is fixed, a large category represents the constant, which must stay unpenalised.
    if not isinstance(penalty, Smoothing) or not penalty.is_free[0]:
        return penalty
    is_unpenalized = penalty.is_free & ~penalty.components.any(0)
    is_unpenalized[0] = False
    return replace(penalty, fixed_strengths=penalty.fixed_strengths + _SCALE_PRIOR_PRECISION * is_unpenalized)
