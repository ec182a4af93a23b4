"""`design_matrix` and `Objective` in NumPy and SciPy, with Φ stored. They share only data input with the engine."""

import functools
import itertools
import math
from collections.abc import Callable
from datetime import datetime
from typing import Any

import numpy as np
import scipy  # which loads scipy.interpolate and scipy.sparse on first use
from numpy import ndarray as Array
from scipy.special import expit, gammaln, log_softmax, ndtr, softmax

from . import bases
from .bases.model_binding import bind_model
from .bases.products import BoundProduct
from .checks import check_finite_array, check_positive_float
from .families import Family, resolve_family
from .sources import Source, open_source
from .sources.chunk import Chunk, concatenate_chunks
from .sources.levels import UNSEEN
from .sources.matching import require_matching_types
from .sources.reader import RawBatch
from .sources.times import load_time_zone

__all__ = ["Objective", "design_matrix"]

type Derivatives = tuple[Any, Any, Any]  # a function's values, and its first and second derivatives


# Features. Each function returns an (n, features) matrix.


def _evaluate_powers(basis: Any, column_index: int, columns: list[Array]) -> Array:
    """Return the polynomials of the degrees 0 to `basis.degree` in one column."""
    x = columns[column_index]
    if isinstance(basis, bases.Hermite):
        return np.polynomial.hermite_e.hermevander(x, basis.degree)
    if not isinstance(basis, bases.Chebyshev | bases.Legendre):
        return np.vander(x, basis.degree + 1, increasing=True)
    low, high = np.broadcast_to(basis.domain, (len(columns), 2))[column_index]
    scaled_x = (x - (low + high) / 2) / ((high - low) / 2)
    if isinstance(basis, bases.Chebyshev):
        return np.polynomial.chebyshev.chebvander(scaled_x, basis.degree)
    return np.polynomial.legendre.legvander(scaled_x, basis.degree)


def _evaluate_polynomials(basis: Any, columns: list[Array]) -> Array:
    if not basis.degree:
        return np.zeros((len(columns[0]), 0))
    powers = [_evaluate_powers(basis, k, columns) for k in range(len(columns))]
    features = [
        functools.reduce(np.multiply, [powers[k][:, factors.count(k)] for k in set(factors)])
        for degree in range(1, basis.degree + 1)
        for factors in itertools.combinations_with_replacement(range(len(columns)), degree)
    ]
    return np.column_stack(features)


def _evaluate_periodic_splines(basis: Any, x: Array) -> Array:
    degree, size, period = basis.degree, basis.size, basis.period
    knots = np.linspace(0, period, size + 1) if isinstance(basis.knots, str) else basis.knots
    three_periods = np.concatenate([knots[:-1] - period, knots, knots[1:] + period])
    extended_knots = three_periods[size - degree : 2 * size + degree + 1]
    wrapped_x = np.minimum(knots[0] + (x % period - knots[0] % period) % period, knots[-1])
    values = scipy.interpolate.BSpline.design_matrix(wrapped_x, extended_knots, degree).toarray()
    values[:, :degree] += values[:, size:]
    return values[:, :size]


def _evaluate_splines(basis: Any, x: Array) -> Array:
    degree, size, knots = basis.degree, basis.size, np.array(basis.knots, float)
    while len(knots) < size + degree + 1:  # extend the outermost intervals
        knots = np.concatenate([[2 * knots[0] - knots[1]], knots, [2 * knots[-1] - knots[-2]]])
    bounds = knots[[degree, size]]
    clipped_x = x.clip(*bounds)
    if basis.extrapolate == "error" and (clipped_x != x).any():
        raise ValueError(f"X is {x[clipped_x != x][0]}, outside the knots")
    values = scipy.interpolate.BSpline.design_matrix(clipped_x, knots, degree).toarray()
    if basis.extrapolate != "linear" or not degree:
        return values
    lower_derivatives, upper_derivatives = scipy.interpolate.BSpline(knots, np.eye(size), degree)(bounds, nu=1)
    distances = (x - clipped_x)[:, None]
    return values + distances * np.where(distances < 0, lower_derivatives, upper_derivatives)


@np.errstate(over="ignore")
def _evaluate_centered(basis: Any, x: Array) -> Array:
    variance = getattr(basis, "variance", None)  # only `Gaussian` has one
    width = basis.width or np.sqrt(variance or 0) or np.diff(np.sort(basis.centers)).mean()
    z = (x[:, None] - basis.centers) / width
    if isinstance(basis, bases.Tanh):
        return np.tanh(z)
    return np.exp(-0.5 * z**2) if isinstance(basis, bases.Gaussian) else 1 / (1 + np.exp(-z))


