"""Follow a 16-bit kernel that cannot redo rows, torch's or our Hopper one, and redo results that went wrong.

Those are results that overflow, vanish or nearly cancel.
"""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .exact import CANCELLED_ENERGY, attend_exactly, first_visited_key, value_level
from .heads import Head, load_output, load_values, open_share, row_offset, share_of
from .masks import row_has_keys, schedule_tiles
from .numerics import admit_next_kernel, await_previous_kernel, is_finite, larger, largest_size, widen

SCANNED_ROWS = tl.constexpr(512)
READ_ROWS = tl.constexpr(2048)
SCANNED_CHANNELS = tl.constexpr(16)
# Sizes from the inverse of this up to it have squares that float32 can sum, and nothing is flushed to zero.
RANGE = tl.constexpr(2.0**50)
# Of the energy that averaging random values would leave. Below it, weights rounded to bfloat16 cost over 1%.
TORCH_CANCELLED_ENERGY = tl.constexpr(0.02)


@triton.jit
def scan_rows(
    buffers: Buffers, sizes: Sizes, at: Head, first_row: tl.tensor, end_row: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The rows' mean energy in the first channels; NaN if one of them is spoilt.

    A score that overflows spoils its whole row, with NaN or with zeros, so a few channels show it.
    """
    energies = tl.zeros([SCANNED_ROWS], tl.float32)
    for start in range(first_row, end_row, SCANNED_ROWS):
        rows = start + tl.arange(0, SCANNED_ROWS)
        out = widen(load_output(buffers, sizes, at, rows, tl.arange(0, SCANNED_CHANNELS), rows < end_row, C))
        energy = tl.sum(out * out, 1)
        energies += tl.where((rows >= end_row) | (is_finite(energy) & (energy > 1 / RANGE**2)), energy, float("nan"))
    return tl.sum(energies, 0) / (end_row - first_row)


@triton.jit
def scan_values(
    buffers: Buffers, sizes: Sizes, at: Head, share: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest size in a share of the values, and their mean energy in the first channels."""
    KEYS: tl.constexpr = 16384 // C.block_v
    first_key, end_key = share_of(sizes, share, at.k_len, 1)
    largest = tl.zeros([], tl.float32)
    energies = tl.zeros([C.block_v], tl.float32)
    for start in range(first_key, end_key, KEYS):
        steps = tl.arange(0, KEYS)
        v = widen(load_values(buffers, sizes, at, start, steps, start + steps < end_key, C))
        largest = larger(largest, largest_size(v, None))
        if start == first_key:
            energies = tl.sum(v * v, 0) / tl.minimum(end_key - start, KEYS)
    return largest, tl.sum(tl.where(tl.arange(0, C.block_v) < SCANNED_CHANNELS, energies, 0.0), 0)


@triton.jit
def repair_torch_rows(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Check one share of a head's values and rows."""
    at, share = open_share(buffers, sizes, C)
    await_previous_kernel(C)
    first_row, end_row = share_of(sizes, share, at.q_len, C.block_m)
    energy = scan_rows(buffers, sizes, at, first_row, end_row, C)
    largest, value_energy = scan_values(buffers, sizes, at, share, C)

    # Values this large can overflow in any row. Those that are not finite only need reporting, which a redo does.
    is_huge = is_finite(largest) & (largest >= (60000.0 if C.dtype == "fp16" else RANGE))
    is_sound = is_finite(largest) & (energy * at.k_len >= value_energy * TORCH_CANCELLED_ENERGY)
    if is_huge | ~is_sound:
        for start in range(tl.where(is_huge, 0, first_row), tl.where(is_huge, at.q_len, end_row), C.block_m):
            attend_exactly(buffers, sizes, at, start, layer, C)


@triton.jit
def repair_hopper_rows(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Check one share of a head's rows, each of which has left its energy times its number of keys."""
    admit_next_kernel(C)
    at, share = open_share(buffers, sizes, C)
    first_row, end_row = share_of(sizes, share, at.q_len, C.block_m)
    first_key = first_visited_key(schedule_tiles(buffers, sizes, at, first_row, C.block_m, C), C)
    least = value_level(buffers, sizes, at, first_key, 1, C) * CANCELLED_ENERGY
    await_previous_kernel(C)
    margins = tl.zeros([READ_ROWS], tl.float32)
    for start in range(first_row, end_row, READ_ROWS):
        rows = start + tl.arange(0, READ_ROWS)
        wanted = (rows < end_row) & row_has_keys(buffers, sizes, at, rows, C)
        margins += tl.load(buffers.row_stats + row_offset(sizes, at, C) + rows, wanted, least) - least
    if not tl.sum(margins, 0) >= 0:
        for start in range(first_row, end_row, C.block_m):
            attend_exactly(buffers, sizes, at, start, layer, C)
