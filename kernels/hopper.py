"""The 8-bit forward loop for Hopper, in Gluon: persistent, with one loading warp and three groups of 64 rows.

The groups share each K/V tile and take turns at P.V. Left to share the tensor cores they fall into step; in turns,
one's softmax runs under the others' products.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .arguments import Buffers, Sizes
from .heads import Head, store_output
from .hopper_loader import GROUPS, ROWS, Shared, count_blocks, load, open_block
from .hopper_turns import await_turn, await_turn_after, pass_turn
from .masks import Schedule, masked_logits, scheduled_tile
from .numerics import LN_2, admit_next_kernel, await_previous_kernel
from .portable import Sums8, balance_queries, close_rows
from .quantise import ROTATION, quantise_queries, query_rotation, stack_blocks, unstack_blocks
from .skipping import skipped_words
from .softmax import LINEAR_EXP2_EXCESS, LOWEST, first_unit, in_operand_order, weigh_linearly, weigh_scores

LOW_BITS = gl.constexpr(0x55555555)
sync_group = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def as_matrix(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def quantise_rows(
    buffers: Buffers, sizes: Sizes, shared: Shared, at: Head, GROUP: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Turn the group's 16-bit queries into INT8 in shared memory; returns their gains and removed logits."""
    turned: gl.constexpr = accumulator_layout(ROTATION, 16)
    operand: gl.constexpr = gl.DotOperandLayout(0, turned, 2)
    row_layout: gl.constexpr = gl.SliceLayout(1, accumulator_layout(C.block_n, 8))
    q = as_matrix(shared.q.index(GROUP)).load(operand)
    q, removed = balance_queries(buffers, sizes, at, q, gl.arange(0, C.block_d, gl.SliceLayout(0, operand)))
    q = gl.convert_layout(stack_blocks(q), operand, assert_trivial=True)
    q = warpgroup_mma(q, shared.rotation, gl.zeros(q.shape, gl.float32, turned), use_acc=False)
    sync_group()
    mbarrier.arrive(shared.q_free.index(GROUP))
    codes, gain = quantise_queries(in_operand_order(unstack_blocks(q, ROWS)), sizes.scale)
    shared.q_codes.index(GROUP).store(codes)
    fence_async_shared()
    sync_group()
    return gl.convert_layout(gain, row_layout), gl.convert_layout(removed, row_layout)


