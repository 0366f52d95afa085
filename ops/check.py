"""Test this machine: say what will run here and whether its numbers are right, or how to fix the set-up."""

import platform
import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from . import support
from .attention import attention
from .precision import ERROR_BOUNDS
from .timing import time_call
from .trial import SpotCheck, describe_route, observe

# No optional trial starts after this many seconds, which keeps the check short where compiling is slow.
DEADLINE_S = 40


class Trial(NamedTuple):
    name: str
    precision: str
    shape: tuple[int, int, int, int]
    padding: int = 0
    logit_gain: float = 1.0
    optional: bool = False  # it needs kernels that describing the device has not compiled already


IMAGE = (1, 24, 4105, 128)
GPU_TRIALS = (
    Trial("image model", "auto", IMAGE),
    Trial("logits too sharp for 8 bits", "auto", IMAGE, logit_gain=30),
    Trial("image model", "fast", IMAGE),
    Trial("image model", "exact", IMAGE),
    Trial("12-token prompts", "auto", (512, 20, 12, 128), optional=True),
    Trial("masked padding", "auto", IMAGE, padding=435, optional=True),
)
INTERPRETER_TRIALS = (
    Trial("ragged length", "exact", (1, 1, 137, 64)),
    Trial("masked padding", "int8", (1, 1, 137, 64), padding=40, optional=True),
)


@dataclass(frozen=True)
class CheckResult:
    ok: bool
    lines: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.lines)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def run_check(device: torch.device | str | None = None) -> CheckResult:
    """Run our kernels on `device` against float64. A broken set-up is described, never raised."""
    began = time.monotonic()
    device = default_device() if device is None else torch.device(device)
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, {platform.system()}"
    try:
        sample = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16, device=device)
    except (RuntimeError, AssertionError) as error:
        return CheckResult(False, (f"NOT READY: torch cannot use {device}: {_summary(error)}", versions))
    if (reason := support.unserved_reason(sample, sample)) is not None:
        return CheckResult(False, (f"NOT READY: stock attention will be used on {device}, because {reason}", versions))

    lines, ok = [support.describe_device(sample.device), versions], True
    for trial in GPU_TRIALS if device.type == "cuda" else INTERPRETER_TRIALS:
        if trial.optional and time.monotonic() - began > DEADLINE_S:
            verdict, details = "skipped", "out of time; run the check again, now that the others are compiled"
        else:
            try:
                passed, details = _run_trial(trial, sample.device)
            except Exception as error:
                passed, details = False, _summary(error)
            verdict = "ok" if passed else "FAILED"
            ok &= passed
        lines.append(f"  {verdict:7}  {trial.name}, {trial.precision}: {details}")
    headline = (
        f"READY: ClearAttention's kernels give the right numbers on {device}."
        if ok
        else f"NOT READY: a test failed on {device}. Use stock attention, and send this text in a bug report."
    )
    return CheckResult(ok, (headline, *lines))


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _run_trial(trial: Trial, device: torch.device) -> tuple[bool, str]:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = (torch.randn(trial.shape, generator=generator, device=device, dtype=torch.bfloat16) for _ in range(3))
    q *= trial.logit_gain
    mask = None
    if trial.padding:
        mask = torch.ones(len(k), 1, 1, k.shape[2], dtype=torch.bool, device=device)
        mask[..., -trial.padding :] = False
        k[:, :, -trial.padding :] = v[:, :, -trial.padding :] = 1000
    ours = partial(attention, q, k, v, mask, precision=trial.precision)
    out, ran = observe(ours)
    error, bound = SpotCheck(q, k, v, mask).error(out), ERROR_BOUNDS[trial.precision]
    details = f"error {error:.4f} (bound {bound})"
    if ran.guarded_heads:
        details += f", the guard redid {ran.guarded_heads} of {ran.quantised_heads} heads"
    elif device.type == "cuda":
        stock_ms = time_call(partial(F.scaled_dot_product_attention, q, k, v, mask), device)
        details += f", {stock_ms / time_call(ours, device):.2f}x torch's speed"
    return error <= bound and bool(ran.calls), f"{details}; ran {describe_route(ran)}"
