"""The steps on a tile that the Hopper kernel's 8-bit and 16-bit loops share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from .arguments import Buffers, Sizes
from .heads import Head
from .hopper_basics import ROWS, matrix_at, release, row_layout, stage_of, sync_group
from .hopper_loader import Shared
from .hopper_turns import await_turn, await_turn_after, pass_turn
from .masks import key_is_used, masked_logits, score_gain
from .numerics import INF

CLEARED_KEYS = gl.constexpr(32)


@gluon.jit
def clear_hidden_values(
    buffers: Buffers, sizes: Sizes, shared: Shared, at: Head, tile: gl.tensor, step: gl.tensor, C: gl.constexpr
) -> None:
    """A value that is read in place may be NaN although no query sees it. Each group writes the same zeros."""
    if C.v_in_place and C.can_have_empty_rows:  # noqa: SIM102 - decided when compiling
        if (C.mask != "" and C.grain == 1) | (at.k_len < gl.minimum((tile + 1) * C.block_n, sizes.keys)):
            layout: gl.constexpr = row_layout(C.block_v)
            for first in gl.static_range(0, C.block_n, CLEARED_KEYS):
                keys = tile * C.block_n + first + gl.arange(0, CLEARED_KEYS, gl.SliceLayout(1, layout))
                part = matrix_at(shared.v, step).slice(first, CLEARED_KEYS)
                part.store(gl.where(key_is_used(buffers, sizes, at, keys, C)[:, None], part.load(layout), 0.0))
            fence_async_shared()
            sync_group()


@gluon.jit
def mask_tile(
    buffers: Buffers,
    sizes: Sizes,
    shared: Shared,
    at: Head,
    first_row: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    scores: gl.tensor,
    gain: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """A partial tile's logits."""
    scores = scores.to(gl.float32)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))
    if C.banded:
        keys = tile * C.block_n + gl.arange(0, C.block_n, gl.SliceLayout(0, scores.type.layout))
        logits, _ = masked_logits(buffers, sizes, at, rows[:, None], keys[None, :], scores, gain[:, None], C)
    else:
        gain = score_gain(buffers, sizes, at, rows, gain, C)
        sync_group()  # or the assembler loads all biases during the product, and spills them
        biases = shared.biases.index(stage_of(shared.v, step)).load(gl.SliceLayout(0, scores.type.layout))[None, :]
        logits = scores * gain[:, None] + biases
        if C.pv == "exact" and C.can_have_empty_rows:  # a hidden key was read in place, and may be NaN
            logits = gl.where(biases == -INF, -INF, logits)
    return logits


@gluon.jit
def start_values(shared: Shared, step: gl.tensor, weights: gl.tensor, values: gl.tensor) -> gl.tensor:
    return warpgroup_mma(weights, matrix_at(shared.v, step), values, is_async=True)


@gluon.jit
def add_values_in_turn(
    shared: Shared,
    step: gl.tensor,
    weights: gl.tensor,
    total: gl.tensor,
    values: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """P.V in 16 bits. Given a `total` of the weights, the turn is not taken before that is summed."""
    if total is None:
        await_turn(GROUP)
    else:
        await_turn_after(total, GROUP)
    values = warpgroup_mma_wait(0, deps=[start_values(shared, step, weights, values)])
    pass_turn(GROUP)
    release(shared.v, step)
    return values
