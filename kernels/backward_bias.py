"""An additive mask's gradient. A program sums all that its tile is broadcast over, so nothing larger is kept."""

import triton
import triton.language as tl

from .arguments import Buffers, Gradients, Sizes
from .backward_terms import WEIGHT_UNIT, gradient_scale, score_gradients
from .heads import load_keys, load_values, open_head
from .masks import key_is_used
from .numerics import narrow


@triton.jit
def bias_gradients(buffers: Buffers, sizes: Sizes, grads: Gradients, C: tl.constexpr) -> None:
    BY_ROW: tl.constexpr = C.bias_gradient == "rows"
    tiles = tl.cdiv(sizes.keys, C.block_n)
    steps = tl.cdiv(sizes.queries, C.row_step)
    keys = tl.program_id(0) % tiles * C.block_n + tl.arange(0, C.block_n)
    plane = tl.program_id(0) // tiles
    first_step = 0
    if BY_ROW:
        plane, first_step = plane // steps, plane % steps
    first_batch, first_head = plane // sizes.bias_heads, plane % sizes.bias_heads

    d_bias = tl.zeros([C.block_n, C.row_step], tl.float32)
    for batch in range(first_batch, sizes.batch, sizes.bias_batch):
        for head in range(first_head, sizes.heads, sizes.bias_heads):
            at = open_head(buffers, sizes, tl.cast(batch, tl.int32), tl.cast(head, tl.int32), C)
            used = key_is_used(buffers, sizes, at, keys, C)
            k, v = load_keys(buffers, sizes, at, 0, keys, used, C), load_values(buffers, sizes, at, 0, keys, used, C)
            scale = gradient_scale(buffers, sizes, at, C)
            for step in range(first_step, first_step + 1 if BY_ROW else steps):
                rows = step * C.row_step + tl.arange(0, C.row_step)
                d_scores = score_gradients(buffers, sizes, grads, at, rows, keys, k, v, scale, True, C)[1]
                d_bias += d_scores * (1 / WEIGHT_UNIT / scale)

    strides = grads.d_bias_strides
    pointers = grads.d_bias + first_batch * strides.batch + first_head * strides.head + keys
    if BY_ROW:
        rows = first_step * C.row_step + tl.arange(0, C.row_step)
        inside = (keys < sizes.keys)[:, None] & (rows < sizes.queries)[None, :]
        tl.store(pointers[:, None] + rows[None, :] * strides.token, narrow(d_bias, pointers.dtype.element_ty), inside)
    else:
        tl.store(pointers, tl.sum(d_bias, 1), keys < sizes.keys)
