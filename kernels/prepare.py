"""The one pass over K and V before 8-bit attention. It writes them as whole tiles, with zeros for unused keys."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head, load_values, open_head, token_pointers
from .masks import key_is_used
from .numerics import (
    ROUNDER_BITS,
    dot16,
    follow_previous_kernel,
    larger,
    largest_size,
    narrow,
    subtract16,
    widen,
)
from .quantise import (
    K_MEAN,
    ROTATION,
    V_MEAN,
    V_SIZE,
    balance_pointer,
    hadamard,
    stats_pointer,
    step_size,
    tile_pointers,
)
from .softmax import key_at_operand_place
from .statistics import store_key_stats, store_value_stats


@triton.jit
def quantise_keys(buffers: Buffers, sizes: Sizes, at: Head, first_tile: tl.tensor, C: tl.constexpr) -> None:
    BLOCKS: tl.constexpr = (C.head_size + ROTATION - 1) // ROTATION
    store_key_stats(buffers, sizes, at, C)
    tl.debug_barrier()
    columns = tl.arange(0, ROTATION)
    turns = ()  # type: tuple[tl.tensor, ...]
    means = ()  # type: tuple[tl.tensor, ...]
    for block in tl.static_range(BLOCKS):
        balance = widen(tl.load(balance_pointer(buffers, sizes, at) + block * ROTATION + columns))
        turn = narrow(hadamard(columns, columns) / balance[:, None], buffers.k.dtype.element_ty)
        mean = tl.load(stats_pointer(buffers, sizes, at, K_MEAN) + block * ROTATION + columns)
        turns += (turn,)
        means += (narrow(mean, turn.dtype),)

    steps = tl.arange(0, C.block_n)
    for tile in tl.range(first_tile, tl.cdiv(at.k_len, C.block_n), sizes.tile_stride, num_stages=C.stages):
        first = tile * C.block_n
        used = key_is_used(buffers, sizes, at, first + steps, C)
        blocks = ()  # type: tuple[tl.tensor, ...]
        for block in tl.static_range(BLOCKS):
            channels = block * ROTATION + columns
            pointers = token_pointers(buffers.k, sizes.k, at.batch, at.kv_head, at.k_start + first, steps, channels, C)
            inside = used[:, None] & (channels < C.head_size)[None, :]
            k = subtract16(tl.load(pointers, inside, 0.0), means[block][None, :])
            blocks += (dot16(k, turns[block]),)
        largest = tl.abs(blocks[0])
        for block in tl.static_range(1, BLOCKS):
            largest = larger(largest, tl.abs(blocks[block]))
        step = step_size(tl.where(used, largest_size(largest, 1), 0.0), 0, 127)
        shrink = tl.where(used, 1 / step, 0.0)[:, None]
        slot = (at.k_slot + tile).to(tl.int64)
        tl.store(buffers.tile_scales + 2 * slot, step)
        pointers = buffers.k_tiles + slot * (C.block_n * C.block_d) + (steps[:, None] * C.block_d + columns[None, :])
        for block in tl.static_range(C.block_d // ROTATION):
            if block < BLOCKS:
                tl.store(pointers + block * ROTATION, narrow(blocks[block] * shrink, tl.int8))
            else:
                tl.store(pointers + block * ROTATION, 0)


@triton.jit
def quantise_values(buffers: Buffers, sizes: Sizes, at: Head, first_tile: tl.tensor, C: tl.constexpr) -> None:
    channels = tl.arange(0, C.block_v)
    if C.pv == "int8":
        store_value_stats(buffers, sizes, at, C)
        tl.debug_barrier()
        mean = tl.load(stats_pointer(buffers, sizes, at, V_MEAN) + channels)
        shrink = 1 / tl.load(stats_pointer(buffers, sizes, at, V_SIZE) + channels)
    # A thread loads every `APART`-th row. Those rows get the keys that it will store side by side.
    APART: tl.constexpr = C.block_n // 4
    steps = tl.arange(0, C.block_n)
    if C.pv != "bf16":
        steps = key_at_operand_place(steps % APART * 4 + steps // APART)
    # Not pipelined: the compiler would then read each tile from shared memory twice, once for each layout.
    for tile in tl.range(first_tile, tl.cdiv(at.k_len, C.block_n), sizes.tile_stride, num_stages=1):
        used = key_is_used(buffers, sizes, at, tile * C.block_n + steps, C)
        v = widen(load_values(buffers, sizes, at, tile * C.block_n, steps, used, C))
        slot = (at.k_slot + tile).to(tl.int64)
        if C.pv == "bf16":
            tl.store(tile_pointers(buffers.v_tiles, slot, C.block_n, C.block_v), narrow(v, tl.bfloat16))
        else:
            if C.pv == "int8":
                v = tl.where(used[:, None], (v - mean[None, :]) * shrink[None, :], 0.0)
                # Alternate tiles are negated, so that the offset which their products carry does not pile up.
                step = step_size(v, None, 127) * (1 - 2 * (tile & 1))
            else:
                step = step_size(v, None, 448)
            codes = narrow(v * (1 / step), buffers.v_tiles.dtype.element_ty)
            codes = codes.reshape(4, APART, C.block_v).permute(2, 1, 0).reshape(C.block_v, C.block_n)
            tl.store(tile_pointers(buffers.v_tiles, slot, C.block_v, C.block_n), codes)
            tl.store(buffers.tile_scales + 2 * slot + 1, step)


@triton.jit
def sum_value_codes(buffers: Buffers, sizes: Sizes, at: Head, first_tile: tl.tensor, C: tl.constexpr) -> None:
    """The seeds of the INT8 products. Read back from the stored tiles, a channel's codes lie side by side."""
    tl.debug_barrier()
    for tile in range(first_tile, tl.cdiv(at.k_len, C.block_n), sizes.tile_stride):
        slot = (at.k_slot + tile).to(tl.int64)
        codes = tl.load(tile_pointers(buffers.v_tiles, slot, C.block_v, C.block_n))
        seeds = 128 * tl.sum(codes.to(tl.int32), 1) + ROUNDER_BITS
        tl.store(buffers.v_sums + slot * C.block_v + tl.arange(0, C.block_v), seeds)


@triton.jit
def prepare_tiles(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Every `tile_stride`-th tile of one key head: of K in the first programs, and of V in the rest."""
    follow_previous_kernel(C)
    kv_heads = sizes.heads // sizes.group
    first_tile = tl.program_id(0) // kv_heads % sizes.tile_stride
    batch = tl.program_id(0) // kv_heads // sizes.tile_stride
    at = open_head(buffers, sizes, batch % sizes.batch, tl.program_id(0) % kv_heads * sizes.group, C)
    if C.v_in_place or batch < sizes.batch:
        quantise_keys(buffers, sizes, at, first_tile, C)
    else:
        quantise_values(buffers, sizes, at, first_tile, C)
        if C.signed_weights:
            sum_value_codes(buffers, sizes, at, first_tile, C)
