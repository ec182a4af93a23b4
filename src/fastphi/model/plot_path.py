"""Draw a regularisation path."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy import ndarray as Array

from .panels import Panel, escape_text, open_panels

# Limits that keep a figure legible.
_MAX_CURVES = 300
_MAX_NAMED_CURVES = 8


def plot_path(strengths: Array, coefs: Array, names: list[str], losses: Array | None) -> Any:
    """The arguments are the attributes of `Path`."""
    order = np.argsort(strengths)
    titles = ["Coefficients"] if losses is None else ["Coefficients", "Held-out loss"]
    with open_panels((Panel(None, title, []) for title in titles), None) as pairs:
        subplots = [subplot for _, subplot in pairs]
        first_feature = 1 if names[0] == "intercept" else 0
        _draw_coefficients(subplots[0], strengths[order], coefs[order, first_feature:], names[first_feature:])
        if losses is not None:
            _draw_losses(subplots[1], strengths[order], losses[:, order])
        for subplot in subplots:
            subplot.set(xlabel="strength", xscale="log")
            if losses is not None:
                subplot.axvline(strengths[losses.sum(0).argmin()], color="0.3", linestyle=":")
        return subplots[0].get_figure(root=True)


def _draw_coefficients(ax: Axes, strengths: Array, coefs: Array, names: list[str]) -> None:
    """Draw each coefficient against the strength. Those that become non-zero first are named; the others are grey."""
    curves = coefs.reshape(len(strengths), -1)
    curve_names = np.repeat(names, curves.shape[1] // len(names))
    ranking = np.lexsort([-np.abs(curves).max(0), -np.count_nonzero(curves, 0)])[:_MAX_CURVES]
    named, unnamed = ranking[:_MAX_NAMED_CURVES], ranking[_MAX_NAMED_CURVES:]
    ax.plot(strengths, curves[:, unnamed], color="0.75", linewidth=0.6)
    ax.legend(ax.plot(strengths, curves[:, named]), map(escape_text, curve_names[named]), fontsize="x-small")


def _draw_losses(ax: Axes, strengths: Array, losses: Array) -> None:
    """Draw the sum of the folds' losses, with a band of one standard error."""
    total = losses.sum(0)
    standard_error = losses.std(0, ddof=1) * np.sqrt(len(losses))
    ax.plot(strengths, total)
    ax.fill_between(strengths, total - standard_error, total + standard_error, alpha=0.25, linewidth=0)
