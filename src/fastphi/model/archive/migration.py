"""Convert the description of an earlier format version to the current one. No other module handles those versions.

Each function maps a description to that of the next version. They run before the schema is checked, so a damaged file
may raise any of the errors that `load_result` reports as damage.
"""

from typing import Any

import msgspec
import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ...engine.grids import build_axes, compute_grid_features
from ...engine.layout import DesignLayout
from ...sources.chunk import Interval
from ...sources.schema import Key
from ...sources.times import NUMBER, UTC, learn_unit
from .container import ArchiveReader
from .reader import count_margin_features, decode_layout
from .schema import LayoutRecord
from .values import decode_basis

type Description = dict[str, Any]

_UNBOUNDED_TARGET_RANGE = (-1e300, 1e300)  # finite, as the schema requires
_MARGIN_GRID_SIZES = (64, 16, 4, 2, 1)  # points along each of 1, 2, 3, 4 or more numeric columns


def migrate_description(description: Description, version: int, archive: ArchiveReader) -> Description:
    migrations = _migrate_version_1, _migrate_version_2, _migrate_version_3, _migrate_version_4
    for migrate in migrations[version - 1 :]:
        description = migrate(description, archive)
    return description


def _migrate_version_1(description: Description, archive: ArchiveReader) -> Description:
    """Version 1 has only the basic families, and weights that count rows. It lacks the means of products' margins."""
    ranges = {key: (low, high) for key, (low, high) in description["ranges"]}
    description = description | {
        "basis": _add_units(description["basis"], ranges, description["dates"]),
        "is_default": False,
        "centres_products": False,
        "whole_weights": True,
        "log_weight": 0.0,
        "offset_total": 0.0,
        "null_loss": None,
        "least_loss": 0.0,
        "target_ranges": [_UNBOUNDED_TARGET_RANGE] * len(description["outputs"]),
        "family_arguments": {},
        "notes": [],
        "has_blocks": False,
        "scale": None,
    }
    layout_record = msgspec.convert(description | {"uncentred_columns": [], "category_count": None}, LayoutRecord)
    layout = decode_layout(layout_record, decode_basis(layout_record.basis))
    means = archive.read_array(description["means"], layout.feature_count)
    no_tests = {"scores": [[]] * len(layout.terms), "too_small": [False] * len(layout.terms)}
    return description | {
        "margins": archive.add_array(_estimate_margin_means(layout, means, ranges)),
        "outputs": [_migrate_diagonal_output(output, archive) | no_tests for output in description["outputs"]],
    }


def _add_units(basis: Description, ranges: dict[Key, Interval], date_columns: list[Key]) -> Description:
    """The dates of version 1 are in UTC, regardless of the input's time zone. It has no fills for missing values."""
    if "parts" in basis:
        return basis | {"parts": [_add_units(part, ranges, date_columns) for part in basis["parts"]]}
    if basis["kind"] == "Categorical":
        return basis | {"units": None, "fills": None}
    on = basis["arguments"]["on"]
    units = [
        UTC if key in date_columns else learn_unit(NUMBER, ranges[key][0], isinstance(key, str))
        for key in (on if isinstance(on, list) else [on])
    ]
    return basis | {"units": units, "fills": None}


def _migrate_diagonal_output(output: Description, archive: ArchiveReader) -> Description:
    """Version 1 stores a large category's parts of the covariance and the Hessian as diagonals, `extra` and `tail`."""
    uncertainty = output["uncertainty"]
    if uncertainty is not None:
        variances = archive.read_array(uncertainty["extra"], None)
        row_indices = np.flatnonzero(variances).astype(np.int64)
        entries = np.sqrt(np.abs(variances[row_indices])), row_indices, np.arange(len(row_indices), dtype=np.int64)
        names = [archive.add_array(array) for array in entries]
        uncertainty = uncertainty | {"local": names if row_indices.size else None}
    quadratic = output["quadratic"]
    if quadratic is not None:
        diagonal = archive.read_array(quadratic["tail"], None)
        quadratic = quadratic | {"blocks": archive.add_array(diagonal.reshape(1, 1, -1))}
    return output | {
        "uncertainty": uncertainty,
        "quadratic": quadratic,
        "family_arguments": None,
        "log_likelihood": None,
        "explained": None,
    }


