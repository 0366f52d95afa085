"""Check a caller's arguments and put them in the form of a `Problem`. Errors name the argument and the cause."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from .precision import parse_precision
from .problem import Options, Problem

Lengths = torch.Tensor | Sequence[int] | None

# Positions and program numbers are 32-bit in the kernels.
MAX_TOKENS = 2**26
MAX_ROWS = 2**31 - 1
MAX_HEADS = 2**26
AXES = {"HND": "(batch, heads, tokens, head size)", "NHD": "(batch, tokens, heads, head size)"}


def parse_layout(layout: object) -> str:
    name = layout.strip().upper() if isinstance(layout, str) else None
    if name not in AXES:
        raise ValueError(f"layout must be 'HND' or 'NHD'; got {layout!r}")
    return name


def is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def check_label(label: object) -> None:
    if not isinstance(label, str):
        raise TypeError(f"label must be text; got {type(label).__name__}")


def parse_band(window: Any, is_causal: object) -> tuple[int | None, int | None]:
    """How far before and after its own position a query sees."""
    if not isinstance(is_causal, bool | int):
        raise TypeError(f"is_causal must be True or False; got {is_causal!r}")
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or not all(side is None or (is_whole(side) and side >= 0) for side in sides):
        raise ValueError(
            f"window must be a count of keys from 0 up, or a (left, right) pair with None for no limit; got {window!r}"
        )
    left, right = (None if side is None else int(side) for side in sides)
    return left, 0 if is_causal else right


def parse_scale(scale: object, head_size: int) -> float:
    if scale is None:
        return head_size**-0.5
    if isinstance(scale, torch.Tensor | str | bool) or not hasattr(scale, "__float__"):
        raise TypeError(f"scale must be a number or None; got {type(scale).__name__}")
    if not -math.inf < scale < math.inf:  # type: ignore[operator]
        raise ValueError(f"scale must be finite; got {scale}")
    return float(scale)


def check_tensors(q: Any, k: Any, v: Any, rank: int, axes: str) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
        if tensor.dim() != rank:
            raise ValueError(f"{name} must have the {rank} axes {axes}; got shape {tuple(tensor.shape)}")
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise TypeError(f"{name} must be a floating-point tensor of 16 bits or more; got {tensor.dtype}")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}; got {tensor.dtype}")
        if tensor.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}; got {tensor.device}")


def check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    batch, heads, queries, head_size = q.shape
    if k.shape[0] != batch:
        raise ValueError(f"k must have q's batch size, {batch}; got {k.shape[0]}")
    if k.shape[3] != head_size:
        raise ValueError(f"k must have q's head size, {head_size}; got {k.shape[3]}")
    if head_size == 0:
        raise ValueError("q must have a head size of at least 1; got 0")
    if k.shape[1] == 0 or heads % k.shape[1]:
        raise ValueError(f"k's {k.shape[1]} heads must divide q's {heads}; is `layout` right?")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's batch, heads and tokens, {tuple(k.shape[:3])}; got {tuple(v.shape[:3])}")
    for name, tokens in (("q", queries), ("k", k.shape[2])):
        if tokens > MAX_TOKENS:
            raise ValueError(f"{name} has {tokens} tokens; the limit is {MAX_TOKENS}")
        if batch * heads > MAX_HEADS or batch * heads * tokens > MAX_ROWS:
            raise ValueError(
                f"{name} has {batch} x {heads} heads of {tokens} tokens; "
                f"the limits are {MAX_HEADS} heads and {MAX_ROWS} tokens over all heads"
            )


def check_placed(name: str, tensor: object, q: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}; got {tensor.device}")


def parse_broadcast(name: str, mask: torch.Tensor, shape: tuple[int, ...], axes: str) -> torch.Tensor:
    if mask.dim() > 4 or any(
        size != 1 and size != full for size, full in zip(mask.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} of shape {tuple(mask.shape)} does not broadcast to {axes} = {shape}")
    return mask[(None,) * (4 - mask.dim())]


def parse_mask(mask: Any, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor | None:
    if mask is None:
        return None
    check_placed("attn_mask", mask, q)
    if mask.dtype not in (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"attn_mask must be boolean (True attends) or floating-point (added); got {mask.dtype}")
    return parse_broadcast("attn_mask", mask, (*q.shape[:3], k.shape[2]), "(batch, heads, queries, keys)")


def parse_counts(name: str, counts: Any, limit: int, device: torch.device, cumulative: bool = False) -> torch.Tensor:
    """Whole numbers as an int32 vector on `device`. Those already on a GPU are not read; the kernels clamp them."""
    if not isinstance(counts, torch.Tensor):
        counts = counts.tolist() if hasattr(counts, "tolist") else counts
        if not isinstance(counts, list | tuple) or not all(hasattr(count, "__index__") for count in counts):
            raise TypeError(f"{name} must be a tensor or list of whole numbers; got {counts!r}")
        counts = torch.tensor(counts, dtype=torch.int64)
    if counts.is_floating_point() or counts.dtype == torch.bool:
        raise TypeError(f"{name} must hold whole numbers; got {counts.dtype}")
    if counts.dim() != 1:
        raise ValueError(f"{name} must have one axis; got shape {tuple(counts.shape)}")
    if counts.is_cpu and len(counts) and not torch.compiler.is_compiling():
        if counts.min() < 0 or counts.max() > limit:
            raise ValueError(f"{name} must lie between 0 and the {limit} tokens given; got {counts.tolist()}")
        if cumulative and (counts.diff() < 0).any():
            raise ValueError(f"{name} must be cumulative, so never fall; got {counts.tolist()}")
    return counts.to(device, torch.int32).contiguous()


def parse_lengths(name: str, lengths: Lengths, tokens: torch.Tensor) -> torch.Tensor | None:
    if lengths is None:
        return None
    counts = parse_counts(name, lengths, tokens.shape[2], tokens.device)
    if len(counts) != tokens.shape[0]:
        raise ValueError(
            f"{name} must have one length for each of the {tokens.shape[0]} batch items; got {len(counts)}"
        )
    return counts


def parse_options(
    q: torch.Tensor, is_causal: bool, scale: float | None, window: Any, precision: str, with_lse: bool, packed: bool
) -> Options:
    left, right = parse_band(window, is_causal)
    token_major = True if packed or q.stride(2) > q.stride(1) else False  # noqa: SIM210 (a traced bool stays symbolic)
    precision = parse_precision(precision)
    return Options(parse_scale(scale, q.shape[3]), left, right, precision, bool(with_lse), packed, token_major)


def parse_batched(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    layout: str,
    kv_lens: Lengths,
    q_lens: Lengths,
    window: Any,
    precision: str,
    return_lse: bool,
) -> Problem:
    check_tensors(q, k, v, 4, AXES[layout])
    if layout == "NHD":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    check_shapes(q, k, v)
    options = parse_options(q, is_causal, scale, window, precision, return_lse, packed=False)
    lengths = parse_lengths("q_lens", q_lens, q), parse_lengths("kv_lens", kv_lens, k)
    return Problem(q, k, v, parse_mask(attn_mask, q, k), *lengths, options)


def parse_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: Lengths,
    cu_seqlens_k: Lengths,
    is_causal: bool,
    scale: float | None,
    window: Any,
    precision: str,
    return_lse: bool,
) -> Problem:
    check_tensors(q, k, v, 3, "(tokens, heads, head size)")
    q, k, v = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    check_shapes(q, k, v)
    q_offsets = parse_counts("cu_seqlens_q", cu_seqlens_q, q.shape[2], q.device, cumulative=True)
    k_offsets = parse_counts("cu_seqlens_k", cu_seqlens_k, k.shape[2], k.device, cumulative=True)
    if len(q_offsets) < 2:
        raise ValueError(f"cu_seqlens_q must have one entry more than there are sequences; got {len(q_offsets)}")
    if len(k_offsets) != len(q_offsets):
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's {len(q_offsets)} entries; got {len(k_offsets)}")
    options = parse_options(q, is_causal, scale, window, precision, return_lse, packed=True)
    return Problem(q, k, v, None, q_offsets, k_offsets, options)
