"""The 8-bit forward loop for any GPU, and the closing steps that it shares with the Hopper kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .guard import store_risk
from .heads import Head, load_queries, locate_rows, store_lse, store_output
from .masks import best_bias, masked_logits, row_has_keys, schedule_tiles, scheduled_tile, score_gain
from .numerics import (
    INF,
    LN_2,
    ROUNDER,
    ROUNDER_BITS,
    dot16,
    follow_previous_kernel,
    multiply16,
    narrow,
    widen,
)
from .quantise import (
    K_MEAN,
    SINK_TILE,
    V_MEAN,
    V_SIZE,
    balance_pointer,
    quantise_queries,
    rotate_queries,
    stats_pointer,
    tile_pointers,
)
from .skipping import weigh_summaries
from .softmax import LOWEST, first_unit, weigh_scores, weight_operand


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
def close_rows(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    out: tl.tensor,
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
    store_risk(buffers, sizes, at, rows, energy, score_step, tl.where(has_keys, sums.v_noise, 0.0), sound, C)
    if C.with_lse:
        if C.additive:
            lse_offset = score_gain(buffers, sizes, at, rows, lse_offset, C) + best_bias(buffers, sizes, at, rows, C)
        lse = (tl.log2(sums.total) + sums.unit) * LN_2 + lse_offset
        store_lse(buffers, sizes, at, rows, tl.where(has_keys, lse, -INF), C)
    return narrow(out, buffers.out.dtype.element_ty)


@triton.jit
def balance_queries(
    buffers: Buffers, sizes: Sizes, at: Head, q: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Q ready to rotate, and the logit that centring K took from each row."""
    removed = tl.sum(widen(q) * tl.load(stats_pointer(buffers, sizes, at, K_MEAN) + channels)[None, :], 1) * sizes.scale
    return multiply16(q, tl.load(balance_pointer(buffers, sizes, at) + channels)[None, :]), removed


@triton.jit
def add_tile8(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    mask_rows: tl.tensor,
    tile: tl.tensor,
    q: tl.tensor,
    q_gain: tl.tensor,
    sink_tile: tl.tensor,
    sums: Sums8,
    PARTIAL: tl.constexpr,
    C: tl.constexpr,
) -> Sums8:
    slot = at.k_slot + tile
    k_step = tl.load(buffers.tile_scales + 2 * slot)
    k = tl.load(tile_pointers(buffers.k_tiles, slot, C.block_n, C.block_d))
    # Summed onto the rounder's bits, integer scores are floats already.
    seed = tl.full([C.block_m, C.block_n], ROUNDER_BITS, tl.int32)
    scores = tl.dot(q, tl.trans(k), seed, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    gain = q_gain * k_step
    if PARTIAL:
        keys = tile * C.block_n + tl.arange(0, C.block_n)
        scores, _ = masked_logits(buffers, sizes, at, mask_rows, keys[None, :], scores - ROUNDER, gain[:, None], C)
        scores = weigh_summaries(buffers, sizes, at, mask_rows, keys[None, :], scores, C)
        gain = tl.full([C.block_m], 1.0, tl.float32)
    is_sink = (tl.arange(0, C.block_n) == 0) & (tile == sink_tile) if C.pv == "int8" else None
    zero: tl.constexpr = 0 if PARTIAL else ROUNDER
    weights, peak, unit, carry = weigh_scores(scores, zero, gain, sums.peak, sums.unit, C.pv, is_sink)
    weight = tl.sum(weights, 1)
    operand = weight_operand(weights, C.pv)
    v_step = sums.v_step
    offset = sums.offset
    v_noise = sums.v_noise
    if C.pv == "bf16":
        values = dot16(operand, tl.load(tile_pointers(buffers.v_tiles, slot, C.block_n, C.block_v)), sums.weighted)
    else:
        v_step = tl.load(buffers.tile_scales + 2 * slot + 1)
        v = tl.trans(tl.load(tile_pointers(buffers.v_tiles, slot, C.block_v, C.block_n)))
        v_carry = carry * (sums.v_step / v_step)
        if C.pv == "int8":
            seed = tl.load(buffers.v_sums + slot.to(tl.int64) * C.block_v + tl.arange(0, C.block_v))
            seed = tl.broadcast_to(seed[None, :], (C.block_m, C.block_v))
            product = tl.dot(operand, v, seed, out_dtype=tl.int32).to(tl.float32, bitcast=True)
            values = tl.fma(sums.weighted, v_carry[:, None], product)
            offset = tl.fma(offset, v_carry, ROUNDER)
            v_noise = v_noise * carry * carry + v_step * v_step
        else:
            # Each tile starts from zero: Hopper's FP8 accumulator is too narrow to carry a long sum.
            values = tl.fma(sums.weighted, v_carry[:, None], tl.dot(operand, v))
    noise = sums.noise * carry + weight * (k_step * k_step)
    return Sums8(values, sums.total * carry + weight, noise, peak, unit, v_step, offset, v_noise)


@triton.jit
def portable_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    follow_previous_kernel(C)
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0), C.block_m, C)
    rows = first_row + tl.arange(0, C.block_m)
    q = load_queries(buffers, sizes, at, rows, C)
    q, removed = balance_queries(buffers, sizes, at, q, tl.arange(0, C.block_d))
    q, gain = quantise_queries(rotate_queries(q), sizes.scale)

    zeros = tl.zeros([C.block_m], tl.float32)
    values = tl.zeros([C.block_m, C.block_v], tl.float32)
    sums = Sums8(values, zeros, zeros, zeros + LOWEST, first_unit(zeros, C), tl.zeros([], tl.float32), zeros, zeros)
    schedule = schedule_tiles(buffers, sizes, at, first_row, C.block_m, C)
    sink_tile = tl.load(stats_pointer(buffers, sizes, at, SINK_TILE)).to(tl.int32) if C.pv == "int8" else -1
    mask_rows = first_row if C.piece > 0 else rows[:, None]
    # Given here, the stages also apply to the tiles' scales and seeds.
    for index in tl.range(schedule.full, num_stages=C.stages):
        tile = scheduled_tile(schedule, index, False, C)
        sums = add_tile8(buffers, sizes, at, mask_rows, tile, q, gain, sink_tile, sums, False, C)
    for index in tl.range(schedule.partial, num_stages=min(2, C.partial_stages)):
        tile = scheduled_tile(schedule, index, True, C)
        sums = add_tile8(buffers, sizes, at, mask_rows, tile, q, gain, sink_tile, sums, True, C)

    channels = tl.arange(0, C.block_v)
    share = 1 / sums.total
    out = sums.weighted - sums.offset[:, None] if C.pv == "int8" else sums.weighted
    out *= (share if C.pv == "bf16" else share * sums.v_step)[:, None]
    v_noise = sums.v_noise
    if C.pv == "int8":
        v_size = tl.load(stats_pointer(buffers, sizes, at, V_SIZE) + channels)
        out = out * v_size[None, :] + tl.load(stats_pointer(buffers, sizes, at, V_MEAN) + channels)[None, :]
        # Per tile and channel, in squared steps: one key's rounding at full weight, and every weight's rounding.
        v_noise *= share * share * (tl.sum(v_size * v_size, 0) * ((255 * 255 + C.block_n * 32 * 32) / 12))
    sums = Sums8(sums.weighted, sums.total, sums.noise, sums.peak, sums.unit, sums.v_step, sums.offset, v_noise)
    store_output(
        buffers, sizes, at, rows, channels, close_rows(buffers, sizes, at, rows, out, sums, gain, removed, C), C
    )
