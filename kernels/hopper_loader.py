"""The Hopper kernel's loading warp: the blocks of rows that a program takes, and the copies into shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from .arguments import Buffers, Sizes
from .heads import Head, locate_rows
from .hopper_basics import ROWS, Ring, await_free, copy_in, refill, reinterpret, stage_of, sync_group
from .masks import Schedule, masked_logits, schedule_tiles, scheduled_piece, scheduled_tile
from .skipping import weigh_summaries

GROUPS = gl.constexpr(3)


class Shared(NamedTuple):
    """Shared memory. In 8 bits, a tile of V comes and goes under its K's barriers."""

    q: Ring  # the groups take its tiles in turn
    k: Ring
    v: Ring
    biases: gl.shared_memory_descriptor  # of the keys of each stage's partial tile, in log2 units
    # The rest is for 8 bits only.
    q_codes: gl.shared_memory_descriptor
    rotation: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor
    k_steps: gl.shared_memory_descriptor  # in a sparse call, the scale of each stage's pieces


@gluon.jit
def count_blocks(sizes: Sizes, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """How many row blocks use all three groups, and how many there are in all."""
    if C.packed:
        wide = sizes.heads * (sizes.queries // C.block_m + sizes.batch)
    else:
        wide = (sizes.batch * sizes.heads - sizes.narrow_heads) * gl.cdiv(sizes.queries, C.block_m)
    return wide, wide + sizes.narrow_heads * gl.cdiv(sizes.queries, sizes.narrow_rows)


@gluon.jit
def open_block(
    buffers: Buffers, sizes: Sizes, block: gl.tensor, C: gl.constexpr
) -> tuple[Head, gl.tensor, gl.tensor, Schedule]:
    """A block's head, first row, end row and tiles. The last heads use fewer groups, to even out the last round."""
    wide, _ = count_blocks(sizes, C)
    if C.packed or block < wide:
        at, first_row = locate_rows(buffers, sizes, block, C.block_m, C)
    else:
        skipped = (sizes.batch * sizes.heads - sizes.narrow_heads) * gl.cdiv(sizes.queries, sizes.narrow_rows)
        at, first_row = locate_rows(buffers, sizes, block - wide + skipped, sizes.narrow_rows, C)
    row_count = gl.where(block < wide, C.block_m, sizes.narrow_rows)
    schedule = schedule_tiles(buffers, sizes, at, first_row, row_count, C)
    return at, first_row, gl.minimum(first_row + row_count, at.q_rows), schedule


@gluon.jit
def as_parts(
    tiles: gl.shared_memory_descriptor, desc: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The stages' memory in the blocks that `desc` copies. A tile is stored as bands of 128 bytes, each top down."""
    shape: gl.constexpr = [tiles.shape[0] * COUNT, 1, 1, desc.block_shape[2], desc.block_shape[3]]
    return tiles if COUNT == 1 else reinterpret(tiles, desc.dtype, shape, desc.layout)


@gluon.jit
def tile_at(schedule: Schedule, place: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The tile that is visited in that place, counting the full ones first."""
    return gl.where(place < schedule.partial, schedule.full, place - schedule.partial) if C.tail_first else place


@gluon.jit
def open_stage(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    schedule: Schedule,
    index: gl.tensor,
    step: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Wait for V's stage, and leave there what each group would otherwise have to look up."""
    stage = stage_of(shared.v, step)
    if C.piece > 0:
        pieces = scheduled_piece(schedule, index, gl.arange(0, C.pieces, gl.BlockedLayout([1], [32], [1], [0])), C)
        k_steps = gl.load(buffers.tile_scales + 2 * (at.k_slot + pieces // C.pieces))
    await_free(shared.v, step)
    if C.piece > 0:
        shared.k_steps.index(stage).store(k_steps)
    if not C.banded and index >= schedule.full:
        keys = scheduled_tile(schedule, index - schedule.full, True, C) * C.block_n
        keys += gl.arange(0, C.block_n, gl.BlockedLayout([4], [32], [1], [0]))
        biases, _ = masked_logits(buffers, sizes, at, first_row, keys, gl.zeros_like(keys).to(gl.float32), 0.0, C)
        shared.biases.index(stage).store(weigh_summaries(buffers, sizes, at, first_row, keys, biases, C))
    sync_group()


@gluon.jit
def key_place(at: Head, key: gl.tensor, channel: gl.constexpr, C: gl.constexpr) -> list[gl.tensor]:
    return [0 if C.packed else at.batch, at.kv_head, at.k_start + key, channel]


@gluon.jit
def load_quantised_tile(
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
    k_parts, v_parts = as_parts(shared.k.tiles, k_desc, C.pieces), as_parts(shared.v.tiles, v_desc, C.pieces * BANDS)
    stage = stage_of(shared.k, step)
    ready = shared.k.ready.index(stage)
    mbarrier.expect(ready, (k_desc.block_type.nbytes + v_desc.block_type.nbytes * BANDS) * C.pieces)
    for part in gl.static_range(C.pieces):
        piece = scheduled_piece(schedule, index, part, C)
        slot, row = at.k_slot + piece // C.pieces, piece % C.pieces * C.piece
        copy_in(k_desc, [0, slot, row, 0], ready, k_parts.index(stage * C.pieces + part))
        key = piece * (C.block_n // C.pieces)
        for band in gl.static_range(BANDS):
            place = key_place(at, key, band * 64, C) if C.v_in_place else [0, slot, row, band * 64]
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
    q_step = 0
    for block in range(gl.program_id(0), blocks, gl.num_programs(0)):
        at, first_row, _end_row, schedule = open_block(buffers, sizes, block, C)
        for group in gl.static_range(GROUPS):
            place = [0 if C.packed else at.batch, at.head, at.q_start + first_row + group * ROWS, 0]
            refill(shared.q, q_step + group, q_desc, place)
        q_step += GROUPS
        for visit in range(schedule.full + schedule.partial):
            index = tile_at(schedule, visit, C)
            if C.pv == "exact":
                key = scheduled_piece(schedule, index, 0, C) * C.block_n
                refill(shared.k, step, k_desc, key_place(at, key, 0, C))
            open_stage(buffers, sizes, shared, at, first_row, schedule, index, step, C)
            if C.pv == "exact":
                refill(shared.v, step, v_desc, key_place(at, key, 0, C))
            else:
                load_quantised_tile(k_desc, v_desc, shared, at, schedule, index, step, C)
            step += 1
