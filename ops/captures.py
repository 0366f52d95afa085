"""One attention call as a safetensors file.

Version 1 holds the tensors `q`, `k`, `v` (batch, heads, tokens, size) and optionally `attn_mask`, and the metadata
`clearattn_capture` (the version), `scale` and `causal`. Files without a version are taken as people write them.
"""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .support import MAX_HEAD_SIZE

VERSION = 1
VERSION_KEY = "clearattn_capture"
SPELLINGS = {
    "q": ("q", "query", "queries", "query_states"),
    "k": ("k", "key", "keys", "key_states"),
    "v": ("v", "value", "values", "value_states"),
    "attn_mask": ("attn_mask", "attention_mask", "mask", "attn_bias"),
    "scale": ("scale", "sm_scale", "softmax_scale", "scaling"),
    "causal": ("causal", "is_causal"),
    "layout": ("layout", "tensor_layout"),
    "heads": ("heads", "num_heads"),
}
TRUTH_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Capture(NamedTuple):
    """The arguments of one attention call, as torch's `scaled_dot_product_attention` takes them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    attn_mask: torch.Tensor | None = None
    scale: float | None = None
    is_causal: bool = False


def save_capture(
    path: str | os.PathLike[str],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
) -> None:
    """Write a call on (batch, heads, tokens, size) tensors, for `python -m clearattn accuracy`."""
    _validate(Capture(q, k, v, attn_mask, scale, is_causal))
    tensors = {"q": q, "k": k, "v": v}
    if attn_mask is not None:
        # An expanded key mask would otherwise be written once for every head and query.
        tensors["attn_mask"] = attn_mask[tuple(slice(None if stride else 1) for stride in attn_mask.stride())]
    metadata = {VERSION_KEY: str(VERSION), "causal": str(bool(is_causal)).lower()}
    if scale is not None:
        metadata["scale"] = repr(float(scale))
    # Copies, because safetensors refuses views and tensors that share memory, as fused projections do.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(copies, path, metadata)


def load_capture(path: str | os.PathLike[str], *, layout: str | None = None) -> Capture:
    """Read a capture as (batch, heads, tokens, size) CPU tensors, or raise a ValueError that says what is wrong.

    `layout` ("HND" or "NHD") gives the axis order of a file that does not state its own.
    """
    if not Path(path).is_file():
        raise ValueError(f"{path}: no such file")
    try:
        with safe_open(path, "pt") as file:
            return _read(file, layout)
    except SafetensorError as error:
        raise ValueError(
            f"{path}: not a safetensors file, or cut short ({error}). "
            "A capture is a safetensors file with the tensors q, k and v."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(file: safe_open, layout: str | None) -> Capture:
    metadata, stored = file.metadata() or {}, file.keys()
    version = metadata.get(VERSION_KEY)
    if version not in (None, str(VERSION)):
        raise ValueError(f"capture format {version!r} is newer than this release reads ({VERSION}); update clearattn")

    names = {role: _find(role, stored) for role in ("q", "k", "v")}
    if missing := [role for role, name in names.items() if name is None]:
        raise ValueError(f"not a capture: it lacks the tensors {', '.join(missing)}; it holds {_listed(stored)}")
    q, k, v = (file.get_tensor(name) for name in names.values() if name is not None)
    mask_name = _find("attn_mask", stored)
    mask = None if mask_name is None else _integer_mask_as_bool(file.get_tensor(mask_name))

    def setting(role: str) -> str | None:
        """Metadata must be strings, so people also store a number as a tensor of one element."""
        if (name := _find(role, metadata)) is not None:
            text = metadata[name].strip().lower()
            return None if text in ("", "none", "null") else text
        if (name := _find(role, stored)) is None:
            return None
        if (tensor := file.get_tensor(name)).numel() != 1:
            raise ValueError(f"{name} must be one number; got shape {tuple(tensor.shape)}")
        return f"{tensor.item():.17g}"

    q, k, v = _as_hnd(q, k, v, "HND" if version else setting("layout") or layout, setting("heads"))
    capture = Capture(q, k, v, mask, _parse_scale(setting("scale")), _parse_causal(setting("causal")))
    _validate(capture)
    return capture


def _find(role: str, names: Iterable[str]) -> str | None:
    """The one name that means `role`, whatever its letter case, separators and dotted prefix."""
    found = [
        name for name in names if re.sub(r"[\s-]+", "_", re.split(r"[./]", name)[-1].strip().lower()) in SPELLINGS[role]
    ]
    if len(found) > 1:
        raise ValueError(f"{role} could be any of {_listed(found)}; save one call to a file")
    return found[0] if found else None


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:6])) or "no tensors"
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown


def _parse_scale(text: str | None) -> float | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        raise ValueError(f"scale must be a number such as 0.125; got {text!r}") from None


def _parse_causal(text: str | None) -> bool:
    if text is not None and text not in TRUTH_VALUES:
        raise ValueError(f"causal must be true or false; got {text!r}")
    return TRUTH_VALUES[text or "false"]


def _integer_mask_as_bool(mask: torch.Tensor) -> torch.Tensor:
    if mask.is_floating_point() or mask.dtype == torch.bool:
        return mask
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("an integer attn_mask must hold only 1 (visible) and 0 (hidden); save a bias as floats")
    return mask.bool()


def _as_hnd(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: str | None, heads: str | None
) -> list[torch.Tensor]:
    tensors = [q, k, v]
    if not (q.dim() == k.dim() == v.dim() and 2 <= q.dim() <= 4):
        raise ValueError(f"q, k and v must all have 2, 3 or 4 axes; got {_shapes(q, k, v)}")
    if q.dim() == 2:
        tensors = [x[None] for x in tensors]
    if q.dim() < 4 and heads is not None:
        if heads == str(len(q)) and heads != "1" and q.shape[-1] <= MAX_HEAD_SIZE:
            raise ValueError(f"q {tuple(q.shape)} could have its {heads} heads first or last; save 4 axes")
        return _split_heads(tensors, heads)
    if q.dim() < 4:
        if q.shape[-1] > MAX_HEAD_SIZE:
            raise ValueError(
                f"q's shape {tuple(q.shape)} looks like (batch, tokens, heads x size); add the metadata 'heads'"
            )
        tensors = [x[None] for x in tensors]
    if layout is None and q.dim() > 2 and tensors[0].shape[1] > tensors[0].shape[2]:
        raise ValueError(
            f"q's shape {tuple(q.shape)} could have heads before tokens (HND) or after them (NHD); "
            "say which with --layout or the metadata 'layout'"
        )
    order = (layout or "HND").strip().upper()
    if order not in ("HND", "NHD"):
        raise ValueError(f"layout must be HND or NHD; got {layout!r}")
    return [x.transpose(1, 2) for x in tensors] if order == "NHD" and q.dim() > 2 else tensors


def _split_heads(tensors: list[torch.Tensor], heads: str) -> list[torch.Tensor]:
    size = tensors[0].shape[-1] // int(heads) if heads.isdecimal() and int(heads) else 0
    if not size or size * int(heads) != tensors[0].shape[-1] or any(x.shape[-1] % size for x in tensors):
        raise ValueError(f"heads must divide the last axis of {_shapes(*tensors)}; got {heads!r}")
    return [x.unflatten(-1, (-1, size)).transpose(1, 2) for x in tensors]


def _shapes(*tensors: torch.Tensor) -> str:
    return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in zip("qkv", tensors, strict=True))


def _validate(capture: Capture) -> None:
    q, k, v, mask, scale, _ = capture
    for name, tensor in zip("qkv", (q, k, v), strict=True):
        if tensor.dim() != 4 or not tensor.numel():
            raise ValueError(f"{name} must be (batch, heads, tokens, size), none 0; got {tuple(tensor.shape)}")
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers; got {tensor.dtype}")
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or q.shape[1] % k.shape[1]:
        raise ValueError(f"as (batch, heads, tokens, size), these do not fit together: {_shapes(q, k, v)}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite; got {scale}")
    scores = (*q.shape[:3], k.shape[2])
    if mask is not None and (
        mask.dim() > 4 or any(n not in (1, full) for n, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    ):
        raise ValueError(f"attn_mask {tuple(mask.shape)} does not broadcast to (batch, heads, queries, keys) {scores}")
