"""The `Basis` interface, and its sums, products and atoms.

A basis is an expression tree: `Sum` and `Product` are its inner nodes, and `AtomicBasis` its leaves.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from numpy import ndarray as Array

from ..sources import Source, open_source
from ..sources.chunk import Chunk, Interval
from ..sources.levels import UNSEEN
from ..sources.reader import RawBatch
from ..sources.schema import Key
from ..sources.times import UTC, is_date
from ..sources.values import Labels
from .arguments import format_argument, parse_column_keys
from .lowered import LoweredFactor, LoweringOptions, Roughness, Tabulation

# The public methods `plot` and `bind` need modules that import this one. pyproject.toml declares both exceptions.
lazy from ..model.plot_basis import plot_basis
lazy from .binding import bind_basis

ColumnSelector = Key | Sequence[Key] | None
# A product of atoms, and the indices of its features in the whole basis, with one axis for each atom.
ExpandedTerm = tuple[tuple["AtomicBasis", ...], Array]

# The default values of the options that affect a fit, but not the features.
_FIT_OPTION_DEFAULTS = {"shrink": None, "reference": None, "unseen": "error", "shape": None}


def format_column_name(key: Key) -> str:
    return key if isinstance(key, str) else f"x{key}"


def _to_hashable(value: Any) -> Any:
    return (value.shape, (value + 0.0).tobytes()) if isinstance(value, Array) else value  # + 0.0 turns −0.0 into 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Basis(ABC):
    """A map from a row of X to features. It is an immutable value.

    `a + b` concatenates features, and `a * b` multiplies every pair; of two categories, only the pairs of levels that
    the training rows hold. A basis of one variable is applied to each of its columns in turn. Users need `bind`,
    `size`, `names` and `plot`; the other members are internal.

    Examples
    --------
    >>> import fastphi as fp
    >>> (fp.Linear(on="x") + fp.Linear(on="x") * fp.Categorical(on="g")).bind({"x": [1, 2], "g": ["a", "b"]}).names
    ['x', 'x * g=a', 'x * g=b']
    """

    def bind(self, X: Any, sample_weight: Any = None) -> Basis:
        """Return this basis with its columns, and everything that it learns from data, fixed.

        Parameters
        ----------
        X : array, table or large source
            The rows to learn centres, knots, ranges, levels and combinations of levels from.
        sample_weight : array or column name, optional
            Rows of weight 0 are ignored.

        Examples
        --------
        >>> import fastphi as fp
        >>> fp.Gaussian(3).bind([0.0, 1.0, 4.0])
        Gaussian([0.0, 2.0, 4.0], width=2.0, on=0)
        """
        return bind_basis(self, open_source(RawBatch(X, None, sample_weight)))

    def plot(self, ax: Any = None) -> Any:
        """Draw a bound basis's functions, with a panel for each term. It needs Matplotlib.

        Parameters
        ----------
        ax : Axes or list of Axes, optional
            One for each panel; by default a new figure is made.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import fastphi as fp
        >>> len(fp.Gaussian(5).bind([0.0, 1.0]).plot().axes[0].lines)
        5
        """
        return plot_basis(self, ax)

    @property
    def size(self) -> int:
        """The number of features of a bound basis, without the intercept."""
        self.require_bound()
        return self.count_features(0)

    @property
    def names(self) -> list[str]:
        """A distinct name for each feature of a bound basis."""
        self.require_bound()
        names = self._list_names()
        if len(set(names)) == len(names):
            return names
        name_counts: Counter[str] = Counter()
        for index, name in enumerate(names):
            name_counts[name] += 1
            if name_counts[name] > 1:
                names[index] = f"{name} #{name_counts[name]}"
        return names

    def require_bound(self) -> None:
        for atom in self.list_atoms():
            if atom.unlearned_parameter or not atom.keys:
                raise ValueError(
                    f"{atom!r} has yet to learn its {atom.unlearned_parameter or 'columns'} from data; "
                    "call basis.bind(X) on the training rows and use the result"
                )

    def __add__(self, other: Basis) -> Basis:
        return concatenate_bases([self, other]) if isinstance(other, Basis) else NotImplemented

    def __radd__(self, other: int) -> Basis:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for sum()

    def __mul__(self, other: Basis) -> Basis:
        return Product(self, other) if isinstance(other, Basis) else NotImplemented

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {field.name: vars(self)[field.name] for field in fields(self)}

    def _get_identity(self) -> tuple[Any, ...]:
        return type(self), *map(_to_hashable, self.get_arguments().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())

    @abstractmethod
    def list_atoms(self) -> list[AtomicBasis]: ...

    @abstractmethod
    def map_atoms(self, transform: Callable[[AtomicBasis], Basis]) -> Basis:
        """Return the same expression with each atom replaced by `transform(atom)`."""

    @abstractmethod
    def count_features(self, column_count: int) -> int:
        """Return the number of features if X has this many columns; a lower bound until the basis is bound.

        Once the atoms know their columns, `column_count` is ignored, and callers pass 0.
        """

    @abstractmethod
    def _list_names(self) -> list[str]: ...

    @abstractmethod
    def expand_products(self) -> list[ExpandedTerm]:
        """Return the terms that result from distributing products over sums."""


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Basis):
    parts: tuple[Basis, ...]

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    def list_atoms(self) -> list[AtomicBasis]:
        return [*part.list_atoms() for part in self.parts]

    def map_atoms(self, transform: Callable[[AtomicBasis], Basis]) -> Basis:
        return concatenate_bases([part.map_atoms(transform) for part in self.parts])

    def count_features(self, column_count: int) -> int:
        return sum(part.count_features(column_count) for part in self.parts)

    def _list_names(self) -> list[str]:
        return [*part._list_names() for part in self.parts]

    def expand_products(self) -> list[ExpandedTerm]:
        terms = []
        start = 0
        for part in self.parts:
            terms += [(atoms, indices + start) for atoms, indices in part.expand_products()]
            start += part.count_features(0)
        return terms


@dataclass(frozen=True, eq=False, repr=False)
class Product(Basis):
    left: Basis
    right: Basis

    def __repr__(self) -> str:
        return " * ".join(f"({side})" if isinstance(side, Sum) else repr(side) for side in (self.left, self.right))

    def list_atoms(self) -> list[AtomicBasis]:
        return self.left.list_atoms() + self.right.list_atoms()

    def map_atoms(self, transform: Callable[[AtomicBasis], Basis]) -> Basis:
        return Product(self.left.map_atoms(transform), self.right.map_atoms(transform))

    def count_features(self, column_count: int) -> int:
        return self.left.count_features(column_count) * self.right.count_features(column_count)

    def _list_names(self) -> list[str]:
        right_names = self.right._list_names()
        return [f"{left_name} * {right_name}" for left_name in self.left._list_names() for right_name in right_names]

    def expand_products(self) -> list[ExpandedTerm]:
        right_terms = self.right.expand_products()
        stride = self.right.count_features(0)
        return [
            (left_atoms + right_atoms, np.add.outer(left_indices * stride, right_indices))
            for left_atoms, left_indices in self.left.expand_products()
            for right_atoms, right_indices in right_terms
        ]


def as_basis(basis: Any) -> Basis:
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must be a fastphi basis, such as Polynomial(2), not {basis!r}")
    return basis


def list_summands(basis: Basis) -> tuple[Basis, ...]:
    return basis.parts if isinstance(basis, Sum) else (basis,)


def concatenate_bases(bases: Sequence[Basis]) -> Basis:
    """Return the sum of `bases`, without nested sums."""
    parts = [*list_summands(basis) for basis in bases]
    return parts[0] if len(parts) == 1 else Sum(tuple(parts))


class AtomicBasis(Basis):
    """One kind of basis. Unless it `is_multivariate`, binding splits it into one atom for each column."""

    # Arguments that some subclasses take
    on: Any
    period: Any = None
    levels: Any = None
    outputs: int | None = None  # the number of features of a function that Python computes

    # Traits of a subclass
    is_categorical: ClassVar[bool] = False  # it reads labels, not numbers
    is_missing_indicator: ClassVar[bool] = False  # it reads its column's missing-value mask, not the values
    is_parametric: ClassVar[bool] = False  # unlike a flexible curve, it is not smoothed where data are sparse
    is_local: ClassVar[bool] = False  # each feature is negligible outside a small interval
    is_automatic: ClassVar[bool] = False  # it is a placeholder for terms that a fit selects
    is_shrunk: Any = False  # smoothing makes it a random effect
    accepts_unseen_levels: Any = False
    sums_to_one: ClassVar[bool] = False  # a row's features sum to 1, and few of them are non-zero
    crosses_zero: ClassVar[bool] = False  # its features change sign, so one may be 0 up to rounding on all rows
    learns_by_probing: ClassVar[bool] = False  # it learns by calling a function, so any rows give the same result

    # Set on the instance by binding. The names are keys of saved files.
    columns_seen: ClassVar[int | None] = None  # the column count of X, if `on` was None and X had no names
    units: ClassVar[tuple[str, ...] | None] = None  # each column's unit; see sources/times.py
    fills: ClassVar[tuple[Any, ...] | None] = None  # each column's fill value, if missing values are accepted

    def __post_init__(self) -> None:
        self.store(on=parse_column_keys(self.on), **self.validate_arguments())

    def store(self, **values: Any) -> None:
        """Set attributes during construction, although the dataclass is frozen. Arrays become read-only."""
        for value in values.values():
            if isinstance(value, Array):
                value.flags.writeable = False
        vars(self).update(values)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.store(**state)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these attributes changed. They are not validated."""
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        result.store(**changes)
        return result

    def __repr__(self) -> str:
        arguments: list[str] = []
        for field in fields(self):
            value = vars(self)[field.name]
            if not arguments and field.default is MISSING:
                arguments.append(format_argument(value))
            elif isinstance(value, Array) or value != field.default:
                arguments.append(f"{field.name}={format_argument(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _get_identity(self) -> tuple[Any, ...]:
        return *super()._get_identity(), self.zone, self.fills

    @property
    def keys(self) -> tuple[Key, ...]:
        """Its columns; none until `on=None` is resolved."""
        if self.on is None:
            return ()
        return self.on if isinstance(self.on, tuple) else (self.on,)

    @property
    def lacks_zone(self) -> bool:
        """Whether it is periodic, and has not learned the units that give its time zone."""
        return self.units is None and bool(self.period)

    @property
    def zone(self) -> str:
        """The time zone whose local time a periodic basis follows."""
        return self.units[0] if self.units and self.period and is_date(self.units[0]) else UTC

    @property
    def label(self) -> str:
        return f"{type(self).__name__}({', '.join(map(format_column_name, self.keys))})"

    def with_columns(self, keys: Sequence[Key]) -> Basis:
        """Return the basis on these columns: one atom if it `is_multivariate`, and otherwise one for each."""
        if len(keys) == 1:
            return self if (keys[0],) == self.keys else self.replace(on=keys[0])
        if self.is_multivariate:
            return self.replace(on=tuple(keys))
        return concatenate_bases([self.replace(on=key) for key in keys])

    def take_columns(self, indices: Sequence[int]) -> Self:
        """Return the atom on those of its columns that have these indices in `keys`."""
        keys = tuple(self.keys[index] for index in indices)
        units = self.units and tuple(self.units[index] for index in indices)
        fills = self.fills and tuple(self.fills[index] for index in indices)
        return self.replace(on=keys if len(keys) > 1 else keys[0], units=units, fills=fills)

    def strip_options(self) -> Self:
        """Reset the options that do not affect the features."""
        return self.replace(**{name: value for name, value in _FIT_OPTION_DEFAULTS.items() if name in vars(self)})

    def list_inputs(self) -> list[tuple[Key, AtomicBasis]]:
        """Return each input that the kernels load for it: the column, and the atom that determines the encoding."""
        return [(key, self) for key in self.keys]

    def list_atoms(self) -> list[AtomicBasis]:
        return [self]

    def map_atoms(self, transform: Callable[[AtomicBasis], Basis]) -> Basis:
        return transform(self)

    def count_features(self, column_count: int) -> int:
        column_count = len(self.keys) or column_count
        if self.is_multivariate:
            return self.count_term_features(column_count)
        return column_count * self.count_term_features(1)

    def _list_names(self) -> list[str]:
        return [*atom.list_feature_names() for atom in self.with_columns(self.keys).list_atoms()]

    def expand_products(self) -> list[ExpandedTerm]:
        return [((self,), np.arange(self.count_features(0)))]

    # What each kind of basis defines

    def validate_arguments(self) -> dict[str, Any]:
        """Validate the arguments other than `on`, and return them in their stored form."""
        return {}

    @property
    def is_multivariate(self) -> bool:
        """Whether it is a function of all its columns together."""
        return False

    @property
    def unlearned_parameter(self) -> str:
        """The name of the parameter that it must still learn from data; empty if there is none."""
        return ""

    @property
    def learns_from_rows(self) -> bool:
        """Whether `learn` needs a sample of the rows, beyond their ranges and levels."""
        return False

    def learn(self, source: Source) -> Self:
        """Return the atom with its data-dependent parameters fixed."""
        return self

    def bind_main_effects(self, basis: Basis, source: Source) -> Basis:
        """Bind `basis`, with this atom replaced by main effects. Only an atom that `is_automatic` defines this."""
        raise NotImplementedError

    @abstractmethod
    def count_term_features(self, column_count: int) -> int:
        """Return the number of features of one atom on this many columns."""

    def list_feature_names(self) -> list[str]:
        return [f"{self.label}[{index}]" for index in range(self.count_features(0))]

    @abstractmethod
    def lower(self, options: LoweringOptions) -> LoweredFactor:
        """Return the kernel formulas and parameters that compute its features, or their derivatives."""

    @property
    def window_size(self) -> int:
        """The number of features above 10⁻¹⁷ in a row, if it has a formula for only those; otherwise 0."""
        return 0

    def get_landmarks(self) -> Array:
        """Return the sorted knots or centres: the values of x between which its features change."""
        return np.zeros(0)

    def get_support(self) -> list[Interval] | None:
        """Return for each column the interval outside which the atom extrapolates; None if there is no such bound."""
        return None

    def get_tabulation(self, interval: Interval) -> Tabulation | None:
        """Return how to approximate it by a lookup table over this interval; None if that is not possible."""
        return None

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        """Return what `penalty="auto"` penalises. The callback integrates the squared derivatives numerically."""
        return integrate_derivatives()

    def can_represent(self, other: AtomicBasis) -> bool:
        """Whether it can serve as the main effect of `other`: a curve of the same period on the same columns."""
        is_curve = not (other.is_categorical or other.is_missing_indicator or other.outputs or self.outputs)
        return self == other or (is_curve and self.keys == other.keys and self.period == other.period)

    # Methods of the atoms with `is_categorical`

    def encode(self, chunk: Chunk) -> Array:
        """Return each row's index in `levels`, as int32. An unseen level has the index of UNSEEN, or else −1."""
        raise NotImplementedError

    def build_labels(self, codes: Array) -> dict[Key, Labels]:
        """Return the label columns of rows that have these indices in `levels`."""
        raise NotImplementedError

    def with_unseen_level(self) -> Self:
        """Return the atom with one more level, UNSEEN, for the rows that hold none of its levels."""
        return self.replace(levels=self.levels.with_level(UNSEEN))
