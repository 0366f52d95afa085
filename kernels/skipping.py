"""What a call's lists skip: the weights of the summaries, and the keys that the guard's probe must hide."""

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head
from .masks import RUN, read_mask, sparse_block
from .numerics import INF


@triton.jit
def skipped_words(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Two bits to a summary, and so 16 summaries to a word."""
    return buffers.skipped + sparse_block(sizes, at, rows, C) * (sizes.summaries // 16)


@triton.jit
def first_bit(summaries: tl.tensor) -> tl.tensor:
    return (summaries & 15) * 2


@triton.jit
def weigh_summaries(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, keys: tl.tensor, logits: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """In a sparse call, a summary weighs as much as the 0, 32 or 64 keys that it stands in for."""
    if C.piece > 0:
        pointers = skipped_words(buffers, sizes, at, rows, C) + (keys >> 4)
        halves = tl.load(pointers, keys < sizes.summaries, 0) >> first_bit(keys) & 3
        logits += tl.where(keys < sizes.summaries, tl.where(halves == 0, -INF, tl.where(halves == 3, 6.0, 5.0)), 0.0)
    return logits


@triton.jit
def is_listed(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """As [rows, keys]: whether each row's list holds the tile of keys from `first`, where the mask would not tell."""
    if C.piece > 0:
        run = (first - sizes.summaries) // RUN
        halves = tl.load(skipped_words(buffers, sizes, at, rows, C) + (run >> 4)) >> first_bit(run)
        listed = halves[:, None] >> ((first + tl.arange(0, C.block_n)) >> 5 & 1)[None, :] & 1 == 0
    else:
        listed = read_mask(buffers, sizes, at, rows, first, C)[0][:, None]
    return listed
