"""What `accuracy --sparse` measures: the error against dense attention and the time, by setting and density."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..ops.captures import Capture
from ..ops.precision import PRECISIONS
from ..ops.timing import Timer
from .accuracy_measure import measure_input
from .bench_measure import take_turns
from .contenders import Contender, Declined, make_contender
from .options import OUR_DENSE
from .patterns import TopBlocks

ROUNDS = 3
OUR_SETTINGS = {"regrouped": TopBlocks(1, True), "in order": TopBlocks(1, False)}
KITCHEN_SETTINGS = {
    "regrouped": TopBlocks(1, True),
    "top-k": TopBlocks(1, False),
    "top-k + 256 keys": TopBlocks(1, False, extra_keys=256),
    "threshold": TopBlocks(1, False, by_threshold=True),
    "threshold + 256 keys": TopBlocks(1, False, extra_keys=256, by_threshold=True),
}


@dataclass
class Trial:
    """One contender in one setting, at one density, on one capture."""

    capture: str
    contender: str
    setting: str
    asked_density: float
    density: float | None = None
    ms: float | None = None
    head_errors: list[float] = field(default_factory=list)
    # Why the trial does not count.
    problem: str = ""


def measure_trials(capture: str, call: Capture, names: Sequence[str], densities: Sequence[float]) -> list[Trial]:
    """Ours go first, so that a peer can be set to the density that they reached."""
    entries = [_first_call(Trial(capture, OUR_DENSE, "", 1, 1), make_contender(OUR_DENSE), call)]
    for asked in densities:
        reached = None
        for name in sorted(names, key=lambda name: name not in PRECISIONS):
            for setting, pattern in (OUR_SETTINGS if name in PRECISIONS else KITCHEN_SETTINGS).items():
                pattern = replace(pattern, density=asked if name in PRECISIONS else reached or asked)
                trial, contender = _first_call(
                    Trial(capture, name, setting, asked), make_contender(name, pattern), call
                )
                entries.append((trial, contender))
                if contender.is_ours:
                    reached = reached or trial.density

    # Under names of their own, which no error bound applies to.
    running = [(trial, replace(one, name=str(n))) for n, (trial, one) in enumerate(entries) if not trial.problem]
    errors = measure_input(capture, call, [contender for _, contender in running]).contenders
    timers = [(contender, Timer(partial(contender.run, call), call.q.device)) for _, contender in running]
    take_turns(timers, ROUNDS)
    for (trial, contender), (_, timer) in zip(running, timers, strict=True):
        trial.head_errors, trial.ms = errors[contender.name].heads, timer.device_ms
    return [trial for trial, _ in entries]


def _first_call(trial: Trial, contender: Contender, call: Capture) -> tuple[Trial, Contender]:
    try:
        _, ran = contender.attempt(call)
    except Declined as reason:
        trial.problem = str(reason)
    else:
        trial.density = trial.density or contender.density(ran)
        if trial.density is None:
            trial.problem = "the call was not sparse"
    return trial, contender
