"""A group's rows in the Hopper kernel, in 16 bits. K and V are read in place, and `repair.py` checks the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from .arguments import Buffers, Sizes
from .exact import Sums, count_visited_keys, finish_rows
from .heads import Head, row_offset
from .hopper_basics import ROWS, accumulator_layout, as_whole_rows, await_ready, matrix_at, release
from .hopper_loader import Shared
from .hopper_tiles import add_values, clear_hidden_values, mask_tile
from .masks import Schedule, row_has_keys, scheduled_tile
from .numerics import LOG2_E
from .softmax import LOWEST, weigh_scores


@gluon.jit
def add_tile(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    q: gl.shared_memory_descriptor,
    sums: Sums,
    GROUP: gl.constexpr,
    KIND: gl.constexpr,
    C: gl.constexpr,
) -> Sums:
    """A "partial" or a "full" tile; or a "settled" one, which is full and keeps the unit that the rows have."""
    if KIND == "partial":
        await_ready(shared.v, step)
        clear_hidden_values(buffers, sizes, shared, at, tile, step, C)
    await_ready(shared.k, step)
    scores = gl.zeros([ROWS, C.block_n], gl.float32, accumulator_layout(C.block_n))
    scores = warpgroup_mma(q, matrix_at(shared.k, step).permute((1, 0)), scores, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[scores])
    release(shared.k, step)
    if KIND != "partial":
        await_ready(shared.v, step)
    gain = gl.full_like(sums.total, LOG2_E) * sizes.scale
    if KIND == "partial":
        scores = mask_tile(buffers, sizes, shared, at, first_row, tile, step, scores, gain, C)
        gain = gl.full_like(gain, 1.0)
    PV: gl.constexpr = "bf16" if KIND == "settled" else "exact"
    weights, peak, unit, carry = weigh_scores(scores, 0, gain, sums.peak, sums.unit, PV)
    values, total = sums.weighted, sums.total
    if KIND != "settled":
        values *= gl.convert_layout(carry, gl.SliceLayout(1, values.type.layout), True)[:, None]
        total *= carry
    values, weight = add_values(shared, step, weights, values, GROUP, False)
    return Sums(values, total + weight, peak, unit)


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
    sums = Sums(values, zeros, zeros + LOWEST, zeros + LOWEST)
    q = matrix_at(shared.q, q_step)
    # bfloat16 weights have the range to keep the first tile's unit, which spares the loop a maximum and all rescaling.
    unsettled = gl.minimum(schedule.full, 1) if C.dtype == "bf16" else schedule.full
    for index in range(unsettled):
        sums = add_tile(buffers, sizes, shared, at, first_row, 0, step + index, q, sums, GROUP, "full", C)
    if C.dtype == "bf16":
        for index in range(unsettled, schedule.full):
            sums = add_tile(buffers, sizes, shared, at, first_row, 0, step + index, q, sums, GROUP, "settled", C)
    step += schedule.full
    for index in range(schedule.partial):
        tile = scheduled_tile(schedule, index, True, C)
        sums = add_tile(buffers, sizes, shared, at, first_row, tile, step + index, q, sums, GROUP, "partial", C)

    values = gl.convert_layout(sums.weighted, accumulator_layout(C.block_n), True)
    if C.can_have_empty_rows:  # their queries were read in place too
        values = gl.where(row_has_keys(buffers, sizes, at, rows, C)[:, None], values, 0.0)
    out, energy = finish_rows(buffers, sizes, at, rows, Sums(values, sums.total, sums.peak, sums.unit), 0.0, C)
    pointers = buffers.row_stats + row_offset(sizes, at, C) + rows
    gl.store(pointers, energy * count_visited_keys(at, schedule, C), rows < at.q_len)
    out = as_whole_rows(out, q)
    fence_async_shared()
    release(shared.q, q_step)
    return out
