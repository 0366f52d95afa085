"""For float16, measure how large dS can be, so that it can be scaled to neither overflow nor vanish."""

import triton
import triton.language as tl

from .arguments import Buffers, Gradients, Sizes
from .backward_keys import locate_keys
from .backward_terms import head_ranges, load_d_lse, load_d_out
from .heads import load_values, locate_rows, rows_from
from .masks import key_is_used, row_has_keys
from .numerics import largest_size, widen


@triton.jit
def raise_range(pointer: tl.tensor, sizes: tl.tensor) -> None:
    """Sizes compare as their bits do, with NaN above all."""
    tl.atomic_max(pointer, largest_size(sizes, 0).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def measure_rows(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    at, first_row = locate_rows(buffers, sizes, tl.program_id(0), C.block_m, C)
    rows = rows_from(first_row, C.block_m, C)
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    d_out = widen(load_d_out(grads, at, rows, has_keys, C))
    raise_range(head_ranges(buffers, sizes, at), tl.sum(d_out * d_out, 1))
    if C.with_lse:
        raise_range(head_ranges(buffers, sizes, at) + 2, load_d_lse(sizes, grads, at, rows, has_keys, C))


@triton.jit
def measure_values(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    at, tile = locate_keys(buffers, sizes, grads, tl.program_id(0), C)
    keys = tile * C.block_n + tl.arange(0, C.block_n)
    v = widen(load_values(buffers, sizes, at, 0, keys, key_is_used(buffers, sizes, at, keys, C), C))
    raise_range(head_ranges(buffers, sizes, at) + 1, tl.sum(v * v, 1))
