"""Serve calls of diffusers' `dispatch_attention_fn`, on one GPU or through diffusers' context parallelism."""

import functools
from typing import Any

from diffusers.models import attention_dispatch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from ..ops.attention import attention
from .sdpa import declined_reason, left_to_host_reason, note_declined

# diffusers merges ring steps by differences of log-sum-exps: -inf would give NaN, and a huge value would cancel the
# digits of the other term.
_LOWEST_LSE = -30000.0


def serve_dispatch(
    precision: str,
    label: str,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    *,
    backend: Any = None,
    parallel_config: Any = None,
) -> Tensor:
    """diffusers' `dispatch_attention_fn`, after two arguments of our own. Tensors are (batch, tokens, heads, size)."""
    reason = declined_reason(query, key, value, attn_mask, dropout_p)
    if attention_kwargs:
        reason = "the layer passes options meant for another attention backend"
    elif query.shape[0] != key.shape[0]:
        reason = "the query and key differ in batch size"
    elif reason is None and parallel_config is None:
        # Not so for shards: the ring needs a log-sum-exp, which our own fallback gives and the default backend lacks.
        reason = left_to_host_reason(query, value)
    if reason is not None:
        note_declined(reason)
        arguments = (attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
        return attention_dispatch.dispatch_attention_fn(
            query, key, value, *arguments, backend=backend, parallel_config=parallel_config
        )

    # diffusers reads such a mask as (batch, keys), where torch would read (queries, keys). It may span every rank.
    config = None if parallel_config is None else parallel_config.context_parallel_config
    ranks = 1 if config is None else config.ring_degree * config.ulysses_degree
    if attn_mask is not None and attn_mask.shape in ((len(query), key.shape[1]), (len(query), key.shape[1] * ranks)):
        attn_mask = attn_mask[:, None, None]
    if config is None:
        return attention(
            query,
            key,
            value,
            attn_mask,
            is_causal=is_causal,
            scale=scale,
            layout="NHD",
            precision=precision,
            label=label,
        )

    if attn_mask is not None and config.ring_degree > 1 and not config.ring_anything:
        attn_mask = _mask_over_all_keys(attn_mask, key.shape[1], config)
    return attention_dispatch._templated_context_parallel_attention(
        *(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa),
        forward_op=functools.partial(_attend_to_shard, precision, label),
        backward_op=None,
        _parallel_config=parallel_config,
    )


def _mask_over_all_keys(mask: Tensor, local_keys: int, config: Any) -> Tensor:
    """Models pass a mask over every key or over this rank's alone; the ring needs the former."""
    if mask.shape[-1] != local_keys:
        return mask
    for mesh in (config._ulysses_mesh, config._ring_mesh):
        mask = collectives.all_gather_tensor(mask.movedim(-1, 0).contiguous(), 0, mesh.get_group()).movedim(0, -1)
    return attention_dispatch._wait_tensor(mask)


def _ring_step_mask(mask: Tensor, step: int, config: Any) -> Tensor:
    """The part of `mask` for this rank's queries and the keys it holds at `step` of the ring."""
    rank, ranks = config._ring_local_rank, config.ring_degree
    if mask.ndim > 1 and mask.shape[-2] > 1:
        mask = mask.chunk(ranks, -2)[rank]
    return mask.chunk(ranks, -1)[(rank + step) % ranks] if mask.shape[-1] > 1 else mask


def _attend_to_shard(
    precision: str,
    label: str,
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
    """The `forward_op` of diffusers' Ulysses and ring templates."""
    config = _parallel_config.context_parallel_config
    # The ring hands over keys and values that may still be in flight. Kernels read raw memory, so wait here.
    key, value = attention_dispatch._wait_tensor(key), attention_dispatch._wait_tensor(value)
    if attn_mask is not None and config.ring_degree > 1:
        # The template hands every step the same mask, and marks only its first step.
        ctx.ring_step = 0 if _save_ctx else ctx.ring_step + 1
        attn_mask = _ring_step_mask(attn_mask, ctx.ring_step, config)
    options: dict[str, Any] = {"scale": scale, "layout": "NHD", "precision": precision, "label": label}
    if not return_lse:
        return attention(query, key, value, attn_mask, **options)
    out, lse = attention(query, key, value, attn_mask, return_lse=True, **options)
    return out, lse.clamp(min=_LOWEST_LSE).transpose(1, 2)
