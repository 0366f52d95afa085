"""A group's rows in the Hopper kernel, in 16 bits. K and V are read in place, and `repair.py` checks the result.

Narrow heads leave the registers to run one tile's P.V under the next one's softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .arguments import Buffers, Sizes
from .exact import Sums, count_visited_keys, finish_rows
from .heads import Head, row_offset
from .hopper_basics import ROWS, accumulator_layout, as_operand, as_whole_rows, await_ready, matrix_at, release
from .hopper_loader import Shared, tile_at
from .hopper_tiles import add_values_in_turn, clear_hidden_values, mask_tile, start_values
from .hopper_turns import await_turn, pass_turn
from .masks import Schedule, row_has_keys, scheduled_tile
from .numerics import LOG2_E
from .softmax import LOWEST, weigh_scores

NARROW = gl.constexpr(64)
# Four threads share a row of a product. Each keeps its own part of the row's sums, which spares the loop all shuffles.
PARTS = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


@gluon.jit
def sum_parts(weights: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(gl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 4, 2), 3), 1), PARTS, True)


@gluon.jit
def for_parts(factors: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, PARTS), True)[:, None]


@gluon.jit
def join_parts(parts: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(parts, 1), like.type.layout, True)


class Block(NamedTuple):
    """What stays the same throughout a pass over the keys."""

    at: Head
    first_row: gl.tensor
    schedule: Schedule
    q: gl.shared_memory_descriptor
    first_step: gl.tensor


@gluon.jit
def start_scores(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    """Heads of 72 to 96 channels skip most of their padding."""
    scores = gl.zeros([ROWS, C.block_n], gl.float32, accumulator_layout(C.block_n))
    if C.head_size > NARROW and C.head_size <= NARROW + 32:
        REST: gl.constexpr = 16 if C.head_size <= NARROW + 16 else 32
        scores = warpgroup_mma(
            q.slice(0, NARROW, 1), k.slice(0, NARROW, 1).permute((1, 0)), scores, use_acc=False, is_async=True
        )
        scores = warpgroup_mma(
            q.slice(NARROW, REST, 1), k.slice(NARROW, REST, 1).permute((1, 0)), scores, is_async=True
        )
    else:
        scores = warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=False, is_async=True)
    return scores


@gluon.jit
def finish_values(shared: Shared, step: gl.tensor, values: gl.tensor) -> gl.tensor:
    values = warpgroup_mma_wait(0, deps=[values])
    release(shared.v, step)
    return values


@gluon.jit
def add_tile(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    block: Block,
    place: gl.tensor,
    sums: Sums,
    waiting: gl.tensor,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Sums, gl.tensor]:
    """The "first" tile or a "later" one; or a "settled" one, which is full and keeps the unit that the rows have.

    For a narrow head, `waiting` has the weights of the tile before. This tile's are returned.
    """
    at, schedule, step = block.at, block.schedule, block.first_step + place
    index = tile_at(schedule, place, C)
    LAGS: gl.constexpr = C.block_v == NARROW and KIND != "first"
    values, total = sums.weighted, sums.total
    await_ready(shared.k, step)
    if C.block_v == NARROW:
        await_turn(GROUP)
    product = start_scores(block.q, matrix_at(shared.k, step), C)
    if LAGS:
        unfinished = start_values(shared, step - 1, waiting, values)
    if C.block_v == NARROW:
        pass_turn(GROUP)
    scores = warpgroup_mma_wait(1 if LAGS else 0, deps=[product])
    release(shared.k, step)
    gain = gl.full_like(sums.peak, LOG2_E) * sizes.scale
    if KIND != "settled" and index >= schedule.full:
        tile = scheduled_tile(schedule, index - schedule.full, True, C)
        await_ready(shared.v, step)
        scores = mask_tile(buffers, sizes, shared, at, block.first_row, tile, step, scores, gain, C)
        gain = gl.full_like(gain, 1.0)
    PV: gl.constexpr = "bf16" if KIND == "settled" else "exact"
    weights, peak, unit, carry = weigh_scores(scores, 0, gain, sums.peak, sums.unit, PV)
    total = (total * for_parts(carry) if KIND == "later" else total) + sum_parts(weights)
    if LAGS:
        await_ready(shared.v, step)  # a loop, which keeps the assembler from waiting for P.V before the softmax
        values = finish_values(shared, step - 1, unfinished)
    if KIND == "later":
        values *= gl.convert_layout(carry, gl.SliceLayout(1, values.type.layout), True)[:, None]
    weights = as_operand(weights, block.q.dtype, C.block_v)
    if not LAGS:
        await_ready(shared.v, step)
    if KIND != "settled" and index >= schedule.full:
        tile = scheduled_tile(schedule, index - schedule.full, True, C)
        clear_hidden_values(buffers, sizes, shared, at, tile, step, C)
    if C.block_v == NARROW:
        waiting = weights
    else:
        values = add_values_in_turn(shared, step, weights, total, values, GROUP)
    return Sums(values, total, peak, unit), waiting


@gluon.jit
def attend_in_16_bits(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    schedule: Schedule,
    q_step: gl.tensor,
    step: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tensor:
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator_layout(C.block_n)))
    zeros = gl.zeros_like(rows).to(gl.float32)
    values = gl.zeros([ROWS, C.block_v], gl.float32, accumulator_layout(C.block_v))
    sums = Sums(values, gl.zeros([ROWS, 4], gl.float32, PARTS), zeros + LOWEST, zeros + LOWEST)
    q = matrix_at(shared.q, q_step)
    block, tiles = Block(at, first_row, schedule, q, step), schedule.full + schedule.partial
    if tiles > 0:
        sums, waiting = add_tile(buffers, sizes, shared, block, tiles * 0, sums, step, GROUP, "first", C)
        # bfloat16 weights have the range to keep the first tile's unit, which spares the loop all maxima and rescaling.
        settled = tiles if C.tail_first else gl.maximum(schedule.full, 1) if C.dtype == "bf16" else 1
        if C.dtype == "bf16":
            for place in range(1, settled):
                sums, waiting = add_tile(buffers, sizes, shared, block, place, sums, waiting, GROUP, "settled", C)
        if not C.tail_first:
            for place in range(settled, tiles):
                sums, waiting = add_tile(buffers, sizes, shared, block, place, sums, waiting, GROUP, "later", C)
        if C.block_v == NARROW:
            last = step + tiles - 1
            values = finish_values(shared, last, start_values(shared, last, waiting, sums.weighted))
            sums = Sums(values, sums.total, sums.peak, sums.unit)

    values = gl.convert_layout(sums.weighted, accumulator_layout(C.block_n), True)
    if C.can_have_empty_rows:  # their queries were read in place too
        values = gl.where(row_has_keys(buffers, sizes, at, rows, C)[:, None], values, 0.0)
    out, energy = finish_rows(
        buffers, sizes, at, rows, Sums(values, join_parts(sums.total, zeros), sums.peak, sums.unit), 0.0, C
    )
    pointers = buffers.row_stats + row_offset(sizes, at, C) + rows
    gl.store(pointers, energy * count_visited_keys(at, schedule, C), rows < at.q_len)
    out = as_whole_rows(out, q)
    release(shared.q, q_step)
    return out
