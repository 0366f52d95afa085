"""16-bit attention of many queries to a short prompt: the keys are loaded once, and the queries stream past them."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .exact import Sums, attend_exactly, empty_sums, store_rows, value_level
from .heads import Head, load_keys, load_queries, load_values, open_share, share_of
from .masks import key_is_used, masked_logits, score_gain, used_span
from .numerics import LOG2_E, dot16, narrow
from .softmax import weigh_scores


@triton.jit
def stream_rows(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first_key: tl.tensor,
    key_count: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Store the rows, and return whether they can be trusted."""
    steps = tl.arange(0, C.held_keys)
    used = key_is_used(buffers, sizes, at, first_key + steps, C)
    k = load_keys(buffers, sizes, at, first_key, steps, used, C)
    v = load_values(buffers, sizes, at, first_key, steps, used, C)
    level = value_level(buffers, sizes, at, first_key, key_count, C)
    # All rows have the same mask.
    row = tl.zeros([1], tl.int32)
    bias, _ = masked_logits(buffers, sizes, at, row, first_key + steps, tl.zeros([C.held_keys], tl.float32), 0.0, C)
    gain = tl.sum(score_gain(buffers, sizes, at, row, tl.full([1], LOG2_E, tl.float32) * sizes.scale, C), 0)
    margins = tl.zeros([C.block_m], tl.float32)
    for start in range(first_row, end_row, C.block_m):
        rows = start + tl.arange(0, C.block_m)
        logits = dot16(load_queries(buffers, sizes, at, rows, C), tl.trans(k)) * gain + bias[None, :]
        empty = empty_sums(C.block_m, C.block_v)
        weights, peak, unit, _carry = weigh_scores(logits, 0, empty.total + 1, empty.peak, empty.unit, "exact")
        sums = Sums(dot16(narrow(weights, v.dtype), v), tl.sum(weights, 1), peak, unit)
        margins += store_rows(buffers, sizes, at, rows, sums, level, C)
    return tl.sum(margins, 0) >= 0


@triton.jit
def few_keys_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """One share of a head's rows. Only the GPU knows whether a mask leaves few enough keys."""
    at, share = open_share(buffers, sizes, C)
    first_row, end_row = share_of(sizes, share, at.q_rows, C.block_m)
    first_key, key_count = used_span(buffers, sizes, at, C)
    is_done = key_count <= C.held_keys
    if is_done:
        is_done = stream_rows(buffers, sizes, at, first_row, end_row, first_key, key_count, C)
    if not is_done:
        tl.debug_barrier()  # other threads may have stored to the same rows
        for start in range(first_row, end_row, C.block_m):
            attend_exactly(buffers, sizes, at, start, layer, C)
