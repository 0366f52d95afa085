"""Run diffusers' context parallelism, Ulysses and ring, on our kernels. Tensors are (batch, tokens, heads, size)."""

import functools
from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from ..ops.attention import attention, autocast

# diffusers merges ring steps by differences of log-sum-exps: -inf would give NaN, and a huge value would cancel the
# digits of the other term.
_LOWEST_LSE = -30000.0


def attend_across_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    parallel_config: Any,
    options: dict[str, Any],
) -> Tensor:
    """`options` are the keywords of `attention`."""
    config = parallel_config.context_parallel_config
    if attn_mask is not None and config.ring_degree > 1 and not config.ring_anything:
        attn_mask = _mask_over_all_keys(attn_mask, key.shape[1], config)
    # The backward pass runs outside autocast, and has to see what the forward one saw.
    query, key, value = map(autocast, (query, key, value))
    return attention_dispatch._templated_context_parallel_attention(
        *(query, key, value, attn_mask, 0.0, is_causal, options["scale"], enable_gqa),
        forward_op=functools.partial(_attend_to_shard, options),
        backward_op=functools.partial(_differentiate_shard, options),
        _parallel_config=parallel_config,
    )


def _mask_over_all_keys(mask: Tensor, local_keys: int, config: Any) -> Tensor:
    """Models pass a mask over every key or over this rank's alone; the ring needs the former."""
    if mask.shape[-1] != local_keys:
        return mask
    for mesh in (config._ulysses_mesh, config._ring_mesh):
        mask = collectives.all_gather_tensor(mask.movedim(-1, 0).contiguous(), 0, mesh.get_group()).movedim(0, -1)
    return attention_dispatch._wait_tensor(mask)


def _ring_step_mask(ctx: Any, config: Any) -> Tensor:
    """The part of the mask for this rank's queries and the keys it holds at the ring's next step."""
    # The template does not number its steps. The backward pass goes round in the same order.
    mask, step = ctx.whole_mask, ctx.ring_steps
    ctx.ring_steps += 1
    rank, ranks = config._ring_local_rank, config.ring_degree
    if mask.ndim > 1 and mask.shape[-2] > 1:
        mask = mask.chunk(ranks, -2)[rank]
    return mask.chunk(ranks, -1)[(rank + step) % ranks] if mask.shape[-1] > 1 else mask


def _attend_to_shard(
    options: dict[str, Any],
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    _save_ctx: bool,
    _parallel_config: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The `forward_op` of diffusers' templates."""
    config = _parallel_config.context_parallel_config
    # The ring hands over keys and values that may still be in flight. Kernels read raw memory, so wait here.
    key, value = attention_dispatch._wait_tensor(key), attention_dispatch._wait_tensor(value)
    if _save_ctx:
        ctx.save_for_backward(query, key, value)
        ctx.whole_mask, ctx.ring_steps = attn_mask, 0
    if attn_mask is not None and config.ring_degree > 1:
        attn_mask = _ring_step_mask(ctx, config)
    if not return_lse:
        return attention(query, key, value, attn_mask, **options)
    out, lse = attention(query, key, value, attn_mask, return_lse=True, **options)
    return out, lse.clamp(min=_LOWEST_LSE).transpose(1, 2)


def _differentiate_shard(options: dict[str, Any], ctx: Any, d_out: Tensor, **ring: Tensor) -> tuple[Tensor, ...]:
    """The `backward_op`. The ring names this step's query, key and value, and the merged `out` and `lse` of all."""
    inputs = [ring[name] for name in ("query", "key", "value")] if ring else ctx.saved_tensors
    query, key, value = inputs = [attention_dispatch._wait_tensor(x).detach().requires_grad_() for x in inputs]
    mask = ctx.whole_mask
    if ring and mask is not None:
        mask = _ring_step_mask(ctx, ctx._parallel_config.context_parallel_config)
    with torch.enable_grad():
        out, lse = attention(query, key, value, mask, return_lse=True, **options)
    if not ring:
        return torch.autograd.grad(out, inputs, d_out)
    # The merged output is the sum of the steps', each weighted by its share of the softmax.
    share = (lse.transpose(1, 2) - ring["lse"]).exp()
    d_lse = share * (d_out.float() * (out.float() - ring["out"])).sum(-1)
    return torch.autograd.grad((out, lse), inputs, ((share[..., None] * d_out).to(out.dtype), d_lse.transpose(1, 2)))
