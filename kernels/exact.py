"""The 16-bit forward loop."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .careful import WIDE_LOGIT, attend_carefully
from .heads import Head, clamp, load_keys, load_queries, load_values, locate_rows, rows_from, store_lse, store_output
from .masks import Schedule, best_bias, key_is_used, masked_logits, row_has_keys, schedule_tiles, scheduled_tile
from .numerics import INF, LN_2, LOG2_E, dot16, narrow, widen
from .skipping import weigh_summaries
from .softmax import FP16_CEILING, LOWEST, weigh_scores

# An output this far below the level that random values would leave has cancelled, and rounded weights would show.
CANCELLED_ENERGY = tl.constexpr(0.25)
SAMPLED_VALUES = tl.constexpr(16)


class Sums(NamedTuple):
    """Each row's weighted values and weights so far, in units of `2**unit`."""

    weighted: tl.tensor
    total: tl.tensor
    peak: tl.tensor
    unit: tl.tensor


@triton.jit
def empty_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Sums:
    lowest = tl.full([ROWS], LOWEST, tl.float32)
    return Sums(tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32), lowest, lowest)


@triton.jit
def weigh_tile(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    first: tl.tensor,
    q: tl.tensor,
    sums: Sums,
    PARTIAL: tl.constexpr,
    PV: tl.constexpr,
    C: tl.constexpr,
    listed: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]]:
    """The keys and values from `first` on, and what `weigh_scores` makes of them. See also `is_listed`."""
    steps = tl.arange(0, C.block_n // C.tile_parts)
    keys = first + steps
    used = key_is_used(buffers, sizes, at, keys, C) if PARTIAL else tl.full(steps.shape, True, tl.int1)
    k = load_keys(buffers, sizes, at, first, steps, used, C)
    v = load_values(buffers, sizes, at, first, steps, used, C)
    scores = dot16(q, tl.trans(k))
    gain = tl.full(rows.shape, LOG2_E, tl.float32) * tl.abs(sizes.scale)
    if C.negative_scale:
        scores = -scores
    if PARTIAL:
        scores, _ = masked_logits(buffers, sizes, at, rows[:, None], keys[None, :], scores, gain[:, None], C)
        if listed is None:
            scores = weigh_summaries(buffers, sizes, at, rows[:, None], keys[None, :], scores, C)
        else:
            scores = tl.where(listed, scores, -INF)
        gain = tl.full(rows.shape, 1.0, tl.float32)
    return k, v, weigh_scores(scores, 0, gain, sums.peak, sums.unit, PV)


@triton.jit
def visit_tile(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    first: tl.tensor,
    q: tl.tensor,
    sums: Sums,
    PARTIAL: tl.constexpr,
    C: tl.constexpr,
    listed: tl.tensor = None,
) -> Sums:
    _, v, weighed = weigh_tile(buffers, sizes, at, rows, first, q, sums, PARTIAL, "exact", C, listed)
    weights, peak, unit, carry = weighed
    values = dot16(narrow(weights, v.dtype), v, sums.weighted * carry[:, None])
    return Sums(values, sums.total * carry + tl.sum(weights, 1), peak, unit)


@triton.jit
def scheduled_key(schedule: Schedule, step: tl.tensor, PARTIAL: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The first key of the `step`-th part of the full or partial tiles."""
    tile = scheduled_tile(schedule, step // C.tile_parts, PARTIAL, C)
    return tile * C.block_n + step % C.tile_parts * (C.block_n // C.tile_parts)


@triton.jit
def value_level(
    buffers: Buffers, sizes: Sizes, at: Head, first: tl.tensor, key_count: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The energy left by averaging `key_count` random values of the size of those from key `first` on."""
    steps = tl.arange(0, SAMPLED_VALUES)
    used = key_is_used(buffers, sizes, at, first + steps, C)
    v = widen(load_values(buffers, sizes, at, first, steps, used, C))
    return tl.sum(v * v) / clamp(at.k_len - first, 1, SAMPLED_VALUES) / tl.maximum(key_count, 1)


@triton.jit
def count_visited_keys(at: Head, schedule: Schedule, C: tl.constexpr) -> tl.tensor:
    return at.k_len if C.piece > 0 else tl.minimum((schedule.full + schedule.partial) * C.block_n, at.k_len)


@triton.jit
def first_visited_key(schedule: Schedule, C: tl.constexpr) -> tl.tensor:
    key = 0
    if not C.single_tile:
        if schedule.full > 0:
            key = scheduled_key(schedule, 0, False, C)
        elif schedule.partial > 0:
            key = scheduled_key(schedule, 0, True, C)
    return key


@triton.jit
def finish_rows(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, sums: Sums, level: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Store the log-sum-exp. Returns the output, and margins that sum to 0 or more if it can be trusted."""
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    out = sums.weighted * tl.where(has_keys, 1 / sums.total, 0.0)[:, None]
    if C.with_lse:
        lse = (sums.unit + tl.log2(sums.total)) * LN_2
        if C.additive:
            lse += best_bias(buffers, sizes, at, rows, C)
        store_lse(buffers, sizes, at, rows, tl.where(has_keys, lse, -INF), C)

    # Overflow, NaN and cancellation all show here, and are rare, so the loops never have to look for them.
    energy = tl.sum(out * out, 1)
    ceiling: tl.constexpr = 65504.0**2 if C.dtype == "fp16" else 1e38
    sound = (energy <= ceiling) & (sums.total >= 2.0**FP16_CEILING / 2) & (tl.abs(sums.peak) < WIDE_LOGIT)
    if C.hopper:  # whose weights may outgrow their unit
        sound &= sums.total < 2.0**120
    spread = 1 - 2.0**FP16_CEILING / sums.total
    margins = tl.where(sound, energy - spread * spread * level * CANCELLED_ENERGY, -INF)
    return narrow(out, buffers.out.dtype.element_ty), tl.where(has_keys, margins, -energy)


@triton.jit
def store_rows(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, sums: Sums, level: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    out, margins = finish_rows(buffers, sizes, at, rows, sums, level, C)
    store_output(buffers, sizes, at, rows, tl.arange(0, C.block_v), out, C)
    return margins


@triton.jit
def attend_exactly(
    buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, layer: tl.int32, C: tl.constexpr
) -> None:
    """Compute and store one block of rows."""
    rows = rows_from(first_row, C.block_m, C)
    q = load_queries(buffers, sizes, at, rows, C)
    sums = empty_sums(C.block_m, C.block_v)
    schedule = schedule_tiles(buffers, sizes, at, first_row, C.block_m, C)
    if C.single_tile:
        sums = visit_tile(buffers, sizes, at, rows, 0, q, sums, True, C)
    else:
        for step in range(schedule.full * C.tile_parts):
            sums = visit_tile(buffers, sizes, at, rows, scheduled_key(schedule, step, False, C), q, sums, False, C)
        for step in tl.range(schedule.partial * C.tile_parts, num_stages=C.partial_stages):
            sums = visit_tile(buffers, sizes, at, rows, scheduled_key(schedule, step, True, C), q, sums, True, C)

    level = value_level(buffers, sizes, at, first_visited_key(schedule, C), count_visited_keys(at, schedule, C), C)
    if not tl.sum(store_rows(buffers, sizes, at, rows, sums, level, C), 0) >= 0:
        tl.debug_barrier()  # other threads are about to store to the same rows
        attend_carefully(buffers, sizes, at, first_row, schedule, layer, C)


@triton.jit
def exact_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0), C.block_m, C)
    attend_exactly(buffers, sizes, at, first_row, layer, C)
