"""The 8-bit forward kernel for RTX cards, in Gluon: four warps, of 32 rows each.

With 32 rows, a warp reads half as much shared memory for each as with 16. Two or more programs share a processor and
fall out of step, so that one's softmax runs under another's products.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from .arguments import Buffers, Sizes
from .heads import Head, load_rows, locate_rows, store_output
from .masks import Schedule, masked_logits, schedule_tiles, scheduled_piece
from .numerics import ROUNDER
from .quantise import (
    ROTATION,
    SINK_TILE,
    balance_queries,
    quantise_queries,
    query_rotation,
    stack_blocks,
    stats_pointer,
    unstack_blocks,
)
from .rtx_products import add_values, multiply_keys, pack_weights
from .rtx_rows import BY_COLUMN, BY_ROW, OWN, PRODUCT, ROWS, reduce_rows, spread
from .rtx_tiles import copy_layout, make_stages, stage_at, start_copy, tile_layout
from .skipping import weigh_summaries
from .softmax import SINK_ROOM, advance_unit, in_operand_order
from .sums8 import Sums8, average_values, close_rows, count_tile, empty_sums8, with_values


class Block(NamedTuple):
    """What stays the same throughout a pass over the keys."""

    at: Head
    first_row: gl.tensor
    schedule: Schedule
    has_sink: gl.tensor
    put_off: gl.tensor  # 1 if the first full tile is visited last, as a partial one: only those allow for a sink
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    gain: gl.tensor
    own_gain: gl.tensor


class Tile(NamedTuple):
    """Looked up one step ahead, so that the products never wait for these loads."""

    number: gl.tensor
    k_step: gl.tensor
    v_step: gl.tensor


class Waiting(NamedTuple):
    """A tile whose values are yet to be added."""

    weights: gl.tensor
    carry: gl.tensor


@gluon.jit
def quantise_rows(
    buffers: Buffers, sizes: Sizes, at: Head, first_row: gl.tensor, C: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, gl.tensor, gl.tensor]:
    """The queries as INT8 in shared memory, their gains, and the logits that centring K removed."""
    stored: gl.constexpr = copy_layout(C.block_d, 16)
    left: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 2)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, stored))
    channels = gl.arange(0, C.block_d, gl.SliceLayout(0, stored))
    q = gl.convert_layout(load_rows(buffers.q, sizes.q, at, rows, channels, rows < at.q_len, C.head_size, C), left)
    q, removed = balance_queries(buffers, sizes, at, q, gl.arange(0, C.block_d, gl.SliceLayout(0, left)))
    turn = query_rotation(
        gl.arange(0, ROTATION, gl.SliceLayout(1, right)), gl.arange(0, ROTATION, gl.SliceLayout(0, right))
    )
    q = gl.convert_layout(stack_blocks(q), left, True)
    q = mma_v2(q, turn.to(q.dtype), gl.zeros(q.shape, gl.float32, PRODUCT))
    codes, gain = quantise_queries(in_operand_order(unstack_blocks(q, ROWS)), sizes.scale)
    codes = gl.allocate_shared_memory(gl.int8, codes.shape, tile_layout(C.block_d, 8), codes)
    return codes, gl.convert_layout(gain, BY_ROW, True), gl.convert_layout(removed, BY_ROW, True)


@gluon.jit
def visited_tile(block: Block, place: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Places past the last tile give the first again, so that copies may run ahead unchecked."""
    index = place + block.put_off
    index = gl.where(index < block.schedule.full + block.schedule.partial, index, 0)
    return scheduled_piece(block.schedule, index, 0, C)


@gluon.jit
def fetch(buffers: Buffers, block: Block, place: gl.tensor, C: gl.constexpr) -> Tile:
    """Look up the tile in that place, and start to copy its values and the next one's keys."""
    number = visited_tile(block, place, C)
    slot = block.at.k_slot + number
    start_copy(block.k, place + 1, buffers.k_tiles, block.at.k_slot + visited_tile(block, place + 1, C))
    start_copy(block.v, place, buffers.v_tiles, slot)
    async_copy.commit_group()
    return Tile(number, gl.load(buffers.tile_scales + 2 * slot), gl.load(buffers.tile_scales + 2 * slot + 1))


@gluon.jit
def weigh_tile(
    buffers: Buffers,
    sizes: Sizes,
    block: Block,
    tile: Tile,
    scores: gl.tensor,
    sums: Sums8,
    PARTIAL: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Sums8, Waiting]:
    """As `weigh_scores`, with each row's unit worked out by the thread that owns it."""
    gain, own_gain = (block.gain * tile.k_step)[:, None], block.own_gain * tile.k_step
    limiting = scores
    if PARTIAL:
        keys = (tile.number * C.block_n + gl.arange(0, C.block_n, BY_COLUMN))[None, :]
        rows = block.first_row if C.piece > 0 else (block.first_row + gl.arange(0, ROWS, BY_ROW))[:, None]
        scores, _ = masked_logits(buffers, sizes, block.at, rows, keys, scores - ROUNDER, gain, C)
        scores = weigh_summaries(buffers, sizes, block.at, rows, keys, scores, C)
        gain, own_gain = gl.full_like(gain, 1.0), gl.full_like(own_gain, 1.0)
        limiting = gl.where((keys == 0) & block.has_sink, scores - SINK_ROOM, scores)
    zero: gl.constexpr = 0 if PARTIAL else ROUNDER
    peak, unit, carry = advance_unit((reduce_rows(limiting, True) - zero) * own_gain, sums.peak, sums.unit, C.pv)
    weights = gl.exp2(scores * gain + spread(-zero * own_gain - unit, C.block_n))
    sums, v_carry = count_tile(sums, reduce_rows(weights, False), peak, unit, carry, tile.k_step, tile.v_step, C)
    return sums, Waiting(pack_weights(weights), v_carry)


