"""The first half of the backward pass: dQ, and each row's softmax terms for the second half.

The softmax is summed afresh in 16 bits, so the gradients do not depend on how the forward pass was computed. Its output
gives only a first guess at `delta`, the weighted mean of a row's dP, and the loop measures what that guess is off by.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Gradients, Sizes
from .backward_terms import gradient_scale, load_d_lse, load_d_out, row_stats
from .exact import Sums, empty_sums, scheduled_key, weigh_tile
from .heads import Head, load_keys, load_queries, load_rows, locate_rows, rows_from, token_pointers, within
from .masks import Schedule, key_is_used, row_has_keys, schedule_tiles, scheduled_tile, score_gain, used_span
from .numerics import INF, LOG2_E, any_of, dot16, is_finite, narrow, widen
from .softmax import FP16_CEILING
from .statistics import spread_over

SAMPLED_KEYS = tl.constexpr(16)
# The first guess at a row's unit lies this far above its logit for the keys' centre, and holds within a range.
HEADROOM = tl.constexpr(40.0)
UNIT_RANGE = tl.constexpr(2.0**60)


class Rows(NamedTuple):
    """What stays the same throughout a pass over the keys."""

    numbers: tl.tensor
    q: tl.tensor
    d_out: tl.tensor
    scale: tl.tensor  # see `gradient_scale`
    delta: tl.tensor
    unit: tl.tensor  # of the weights, to begin with


class Extras(NamedTuple):
    """Sums from which a row can tell how far off `delta` was, and what that cost."""

    excess: tl.tensor  # dS as the product receives it, rounding included, in each column
    heaviest: tl.tensor  # the largest weight of one step's keys


@triton.jit
def add_to_dq(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: Rows,
    first: tl.tensor,
    sums: Sums,
    extras: Extras,
    PARTIAL: tl.constexpr,
    C: tl.constexpr,
) -> tuple[Sums, Extras]:
    """bfloat16 has the range to keep one unit throughout, which spares the loop a maximum and all rescaling."""
    PV: tl.constexpr = "bf16" if C.dtype == "bf16" else "exact"
    k, v, weighed = weigh_tile(buffers, sizes, at, rows.numbers, first, rows.q, sums, PARTIAL, PV, C)
    weights, peak, unit, carry = weighed
    dq, total, excess, heaviest = sums.weighted, sums.total, extras.excess, extras.heaviest
    if C.dtype != "bf16":
        dq, total, excess, heaviest = dq * carry[:, None], total * carry, excess * carry[:, None], heaviest * carry
    d_weights = dot16(rows.d_out, tl.trans(v)) * rows.scale
    d_scores = weights * (d_weights - (rows.delta * rows.scale)[:, None])
    for _ in tl.static_range(C.score_parts):
        part = narrow(d_scores, k.dtype)
        dq = dot16(part, k, dq)
        excess = dot16(part, narrow(tl.full([k.shape[0], 16], 1.0, tl.float32), k.dtype), excess)
        d_scores -= widen(part)
    weight = tl.sum(weights, 1)
    return Sums(dq, total + weight, peak, unit), Extras(excess, tl.maximum(heaviest, weight))


@triton.jit
def find_peaks(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, q: tl.tensor, schedule: Schedule, C: tl.constexpr
) -> tl.tensor:
    """Each row's largest logit."""
    sums = empty_sums(C.block_m, 16)
    full = schedule.full * C.tile_parts
    for step in tl.range(full + schedule.partial * C.tile_parts, num_stages=1):
        if full > step:
            first = scheduled_key(schedule, step, False, C)
        else:
            first = scheduled_key(schedule, -full + step, True, C)
        peak = weigh_tile(buffers, sizes, at, rows, first, q, sums, True, "exact", C)[2][1]
        sums = Sums(sums.weighted, sums.total, peak, sums.unit)
    return sums.peak


