"""One tile's step of the online softmax, in log2 units, for every arithmetic and for Triton and Gluon alike.

A row's sums are kept in units of `2**unit`. Each step picks the unit that suits the weights' number format, and
returns the factor that carries the earlier sums over to it.
"""

import triton
import triton.language as tl

from .numerics import ROUNDER, narrow

# The running maximum starts finite: -inf minus -inf would be NaN in a tile with no visible key.
LOWEST = tl.constexpr(-1e30)
# A tile's own unit stays within this of the row's maximum, which keeps the carrying factor finite.
UNIT_RANGE = tl.constexpr(40.0)
# The largest weight of each format, as a power of two.
FP16_CEILING = tl.constexpr(14.0)  # leaves room below for a sink's long flat tail
UINT8_CEILING = tl.constexpr(7.9915)  # 254.5
FP8_CEILING = tl.constexpr(8.75)  # where `weigh_linearly` has its mean error, and gives e4m3's largest value
LINEAR_EXP2_EXCESS = tl.constexpr(0.0575)  # log2 of that mean error
SINK_ROOM = tl.constexpr(12.0)
MANTISSA = tl.constexpr(8388608.0)


@triton.jit
def first_unit(zeros: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The unit before any tile. bfloat16 weights keep it: a row that sees all the centred keys peaks above 0."""
    return zeros + (LOWEST if C.pv != "bf16" else 0.0 if C.keys_vary_by_row or C.piece > 0 else 48.0)


@triton.jit
def advance_unit(
    top: tl.tensor, peak: tl.tensor, unit: tl.tensor, PV: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Given a tile's row maxima: the new running maximum, the new unit, and the factor for earlier sums."""
    peak = tl.maximum(peak, top)
    if PV == "exact":
        new_unit = peak - FP16_CEILING
    else:
        # Eight bits cannot span a whole row, so each tile's weights are scaled to its own maximum.
        new_unit = tl.maximum(top, peak - UNIT_RANGE) - (UINT8_CEILING if PV == "int8" else FP8_CEILING)
    return peak, new_unit, tl.exp2(unit - new_unit)


@triton.jit
def weigh_scores(
    scores: tl.tensor,
    zero: tl.constexpr,
    gain: tl.tensor,
    peak: tl.tensor,
    unit: tl.tensor,
    PV: tl.constexpr,
    is_sink: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Weights for logits `(scores - zero) * gain`, with a gain of 0 or more per row; then as `advance_unit`.

    A column that `is_sink` has a value of exactly 0, so its weight may overflow 8 bits and leave them to the others.
    """
    if PV == "bf16":
        # bfloat16 has float32's range, and centred keys keep logits near 0: no maximum is needed, and no rescaling.
        # A row that leaves the range all the same is caught by its total.
        carry = gain * 0 + 1
    else:
        limiting = scores
        if is_sink is not None:
            limiting = tl.where(is_sink[None, :], scores - (1 / gain * SINK_ROOM)[:, None], scores)
        peak, unit, carry = advance_unit((tl.max(limiting, 1).to(tl.float32) - zero) * gain, peak, unit, PV)
    offset = -zero * gain - unit if zero != 0 else unit * -1.0  # a constant -0.0 costs no addition
    return tl.exp2(scores.to(tl.float32) * gain[:, None] + offset[:, None]), peak, unit, carry


@triton.jit
def weigh_linearly(
    scores: tl.tensor, gain: tl.tensor, peak: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`weigh_scores` for FP8 without an exponential: a logit in fixed point, read as a float, is near its exp2.

    That is off by 1.8% rms, less than FP8's own rounding. Integer scores need one multiply-add each. A logit over
    135 below the tile's maximum comes out negative or NaN, which the row's total then shows.
    """
    top_score = tl.max(scores, 1)
    top = top_score.to(tl.float32) * gain
    peak, unit, carry = advance_unit(top, peak, unit, "fp8")
    if scores.dtype == tl.int32:
        step = (gain * MANTISSA + 0.5).to(tl.int32)
        top_bits = ((tl.maximum(top - unit, -40.0) + 127) * MANTISSA).to(tl.int32)
        bits = scores * step[:, None] + (top_bits - top_score * step)[:, None]
    else:
        # From 512 up, a float's mantissa is the fixed-point number.
        fixed = tl.maximum(scores * gain[:, None] + (512 + 127 - unit)[:, None], 512.0, tl.PropagateNan.ALL)
        bits = fixed.to(tl.int32, bitcast=True) << 9
    return bits.to(tl.float32, bitcast=True), peak, unit, carry


@triton.jit
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder columns inside each 16, so that an accumulator becomes an 8-bit operand with no shuffle."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    return x.reshape(ROWS, COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)


@triton.jit
def key_at_operand_place(places: tl.tensor) -> tl.tensor:
    """Which column `in_operand_order` moves to each place."""
    return (places & ~14) + (places & 2) * 4 + (places & 12) // 2


@triton.jit
def weight_operand(weights: tl.tensor, PV: tl.constexpr) -> tl.tensor:
    if PV == "int8":
        # Products take signed bytes only. The missing 128 times V's column sums seeds the accumulator.
        operand = (in_operand_order(weights) + (ROUNDER - 128)).to(tl.int32, bitcast=True).to(tl.int8)
    elif PV == "fp8":
        operand = narrow(in_operand_order(weights), tl.float8e4nv)
    else:
        operand = narrow(weights, tl.bfloat16)
    return operand
