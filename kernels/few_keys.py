"""16-bit attention of many queries to a short prompt: the keys are loaded once, and the queries stream past them."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .exact import Sums, attend_exactly, store_rows, value_level
from .heads import Head, load_keys, load_queries, load_values, open_share, share_of
from .masks import key_is_used, masked_logits, score_gain, used_span
from .numerics import LOG2_E, dot16, narrow
from .softmax import LOWEST, weigh_scores


class Held(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    bias: tl.tensor  # all rows have the same mask


@triton.jit
def hold_keys(buffers: Buffers, sizes: Sizes, at: Head, first: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> Held:
    steps = tl.arange(0, COUNT)
    used = key_is_used(buffers, sizes, at, first + steps, C)
    zeros = tl.zeros([COUNT], tl.float32)
    bias, _ = masked_logits(buffers, sizes, at, tl.zeros([1], tl.int32), first + steps, zeros, 0.0, C)
    k, v = load_keys(buffers, sizes, at, first, steps, used, C), load_values(buffers, sizes, at, first, steps, used, C)
    return Held(k, v, bias[None, :])


@triton.jit
def stream_rows(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    first_row: tl.tensor,
    end_row: tl.tensor,
    first_key: tl.tensor,
    key_count: tl.tensor,
    KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Store the rows, and return whether they can be trusted. `KEYS` is a power of two, or 96 in two parts."""
    REST: tl.constexpr = 32 if KEYS == 96 else 0
    held = hold_keys(buffers, sizes, at, first_key, KEYS - REST, C)
    if REST > 0:
        rest = hold_keys(buffers, sizes, at, first_key + KEYS - REST, REST, C)
    level = value_level(buffers, sizes, at, first_key, key_count, C)
    row = tl.zeros([1], tl.int32)
    gain = tl.sum(score_gain(buffers, sizes, at, row, tl.full([1], LOG2_E, tl.float32) * sizes.scale, C), 0)
    margins = tl.zeros([C.block_m], tl.float32)
    for start in range(first_row, end_row, C.block_m):
        rows = start + tl.arange(0, C.block_m)
        q = load_queries(buffers, sizes, at, rows, C)
        logits = dot16(q, tl.trans(held.k)) * gain + held.bias
        peak = tl.full([C.block_m], LOWEST, tl.float32)
        if REST > 0:
            rest_logits = dot16(q, tl.trans(rest.k)) * gain + rest.bias
            peak = tl.maximum(peak, tl.max(rest_logits, 1))
        weights, peak, unit, _carry = weigh_scores(
            logits, 0, tl.full([C.block_m], 1.0, tl.float32), peak, peak, "exact"
        )
        values, total = dot16(narrow(weights, q.dtype), held.v), tl.sum(weights, 1)
        if REST > 0:
            weights = tl.exp2(rest_logits - unit[:, None])
            values, total = dot16(narrow(weights, q.dtype), rest.v, values), total + tl.sum(weights, 1)
        margins += store_rows(buffers, sizes, at, rows, Sums(values, total, peak, unit), level, C)
    return tl.sum(margins, 0) >= 0


@triton.jit
def few_keys_attention(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """One share of a head's rows. Only the GPU knows whether a mask leaves few enough keys."""
    at, share = open_share(buffers, sizes, C)
    first_row, end_row = share_of(sizes, share, at.q_rows, C.block_m)
    first_key, key_count = used_span(buffers, sizes, at, C)
    is_done = key_count <= C.held_keys
    if C.held_keys > 96 and key_count <= 96:  # CLIP's prompts have 77 tokens
        is_done = stream_rows(buffers, sizes, at, first_row, end_row, first_key, key_count, 96, C)
    elif is_done:
        is_done = stream_rows(buffers, sizes, at, first_row, end_row, first_key, key_count, C.held_keys, C)
    if not is_done:
        tl.debug_barrier()  # other threads may have stored to the same rows
        for start in range(first_row, end_row, C.block_m):
            attend_exactly(buffers, sizes, at, start, layer, C)
