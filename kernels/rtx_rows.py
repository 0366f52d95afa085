"""Each thread of the RTX kernel keeps the running sums of one row, which leaves the registers to the products.

In a product, four neighbouring threads share four rows. These functions go from one arrangement to the other by
shuffles, where a change of layout would go through shared memory and make all warps wait.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(128)
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, PRODUCT.value))
OWN = gl.constexpr(gl.DistributedLinearLayout([], [[8], [64], [1], [2], [4]], [[16], [32]], [], [128]))
# As [32, 4], with the threads that share rows along the last axis.
QUADS = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))


@gluon.constexpr_function
def shuffling(mode: str, lane: int) -> str:
    return f"shfl.sync.{mode}.b32 $0, $1, {lane}, 0x1c03, -1;"


@gluon.jit
def shuffle(x: gl.tensor, MODE: gl.constexpr, LANE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(shuffling(MODE, LANE), "=f,f", [x], gl.float32, False, 1)


@gluon.jit
def halve(low: gl.tensor, high: gl.tensor, LANE: gl.constexpr, MAX: gl.constexpr) -> gl.tensor:
    """Of two threads, the first takes over the other's part of `low`, and gives it its own part of `high`."""
    is_first = (gl.arange(0, 4, gl.SliceLayout(0, QUADS)) & LANE == 0)[None, :]
    kept, taken = gl.where(is_first, low, high), shuffle(gl.where(is_first, high, low), "bfly", LANE)
    return gl.maximum(kept, taken) if MAX else kept + taken


@gluon.jit
def reduce_rows(x: gl.tensor, MAX: gl.constexpr) -> gl.tensor:
    """The maximum or the sum of each row of a product, for the thread that owns the row."""
    x = x.reshape(2, 4, 2, 8, x.shape[1] // 8, 4, 2).permute(1, 3, 5, 2, 0, 4, 6).reshape(32, 4, 2, 2, x.shape[1] // 4)
    low, high = (gl.max(x, 4) if MAX else gl.sum(x, 4)).split()
    a, b = low.split()
    c, d = high.split()
    a, b = gl.convert_layout(a, QUADS, True), gl.convert_layout(b, QUADS, True)
    c, d = gl.convert_layout(c, QUADS, True), gl.convert_layout(d, QUADS, True)
    own = halve(halve(a, c, 2, MAX), halve(b, d, 2, MAX), 1, MAX)
    return gl.convert_layout(own.reshape(4, 8, 2, 2).permute(2, 0, 3, 1).reshape(ROWS), OWN, True)


@gluon.jit
def spread(own: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Each row's number in all the columns of a product."""
    x = gl.convert_layout(own.reshape(2, 4, 2, 8).permute(1, 3, 0, 2).reshape(32, 4), QUADS, True)
    x = gl.join(
        gl.join(shuffle(x, "idx", 0), shuffle(x, "idx", 1)), gl.join(shuffle(x, "idx", 2), shuffle(x, "idx", 3))
    )
    x = x.reshape(4, 8, 1, 4, 1, 2, 2).broadcast_to(4, 8, COLUMNS // 8, 4, 2, 2, 2)
    return gl.convert_layout(x.permute(6, 0, 5, 1, 2, 3, 4).reshape(ROWS, COLUMNS), PRODUCT, True)
