"""Choose each query's key blocks from its scores against the compressed keys."""

import torch
import torch.nn.functional as F

from ..kernels.workspace import ceil_div
from .reference import CHUNK_SCORES
from .traced import OP_NAME

# lucidrains leaves out a block that has no more than this share of the softmax over blocks.
LEAST_SHARE = 1e-10


def summed_probabilities(
    q: torch.Tensor, k: torch.Tensor, position: torch.Tensor, is_causal: bool, size: int, stride: int, memory: int
) -> torch.Tensor:
    """fla's worth of each block: its compressed keys' probabilities, summed over the group of query heads."""
    logits = (q.flatten(2, 3) @ k.mT).unflatten(2, q.shape[2:4])
    if is_causal:
        hidden = torch.arange(k.shape[2], device=k.device) - memory >= (position + 1) // stride
        shares = logits.masked_fill_(hidden, -torch.inf).softmax(-1).sum(2).masked_fill_(hidden, 0)
    else:
        shares = logits.softmax(-1).sum(2)
    entries = k.shape[2] - memory
    blocks = entries * stride // size + 1  # the last may be the query's own, and have no entry yet
    shares = F.pad(shares[..., memory:], (0, blocks * size // stride - entries))
    worth = shares.unflatten(-1, (blocks, size // stride)).sum(-1)
    block, own = torch.arange(blocks, device=k.device), position // size
    # No sum exceeds the size of the group, so these always come first, and in the reverse of this order.
    for rank, forced in enumerate((0, own - 1, own), start=q.shape[2] + 1):
        worth.masked_fill_(block == forced, rank)
    return worth.masked_fill_(block > own, -torch.inf) if is_causal else worth


def mean_logits(
    q: torch.Tensor, k: torch.Tensor, position: torch.Tensor, is_causal: bool, size: int, stride: int, memory: int
) -> torch.Tensor:
    """lucidrains' worth of each whole block: its compressed keys' logits, averaged over the group of query heads."""
    blocks = (k.shape[2] - memory) * stride // size
    k = k[:, :, memory : memory + blocks * size // stride].unflatten(2, (blocks, size // stride)).mean(3)
    worth = q.mean(2) @ k.mT
    block, own = torch.arange(blocks, device=k.device), position // size
    if is_causal or stride != size:
        worth.masked_fill_(block >= own if is_causal else block == own, -torch.inf)
    return worth.masked_fill_(worth.softmax(-1) <= LEAST_SHARE, -torch.inf)


WORTH = {"fla": summed_probabilities, "lucidrains": mean_logits}


# An op of its own, or torch.compile would unroll the chunks, and compile again for each length.
@torch.library.custom_op(OP_NAME + "_choose_blocks", mutates_args=())
def choose_blocks(
    q: torch.Tensor,
    k_cmp: torch.Tensor,
    convention: str,
    is_causal: bool,
    scale: float,
    block_size: int,
    places: int,
    stride: int,
    memory_tokens: int,
) -> torch.Tensor:
    """Each query's best blocks, best first and then -1, as (batch, key heads, tokens, places)."""
    batch, heads, tokens, _ = q.shape
    indices = q.new_full((*k_cmp.shape[:2], tokens, places), -1, dtype=torch.int32)
    if indices.numel() == 0:
        return indices
    wide = torch.promote_types(q.dtype, torch.float32)  # 16-bit logits would tie
    q, k_cmp = q.unflatten(1, (k_cmp.shape[1], -1)), k_cmp.to(wide) * scale
    step = ceil_div(CHUNK_SCORES, batch * heads * max(k_cmp.shape[2], q.shape[-1]))
    with torch.autocast(q.device.type, enabled=False):
        for start in range(0, tokens, step):
            stop = min(start + step, tokens)
            position = torch.arange(start, stop, device=q.device)[:, None]
            seen = k_cmp[:, :, : memory_tokens + stop // stride] if is_causal else k_cmp
            rows = q[:, :, :, start:stop].to(wide)
            worth = WORTH[convention](rows, seen, position, is_causal, block_size, stride, memory_tokens)
            best, blocks = worth.topk(min(places, worth.shape[3]))
            indices[:, :, start:stop, : blocks.shape[3]] = blocks.masked_fill_(best == -torch.inf, -1)
    return indices


@choose_blocks.register_fake
def describe_indices(
    q: torch.Tensor,
    k_cmp: torch.Tensor,
    convention: str,
    is_causal: bool,
    scale: float,
    block_size: int,
    places: int,
    *rest: int,
) -> torch.Tensor:
    return q.new_empty((*k_cmp.shape[:2], q.shape[2], places), dtype=torch.int32)
