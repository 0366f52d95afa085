"""The custom ops that stand for a call and its backward pass, under `torch.compile` and wherever gradients flow."""

import re
from typing import Any

import torch

from .backward import gradients_with_torch, new_gradient
from .dispatch import Result, cached_backward, cached_call, run_call
from .problem import Options, Problem, output_geometry
from .report import record_fallback

# After the package as it was imported: ComfyUI's copy and an installed one may live in the same process.
OP_NAME = "clearattn::" + re.sub(r"\W|^(?=\d)", "_", __name__, flags=re.ASCII)
# A `Problem`, member by member.
PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? q_lens, Tensor? kv_lens, float scale, SymInt? left, "
    "SymInt? right, str precision, bool with_lse, bool packed, bool token_major, SymInt block_rows, SymInt block_keys, "
    "bool trains"
)


def as_problem(members: tuple[Any, ...]) -> Problem:
    return Problem._make((*members[:6], Options(*members[6:])))


def new_lse(problem: Problem) -> torch.Tensor:
    """NaN tells a backward pass that the forward pass left none."""
    shape = problem.q.shape[:3] if problem.options.keeps_lse else (0,)
    return problem.q.new_full(shape, torch.nan, dtype=torch.float32)


@torch.library.custom_op(OP_NAME, mutates_args=(), schema=f"(str label, {PROBLEM}) -> (Tensor, Tensor)")
def attention_op(label: str, *members: Any) -> tuple[torch.Tensor, torch.Tensor]:
    problem = as_problem(members)
    call = cached_call(problem)
    out, lse = run_call(call, problem, label)
    if isinstance(call, str):  # the compiled graph relies on the strides promised below
        out = out.new_empty_strided(*output_geometry(problem)).copy_(out)
    if lse is None or not problem.options.keeps_lse:
        return out, new_lse(problem)
    return out, lse.contiguous()


@attention_op.register_fake
def describe_outputs(label: str, *members: Any) -> tuple[torch.Tensor, torch.Tensor]:
    problem = as_problem(members)
    return problem.q.new_empty_strided(*output_geometry(problem)), new_lse(problem)


@torch.library.custom_op(
    OP_NAME + "_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool with_bias, {PROBLEM}) -> Tensor[]",
)
def backward_op(
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    with_bias: bool,
    *members: Any,
) -> list[torch.Tensor]:
    problem = as_problem(members)
    if torch.are_deterministic_algorithms_enabled():  # one sweep adds to dQ in any order
        problem = problem._replace(options=problem.options._replace(trains=False))
    call = cached_backward(problem, with_bias)
    if isinstance(call, str):
        record_fallback(call)
        return gradients_with_torch(problem, d_out, d_lse, with_bias)
    return call(problem, out, lse, d_out, d_lse)


@backward_op.register_fake
def describe_gradients(
    out: Any, lse: Any, d_out: Any, d_lse: Any, with_bias: bool, *members: Any
) -> list[torch.Tensor]:
    return [*map(new_gradient, members[:3]), *([members[3].new_empty(members[3].shape)] if with_bias else [])]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.options = Options(*inputs[7:])
    ctx.save_for_backward(*output, *inputs[1:7])


def differentiate(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    mask, with_lse = tensors[3], ctx.options.with_lse
    # A bias that is the same for all of a row's keys moves only its log-sum-exp.
    varies = ctx.needs_input_grad[4] and mask.shape[3] > 1
    gradients = backward_op(out, lse, d_out, d_lse if with_lse else None, varies, *tensors, *ctx.options)
    if ctx.needs_input_grad[4] and not varies:
        d_rows = d_lse.masked_fill(lse == -torch.inf, 0)[..., None] if with_lse else torch.zeros_like(mask)
        gradients = [*gradients, d_rows.sum_to_size(mask.shape).to(mask.dtype)]
    return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


attention_op.register_autograd(differentiate, setup_context=save_inputs)


def trace_call(problem: Problem, label: str) -> Result:
    return attention_op(label, *problem[:6], *problem.options)
