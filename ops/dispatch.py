"""Run a validated problem on our kernels or on torch, and count which."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ..kernels.arguments import Config
from ..kernels.settings import Gpu
from .backward import BackwardCall
from .fallback import attend_with_torch, fastest_torch_attention
from .first_use import Family, summarise
from .problem import Problem, output_geometry
from .report import TORCH_IS_FASTER, device_tally, layer_number, record_call, record_fallback, warn_once
from .routing import Route, choose_backward_route, choose_route, strides_of
from .sparse_call import SparseCall
from .support import checked_gpu, find_gpu, unserved_reason

Result = tuple[torch.Tensor, torch.Tensor | None]

MAX_REMEMBERED_CALLS = 4096
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
TRANSFORMED = "the call is inside torch.func or forward-mode differentiation"


class KernelCall:
    """Our kernels, ready for any tensors that have a problem's shapes, strides and alignment."""

    def __init__(self, problem: Problem, route: Route, gpu: Gpu) -> None:
        from ..kernels.pipeline import Pipeline

        self.pipeline = Pipeline(*route, gpu, problem.q.device)
        self.entry = route.name, route.shape
        self.shape, self.strides = output_geometry(problem)
        self.lse_shape = self.shape[:3] if route.config.with_lse else None
        self.is_nhd = False
        self.packed = problem.options.packed
        self.tally = device_tally(problem.q.device)

    def with_nhd_output(self) -> "KernelCall":
        call = copy.copy(self)
        call.shape, call.strides = ((b, n, h, d) for b, h, n, d in (self.shape, self.strides))
        call.is_nhd = True
        return call

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        q_lens: torch.Tensor | None,
        kv_lens: torch.Tensor | None,
        label: str,
    ) -> Result:
        out = q.new_empty_strided(self.shape, self.strides)
        lse = q.new_empty(self.lse_shape, dtype=torch.float32) if self.lse_shape else None
        if self.packed:
            # Tokens outside every sequence are nobody's to write, and only the GPU knows if there are any.
            out.zero_()
            lse = None if lse is None else lse.fill_(-torch.inf)
        self.pipeline((q, k, v, out, lse, mask, q_lens, kv_lens, self.tally), layer_number(label))
        record_call(self.entry)
        return out, lse


class TorchCall(KernelCall):
    """torch's own kernel where that is the faster, followed by ours over any rows that it got wrong."""

    def __init__(self, problem: Problem, route: Route, gpu: Gpu) -> None:
        super().__init__(problem, route, gpu)
        self.attend = fastest_torch_attention(problem, gpu)

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Result:  # type: ignore[override]
        if self.is_nhd:
            out = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
        else:
            out = self.attend(q, k, v)
        if out.stride() != self.strides and strides_of(out.shape, out.stride()) != strides_of(out.shape, self.strides):
            out = q.new_empty_strided(self.shape, self.strides).copy_(out)
        self.pipeline((q, k, v, out, None, None, None, None, self.tally), layer_number(rest[-1]))
        record_fallback(TORCH_IS_FASTER)
        return out, None


remembered_calls: dict[tuple[object, ...], Any] = {}
compile_failures: dict[tuple[Config, torch.device], str] = {}


def remember(key: tuple[object, ...], call: object) -> None:
    if len(remembered_calls) >= MAX_REMEMBERED_CALLS:
        remembered_calls.clear()
    remembered_calls[key] = call


def fingerprint(x: torch.Tensor | None) -> tuple[object, ...] | None:
    """All that validation and routing can see of a tensor."""
    if x is None:
        return None
    if type(x) not in PLAIN_TENSORS:
        return (type(x),)
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad and torch.is_grad_enabled()


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def subclass_reason(*arguments: object) -> str | None:
    """Kernels read raw memory, so they would skip whatever a tensor subclass does."""
    for argument in arguments:
        if argument is not None and type(argument) not in PLAIN_TENSORS:
            return f"an argument is a {type(argument).__name__}, not a plain tensor"
    return None


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, which the kernels would bypass."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def build_call(problem: Problem, choose: Callable[[Problem, Gpu], Route]) -> Any:
    """The kernels that `choose` picks, once their family has passed its trial; or what went wrong with them."""
    q = problem.q
    gpu = find_gpu(q.device)
    assert isinstance(gpu, Gpu)
    config = choose(problem, gpu).config
    gpu = checked_gpu(q.device, Family.of(config), q.dtype, q.shape[3])
    if isinstance(gpu, str):
        return gpu
    route = choose(problem, gpu)
    if known_failure := compile_failures.get((route.config, q.device)):
        return known_failure
    try:
        if config.row_step or config.piece:
            return (BackwardCall if config.row_step else SparseCall)(problem, route, gpu)
        return (TorchCall if route.config.after_torch else KernelCall)(problem, route, gpu)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        reason = f"the kernel for head size {q.shape[3]} failed to compile ({summarise(failure)})"
        return compile_failures.setdefault((route.config, q.device), reason)


def declined_reason(problem: Problem) -> str | None:
    if problem.q.numel() == 0 or problem.v.numel() == 0:
        return "an input is empty"
    return subclass_reason(*problem[:6]) or unserved_reason(problem.q, problem.v)


def prepare_call(problem: Problem, choose: Callable[[Problem, Gpu], Route] = choose_route) -> Any:
    """Our kernels for `problem`, in 16 bits if the 8-bit ones fail; or the reason why torch has to serve it."""
    if reason := declined_reason(problem):
        return reason
    gpu = find_gpu(problem.q.device)
    assert isinstance(gpu, Gpu)
    if problem.options.precision == "fp8" and not gpu.has_fp8:
        raise ValueError(f"precision 'fp8' needs a GPU with FP8 (RTX 40, RDNA4 or later), not {gpu.arch}; use 'fast'")
    call = build_call(problem, choose)
    if isinstance(call, str) and choose(problem, gpu).config.pv != "exact":
        warn_once(f"ClearAttention is using its 16-bit kernel: {call}")
        return build_call(problem._replace(options=problem.options._replace(precision="exact")), choose)
    return call


def cached(problem: Problem, purpose: object, prepare: Callable[[Problem], Any]) -> Any:
    key = (*map(fingerprint, problem[:6]), problem.options, purpose)
    call = remembered_calls.get(key)
    if call is None and not isinstance(call := prepare(problem), str):
        remember(key, call)
    return call


def cached_call(problem: Problem) -> KernelCall | str:
    return cached(problem, "forward", prepare_call)


def cached_backward(problem: Problem, with_bias: bool) -> BackwardCall | str:
    choose = partial(choose_backward_route, with_bias=with_bias)
    return cached(problem, with_bias, lambda problem: declined_reason(problem) or build_call(problem, choose))


def run_call(call: KernelCall | str, problem: Problem, label: str) -> Result:
    if isinstance(call, str):
        record_fallback(call)
        return attend_with_torch(problem)
    return call(*problem[:6], label)
