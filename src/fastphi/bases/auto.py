"""`Auto`, and its expansion into main effects. selection/term_selection.py then chooses sizes and interactions."""

from dataclasses import dataclass, replace
from typing import Any

from ..checks import check_integer, is_integer
from ..sources import Source
from ..sources.reader import Target
from ..sources.schema import Key, Schema
from .arguments import parse_column_keys
from .base import AtomicBasis, Basis, ColumnSelector, concatenate_bases, list_summands
from .binding import list_required_keys, resolve_columns, select_columns
from .indicators import learn_with_indicators
from .lowered import LoweredFactor, LoweringOptions
from .main_effects import build_main_effects


@dataclass(frozen=True, eq=False, repr=False)
class Auto(AtomicBasis):
    """Terms that a fit chooses from the rows and the target: a curve or category for each column, and interactions.

    It is smoothed by default, and accepts missing values and unseen levels. `model.basis` is then an ordinary basis.
    `Auto().bind(X)` has no target, so it gives the main effects alone.

    Parameters
    ----------
    on : name, position or list, optional
        By default every column that no other term or argument of the fit uses.
    pairs : "auto", int or list
        The maximum number of interactions, 0 for none; or the pairs of columns themselves.

    Examples
    --------
    >>> import fastphi as fp
    >>> rows = {"size": [k % 9 / 2 for k in range(40)], "kind": list("abba") * 10}
    >>> fp.fit(fp.Auto(), rows, [size**2 for size in rows["size"]]).terms
    ['BSpline(size)', 'Categorical(kind)']
    """

    on: ColumnSelector = None
    pairs: Any = "auto"
    is_multivariate = True
    is_automatic = True
    unlearned_parameter = "terms"

    def validate_arguments(self) -> dict[str, Any]:
        if isinstance(self.pairs, str) and self.pairs == "auto":
            return {}
        if is_integer(self.pairs):
            return {"pairs": check_integer("pairs", self.pairs, 0)}
        if isinstance(self.pairs, list | tuple):
            pairs = tuple(map(parse_column_keys, self.pairs))
            if all(isinstance(pair, tuple) and len(set(pair)) == len(pair) == 2 for pair in pairs):
                return {"pairs": pairs}
        raise ValueError(f'pairs must be "auto", a count, or a list of pairs of columns, not {self.pairs!r}')

    def count_term_features(self, column_count: int) -> int:
        return 1

    def learn(self, source: Source) -> Any:
        raise ValueError("Auto takes its terms from a fit, or from Auto().bind(X); pass one of those bases here")

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        raise NotImplementedError

    def bind_main_effects(self, basis: Basis, source: Source) -> Basis:
        expansion = expand_auto(basis, source, None, drop_missing=False)
        resolved_basis = select_columns(expansion.basis, source, None, "indicator")
        return learn_with_indicators([resolved_basis], source)[0]


@dataclass
class AutoExpansion:
    basis: Basis  # with Auto replaced by main effects
    part_indices: range  # of those main effects among the summands of `basis`
    pairs: Any  # Auto's argument, with any columns resolved
    notes: tuple[str, ...]  # for the summary: which columns have no term, and why


def has_auto(basis: Basis) -> bool:
    return any(atom.is_automatic for atom in basis.list_atoms())


def expand_auto(basis: Basis, source: Source, target: Target | None, drop_missing: bool) -> AutoExpansion:
    """Replace the `Auto` in a basis by a main effect for each of its columns. This takes one pass."""
    parts = list_summands(basis)
    autos = [part for part in parts if isinstance(part, Auto)]
    if len(autos) != 1 or sum(atom.is_automatic for atom in basis.list_atoms()) != 1:
        raise ValueError("a basis may hold one Auto, added to other terms and not multiplied by them")
    auto = autos[0]
    auto_index = parts.index(auto)
    schema = source.schema
    parts_before = [*list_summands(resolve_columns(part, schema)) for part in parts[:auto_index]]
    parts_after = [*list_summands(resolve_columns(part, schema)) for part in parts[auto_index + 1 :]]
    if auto.keys:
        keys = list(list_required_keys(resolve_columns(auto, schema)))
    else:
        used_keys = {*list_required_keys(part) for part in parts_before + parts_after}
        keys = [key for key in schema.feature_keys if key not in used_keys]

    effects: list[AtomicBasis] = []
    notes: list[str] = []
    if keys:
        select_columns(Auto(keys), source, target, "indicator")
        source.select(replace(source.reader, drop_missing=drop_missing, is_untyped=True), keep_sample=True)
        effects, notes = build_main_effects(source)
    if not (parts_before or effects or parts_after):
        raise ValueError(" ".join(["Auto found no column that it can use.", *notes]))
    return AutoExpansion(
        basis=concatenate_bases([*parts_before, *effects, *parts_after]),
        part_indices=range(len(parts_before), len(parts_before) + len(effects)),
        pairs=_resolve_pairs(auto.pairs, schema, effects, notes) if isinstance(auto.pairs, tuple) else auto.pairs,
        notes=tuple(notes),
    )


def _resolve_pairs(
    pairs: tuple[tuple[Key, ...], ...], schema: Schema, effects: list[AtomicBasis], notes: list[str]
) -> list[tuple[Key, ...]]:
    resolved_pairs = [tuple(schema.keys[schema.get_position(key)] for key in pair) for pair in pairs]
    unusable_keys = {*pair for pair in resolved_pairs} - {effect.keys[0] for effect in effects}
    if unusable_keys:
        message = f"pairs names the column {unusable_keys.pop()!r}, for which Auto has no term."
        raise ValueError(" ".join([message, *notes]))
    return resolved_pairs
