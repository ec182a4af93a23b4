"""Build a `FitResult` from the records of the schema, checking every key and array against the basis."""

import math

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ...bases import Basis, Linear, build_reader, list_required_keys
from ...bases.size import check_basis_size
from ...checks import MAX_FEATURES_WITH_LEVELS
from ...engine.layout import DesignLayout
from ...families import Family, Ordinal
from ...fitting.covariance_factor import Centring, CovarianceFactor
from ...fitting.feature_statistics import FeatureStatistics
from ...fitting.result import Estimate, FitResult, HessianSummary, TrainingSummary
from ...fitting.scores import QuadraticForm
from ...fitting.specification import Specification
from ...fitting.term_statistics import TermStatistics
from ...linalg.assembly import read_hessian
from ...objective.quadratic_model import QuadraticModel, get_hessian_structure, get_masked_diagonal
from ...solvers.penalties import Lasso
from ...solvers.reparameterization import Reparameterization
from ...sources.chunk import Interval
from ...sources.schema import Key
from ...sources.weights import WeightSummary
from .container import ArchiveReader
from .schema import (
    ColumnRanges,
    CovarianceRecord,
    HessianSummaryRecord,
    LassoRecord,
    LayoutRecord,
    ModelRecord,
    OutputRecord,
    QuadraticRecord,
)
from .values import decode_basis, decode_family

# The sparse covariance factor has at most a column for each coefficient of the main and the secondary predictors.
_MAX_SPARSE_COLUMNS = 2 * MAX_FEATURES_WITH_LEVELS


def decode_result(record: ModelRecord, archive: ArchiveReader) -> FitResult:
    basis = decode_basis(record.basis)
    layout = decode_layout(record, basis)
    specification = _decode_specification(record, basis)
    if not np.array_equal(archive.read_array(record.order, layout.feature_count, dtype=np.int64), layout.positions):
        raise ValueError("`order` does not match the basis")
    _check_outputs(record, specification.family)

    means = archive.read_array(record.means, layout.feature_count)
    statistics = FeatureStatistics(
        means=means,
        margin_means=archive.read_array(record.margins, count_margin_features(layout)),
        standard_deviations=np.ones(layout.feature_count),  # not saved, since only fitting uses them
        null_loss=record.null_loss,
        saturated_losses=np.array(record.least_losses),
    )
    estimates = [_decode_estimate(output, archive, layout, specification.family) for output in record.outputs]
    _check_conditional_factors(estimates, layout, specification.family)
    _check_random_terms(estimates, layout, specification)
    scale = None
    if specification.family.secondary_bases:
        if record.scale is None:
            raise ValueError(f"`scale` is null, but the family is {specification.family!r}")
        scale = decode_result(record.scale, archive)
    return FitResult(
        specification=specification,
        reparameterization=Reparameterization(layout),
        training_summary=_decode_training_summary(record, basis),
        feature_statistics=statistics,
        centring=Centring(_decode_constant_terms(record, layout), means),
        estimates=estimates,
        history=record.history,
        converged=record.converged,
        scale=scale,
    )


def decode_layout(record: LayoutRecord, basis: Basis) -> DesignLayout:
    basis.require_bound()
    check_basis_size(basis)
    return DesignLayout.from_basis(
        basis,
        record.intercept,
        None if record.spans is None else _decode_ranges("spans", record.spans, basis),
        record.centres_products,
        record.has_blocks,
        tuple(record.uncentred_columns),
        record.category_count,
    )


def count_margin_features(layout: DesignLayout) -> int:
    return max((features.stop for _, features in layout.margins.values()), default=0)


def _decode_ranges(key: str, pairs: ColumnRanges, basis: Basis) -> dict[Key, Interval]:
    ranges = dict(pairs)
    numeric_keys = build_reader(basis, None).numeric_keys
    if not set(numeric_keys) <= ranges.keys() or any(low > high for low, high in ranges.values()):
        raise ValueError(f"`{key}` must hold an interval for each of the basis's numeric columns {list(numeric_keys)}")
    return ranges


