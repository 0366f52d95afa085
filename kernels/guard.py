"""Find the heads whose 8-bit result may miss the error bound, and redo them in 16 bits, all on the device.

The estimate has two parts. `PROBE_ROWS` rows, computed exactly, measure any error that is spread over the head.
For errors that sit in a few rows, every row reports a pessimistic risk, worked out from its quantisation steps.
"""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .exact import attend_exactly
from .heads import Head, head_number, open_head, row_offset, token_pointers, within
from .masks import row_has_keys
from .numerics import INF, LN_2, await_previous_kernel, widen
from .softmax import LOWEST

PROBE_ROWS = tl.constexpr(constants.PROBE_ROWS)
PARTS = tl.constexpr(constants.JUDGE_PARTS)
FIELDS = tl.constexpr(constants.EVIDENCE_FIELDS)
# Variance of an integer score's rounding noise, per channel: (mean square of Q's codes + of K's) / 12.
SCORE_NOISE = tl.constexpr(300.0)
# The share of all risk that is assumed to have come true in rows that the probe did not meet.
UNSEEN_SHARE = tl.constexpr(1 / 32)
# Where an output's energy is outside this range, float32 cannot be trusted to measure its error.
LEAST_ENERGY = tl.constexpr(1e-24)
MOST_ENERGY = tl.constexpr(1e36)


