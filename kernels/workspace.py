"""The layout of the one scratch allocation that a call makes."""

import torch

from .arguments import Config, Sizes
from .constants import EVIDENCE_FIELDS, JUDGE_PARTS, LIST_HEADER, PROBE_ROWS, RANGE_FIELDS, STATS_FIELDS, STATS_WIDTH

TORCH_TYPES = {
    "u8": torch.uint8,
    "i8": torch.int8,
    "i32": torch.int32,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
ALIGNMENT = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_blocks(config: Config, sizes: Sizes, tokens: int, length: int) -> int:
    """For one head, over the whole batch. Each packed sequence starts a fresh block."""
    return tokens // length + sizes.batch if config.packed else sizes.batch * ceil_div(tokens, length)


def scratch_types(config: Config) -> dict[str, str]:
    """Each scratch buffer's element type, in the order of `Buffers`."""
    return {
        "key_used": "u8",
        "ranges": "i32",
        "best_bias": "fp32",
        "tile_kinds": "u8",
        "tile_lists": "i32",
        "k_tiles": "i8",
        "v_tiles": {"int8": "i8", "fp8": "fp8e4nv"}.get(config.pv, "bf16"),
        "v_sums": "i32",
        "tile_scales": "fp32",
        "channel_stats": "fp32",
        "probe_out": "bf16",
        "probe_lse": "fp32",
        "row_risk": "bf16",
        "evidence": "fp32",
        "row_lists": "i32",
        "row_stats": "fp32",
        "dq_sums": "fp32",
    }


def scratch_counts(config: Config, sizes: Sizes) -> dict[str, int]:
    """Elements in each scratch buffer that the call uses."""
    counts: dict[str, int] = {}
    heads = sizes.batch * sizes.heads
    if config.mask:
        planes = sizes.plan_batch * sizes.plan_heads
        rows = sizes.queries if config.plan_per_row else 1
        tiles = ceil_div(sizes.keys, config.block_n)
        counts |= {
            "key_used": sizes.plan_batch * ceil_div(sizes.plan_heads, sizes.group) * ceil_div(sizes.keys, config.grain),
            "best_bias": planes * rows,
            "tile_kinds": planes * ceil_div(rows, config.strip_rows) * tiles,
            "tile_lists": planes * ceil_div(rows, config.plan_rows) * (LIST_HEADER + tiles),
        }
        if config.row_step and config.plan_per_row:
            counts["row_lists"] = planes * tiles * (LIST_HEADER + ceil_div(rows, config.row_step))
    if config.row_step:
        counts["row_stats"] = (
            2 * sizes.heads * count_blocks(config, sizes, sizes.queries, config.plan_rows) * config.plan_rows
        )
        counts["ranges"] = heads // sizes.group * RANGE_FIELDS if config.dtype == "fp16" else 0
    if config.one_sweep:
        counts |= {"dq_sums": counts["row_stats"] // 2 * (config.block_d + 1), "evidence": 2 * heads}
    if config.hopper and config.pv == "exact":
        counts["row_stats"] = (sizes.heads if config.packed else heads) * sizes.queries
    if config.pv != "exact":
        slots = sizes.heads // sizes.group * sizes.key_slots
        counts |= {
            "k_tiles": slots * config.block_n * config.block_d,
            "v_tiles": 0 if config.v_in_place else slots * config.block_n * config.block_v,
            "v_sums": slots * config.block_v if config.signed_weights else 0,
            "tile_scales": 2 * slots,
            "channel_stats": heads // sizes.group * STATS_FIELDS * STATS_WIDTH,
            "probe_out": heads * sizes.shares * PROBE_ROWS * config.block_v,
            "probe_lse": heads * sizes.shares * PROBE_ROWS,
            "row_risk": 2 * (sizes.heads if config.packed else heads) * sizes.queries,
            "evidence": heads * JUDGE_PARTS * EVIDENCE_FIELDS,
        }
    return counts


def lay_out(config: Config, sizes: Sizes) -> list[int]:
    """Each scratch buffer's offset in bytes, then the size of the whole."""
    counts = scratch_counts(config, sizes)
    offsets = [0]
    for name, type_name in scratch_types(config).items():
        size = counts.get(name, 0) * TORCH_TYPES[type_name].itemsize
        offsets.append(offsets[-1] + ceil_div(size, ALIGNMENT) * ALIGNMENT)
    return offsets
