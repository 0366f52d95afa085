"""What ran, and why: calls by route and shape, guard hits, and each fallback's reason."""

import logging
import operator
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

logger = logging.getLogger("clearattn")

# Counted like any fallback, but it is a choice, so it is not logged as a warning.
TORCH_IS_FASTER = "torch's own kernel is the faster at this shape"
TALLY_FIELDS = 5


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.heads} heads, {self.queries} x {self.keys} tokens, size {self.head_size}"


@dataclass
class Report:
    """A snapshot of the counts. `calls` holds only what our kernels served; `fallbacks` what torch or the host did."""

    calls: Counter[tuple[str, Shape]] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    quantised_heads: int = 0
    guarded_heads: int = 0
    first_nan_layer: str | None = None
    # Of the scores in sparse calls, how many there were and how many were computed exactly.
    sparse_blocks: int = 0
    computed_blocks: int = 0

    def merged(self, other: "Report", sign: Callable[[Any, Any], Any] = operator.add) -> "Report":
        """The sum of two reports, or with `operator.sub` what this one counted since `other`."""
        counts = {name: sign(count, vars(other)[name]) for name, count in vars(self).items() if "nan" not in name}
        return Report(**counts, first_nan_layer=self.first_nan_layer or other.first_nan_layer)

    @property
    def density(self) -> float | None:
        """The share that sparse calls computed exactly, conditioning included; None if there was no such call."""
        return self.computed_blocks / self.sparse_blocks if self.sparse_blocks else None

    @property
    def routes(self) -> Counter[str]:
        """Calls by route, all shapes together."""
        totals: Counter[str] = Counter()
        for (route, _), count in self.calls.items():
            totals[route] += count
        return totals

    def __str__(self) -> str:
        if not self.calls and not self.fallbacks:
            return "No attention call reached ClearAttention."
        lines = [f"ClearAttention's kernels served {self.calls.total()} calls."]
        lines += [f"  {count:6d}  {route}: {shape}" for (route, shape), count in self.calls.most_common()]
        if self.quantised_heads:
            lines.append(f"The guard redid {self.guarded_heads} of {self.quantised_heads} 8-bit heads in 16 bits.")
        if self.density is not None:
            lines.append(f"Sparse calls reached a density of {self.density:.1%}.")
        if self.fallbacks:
            lines.append(f"Stock attention served {self.fallbacks.total()} calls.")
            lines += [f"  {count:6d}  {reason}" for reason, count in self.fallbacks.most_common()]
        if self.first_nan_layer is not None:
            lines.append(f"A NaN or Inf first arrived in the inputs of: {self.first_nan_layer}")
        return "\n".join(lines)


_lock = threading.Lock()
_calls: Counter[tuple[str, Shape]] = Counter()
_fallbacks: Counter[str] = Counter()
_logged_reasons: set[str] = set()
_layer_numbers: dict[str, int] = {}
_device_tallies: dict[torch.device, torch.Tensor] = {}


def record_call(route_and_shape: tuple[str, Shape]) -> None:
    with _lock:
        _calls[route_and_shape] += 1


def warn_once(message: str) -> None:
    with _lock:
        is_new = message not in _logged_reasons
        _logged_reasons.add(message)
    if is_new:
        logger.warning("%s", message)


def record_fallback(reason: str) -> None:
    """Count a call that stock attention serves, and log its reason the first time."""
    with _lock:
        _fallbacks[reason] += 1
    if reason != TORCH_IS_FASTER:
        warn_once(f"ClearAttention is using stock attention: {reason}")


def note_fallback(reason: str) -> None:
    """`record_fallback` for code that torch.compile may trace, where it counts while tracing, not per call."""
    record_fallback(reason)


def note_dense(reason: str) -> None:
    warn_once(f"ClearAttention is computing dense attention where sparse was asked for: {reason}")


# What `torch.compiler.assume_constant_result` does, without importing the compiler and Triton with it.
note_fallback._dynamo_marked_constant = note_dense._dynamo_marked_constant = True  # type: ignore[attr-defined]


def layer_number(label: str) -> int:
    """The positive number by which kernels name the layer `label`."""
    if label not in _layer_numbers:
        with _lock:
            _layer_numbers.setdefault(label, len(_layer_numbers) + 1)
    return _layer_numbers[label]


def device_tally(device: torch.device) -> torch.Tensor:
    """What kernels count without telling the host, in the order in which `report` reads it."""
    if device not in _device_tallies:
        with _lock, torch.inference_mode(False):
            _device_tallies.setdefault(device, torch.zeros(TALLY_FIELDS, dtype=torch.int64, device=device))
    return _device_tallies[device]


def report(reset: bool = False) -> Report:
    """What ran since the last reset. Reading the guard's counts waits for the GPU."""
    with _lock:
        snapshot = Report(_calls.copy(), _fallbacks.copy())
        labels = list(_layer_numbers)
        for tally in _device_tallies.values():
            quantised, guarded, nan_layer, sparse, computed = tally.tolist()
            snapshot.quantised_heads += quantised
            snapshot.guarded_heads += guarded
            snapshot.sparse_blocks += sparse
            snapshot.computed_blocks += computed
            if nan_layer and snapshot.first_nan_layer is None:
                snapshot.first_nan_layer = labels[nan_layer - 1] or "an unlabelled call"
            if reset:
                tally.zero_()
        if reset:
            _calls.clear()
            _fallbacks.clear()
    return snapshot
