"""The second half of the backward pass: dK and dV. Each program owns what it stores, so no sum depends on timing."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Gradients, Sizes, Strides
from .backward_terms import WEIGHT_UNIT, gradient_scale, score_gradients
from .heads import Head, kv_number, load_keys, load_values, locate_packed, open_head, token_pointers, with_heads, within
from .masks import Schedule, banded_schedule, key_is_used, listed_schedule, schedule_entry
from .numerics import dot16, narrow
from .tile_lists import VISIBLE, plane_kinds, row_list


class Keys(NamedTuple):
    """What stays the same throughout a pass over the rows."""

    numbers: tl.tensor
    k: tl.tensor
    v: tl.tensor
    scale: tl.tensor  # see `gradient_scale`


@triton.jit
def choosers_of(
    sizes: Sizes, grads: Gradients, at: Head, tile: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The list of the queries that selected a tile's block, and its length."""
    blocks = tl.cdiv(sizes.keys, C.block_keys)
    starts = grads.first_choosers + kv_number(sizes, at) * (blocks + 1) + tile * C.block_n // C.block_keys
    return grads.choosers + tl.load(starts), (tl.load(starts + 1) - tl.load(starts)).to(tl.int32)


@triton.jit
def locate_keys(
    buffers: Buffers, sizes: Sizes, grads: Gradients, block: tl.tensor, C: tl.constexpr
) -> tuple[Head, tl.tensor]:
    """The `block`-th tile of keys: the first query head of its key head, and its number."""
    if C.packed:
        batch, kv_head, tile = locate_packed(buffers.kv_lens, sizes, sizes.keys, block, C.block_n)
    else:
        tiles = tl.cdiv(sizes.keys, C.block_n)
        kv_heads = sizes.heads // sizes.group
        if C.selected:  # the first blocks are chosen most, so they start first
            plane, tile = block % (sizes.batch * kv_heads), block // (sizes.batch * kv_heads)
        else:
            plane, tile = block // tiles, block % tiles
        batch, kv_head = plane // kv_heads, plane % kv_heads
    at = open_head(buffers, sizes, batch, kv_head * sizes.group, C)
    if C.selected:
        choosers, count = choosers_of(sizes, grads, at, tile, C)
        seen = tl.where(count > 0, tl.load(choosers + count - 1, count > 0, 0) + 1 + sizes.right, 0)
        at = with_heads(at, at.head, tl.minimum(at.k_len, seen))
    return at, tile


@triton.jit
def schedule_rows(buffers: Buffers, sizes: Sizes, at: Head, tile: tl.tensor, C: tl.constexpr) -> Schedule:
    """The steps of rows that see a tile. Unused keys need no mask, as they only spoil their own gradients."""
    first_key = tile * C.block_n
    if C.plan_per_row:
        schedule = listed_schedule(
            row_list(buffers, sizes, at, tile, C), first_key < at.k_len, sizes.queries, C.row_step
        )
    else:
        length = tl.where(first_key < at.k_len, at.q_len, 0)
        full_length = length + C.row_step - 1
        if C.mask != "":
            kind = tl.load(plane_kinds(buffers, sizes, at, C) + tile, first_key < at.k_len, 0)
            length = tl.where(kind & VISIBLE != 0, length, 0)
            full_length = tl.where(kind == VISIBLE, full_length, 0)
        last_key = tl.minimum(first_key + C.block_n, at.k_len) - 1
        schedule = banded_schedule(first_key, last_key, sizes.right, sizes.left, length, full_length, C.row_step, C)
    return schedule


@triton.jit
def add_rows(
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    at: Head,
    rows: tl.tensor,
    keys: Keys,
    dk: tl.tensor,
    dv: tl.tensor,
    PARTIAL: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    weights, d_scores, q, d_out = score_gradients(
        buffers, sizes, grads, at, rows, keys.numbers, keys.k, keys.v, keys.scale, PARTIAL, C
    )
    dv = dot16(narrow(weights, q.dtype), d_out, dv)
    return dot16(narrow(d_scores, q.dtype), q, dk), dv


@triton.jit
def store_keys(
    base: tl.tensor,
    strides: Strides,
    sizes: Sizes,
    at: Head,
    share: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    used: tl.tensor,
    gradient: tl.tensor,
    SIZE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    batch = share if C.packed else share * sizes.batch + at.batch
    pointers = token_pointers(base, strides, batch, at.kv_head, at.k_start, keys, channels, C)
    inside = keys < (at.k_len if C.packed else sizes.keys)
    tl.store(pointers, tl.where(used[:, None], gradient, 0.0), within(inside, channels, SIZE))


@triton.jit
def store_key_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, program: tl.tensor, C: tl.constexpr) -> None:
    """One tile of keys, over one share of the rows of each query head that it serves."""
    shares = sizes.shares if C.shared_tiles else 1
    share = program % shares
    at, tile = locate_keys(buffers, sizes, grads, program // shares, C)
    numbers = tile * C.block_n + tl.arange(0, C.block_n)
    used = key_is_used(buffers, sizes, at, numbers, C)
    k, v = load_keys(buffers, sizes, at, 0, numbers, used, C), load_values(buffers, sizes, at, 0, numbers, used, C)
    keys = Keys(numbers, k, v, gradient_scale(buffers, sizes, at, C))
    dk = tl.zeros([C.block_n, C.block_d], tl.float32)
    dv = tl.zeros([C.block_n, C.block_v], tl.float32)
    steps = tl.arange(0, C.row_step)
    if C.selected:
        choosers, count = choosers_of(sizes, grads, at, tile, C)
        for step in range(share, tl.cdiv(count * C.selected, C.row_step), shares):
            start = step * C.row_step
            places = (start + steps) // C.selected
            rows = tl.where(places < count, tl.load(choosers + places, places < count, 0), at.q_len)
            heads = with_heads(at, at.kv_head * C.selected + (start + steps) % C.selected, at.k_len)
            dk, dv = add_rows(buffers, sizes, grads, heads, rows, keys, dk, dv, True, C)
    else:
        for member in range(sizes.group):
            head = with_heads(at, at.head + member, at.k_len)
            schedule = schedule_rows(buffers, sizes, head, tile, C)
            for index in range(share, schedule.full, shares):
                rows = schedule_entry(schedule, index, False, C.plan_per_row) * C.row_step + steps
                dk, dv = add_rows(buffers, sizes, grads, head, rows, keys, dk, dv, False, C)
            if C.mask != "" or C.banded:
                for index in range(share, schedule.partial, shares):
                    rows = schedule_entry(schedule, index, True, C.plan_per_row) * C.row_step + steps
                    dk, dv = add_rows(buffers, sizes, grads, head, rows, keys, dk, dv, True, C)
    dk *= sizes.scale / WEIGHT_UNIT / keys.scale
    channels, dk = tl.arange(0, C.block_d), narrow(dk, grads.dk.dtype.element_ty)
    store_keys(grads.dk, grads.dk_strides, sizes, at, share, numbers, channels, used, dk, C.head_size, C)
    dv *= 1 / WEIGHT_UNIT
    channels, dv = tl.arange(0, C.block_v), narrow(dv, grads.dv.dtype.element_ty)
    store_keys(grads.dv, grads.dv_strides, sizes, at, share, numbers, channels, used, dv, C.value_size, C)


@triton.jit
def key_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    store_key_gradients(buffers, sizes, grads, tl.program_id(0), C)
