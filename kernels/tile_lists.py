"""Turn a mask into tile lists, so that the cost of attention follows the visible keys."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head, open_head
from .masks import LIST_HEADER, hide_far_below, key_used_flags, plan_number, read_mask, tile_list
from .numerics import INF

# A tile's kind is the OR of these over its entries: full tiles have VISIBLE alone, partial ones both.
VISIBLE = tl.constexpr(1)
NEEDS_MASK = tl.constexpr(2)


@triton.jit
def open_plane(buffers: Buffers, sizes: Sizes, plane: tl.tensor, C: tl.constexpr) -> Head:
    return open_head(buffers, sizes, plane // sizes.plan_heads, plane % sizes.plan_heads, C)


@triton.jit
def plane_kinds(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> tl.tensor:
    """The kinds of the head's tiles, as [strips, tiles]."""
    strips = tl.cdiv(sizes.queries, C.strip_rows) if C.plan_per_row else 1
    return buffers.tile_kinds + plan_number(sizes, at) * strips * tl.cdiv(sizes.keys, C.block_n)


@triton.jit
def row_list(buffers: Buffers, sizes: Sizes, at: Head, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The list of the steps of rows that see a tile of keys."""
    number = plan_number(sizes, at) * tl.cdiv(sizes.keys, C.block_n) + tile
    return buffers.row_lists + number * (LIST_HEADER + tl.cdiv(sizes.queries, C.row_step))


@triton.jit
def write_list(
    buffers: Buffers, sizes: Sizes, at: Head, owner: tl.tensor, OF_ROWS: tl.constexpr, C: tl.constexpr
) -> None:
    """List the tiles that the `owner`-th block of rows sees, or else the steps of rows that see that tile."""
    STRIPS: tl.constexpr = (C.row_step if OF_ROWS else C.plan_rows) // C.strip_rows if C.plan_per_row else 1
    kinds = plane_kinds(buffers, sizes, at, C)
    key_tiles = tl.cdiv(sizes.keys, C.block_n)
    listed = (
        row_list(buffers, sizes, at, owner, C) if OF_ROWS else tile_list(buffers, sizes, at, owner * C.plan_rows, C)
    )
    tile_count = tl.cdiv(sizes.queries, C.row_step) if OF_ROWS else key_tiles
    full = 0
    partial = 0
    for start in range(0, tile_count, 256):
        tiles = start + tl.arange(0, 256)
        key_tile = owner if OF_ROWS else tiles
        kind = tl.zeros([256], tl.int32)
        for step in range(STRIPS):
            strip = (tiles if OF_ROWS else owner) * STRIPS + step
            inside = (key_tile * C.block_n < at.k_len) & (strip * C.strip_rows < sizes.queries)
            kind |= tl.load(kinds + strip.to(tl.int64) * key_tiles + key_tile, inside, 0).to(tl.int32)
        is_full = (kind == VISIBLE).to(tl.int32)
        is_partial = (kind == VISIBLE + NEEDS_MASK).to(tl.int32)
        tl.store(listed + LIST_HEADER + full + tl.cumsum(is_full, 0) - 1, tiles, is_full != 0)
        tl.store(listed + LIST_HEADER + tile_count - partial - tl.cumsum(is_partial, 0), tiles, is_partial != 0)
        full += tl.sum(is_full, 0)
        partial += tl.sum(is_partial, 0)
    tl.store(listed, full)
    tl.store(listed + 1, partial)


@triton.jit
def survey_mask(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """For one strip of rows: each row's best bias, each tile's kind, and the keys in use.

    A mask that is the same for all queries is one strip of one row, and gets its list here too.
    """
    ROWS: tl.constexpr = C.strip_rows if C.plan_per_row else 1
    WIDTH: tl.constexpr = 4096 // ROWS
    TILES: tl.constexpr = WIDTH // C.block_n
    strips = tl.cdiv(sizes.queries, ROWS) if C.plan_per_row else 1
    at = open_plane(buffers, sizes, tl.program_id(0) // strips, C)
    rows = tl.program_id(0) % strips * ROWS + tl.arange(0, ROWS)
    in_use = rows < at.q_len if C.plan_per_row else rows == 0

    best = tl.full([ROWS], -INF, tl.float32)
    for start in range(0, at.k_len, WIDTH):
        visible, bias = read_mask(buffers, sizes, at, rows[:, None], start + tl.arange(0, WIDTH)[None, :], C)
        best = tl.maximum(best, tl.max(tl.where(visible & in_use[:, None], tl.where(bias == bias, bias, 0), -INF), 1))
    plane_rows = sizes.queries if C.plan_per_row else 1
    tl.store(buffers.best_bias + plan_number(sizes, at) * plane_rows + rows, best, in_use)

    kinds = buffers.tile_kinds + tl.program_id(0).to(tl.int64) * tl.cdiv(sizes.keys, C.block_n)
    # Where several programs mark the same keys, the flags start zeroed and are only ever set.
    shares_flags = C.plan_per_row | (sizes.plan_heads > 1)
    first_used = at.k_len
    last_used = 0
    for start in range(0, at.k_len, WIDTH):
        keys = start + tl.arange(0, WIDTH)
        visible, bias = read_mask(buffers, sizes, at, rows[:, None], keys[None, :], C)
        plain = visible
        if C.additive:
            visible = hide_far_below(visible, bias, best[:, None])
            plain = visible & (bias == 0) & (best == 0)[:, None]
        used = tl.max((visible & in_use[:, None]).to(tl.int32), 0)
        needs_mask = tl.max((~plain & in_use[:, None]).to(tl.int32), 0)
        tl.store(key_used_flags(buffers, sizes, at, C) + keys, used, (keys < at.k_len) & ((used != 0) | ~shares_flags))
        kind = VISIBLE * tl.max(used.reshape(TILES, C.block_n), 1)
        kind += NEEDS_MASK * tl.max(needs_mask.reshape(TILES, C.block_n), 1)
        tiles = start // C.block_n + tl.arange(0, TILES)
        tl.store(kinds + tiles, kind, tiles * C.block_n < at.k_len)
        first_used = tl.minimum(first_used, tl.min(tl.where(used != 0, keys, at.k_len), 0))
        last_used = tl.maximum(last_used, tl.max(tl.where(used != 0, keys, 0), 0))

    if not C.plan_per_row:
        tl.debug_barrier()  # other threads wrote the kinds
        write_list(buffers, sizes, at, tl.zeros([], tl.int32), False, C)
        tl.store(tile_list(buffers, sizes, at, 0, C) + 2, tl.minimum(first_used, last_used))
        tl.store(tile_list(buffers, sizes, at, 0, C) + 3, last_used)


@triton.jit
def survey_blocks(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """`survey_mask` for a block mask. Two corners tell all about a square, as the only band is the causal one."""
    strips = tl.cdiv(sizes.queries, C.grain)
    at = open_plane(buffers, sizes, tl.program_id(0) // strips, C)
    first_row = tl.program_id(0) % strips * C.grain
    last_row = tl.minimum(first_row + C.grain, sizes.queries) - 1
    kinds = buffers.tile_kinds + tl.program_id(0).to(tl.int64) * tl.cdiv(sizes.keys, C.block_n)
    has_keys = 0
    for start in range(0, tl.cdiv(at.k_len, C.block_n), 128):
        tiles = start + tl.arange(0, 128)
        kind = tl.zeros([128], tl.int32)
        for square in tl.static_range(C.block_n // C.grain):
            keys = tiles * C.block_n + square * C.grain
            any_visible, _ = read_mask(buffers, sizes, at, last_row, keys, C)
            all_visible, _ = read_mask(buffers, sizes, at, first_row, keys + C.grain - 1, C)
            tl.store(key_used_flags(buffers, sizes, at, C) + keys // C.grain, 1, any_visible)
            kind |= tl.where(any_visible, VISIBLE, 0) | tl.where(all_visible, 0, NEEDS_MASK)
        tl.store(kinds + tiles, kind, tiles * C.block_n < at.k_len)
        has_keys |= tl.max(kind & VISIBLE, 0)
    rows = first_row + tl.arange(0, C.grain)
    best = tl.where(has_keys != 0, 0.0, -INF)
    tl.store(buffers.best_bias + plan_number(sizes, at) * sizes.queries + rows, best, rows <= last_row)


@triton.jit
def list_tiles(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Merge the strips of one block of rows into its list."""
    blocks = tl.cdiv(sizes.queries, C.plan_rows)
    at = open_plane(buffers, sizes, tl.program_id(0) // blocks, C)
    write_list(buffers, sizes, at, tl.program_id(0) % blocks, False, C)


@triton.jit
def list_rows(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """For the backward pass: list the rows that see one tile of keys."""
    tiles = tl.cdiv(sizes.keys, C.block_n)
    at = open_plane(buffers, sizes, tl.program_id(0) // tiles, C)
    write_list(buffers, sizes, at, tl.program_id(0) % tiles, True, C)
