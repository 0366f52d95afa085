"""Which kernel serves a call: a pure function of its shape, its precision and the GPU."""

from typing import NamedTuple

from ..kernels import settings
from ..kernels.arguments import Config
from ..kernels.settings import Gpu
from ..kernels.workspace import ceil_div

# Padded prompts up to this long mostly show few keys, and 16 bits serve the others well enough.
LONGEST_PROMPT = 1024


class Cost(NamedTuple):
    """Microseconds on an H200."""

    call: float
    key: float  # for each key of each head
    block: float  # for each block of rows that one processor takes: 192 in 8 bits, and otherwise 128
    tile: float  # for each 128 keys of such a block


# By kernel and padded head size; torch's include our repair. Fitted to timings of about 90 shapes.
HOPPER_COSTS = {
    ("torch", 64): Cost(10, 0, 1.0, 1.26),
    ("torch", 128): Cost(10, 0, 2.0, 1.74),
    ("exact", 64): Cost(6, 0, 1.2, 1.14),
    ("exact", 128): Cost(4, 0, 4.0, 1.98),
    ("hopper", 64): Cost(7, 0, 2.0, 1.23),
    ("hopper", 128): Cost(8, 0, 2.5, 2.03),
    ("bf16", 64): Cost(21, 2.1e-4, 3.9, 1.24),
    ("bf16", 128): Cost(22, 3.2e-4, 4.5, 1.66),
    ("fp8", 64): Cost(20, 3.5e-4, 5.8, 0.87),
    ("fp8", 128): Cost(22, 4.4e-4, 5.7, 1.37),
}
# Factors on a tile's cost: for cuDNN when it has no tail to mask, and for our 16-bit loop when it pads the channels.
WHOLE_TILES = 0.88
PADDED_CHANNELS = 1.25
# And for the 16-bit Hopper loop: when it skips most of the padding, and when it rescales at each tile.
SKIPPED_CHANNELS = 0.82
FLOAT16 = 1.12
TAIL_TILES = 0.7  # what masking the tail costs that loop, in tiles


def eight_bit_arithmetic(precision: str, gpu: Gpu) -> str:
    """The `Config.pv` that serves a precision when it quantises."""
    if precision == "fp8" or (precision == "fast" and gpu.is_datacentre and gpu.has_fp8):
        return "fp8"
    return "bf16" if gpu.is_datacentre or gpu.is_amd else "int8"


def is_padded(base: Config) -> bool:
    return base.mask != "" or base.has_kv_lens


def has_few_keys(base: Config, gpu: Gpu, queries: int, keys: int) -> bool:
    """Whether many queries attend to one short prompt, or to a padded one that may be short."""
    longest = LONGEST_PROMPT if is_padded(base) else settings.HELD_KEYS
    fits = max(base.block_d, base.block_v) <= (64 if gpu.is_amd else 128)
    return fits and keys <= longest and queries >= max(256, 2 * keys) and not (base.keys_vary_by_row or base.packed)


def hopper_time(kernel: str, base: Config, gpu: Gpu, heads: int, queries: int, keys: int) -> float:
    width = max(base.block_d, base.block_v, 64)
    cost = HOPPER_COSTS[kernel, width]
    tiles: float = ceil_div(keys, 128)
    if kernel in ("hopper", "bf16", "fp8"):
        blocks = heads * ceil_div(queries, 192)
        # A last round that is not full costs less: its blocks are shorter, and the guard's probe runs beside it.
        rounds = (blocks / gpu.processors + ceil_div(blocks, gpu.processors)) / 2
        if kernel == "hopper":
            rounds = max(rounds, 0.9)
            tiles += TAIL_TILES * (keys % 128 != 0)
            tiles *= SKIPPED_CHANNELS if 64 < base.head_size <= 96 else 1
            tiles *= FLOAT16 if base.dtype == "fp16" else 1
    else:
        rounds = ceil_div(heads * ceil_div(queries, 128), gpu.processors)
        if kernel == "torch" and keys % 128 == 0:
            tiles *= WHOLE_TILES
        if kernel == "exact" and base.head_size < width:
            tiles *= PADDED_CHANNELS
    return cost.call + cost.key * heads * keys + rounds * (cost.block + cost.tile * tiles)


def choose_kernel(
    precision: str, base: Config, gpu: Gpu, heads: int, queries: int, keys: int, usable: list[str]
) -> str:
    """One of "torch", "few keys", "exact", "hopper" (in 16 bits) and the 8-bit arithmetics.

    `heads` counts the whole batch, and `usable` has whichever of "torch" and "hopper" can serve the call.
    """
    eight_bit = eight_bit_arithmetic(precision, gpu)
    if precision in ("int8", "fp8"):
        return eight_bit
    if has_few_keys(base, gpu, queries, keys):
        return "few keys"
    width = max(base.block_d, base.block_v, 64)
    if settings.is_short(queries, keys) or (max(queries, keys) <= 64 and width <= 128):
        return "exact"
    if min(base.block_rows, base.block_keys) in range(2, 64):  # too small for an 8-bit tile
        return "exact"
    if settings.suits_hopper_kernel(base, gpu):
        # Over the few tiles that a block mask leaves, INT8 scores do not pay for the passes around them.
        is_16_bit = precision == "exact" or (precision == "auto" and base.block_rows > 1 and "hopper" in usable)
        others = [kernel for kernel in usable if kernel != "torch"] if is_16_bit else [eight_bit, *usable]
        return min(["exact", *others], key=lambda kernel: hopper_time(kernel, base, gpu, heads, queries, keys))
    if precision == "exact":
        return "exact"
    # AMD's torch may have no fused kernel.
    sixteen_bit = "torch" if "torch" in usable and not gpu.is_amd else "exact"
    if gpu.has_fast_cudnn:
        return sixteen_bit
    # The passes around the 8-bit loop cost a fixed time, and time in proportion to the tokens.
    pays = keys >= 384 and queries >= 768 and heads * queries * keys * width >= 2**25 * gpu.processors
    return eight_bit if pays and width <= 128 else sixteen_bit  # wider heads spill registers in 8 bits
