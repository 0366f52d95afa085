"""A validated call, in the one form that routing, the kernels and the fallback all take."""

from typing import NamedTuple

import torch


class Options(NamedTuple):
    scale: float
    left: int | None  # how many keys before and after its own position a query sees; None is no limit
    right: int | None
    precision: str
    with_lse: bool
    packed: bool  # the batch is one row of sequences, and the lengths are their cumulative offsets
    token_major: bool  # the output's memory order is NHD
    block_rows: int = 1  # the queries and keys that one entry of the mask stands for
    block_keys: int = 1
    trains: bool = False  # a backward pass will follow, for q, k and v only

    @property
    def selected(self) -> bool:
        """Whether the mask is each query's list of blocks, from `list_selection`."""
        return self.block_rows == 1 and self.block_keys > 1

    @property
    def keeps_lse(self) -> bool:
        return self.with_lse or self.trains


class Problem(NamedTuple):
    """q, k and v are HND views, and the mask has four axes."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    q_lens: torch.Tensor | None
    kv_lens: torch.Tensor | None
    options: Options


def output_geometry(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shape and strides of the HND output."""
    batch, heads, queries, _ = problem.q.shape
    width = problem.v.shape[3]
    inner = (width, heads * width) if problem.options.token_major else (queries * width, width)
    return (batch, heads, queries, width), (heads * queries * width, *inner, 1)


def span(x: torch.Tensor) -> int:
    """The largest offset of an element from the first."""
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