def _evaluate_radial(basis: Any, columns: list[Array]) -> Array:
    width = basis.width
    if width is None:  # the mean distance to the nearest other centre
        distinct_centers = np.unique(basis.centers, axis=0)
        distances = np.linalg.norm(distinct_centers[:, None] - distinct_centers, axis=2)
        width = np.sort(distances)[:, 1].mean()
    axes = zip(columns, basis.centers.T, np.broadcast_to(width, len(columns)), strict=True)
    return np.exp(-0.5 * sum(((x[:, None] - centers) / axis_width) ** 2 for x, centers, axis_width in axes))


def _evaluate_fourier(basis: Any, x: Array) -> Array:
    angles = 2 * np.pi * np.fmod(x, basis.period)[:, None] / basis.period * np.arange(1, basis.harmonics + 1)
    return np.stack([np.sin(angles), np.cos(angles)], 2).reshape(len(x), -1)


def _evaluate_indicators(basis: Any, chunk: Chunk) -> Array:
    labels = chunk.label_columns[basis.keys[0]]
    require_matching_types(labels, dict.fromkeys(basis.levels), f"X column {basis.on!r}", chunk.locator)
    unseen_levels = {labels.levels[code] for code in np.unique(labels.codes)} - {*basis.levels, None}
    if unseen_levels and basis.unseen == "error":
        raise ValueError(f"X has the level {unseen_levels.pop()!r}, which the basis has not seen")
    levels = [level if level in basis.levels else UNSEEN for level in labels.levels]
    return np.array([[level == basis_level for basis_level in basis.levels] for level in levels], float)[labels.codes]


def _evaluate_sparse_product(basis: BoundProduct, chunk: Chunk) -> Array:
    for atom in {*atoms for atoms, _ in basis.expand_products()}:
        if atom.is_categorical and len(atom.keys) > 1:
            _check_combinations(atom, chunk)
    left_indices, right_indices = basis.get_feature_pairs()
    return _evaluate_basis(basis.left, chunk)[:, left_indices] * _evaluate_basis(basis.right, chunk)[:, right_indices]


def _check_combinations(atom: Any, chunk: Chunk) -> None:
    """Reject an unseen combination, unless a factor accepts unseen levels or the row has a missing value."""
    if any(factor.unseen != "error" for factor in atom.factors):
        return
    columns = [chunk.label_columns[key] for key in atom.keys]
    combinations = set(zip(*([labels.levels[code] for code in labels.codes] for labels in columns), strict=True))
    for combination in combinations - set(atom.levels):
        if not any(level is None and factor.fills for level, factor in zip(combination, atom.factors, strict=True)):
            raise ValueError(f"X has the combination of levels {combination!r}, which the basis has not seen")


def _read_columns(basis: Any, chunk: Chunk) -> list[Array]:
    """Return the basis's numeric columns, with times converted to its zone."""
    columns = [chunk.numeric_columns[key].astype(np.float64) for key in basis.keys]
    if basis.zone != "UTC":
        zone = load_time_zone(basis.zone)
        times: Any = (datetime.fromtimestamp(math.floor(seconds), zone) for seconds in columns[0])
        columns[0] += [time.utcoffset().total_seconds() for time in times]
    return columns


def _evaluate_basis(basis: Any, chunk: Chunk) -> Array:
    match basis:
        case bases.Sum():
            return np.hstack([_evaluate_basis(part, chunk) for part in basis.parts])
        case BoundProduct() if not basis.is_full:
            return _evaluate_sparse_product(basis, chunk)
        case bases.Product():
            products = _evaluate_basis(basis.left, chunk)[:, :, None] * _evaluate_basis(basis.right, chunk)[:, None]
            return products.reshape(chunk.row_count, -1)
        case bases.Categorical():
            return _evaluate_indicators(basis, chunk)
        case bases.Missing():
            return chunk.missing_masks.get(basis.keys[0], np.zeros(chunk.row_count)).astype(float)[:, None]

    columns = _read_columns(basis, chunk)
    match basis:
        case bases.Radial():
            return _evaluate_radial(basis, columns)
        case bases.Gaussian() | bases.Sigmoid() | bases.Tanh():
            return _evaluate_centered(basis, columns[0])
        case bases.BSpline() if basis.period:
            return _evaluate_periodic_splines(basis, columns[0])
        case bases.BSpline():
            return _evaluate_splines(basis, columns[0])
        case bases.Fourier():
            return _evaluate_fourier(basis, columns[0])
        case bases.Custom():
            features = basis.function(np.column_stack(columns) if basis.joint else columns[0])
            return np.asarray(features, float).reshape(chunk.row_count, -1)
        case _:
            return _evaluate_polynomials(basis, columns)


