"""Compute the gradients of a problem, on our kernels or on torch."""

from typing import Any

import torch

from ..kernels.arguments import Gradients, Strides
from ..kernels.settings import Gpu
from .fallback import attend_with_torch
from .problem import Problem
from .report import record_call
from .routing import Route, is_broadcast, rows_are_aligned, strides_of
from .selection import list_choosers

InputGradients = list[torch.Tensor]  # of q, k and v, then of the bias if it is wanted


def strides(x: torch.Tensor | None) -> Strides:
    return Strides(0, 0, 0, 0) if x is None else strides_of(x.shape, x.stride())


def with_aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """Autograd may hand over any view, such as the expanded scalar that a sum leaves."""
    return x if rows_are_aligned(x, 8) and not is_broadcast(x) else x.clone(memory_format=torch.contiguous_format)


def new_gradient(x: torch.Tensor, shares: int = 1) -> torch.Tensor:
    """Room for `x`'s gradient, in its order of heads and tokens; or in float32 for each of several shares."""
    batch, heads, tokens, size = x.shape
    inner = (size, heads * size) if x.stride(2) > x.stride(1) else (tokens * size, size)
    dtype = x.dtype if shares == 1 else torch.float32
    return x.new_empty_strided((shares * batch, heads, tokens, size), (heads * tokens * size, *inner, 1), dtype=dtype)


def sum_shares(parts: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return parts if len(parts) == len(x) else new_gradient(x).copy_(parts.unflatten(0, (-1, len(x))).sum(0))


class BackwardCall:
    """The backward kernels, ready for any tensors that have a problem's shapes, strides and alignment."""

    def __init__(self, problem: Problem, route: Route, gpu: Gpu) -> None:
        from ..kernels.pipeline import Pipeline

        self.config, self.sizes = route
        self.pipeline = Pipeline(*route, gpu, problem.q.device)
        self.entry = route.name, route.shape

    def __call__(
        self, problem: Problem, out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor | None
    ) -> InputGradients:
        record_call(self.entry)
        return self.compute(problem, out, lse, d_out, d_lse)

    def compute(
        self, problem: Problem, out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor | None
    ) -> InputGradients:
        q, k, v, mask, q_lens, kv_lens, options = problem
        config, sizes = self.config, self.sizes
        out, d_out = with_aligned_rows(out), with_aligned_rows(d_out)
        dq, dk, dv = new_gradient(q), new_gradient(k, sizes.shares), new_gradient(v, sizes.shares)
        if options.packed:  # tokens outside every sequence are nobody's to write
            torch._foreach_zero_([dq, dk, dv])
        d_bias = None
        if mask is not None and config.bias_gradient == "rows":
            d_bias = mask.new_empty(mask.shape)
        elif config.bias_gradient:
            d_bias = q.new_empty(*q.shape[:2], 1, sizes.keys, dtype=torch.float32)
        choosers = list_choosers(mask, sizes.keys, options.block_keys) if config.selected else (None, None)
        grads = Gradients(
            d_out,
            None if d_lse is None else d_lse.contiguous(),
            dq,
            dk,
            dv,
            d_bias,
            *choosers,
            *map(strides, (out, d_out, dq, dk, dv, d_bias)),
        )
        self.pipeline((q, k, v, out, lse.contiguous(), mask, q_lens, kv_lens, None), 0, grads)
        gradients = [dq, sum_shares(dk, k), sum_shares(dv, v)]
        if mask is not None and d_bias is not None:
            gradients.append(d_bias.sum_to_size(mask.shape).to(mask.dtype))
        return gradients


def gradients_with_torch(
    problem: Problem, d_out: torch.Tensor, d_lse: torch.Tensor | None, with_bias: bool
) -> InputGradients:
    """Differentiate the fallback, and lay the results out as the kernels would."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = problem.mask) -> tuple[Any, ...]:
        return attend_with_torch(Problem(q, k, v, mask, *problem[4:]))[: 1 + (d_lse is not None)]

    _, pull_back, *_ = torch.func.vjp(attend, *problem[: 3 + with_bias])
    gradients = pull_back((d_out,) if d_lse is None else (d_out, d_lse))
    laid_out = [new_gradient(x).copy_(gradient) for x, gradient in zip(problem[:3], gradients, strict=False)]
    return laid_out + [d_bias.contiguous() for d_bias in gradients[3:]]
