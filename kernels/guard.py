"""Find the heads whose 8-bit result may miss the error bound, and redo them in 16 bits, all on the device.

The estimate has two parts. `PROBE_ROWS` rows, computed exactly, measure any error that is spread over the head.
For errors that sit in a few rows, every row reports a pessimistic risk, worked out from its quantisation steps.
"""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Sizes
from .exact import attend_exactly, empty_sums, visit_tile
from .heads import Head, clamp, head_number, load_output, load_queries, open_head, open_share, row_offset
from .masks import row_has_keys
from .numerics import INF, LN_2, admit_next_kernel, await_previous_kernel, follow_previous_kernel, narrow, widen
from .skipping import is_listed
from .softmax import LOWEST

PROBE_ROWS = tl.constexpr(constants.PROBE_ROWS)
PARTS = tl.constexpr(constants.JUDGE_PARTS)
FIELDS = tl.constexpr(constants.EVIDENCE_FIELDS)
# Variance of an integer score's rounding noise, per channel: (mean square of Q's codes + of K's) / 12.
SCORE_NOISE = tl.constexpr(300.0)
# Variance of FP8's rounding of one weight and one value, relative to their product.
FP8_NOISE = tl.constexpr(0.002)
# The shares of all risk, and of risk above what the probe vouches for, that are assumed to have come true.
UNSEEN_SHARE = tl.constexpr(1 / constants.PROBE_ROWS)
UNVOUCHED_SHARE = tl.constexpr(0.5)
VOUCHING_ROWS = tl.constexpr(8)
SCANNED_ROWS = tl.constexpr(512)
# Where an output's energy is outside this range, float32 cannot be trusted to measure its error.
LEAST_ENERGY = tl.constexpr(1e-24)
MOST_ENERGY = tl.constexpr(1e36)