def _decode_specification(record: ModelRecord, basis: Basis) -> Specification:
    if not set(list_required_keys(basis)) <= set(record.columns):
        raise ValueError(f"`columns` is {record.columns}, which lacks some of the basis's columns")
    penalty: float | str | Lasso
    if isinstance(record.penalty, LassoRecord):
        penalty = Lasso(record.penalty.strength, record.penalty.l1_ratio, record.penalty.by_term)
    else:
        penalty = record.penalty
    return Specification(
        basis=basis,
        family=decode_family(record.family, record.family_arguments),
        intercept=record.intercept,
        penalty=penalty,
        solver=record.solver,
        columns=tuple(record.columns),
        has_vector_target=record.vector_target,
        target_names=tuple(record.target_names),
        weight_name=record.weight_name,
        offset=tuple(record.offset) if isinstance(record.offset, list) else record.offset,
        needs_offset=record.needs_offset,
        is_default=record.is_default,
        notes=tuple(record.notes),
        centres_shrunk_levels=record.centres_shrunk_levels,
    )


def _decode_training_summary(record: ModelRecord, basis: Basis) -> TrainingSummary:
    return TrainingSummary(
        weight_summary=WeightSummary(record.rows, record.weight, record.weight_type == "frequency", record.log_weight),
        loss_constant=record.loss_constant,
        ranges=_decode_ranges("ranges", record.ranges, basis),
        date_columns=frozenset(record.dates),
        target_ranges=record.target_ranges,
        offset_sum=np.array(record.offset_total) if isinstance(record.offset_total, list) else record.offset_total,
    )


def _decode_constant_terms(record: ModelRecord, layout: DesignLayout) -> tuple[slice, ...]:
    constant_terms = tuple(slice(start, stop) for start, stop in record.carriers)
    if not set(constant_terms) <= {term.features for term in layout.terms}:
        raise ValueError("`carriers` does not match the terms of the basis")
    return constant_terms


def _check_outputs(record: ModelRecord, family: Family) -> None:
    target_count = 1 if record.vector_target else len(record.target_ranges)
    expected_count = family.get_output_count(target_count)
    if not record.outputs or len(record.outputs) != expected_count:
        raise ValueError(f"it has {len(record.outputs)} outputs, but {expected_count} are expected")
    if len(record.least_losses) != expected_count:
        raise ValueError(f"`least_losses` has {len(record.least_losses)} values for {expected_count} outputs")
    for output in record.outputs:
        has_hessian = output.quadratic is not None or output.hessian_summary is not None
        if family.is_least_squares and has_hessian != (output.uncertainty is not None):
            raise ValueError(
                "least squares must have `uncertainty` with `quadratic` or `hessian_summary`, or none of them"
            )


def _check_conditional_factors(estimates: list[Estimate], layout: DesignLayout, family: Family) -> None:
    """Check that conditional covariance factors have levels, and that those of a joint fit share their columns."""
    factors = [*(estimate.covariance, estimate.joint_parameter_factor) for estimate in estimates]
    present_factors = [factor for factor in factors if factor is not None]
    if not any(factor.is_conditional for factor in present_factors):
        return
    if not layout.grouped_count:
        raise ValueError("`is_conditional` must be false, since no category is grouped")
    if not (family.has_class_outputs or family.joint_parameter_count):
        return
    column_counts = {
        (factor.dense_factor.shape[1], factor.sparse_factor.shape[1], factor.null_space.shape[1])
        for factor in present_factors
    }
    if len(column_counts) > 1:
        raise ValueError(f"the factors of a joint fit must have equal column counts, not {sorted(column_counts)}")


def _check_random_terms(estimates: list[Estimate], layout: DesignLayout, specification: Specification) -> None:
    """Check that each random intercept or slope has a smoothing parameter, from which its variance is computed."""
    for term_index, term in enumerate(layout.terms):
        if not (specification.is_random(term.definition) and term.definition.is_linear_or_categorical):
            continue
        if not all(estimate.term_statistics[term_index].smoothing_parameters for estimate in estimates):
            raise ValueError(f"`strengths[{term_index}]` is empty, but that term is a random effect")


def _decode_estimate(record: OutputRecord, archive: ArchiveReader, layout: DesignLayout, family: Family) -> Estimate:
    feature_count = layout.feature_count
    joint_parameter_count = family.joint_parameter_count
    fitted_family = None
    if family.nuisance_names or joint_parameter_count:
        if record.family_arguments is None:
            raise ValueError(f"an output lacks `family_arguments`, the estimated parameters of {family!r}")
        fitted_family = decode_family(family.name, record.family_arguments)
        if isinstance(fitted_family, Ordinal) and fitted_family.thresholds is None:
            raise ValueError("the `family_arguments` of an ordinal output lack `thresholds`")
    return Estimate(
        coef=archive.read_array(record.weights, feature_count),
        coef_low_part=None if record.low is None else archive.read_array(record.low, feature_count),
        loss=record.loss,
        pearson_chi2=record.squares,
        covariance=_decode_covariance(record.uncertainty, archive, feature_count),
        quadratic_model=_decode_quadratic_model(record.quadratic, archive, layout),
        term_statistics=_decode_term_statistics(record, layout),
        family=fitted_family,
        log_likelihood=record.log_likelihood,
        deviance_explained=record.explained,
        joint_parameter_factor=_decode_covariance(record.parameter_uncertainty, archive, joint_parameter_count),
        hessian_summary=_decode_hessian_summary(record.hessian_summary, archive, layout),
    )


