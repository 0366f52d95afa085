"""Run a kernel on the CPU, in Triton's interpreter."""

import threading
from typing import Any
from unittest import mock

import numpy
import triton.language as tl
from triton.runtime import interpreter

from .arguments import Config

# The interpreter keeps the running program's number in a global.
_one_at_a_time = threading.Lock()
patch_language = interpreter._patch_lang
create_splat = interpreter.interpreter_builder.create_splat


def splat(result_type: Any, scalar: Any) -> Any:
    """The interpreter gives a comparison its operands' type, and from Triton 3.9 refuses such a mask."""
    dtype = tl.int1 if scalar.data.dtype == bool else scalar.dtype
    return create_splat(result_type, interpreter.TensorHandle(scalar.data, dtype))


def interpret(kernel: Any, config: Config, programs: int, arguments: tuple[Any, ...]) -> None:
    patches: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        """Triton patches its whole language anew for each helper that a kernel calls, which is most of the time."""
        package = function.__module__.rpartition(".")[0]
        if package not in patches:
            patches[package] = patch_language(function)
        return patches[package]

    # Overflow and NaN are part of the kernels' logic, and a GPU does not warn of them either.
    with (
        _one_at_a_time,
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.interpreter_builder, "create_splat", splat),
        numpy.errstate(all="ignore"),
    ):
        kernel[(programs,)](*arguments, config)
