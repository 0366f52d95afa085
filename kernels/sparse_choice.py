"""Choose the pieces of keys that each block of rows computes exactly: those to which its centres give most weight."""

import triton
import triton.language as tl

from .arguments import Buffers, Plan, Sizes
from .heads import Head, clamp, head_number, kv_number, open_head
from .masks import LIST_HEADER, RUN, count_pieces, piece_list
from .numerics import INF, LOG2_E, dot16, follow_previous_kernel
from .skipping import first_bit, skipped_words
from .softmax import LOWEST
from .sparse_gather import CENTRE_ROWS, CENTRE_SLOTS, CHOICE_KEYS, choosable_keys

SCORE_BITS = tl.constexpr(12)  # 32 steps to each doubling of a weight
# Where a token attends to itself, no mean shows it. So a block's own keys count as if they had this much more weight.
OWN_WEIGHT = tl.constexpr(0.02)
# Their places in the tally.
SPARSE_BLOCKS = tl.constexpr(3)
COMPUTED_BLOCKS = tl.constexpr(4)


@triton.jit
def load_centres(
    sizes: Sizes, plan: Plan, at: Head, pieces: tl.tensor, count: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pieces' centres, and what is added to their logits."""
    places = kv_number(sizes, at) * count_pieces(sizes, C) + pieces
    pointers = plan.k_centres + places[:, None] * C.block_d + tl.arange(0, C.block_d)[None, :]
    entropies = tl.load(plan.entropies + places, pieces < count, 0.0)
    return tl.load(pointers, (pieces < count)[:, None], 0.0), tl.where(pieces < count, entropies, -INF)


@triton.jit
def score_pieces(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """For a few blocks of rows, each piece's weight, as the leading bits of a float."""
    follow_previous_kernel(C)
    BLOCKS: tl.constexpr = C.block_m // CENTRE_SLOTS
    blocks = tl.cdiv(sizes.queries, C.plan_rows)
    head = tl.program_id(0) // tl.cdiv(blocks, BLOCKS)
    at = open_head(buffers, sizes, head // sizes.heads, head % sizes.heads, C)
    first_block = tl.program_id(0) % tl.cdiv(blocks, BLOCKS) * BLOCKS
    # Blocks take turns, so that below one thread sums a block's centres.
    owners, slots = first_block + tl.arange(0, C.block_m) % BLOCKS, tl.arange(0, C.block_m) // BLOCKS
    filled = (slots * CENTRE_ROWS < C.plan_rows) & (owners * C.plan_rows + slots * CENTRE_ROWS < sizes.queries)
    pointers = plan.q_centres + ((head_number(sizes, at) * blocks + owners) * CENTRE_SLOTS + slots)[:, None] * C.block_d
    q = tl.load(pointers + tl.arange(0, C.block_d)[None, :], filled[:, None], 0.0)
    count, gain = choosable_keys(plan, at) // C.piece, sizes.scale * LOG2_E

    peak = tl.full([C.block_m], LOWEST, tl.float32)
    total = tl.zeros([C.block_m], tl.float32)
    for first in range(0, count, C.block_n):
        k, extra = load_centres(sizes, plan, at, first + tl.arange(0, C.block_n), count, C)
        logits = dot16(q, tl.trans(k)) * gain + extra[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
        peak = new_peak
    unit = tl.where(filled, peak + tl.log2(total * CENTRE_SLOTS), INF)

    numbers = first_block + tl.arange(0, BLOCKS)
    rows = plan.scores + (head_number(sizes, at) * blocks + numbers) * count_pieces(sizes, C)
    for first in range(0, count, C.block_n):
        pieces = first + tl.arange(0, C.block_n)
        k, extra = load_centres(sizes, plan, at, pieces, count, C)
        weights = tl.exp2(dot16(k, tl.trans(q)) * gain + extra[:, None] - unit[None, :])
        weights = tl.sum(weights.reshape(C.block_n, CENTRE_SLOTS, BLOCKS), 1)
        if C.side == "both":
            weights += tl.where(pieces[:, None] * C.piece // C.plan_rows == numbers[None, :], OWN_WEIGHT, 0.0)
        scores = clamp(weights.to(tl.int32, bitcast=True) >> (30 - SCORE_BITS), 0, 2**SCORE_BITS - 1)
        tl.store(rows[None, :] + pieces[:, None], scores, (numbers < blocks)[None, :] & (pieces < count)[:, None])


@triton.jit
def count_from(scores: tl.tensor, count: tl.tensor, least: tl.tensor, C: tl.constexpr) -> tl.tensor:
    found = 0
    for first in range(0, count, C.block_n):
        pieces = first + tl.arange(0, C.block_n)
        found += tl.sum((tl.load(scores + pieces, pieces < count, -1) >= least).to(tl.int32), 0)
    return found


@triton.jit
def choose_pieces(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """List one block of rows' best pieces, and mark the others as skipped."""
    follow_previous_kernel(C)
    PIECES: tl.constexpr = RUN // C.piece
    WORDS: tl.constexpr = C.block_n // PIECES // 16
    blocks = tl.cdiv(sizes.queries, C.plan_rows)
    head, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * C.plan_rows
    at = open_head(buffers, sizes, head // sizes.heads, head % sizes.heads, C)
    scores = plan.scores + tl.program_id(0).to(tl.int64) * count_pieces(sizes, C)
    choosable = choosable_keys(plan, at)
    count, tiles = choosable // C.piece, choosable // CHOICE_KEYS
    # Plain keys that fill no tile are always computed, and count towards the density.
    plain = tl.load(plan.plain_keys + at.batch)
    wanted = (plain * plan.density - (plain - choosable)) / CHOICE_KEYS
    budget = clamp((wanted + 0.5).to(tl.int32), 1, tiles) * (CHOICE_KEYS // C.piece)

    least = 0
    bit = tl.full([], 2 ** (SCORE_BITS - 1), tl.int32)
    while bit > 0:
        least += tl.where(count_from(scores, count, least + bit, C) >= budget, bit, 0)
        bit //= 2
    room = budget - count_from(scores, count, least + 1, C)

    listed, skipped = piece_list(buffers, sizes, at, first_row, C), skipped_words(buffers, sizes, at, first_row, C)
    tl.store(listed, budget)
    tl.store(listed + 1, choosable)
    chosen = 0
    for first in range(0, count_pieces(sizes, C), C.block_n):
        pieces = first + tl.arange(0, C.block_n)
        score = tl.load(scores + pieces, pieces < count, -1)
        is_tied = (score == least).to(tl.int32)
        is_chosen = ((score > least) | ((is_tied != 0) & (tl.cumsum(is_tied, 0) <= room))).to(tl.int32)
        places = chosen + tl.cumsum(is_chosen, 0) + (LIST_HEADER - 1)
        tl.store(listed + places, sizes.summaries // C.piece + pieces, is_chosen != 0)
        chosen += tl.sum(is_chosen, 0)
        room -= tl.sum(is_tied, 0)
        halves = 3 if PIECES == 1 else 1 << pieces % 2
        bits = tl.where((is_chosen == 0) & (pieces < count), halves << first_bit(pieces // PIECES), 0)
        bits = tl.sum(bits.reshape(WORDS, 16 * PIECES), 1)
        words = first // PIECES // 16 + tl.arange(0, WORDS)
        tl.store(skipped + words, bits, words < sizes.summaries // 16)

    if first_row == 0:
        tl.store(plan.lengths + at.batch, tl.where(at.k_len > 0, sizes.summaries + at.k_len, 0))
        rows, computed = sizes.queries.to(tl.int64), budget * C.piece + at.k_len - choosable
        tl.atomic_add(buffers.tally + SPARSE_BLOCKS, rows * at.k_len, sem="relaxed")
        tl.atomic_add(buffers.tally + COMPUTED_BLOCKS, rows * computed, sem="relaxed")
