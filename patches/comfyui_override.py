"""The function that ComfyUI calls in place of its attention: its arguments become ours, or go back to it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from comfy.ldm.modules import attention as host

from ..ops.captures import Capture
from ..ops.dispatch import needs_gradient
from ..ops.first_use import summarise
from ..ops.report import record_fallback
from .comfyui_blocks import BlockNumbering
from .served import left_to_host_reason
from .sparsity import SparsePlan, attend

Backend = Callable[..., torch.Tensor]
# Called with the layer's name, the precision, the sparse plan, the call and its output, in the HND layout.
Observer = Callable[[str, str, SparsePlan | None, Capture, torch.Tensor], None]

UNNUMBERED = "outside the numbered blocks"


class Plan(NamedTuple):
    """How one sampling step's calls are served."""

    precision: str
    exact_blocks: frozenset[int]
    observer: Observer | None = None
    sparse: SparsePlan | None = None
    dense_blocks: frozenset[int] = frozenset()


class _Running(threading.local):
    """The plan of the model that this thread is running.

    TorchCompileModel drops every guard on what is reached through transformer_options, the override included. Read
    from here, a change of plan recompiles; read from the override, it would be ignored.
    """

    plan: Plan | None = None


_running = _Running()


@contextmanager
def following(plan: Plan) -> Iterator[None]:
    outer, _running.plan = _running.plan, plan
    try:
        yield
    finally:
        _running.plan = outer


class AttentionOverride:
    """An `optimized_attention_override`. Calls that our kernels cannot serve go to `previous`, or to the host."""

    def __init__(self, plan: Plan, blocks: BlockNumbering, previous: Backend | None) -> None:
        self.plan = plan
        self.blocks = blocks
        self.previous = previous

    def __call__(self, func: Backend, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        served = self._serve(q, k, v, *args, **kwargs)
        if served is not None:
            return _as_host_output(*served)
        if self.previous is None:
            return func(q, k, v, *args, **kwargs)
        return self.previous(func, q, k, v, *args, **kwargs)

    def container_function(self, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Newer hosts hand over q, k and v in containers, so that they can be freed before the output is copied."""
        served = self._serve(q.peek(), k.peek(), v.peek(), *args, **kwargs)
        if served is not None:
            for container in (q, k, v):
                container.take()
            return _as_host_output(*served)
        if self.previous is None:
            return host.optimized_attention(q, k, v, *args, **kwargs)
        if hasattr(self.previous, "container_function"):
            return self.previous.container_function(q, k, v, *args, **kwargs)
        return self.previous(host.optimized_attention, q.take(), k.take(), v.take(), *args, **kwargs)

    def _serve(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        heads: int,
        mask: torch.Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        transformer_options: dict[str, Any] | None = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        low_precision_attention: bool = True,
        _inside_attn_wrapper: bool = True,
        **unknown: Any,
    ) -> tuple[torch.Tensor, bool, bool] | None:
        """The arguments of `_as_host_output`, or None, with the reason counted, if the host has to serve the call."""
        tracing = torch.compiler.is_compiling()
        if unknown:
            if not tracing:
                record_fallback(f"the model passed {', '.join(unknown)}, which ClearAttention does not know")
            return None
        if not skip_reshape:
            batch, tokens, width = q.shape
            size = width // heads
            kv_heads = k.shape[-1] // size if enable_gqa else heads
            q = q.view(batch, tokens, heads, size)
            k = k.reshape(batch, -1, kv_heads, size)
            v = v.reshape(batch, -1, kv_heads, size)
        if mask is not None and mask.dim() == 3:
            mask = mask.unsqueeze(1)
        layout = "HND" if skip_reshape else "NHD"

        precision, exact_blocks, observer, sparse, dense_blocks = _running.plan or self.plan
        # Repeated blocks share one compiled graph only as long as their number goes unread.
        block = self.blocks.current(transformer_options or {}) if exact_blocks or sparse or not tracing else None
        if (
            not low_precision_attention
            or host.get_attn_precision(attn_precision, q.dtype) == torch.float32
            # A checkpoint recomputes a block under the last one's number, so training cannot tell blocks apart.
            or (exact_blocks and (block is None or block in exact_blocks or needs_gradient(q, k, v)))
        ):
            precision, sparse = "exact", None
        if sparse and (block is None or block in dense_blocks):
            sparse = None
        if tracing:
            out = attend(sparse, q, k, v, mask, scale=scale, layout=layout, precision=precision)
            return out, skip_reshape, skip_output_reshape

        if (reason := left_to_host_reason(q, v)) is not None:
            record_fallback(reason)
            return None
        layer = UNNUMBERED if block is None else f"block {block}"
        try:
            out = attend(sparse, q, k, v, mask, scale=scale, layout=layout, precision=precision, label=layer)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Whatever we refuse (fp8 on an older GPU, say) must not fail a workflow that the host can run.
            record_fallback(summarise(error))
            return None
        if observer is not None:
            q, k, v, result = (x if skip_reshape else x.transpose(1, 2) for x in (q, k, v, out))
            observer(layer, precision, sparse, Capture(q, k, v, mask, scale), result)
        return out, skip_reshape, skip_output_reshape


def _as_host_output(out: torch.Tensor, heads_first: bool, wants_heads_first: bool) -> torch.Tensor:
    if heads_first != wants_heads_first:
        out = out.transpose(1, 2)
    return out if wants_heads_first else out.flatten(2)
