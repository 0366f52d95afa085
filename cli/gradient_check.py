"""The error of a forward and backward pass whose whole float64 answer would take too long."""

from collections.abc import Callable, Sequence

import torch

from ..ops.reference import CHUNK_SCORES, head_errors, reference_attention


class GradientCheck:
    """The float64 output and gradients of the last batch item's last key head, over all rows.

    Query heads that share a key head take its rows in turn, so the check costs one head however many there are. It
    holds for a backward from `upstream`, which is zero on the rows that a head leaves to the others. `visible` gives
    the mask of some rows, from each one's query head and its number.
    """

    def __init__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        upstream: torch.Tensor,
        visible: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> None:
        group = q.shape[1] // k.shape[1]
        heads, rows = (torch.arange(size, device=q.device) for size in q.shape[1:3])
        self.upstream = upstream if group == 1 else upstream * (heads[:, None] % group == rows % group)[..., None]
        heads = q.shape[1] - group + rows % group
        self._of_queries = (-1, heads, rows)
        q, k, v = (x.detach().double().requires_grad_() for x in (q[self._of_queries], k[-1, -1], v[-1, -1]))
        outs = []
        for chunk in rows.split(max(1, CHUNK_SCORES // len(k))):
            mask = visible(heads[chunk], chunk)
            out = reference_attention(q[None, None, chunk], k[None, None], v[None, None], mask)[0, 0]
            out.backward(upstream[-1, heads[chunk], chunk].double())
            outs.append(out.detach())
        self._out, self._gradients = torch.cat(outs), (q.grad, k.grad, v.grad)

    def error(self, out: torch.Tensor) -> float:
        return _error(out, out[self._of_queries][None, None], self._out[None, None])

    def gradient_errors(self, gradients: Sequence[torch.Tensor]) -> list[float]:
        """Of dQ, dK and dV."""
        return [
            _error(gradient, gradient[index][None, None], reference[None, None])  # type: ignore[index]
            for gradient, index, reference in zip(
                gradients, (self._of_queries, (-1, -1), (-1, -1)), self._gradients, strict=True
            )
        ]


def _error(whole: torch.Tensor, sample: torch.Tensor, reference: torch.Tensor) -> float:
    return head_errors(sample, reference).max().item() if whole.isfinite().all() else float("nan")