def _decode_hessian_summary(
    record: HessianSummaryRecord | None, archive: ArchiveReader, layout: DesignLayout
) -> HessianSummary | None:
    if record is None:
        return None
    # Each column of a `Linear` is a separate effect.
    effect_count = sum(
        math.prod(len(atom.keys) for atom in term.atoms if isinstance(atom, Linear))
        for term in layout.terms
        if term.atoms
    )
    dense_block = None
    if record.dense_block is not None:
        dense_block = archive.read_array(record.dense_block, layout.ungrouped_count, layout.ungrouped_count)
    return HessianSummary(archive.read_array(record.effect_variances, effect_count), dense_block)


def _decode_term_statistics(record: OutputRecord, layout: DesignLayout) -> list[TermStatistics]:
    if not len(record.strengths) == len(record.scores) == len(record.too_small) == len(layout.terms):
        raise ValueError(f"`strengths`, `scores` and `too_small` must each have {len(layout.terms)} entries")
    values_per_test = len(QuadraticForm._fields)
    if any(len(scores) % values_per_test for scores in record.scores):
        raise ValueError(f"`scores` must have {values_per_test} numbers for each test")
    return [
        TermStatistics(tuple(strengths), tuple(scores), is_too_small)
        for strengths, scores, is_too_small in zip(record.strengths, record.scores, record.too_small, strict=True)
    ]


def _decode_covariance(
    record: CovarianceRecord | None, archive: ArchiveReader, row_count: int
) -> CovarianceFactor | None:
    if record is None:
        return None
    sparse_factor = np.zeros((row_count, 0))
    if record.local is not None:
        if record.local_columns > _MAX_SPARSE_COLUMNS:
            raise ValueError(f"`local_columns` is {record.local_columns:,}, above the limit {_MAX_SPARSE_COLUMNS:,}")
        values_name, indices_name, starts_name = record.local
        values = archive.read_array(values_name, None)
        column_indices = archive.read_array(indices_name, len(values), dtype=np.int64)
        row_starts = archive.read_array(starts_name, row_count + 1, dtype=np.int64)
        if np.any(row_starts[1:] < row_starts[:-1]):  # SciPy tests their differences, which can overflow
            raise ValueError("the row starts of `local` must not decrease")
        sparse_factor = scipy.sparse.csr_array((values, column_indices, row_starts), (row_count, record.local_columns))
        sparse_factor.check_format()  # SciPy's products do not check the indices
    return CovarianceFactor(
        dense_factor=archive.read_array(record.root, row_count, None),
        sparse_factor=sparse_factor,
        null_space=archive.read_array(record.null, row_count, None),
        scales=archive.read_array(record.scales, row_count),
        edf=archive.read_array(record.freedom, row_count),
        is_conditional=record.is_conditional,
    )


def _decode_quadratic_model(
    record: QuadraticRecord | None, archive: ArchiveReader, layout: DesignLayout
) -> QuadraticModel | None:
    if record is None:
        return None

    def read_hessian_array(key: str, *shape: int | None) -> Array:
        return archive.read_array(getattr(record, key), *shape)

    if layout.crossed_indices:
        raise ValueError("`quadratic` must be null, since `category_count` groups several categories")
    structure = get_hessian_structure(layout)
    hessian = read_hessian(structure, read_hessian_array)
    r_factor = None
    projected_residual = None
    if record.root is not None:
        r_factor = archive.read_array(record.root, None, structure.dense_size)
        if record.residual is not None:
            projected_residual = archive.read_array(record.residual, len(r_factor))
    return QuadraticModel(
        expansion_point=archive.read_array(record.point, layout.feature_count),
        loss=record.value,
        gradient=archive.read_array(record.gradient, layout.feature_count),
        hessian=hessian,
        hessian_diagonal=get_masked_diagonal(layout, hessian),
        pearson_chi2=record.squares,
        r_factor=r_factor,
        projected_residual=projected_residual,
    )
