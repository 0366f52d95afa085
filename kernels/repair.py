"""Follow torch's attention, and redo what it cannot compute: scores or sums of values that overflow."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .exact import attend_exactly
from .heads import load_output, load_values, open_share, share_of
from .numerics import await_previous_kernel, is_finite, larger, largest_size, widen

SCANNED_ROWS = tl.constexpr(512)
SCANNED_CHANNELS = tl.constexpr(16)


@triton.jit
def repair_rows(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Check one share of a head's values and rows."""
    at, share = open_share(buffers, sizes, C)
    await_previous_kernel(C)

    # A score that overflows spoils its whole row, with NaN or with zeros, so a few channels show it.
    first_row, end_row = share_of(sizes, share, at.q_len, C.block_m)
    spoilt = tl.zeros([SCANNED_ROWS], tl.int32)
    for start in range(first_row, end_row, SCANNED_ROWS):
        rows = start + tl.arange(0, SCANNED_ROWS)
        size = largest_size(
            widen(load_output(buffers, sizes, at, rows, tl.arange(0, SCANNED_CHANNELS), rows < end_row, C)), 1
        )
        spoilt |= ((rows < end_row) & ~(is_finite(size) & (size > 0))).to(tl.int32)

    SCANNED_KEYS: tl.constexpr = 16384 // C.block_v
    first_key, end_key = share_of(sizes, share, at.k_len, 1)
    largest = tl.zeros([], tl.float32)
    for start in range(first_key, end_key, SCANNED_KEYS):
        steps = tl.arange(0, SCANNED_KEYS)
        v = load_values(buffers, sizes, at, start, steps, start + steps < end_key, C)
        largest = larger(largest, largest_size(widen(v), None))

    # Values this large can overflow in any row. Those that are not finite only need reporting, which a redo does.
    HUGE: tl.constexpr = 60000.0 if C.dtype == "fp16" else 2.0**80
    is_huge = is_finite(largest) & (largest >= HUGE)
    if is_huge | ~is_finite(largest) | (tl.max(spoilt, 0) != 0):
        for start in range(tl.where(is_huge, 0, first_row), tl.where(is_huge, at.q_len, end_row), C.block_m):
            attend_exactly(buffers, sizes, at, start, layer, C)
