"""Bind everything that a fit learns before it solves: the basis, and the family's labels and secondary bases."""

from collections.abc import Callable
from typing import Any

from ..families import Family
from ..sources import Source
from ..sources.chunk import CLASS_KEY
from ..sources.levels import sort_levels
from .auto import AutoExpansion, expand_auto, has_auto
from .base import Basis, as_basis, concatenate_bases
from .binding import learn_basis, resolve_columns, select_columns
from .indicators import learn_with_indicators
from .products import strip_unbound_grids


def bind_model(
    basis: Basis,
    family: Family,
    source: Source,
    missing: str | None = None,
    *,
    keep_sample: bool = False,
    check: Callable[[Basis, Family], Any] = lambda *_: None,
) -> tuple[Basis, Family, AutoExpansion | None]:
    """Return the bound basis, the bound family, and the expansion of an `Auto` in the basis, if it has one.

    The source is left configured to read the model's columns. `check` receives the sum of all the bases twice: once
    their columns are resolved, and once they are bound.
    """
    source.require_target()
    bases = [as_basis(part) for part in (basis, *family.secondary_bases)]
    drop_missing = missing == "drop"
    expansions = {}
    for index in reversed(range(len(bases))):
        if has_auto(bases[index]):
            expansions[index] = expand_auto(bases[index], source, family, drop_missing)
            bases[index] = expansions[index].basis
            missing = "indicator"

    combined_basis = select_columns(concatenate_bases(bases), source, family, missing, keep_sample=keep_sample)
    check(strip_unbound_grids(combined_basis), family)
    source.reader.drop_missing = drop_missing  # with Auto, it still applies to y, the weights and the offset
    bases = [resolve_columns(part, source.schema) for part in bases] if len(bases) > 1 else [combined_basis]

    if family.learns_labels:
        summary = source.get_summary()
        family = family.bind_labels(sort_levels(summary.levels[CLASS_KEY]), summary.level_orders[CLASS_KEY])
        source.bind_target(family)
    if missing == "indicator":
        bases = learn_with_indicators(bases, source)
    else:
        bases = [learn_basis(part, source) for part in bases]
    check(concatenate_bases(bases), family)

    main_basis, *secondary_bases = bases
    if secondary_bases:
        family = family.with_secondary_bases(secondary_bases)
    return main_basis, family, expansions.get(0)
