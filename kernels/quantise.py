"""How Q, K and V become 8-bit.

K loses its mean, which softmax ignores. Each channel of Q is multiplied and of K divided by the same factor, to
even out their sizes, and both are turned by a Hadamard matrix, which spreads outliers. None of this changes the
result, so statistics from a sample are enough and one pass does it all.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .heads import Head, load_keys, load_values, within
from .masks import key_is_used, tile_list
from .numerics import LOG2_E, dot16, largest_size, narrow, widen
from .softmax import in_operand_order

ROTATION = tl.constexpr(32)  # channels turned together; turning all 128 measured no better on real heads
SAMPLES = tl.constexpr(64)
STATS_WIDTH = tl.constexpr(constants.STATS_WIDTH)
SMALLEST_SCALE = tl.constexpr(1e-30)


class Stats(NamedTuple):
    """Per channel, for one key head; stored in this order, `STATS_WIDTH` apart."""

    balance: tl.tensor
    k_mean: tl.tensor
    v_mean: tl.tensor
    v_size: tl.tensor


@triton.jit
def stats_pointer(buffers: Buffers, sizes: Sizes, at: Head, FIELD: tl.constexpr) -> tl.tensor:
    kv_number = (at.batch * (sizes.heads // sizes.group) + at.kv_head).to(tl.int64)
    return buffers.channel_stats + (kv_number * 4 + FIELD) * STATS_WIDTH


@triton.jit
def hadamard(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Entries of the rotation, with irregular row signs. Unnormalised: scores come out `ROTATION` times too large."""
    bits = rows[:, None] & columns[None, :]
    parity = (bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) + ((rows * rows * rows + 7 * rows) // 5)[:, None]
    return narrow(1.0 - 2.0 * (parity & 1), tl.bfloat16)


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    blocks = narrow(x, tl.bfloat16).reshape(x.numel // ROTATION, ROTATION)
    return dot16(blocks, hadamard(tl.arange(0, ROTATION), tl.arange(0, ROTATION))).reshape(x.shape)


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
def relative_energy(x: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each channel's energy over the mean one's, kept off zero: the fewer the samples, the less they are trusted."""
    energy = tl.sum(x * x, 0)
    return energy / (tl.sum(energy, 0) / SIZE + 1e-36) + (2.0**-10 + 2 / (count * count))


@triton.jit
def sample_stats(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> Stats:
    """Statistics of evenly spaced queries and used keys. Every program of a key head gets the same ones."""
    picks = tl.arange(0, SAMPLES)
    places = (picks + 0.5) / SAMPLES
    first = 0
    span = at.k_len
    if C.mask != "" and not C.plan_per_row and sizes.plan_heads == 1:
        first = tl.load(tile_list(buffers, sizes, at, 0, C) + 2)
        span = tl.load(tile_list(buffers, sizes, at, 0, C) + 3) + 1 - first
    steps = (places * span).to(tl.int32)
    used = key_is_used(buffers, sizes, at, first + steps, C)
    count = tl.maximum(tl.sum(used.to(tl.float32), 0), 1.0)
    distinct = tl.minimum(count, tl.maximum(span, 1))

    k = widen(load_keys(buffers, sizes, at, first, steps, used, C))
    k_mean = tl.sum(k, 0) / count
    k_energy = relative_energy(tl.where(used[:, None], k - k_mean[None, :], 0.0), distinct, C.head_size)

    rows = (places * at.q_len).to(tl.int32)
    heads = at.kv_head * sizes.group + picks % sizes.group
    channels = tl.arange(0, C.block_d)
    starts = buffers.q + at.batch * sizes.q.batch + heads * sizes.q.head + (at.q_start + rows) * sizes.q.token
    pointers = starts[:, None] + (channels if C.aligned else channels * sizes.q.channel)[None, :]
    q = widen(tl.load(pointers, within(rows < at.q_len, channels, C.head_size), 0.0))
    balance = tl.sqrt(tl.sqrt(k_energy / relative_energy(q, SAMPLES * 1.0, C.head_size)))

    v_mean = tl.zeros([C.block_v], tl.float32)
    v_size = v_mean
    if C.pv == "int8":
        v = widen(load_values(buffers, sizes, at, first, steps, used, C))
        v_mean = tl.sum(v, 0) / count
        v = tl.where(used[:, None], v - v_mean[None, :], 0.0)
        # Halfway to equal sizes, which minimises the error summed over channels.
        v_size = tl.sqrt(tl.sqrt(relative_energy(v, distinct, C.value_size)))
    return Stats(balance, k_mean, v_mean, v_size)


@triton.jit
def store_stats(buffers: Buffers, sizes: Sizes, at: Head, stats: Stats) -> None:
    for field in tl.static_range(4):
        tl.store(stats_pointer(buffers, sizes, at, field) + tl.arange(0, stats[field].shape[0]), stats[field])


@triton.jit
def tile_pointers(base: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    inside = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return base + slot.to(tl.int64) * (ROWS * COLUMNS) + inside


@triton.jit
def store_tile(
    buffers: Buffers, slot: tl.tensor, k: tl.tensor, v: tl.tensor, used: tl.tensor, stats: Stats, C: tl.constexpr
) -> None:
    """Quantise one tile of keys and values, with a scale for each. Keys that no query uses become zeros."""
    k = rotate(tl.where(used[:, None], (widen(k) - stats.k_mean[None, :]) * (1 / stats.balance)[None, :], 0.0))
    k_step = step_size(k, None, 127)
    tl.store(tile_pointers(buffers.k_tiles, slot, C.block_n, C.block_d), narrow(k * (1 / k_step), tl.int8))
    tl.store(buffers.tile_scales + 2 * slot, k_step)
    if C.pv == "bf16":
        if not C.v_in_place:
            tl.store(tile_pointers(buffers.v_tiles, slot, C.block_n, C.block_v), narrow(widen(v), tl.bfloat16))
    else:
        v = widen(v)
        if C.pv == "int8":
            v = tl.where(used[:, None], (v - stats.v_mean[None, :]) * (1 / stats.v_size)[None, :], 0.0)
        v_step = step_size(v, None, 127 if C.pv == "int8" else 448)
        codes = narrow(v * (1 / v_step), buffers.v_tiles.dtype.element_ty)
        tl.store(tile_pointers(buffers.v_tiles, slot, C.block_v, C.block_n), in_operand_order(tl.trans(codes)))
        tl.store(buffers.tile_scales + 2 * slot + 1, v_step)
        if C.pv == "int8":
            sums = buffers.v_sums + slot.to(tl.int64) * C.block_v + tl.arange(0, C.block_v)
            tl.store(sums, 128 * tl.sum(codes.to(tl.int32), 0))
