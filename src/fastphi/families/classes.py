"""The base class of the families whose target is a class label."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_finite_array
from ..sources.classes import encode_classes
from ..sources.columns import read_labels
from ..sources.frames import as_frame
from ..sources.values import Labels, RowDescriber, to_level
from .base import Family

MAX_CLASS_COUNT = 100  # each row has a Hessian entry for each pair of classes
EMPTY_CLASS_FRACTION = 1e-3  # the weight imputed to a class without rows, relative to that of the rarest other class
_PROBABILITY_SUM_TOLERANCE = 1e-6


@dataclass(frozen=True, repr=False)
class ClassFamily(Family):
    """A family whose target is a label. Its loss reads each row's index in `classes`."""

    classes: Any = None

    default_link = "logit"
    has_class_target = True
    can_separate = True
    is_canonical = True

    def validate_arguments(self) -> dict[str, Any]:
        if self.classes is None:
            return {}
        classes = tuple(to_level(label, "classes") for label in self.classes)
        if len(set(classes)) != len(classes) or None in classes:
            raise ValueError(f"classes must be a list of distinct labels, not {list(classes)[:20]}")
        if not 2 <= len(classes) <= MAX_CLASS_COUNT:
            advice = "; a numeric target needs another family" if len(classes) > MAX_CLASS_COUNT else ""
            raise ValueError(f"y has {len(classes):,} class(es), but from 2 to {MAX_CLASS_COUNT} are needed{advice}")
        return {"classes": classes}

    def encode_classes(self, labels: Labels, describe_row: RowDescriber) -> Array:
        return encode_classes(labels, self.classes or tuple(labels.levels), describe_row)

    def log_likelihood(self, x: Any, p: Any) -> Any:  # type: ignore[override]
        """The sum of the sample's log probabilities. `p` has the classes along its last axis."""
        counts = self._count_classes(x)
        p = check_finite_array("p", p)
        if p.shape[-1:] != counts.shape or (p < 0).any() or np.abs(p.sum(-1) - 1).max() > _PROBABILITY_SUM_TOLERANCE:
            raise ValueError(f"p must be {len(counts)} probabilities that sum to 1, one for each class")
        values = special.xlogy(counts, p).sum(-1)
        return values if values.ndim else float(values)

    def mle(self, x: Any) -> Array:
        counts = self._count_classes(x)
        return counts / counts.sum()

    def _count_classes(self, x: Any) -> Array:
        labels = read_labels(as_frame(x, "x").column(0), "x")
        if not len(labels.codes):
            raise ValueError("x is empty")
        return np.bincount(self.encode_classes(labels, "row {}".format), minlength=len(self.classes or ()))

    def get_loss_scale(self, mean: float) -> float:
        return 0.25

    def get_recession_direction(self, y: Array) -> Array:
        """The direction depends on the alternative class, so `compute_margin_changes` is used instead."""
        return np.zeros(y.shape)

    def compute_variance(self, mean: Array) -> Array:
        """Return the variance of each class's indicator."""
        return np.asarray(mean * (1 - mean))


def impute_empty_classes(class_weights: Array) -> Array:
    """Give each class without rows a small positive weight, so that its log-odds are finite."""
    return np.maximum(class_weights, EMPTY_CLASS_FRACTION * class_weights[class_weights > 0].min())
