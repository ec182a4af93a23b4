"""Per-row predictions, intervals and residuals. Dask pickles a `Predictor` and sends it to its workers."""

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_matrix_slices
from ..families import Family
from ..sources.chunk import Chunk
from .class_probabilities import compute_log_probabilities, compute_probability_bounds, count_values_per_row
from .intervals import ErrorModel

_MIN_VARIANCE = 1e-300  # avoids a division by 0


class Predictor:
    """Evaluates η = Φ·coef + offset, and the means, bounds and residuals that follow from it.

    `coef` is (outputs, features), in the order of `layout`. `families` has the fitted family of each output.
    """

    def __init__(
        self,
        layout: DesignLayout,
        coef: Array,
        families: list[Family],
        has_vector_target: bool,
        scale: Predictor | None,
    ) -> None:
        self.layout = layout
        self.coef = coef
        self.families = families
        self.family = families[0]
        self.scale = scale
        # The shapes of one row's results.
        self.eta_shape: tuple[int, ...] = () if has_vector_target else (len(coef),)
        self.mean_shape = (len(self.family.classes or ()),) if self.family.has_class_target else self.eta_shape

    def compute_eta(self, chunk: Chunk) -> Array:
        """Return η, offset included, of the shape (outputs, n)."""
        return DesignMatrix(self.layout, chunk).matvec(self.coef)

    def _to_row_major(self, values: Array) -> Array:
        """Convert the shape (outputs, n) to (n, *eta_shape)."""
        return np.ascontiguousarray(values.T) if self.eta_shape else values[0]

    def predict_eta(self, chunk: Chunk) -> Array:
        return self._to_row_major(self.compute_eta(chunk))

    def predict_mean(self, chunk: Chunk) -> Array:
        return self.family.compute_mean(self.predict_eta(chunk))

    def _predict_scale(self, chunk: Chunk) -> Array:
        """σ for each row, or 1 without a model of the scale. The offset belongs to the mean alone."""
        if self.scale is None:
            return np.ones(1)
        log_scale = DesignMatrix(self.scale.layout, chunk).matvec(self.scale.coef[0], with_offset=False)
        return self.scale.family.compute_mean(log_scale)

    def compute_bounds(self, error_models: list[ErrorModel], tail_probability: float, kind: str, chunk: Chunk) -> Array:
        """Return the lower and upper bounds, of the shape (n, 2, *mean_shape)."""
        if self.family.has_class_target:
            return self._compute_class_bounds(error_models, tail_probability, chunk)
        eta = self.compute_eta(chunk)
        variances_by_factor: dict[int, Array] = {}  # the outputs of least squares may share one covariance factor
        bounds = np.empty((len(error_models), 2, chunk.row_count))
        for output, error_model in enumerate(error_models):
            factor = error_model.covariance
            if id(factor) not in variances_by_factor:
                variances_by_factor[id(factor)] = factor.compute_prediction_variances(self.layout, chunk)
            if kind == "observation":
                error_model = self._apply_row_scales(error_model, chunk)
            variance = variances_by_factor[id(factor)]
            bounds[output] = error_model.compute_bounds(tail_probability, kind, eta[output], variance)
        return bounds.T if self.eta_shape else bounds[0].T

    def _compute_class_bounds(self, error_models: list[ErrorModel], tail_probability: float, chunk: Chunk) -> Array:
        bounds = [
            compute_probability_bounds(error_models, self.layout, tail_probability, self.compute_eta(batch), batch)
            for _, batch in iter_matrix_slices(count_values_per_row(error_models, self.layout), chunk)
        ]
        return np.concatenate(bounds)

    def _apply_row_scales(self, error_model: ErrorModel, chunk: Chunk) -> ErrorModel:
        """Give each row its own σ², and the df of a sample whose log σ has the same variance: Var(log σ) = 1/(2·df)."""
        if self.scale is None or error_model.scale is None:
            return error_model
        unit_variance = error_model.scale.covariance.compute_prediction_variances(self.scale.layout, chunk)
        df = 0.5 / (error_model.scale.dispersion * unit_variance + _MIN_VARIANCE)
        return error_model._replace(
            observation_dispersion=self._predict_scale(chunk) ** 2, residual_df=np.maximum(df, 1)
        )

    def get_residual_shape(self, kind: str) -> tuple[int, ...]:
        """Return the shape of one row's residual. A deviance residual of classes is a scalar."""
        return () if self.family.has_class_target and kind == "deviance" else self.mean_shape

    def compute_residuals(self, kind: str, chunk: Chunk) -> Array:
        """Return the residuals of the `kind` "deviance", "pearson" or "response"; see `Model.residuals`."""
        eta = self.compute_eta(chunk)
        sample_weight = np.ones(1) if chunk.sample_weight is None else chunk.sample_weight
        if self.family.has_class_target:
            return self._compute_class_residuals(kind, eta, chunk.targets[0], sample_weight)
        if len(chunk.targets) != len(eta):
            raise ValueError(f"y has {len(chunk.targets)} column(s), but the model has {len(eta)} output(s)")
        precision = sample_weight / self._predict_scale(chunk) ** 2
        residuals = [
            _compute_numeric_residuals(kind, family, y.astype(np.float64), output_eta, precision)
            for family, y, output_eta in zip(self.families, chunk.targets, eta, strict=True)
        ]
        return self._to_row_major(np.array(residuals))

    def _compute_class_residuals(self, kind: str, eta: Array, class_indices: Array, sample_weight: Array) -> Array:
        if kind == "deviance":
            return np.sqrt(-2 * sample_weight * compute_log_probabilities(self.family, eta, class_indices))
        probabilities = self.family.compute_mean(self._to_row_major(eta))
        indicators = class_indices[:, None] == np.arange(probabilities.shape[1])
        residuals = indicators - probabilities
        if kind == "pearson":
            residuals *= np.sqrt(sample_weight[:, None] / np.maximum(probabilities, _MIN_VARIANCE))
        return residuals


def _compute_numeric_residuals(kind: str, family: Family, y: Array, eta: Array, precision: Array) -> Array:
    mean = family.compute_mean(eta)
    if kind == "pearson":
        return (y - mean) * np.sqrt(precision / np.maximum(family.compute_variance(mean), _MIN_VARIANCE))
    if kind == "deviance":
        deviance = np.maximum(family.compute_deviance(y, family.to_default_eta(eta)), 0)
        return np.sign(y - mean) * np.sqrt(precision * deviance)
    return y - mean
