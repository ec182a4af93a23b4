"""Penalties, one file for each kind. Each solves the Newton subproblem: to minimise a quadratic model plus itself."""

from .base import NewtonStep, Penalty
from .lasso import GroupLassoPenalty, Lasso
from .ridge import Ridge
from .smoothing import Smoothing

__all__ = ["GroupLassoPenalty", "Lasso", "NewtonStep", "Penalty", "Ridge", "Smoothing"]