@gluon.jit
def piece_steps(
    buffers: Buffers, at: Head, schedule: Schedule, index: gl.tensor, columns: gl.tensor, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """K's scale for each column of a tile that is joined from pieces, and the largest of them."""
    steps = gl.zeros_like(columns).to(gl.float32)
    largest = 0.0
    for part in gl.static_range(C.pieces):
        piece = scheduled_tile(schedule, index * C.pieces + part, False, C)
        step = gl.load(buffers.tile_scales + 2 * (at.k_slot + piece // C.pieces))
        steps = gl.where(columns >= part * C.piece, step, steps)
        largest = gl.maximum(largest, step)
    return steps, largest


@gluon.jit
def column_words(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    first_row: gl.tensor,
    tile: gl.tensor,
    columns: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """A tile's words as `skipping.py` lays them out. A key that is no summary gets one bit, if it is visible."""
    places = gl.arange(0, 8, gl.SliceLayout(0, columns.reshape(16, 8).type.layout))
    visible = gl.minimum((at.k_len - tile * C.block_n + 7 - places) >> 3, 16)
    words = gl.where(visible > 0, gl.full_like(visible, LOW_BITS) >> (32 - 2 * visible), 0)
    pointers = skipped_words(buffers, sizes, at, first_row, C) + tile * 8 + places
    return gl.load(pointers, tile * C.block_n < sizes.summaries, words)


@gluon.jit
def column_discounts(words: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """In log2 units: 0 for a column with two bits, -1 for one with one, and -2**64 for one with none.

    As the top of a float's exponent, 00, 10 and 11 make 0, 2 and 2**65. Comparisons would cost three times as much.
    """
    exponents = ~((words & words >> 1 & LOW_BITS) << 1 | (words | words >> 1) & LOW_BITS)
    places = 2 * gl.arange(0, 16, gl.SliceLayout(1, words.type.layout.parent))[:, None]
    floats = (exponents[None, :] >> places << 29 & 3 << 29).to(gl.float32, bitcast=True)
    return gl.convert_layout(floats.reshape(128), columns.type.layout, True) * -0.5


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
    """The `index`-th "full" or "partial" tile. A sparse call's partial tiles are "weighted" unless a bias applies."""
    score_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    value_layout: gl.constexpr = sums.weighted.type.layout
    JOINED: gl.constexpr = C.piece > 0 and KIND == "full"
    columns = gl.arange(0, C.block_n, gl.SliceLayout(0, score_layout))
    if JOINED:
        k_steps, k_step = piece_steps(buffers, at, schedule, index, columns, C)
    else:
        tile = scheduled_tile(schedule, index, KIND != "full", C)
        scales = buffers.tile_scales + 2 * (at.k_slot + tile)
        k_step = gl.load(scales)
    v_step = gl.load(scales + 1) if C.pv == "fp8" else sums.v_step
    step = first_step + index
    stage = step % C.stages
    mbarrier.wait(shared.kv_ready.index(stage), step // C.stages & 1)
    k = as_matrix(shared.k.index(stage)).permute((1, 0))
    scores = gl.zeros([ROWS, C.block_n], gl.int32, score_layout)
    scores = warpgroup_mma(shared.q_codes.index(GROUP), k, scores, use_acc=False, is_async=True)
    gain = q_gain * k_step
    scores = warpgroup_mma_wait(0, deps=[scores])
    if KIND == "partial":
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
        keys = tile * C.block_n + columns
        scores, _ = masked_logits(
            buffers, sizes, at, rows[:, None], keys[None, :], scores.to(gl.float32), gain[:, None], C
        )
    elif KIND == "weighted":
        sync_group()  # or the assembler works out all biases during the product, and spills them
        words = column_words(buffers, sizes, at, first_row, tile, columns, C)
        bias = column_discounts(words, columns) + gl.where(index < schedule.first_full, 6.0, 1.0)
        scores = scores.to(gl.float32) * gain[:, None] + bias[None, :]
    elif JOINED:
        scores = scores.to(gl.float32) * (q_gain[:, None] * k_steps[None, :])
    if KIND != "full" or JOINED:
        gain = gl.full_like(gain, 1.0)
    v = as_matrix(shared.v.index(stage))
    if C.pv == "bf16":
        weights, peak, unit, carry = weigh_scores(scores, 0, gain, sums.peak, sums.unit, C.pv)
        operand = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, value_layout, 2), True)
        weight = gl.sum(weights, 1)
        if KIND == "full":
            await_turn(GROUP)
        else:
            await_turn_after(weight, GROUP)
        values = warpgroup_mma(operand, v, sums.weighted, is_async=True)
        values = warpgroup_mma_wait(0, deps=[values])
        pass_turn(GROUP)
        mbarrier.arrive(shared.kv_free.index(stage))
        total = sums.total + weight
        noise = sums.noise + weight * (k_step * k_step)
    else:
        weights, peak, unit, carry = weigh_linearly(scores, gain, sums.peak, sums.unit)
        operand = gl.convert_layout(in_operand_order(weights), gl.DotOperandLayout(0, value_layout, 4), True)
        operand = operand.to(gl.float8e4nv)
        # Each tile starts from zero: the FP8 accumulator is too narrow to carry a long sum.
        zeros = gl.zeros_like(sums.weighted)
        await_turn(GROUP)
        product = warpgroup_mma(operand, v.permute((1, 0)), zeros, use_acc=False, is_async=True)
        # The tensor cores sum each row's weights too.
        sum_layout: gl.constexpr = accumulator_layout(8, 8)
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, sum_layout, 4), True)
        zeros = gl.zeros([ROWS, 8], gl.float32, sum_layout)
        weight = warpgroup_mma(operand, shared.ones.permute((1, 0)), zeros, use_acc=False, is_async=True)
        pass_turn(GROUP)
        product, weight = warpgroup_mma_wait(0, deps=[product, weight])
        weight = gl.convert_layout(gl.max(weight, 1), carry.type.layout)
        mbarrier.arrive(shared.kv_free.index(stage))
        v_carry = gl.convert_layout(carry * (sums.v_step / v_step), gl.SliceLayout(1, value_layout), True)
        values = sums.weighted * v_carry[:, None] + product
        total = sums.total * carry + weight
        noise = sums.noise * carry + weight * (k_step * k_step)
    return Sums8(values, total, noise, peak, unit, v_step, sums.offset, sums.v_noise)


@gluon.jit
def attend_rows(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    schedule: Schedule,
    step: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    score_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    value_layout: gl.constexpr = accumulator_layout(C.block_v, 16 if C.pv == "bf16" else 8)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
    gain, removed = quantise_rows(buffers, sizes, shared, at, GROUP, C)
    zeros = gl.zeros_like(gain)
    values = gl.zeros([ROWS, C.block_v], gl.float32, value_layout)
    sums = Sums8(values, zeros, zeros, zeros + LOWEST, first_unit(zeros, C), gl.to_tensor(0.0), zeros, zeros)
    for index in range(schedule.full):
        sums = add_tile(buffers, sizes, shared, at, first_row, schedule, index, step, gain, sums, GROUP, "full", C)
    step += schedule.full
    weighted = 0
    if C.piece > 0:
        weighted = schedule.first_full if C.additive else schedule.partial
        for index in range(weighted):
            sums = add_tile(
                buffers, sizes, shared, at, first_row, schedule, index, step, gain, sums, GROUP, "weighted", C
            )
    if C.piece == 0 or C.additive:
        for index in range(weighted, schedule.partial):
            sums = add_tile(
                buffers, sizes, shared, at, first_row, schedule, index, step, gain, sums, GROUP, "partial", C
            )

    share = 1 / sums.total
    if C.pv == "fp8":
        share *= sums.v_step
        removed -= LINEAR_EXP2_EXCESS * LN_2
    out_layout: gl.constexpr = accumulator_layout(C.block_n, 8)
    out = gl.convert_layout(sums.weighted, out_layout, True) * share[:, None]
    out = close_rows(buffers, sizes, at, rows, out, sums, gain, removed, C)
    # Eight neighbouring channels to a thread make 16-byte stores.
    wide: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(C.block_v, 16), 8)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, wide))
    store_output(
        buffers, sizes, at, rows, gl.arange(0, C.block_v, gl.SliceLayout(0, wide)), gl.convert_layout(out, wide), C
    )


