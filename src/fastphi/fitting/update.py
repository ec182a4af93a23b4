"""Add rows to a least-squares fit. The old rows enter through their quadratic model, which is their exact loss."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from ..engine.grids import format_date
from ..engine.layout import DesignLayout
from ..engine.threads import limit_blas_threads
from ..objective.data_objective import DataObjective
from ..solvers.reparameterization import Reparameterization
from ..sources import Source
from ..sources.chunk import Chunk
from ..sources.data_summary import merge_ranges
from ..sources.schema import Key
from .context import FitContext
from .diagnostics import diagnose_fit, diagnose_row_count
from .fallback import Fallback, penalize_features
from .feature_statistics import compute_feature_statistics
from .rescaling import rescale_statistics
from .result import FitResult, TrainingSummary
from .result_builder import build_result
from .solving import solve_closed_form
from .specification import Specification
from .strategy import select_strategy

# How far new rows may lie outside a basis's support, relative to its width. The basis extrapolates there, so many such
# rows would distort the fit at its ends.
_MAX_OVERSHOOT = 0.05  # for any number of rows
_MAX_OUTLIER_OVERSHOOT = 0.5  # for at most _MAX_OUTLIER_FRACTION of the rows
_MAX_OUTLIER_FRACTION = 0.02  # of the old and new rows together


def update_result(previous: FitResult, source: Source) -> FitResult:
    """Return the fit of the rows of `previous` together with those of `source`."""
    output_count = len(source.get_first_chunk_summary().target_totals)
    if output_count != len(previous.estimates):
        raise ValueError(f"y has shape (n, {output_count}), but the model has {len(previous.estimates)} output(s)")
    specification = replace(previous.specification, solver="auto")
    if specification.is_default:  # the new rows may determine what the old ones did not
        specification = replace(specification, penalty=0.0, penalized_features=None)
    fallbacks: list[Fallback] = []
    with limit_blas_threads():
        while True:
            context = _prepare_update(previous, source, specification)
            diagnosis = diagnose_row_count(context)
            if diagnosis is None:
                solve_closed_form(context)
                diagnosis = diagnose_fit(context, fallbacks)
            if diagnosis.fallback is None:
                return build_result(context, diagnosis.warnings)
            fallbacks.append(diagnosis.fallback)
            specification = penalize_features(specification, diagnosis.fallback.features)


def _prepare_update(previous: FitResult, source: Source, specification: Specification) -> FitContext:
    """Return a context with the quadratic models of all rows, from one pass over the new ones."""
    layout = previous.layout
    old_statistics = previous.feature_statistics
    old_summary = previous.training_summary
    old_models = [estimate.quadratic_model for estimate in previous.estimates if estimate.quadratic_model is not None]
    # Expand about the old mean. The old curve can be huge at the new rows, which would lose precision.
    points = np.zeros((len(old_models), layout.feature_count))
    if layout.has_intercept:
        points[:, 0] = [old_statistics.means @ model.expansion_point for model in old_models]

    build_layout = partial(
        DesignLayout.from_basis, specification.basis, specification.intercept, category_count=layout.category_count
    )
    if specification.penalty == "auto" and previous.reparameterization.terms:
        # The penalty depends on the range that polynomials are scaled to, which must be that of one fit of all rows.
        ranges = merge_ranges(old_summary.ranges, source.get_summary().ranges)
        layout = build_layout(ranges, layout.centres_products, layout.has_blocks, layout.uncentred_columns)
        old_models = [model.shift_to(point) for model, point in zip(old_models, points, strict=True)]
        old_models, old_statistics = rescale_statistics(previous, layout, old_models)
    elif specification.basis != previous.specification.basis:  # the fallback has made its categories fixed effects
        layout = build_layout(layout.ranges, layout.centres_products, layout.has_blocks)

    objective = DataObjective(source, layout, specification.family, quadratic_terms=tuple(old_models))
    models = objective.compute_quadratic_models(points, use_qr=old_models[0].r_factor is not None)
    _require_missing_indicators(previous, source)
    _require_support(previous, source)
    summary = TrainingSummary.from_data_summary(source.get_summary(), old_summary)
    strategy = select_strategy(specification, source, has_gram_matrix=True)
    context = FitContext(specification, strategy, objective, Reparameterization(layout), summary, models)
    context.feature_statistics = compute_feature_statistics(
        objective, models[0], summary.weight_sum, (old_statistics, old_summary.weight_sum)
    )
    return context


def _require_missing_indicators(previous: FitResult, source: Source) -> None:
    """Reject missing values in a column without an indicator, since they would be fitted as its median."""
    atoms = previous.specification.basis.list_atoms()
    columns = source.get_summary().incomplete_keys - {atom.keys[0] for atom in atoms if atom.is_missing_indicator}
    if columns:
        raise ValueError(
            f"the new rows of column {min(columns, key=str)!r} have missing values, but the model has no indicator for "
            'them, since its training rows had none; drop those rows, or fit all the rows with missing="indicator"'
        )


def _require_support(previous: FitResult, source: Source) -> None:
    """Reject new rows that lie where the basis has no functions to fit them with."""
    new_summary = source.get_summary()
    max_outlier_count = _MAX_OUTLIER_FRACTION * (previous.training_summary.row_count + new_summary.row_count)
    for atom in previous.specification.basis.list_atoms():
        for key, (lower, upper) in zip(atom.keys, atom.get_support() or (), strict=False):
            width = upper - lower
            old_min, old_max = previous.training_summary.ranges[key]
            # If old rows lay far outside the support, it is deliberately narrow, and their range is accepted too.
            if max(lower - old_min, old_max - upper) > _MAX_OUTLIER_OVERSHOOT * width:
                lower = min(lower, old_min)
                upper = max(upper, old_max)
            new_min, new_max = new_summary.ranges[key]
            overshoot = max(lower - new_min, new_max - upper) / width
            if overshoot <= _MAX_OVERSHOOT:
                continue
            if overshoot <= _MAX_OUTLIER_OVERSHOOT:
                margin = _MAX_OVERSHOOT * width
                count_outliers = partial(_count_rows_outside, key, lower - margin, upper + margin)
                if source.reduce(count_outliers, operator.add, is_io_bound=True) <= max_outlier_count:
                    continue
            format_value = format_date if key in new_summary.date_keys else "{:.6g}".format
            raise ValueError(
                f"the new rows of column {key!r} run from {format_value(new_min)} to {format_value(new_max)}, but "
                f"{atom.label} covers only {format_value(lower)} to {format_value(upper)}; fit again with a basis that "
                "is bound to a wider range, as by basis.bind(X) on rows that span it"
            )


def _count_rows_outside(key: Key, lower: float, upper: float, chunk: Chunk) -> int:
    values = chunk.numeric_columns[key]
    return int(np.count_nonzero((values < lower) | (values > upper)))
