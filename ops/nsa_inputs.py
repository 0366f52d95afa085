"""The arguments of Native Sparse Attention, checked and in HND layout. Errors name the argument and the cause."""

from typing import Any, NamedTuple

import torch

from ..kernels.workspace import ceil_div
from .attention import autocast
from .validation import check_placed, is_whole

CONVENTIONS = ("fla", "lucidrains")
DEFAULT_BLOCK_COUNT = 16


class Tokens(NamedTuple):
    """Every input that has an entry for each token, as (batch, heads, tokens, ...)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_cmp: torch.Tensor | None
    g_cmp: torch.Tensor | None
    g_slc: torch.Tensor | None
    g_swa: torch.Tensor | None
    block_indices: torch.Tensor | None
    block_counts: torch.Tensor | None
    block_scales: torch.Tensor | None


class Rules(NamedTuple):
    convention: str
    is_causal: bool
    scale: float
    block_size: int
    places: int  # in each query's list of blocks, before its own is appended
    window_size: int
    stride: int
    memory_tokens: int
    precision: str
    label: str


def parse_convention(convention: object) -> str:
    name = convention.strip().lower() if isinstance(convention, str) else None
    if name not in CONVENTIONS:
        raise ValueError(f"convention must be 'fla' or 'lucidrains'; got {convention!r}")
    return name


def parse_count(name: str, count: Any) -> int:
    if not is_whole(count) or count < 0:
        raise ValueError(f"{name} must be a whole number from 0 up; got {count!r}")
    return int(count)


def parse_window_size(window_size: object, g_swa: object) -> int:
    if window_size is None and g_swa is not None:
        raise ValueError("g_swa needs a window_size")
    keys = 0 if window_size is None else parse_count("window_size", window_size)
    if keys and g_swa is None:
        raise ValueError(f"window_size={keys} needs its gate, g_swa")
    return keys


def parse_stride(stride: Any, block_size: int) -> int:
    if stride is not None and (not is_whole(stride) or stride < 1 or block_size % stride):
        raise ValueError(f"compress_stride must divide block_size, {block_size}; got {stride!r}")
    return block_size if stride is None else int(stride)


def check_kind(name: str, x: Any, q: torch.Tensor, *, whole: bool) -> None:
    check_placed(name, x, q)
    if x.is_floating_point() == whole or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} must hold {'whole' if whole else 'floating-point'} numbers; got {x.dtype}")


def as_hnd(name: str, x: torch.Tensor, shapes: list[tuple[int, ...]], layout: str) -> torch.Tensor:
    """`x`, given in `layout`, if it then has one of the HND `shapes`."""
    if layout == "NHD":
        shapes = [(batch, tokens, heads, *rest) for batch, heads, tokens, *rest in shapes]
    if not any(x.shape == shape for shape in shapes):
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {wanted} in layout {layout}; got {tuple(x.shape)}")
    return x.transpose(1, 2) if layout == "NHD" else x


def parse_gate(name: str, gate: Any, q: torch.Tensor, layout: str) -> torch.Tensor | None:
    if gate is None:
        return None
    check_kind(name, gate, q, whole=False)
    return as_hnd(name, gate, [tuple(q.shape[:3])], layout)


def parse_like(name: str, x: Any, like: torch.Tensor, lengths: list[int], layout: str) -> torch.Tensor:
    """A tensor like q, k or v but for its number of tokens, which is one of `lengths`."""
    check_placed(name, x, like)
    x = autocast(x)
    if x.dtype != like.dtype:
        raise TypeError(f"{name} must have q's dtype, {like.dtype}; got {x.dtype}")
    return as_hnd(name, x, [(*like.shape[:2], length, like.shape[3]) for length in lengths], layout)


def parse_compressed(
    k_cmp: Any, v_cmp: Any, k: torch.Tensor, v: torch.Tensor, rules: Rules, layout: str
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The memory tokens, then an entry for each whole stride. No query sees one for a partial last stride."""
    if k_cmp is None and v_cmp is None:
        if rules.memory_tokens:
            raise ValueError("memory_tokens counts the first entries of k_cmp and v_cmp, which were not given")
        return None
    whole = rules.memory_tokens + k.shape[2] // rules.stride
    lengths = [whole, rules.memory_tokens + ceil_div(k.shape[2], rules.stride)]
    k_cmp, v_cmp = parse_like("k_cmp", k_cmp, k, lengths, layout), parse_like("v_cmp", v_cmp, v, lengths, layout)
    return k_cmp[:, :, :whole], v_cmp[:, :, :whole]


def parse_lists(
    indices: Any, counts: Any, scales: Any, q: torch.Tensor, k: torch.Tensor, block_size: int
) -> tuple[int, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The places in each query's list; then the indices, the counts if they differ between queries, and the scales."""
    batch, heads, tokens, _ = k.shape
    if indices is not None:
        check_kind("block_indices", indices, q, whole=True)
        if indices.dim() == 4 and indices.shape[1] == q.shape[1]:
            heads = q.shape[1]
        if indices.dim() != 4 or indices.shape[:3] != (batch, heads, tokens):
            raise ValueError(
                "block_indices must be (batch, key or query heads, tokens, places) in either layout, and so start "
                f"with {(batch, heads, tokens)}; got shape {tuple(indices.shape)}"
            )
    if scales is not None:
        if indices is None:
            raise ValueError("block_scales needs the block_indices that it belongs to")
        check_kind("block_scales", scales, q, whole=False)
        if scales.shape != indices.shape:
            raise ValueError(
                f"block_scales must have block_indices' shape, {tuple(indices.shape)}; got {tuple(scales.shape)}"
            )
    places = ceil_div(tokens, block_size) if indices is None else indices.shape[3]
    if isinstance(counts, torch.Tensor):
        check_kind("block_counts", counts, q, whole=True)
        if counts.shape != (batch, heads, tokens):
            raise ValueError(
                f"block_counts must be a number, or (batch, heads, tokens) = {(batch, heads, tokens)} in either "
                f"layout; got shape {tuple(counts.shape)}"
            )
        if indices is None and counts.numel():
            places = min(places, max(0, int(counts.max())))
        return places, indices, counts, scales
    if counts is not None:
        places = min(places, parse_count("block_counts", counts))
    elif indices is None:
        places = min(places, DEFAULT_BLOCK_COUNT)
    return places, indices, None, scales
