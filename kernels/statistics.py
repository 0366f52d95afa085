"""Per-channel statistics of a key head, from evenly spaced queries and used keys.

Every program of the head takes the same sample, so all store the same numbers and none has to wait for another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Buffers, Sizes
from .heads import Head, load_keys, load_values, within
from .masks import key_is_used, used_span
from .numerics import dot16, narrow, widen
from .quantise import K_MEAN, SINK_TILE, V_MEAN, V_SIZE, balance_pointer, stats_pointer

SAMPLES = tl.constexpr(64)
SINK_ENERGY = tl.constexpr(0.25)  # a first value with less than this share of the others' energy is taken for a sink's


class Sample(NamedTuple):
    keys: tl.tensor
    used: tl.tensor
    count: tl.tensor
    distinct: tl.tensor


@triton.jit
def pick_keys(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> Sample:
    """The first used key is among them, since that is where an attention sink usually sits."""
    first, span = used_span(buffers, sizes, at, C)
    keys = first + spread_over(span, SAMPLES)
    used = key_is_used(buffers, sizes, at, keys, C)
    count = tl.maximum(tl.sum(used.to(tl.float32), 0), 1.0) if C.mask != "" else SAMPLES * 1.0
    return Sample(keys, used, count, tl.maximum(tl.minimum(count, span * 1.0), 1.0))


@triton.jit
def spread_over(span: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Irregular places, so as not to fall on one column of an image."""
    picks = tl.arange(0, COUNT)
    return ((picks + (picks * picks * 5 & 15) / 16) * (span / COUNT)).to(tl.int32)


@triton.jit
def column_sums(x: tl.tensor) -> tl.tensor:
    """Sums over the samples, on the tensor cores: a reduction across warps would take several times as long."""
    return tl.max(dot16(narrow(tl.full([16, SAMPLES], 1.0, tl.float32), x.dtype), x), 0)


@triton.jit
def relative_energy(x: tl.tensor, distinct: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each channel's energy over the mean one's, kept off zero: the fewer the samples, the less they are trusted."""
    energy = column_sums(narrow(x * x, tl.bfloat16))
    return energy / (tl.sum(energy, 0) / SIZE + 1e-36) + (2.0**-10 + 2 / (distinct * distinct))


@triton.jit
def energy_about(x: tl.tensor, centre: tl.tensor, sample: Sample, SIZE: tl.constexpr) -> tl.tensor:
    return relative_energy(tl.where(sample.used[:, None], widen(x) - centre[None, :], 0.0), sample.distinct, SIZE)


@triton.jit
def sample_queries(buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """From each query head of the key head in turn."""
    heads = at.kv_head * sizes.group + tl.arange(0, rows.shape[0]) % sizes.group
    channels = tl.arange(0, C.block_d)
    starts = buffers.q + at.batch * sizes.q.batch + heads * sizes.q.head + (at.q_start + rows) * sizes.q.token
    pointers = starts[:, None] + (channels if C.aligned else channels * sizes.q.channel)[None, :]
    return tl.load(pointers, within(rows < at.q_len, channels, C.head_size), 0.0)


@triton.jit
def store_key_stats(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> None:
    channels = tl.arange(0, C.block_d)
    q = sample_queries(buffers, sizes, at, spread_over(at.q_len, SAMPLES), C)
    sample = pick_keys(buffers, sizes, at, C)
    k = load_keys(buffers, sizes, at, 0, sample.keys, sample.used, C)
    mean = column_sums(k) / sample.count
    energy = energy_about(k, mean, sample, C.head_size)
    balance = tl.sqrt(tl.sqrt(energy / relative_energy(widen(q), SAMPLES * 1.0, C.head_size)))
    tl.store(balance_pointer(buffers, sizes, at) + channels, narrow(balance, k.dtype))
    tl.store(stats_pointer(buffers, sizes, at, K_MEAN) + channels, widen(narrow(mean, k.dtype)))


@triton.jit
def store_value_stats(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> None:
    sample = pick_keys(buffers, sizes, at, C)
    v = load_values(buffers, sizes, at, 0, sample.keys, sample.used, C)
    # A sink takes most of the weight and has a small value. Made the centre, that value suffers no rounding.
    first = column_sums(tl.where((tl.arange(0, SAMPLES) == 0)[:, None], v, tl.zeros_like(v)))
    typical = tl.sum(column_sums(narrow(widen(v) * widen(v), tl.bfloat16)), 0) / sample.count
    is_sink = tl.sum(first * first, 0) < typical * SINK_ENERGY
    mean = tl.where(is_sink, first, column_sums(v) / sample.count)
    energy = energy_about(v, mean, sample, C.value_size)
    channels = tl.arange(0, C.block_v)
    # Halfway to equal sizes, which minimises the error summed over channels.
    tl.store(stats_pointer(buffers, sizes, at, V_SIZE) + channels, tl.sqrt(tl.sqrt(energy)))
    tl.store(stats_pointer(buffers, sizes, at, V_MEAN) + channels, mean)
    tl.store(stats_pointer(buffers, sizes, at, SINK_TILE), tl.where(is_sink & (tl.min(sample.keys, 0) == 0), 0.0, -1.0))
