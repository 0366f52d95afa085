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
from ..ops.blocks import block_attention, selected_attention
from ..ops.captures import Capture
from ..ops.precision import PRECISIONS
from ..ops.report import Report
from ..ops.support import unserved_reason
from ..ops.trial import observe
from .options import OUR_DENSE
from .patterns import Pattern, RandomBlocks, RandomSelection, TopBlocks
from .sol_attn import SolAttn
from .sparse_peers import Attend, fla_call, flex_call

# The math backend is absent: it would need terabytes for the long cases, and seconds for the others.
TORCH_BACKENDS = {
    "torch-cudnn": SDPBackend.CUDNN_ATTENTION,
    "torch-flash": SDPBackend.FLASH_ATTENTION,
    "torch-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Peer: the module that has to import.
PEER_MODULES = {"comfy-kitchen": "comfy_kitchen", "sageattention": "sageattention", "fla": "fla.ops.nsa.parallel"}
DISTRIBUTIONS = {"fla": "fla-core"}
DENSE = Pattern()


class Declined(Exception):
    """The contender cannot serve this call."""


@dataclass(frozen=True)
class Contender:
    name: str
    attend: Attend
    # Entered around many calls, since choosing a torch backend costs as much host time as the call.
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    is_ours: bool = False

    def density(self, ran: Report) -> float | None:
        """The share of the scores that a sparse call, which reported `ran`, computed exactly."""
        return self.attend.density if isinstance(self.attend, SolAttn) else ran.density

    def run(self, call: Capture, upstream: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        """The output and, given the `upstream` gradient, the gradients of Q, K and V."""
        out = self.attend(call)
        return (out,) if upstream is None else (out.detach(), *torch.autograd.grad(out, call[:3], upstream))

    def attempt(self, call: Capture, upstream: torch.Tensor | None = None) -> tuple[tuple[torch.Tensor, ...], Report]:
        """One run and its report. Whatever a peer raises becomes `Declined`; our own failures stay loud."""
        if self.name == "sageattention":
            call = call._replace(k=call.k.clone())  # Its first release overwrites the caller's keys.
        try:
            with self.context(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns once for every backend that it passes over.
                return observe(lambda: self.run(call, upstream))  # type: ignore[arg-type, return-value]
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


def usable_names(names: Sequence[str], *, required: bool) -> list[str]:
    """A peer that cannot be imported is left out with a note, unless `required`."""
    usable = []
    for name in names:
        try:
            if name in PEER_MODULES:
                importlib.import_module(PEER_MODULES[name])
            usable.append(name)
        except Exception as error:  # A peer built for another torch fails to import in many ways.
            if required:
                raise argparse.ArgumentTypeError(f"--contenders: {name} is not usable here: {error}") from error
            print(f"Leaving out {name}: {error}", file=sys.stderr)
    return usable


def describe_machine(device: torch.device, names: Sequence[str]) -> dict[str, str]:
    """The device, and the versions of whatever is being compared on it."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU (Triton's interpreter)"
    facts = {"device": name, "torch": str(torch.__version__), "triton": importlib.import_module("triton").__version__}
    for peer in sorted(PEER_MODULES.keys() & names):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[peer] = importlib.metadata.version(DISTRIBUTIONS.get(peer, peer))
    return facts


def make_contender(name: str, pattern: Pattern = DENSE, drawn: torch.Tensor | None = None) -> Contender:
    """`name`, one of our precisions or of `pattern.peers`. Whatever depends only on `drawn` is done here, untimed."""
    if name in TORCH_BACKENDS:
        return Contender(name, _torch, partial(sdpa_kernel, TORCH_BACKENDS[name]))
    if name in PRECISIONS:
        return Contender(name, _our_call(name, pattern, drawn), is_ours=True)
    if name == OUR_DENSE:
        return Contender(name, partial(_ours, "auto"), is_ours=True)
    if isinstance(pattern, TopBlocks):
        return Contender(name, SolAttn(pattern))
    if isinstance(pattern, RandomBlocks):
        assert drawn is not None
        return Contender(name, flex_call(drawn, pattern.block_size, autotune=name == "flex-autotuned"))
    if isinstance(pattern, RandomSelection):
        assert drawn is not None
        return Contender(name, fla_call(drawn, pattern.block_size))
    if name == "comfy-kitchen":
        return Contender(name, partial(_kitchen, importlib.import_module("comfy_kitchen").int8_attention))
    if name == "sageattention":
        return Contender(name, partial(_sage, importlib.import_module("sageattention").sageattn))
    return Contender(name, _torch)


def _our_call(precision: str, pattern: Pattern, drawn: torch.Tensor | None) -> Attend:
    if isinstance(pattern, RandomBlocks | RandomSelection):
        assert drawn is not None
        attend = block_attention if isinstance(pattern, RandomBlocks) else selected_attention
        return lambda call: attend(*call[:3], drawn, pattern.block_size, precision=precision)
    if isinstance(pattern, TopBlocks):
        package = importlib.import_module("..", __package__)
        options = {"density": pattern.density, "regroup": pattern.regroup, "precision": precision}
        return lambda call: package.sparse_attention(*call[:4], scale=call.scale, **options)
    return partial(_ours, precision)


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
