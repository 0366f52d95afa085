"""What the Gluon kernels share: layouts, and rings of tiles that the copy engine fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

ROWS = gl.constexpr(64)  # of one product, which a group of four warps works out
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
sync_group = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # renamed in Triton 3.7
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Ring(NamedTuple):
    """Tiles in shared memory that are used in turn. Each has a barrier for `ready` and one for `free`."""

    tiles: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def row_layout(width: int) -> gl.BlockedLayout:
    """For rows of 16-bit numbers, 16 bytes to a thread."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def store_layout(width: int) -> gl.DotOperandLayout:
    """Reached from an accumulator by shuffles alone. Eight neighbouring channels to a thread make 16-byte stores."""
    return gl.DotOperandLayout(0, accumulator_layout(width), 8)


@gluon.jit
def as_operand(x: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """An accumulator as the left side of a 16-bit product that has `COLUMNS`."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, accumulator_layout(COLUMNS), 2), True)


@gluon.jit
def as_whole_rows(x: gl.tensor, spare: gl.shared_memory_descriptor) -> gl.tensor:
    """An accumulator in 16 bits and `row_layout`, by way of a tile that the group has done with."""
    sync_group()
    spare.store(x.to(spare.dtype))
    return spare.load(row_layout(x.shape[1]))


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_tiles(
    desc: tma.tensor_descriptor, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(desc.dtype, [COUNT, 1, 1, HEIGHT, WIDTH], desc.layout)


@gluon.jit
def make_ring(tiles: gl.shared_memory_descriptor, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Ring:
    return Ring(tiles, make_barriers(tiles.shape[0], WRITERS), make_barriers(tiles.shape[0], READERS))


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % ring.tiles.shape[0]).to(gl.int32)


@gluon.jit
def lap_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // ring.tiles.shape[0] & 1).to(gl.int32)


@gluon.jit
def matrix_at(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    tile = ring.tiles.index(stage_of(ring, step))
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def await_ready(ring: Ring, step: gl.tensor) -> None:
    mbarrier.wait(ring.ready.index(stage_of(ring, step)), lap_of(ring, step))


@gluon.jit
def await_free(ring: Ring, step: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(stage_of(ring, step)), lap_of(ring, step) ^ 1)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    sync_group()  # one thread arrives for all
    mbarrier.arrive(ring.free.index(stage_of(ring, step)))


@gluon.jit
def refill(ring: Ring, step: gl.tensor, desc: tma.tensor_descriptor, place: list[gl.tensor]) -> None:
    ready = ring.ready.index(stage_of(ring, step))
    await_free(ring, step)
    mbarrier.expect(ready, desc.block_type.nbytes)
    copy_in(desc, place, ready, ring.tiles.index(stage_of(ring, step)))
