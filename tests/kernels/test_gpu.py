"""Promises about how the kernels use a GPU."""

import clearattn
import pytest
import torch
from clearattn.kernels import launch
from clearattn.ops import support
from harness import DEVICE, check, make_qkv, run

pytestmark = pytest.mark.gpu


def test_no_call_waits_for_the_gpu(kernel):
    q, k, v = make_qkv(2, 2, 300, 300, 64)
    options = {"attn_mask": torch.rand(2, 1, 1, 300, device=DEVICE) > 0.3, "precision": kernel.precision}
    expected = clearattn.attention(q, k, v, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = clearattn.attention(q[:, :, :299], k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not clearattn.report().fallbacks
    torch.testing.assert_close(out, expected[:, :, :299], rtol=0, atol=0.1)


def test_a_new_length_compiles_nothing(kernel):
    check(kernel, *make_qkv(1, 2, 300, 300, 64))
    compiled = len(launch.loaded_kernels)
    for batch, heads, queries, keys in [(1, 1, 256, 256), (3, 16, 1, 1024), (2, 5, 1001, 503)]:
        check(kernel, *make_qkv(batch, heads, queries, keys, 64, layout="NHD"), guard_may_act=queries == 1)
    assert len(launch.loaded_kernels) == compiled


def test_a_cuda_graph_replays_on_new_values_guard_included(kernel):
    q, k, v = make_qkv(1, 4, 1024, 1024, 128)
    run(kernel, q, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = clearattn.attention(q, k, v, precision=kernel.precision)
    k.normal_()
    q[:, 2] *= 30
    clearattn.report(reset=True)
    graph.replay()
    assert clearattn.report().guarded_heads == (kernel.precision != "exact")
    assert torch.equal(out, check(kernel, q, k, v, guard_may_act=True))


def test_calls_repeat_bit_for_bit_on_a_side_stream(kernel):
    q, k, v = make_qkv(2, 12, 2000, 2000, 128)
    expected = check(kernel, q, k, v)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outs = [clearattn.attention(q, k, v, precision=kernel.precision) for _ in range(30)]
    stream.synchronize()
    assert all(torch.equal(out, expected) for out in outs)


def test_hopper_runs_its_own_kernel():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    assert support.describe_device(torch.empty(0, device=DEVICE).device).count("Hopper kernel") == 2
