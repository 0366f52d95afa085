"""Where a head's tokens lie in memory, and reading and writing them without leaving the view."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes, Strides


class Head(NamedTuple):
    """One query head of one sequence."""

    batch: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    q_start: tl.tensor  # where the sequence begins among packed tokens
    q_len: tl.tensor
    q_rows: tl.tensor  # rows of the output; those from `q_len` on are zero
    k_start: tl.tensor
    k_len: tl.tensor  # no query sees a key from here on
    k_slot: tl.tensor  # its first quantised tile


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def packed_span(offsets: tl.tensor, batch: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Start and length of a packed sequence. The host never sees the offsets, so they are kept in range here."""
    start = clamp(tl.load(offsets + batch), 0, total)
    return start, clamp(tl.load(offsets + batch + 1), start, total) - start


@triton.jit
def open_head(buffers: Buffers, sizes: Sizes, batch: tl.tensor, head: tl.tensor, C: tl.constexpr) -> Head:
    if C.packed:
        q_start, q_len = packed_span(buffers.q_lens, batch, sizes.queries)
        k_start, k_len = packed_span(buffers.kv_lens, batch, sizes.keys)
        q_rows = q_len
        # Each sequence starts a fresh tile, which costs at most one spare tile apiece.
        slot = k_start // C.block_n + batch
    else:
        q_start = batch * 0
        k_start = q_start
        q_rows = sizes.queries
        q_len = clamp(tl.load(buffers.q_lens + batch), 0, q_rows) if C.has_q_lens else q_rows
        k_len = clamp(tl.load(buffers.kv_lens + batch), 0, sizes.keys) if C.has_kv_lens else sizes.keys
        slot = batch * tl.cdiv(sizes.keys, C.block_n)
    if C.banded:
        k_len = tl.minimum(k_len, q_len + sizes.right)
    if C.packed or C.has_q_lens:
        k_len = tl.where(q_len > 0, k_len, 0)
    kv_head = head // sizes.group
    return Head(batch, head, kv_head, q_start, q_len, q_rows, k_start, k_len, kv_head * sizes.key_slots + slot)


@triton.jit
def with_heads(at: Head, head: tl.tensor, k_len: tl.tensor) -> Head:
    """`at` for other query heads of the same key head. For selected blocks, `head` has one for each row."""
    return Head(at.batch, head, at.kv_head, at.q_start, at.q_len, at.q_rows, at.k_start, k_len, at.k_slot)


