"""What a trial call did: the route it took, and its error where the whole float64 answer would take too long."""

import operator
from collections.abc import Callable

import torch

from .reference import head_errors, reference_attention
from .report import Report, report


def observe(fn: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, Report]:
    """The output of `fn()`, and what it added to the report."""
    before = report()
    out = fn()
    return out, report().merged(before, operator.sub)


def describe_route(ran: Report) -> str:
    return "; ".join([*ran.routes, *(f"stock attention, because {reason}" for reason in ran.fallbacks)])


class SpotCheck:
    """The float64 answer for a sample of batch items, heads and rows, the first and last of each among them.

    K and V have as many heads as Q, and `key_mask` is (batch, 1, 1, keys).
    """

    def __init__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, key_mask: torch.Tensor | None) -> None:
        items, heads, rows = (
            torch.linspace(0, size - 1, min(size, most), dtype=torch.float64).round().long().to(q.device)
            for size, most in zip(q.shape[:3], (3, 4, 256), strict=True)
        )
        self._index = (items[:, None, None], heads[:, None], rows)
        k, v = (x[items[:, None], heads] for x in (k, v))
        self._reference = reference_attention(q[self._index], k, v, None if key_mask is None else key_mask[items])

    def error(self, out: torch.Tensor) -> float:
        """The worst sampled head's error; NaN if any of the output, sampled or not, is NaN or infinite."""
        if not torch.stack((out.amin(), out.amax())).isfinite().all():
            return float("nan")
        return head_errors(out[self._index], self._reference).max().item()
