"""Gaussians in several dimensions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array
lazy from scipy.cluster.vq import vq
lazy from scipy.spatial import KDTree

from ..checks import check_integer, is_integer
from ..kernels import formulas
from ..sources import Source
from ..sources.chunk import Interval
from .arguments import parse_length, parse_points
from .base import AtomicBasis, ColumnSelector
from .lowered import LoweredFactor, LoweringOptions, Roughness

# The default width, from the distances between neighbouring centres. Neighbours must overlap, in the tails too.
_WIDTH_PER_MEAN_DISTANCE = 2
_WIDTH_PER_MAX_DISTANCE = 1.2
_MAX_TAIL_WIDTH = 2.5  # in standard deviations, so that an outlier's centre cannot set the width
# k-means only has to spread the centres over the data, so a small sample and a few iterations suffice.
_MIN_K_MEANS_ROW_COUNT = 2048
_K_MEANS_ROWS_PER_CENTER = 4
_K_MEANS_ITERATION_COUNT = 8
_TIE_BREAKING_JITTER = 1e-6  # in standard deviations; on gridded data, rounding would otherwise break ties
_COLUMN_GROUP_SIZE = 4  # `formulas.fill_radial` reads this many columns at a time


@dataclass(frozen=True, eq=False, repr=False)
class Radial(AtomicBasis):
    """exp(−‖x − μ‖² / (2·width²)) over the selected columns together.

    Parameters
    ----------
    centers : (m, d) array or int
        The centres μ, or a count that seeded k-means places on the standardised columns.
    width : float, or one for each column, optional
        By default the mean distance between neighbours for given centres, and at least twice that for placed ones.
    on : name, position or list, optional
        The columns; by default all.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.design_matrix(fp.Radial([[0, 0], [3, 4]], 5), [[0, 0]]).round(3)
    array([[1.   , 1.   , 0.607]])
    """

    centers: Any
    width: Any = None
    on: ColumnSelector = None

    def validate_arguments(self) -> dict[str, Any]:
        width: Any = None
        if np.ndim(self.width):
            width = np.array([parse_length("width", value) for value in self.width])
        elif self.width is not None:
            width = parse_length("width", self.width)
        if is_integer(self.centers):
            return {"centers": check_integer("centers", self.centers, 1), "width": width}
        centers = parse_points("centers", self.centers)
        if centers.ndim not in (1, 2) or not centers.size:
            raise ValueError(f"centers must be a count or an (m, d) array, not {self.centers!r}")
        if width is None and not np.ptp(centers, axis=0).any():
            raise ValueError("centers has only one distinct row, so there is no default width; give a width")
        return {"centers": centers.reshape(len(centers), -1), "width": width}

    @property
    def is_multivariate(self) -> bool:
        return True

    @property
    def unlearned_parameter(self) -> str:
        return "centres" if isinstance(self.centers, int) else ""

    @property
    def learns_from_rows(self) -> bool:
        return bool(self.unlearned_parameter)

    def count_term_features(self, column_count: int) -> int:
        if column_count and isinstance(self.width, Array) and len(self.width) != column_count:
            raise ValueError(f"width has {len(self.width)} values, but Radial is on {column_count} column(s)")
        if isinstance(self.centers, int):
            return self.centers
        if column_count and self.centers.shape[1] != column_count:
            raise ValueError(f"centers has shape {self.centers.shape}, but Radial is on {column_count} column(s)")
        return len(self.centers)

    def _resolve_width(self) -> Any:
        return float(_compute_neighbor_distances(self.centers).mean()) if self.width is None else self.width

    def learn(self, source: Source) -> Self:
        if not self.unlearned_parameter:
            return self.replace(width=self._resolve_width())
        chunk = source.get_binding_chunk().drop_missing(self.keys)
        weights = chunk.sample_weight
        columns = [chunk.numeric_columns[key] for key in self.keys]
        means = np.array([np.average(x.astype(float), weights=weights) for x in columns])
        scales = np.sqrt([np.average((x - mean) ** 2, weights=weights) for x, mean in zip(columns, means, strict=True)])
        ranges = source.get_summary().ranges
        is_constant = [ranges[key][0] == ranges[key][1] for key in self.keys]
        scales[(scales == 0) | is_constant] = 1.0
        sample_size = max(_MIN_K_MEANS_ROW_COUNT, _K_MEANS_ROWS_PER_CENTER * self.centers)
        row_indices = _draw_systematic_sample(columns, means, scales, weights, sample_size)
        points = (np.stack([x[row_indices] for x in columns], 1) - means) / scales
        centers = _run_k_means(points, self.centers)
        width = scales * _choose_width(centers) if self.width is None else self.width
        return self.replace(centers=means + scales * centers, width=width)

    def lower(self, options: LoweringOptions) -> LoweredFactor:
        center_count, column_count = self.centers.shape
        padded_count = column_count + -column_count % _COLUMN_GROUP_SIZE
        table = np.zeros((center_count + 2, padded_count))
        slots, scales, centers = table[0], table[1], table[2:]
        slots[:] = options.input_slots[0]  # a padding column reads a valid slot, and has the scale 0
        slots[:column_count] = options.input_slots
        scales[:column_count] = 0.5**0.5 / self._resolve_width()  # so that φ = exp(−Σ (scale·(x − μ))²)
        centers[:, :column_count] = self.centers
        steps = [(formulas.fill_radial, np.append(padded_count, table))]
        column = options.derivative_column
        if column is not None:
            header = [slots[column], 0, -2 * scales[column] ** 2, 0, 0]  # φ′ = −2·scale²·(x − μ)·φ
            steps.append((formulas.fill_derivatives, np.append(header, centers[:, column])))
        return LoweredFactor(steps, center_count, center_count)

    def get_support(self) -> list[Interval]:
        width = self._resolve_width()
        margin = width * min(1.0, float(_compute_neighbor_distances(self.centers / width).mean()))
        return list(zip(self.centers.min(0) - margin, self.centers.max(0) + margin, strict=True))

    def compute_roughness(self, integrate_derivatives: Callable[[], Roughness]) -> Roughness:
        return Roughness(first_order_penalty=np.ones(len(self.centers)))


def _compute_neighbor_distances(centers: Array) -> Array:
    """Return the distance from each distinct centre to its nearest neighbour; 1 if there is only one."""
    distinct_centers = np.unique(centers, axis=0)
    if len(distinct_centers) < 2:
        return np.ones(1)
    distances, _ = KDTree(distinct_centers).query(distinct_centers, 2)
    return np.asarray(distances[:, 1])


def _choose_width(centers: Array) -> float:
    distances = _compute_neighbor_distances(centers)
    tail_width = min(_WIDTH_PER_MAX_DISTANCE * float(distances.max()), _MAX_TAIL_WIDTH)
    return max(_WIDTH_PER_MEAN_DISTANCE * float(distances.mean()), tail_width)


def _draw_systematic_sample(
    columns: list[Array], means: Array, scales: Array, sample_weight: Array | None, sample_size: int
) -> Array:
    """Return the indices of rows at equal steps of cumulative weight along a fixed projection.

    The sample therefore depends neither on the order of the rows, nor on whether repeats are given as weights.
    """
    direction = np.random.default_rng(0).uniform(1, 2, len(columns)) / scales
    order = np.argsort(sum(loading * (x - mean) for x, mean, loading in zip(columns, means, direction, strict=True)))
    # With an irrational offset, no level falls on the boundary between two rows, where rounding would decide.
    levels = (np.arange(sample_size) + 1 / np.pi) / sample_size
    if sample_weight is None:
        return np.asarray(order[(levels * len(order)).astype(np.intp)])
    cumulative_weights = np.cumsum(sample_weight[order], dtype=float)
    return np.asarray(order[np.searchsorted(cumulative_weights, levels * cumulative_weights[-1])])


def _run_k_means(points: Array, center_count: int) -> Array:
    """Return (center_count, d) centres of (n, d) points, by Lloyd's iteration from a seeded start.

    The start is that of Arthur and Vassilvitskii (2007), "k-means++: the advantages of careful seeding".
    """
    rng = np.random.default_rng(0)
    centers = np.empty((center_count, points.shape[1]))
    squared_distances = np.ones(len(points))  # to the nearest centre; the first is drawn uniformly
    for index in range(center_count):
        cumulative = np.cumsum(squared_distances)
        centers[index] = points[np.searchsorted(cumulative, rng.random() * cumulative[-1])]
        new_distances = ((points - centers[index]) ** 2).sum(1)
        squared_distances = np.minimum(squared_distances, new_distances) if index else new_distances
    jittered_points = points + _TIE_BREAKING_JITTER * rng.standard_normal(points.shape)
    for _ in range(_K_MEANS_ITERATION_COUNT):
        assignments, _ = vq(jittered_points, centers, check_finite=False)
        counts = np.bincount(assignments, minlength=center_count)
        sums = np.stack([np.bincount(assignments, x, center_count) for x in points.T], 1)
        is_used = counts > 0
        centers[is_used] = sums[is_used] / counts[is_used, None]
    return centers
