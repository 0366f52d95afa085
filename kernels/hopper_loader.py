"""The Hopper kernel's loading warp: the blocks of rows that a program takes, and the copies into shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
)

from .arguments import Buffers, Sizes
from .heads import Head, locate_rows
from .masks import Schedule, schedule_tiles, scheduled_tile

GROUPS = gl.constexpr(3)
ROWS = gl.constexpr(64)
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Shared(NamedTuple):
    """Shared memory. Each buffer that the loader fills has a barrier for `ready` and one for `free`."""

    q: gl.shared_memory_descriptor
    q_ready: gl.shared_memory_descriptor
    q_free: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    kv_ready: gl.shared_memory_descriptor
    kv_free: gl.shared_memory_descriptor
    q_codes: gl.shared_memory_descriptor
    rotation: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor


@gluon.jit
def count_blocks(sizes: Sizes, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """How many row blocks use all three groups, and how many there are in all."""
    if C.packed:
        wide = sizes.heads * (sizes.queries // C.block_m + sizes.batch)
    else:
        wide = (sizes.batch * sizes.heads - sizes.narrow_heads) * gl.cdiv(sizes.queries, C.block_m)
    return wide, wide + sizes.narrow_heads * gl.cdiv(sizes.queries, 2 * ROWS)


@gluon.jit
def open_block(
    buffers: Buffers, sizes: Sizes, block: gl.tensor, C: gl.constexpr
) -> tuple[Head, gl.tensor, gl.tensor, Schedule]:
    """A block's head, first row, end row and tiles. The last heads use two groups, to even out the last round."""
    wide, _ = count_blocks(sizes, C)
    if block < wide:
        at, first_row = locate_rows(buffers, sizes, block, C.block_m, C)
    else:
        skipped = (sizes.batch * sizes.heads - sizes.narrow_heads) * gl.cdiv(sizes.queries, 2 * ROWS)
        at, first_row = locate_rows(buffers, sizes, block - wide + skipped, 2 * ROWS, C)
    row_count = gl.where(block < wide, C.block_m, 2 * ROWS)
    schedule = schedule_tiles(buffers, sizes, at, first_row, row_count, C)
    return at, first_row, gl.minimum(first_row + row_count, at.q_rows), schedule


@gluon.jit
def load_queries(
    q_desc: tma.tensor_descriptor,
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    block: gl.tensor,
    round: gl.tensor,
    C: gl.constexpr,
) -> None:
    at, first_row, _, _ = open_block(buffers, sizes, block, C)
    for group in gl.static_range(GROUPS):
        ready = shared.q_ready.index(group)
        mbarrier.wait(shared.q_free.index(group), round & 1 ^ 1)
        mbarrier.expect(ready, q_desc.block_type.nbytes)
        place = [0 if C.packed else at.batch, at.head, at.q_start + first_row + group * ROWS, 0]
        copy_in(q_desc, place, ready, shared.q.index(group))


@gluon.jit
def as_parts(
    tiles: gl.shared_memory_descriptor, desc: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The stages' memory in the blocks that `desc` copies. A tile is stored as bands of 128 bytes, each top down."""
    shape: gl.constexpr = [tiles.shape[0] * COUNT, 1, 1, desc.block_shape[2], desc.block_shape[3]]
    return tiles if COUNT == 1 else reinterpret(tiles, desc.dtype, shape, desc.layout)


@gluon.jit
def load_tile(
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    shared: Shared,
    at: Head,
    schedule: Schedule,
    index: gl.tensor,
    step: gl.tensor,
    C: gl.constexpr,
) -> None:
    """One copy for K and one for V; or in a sparse call, one for each piece and band of channels."""
    BANDS: gl.constexpr = C.block_v // 64 if C.piece > 0 else 1
    k_parts, v_parts = as_parts(shared.k, k_desc, C.pieces), as_parts(shared.v, v_desc, C.pieces * BANDS)
    stage = step % C.stages
    ready = shared.kv_ready.index(stage)
    mbarrier.wait(shared.kv_free.index(stage), step // C.stages & 1 ^ 1)
    mbarrier.expect(ready, (k_desc.block_type.nbytes + v_desc.block_type.nbytes * BANDS) * C.pieces)
    for part in gl.static_range(C.pieces):
        if index < schedule.full:
            piece = scheduled_tile(schedule, index * C.pieces + part, False, C)
        else:
            piece = scheduled_tile(schedule, index - schedule.full, True, C) * C.pieces + part
        slot, row = at.k_slot + piece // C.pieces, piece % C.pieces * C.piece
        copy_in(k_desc, [0, slot, row, 0], ready, k_parts.index(stage * C.pieces + part))
        key = piece * (C.block_n // C.pieces)
        for band in gl.static_range(BANDS):
            place = [at.batch, at.kv_head, key, band * 64] if C.v_in_place else [0, slot, row, band * 64]
            copy_in(v_desc, place, ready, v_parts.index((stage * BANDS + band) * C.pieces + part))


@gluon.jit
def load(
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    C: gl.constexpr,
) -> None:
    _, blocks = count_blocks(sizes, C)
    step = 0
    round = 0
    for block in range(gl.program_id(0), blocks, gl.num_programs(0)):
        load_queries(q_desc, buffers, sizes, shared, block, round, C)
        round += 1
        at, _first_row, _end_row, schedule = open_block(buffers, sizes, block, C)
        for index in range(schedule.full + schedule.partial):
            load_tile(k_desc, v_desc, shared, at, schedule, index, step, C)
            step += 1
