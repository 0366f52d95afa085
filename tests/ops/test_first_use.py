"""A family of kernels that fails on this GPU, loudly or silently, is never used for a caller's tensors."""

from functools import partial

import clearattn
import pytest
import torch
from clearattn.kernels import pipeline
from clearattn.kernels.arguments import Buffers
from clearattn.kernels.settings import Gpu
from clearattn.ops import dispatch, first_use, support
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from harness import DEVICE, gradients, make_qkv

OUT = Buffers._fields.index("out")


def does_not_compile():
    raise RuntimeError("ptxas fatal")


def does_not_launch():
    return lambda *arguments: does_not_compile()


def writes_wrong_numbers():
    def run(tensors, layer, extra=None):
        for result in (extra.dq, extra.dk, extra.dv) if extra else [tensors[OUT]]:
            result.fill_(0.01)

    return run


def writes_nothing():
    return lambda *arguments: None


FAULTS = {
    does_not_compile: "ptxas fatal",
    does_not_launch: "ptxas fatal",
    writes_wrong_numbers: "wrong numbers",
    writes_nothing: "wrong numbers",
}


@pytest.fixture(autouse=True)
def untried_gpu(monkeypatch, first_call):
    """The interpreter, which is normally spared the trial, has to pass it too."""
    if DEVICE.type == "cuda":
        return
    checked_gpu, check_family, gpu = support.checked_gpu, support.check_family, support.find_gpu(DEVICE)
    for module in (support, dispatch):
        monkeypatch.setattr(module, "find_gpu", lambda device: gpu)
        monkeypatch.setattr(module, "checked_gpu", lambda _, *rest: checked_gpu(torch.device("cuda"), *rest))
    monkeypatch.setattr(support, "check_family", lambda _, *rest: check_family(DEVICE, *rest))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def break_kernels(monkeypatch):
    """Give a fault to the kernels whose settings are `affected`. Returns the list of attempts to use them."""

    def install(affected, fault, working=pipeline.Pipeline):
        attempts = []

        def build(config, *rest):
            if not affected(config):
                return working(config, *rest)
            attempts.append(config)
            return fault()

        monkeypatch.setattr(pipeline, "Pipeline", build)
        return attempts

    return install


def attend(precision, queries=40):
    """The report of one call, whose result must be right whatever served it."""
    q, k, v = make_qkv(1, 1, queries, 150, 64)
    out = clearattn.attention(q, k, v, precision=precision)
    assert head_errors(out, reference_attention(q, k, v)).max() <= ERROR_BOUNDS[precision]
    return clearattn.report(reset=True)


def test_working_kernels_pass_and_the_trial_is_not_counted(caplog):
    ran = attend("int8")
    assert [route.split()[0] for route in ran.routes.elements()] == ["int8"]
    assert ran.quantised_heads == 1 and not ran.fallbacks and not caplog.messages


@pytest.mark.parametrize(
    "family",
    [
        first_use.Family(selected=True),
        first_use.Family(selected=True, backward=True),
        first_use.Family("int8", sparse=True),
        first_use.Family("fp8", sparse=True, regrouped=True),
    ],
    ids=["selected", "selected backward", "sparse int8", "sparse fp8"],
)
def test_the_trial_fails_no_working_family(family, monkeypatch):
    monkeypatch.setattr(first_use, "TOKENS", 70)
    device = torch.empty(0, device=DEVICE).device
    assert first_use.first_use_fault(device, Gpu("sm89", 4), family, torch.bfloat16, 64) is None


@pytest.mark.parametrize("fault", FAULTS)
def test_broken_kernels_select_torch_and_are_tried_once(break_kernels, fault, caplog):
    attempts = break_kernels(lambda config: True, fault)
    ran = attend("int8")
    (reason,) = ran.fallbacks
    assert not ran.calls and FAULTS[fault] in reason and "Triton" in reason
    tried = len(attempts)
    assert attend("int8", queries=41).fallbacks == ran.fallbacks
    assert len(attempts) == tried and len(caplog.messages) == 1


def test_broken_8_bit_kernels_leave_the_16_bit_one_in_use(break_kernels, caplog):
    break_kernels(lambda config: config.pv != "exact", writes_wrong_numbers)
    assert not attend("int8").quantised_heads
    assert "wrong numbers" in caplog.text
    assert [route.split()[0] for route in attend("exact").routes] == ["exact"]


@pytest.mark.parametrize("fault", [does_not_compile, writes_wrong_numbers])
# Not sm90, whose overlapped launches the interpreter cannot run.
@pytest.mark.parametrize("gpu", [Gpu("sm80", 2, "Hopper"), Gpu("sm86", 2, "RTX")], ids=lambda gpu: gpu.gluon)
def test_a_broken_gluon_kernel_selects_the_portable_one(break_kernels, gpu, fault, monkeypatch, caplog):
    for module in (support, dispatch):
        monkeypatch.setattr(module, "find_gpu", lambda device: gpu)
    attempts = break_kernels(lambda config: config.hopper or config.rtx, fault)
    clearattn.attention(*make_qkv(1, 1, 9, 9, 160), precision="int8")  # too wide to vouch for the Gluon kernel
    (route,) = attend("int8").routes
    assert attempts and route.startswith("int8") and "portable" in route
    assert f"as the {gpu.gluon} one" in caplog.text and FAULTS[fault] in caplog.text


@pytest.mark.parametrize("fault", [does_not_compile, writes_wrong_numbers])
def test_a_broken_backward_pass_gives_torchs_gradients(break_kernels, fault):
    break_kernels(lambda config: config.row_step, fault)
    inputs = [*make_qkv(1, 1, 40, 70, 64), torch.zeros(1, 1, 40, 70, device=DEVICE)]
    found = gradients(partial(clearattn.attention, precision="exact"), inputs)
    (reason,) = clearattn.report().fallbacks
    assert FAULTS[fault] in reason and clearattn.report().calls.total() == 1
    for ours, wanted in zip(found, gradients(reference_attention, [x.double() for x in inputs]), strict=True):
        assert head_errors(ours, wanted).max() <= GRADIENT_BOUNDS["exact"]


def test_broken_sparse_kernels_leave_the_call_dense(break_kernels, caplog):
    break_kernels(lambda config: config.piece and not config.planning, writes_wrong_numbers)
    q, k, v = make_qkv(1, 1, 40, 300, 64)
    out = clearattn.sparse_attention(q, k, v, precision="exact", regroup=False)
    assert head_errors(out, reference_attention(q, k, v)).max() <= ERROR_BOUNDS["exact"]
    assert [route.split()[0] for route in clearattn.report().routes] == ["exact"] and "wrong numbers" in caplog.text


def test_one_configuration_that_does_not_compile_affects_no_other(break_kernels, caplog):
    break_kernels(lambda config: config.banded, does_not_compile)
    q, k, v = make_qkv(1, 1, 40, 40, 64)
    out = clearattn.attention(q, k, v, is_causal=True)
    assert head_errors(out, reference_attention(q, k, v, is_causal=True)).max() <= ERROR_BOUNDS["auto"]
    assert clearattn.report(reset=True).fallbacks.total() == 1 and "ptxas fatal" in caplog.text
    assert attend("exact").calls


def test_running_out_of_memory_does_not_condemn_the_kernels(break_kernels):
    def out_of_memory():
        raise torch.OutOfMemoryError

    break_kernels(lambda config: True, out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        attend("exact")
    break_kernels(lambda config: False, out_of_memory)
    assert attend("exact").calls