def _build_matrix(basis: bases.Basis, chunk: Chunk, intercept: bool) -> Array:
    features = _evaluate_basis(basis, chunk)
    return np.hstack([np.ones((chunk.row_count, 1)), features]) if intercept else features


def _read_all_rows(source: Source) -> Chunk:
    chunks = list(source.iter_chunks())
    return chunks[0] if len(chunks) == 1 else concatenate_chunks(chunks)


# Losses of one predictor, as functions of the default link's η. Each array has the shape (n,).


def _differentiate_normal(family: Any, y: Array, eta: Array) -> Derivatives:
    return 0.5 * (eta - y) ** 2, eta - y, 1.0


def _differentiate_bernoulli(family: Any, y: Array, eta: Array) -> Derivatives:
    log_p, log_q = -np.logaddexp(0, -eta), -np.logaddexp(0, eta)
    p, q = np.exp(log_p), np.exp(log_q)
    return -y * log_p - (1 - y) * log_q, (1 - y) * p - y * q, p * q


def _differentiate_poisson(family: Any, y: Array, eta: Array) -> Derivatives:
    mean = np.exp(eta)
    return mean - y * eta + gammaln(y + 1), mean - y, mean


def _differentiate_gamma(family: Any, y: Array, eta: Array) -> Derivatives:
    ratio = y * np.exp(-eta)
    return ratio + eta, 1 - ratio, ratio


def _differentiate_negative_binomial(family: Any, y: Array, eta: Array) -> Derivatives:
    theta = family.theta
    log_p, log_q = -np.logaddexp(0, np.log(theta) - eta), -np.logaddexp(0, eta - np.log(theta))
    p, q = np.exp(log_p), np.exp(log_q)
    log_binomial = gammaln(y + theta) - gammaln(theta) - gammaln(y + 1)
    return -theta * log_q - y * log_p - log_binomial, theta * p - y * q, (theta + y) * p * q


def _differentiate_tweedie(family: Any, y: Array, eta: Array) -> Derivatives:
    p = family.power
    mean_term = np.exp((2 - p) * eta)
    target_term = y * np.exp((1 - p) * eta)
    value = y ** (2 - p) / (1 - p) / (2 - p) - target_term / (1 - p) + mean_term / (2 - p)
    return value, mean_term - target_term, (2 - p) * mean_term - (1 - p) * target_term


def _differentiate_student(family: Any, y: Array, eta: Array) -> Derivatives:
    df = family.df
    error = eta - y
    squared_width = df * family.scale**2
    denominator = squared_width + error**2
    log_normalizer = gammaln(df / 2) - gammaln((df + 1) / 2) + np.log(np.pi * squared_width) / 2
    value = log_normalizer + (df + 1) / 2 * np.log(denominator / squared_width)
    return value, (df + 1) * error / denominator, (df + 1) * (squared_width - error**2) / denominator**2


def _differentiate_pinball(family: Any, y: Array, eta: Array) -> Derivatives:
    q = family.q
    return np.maximum(q * (y - eta), (1 - q) * (eta - y)), (1 + np.sign(eta - y)) / 2 - q, 0.0


_SCALAR_LOSSES: dict[str, Callable[[Any, Array, Array], Derivatives]] = {
    "normal": _differentiate_normal,
    "bernoulli": _differentiate_bernoulli,
    "quasibinomial": _differentiate_bernoulli,
    "poisson": _differentiate_poisson,
    "quasipoisson": _differentiate_poisson,
    "gamma": _differentiate_gamma,
    "negative_binomial": _differentiate_negative_binomial,
    "tweedie": _differentiate_tweedie,
    "student_t": _differentiate_student,
    "quantile": _differentiate_pinball,
    "custom": lambda family, y, eta: family.function(y, eta),
}


def _differentiate_probit_mean(eta: Array) -> Derivatives:
    density = np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)
    return ndtr(eta), density, -eta * density


def _differentiate_cloglog_mean(eta: Array) -> Derivatives:
    density = np.exp(eta - np.exp(eta))
    return -np.expm1(-np.exp(eta)), density, -np.expm1(eta) * density


