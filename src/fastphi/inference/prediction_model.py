"""The predictors for a model's per-row methods: of all its terms, or of all but the excluded ones."""

from collections.abc import Collection
from functools import cached_property

from ..bases import Basis
from ..bases.base import concatenate_bases
from ..engine.small_batch import SmallBatchPredictor
from .decomposition import MarginalComponent
from .derivatives import DerivativePredictor
from .effects import Effects
from .estimates import Inference
from .intervals import ErrorModel
from .submodel import Submodel, build_intercept_row


class PredictionModel:
    """The predictors of one linear model, each built on first use. Without a `submodel`, that is the fitted model."""

    def __init__(self, inference: Inference, submodel: Submodel | None = None) -> None:
        self._inference = inference
        self._submodel = submodel
        self._specification = inference.result.specification
        self.predictor = inference.predictor if submodel is None else inference.build_predictor(submodel)

    @classmethod
    def from_excluded_labels(cls, effects: Effects, labels: Collection[str]) -> PredictionModel:
        """Return the model whose η is the fitted one minus the contributions of the effects with these labels.

        A contribution is an effect minus its mean, so the intercept receives the mean of each excluded effect.
        """
        constant_row = build_intercept_row(effects.result)
        components = []
        for label, effect in effects.by_label.items():
            if label in labels:
                constant_row += effect.mean
            else:
                components += effect.components
        return cls(effects.inference, Submodel(effects.result, _merge_components(components), constant_row))

    @cached_property
    def basis(self) -> Basis:
        """A basis of the columns to read. It lacks the excluded terms, and those that a lasso dropped."""
        if self._submodel is None and not self._inference.is_lasso:
            return self._specification.basis
        return concatenate_bases([*term.atoms for term in self.predictor.layout.terms])

    @cached_property
    def combined_basis(self) -> Basis:
        """`basis`, with those of the secondary predictors."""
        return concatenate_bases([self.basis, *self._specification.family.secondary_bases])

    @cached_property
    def small_batch_predictor(self) -> SmallBatchPredictor:
        return SmallBatchPredictor(self.predictor.layout, self._specification.columns)

    @cached_property
    def derivative_predictor(self) -> DerivativePredictor:
        return DerivativePredictor(self.predictor, self._specification.columns)

    @cached_property
    def error_models(self) -> list[ErrorModel]:
        """Each output's error model, for the layout of `predictor`. It raises `ValueError` without standard errors."""
        if self._submodel is None:
            return self._inference.predictor_error_models
        return self._inference.map_error_models(self._submodel)


def _merge_components(components: list[MarginalComponent]) -> list[MarginalComponent]:
    """Add up the components that have the same features, and drop those that cancel.

    A margin that has moved from a product to another effect is in both, with opposite signs. `Submodel` treats means
    over a large category as independent, so their variances would not cancel.
    """
    merged: dict[object, MarginalComponent] = {}
    for component in components:
        key = component.term_index, component.axes, tuple(atom.keys for atom in component.term.atoms)
        if key in merged:
            component = component._replace(
                matrix=component.matrix + merged[key].matrix, mean=component.mean + merged[key].mean
            )
        merged[key] = component
    return [component for component in merged.values() if component.matrix.count_nonzero()]
