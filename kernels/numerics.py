"""Conversions and products, with the same results on a GPU and in Triton's interpreter.

The interpreter multiplies bfloat16 as integers, truncates when it narrows to it, and misrounds FP8.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(not isinstance(tl.cdiv, triton.runtime.JITFunction))
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Adding 1.5 * 2**23 rounds a float to a whole number and leaves that number in its low bits.
ROUNDER = tl.constexpr(12582912.0)
ROUNDER_BITS = tl.constexpr(0x4B400000)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest 16- or 8-bit value. Integers must already be in range."""
    if tl.int8 == DTYPE:
        result = (x + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(DTYPE, bitcast=True)
    elif INTERPRETED and tl.float8e4nv == DTYPE:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 1 / 64, (size * 512 + ROUNDER).to(tl.int32, bitcast=True) & 15, normal)
        result = tl.where(x < 0, code + 128, code).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def dot16(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:
        a = widen(a)
        b = widen(b)
    return tl.dot(a, b, acc)


@triton.jit
def subtract16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return narrow(widen(a) - widen(b), a.dtype) if INTERPRETED else a - b


@triton.jit
def multiply16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return narrow(widen(a) * widen(b), a.dtype) if INTERPRETED else a * b


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def largest_size(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude. Unlike a float maximum, it is NaN if any element is."""
    if INTERPRETED:  # where a custom reduction is a Python loop
        size = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)
    else:
        size = tl.reduce(tl.abs(x), AXIS, larger)
    return size


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@triton.jit
def instruct(PTX: tl.constexpr) -> None:
    tl.inline_asm_elementwise(PTX + " // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_previous_kernel(C: tl.constexpr) -> None:
    """A kernel whose launch overlaps the previous one must call this before it reads that one's results."""
    if C.overlap_launches:
        instruct("griddepcontrol.wait;")


@triton.jit
def admit_next_kernel(C: tl.constexpr) -> None:
    if C.overlap_launches:
        instruct("griddepcontrol.launch_dependents;")


@triton.jit
def follow_previous_kernel(C: tl.constexpr) -> None:
    """How most kernels in a chain begin: only the cost of launching them is hidden."""
    await_previous_kernel(C)
    admit_next_kernel(C)
