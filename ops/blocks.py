"""Attention over the blocks of keys that the caller names."""

from typing import Any

import torch

from ..kernels.workspace import ceil_div
from .attention import autocast, finish
from .selection import list_selection
from .validation import (
    MAX_ROWS,
    MAX_TOKENS,
    Lengths,
    check_placed,
    is_whole,
    parse_batched,
    parse_broadcast,
    parse_layout,
)


def block_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_mask: torch.Tensor,
    block_size: int | tuple[int, int],
    *,
    is_causal: bool = False,
    scale: float | None = None,
    layout: str = "HND",
    kv_lens: Lengths = None,
    precision: str = "auto",
    return_lse: bool = False,
    label: str = "",
) -> Any:
    """`attention` in which a block of queries sees the blocks of keys that `block_mask` marks True.

    Args:
        block_mask: boolean; broadcasts to (batch, heads, blocks of queries, blocks of keys).
        block_size: tokens in a block, a multiple of 16; or a pair, for queries and keys. Last blocks may be partial.
    """
    layout = parse_layout(layout)
    q, k, v = autocast(q), autocast(k), autocast(v)
    problem = parse_batched(q, k, v, None, is_causal, scale, layout, kv_lens, None, None, precision, return_lse)
    sides = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size, block_size)
    if len(sides) != 2:
        raise ValueError(f"block_size must be one number, or a pair for queries and keys; got {block_size!r}")
    rows, keys = parse_block_size(sides[0]), parse_block_size(sides[1])
    check_placed("block_mask", block_mask, problem.q)
    if block_mask.dtype != torch.bool:
        raise TypeError(f"block_mask must be boolean (True attends); got {block_mask.dtype}")
    blocks = (*problem.q.shape[:2], ceil_div(problem.q.shape[2], rows), ceil_div(problem.k.shape[2], keys))
    mask = parse_broadcast("block_mask", block_mask, blocks, "(batch, heads, blocks of queries, blocks of keys)")
    options = problem.options._replace(block_rows=rows, block_keys=keys)
    return finish(problem._replace(mask=mask.expand(-1, -1, *blocks[2:]), options=options), layout, label)


def selected_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_indices: torch.Tensor,
    block_size: int,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    layout: str = "HND",
    precision: str = "auto",
    return_lse: bool = False,
    label: str = "",
) -> Any:
    """`attention` in which each query sees the blocks of keys that it lists. It always runs in 16 bits.

    Args:
        block_indices: integers, (batch, key heads, queries, places) in either layout. An index that is negative, past
            the last block or, if causal, in the future selects nothing; a repeated one counts once. A query that
            selects nothing gives zero.
        block_size: keys in a block, a multiple of 16. The last block may be partial.
        is_causal: query i sees no key after i, also inside its own block.
    """
    layout = parse_layout(layout)
    q, k, v = autocast(q), autocast(k), autocast(v)
    problem = parse_batched(q, k, v, None, is_causal, scale, layout, None, None, None, precision, return_lse)
    block_size = parse_block_size(block_size)
    check_placed("block_indices", block_indices, problem.q)
    if block_indices.is_floating_point() or block_indices.is_complex() or block_indices.dtype == torch.bool:
        raise TypeError(f"block_indices must hold whole numbers; got {block_indices.dtype}")
    lists = (*problem.k.shape[:2], problem.q.shape[2])
    if block_indices.dim() != 4 or block_indices.shape[:3] != lists:
        raise ValueError(
            f"block_indices must be (batch, key heads, queries, places) and so start with {lists}; "
            f"got shape {tuple(block_indices.shape)}"
        )
    if block_indices.numel() > MAX_ROWS:
        raise ValueError(f"block_indices has {block_indices.numel()} entries; the limit is {MAX_ROWS}")
    selection = list_selection(block_indices, problem.k.shape[2], block_size, is_causal)
    options = problem.options._replace(block_keys=block_size)
    return finish(problem._replace(mask=selection, options=options), layout, label)


def parse_block_size(size: Any) -> int:
    if not is_whole(size) or not 0 < size <= MAX_TOKENS or size % 16:
        raise ValueError(f"block_size must be a multiple of 16, from 16 to {MAX_TOKENS}; got {size!r}")
    return int(size)
