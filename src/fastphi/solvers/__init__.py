"""Minimise a penalised objective. Solvers work on small arrays, and see the data only through a `DataObjective`.

- driver.py: `minimize`, the entry point of every iterative fit.
- hyperparameters/: smoothing and nuisance parameters. hyperparameter_optimizer.py has their interface.
- barrier.py: the barrier method, for links whose mean can be invalid.
- dispatch.py: selects the start, the Hessian strategy and the step rule of one solve.
- loop.py: the Newton loop. It combines a penalty (penalties/), a Hessian strategy (hessian.py, proximal.py) and a step
  rule (newton.py, first_order.py, proximal.py, projected.py).
- least_squares.py: `solve_least_squares`, the closed form.
- state.py: the settings, state and result. It defines the terms *value*, *decrement* and *origin*, so read it first.
"""

from .driver import minimize
from .least_squares import solve_least_squares
from .state import MAX_PRECONDITIONER_FEATURES, NEWTON_METHODS, SolverResult, SolverSettings

__all__ = [
    "MAX_PRECONDITIONER_FEATURES",
    "NEWTON_METHODS",
    "SolverResult",
    "SolverSettings",
    "minimize",
    "solve_least_squares",
]
