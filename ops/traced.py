"""The custom op that stands for a call under `torch.compile`."""

import re

import torch

from .dispatch import NO_BACKWARD, Result, cached_call, needs_gradient, run_call
from .fallback import attend_with_torch
from .problem import Options, Problem, output_geometry
from .report import note_fallback


# Named after the package as it was imported: ComfyUI's copy and an installed one may live in the same process.
@torch.library.custom_op("clearattn::" + re.sub(r"\W|^(?=\d)", "_", __name__, flags=re.ASCII), mutates_args=())
def attention_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    q_lens: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
    scale: float,
    left: int | None,
    right: int | None,
    precision: str,
    with_lse: bool,
    packed: bool,
    token_major: bool,
    label: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    problem = Problem(
        q, k, v, mask, q_lens, kv_lens, Options(scale, left, right, precision, with_lse, packed, token_major)
    )
    call = cached_call(problem)
    out, lse = run_call(call, problem, label)
    if isinstance(call, str):  # the compiled graph relies on the strides promised below
        out = q.new_empty_strided(*output_geometry(problem)).copy_(out)
    return out, lse.contiguous() if with_lse and lse is not None else q.new_empty(0, dtype=torch.float32)


@attention_op.register_fake
def describe_outputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: object
) -> tuple[torch.Tensor, torch.Tensor]:
    problem = Problem(q, k, v, None, None, None, Options(*rest[3:-1]))  # type: ignore[arg-type]
    lse = q.new_empty(q.shape[:3] if problem.options.with_lse else 0, dtype=torch.float32)
    return q.new_empty_strided(*output_geometry(problem)), lse


def trace_call(problem: Problem, label: str) -> Result:
    if needs_gradient(*problem[:4]):
        note_fallback(NO_BACKWARD)
        return attend_with_torch(problem)
    return attention_op(*problem[:6], *problem.options, label)