def _estimate_margin_means(layout: DesignLayout, means: Array, ranges: dict[Key, Interval]) -> Array:
    """Return the feature means of the margins of products.

    A mean is exact if the product's other atoms sum to 1, or if the margin is itself a term that sums to 1. Otherwise
    it is approximated by the mean over a grid.
    """
    margin_means = np.zeros(count_margin_features(layout))
    for (term_index, axes), (margin, features) in layout.margins.items():
        term = layout.terms[term_index]
        other_axes = tuple(axis for axis in range(len(term.atoms)) if axis not in axes)
        first_feature = layout.find_first_feature(margin.atoms)
        if all(term.atoms[axis].sums_to_one for axis in other_axes):
            term_means = means[term.features].reshape([factor.feature_count for factor in term.factors])
            margin_means[features] = term_means.sum(other_axes).ravel()
        elif first_feature is not None and margin.sums_to_one:
            margin_means[features] = means[first_feature : first_feature + len(margin.positions)]
        else:
            grid_axes = build_axes(margin, ranges, _MARGIN_GRID_SIZES)
            margin_means[features] = compute_grid_features(layout, margin, grid_axes).mean(0)
    return margin_means


def _migrate_version_2(description: Description, archive: ArchiveReader) -> Description:
    """In version 2, integer weights count rows, and the levels of a shrunk category are centred over the rows."""
    has_integer_weights = description["whole_weights"]
    are_frequencies = has_integer_weights and description["weight"] != description["rows"]
    scale = description["scale"]
    return description | {
        "weight_type": "frequency" if are_frequencies else "precision",
        "log_weight": 0.0 if has_integer_weights else description["log_weight"],
        "least_losses": [description["least_loss"]] * len(description["outputs"]),
        "centres_shrunk_levels": description["penalty"] == "auto",
        "uncentred_columns": [],
        "scale": None if scale is None else _migrate_version_2(scale, archive),
    }


def _migrate_version_3(description: Description, archive: ArchiveReader) -> Description:
    """Version 3 has no jointly fitted family parameters, and leaves the sparse factor's column count implicit."""
    outputs = [
        output | {"uncertainty": _add_column_count(output["uncertainty"], archive), "parameter_uncertainty": None}
        for output in description["outputs"]
    ]
    scale = description["scale"]
    return description | {"outputs": outputs, "scale": None if scale is None else _migrate_version_3(scale, archive)}


def _add_column_count(uncertainty: Description | None, archive: ArchiveReader) -> Description | None:
    if uncertainty is None:
        return None
    if uncertainty["local"] is None:
        return uncertainty | {"local_columns": 0}
    column_indices = archive.read_array(uncertainty["local"][2], None, dtype=np.int64)
    return uncertainty | {"local_columns": int(column_indices.max(initial=-1)) + 1}


def _migrate_version_4(description: Description, archive: ArchiveReader) -> Description:
    """Version 4 has only direct Hessians, and stores the sparse factor's entries with their row indices."""
    outputs = [
        output
        | {key: _convert_sparse_factor(output[key], archive) for key in ("uncertainty", "parameter_uncertainty")}
        | {"hessian_summary": None}
        for output in description["outputs"]
    ]
    scale = None if description["scale"] is None else _migrate_version_4(description["scale"], archive)
    return description | {"category_count": None, "outputs": outputs, "scale": scale}


def _convert_sparse_factor(uncertainty: Description | None, archive: ArchiveReader) -> Description | None:
    if uncertainty is None:
        return None
    names = None
    if uncertainty["local"] is not None:
        values_name, *index_names = uncertainty["local"]
        values = archive.read_array(values_name, None)
        indices = tuple(archive.read_array(name, len(values), dtype=np.int64) for name in index_names)
        shape = len(archive.read_array(uncertainty["scales"], None)), uncertainty["local_columns"]
        matrix = scipy.sparse.csr_array((values, indices), shape)
        names = [archive.add_array(array) for array in (matrix.data, matrix.indices, matrix.indptr)]
    return uncertainty | {"local": names, "is_conditional": False}
