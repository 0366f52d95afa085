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
    block: float  # for each block of 192 rows that one processor takes
    tile: float  # for each 128 keys of such a block


# By kernel and padded head size.
HOPPER_COSTS = {
    ("torch", 64): Cost(8, 0, 1.0, 1.65),
    ("torch", 128): Cost(8, 0, 1.3, 2.45),
    ("exact", 64): Cost(3, 0, 2.0, 1.85),
    ("exact", 128): Cost(3, 0, 5.0, 3.3),
    ("bf16", 64): Cost(16, 1.0e-4, 4.0, 1.3),
    ("bf16", 128): Cost(16, 1.9e-4, 6.0, 1.7),
    ("fp8", 64): Cost(16, 1.5e-4, 4.0, 0.97),
    ("fp8", 128): Cost(16, 3.0e-4, 6.0, 1.35),
}


def eight_bit_arithmetic(precision: str, gpu: Gpu) -> str:
    """The `Config.pv` that serves a precision when it quantises."""
    if precision == "fp8" or (precision == "fast" and gpu.is_datacentre and gpu.has_fp8):
        return "fp8"
    return "bf16" if gpu.is_datacentre or gpu.is_amd else "int8"


def has_few_keys(base: Config, gpu: Gpu, queries: int, keys: int) -> bool:
    """Whether many queries attend to one short prompt, or to a padded one that may be short."""
    longest = LONGEST_PROMPT if base.mask or base.has_kv_lens else settings.HELD_KEYS
    fits = max(base.block_d, base.block_v) <= (64 if gpu.is_amd else 128)
    return fits and keys <= longest and queries >= max(256, 2 * keys) and not (base.keys_vary_by_row or base.packed)


def hopper_time(kernel: str, width: int, gpu: Gpu, heads: int, queries: int, keys: int) -> float:
    cost = HOPPER_COSTS[kernel, width]
    rounds = heads * queries / 192 / gpu.processors
    if kernel in ("bf16", "fp8"):
        full_rounds, rest = divmod(heads * ceil_div(queries, 192), gpu.processors)
        rounds = full_rounds + (0 if rest == 0 else 2 / 3 if settings.count_narrow_heads(gpu, heads, queries) else 1)
    return cost.call + cost.key * heads * keys + rounds * (cost.block + cost.tile * ceil_div(keys, 128))


def choose_kernel(
    precision: str, base: Config, gpu: Gpu, heads: int, queries: int, keys: int, torch_is_safe: bool
) -> str:
    """One of "torch", "few keys", "exact" and the 8-bit arithmetics. `heads` counts the whole batch."""
    eight_bit = eight_bit_arithmetic(precision, gpu)
    if precision in ("int8", "fp8"):
        return eight_bit
    if has_few_keys(base, gpu, queries, keys):
        return "few keys"
    width = max(base.block_d, base.block_v, 64)
    if precision == "exact" or settings.is_short(queries, keys) or (max(queries, keys) <= 64 and width <= 128):
        return "exact"
    if settings.suits_hopper_kernel(base, gpu):
        kernels = ["exact", eight_bit, "torch"] if torch_is_safe else ["exact", eight_bit]
        return min(kernels, key=lambda kernel: hopper_time(kernel, width, gpu, heads, queries, keys))
    # AMD's torch may have no fused kernel. From Hopper on, cuDNN is faster than our portable ones.
    sixteen_bit = "torch" if torch_is_safe and not gpu.is_amd else "exact"
    if gpu.is_datacentre and gpu.capability >= 90:
        return sixteen_bit
    # The passes around the 8-bit loop cost a fixed time, and time in proportion to the tokens.
    pays = keys >= 384 and queries >= 768 and heads * queries * keys * width >= 2**25 * gpu.processors
    return eight_bit if pays and width <= 128 else sixteen_bit  # wider heads spill registers in 8 bits
