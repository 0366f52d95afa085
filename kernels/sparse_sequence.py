"""The launches that plan a sparse call: they regroup the tokens, copy them, and choose what to compute exactly."""

from dataclasses import replace
from typing import Any

from .arguments import Config, Sizes
from .constants import CENTRE_SLOTS, MARKING_PARTS, RUN
from .settings import Gpu, padded
from .sparse_choice import choose_pieces, score_pieces
from .sparse_gather import gather_keys, gather_queries
from .sparse_order import halve_tokens, split_blocks
from .sparse_sketch import sketch_tokens, study_heads
from .workspace import ceil_div


def halving_launch(config: Config, gpu: Gpu, halving: str, programs: int) -> tuple[Any, Config, int]:
    """As many warps to a program as leave room for all programs at once."""
    warps = max(2, (8 if gpu.is_amd else 16) // padded(ceil_div(programs, gpu.processors), 1))
    return halve_tokens, replace(config, halving=halving, warps=warps, block_m=64 * warps), programs


def ordering_launches(config: Config, planes: int, tokens: int, gpu: Gpu) -> list[tuple[Any, Config, int]]:
    blocks = ceil_div(tokens, config.plan_rows)
    small = Config("bf16", 0, 0, 0, 0, block_m=64, warps=1, stages=1, side=config.side, plan_rows=config.plan_rows)
    # These wait for memory, so many have to run at once.
    small = replace(small, registers=128, overlap_launches=config.overlap_launches)
    launches = [(sketch_tokens, config, planes * ceil_div(tokens, config.block_m))]
    for level in range((blocks - 1).bit_length()):
        splits = planes << level
        if splits * MARKING_PARTS <= 2 * gpu.processors:
            launches += [
                halving_launch(small, gpu, "mark", splits * MARKING_PARTS),
                halving_launch(small, gpu, "move", splits),
            ]
        else:
            launches.append(halving_launch(small, gpu, "", splits))
    return [*launches, (split_blocks, small, planes * blocks)]


def planning_launches(config: Config, sizes: Sizes, gpu: Gpu) -> list[tuple[Any, Config, int]]:
    heads, blocks = sizes.batch * sizes.heads, ceil_div(sizes.queries, config.plan_rows)
    kv_heads = heads // sizes.group
    common = replace(config, planning="", block_m=64 if config.block_d > 128 else 128, block_n=64, warps=4, stages=1)
    launches: list[tuple[Any, Config, int]] = [(study_heads, replace(common, warps=common.block_m // 16), kv_heads)]
    if config.planning == "together":
        launches += ordering_launches(replace(common, side="both"), kv_heads, sizes.keys, gpu)
    elif config.planning == "apart":
        launches += ordering_launches(replace(common, side="keys"), kv_heads, sizes.keys, gpu)
        launches += ordering_launches(replace(common, side="queries"), heads, sizes.queries, gpu)
    launches += [
        (gather_keys, common, kv_heads * sizes.summaries),
        (gather_queries, common, heads * ceil_div(sizes.queries, RUN)),
    ]
    scoring = replace(common, regrouped=False, block_m=64, stages=1 if gpu.is_amd or config.block_d > 128 else 3)
    side = "both" if config.planning == "together" else ""
    return [
        *launches,
        (score_pieces, replace(scoring, side=side), heads * ceil_div(blocks * CENTRE_SLOTS, scoring.block_m)),
        (choose_pieces, replace(scoring, block_n=1024, warps=1, stages=1), heads * blocks),
    ]
