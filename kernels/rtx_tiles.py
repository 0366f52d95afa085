"""How the RTX kernel copies its tiles into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

WARPS = gl.constexpr(4)
copy_in = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed after Triton 3.6


@gluon.constexpr_function
def tile_layout(columns: int, bits: int) -> gl.SwizzledSharedLayout:
    """Eight rows of 16 bytes, which one instruction reads, lie in different banks."""
    row_bytes = columns * bits // 8
    return gl.SwizzledSharedLayout(128 // bits, 128 // row_bytes, row_bytes // 16, [1, 0])


@gluon.constexpr_function
def copy_layout(columns: int, bits: int) -> gl.BlockedLayout:
    """16 bytes to a thread."""
    threads = columns * bits // 128
    return gl.BlockedLayout([1, 128 // bits], [32 // threads, threads], [WARPS.value, 1], [1, 0])


@gluon.jit
def make_stages(DTYPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [2, ROWS, COLUMNS], tile_layout(COLUMNS, DTYPE.primitive_bitwidth))


@gluon.jit
def stage_at(stages: gl.shared_memory_descriptor, place: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index(place & 1)


@gluon.jit
def start_copy(stages: gl.shared_memory_descriptor, place: gl.tensor, tiles: gl.tensor, slot: gl.tensor) -> None:
    ROWS: gl.constexpr = stages.shape[1]
    COLUMNS: gl.constexpr = stages.shape[2]
    layout: gl.constexpr = copy_layout(COLUMNS, stages.dtype.primitive_bitwidth)
    first = tiles.to(gl.pointer_type(stages.dtype)) + slot.to(gl.int64) * (ROWS * COLUMNS)
    # Added last, the distance between a thread's rows is a constant of each copy and takes no register.
    APART: gl.constexpr = layout.threads_per_warp[0] * WARPS
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    pointers = first + (rows % APART * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :])
    copy_in(stage_at(stages, place), pointers + rows // APART * (APART * COLUMNS))
