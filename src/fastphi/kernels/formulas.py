"""The compiled formula of each type of basis. Each fills its slots of a tile from its inputs.

All have the same arguments. `parameters` is in the order that the matching class in `bases` writes it. The input is in
`input_slot`, and the features start at `out_slot`; a local formula also writes their feature numbers to `index`. The
slots from `scratch_slot` on are free for intermediate values.

The loop over rows is innermost and has no calls or branches, so that it vectorises. It loads its inputs before it
stores, since the compiler must assume that slots overlap.
"""

import numpy as np
from numpy import ndarray as Array

from .elementary import exp_negative, floor, remainder, sin_cos, tanh
from .runtime.compiler import inlined, prefer_wide_vectors, routine
from .runtime.records import FORMULA, LANES
from .runtime.simd import copy_runs_8, subtract_runs_8

# A polynomial is a list of operations (slot, a, b, c, α, β, γ), each of which sets slot = α·a·b − γ·c.
OPERATION_SIZE = 7
FROM_INPUT = -(2**30)  # as b: slot = α·(input a − β)
ABSENT = -(2**30) + 1  # as c: slot = α·a·b − β

KNOT_ROUNDING = 1e-13  # an x within this fraction of a knot span from a knot counts as on it
_MAX_LINEAR_SEARCH_KNOTS = 48  # comparing with every knot vectorises, and beats a binary search up to about this many
_BSPLINE_KNOTS = 8  # the index in `fill_bspline`'s parameters at which the knots start
_CUBIC_BREAKPOINTS = 9  # the same for the breakpoints of `fill_cubic`
_CUBIC_PADDING = 4  # entries after those breakpoints, since `_find_spans` reads four at a time


