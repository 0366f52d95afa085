"""The public attention functions."""

from typing import Any

import torch

from .dispatch import (
    TRANSFORMED,
    KernelCall,
    Result,
    cached_call,
    fingerprint,
    is_transformed,
    needs_gradient,
    remember,
    remembered_calls,
    run_call,
)
from .problem import Problem
from .reference import Window
from .traced import trace_call
from .validation import Lengths, check_label, parse_batched, parse_layout, parse_packed


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    layout: str = "HND",
    kv_lens: Lengths = None,
    q_lens: Lengths = None,
    window: Window = None,
    precision: str = "auto",
    return_lse: bool = False,
    label: str = "",
) -> Any:
    """Softmax attention, as torch's `scaled_dot_product_attention` defines it, within `precision`'s error bound.

    Args:
        q, k, v: (batch, heads, tokens, head size), or with `layout="NHD"` (batch, tokens, heads, head size). k and v
            may have any divisor of q's heads, and v a head size of its own.
        attn_mask: boolean (True attends) or additive; broadcasts to (batch, heads, queries, keys).
        is_causal: query i sees keys 0 to i.
        scale: multiplies the scores; by default, head size ** -0.5.
        kv_lens, q_lens: the number of real tokens in each batch item. Later keys are hidden, later rows are zero.
        window: query i sees keys i - left to i + right; one number for both, or a pair with None for no limit.
        precision: "auto", "fast", "int8", "fp8" or "exact".
        return_lse: also return the natural log-sum-exp of each row's logits, as float32 (batch, heads, queries).
        label: the name under which the report mentions this call if it receives a NaN.
    """
    check_label(label)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    key = None
    if kv_lens is None and q_lens is None and not torch.compiler.is_compiling() and not is_transformed():
        # A call just like an earlier one needs no validation and no routing.
        try:
            tensors = fingerprint(q), fingerprint(k), fingerprint(v), fingerprint(attn_mask)
            key = (tensors, is_causal, scale, layout, window, precision, return_lse)
            call = remembered_calls.get(key)
        except (AttributeError, TypeError, RuntimeError):
            key = call = None  # validation says what is wrong
        if call is not None:
            out, lse = call(q, k, v, attn_mask, None, None, label)
            return (out, lse) if return_lse else out

    layout = parse_layout(layout)
    problem = parse_batched(
        q, k, v, attn_mask, is_causal, scale, layout, kv_lens, q_lens, window, precision, return_lse
    )
    if key is not None and not needs_gradient(q, k, v, attn_mask):
        first_call = cached_call(problem)
        if isinstance(first_call, KernelCall):
            remember(key, first_call.with_nhd_output() if layout == "NHD" else first_call)
    return finish(problem, layout, label)


def attention_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: Lengths,
    cu_seqlens_k: Lengths,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    precision: str = "auto",
    return_lse: bool = False,
    label: str = "",
) -> Any:
    """`attention` over sequences packed end to end as (tokens, heads, head size).

    Sequence i has the queries from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and its keys likewise. The kernels
    find each sequence's length themselves, so the result never depends on `max_seqlen_q` and `max_seqlen_k`. The
    log-sum-exp is (heads, tokens).
    """
    check_label(label)
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    problem = parse_packed(q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal, scale, window, precision, return_lse)
    out, lse = solve(problem, label)
    return (out[0].transpose(0, 1), lse[0]) if return_lse and lse is not None else out[0].transpose(0, 1)


def autocast(x: Any) -> Any:
    """`x` as torch's own attention would receive it under autocast."""
    is_cast = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64
    if is_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def solve(problem: Problem, label: str) -> Result:
    if needs_gradient(*problem[:3]) and not needs_gradient(problem.mask):
        problem = problem._replace(options=problem.options._replace(trains=True))
    if torch.compiler.is_compiling():
        return trace_call(problem, label)
    call = TRANSFORMED if is_transformed() else cached_call(problem)
    if isinstance(call, KernelCall) and needs_gradient(*problem[:4]):
        return trace_call(problem, label)
    return run_call(call, problem, label)


def finish(problem: Problem, layout: str, label: str) -> Any:
    """Solve a batched problem, and return what its caller asked for."""
    check_label(label)
    out, lse = solve(problem, label)
    out = out.transpose(1, 2) if layout == "NHD" else out
    return (out, lse) if problem.options.with_lse else out
