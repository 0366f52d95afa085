"""Each query's list of selected key blocks, in the forms that the kernels and the fallback read."""

from typing import Any

import torch

from ..kernels.workspace import ceil_div


def list_selection(block_indices: torch.Tensor, keys: int, block_size: int, is_causal: bool) -> torch.Tensor:
    """For each query, a count and then that many blocks: each real, visible and listed once, in rising order.

    The places after them hold the number of blocks.
    """
    blocks = ceil_div(keys, block_size)
    indices = block_indices.long()
    real = (indices >= 0) & (indices < blocks)
    if is_causal:
        real &= indices <= torch.arange(indices.shape[2], device=indices.device)[:, None] // block_size
    listed = torch.where(real, indices, blocks).int().sort().values
    is_repeat = listed.diff(prepend=torch.full_like(listed[..., :1], -1)) == 0
    listed = listed.masked_fill(is_repeat, blocks).sort().values
    return torch.cat([(listed < blocks).sum(-1, keepdim=True, dtype=torch.int32), listed], -1).contiguous()


def list_choosers(selection: Any, keys: int, block_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The other way round: each key head's and block's queries, end to end and in order, and where each run starts."""
    batch, heads, queries, places = selection.shape
    runs = torch.arange(batch * heads * (ceil_div(keys, block_size) + 1), dtype=torch.int32, device=selection.device)
    owners, order = (selection[..., 1:] + runs.view(batch, heads, 1, -1)[..., :1]).flatten().sort(stable=True)
    return (order // max(places - 1, 1) % queries).int(), torch.searchsorted(owners, runs)


def selected_blocks(selection: torch.Tensor, keys: int, block_size: int) -> torch.Tensor:
    """As booleans, (batch, key heads, queries, blocks)."""
    chosen = selection.new_zeros(*selection.shape[:3], ceil_div(keys, block_size) + 1, dtype=torch.bool)
    return chosen.scatter(-1, selection[..., 1:].long(), True)[..., :-1]