@triton.jit
def locate_packed(
    offsets: tl.tensor, sizes: Sizes, tokens: tl.tensor, block: tl.tensor, UNIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence and head of the `block`-th block of `UNIT` packed tokens, and its number in the sequence."""
    slots = tokens // UNIT + sizes.batch
    slot = block % slots
    batch = block * 0
    end = sizes.batch
    while end - batch > 1:
        middle = (batch + end) // 2
        started = tl.load(offsets + middle) // UNIT + middle <= slot
        batch = tl.where(started, middle, batch)
        end = tl.where(started, end, middle)
    index = slot - clamp(tl.load(offsets + batch), 0, tokens) // UNIT - batch
    return batch, block // slots, tl.where(index < 0, slots, index)


@triton.jit
def locate_query(
    buffers: Buffers, sizes: Sizes, block: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> tuple[Head, tl.tensor]:
    """`locate_rows` for selected blocks, where the rows are one query's heads. Spare rows repeat the last head."""
    parts = (C.selected + ROWS - 1) // ROWS
    query = block // parts % sizes.queries
    first_head = block // parts // sizes.queries * C.selected
    at = open_head(buffers, sizes, first_head // sizes.heads, first_head % sizes.heads, C)
    heads = at.head + tl.minimum(block % parts * ROWS + tl.arange(0, ROWS), C.selected - 1)
    return with_heads(at, heads, tl.minimum(at.k_len, query + 1 + sizes.right)), query


@triton.jit
def locate_rows(
    buffers: Buffers, sizes: Sizes, block: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr
) -> tuple[Head, tl.tensor]:
    """The head and first row of the `block`-th block of `ROWS` query rows."""
    if C.selected:
        at, first_row = locate_query(buffers, sizes, block, ROWS, C)
    else:
        if C.packed:
            batch, head, index = locate_packed(buffers.q_lens, sizes, sizes.queries, block, ROWS)
        else:
            blocks = tl.cdiv(sizes.queries, ROWS)
            batch, head, index = block // blocks // sizes.heads, block // blocks % sizes.heads, block % blocks
            if C.banded:
                index = blocks - 1 - index  # later rows see more keys, so they start first
        at, first_row = open_head(buffers, sizes, batch, head, C), index * ROWS
    return at, first_row


@triton.jit
def rows_from(first_row: tl.tensor, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The query of each row of a block."""
    return first_row + (tl.zeros([ROWS], tl.int32) if C.selected else tl.arange(0, ROWS))


@triton.jit
def open_share(buffers: Buffers, sizes: Sizes, C: tl.constexpr) -> tuple[Head, tl.tensor]:
    """This program's head, and which it is of the `sizes.shares` programs that work on that head."""
    rest = tl.program_id(0) // sizes.heads
    return open_head(buffers, sizes, rest // sizes.shares, tl.program_id(0) % sizes.heads, C), rest % sizes.shares


@triton.jit
def share_of(sizes: Sizes, share: tl.tensor, tokens: tl.tensor, UNIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of one share of `tokens`, in whole `UNIT`s."""
    length = tl.cdiv(tl.cdiv(tokens, UNIT), sizes.shares) * UNIT
    return share * length, tl.minimum(share * length + length, tokens)


@triton.jit
def head_number(sizes: Sizes, at: Head) -> tl.tensor:
    return (at.batch * sizes.heads + at.head).to(tl.int64)


@triton.jit
def kv_number(sizes: Sizes, at: Head) -> tl.tensor:
    return (at.batch * (sizes.heads // sizes.group) + at.kv_head).to(tl.int64)


@triton.jit
def row_offset(sizes: Sizes, at: Head, C: tl.constexpr) -> tl.tensor:
    """Where the head begins in a buffer with one number per query row."""
    head = at.head.to(tl.int64) if C.packed else head_number(sizes, at)
    return head * sizes.queries + at.q_start


@triton.jit
def token_pointers(
    base: tl.tensor,
    strides: Strides,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """[tokens, channels] pointers, counting tokens from `first`. Strides are 64-bit, so no offset wraps."""
    start = base + batch * strides.batch + first * strides.token
    offsets = tokens * strides.token
    if C.selected:  # there may be a head for each token
        offsets += head * strides.head
    else:
        start += head * strides.head
    steps = channels if C.aligned else channels * strides.channel
    return start + (offsets[:, None] + steps[None, :])


@triton.jit
def within(wanted: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The [tokens, channels] predicate of a load or store: wanted tokens, and channels below `SIZE`."""
    inside = wanted[:, None]
    if channels.shape[0] > SIZE:
        inside = inside & (channels < SIZE)[None, :]
    return inside


@triton.jit
def load_rows(
    base: tl.tensor,
    strides: Strides,
    at: Head,
    rows: tl.tensor,
    channels: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Rows of a tensor that has one for each query, with zeros for those not `wanted`."""
    pointers = token_pointers(base, strides, at.batch, at.head, at.q_start, rows, channels, C)
    return tl.load(pointers, within(wanted, channels, SIZE), 0.0)


@triton.jit
def load_queries(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_rows(buffers.q, sizes.q, at, rows, tl.arange(0, C.block_d), rows < at.q_len, C.head_size, C)


@triton.jit
def load_keys(
    buffers: Buffers, sizes: Sizes, at: Head, first: tl.tensor, steps: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Keys `first + steps`, with zeros for those not `wanted`."""
    channels = tl.arange(0, C.block_d)
    pointers = token_pointers(buffers.k, sizes.k, at.batch, at.kv_head, at.k_start + first, steps, channels, C)
    return tl.load(pointers, within(wanted, channels, C.head_size), 0.0)


@triton.jit
def load_values(
    buffers: Buffers, sizes: Sizes, at: Head, first: tl.tensor, steps: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, C.block_v)
    pointers = token_pointers(buffers.v, sizes.v, at.batch, at.kv_head, at.k_start + first, steps, channels, C)
    return tl.load(pointers, within(wanted, channels, C.value_size), 0.0)


@triton.jit
def output_rows(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(buffers.row_order + row_offset(sizes, at, C) + rows, rows < at.q_rows, 0) if C.regrouped else rows


@triton.jit
def load_output(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, channels: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    rows = output_rows(buffers, sizes, at, rows, C)
    return load_rows(buffers.out, sizes.out, at, rows, channels, wanted, C.value_size, C)


@triton.jit
def store_output(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, channels: tl.tensor, out: tl.tensor, C: tl.constexpr
) -> None:
    places = output_rows(buffers, sizes, at, rows, C)
    pointers = token_pointers(buffers.out, sizes.out, at.batch, at.head, at.q_start, places, channels, C)
    tl.store(pointers, out, within(rows < at.q_rows, channels, C.value_size))


@triton.jit
def store_lse(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, lse: tl.tensor, C: tl.constexpr) -> None:
    tl.store(buffers.lse + row_offset(sizes, at, C) + rows, lse, rows < at.q_rows)
