"""Put similar tokens next to each other, by halving them again and again along their sketches' main direction.

Whatever the sketches hold, each split only permutes its own stretch of the order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Plan, Sizes
from .heads import clamp
from .numerics import dot16, follow_previous_kernel, widen

RUN = tl.constexpr(constants.RUN)
MARKING_PARTS = tl.constexpr(constants.MARKING_PARTS)
SAMPLES = tl.constexpr(256)
# Tokens are ranked in this many bins over three standard deviations. Those in the middle bin keep their order.
BINS = tl.constexpr(32)


class Tokens(NamedTuple):
    """One head's tokens of one side."""

    order: tl.tensor
    marks: tl.tensor  # a copy of the order, with each token's bin in the low bits
    features: tl.tensor
    length: tl.tensor


@triton.jit
def count_planes(sizes: Sizes, C: tl.constexpr) -> tl.tensor:
    return sizes.batch * (sizes.heads if C.side == "queries" else sizes.heads // sizes.group)


@triton.jit
def open_tokens(sizes: Sizes, plan: Plan, C: tl.constexpr) -> tuple[Tokens, tl.tensor]:
    """This program's tokens, and which of the programs that work on them it is."""
    planes = count_planes(sizes, C)
    plane = (tl.program_id(0) % planes).to(tl.int64)
    if C.side == "queries":
        order, start, length = plan.query_order, plane * sizes.queries, sizes.queries
    else:
        order, start, length = (
            plan.key_order,
            plane * sizes.keys,
            tl.load(plan.plain_keys + plane * sizes.batch // planes),
        )
    return Tokens(order + start, plan.marks + start, plan.features + start * C.features, length), tl.program_id(
        0
    ) // planes


@triton.jit
def load_features(tokens: Tokens, numbers: tl.tensor, inside: tl.tensor, C: tl.constexpr) -> tl.tensor:
    pointers = tokens.features + numbers[:, None] * C.features + tl.arange(0, C.features)[None, :]
    return tl.load(pointers, inside[:, None], 0.0)


@triton.jit
def load_sample(
    tokens: Tokens, start: tl.tensor, end: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sketches from all along a stretch, from the `first` of its sample on; and which of them exist."""
    steps = first + tl.arange(0, min(C.block_m, SAMPLES))
    stride = tl.cdiv(end - start, SAMPLES)
    inside = steps < (end - start) // stride
    numbers = tl.load(tokens.order + start + steps * stride + steps * steps * 5 % stride, inside, 0)
    return load_features(tokens, numbers, inside, C), inside


@triton.jit
def widest_direction(covariance: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, covariance.shape[0])
    is_diagonal = channels[:, None] == channels[None, :]
    power = covariance
    for _squaring in tl.static_range(3):
        scaled = (power / (tl.sum(tl.where(is_diagonal, tl.abs(power), 0.0)) + 1e-20)).to(tl.float16)
        power = dot16(scaled, scaled)
    diagonal = tl.sum(tl.where(is_diagonal, power, 0.0), 0)
    return tl.sum(tl.where((diagonal == tl.max(diagonal, 0))[None, :], power, 0.0), 1)


@triton.jit
def with_unit_variance(direction: tl.tensor, covariance: tl.tensor) -> tl.tensor:
    return direction * tl.rsqrt(tl.maximum(tl.sum(covariance * direction[:, None] * direction[None, :]), 1e-16))


@triton.jit
def main_direction(
    tokens: Tokens, start: tl.tensor, middle: tl.tensor, end: tl.tensor, REFINEMENTS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights and the offset that turn a sketch into its bin."""
    ROWS: tl.constexpr = min(C.block_m, SAMPLES)
    moments = tl.zeros([C.features, C.features], tl.float32)
    sums = tl.zeros([C.features, 16], tl.float32)
    count = (end - start) // tl.cdiv(end - start, SAMPLES)
    for first in tl.range(0, count, ROWS, num_stages=1):
        features, inside = load_sample(tokens, start, end, first, C)
        moments = dot16(tl.trans(features), features, moments)
        sums = dot16(tl.trans(features), tl.full([ROWS, 16], 1.0, tl.float16), sums)
    mean = tl.max(sums, 1) / count
    covariance = moments / count - mean[:, None] * mean[None, :]
    direction = with_unit_variance(widest_direction(covariance), covariance)

    # Steps of two-means: turn towards the centre of the upper part. Of 16 cuts, one leaves it about the right size.
    for _refinement in range(REFINEMENTS):
        cuts = tl.sum(mean * direction, 0) + (tl.arange(0, 16) - 7.5) / 7
        sums, counts = tl.zeros([C.features, 16], tl.float32), tl.zeros([16], tl.float32)
        for first in tl.range(0, count, ROWS, num_stages=1):
            features, inside = load_sample(tokens, start, end, first, C)
            heights = dot16(features, tl.broadcast_to(direction[:, None], (C.features, 16)).to(tl.float16))
            above = ((heights > cuts[None, :]) & inside[:, None]).to(tl.float32)
            sums = dot16(tl.trans(features), above.to(tl.float16), sums)
            counts += tl.sum(above, 0)
        misses = tl.abs(counts / count * (end - start) - (end - middle))
        pulls = tl.where((misses == tl.min(misses, 0))[None, :], sums - mean[:, None] * counts[None, :], 0.0)
        direction = with_unit_variance(tl.sum(pulls, 1), covariance)
    direction *= BINS / 3
    return direction, -tl.sum(mean * direction, 0) + BINS / 2


@triton.jit
def mark_tokens(
    tokens: Tokens, first: tl.tensor, end: tl.tensor, direction: tl.tensor, offset: tl.tensor, C: tl.constexpr
) -> None:
    places = first + tl.arange(0, C.block_m)
    numbers = tl.load(tokens.order + places, places < end, 0)
    for _ in tl.range(first, end, C.block_m, num_stages=1):
        coming = tl.load(tokens.order + places + C.block_m, places + C.block_m < end, 0)
        features = load_features(tokens, numbers, places < end, C)
        bins = clamp((tl.sum(widen(features) * direction[None, :], 1) + offset).to(tl.int32), 0, BINS - 1)
        tl.store(tokens.marks + places, numbers * BINS + bins, places < end)
        numbers, places = coming, places + C.block_m
    tl.debug_barrier()


@triton.jit
def move_tokens(tokens: Tokens, start: tl.tensor, middle: tl.tensor, end: tl.tensor, C: tl.constexpr) -> None:
    """Put those with the lowest marks before `middle`."""
    counts = tl.zeros([BINS], tl.int32)
    MARKS: tl.constexpr = C.block_m * (4 if C.warps > 2 else 1)
    for first in tl.range(start, end, MARKS, num_stages=1):
        spots = first + tl.arange(0, MARKS)
        # Places past the end fall in the last bin, whose count is never needed.
        counts += tl.histogram(tl.load(tokens.marks + spots, spots < end, BINS - 1) % BINS, BINS)
    fits = tl.cumsum(counts, 0) < middle - start
    middle_bin = tl.sum(fits.to(tl.int32), 0)
    room = middle - start - tl.sum(tl.where(fits, counts, 0), 0)

    lower = 0
    tied = 0
    for first in tl.range(start, end, MARKS, num_stages=1):
        spots = first + tl.arange(0, MARKS)
        marks = tl.load(tokens.marks + spots, spots < end, 0)
        is_lower, is_tied = marks % BINS < middle_bin, marks % BINS == middle_bin
        flags = is_lower.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # two counts in one scan
        before = tl.cumsum(flags, 0) - flags
        ties = tied + (before >> 16)
        gone_left = lower + (before & 0xFFFF) + tl.minimum(ties, room)
        target = tl.where(is_lower | (is_tied & (ties < room)), start + gone_left, middle + spots - start - gone_left)
        tl.store(tokens.order + target, marks // BINS, spots < end)
        total = tl.sum(flags, 0)
        lower += total & 0xFFFF
        tied += total >> 16


@triton.jit
def halve_tokens(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """One split of one level, between whole blocks of rows. Each level has twice the programs of the last."""
    follow_previous_kernel(C)
    tokens, node = open_tokens(sizes, plan, C)
    PARTS: tl.constexpr = MARKING_PARTS if C.halving == "mark" else 1
    node, part, halves = node // PARTS, node % PARTS, 2 * tl.num_programs(0) // PARTS // count_planes(sizes, C)
    blocks = tl.cdiv(tokens.length, C.plan_rows).to(tl.int64)
    start = (2 * node * blocks // halves).to(tl.int32) * C.plan_rows
    middle = ((2 * node + 1) * blocks // halves).to(tl.int32) * C.plan_rows
    end = tl.minimum(((2 * node + 2) * blocks // halves).to(tl.int32) * C.plan_rows, tokens.length)
    if (start < middle) & (middle < end):
        if C.halving != "move":
            direction, offset = main_direction(tokens, start, middle, end, 2, C)
            length = tl.cdiv(end - start, PARTS)
            first = start + part * length
            mark_tokens(tokens, first, tl.minimum(first + length, end), direction, offset, C)
        if C.halving != "mark":
            move_tokens(tokens, start, middle, end, C)


@triton.jit
def split_blocks(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """Split one block of rows into runs, and then each run in two."""
    follow_previous_kernel(C)
    RUNS: tl.constexpr = C.plan_rows // RUN
    tokens, block = open_tokens(sizes, plan, C)
    for step in range(2 * RUNS - 1):
        in_runs = step < RUNS - 1
        start = block * C.plan_rows + tl.where(in_runs, step, step - (RUNS - 1)) * RUN
        middle = start + tl.where(in_runs, RUN, RUN // 2)
        end = tl.minimum(tl.where(in_runs, (block + 1) * C.plan_rows, start + RUN), tokens.length)
        if middle < end:
            direction, offset = main_direction(tokens, start, middle, end, 0, C)  # refining these gains nothing
            mark_tokens(tokens, start, end, direction, offset, C)
            move_tokens(tokens, start, middle, end, C)
        tl.debug_barrier()
