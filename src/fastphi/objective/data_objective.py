"""The unpenalised loss as a sum over a source's chunks. This is all that solvers see of the data."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy import ndarray as Array

from ..engine.active_set import prune_design
from ..engine.design_matrix import ChunkResult, DesignMatrix, GramResult, Loss, build_task, merge_results
from ..engine.exact_gradient import supports_exact_gradient
from ..engine.layout import DesignLayout
from ..engine.order_statistics import summarize_robustly
from ..engine.sgd import SgdState
from ..engine.stacked_layout import StackedLayout
from ..families import Family
from ..families.base import TargetSummary
from ..linalg.assembly import build_diagonal_hessian
from ..linalg.factorization import Factorization
from ..linalg.hessian import Hessian
from ..linalg.stacking import stack_structures
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.data_summary import DataSummary
from ..sources.sampling import SAMPLE_ROW_COUNT
from ..sources.weights import WeightSummary
from . import hessian_correction, row_statistics, scale, separation
from .pass_costs import PassCosts
from .proximal_term import build_proximal_term
from .quadratic_model import QuadraticModel, get_hessian_structure, mask_roundoff
from .separation import SeparationStatistics

# From this many rows a subsample saves time, and the expected Hessian converges as fast as the observed one.
_MIN_LARGE_ROW_COUNT = 3 * SAMPLE_ROW_COUNT
_MAX_IO_BOUND_SIZE = 512  # coefficients; each thread of an I/O-bound pass allocates a Hessian
_MIN_SAMPLE_ROWS_PER_FEATURE = 32  # with fewer, a subsample's fit is too noisy to be a useful start

_ignore_overflow = np.errstate(invalid="ignore", over="ignore")  # a line search rejects a trial step that overflows


def compute_null_coef(
    layout: DesignLayout, family: Family, summary: DataSummary, locations: Sequence[float] | None = None
) -> Array:
    """Return the coefficients, shape (columns of y, features), that give Φ·coef = link(mean y) − mean offset.

    This approximates the best constant model of a family of one predictor. `locations`, if given, replace the means
    of y. The coefficients are 0 if the layout has no suitable constant.
    """
    coefs = np.zeros((len(summary.target_totals), layout.feature_count))
    constant_features = next((term.features for term in layout.terms if term.sums_to_one), None)
    # Without an intercept, only a non-default link needs the constant: there η = 0 may give no valid mean.
    if layout.has_intercept or (constant_features and not family.has_default_link):
        means = np.array(locations or np.divide(summary.target_totals, summary.weight_sum))[:, None]
        mean_offset = summary.offset_total / summary.weight_sum
        coefs[:, constant_features] = family.link_function.compute_initial_eta(means) - mean_offset
    return coefs


@dataclass
class DataObjective(PassCosts):
    """L(coef) = Σᵢ wᵢ·ℓ(yᵢ, ηᵢ) for one column of y, where ηᵢ has K ≥ 1 linear predictors.

    With one predictor, `coef` belongs to `layout`. With several, `with_stack` gives their layouts, and `coef` is the
    concatenation of their coefficients. Each `compute_*` method takes one pass over the rows unless it says otherwise.
    """

    source: Source
    layout: DesignLayout  # of the main basis
    family: Family
    output: int = 0  # the index of the column of y
    quadratic_terms: tuple[QuadraticModel, ...] = ()  # added to the loss: one for each column of y, or none
    uses_observed_hessian: bool = False  # whether to use it even where the default is the expected Hessian
    needs_pearson: bool = False  # whether `pearson_chi2` must use Fisher's information, whichever Hessian is in use
    stack: StackedLayout | None = None
    data_parameters: tuple[float, ...] = ()  # see `Family.get_data_parameters`
    mean_variance: scale.MeanVariance | None = None  # see `with_mean_variance`

    def select_output(self, output: int) -> Self:
        """Return the objective of another column of y. It shares the cached target summaries."""
        if output == self.output:
            return self
        objective = object.__new__(type(self))  # several times faster than `replace`, for a y of many columns
        vars(objective).update(vars(self), output=output)
        return objective

    def with_stack(self, stack: StackedLayout) -> Self:
        """Return the objective that a fit of these predictors minimises."""
        return replace(self, stack=stack)._with_data_parameters(self.source.get_summary().weight_summary)

    def _with_data_parameters(self, weight_summary: WeightSummary) -> Self:
        parameters = self.family.get_data_parameters(weight_summary, self.class_weights, self._target_unit)
        return replace(self, data_parameters=parameters)

    @property
    def _target_unit(self) -> float:
        return scale.get_target_unit(self.source.get_summary().target_ranges[self.output])

    # The coefficients.

    @property
    def design(self) -> DesignLayout | StackedLayout:
        return self.stack or self.layout

    @property
    def layouts(self) -> Sequence[DesignLayout]:
        """The layout of each block of coefficients."""
        return [self.layout] if self.stack is None else self.stack.layouts

    @property
    def coef_slices(self) -> Sequence[slice]:
        return [slice(0, self.size)] if self.stack is None else self.stack.coef_slices

    @property
    def size(self) -> int:
        return self.layout.feature_count if self.stack is None else self.stack.size

    @property
    def dense_size(self) -> int:
        """The number of coefficients outside the large categories that a factorisation eliminates."""
        if self.stack is None or self.has_iterative_hessian:
            return sum(layout.ungrouped_count for layout in self.layouts)
        return stack_structures(list(map(get_hessian_structure, self.layouts))).dense_size

    @property
    def has_iterative_hessian(self) -> bool:
        return self.layout.is_iterative if self.stack is None else self.stack.is_iterative

    # The data.

    @property
    def row_count(self) -> int:
        return self.source.get_summary().row_count

    @property
    def weight_sum(self) -> float:
        return self.source.get_summary().weight_sum

    @property
    def mean_target(self) -> float:
        return self.source.get_summary().target_totals[self.output] / self.weight_sum

    @property
    def class_weights(self) -> Array:
        return self.family.get_class_weights(self.source.get_summary().class_weights)

    @cached_property
    def _robust_target_summaries(self) -> list[TargetSummary]:
        return summarize_robustly(self.source, self.family)

    @property
    def target_summary(self) -> TargetSummary:
        """For a family that resists outliers, it holds order statistics, which take one pass on first use."""
        if self._robust_target_summaries:
            return self._robust_target_summaries[self.output]
        return TargetSummary(self.mean_target, self.source.get_summary().target_ranges[self.output])

    def compute_null_coefs(self) -> Array:
        """Return `compute_null_coef` at the locations of `target_summary`."""
        locations = [summary.mean for summary in self._robust_target_summaries]
        return compute_null_coef(self.layout, self.family, self.source.get_summary(), locations)

    @property
    def is_io_bound(self) -> bool:
        """Whether each chunk should get a thread, because reading dominates. The user's code never runs in threads."""
        return (
            not self.source.is_in_memory
            and self.family.has_compiled_loss
            and not any(layout.functions for layout in self.layouts)
            and self.size <= _MAX_IO_BOUND_SIZE
            and not self.has_expensive_hessian
        )

    def reduce[T](self, task: Callable[[Chunk], T], combine: Callable[[T, T], T]) -> T:
        return self.source.reduce(task, combine, is_io_bound=self.is_io_bound)

    # The loss and its gradient.

    @property
    def uses_fisher_scoring(self) -> bool:
        """Whether the Hessian is the expected one. On many rows it is, so that standard errors need no extra pass."""
        if self.uses_observed_hessian or self.family.has_canonical_hessian:
            return False
        return self.family.uses_fisher_scoring or self.row_count >= _MIN_LARGE_ROW_COUNT

    @property
    def loss(self) -> Loss:
        return self.get_loss(self.uses_fisher_scoring)

    def get_loss(self, use_expected_hessian: bool) -> Loss:
        loss = self.family.get_loss(use_expected_hessian)
        if self.stack is None:
            return loss
        return loss._replace(parameters=loss.parameters + self.data_parameters, get_auxiliary=self.mean_variance)

    def _build_task[T](self, method: Callable[..., T], *arguments: Array, **options: bool) -> Callable[[Chunk], T]:
        return build_task(method, self.design, self.loss, *arguments, self.output, **options)

    @_ignore_overflow
    def compute_loss(self, coef: Array) -> float:
        task = self._build_task(DesignMatrix.evaluate_loss, coef, with_gradient=False)
        loss = float(self.source.reduce(task, operator.add, is_io_bound=self.is_io_bound)[0])
        return loss + self.quadratic_terms[self.output].shift_to(coef).loss if self.quadratic_terms else loss

    @_ignore_overflow
    def compute_loss_and_gradient(self, coef: Array, with_value: bool = True) -> tuple[float, Array]:
        """Without `with_value` the loss is undefined, which saves a logarithm for each row."""
        task = self._build_task(DesignMatrix.evaluate_loss, coef, with_value=with_value)
        totals = self.source.reduce(task, operator.add, is_io_bound=self.is_io_bound)
        if not self.quadratic_terms:
            return float(totals[0]), totals[1:]
        quadratic_term = self.quadratic_terms[self.output].shift_to(coef)
        return float(totals[0]) + quadratic_term.loss, totals[1:] + quadratic_term.gradient

    @property
    def supports_double_double(self) -> bool:
        return not self.quadratic_terms and supports_exact_gradient(self.layout)

    def compute_double_double_gradient(self, high: Array, low: Array) -> tuple[float, Array]:
        """Return the squared loss and its gradient at high + low, each rounded once from about 32 digits."""
        task = build_task(DesignMatrix.compute_exact_gradient, self.layout, np.array([high, low]), self.output)
        loss, *gradient = map(math.fsum, self.reduce(task, _concatenate).T.tolist())
        return loss, np.array(gradient)

    def run_sgd_epoch(
        self,
        coef: Array,
        drift: Array,
        ridge: Array,
        factor: Array,
        batch_size: int,
        is_anchored: bool,
        rng: np.random.Generator,
    ) -> Array:
        """Return the coefficients after one epoch. See `SgdState`; here `drift` and `ridge` are sums over all rows."""
        state = SgdState(coef, drift / self.row_count, ridge / self.row_count, factor, batch_size, is_anchored)
        if self.source.on_pass is not None:
            self.source.on_pass(self.row_count)
        for chunk in self.source.iter_chunks():
            DesignMatrix(self.design, chunk).run_sgd_epoch(self.loss, state, rng, self.output)
        return state.coef

    # The Hessian.

    @property
    def supports_qr(self) -> bool:
        """QR needs some dense features. It allows a large category only if there is one predictor."""
        if self.stack is None:
            return self.dense_size > 0 and not self.has_iterative_hessian
        return not any(layout.grouped_count for layout in self.layouts)

    @_ignore_overflow
    def compute_hessian_product(self, coef: Array, vector: Array) -> Array:
        task = self._build_task(DesignMatrix.multiply_hessian, coef, vector)
        product = self.source.reduce(task, operator.add, is_io_bound=self.is_io_bound)
        return product + self.quadratic_terms[self.output].hessian @ vector if self.quadratic_terms else product

    def _get_masked_diagonal(self, hessian: Hessian) -> Array:
        """Return the value of `QuadraticModel.hessian_diagonal` for this Hessian."""
        diagonal = hessian.get_diagonal()
        if self.stack is None:
            return mask_roundoff(self.layout, diagonal)
        blocks = zip(self.layouts, self.coef_slices, strict=True)
        return np.concatenate([mask_roundoff(layout, diagonal[block]) for layout, block in blocks])

    def compute_quadratic_model(
        self, coef: Array, *, use_qr: bool = False, use_expected_hessian: bool = False
    ) -> QuadraticModel:
        return self.compute_quadratic_models(coef[None], use_qr=use_qr, use_expected_hessian=use_expected_hessian)[0]

    @_ignore_overflow
    def compute_quadratic_models(
        self, coefs: Array, *, use_qr: bool = False, use_expected_hessian: bool = False, qr_floor: float = 0.0
    ) -> list[QuadraticModel]:
        """Expand the loss about each row of `coefs`, for consecutive columns of y from `output` on.

        Several rows share one Hessian, so they require least squares. With `use_qr` the models have an R factor, for
        which each row's Hessian is raised to qr_floor/(1 + η²).
        """
        use_qr = use_qr and self.supports_qr
        use_expected_hessian = use_expected_hessian or self.uses_fisher_scoring
        task = self.build_expansion_task(coefs, use_qr, use_expected_hessian, qr_floor)
        total = self.source.reduce(task, merge_results, is_io_bound=not use_qr and self.is_io_bound).assemble()
        if self.needs_pearson and not (use_expected_hessian or self.family.has_canonical_hessian):
            pearson_task = partial(row_statistics.sum_pearson_chi2, self.layout, self.family, self.output, coefs[0])
            total = total._replace(pearson_chi2=np.array([self.reduce(pearson_task, operator.add)]))
        return self._build_quadratic_models(coefs, total)

    def build_expansion_task(
        self, coefs: Array, use_qr: bool, use_expected_hessian: bool, qr_floor: float
    ) -> Callable[[Chunk], ChunkResult]:
        """Return the function that expands the loss on one chunk."""
        loss = self.get_loss(use_expected_hessian)
        method = DesignMatrix.expand_loss_partially
        return build_task(method, self.design, loss, coefs, self.output, use_qr=use_qr, hessian_floor=qr_floor)

    def _build_quadratic_models(self, coefs: Array, total: GramResult) -> list[QuadraticModel]:
        is_least_squares = self.family.is_least_squares
        hessian = total.hessian
        r_factor = None
        projected_residuals: Sequence[Array | None] = [None] * len(coefs)
        if total.r_factor is not None:
            r_factor = total.r_factor[:, : self.dense_size]
            hessian = hessian.with_dense_block_from(r_factor)
            if is_least_squares and hessian.is_dense:
                projected_residuals = list(total.r_factor[:, self.dense_size :].T)
        diagonal = self._get_masked_diagonal(hessian)

        models = []
        for k, residual in enumerate(projected_residuals):
            pearson_chi2 = float(total.pearson_chi2[k] if residual is None else residual @ residual)
            model = QuadraticModel(
                expansion_point=coefs[k],
                loss=pearson_chi2 / 2 if is_least_squares else total.loss,
                gradient=total.gradients[k],
                hessian=hessian,
                hessian_diagonal=diagonal,
                pearson_chi2=pearson_chi2,
                min_row_hessian=total.min_row_hessian,
                r_factor=r_factor,
                projected_residual=residual,
            )
            models.append(model + self.quadratic_terms[self.output + k] if self.quadratic_terms else model)
        return models

    def compute_observed_hessian(self, coef: Array) -> Hessian:
        """Return the second derivative of the loss, which may be indefinite, without the quadratic terms."""
        loss = self.get_loss(use_expected_hessian=False)
        if self.stack is None and self.family.uses_fisher_scoring:
            return self.reduce(
                partial(row_statistics.sum_signed_hessian, self.layout, loss, self.output, coef), operator.add
            )
        task = build_task(DesignMatrix.expand_loss, self.design, loss, coef[None], self.output)
        return self.reduce(task, GramResult.merge).hessian

    @_ignore_overflow
    def compute_diagonal_model(self, coef: Array) -> QuadraticModel:
        """Return an inexact model with only the Hessian's diagonal, from two passes."""
        task = self._build_task(DesignMatrix.compute_hessian_diagonal, coef)
        hessian = build_diagonal_hessian(self.reduce(task, operator.add))
        loss, gradient = self.compute_loss_and_gradient(coef)
        diagonal = self._get_masked_diagonal(hessian)
        return QuadraticModel(coef, loss, gradient, hessian, diagonal, 2 * loss, is_exact=False)

    def compute_active_hessian(self, coef: Array, indices: Array) -> Array:
        """Return the Hessian's rows and columns at the sorted `indices`, which include every nonzero coefficient."""
        if len(indices) == self.size:
            return self.compute_quadratic_model(coef).hessian.to_dense()
        design, kept_indices = prune_design(self.design, indices)
        order = np.argsort(kept_indices)
        positions = order[kept_indices[order].searchsorted(indices)]
        method = DesignMatrix.compute_active_hessian
        task = build_task(method, design, self.loss, coef[kept_indices], positions, self.output)
        return self.source.reduce(task, operator.add, is_io_bound=False)

    def update_gradient(self, model: QuadraticModel, coef: Array, *, is_exact: bool) -> QuadraticModel:
        """Return a model with the Hessian of `model`, and the loss and gradient at `coef`."""
        loss, gradient = self.compute_loss_and_gradient(coef)
        r_factor = model.r_factor if is_exact else None
        return QuadraticModel(
            coef, loss, gradient, model.hessian, model.hessian_diagonal, 2 * loss, r_factor=r_factor, is_exact=is_exact
        )

    @property
    def can_correct_hessian(self) -> bool:
        """Whether `correct_quadratic_model` applies, and saves much time."""
        if self.quadratic_terms or self.family.uses_fisher_scoring or self.stack is not None:
            return False
        return not self.layout.sums_in_place and self.is_correction_faster

    @_ignore_overflow
    def correct_quadratic_model(
        self, base: QuadraticModel, coef: Array, *, is_approximate: bool = False
    ) -> QuadraticModel | None:
        """Return the model at `coef` by `hessian_correction`, or None if a new Hessian is needed."""
        task = hessian_correction.build_correction_task(self.layout, self.loss, self.output, base, coef, is_approximate)
        model = hessian_correction.apply_correction(base, coef, self.reduce(task, hessian_correction.merge_corrections))
        return None if model is None else replace(model, hessian_diagonal=self._get_masked_diagonal(model.hessian))

    # Subsamples.

    def draw_subsample(self) -> Self | None:
        """Return this objective on a subsample that is reweighted to represent all rows; None if it saves no time."""
        dense_size = self.layout.ungrouped_count
        if self.row_count < _MIN_LARGE_ROW_COUNT or dense_size > SAMPLE_ROW_COUNT // _MIN_SAMPLE_ROWS_PER_FEATURE:
            return None
        if self.has_iterative_hessian:  # its solves would cost as much as those of all rows
            return None
        if self.source.is_remote and not self.has_expensive_hessian:  # a remote sample still reads every row
            return None
        sample = replace(self, source=self.source.draw_subsample())
        if self.stack is None:
            return sample
        weight_summary = self.source.get_summary().weight_summary
        if not weight_summary.are_frequencies:  # the sample's precisions are scaled up
            weight_summary = sample.source.get_summary().weight_summary
        return sample._with_data_parameters(weight_summary)

    def build_subsample_model(self, coef: Array) -> tuple[DataObjective, QuadraticModel] | None:
        """Return a subsample's objective, with a `proximal_term` about `coef`, and its model at `coef`."""
        sample = self.draw_subsample()
        if sample is None:
            return None
        model = sample.compute_quadratic_model(coef)
        if not np.isfinite(model.hessian_diagonal).all():
            return None
        proximal_term = build_proximal_term(model, self.layouts, self.coef_slices, sample.row_count)
        return replace(sample, quadratic_terms=(proximal_term,) * (self.output + 1)), model + proximal_term

    # Other statistics of the rows.

    def compute_separation_statistics(self, coef: Array, step: Array) -> SeparationStatistics:
        task = partial(separation.compute_statistics, self.design, self.family, self.output, coef, step)
        return self.reduce(task, SeparationStatistics.merge)

    def compute_max_relative_change(self, coef: Array, step: Array) -> float:
        """Return the maximum over the rows of |Δη|/(1 + |η|)."""
        return self.reduce(partial(separation.compute_max_relative_change, self.design, coef, step), max)

    def evaluate_families(
        self, coef: Array, weight_summary: WeightSummary, families: Sequence[Family], multiplicity: float = 1.0
    ) -> list[tuple[float, Array]]:
        """Return the loss and the likelihood statistics of each of these families of one predictor.

        Each row of a subsample represents `multiplicity` rows, so its precision is sample_weight/multiplicity.
        """
        task = partial(
            row_statistics.evaluate_families, self.layout, families, self.output, weight_summary, coef, multiplicity
        )
        return [(float(totals[0]), totals[1:]) for totals in self.reduce(task, operator.add)]

    def compute_row_derivatives(self, coef: Array, chunk: Chunk) -> tuple[Array, Array]:
        """Return each row's weighted gradient and expected Hessian in each output's η, both (outputs, n)."""
        stack = self.stack or StackedLayout([self.layout])
        loss = self.get_loss(use_expected_hessian=True)
        derivatives = DesignMatrix(stack, chunk).evaluate_rows(loss, coef, self.output)
        outputs = np.arange(self.family.get_output_count(1))
        diagonal_indices = outputs * (outputs + 3) // 2  # of the entries (k, k) in a packed Hessian
        return derivatives.gradient[outputs], derivatives.hessian[diagonal_indices]

    def compute_held_out_loss(self, coef: Array, chunk: Chunk, weight_summary: WeightSummary) -> float:
        """Return the negative log-likelihood of the rows of `chunk`, at dispersion 1. It does not read `source`."""
        family = self.family.resolve_loss_parameters()
        if self.stack is None:
            (totals,) = row_statistics.evaluate_families(
                self.layout, [family], self.output, weight_summary, coef, 1.0, chunk
            )
            return float(totals[0] + totals[1])  # the loss plus its constant
        loss = family.get_loss()
        loss = loss._replace(parameters=loss.parameters + family.get_data_parameters(weight_summary, None, 0.0))
        return float(DesignMatrix(self.stack, chunk).evaluate_loss(loss, coef, self.output, with_gradient=False)[0])

    # A family with a scale predictor.

    def with_mean_variance(self, factorization: Factorization, dispersion: float) -> Self:
        """Add the variance of the fitted mean, under the covariance dispersion·F·Fᵀ, to each squared residual."""
        return replace(self, mean_variance=scale.MeanVariance(self.layout, factorization, dispersion))

    def has_collapsed_scale(self, coef: Array, model: QuadraticModel | None) -> bool:
        """Return whether σ has fallen to rounding error at some row. A pass is needed unless `model` rules that out."""
        if model is not None:
            max_information = model.hessian.get_diagonal()[self.coef_slices[0]].max()
            max_precision = max_information * self.row_count / self.weight_sum
            if max_precision * (scale.SUSPECT_RELATIVE_SCALE * self._target_unit) ** 2 < 1:
                return False
        return self.reduce(partial(scale.has_collapsed_scale, self.design, coef, self._target_unit), operator.or_)


def _concatenate(first: Array, second: Array) -> Array:
    return np.concatenate([first, second])