# For each link, the mean as a function of η.
_INVERSE_LINKS: dict[str, Callable[[Array], Derivatives]] = {
    "identity": lambda eta: (eta, 1.0, 0.0),
    "log": lambda eta: (np.exp(eta), np.exp(eta), np.exp(eta)),
    "inverse": lambda eta: (1 / eta, -1 / eta**2, 2 / eta**3),
    "probit": _differentiate_probit_mean,
    "cloglog": _differentiate_cloglog_mean,
}
# For each default link, η as a function of the mean.
_DEFAULT_LINKS: dict[str, Callable[[Array], Derivatives]] = {
    "identity": lambda mean: (mean, 1.0, 0.0),
    "log": lambda mean: (np.log(mean), 1 / mean, -1 / mean**2),
    "logit": lambda p: (np.log(p / (1 - p)), 1 / (p - p**2), (2 * p - 1) / (p - p**2) ** 2),
}


def _compose(outer: Callable[[Array], Derivatives], inner: Derivatives) -> Derivatives:
    """Apply the chain rule."""
    inner_value, inner_first, inner_second = inner
    value, first, second = outer(inner_value)
    return value, first * inner_first, second * inner_first**2 + first * inner_second


# Losses of K predictors, for η of the shape (K, n). They return arrays of the shapes (n,), (K, n) and (K, K, n).


def _differentiate_linked_loss(family: Any, y: Array, eta: Array) -> Derivatives:
    default_eta: Derivatives = (eta[0], np.ones(len(y)), 0.0)
    if not family.has_default_link:
        mean = _compose(_INVERSE_LINKS[family.link], default_eta)
        default_eta = _compose(_DEFAULT_LINKS[family.default_link], mean)
    value, gradient, hessian = _compose(functools.partial(_SCALAR_LOSSES[family.name], family, y), default_eta)
    return value, gradient[None], hessian[None, None]


def _differentiate_location_scale(family: Any, y: Array, eta: Array) -> Derivatives:
    mean, log_scale = eta
    error = mean - y
    precision = np.exp(-2 * log_scale)
    value = 0.5 * (error**2 * precision + np.log(2 * np.pi)) + log_scale
    hessian = precision * np.array([[np.ones(len(y)), -2 * error], [-2 * error, 2 * error**2]])
    return value, np.array([error * precision, 1 - error**2 * precision]), hessian


def _differentiate_multinomial(family: Any, y: Array, eta: Array) -> Derivatives:
    codes = y.astype(np.intp)
    p = softmax(eta, 0)
    identity = np.eye(len(eta))
    value = -log_softmax(eta, 0)[codes, np.arange(len(codes))]
    return value, p - identity[:, codes], p * identity[:, :, None] - p * p[:, None]


def _differentiate_ordinal(family: Any, y: Array, eta: Array) -> Derivatives:
    """The predictors are η and the thresholds θ, and P(y = c) = σ(θ_c − η) − σ(θ_{c−1} − η)."""
    codes = y.astype(np.intp)
    identity = np.eye(len(eta))
    loadings = identity[1:] - identity[0]  # maps the predictors to each θ − η
    cumulative = expit(loadings @ eta)
    densities = cumulative * (1 - cumulative)
    thresholds = np.arange(len(loadings))[:, None]
    signs = np.where(thresholds == codes, 1.0, np.where(thresholds == codes - 1, -1.0, 0.0))
    p = (signs * cumulative).sum(0) + np.where(codes == len(loadings), 1.0, 0.0)
    gradient = -loadings.T @ (signs * densities) / p
    second_derivatives = np.einsum("tj,tk,tn->jkn", loadings, loadings, signs * densities * (1 - 2 * cumulative))
    return -np.log(p), gradient, gradient * gradient[:, None] - second_derivatives / p


_VECTOR_LOSSES: dict[str, Callable[[Any, Array, Array], Derivatives]] = {
    "normal": _differentiate_location_scale,
    "multinomial": _differentiate_multinomial,
    "ordinal": _differentiate_ordinal,
}


