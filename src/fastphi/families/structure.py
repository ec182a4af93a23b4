"""How a family's linear predictors relate to the model's bases and outputs.

A loss takes K ≥ 1 predictors, in this order:

1. The *outputs*, on the main basis: one for each class of a multinomial model, and otherwise one.
2. The *secondary* predictors, each on a basis of its own, such as log σ.
3. The *joint parameters*: constants that are fitted together with the coefficients, such as ordinal thresholds.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray as Array

from ..sources.levels import Level
from ..sources.values import Labels, RowDescriber


class ClassOdds(NamedTuple):
    """The odds against one class: 1/P(y = class) − 1 = Σⱼ exp(loadings[j]·η + constants[j])."""

    loadings: Array  # (terms, outputs)
    constants: Array  # (terms,)
    constant_jacobian: Array  # (terms, joint parameters)


class PredictorStructure:
    """The part of `Family` that describes its predictors. The defaults are for one predictor and a numeric y."""

    has_class_target: ClassVar[bool] = False  # whether y holds labels
    has_class_outputs: ClassVar[bool] = False  # whether output k, and column k of an offset, belong to class k
    absorbs_intercept: ClassVar[bool] = False  # whether the joint parameters take the role of the intercept
    classes: Any = None  # a tuple of labels, once they are known

    @property
    def predictor_count(self) -> int:
        return self.get_output_count(1) + len(self.secondary_bases) + self.joint_parameter_count

    # Outputs.

    def get_output_count(self, target_count: int) -> int:
        """Return the number of outputs of a model whose y has `target_count` columns."""
        return target_count

    @property
    def basis_copy_count(self) -> int:
        """The number of independent coefficient vectors on the main basis, for one column of y."""
        return 1

    @property
    def accepts_multiple_outputs(self) -> bool:
        """Whether y may have several columns."""
        return not (self.has_class_target or self.secondary_bases)

    @property
    def supports_shapes(self) -> bool:
        """Whether a shape constraint on a spline has a meaning."""
        return self.basis_copy_count == 1

    def get_contrasts(self, *, is_sparse: bool) -> Array | None:
        """Return the (outputs, coefficient vectors) matrix that gives the outputs, or None if there is one output.

        `is_sparse` says that the penalty sets coefficients to exactly 0.
        """
        return None

    # Secondary predictors.

    @property
    def secondary_bases(self) -> tuple[Any, ...]:
        return ()

    @property
    def secondary_families(self) -> tuple[Any, ...]:
        """For each secondary basis, the `Family` of the model that presents its predictor."""
        return ()

    def with_secondary_bases(self, bases: Sequence[Any]) -> Self:
        return self

    @property
    def has_scale_predictor(self) -> bool:
        """Whether the second predictor is log σ. The likelihood is then unbounded if the mean interpolates rows."""
        return False

    # Joint parameters.

    @property
    def joint_parameter_count(self) -> int:
        return 0

    def get_joint_parameters(self) -> dict[str, float]:
        """Return the label and the estimate of each joint parameter of a fitted family."""
        return {}

    def with_joint_parameters(self, values: Array) -> Self:
        return self

    # Classes.

    @property
    def learns_labels(self) -> bool:
        return self.has_class_target and self.classes is None

    def bind_labels(self, labels: list[Level], declared_order: tuple[Level, ...]) -> Self:
        """Return this family with its classes.

        `labels` are those of y, sorted. `declared_order` has the categories of an ordered categorical, or is empty.
        """
        return self

    def encode_classes(self, labels: Labels, describe_row: RowDescriber) -> Array:
        """Return each row's index in `classes`."""
        raise NotImplementedError

    def get_class_odds(self, class_index: int) -> ClassOdds:
        raise NotImplementedError

    def compute_margin_changes(self, codes: Array, eta: Array, eta_step: Array) -> tuple[Array, Array]:
        """Return how a step changes each row's margins, and the loss's second derivative in each margin.

        A margin is the log-odds of the row's class against an alternative, so the loss falls as it rises. `eta` and
        `eta_step` have the shape (predictors, n), and both results (margins, n).
        """
        raise NotImplementedError

    def get_class_weights(self, weight_by_label: dict[Level, float]) -> Array:
        """Return the total sample weight of each class, in the order of `classes`."""
        return np.array([weight_by_label.get(label, 0.0) for label in self.classes or ()])
