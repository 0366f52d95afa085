"""What each sampler's run did, kept so that a report can find the runs behind its own input."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..ops.report import Report, logger, report
from .comfyui_measure import Measurement
from .comfyui_override import Observer

MAX_RUNS = 256
NO_RUN = (
    "WARNING: no attention call reached ClearAttention. No sampler before this node used a model with ClearAttention. "
    "Connect the ClearAttention node's output to the sampler, and see that the node is not bypassed."
)
NO_CALL = (
    "WARNING: no attention call reached ClearAttention. Either a later node replaced the model's attention "
    "(put ClearAttention last), or this model does not use ComfyUI's attention hook."
)


@dataclass(eq=False)
class Run:
    """All the sampling that one node did for one prompt. A tiled upscaler samples many times."""

    prompt_id: str
    counts: Report = field(default_factory=Report)
    measurement: Measurement | None = None
    if_all_dense: str = ""  # what to say if no call was sparse

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        _hand_out_counts()
        yield
        _hand_out_counts(but=self)

    @property
    def was_reached(self) -> bool:
        return bool(self.counts.calls or self.counts.fallbacks)

    def __str__(self) -> str:
        if not self.was_reached:
            return NO_CALL
        parts = self.counts, self.if_all_dense if self.counts.density is None else "", self.measurement
        return "\n".join(str(part) for part in parts if part)


# Keyed, like ComfyUI's cache, by all that feeds the sampler. A cached sampler's run is still found, and one from
# before the user bypassed our node is not.
_runs: dict[str, Run] = {}
# The counts are the whole process's. Runs that overlap, on several threads, each get all that was counted meanwhile.
_open_runs: list[Run] = []
_lock = threading.RLock()


def _hand_out_counts(but: Run | None = None) -> None:
    with _lock:
        counts = report(reset=True)
        for run in set(_open_runs) - {but}:
            run.counts = run.counts.merged(counts)


@contextmanager
def recording(measure: bool, if_all_dense: str = "") -> Iterator[Observer | None]:
    """Credits the attention calls made inside to the node being executed. Yields what measures them, if asked to."""
    context = get_executing_context()
    in_workflow = context is not None and get_progress_state().dynprompt.has_node(context.node_id)
    with _lock:
        run = _run_of(context.prompt_id, context.node_id) if in_workflow else Run("")
        if measure and run.measurement is None:
            run.measurement = Measurement(run.uncounted)
        run.if_all_dense = if_all_dense
        _hand_out_counts()
        _open_runs.append(run)
    try:
        yield run.measurement.observe if measure and run.measurement is not None else None
    except BaseException:
        # The counts go unread: after a CUDA error that would raise anew, and hide where the first one came from.
        with _lock:
            _open_runs.remove(run)
        raise
    else:
        with _lock:
            _open_runs.remove(run)
            run.counts = run.counts.merged(report())
    finally:
        if run.measurement is not None:
            run.measurement.save_worst_call()
    if not run.was_reached:
        logger.warning(NO_CALL.removeprefix("WARNING: "))


def runs_before(node_id: str) -> dict[str, Run]:
    """The runs of the samplers that feed a node of the current prompt, by a title that names the sampler."""
    progress = get_progress_state()
    runs = {}
    for sampler_id, signature in _signatures(node_id).items():
        if (run := _runs.get(signature)) is not None:
            node = progress.dynprompt.get_node(sampler_id)
            title = f"{node.get('_meta', {}).get('title', node['class_type'])} #{sampler_id}"
            runs[title if run.prompt_id == progress.prompt_id else f"{title} (from an earlier run)"] = run
    return runs


def describe_runs(runs: dict[str, Run]) -> str:
    return "\n\n".join(f"{title}\n{run}" for title, run in runs.items()) or NO_RUN


def _run_of(prompt_id: str, node_id: str) -> Run:
    signature = _signatures(node_id)[node_id]
    run = _runs.pop(signature, None)
    _runs[signature] = run if run is not None and run.prompt_id == prompt_id else Run(prompt_id)
    if len(_runs) > MAX_RUNS:
        del _runs[next(iter(_runs))]
    return _runs[signature]


def _signatures(node_id: str) -> dict[str, str]:
    """For a node and each that feeds it, earliest first, a hash of its type, settings and sources."""
    prompt = get_progress_state().dynprompt
    sources: dict[str, list[str]] = {}
    pending = [node_id]
    while pending:
        if (current := pending.pop()) not in sources and prompt.has_node(current):
            sources[current] = [value[0] for value in prompt.get_node(current)["inputs"].values() if is_link(value)]
            pending += sources[current]
    signatures: dict[str, str] = {}
    for current in filter(prompt.has_node, TopologicalSorter(sources).static_order()):
        node = prompt.get_node(current)
        inputs = [
            (name, (signatures.get(value[0]), value[1]) if is_link(value) else value)
            for name, value in sorted(node["inputs"].items())
        ]
        signatures[current] = hashlib.sha256(repr((node["class_type"], inputs)).encode()).hexdigest()
    return signatures
