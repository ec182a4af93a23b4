"""A loss that the user supplies as a NumPy function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..kernels.losses import Loss
from .base import Family, TargetSummary

_MIN_RELATIVE_HESSIAN = 1e-8  # a floor on a row's Hessian, relative to the mean, so that Newton's step descends


@dataclass(frozen=True, repr=False, init=False)
class CustomFamily(Family):
    """Your own loss. Such a model can be pickled, but not saved.

    Errors, smoothing and `log_likelihood` take the loss as the negative log-likelihood.

    Parameters
    ----------
    loss : callable
        `loss(y, eta)` takes two (n,) arrays, and returns each row's value, gradient and Hessian in η.
    mean : callable, optional
        From η to what `predict` returns; by default η itself. It should rise with η.

    Examples
    --------
    >>> import fastphi as fp
    >>> squares = fp.CustomFamily(lambda y, eta: ((eta - y) ** 2 / 2, eta - y, 1.0))
    >>> fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5], family=squares).coef.round(6)
    array([1., 2.])
    """

    function: Callable[[Array, Array], Any]
    inverse_link: Callable[[Array], Any] | None

    name = "custom"
    default_link = "identity"
    has_compiled_loss = False
    has_pearson_statistic = False
    uses_fisher_scoring = True

    def __init__(self, loss: Callable[[Array, Array], Any], mean: Callable[[Array], Any] | None = None) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be callable, not {loss!r}")
        if mean is not None and not callable(mean):
            raise TypeError(f"mean must be callable, not {mean!r}")
        vars(self).update(function=loss, inverse_link=mean)

    def __repr__(self) -> str:
        return f"CustomFamily({getattr(self.function, '__name__', 'loss')})"

    @property
    def has_python_mean(self) -> bool:
        return self.inverse_link is not None

    def compute_mean(self, eta: Array) -> Array:
        return eta if self.inverse_link is None else np.asarray(self.inverse_link(eta), float)

    def compute_mean_bounds(self, lower_eta: Array, upper_eta: Array) -> tuple[Array, Array]:
        return self.compute_mean(lower_eta), self.compute_mean(upper_eta)

    def get_plausible_range(self, low: float, high: float) -> tuple[float, float]:
        return -np.inf, np.inf

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        return Loss(None, use_expected_hessian=use_expected_hessian, function=self._evaluate_rows)

    def _evaluate_rows(self, y: Array, eta: Array, use_expected_hessian: bool) -> tuple[Array, Array, Array]:
        """Return the unweighted values (n,), gradients (1, n) and Hessians (1, n), for η of the shape (1, n)."""
        arrays = self.function(y.astype(np.float64), eta[0].copy())  # copies, which the function may overwrite
        is_triple = isinstance(arrays, tuple | list) and len(arrays) == 3
        if not is_triple or any(np.shape(array) not in ((), y.shape) for array in arrays):
            raise ValueError(
                f"loss must return each row's value, gradient and Hessian: three arrays of shape {y.shape}"
            )
        values, gradient, hessian = (np.broadcast_to(np.asarray(array, float), y.shape) for array in arrays)
        if use_expected_hessian:
            min_hessian = _MIN_RELATIVE_HESSIAN * np.abs(hessian).mean()
            hessian = np.maximum(hessian, min_hessian or 1.0)  # 1 if the loss is linear at every row
        return values, gradient[None], hessian[None]

    @np.errstate(all="ignore")
    def get_initial_candidates(self, targets: TargetSummary, class_weights: Array, mean_offset: Any) -> Array:
        """The link is unknown, so try 0 and the mean target under each common link."""
        mean = np.float64(targets.mean)
        candidates = np.nan_to_num([0.0, mean, np.log(mean), special.logit(mean), 1 / mean], posinf=0, neginf=0)
        return candidates[:, None] - mean_offset
