"""Launch settings as pure functions of the problem and the GPU. Nothing here is timed at run time."""

from dataclasses import dataclass, replace
from typing import Any

from .arguments import Config

KIB = 1024


@dataclass(frozen=True)
class Gpu:
    """What the settings depend on."""

    arch: str  # "sm89", "gfx1100" and so on
    processors: int
    gluon: bool = False  # whether the Hopper kernel may be used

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
    def is_datacentre(self) -> bool:
        """Whether 16-bit products with float32 sums run at full rate. GeForce cards halve it, for FP8 too."""
        return self.capability in (80, 90, 100, 103)


def padded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def choose_arithmetic(precision: str, gpu: Gpu, heads: int, queries: int, keys: int, head_size: int) -> str:
    """The `Config.pv` that serves a precision. `heads` counts the whole batch."""
    if precision in ("exact", "fp8"):
        return precision
    if precision != "int8" and not quantising_pays(gpu, heads, queries, keys, head_size):
        return "exact"
    if precision == "fast" and gpu.is_datacentre and gpu.has_fp8:
        return "fp8"
    return "bf16" if gpu.is_datacentre or gpu.is_amd else "int8"


def quantising_pays(gpu: Gpu, heads: int, queries: int, keys: int, head_size: int) -> bool:
    """The passes around the 8-bit loop cost a fixed time, and time in proportion to the tokens."""
    return keys >= 384 and queries >= 768 and heads * queries * keys >= 2**19 * gpu.processors


def exact_settings(base: Config, gpu: Gpu, queries: int, keys: int) -> Config:
    width = max(base.block_d, base.block_v)
    roomy = gpu.shared_memory > 99 * KIB
    if keys <= 32 and queries <= 32:
        # One warp to a head: these are bound by memory, and many small programs keep it busy.
        block_m, block_n, warps, stages = 16, padded(keys, 16), 1, 1
    elif width > 128:
        block_m, block_n, warps, stages = (128, 64, 8, 2) if gpu.capability == 90 else (64, 32, 4, 2 if roomy else 1)
    elif keys <= 128 and gpu.capability == 90:
        block_m, block_n, warps, stages = 64, 64 if keys <= 64 else 128, 4, 1
    elif gpu.capability == 90:
        block_m, block_n, warps, stages = 64, 64, 4, 2 if width == 128 else 3
    elif width == 128:
        block_m, block_n, warps, stages = 128, 64 if roomy else 32, 8, 2
    else:
        block_m, block_n, warps, stages = 128, 64, 4, 2
    return replace(
        base,
        block_m=block_m,
        block_n=block_n,
        plan_rows=block_m,
        warps=warps,
        stages=1 if gpu.is_amd else stages,
        single_tile=keys <= block_n,
    )


def quantised_settings(base: Config, gpu: Gpu, pv: str, q_is_plain: bool, v_is_plain: bool) -> Config:
    """A plain tensor can be copied in whole tiles from where it lies: it is not broadcast, and hides no value."""
    width = max(base.block_d, base.block_v)
    base = replace(base, pv=pv, block_d=max(base.block_d, 32), block_v=max(base.block_v, 32))
    base = replace(base, overlap_launches=gpu.capability == 90)
    if gpu.gluon and base.aligned and q_is_plain and width <= 128 and not base.mask_has_rows:
        base = replace(base, block_d=max(base.block_d, 64), block_v=max(base.block_v, 64))
        return replace(
            base,
            hopper=True,
            block_m=192,
            block_n=128,
            plan_rows=192,
            stages=3 if pv == "bf16" and width == 128 else 4,
            registers=128,
            v_in_place=pv == "bf16" and base.dtype == "bf16" and v_is_plain,
        )
    if gpu.capability == 90:
        block_m, block_n, warps, stages = 64, 64, 4, 2
    elif width > 128:
        block_m, block_n, warps, stages = 64, 32, 4, 2
    else:
        block_m, block_n, warps, stages = 128, 64, 8 if width == 128 else 4, 3
    stages = 1 if gpu.is_amd else stages
    return replace(base, block_m=block_m, block_n=block_n, plan_rows=block_m, warps=warps, stages=stages)


def side_settings(main: Config, **changes: Any) -> Config:
    """For a kernel beside the 8-bit one: without what only that one reads, so that it compiles for fewer cases."""
    return replace(main, **{"hopper": False, "block_m": 64, "warps": 4, "registers": None, "knobs": 0, **changes})


def prepare_settings(main: Config, gpu: Gpu) -> Config:
    warps = 8 if main.block_n * max(main.block_d, main.block_v) > 64 * 128 else 4
    return side_settings(main, warps=warps, stages=1 if gpu.is_amd else 2, registers=128, with_lse=False)


def probe_settings(main: Config, gpu: Gpu) -> Config:
    exact = rescue_settings(replace(main, block_n=min(main.block_n, 64)), gpu)
    return replace(exact, with_lse=False, stages=3 if gpu.capability == 90 and main.block_d + main.block_v <= 256 else exact.stages)


def evidence_settings(main: Config) -> Config:
    return side_settings(main, pv="exact", v_in_place=False, warps=1, stages=1, with_lse=False)


def rescue_settings(main: Config, gpu: Gpu) -> Config:
    """The 16-bit loop on the 8-bit kernel's tile lists."""
    tile_bytes = 2 * main.block_n * (main.block_d + main.block_v)
    stages = 2 if not gpu.is_amd and 3 * tile_bytes <= gpu.shared_memory else 1
    return side_settings(main, pv="exact", v_in_place=False, stages=stages)


def count_shares(gpu: Gpu, heads: int, parts: int) -> int:
    """Programs to share each head's `parts`: enough to fill the GPU once, as each has a fixed cost."""
    most = max(1, 2 * gpu.processors // heads)
    return -(-parts // -(-parts // most))


def count_narrow_heads(gpu: Gpu, heads: int, queries: int) -> int:
    """How many heads the Hopper kernel cuts into blocks of 128 rows, not 192, to shorten its last round."""
    wide, narrow = -(-queries // 192), -(-queries // 128)
    full_rounds = heads * wide // gpu.processors
    narrow_heads = heads - full_rounds * gpu.processors // wide
    blocks = (heads - narrow_heads) * wide + narrow_heads * narrow
    return narrow_heads if blocks <= (full_rounds + 1) * gpu.processors else 0
