"""Copy the tokens into their new order, and take the means that stand for runs of them.

The copies of K and V start with `sizes.summaries` places for summary tokens.
"""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Plan, Sizes
from .heads import Head, head_number, kv_number, load_keys, load_queries, load_values, open_head, within
from .numerics import LOG2_E, dot16, follow_previous_kernel, is_finite, narrow, widen
from .softmax import LOWEST

RUN = tl.constexpr(constants.RUN)
CHOICE_KEYS = tl.constexpr(constants.CHOICE_KEYS)
CENTRE_ROWS = tl.constexpr(constants.CENTRE_ROWS)
CENTRE_SLOTS = tl.constexpr(constants.CENTRE_SLOTS)
MEANS = tl.constexpr(16)  # the fewest rows that a product can have
SHARPNESS = tl.constexpr(0.7)  # of the mean query's weights: at 1 they would suit it better, and other queries worse


@triton.jit
def choosable_keys(plan: Plan, at: Head) -> tl.tensor:
    """The plain keys that fill whole tiles. All keys after them are computed exactly."""
    return tl.load(plan.plain_keys + at.batch) // CHOICE_KEYS * CHOICE_KEYS


@triton.jit
def belongs_to_mean(LENGTH: tl.constexpr) -> tl.tensor:
    """Row i is the mean of a run's i-th `LENGTH` tokens."""
    return tl.arange(0, MEANS)[:, None] == tl.arange(0, RUN)[None, :] // LENGTH


@triton.jit
def means_of(x: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return dot16(narrow(tl.where(belongs_to_mean(LENGTH), 1 / LENGTH, 0.0), x.dtype), x)


@triton.jit
def store_tokens(base: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, x: tl.tensor, SIZE: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])
    tl.store(base + tokens[:, None] * SIZE + channels[None, :], x, within(wanted, channels, SIZE))


@triton.jit
def store_centres(sizes: Sizes, plan: Plan, at: Head, k: tl.tensor, C: tl.constexpr) -> None:
    """A piece is judged by its keys as the mean query weighs them. In a plain mean, an attention sink would vanish."""
    steps = tl.arange(0, MEANS)
    pointers = plan.mean_queries + kv_number(sizes, at) * C.block_d + tl.arange(0, C.block_d)
    logits = dot16(tl.broadcast_to(tl.load(pointers)[None, :], (MEANS, C.block_d)), tl.trans(k))
    logits = tl.where(belongs_to_mean(C.piece), logits * (sizes.scale * (LOG2_E * SHARPNESS)), LOWEST)
    logits -= tl.max(logits, 1)[:, None]
    weights = tl.exp2(logits)
    total = tl.sum(weights, 1)
    pieces, wanted = tl.program_id(0).to(tl.int64) * (RUN // C.piece) + steps, steps < RUN // C.piece
    tl.store(plan.entropies + pieces, tl.log2(total) - tl.sum(weights * logits, 1) / total, wanted)
    centres = dot16(narrow(weights, k.dtype), k) / total[:, None]
    store_tokens(plan.k_centres, pieces, wanted, narrow(centres, k.dtype), C.block_d)


@triton.jit
def gather_keys(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """One run of one key head, with zeros for hidden keys."""
    follow_previous_kernel(C)
    head = tl.program_id(0) // sizes.summaries * sizes.group
    at = open_head(buffers, sizes, head // sizes.heads, head % sizes.heads, C)
    first = tl.program_id(0) % sizes.summaries * RUN
    places = first + tl.arange(0, RUN)
    order = plan.key_order + kv_number(sizes, at) * sizes.keys
    keys = tl.load(order + places, places < at.k_len, 0)
    k = load_keys(buffers, sizes, at, 0, keys, places < at.k_len, C)
    v = load_values(buffers, sizes, at, 0, keys, places < at.k_len, C)
    start = kv_number(sizes, at) * (sizes.summaries + sizes.keys)
    store_tokens(plan.k_copy, start + sizes.summaries + places, places < sizes.keys, k, C.head_size)
    store_tokens(plan.v_copy, start + sizes.summaries + places, places < sizes.keys, v, C.value_size)

    if first >= choosable_keys(plan, at):
        # No query sees this run's summary, but its tile is quantised: a real key keeps the tile's range.
        keys = tl.load(order + places * 0)
        k = load_keys(buffers, sizes, at, 0, keys, places * 0 < at.k_len, C)
        v = load_values(buffers, sizes, at, 0, keys, places * 0 < at.k_len, C)
    steps = tl.arange(0, MEANS)
    summary = start + first // RUN + steps
    store_tokens(plan.k_copy, summary, steps == 0, narrow(means_of(k, RUN), k.dtype), C.head_size)
    store_tokens(plan.v_copy, summary, steps == 0, narrow(means_of(v, RUN), v.dtype), C.value_size)
    store_centres(sizes, plan, at, k, C)


@triton.jit
def gather_queries(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """One run of one query head. A block of rows has `CENTRE_SLOTS` places for its centres."""
    follow_previous_kernel(C)
    runs = tl.cdiv(sizes.queries, RUN)
    head = tl.program_id(0) // runs
    at = open_head(buffers, sizes, head // sizes.heads, head % sizes.heads, C)
    first = tl.program_id(0) % runs * RUN
    places = first + tl.arange(0, RUN)
    if C.regrouped:
        start = head_number(sizes, at) * sizes.queries
        rows = tl.where(places < at.q_len, tl.load(plan.query_order + start + places, places < at.q_len, 0), at.q_len)
        q = load_queries(buffers, sizes, at, rows, C)
        store_tokens(plan.q_copy, start + places, places < at.q_len, q, C.head_size)
    else:
        q = load_queries(buffers, sizes, at, places, C)
    steps = tl.arange(0, MEANS)
    rows_left = at.q_len - first - steps * CENTRE_ROWS
    centres = means_of(tl.where(is_finite(widen(q)), q, tl.zeros_like(q)), CENTRE_ROWS)
    centres /= tl.minimum(rows_left / CENTRE_ROWS, 1.0)[:, None]
    block = head_number(sizes, at) * tl.cdiv(sizes.queries, C.plan_rows) + first // C.plan_rows
    slots = block * CENTRE_SLOTS + first % C.plan_rows // CENTRE_ROWS + steps
    wanted = (steps < RUN // CENTRE_ROWS) & (rows_left > 0)
    store_tokens(plan.q_centres, slots, wanted, narrow(centres, q.dtype), C.block_d)