@triton.jit
def probe_rows(at: Head, picks: tl.tensor) -> tl.tensor:
    """One row from each of `PROBE_ROWS` equal stretches, at an irregular place so as not to follow an image's grid."""
    jitter = ((picks + 1) * (picks + 7 + 2 * (at.head & 1023)) * 40503 >> 3) & 1023
    return (((picks * 1024 + jitter).to(tl.int64) * at.q_len) // (PROBE_ROWS * 1024)).to(tl.int32)


@triton.jit
def probe_slots(sizes: Sizes, at: Head, chunks: tl.tensor, picks: tl.tensor) -> tl.tensor:
    return (head_number(sizes, at) * sizes.chunks + chunks) * PROBE_ROWS + picks


@triton.jit
def store_risk(
    buffers: Buffers,
    sizes: Sizes,
    at: Head,
    rows: tl.tensor,
    energy: tl.tensor,
    score_step: tl.tensor,
    other_risk: tl.tensor,
    sound: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Record each row's squared size, and the squared error it would have if no noise averaged out.

    `score_step` is the squared logit, in log2 units, of one step of the integer scores that carry the row's weight.
    """
    risk = energy * score_step * (SCORE_NOISE * C.block_d * LN_2 * LN_2) + other_risk
    pointers = buffers.row_risk + 2 * (row_offset(sizes, at, C) + rows)
    tl.store(pointers, energy, rows < at.q_len)
    tl.store(pointers + 1, tl.where(sound, risk, INF), rows < at.q_len)


@triton.jit
def exact_probe_rows(buffers: Buffers, sizes: Sizes, at: Head, picks: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Merge what each chunk of keys gave the probed rows."""
    ROWS: tl.constexpr = picks.shape[0]
    values = tl.zeros([ROWS, C.block_v], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], LOWEST, tl.float32)
    for start in range(0, sizes.chunks, 16):
        chunks = start + tl.arange(0, 16)[:, None]
        slots = probe_slots(sizes, at, chunks, picks[None, :])
        lse = tl.load(buffers.probe_lse + slots, chunks < sizes.chunks, -INF)
        pointers = buffers.probe_out + slots[:, :, None] * C.block_v + tl.arange(0, C.block_v)[None, None, :]
        means = widen(tl.load(pointers, (chunks < sizes.chunks)[:, :, None], 0.0))
        new_peak = tl.maximum(peak, tl.max(lse, 0))
        carry = tl.exp2(peak - new_peak)
        weights = tl.exp2(lse - new_peak[None, :])
        values = values * carry[:, None] + tl.sum(means * weights[:, :, None], 0)
        total = total * carry + tl.sum(weights, 0)
        peak = new_peak
    return values / total[:, None]


@triton.jit
def gather_evidence(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Sum one part of one head's evidence."""
    await_previous_kernel(C)
    number = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    at = open_head(buffers, sizes, number // sizes.heads, number % sizes.heads, C)
    risks = buffers.row_risk + 2 * row_offset(sizes, at, C)

    picks = part * (PROBE_ROWS // PARTS) + tl.arange(0, PROBE_ROWS // PARTS)
    rows = probe_rows(at, picks)
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    channels = tl.arange(0, C.block_v)
    pointers = token_pointers(buffers.out, sizes.out, at.batch, at.head, at.q_start, rows, channels, C)
    out = widen(tl.load(pointers, within(has_keys, channels, C.value_size), 0.0))
    probed = probe_rows(at, tl.arange(0, PROBE_ROWS))
    probed_risk = tl.max(tl.load(risks + 2 * probed + 1, probed < at.q_len, 0.0), 0)
    exact = tl.where(has_keys[:, None], exact_probe_rows(buffers, sizes, at, picks, C), 0.0)

    energy = tl.zeros([1024], tl.float32)
    unseen = energy
    for start in range(part * 1024, at.q_len, PARTS * 1024):
        every = start + tl.arange(0, 1024)
        energy += tl.load(risks + 2 * every, every < at.q_len, 0.0)
        risk = tl.load(risks + 2 * every + 1, every < at.q_len, 0.0)
        # The probe vouches for rows no riskier than those it met. Risk beyond that counts in full.
        unseen += UNSEEN_SHARE * risk + tl.maximum(risk - probed_risk, 0.0)

    evidence = buffers.evidence + tl.program_id(0).to(tl.int64) * FIELDS
    tl.store(evidence, tl.sum((out - exact) * (out - exact)))
    tl.store(evidence + 1, tl.sum(exact * exact))
    tl.store(evidence + 2, tl.sum(energy, 0) / tl.maximum(at.q_len, 1))
    tl.store(evidence + 3, tl.sum(unseen, 0) / tl.maximum(at.q_len, 1))
    tl.store(evidence + 4, tl.sum(has_keys.to(tl.float32), 0))


@triton.jit
def sum_evidence(buffers: Buffers, numbers: tl.tensor, inside: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    parts = numbers[:, None].to(tl.int64) * PARTS + tl.arange(0, PARTS)[None, :]
    return tl.sum(tl.load(buffers.evidence + parts * FIELDS + FIELD, inside[:, None], 0.0), 1)


@triton.jit
def is_in_doubt(buffers: Buffers, numbers: tl.tensor, inside: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The verdict on each head. A head passes only on a true comparison, so any NaN fails it."""
    probe_error = sum_evidence(buffers, numbers, inside, 0)
    probe_energy = sum_evidence(buffers, numbers, inside, 1)
    energy = sum_evidence(buffers, numbers, inside, 2)
    unseen = sum_evidence(buffers, numbers, inside, 3)
    probed = sum_evidence(buffers, numbers, inside, 4)
    # One large probed row must not hide the others' error.
    estimate = probe_error / tl.minimum(probe_energy, energy * PROBE_ROWS) + unseen / energy
    accurate = (estimate <= limit * limit) & (energy > LEAST_ENERGY) & (energy < MOST_ENERGY)
    empty = (probed == 0) & (energy == 0) & (unseen == 0)
    return inside & ~(accurate | empty)


@triton.jit
def rescue_heads(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Every program reaches the same verdicts, then takes its share of the failed heads' rows."""
    await_previous_kernel(C)
    head_count = sizes.batch * sizes.heads
    failed = 0
    turn = tl.program_id(0)
    for start in range(0, head_count, 64):
        numbers = start + tl.arange(0, 64)
        waiting = tl.where(is_in_doubt(buffers, numbers, numbers < head_count, sizes.error_limit), numbers, head_count)
        number = tl.min(waiting, 0)
        while number < head_count:
            at = open_head(buffers, sizes, number // sizes.heads, number % sizes.heads, C)
            blocks = tl.cdiv(at.q_len, C.block_m)
            while turn < blocks:
                attend_exactly(buffers, sizes, at, turn * C.block_m, layer, C)
                turn += tl.num_programs(0)
            turn -= blocks
            failed += 1
            number = tl.min(tl.where(waiting > number, waiting, head_count), 0)
    if tl.program_id(0) == 0:
        tl.atomic_add(buffers.tally, head_count.to(tl.int64), sem="relaxed")
        tl.atomic_add(buffers.tally + 1, failed.to(tl.int64), sem="relaxed")
