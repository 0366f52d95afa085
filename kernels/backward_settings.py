"""Launch settings of the backward pass. Its kernels share one tile of keys, and so one survey of the mask."""

import math
from dataclasses import replace

from .arguments import Config, Sizes
from .settings import Gpu, is_short, padded, selected_settings, tile_side, tiled, with_equal_widths
from .workspace import ceil_div

# A program that shares a tile of keys takes at least this many steps of rows, and a tile has at most so many programs.
LEAST_STEPS = 8
MOST_SHARES = 16
LITTLE_MEMORY = 2**26


def backward_settings(base: Config, gpu: Gpu, queries: int, keys: int) -> Config:
    """For the kernel that computes dQ, with the `row_step` of the one that computes dK and dV."""
    width = max(base.block_d, base.block_v)
    parts = 1
    if is_short(queries, keys):
        block_m, block_n, row_step, warps, stages = 16, 16, 16, 1 + (width > 64), 1
    elif width > 128 and gpu.capability == 90 and not (base.mask_has_rows or base.selected):
        block_m, block_n, row_step, warps, stages, parts = 128, 64, 64, 8, 2, 2
    elif width > 128:
        stages = 2 if gpu.capability == 90 else 1
        block_m, block_n, row_step, warps, stages = (64, 32, 32, 8, stages) if gpu.is_roomy else (32, 32, 16, 4, 1)
    elif gpu.capability == 90 and width <= 64 and not (base.mask or base.selected):
        block_m, block_n, row_step, warps, stages, parts = 128, 128, 64, 8, 3, 2
    elif gpu.capability == 90 and width == 128 and (base.block_rows > 1 or not base.mask_has_rows):
        block_m, block_n, row_step, warps, stages = 128, 64, 64, 8, 3
    elif gpu.capability == 90:
        block_m, block_n, row_step, warps, stages = 64, 64, 64, 4, 2
    elif gpu.is_amd:
        block_m, block_n, row_step, warps, stages = 64, 32, 32, 4, 1
    elif width == 128:
        block_m, block_n, row_step, warps, stages, parts = 64, 64, 32, 4, 2, 2
    else:
        block_m, block_n, row_step, warps, stages = 64, 64, 32, 4, 2
    if base.selected:
        config, tile = selected_settings(base, gpu), math.gcd(base.block_keys, block_n)
        return replace(config, block_n=tile, tile_parts=max(1, tile // config.block_n), row_step=min(row_step, 32))
    config = tiled(base, gpu, block_m, block_n, warps, stages)
    if config.grain > 1:
        row_step = min(row_step, tile_side(base.block_rows))
    parts = parts if config.block_n == block_n else 1
    return replace(config, row_step=row_step, tile_parts=parts, grain=math.gcd(config.grain, row_step))


def one_sweep_settings(base: Config, gpu: Gpu) -> Config:
    """The Hopper kernel's tiles, on which the portable kernels redo a head."""
    config = tiled(with_equal_widths(base), gpu, 128, 128, 8, 3)
    return replace(config, one_sweep=True, row_step=64, tile_parts=2, grain=min(config.grain, 64))


def key_settings(main: Config, gpu: Gpu) -> Config:
    """For the kernels that hold a tile of keys: as many warps as its two gradients need registers."""
    warps = min(8, padded(main.block_n * (main.block_d + main.block_v) // 4096, max(1, main.block_n // 16)))
    stages = main.stages if warps == 8 else min(main.stages, 2)  # so that two programs of 4 warps share a processor
    stripped = replace(main, block_m=16, tile_parts=1, score_parts=1, with_lse=False, negative_scale=False)
    return replace(stripped, warps=warps, stages=stages, registers=None)


def count_tile_shares(config: Config, gpu: Gpu, sizes: Sizes, busy_tiles: int, queries: int) -> int:
    """How many programs share a tile of keys, so that a few tiles that all queries see still fill the GPU."""
    wanted = ceil_div(4 * gpu.processors, busy_tiles) if busy_tiles < 2 * gpu.processors else 1
    # Each share stores its own dK and dV in float32. Together they may take four times Q's memory, or a little.
    heads = sizes.heads * (1 if config.packed else sizes.batch)
    share_bytes = 4 * heads // sizes.group * sizes.keys * (config.head_size + config.value_size)
    room = max(LITTLE_MEMORY, 8 * heads * sizes.queries * config.head_size)
    return max(1, min(wanted, MOST_SHARES, queries // (LEAST_STEPS * config.row_step), room // share_bytes))
