"""SageAttention's two entry points, on our kernels."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from ..ops.attention import attention, attention_varlen

# These choose among SageAttention's own kernels, or allow what we always allow. None changes what is computed.
_TUNING_OPTIONS = {"smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend", "enable_gqa"}


def _check_options(function_name: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name == "dropout_p":
            if value:
                raise ValueError(f"dropout_p must be 0, got {value}; clearattn.patched() hands such calls to torch")
        elif name not in _TUNING_OPTIONS:
            raise TypeError(f"{function_name}() got an unexpected keyword argument {name!r}")


def _one_scale(sm_scale: float | None, scale: float | None) -> float | None:
    if sm_scale is not None and scale is not None and sm_scale != scale:
        raise ValueError(f"sm_scale and scale name the same thing, but differ: {sm_scale} and {scale}")
    return scale if sm_scale is None else sm_scale


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    precision: str = "auto",
    **options: Any,
) -> Any:
    """`sageattention.sageattn`, except that `attn_mask` and `scale` are honoured and unknown options are refused."""
    _check_options("sageattn", options)
    if not isinstance(tensor_layout, str) or tensor_layout.strip().upper() not in ("HND", "NHD"):
        got = repr(tensor_layout) if isinstance(tensor_layout, str) else f"a {type(tensor_layout).__name__}"
        raise ValueError(f"tensor_layout must be 'HND' or 'NHD', got {got}; a mask is passed as attn_mask=")
    return attention(
        q,
        k,
        v,
        attn_mask,
        is_causal=is_causal,
        scale=_one_scale(sm_scale, scale),
        layout=tensor_layout.strip().upper(),
        precision=precision,
        return_lse=return_lse,
    )


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    precision: str = "auto",
    **options: Any,
) -> Any:
    """`sageattention.sageattn_varlen`. `attn_mask`, if given, covers the packed tokens: (heads, queries, keys)."""
    _check_options("sageattn_varlen", options)
    settings: dict[str, Any] = {"is_causal": is_causal, "scale": _one_scale(sm_scale, scale), "precision": precision}
    if attn_mask is None:
        return attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **settings)

    # The packed kernel takes no mask, so each sequence is a call of its own. Reading the lengths waits for the GPU.
    packed_shape = (q.shape[1], q.shape[0], k.shape[0])
    try:
        attn_mask = attn_mask.expand(packed_shape)
    except RuntimeError as error:
        raise ValueError(
            f"attn_mask {tuple(attn_mask.shape)} does not broadcast to (heads, queries, keys) = {packed_shape}"
        ) from error
    query_spans, key_spans = _spans("cu_seqlens_q", cu_seqlens_q, q), _spans("cu_seqlens_k", cu_seqlens_k, k)
    if len(query_spans) != len(key_spans):
        raise ValueError(f"cu_seqlens_q has {len(query_spans)} sequences but cu_seqlens_k has {len(key_spans)}")
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    for rows, keys in zip(query_spans, key_spans, strict=True):
        mask = attn_mask[None, :, rows, keys]
        if mask.numel():
            out[None, rows] = attention(q[None, rows], k[None, keys], v[None, keys], mask, layout="NHD", **settings)
    return out


def _spans(name: str, cu_seqlens: Tensor, tokens: Tensor) -> list[slice]:
    edges = cu_seqlens.tolist()
    if not edges or edges != sorted(edges) or edges[0] < 0 or edges[-1] > len(tokens):
        raise ValueError(f"{name} must rise from 0 to at most the {len(tokens)} packed tokens; got {edges}")
    return [slice(start, stop) for start, stop in pairwise(edges)]
