"""The one pass over K and V before 8-bit attention: it quantises them, and computes the guard's rows exactly."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .exact import add_tile, empty_sums
from .guard import PROBE_ROWS, probe_rows, probe_slots
from .heads import load_keys, load_queries, load_values, open_head
from .masks import key_is_used
from .numerics import await_previous_kernel, narrow
from .quantise import sample_stats, store_stats, store_tile


@triton.jit
def prepare_tiles(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """One chunk of one query head's keys. The heads of a group take turns to quantise the tiles they share."""
    await_previous_kernel(C)
    head = tl.program_id(0) % sizes.heads
    chunk = tl.program_id(0) // sizes.heads % sizes.chunks
    at = open_head(buffers, sizes, tl.program_id(0) // sizes.heads // sizes.chunks, head, C)
    picks = tl.arange(0, PROBE_ROWS)
    rows = probe_rows(at, picks)
    q = load_queries(buffers, sizes, at, rows, C)
    stats = sample_stats(buffers, sizes, at, C)
    if (chunk == 0) & (head % sizes.group == 0):
        store_stats(buffers, sizes, at, stats)

    sums = empty_sums(PROBE_ROWS, C)
    steps = tl.arange(0, C.block_n)
    for tile in range(chunk, tl.cdiv(at.k_len, C.block_n), sizes.chunks):
        first = tile * C.block_n
        used = key_is_used(buffers, sizes, at, first + steps, C)
        k = load_keys(buffers, sizes, at, first, steps, used, C)
        v = load_values(buffers, sizes, at, first, steps, used, C)
        if tile // sizes.chunks % sizes.group == head % sizes.group:
            store_tile(buffers, at.k_slot + tile, k, v, used, stats, C)
        sums = add_tile(buffers, sizes, at, rows, first + steps, q, k, v, sums, True, C)

    slots = probe_slots(sizes, at, chunk, picks)
    mean = tl.where((sums.total == 0)[:, None], 0.0, sums.weighted * (1 / sums.total)[:, None])
    pointers = buffers.probe_out + slots[:, None] * C.block_v + tl.arange(0, C.block_v)[None, :]
    tl.store(pointers, narrow(mean, tl.bfloat16))
    tl.store(buffers.probe_lse + slots, sums.unit + tl.log2(sums.total))
