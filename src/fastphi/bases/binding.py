"""Bind a basis to the columns and rows of a source.

Binding has two steps. `select_columns` resolves each atom's columns and configures the source's reader; `learn_basis`
then lets each atom learn its knots, centres or levels, and each product of categories its combinations.
"""

from typing import Any

from ..sources import Source
from ..sources.chunk import CLASS_KEY
from ..sources.reader import Reader, Target
from ..sources.schema import Key, Schema
from ..sources.times import NUMBER, learn_unit
from .base import AtomicBasis, Basis
from .products import learn_combinations, strip_unbound_grids
from .size import check_basis_size


def bind_basis(basis: Basis, source: Source) -> Basis:
    """Bind a basis to rows that have no target."""
    for atom in basis.list_atoms():
        if atom.is_automatic:
            return atom.bind_main_effects(basis, source)
    bound_basis = learn_basis(select_columns(basis, source), source)
    if source.is_in_memory:
        source.get_summary()  # validates the data, even if there is nothing to learn
    return bound_basis


def list_required_keys(basis: Basis) -> tuple[Key, ...]:
    """Return the columns that the basis names, each once."""
    return tuple({key: None for atom in basis.list_atoms() for key in atom.keys})


def resolve_columns(basis: Basis, schema: Schema, x_shape: Any = None) -> Basis:
    """Return the basis with one atom for each term, and its columns given by their keys in `schema`."""
    column_count = len(schema.feature_keys)
    check_basis_size(strip_unbound_grids(basis), column_count)
    x_shape = x_shape or f"(n, {column_count})"

    def resolve_atom(atom: AtomicBasis) -> Basis:
        if atom.columns_seen not in (None, column_count):
            raise ValueError(f"X has shape {x_shape}, but the basis is bound to (n, {atom.columns_seen})")
        if atom.keys:
            return atom.with_columns([schema.keys[schema.get_position(key)] for key in atom.keys])
        if not column_count:
            raise ValueError(f"X has shape {x_shape}: there are no columns for the basis")
        if not schema.has_names:
            return atom.replace(columns_seen=len(schema.keys)).with_columns(schema.feature_keys)
        for key in schema.feature_keys:
            schema.get_position(key)  # refuses a name that two columns share
        return atom.with_columns(schema.feature_keys)

    return basis.map_atoms(resolve_atom)


def build_reader(
    basis: Basis,
    positional_keys: Any,
    target: Target | None = None,
    missing: str | None = None,
    *,
    family: Target | None = None,
) -> Reader:
    """Return a reader of a resolved basis's columns.

    y is read if there is a `target`. `family`, by default the target, decides the shape of the offset. `missing` is
    the argument of `fit` or `predict`, or None for a call that has no such argument.
    """
    atoms = basis.list_atoms()
    reader = Reader(
        numeric_keys=tuple({key: None for atom in atoms if not atom.is_categorical for key in atom.keys}),
        label_keys=tuple({key: None for atom in atoms if atom.is_categorical for key in atom.keys}),
        positional_keys=positional_keys,
        target=target,
        drop_missing=missing in ("drop", "nan"),
        keeps_missing=missing == "indicator",
    )
    if missing and target:
        reader.missing_advice = '; missing="drop" leaves such rows out'
    elif missing:
        reader.missing_advice = '; missing="nan" gives NaN for such rows'
    family = family or target
    if family is not None:
        reader.classes = family.classes
        reader.has_class_offsets = family.has_class_outputs
    if reader.classes:
        reader.add_known_levels(CLASS_KEY, reader.classes)
    for atom in atoms:
        if atom.levels is not None:
            for key in atom.keys:
                reader.add_known_levels(key, atom.levels)
        elif atom.is_categorical:
            reader.unlearned_keys.update(atom.keys)
        if atom.units:
            reader.units.update(zip(atom.keys, atom.units, strict=False))
        if atom.fills:
            for key, fill_value in zip(atom.keys, atom.fills, strict=False):
                if fill_value is not None or key not in reader.fill_values:  # a category's fill value is None
                    reader.fill_values[key] = fill_value
    return reader


def select_columns(
    basis: Basis,
    source: Source,
    target: Target | None = None,
    missing: str | None = None,
    *,
    keep_sample: bool = False,
    is_ordered: bool = False,
) -> Basis:
    """Resolve the basis's columns, and configure the source to read them."""
    schema = source.schema.with_labels_as_names(list_required_keys(basis))
    source.schema = schema
    basis = resolve_columns(basis, schema, getattr(source.batch.X, "shape", None) if source.is_in_memory else None)
    positional_keys = schema.keys
    if schema.has_names:
        positional_keys = tuple(sorted(list_required_keys(basis), key=schema.get_position))
    keep_sample = keep_sample or missing == "indicator" or any(atom.learns_from_rows for atom in basis.list_atoms())
    source.select(build_reader(basis, positional_keys, target, missing), keep_sample=keep_sample, is_ordered=is_ordered)
    return basis


def learn_basis(basis: Basis, source: Source) -> Basis:
    """Let each atom of a resolved basis learn its units and parameters from the source."""
    bound_basis = basis.map_atoms(lambda atom: _learn_units(atom, source).learn(source))
    bound_basis = learn_combinations(bound_basis, source)
    check_basis_size(bound_basis)
    return bound_basis


def resolve_bound_basis(basis: Basis, source: Source) -> Basis:
    """Resolve the columns of a basis, and raise ValueError if it would need to learn a parameter from these rows."""
    basis = select_columns(basis, source)
    basis = basis.map_atoms(lambda atom: atom.learn(source) if atom.learns_by_probing else atom)
    if not source.is_in_memory or source.batch.X.shape[0]:
        basis = basis.map_atoms(lambda atom: _learn_units(atom, source) if atom.lacks_zone else atom)
    basis.require_bound()
    check_basis_size(basis)
    return basis


def _learn_units(atom: AtomicBasis, source: Source) -> AtomicBasis:
    if atom.units is not None or atom.is_categorical:
        return atom
    # If missing values are accepted, the first chunk may have no value of a column.
    summary = source.get_summary() if source.reader.keeps_missing else source.get_first_chunk_summary()
    units = [
        learn_unit(summary.units.get(key, NUMBER), summary.ranges[key][0], source.schema.has_names) for key in atom.keys
    ]
    return atom.replace(units=tuple(units))
