"""What the backward kernels share: the rows' terms, and one tile's gradient of the scores."""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Gradients, Sizes
from .heads import Head, head_number, kv_number, load_rows, row_offset
from .masks import masked_logits, row_has_keys, score_gain
from .numerics import INF, LOG2_E, dot16
from .softmax import FP16_CEILING

RANGE_FIELDS = tl.constexpr(constants.RANGE_FIELDS)
# Weights are this many times too large, as in the forward pass, so that float16 keeps the small ones.
WEIGHT_UNIT = tl.constexpr(2.0**FP16_CEILING.value)


@triton.jit
def load_d_out(grads: Gradients, at: Head, rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load_rows(grads.d_out, grads.d_out_strides, at, rows, tl.arange(0, C.block_v), wanted, C.value_size, C)


@triton.jit
def load_d_lse(
    sizes: Sizes, grads: Gradients, at: Head, rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if C.with_lse:
        d_lse = tl.load(grads.d_lse + row_offset(sizes, at, C) + rows, wanted, 0.0)
    else:
        d_lse = tl.zeros(rows.shape, tl.float32)
    return d_lse


@triton.jit
def row_stats(
    buffers: Buffers, sizes: Sizes, at: Head, rows: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to each row's unit of weight and to its `delta`, and whether they exist.

    They are kept in whole blocks, so that a step of rows can read them aligned and unmasked.
    """
    if C.selected:  # a query's heads lie together
        place = (2 * (kv_number(sizes, at) * sizes.queries + rows) - at.kv_head) * C.selected + at.head
        pointers, length, exists = buffers.row_stats + place, C.selected, rows < at.q_rows
    else:
        if C.packed:
            block = at.head.to(tl.int64) * (sizes.queries // C.plan_rows + sizes.batch) + at.batch
            block += at.q_start // C.plan_rows
        else:
            block = head_number(sizes, at) * tl.cdiv(sizes.queries, C.plan_rows)
        pointers = buffers.row_stats + block * (2 * C.plan_rows) + rows
        length = tl.cdiv(at.q_rows, C.plan_rows) * C.plan_rows
        exists = rows < length
    return pointers, pointers + length, exists


@triton.jit
def head_ranges(buffers: Buffers, sizes: Sizes, at: Head) -> tl.tensor:
    return buffers.ranges + kv_number(sizes, at) * RANGE_FIELDS


@triton.jit
def gradient_scale(buffers: Buffers, sizes: Sizes, at: Head, C: tl.constexpr) -> tl.tensor:
    """A factor on dS that puts it at the top of float16's range, whatever the loss's scale. bfloat16 needs none."""
    scale = 1.0
    if C.dtype == "fp16":
        ranges = head_ranges(buffers, sizes, at).to(tl.pointer_type(tl.float32))
        scale = 1 / (tl.sqrt(tl.load(ranges)) * tl.sqrt(tl.load(ranges + 1)) + tl.load(ranges + 2) + 1e-20)
    return scale


@triton.jit
def score_gradients(
    buffers: Buffers,
    sizes: Sizes,
    grads: Gradients,
    at: Head,
    rows: tl.tensor,
    keys: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scale: tl.tensor,
    PARTIAL: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights and dS as [keys, rows], in `WEIGHT_UNIT`s and dS times `scale` too; then the rows' Q and dO."""
    has_keys = rows < at.q_len
    is_scored = has_keys
    if PARTIAL and not C.selected:
        has_keys = row_has_keys(buffers, sizes, at, rows, C)
        is_scored = has_keys & (score_gain(buffers, sizes, at, rows, 1.0, C) != 0)
    q = load_rows(buffers.q, sizes.q, at, rows, tl.arange(0, C.block_d), is_scored, C.head_size, C)
    d_out = load_d_out(grads, at, rows, has_keys, C)
    unit_pointers, delta_pointers, exists = row_stats(buffers, sizes, at, rows, C)
    if C.selected:
        unit, delta = tl.where(exists, tl.load(unit_pointers, exists, 0.0), INF), tl.load(delta_pointers, exists, 0.0)
    else:
        unit, delta = tl.load(unit_pointers), tl.load(delta_pointers)

    scores = dot16(k, tl.trans(q))
    d_weights = dot16(v, tl.trans(d_out))
    if PARTIAL:
        logits, _ = masked_logits(buffers, sizes, at, rows[None, :], keys[:, None], scores, sizes.scale * LOG2_E, C)
    else:
        logits = scores * (sizes.scale * LOG2_E)
    weights = tl.exp2(logits - unit[None, :])
    return weights, weights * (d_weights * scale - (delta * scale)[None, :]), q, d_out
