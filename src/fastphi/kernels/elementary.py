"""Elementary functions without branches or library calls, so that loops over them vectorise.

Each reduces its argument to a small interval and evaluates a polynomial there, as in Cody and Waite (1980), "Software
Manual for the Elementary Functions". The coefficients are listed from the highest power down.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .runtime.compiler import inlined

_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding this to a float leaves the nearest integer in its low bits
_LOG2_E = 1.4426950408889634
_LN2 = 0.6931471805599453
_LN2_HIGH = 0.6931471803691238  # its product with any exponent is exact
_LN2_LOW = 1.9082149292705877e-10
_SQRT2_MINUS_ONE = 0.41421356237309503
_ONE_BITS = 0x3FF0000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_MANTISSA_MASK = (1 << 52) - 1

_MIN_EXP_ARGUMENT = -708.0  # below this, exp is about subnormal, and arithmetic on it is slow
_MAX_EXP_ARGUMENT = 709.4  # above this, the power of two in `_split_exp` overflows
_TANH_SATURATION = 20.0  # beyond this, tanh rounds to ±1
_MAX_LOG_CORRECTION_DISTANCE = 0.25  # farther from 1, rounding the argument costs its logarithm no digits

# Chebyshev fits of (expm1(r) − r)/r² on |r| ≤ ½ ln 2, and of (2 atanh(s)/s − 2)/s² in s² for |s| ≤ 3 − 2√2.
_EXP = (
    2.510038549551032e-08,
    2.7620088445409746e-07,
    2.7557268459997064e-06,
    2.4801521295954376e-05,
    0.00019841269863053618,
    0.0013888888917213717,
    0.008333333333330062,
    0.04166666666662413,
    0.16666666666666669,
    0.5000000000000001,
)
_ATANH = (
    0.14617807153417325,
    0.15331611722055008,
    0.1818289243253687,
    0.22222211089379496,
    0.28571428626253836,
    0.3999999999989889,
    0.666666666666667,
)
# A Chebyshev fit of (1 + 2x)·erfcx(x) in (x − 4)/(x + 4), for x ≥ 0.
_ERFCX = (
    1.6403183696752708e-09,
    -6.984021100158542e-09,
    -1.673812797437216e-08,
    9.290772873032215e-08,
    7.202517584836005e-08,
    -8.019174684327191e-07,
    2.968409172531307e-07,
    5.6894090899650724e-06,
    -1.1224122281497544e-05,
    -2.4387691264306046e-05,
    0.00015062257137043143,
    -0.0001992610018544279,
    -0.0007577735257382458,
    0.005031971017234254,
    -0.016197734020451597,
    0.03716751538360477,
    -0.06633036581541651,
    0.0937328350110569,
    -0.10103906603618064,
    0.06809705425420673,
    0.015379652102618402,
    -0.139621116840557,
    1.2329951186255526,
)
# The Taylor series of sin(x)/x and of cos(x) in x², for |x| ≤ π/4.
_SIN = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7, -1, -1))
_COS = tuple((-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1))


@intrinsic
def as_float(typing_context: Any, bits: Any) -> Any:
    return types.float64(types.int64), lambda _, builder, __, values: builder.bitcast(values[0], ir.DoubleType())


@intrinsic
def as_bits(typing_context: Any, value: Any) -> Any:
    return types.int64(types.float64), lambda _, builder, __, values: builder.bitcast(values[0], ir.IntType(64))


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a·b + c with one rounding, on any CPU."""
    return types.float64(*[types.float64] * 3), lambda _, builder, __, values: builder.fma(*values)


@intrinsic
def floor(typing_context: Any, value: Any) -> Any:
    """Return the floor as a float, where `math.floor` would convert it to an integer."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.floor", [ir.DoubleType()]), values)

    return types.float64(types.float64), generate


@intrinsic
def evaluate_polynomial(typing_context: Any, coefficients: Any, x: Any) -> Any:
    """Apply Horner's rule, unrolled, to a tuple of coefficients from the highest power down."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        coefficient_values, x_value = values
        total = builder.extract_value(coefficient_values, 0)
        for k in range(1, len(coefficients)):
            product = builder.fmul(total, x_value, flags=["contract"])
            total = builder.fadd(product, builder.extract_value(coefficient_values, k), flags=["contract"])
        return total

    return types.float64(coefficients, types.float64), generate


