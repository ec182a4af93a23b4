"""The steps that `fit` and `path` share: check the arguments, open the source, and bind the model to it."""

from functools import partial
from typing import Any, NamedTuple

from numpy import ndarray as Array

from ..bases import Basis, as_basis
from ..bases.auto import AutoExpansion, has_auto
from ..bases.model_binding import bind_model
from ..checks import check_bool, check_choice, check_finite_array, check_integer, check_positive_float, is_integer
from ..families import Family, resolve_family
from ..fitting.limits import check_solver_limits
from ..fitting.specification import PenaltyArgument, Specification
from ..solvers import NEWTON_METHODS, SolverSettings
from ..solvers.penalties import Lasso
from ..sources import Source, open_source
from ..sources.reader import RawBatch, as_class_labels, get_column_names, is_data, is_scalar

# Each solver's default tol and max_iter.
_SOLVER_DEFAULTS = frozendict(
    auto=(1e-8, 100), newton=(1e-8, 100), lbfgs=(1e-6, 1000), gd=(1e-6, 1000), sgd=(1e-4, 200)
)
_FIXED_STEP_TOL = 1e-8  # the default tol if `step` is given
_FISHER_SCORING_ITERATION_FACTOR = 5  # Fisher scoring converges only linearly
_MAX_STRENGTH_COUNT = 10_000  # adjacent fits of a finer grid differ by under 0.1% of the strength


class ModelArguments(NamedTuple):
    """The validated arguments of `fit` or `path` that describe the model and how its data are read."""

    basis: Basis
    family: Family
    penalty: PenaltyArgument
    is_default_penalty: bool  # whether the fallback may add a penalty
    solver: str
    has_frequency_weights: bool
    intercept: bool
    missing: str
    progress: bool | None


def check_model_arguments(
    basis: Any,
    family: Any,
    penalty: Any,
    solver: Any,
    step: Any,
    weight_type: Any,
    intercept: Any,
    missing: Any,
    progress: Any,
) -> ModelArguments:
    family = resolve_family(family)
    solver = check_choice("solver", solver, _SOLVER_DEFAULTS)
    basis = as_basis(basis)
    if penalty is None and has_auto(basis):
        penalty = "auto"
    return ModelArguments(
        basis=basis,
        family=family,
        penalty=_check_penalty(penalty, solver),
        is_default_penalty=penalty is None and step is None,
        solver=solver,
        has_frequency_weights=check_choice("weight_type", weight_type, ("precision", "frequency")) == "frequency",
        intercept=check_bool("intercept", intercept),
        missing=check_choice("missing", missing, ("raise", "drop", "indicator")),
        progress=None if progress is None else check_bool("progress", progress),
    )


def _check_penalty(penalty: Any, solver: str) -> PenaltyArgument:
    if penalty is None:
        return 0.0
    if isinstance(penalty, str):
        return check_choice("penalty", penalty, ("auto",))
    if not isinstance(penalty, Lasso):
        return check_positive_float("penalty", penalty, allow_zero=True)
    if solver not in NEWTON_METHODS:
        raise ValueError(f'solver="{solver}" cannot reach a lasso\'s exact zeros; use solver="auto"')
    return penalty


def check_solver_settings(
    arguments: ModelArguments, tol: Any, max_iter: Any, step: Any, batch_size: Any, seed: Any
) -> SolverSettings:
    solver = arguments.solver
    if step is not None and solver not in ("gd", "sgd"):
        raise ValueError(f'step is for solver="gd" or "sgd", not "{solver}"')
    if batch_size is not None and solver != "sgd":
        raise ValueError(f'batch_size is for solver="sgd", not "{solver}"')
    default_tol, default_max_iter = _SOLVER_DEFAULTS[solver]
    if step is not None:
        default_tol = _FIXED_STEP_TOL
    if arguments.family.uses_fisher_scoring:
        default_max_iter *= _FISHER_SCORING_ITERATION_FACTOR
    return SolverSettings(
        tol=default_tol if tol is None else check_positive_float("tol", tol, allow_zero=True),
        max_iter=default_max_iter if max_iter is None else check_integer("max_iter", max_iter, 1),
        step=None if step is None else check_positive_float("step", step),
        batch_size=None if batch_size is None else check_integer("batch_size", batch_size, 1),
        seed=check_integer("seed", seed, 0),
        method=solver,
    )


def check_strengths(strengths: Any) -> int | Array:
    """Return the `strengths` of `path` as a count or as a vector."""
    if is_integer(strengths):
        count = check_integer("strengths", strengths, 1)
        if count > _MAX_STRENGTH_COUNT:
            raise ValueError(
                f"strengths must be a count of at most {_MAX_STRENGTH_COUNT:,}, not {count:,}; "
                f"for the single strength {count:,}, pass strengths=[{count}]"
            )
        return count
    values = check_finite_array("strengths", strengths)
    if values.ndim != 1 or not values.size or values.min() < 0:
        raise ValueError("strengths must be a count, or a list of numbers that are at least 0")
    return values


def open_training_source(batch: RawBatch, arguments: ModelArguments) -> Source:
    if arguments.family.has_class_target:
        batch = batch._replace(y=as_class_labels(batch.y))
    source = open_source(batch, drop_missing=arguments.missing == "drop")
    source.has_frequency_weights = arguments.has_frequency_weights
    if source.is_remote and arguments.solver == "sgd":
        source.iter_chunks()  # raises before any pass: a remote source cannot be read in sequence
    return source


def bind_specification(arguments: ModelArguments, source: Source) -> tuple[Specification, AutoExpansion | None]:
    """Learn the basis and any classes from the data. Also return the main effects that replaced an `Auto`."""
    penalty = arguments.penalty
    solver = arguments.solver
    # Iterative and smoothed fits use a sample of the rows. A remote source draws it on its workers.
    needs_sample = not arguments.family.is_least_squares or solver not in NEWTON_METHODS or penalty == "auto"
    basis, family, expansion = bind_model(
        arguments.basis,
        arguments.family,
        source,
        arguments.missing,
        keep_sample=needs_sample and not source.is_remote,
        check=partial(check_solver_limits, solver=solver, penalty=penalty),
    )
    batch = source.batch
    assert source.reader.positional_keys is not None
    specification = Specification(
        basis=basis,
        family=family,
        intercept=arguments.intercept,
        penalty=penalty,
        solver=solver,
        columns=source.reader.positional_keys,
        has_vector_target=source.has_vector_target and not family.has_class_outputs,
        target_names=tuple(get_column_names(batch.y)) if source.schema.has_names else (),
        weight_name=next(iter(get_column_names(batch.sample_weight)), None),
        offset=_get_reusable_offset(batch.offset),
        needs_offset=is_data(batch.offset),
        is_default=arguments.is_default_penalty,
        notes=expansion.notes if expansion else (),
    )
    return specification, expansion


def _get_reusable_offset(offset: Any) -> str | tuple[str, ...] | float | None:
    """Return a constant, or the name or names of the columns. Return None for an array, which applies only once."""
    if is_scalar(offset):
        return float(offset)
    names = get_column_names(offset)
    if len(names) > 1:
        return tuple(names)
    return names[0] if names else None
