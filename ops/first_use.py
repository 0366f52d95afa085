"""Try a family of kernels on a GPU before trusting it: some drivers compile them and return wrong numbers."""

import torch

from ..kernels.settings import Gpu
from .precision import ERROR_BOUNDS
from .problem import Options, Problem, output_geometry
from .reference import head_errors, reference_attention
from .routing import choose_route


def first_use_fault(device: torch.device, gpu: Gpu, pv: str, dtype: torch.dtype, head_size: int) -> str | None:
    """What went wrong, or None. The caller's dtype and head size are used, so that the compiled kernels are too."""
    precision = "int8" if pv == "bf16" else pv
    head_size = max(head_size, 32)  # smaller heads are noisy enough to set off the guard
    inputs = torch.randn(3, 1, 2, 333, head_size, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    q, k, v = inputs.to(device)
    problem = Problem(q, k, v, None, None, None, Options(head_size**-0.5, None, None, precision, False, False, False))
    out = torch.full(output_geometry(problem)[0], torch.nan, dtype=dtype, device=device)
    tally = torch.zeros(3, dtype=torch.int64, device=device)
    try:
        from ..kernels.pipeline import Pipeline

        Pipeline(*choose_route(problem, gpu), gpu, device)((q, k, v, out, None, None, None, None, tally), 1)
        error = head_errors(out.cpu(), reference_attention(*inputs)).max().item()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"failed to compile or launch ({summarise(failure)})"
    if not error <= ERROR_BOUNDS[precision] or tally[1] != 0:
        return "gave wrong numbers on this GPU"
    return None


def summarise(failure: Exception) -> str:
    lines = str(failure).strip().splitlines()
    return f"{type(failure).__name__}: {lines[-1][:200] if lines else ''}"
