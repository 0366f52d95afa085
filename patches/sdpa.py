"""Serve calls of torch's `scaled_dot_product_attention` with our kernels."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.attention import attention
from ..ops.dispatch import subclass_reason
from ..ops.precision import parse_precision
from ..ops.report import note_fallback
from .checkpoints import open_checkpoints, recompute_in
from .rebind import rebind
from .served import left_to_host_reason
from .sparsity import SparsePlan, attend

# The built-in itself: `torch.nn.functional`'s name for it is a favourite target of other patches.
TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_MULTI_HEAD_ATTENTION: Any = torch.nn.functional.multi_head_attention_forward


class _Running(threading.local):
    """What this thread's attention calls belong to."""

    label = ""
    sparse: SparsePlan | None = None


running = _Running()


def _mode_is_active(*class_names: str) -> bool:
    for depth in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(depth)).__name__ in class_names:
            return True
    return False


def note_declined(reason: str) -> None:
    """Count a call that goes on to torch's attention, unless an enclosing `patched` block will see and count it."""
    if not _mode_is_active("RedirectMode", "_PatchedBlock"):
        note_fallback(reason)


def declined_reason(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, dropout_p: float) -> str | None:
    """Why this call is better left to the host's own attention on any device, or None."""
    if dropout_p:
        return "the call asks for dropout"
    are_plain = type(query) is type(key) is type(value) is Tensor and attn_mask is None
    if not are_plain and (reason := subclass_reason(query, key, value, attn_mask)):
        return reason
    if query.is_nested:
        return "the inputs are nested tensors"
    if torch._C._len_torch_function_stack() and _mode_is_active("AttentionScoreSkipFunctionMode"):
        return "layer-skip guidance replaces this layer's attention"
    return None


def _shapes_agree(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether the inputs have one batch shape, and heads that the keys match or may share."""
    q, k, v = query.shape, key.shape, value.shape
    if q == k == v:
        return len(q) >= 2
    if len(q) != len(k) or len(q) < 2 or k[:-1] != v[:-1] or q[:-3] != k[:-3]:
        return False
    return len(q) == 2 or q[-3] == k[-3] or k[-3] == 1 or enable_gqa


def _as_four_dims(tensor: Tensor, batch_shape: torch.Size) -> Tensor:
    tensor = tensor[(None,) * (len(batch_shape) + 3 - tensor.ndim)]
    return tensor.expand(*batch_shape, -1, -1, -1).flatten(0, -4)


def serve_sdpa(
    precision: str,
    may_be_sparse: bool,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's `scaled_dot_product_attention`, after two arguments of our own."""
    is_eager = not torch.compiler.is_compiling()
    reason = declined_reason(query, key, value, attn_mask, dropout_p)
    if reason is None and not _shapes_agree(query, key, value, enable_gqa):
        reason = "the query, key and value differ in batch or head shape"
    if reason is None and is_eager:
        reason = left_to_host_reason(query, value)
    if reason is not None:
        note_declined(reason)
        return TORCH_SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    # Compiled layers go unnamed, so that repeated blocks share one graph.
    label = running.label if is_eager else ""
    if query.ndim == 4:
        if may_be_sparse and not is_causal:
            options: dict[str, Any] = {"scale": scale, "precision": precision, "label": label}
            return attend(running.sparse, query, key, value, attn_mask, layout="HND", **options)
        return attention(
            query, key, value, attn_mask, is_causal=is_causal, scale=scale, precision=precision, label=label
        )
    batch_shape = query.shape[:-3] or torch.Size([1])
    q, k, v = (_as_four_dims(tensor, batch_shape) for tensor in (query, key, value))
    mask = None if attn_mask is None else _as_four_dims(attn_mask, batch_shape)
    out = attention(q, k, v, mask, is_causal=is_causal, scale=scale, precision=precision, label=label)
    return out.reshape(*query.shape[:-1], value.shape[-1])


@functools.cache
def _multi_head_attention(precision: str) -> Callable[..., Any]:
    """`nn.MultiheadAttention`'s function on our kernels. A mode sees that function whole, not the call inside it."""
    return rebind(
        _MULTI_HEAD_ATTENTION, {"scaled_dot_product_attention": functools.partial(serve_sdpa, precision, False)}
    )


class RedirectMode(TorchFunctionMode):
    """While entered, sends this thread's `scaled_dot_product_attention` calls to our kernels."""

    def __init__(self, precision: str, label: str = "", may_be_sparse: bool = False) -> None:
        super().__init__()
        self.precision = precision
        self.label = label
        self.may_be_sparse = may_be_sparse
        self.saw_attention = False

    def note_attention(self) -> None:
        self.saw_attention = True
        running.label = self.label

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is TORCH_SDPA:
            if not torch.compiler.is_compiling():
                self.note_attention()
            return serve_sdpa(self.precision, self.may_be_sparse, *args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            if func is torch.ops.higher_order.tag_activation_checkpoint:
                note_declined("patched() cannot see inside a checkpoint that torch.compile traces")
        elif func is _MULTI_HEAD_ATTENTION:
            self.note_attention()
            func = _multi_head_attention(self.precision)
        return func(*args, **kwargs) if kwargs else func(*args)


class _PatchedBlock(RedirectMode):
    """Also covers the recomputation of checkpoints that begin inside it, whenever and on whichever thread that runs."""

    def __init__(self, precision: str) -> None:
        super().__init__(precision)
        # These will enter the block again by themselves, and may call attention outside it too.
        self.outer_checkpoints = [] if torch.compiler.is_compiling() else list(open_checkpoints())

    def note_attention(self) -> None:
        super().note_attention()
        if torch.is_inference_mode_enabled():
            return
        for checkpoint in open_checkpoints():
            if checkpoint not in self.outer_checkpoints:
                recompute_in(checkpoint, functools.partial(_PatchedBlock, self.precision))


def patched(*, precision: str = "auto") -> RedirectMode:
    """Inside `with patched():`, this thread's `scaled_dot_product_attention` calls run on our kernels."""
    return _PatchedBlock(parse_precision(precision))
