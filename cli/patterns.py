"""Which keys a query attends to, in the calls that the commands compare."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from .options import DENSE_PEERS, FLEX, OUR_DENSE


@dataclass(frozen=True)
class Pattern:
    """Every key that the call's own mask leaves. Subclasses narrow that down."""

    peers: ClassVar[tuple[str, ...]] = DENSE_PEERS

    def __str__(self) -> str:
        return ""

    def draw(self, q: torch.Tensor, k: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """The tensor by which a caller describes the pattern; empty if there is none."""
        return q.new_empty(0)

    def visible(self, drawn: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor, keys: int) -> torch.Tensor:
        """A mask that broadcasts to (rows, keys), for rows of the last batch item and key head, each in its head."""
        return torch.ones(1, keys, dtype=torch.bool, device=rows.device)


@dataclass(frozen=True)
class RandomBlocks(Pattern):
    """A block mask for each head, with the diagonal and equally many blocks in every row."""

    density: float
    block_size: int
    peers = FLEX

    def __str__(self) -> str:
        return f"{self.density:.0%} of {self.block_size}-token blocks"

    def draw(self, q: torch.Tensor, k: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        rows, columns = (math.ceil(x.shape[2] / self.block_size) for x in (q, k))
        priority = torch.rand(*q.shape[:2], rows, columns, generator=generator, device=q.device)
        priority.diagonal(dim1=2, dim2=3).fill_(2)
        kept = priority.topk(max(1, round(self.density * columns))).indices
        return torch.zeros_like(priority, dtype=torch.bool).scatter_(3, kept, True)

    def visible(self, drawn: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor, keys: int) -> torch.Tensor:
        return drawn[-1, heads, rows // self.block_size].repeat_interleave(self.block_size, 1)[:, :keys]


@dataclass(frozen=True)
class RandomSelection(Pattern):
    """For each token and key head: the first, previous and own block, then random earlier ones, then -1."""

    slots: int
    block_size: int
    peers = ("fla",)

    def __str__(self) -> str:
        return f"{self.slots} blocks of {self.block_size} a token"

    def draw(self, q: torch.Tensor, k: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        blocks = torch.arange(max(self.slots, math.ceil(k.shape[2] / self.block_size)), device=q.device)
        own = torch.arange(q.shape[2], device=q.device)[:, None] // self.block_size
        priority = torch.rand(*k.shape[:2], len(own), len(blocks), generator=generator, device=q.device)
        priority.masked_fill_((blocks == 0) | (blocks >= own - 1), 2).masked_fill_(blocks > own, -1)
        best = priority.topk(self.slots)
        ascending = best.indices.masked_fill(best.values < 0, len(blocks)).sort().values
        return ascending.masked_fill(ascending == len(blocks), -1).int()

    def visible(self, drawn: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor, keys: int) -> torch.Tensor:
        key = torch.arange(keys, device=rows.device)
        listed = F.one_hot(drawn[-1, -1, rows].long() + 1, math.ceil(keys / self.block_size) + 1).any(1)[:, 1:]
        return listed[:, key // self.block_size] & (key <= rows[:, None])


@dataclass(frozen=True)
class TopBlocks(Pattern):
    """The contender picks the blocks that matter most, and summarises the others."""

    density: float
    regroup: bool
    # Only comfy-kitchen has these: keys that it routes one by one, and a threshold in place of a number of blocks.
    extra_keys: int = 0
    by_threshold: bool = False
    peers = ("comfy-kitchen", OUR_DENSE)

    def __str__(self) -> str:
        return f"{100 * self.density:g}%{' regrouped' if self.regroup else ''}"
