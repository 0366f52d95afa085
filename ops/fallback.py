"""Serve a call with torch, keeping our promises about hidden keys and empty rows."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ..kernels.settings import Gpu
from .problem import Problem, output_geometry, span
from .reference import CHUNK_SCORES, attention_by_definition, key_bias
from .selection import selected_blocks

# Not `torch.nn.functional`'s: users replace that one with ours.
torch_attention = torch.ops.aten.scaled_dot_product_attention
# torch's fused kernels put batch items and heads on axes of the launch grid that end here.
GRID_LIMIT = 65_535


def fastest_torch_attention(problem: Problem, gpu: Gpu) -> Callable[..., torch.Tensor]:
    """A function of q, k and v for an unmasked problem. From Hopper on, torch's default may not be its fastest."""
    q, k, v, *_, options = problem
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if gpu.has_fast_cudnn and torch.backends.cuda.can_use_cudnn_attention(parameters):
        return lambda q, k, v: torch._scaled_dot_product_cudnn_attention(q, k, v, None, False, scale=options.scale)[0]
    return partial(torch_attention, scale=options.scale)


def safe_view(x: torch.Tensor) -> torch.Tensor:
    """`x`, copied if torch's fused kernels would misread it: they assume aligned rows and 32-bit offsets."""
    if torch.compiler.is_compiling():
        return x
    if x.storage_offset() * x.element_size() % 16 or (span(x) >= 2**31 and not x.is_contiguous()):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def attend_in_parts(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    """torch's attention on q, k, v and perhaps a bias, for any number of batch items and heads."""
    for axis, size in enumerate(tensors[0].shape[:2]):
        if size > GRID_LIMIT:
            parts = (x.expand(*tensors[0].shape[:2], -1, -1).split(GRID_LIMIT, axis) for x in tensors)
            return torch.cat([attend_in_parts(*part, **options) for part in zip(*parts, strict=True)], axis)
    return torch_attention(*tensors, **options)


def attend_batch(problem: Problem) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v, mask, q_lens, kv_lens, options = problem
    window = (options.left, options.right)
    if k.shape[2] == 0 or q.numel() == 0:  # cuDNN returns None for an empty batch
        zero = sum(x[:0].sum() for x in (q, k, v))  # through which autograd reaches the inputs
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
        return q.new_zeros(*q.shape[:3], v.shape[3]) + zero, lse + zero
    wide = torch.promote_types(q.dtype, torch.float32)
    if options.with_lse:
        with torch.autocast(q.device.type, enabled=False):
            out, lse = attention_by_definition(
                q, k, v, mask, scale=options.scale, kv_lens=kv_lens, q_lens=q_lens, window=window, dtype=wide
            )
        return out.to(q.dtype), lse.float()
    if k.shape[1] != q.shape[1]:
        # Left grouped, many calls would go to the backend that stores every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = safe_view(q), safe_view(k), safe_view(v)
    is_plain = mask is None and q_lens is None and kv_lens is None and options.left is None and not options.right
    if is_plain and options.scale > 0:  # torch scales the -inf of its own causal mask
        seen = q.shape[2] if options.right == 0 else None
        return attend_in_parts(
            q, k[:, :, :seen], v[:, :, :seen], is_causal=options.right == 0, scale=options.scale
        ), None
    bias = key_bias(q, k, slice(None), mask, False, kv_lens, q_lens, window, wide)
    hidden = bias == -torch.inf
    unused, empty = hidden.all(-2)[..., None], hidden.all(-1, keepdim=True)
    bias = bias.clamp(min=torch.finfo(q.dtype).min).to(q.dtype).masked_fill(hidden & ~empty, -torch.inf)
    q, k, v = q.masked_fill(empty, 0), k.masked_fill(unused, 0), v.masked_fill(unused, 0)
    return attend_in_parts(q, k, v, bias, scale=options.scale).masked_fill(empty, 0), None


def attend_blocks(problem: Problem) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Spell the blocks out as a mask, for as many rows at a time as keeps it small."""
    q, k, v, blocks, _, kv_lens, options = problem
    assert blocks is not None
    keys = torch.arange(k.shape[2], device=q.device)
    plain = options._replace(right=None, block_rows=1, block_keys=1)
    step = max(1, CHUNK_SCORES // (q.shape[0] * q.shape[1] * len(keys)))
    outs, lses = [], []
    for start in range(0, q.shape[2], step):
        rows = torch.arange(start, min(start + step, q.shape[2]), device=q.device)
        mask = blocks[:, :, rows // options.block_rows]
        if options.selected:
            mask = selected_blocks(mask, len(keys), options.block_keys).repeat_interleave(q.shape[1] // k.shape[1], 1)
        mask = mask[..., keys // options.block_keys]
        mask = mask & (keys <= rows[:, None]) if options.right == 0 else mask
        out, lse = attend_batch(Problem(q[:, :, start : start + step], k, v, mask, None, kv_lens, plain))
        outs.append(out)
        lses += [] if lse is None else [lse]
    return torch.cat(outs, 2), torch.cat(lses, 2) if lses else None


def attend_with_torch(problem: Problem) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The HND output, and the log-sum-exp if it was asked for."""
    q, k, v, _, q_offsets, k_offsets, options = problem
    if options.block_keys > 1 and q.numel() and k.numel():
        return attend_blocks(problem)
    if q_offsets is None or k_offsets is None or not options.packed:
        return attend_batch(problem)
    out = q.new_empty_strided(*output_geometry(problem)).zero_()
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    for rows, keys in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
        parts = q[:, :, slice(*rows)], k[:, :, slice(*keys)], v[:, :, slice(*keys)]
        out[:, :, slice(*rows)], part_lse = attend_batch(Problem(*parts, None, None, None, options))
        if part_lse is not None:
            lse[:, :, slice(*rows)] = part_lse
    return out, lse
