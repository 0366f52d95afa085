"""The 8-bit forward loop for any GPU."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head, load_queries, locate_rows, store_output
from .masks import masked_logits, schedule_tiles, scheduled_tile
from .numerics import (
    ROUNDER,
    ROUNDER_BITS,
    dot16,
    follow_previous_kernel,
)
from .quantise import (
    SINK_TILE,
    balance_queries,
    quantise_queries,
    rotate_queries,
    stats_pointer,
    tile_pointers,
)
from .skipping import weigh_summaries
from .softmax import weigh_scores, weight_operand
from .sums8 import Sums8, average_values, close_rows, count_tile, empty_sums8, with_values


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
    v_step = sums.v_step if C.pv == "bf16" else tl.load(buffers.tile_scales + 2 * slot + 1)
    sums, v_carry = count_tile(sums, tl.sum(weights, 1), peak, unit, carry, k_step, v_step, C)
    operand = weight_operand(weights, C.pv)
    if C.pv == "bf16":
        values = dot16(operand, tl.load(tile_pointers(buffers.v_tiles, slot, C.block_n, C.block_v)), sums.weighted)
    else:
        v = tl.trans(tl.load(tile_pointers(buffers.v_tiles, slot, C.block_v, C.block_n)))
        if C.pv == "int8":
            seed = tl.load(buffers.v_sums + slot.to(tl.int64) * C.block_v + tl.arange(0, C.block_v))
            seed = tl.broadcast_to(seed[None, :], (C.block_m, C.block_v))
            product = tl.dot(operand, v, seed, out_dtype=tl.int32).to(tl.float32, bitcast=True)
        else:
            # Each tile starts from zero: Hopper's FP8 accumulator is too narrow to carry a long sum.
            product = tl.dot(operand, v)
        values = tl.fma(sums.weighted, v_carry[:, None], product)
    return with_values(sums, values)


@triton.jit
def portable_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    follow_previous_kernel(C)
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0), C.block_m, C)
    rows = first_row + tl.arange(0, C.block_m)
    q = load_queries(buffers, sizes, at, rows, C)
    q, removed = balance_queries(buffers, sizes, at, q, tl.arange(0, C.block_d))
    q, gain = quantise_queries(rotate_queries(q), sizes.scale)

    sums = empty_sums8(tl.zeros([C.block_m, C.block_v], tl.float32), tl.zeros([C.block_m], tl.float32), C)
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
    out, v_risk = average_values(buffers, sizes, at, channels, sums, C)
    out = close_rows(buffers, sizes, at, rows, out, v_risk, sums, gain, removed, C)
    store_output(buffers, sizes, at, rows, channels, out, C)
