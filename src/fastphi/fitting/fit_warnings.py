"""A fit's warnings as values, and the one function that emits them."""

from collections.abc import Iterable
from typing import NamedTuple

from ..errors import emit_warning


class FitWarning(NamedTuple):
    category: type[Warning]
    message: str


def emit_warnings(fit_warnings: Iterable[FitWarning]) -> None:
    for category, message in fit_warnings:
        emit_warning(category, message)