@gluon.jit
def add_waiting(block: Block, place: gl.tensor, sums: Sums8, waiting: Waiting) -> Sums8:
    carry = spread(waiting.carry, sums.weighted.shape[1])
    return with_values(sums, add_values(sums.weighted, carry, waiting.weights, stage_at(block.v, place)))


@gluon.jit
def visit(
    buffers: Buffers,
    sizes: Sizes,
    block: Block,
    place: gl.tensor,
    tile: Tile,
    sums: Sums8,
    waiting: Waiting,
    PARTIAL: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Tile, Sums8, Waiting]:
    """The tile before's P.V, then this one's scores and softmax. In the other order, the assembler spills."""
    async_copy.wait_group(1)
    if place > 0:
        sums = add_waiting(block, place - 1, sums, waiting)
    scores = multiply_keys(block.q, stage_at(block.k, place), C.head_size)
    coming = fetch(buffers, block, place + 1, C)
    sums, waiting = weigh_tile(buffers, sizes, block, tile, scores, sums, PARTIAL, C)
    return coming, sums, waiting


@gluon.jit
def visit_all(buffers: Buffers, sizes: Sizes, block: Block, sums: Sums8, C: gl.constexpr) -> Sums8:
    first = gl.to_tensor(0)
    start_copy(block.k, first, buffers.k_tiles, block.at.k_slot + visited_tile(block, first, C))
    async_copy.commit_group()
    tile = fetch(buffers, block, first, C)
    waiting = Waiting(pack_weights(gl.zeros([ROWS, C.block_n], gl.float32, PRODUCT)), sums.total)
    unmasked, end = block.schedule.full - block.put_off, block.schedule.full + block.schedule.partial
    for place in range(unmasked):
        tile, sums, waiting = visit(buffers, sizes, block, place, tile, sums, waiting, False, C)
    for place in range(unmasked, end):
        tile, sums, waiting = visit(buffers, sizes, block, place, tile, sums, waiting, True, C)
    async_copy.wait_group(0)
    return add_waiting(block, end - 1, sums, waiting)


@gluon.jit
def store_rows(buffers: Buffers, sizes: Sizes, block: Block, own: Sums8, removed: gl.tensor, C: gl.constexpr) -> None:
    channels = gl.arange(0, C.block_v, BY_COLUMN)
    sums = Sums8(
        own.weighted,
        gl.convert_layout(own.total, BY_ROW),
        gl.convert_layout(own.noise, BY_ROW),
        own.peak,
        gl.convert_layout(own.unit, BY_ROW),
        own.v_step,
        gl.convert_layout(own.offset, BY_ROW),
        gl.convert_layout(own.v_noise, BY_ROW),
    )
    out, v_risk = average_values(buffers, sizes, block.at, channels, sums, C)
    out = gl.where((channels < C.value_size)[None, :], out, 0.0)  # lets the compiler drop the padding's products
    rows = block.first_row + gl.arange(0, ROWS, BY_ROW)
    out = close_rows(buffers, sizes, block.at, rows, out, v_risk, sums, block.gain, removed, C)
    stored: gl.constexpr = copy_layout(C.block_v, 16)
    rows = block.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, stored))
    channels = gl.arange(0, C.block_v, gl.SliceLayout(0, stored))
    store_output(buffers, sizes, block.at, rows, channels, gl.convert_layout(out, stored), C)


@gluon.jit
def rtx_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: gl.constexpr) -> None:
    at, first_row = locate_rows(buffers, sizes, gl.program_id(0), ROWS, C)
    q, gain, removed = quantise_rows(buffers, sizes, at, first_row, C)
    schedule = schedule_tiles(buffers, sizes, at, first_row, ROWS, C)
    has_sink = gl.load(stats_pointer(buffers, sizes, at, SINK_TILE)) == 0
    put_off = (has_sink & (schedule.full > 0)).to(gl.int32)
    k, v = make_stages(gl.int8, C.block_n, C.block_d), make_stages(gl.int32, C.block_v, C.block_n // 4)
    block = Block(at, first_row, schedule, has_sink, put_off, q, k, v, gain, gl.convert_layout(gain, OWN))
    sums = empty_sums8(gl.zeros([ROWS, C.block_v], gl.float32, PRODUCT), gl.zeros_like(block.own_gain), C)
    if schedule.full + schedule.partial > 0:
        sums = visit_all(buffers, sizes, block, sums, C)
    store_rows(buffers, sizes, block, sums, removed, C)
