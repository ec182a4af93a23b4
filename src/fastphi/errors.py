"""The package's exception and warnings."""

import os
import warnings

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep


def emit_warning(category: type[Warning], message: str) -> None:
    """Attribute the warning to the first caller outside the package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))


class DivergenceError(ArithmeticError):
    """The given `step` makes the objective grow. Lower it, or omit it.

    Examples
    --------
    >>> import fastphi as fp
    >>> try:
    ...     fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5], solver="gd", step=10)
    ... except fp.DivergenceError:
    ...     print("too large")
    too large
    """


class ConvergenceWarning(UserWarning):
    """The solver stopped before it reached the optimum, and `model.converged` is false. Raise `max_iter`.

    It is also issued when the standard errors of crossed levels are first computed, if they may be off by over 10%.

    Examples
    --------
    >>> import fastphi as fp
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = fp.fit(fp.Linear(), [0, 1, 2], [1, 3, 5], solver="gd", step=0.01, max_iter=2)
    >>> caught[0].category.__name__
    'ConvergenceWarning'
    """


class SeparationWarning(UserWarning):
    """The features predict some targets perfectly, so no finite exact estimate exists.

    By default those coefficients then get a weak penalty. With `penalty=0` they are merely large.

    Examples
    --------
    >>> import fastphi as fp
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = fp.fit(fp.Linear(), [0, 1, 2, 3], [0, 0, 1, 1], family="bernoulli")
    >>> caught[0].category.__name__
    'SeparationWarning'
    """


class GapWarning(UserWarning):
    """The data leave a curve undetermined somewhere in their range, or there are fewer rows than features.

    By default that curve is then smoothed. With `penalty=0` it is exact, and can be arbitrarily large there.

    Examples
    --------
    >>> import fastphi as fp
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = fp.fit(fp.BSpline(9), [0, 1, 2, 3], [0, 1, 1, 2])
    >>> caught[0].category.__name__
    'GapWarning'
    """


class BoundaryWarning(UserWarning):
    """A family's estimated parameter is at a bound of its range, and is fixed there. A simpler family fits as well.

    It is also issued if the fitted mean of some rows is at a bound of its range, such as 0 for Poisson's identity link.

    Examples
    --------
    >>> import fastphi as fp
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = fp.fit(fp.Linear(), [0, 1, 2, 3], [4, 5, 5, 6], family="negative_binomial")
    >>> caught[0].category.__name__
    'BoundaryWarning'
    """
