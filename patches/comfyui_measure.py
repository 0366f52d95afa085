"""Compares each attention call of a sampling run with stock attention, and keeps the worst."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import comfy.model_prefetch
import folder_paths
import torch
from comfy.ldm.modules.attention import attention_pytorch

from ..ops.captures import Capture, save_capture
from ..ops.reference import head_errors
from ..ops.report import Shape
from ..ops.timing import time_call
from .sparsity import SparsePlan, attend

# A video model's call is gigabytes. Past this size only the worst heads are saved, and always at least one.
MAX_CAPTURE_BYTES = 64 * 2**20
LAYERS_LISTED = 5


@dataclass
class Layer:
    """The calls of one shape in one block: self-attention and cross-attention are two layers."""

    name: str
    shape: Shape
    error: float = 0.0
    our_ms: float = 0.0
    stock_ms: float = 0.0
    # (ours, stock) for one call, by precision and plan: timing each call would multiply the sampling time.
    timings: dict[tuple[str, SparsePlan | None], tuple[float, float]] = field(default_factory=dict)


class Measurement:
    def __init__(self, uncounted: Callable[[], AbstractContextManager[None]]) -> None:
        self._uncounted = uncounted
        self._layers: dict[tuple[str, Shape], Layer] = {}
        self._worst_error = -1.0
        self._unsaved: Capture | None = None
        self.saved_path: Path | None = None

    @property
    def layers(self) -> list[Layer]:
        """In the order they first ran."""
        return list(self._layers.values())

    def observe(self, name: str, precision: str, sparse: SparsePlan | None, call: Capture, out: torch.Tensor) -> None:
        q, k, v, mask, scale, _ = call
        shape = Shape(*q.shape[:3], *k.shape[2:])
        layer = self._layers.setdefault((name, shape), Layer(name, shape))
        ours = partial(attend, sparse, q, k, v, mask, layout="HND", scale=scale, precision=precision)
        options = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        stock = partial(attention_pytorch, q, k, v, shape.heads, mask, None, True, True, **options)
        # Newer hosts record a forward pass's allocations and expect the same ones at every step.
        with torch.no_grad(), getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)():
            errors = _errors(out, stock())
            if (precision, sparse) not in layer.timings:
                with self._uncounted():
                    layer.timings[precision, sparse] = time_call(ours, q.device), time_call(stock, q.device)
            error = errors.max().item()
            if error > self._worst_error:
                self._worst_error, self._unsaved = error, _worst_part(call, errors)
        layer.error = max(layer.error, error)
        layer.our_ms += layer.timings[precision, sparse][0]
        layer.stock_ms += layer.timings[precision, sparse][1]

    def save_worst_call(self) -> None:
        if self._unsaved is None:
            return
        (q, k, v, mask, scale, _), self._unsaved = self._unsaved, None
        if self.saved_path is None:
            output = folder_paths.get_output_directory()
            folder, stem, counter, _, _ = folder_paths.get_save_image_path("clearattn/worst_call", output)
            self.saved_path = Path(folder, f"{stem}_{counter:05}_.safetensors")
        save_capture(self.saved_path, q, k, v, attn_mask=mask, scale=scale)

    def __str__(self) -> str:
        if not self._layers:
            return "Nothing was measured: only calls that our kernels serve outside torch.compile can be."
        our_ms = sum(layer.our_ms for layer in self.layers)
        stock_ms = sum(layer.stock_ms for layer in self.layers)
        worst = sorted(self.layers, key=lambda layer: -layer.error)[:LAYERS_LISTED]
        return "\n".join(
            [
                f"These calls take {our_ms:.1f} ms; with stock attention, {stock_ms:.1f} ms.",
                f"The largest errors against stock attention, of {len(self._layers)} layers:",
                *(f"  {layer.error:.4f}  {layer.name}: {layer.shape}" for layer in worst),
                "The worst call is saved. To examine it:",
                *(f'  "{sys.executable}" -m {command}' for command in _commands_to_examine(self.saved_path)),
            ]
        )


def _commands_to_examine(capture: Path | None) -> list[str]:
    examine = f'clearattn accuracy "{capture}"'
    # A clone in custom_nodes is not importable by name until it is installed.
    return [examine] if find_spec("clearattn") else [f'pip install -e "{Path(__file__).parents[1]}"', examine]


def _errors(out: torch.Tensor, stock: torch.Tensor) -> torch.Tensor:
    """(batch, heads) errors, infinite where either output is not finite. One head at a time, to spare memory."""
    pairs = zip(out.split(1, dim=1), stock.split(1, dim=1), strict=True)
    errors = torch.cat([head_errors(ours, theirs.double()) for ours, theirs in pairs], dim=1).cpu()
    return errors.masked_fill(errors.isnan(), math.inf)


def _worst_part(call: Capture, errors: torch.Tensor) -> Capture:
    """A copy on the CPU of the call, or of the worst heads of its worst batch item if it is large."""
    q, k, v, mask, scale, _ = call
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    if q.nbytes + k.nbytes + v.nbytes > MAX_CAPTURE_BYTES:
        item = int(errors.amax(1).argmax())
        count = max(1, MAX_CAPTURE_BYTES // sum(x[0, 0].nbytes for x in (q, k, v)))
        heads = errors[item].argsort(descending=True)[:count]

        def pick(x: torch.Tensor) -> torch.Tensor:
            one_item = x[min(item, len(x) - 1)][None]
            return one_item if x.shape[1] == 1 else one_item[:, heads * x.shape[1] // errors.shape[1]]

        q, k, v, mask = pick(q), pick(k), pick(v), None if mask is None else pick(mask)
    q, k, v = (x.to("cpu", copy=True) for x in (q, k, v))
    return Capture(q, k, v, None if mask is None else mask.to("cpu", copy=True), scale)
