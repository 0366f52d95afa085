"""comfy-kitchen's sparse attention, set to compute a given share of the scores."""

import importlib
from typing import Any

import torch

from ..ops.captures import Capture
from .patterns import TopBlocks

BLOCK = 64


class SolAttn:
    """`sol_attn` adds the blocks beside the diagonal to those it is asked for, and does not say how many that made.

    So the first call, which is never timed, works its selection rule through on that call's inputs, and finds the
    setting that comes closest to the pattern's density.
    """

    def __init__(self, pattern: TopBlocks) -> None:
        self._pattern, self._kitchen = pattern, importlib.import_module("comfy_kitchen")
        self._options: dict[str, Any] = {}
        self.density: float | None = None

    def __call__(self, call: Capture) -> torch.Tensor:
        if call.attn_mask is not None:
            raise ValueError("its summaries of skipped blocks would ignore the mask")
        q, k, v = (x.transpose(1, 2) for x in call[:3])
        if self.density is None:
            self._calibrate(q, k)
        return self._kitchen.sol_attn(q, k, v, scale=call.scale, **self._options).transpose(1, 2)

    def _calibrate(self, q: torch.Tensor, k: torch.Tensor) -> None:
        if q.shape != k.shape:
            raise ValueError("it is compared only on self-attention without grouped heads")
        pattern, order = self._pattern, None
        if pattern.regroup:
            backend = importlib.import_module(f"comfy_kitchen.backends.{'hip' if torch.version.hip else 'cuda'}")
            order = backend.sol_key_order(q, k)
        mean_q, mean_k = block_means(q, order), block_means(k, order)
        mean_k = mean_k - mean_k.mean(2, keepdim=True)
        scores = mean_q @ mean_k.mT
        blocks = torch.arange(scores.shape[3], device=q.device)
        optional = ((blocks[:, None] - blocks).abs() > 1).expand_as(scores)
        given = 1 - optional[0, 0].float().mean().item() + pattern.extra_keys / k.shape[1]
        if pattern.by_threshold:
            deviations = (mean_q.square() @ mean_k.square().mean(2)[..., None]).sqrt()
            levels = (scores / deviations)[optional].sort(descending=True).values
            kept = min(max(0, round((pattern.density - given) * scores.numel())), len(levels) - 1)
            self._options, self.density = {"tau": levels[kept].item()}, given + kept / scores.numel()
        else:
            by_rank = optional.gather(3, scores.argsort(dim=3, descending=True)).float().mean((0, 1, 2))
            densities = given + by_rank.cumsum(0)[:-1] / len(blocks)
            last = int((densities - pattern.density).abs().argmin())
            self._options, self.density = {"topk_ratio": (last + 1) / len(blocks)}, densities[last].item()
        self._options |= {"token_aug": pattern.extra_keys, "key_order_from": 0 if pattern.regroup else None}


def block_means(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """Of NHD tokens, taken in each head's `order`; as (batch, heads, blocks, size)."""
    x = x.transpose(1, 2)
    if order is not None:
        x = x.take_along_dim(order.long()[..., None], 2)
    return torch.stack([block.mean(2, dtype=torch.float32) for block in x.split(BLOCK, 2)], 2)
