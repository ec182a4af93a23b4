"""Targets that hold class labels: their integer codes, and offsets with one column for each class."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from .levels import Level
from .values import Labels, RowDescriber


def encode_classes(labels: Labels, classes: Sequence[Level], describe_row: RowDescriber) -> Array:
    """Return each row's index in `classes`, as int32 (n,). Raise ValueError for a missing or unknown label."""
    class_indices = {level: index for index, level in enumerate(classes)}
    levels = [*labels.levels, None]  # the code −1 of a missing value selects the last entry
    codes = np.array([class_indices.get(level, -1) for level in levels], np.int32)[labels.codes]
    if codes.min(initial=0) < 0:
        row = int(codes.argmin())
        raise ValueError(
            f"y is {levels[labels.codes[row]]!r} at {describe_row(row)}, "
            f"which is not among the classes {list(classes[:20])}"
        )
    return codes


def stack_class_offsets(columns: Sequence[Array], row_count: int, class_count: int | None) -> Array:
    """Return the offset of each class's linear predictor, as float64 (n, classes) with contiguous columns.

    A single column o is the log-odds of the second of two classes, and becomes (−o/2, o/2), so that the predictors
    still sum to 0. `class_count` is None during the pass that finds the classes.
    """
    column_count = len(columns)
    is_log_odds = column_count == 1 and class_count in (None, 2)
    if is_log_odds:
        return np.multiply.outer([-0.5, 0.5], columns[0]).T
    if column_count == 1:
        raise ValueError(
            f"offset has one value for each row, which would shift all {class_count} classes alike; "
            f"pass one column for each class, in shape {(row_count, class_count)}"
        )
    if column_count == 0 or class_count not in (None, column_count):
        raise ValueError(
            f"offset has shape {(row_count, column_count)}, but ({row_count}, {class_count or 'classes'}) is needed: "
            "one column for each class"
        )
    return np.array(columns, np.float64).T
