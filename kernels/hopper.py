"""The forward kernel for Hopper, in Gluon: persistent, with one loading warp and three groups of 64 rows.

The groups share each K/V tile and take turns at P.V. Left to share the tensor cores they fall into step; in turns,
one's softmax runs under the others' products.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from .arguments import Buffers, Sizes
from .heads import store_output
from .hopper_basics import FLAT, ROWS, Ring, await_ready, make_ring, make_tiles, release, row_layout
from .hopper_exact import attend_in_16_bits
from .hopper_loader import GROUPS, Shared, count_blocks, load, open_block
from .hopper_quantised import attend_in_8_bits
from .hopper_turns import await_turn, pass_turn
from .numerics import follow_previous_kernel
from .quantise import ROTATION, query_rotation


@gluon.jit
def stand_by(shared: Shared, step: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    """A group with no rows still has to take its turns and hand every tile back."""
    if C.pv == "exact":
        await_ready(shared.k, step)
        release(shared.k, step)
    await_ready(shared.v, step)
    release(shared.v, step)
    await_turn(GROUP)
    pass_turn(GROUP)


@gluon.jit
def attend(buffers: Buffers, sizes: Sizes, shared: Shared, GROUP: gl.constexpr, C: gl.constexpr) -> None:
    _, blocks = count_blocks(sizes, C)
    step = 0
    q_step = gl.to_tensor(GROUP)
    if GROUP == GROUPS - 1:
        pass_turn(GROUP)
    # Whatever is hoisted out of this loop has no register to stay in.
    for block in tl.range(gl.program_id(0), blocks, gl.num_programs(0), disable_licm=True):
        at, first_row, end_row, schedule = open_block(buffers, sizes, block, C)
        first_row += GROUP * ROWS
        end_step = step + schedule.full + schedule.partial
        await_ready(shared.q, q_step)
        if first_row < end_row:
            if C.pv == "exact":
                out = attend_in_16_bits(buffers, sizes, shared, at, first_row, schedule, q_step, step, GROUP, C)
            else:
                out = attend_in_8_bits(buffers, sizes, shared, at, first_row, schedule, q_step, step, GROUP, C)
            layout: gl.constexpr = out.type.layout
            rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
            channels = gl.arange(0, C.block_v, gl.SliceLayout(0, layout))
            store_output(buffers, sizes, at, rows, channels, out, C)
        else:
            release(shared.q, q_step)
            for idle in range(step, end_step):
                stand_by(shared, idle, GROUP, C)
        step = end_step
        q_step += GROUPS
    if GROUP == 0:
        await_turn(GROUP)  # leaves no barrier half arrived at


@gluon.jit
def allocate(
    q_desc: tma.tensor_descriptor, k_desc: tma.tensor_descriptor, v_desc: tma.tensor_descriptor, C: gl.constexpr
) -> Shared:
    k = make_ring(make_tiles(k_desc, C.stages, C.block_n, C.block_d), GROUPS)
    if C.pv == "fp8":
        v = make_tiles(v_desc, C.stages, C.block_v, C.block_n)
    else:
        v = make_tiles(v_desc, C.stages, C.block_n, C.block_v)
    biases = gl.allocate_shared_memory(gl.float32, [C.stages, C.block_n], FLAT)
    if C.pv == "exact":
        # A group reads its queries to the last, so the next ones need room of their own.
        q = make_ring(make_tiles(q_desc, 2 * GROUPS, ROWS, C.block_d), 1)
        shared = Shared(q, k, make_ring(v, GROUPS), biases, v, v, v, v)
    else:
        columns = gl.arange(0, ROTATION, gl.SliceLayout(0, row_layout(ROTATION)))
        rotation = query_rotation(gl.arange(0, ROTATION, gl.SliceLayout(1, row_layout(ROTATION))), columns)
        # FP8's 1.0 is given as bits: ptxas miscompiles a cast of the constant.
        ones = gl.full([8, 128], 0x38, gl.int8, row_layout(128)).to(gl.float8e4nv, bitcast=True)
        shared = Shared(
            make_ring(make_tiles(q_desc, GROUPS, ROWS, C.block_d), 1),
            k,
            Ring(v, k.ready, k.free),
            biases,
            gl.allocate_shared_memory(gl.int8, [GROUPS, ROWS, C.block_d], gl.NVMMASharedLayout(C.block_d, 8)),
            gl.allocate_shared_memory(
                q_desc.dtype, rotation.shape, gl.NVMMASharedLayout(64, 16), rotation.to(q_desc.dtype)
            ),
            gl.allocate_shared_memory(ones.dtype, ones.shape, gl.NVMMASharedLayout(128, 8), ones),
            gl.allocate_shared_memory(gl.float32, [C.stages, C.pieces], FLAT),
        )
    fence_async_shared()
    return shared


@gluon.jit
def hopper_attention(
    buffers: Buffers,
    sizes: Sizes,
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    C: gl.constexpr,
) -> None:
    shared = allocate(q_desc, k_desc, v_desc, C)
    follow_previous_kernel(C)
    gl.warp_specialize(
        [
            (attend, (buffers, sizes, shared, gl.constexpr(0), C)),
            (attend, (buffers, sizes, shared, gl.constexpr(1), C)),
            (attend, (buffers, sizes, shared, gl.constexpr(2), C)),
            (load, (q_desc, k_desc, v_desc, buffers, sizes, shared, C)),
        ],
        [4, 4, 1],
        [160, 160, 32],
    )
