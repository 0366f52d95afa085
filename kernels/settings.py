"""Launch settings as pure functions of the problem and the GPU. Nothing here is timed at run time."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .arguments import Config
from .constants import RUN
from .workspace import ceil_div

KIB = 1024
# Each program of the guard's probe takes about this many keys or more, which keeps its results small beside Q.
PROBED_KEYS = 1024
# A program that holds its keys takes at most about this many blocks of rows, so that uneven heads even out.
STREAMED_BLOCKS = 64
HELD_KEYS = 128
DENSE = {"piece": 0, "regrouped": False}


@dataclass(frozen=True)
class Gpu:
    """What the settings depend on."""

    arch: str  # "sm89", "gfx1100" and so on
    processors: int
    gluon: str = ""  # the Gluon kernels that may be used: "Hopper", "RTX" or none

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        return 0 if self.is_amd else int(self.arch[2:])

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89 or self.arch.startswith(("gfx12", "gfx95"))

    @property
    def shared_memory(self) -> int:
        """Bytes that one program may use."""
        return KIB * (64 if self.is_amd else {80: 163, 90: 227, 100: 227, 103: 227}.get(self.capability, 99))

    @property
    def is_roomy(self) -> bool:
        return self.shared_memory > 99 * KIB

    @property
    def is_datacentre(self) -> bool:
        """Whether 16-bit products with float32 sums run at full rate. GeForce cards halve it, for FP8 too."""
        return self.capability in (80, 90, 100, 103)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability == 90

    @property
    def has_fast_cudnn(self) -> bool:
        """From Hopper on, cuDNN's attention is torch's fastest, and faster than our portable kernels."""
        return self.is_datacentre and self.capability >= 90


def padded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def is_short(queries: int, keys: int) -> bool:
    return queries <= 32 and keys <= 32


def suits_hopper_kernel(base: Config, gpu: Gpu) -> bool:
    fits_mask = not base.mask_has_rows or (base.block_rows % 128 == 0 and base.block_keys % 128 == 0)
    return gpu.gluon == "Hopper" and base.aligned and max(base.block_d, base.block_v) <= 128 and fits_mask


def suits_rtx_kernel(base: Config, gpu: Gpu) -> bool:
    fits_mask = not base.mask_has_rows or (base.block_rows % 128 == 0 and base.block_keys % 64 == 0)
    return gpu.gluon == "RTX" and base.pv == "int8" and max(base.block_d, base.block_v) <= 128 and fits_mask


def tile_side(block: int) -> int:
    """The longest side of a tile that wastes little on a block mask: one that divides its blocks, or is small."""
    return max(math.gcd(block, 128), min(64, padded(block + 1, 16) // 4))


def tiled(base: Config, gpu: Gpu, block_m: int, block_n: int, warps: int, stages: int) -> Config:
    stages = 1 if gpu.is_amd else stages
    if base.block_rows > 1:
        least = 16 if base.pv == "exact" else 64
        block_m = min(block_m, max(least, tile_side(base.block_rows)))
        block_n = min(block_n, max(least, tile_side(base.block_keys)))
        warps = min(warps, max(block_m // 16, base.block_v // 64))
        base = replace(base, grain=math.gcd(base.block_rows, base.block_keys, block_m, block_n))
    return replace(base, block_m=block_m, block_n=block_n, plan_rows=block_m, warps=warps, stages=stages)


def selected_settings(base: Config, gpu: Gpu) -> Config:
    """A warp to 16 heads, and short tiles: the loop is bound by the cache, which many small programs keep busy."""
    width = max(base.block_d, base.block_v)
    block_m, block_n = min(64, padded(base.selected, 16)), math.gcd(base.block_keys, 32)
    return tiled(base, gpu, block_m, block_n, block_m // 16 * (1 + (width > 128)), 2)


def exact_settings(base: Config, gpu: Gpu, queries: int, keys: int) -> Config:
    width = max(base.block_d, base.block_v)
    registers = None
    if is_short(queries, keys):
        # One warp to a head: these are bound by memory, and many small programs keep it busy.
        block_m, block_n, warps, stages = 16, padded(keys, 16), 1, 1
        if keys <= 16 and width <= 128:
            registers = 96 if width <= 64 else 128
        elif queries > 16 and width <= 128:
            block_m, registers = 32, 168
    elif gpu.capability == 90 and keys <= 64 and queries <= 64:
        block_m, block_n, warps, stages = 64, 64, 4, 1
    elif width > 128:
        block_m, block_n, warps, stages = (128, 64, 8, 2) if gpu.capability == 90 else (64, 32, 4, 1 + gpu.is_roomy)
    elif gpu.capability == 90:
        block_m, block_n, warps, stages = 64, 64, 4, 3
        registers = 128 if width <= 64 and not base.mask else None
    elif width == 128:
        # With fewer rows than channels, Triton would split the warps along the keys.
        block_m, block_n, warps, stages = 128, 64 if gpu.is_roomy else 32, 8, 2
    else:
        block_m, block_n, warps, stages = 128, 64, 4, 2
    config = tiled(base, gpu, block_m, block_n, warps, stages)
    # A block mask may shorten the tile, and is only known through the list of tiles.
    return replace(config, registers=registers, single_tile=keys <= block_n and base.block_rows == 1)


def few_keys_settings(base: Config, gpu: Gpu, keys: int) -> Config:
    stages = 3 if gpu.capability == 90 else 2
    if max(base.block_d, base.block_v) <= 64:
        block_m, block_n, warps = 64, 64, 4
    else:
        block_m, block_n, warps, stages = (128, 64, 8, stages) if gpu.is_roomy else (128, 32, 8, 1)
    return replace(tiled(base, gpu, block_m, block_n, warps, stages), held_keys=padded(min(keys, HELD_KEYS), 32))


def repair_settings(base: Config, gpu: Gpu) -> Config:
    block_n = 64 if max(base.block_d, base.block_v) <= 128 else 32
    return replace(tiled(base, gpu, 64, block_n, 4, 1), after_torch=True, overlap_launches=gpu.overlaps_launches)


def with_equal_widths(base: Config) -> Config:
    width = max(base.block_d, base.block_v, 64)
    return replace(base, block_d=width, block_v=width)


def hopper_settings(base: Config, v_in_place: bool) -> Config:
    base = with_equal_widths(base)
    return replace(
        base,
        hopper=True,
        overlap_launches=True,
        block_m=192,
        block_n=128,
        plan_rows=128 if base.block_rows > 1 else 192,
        grain=128 if base.block_rows > 1 else 1,
        stages=4 if base.block_d == 64 else {"exact": 2, "bf16": 3, "fp8": 4}[base.pv],
        registers=128,
        v_in_place=v_in_place,
    )


def quantised_settings(base: Config, gpu: Gpu, pv: str, q_is_plain: bool, v_is_plain: bool) -> Config:
    """A plain tensor can be copied in whole tiles from where it lies: it is not broadcast."""
    width = max(base.block_d, base.block_v)
    base = replace(base, pv=pv, block_d=max(base.block_d, 32), block_v=max(base.block_v, 32))
    base = replace(base, overlap_launches=gpu.overlaps_launches)
    if suits_hopper_kernel(base, gpu) and q_is_plain:
        return hopper_settings(base, v_in_place=pv == "bf16" and base.dtype == "bf16" and v_is_plain)
    if suits_rtx_kernel(base, gpu):
        # Narrow heads leave room for a third program on each processor.
        registers = 168 if max(base.head_size, base.value_size) <= 48 else None
        return replace(tiled(base, gpu, 128, 64, 4, 2), rtx=True, registers=registers)
    if width > 128:
        block_m, block_n, warps, stages = 64, 32, 4, 2
    elif gpu.capability == 90:
        block_m, block_n, warps, stages = 64, 64, 4, 2
    elif width == 128 and pv == "int8" and not base.mask_has_rows:
        block_m, block_n, warps, stages = 128, 128, 8, 3
    else:
        block_m, block_n, warps, stages = 128, 64, 8 if width == 128 else 4, 3
    return tiled(base, gpu, block_m, block_n, warps, stages)


def sparse_settings(base: Config, gpu: Gpu, pv: str, q_is_plain: bool) -> Config:
    """The Hopper kernel joins short pieces into a tile. In the others a piece is a tile."""
    if pv == "exact":
        config = exact_settings(base, gpu, queries=2**20, keys=2**20)
    else:
        config = quantised_settings(base, gpu, pv, q_is_plain and pv == "bf16", v_is_plain=True)
    piece = 32 if config.hopper else min(config.block_n, RUN)
    return replace(config, block_n=config.block_n if config.hopper else piece, piece=piece)


def side_settings(main: Config, **changes: Any) -> Config:
    """For a kernel beside the 8-bit one: without what only that one reads, so that it compiles for fewer cases."""
    return replace(main, **{"hopper": False, "rtx": False, "block_m": 64, "warps": 4, "registers": None, **changes})


def prepare_settings(main: Config, gpu: Gpu) -> Config:
    warps = 8 if main.block_n * max(main.block_d, main.block_v) > 64 * 128 else 4
    stages = 1 if gpu.is_amd else 3 if main.hopper else 2
    config = side_settings(main, warps=warps, stages=stages, registers=128, rtx=main.rtx, **DENSE)
    return replace(config, with_lse=False, negative_scale=False)


def rescue_settings(main: Config, gpu: Gpu) -> Config:
    """The 16-bit loop, on the 8-bit kernel's tile lists."""
    exact = exact_settings(main, gpu, queries=2**20, keys=2**20)
    block_m = exact.block_m if main.plan_rows % exact.block_m == 0 else 64
    block_n = main.piece or main.block_n
    return side_settings(
        main,
        pv="exact",
        v_in_place=False,
        block_m=block_m,
        block_n=block_n,
        tile_parts=max(1, block_n // exact.block_n),
        warps=min(exact.warps, block_m // 16),
        stages=exact.stages,
    )


def probe_settings(main: Config, gpu: Gpu) -> Config:
    block_n = min(main.block_n, 64)
    tile_bytes = 2 * block_n * (main.block_d + main.block_v)
    stages = 1 if gpu.is_amd else min(3, gpu.shared_memory // tile_bytes - 1 - main.mask_has_rows)
    stages = max(1, stages)
    return side_settings(main, pv="exact", v_in_place=False, block_n=block_n, stages=stages, with_lse=False)


def evidence_settings(main: Config) -> Config:
    read = {name: getattr(main, name) for name in Config.EVIDENCE_FIELDS}
    return Config(head_size=0, block_d=0, warps=1, stages=1, **read)


def count_shares(gpu: Gpu, heads: int, parts: int, per_processor: int = 2) -> int:
    """Programs to share each head's `parts`: enough to fill the GPU once, as each has a fixed cost."""
    most = max(1, per_processor * gpu.processors // heads)
    return ceil_div(parts, ceil_div(parts, most))


def count_head_shares(config: Config, gpu: Gpu, heads: int, queries: int, keys: int) -> int:
    if config.pv != "exact":
        return count_shares(gpu, heads, ceil_div(keys, PROBED_KEYS))
    if config.hopper:
        return count_shares(gpu, heads, ceil_div(queries, 64))
    blocks = ceil_div(queries, config.block_m)
    resident = 8 // config.warps
    rounds = 1 if config.after_torch else ceil_div(heads * blocks, resident * gpu.processors * STREAMED_BLOCKS)
    return count_shares(gpu, heads, blocks, resident * rounds)


def narrow_last_heads(config: Config, gpu: Gpu, heads: int, queries: int) -> tuple[int, int]:
    """How many heads the Hopper kernel cuts into blocks of how many rows, not 192, to shorten its last round."""
    wide = ceil_div(queries, 192)
    full_rounds = heads * wide // gpu.processors
    narrow_heads = heads - full_rounds * gpu.processors // wide
    for rows in (64, 128) if config.pv == "exact" else (128,):  # the guard's probe needs the idle processors
        blocks = (heads - narrow_heads) * wide + narrow_heads * ceil_div(queries, rows)
        if blocks <= (full_rounds + 1) * gpu.processors:
            return narrow_heads, rows
    return 0, 128
