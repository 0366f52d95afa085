"""Side streams, CUDA graphs, a second GPU and torch.compile: each gives what a plain call gives, bit for bit."""

import clearattn
import pytest
import torch
from entry_points import ON_GPU, assert_served, both_passes, check, gaussian, gaussian_qkv
from harness import DEVICE


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_side_stream_that_is_still_making_the_inputs(entry):
    q, k, v = gaussian_qkv(1, 4, 1024, 1024)
    expected, attend, upstream = check(entry, q, k, v), entry.bind(q, k), entry.upstream(q, v)
    late = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake this, and read NaN
        torch._foreach_copy_(late, [q, k, v])
        results = both_passes(attend, late, upstream)
    torch.cuda.synchronize()
    assert_equal(results, expected)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values(entry):
    q, k, v = gaussian_qkv(1, 4, 1024, 1024)
    attend, upstream = entry.bind(q, k), entry.upstream(q, v)
    both_passes(attend, (q, k, v), upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(attend, (q, k, v), upstream)
    assert_served(entry)
    for seed in (3, 6):
        torch._foreach_copy_([q, k, v], [gaussian(*q.shape, seed=seed + n) for n in range(3)])
        graph.replay()
        assert_equal(results, check(entry, q, k, v))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(entry):
    check(entry, *(x.to("cuda:1") for x in gaussian_qkv(1, 2, 256, 256)))
    assert torch.cuda.current_device() == 0


def test_a_full_graph_holds_both_passes(entry):
    torch.compiler.reset()
    q, k, v = gaussian_qkv(1, 1, 256 if ON_GPU else 10, 150)
    attend, upstream = entry.bind(q, k), entry.upstream(q, v)
    results = both_passes(torch.compile(attend, fullgraph=True, backend="aot_eager"), (q, k, v), upstream)
    assert_served(entry)
    assert_equal(results, both_passes(attend, (q, k, v), upstream))


@pytest.mark.gpu
def test_a_compiled_block_with_float16_accumulation(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    torch.manual_seed(0)
    project = torch.nn.Linear(64, 3 * 24 * 128, device=DEVICE, dtype=torch.float16)

    def block(x):
        q, k, v = project(x).unflatten(2, (3, 24, 128)).unbind(2)
        return clearattn.attention(q, k, v, layout="NHD", precision="int8").flatten(2)

    x = gaussian(1, 512, 64, dtype=torch.float16)
    with torch.no_grad():
        compiled, eager = torch.compile(block, fullgraph=True)(x).float(), block(x).float()
    assert clearattn.report().calls.total() == 2 and not clearattn.report().fallbacks
    assert (compiled - eager).norm() <= 0.03 * eager.norm()
