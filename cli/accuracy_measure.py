"""Every contender's error on one input, head by head."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..ops.captures import Capture, load_capture
from ..ops.hard_inputs import hard_inputs, underflow_errors
from ..ops.precision import ERROR_BOUNDS
from ..ops.reference import head_errors, reference_attention
from ..ops.report import Shape
from ..ops.trial import describe_route
from .contenders import Contender, Declined


@dataclass
class Errors:
    heads: list[float] = field(default_factory=list)
    heads_over_bound: int = 0
    route: str = ""
    quantised_heads: int = 0
    guarded_heads: int = 0
    fell_back: bool = False
    declined: str = ""


@dataclass
class InputResult:
    name: str
    shape: Shape
    dtype: str
    # Heads that attend to a NaN or Inf have no right answer, and are in no contender's list.
    heads_without_answer: int
    contenders: dict[str, Errors]


def built_in_call(kind: str, tokens: int | None, dtype: torch.dtype | None, device: torch.device, seed: int) -> Capture:
    shape = (1, 8, tokens or 4096, 128) if device.type == "cuda" else (1, 1, tokens or 128, 64)
    q, k, v = (x.to(device) for x in hard_inputs({kind: 1}, shape, shape, dtype or torch.bfloat16, seed))
    return Capture(q, k, v)


def captured_call(path: Path, layout: str | None, dtype: torch.dtype | None, device: torch.device) -> Capture:
    """The capture in 16 bits. The reference starts from the same rounded numbers, so rounding is nobody's error."""
    try:
        capture = load_capture(path, layout=layout)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if dtype is None:
        dtype = torch.float16 if all(x.dtype == torch.float16 for x in capture[:3]) else torch.bfloat16
    q, k, v = (x.to(device, dtype) for x in capture[:3])
    for name, rounded, saved in zip("qkv", (q, k, v), capture[:3], strict=True):
        if saved.dtype != dtype and rounded.isinf().sum().item() > saved.double().isinf().sum().item():
            raise argparse.ArgumentTypeError(f"{path}: {name} holds numbers too large for {_name(dtype)}")
    mask = capture.attn_mask
    if mask is not None:
        mask = mask.to(device, mask.dtype if mask.dtype in (torch.bool, dtype) else torch.float32)
    return capture._replace(q=q, k=k, v=v, attn_mask=mask)


def measure_input(name: str, call: Capture, contenders: Sequence[Contender]) -> InputResult:
    q, k, v, mask, scale, is_causal = call
    outputs, results = {}, {}
    for contender in contenders:
        try:
            (outputs[contender.name],), ran = contender.attempt(call)
        except Declined as reason:
            results[contender.name] = Errors(declined=str(reason))
        else:
            results[contender.name] = Errors(
                [], 0, describe_route(ran), ran.quantised_heads, ran.guarded_heads, bool(ran.fallbacks)
            )
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    without_answer = 0
    # Head by head, because a video model's whole answer takes gigabytes in float64.
    for head in range(q.shape[1]):
        own, shared = slice(head, head + 1), [head * k.shape[1] // q.shape[1]]
        head_mask = mask if mask is None or mask.shape[1] == 1 else mask[:, own]
        reference = reference_attention(
            q[:, own], k[:, shared], v[:, shared], head_mask, is_causal=is_causal, scale=scale
        )
        has_answer = reference.isfinite().flatten(1).all(1)
        without_answer += int((~has_answer).sum())
        unavoidable = underflow_errors(reference, q.dtype)[has_answer, 0]
        for contender_name, out in outputs.items():
            errors = head_errors(out[:, own], reference)[has_answer, 0]
            results[contender_name].heads += errors.tolist()
            if contender_name in ERROR_BOUNDS:
                within = errors <= ERROR_BOUNDS[contender_name] + unavoidable
                results[contender_name].heads_over_bound += int((~within).sum())
    shape = Shape(q.shape[0], q.shape[1], q.shape[2], k.shape[2], q.shape[3])
    return InputResult(name, shape, _name(q.dtype), without_answer, results)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
