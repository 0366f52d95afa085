"""The slow pass that redoes a block of rows when the 16-bit loop's result cannot be trusted.

It takes huge scores in float64, keeps a NaN value from the rows that do not see it, and carries the
weights in two 16-bit halves, for outputs that nearly cancel.
"""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head, load_keys, load_queries, load_values, rows_from, store_lse, store_output
from .masks import Schedule, best_bias, key_is_used, masked_logits, row_has_keys, scheduled_tile
from .numerics import INF, LN_2, LOG2_E, any_of, dot16, is_finite, largest_size, narrow, widen
from .skipping import weigh_summaries

STEP = tl.constexpr(16)
WIDE_LOGIT = tl.constexpr(2.0**14)  # from here up, float32's rounding of a logit shows in its weight
FIRST_NAN_LAYER = tl.constexpr(2)  # its place in the tally


@triton.jit
def widen_scores(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    used: tl.tensor,
    scores: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """`scores` in float64. Huge ones are summed afresh, so that none overflows and no two tie by rounding."""
    are_small = largest_size(scores, None) * tl.abs(sizes.scale) < WIDE_LOGIT
    scores = tl.where(are_small, scores, 0.0).to(tl.float64)
    q_row = buffers.q + at.batch * sizes.q.batch + at.head * sizes.q.head + (at.q_start + rows) * sizes.q.token
    k_row = buffers.k + at.batch * sizes.k.batch + at.kv_head * sizes.k.head + (at.k_start + keys) * sizes.k.token
    for channel in tl.range(tl.where(are_small, 0, C.head_size), num_stages=1):
        q = widen(tl.load(q_row + channel * sizes.q.channel, rows < at.q_len, 0.0)).to(tl.float64)
        k = widen(tl.load(k_row + channel * sizes.k.channel, used, 0.0)).to(tl.float64)
        scores += q[:, None] * k[None, :]
    return scores


@triton.jit
def attend_carefully(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    first_row: tl.tensor,
    schedule: Schedule,
    layer: tl.int32,
    C: tl.constexpr,
) -> None:
    # Few rows at a time, so that this rare path does not set the kernel's register count.
    ROWS: tl.constexpr = 16 * C.warps if 16 * C.warps < C.block_m else C.block_m
    # This adds 0, unknown to the compiler, which would otherwise spill the caller's addresses to reuse them here.
    first_row += tl.minimum(layer, 0)
    for start in range(first_row, first_row + C.block_m, ROWS):
        attend_rows(buffers, sizes, at, rows_from(start, ROWS, C), schedule, layer, C)


@triton.jit
def attend_rows(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, schedule: Schedule, layer: tl.int32, C: tl.constexpr
) -> None:
    ROWS: tl.constexpr = rows.shape[0]
    # Weights are normalised as they come, so the sum is a mean and cannot overflow. They sum to this:
    WEIGHT_SUM: tl.constexpr = 2.0**14 if C.dtype == "fp16" else 0.5
    LARGEST: tl.constexpr = 65504.0 if C.dtype == "fp16" else 3.3895313892515355e38
    q = load_queries(buffers, sizes, at, rows, C)
    gain = tl.full([ROWS], LOG2_E, tl.float64) * sizes.scale
    mean = tl.zeros([ROWS, C.block_v], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], -INF, tl.float64)
    STEPS: tl.constexpr = C.block_n // STEP
    for index in tl.range((schedule.full + schedule.partial) * STEPS, num_stages=1):
        if index // STEPS < schedule.full:
            tile = scheduled_tile(schedule, index // STEPS, False, C)
        else:
            tile = scheduled_tile(schedule, -schedule.full + index // STEPS, True, C)
        keys = tile * C.block_n + index * STEP % C.block_n + tl.arange(0, STEP)
        used = key_is_used(buffers, sizes, at, keys, C)
        scores = dot16(q, tl.trans(load_keys(buffers, sizes, at, 0, keys, used, C)))
        scores = widen_scores(buffers, sizes, at, rows, keys, used, scores, C)
        logits, visible = masked_logits(buffers, sizes, at, rows[:, None], keys[None, :], scores, gain[:, None], C)
        logits = weigh_summaries(buffers, sizes, at, rows[:, None], keys[None, :], logits, C)

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        unit = tl.where(new_peak == -INF, 0.0, new_peak)
        weights = tl.exp2((logits - unit[:, None]).to(tl.float32))
        earlier = total * tl.exp2((peak - unit).to(tl.float32))
        peak = new_peak
        total = earlier + tl.sum(weights, 1)
        share = tl.where(total == 0, 0.0, 1 / total)
        weights *= (share * WEIGHT_SUM)[:, None]

        v = widen(load_values(buffers, sizes, at, 0, keys, used, C))
        finite = is_finite(v)
        v = narrow(tl.where(finite, v, 0.0), q.dtype)
        high = narrow(weights, q.dtype)
        mean = dot16(high, v, mean * (earlier * share)[:, None])
        mean = dot16(narrow(weights - widen(high), q.dtype), v, mean)
        # Overflows to Inf exactly where a row sees a value that is not finite.
        sees = narrow(tl.where(tl.broadcast_to(visible, (ROWS, STEP)), 2.0**100, 0.0), tl.bfloat16)
        mean = dot16(sees, narrow(tl.where(finite, 0.0, 2.0**100), tl.bfloat16), mean)

    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    spoilt = has_keys[:, None] & ~(is_finite(mean) & (total > 0)[:, None])
    out = tl.where(has_keys[:, None], tl.minimum(tl.maximum(mean / WEIGHT_SUM, -LARGEST), LARGEST), 0.0)
    out = narrow(tl.where(spoilt, float("nan"), out), q.dtype)
    store_output(buffers, sizes, at, rows, tl.arange(0, C.block_v), out, C)
    if C.with_lse:
        lse = (peak.to(tl.float32) + tl.log2(total)) * LN_2
        if C.additive:
            lse += best_bias(buffers, sizes, at, rows, C)
        store_lse(buffers, sizes, at, rows, tl.where(has_keys, lse, -INF), C)
    # Finite inputs give a finite result here, so any other came in with them.
    if any_of(tl.max(spoilt.to(tl.int32), 1)):
        number = layer.to(tl.int64)
        tl.atomic_cas(buffers.tally + FIRST_NAN_LAYER, number * 0, number)
