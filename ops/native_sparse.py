"""Native Sparse Attention: compressed, selected and sliding-window attention, summed under their gates."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels.workspace import ceil_div
from .attention import attention, autocast
from .blocks import parse_block_size, selected_attention
from .nsa_choice import choose_blocks
from .nsa_inputs import (
    Rules,
    Tokens,
    parse_compressed,
    parse_convention,
    parse_count,
    parse_gate,
    parse_like,
    parse_lists,
    parse_stride,
    parse_window_size,
)
from .nsa_packed import attend_packed
from .validation import Lengths, check_label, parse_batched, parse_layout


def native_sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_cmp: torch.Tensor | None = None,
    g_slc: torch.Tensor | None = None,
    g_swa: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    block_counts: torch.Tensor | int | None = None,
    block_size: int = 64,
    window_size: int | None = None,
    scale: float | None = None,
    cu_seqlens: Lengths = None,
    *,
    convention: str = "fla",
    q_cmp: torch.Tensor | None = None,
    k_cmp: torch.Tensor | None = None,
    v_cmp: torch.Tensor | None = None,
    compress_stride: int | None = None,
    memory_tokens: int = 0,
    block_scales: torch.Tensor | None = None,
    is_causal: bool = True,
    layout: str = "HND",
    precision: str = "auto",
    return_indices: bool = False,
    label: str = "",
) -> Any:
    """Self-attention as `g_cmp * compressed + g_slc * selected + g_swa * window`, each with a softmax of its own.

    Args:
        g_cmp, g_slc, g_swa: gates after their sigmoid, shaped like q without its last axis. Without g_cmp or g_swa
            that branch is left out; without g_slc the selected branch has weight 1.
        block_indices: (batch, key or query heads, tokens, places) in either layout, as in `selected_attention`. By
            default the blocks are chosen by their compressed scores.
        block_counts: how many blocks to choose (16 by default), or how many of the listed ones to use (all by
            default). A number, or (batch, heads, tokens) with one for each list.
        window_size: query i sees the keys that are fewer than this many tokens away.
        cu_seqlens: where the sequences packed in a batch of 1 start and end. Indices count from each one's start.
        convention: "fla" or "lucidrains": whose rules choose the blocks and say when a compressed key is visible.
        q_cmp, k_cmp, v_cmp: the compressed branch's inputs; by default q, and the means of k and v over each stride.
        compress_stride: tokens for each compressed key, a divisor of block_size; by default block_size.
        memory_tokens: k_cmp and v_cmp start with this many entries that every query sees.
        block_scales: like block_indices; multiplies the logits of each listed block.
        precision: of the window branch. The other two always run in 16 bits.
        return_indices: also return the blocks that were used, laid out like block_indices, with -1 in unused places.
    """
    check_label(label)
    layout = parse_layout(layout)
    q, k, v = autocast(q), autocast(k), autocast(v)
    q, k, v, *_, options = parse_batched(q, k, v, None, is_causal, scale, layout, None, None, None, precision, False)
    if k.shape[2] != q.shape[2]:
        raise ValueError(f"k must have q's {q.shape[2]} tokens, as cached keys are not supported; got {k.shape[2]}")
    block_size = parse_block_size(block_size)
    places, *lists = parse_lists(block_indices, block_counts, block_scales, q, k, block_size)
    gates = [parse_gate(name, g, q, layout) for name, g in (("g_cmp", g_cmp), ("g_slc", g_slc), ("g_swa", g_swa))]
    q_cmp = None if q_cmp is None else parse_like("q_cmp", q_cmp, q, [q.shape[2]], layout)
    tokens = Tokens(q, k, v, q_cmp, *gates, *lists)
    rules = Rules(
        parse_convention(convention),
        bool(is_causal),
        options.scale,
        block_size,
        places,
        parse_window_size(window_size, g_swa),
        parse_stride(compress_stride, block_size),
        parse_count("memory_tokens", memory_tokens),
        options.precision,
        label,
    )
    compressed = parse_compressed(k_cmp, v_cmp, k, v, rules, layout)
    if cu_seqlens is None:
        out, indices = attend(tokens, rules, compressed)
    elif compressed is None:
        out, indices = attend_packed(partial(attend, rules=rules), tokens, cu_seqlens, rules.is_causal)
    else:
        raise ValueError("cu_seqlens cannot be combined with k_cmp and v_cmp; pad the sequences into a batch instead")
    out = out.transpose(1, 2) if layout == "NHD" else out
    return (out, indices) if return_indices else out


def attend(
    tokens: Tokens, rules: Rules, compressed: tuple[torch.Tensor, torch.Tensor] | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gated sum for one batch, and the blocks that it used."""
    q, k, v = tokens[:3]
    q_cmp = q if tokens.q_cmp is None else tokens.q_cmp
    indices = tokens.block_indices
    if indices is None or tokens.g_cmp is not None:
        k_cmp, v_cmp = compressed or (mean_pool(k, rules.stride), mean_pool(v, rules.stride))
    if indices is None:
        choice = rules.convention, rules.is_causal, rules.scale, rules.block_size, rules.places
        indices = choose_blocks(q_cmp.detach(), k_cmp.detach(), *choice, rules.stride, rules.memory_tokens)
    indices = complete_lists(indices, tokens.block_counts, rules)

    # The sum is kept in float32 at least, so that it is rounded once.
    wide = torch.promote_types(q.dtype, torch.float32)
    out = attend_selected(q, k, v, indices, tokens.block_scales, rules)
    if tokens.g_slc is not None:
        out = out * tokens.g_slc.to(wide)[..., None]
    if tokens.g_cmp is not None:
        out = out.addcmul(attend_compressed(q_cmp, k_cmp, v_cmp, rules), tokens.g_cmp.to(wide)[..., None])
    if tokens.g_swa is not None:
        out = out.addcmul(attend_window(q, k, v, rules), tokens.g_swa.to(wide)[..., None])
    return out.to(q.dtype), indices