@triton.jit
def centre_of_keys(
    buffers: Buffers, sizes: Sizes, at: Head, schedule: Schedule, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean of a few used keys, and their mean squared distance from it: infinite if they are all the same."""
    if C.selected:
        keys = tl.arange(0, SAMPLED_KEYS) * (C.block_n // SAMPLED_KEYS)
        if schedule.partial > 0:
            keys += scheduled_tile(schedule, spread_over(schedule.partial, SAMPLED_KEYS), True, C) * C.block_n
    else:
        first, span = used_span(buffers, sizes, at, C)
        keys = first + spread_over(span, SAMPLED_KEYS)
    used = key_is_used(buffers, sizes, at, keys, C) & (schedule.full + schedule.partial > 0)
    k = widen(load_keys(buffers, sizes, at, 0, keys, used, C))
    count = tl.sum(used.to(tl.float32), 0)
    centre = tl.sum(k, 0) / tl.maximum(count, 1.0)
    apart = tl.where(used[:, None], k - centre[None, :], 0.0)
    distances = tl.sum(apart * apart, 1)
    # An attention sink lies far out and takes most of the weight, so the farthest key counts for more than its share.
    spread = tl.maximum(tl.sum(distances, 0) / tl.maximum(count, 1.0), tl.max(distances, 0) * 0.2)
    return centre, tl.where(spread > 1e-10 * tl.sum(centre * centre, 0), spread, INF)


@triton.jit
def store_dq(
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    at: Head,
    rows: tl.tensor,
    schedule: Schedule,
    dq: tl.tensor,
    miss: tl.tensor,
    heaviest: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Store dQ for a `delta` that was off by `miss`. Returns a margin that is 0 or more if that was close enough."""
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    # The miss has added that much of the row's weighted mean key, for which the keys' centre stands in.
    centre, spread = centre_of_keys(buffers, sizes, at, schedule, C)
    dq = tl.where(has_keys[:, None], dq - miss[:, None] * centre[None, :], 0.0)
    # A sharp row's mean key is one of the outermost.
    missed = tl.sum(tl.where(has_keys, miss * miss * (heaviest * 4 + 0.75), 0.0), 0)
    allowed = tl.sum(dq * dq) * (sizes.error_limit * sizes.error_limit)
    dq *= score_gain(buffers, sizes, at, rows, tl.full(rows.shape, 1.0, tl.float32) * sizes.scale, C)[:, None]
    channels = tl.arange(0, C.block_d)
    pointers = token_pointers(grads.dq, grads.dq_strides, at.batch, at.head, at.q_start, rows, channels, C)
    tl.store(pointers, narrow(dq, grads.dq.dtype.element_ty), within(rows < at.q_rows, channels, C.head_size))
    return allowed - tl.where(missed == 0, 0.0, missed * spread)


@triton.jit
def pass_over_keys(
    buffers: Buffers, sizes: Sizes, grads: Gradients, at: Head, rows: Rows, schedule: Schedule, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store dQ and the softmax terms. Returns the true `delta`, and whether the given one and the unit were close."""
    sums = empty_sums(C.block_m, C.block_d)
    sums = Sums(sums.weighted, sums.total, sums.peak, rows.unit)
    extras = Extras(tl.zeros([C.block_m, 16], tl.float32), sums.total)
    if not C.selected:
        for step in range(schedule.full * C.tile_parts):
            first = scheduled_key(schedule, step, False, C)
            sums, extras = add_to_dq(buffers, sizes, at, rows, first, sums, extras, False, C)
    for step in tl.range(schedule.partial * C.tile_parts, num_stages=C.partial_stages):
        first = scheduled_key(schedule, step, True, C)
        sums, extras = add_to_dq(buffers, sizes, at, rows, first, sums, extras, True, C)

    has_keys = row_has_keys(buffers, sizes, at, rows.numbers, C)
    share = 1 / sums.total / rows.scale
    miss = tl.where(
        has_keys, tl.max(extras.excess, 1) * share - load_d_lse(sizes, grads, at, rows.numbers, has_keys, C), 0.0
    )
    delta = rows.delta + miss
    unit_pointers, delta_pointers, exists = row_stats(buffers, sizes, at, rows.numbers, C)
    tl.store(unit_pointers, tl.where(has_keys, sums.unit + tl.log2(sums.total) - FP16_CEILING, INF), exists)
    tl.store(delta_pointers, tl.where(has_keys, delta, 0.0), exists)

    dq, heaviest = sums.weighted * share[:, None], extras.heaviest / sums.total
    is_close = store_dq(buffers, sizes, grads, at, rows.numbers, schedule, dq, miss, heaviest, C) >= 0
    return delta, is_close, ~any_of(has_keys & ~((sums.total > 1 / UNIT_RANGE) & (sums.total < UNIT_RANGE)))


@triton.jit
def guess_delta(
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    at: Head,
    rows: tl.tensor,
    has_keys: tl.tensor,
    d_out: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    out = load_rows(buffers.out, grads.out_strides, at, rows, tl.arange(0, C.block_v), has_keys, C.value_size, C)
    return tl.sum(widen(d_out) * widen(out), 1) - load_d_lse(sizes, grads, at, rows, has_keys, C)


@triton.jit
def store_query_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, block: tl.tensor, C: tl.constexpr) -> None:
    at, first_row = locate_rows(buffers, sizes, block, C.block_m, C)
    rows = rows_from(first_row, C.block_m, C)
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    q = load_queries(buffers, sizes, at, rows, C)
    d_out = load_d_out(grads, at, rows, has_keys, C)
    delta = guess_delta(buffers, sizes, grads, at, rows, has_keys, d_out, C)
    if C.one_sweep:  # which has measured it
        measured = tl.load(row_stats(buffers, sizes, at, rows, C)[1])
        delta = tl.where(is_finite(measured), measured, delta)
    scale = gradient_scale(buffers, sizes, at, C)
    schedule = schedule_tiles(buffers, sizes, at, first_row, C.block_m, C)
    unit = empty_sums(C.block_m, 16).unit
    if C.dtype == "bf16":
        centre = centre_of_keys(buffers, sizes, at, schedule, C)[0]
        unit = tl.sum(widen(q) * centre[None, :], 1) * (sizes.scale * LOG2_E) + HEADROOM
    passes_left = 3
    while passes_left > 0:
        given = Rows(rows, q, d_out, scale, delta, unit)
        true_delta, is_close, in_range = pass_over_keys(buffers, sizes, grads, at, given, schedule, C)
        if C.dtype == "bf16" and (passes_left == 3) & ~in_range:
            unit = find_peaks(buffers, sizes, at, rows, q, schedule, C)
            passes_left = 2
        else:
            delta = true_delta
            passes_left = tl.where(is_close, 0, tl.minimum(passes_left, 2) - 1)


@triton.jit
def query_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    store_query_gradients(buffers, sizes, grads, tl.program_id(0), C)
