import numpy
import pytest
import torch
from clearattn.ops import choice, dispatch, routing, support
from clearattn.ops.problem import span
from harness import DEVICE, KERNELS, forget_gpu


@pytest.fixture
def imitate(monkeypatch):
    """Make the launch settings follow another GPU's until the test ends."""

    def set_target(target):
        monkeypatch.setenv("CLEARATTN_TARGET", target)
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # or Hopper would run its own tensor instructions
        forget_gpu()

    yield set_target
    forget_gpu()


def prefer_hopper(*arguments):
    return "hopper" if "hopper" in arguments[-1] else choice.choose_kernel(*arguments)


def avoid_hopper(*arguments):
    return choice.choose_kernel(*arguments[:-1], [name for name in arguments[-1] if name != "hopper"])


@pytest.fixture(params=KERNELS)
def kernel(request, imitate, monkeypatch):
    kernel = KERNELS[request.param]
    if kernel.precision == "exact":
        monkeypatch.setattr(routing, "choose_kernel", prefer_hopper if request.param == "hopper16" else avoid_hopper)
        dispatch.remembered_calls.clear()
    if kernel.precision == "fp8" and not support.find_gpu(torch.empty(0, device=DEVICE).device).has_fp8:
        pytest.skip("this GPU has no FP8")
    if kernel.target:
        imitate(kernel.target)
    return kernel


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In deterministic mode torch fills new memory with NaN, or 255 for bytes, which exposes any unwritten part."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.ones(1, device=DEVICE).new_empty_strided((4,), (1,)).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def checked_addresses(monkeypatch):
    """The interpreter lets a kernel read and write anywhere. Make every access stay inside one of its buffers."""
    if DEVICE.type != "cpu":
        return
    from clearattn.kernels import interpreter as runner
    from triton.runtime.interpreter import InterpreterBuilder

    spans = []

    def interpret(kernel, config, programs, arguments, original=runner.interpret):
        spans.clear()
        grads = arguments[2] if isinstance(arguments[2], tuple) else ()
        for buffer in filter(torch.numel, filter(torch.is_tensor, (*arguments[0], *grads))):
            spans.append((buffer.data_ptr(), buffer.data_ptr() + span(buffer) * buffer.element_size()))
        original(kernel, config, programs, arguments)

    def checked(method, mask_place):
        def access(builder, pointers, *arguments):
            used = pointers.data[numpy.broadcast_to(arguments[mask_place].data.astype(bool), pointers.data.shape)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high <= end for start, end in spans), "access outside every buffer"
            return method(builder, pointers, *arguments)

        return access

    monkeypatch.setattr(runner, "interpret", interpret)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked(InterpreterBuilder.create_masked_load, 0))
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked(InterpreterBuilder.create_masked_store, 1))
