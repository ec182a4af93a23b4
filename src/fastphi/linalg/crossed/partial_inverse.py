"""An approximate inverse B of a sparse positive definite matrix A, which is exact wherever elimination is cheap.

Nodes of nearly minimum degree are eliminated within a budget. That leaves a core with the Schur complement K:

    A = L·diag(D, K)·Lᵀ   and   B = L⁻ᵀ·diag(D⁻¹, J)·L⁻¹,

where J is K⁻¹ if the core is small enough for a dense inverse, and diagonal otherwise. Then 2·B − B·A·B has the form of
B with 2·J − J·K·J in place of J, so its entries on the pattern of A follow from the recurrence of Takahashi, Fagan and
Chin (1973), "Formation of a sparse bus impedance matrix and its application to short circuit study".
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack

from ...kernels.crossed import selected_inverse as kernels

EDGE_NANOSECONDS = 150  # to assemble, insert and invert an entry of A
MAX_EDGE_COUNT = 1 << 22  # with fill; each takes about 64 bytes
_UPDATE_NANOSECONDS = 40  # for one entry of one elimination, and its step of the recurrence
_DENSE_NANOSECONDS = 0.04  # for each unit of size³ of a dense inverse
_DENSE_BUDGET_RATIO = 2  # a dense inverse may exceed the budget, since it makes the result exact
_MAX_DENSE_SIZE = 6000  # about 300 MB
_MIN_RELATIVE_PIVOT = 1e-13  # a node with a smaller pivot, which is mostly rounding error, stays in the core
_MAX_FILL_RATIO = 8  # the edges that elimination may add, for each one of A
_DEGREE_SLACK = 1.25  # a sweep takes the nodes whose degree is within this factor of the minimum


class SparseEntries(NamedTuple):
    """Entries of a symmetric matrix off its diagonal. Each pair of nodes appears once."""

    rows: Array
    columns: Array
    values: Array


def get_max_dense_size(budget: float) -> float:
    """Return the size of the largest matrix whose dense inverse is worth its cost, for a `budget` in nanoseconds."""
    return min((_DENSE_BUDGET_RATIO * budget / _DENSE_NANOSECONDS) ** (1 / 3), _MAX_DENSE_SIZE)


class _Graph(NamedTuple):
    """See kernels/crossed/selected_inverse.py, also for `_Columns`."""

    table: Array
    edge_rows: Array
    links: Array
    heads: Array
    degrees: Array
    counters: Array

    @classmethod
    def from_entries(cls, node_count: int, entries: SparseEntries) -> _Graph:
        capacity = min((1 + _MAX_FILL_RATIO) * len(entries.values), MAX_EDGE_COUNT)  # unused pages take no memory
        graph = cls(
            table=np.zeros((1 << int(len(entries.values) / kernels.MAX_LOAD_FACTOR).bit_length(), 2)),
            edge_rows=np.empty(capacity, np.int32),
            links=np.empty((2 * capacity, 2), np.int32),
            heads=np.full(node_count, kernels.END_OF_LIST, np.int32),
            degrees=np.zeros(node_count, np.int32),
            counters=np.zeros(3, np.int64),
        )
        kernels.add_entries((*graph,), entries.rows.astype(np.int32), entries.columns.astype(np.int32), entries.values)
        return graph

    def grow_table(self) -> _Graph:
        table = np.zeros((2 * len(self.table), 2))
        kernels.rehash_edges(self.table, self.edge_rows[: self.counters[kernels.EDGE_COUNT]], table)
        return self._replace(table=table)

    def select_entries(self, nodes: Array) -> tuple[SparseEntries, Array]:
        """Return the entries among `nodes`, by their positions in `nodes`, and their rows of the table."""
        positions = np.full(len(self.degrees), -1, np.int32)
        positions[nodes] = np.arange(len(nodes))
        rows, columns = positions[self.links[: 2 * self.counters[kernels.EDGE_COUNT], 0]].reshape(-1, 2).T
        edges = np.flatnonzero((rows >= 0) & (columns >= 0))
        table_rows = self.edge_rows[edges]
        return SparseEntries(rows[edges], columns[edges], self.table[table_rows, 1]), table_rows


class _Columns(NamedTuple):
    order: Array
    column_bounds: Array
    column_nodes: Array
    multipliers: Array
    pivots: Array  # D, and the diagonal of K


def _eliminate(graph: _Graph, diagonal: Array, budget: float) -> tuple[_Graph, _Columns, Array]:
    """Eliminate in sweeps of rising degree, until a dense inverse is cheaper or the budget ends, and leave a core."""
    node_count, capacity = len(diagonal), len(graph.edge_rows)
    columns = _Columns(
        order=np.empty(node_count, np.int32),
        column_bounds=np.zeros(node_count + 1, np.int64),
        column_nodes=np.empty(capacity, np.int32),
        multipliers=np.empty(capacity),
        pivots=diagonal.copy(),
    )
    min_pivots = _MIN_RELATIVE_PIVOT * np.abs(diagonal)
    max_update_count = int(budget / _UPDATE_NANOSECONDS)
    core = np.arange(node_count)
    status = kernels.SWEEP_FINISHED
    while status != kernels.LIMIT_REACHED and (is_usable := columns.pivots[core] > min_pivots[core]).any():
        max_degree = int(_DEGREE_SLACK * graph.degrees[core[is_usable]].min()) + 1
        dense_saving = 3 * _DENSE_NANOSECONDS * len(core) ** 2  # of removing one node from the dense inverse
        if len(core) <= get_max_dense_size(budget) and _UPDATE_NANOSECONDS * max_degree**2 / 2 > dense_saving:
            break
        if status == kernels.TABLE_FULL:
            graph = graph.grow_table()
        status = kernels.eliminate_nodes((*graph,), (*columns,), min_pivots, core, max_degree, max_update_count)
        core = core[graph.degrees[core] != kernels.ELIMINATED]
    return graph, columns._replace(order=columns.order[: node_count - len(core)]), core


class PartialInverse:
    """`budget` is in nanoseconds. J is 0 for a node outside `allows_jacobi`, unless it is dense."""

    def __init__(self, diagonal: Array, entries: SparseEntries, allows_jacobi: Array, budget: float) -> None:
        graph, columns, core = _eliminate(_Graph.from_entries(len(diagonal), entries), diagonal, budget)
        self._columns = (*columns,)
        self.core = core
        core_entries, table_rows = graph.select_entries(core)
        core_diagonal = columns.pivots[core]
        is_usable = core_diagonal > _MIN_RELATIVE_PIVOT * np.abs(diagonal[core])
        is_dense = len(core) <= get_max_dense_size(budget) and is_usable.all()
        dense_inverse = _invert_dense(core_diagonal, core_entries) if is_dense else None

        self.is_exact = dense_inverse is not None
        self.known_diagonal = np.empty(len(diagonal))  # of 2·B − B·A·B
        if dense_inverse is None:
            jacobi = 1 / np.where(is_usable & allows_jacobi[core], core_diagonal, np.inf)
            self._core_inverse = self.known_diagonal[core] = jacobi
            graph.table[table_rows, 1] *= -jacobi[core_entries.rows] * jacobi[core_entries.columns]
        else:
            self._core_inverse = dense_inverse
            self.known_diagonal[core] = dense_inverse.diagonal()
            graph.table[table_rows, 1] = dense_inverse[core_entries.rows, core_entries.columns]
        kernels.invert_on_pattern(graph.table, self._columns, self.known_diagonal, np.empty(len(diagonal)))
        self.known_values = graph.table[graph.edge_rows[: len(entries.values)], 1]  # of 2·B − B·A·B, at `entries`

    def multiply(self, operand: Array) -> Array:
        """Return B·operand. It overwrites `operand`, a C-ordered (node_count, r)."""
        kernels.substitute_forward(self._columns, operand)
        if self.is_exact:
            operand[self.core] = self._core_inverse @ operand[self.core]
        else:
            operand[self.core] *= self._core_inverse[:, None]
        kernels.substitute_backward(self._columns, operand)
        return operand


def _invert_dense(diagonal: Array, entries: SparseEntries) -> Array | None:
    """Return the inverse as a dense array, or None if the matrix is not positive definite beyond rounding error."""
    matrix = np.diag(diagonal)
    if not len(matrix):
        return matrix
    matrix[entries.rows, entries.columns] = matrix[entries.columns, entries.rows] = entries.values
    factor, error_code = lapack.dpotrf(matrix.T, overwrite_a=True)
    if error_code or (factor.diagonal() ** 2 < _MIN_RELATIVE_PIVOT * diagonal).any():
        return None
    triangle = lapack.dpotri(factor, overwrite_c=True)[0]
    inverse = triangle + triangle.T
    np.fill_diagonal(inverse, triangle.diagonal())
    return np.asarray(inverse)
