"""Which of a diffusion model's attention calls are sparse, and which of their tokens stay exact. For every host."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.attention import attention
from ..ops.sparse import parse_density, sparse_attention
from ..ops.validation import is_whole
from .block_lists import parse_block_ranges
from .steps import parse_share

DENSE_FIRST_SHARE = 0.2
DENSE_BLOCKS = "0"


class Generated(NamedTuple):
    """Where the tokens that are being denoised lie in self-attention. All others are conditioning."""

    tokens: int | None = None  # None: there are no others
    margin: int = 0  # the tokens before them, or after them if `from_end`
    from_end: bool = False

    def without_first(self, tokens: int) -> "Generated":
        assert self.tokens is not None
        return Generated(self.tokens - tokens, self.margin + (0 if self.from_end else tokens), self.from_end)


class SparsePlan(NamedTuple):
    """How one call of a model is to be sparse."""

    density: float
    min_tokens: int
    generated: Generated
    cross_keys: int = 0  # the keys of cross-attention, if only their number tells it from self-attention

    def conditioning(self, queries: int, keys: int) -> list[slice] | None:
        """The tokens that stay exact, or None if the whole call does."""
        tokens, margin, from_end = self.generated
        tokens = keys if tokens is None else tokens
        if queries != keys or keys == self.cross_keys or not self.min_tokens <= tokens <= keys - margin:
            return None
        start = keys - margin - tokens if from_end else margin
        return [slice(0, start), slice(start + tokens, keys)]


class Sparsity(NamedTuple):
    """A user's settings."""

    density: float
    dense_first_share: float
    dense_blocks: list[tuple[int, int]]
    min_tokens: int


def parse_sparsity(
    density: float, dense_first_share: float, dense_blocks: str | int | Iterable[int], min_tokens: Any
) -> Sparsity:
    if not is_whole(min_tokens):
        raise TypeError(f"min_tokens must be a whole number; got {min_tokens!r}")
    if min_tokens < 0:
        raise ValueError(f"min_tokens must be 0 or more; got {min_tokens}")
    share = parse_share("dense_first_share", dense_first_share)
    return Sparsity(
        parse_density(density), share, parse_block_ranges("dense_blocks", dense_blocks), max(1, int(min_tokens))
    )


def unknown_model(name: str) -> str:
    return f"it is not known where {name} keeps its conditioning tokens"


def attend(
    plan: SparsePlan | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, layout: str, **options: Any
) -> Tensor:
    """`sparse_attention` where `plan` covers the call, and `attention` elsewhere."""
    axis = 1 if layout == "NHD" else 2
    if plan is None or (conditioning := plan.conditioning(q.shape[axis], k.shape[axis])) is None:
        return attention(q, k, v, mask, layout=layout, **options)
    return sparse_attention(q, k, v, mask, density=plan.density, conditioning=conditioning, layout=layout, **options)