@routine(FORMULA)
def fill_ones(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    out = tile[out_slot]
    for i in range(row_count):
        out[i] = 1.0


@routine(FORMULA)
def fill_copies(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Copy parameters[0] features that Python has computed, from the slots after `input_slot`."""
    for j in range(int(parameters[0])):
        x, out = tile[input_slot + 1 + j], tile[out_slot + j]
        for i in range(row_count):
            out[i] = x[i]


@routine(FORMULA)
def fill_indicator(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the one-hot encoding of a category's codes. An unseen level has the code −1, and the value 0."""
    codes, out, features = tile[input_slot], tile[out_slot], index[out_slot]
    for i in range(row_count):
        out[i] = 1.0 if codes[i] >= 0.0 else 0.0
        features[i] = max(np.int32(codes[i]), 0)


@routine(FORMULA)
def fill_gaussian(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill exp(−z²/2), with z = (x − centre)/width. Parameters: 1/width, then the centres."""
    prefer_wide_vectors()
    x = tile[input_slot]
    inverse_width = parameters[0]
    for j in range(parameters.size - 1):
        center = parameters[j + 1]
        out = tile[out_slot + j]
        for i in range(row_count):
            z = (x[i] - center) * inverse_width
            out[i] = exp_negative(-0.5 * z * z)


@inlined
def _clip(x: float, low: float, high: float) -> float:
    x = x if x > low else low
    return x if x < high else high


@routine(FORMULA)
def fill_gaussian_window(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Of many evenly spaced Gaussians, fill only the window of those near each x.

    Parameters: 1/width, the first centre, the spacing, the number of centres, the window's size, and the radius
    beyond which a Gaussian is negligible, in spacings.
    """
    prefer_wide_vectors()
    inverse_width, first_center, spacing = parameters[0], parameters[1], parameters[2]
    center_count, window_size, radius = parameters[3], int(parameters[4]), parameters[5]
    x, window_start = tile[input_slot], tile[scratch_slot]
    for i in range(row_count):
        # A window starts at a multiple of four, so that the Gram kernel meets few distinct windows.
        start = 4.0 * floor(((x[i] - first_center) / spacing - radius) / 4.0 + 0.25)
        window_start[i] = _clip(start, 0.0, center_count - window_size)
    for j in range(window_size):
        out, features = tile[out_slot + j], index[out_slot + j]
        for i in range(row_count):
            start = window_start[i]
            z = (x[i] - first_center - (start + j) * spacing) * inverse_width
            out[i] = exp_negative(-0.5 * z * z)
            features[i] = np.int32(start) + j


@routine(FORMULA)
def fill_sigmoid(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill 1/(1 + exp(−z)), with z = (x − centre)/width. Parameters: 1/width, then the centres."""
    prefer_wide_vectors()
    x = tile[input_slot]
    inverse_width = parameters[0]
    for j in range(parameters.size - 1):
        center = parameters[j + 1]
        out = tile[out_slot + j]
        for i in range(row_count):
            z = (x[i] - center) * inverse_width
            decay = exp_negative(-abs(z))
            out[i] = (decay if z < 0.0 else 1.0) / (1.0 + decay)


@routine(FORMULA)
def fill_tanh(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill tanh((x − centre)/width). Parameters: 1/width, then the centres."""
    prefer_wide_vectors()
    x = tile[input_slot]
    inverse_width = parameters[0]
    for j in range(parameters.size - 1):
        center = parameters[j + 1]
        out = tile[out_slot + j]
        for i in range(row_count):
            out[i] = tanh((x[i] - center) * inverse_width)


@inlined
def _load_four(values: Array, start: int) -> tuple[float, float, float, float]:
    return values[start], values[start + 1], values[start + 2], values[start + 3]


@inlined
def _get_four_slots(tile: Array, first_slot: int) -> tuple[Array, Array, Array, Array]:
    return tile[first_slot], tile[first_slot + 1], tile[first_slot + 2], tile[first_slot + 3]


@routine(FORMULA)
def fill_radial(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill exp(−Σₖ ((xₖ − centreₖ)·scaleₖ)²) over d inputs, with scale = 1/(√2·width).

    Parameters: d, which is a multiple of 4; then d input slots, d scales, and d coordinates for each centre.
    """
    prefer_wide_vectors()
    input_count = int(parameters[0])
    center_count = (parameters.size - 1) // input_count - 2
    for j in range(center_count):
        out = tile[out_slot + j]
        for k in range(1, input_count + 1, 4):
            slots = _load_four(parameters, k)
            x0, x1, x2, x3 = tile[int(slots[0])], tile[int(slots[1])], tile[int(slots[2])], tile[int(slots[3])]
            scales = _load_four(parameters, input_count + k)
            center = _load_four(parameters, (j + 2) * input_count + k)
            for i in range(row_count):
                z0 = (x0[i] - center[0]) * scales[0]
                z1 = (x1[i] - center[1]) * scales[1]
                z2 = (x2[i] - center[2]) * scales[2]
                z3 = (x3[i] - center[3]) * scales[3]
                exponent = out[i]  # loaded even for the first four inputs, to keep the loop free of branches
                out[i] = (exponent if k > 1 else 0.0) - z0 * z0 - z1 * z1 - z2 * z2 - z3 * z3
        for i in range(row_count):
            out[i] = exp_negative(out[i])


@routine(FORMULA)
def fill_derivatives(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Replace each feature φ by its derivative, (a + b·(x − centre) + c·φ)·φ + d.

    That form covers Gaussians, sigmoids and tanh. Parameters: the slot of x, a, b, c, d, then the centres.
    """
    x = tile[int(parameters[0])]
    a, b, c, d = _load_four(parameters, 1)
    for j in range(parameters.size - 5):
        center = parameters[j + 5]
        out = tile[out_slot + j]
        for i in range(row_count):
            out[i] = (a + b * (x[i] - center) + c * out[i]) * out[i] + d


@routine(FORMULA)
def fill_fourier(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the sine and cosine of 2π·k·x/period for k = 1 … order, by angle addition. Parameters: period, order."""
    prefer_wide_vectors()
    x = tile[input_slot]
    period = parameters[0]
    sine, cosine = tile[out_slot], tile[out_slot + 1]
    for i in range(row_count):
        sine[i], cosine[i] = sin_cos(remainder(x[i], period) / period)
    for slot in range(out_slot + 2, out_slot + 2 * int(parameters[1]), 2):
        previous_sine, previous_cosine, next_sine, next_cosine = _get_four_slots(tile, slot - 2)
        for i in range(row_count):
            s, c = previous_sine[i], previous_cosine[i]
            next_sine[i], next_cosine[i] = s * cosine[i] + c * sine[i], c * cosine[i] - s * sine[i]


@inlined
def search_sorted(sorted_values: Array, x: float) -> int:
    """Return the index of the last value that is at most x, or 0, by a binary search without branches."""
    index = 0
    remaining = sorted_values.size
    while remaining > 1:
        half = remaining // 2
        index += half * (x >= sorted_values[np.uint64(index + half)])
        remaining -= half
    return index


@routine(FORMULA)
def fill_local_time(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Convert UTC seconds to a zone's local time. Parameters: the times at which its offset changes; the offsets."""
    x, out = tile[input_slot], tile[out_slot]
    transition_count = parameters.size // 2
    transitions, offsets = parameters[:transition_count], parameters[transition_count:]
    for i in range(row_count):
        out[i] = x[i] + offsets[search_sorted(transitions, x[i])]


@inlined
def get_operand_slot(operand: float, out_slot: int, scratch_slot: int) -> int:
    """Return the slot of an operand: 0, 1, … count from `out_slot`, and −1, −2, … from `scratch_slot`."""
    return out_slot + int(operand) if operand >= 0.0 else scratch_slot - 1 - int(operand)


@routine(FORMULA)
def fill_polynomial(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Run a list of operations (see `OPERATION_SIZE`), such as the three-term recurrence of orthogonal polynomials."""
    prefer_wide_vectors()
    for k in range(0, parameters.size, OPERATION_SIZE):
        out = tile[get_operand_slot(parameters[k], out_slot, scratch_slot)]
        alpha, beta, gamma = parameters[k + 4], parameters[k + 5], parameters[k + 6]
        if parameters[k + 2] == FROM_INPUT:
            x = tile[input_slot + int(parameters[k + 1])]
            for i in range(row_count):
                out[i] = alpha * (x[i] - beta)
            continue
        a = tile[get_operand_slot(parameters[k + 1], out_slot, scratch_slot)]
        b = tile[get_operand_slot(parameters[k + 2], out_slot, scratch_slot)]
        if parameters[k + 3] == ABSENT:
            for i in range(row_count):
                out[i] = alpha * a[i] * b[i] - beta
        else:
            c = tile[get_operand_slot(parameters[k + 3], out_slot, scratch_slot)]
            for i in range(row_count):
                out[i] = alpha * a[i] * b[i] - gamma * c[i]


@inlined
def _find_spans(x: Array, knots: Array, last_span: int, spans: Array, row_count: int) -> None:
    """Set spans[i] to the index of the last knot that is at most x[i], up to `last_span`."""
    for i in range(row_count):
        spans[i] = 0
    if last_span <= _MAX_LINEAR_SEARCH_KNOTS:
        for k in range(1, last_span + 1, 4):
            a, b, c, d = _load_four(knots, k)
            for i in range(row_count):
                value = x[i]
                spans[i] = min(spans[i] + (value >= a) + (value >= b) + (value >= c) + (value >= d), last_span)
    else:
        remaining = last_span + 1
        while remaining > 1:
            half = remaining // 2
            for i in range(row_count):
                spans[i] += half * (x[i] >= knots[np.uint64(spans[i] + half)])
            remaining -= half


@routine(FORMULA)
def fill_bspline(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the degree + 1 B-splines that are non-zero at x, or their derivatives, for any degree and knots.

    The recurrence is from de Boor (1972), "On calculating with B-splines". Parameters: the degree, the number of
    features, the period or 0, 1 to extrapolate linearly or 0 for a constant, the lowest and highest breakpoints, the
    last span, whether to differentiate; then the knots, padded by 8 infinities.
    """
    prefer_wide_vectors()
    degree, feature_count = int(parameters[0]), int(parameters[1])
    period, extrapolation_slope, low, high = _load_four(parameters, 2)
    last_span = int(parameters[6])
    is_derivative = parameters[7] != 0.0
    x, spans = tile[input_slot], index[out_slot]

    # Each result is B(clipped) + overshoot·B′(clipped), without the first term for a derivative.
    clipped, overshoot = tile[scratch_slot], tile[scratch_slot + 1]
    if period > 0.0:
        low_phase = remainder(low, period)
        for i in range(row_count):
            phase = remainder(x[i], period) - low_phase
            clipped[i] = low + (phase + period if phase < 0.0 else phase)
            overshoot[i] = 0.0
    else:
        for i in range(row_count):
            value = x[i]
            nearest = high if value > high else value
            nearest = low if value < low else nearest
            clipped[i] = nearest
            overshoot[i] = extrapolation_slope * (value - nearest)
    if is_derivative:
        for i in range(row_count):
            overshoot[i] = 1.0 if period > 0.0 or clipped[i] == x[i] else extrapolation_slope

    _find_spans(clipped, parameters[_BSPLINE_KNOTS + degree :], last_span, spans, row_count)

    # Slot distance_slot + k is x minus the k-th of the 2·degree knots around it.
    distance_slot = scratch_slot + 2
    stride = tile.shape[1]
    vector_row_count = row_count - row_count % LANES
    for k in range(0, 2 * degree, LANES):
        for i in range(0, vector_row_count, LANES):
            out_offset = (distance_slot + k) * stride + i
            subtract_runs_8((tile, out_offset, stride, clipped, parameters, _BSPLINE_KNOTS + 1 + k, spans, i))
    for k in range(2 * degree):
        for i in range(vector_row_count, row_count):
            tile[distance_slot + k, i] = clipped[i] - parameters[_BSPLINE_KNOTS + 1 + k + spans[i]]

    first_values = tile[out_slot]
    for i in range(row_count):
        first_values[i] = 0.0 if is_derivative and degree == 0 else 1.0
    for j in range(1, degree + 1):
        carry = tile[out_slot + j]
        for i in range(row_count):
            carry[i] = 0.0
        # Shifting x by degree·overshoot in the last stage alone adds overshoot·B′.
        shift_factor = float(degree) if j == degree else 0.0
        value_factor = 0.0 if is_derivative and j == degree else 1.0
        for r in range(j):
            values = tile[out_slot + r]
            lower, upper = tile[distance_slot + degree - j + r], tile[distance_slot + degree + r]
            for i in range(row_count):
                left, right = lower[i], -upper[i]
                shift = shift_factor * overshoot[i]
                ratio = values[i] / (left + right)
                values[i] = carry[i] + (value_factor * right - shift) * ratio
                carry[i] = (value_factor * left + shift) * ratio

    for j in range(1, degree + 1):
        features = index[out_slot + j]
        for i in range(row_count):  # the features of a periodic spline wrap around
            features[i] = spans[i] + j - (feature_count if spans[i] + j >= feature_count else 0)


@inlined
def _evaluate_cubic_pieces(u: float) -> tuple[float, float]:
    """Return the uniform cubic B-spline that starts at u = 0, and the one that peaks there, for u in [0, 1]."""
    square = u * u
    cube = square * u
    # Exactly 0 at a knot, so that a spline with no rows in its support has a Hessian entry of exactly 0.
    starting_piece = cube * (1 / 6) if u > KNOT_ROUNDING else 0.0
    return starting_piece, (2 / 3 - square) + 0.5 * cube


@inlined
def _fill_consecutive_features(index: Array, first_slot: int, row_count: int) -> None:
    """Number the features of the three slots after `first_slot` consecutively."""
    first, second, third, fourth = _get_four_slots(index, first_slot)
    for i in range(row_count):
        feature = first[i]
        second[i], third[i], fourth[i] = feature + 1, feature + 2, feature + 3


@routine(FORMULA)
def fill_uniform_cubic(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the four non-zero cubic B-splines on uniform knots, with no search and no division for a row.

    Parameters: the lowest and highest breakpoints, the number of spans, and 1 to extrapolate linearly or else 0.
    """
    prefer_wide_vectors()
    low, high, span_count = parameters[0], parameters[1], parameters[2]
    x, spans = tile[input_slot], index[out_slot]
    a, b, c, d = _get_four_slots(tile, out_slot)
    density = span_count / (high - low)
    last_span = span_count - 1.0
    outside_count = 0
    for i in range(row_count):
        clipped = _clip(x[i], low, high)
        outside_count += clipped != x[i]
        position = (clipped - low) * density
        span = floor(position if position < last_span else last_span)
        u = position - span
        spans[i] = np.int32(span)
        d[i], b[i] = _evaluate_cubic_pieces(u)
        a[i], c[i] = _evaluate_cubic_pieces(1.0 - u)
    if outside_count:  # at either end, two splines have the slopes ±density/2, and the others 0
        for i in range(row_count):
            change = 0.5 * density * parameters[3] * (x[i] - _clip(x[i], low, high))
            below, above = (change, 0.0) if change < 0.0 else (0.0, change)
            a[i], b[i], c[i], d[i] = a[i] - below, b[i] - above, c[i] + below, d[i] + above
    _fill_consecutive_features(index, out_slot, row_count)


@routine(FORMULA)
def fill_cubic(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the four non-zero cubic B-splines on any distinct knots, from each span's polynomial pieces.

    Parameters: the number of spans; the four splines' slopes below the knots, and above them; the breakpoints, and 4
    entries of padding. Then 8 values for each span: its start, 1/width, the first spline at its start, the fourth at
    its end, and the second's Bernstein coefficients.
    """
    prefer_wide_vectors()
    span_count = int(parameters[0])
    low, high = parameters[_CUBIC_BREAKPOINTS], parameters[_CUBIC_BREAKPOINTS + span_count]
    x, spans = tile[input_slot], index[out_slot]
    clipped = tile[scratch_slot + LANES]
    outside_count = 0
    for i in range(row_count):
        clipped[i] = _clip(x[i], low, high)
        outside_count += clipped[i] != x[i]
    _find_spans(clipped, parameters[_CUBIC_BREAKPOINTS:], span_count - 1, spans, row_count)

    # Copy the 8 values of each row's span to the scratch slots.
    pieces_start = _CUBIC_BREAKPOINTS + span_count + 1 + _CUBIC_PADDING
    stride = tile.shape[1]
    vector_row_count = row_count - row_count % LANES
    for i in range(0, vector_row_count, LANES):
        copy_runs_8((tile, scratch_slot * stride + i, stride, parameters, pieces_start, spans, i))
    for i in range(vector_row_count, row_count):
        for k in range(LANES):
            tile[scratch_slot + k, i] = parameters[pieces_start + LANES * spans[i] + k]

    a, b, c, d = _get_four_slots(tile, out_slot)
    span_start, inverse_width, a_at_start, d_at_end = _get_four_slots(tile, scratch_slot)
    span_fraction = clipped  # overwrites it
    for i in range(row_count):
        u = (clipped[i] - span_start[i]) * inverse_width[i]
        v = 1.0 - u if u < 1.0 - KNOT_ROUNDING else 0.0
        a_value = a_at_start[i] * v * v * v
        d_value = d_at_end[i] * u * u * u if u > KNOT_ROUNDING else 0.0
        a[i], d[i] = a_value, d_value
        span_fraction[i] = u
    b0, b1, b2, b3 = _get_four_slots(tile, scratch_slot + 4)
    for i in range(row_count):
        u = span_fraction[i]
        v = 1.0 - u
        b[i] = v * v * (b0[i] * v + b1[i] * u) + u * u * (b2[i] * v + b3[i] * u)
    for i in range(row_count):
        c[i] = 1.0 - a[i] - b[i] - d[i]

    if outside_count:
        for k in range(4):
            values = tile[out_slot + k]
            slope_below, slope_above = parameters[1 + k], parameters[5 + k]
            for i in range(row_count):
                values[i] += (x[i] - _clip(x[i], low, high)) * (slope_below if x[i] < low else slope_above)
    _fill_consecutive_features(index, out_slot, row_count)


@routine(FORMULA)
def fill_product(
    parameters: Array, tile: Array, index: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Fill the row-wise Kronecker product of the factor at `input_slot` with another. Local factors come first.

    Parameters: the left factor's slot count and whether it is local; then the right factor's first slot, slot count,
    feature count and whether it is local.
    """
    prefer_wide_vectors()
    left_slot_count = int(parameters[0])
    right_slot, right_slot_count, right_feature_count = int(parameters[2]), int(parameters[3]), int(parameters[4])
    is_left_local = parameters[1] != 0.0
    is_right_local = parameters[5] != 0.0
    for j in range(left_slot_count):
        left, left_features = tile[input_slot + j], index[input_slot + j]
        for k in range(right_slot_count):
            right, right_features = tile[right_slot + k], index[right_slot + k]
            slot = out_slot + j * right_slot_count + k
            out, features = tile[slot], index[slot]
            for i in range(row_count):
                out[i] = left[i] * right[i]
            if is_right_local:
                for i in range(row_count):
                    features[i] = np.int32(left_features[i] * right_feature_count + right_features[i])
            elif is_left_local:
                for i in range(row_count):
                    features[i] = left_features[i] * right_feature_count + k
