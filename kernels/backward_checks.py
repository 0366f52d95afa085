"""The kernels around Hopper's one-sweep backward pass, which takes each row's softmax terms from the forward pass.

The sweep also sums each row's dS, which is 0 if those terms are right. A head where that shows too large an error
is redone by the two portable kernels.
"""

import triton
import triton.language as tl

from .arguments import Buffers, Gradients, Sizes
from .backward_keys import store_key_gradients
from .backward_rows import guess_delta, store_dq, store_query_gradients
from .backward_terms import WEIGHT_UNIT, gradient_scale, load_d_out, row_stats
from .heads import Head, head_number, kv_number, load_queries, locate_rows, row_offset
from .masks import best_bias, row_has_keys, schedule_tiles
from .numerics import INF, LOG2_E, any_of, await_previous_kernel, follow_previous_kernel, widen
from .softmax import FP16_CEILING
from .statistics import spread_over

STEP = tl.constexpr(64)
SAMPLED_QUERIES = tl.constexpr(16)
# Above this, float32's rounding of a log-sum-exp shows in the weights.
LARGEST_LSE = tl.constexpr(2.0**12)
# The sweep does not learn how sharp a row is. At this weight for its heaviest key, the sharpest stay within the bound.
HEAVIEST = tl.constexpr(0.45)


@triton.jit
def step_sums(buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A step of rows has its sums of dQ, `in_register_order`, and then its sums of dS."""
    steps = tl.cdiv(sizes.queries, C.plan_rows) * (C.plan_rows // STEP)
    return buffers.dq_sums + (head_number(sizes, at) * steps + first_row // STEP) * (STEP * (C.block_d + 1))


@triton.jit
def margins_of(buffers: Buffers, head: tl.tensor) -> tl.tensor:
    """A head has a margin of error for dQ, then one for dK. Of a key head's, only the first head's is for dK."""
    return buffers.evidence + 2 * head


@triton.jit
def add_to_dk_margin(buffers: Buffers, sizes: Sizes, at: Head, margin: tl.tensor) -> None:
    tl.atomic_add(margins_of(buffers, kv_number(sizes, at) * sizes.group) + 1, margin, sem="relaxed")


@triton.jit
def in_register_order(dq: tl.tensor) -> tl.tensor:
    """A product's result, flat, as its threads hold it: a warp then adds to 512 bytes in a row."""
    return dq.reshape(4, 2, 8, dq.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(STEP * dq.shape[1])


@triton.jit
def from_register_order(flat: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = flat.shape[0] // STEP
    return flat.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(STEP, WIDTH)


@triton.jit
def load_lse(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, has_keys: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Without the row's best bias. NaN where it is too large to use, or where the forward pass left none."""
    lse = tl.load(buffers.lse + row_offset(sizes, at, C) + rows, has_keys, 0.0)
    lse = tl.where(tl.abs(lse) < LARGEST_LSE, lse, float("nan"))
    return lse - best_bias(buffers, sizes, at, rows, C) if C.additive else lse


@triton.jit
def open_rows(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    """Store one step's softmax terms, and clear its sums."""
    follow_previous_kernel(C)
    PARTS: tl.constexpr = C.plan_rows // STEP
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0) // PARTS, C.plan_rows, C)
    first_row += tl.program_id(0) % PARTS * STEP
    rows = first_row + tl.arange(0, STEP)
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    delta = guess_delta(buffers, sizes, grads, at, rows, has_keys, load_d_out(grads, at, rows, has_keys, C), C)
    unit = load_lse(buffers, sizes, at, rows, has_keys, C) * LOG2_E - FP16_CEILING
    unit_pointers, delta_pointers, _ = row_stats(buffers, sizes, at, rows, C)
    tl.store(unit_pointers, tl.where(has_keys, unit, INF))
    tl.store(delta_pointers, delta)
    sums = step_sums(buffers, sizes, at, first_row, C)
    tl.store(sums + tl.arange(0, STEP * C.block_d), 0.0)
    tl.store(sums + STEP * C.block_d + tl.arange(0, STEP), 0.0)
    if first_row == 0:
        tl.store(margins_of(buffers, head_number(sizes, at)) + tl.arange(0, 2), 0.0)


@triton.jit
def close_rows(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    """Store one step's dQ, and add to its head's margins of error."""
    follow_previous_kernel(C)
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0), STEP, C)
    steps = tl.arange(0, STEP)
    rows = first_row + steps
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    share = 1 / WEIGHT_UNIT / gradient_scale(buffers, sizes, at, C)
    sums = step_sums(buffers, sizes, at, first_row, C)
    dq = from_register_order(tl.load(sums + tl.arange(0, STEP * C.block_d))) * share
    miss = tl.where(has_keys, tl.load(sums + STEP * C.block_d + steps) * share, 0.0)
    delta_pointers = row_stats(buffers, sizes, at, rows, C)[1]
    tl.store(delta_pointers, tl.load(delta_pointers) + miss)
    schedule = schedule_tiles(buffers, sizes, at, first_row, STEP, C)
    margin = store_dq(buffers, sizes, grads, at, rows, schedule, dq, miss, HEAVIEST, C)
    if C.banded:  # the sweep may have read a row that has no keys, and with it NaN
        was_read = (rows < at.q_len) & (schedule.full + schedule.partial > 0)
        margin = tl.where(any_of(was_read & ~has_keys), -INF, margin)
    tl.atomic_add(margins_of(buffers, head_number(sizes, at)), margin, sem="relaxed")

    # At worst, a row has added its miss times its query to one key's dK.
    sampled = first_row + spread_over(tl.minimum(at.q_len - first_row, STEP), SAMPLED_QUERIES)
    q = widen(
        load_queries(buffers, sizes, at, tl.where(row_has_keys(buffers, sizes, at, sampled, C), sampled, at.q_len), C)
    )
    add_to_dk_margin(buffers, sizes, at, tl.sum(miss * miss, 0) * tl.sum(q * q) * (-1 / SAMPLED_QUERIES))


@triton.jit
def is_in_doubt(pointer: tl.tensor) -> tl.tensor:
    margin = tl.load(pointer)
    return ~((margin >= 0) & (margin < INF))


@triton.jit
def redo_query_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    follow_previous_kernel(C)
    blocks = tl.cdiv(sizes.queries, C.block_m)
    for block in range(tl.program_id(0), sizes.batch * sizes.heads * blocks, tl.num_programs(0)):
        if is_in_doubt(margins_of(buffers, block // blocks)):
            store_query_gradients(buffers, sizes, grads, tl.cast(block, tl.int32), C)


@triton.jit
def redo_key_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    await_previous_kernel(C)
    tiles = tl.cdiv(sizes.keys, C.block_n)
    for block in range(tl.program_id(0), sizes.batch * sizes.heads // sizes.group * tiles, tl.num_programs(0)):
        margins = margins_of(buffers, block // tiles * sizes.group)
        doubts = 0
        for place in range(2 * sizes.group):
            doubts += is_in_doubt(margins + place).to(tl.int32)
        if doubts > 0:
            store_key_gradients(buffers, sizes, grads, tl.cast(block, tl.int32), C)
