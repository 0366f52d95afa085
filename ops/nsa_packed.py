"""Run Native Sparse Attention on packed sequences, as a few batches of sequences of similar length."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch

from .nsa_inputs import Tokens
from .validation import Lengths, parse_counts


def parse_offsets(cu_seqlens: Lengths, q: torch.Tensor) -> list[int]:
    if q.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, with the sequences end to end; got {q.shape[0]}")
    on_host = cu_seqlens.cpu() if isinstance(cu_seqlens, torch.Tensor) else cu_seqlens
    offsets = parse_counts("cu_seqlens", on_host, q.shape[2], torch.device("cpu"), cumulative=True).tolist()
    if len(offsets) < 2:
        raise ValueError(f"cu_seqlens must have one entry more than there are sequences; got {len(offsets)}")
    return offsets


def group_by_length(offsets: list[int], is_causal: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each batch's tokens as (sequences, longest), and which of them are real.

    No causal query sees the padding after its sequence, so lengths within a factor of two can share a batch.
    """
    groups = defaultdict(list)
    for start, stop in pairwise(offsets):
        if stop > start:
            groups[(stop - start - 1).bit_length() if is_causal else stop - start].append((start, stop))
    batches = []
    for spans in groups.values():
        starts, stops = torch.tensor(spans, device="cpu").split(1, dim=1)
        positions = starts + torch.arange(int((stops - starts).max()), device="cpu")
        batches.append((positions.minimum(stops - 1), positions < stops))
    return batches


def attend_packed(
    attend: Callable[[Tokens], tuple[torch.Tensor, torch.Tensor]], tokens: Tokens, cu_seqlens: Lengths, is_causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`attend`'s output and block indices for each sequence. Tokens outside every sequence get 0 and -1."""
    q = tokens.q
    nothing = torch.zeros(1, 0, dtype=torch.long, device="cpu")
    batches = group_by_length(parse_offsets(cu_seqlens, q), is_causal) or [(nothing, nothing.bool())]
    sources, is_real = (torch.cat([part.flatten() for part in parts]) for parts in zip(*batches, strict=True))
    places = torch.full((q.shape[2],), len(sources), device="cpu")
    places[sources[is_real]] = is_real.nonzero().flatten()
    sources, places = sources.to(q.device), places.to(q.device)
    shapes = [positions.shape for positions, _ in batches]

    def spread(x: torch.Tensor | None) -> list[torch.Tensor | None]:
        if x is None:
            return [None] * len(shapes)
        parts = x[0].transpose(0, 1).index_select(0, sources).split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def collect(parts: tuple[torch.Tensor, ...], outside: int) -> torch.Tensor:
        rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        rows.append(rows[0].new_full((1, *rows[0].shape[1:]), outside))
        return torch.cat(rows).index_select(0, places).transpose(0, 1)[None]

    outs, indices = zip(*(attend(Tokens._make(batch)) for batch in zip(*map(spread, tokens), strict=True)), strict=True)
    return collect(outs, 0), collect(indices, -1)
