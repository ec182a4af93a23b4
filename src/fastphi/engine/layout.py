"""The columns of a design matrix: which term has which features, and the kernel program that computes them.

Inside fastphi, features are in the layout's order, and `positions` gives each one's index in the user's order:

1. *dense* terms, which have a value for every feature in every row;
2. *local* terms, such as splines and categories, which have only a few non-zero values in a row;
3. *grouped* terms: categories with many levels, and their products. Features of different levels never share a row, so
   each category's part of the Hessian has one small block for each level. The first category is *eliminated* level by
   level, and any others are *crossed* with it. `engine.grouping` selects them.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..bases import AtomicBasis, Basis
from ..bases.lowered import LoweredFactor, LoweringOptions
from ..bases.polynomial import Powers
from ..kernels import formulas
from ..linalg.block_diagonal import NO_BLOCKS
from ..sources.chunk import Interval
from ..sources.levels import are_exact_floats
from ..sources.schema import Key
from . import costs
from .grouping import has_large_coupling, select_grouped_categories
from .program import InputAllocator, KernelInput, KernelProgram
from .terms import Atoms, LayoutTerm, Term, build_terms, count_product_features, strip_options

_MAX_SPARSE_DENSITY = 1 / 8  # below this fraction of non-zero features in a row, sparse products are faster
# Products of grouped with other features. The Gram kernel's accumulator has up to four values for each, in each block.
MAX_ACCUMULATED_COUPLING = 1 << 22
_INTERCEPT_FACTOR = LoweredFactor([(formulas.fill_ones, ())], 1, 1)


def _is_local(term: Term) -> bool:
    return term.is_truncated or bool(term.atoms and term.atoms[0].sums_to_one)


def _build_category_indices(categories: Sequence[Sequence[Term]]) -> list[Array]:
    """Return each category's indices of its levels' features among the grouped ones, shape (block size, levels)."""
    category_indices = []
    start = 0
    for terms in categories:
        term_indices = []
        for term in terms:
            stop = start + len(term.positions)
            term_indices.append(np.arange(start, stop).reshape(term.level_count, -1).T)
            start = stop
        category_indices.append(np.vstack(term_indices))
    return category_indices


class DesignLayout:
    """The terms of a model in the layout's order, lowered to a kernel program.

    Parameters
    ----------
    definitions
        The terms, starting with the intercept if there is one.
    ranges
        The interval of each numeric column of the data. If given, polynomials take coordinates that are well
        conditioned on these intervals.
    has_blocks
        Whether the products of a category of many levels are grouped with it.
    category_count
        The number of grouped categories. If None, only the largest is grouped, provided that it has many levels.

    Attributes
    ----------
    terms
        The lowered terms, in the layout's order.
    positions : (feature_count,)
        Each feature's index in the user's order.
    grouped_count, ungrouped_count
        The number of grouped features, which come last, and of the others.
    category_indices
        For each grouped category, the index of each level's features among the grouped ones: (block size, levels).
    block_indices, crossed_indices
        The first of these, which is empty if there is none, and the others.
    category_terms
        The terms of each grouped category, in the order of the rows of its indices.
    inputs
        The columns that the kernels load.
    limits
        The interval in which a column must lie, for splines with `extrapolate="error"`.
    functions
        For each Custom function, which Python evaluates: its term's index, its last input, and its factor.
    nanoseconds
        The estimated cost of one row of Φ·coef.
    program, shape, groups, routines
        The encoded `KernelProgram`, and its attributes of the same names.
    """

    centres_products = False  # these two record the arguments of `from_basis`
    uncentred_columns: tuple[Key, ...] = ()

    def __init__(
        self,
        definitions: Sequence[Term],
        ranges: Mapping[Key, Interval] | None = None,
        has_blocks: bool = True,
        category_count: int | None = None,
    ) -> None:
        self.ranges = ranges
        self.has_blocks = has_blocks
        self.category_count = category_count
        self.has_intercept = not definitions[0].atoms

        categories = select_grouped_categories(definitions, has_blocks, category_count)
        grouped_terms = [*terms for terms in categories]
        grouped_ids = set(map(id, grouped_terms))
        ungrouped_terms = [term for term in definitions if id(term) not in grouped_ids]
        definitions = sorted(ungrouped_terms, key=_is_local) + grouped_terms  # dense, then local, then grouped
        self.positions = np.concatenate([definition.positions for definition in definitions])
        self.feature_count = len(self.positions)
        self.category_indices = _build_category_indices(categories)
        self.block_indices = self.category_indices[0] if categories else NO_BLOCKS.indices
        self.crossed_indices = tuple(self.category_indices[1:])
        self.grouped_count = sum(indices.size for indices in self.category_indices)
        self.ungrouped_count = self.feature_count - self.grouped_count

        self.terms: list[LayoutTerm] = []
        self.limits: dict[Key, Interval] = {}
        self.functions: list[tuple[int, KernelInput, LoweredFactor]] = []
        self.nanoseconds = 0.0
        allocator = InputAllocator()
        input_slots = [self._add_term(definition, allocator) for definition in definitions]
        self.inputs = allocator.inputs
        self.nanoseconds += costs.INPUT * len(self.inputs)
        lowered_terms = iter(self.terms[len(ungrouped_terms) :])
        self.category_terms = [list(itertools.islice(lowered_terms, len(terms))) for terms in categories]

        # Only the Gram kernel distinguishes grouped from local terms, and it never runs on crossed categories.
        block_shape = (NO_BLOCKS.indices if self.crossed_indices else self.block_indices).shape
        program = KernelProgram(self.terms, input_slots, allocator.next_slot, self.positions, block_shape)
        self._kernel_program = program
        self.program = program.encode()
        self.shape = program.shape
        self.groups = program.groups
        self.routines = program.routines

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, program=np.array(state["program"]))  # joblib unpickles arrays as read-only

    @classmethod
    def from_basis(
        cls,
        basis: Basis,
        intercept: bool,
        ranges: Mapping[Key, Interval] | None = None,
        centres_products: bool = False,
        has_blocks: bool = True,
        uncentred_columns: tuple[Key, ...] = (),
        category_count: int | None = None,
    ) -> DesignLayout:
        """Return the layout of a bound basis.

        With `centres_products`, polynomials inside products are centred wherever the other terms can absorb the shift.
        Random slopes on `uncentred_columns` are the exception: they keep the origin 0.
        """
        layout = cls(
            build_terms(basis, intercept, centres_products, uncentred_columns), ranges, has_blocks, category_count
        )
        layout.centres_products = centres_products
        layout.uncentred_columns = uncentred_columns
        return layout

    def _add_term(self, definition: Term, allocator: InputAllocator) -> list[int]:
        """Lower a term and append it to `terms`. Return the slot that each of its factors reads."""
        factors = []
        input_slots = []
        for axis, atom in enumerate(definition.atoms):
            slots = allocator.assign_slots(atom)
            factor = atom.lower(self._get_lowering_options(definition, axis, slots))
            factors.append(factor)
            input_slots.append(slots[-1] if atom.outputs else slots[0])
            if factor.function is not None:
                self.functions.append((len(self.terms), allocator.inputs[-1], factor))
            if factor.limits is not None:
                low, high = self.limits.get(atom.keys[0], factor.limits)
                self.limits[atom.keys[0]] = max(low, factor.limits[0]), min(high, factor.limits[1])
        if not factors:
            factors = [_INTERCEPT_FACTOR]
            input_slots = [0]  # a placeholder: the intercept's formula reads no input

        slot_count = 1
        nanoseconds = 0.0
        for factor in factors:
            slot_count *= factor.slot_count
            nanoseconds += costs.estimate_formula(*factor.steps[0], factor.slot_count)
        nanoseconds += slot_count * (costs.LOCAL_VALUE if factors[0].run_length else costs.DENSE_VALUE)
        self.nanoseconds += nanoseconds

        start = self.terms[-1].features.stop if self.terms else 0
        features = slice(start, start + len(definition.positions))
        self.terms.append(LayoutTerm(definition, factors, features, slot_count, nanoseconds))
        return input_slots

    def _get_lowering_options(self, definition: Term, axis: int, slots: list[int]) -> LoweringOptions:
        atom = definition.atoms[axis]
        ranges = None if self.ranges is None or atom.is_categorical else [self.ranges[key] for key in atom.keys]
        derivative_axis, derivative_column = definition.derivative or (None, None)
        if derivative_axis != axis:
            derivative_column = None
        return LoweringOptions(slots, ranges, definition.is_centred(axis), derivative_column, definition.is_truncated)

    def ensure_compiled(self) -> None:
        """Compile or load the formulas that the program calls."""
        for routine in self.routines:
            routine.ensure_compiled()

    def build_row_program(self, columns: Sequence[Key]) -> Array:
        """Return the program for `kernels.row`, for rows that contain `columns`. A text level is given by its code."""
        return self._kernel_program.encode_for_rows(self.inputs, self.limits, columns)

    @cached_property
    def accepts_numeric_rows(self) -> bool:
        """Whether `kernels.row` reads an array of numbers exactly as a source would."""
        if self.functions or any(atom.is_categorical and len(atom.keys) > 1 for _, _, atom in self.inputs):
            return False
        return all(are_exact_floats(kernel_input.levels) for kernel_input in self.inputs if kernel_input.levels)

    @cached_property
    def degree(self) -> int:
        """The highest total degree of the polynomials in any term."""
        return max(sum(atom.degree for atom in term.atoms if isinstance(atom, Powers)) for term in self.terms)

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the layout's order is the user's."""
        return bool((self.positions[1:] > self.positions[:-1]).all())

    @property
    def entries_per_row(self) -> int:
        """The number of features that can be non-zero in one row."""
        return self.shape.slot_count - self.shape.first_local_slot

    @property
    def is_sparse(self) -> bool:
        """Whether products with a materialised Φ are faster in the sparse format."""
        return self.entries_per_row < _MAX_SPARSE_DENSITY * self.feature_count

    def is_grouped(self, term: LayoutTerm) -> bool:
        return term.features.start >= self.ungrouped_count

    def count_slots(self) -> tuple[int, int]:
        """Return the number of grouped features that can be non-zero in one row, and of the others."""
        grouped_slot_count = sum(term.slot_count for terms in self.category_terms for term in terms)
        return grouped_slot_count, self.entries_per_row - grouped_slot_count

    @property
    def is_iterative(self) -> bool:
        """Whether its Hessian is an `IterativeHessian`. One category has that form only to save memory."""
        if self.crossed_indices:
            return True
        return self.category_count is not None and has_large_coupling(self.grouped_count, self.ungrouped_count)

    @property
    def sums_in_place(self) -> bool:
        """Whether its Hessian comes from `engine.grouped_gram`, and not from the Gram kernel alone."""
        return self.is_iterative or self.grouped_count * self.ungrouped_count > MAX_ACCUMULATED_COUPLING

    def find_first_feature(self, atoms: Sequence[AtomicBasis]) -> int | None:
        """Return the first feature of the term that is the product of `atoms`, or None if there is no such term."""
        return self._first_features.get(strip_options(atoms))

    @cached_property
    def _first_features(self) -> dict[Atoms, int]:
        return {strip_options(term.atoms): term.features.start for term in self.terms}

    def isolate_term(self, definition: Term) -> DesignLayout:
        """Return a layout of one term, whose features have the order and coordinates that they have in this one."""
        positions = np.arange(count_product_features(definition.atoms))
        return DesignLayout([definition._replace(positions=positions)], self.ranges)

    def select_terms(self, selection: Sequence[tuple[Term, slice]]) -> tuple[DesignLayout, Array]:
        """Return a layout of some terms, and `indices` such that coef[indices] are its coefficients.

        `selection` has each term with the slice of `coef` that belongs to it.
        """
        if self.category_count is None:
            return self._build_selection(selection, None)
        starts = {features.start for _, features in selection}
        is_selected = [any(term.features.start in starts for term in terms) for terms in self.category_terms]
        return self._build_selection(selection, sum(is_selected) or None)

    def _build_selection(
        self, selection: Sequence[tuple[Term, slice]], category_count: int | None
    ) -> tuple[DesignLayout, Array]:
        definitions = []
        start = 0
        for definition, _ in selection:
            stop = start + len(definition.positions)
            definitions.append(definition._replace(positions=np.arange(start, stop)))
            start = stop
        layout = DesignLayout(definitions, self.ranges, category_count=category_count)
        indices = np.r_[tuple(features for _, features in selection)]
        return layout, indices[layout.positions]

    @cached_property
    def ungrouped_selection(self) -> tuple[DesignLayout, Array] | None:
        """`select_terms` for the terms that are not grouped, in the same order; None if all are."""
        selection = [(term.definition, term.features) for term in self.terms if not self.is_grouped(term)]
        return self._build_selection(selection, category_count=0) if selection else None

    @cached_property
    def truncated_selection(self) -> tuple[DesignLayout, Array] | None:
        """`select_terms` for all the terms, with those of many Gaussians made local by omitting negligible values.

        It is None if there is no such term, or if there are grouped terms.
        """
        can_truncate = [
            len(term.atoms) == 1 and not term.definition.is_truncated and term.atoms[0].window_size > 0
            for term in self.terms
        ]
        if self.grouped_count or not any(can_truncate):
            return None
        selection = [
            (term.definition._replace(is_truncated=is_truncated), term.features)
            for term, is_truncated in zip(self.terms, can_truncate, strict=True)
        ]
        return self.select_terms(selection)

    @cached_property
    def margins(self) -> dict[tuple[int, tuple[int, ...]], tuple[Term, slice]]:
        """The margins of the products: (term index, some but not all of its axes) -> (`Term.get_margin`, features).

        The features are a slice of the concatenation of all distinct margins, so equal margins share one.
        """
        features_by_margin: dict[object, slice] = {}
        feature_count = 0
        margins = {}
        for term_index, term in enumerate(self.terms):
            all_axes = range(len(term.atoms))
            for axis_count in all_axes[1:]:
                for axes in itertools.combinations(all_axes, axis_count):
                    margin = term.definition.get_margin(axes)
                    key = (margin.atoms, margin.centred)
                    if key not in features_by_margin:
                        features_by_margin[key] = slice(feature_count, feature_count + len(margin.positions))
                        feature_count += len(margin.positions)
                    margins[term_index, axes] = margin, features_by_margin[key]
        return margins