@gluon.jit
def attend(buffers: Buffers, sizes: Sizes, shared: Shared, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    _, blocks = count_blocks(sizes, C)
    step = 0
    round = 0
    if GROUP == GROUPS - 1:
        pass_turn(GROUP)
    # Whatever is hoisted out of this loop has no register to stay in.
    for block in tl.range(gl.program_id(0), blocks, gl.num_programs(0), disable_licm=True):
        at, first_row, end_row, schedule = open_block(buffers, sizes, block, C)
        first_row += GROUP * ROWS
        end_step = step + schedule.full + schedule.partial
        mbarrier.wait(shared.q_ready.index(GROUP), round & 1)
        if first_row < end_row:
            attend_rows(buffers, sizes, shared, at, first_row, schedule, step, GROUP, C)
        else:
            # A group with no rows still has to take its turns and hand every buffer back.
            sync_group()
            mbarrier.arrive(shared.q_free.index(GROUP))
            for idle in range(step, end_step):
                mbarrier.wait(shared.kv_ready.index(idle % C.stages), idle // C.stages & 1)
                await_turn(GROUP)
                pass_turn(GROUP)
                sync_group()
                mbarrier.arrive(shared.kv_free.index(idle % C.stages))
        step = end_step
        round += 1
    if GROUP == 0:
        await_turn(GROUP)  # leaves no barrier half arrived at


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_buffers(
    desc: tma.tensor_descriptor, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT, 1, 1, HEIGHT, WIDTH], desc.layout)


@gluon.jit
def hopper_attention(
    buffers: Buffers,
    sizes: Sizes,
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    columns = gl.arange(0, ROTATION, gl.SliceLayout(0, plain))
    rotation = query_rotation(gl.arange(0, ROTATION, gl.SliceLayout(1, plain)), columns).to(q_desc.dtype)
    codes_layout: gl.constexpr = gl.NVMMASharedLayout(C.block_d, 8)
    # FP8's 1.0 is given as bits: ptxas miscompiles a cast of the constant.
    one = gl.full([8, 128], 0x38, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    shared = Shared(
        make_buffers(q_desc, GROUPS, ROWS, C.block_d),
        make_barriers(GROUPS, 1),
        make_barriers(GROUPS, 1),
        make_buffers(k_desc, C.stages, C.block_n, C.block_d),
        make_buffers(
            v_desc, C.stages, C.block_n if C.pv == "bf16" else C.block_v, C.block_v if C.pv == "bf16" else C.block_n
        ),
        make_barriers(C.stages, 1),
        make_barriers(C.stages, GROUPS),
        gl.allocate_shared_memory(gl.int8, [GROUPS, ROWS, C.block_d], codes_layout),
        gl.allocate_shared_memory(q_desc.dtype, [ROTATION, ROTATION], gl.NVMMASharedLayout(64, 16), rotation),
        gl.allocate_shared_memory(
            gl.float8e4nv, [8, 128], gl.NVMMASharedLayout(128, 8), one.to(gl.float8e4nv, bitcast=True)
        ),
    )
    fence_async_shared()
    await_previous_kernel(C)
    admit_next_kernel(C)
    gl.warp_specialize(
        [
            (attend, (buffers, sizes, shared, gl.constexpr(0), C)),
            (attend, (buffers, sizes, shared, gl.constexpr(1), C)),
            (attend, (buffers, sizes, shared, gl.constexpr(2), C)),
            (load, (q_desc, k_desc, v_desc, buffers, sizes, shared, C)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )
