"""The backward pass in one sweep, for Hopper, in Gluon: five products where the two portable kernels need seven.

A program owns 128 keys. Two groups each hold dK and dV of 64, and pass dS through shared memory to a third, which
adds it to dQ atomically and loads the rows. `backward_checks.py` has the kernels that go before and after.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .arguments import Buffers, Gradients, Sizes
from .backward_checks import add_to_dk_margin, in_register_order, step_sums
from .backward_keys import locate_keys, schedule_rows, store_keys
from .backward_terms import WEIGHT_UNIT, gradient_scale, row_stats
from .heads import Head, token_pointers, with_heads, within
from .hopper_basics import (
    FLAT,
    ROWS,
    Ring,
    accumulator_layout,
    as_operand,
    as_whole_rows,
    await_free,
    await_ready,
    copy_in,
    make_barriers,
    make_ring,
    make_tiles,
    matrix_at,
    reinterpret,
    release,
    row_layout,
    stage_of,
    sync_group,
)
from .masks import Schedule, key_is_used, masked_logits, schedule_entry
from .numerics import LOG2_E, follow_previous_kernel

copy_by_threads = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
GROUPS = gl.constexpr(2)
BAND = gl.constexpr(64)  # the channels of dQ that fit the third group's registers


class Shared(NamedTuple):
    """dO and the rows' terms come under Q's barriers. A step's dS being ready frees the stage of the step before."""

    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    q: Ring
    d_out: Ring
    units: gl.shared_memory_descriptor
    deltas: gl.shared_memory_descriptor
    d_scores: Ring
    ones: gl.shared_memory_descriptor


@gluon.jit
def first_row_of(schedule: Schedule, index: gl.tensor, C: gl.constexpr) -> gl.tensor:
    if index < schedule.full:
        number = schedule_entry(schedule, index, False, C.plan_per_row)
    else:
        number = schedule_entry(schedule, index - schedule.full, True, C.plan_per_row)
    return number * ROWS


@gluon.jit
def hold_keys(
    buffers: Buffers, sizes: Sizes, shared: Shared, at: Head, first_key: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    """Unused keys become zeros, since they meet dS in the product for dQ."""
    layout: gl.constexpr = row_layout(C.block_d)
    keys = first_key + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    channels = gl.arange(0, C.block_d, gl.SliceLayout(0, layout))
    used = key_is_used(buffers, sizes, at, keys, C)
    k_pointers = token_pointers(buffers.k, sizes.k, at.batch, at.kv_head, at.k_start, keys, channels, C)
    v_pointers = token_pointers(buffers.v, sizes.v, at.batch, at.kv_head, at.k_start, keys, channels, C)
    k = gl.load(k_pointers, within(used, channels, C.head_size), 0.0)
    v = gl.load(v_pointers, within(used, channels, C.value_size), 0.0)
    shared.k.index(GROUP).store(k)
    shared.v.index(GROUP).store(v)
    fence_async_shared()
    sync_group()


@gluon.jit
def start_product(keys: gl.shared_memory_descriptor, rows: gl.shared_memory_descriptor) -> gl.tensor:
    zeros = gl.zeros([ROWS, ROWS], gl.float32, accumulator_layout(ROWS))
    return warpgroup_mma(keys, rows.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def row_terms(terms: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.tensor:
    return terms.index(stage).load(gl.SliceLayout(0, accumulator_layout(ROWS)))[None, :]


@gluon.jit
def sum_key_gradients(
    buffers: Buffers, sizes: Sizes, grads: Gradients, shared: Shared, GROUP: gl.constexpr, C: gl.constexpr
) -> None:
    at, tile = locate_keys(buffers, sizes, grads, gl.program_id(0), C)
    first_key = tile * C.block_n + GROUP * ROWS
    hold_keys(buffers, sizes, shared, at, first_key, GROUP, C)
    scale, gain = gradient_scale(buffers, sizes, at, C), sizes.scale * LOG2_E
    dk = gl.zeros([ROWS, C.block_d], gl.float32, accumulator_layout(C.block_d))
    dv = gl.zeros_like(dk)
    step = 0
    for member in tl.range(sizes.group, disable_licm=True):
        head = with_heads(at, at.head + member, at.k_len)
        schedule = schedule_rows(buffers, sizes, head, tile, C)
        unmasked = gl.where(first_key + ROWS <= at.k_len, schedule.full, 0)
        for index in tl.range(schedule.full + schedule.partial, disable_licm=True):
            await_ready(shared.q, step)
            q, d_out, stage = matrix_at(shared.q, step), matrix_at(shared.d_out, step), stage_of(shared.q, step)
            scores = warpgroup_mma_wait(0, deps=[start_product(shared.k.index(GROUP), q)])
            if index >= unmasked:
                keys = first_key + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
                rows = first_row_of(schedule, index, C) + gl.arange(0, ROWS, gl.SliceLayout(0, scores.type.layout))
                scores = masked_logits(buffers, sizes, head, rows[None, :], keys[:, None], scores, gain, C)[0]
                scores *= 1 / gain
            # Only once the weights are in 16 bits are there registers for dP.
            weights = gl.exp2(scores * gain - row_terms(shared.units, stage)).to(q.dtype)
            sync_group()
            d_weights = start_product(shared.v.index(GROUP), d_out)
            dv = warpgroup_mma(as_operand(weights, q.dtype, C.block_d), d_out, dv, is_async=True)
            d_weights, dv = warpgroup_mma_wait(0, deps=[d_weights, dv])
            await_free(shared.d_scores, step)
            d_scores = weights * ((d_weights - row_terms(shared.deltas, stage)) * scale).to(q.dtype)
            place = stage_of(shared.d_scores, step)
            shared.d_scores.tiles.index(place).slice(GROUP * ROWS, ROWS).store(d_scores)
            dk = warpgroup_mma(as_operand(d_scores, q.dtype, C.block_d), q, dk, is_async=True)
            fence_async_shared()
            sync_group()
            mbarrier.arrive(shared.d_scores.ready.index(place))
            dk = warpgroup_mma_wait(0, deps=[dk])
            step += 1

    layout: gl.constexpr = row_layout(C.block_d)
    numbers = first_key + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    channels = gl.arange(0, C.block_d, gl.SliceLayout(0, layout))
    used = key_is_used(buffers, sizes, at, numbers, C)
    dk *= 1 / WEIGHT_UNIT / scale
    add_to_dk_margin(buffers, sizes, at, gl.sum(gl.sum(dk * dk, 1), 0) * (sizes.error_limit * sizes.error_limit))
    dk = as_whole_rows(dk * sizes.scale, shared.v.index(GROUP))
    store_keys(grads.dk, grads.dk_strides, sizes, at, 0, numbers, channels, used, dk, C.head_size, C)
    dv = as_whole_rows(dv * (1 / WEIGHT_UNIT), shared.v.index(GROUP))
    store_keys(grads.dv, grads.dv_strides, sizes, at, 0, numbers, channels, used, dv, C.value_size, C)


@gluon.jit
def load_step(
    q_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor,
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    step: gl.tensor,
    C: gl.constexpr,
) -> None:
    stage = stage_of(shared.q, step)
    ready = shared.q.ready.index(stage)
    rows = first_row + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    units, deltas, _ = row_stats(buffers, sizes, at, rows, C)
    copy_by_threads(shared.units.index(stage), units)
    copy_by_threads(shared.deltas.index(stage), deltas)
    async_copy.mbarrier_arrive(ready)
    sync_group()  # those arrivals are booked before the barrier can open
    mbarrier.expect(ready, 2 * q_desc.block_type.nbytes)
    copy_in(q_desc, [at.batch, at.head, first_row, 0], ready, shared.q.tiles.index(stage))
    copy_in(d_out_desc, [at.batch, at.head, first_row, 0], ready, shared.d_out.tiles.index(stage))


@gluon.jit
def add_to_dq(
    buffers: Buffers, sizes: Sizes, shared: Shared, at: Head, first_row: gl.tensor, step: gl.tensor, C: gl.constexpr
) -> None:
    BANDS: gl.constexpr = C.block_d // BAND
    bands = reinterpret(shared.k, shared.k.dtype, [GROUPS * BANDS, ROWS, BAND], shared.k.layout)
    halves = reinterpret(shared.d_scores.tiles, shared.k.dtype, [2 * GROUPS, ROWS, ROWS], shared.k.layout)
    first = stage_of(shared.d_scores, step) * GROUPS
    left, right = halves.index(first).permute((1, 0)), halves.index(first + 1).permute((1, 0))
    places = gl.arange(0, ROWS * BAND, gl.BlockedLayout([4], [32], [4], [0]))
    sums = step_sums(buffers, sizes, at, first_row, C)
    # The bound is hidden from the compiler, which would unroll the loop and run out of registers.
    for band in tl.range(gl.minimum(sizes.keys, 0), BANDS, disable_licm=True):
        dq = gl.zeros([ROWS, BAND], gl.float32, accumulator_layout(BAND))
        dq = warpgroup_mma(left, bands.index(band), dq, use_acc=False, is_async=True)
        dq = warpgroup_mma_wait(0, deps=[warpgroup_mma(right, bands.index(BANDS + band), dq, is_async=True)])
        dq = gl.convert_layout(in_register_order(dq), places.type.layout, True)
        gl.atomic_add(sums + band * ROWS * BAND + places, dq, sem="relaxed")
    ones = shared.ones.permute((1, 0))
    excess = warpgroup_mma(left, ones, gl.zeros([ROWS, 8], gl.float32, accumulator_layout(8)), is_async=True)
    excess = gl.max(warpgroup_mma_wait(0, deps=[warpgroup_mma(right, ones, excess, is_async=True)]), 1)
    release(shared.d_scores, step)
    gl.atomic_add(sums + ROWS * C.block_d + gl.arange(0, ROWS, excess.type.layout), excess, sem="relaxed")


@gluon.jit
def sum_query_gradients(
    q_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor,
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    shared: Shared,
    C: gl.constexpr,
) -> None:
    AHEAD: gl.constexpr = C.stages - 1
    at, tile = locate_keys(buffers, sizes, grads, gl.program_id(0), C)
    first_step = 0
    for member in tl.range(sizes.group, disable_licm=True):
        head = with_heads(at, at.head + member, at.k_len)
        schedule = schedule_rows(buffers, sizes, head, tile, C)
        steps = schedule.full + schedule.partial
        for coming in tl.range(steps + AHEAD, disable_licm=True):
            index = coming - AHEAD
            if index >= 0:
                await_ready(shared.d_scores, first_step + index)
            if coming < steps:
                first_row = first_row_of(schedule, coming, C)
                load_step(q_desc, d_out_desc, buffers, sizes, shared, head, first_row, first_step + coming, C)
            if index >= 0:
                add_to_dq(buffers, sizes, shared, head, first_row_of(schedule, index, C), first_step + index, C)
        first_step += steps


@gluon.jit
def hopper_gradients(
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    q_desc: tma.tensor_descriptor,
    d_out_desc: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    ready = make_barriers(C.stages, 1)
    ones = gl.full([8, ROWS], 1.0, q_desc.dtype, row_layout(ROWS))
    shared = Shared(
        gl.allocate_shared_memory(q_desc.dtype, [GROUPS, ROWS, C.block_d], layout),
        gl.allocate_shared_memory(q_desc.dtype, [GROUPS, ROWS, C.block_d], layout),
        Ring(make_tiles(q_desc, C.stages, ROWS, C.block_d), ready, ready),
        Ring(make_tiles(d_out_desc, C.stages, ROWS, C.block_d), ready, ready),
        gl.allocate_shared_memory(gl.float32, [C.stages, ROWS], FLAT),
        gl.allocate_shared_memory(gl.float32, [C.stages, ROWS], FLAT),
        make_ring(gl.allocate_shared_memory(q_desc.dtype, [2, GROUPS * ROWS, ROWS], layout), 1, GROUPS),
        gl.allocate_shared_memory(q_desc.dtype, ones.shape, layout, ones),
    )
    fence_async_shared()
    follow_previous_kernel(C)
    gl.warp_specialize(
        [
            (sum_key_gradients, (buffers, sizes, grads, shared, gl.constexpr(0), C)),
            (sum_key_gradients, (buffers, sizes, grads, shared, gl.constexpr(1), C)),
            (sum_query_gradients, (q_desc, d_out_desc, buffers, sizes, grads, shared, C)),
        ],
        [4, 4],
        [216, 72],
    )
