"""Compile a kernel for a `Config`, and launch it with as little host work as possible.

Triton's own launcher inspects every argument on every call and specialises on lengths. Here a kernel's argument
types follow from its `Config` alone, so the same code compiles it for any GPU, present or not.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .arguments import Buffers, Config, Gradients, Plan, Sizes, Strides
from .numerics import INTERPRETED
from .workspace import scratch_types


class Typed(NamedTuple):
    """A Triton type, and what the value is known to be a multiple of."""

    name: str
    multiple: int = 1


class Constants:
    """A `Config` whose fields read as `tl.constexpr`, which Triton needs of anything it puts in a shape."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.config, name))

    def __repr__(self) -> str:
        """Triton names functions and cached binaries by this."""
        return hashlib.sha256(repr(self.config).encode()).hexdigest()[:24]


def strides_type(multiple: int) -> Strides:
    outer = Typed("i64", multiple)
    return Strides(outer, outer, outer, Typed("i64"))


def own_strides_type(channels: int) -> Strides:
    """For a tensor whose rows we laid out ourselves."""
    return strides_type(8 if channels % 8 == 0 else 1)


def argument_types(config: Config) -> tuple[Buffers, Sizes]:
    tokens = Typed("*" + config.dtype, 16 if config.aligned else 1)
    lengths = Typed("*i32")
    mask_multiple = 16 if config.mask_aligned else 1
    mask = Typed("*i32" if config.selected else "*" + (config.mask or "u8"), mask_multiple)
    scratch = [Typed("*" + name, 16) for name in scratch_types(config).values()]
    out = Typed("*" + config.dtype, 16)
    given = tokens, tokens, tokens, out, Typed("*fp32"), mask, lengths, lengths, Typed("*i64")
    buffers = Buffers._make((*given, *[Typed("*i32", 16)] * 3, *scratch))
    inputs = strides_type(8 if config.aligned else 1)
    sizes = Sizes._make(Typed("i32") for _ in Sizes._fields)._replace(
        q=inputs,
        k=inputs,
        v=inputs,
        out=own_strides_type(config.value_size),
        mask=strides_type(mask_multiple),
        scale=Typed("fp32"),
        error_limit=Typed("fp32"),
        mask_keys=Typed("i32", mask_multiple),
        summaries=Typed("i32", 16),
    )
    return buffers, sizes


def gradient_types(config: Config) -> Gradients:
    rows = Typed("*" + config.dtype, 16)
    keys = Typed("*fp32", 16) if config.shared_tiles else rows
    d_bias = Typed("*" + (config.mask if config.bias_gradient == "rows" else "fp32"), 16)
    pointers = rows, Typed("*fp32"), rows, keys, keys, d_bias, Typed("*i32"), Typed("*i64")
    like_k, like_v = own_strides_type(config.head_size), own_strides_type(config.value_size)
    return Gradients(*pointers, like_v, like_v, like_k, like_k, like_v, strides_type(1))


def plan_types(config: Config) -> Plan:
    numbers = [Typed(name, 16) for name in ("*i32", "*i32", "*i32", "*fp32", "*fp16", "*i32")]
    tokens = [Typed("*" + config.dtype, 16)] * 6
    return Plan._make((*numbers, *tokens, Typed("*fp32", 16), Typed("*i16", 16), Typed("*i32"), Typed("fp32")))


# By the name of a kernel's third argument.
EXTRA_TYPES = {"layer": lambda config: Typed("i32"), "grads": gradient_types, "plan": plan_types}


def type_names(types: Any) -> Any:
    return types.name if isinstance(types, Typed) else type(types)(*map(type_names, types))


def known_multiples(types: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], list[list[Any]]]]:
    if not isinstance(types, Typed):
        for index, member in enumerate(types):
            yield from known_multiples(member, (*path, index))
    elif types.multiple > 1:
        yield path, [["tt.divisibility", types.multiple]]


def compile_kernel(kernel: Any, config: Config, target: GPUTarget) -> CompiledKernel:
    names = kernel.arg_names[2:-1]
    types: list[Any] = [*argument_types(config), *(EXTRA_TYPES[name](config) for name in names if name in EXTRA_TYPES)]
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        from .descriptors import descriptor_type

        types += [Typed(descriptor_type(name, config)) for name in names if name not in EXTRA_TYPES]
        source_type = GluonASTSource
    signature = dict(zip(kernel.arg_names, [*map(type_names, types), "constexpr"], strict=True))
    options: dict[str, Any] = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": True}
    if target.backend == "cuda":
        options |= {"maxnreg": config.registers, "launch_pdl": config.overlap_launches}
    source = source_type(kernel, signature, {"C": Constants(config)}, dict(known_multiples(types)))
    return triton.compile(source, target=target, options=options)


_assembler_lock = threading.Lock()


@contextmanager
def sound_assembler(target: GPUTarget) -> Iterator[None]:
    """Compile for Hopper with the older of Triton's two assemblers, unless that is ptxas 12.8.

    12.8 builds some matrix descriptors from registers that it never set, which gives wrong numbers or a crash.
    13.4 spills about twice as many of the Hopper kernel's registers as 12.9.
    """
    tools = triton.knobs.nvidia
    with _assembler_lock, tools.scope():
        if target.arch == 90:
            is_sound = tuple(map(int, tools.ptxas.version.split("."))) >= (12, 9)
            tools.ptxas = tools.ptxas_blackwell = (tools.ptxas if is_sound else tools.ptxas_blackwell).path
        yield


loaded_kernels: dict[tuple[Any, Config, torch.device], CompiledKernel] = {}


def load_kernels(wanted: set[tuple[Any, Config]], device: torch.device) -> None:
    """Compile side by side those that are not on `device` yet, and load them."""
    missing = [entry for entry in wanted if (*entry, device) not in loaded_kernels]
    if INTERPRETED.value or not missing:
        return
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
        with sound_assembler(target), ThreadPoolExecutor(len(missing)) as threads:
            jobs = {entry: threads.submit(compile_kernel, *entry, target) for entry in missing}
        for (kernel, config), job in jobs.items():
            compiled = job.result()
            compiled[1, 1, 1]  # loads it
            loaded_kernels[kernel, config, device] = compiled


def bind(kernel: Any, config: Config, programs: int, device: torch.device) -> Callable[..., None]:
    """A function of the stream and the kernel's run-time arguments that launches it, once it is loaded."""
    if INTERPRETED.value:
        from . import interpreter

        return lambda stream, *arguments: interpreter.interpret(kernel, config, programs, arguments)
    compiled = loaded_kernels[kernel, config, device]
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(stream: int, *arguments: Any) -> None:
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments, None)

    return launch
