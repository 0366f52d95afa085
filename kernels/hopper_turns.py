"""The barriers through which the Hopper kernel's three groups take turns at the tensor cores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .numerics import instruct


@gluon.constexpr_function
def turn_barrier(action: str, group: int) -> str:
    """Triton itself uses the low barrier numbers. Two groups, of 128 threads each, meet at each of these."""
    return f"bar.{action} {8 + group % 3}, 256;"


@gluon.constexpr_function
def turn_barrier_after(group: int) -> str:
    return "{ .reg .pred go; setp.neu.f32 go, $3, -1.0; @go " + turn_barrier("sync", group) + " }"


@gluon.jit
def await_turn(GROUP: gl.constexpr) -> None:
    instruct(turn_barrier("sync", GROUP))


@gluon.jit
def await_turn_after(weight: gl.tensor, GROUP: gl.constexpr) -> None:
    """No weight is -1, but the test keeps the assembler from taking the turn before it has summed them."""
    gl.inline_asm_elementwise(turn_barrier_after(GROUP), "=f,=f,f,f", [weight], gl.float32, False, 2)


@gluon.jit
def pass_turn(GROUP: gl.constexpr) -> None:
    instruct(turn_barrier("arrive", GROUP + 1))
