"""The running sums of the 8-bit loops, and how they become the output. For Triton and Gluon alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .guard import store_risk
from .heads import Head, store_lse
from .masks import best_bias, row_has_keys, score_gain
from .numerics import INF, LN_2, ROUNDER, narrow
from .quantise import V_MEAN, V_SIZE, stats_pointer
from .softmax import LOWEST, first_unit


class Sums8(NamedTuple):
    """As the 16-bit loop's sums, with `weighted` also in units of the last tile's V scale."""

    weighted: tl.tensor
    total: tl.tensor
    noise: tl.tensor  # K's squared scales, summed under the same weights
    peak: tl.tensor
    unit: tl.tensor
    v_step: tl.tensor
    offset: tl.tensor  # what every channel of `weighted` holds on top of its sum
    v_noise: tl.tensor  # the square of V's scale times the row's largest weight, summed over tiles


@triton.jit
def empty_sums8(values: tl.tensor, zeros: tl.tensor, C: tl.constexpr) -> Sums8:
    """From zeros for the rows' values, and one for each row."""
    return Sums8(values, zeros, zeros, zeros + LOWEST, first_unit(zeros, C), tl.cast(0.0, tl.float32), zeros, zeros)


@triton.jit
def with_values(sums: Sums8, values: tl.tensor) -> Sums8:
    return Sums8(values, sums.total, sums.noise, sums.peak, sums.unit, sums.v_step, sums.offset, sums.v_noise)


@triton.jit
def count_tile(
    sums: Sums8,
    weight: tl.tensor,
    peak: tl.tensor,
    unit: tl.tensor,
    carry: tl.tensor,
    k_step: tl.tensor,
    v_step: tl.tensor,
    C: tl.constexpr,
) -> tuple[Sums8, tl.tensor]:
    """Add a tile to all but `weighted`, and return the factor that carries that over. See `advance_unit`."""
    v_carry = carry * (sums.v_step / v_step)
    offset, v_noise = sums.offset, sums.v_noise
    if C.pv == "int8":
        offset = tl.fma(offset, v_carry, ROUNDER)
        v_noise = v_noise * carry * carry + v_step * v_step
    noise = sums.noise * carry + weight * (k_step * k_step)
    return Sums8(sums.weighted, sums.total * carry + weight, noise, peak, unit, v_step, offset, v_noise), v_carry


@triton.jit
def average_values(
    buffers: Buffers, sizes: Sizes, at: Head, channels: tl.tensor, sums: Sums8, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' output, and the squared error that INT8 values and weights put at risk."""
    share = 1 / sums.total
    out = sums.weighted - sums.offset[:, None] if C.pv == "int8" else sums.weighted
    out *= (share if C.pv == "bf16" else share * sums.v_step)[:, None]
    v_noise = sums.v_noise
    if C.pv == "int8":
        v_size = tl.load(stats_pointer(buffers, sizes, at, V_SIZE) + channels)
        out = out * v_size[None, :] + tl.load(stats_pointer(buffers, sizes, at, V_MEAN) + channels)[None, :]
        # Per tile and channel, in squared steps: one key's rounding at full weight, and every weight's rounding.
        v_noise *= share * share * (tl.sum(v_size * v_size, 0) * ((255 * 255 + C.block_n * 32 * 32) / 12))
    return out, v_noise


@triton.jit
def close_rows(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    out: tl.tensor,
    v_risk: tl.tensor,
    sums: Sums8,
    gain: tl.tensor,
    lse_offset: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Store the rows' risk and log-sum-exp, and return the output to store."""
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    if C.can_have_empty_rows:
        out = tl.where(has_keys[:, None], out, 0.0)
    energy = tl.sum(out * out, 1) + tl.where(has_keys, 1e-30, 0.0)  # only a head with no keys has none
    share = tl.where(has_keys, 1 / sums.total, 0.0)
    sound = ~has_keys | ((sums.total > 2.0**-80) & (sums.total < 2.0**120))
    if C.dtype == "fp16":
        sound = sound & (energy <= 65504.0**2)
    score_step = tl.where(has_keys, gain * gain * (sums.noise * share), 0.0)
    store_risk(buffers, sizes, at, rows, energy, score_step, tl.where(has_keys, v_risk, 0.0), sound, C)
    if C.with_lse:
        if C.additive:
            lse_offset = score_gain(buffers, sizes, at, rows, lse_offset, C) + best_bias(buffers, sizes, at, rows, C)
        lse = (tl.log2(sums.total) + sums.unit) * LN_2 + lse_offset
        store_lse(buffers, sizes, at, rows, tl.where(has_keys, lse, -INF), C)
    return narrow(out, buffers.out.dtype.element_ty)
