"""The public calls."""

from .fitting import fit, load, path

__all__ = ["fit", "load", "path"]
