"""The compiled links: each link's inverse for one η, and the conversions from one link's η to another's.

A loss is written for its family's default link. Under another link, a conversion first overwrites the ETA slot with
the default link's η, and writes the first two derivatives of that map for the chain rule. The first derivative is NaN
where η gives no valid mean.
"""

import math

from numba import types
from numpy import ndarray as Array

from .elementary import erfcx, exp, exp_negative, log, log1p_unit, one_minus_exp
from .runtime.compiler import inlined, make_caller, prefer_wide_vectors, routine
from .runtime.records import ETA, LINK_DERIVATIVE, LINK_SECOND_DERIVATIVE, Int, Matrix

# Within these bounds on the cloglog's η nothing overflows, and beyond them no loss changes in float64.
_MIN_LOG_HAZARD = -600.0
_MAX_LOG_HAZARD = 700.0
_SMALL_HAZARD = 1e-8  # below this, the cloglog's second derivative would cancel, so its Taylor series is used

_INVERSE_SIGNATURE = types.float64(types.float64)
_CONVERSION_SIGNATURE = types.void(Matrix, Int)
call_inverse_link = make_caller(_INVERSE_SIGNATURE)
call_conversion = make_caller(_CONVERSION_SIGNATURE)


@routine(_INVERSE_SIGNATURE)
def invert_identity_link(eta: float) -> float:
    return eta


@routine(_INVERSE_SIGNATURE)
def invert_log_link(eta: float) -> float:
    return math.exp(eta)


@routine(_INVERSE_SIGNATURE)
def invert_inverse_link(eta: float) -> float:
    return 1.0 / eta


@routine(_INVERSE_SIGNATURE)
def invert_logit_link(eta: float) -> float:
    return 1.0 / (1.0 + math.exp(-eta))


@routine(_INVERSE_SIGNATURE)
def invert_probit_link(eta: float) -> float:
    return 0.5 * math.erfc(-eta * math.sqrt(0.5))


@routine(_INVERSE_SIGNATURE)
def invert_cloglog_link(eta: float) -> float:
    return -math.expm1(-math.exp(eta))


INVERSE_LINKS = (
    invert_identity_link,
    invert_log_link,
    invert_inverse_link,
    invert_logit_link,
    invert_probit_link,
    invert_cloglog_link,
)


@inlined
def _get_link_slots(tile: Array) -> tuple[Array, ...]:
    return tile[ETA], tile[LINK_DERIVATIVE], tile[LINK_SECOND_DERIVATIVE]


@routine(_CONVERSION_SIGNATURE)
def convert_log_to_identity(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        eta[i] = derivative[i] = second_derivative[i] = exp(eta[i])


@routine(_CONVERSION_SIGNATURE)
def convert_inverse_to_identity(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        mean = 1.0 / eta[i]
        eta[i] = mean
        derivative[i] = -mean * mean
        second_derivative[i] = 2.0 * mean * mean * mean


@routine(_CONVERSION_SIGNATURE)
def convert_identity_to_log(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        reciprocal = 1.0 / eta[i] if eta[i] > 0.0 else math.nan
        eta[i] = log(eta[i])
        derivative[i] = reciprocal
        second_derivative[i] = -reciprocal * reciprocal


@routine(_CONVERSION_SIGNATURE)
def convert_inverse_to_log(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        reciprocal = 1.0 / eta[i] if eta[i] > 0.0 else math.nan
        eta[i] = -log(eta[i])
        derivative[i] = -reciprocal
        second_derivative[i] = reciprocal * reciprocal


@routine(_CONVERSION_SIGNATURE)
def convert_identity_to_logit(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        probability = eta[i]
        variance = probability * (1.0 - probability)
        reciprocal = 1.0 / variance if variance > 0.0 else math.nan
        eta[i] = log(probability / (1.0 - probability))
        derivative[i] = reciprocal
        second_derivative[i] = (2.0 * probability - 1.0) * reciprocal * reciprocal


@routine(_CONVERSION_SIGNATURE)
def convert_log_to_logit(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        log_probability = eta[i]
        complement = one_minus_exp(log_probability)
        reciprocal = 1.0 / complement if log_probability < 0.0 else math.nan
        eta[i] = log_probability - log(complement)
        derivative[i] = reciprocal
        second_derivative[i] = exp_negative(log_probability) * reciprocal * reciprocal


@routine(_CONVERSION_SIGNATURE)
def convert_probit_to_logit(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        # The tail probability Φ(−|η|) is scaled_tail·exp(exponent), whose logarithm does not underflow.
        magnitude = abs(eta[i])
        scaled_tail = 0.5 * erfcx(magnitude * math.sqrt(0.5))
        exponent = -0.5 * magnitude * magnitude
        tail = scaled_tail * exp_negative(exponent)
        rate = 1.0 / (math.sqrt(2.0 * math.pi) * scaled_tail * (1.0 - tail))
        sign = math.copysign(1.0, eta[i])
        eta[i] = -sign * (log1p_unit(tail / (1.0 - tail)) + log(scaled_tail) + exponent)
        derivative[i] = rate
        second_derivative[i] = sign * rate * (rate * (1.0 - 2.0 * tail) - magnitude)


@routine(_CONVERSION_SIGNATURE)
def convert_cloglog_to_logit(tile: Array, row_count: int) -> None:
    prefer_wide_vectors()
    eta, derivative, second_derivative = _get_link_slots(tile)
    for i in range(row_count):
        log_hazard = _MAX_LOG_HAZARD if eta[i] > _MAX_LOG_HAZARD else eta[i]
        hazard = exp_negative(_MIN_LOG_HAZARD if log_hazard < _MIN_LOG_HAZARD else log_hazard)
        rate = hazard / one_minus_exp(-hazard)
        eta[i] = hazard + log_hazard - log(rate)
        derivative[i] = rate
        second_derivative[i] = rate * (0.5 * hazard if hazard < _SMALL_HAZARD else 1.0 - rate * exp_negative(-hazard))
