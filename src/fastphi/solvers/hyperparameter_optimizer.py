"""The interface, the stopping rule and the log message of every hyperparameter update."""

import logging
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

_logger = logging.getLogger("fastphi")


class Update[Value](NamedTuple):
    value: Value  # holds the new hyperparameters
    change: float  # how much the update has changed them, or the fit
    tolerance: float  # for `change`

    @property
    def is_converged(self) -> bool:
        return self.change < self.tolerance


class HyperparameterOptimizer[Current, Fit, Value](ABC):
    """One step of a fixed-point iteration. Its caller owns the loop, and applies a `StoppingRule`."""

    name: ClassVar[str]  # for the log

    @abstractmethod
    def update(self, current: Current, fit: Fit, /) -> Update[Value]:
        """Estimate the hyperparameters from a `fit` under their `current` values."""


class StoppingRule(NamedTuple):
    """Hyperparameters are final once an update has converged, or after `max_count` updates, which ends a cycle."""

    max_count: int
    min_count: int = 1

    def is_met(self, update: Update[Any], update_count: int) -> bool:
        return update_count >= self.max_count or (update_count >= self.min_count and update.is_converged)


def log_update(name: str, update_count: int, update: Update[Any]) -> None:
    _logger.debug("%s update %d: change=%.3g, tolerance=%.3g", name, update_count, update.change, update.tolerance)
