"""The first step of a fit: lay out the design matrix in the strategy's coordinates, and build the objective."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ..engine.layout import DesignLayout
from ..linalg.factorization import MAX_UNREFINED_CONDITION
from ..objective.data_objective import DataObjective, compute_null_coef
from ..objective.quadratic_model import QuadraticModel
from ..solvers import SolverResult
from ..solvers.penalties import Ridge
from ..solvers.reparameterization import Reparameterization
from ..sources import Source
from ..sources.chunk import Interval
from ..sources.data_summary import DataSummary
from ..sources.schema import Key
from .feature_statistics import FeatureStatistics, compute_feature_statistics
from .limits import select_category_count
from .result import TrainingSummary
from .smoothing_penalty import select_uncentred_columns
from .specification import PenaltyArgument, Specification
from .strategy import Strategy

_MAX_GRAM_TRACE = 1e300  # a larger one may overflow when the matrix is factorised


class TargetFit(NamedTuple):
    """The fit of one column of y, with the coefficients of all its linear predictors stacked."""

    objective: DataObjective  # its family has the estimated nuisance parameters
    solution: SolverResult


@dataclass
class FitContext:
    """The working state of one attempt to fit a specification. `solving` sets the last three fields."""

    specification: Specification
    strategy: Strategy
    objective: DataObjective
    reparameterization: Reparameterization
    training_summary: TrainingSummary
    quadratic_models: list[QuadraticModel] | None = None  # for least squares: each output's whole loss, once known
    secondary_contexts: list[FitContext] = field(default_factory=list)  # one for each secondary predictor
    target_fits: list[TargetFit] = field(default_factory=list)
    solutions: list[SolverResult] = field(default_factory=list)  # `target_fits`, split into one for each output
    converged: bool = False

    @property
    def layout(self) -> DesignLayout:
        return self.objective.layout

    @cached_property
    def target_objectives(self) -> list[DataObjective]:
        """The objective of each column of y."""
        return [self.objective.select_output(target) for target in range(len(self.training_summary.target_ranges))]

    @cached_property
    def feature_statistics(self) -> FeatureStatistics:
        """Computed on first use, since they can take a pass and the inner fits of a path do not need them."""
        return compute_feature_statistics(
            self.objective,
            self.quadratic_models[0] if self.quadratic_models else None,
            self.training_summary.weight_sum,
            is_smoothed=self.specification.is_smoothed,
        )

    def with_penalty(self, penalty: PenaltyArgument) -> FitContext:
        """Return a copy with another penalty, which must suit the same strategy."""
        return replace(
            self,
            specification=replace(self.specification, penalty=penalty),
            secondary_contexts=[context.with_penalty(penalty) for context in self.secondary_contexts],
        )


def prepare_fit(specification: Specification, source: Source, strategy: Strategy) -> FitContext:
    """Return the context, not yet solved, in which the specification is fitted."""
    if strategy.method != "iterative" and not source.is_in_memory:
        return _prepare_streamed_least_squares(specification, source, strategy)
    layout = build_layout(specification, strategy, source.get_summary())
    return build_context(specification, source, strategy, layout)


def build_layout(specification: Specification, strategy: Strategy, summary: DataSummary) -> DesignLayout:
    category_count = None
    if strategy.allows_iterative_hessian:
        category_count = select_category_count(specification, summary.row_count)
    return DesignLayout.from_basis(
        specification.basis,
        specification.intercept,
        _get_scaling_ranges(strategy, summary),
        strategy.centres_products,
        uncentred_columns=select_uncentred_columns(specification, summary.ranges),
        category_count=category_count,
    )


def build_context(
    specification: Specification,
    source: Source,
    strategy: Strategy,
    layout: DesignLayout,
    quadratic_models: list[QuadraticModel] | None = None,
) -> FitContext:
    """Return the context for a given layout, including the contexts of the secondary predictors."""
    summary = source.get_summary()
    family = specification.family
    needs_pearson = specification.is_smoothed and family.uses_pearson_dispersion
    context = FitContext(
        specification,
        strategy,
        DataObjective(source, layout, family, needs_pearson=needs_pearson),
        Reparameterization(layout),
        TrainingSummary.from_data_summary(summary),
        quadratic_models,
    )
    for secondary in specification.secondary_specifications:
        secondary_context = build_context(secondary, source, strategy, build_layout(secondary, strategy, summary))
        secondary_context.training_summary = context.training_summary._replace(offset_sum=0.0)
        context.secondary_contexts.append(secondary_context)
    return context


def accumulate_least_squares(objective: DataObjective, summary: DataSummary) -> list[QuadraticModel]:
    """Return each output's loss as a quadratic about its best constant model. It takes one pass."""
    return objective.compute_quadratic_models(compute_null_coef(objective.layout, objective.family, summary))


def _get_scaling_ranges(strategy: Strategy, summary: DataSummary) -> Mapping[Key, Interval] | None:
    if strategy.coordinates == "raw":
        return None
    return summary.ranges if strategy.coordinates == "full_range" else summary.robust_ranges


def _prepare_streamed_least_squares(specification: Specification, source: Source, strategy: Strategy) -> FitContext:
    """Accumulate the Gram matrix in the pass that summarises the data, so that one pass is usually enough.

    The coordinates must then come from the first chunk. The pass is repeated if they do not suit the other rows.
    """
    summary = source.get_first_chunk_summary()
    layout = build_layout(specification, strategy, summary)
    models = accumulate_least_squares(DataObjective(source, layout, specification.family), summary)

    summary = source.get_summary()
    has_stale_ranges = _get_scaling_ranges(strategy, summary) != layout.ranges
    if has_stale_ranges and _needs_rescaling(specification, layout, models[0]):
        layout = build_layout(specification, strategy, summary)
        models = accumulate_least_squares(DataObjective(source, layout, specification.family), summary)
    return build_context(specification, source, strategy, layout, models)


def _needs_rescaling(specification: Specification, layout: DesignLayout, model: QuadraticModel) -> bool:
    """Return whether polynomials that were scaled to the wrong ranges would change the fit or lose precision."""
    reparameterization = Reparameterization(layout)
    if not reparameterization.terms:
        return False
    if specification.is_smoothed and any(len(term.factors) > 1 for term in reparameterization.terms):
        return True  # the smoothing penalty of a product depends on the coordinates of its margins
    if not model.hessian_diagonal.sum() < _MAX_GRAM_TRACE:
        return True
    factorization = Ridge.from_strength(reparameterization, 0).solve_subproblem(model).factorization
    is_well_conditioned = factorization.condition <= MAX_UNREFINED_CONDITION and not factorization.nullity
    return not is_well_conditioned
