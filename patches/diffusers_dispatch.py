"""Serve calls of diffusers' `dispatch_attention_fn`."""

from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor

from ..ops.attention import attention
from ..ops.report import note_dense
from .diffusers_shards import attend_across_ranks
from .sdpa import declined_reason, note_declined, running
from .served import left_to_host_reason
from .sparsity import attend


def serve_dispatch(
    precision: str,
    may_be_sparse: bool,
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
    is_eager = not torch.compiler.is_compiling()
    reason = declined_reason(query, key, value, attn_mask, dropout_p)
    if attention_kwargs:
        reason = "the layer passes options meant for another attention backend"
    elif query.shape[0] != key.shape[0]:
        reason = "the query and key differ in batch size"
    elif reason is None and parallel_config is None and is_eager:
        # Not so for shards: the ring needs a log-sum-exp, which our own fallback gives and the default backend lacks.
        reason = left_to_host_reason(query, value)
    if reason is not None:
        note_declined(reason)
        arguments = (attn_mask, dropout_p, is_causal, scale, enable_gqa, attention_kwargs)
        return attention_dispatch.dispatch_attention_fn(
            query, key, value, *arguments, backend=backend, parallel_config=parallel_config
        )

    config = None if parallel_config is None else parallel_config.context_parallel_config
    if attn_mask is not None:
        # diffusers reads such a mask as (batch, keys), where torch would read (queries, keys). It may span every rank.
        ranks = 1 if config is None else config.ring_degree * config.ulysses_degree
        if attn_mask.shape in ((len(query), key.shape[1]), (len(query), key.shape[1] * ranks)):
            attn_mask = attn_mask[:, None, None]
    label = running.label if is_eager else ""
    options: dict[str, Any] = {"scale": scale, "layout": "NHD", "precision": precision, "label": label}
    if config is not None:
        if may_be_sparse:
            note_dense("context parallelism is on")
        return attend_across_ranks(query, key, value, attn_mask, is_causal, enable_gqa, parallel_config, options)
    if may_be_sparse and not is_causal:
        return attend(running.sparse, query, key, value, attn_mask, **options)
    return attention(query, key, value, attn_mask, is_causal=is_causal, **options)
