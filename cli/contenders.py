"""Our precisions, torch's backends and the installed peers, behind one way of calling them."""

import argparse
import importlib.metadata
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..ops.attention import attention
from ..ops.captures import Capture
from ..ops.precision import PRECISIONS
from ..ops.report import Report
from ..ops.support import unserved_reason
from ..ops.trial import observe

Attend = Callable[[Capture], torch.Tensor]

# The math backend is absent: it would need terabytes for the long cases, and seconds for the others.
TORCH_BACKENDS = {
    "torch-cudnn": SDPBackend.CUDNN_ATTENTION,
    "torch-flash": SDPBackend.FLASH_ATTENTION,
    "torch-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Declined(Exception):
    """The contender cannot serve this call."""


@dataclass(frozen=True)
class Contender:
    name: str
    attend: Attend
    # Entered around many calls, since choosing a torch backend costs as much host time as the call.
    context: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def is_ours(self) -> bool:
        return self.name in PRECISIONS

    def attempt(self, call: Capture) -> tuple[torch.Tensor, Report]:
        """One call's output and report. Whatever a peer raises becomes `Declined`; our own failures stay loud."""
        own_keys = call._replace(k=call.k.clone())  # SageAttention 1 overwrites its caller's keys.
        try:
            with self.context(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns once for every backend that it passes over.
                return observe(lambda: self.attend(call if self.is_ours else own_keys))
        except Exception as error:
            lacks_fp8 = self.name == "fp8" and isinstance(error, ValueError) and "FP8" in str(error)
            if self.is_ours and not lacks_fp8:
                raise
            raise Declined((str(error).strip() or type(error).__name__).splitlines()[0][:100]) from error


def require_kernels(device: torch.device) -> None:
    """Refuse to compare torch with itself under our name."""
    sample = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    if (reason := unserved_reason(sample, sample)) is not None:
        raise argparse.ArgumentTypeError(f"ClearAttention's kernels cannot run on {device}: {reason}")


def find_contenders(names: Sequence[str], *, required: bool) -> list[Contender]:
    """The named contenders. A peer that cannot be imported is left out with a note, unless `required`."""
    contenders = []
    for name in names:
        try:
            contenders.append(_contender(name))
        except Exception as error:  # A peer built for another torch fails to import in many ways.
            if required:
                raise argparse.ArgumentTypeError(f"--contenders: {name} is not usable here: {error}") from error
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return contenders


def describe_machine(device: torch.device, contenders: Sequence[Contender]) -> dict[str, str]:
    """The device, and the versions of whatever is being compared on it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU (Triton's interpreter)"
    facts = {"device": name, "torch": str(torch.__version__), "triton": importlib.import_module("triton").__version__}
    for package in sorted({"comfy-kitchen", "sageattention"} & {contender.name for contender in contenders}):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _contender(name: str) -> Contender:
    if name in PRECISIONS:
        return Contender(name, partial(_ours, name))
    if name in TORCH_BACKENDS:
        return Contender(name, _torch, partial(sdpa_kernel, TORCH_BACKENDS[name]))
    if name == "comfy-kitchen":
        return Contender(name, partial(_kitchen, importlib.import_module("comfy_kitchen").int8_attention))
    if name == "sageattention":
        return Contender(name, partial(_sage, importlib.import_module("sageattention").sageattn))
    return Contender(name, _torch)


def _ours(precision: str, call: Capture) -> torch.Tensor:
    q, k, v, mask, scale, is_causal = call
    return attention(q, k, v, mask, is_causal=is_causal, scale=scale, precision=precision)


def _torch(call: Capture) -> torch.Tensor:
    q, k, v, mask, scale, is_causal = call
    if is_causal and mask is not None:
        mask, is_causal = _causal_mask(call), False
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.size(1) != k.size(1)
    )


def _kitchen(int8_attention: Callable[..., torch.Tensor], call: Capture) -> torch.Tensor:
    q, k, v, mask, scale, is_causal = call
    return int8_attention(q, k, v, scale=scale, attn_mask=_causal_mask(call) if is_causal else mask)


def _sage(sageattn: Callable[..., torch.Tensor], call: Capture) -> torch.Tensor:
    q, k, v, mask, scale, is_causal = call
    if mask is not None:
        raise Declined("it would drop the mask")
    if is_causal and q.size(2) != k.size(2):
        raise Declined("its causal kernel needs as many queries as keys")
    return sageattn(q, k, v, is_causal=is_causal, sm_scale=scale)


def _causal_mask(call: Capture) -> torch.Tensor:
    """Causality and the call's own mask as one mask."""
    visible = torch.ones(call.q.size(2), call.k.size(2), dtype=torch.bool, device=call.q.device).tril()
    mask = call.attn_mask
    if mask is None:
        return visible
    return visible & mask if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)
