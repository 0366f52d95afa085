"""Which keys a query sees, and which key tiles a block of queries has to visit.

Functions that take `rows` and `keys` take them broadcastable against each other, and work in Triton and Gluon alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .heads import Head, clamp
from .numerics import INF, LOG2_E, widen

HIDING_GAP = tl.constexpr(constants.HIDING_GAP)
ABSORBING_BIAS = tl.constexpr(constants.ABSORBING_BIAS)
LIST_HEADER = tl.constexpr(constants.LIST_HEADER)


class Schedule(NamedTuple):
    """The tiles to visit: full ones, which every row sees whole and unbiased, and partial ones, which need the mask."""

    full: tl.tensor
    partial: tl.tensor
    first: tl.tensor  # without a mask, the tiles are a range with the full ones in its middle
    first_full: tl.tensor
    listed: tl.tensor  # with one, full tiles are listed from the front and partial ones from the back
    last_entry: tl.tensor


@triton.jit
def plan_number(sizes: Sizes, at: Head) -> tl.tensor:
    """Which of the mask's surveyed planes serves this head."""
    batch = tl.minimum(at.batch, sizes.plan_batch - 1)
    return (batch * sizes.plan_heads + tl.minimum(at.head, sizes.plan_heads - 1)).to(tl.int64)


@triton.jit
def tile_list(buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    number = plan_number(sizes, at)
    if C.plan_per_row:
        number = number * tl.cdiv(sizes.queries, C.plan_rows) + first_row // C.plan_rows
    return buffers.tile_lists + number * (LIST_HEADER + tl.cdiv(sizes.keys, C.block_n))


@triton.jit
def key_used_flags(buffers: Buffers, sizes: Sizes, at: Head) -> tl.tensor:
    kv_heads = tl.cdiv(sizes.plan_heads, sizes.group)
    plane = tl.minimum(at.batch, sizes.plan_batch - 1) * kv_heads + tl.minimum(at.kv_head, kv_heads - 1)
    return buffers.key_used + plane.to(tl.int64) * sizes.keys


@triton.jit
def key_is_used(buffers: Buffers, sizes: Sizes, at: Head, keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether any query sees each key. Other keys are never loaded, so they can hold anything."""
    used = keys < at.k_len
    if C.mask != "":
        used = tl.load(key_used_flags(buffers, sizes, at) + keys, used, 0) != 0
    return used


@triton.jit
def used_span(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A first key and a count of keys that take in all that the head's queries see."""
    first = at.k_len * 0
    count = at.k_len
    if C.mask != "" and not C.plan_per_row:
        first = tl.load(tile_list(buffers, sizes, at, 0, C) + 2)
        count = tl.load(tile_list(buffers, sizes, at, 0, C) + 3) + 1 - first
    return first, count


@triton.jit
def best_bias(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The largest bias that the mask gives each row; -inf for a row that it leaves no key."""
    if C.plan_per_row:
        best = tl.load(buffers.best_bias + plan_number(sizes, at) * sizes.queries + rows, rows < at.q_len, -INF)
    else:
        best = tl.load(buffers.best_bias + plan_number(sizes, at) + rows * 0)
    return best


@triton.jit
def row_has_keys(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    has_keys = (rows < at.q_len) & (at.k_len > 0)
    if C.mask != "":
        has_keys = has_keys & (best_bias(buffers, sizes, at, rows, C) != -INF)
    elif C.banded:
        has_keys = has_keys & (rows - sizes.left < at.k_len)
    return has_keys


@triton.jit
def read_mask(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, keys: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the lengths, the band and the mask's False or -inf leave visible, and the mask's bias as given."""
    visible = keys < at.k_len
    bias = 0.0
    if C.banded:
        visible = visible & (keys <= rows + sizes.right) & (keys >= rows - sizes.left)
    if C.mask != "":
        pointers = buffers.mask + at.batch * sizes.mask.batch + at.head * sizes.mask.head
        pointers += keys * sizes.mask.channel if C.mask_strided else keys
        inside = keys < sizes.mask_keys
        if C.mask_has_rows:
            pointers += rows * sizes.mask.token
            inside = inside & (rows < at.q_len)
        entries = tl.load(pointers, inside, 0)
        if C.additive:
            bias = widen(entries)
            visible = visible & (bias != -INF)
        else:
            visible = visible & (entries != 0)
    return visible, bias


@triton.jit
def hide_far_below(visible: tl.tensor, bias: tl.tensor, best: tl.tensor) -> tl.tensor:
    # Written so that a NaN bias stays visible, and reaches the output.
    return visible & ~(best - bias >= HIDING_GAP)


@triton.jit
def score_gain(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, gain: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`gain`, or 0 in a row whose bias absorbs its scores."""
    if C.additive:
        gain = tl.where(best_bias(buffers, sizes, at, rows, C) <= ABSORBING_BIAS, 0.0, gain)
    return gain


@triton.jit
def masked_logits(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    gain: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`scores * gain` plus the bias, in log2 units and -inf where hidden; and where it is visible.

    The bias is taken relative to the row's best, so that a large one costs the scores no precision.
    """
    visible, bias = read_mask(buffers, sizes, at, rows, keys, C)
    if C.additive:
        best = best_bias(buffers, sizes, at, rows, C)
        visible = hide_far_below(visible, bias, best)
        logits = scores * score_gain(buffers, sizes, at, rows, gain, C) + (bias - best) * LOG2_E
    else:
        logits = scores * gain
    return tl.where(visible, logits, -INF), visible


@triton.jit
def schedule_tiles(
    buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, row_count: tl.tensor, C: tl.constexpr
) -> Schedule:
    k_len = tl.where(first_row < at.q_len, at.k_len, 0)
    first = k_len * 0
    first_full = first
    listed = buffers.tile_lists
    if C.mask != "":
        listed = tile_list(buffers, sizes, at, first_row, C)
        full = tl.load(listed, k_len > 0, 0)
        partial = tl.load(listed + 1, k_len > 0, 0)
    else:
        end = tl.cdiv(k_len, C.block_n)
        end_full = k_len // C.block_n
        if C.banded:
            last_row = tl.minimum(first_row + row_count, at.q_len) - 1
            end = clamp((last_row + sizes.right) // C.block_n + 1, 0, end)
            first = clamp((first_row - sizes.left) // C.block_n, 0, end)
            first_full = clamp(tl.cdiv(last_row - sizes.left, C.block_n), first, end)
            end_full = clamp(tl.minimum((first_row + sizes.right + 1) // C.block_n, end_full), first_full, end)
        full = end_full - first_full
        partial = end - first - full
    return Schedule(full, partial, first, first_full, listed + LIST_HEADER, tl.cdiv(sizes.keys, C.block_n) - 1)


@triton.jit
def scheduled_tile(schedule: Schedule, index: tl.tensor, PARTIAL: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The `index`-th full or partial tile."""
    if C.mask != "":
        tile = tl.load(schedule.listed + (schedule.last_entry - index if PARTIAL else index))
    elif PARTIAL:
        tile = schedule.first + index
        tile += tl.where(tile < schedule.first_full, 0, schedule.full)
    else:
        tile = schedule.first_full + index
    return tile
