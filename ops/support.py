"""Whether our kernels can serve a call, and if not, why and what would fix it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import torch

from ..kernels.settings import Gpu
from .choice import eight_bit_arithmetic
from .first_use import Family, first_use_fault
from .report import device_tally, logger
from .routing import ARITHMETIC_NAMES

MAX_HEAD_SIZE = 256
LEAST_TRITON = (3, 6)
# The Triton release that goes with each torch release.
TRITON_FOR_TORCH = {(2, 10): 6, (2, 11): 6, (2, 12): 7, (2, 13): 7, (2, 14): 8, (2, 16): 9}
# The interpreter follows an RTX 40 card's settings, cut down to a few processors.
INTERPRETER_GPU = Gpu("sm89", processors=2)

_checked_gpus: dict[tuple[torch.device, Gpu, Family, bool], Gpu | str] = {}


def release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def triton_fix() -> str:
    torch_release = release(torch.__version__)
    if torch_release < min(TRITON_FOR_TORCH):
        return "update torch to 2.10 or later, with its Triton"
    if torch.version.hip and sys.platform != "win32":
        return "reinstall torch's ROCm build, which brings its own Triton"
    minor = TRITON_FOR_TORCH.get(torch_release)
    package = "triton-windows" if sys.platform == "win32" else "triton"
    wanted = f"{package}>=3.{minor},<3.{minor + 1}" if minor else f"{package}>=3.8"
    return f'run: "{sys.executable}" -m pip install "{wanted}"'


def gluon_kernels(arch: str) -> str:
    gpu = Gpu(arch, 0)
    return "Hopper" if arch == "sm90" else "" if gpu.is_amd or gpu.is_datacentre else "RTX"


@cache
def find_gpu(device: torch.device) -> Gpu | str:
    """The GPU whose settings `device` follows, or why the kernels cannot run there."""
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the tensors are on {device.type}; the kernels need an NVIDIA or AMD GPU"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); {triton_fix()}"
    if release(triton.__version__) < LEAST_TRITON:
        return f"Triton {triton.__version__} is too old; {triton_fix()}"
    from ..kernels.numerics import INTERPRETED

    if INTERPRETED.value:
        gpu = INTERPRETER_GPU
    elif device.type == "cpu":
        return "TRITON_INTERPRET=1 was set after Triton was imported; set it before starting Python"
    else:
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
        gpu = Gpu(arch, card.multi_processor_count, gluon_kernels(arch))
        if not (arch.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")) or gpu.capability >= 80):
            return f"{card.name} ({arch}) is too old; the kernels need an RTX 30, RDNA3 or later GPU"
    imitated = os.environ.get("CLEARATTN_TARGET", "").strip().lower()
    if not imitated:
        return gpu
    # Any GPU with a Gluon kernel can run the RTX one.
    return Gpu(imitated, gpu.processors, "RTX" if gpu.gluon and gluon_kernels(imitated) == "RTX" else "")


def check_family(device: torch.device, gpu: Gpu, family: Family, dtype: torch.dtype, head_size: int) -> Gpu | str:
    device_tally(device)
    fault = first_use_fault(device, gpu, family, dtype, head_size)
    if fault and family.runs_gluon(gpu):
        logger.warning("ClearAttention is using its portable kernel, as the %s one %s", gpu.gluon, fault)
        gpu = replace(gpu, gluon="")
        fault = first_use_fault(device, gpu, family, dtype, head_size)
    if fault:
        windows = ", with the Visual C++ runtime and, in a portable Python, its `include` and `libs` folders"
        needs = "Triton must match torch" + windows * (sys.platform == "win32")
        return f"the {family.name} kernel {fault}; {needs}; {triton_fix()}"
    return gpu


def checked_gpu(device: torch.device, family: Family, dtype: torch.dtype, head_size: int) -> Gpu | str:
    """As `find_gpu`, once a family of kernels has given right numbers on `device`."""
    gpu = find_gpu(device)
    if isinstance(gpu, str) or device.type == "cpu":
        return gpu
    key = device, gpu, family, family.runs_gluon(gpu) and head_size > 128  # such a trial gets the portable kernel
    if key not in _checked_gpus:
        if torch.cuda.is_current_stream_capturing():
            return "the first call came while a CUDA graph was being captured; run one call before capturing"
        # A thread of its own is outside the caller's autocast, function modes and graph memory pools.
        with ThreadPoolExecutor(1) as thread:
            _checked_gpus[key] = thread.submit(check_family, device, gpu, family, dtype, head_size).result()
    return _checked_gpus[key]


def unserved_reason(q: torch.Tensor, v: torch.Tensor) -> str | None:
    """Why stock attention has to serve these tensors, or None if our kernels can."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"the inputs are {str(q.dtype).removeprefix('torch.')}; the kernels take float16 and bfloat16"
    if q.shape[-1] > MAX_HEAD_SIZE or v.shape[-1] > MAX_HEAD_SIZE:
        return f"the head size is over {MAX_HEAD_SIZE}"
    gpu = checked_gpu(q.device, Family(), q.dtype, q.shape[-1])
    return gpu if isinstance(gpu, str) else None


def describe_device(device: torch.device) -> str:
    """What `auto` and `fast` run on `device` for long sequences, or why the kernels cannot run."""
    gpu = find_gpu(device)
    if isinstance(gpu, str):
        return gpu
    lines = []
    for precision in ("auto", "fast"):
        pv = eight_bit_arithmetic(precision, gpu)
        checked = checked_gpu(device, Family(pv), torch.bfloat16, 128)
        if isinstance(checked, str):
            lines.append(f"{precision}: {checked}")
        else:
            lines.append(f"{precision}: {ARITHMETIC_NAMES[pv]}; {checked.gluon or 'portable'} kernel)")
    place = "Triton's interpreter, with the settings of " if device.type == "cpu" else ""
    return f"{place}{gpu.arch}. On long sequences, {'; '.join(lines)}. Short ones run in 16 bits."
