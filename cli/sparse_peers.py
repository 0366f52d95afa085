"""The peers' sparse functions, each given its input in the form that suits it best."""

import importlib
from collections.abc import Callable
from functools import cache

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..ops.captures import Capture

Attend = Callable[[Capture], torch.Tensor]


def full_block_mask(mask: torch.Tensor, block_size: int, queries: int, keys: int) -> BlockMask:
    """Every block is listed as full, so that FlexAttention evaluates no mask function."""
    counts = mask.sum(-1, dtype=torch.int32)
    indices = mask.int().argsort(dim=-1, descending=True, stable=True).int()
    no_partial_blocks = torch.zeros_like(counts), torch.zeros_like(indices)
    return BlockMask.from_kv_blocks(*no_partial_blocks, counts, indices, block_size, seq_lengths=(queries, keys))


def flex_call(mask: torch.Tensor, block_size: int, *, autotune: bool) -> Attend:
    # After a few shapes the compiler would give up and run FlexAttention's slow, unfused form.
    torch.compiler.reset()
    mode = "max-autotune-no-cudagraphs" if autotune else None
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)
    block_mask = cache(lambda queries, keys: full_block_mask(mask, block_size, queries, keys))
    return lambda call: compiled(*call[:3], block_mask=block_mask(call.q.shape[2], call.k.shape[2]))


def fla_call(indices: torch.Tensor, block_size: int) -> Attend:
    # Its public `parallel_nsa` would also pool K and V, for a branch that is not being timed.
    selected_branch = importlib.import_module("fla.ops.nsa.parallel").ParallelNSAFunction.apply
    by_token = indices.transpose(1, 2).contiguous()

    def attend(call: Capture) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in call[:3])
        return selected_branch(q, k, v, by_token, by_token.shape[3], block_size, q.shape[3] ** -0.5, None).transpose(
            1, 2
        )

    return attend
