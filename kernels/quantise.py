"""How Q, K and V become 8-bit.

K loses its mean, which softmax ignores. Each channel of Q is multiplied and of K divided by the same factor, to
even out their sizes, and both are turned by a Hadamard matrix, which spreads outliers. None of this changes the
result, so statistics from a sample are enough and one pass does it all.
"""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .heads import Head, kv_number
from .numerics import LOG2_E, dot16, largest_size, multiply16, narrow, widen
from .softmax import in_operand_order

ROTATION = tl.constexpr(32)  # channels turned together; turning all 128 measured no better on real heads
STATS_FIELDS = tl.constexpr(constants.STATS_FIELDS)
STATS_WIDTH = tl.constexpr(constants.STATS_WIDTH)
SMALLEST_SCALE = tl.constexpr(1e-30)
# The per-channel statistics of a key head, in the order in which they are stored.
BALANCE = tl.constexpr(0)
K_MEAN = tl.constexpr(1)
V_SIZE = tl.constexpr(2)
V_MEAN = tl.constexpr(3)
SINK_TILE = tl.constexpr(4)  # one number: 0 if V is centred on key 0's value, and otherwise -1


@triton.jit
def stats_pointer(buffers: Buffers, sizes: Sizes, at: Head, FIELD: tl.constexpr) -> tl.tensor:
    return buffers.channel_stats + (kv_number(sizes, at) * STATS_FIELDS + FIELD) * STATS_WIDTH


@triton.jit
def balance_pointer(buffers: Buffers, sizes: Sizes, at: Head) -> tl.tensor:
    """The factors are kept in the inputs' 16 bits, so that one instruction scales two channels of Q."""
    return stats_pointer(buffers, sizes, at, BALANCE).to(buffers.q.dtype)


@triton.jit
def balance_queries(
    buffers: Buffers, sizes: Sizes, at: Head, q: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Q ready to rotate, and the logit that centring K took from each row."""
    removed = tl.sum(widen(q) * tl.load(stats_pointer(buffers, sizes, at, K_MEAN) + channels)[None, :], 1) * sizes.scale
    return multiply16(q, tl.load(balance_pointer(buffers, sizes, at) + channels)[None, :]), removed


@triton.jit
def hadamard(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Entries of the rotation, with irregular row signs. Unnormalised: scores come out `ROTATION` times too large."""
    bits = rows[:, None] & columns[None, :]
    parity = (bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) + ((rows * rows * rows + 7 * rows) // 5)[
        :, None
    ]
    return 1.0 - 2.0 * (parity & 1)


@triton.jit
def query_rotation(rows: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`hadamard`, with its columns ordered so that `in_operand_order` leaves Q's channels in K's order."""
    return hadamard(rows, (places & 17) + (places & 6) * 2 + (places & 8) // 4)


@triton.jit
def stack_blocks(x: tl.tensor) -> tl.tensor:
    """Each `ROTATION` columns below the last. A row stays with its threads, so this only renames registers."""
    BLOCKS: tl.constexpr = x.shape[1] // ROTATION
    return x.reshape(x.shape[0], BLOCKS, ROTATION).permute(1, 0, 2).reshape(BLOCKS * x.shape[0], ROTATION)


@triton.jit
def unstack_blocks(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    BLOCKS: tl.constexpr = x.shape[0] // ROWS
    return x.reshape(BLOCKS, ROWS, ROTATION).permute(1, 0, 2).reshape(ROWS, BLOCKS * ROTATION)


@triton.jit
def rotate_queries(q: tl.tensor) -> tl.tensor:
    turn = narrow(query_rotation(tl.arange(0, ROTATION), tl.arange(0, ROTATION)), q.dtype)
    return in_operand_order(unstack_blocks(dot16(stack_blocks(q), turn), q.shape[0]))


@triton.jit
def step_size(x: tl.tensor, AXIS: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """The scale that fits `x` into `LEVELS`. A NaN in `x` stays in it, and so reaches the guard."""
    return tl.maximum(largest_size(x, AXIS) * (1 / LEVELS), SMALLEST_SCALE, tl.PropagateNan.ALL)


@triton.jit
def quantise_queries(rotated: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """INT8 rows, and each row's gain: its logit in log2 units per unit of integer score and of K's scale."""
    step = step_size(rotated, 1, 127)
    inverse = tl.where(scale < 0, -1.0, 1.0) / step
    return narrow(rotated * inverse[:, None], tl.int8), step * (tl.abs(scale) * (LOG2_E / ROTATION))


@triton.jit
def tile_pointers(base: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    inside = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return base + slot.to(tl.int64) * (ROWS * COLUMNS) + inside
