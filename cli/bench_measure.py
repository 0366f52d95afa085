"""Measure every contender on one case, under the same conditions."""

import itertools
import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..ops.captures import Capture
from ..ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS, PRECISIONS
from ..ops.timing import Timer
from ..ops.trial import SpotCheck, describe_route
from .bench_cases import Case
from .contenders import Contender, Declined, make_contender
from .gradient_check import GradientCheck

# A contender sits out the later rounds once it has used this much device time for each round asked for.
ROUND_BUDGET_MS = 70
MAX_INPUT_SETS = 64
# A peer with a larger error on Gaussian input has not computed attention, so its time is no yardstick.
PEER_ERROR_LIMIT = 0.15
# Gaussian input has no blocks that matter most, so a sparse answer can only be closer than zeros are.
SPARSE_ERROR_LIMIT = 0.95


@dataclass
class Measurement:
    ms: float | None = None
    host_us: float | None = None
    peak_memory_in_q: float | None = None
    error: float | None = None
    # Of dQ, dK and dV.
    gradient_errors: Sequence[float] = ()
    density: float | None = None
    samples_ms: Sequence[float] = ()
    route: str = ""
    guarded_heads: int = 0
    fell_back: bool = False
    # Why there is no time, or why it does not count.
    problem: str = ""


def measure_case(
    case: Case, names: Sequence[str], device: torch.device, rounds: int, seed: int
) -> dict[str, Measurement]:
    """Measures those of the named contenders that have a function for the case's pattern."""
    with torch.inference_mode(not case.with_backward):
        calls, generator = input_sets(case, device, seed), torch.Generator(device).manual_seed(seed + 1)
        q, k, v, mask, *_ = calls[0]
        drawn = case.pattern.draw(q, k, generator)
        contenders = [
            make_contender(name, case.pattern, drawn) for name in names if name in (*PRECISIONS, *case.pattern.peers)
        ]

        def visible(heads: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
            return case.pattern.visible(drawn, heads, rows, case.keys) if mask is None else mask[-1, 0]

        upstream = torch.empty_like(q).normal_(generator=generator) if case.with_backward else None
        check = SpotCheck(q, k, v, mask) if upstream is None else GradientCheck(q, k, v, upstream, visible)
        measurements = {contender.name: _first_call(contender, calls[0], check) for contender in contenders}
        timers = [
            (contender, _start_timer(contender, calls, upstream, measurements[contender.name]))
            for contender in contenders
            if measurements[contender.name].error is not None
        ]
        take_turns(timers, rounds)

    for contender, timer in timers:
        result = measurements[contender.name]
        result.ms, result.host_us = timer.device_ms, timer.host_ms * 1e3
        result.samples_ms = [device_ms for device_ms, _ in timer.samples]
    return measurements


def take_turns(timers: list[tuple[Contender, Timer]], rounds: int) -> None:
    """Taking turns, each round led by another contender, shares out the clock drops that a hot GPU makes."""
    for round_number in range(rounds):
        for contender, timer in timers:
            if len(timer.samples) <= round_number and timer.spent_ms < rounds * ROUND_BUDGET_MS:
                with contender.context():
                    timer.sample()
        timers = timers[1:] + timers[:1]


def input_sets(case: Case, device: torch.device, seed: int) -> list[Capture]:
    """Gaussian bfloat16 views of NHD memory: enough sets that none is still in the L2 cache when its turn comes."""
    generator = torch.Generator(device).manual_seed(seed)

    def gaussian(tokens: int, heads: int) -> torch.Tensor:
        x = torch.randn(
            case.batch, tokens, heads, case.head_size, generator=generator, device=device, dtype=torch.bfloat16
        )
        return x.transpose(1, 2).requires_grad_(case.with_backward)

    mask = None
    if case.visible_keys is not None:
        mask = (torch.arange(case.keys, device=device) < case.visible_keys).repeat(case.batch, 1, 1, 1)
    of_queries, of_keys = (case.queries, case.heads), (case.keys, case.key_heads or case.heads)
    rows_read = math.prod(of_queries) + 2 * (case.visible_keys or case.keys) * of_keys[1]
    bytes_read = 2 * case.batch * case.head_size * rows_read
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    count = min(MAX_INPUT_SETS, max(1, math.ceil(3 * cache / bytes_read)))
    return [Capture(gaussian(*of_queries), gaussian(*of_keys), gaussian(*of_keys), mask) for _ in range(count)]


def _first_call(contender: Contender, call: Capture, check: SpotCheck | GradientCheck) -> Measurement:
    """Compiles whatever the contender needs, and finds its route and error."""
    try:
        (out, *gradients), ran = contender.attempt(call, check.upstream if isinstance(check, GradientCheck) else None)
    except Declined as reason:
        return Measurement(problem=f"cannot run: {reason}")
    except torch.OutOfMemoryError:
        return Measurement(problem="cannot run: out of memory")
    except Exception as error:
        traceback.print_exc()
        return Measurement(problem=f"FAILED: {type(error).__name__}")
    measured, density = check.error(out), contender.density(ran)
    gradient_errors = check.gradient_errors(gradients) if isinstance(check, GradientCheck) else []
    problem = ""
    for what, errors, bounds in (
        ("gradient error", gradient_errors, GRADIENT_BOUNDS),
        ("error", [measured], ERROR_BOUNDS),
    ):
        limit = SPARSE_ERROR_LIMIT if density else bounds.get(contender.name, PEER_ERROR_LIMIT)
        if not all(error <= limit for error in errors):
            problem = f"{'FAILED' if contender.is_ours else 'wrong'}: {what} over {limit}"
    return Measurement(
        error=measured,
        gradient_errors=gradient_errors,
        density=density,
        route=describe_route(ran),
        guarded_heads=ran.guarded_heads,
        fell_back=bool(ran.fallbacks),
        problem=problem,
    )


def _start_timer(
    contender: Contender, calls: Sequence[Capture], upstream: torch.Tensor | None, result: Measurement
) -> Timer:
    """The timer's own first call also gives the peak memory, now that nothing is compiled or cached any more."""
    q, run, turns = calls[0].q, contender.run, itertools.cycle(calls)
    if q.is_cuda:
        torch.cuda.reset_peak_memory_stats(q.device)
        held = torch.cuda.memory_allocated(q.device)
    with contender.context():
        timer = Timer(lambda: run(next(turns), upstream), q.device)
    if q.is_cuda:
        result.peak_memory_in_q = (torch.cuda.max_memory_allocated(q.device) - held) / q.nbytes
    return timer
