"""A distribution's support, and the likelihood of a plain sample, which has no model."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray as Array

from ..checks import check_finite_array


class Distribution:
    """The part of `Family` that needs no basis and no link."""

    support: ClassVar[str] = "finite values"  # for error messages
    min_target: ClassVar[float] = -math.inf
    max_target: ClassVar[float] = math.inf

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def likelihood(self, x: Any, *parameters: Any, **named: Any) -> Any:
        """The product of the sample's probabilities or densities; an array if the parameters are arrays."""
        return np.exp(self.log_likelihood(x, *parameters, **named))

    def log_likelihood(self, x: Any, *parameters: Any, **named: Any) -> Any:
        """The sum of the sample's log probabilities or densities, with every constant."""
        evaluate = np.vectorize(partial(self._compute_log_likelihood, self._read_sample(x)), [float])
        values = evaluate(*parameters, **named)
        return values if values.ndim else float(values)

    def mle(self, x: Any) -> Any:
        """The parameters that maximise the sample's likelihood."""
        raise self.build_unsupported_error("likelihood")

    def find_invalid_targets(self, y: Array, low: float, high: float) -> tuple[Array, str] | None:
        """Return a mask of the targets outside the support, and the requirement. `low` and `high` bound `y`."""
        if self.min_target <= low and high <= self.max_target:
            return None
        is_invalid = (y < np.float64(self.min_target)) | (y > self.max_target)
        return is_invalid, f"the {self.name} family needs {self.support}"

    def build_unsupported_error(self, quantity: str) -> ValueError:
        return ValueError(f"{type(self).__name__} is a loss and not a distribution, so it has no {quantity}")

    def _compute_log_likelihood(self, sample: Array, *parameters: Any, **named: Any) -> float:
        """`log_likelihood` for a validated sample and scalar parameters."""
        raise self.build_unsupported_error("likelihood")

    def _read_sample(self, x: Any) -> Array:
        sample = check_finite_array("x", x).ravel()
        if not sample.size:
            raise ValueError("x is empty")
        invalid_targets = self.find_invalid_targets(sample, sample.min(), sample.max())
        if invalid_targets is not None:
            is_invalid, requirement = invalid_targets
            row_index = int(np.argmax(is_invalid))
            raise ValueError(f"x is {sample[row_index]} at row {row_index}, but {requirement}")
        return sample

    def _require_parameter(self, name: str, value: Any = None) -> Any:
        """Return `value`, or else the constructor's argument of this name."""
        if value is None:
            value = getattr(self, name)
        if value is None:
            raise TypeError(f"{name} is needed, here or in {type(self).__name__}({name}=...)")
        return value
