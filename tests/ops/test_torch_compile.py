"""`torch.compile(fullgraph=True)` keeps our kernels, and gives what an eager call gives."""

import clearattn
import pytest
import torch
from harness import DEVICE, make_qkv
from torch._dynamo.testing import CompileCounterWithBackend

CALLS = {
    "dense": lambda q, k, v, lens: clearattn.attention(q, k, v),
    "int8, masked": lambda q, k, v, lens: clearattn.attention(q, k, v, k[..., None, :, 0] > 0, precision=" INT8"),
    "lengths, window, lse": lambda q, k, v, lens: clearattn.attention(
        q, k, v, kv_lens=lens[1:], q_lens=[20, 3], window=(5, 2), scale=0.2, return_lse=True
    ),
    "NHD, causal": lambda q, k, v, lens: clearattn.attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), layout="NHD", is_causal=True
    ),
    "packed": lambda q, k, v, lens: clearattn.attention_varlen(
        *(x[0].transpose(0, 1) for x in (q, k, v)), lens, lens, return_lse=True
    ),
}


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["kernels", "torch"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_compiled_equals_eager(call, dtype):
    inputs = *make_qkv(2, 1, 20, 20, 64, dtype=dtype), torch.tensor([0, 7, 20], device=DEVICE)
    expected = call(*inputs)
    eager = clearattn.report(reset=True)
    result = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert clearattn.report() == eager and bool(eager.calls) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_inductor_is_told_the_real_strides(layout):
    """Inductor asserts at run time that each custom op's output has the strides that were traced."""

    def block(q, k, v):
        return clearattn.attention(q, k, v, precision="exact")

    compiled = torch.compile(block, fullgraph=True, dynamic=False)
    for dtype in (torch.float16, torch.float32):
        q, k, v = make_qkv(2, 2, 9, 12, 64, value_size=32, dtype=dtype, layout=layout)
        assert torch.equal(compiled(q, k, v), block(q, k, v))
    ran = clearattn.report()
    assert (ran.calls.total(), ran.fallbacks.total()) == (2, 2)


def test_a_new_length_is_not_traced_again():
    def block(q, k, v):
        return clearattn.attention(q, k, v)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    traces = set()  # torch 2.11 takes two attempts at the first call
    for queries, keys in [(9, 12), (33, 70), (150, 21)]:
        q, k, v = (x.contiguous() for x in make_qkv(1, 2, queries, keys, 64))
        assert torch.equal(compiled(q, k, v), block(q, k, v))
        traces.add(counter.frame_count)
    assert len(traces) == 1 and clearattn.report().calls.total() == 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["kernels", "torch"])
def test_gradients_pass_through_a_compiled_call(dtype):
    def loss(q, k, v):
        return clearattn.attention(q, k, v, kv_lens=[5]).float().square().sum()

    inputs = [x.contiguous().requires_grad_() for x in make_qkv(1, 2, 9, 12, 64, dtype=dtype)]
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    gradients = torch.autograd.grad(compiled(*inputs), inputs)
    assert all(gradient.any() for gradient in gradients)
    torch.testing.assert_close(gradients, torch.autograd.grad(loss(*inputs), inputs))