@inlined
def _split_exp(x: float) -> tuple[float, float]:
    """Return (2ᵏ, p) with exp(x) = 2ᵏ·(1 + p), for x from _MIN_EXP_ARGUMENT to _MAX_EXP_ARGUMENT."""
    shifted = x * _LOG2_E + _ROUNDING_SHIFT
    k = shifted - _ROUNDING_SHIFT
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    return as_float((as_bits(shifted) << 52) + _ONE_BITS), r + r * r * evaluate_polynomial(_EXP, r)


@inlined
def exp_negative(x: float) -> float:
    """Return exp(x) with no check for overflow, so for x ≤ 709.4. It is 0 below _MIN_EXP_ARGUMENT."""
    scale, p = _split_exp(_MIN_EXP_ARGUMENT if x < _MIN_EXP_ARGUMENT else x)
    return 0.0 if x < _MIN_EXP_ARGUMENT else scale + scale * p


@inlined
def exp(x: float) -> float:
    value = exp_negative(x)
    return math.inf if x > _MAX_EXP_ARGUMENT else value


@inlined
def tanh(x: float) -> float:
    """Return tanh(x) through expm1(−2·|x|), which keeps the digits of a small x."""
    scale, p = _split_exp(-2.0 * (_TANH_SATURATION if abs(x) > _TANH_SATURATION else abs(x)))
    expm1 = scale * p + (scale - 1.0)
    return math.copysign(expm1 / (expm1 + 2.0), x)


@inlined
def _log_ratio(s: float) -> float:
    """Return log((1 + s)/(1 − s)) for |s| ≤ 3 − 2√2."""
    return s * (2.0 + s * s * evaluate_polynomial(_ATANH, s * s))


@inlined
def log1p_unit(x: float) -> float:
    """Return log(1 + x) for x in [0, 1]."""
    is_halved = x > _SQRT2_MINUS_ONE
    s = (x - 1.0 if is_halved else x) / (x + (3.0 if is_halved else 2.0))
    return _log_ratio(s) + (_LN2 if is_halved else 0.0)


@inlined
def log(x: float) -> float:
    """Return log(x) for a positive x. It is finite at 0."""
    bits = as_bits(x) - _SQRT_HALF_BITS  # so that the mantissa lies between √½ and √2
    exponent = as_float((bits >> 52) + as_bits(_ROUNDING_SHIFT)) - _ROUNDING_SHIFT
    mantissa = as_float((bits & _MANTISSA_MASK) + _SQRT_HALF_BITS)
    return exponent * _LN2 + _log_ratio((mantissa - 1.0) / (mantissa + 1.0))


@inlined
def log_near_one(u: float, u_minus_one: float) -> float:
    """Return log(u), with the digits that rounding u has lost restored from `u_minus_one`."""
    return log(u) + ((u_minus_one - (u - 1.0)) / u if abs(u_minus_one) < _MAX_LOG_CORRECTION_DISTANCE else 0.0)


@inlined
def one_minus_exp(x: float) -> float:
    """Return 1 − exp(x) for x ≤ 0, without cancellation."""
    scale, p = _split_exp(_MIN_EXP_ARGUMENT if x < _MIN_EXP_ARGUMENT else x)
    return (1.0 - scale) - scale * p


@inlined
def erfcx(x: float) -> float:
    """Return exp(x²)·erfc(x) for x ≥ 0.

    The change of variable is from Shepherd and Laframboise (1981), "Chebyshev approximation of (1 + 2x) exp(x²) erfc x
    in 0 ≤ x < ∞".
    """
    return evaluate_polynomial(_ERFCX, (x - 4.0) / (x + 4.0)) / (1.0 + 2.0 * x)


@inlined
def remainder(x: float, period: float) -> float:
    """Return x minus the nearest multiple of `period`, with no rounding."""
    return fma(-floor(x / period + 0.5), period, x)


@inlined
def sin_cos(turns: float) -> tuple[float, float]:
    """Return the sine and cosine of 2π·turns."""
    shifted = 4.0 * turns + _ROUNDING_SHIFT
    quadrant = as_bits(shifted)
    angle = (turns - 0.25 * (shifted - _ROUNDING_SHIFT)) * (2.0 * math.pi)
    sine = angle * evaluate_polynomial(_SIN, angle * angle)
    cosine = evaluate_polynomial(_COS, angle * angle)
    is_odd = (quadrant & 1) != 0
    sign = -1.0 if (quadrant & 2) != 0 else 1.0
    return sign * (cosine if is_odd else sine), sign * (-sine if is_odd else cosine)
