"""The launches that make up one call: which kernels, with what settings, in how many programs."""

from dataclasses import replace
from functools import partial
from typing import Any

from . import settings
from .arguments import Config, Sizes
from .backward_bias import bias_gradients
from .backward_checks import close_rows, open_rows, redo_key_gradients, redo_query_gradients
from .backward_keys import key_gradients
from .backward_ranges import measure_rows, measure_values
from .backward_rows import query_gradients
from .backward_settings import key_settings
from .constants import JUDGE_PARTS
from .exact import exact_attention
from .few_keys import few_keys_attention
from .guard import gather_evidence, probe_heads, rescue_heads
from .portable import portable_attention
from .prepare import prepare_tiles
from .repair import repair_hopper_rows, repair_torch_rows
from .settings import Gpu
from .sparse_sequence import planning_launches
from .tile_lists import list_rows, list_tiles, survey_blocks, survey_mask
from .workspace import ceil_div, count_blocks

Launch = tuple[Any, Config, int]  # a kernel, its settings and its number of programs


def count_row_blocks(config: Config, sizes: Sizes) -> int:
    if config.selected:
        return sizes.batch * sizes.heads // sizes.group * sizes.queries * ceil_div(config.selected, config.block_m)
    return sizes.heads * count_blocks(config, sizes, sizes.queries, config.block_m)


def mask_launches(config: Config, sizes: Sizes) -> list[Launch]:
    if not config.mask:
        return []
    # Stripped of what these kernels do not read, so that they compile once for all head sizes and precisions.
    stripped = replace(
        Config("bf16", 0, 0, 0, 0, stages=1),
        **{name: getattr(config, name) for name in Config.MASK_FIELDS},
    )
    planes = sizes.plan_batch * sizes.plan_heads
    if not config.plan_per_row:
        return [(survey_mask, stripped, planes)]
    survey = survey_mask if config.grain == 1 else survey_blocks
    launches = [
        (survey, stripped, planes * ceil_div(sizes.queries, config.strip_rows)),
        (list_tiles, stripped, planes * ceil_div(sizes.queries, config.plan_rows)),
    ]
    if config.row_step:
        tiles = planes * ceil_div(sizes.keys, config.block_n)
        launches.append((list_rows, replace(stripped, row_step=config.row_step), tiles))
    return launches


def backward_launches(config: Config, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    by_rows = replace(config, row_step=0, shared_tiles=False, bias_gradient="")
    by_keys = replace(key_settings(config, gpu), bias_gradient="")
    blocks = count_row_blocks(config, sizes)
    tiles = sizes.heads // sizes.group * count_blocks(config, sizes, sizes.keys, config.block_n)
    launches = mask_launches(config, sizes)
    if config.dtype == "fp16":
        launches += [(measure_rows, by_rows, blocks), (measure_values, by_keys, tiles)]
    if config.one_sweep:
        from .backward_hopper import hopper_gradients

        chained = partial(replace, overlap_launches=True)
        by_steps = chained(by_rows, block_m=config.row_step, warps=4, stages=1)
        return [
            *launches,
            (open_rows, by_steps, blocks * config.block_m // config.row_step),
            (hopper_gradients, chained(config, warps=4, registers=168), tiles),
            (close_rows, by_steps, count_row_blocks(by_steps, sizes)),
            (redo_query_gradients, chained(by_rows), gpu.processors),
            (redo_key_gradients, chained(by_keys), gpu.processors),
        ]
    launches += [(query_gradients, by_rows, blocks), (key_gradients, by_keys, tiles * sizes.shares)]
    if config.bias_gradient:
        programs = ceil_div(sizes.keys, config.block_n) * sizes.bias_batch * sizes.bias_heads
        steps = ceil_div(sizes.queries, config.row_step) if config.bias_gradient == "rows" else 1
        for_bias = replace(by_keys, bias_gradient=config.bias_gradient, shared_tiles=False, stages=1)
        launches.append((bias_gradients, for_bias, programs * steps))
    return launches


def list_launches(config: Config, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    heads = sizes.batch * sizes.heads
    blocks = count_row_blocks(config, sizes)
    if config.planning:
        return planning_launches(config, sizes, gpu)
    if config.row_step:
        return backward_launches(config, sizes, gpu)
    if config.after_torch:
        return [(repair_torch_rows, config, heads * sizes.shares)]
    if config.held_keys:
        return [*mask_launches(config, sizes), (few_keys_attention, config, heads * sizes.shares)]
    main = (exact_attention if config.pv == "exact" else portable_attention, config, blocks)
    if config.hopper:
        from .hopper import hopper_attention

        main = (hopper_attention, config, gpu.processors)
    if config.rtx:
        from .rtx import rtx_attention

        main = (rtx_attention, config, blocks)
    if config.pv == "exact":
        repair = repair_hopper_rows, settings.rescue_settings(config, gpu), heads * sizes.shares
        return [*mask_launches(config, sizes), main, *[repair] * config.hopper]
    return [
        *mask_launches(config, sizes),
        (
            prepare_tiles,
            settings.prepare_settings(config, gpu),
            heads // sizes.group * sizes.tile_stride * (2 - config.v_in_place),
        ),
        main,
        (probe_heads, settings.probe_settings(config, gpu), heads * sizes.shares),
        (gather_evidence, settings.evidence_settings(config), heads * JUDGE_PARTS),
        (rescue_heads, settings.rescue_settings(config, gpu), 2 * gpu.processors),
    ]
