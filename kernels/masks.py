"""Which keys a query sees, and which key tiles a block of queries has to visit.

Functions that take `rows` and `keys` take them broadcastable against each other, and work in Triton and Gluon alike.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .heads import Head, clamp, head_number
from .numerics import INF, LOG2_E, widen

HIDING_GAP = tl.constexpr(constants.HIDING_GAP)
ABSORBING_BIAS = tl.constexpr(constants.ABSORBING_BIAS)
LIST_HEADER = tl.constexpr(constants.LIST_HEADER)
RUN = tl.constexpr(constants.RUN)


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
def selection(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor) -> tl.tensor:
    """Where a query's count of selected blocks lies, followed by the blocks."""
    return buffers.mask + at.batch * sizes.mask.batch + at.kv_head * sizes.mask.head + rows * sizes.mask.token


@triton.jit
def count_pieces(sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    return sizes.summaries * (RUN // C.piece)


@triton.jit
def sparse_block(sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (
        head_number(sizes, at) * tl.cdiv(sizes.queries, C.plan_rows)
        + tl.minimum(rows, sizes.queries - 1) // C.plan_rows
    )


@triton.jit
def piece_list(buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Its header has the number of pieces, then the number of keys that they were chosen from."""
    return buffers.piece_lists + sparse_block(sizes, at, first_row, C) * (LIST_HEADER + count_pieces(sizes, C))


@triton.jit
def key_used_flags(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> tl.tensor:
    """There is a flag for every `C.grain` keys."""
    kv_heads = tl.cdiv(sizes.plan_heads, sizes.group)
    plane = tl.minimum(at.batch, sizes.plan_batch - 1) * kv_heads + tl.minimum(at.kv_head, kv_heads - 1)
    return buffers.key_used + plane.to(tl.int64) * tl.cdiv(sizes.keys, C.grain)


@triton.jit
def key_is_used(buffers: Buffers, sizes: Sizes, at: Head, keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether any query sees each key. Other keys are never loaded, so they can hold anything."""
    used = keys < at.k_len
    if C.mask != "":
        used = tl.load(key_used_flags(buffers, sizes, at, C) + keys // C.grain, used, 0) != 0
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
        best = tl.load(buffers.best_bias + plan_number(sizes, at) * sizes.queries + rows, rows < at.q_len, 0.0)
    else:
        best = tl.load(buffers.best_bias + plan_number(sizes, at) + rows * 0)
    return best


@triton.jit
def row_has_keys(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    has_keys = (rows < at.q_len) & (at.k_len > 0)
    if C.selected:
        has_keys = tl.load(selection(buffers, sizes, at, rows), has_keys, 0) > 0
    elif C.mask != "":
        has_keys = has_keys & (best_bias(buffers, sizes, at, rows, C) != -INF)
    elif C.banded:
        has_keys = has_keys & (rows - sizes.left < at.k_len)
    return has_keys


@triton.jit
def read_mask(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    C: tl.constexpr,
    ENTRIES: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """What the lengths, the band and the mask's False or -inf leave visible, and the mask's bias as given."""
    visible = keys < at.k_len
    bias = 0.0
    if C.banded:
        visible = visible & (keys <= rows + sizes.right) & (keys >= rows - sizes.left)
    if C.mask != "" and ENTRIES:
        pointers = buffers.mask + at.batch * sizes.mask.batch + at.head * sizes.mask.head
        columns = keys // C.block_keys
        pointers += columns * sizes.mask.channel if C.mask_strided else columns
        inside = keys < sizes.mask_keys
        if C.mask_has_rows:
            pointers += rows // C.block_rows * sizes.mask.token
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
    visible, bias = read_mask(buffers, sizes, at, rows, keys, C, not C.tiles_fit_blocks)
    if C.additive:
        best = best_bias(buffers, sizes, at, rows, C)
        visible = hide_far_below(visible, bias, best)
        logits = scores * score_gain(buffers, sizes, at, rows, gain, C) + (bias - best) * LOG2_E
    else:
        logits = scores * gain
    return tl.where(visible, logits, -INF), visible


@triton.jit
def listed_schedule(listed: tl.tensor, wanted: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr) -> Schedule:
    full = tl.load(listed, wanted, 0)
    return Schedule(full, tl.load(listed + 1, wanted, 0), full, full, listed + LIST_HEADER, tl.cdiv(tokens, TILE) - 1)


@triton.jit
def banded_schedule(
    low: tl.tensor,
    high: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    full_length: tl.tensor,
    TILE: tl.constexpr,
    C: tl.constexpr,
) -> Schedule:
    """The tiles of `length` tokens that positions `low` to `high` reach. Those past `full_length` are partial."""
    first = length * 0
    first_full = first
    end = tl.cdiv(length, TILE)
    end_full = full_length // TILE
    if C.banded:
        end = clamp((high + after) // TILE + 1, 0, end)
        first = clamp((low - before) // TILE, 0, end)
        first_full = clamp(tl.cdiv(high - before, TILE), first, end)
        end_full = clamp(tl.minimum((low + after + 1) // TILE, end_full), first_full, end)
    full = end_full - first_full
    return Schedule(full, end - first - full, first, first_full, first, first)


@triton.jit
def sparse_schedule(listed: tl.tensor, sizes: Sizes, k_len: tl.tensor, C: tl.constexpr) -> Schedule:
    """The listed pieces are full. The summaries are partial, as are the keys after `last_entry` more tiles."""
    choosable = tl.load(listed + 1, k_len > 0, 0)
    summary_tiles = tl.cdiv(choosable // RUN, C.block_n)
    passed = (sizes.summaries + choosable) // C.block_n
    partial = summary_tiles + tl.maximum(tl.cdiv(k_len, C.block_n) - passed, 0)
    full = tl.load(listed, k_len > 0, 0) // C.pieces
    return Schedule(full, partial, full, summary_tiles, listed + LIST_HEADER, passed - summary_tiles)


@triton.jit
def schedule_tiles(
    buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, row_count: tl.tensor, C: tl.constexpr
) -> Schedule:
    k_len = tl.where(first_row < at.q_len, at.k_len, 0)
    if C.selected:
        listed = selection(buffers, sizes, at, first_row)
        schedule = Schedule(k_len * 0, tl.load(listed) * (C.block_keys // C.block_n), k_len, k_len, listed + 1, k_len)
    elif C.piece > 0:
        schedule = sparse_schedule(piece_list(buffers, sizes, at, first_row, C), sizes, k_len, C)
    elif C.mask != "":
        schedule = listed_schedule(tile_list(buffers, sizes, at, first_row, C), k_len > 0, sizes.keys, C.block_n)
    else:
        last_row = tl.minimum(first_row + row_count, at.q_len) - 1
        schedule = banded_schedule(first_row, last_row, sizes.left, sizes.right, k_len, k_len, C.block_n, C)
    return schedule


@triton.jit
def schedule_entry(schedule: Schedule, index: tl.tensor, PARTIAL: tl.constexpr, LISTED: tl.constexpr) -> tl.tensor:
    if LISTED:
        tile = tl.load(schedule.listed + (schedule.last_entry - index if PARTIAL else index))
    elif PARTIAL:
        tile = schedule.first + index
        tile += tl.where(tile < schedule.first_full, 0, schedule.full)
    else:
        tile = schedule.first_full + index
    return tile


@triton.jit
def scheduled_tile(schedule: Schedule, index: tl.tensor, PARTIAL: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The `index`-th full or partial tile."""
    if C.selected:
        TILES: tl.constexpr = C.block_keys // C.block_n
        tile = tl.load(schedule.listed + index // TILES) * TILES + index % TILES
    elif C.piece > 0 and PARTIAL:
        tile = index + tl.where(index < schedule.first_full, 0, schedule.last_entry)
    else:
        tile = schedule_entry(schedule, index, PARTIAL, C.mask != "" or C.piece > 0)
    return tile


@triton.jit
def scheduled_piece(schedule: Schedule, index: tl.tensor, part: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A part of the `index`-th tile, counting the full ones first. Unless the call is sparse, it is the tile."""
    if index < schedule.full:
        piece = scheduled_tile(schedule, index * C.pieces + part, False, C)
    else:
        piece = scheduled_tile(schedule, index - schedule.full, True, C) * C.pieces + part
    return piece
