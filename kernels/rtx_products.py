"""The RTX kernel's two products. P.V has unsigned weights, where Triton's own products take signed bytes only.

Its bytes travel four to a 32-bit word, which is how the tensor cores take them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .numerics import ROUNDER_BITS
from .rtx_rows import PRODUCT

STEP = gl.constexpr(32)  # the bytes that one instruction sums over
# The assembler makes two instructions of these. A weight over 255, which only a sink has, becomes 255.
PACK = gl.constexpr(
    """{ .reg .s32 a, b, c, d;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.u8.s32.b32 c, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, c; }"""
)
# Each tensor gives the four numbers that a thread has of a 16 x 8 accumulator; those of V hold its two twice.
MULTIPLY = gl.constexpr(
    """mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32
    {$0, $1, $2, $3}, {$4, $6, $5, $7}, {$8, $9}, {$12, $13, $14, $15};"""
)
# For RTX 50 cards Triton's own takes pairs of registers, which costs a move for each.
MULTIPLY_ADD = gl.constexpr("fma.rn.f32 $0, $1, $2, $3;")


@gluon.jit
def multiply_keys(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, CHANNELS: gl.constexpr) -> gl.tensor:
    """The integer scores on top of `ROUNDER`, as floats. Loaded a step at a time, the operands need few registers."""
    scores = gl.full([q.shape[0], k.shape[0]], ROUNDER_BITS, gl.int32, PRODUCT)
    for first in gl.static_range(0, CHANNELS, STEP):
        right = k.slice(first, STEP, 1).permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 4))
        scores = mma_v2(q.slice(first, STEP, 1).load(gl.DotOperandLayout(0, PRODUCT, 4)), right, scores)
    return scores.to(gl.float32, bitcast=True)


@gluon.jit
def pack_weights(weights: gl.tensor) -> gl.tensor:
    """As [rows, keys / 16, 4] words. Each has the four keys that `in_operand_order` puts side by side."""
    even, odd = weights.reshape(weights.shape[0], weights.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).split()
    first, third = even.split()
    second, fourth = odd.split()
    return gl.inline_asm_elementwise(PACK, "=r,f,f,f,f", [first, second, third, fourth], gl.int32, True, 1)


@gluon.jit
def split_steps(words: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The [rows, 4, 4] words of a tile's 64 keys, as [rows, 2, 4] for each of its two steps."""
    return words.reshape(words.shape[0], 2, 2, 4).permute(0, 2, 3, 1).split()


@gluon.jit
def multiply_step(weights: gl.tensor, v: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Add the product of [rows, 2, 4] and [channels, 2, 4] words. All that precedes it only renames registers."""
    ROWS: gl.constexpr = sums.shape[0]
    EIGHTS: gl.constexpr = sums.shape[1] // 8
    shaped: gl.constexpr = sums.reshape(ROWS // 8, 8, EIGHTS, 8).type.layout
    weights = gl.convert_layout(weights.permute(0, 2, 1).reshape(ROWS // 8, 8, 8), gl.SliceLayout(2, shaped), True)
    weights = weights[:, :, None, :].broadcast_to(ROWS // 8, 8, EIGHTS, 8).reshape(sums.shape)
    v = v.reshape(EIGHTS, 8, 2, 4).permute(1, 0, 3, 2).reshape(8, EIGHTS, 8)
    v = gl.convert_layout(v, gl.SliceLayout(0, shaped), True)[None, :, :, :]
    v = v.broadcast_to(ROWS // 8, 8, EIGHTS, 8).reshape(sums.shape)
    operands = [gl.convert_layout(weights, sums.type.layout, True), gl.convert_layout(v, sums.type.layout, True), sums]
    return gl.inline_asm_elementwise(MULTIPLY, "=r,=r,=r,=r" + ",r" * 12, operands, gl.int32, True, 4)


@gluon.jit
def add_values(
    values: gl.tensor, carry: gl.tensor, weights: gl.tensor, v_tile: gl.shared_memory_descriptor
) -> gl.tensor:
    """`values * carry`, plus the product and `ROUNDER`. `v_tile` has a row of words for each channel."""
    CHANNELS: gl.constexpr = v_tile.shape[0]
    v = v_tile.permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 1)).permute(1, 0)
    v_steps = split_steps(v.reshape(CHANNELS, 4, 4))
    weight_steps = split_steps(weights)
    sums = gl.full([weights.shape[0], CHANNELS], ROUNDER_BITS, gl.int32, PRODUCT)
    for step in gl.static_range(2):
        sums = multiply_step(weight_steps[step], v_steps[step], sums)
    terms = [values, carry, sums.to(gl.float32, bitcast=True)]
    return gl.inline_asm_elementwise(MULTIPLY_ADD, "=f,f,f,f", terms, gl.float32, True, 1)
