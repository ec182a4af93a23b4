"""The fits at many strengths of a penalty."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy import ndarray as Array

from .model import Model
lazy from .plot_path import plot_path  # needs Matplotlib, an optional dependency

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Path:
    """The result of `path`.

    Attributes
    ----------
    strengths : array
        The strengths of the penalty.
    coefs : array
        `coef` at each strength, fitted to all rows. Its shape is (strengths, coefficients).
    names : list of str
        The name of each coefficient.
    losses : array or None
        Each fold's held-out objective, without the penalty. Its shape is (folds, strengths). None without folds.
    best : Model or None
        The model fitted to all rows at the strength that minimises the total of `losses`. None without folds.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.path(fp.Linear(), [-1, 0, 1], [-2, 0, 2], strengths=[4, 2], folds=None).coefs
    array([[0., 0.],
           [0., 1.]])
    """

    strengths: Array
    coefs: Array
    names: list[str]
    losses: Any
    best: Model | None

    def __repr__(self) -> str:
        best = "" if self.best is None else f", folds={len(self.losses)}, best={self.best.penalty!r}"
        return f"Path(strengths={len(self.strengths)}, coefficients={len(self.names)}{best})"

    def plot(self) -> "Figure":
        """The coefficients and the held-out loss, against the strength. It needs Matplotlib."""
        return plot_path(self.strengths, self.coefs, self.names, self.losses)