@triton.jit
def probe_rows(at: Head, picks: tl.tensor) -> tl.tensor:
    """One row from each of `PROBE_ROWS` equal stretches, at an irregular place so as not to follow an image's grid."""
    jitter = ((picks + 1) * (picks + 7 + 2 * (at.head & 1023)) * 40503 >> 3) & 1023
    rows = (((picks * 1024 + jitter).to(tl.int64) * at.q_len) // (PROBE_ROWS * 1024)).to(tl.int32)
    return tl.where(at.q_len > PROBE_ROWS, rows, picks)


@triton.jit
def probe_slots(sizes: Sizes, at: Head, shares: tl.tensor, picks: tl.tensor) -> tl.tensor:
    return (head_number(sizes, at) * sizes.shares + shares) * PROBE_ROWS + picks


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
    if C.pv == "fp8":
        risk += energy * FP8_NOISE
    pointers = buffers.row_risk + 2 * (row_offset(sizes, at, C) + rows)
    tl.store(pointers, narrow(energy, tl.bfloat16), rows < at.q_len)
    tl.store(pointers + 1, narrow(tl.where(sound, risk, INF), tl.bfloat16), rows < at.q_len)


@triton.jit
def probe_heads(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """16-bit attention of one head's probed rows over one share of its keys.

    It reads only the inputs, so where launches overlap it runs on processors that the 8-bit kernel has finished with.
    """
    admit_next_kernel(C)
    at, share = open_share(buffers, sizes, C)
    picks = tl.arange(0, PROBE_ROWS)
    rows = probe_rows(at, picks)
    q = load_queries(buffers, sizes, at, rows, C)
    sums = empty_sums(PROBE_ROWS, C.block_v)
    start, stride = share * C.block_n, sizes.shares * C.block_n
    if C.piece > 0:
        for first in tl.range(start, tl.minimum(sizes.summaries, at.k_len), stride, num_stages=1):
            sums = visit_tile(buffers, sizes, at, rows, first, q, sums, True, C)
        start += tl.cdiv(sizes.summaries - start, stride) * stride
    for first in range(start, at.k_len, stride):
        listed = is_listed(buffers, sizes, at, rows, first, C) if C.piece > 0 or C.tiles_fit_blocks else None
        sums = visit_tile(buffers, sizes, at, rows, first, q, sums, True, C, listed)
    slots = probe_slots(sizes, at, share, picks)
    mean = sums.weighted * tl.where(sums.total == 0, 0.0, 1 / sums.total)[:, None]
    pointers = buffers.probe_out + slots[:, None] * C.block_v + tl.arange(0, C.block_v)[None, :]
    tl.store(pointers, narrow(mean, tl.bfloat16))
    tl.store(buffers.probe_lse + slots, sums.unit + tl.log2(sums.total))
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous_kernel(C)  # so that waiting for this kernel is waiting for the 8-bit one too


@triton.jit
def exact_probe_rows(buffers: Buffers, sizes: Sizes, at: Head, picks: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Merge what each share of keys gave the probed rows."""
    ROWS: tl.constexpr = picks.shape[0]
    weighted = tl.zeros([ROWS, C.block_v], tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    peak = tl.full([ROWS], LOWEST, tl.float32)
    for start in range(0, sizes.shares, 6):
        for step in tl.static_range(6):  # unrolled, so that the loads are in flight together
            slots = probe_slots(sizes, at, start + step, picks)
            inside = start + step + picks * 0 < sizes.shares
            lse = tl.load(buffers.probe_lse + slots, inside, -INF)
            pointers = buffers.probe_out + slots[:, None] * C.block_v + tl.arange(0, C.block_v)[None, :]
            mean = widen(tl.load(pointers, inside[:, None], 0.0))
            carry = tl.exp2(peak - tl.maximum(peak, lse))
            peak = tl.maximum(peak, lse)
            weighted = weighted * carry[:, None] + mean * tl.exp2(lse - peak)[:, None]
            total = total * carry + tl.exp2(lse - peak)
    return weighted / total[:, None]


@triton.jit
def gather_evidence(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Sum one part of one head's evidence."""
    admit_next_kernel(C)
    await_previous_kernel(C)
    number = tl.program_id(0) // PARTS
    part = tl.program_id(0) % PARTS
    at = open_head(buffers, sizes, number // sizes.heads, number % sizes.heads, C)
    risks = buffers.row_risk + 2 * row_offset(sizes, at, C)

    picks = part * (PROBE_ROWS // PARTS) + tl.arange(0, PROBE_ROWS // PARTS)
    rows = probe_rows(at, picks)
    has_keys = row_has_keys(buffers, sizes, at, rows, C)
    out = load_output(buffers, sizes, at, rows, tl.arange(0, C.block_v), has_keys, C)
    probed = probe_rows(at, tl.arange(0, PROBE_ROWS))
    probed_risk = tl.load(risks + 2 * probed + 1, probed < at.q_len, 0.0)
    exact = tl.where(has_keys[:, None], exact_probe_rows(buffers, sizes, at, picks, C), 0.0)
    # The probe vouches for rows no riskier than those it met, but one lucky row vouches for little.
    vouched = tl.minimum(tl.max(widen(probed_risk), 0), tl.sum(widen(probed_risk), 0) * (1 / VOUCHING_ROWS))

    energy = tl.zeros([SCANNED_ROWS], tl.float32)
    unseen = energy
    riskiest = energy
    for start in range(part * SCANNED_ROWS, at.q_len, PARTS * SCANNED_ROWS):
        every = start + tl.arange(0, SCANNED_ROWS)
        energy += widen(tl.load(risks + 2 * every, every < at.q_len, 0.0))
        risk = widen(tl.load(risks + 2 * every + 1, every < at.q_len, 0.0))
        unseen += risk * UNSEEN_SHARE + tl.maximum(risk - vouched, 0.0) * UNVOUCHED_SHARE
        riskiest = tl.maximum(riskiest, risk)

    error = widen(out) - exact
    evidence = buffers.evidence + tl.program_id(0).to(tl.int64) * FIELDS
    tl.store(evidence, tl.sum(error * error) / clamp(at.q_len, 1, PROBE_ROWS))
    tl.store(evidence + 1, tl.sum(exact * exact) / clamp(at.q_len, 1, PROBE_ROWS))
    # A single row's luck does not average out, so the riskiest counts in full. An infinite risk always fails.
    unprobed = (at.q_len > PROBE_ROWS).to(tl.float32)
    tl.store(evidence + 2, (tl.sum(unseen, 0) + tl.max(riskiest, 0)) * unprobed / tl.maximum(at.q_len, 1))
    tl.store(evidence + 3, tl.sum(energy, 0) / tl.maximum(at.q_len, 1))


@triton.jit
def is_in_doubt(buffers: Buffers, numbers: tl.tensor, inside: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The verdict on each head. A head passes only on a true comparison, so any NaN fails it."""
    places = numbers[:, None].to(tl.int64) * (PARTS * FIELDS) + tl.arange(0, PARTS * FIELDS)[None, :]
    parts = tl.load(buffers.evidence + places, inside[:, None], 0.0)
    errors, energies = tl.sum(parts.reshape(numbers.shape[0], PARTS, 2, 2), 1).split()
    probe_error, unseen = errors.split()
    probe_energy, energy = energies.split()
    # One large probed row must not hide the others' error.
    estimate = probe_error / tl.minimum(probe_energy, energy) + unseen / energy
    accurate = (estimate <= limit * limit) & (energy > LEAST_ENERGY) & (energy < MOST_ENERGY)
    return inside & ~accurate & ((energy != 0) | (unseen != 0))


@triton.jit
def rescue_heads(buffers: Buffers, sizes: Sizes, layer: tl.int32, C: tl.constexpr) -> None:
    """Every program reaches the same verdicts, then takes its share of the failed heads' rows."""
    follow_previous_kernel(C)
    head_count = sizes.batch * sizes.heads
    failed = tl.zeros([], tl.int64)
    turn = tl.program_id(0)
    for start in range(0, head_count, 32):
        numbers = start + tl.arange(0, 32)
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
        tl.atomic_add(buffers.tally + 1, failed, sem="relaxed")
