"""Run the RTX kernel without a GPU: Triton's interpreter cannot run Gluon, so its PTX is emulated.

As a pytest plugin (-p tools.emulated_rtx), it puts the kernel wherever an RTX card would run it, in every test.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from clearattn.ops import support
from clearattn.ops.problem import span
from harness import forget_gpu

from .ptx.program import Program, parse

# In a process of its own, as the interpreter has replaced the functions that the kernel calls.
COMPILE = """
import pickle, sys
from clearattn.kernels.launch import GPUTarget, compile_kernel
from clearattn.kernels.rtx import rtx_attention
compiled = compile_kernel(rtx_attention, pickle.load(sys.stdin.buffer), GPUTarget("cuda", 89, 32))
pickle.dump((compiled.asm["ptx"], compiled.metadata.shared), sys.stdout.buffer)
"""


class StandIn:
    arg_names = ("buffers", "sizes", "layer", "C")


@cache
def compile_for_rtx(config):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COMPILE]
    process = subprocess.run(command, input=pickle.dumps(config), stdout=subprocess.PIPE, env=environment, check=True)
    ptx, shared_bytes = pickle.loads(process.stdout)
    return parse(ptx), shared_bytes


def launch(config, programs, buffers, sizes, layer):
    code, shared_bytes = compile_for_rtx(config)
    floats = {name: np.float32(getattr(sizes, name)).view(np.uint32) for name in ("scale", "error_limit")}
    parameters = [*(buffer.data_ptr() for buffer in buffers), *np.hstack(sizes._replace(**floats)), layer]
    spans = [(x.data_ptr(), x.data_ptr() + (span(x) + 1) * x.element_size()) for x in buffers if x.numel()]
    with np.errstate(all="ignore"):
        for number in range(programs):
            Program(number, parameters, spans, shared_bytes).run(*code)


@pytest.fixture(autouse=True)
def emulated_rtx(monkeypatch):
    from clearattn.kernels import numerics, pipeline

    def bind(kernel, config, programs, device, original=pipeline.bind):
        if kernel is StandIn:
            return lambda stream, *arguments: launch(config, programs, *arguments)
        return original(kernel, config, programs, device)

    if numerics.INTERPRETED.value:
        monkeypatch.setitem(sys.modules, "clearattn.kernels.rtx", SimpleNamespace(rtx_attention=StandIn))
        monkeypatch.setattr(pipeline, "bind", bind)
        monkeypatch.setattr(support, "INTERPRETER_GPU", replace(support.INTERPRETER_GPU, gluon="RTX"))
    forget_gpu()
    yield
    forget_gpu()