def design_matrix(
    basis: bases.Basis,
    X: Any,
    *,
    intercept: bool = True,
    out: Array | None = None,
    dtype: Any = None,
    sparse: bool = False,
) -> Any:
    """`fastphi.design_matrix` in plain NumPy, with the same parameters.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.reference.design_matrix(fp.Polynomial(2), [3])
    array([[1., 3., 9.]])
    """
    source = open_source(RawBatch(X))
    basis = bases.resolve_bound_basis(bases.as_basis(basis), source)
    matrix = np.ascontiguousarray(_build_matrix(basis, _read_all_rows(source), intercept), dtype)
    if out is not None:
        if out.shape != matrix.shape:
            raise ValueError(f"out has shape {out.shape}, but the design matrix has shape {matrix.shape}")
        np.copyto(out, matrix)
        return out
    return scipy.sparse.csr_array(matrix) if sparse else matrix


class Objective:
    """`fastphi.Objective` in plain NumPy on a stored Φ, with the same parameters.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.reference.Objective(fp.Linear(), [0, 1], [1, 3]).value([0, 0])
    5.0
    """

    def __init__(
        self,
        basis: bases.Basis,
        X: Any,
        y: Any = None,
        *,
        family: str | Family = "normal",
        sample_weight: Any = None,
        offset: Any = None,
        penalty: float = 0.0,
        intercept: bool = True,
    ) -> None:
        source = open_source(RawBatch(X, y, sample_weight, offset))
        self.basis, self.family, _ = bind_model(basis, resolve_family(family).resolve_loss_parameters(), source)
        chunk = _read_all_rows(source)
        (self._y,) = (target.astype(np.float64) for target in chunk.targets)
        self._sample_weight = np.ones(chunk.row_count) if chunk.sample_weight is None else chunk.sample_weight
        self._offsets = np.zeros((1, 1)) if chunk.offset is None else np.atleast_2d(chunk.offset.T)

        # Each predictor's Φ, and the slice of w that multiplies it. The outputs' coefficients are interleaved.
        phi = _build_matrix(self.basis, chunk, intercept)
        output_count = self.family.get_output_count(1)
        self.size = output_count * phi.shape[1]
        self._predictors = [(phi, slice(output, self.size, output_count)) for output in range(output_count)]
        intercept_indices = list(range(output_count)) if intercept else []
        secondary_matrices = [_build_matrix(part, chunk, True) for part in self.family.secondary_bases]
        for matrix in secondary_matrices + [np.ones((chunk.row_count, 1))] * self.family.joint_parameter_count:
            self._predictors.append((matrix, slice(self.size, self.size + matrix.shape[1])))
            intercept_indices.append(self.size)
            self.size += matrix.shape[1]
        self._ridge_strengths = np.full(self.size, check_positive_float("penalty", penalty, allow_zero=True))
        self._ridge_strengths[intercept_indices] = 0

    def value(self, w: Any) -> float:
        return self.value_and_gradient(w)[0]

    def gradient(self, w: Any) -> Array:
        return self.value_and_gradient(w)[1]

    def value_and_gradient(self, w: Any) -> tuple[float, Array]:
        row_losses, row_gradients, _ = self._differentiate_rows(w)
        value = np.sum(self._sample_weight * row_losses) + 0.5 * self._ridge_strengths @ np.square(w)
        return float(value), self._multiply_transposed(row_gradients) + self._ridge_strengths * w

    def hessian(self, w: Any) -> Array:
        row_hessians = self._sample_weight * self._differentiate_rows(w)[2]
        matrix = np.diag(self._ridge_strengths)
        for j, (phi_j, slice_j) in enumerate(self._predictors):
            for k, (phi_k, slice_k) in enumerate(self._predictors):
                matrix[slice_j, slice_k] += (phi_j.T * row_hessians[j, k]) @ phi_k
        return matrix

    def hessian_product(self, w: Any, v: Any) -> Array:
        row_products = (self._differentiate_rows(w)[2] * self._multiply("v", v)).sum(1)
        return self._multiply_transposed(row_products) + self._ridge_strengths * v

    def _multiply(self, name: str, values: Any) -> Array:
        vector = check_finite_array(name, values, (self.size,))
        return np.array([phi @ vector[coef_slice] for phi, coef_slice in self._predictors])

    def _multiply_transposed(self, row_values: Array) -> Array:
        product = np.empty(self.size)
        for (phi, coef_slice), values in zip(self._predictors, row_values, strict=True):
            product[coef_slice] = (self._sample_weight * values) @ phi
        return product

    def _differentiate_rows(self, w: Any) -> Derivatives:
        eta = self._multiply("w", w)
        eta[: len(self._offsets)] += self._offsets
        differentiate = _differentiate_linked_loss if len(eta) == 1 else _VECTOR_LOSSES[self.family.name]
        return differentiate(self.family, self._y, eta)
