"""The keys of model.json in the current version, with their types and ranges.

Each field name is a saved key, so none may be renamed. docs/format.md gives their meanings. The checks that relate one
key to another, or to an array, are in `reader`.
"""

import sys
from typing import Annotated, Any, Final, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

FORMAT: Final = "fastphi-model"
VERSION: Final = 5

_MAX_FLOAT = sys.float_info.max  # as a bound, it excludes infinity and NaN

type Finite = Annotated[float, Meta(ge=-_MAX_FLOAT, le=_MAX_FLOAT)]
type NonNegative = Annotated[float, Meta(ge=0, le=_MAX_FLOAT)]
type Positive = Annotated[float, Meta(gt=0, le=_MAX_FLOAT)]
type Count = Annotated[int, Meta(ge=1)]
type ArrayName = str  # of a member of the ZIP file, without ".npy"
type ColumnKey = str | int
type ColumnRanges = list[tuple[ColumnKey, tuple[Finite, Finite]]]
type BasisDescription = dict[str, Any]  # a `CompositeRecord` or an `AtomRecord`, by its "kind"
type Arguments = dict[str, Any]  # of a public constructor, which validates them


class Header(Struct):
    format: Literal["fastphi-model"]
    version: Count


class CompositeRecord(Struct):
    kind: Literal["Sum", "Product"]
    parts: list[BasisDescription]


class ProductRecord(CompositeRecord):
    combinations: list[list[list[Annotated[int, Meta(ge=0, lt=2**31)]]] | None] | None = None


class AtomRecord(Struct, kw_only=True):
    kind: str
    arguments: Arguments
    columns_seen: Count | None
    units: list[str] | None
    fills: list[Finite | None] | None


class LevelsRecord(Struct, kw_only=True, frozen=True):
    """The `levels` of a large category: the integers, followed by the others."""

    integers: ArrayName | None
    others: ArrayName  # the bytes of a JSON list


class LassoRecord(Struct, kw_only=True):
    strength: NonNegative
    l1_ratio: NonNegative
    by_term: bool


class CovarianceRecord(Struct, kw_only=True):
    """A `CovarianceFactor`."""

    root: ArrayName
    local: tuple[ArrayName, ArrayName, ArrayName] | None  # in CSR form: values, column indices, row starts
    local_columns: Annotated[int, Meta(ge=0)]
    null: ArrayName
    scales: ArrayName
    freedom: ArrayName
    is_conditional: bool


class QuadraticRecord(Struct, kw_only=True):
    """A `QuadraticModel`."""

    value: Finite
    squares: Finite
    point: ArrayName
    gradient: ArrayName
    root: ArrayName | None
    residual: ArrayName | None
    # The keys of `Hessian.to_arrays`.
    head: ArrayName
    cross: ArrayName
    blocks: ArrayName


class HessianSummaryRecord(Struct, kw_only=True):
    """A `HessianSummary`."""

    effect_variances: ArrayName
    dense_block: ArrayName | None


class OutputRecord(Struct, kw_only=True):
    """An `Estimate`."""

    weights: ArrayName
    low: ArrayName | None
    loss: Finite
    squares: Finite
    family_arguments: Arguments | None
    log_likelihood: Finite | None
    explained: Finite | None
    strengths: list[list[Finite]]
    scores: list[list[Finite]]
    too_small: list[bool]
    uncertainty: CovarianceRecord | None
    parameter_uncertainty: CovarianceRecord | None
    quadratic: QuadraticRecord | None
    hessian_summary: HessianSummaryRecord | None


class LayoutRecord(Struct, kw_only=True):
    """The keys that determine the `DesignLayout`, and so the shapes of the arrays."""

    basis: BasisDescription
    intercept: bool
    spans: ColumnRanges | None
    centres_products: bool
    has_blocks: bool
    uncentred_columns: list[ColumnKey]
    category_count: Annotated[int, Meta(ge=0)] | None


class ModelRecord(LayoutRecord, kw_only=True):
    """A `FitResult`."""

    # The specification.
    family: str
    family_arguments: Arguments
    penalty: NonNegative | Literal["auto"] | LassoRecord
    solver: str
    columns: list[ColumnKey]
    vector_target: bool
    target_names: list[str]
    weight_name: str | None
    offset: Finite | str | list[str] | None
    needs_offset: bool
    is_default: bool
    notes: list[str]
    centres_shrunk_levels: bool

    # The summary of the training rows.
    rows: Count
    weight: Positive
    weight_type: Literal["precision", "frequency"]
    log_weight: Finite
    loss_constant: Finite
    ranges: ColumnRanges
    dates: list[ColumnKey]
    target_ranges: list[tuple[Finite, Finite]]
    offset_total: Finite | list[Finite]

    # The features.
    order: ArrayName
    means: ArrayName
    margins: ArrayName
    carriers: list[tuple[int, int]]

    # The fit.
    null_loss: Finite | None
    least_losses: list[Finite]
    history: list[Finite]
    converged: bool
    outputs: list[OutputRecord]
    scale: ModelRecord | None


def _convert_numpy_value(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be saved")


def to_json_values(record: Struct) -> dict[str, Any]:
    """Convert a record to dicts, lists, strings and numbers."""
    return msgspec.to_builtins(record, enc_hook=_convert_numpy_value)
