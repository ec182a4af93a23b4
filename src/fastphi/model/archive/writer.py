"""Convert a `FitResult` to the records of the schema."""

import sys

import numpy as np

from ...fitting.covariance_factor import CovarianceFactor
from ...fitting.result import Estimate, FitResult, HessianSummary
from ...objective.quadratic_model import QuadraticModel
from ...solvers.penalties import Lasso
from .container import ArchiveWriter
from .schema import CovarianceRecord, HessianSummaryRecord, LassoRecord, ModelRecord, OutputRecord, QuadraticRecord
from .values import encode_basis, encode_family_arguments


def encode_result(result: FitResult, archive: ArchiveWriter) -> ModelRecord:
    """Return the record, and add the arrays that it names to `archive`."""
    specification = result.specification
    layout = result.layout
    summary = result.training_summary
    statistics = result.feature_statistics
    penalty = specification.penalty
    offset = specification.offset
    return ModelRecord(
        basis=encode_basis(specification.basis),
        intercept=specification.intercept,
        spans=None if layout.ranges is None else list(layout.ranges.items()),
        centres_products=layout.centres_products,
        has_blocks=layout.has_blocks,
        uncentred_columns=list(layout.uncentred_columns),
        category_count=layout.category_count,
        family=specification.family.name,
        family_arguments=encode_family_arguments(specification.family),
        penalty=_encode_lasso(penalty) if isinstance(penalty, Lasso) else penalty,  # type: ignore[arg-type]
        solver=specification.solver,
        columns=list(specification.columns),
        vector_target=specification.has_vector_target,
        target_names=list(specification.target_names),
        weight_name=specification.weight_name,
        offset=list(offset) if isinstance(offset, tuple) else offset,
        needs_offset=specification.needs_offset,
        is_default=specification.is_default,
        notes=list(specification.notes),
        centres_shrunk_levels=specification.centres_shrunk_levels,
        rows=summary.row_count,
        weight=summary.weight_sum,
        weight_type="frequency" if summary.weight_summary.are_frequencies else "precision",
        log_weight=summary.weight_summary.log_total,
        loss_constant=summary.loss_constant,
        ranges=list(summary.ranges.items()),
        dates=[key for key in summary.ranges if key in summary.date_columns],
        target_ranges=summary.target_ranges,
        offset_total=np.asarray(summary.offset_sum).tolist(),
        order=archive.add_integers(layout.positions),
        means=archive.add_array(result.centring.means),
        margins=archive.add_array(statistics.margin_means),
        carriers=[(features.start, features.stop) for features in result.centring.constant_terms],
        null_loss=statistics.null_loss,
        least_losses=[statistics.get_saturated_loss(output) for output in range(len(result.estimates))],
        history=result.history,
        converged=result.converged,
        outputs=[_encode_estimate(estimate, archive) for estimate in result.estimates],
        scale=None if result.scale is None else encode_result(result.scale, archive),
    )


def _encode_lasso(lasso: Lasso) -> LassoRecord:
    return LassoRecord(strength=lasso.strength, l1_ratio=lasso.l1_ratio, by_term=lasso.by_term)


def _encode_estimate(estimate: Estimate, archive: ArchiveWriter) -> OutputRecord:
    log_likelihood = estimate.log_likelihood
    if log_likelihood is not None:
        log_likelihood = min(log_likelihood, sys.float_info.max)  # a perfect fit gives inf, which JSON cannot hold
    return OutputRecord(
        weights=archive.add_array(estimate.coef),
        low=archive.add_optional_array(estimate.coef_low_part),
        loss=estimate.loss,
        squares=estimate.pearson_chi2,
        family_arguments=None if estimate.family is None else encode_family_arguments(estimate.family),
        log_likelihood=log_likelihood,
        explained=estimate.deviance_explained,
        strengths=[list(statistics.smoothing_parameters) for statistics in estimate.term_statistics],
        scores=[list(statistics.score_tests) for statistics in estimate.term_statistics],
        too_small=[statistics.is_too_small for statistics in estimate.term_statistics],
        uncertainty=_encode_covariance(estimate.covariance, archive),
        parameter_uncertainty=_encode_covariance(estimate.joint_parameter_factor, archive),
        quadratic=_encode_quadratic_model(estimate.quadratic_model, archive),
        hessian_summary=_encode_hessian_summary(estimate.hessian_summary, archive),
    )


def _encode_hessian_summary(summary: HessianSummary | None, archive: ArchiveWriter) -> HessianSummaryRecord | None:
    if summary is None:
        return None
    return HessianSummaryRecord(
        effect_variances=archive.add_array(summary.effect_variances),
        dense_block=archive.add_optional_array(summary.dense_block),
    )


def _encode_covariance(factor: CovarianceFactor | None, archive: ArchiveWriter) -> CovarianceRecord | None:
    if factor is None:
        return None
    sparse_column_count = factor.sparse_factor.shape[1]
    sparse_names = None
    if sparse_column_count:
        entries = factor.sparse_factor.tocsr()
        sparse_names = (
            archive.add_array(entries.data),
            archive.add_integers(entries.indices),
            archive.add_integers(entries.indptr),
        )
    return CovarianceRecord(
        root=archive.add_array(factor.dense_factor),
        local=sparse_names,
        local_columns=sparse_column_count,
        null=archive.add_array(factor.null_space),
        scales=archive.add_array(factor.scales),
        freedom=archive.add_array(factor.edf),
        is_conditional=factor.is_conditional,
    )


def _encode_quadratic_model(model: QuadraticModel | None, archive: ArchiveWriter) -> QuadraticRecord | None:
    if model is None:
        return None
    return QuadraticRecord(
        value=model.loss,
        squares=model.pearson_chi2,
        point=archive.add_array(model.expansion_point),
        gradient=archive.add_array(model.gradient),
        root=archive.add_optional_array(model.r_factor),
        residual=archive.add_optional_array(model.projected_residual),
        **{key: archive.add_array(array) for key, array in model.hessian.to_arrays().items()},
    )