def mean_pool(x: torch.Tensor, stride: int) -> torch.Tensor:
    entries = x.shape[2] // stride
    return x[:, :, : entries * stride].unflatten(2, (entries, stride)).mean(3)


def complete_lists(indices: torch.Tensor, counts: torch.Tensor | None, rules: Rules) -> torch.Tensor:
    """Cut each list to its count, and append the query's own block where the convention does."""
    indices = indices[..., : rules.places].long()
    if counts is not None:
        indices = indices.masked_fill(torch.arange(rules.places, device=indices.device) >= counts[..., None], -1)
    if rules.convention == "lucidrains":
        length = indices.shape[2]
        own = torch.arange(length, device=indices.device) // rules.block_size
        # Without causality the own block is listed only if there is no whole block to choose.
        own = own if rules.is_causal or length < rules.block_size else torch.full_like(own, -1)
        indices = torch.cat([indices, own[:, None].expand(*indices.shape[:3], 1)], 3)
    return indices


def attend_window(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rules: Rules) -> torch.Tensor:
    if rules.window_size == 0:
        return q.new_zeros(())
    window = rules.window_size - 1
    return attention(
        q,
        k,
        v,
        is_causal=rules.is_causal,
        scale=rules.scale,
        window=window,
        precision=rules.precision,
        label=rules.label,
    )


def attend_compressed(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rules: Rules) -> torch.Tensor:
    """Causal queries see one more key after each stride. Laying a stride's queries out as heads makes that a band."""
    attend = partial(attention, scale=rules.scale, precision="exact", label=rules.label)
    if k.shape[2] == 0:
        return q.new_zeros(())
    if not rules.is_causal:
        return attend(q, k, v)
    batch, heads, length, size = q.shape
    stride = rules.stride
    # fla shows a key to the last query of its stride, lucidrains to the next one. Rows that see no key are cut off.
    lead = (1 if rules.convention == "fla" else 0) - (0 if rules.memory_tokens else stride)
    rows = ceil_div(length + lead, stride)
    if rows == 0:
        return q.new_zeros(())
    trail = rows * stride - length - lead
    q = F.pad(q.transpose(1, 2), (0, 0, 0, 0, lead, trail)).reshape(batch, rows, stride * heads, size)
    k, v = (x.transpose(1, 2).repeat(1, 1, stride, 1) for x in (k, v))
    out = attend(q, k, v, layout="NHD", window=(None, max(0, rules.memory_tokens - 1)))
    return F.pad(out.reshape(batch, rows * stride, heads, v.shape[3]), (0, 0, 0, 0, -lead, -trail)).transpose(1, 2)


def attend_selected(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, indices: torch.Tensor, scales: torch.Tensor | None, rules: Rules
) -> torch.Tensor:
    attend = partial(
        selected_attention, block_size=rules.block_size, is_causal=rules.is_causal, scale=rules.scale, label=rules.label
    )
    lists, places = indices.shape[1], indices.shape[3]
    if lists != k.shape[1]:
        k, v = (x.repeat_interleave(lists // x.shape[1], 1) for x in (k, v))
    if scales is None or places == 0:
        return attend(q, k, v, indices)

    # Each place has a query of its own scale, so it becomes a batch item, and the log-sum-exps join the places again.
    scales = F.pad(scales[..., : rules.places], (0, places - rules.places), value=1.0)
    scales = scales.repeat_interleave(q.shape[1] // lists, 1).movedim(3, 0)[..., None]
    is_repeat = (indices[..., None] == indices[..., None, :]).tril(-1).any(-1)
    singles = indices.masked_fill(is_repeat, -1).movedim(3, 0).flatten(0, 1)[..., None]
    k, v = k.repeat(places, 1, 1, 1), v.repeat(places, 1, 1, 1)
    outs, lses = attend((q * scales).to(q.dtype).flatten(0, 1), k, v, singles, return_lse=True)
    # A query that selects nothing weighs its zeros equally.
    weights = lses.unflatten(0, (places, len(q))).clamp(min=torch.finfo(lses.dtype).min).softmax(0)
    return (outs.unflatten(0, (places, len(q))) * weights[..., None]).sum(0)
