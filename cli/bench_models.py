"""Time whole denoising steps through diffusers, on stock attention and on each of our precisions."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..ops.report import report
from ..ops.timing import time_call
from ..patches.diffusers import apply, remove
from .model_steps import ModelStep, flux_step, wan_step
from .output import table

STOCK = "stock"
ROUNDS = 3


@dataclass
class StepTime:
    model: str
    tokens: int
    precision: str
    milliseconds: float
    speedup: float
    error: float  # Relative L2 difference of the model's output from stock attention's.
    routes: dict[str, int]  # One step's attention calls, by our route or by the reason that torch served them.


def _select(step: ModelStep, precision: str) -> None:
    if precision == STOCK:
        remove(step.model)
    else:
        apply(step.model, precision=precision)


def time_step(step: ModelStep, precisions: Sequence[str], device: torch.device) -> list[StepTime]:
    """Stock attention's record first. Contenders take turns, so that a GPU slowed by heat slows all alike."""
    names = [STOCK, *precisions]
    outputs, routes = {}, {}
    for name in names:
        _select(step, name)
        report(reset=True)
        outputs[name] = step().float()
        ran = report()
        routes[name] = dict(ran.routes) | {f"torch: {reason}": count for reason, count in ran.fallbacks.items()}

    samples: dict[str, list[float]] = {name: [] for name in names}
    for name in names * ROUNDS:
        _select(step, name)
        samples[name].append(time_call(step, device))
    times = {name: statistics.median(values) for name, values in samples.items()}
    errors = {name: ((out - outputs[STOCK]).norm() / outputs[STOCK].norm()).item() for name, out in outputs.items()}
    return [
        StepTime(step.name, step.tokens, name, times[name], times[STOCK] / times[name], errors[name], routes[name])
        for name in names
    ]


def time_model_steps(precisions: Sequence[str]) -> list[StepTime]:
    """A Flux and a Wan step, with all their layers, on the current GPU."""
    if not torch.cuda.is_available():
        raise RuntimeError("timing whole models needs a GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    return [record for build in (flux_step, wan_step) for record in time_step(build(device), precisions, device)]


def format_step_times(results: Sequence[StepTime]) -> str:
    header = ["Model", "Tokens", "Attention", "Step, ms", "Speed-up", "Difference from stock", "Calls"]
    rows = [
        [
            *(result.model, str(result.tokens), result.precision),
            *(f"{result.milliseconds:.1f}", f"{result.speedup:.2f}x", f"{result.error:.4f}"),
            "; ".join(f"{count} {route}" for route, count in result.routes.items()),
        ]
        for result in results
    ]
    return table(header, rows)
