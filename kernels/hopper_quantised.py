"""A group's rows in the Hopper kernel, with INT8 scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from .arguments import Buffers, Sizes
from .heads import Head
from .hopper_basics import (
    ROWS,
    accumulator_layout,
    as_operand,
    await_ready,
    matrix_at,
    release,
    stage_of,
    store_layout,
    sync_group,
)
from .hopper_loader import Shared
from .hopper_tiles import add_values_in_turn, clear_hidden_values, mask_tile
from .hopper_turns import await_turn, pass_turn
from .masks import Schedule, scheduled_tile
from .numerics import LN_2
from .quantise import ROTATION, balance_queries, quantise_queries, stack_blocks, unstack_blocks
from .softmax import LINEAR_EXP2_EXCESS, in_operand_order, weigh_linearly, weigh_scores
from .sums8 import Sums8, close_rows, empty_sums8


@gluon.jit
def quantise_rows(
    buffers: Buffers, sizes: Sizes, shared: Shared, at: Head, q_step: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Turn the group's 16-bit queries into INT8 in shared memory; returns their gains and removed logits."""
    turned: gl.constexpr = accumulator_layout(ROTATION, 16)
    operand: gl.constexpr = gl.DotOperandLayout(0, turned, 2)
    row_layout: gl.constexpr = gl.SliceLayout(1, accumulator_layout(C.block_n, 8))
    q = matrix_at(shared.q, q_step).load(operand)
    q, removed = balance_queries(buffers, sizes, at, q, gl.arange(0, C.block_d, gl.SliceLayout(0, operand)))
    q = gl.convert_layout(stack_blocks(q), operand, assert_trivial=True)
    q = warpgroup_mma(q, shared.rotation, gl.zeros(q.shape, gl.float32, turned), use_acc=False)
    release(shared.q, q_step)
    codes, gain = quantise_queries(in_operand_order(unstack_blocks(q, ROWS)), sizes.scale)
    shared.q_codes.index(GROUP).store(codes)
    fence_async_shared()
    sync_group()
    return gl.convert_layout(gain, row_layout), gl.convert_layout(removed, row_layout)


@gluon.jit
def piece_steps(shared: Shared, step: gl.tensor, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """K's scale for each column of a tile that is joined from pieces, and the largest of them."""
    columns = gl.arange(0, C.block_n, gl.SliceLayout(0, accumulator_layout(C.block_n, 8)))
    pieces = columns.reshape(C.pieces, C.piece)
    steps = shared.k_steps.index(stage_of(shared.k, step)).load(gl.SliceLayout(1, pieces.type.layout))
    spread = steps[:, None].broadcast_to(C.pieces, C.piece).reshape(C.block_n)
    return gl.convert_layout(spread, columns.type.layout, True), gl.max(steps, 0)


@gluon.jit
def add_tile(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    schedule: Schedule,
    index: gl.tensor,
    first_step: gl.tensor,
    q_gain: gl.tensor,
    sums: Sums8,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
    C: gl.constexpr,
) -> Sums8:
    """The `index`-th "full" or "partial" tile."""
    score_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    value_layout: gl.constexpr = sums.weighted.type.layout
    step, tile, v_step = first_step + index, index, sums.v_step
    if C.piece == 0:
        tile = scheduled_tile(schedule, index, KIND == "partial", C)
        scales = buffers.tile_scales + 2 * (at.k_slot + tile)
        k_step = gl.load(scales)
        v_step = gl.load(scales + 1) if C.pv == "fp8" else v_step
    await_ready(shared.k, step)
    if C.piece > 0:
        k_steps, k_step = piece_steps(shared, step, C)
    elif KIND == "partial":
        clear_hidden_values(buffers, sizes, shared, at, tile, step, C)
    k = matrix_at(shared.k, step).permute((1, 0))
    scores = gl.zeros([ROWS, C.block_n], gl.int32, score_layout)
    scores = warpgroup_mma(shared.q_codes.index(GROUP), k, scores, use_acc=False, is_async=True)
    gain = q_gain * k_step
    scores = warpgroup_mma_wait(0, deps=[scores])
    if KIND == "partial":
        scores = mask_tile(buffers, sizes, shared, at, first_row, tile, step, scores, gain, C)
    elif C.piece > 0:
        scores = scores.to(gl.float32) * (q_gain[:, None] * k_steps[None, :])
    if KIND == "partial" or C.piece > 0:
        gain = gl.full_like(gain, 1.0)
    if C.pv == "bf16":
        weights, peak, unit, carry = weigh_scores(scores, 0, gain, sums.peak, sums.unit, C.pv)
        operand = as_operand(weights, gl.bfloat16, C.block_v)
        weight = gl.sum(weights, 1)
        values = add_values_in_turn(shared, step, operand, None if KIND == "full" else weight, sums.weighted, GROUP)
        total = sums.total + weight
        noise = sums.noise + weight * (k_step * k_step)
    else:
        weights, peak, unit, carry = weigh_linearly(scores, gain, sums.peak, sums.unit)
        operand = gl.convert_layout(in_operand_order(weights), gl.DotOperandLayout(0, value_layout, 4), True)
        operand = operand.to(gl.float8e4nv)
        # Each tile starts from zero: the FP8 accumulator is too narrow to carry a long sum.
        zeros = gl.zeros_like(sums.weighted)
        await_turn(GROUP)
        product = warpgroup_mma(operand, matrix_at(shared.v, step).permute((1, 0)), zeros, use_acc=False, is_async=True)
        # The tensor cores sum each row's weights too.
        sum_layout: gl.constexpr = accumulator_layout(8, 8)
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, sum_layout, 4), True)
        zeros = gl.zeros([ROWS, 8], gl.float32, sum_layout)
        weight = warpgroup_mma(operand, shared.ones.permute((1, 0)), zeros, use_acc=False, is_async=True)
        pass_turn(GROUP)
        product, weight = warpgroup_mma_wait(0, deps=[product, weight])
        weight = gl.convert_layout(gl.max(weight, 1), carry.type.layout)
        release(shared.v, step)
        v_carry = gl.convert_layout(carry * (sums.v_step / v_step), gl.SliceLayout(1, value_layout), True)
        values = sums.weighted * v_carry[:, None] + product
        total = sums.total * carry + weight
        noise = sums.noise * carry + weight * (k_step * k_step)
    return Sums8(values, total, noise, peak, unit, v_step, sums.offset, sums.v_noise)


@gluon.jit
def attend_in_8_bits(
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
    score_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    value_layout: gl.constexpr = accumulator_layout(C.block_v, 16 if C.pv == "bf16" else 8)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
    gain, removed = quantise_rows(buffers, sizes, shared, at, q_step, GROUP, C)
    sums = empty_sums8(gl.zeros([ROWS, C.block_v], gl.float32, value_layout), gl.zeros_like(gain), C)
    for index in range(schedule.full):
        sums = add_tile(buffers, sizes, shared, at, first_row, schedule, index, step, gain, sums, GROUP, "full", C)
    step += schedule.full
    for index in range(schedule.partial):
        sums = add_tile(buffers, sizes, shared, at, first_row, schedule, index, step, gain, sums, GROUP, "partial", C)

    share = 1 / sums.total
    if C.pv == "fp8":
        share *= sums.v_step
        removed -= LINEAR_EXP2_EXCESS * LN_2
    out_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    out = gl.convert_layout(sums.weighted, out_layout, True) * share[:, None]
    out = close_rows(buffers, sizes, at, rows, out, 0.0, sums, gain, removed, C)
    return gl.convert_layout(out, store_layout(C.block_v))
