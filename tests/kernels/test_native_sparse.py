"""Native Sparse Attention on our kernels: the output and every gradient, against its float64 definition."""

from itertools import pairwise

import clearattn
import pytest
import torch
from clearattn import native_sparse_attention
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors
from harness import DEVICE, gradients, make_qkv
from nsa_definition import Definition

GATES = "g_cmp", "g_slc", "g_swa"


def make_inputs(tokens, heads=2, kv_heads=1, batch=1, size=32, gates=GATES, **options):
    torch.manual_seed(tokens)
    inputs = dict(zip("qkv", make_qkv(batch, heads, tokens, tokens, size, kv_heads=kv_heads, **options), strict=True))
    return inputs | {name: torch.randn(batch, heads, tokens).sigmoid().to(inputs["q"]) for name in gates}


def learned_compression(inputs, entries):
    q, k, v = (inputs[name] for name in "qkv")
    compressed = {"k_cmp": k, "v_cmp": v}
    compressed = {name: torch.randn(*x.shape[:2], entries, x.shape[3]).to(x) for name, x in compressed.items()}
    return compressed | {"q_cmp": torch.randn(q.shape).to(q)}


def check(inputs, passes=3, define=None, layout="HND", precision="exact", function=native_sparse_attention, **options):
    """Differentiates in all `inputs`. Fails unless our kernels served `passes` calls in each direction."""
    results = {}

    def attend(*tensors):
        swap = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
        named = {name: x if name == "block_scales" else swap(x) for name, x in zip(inputs, tensors, strict=True)}
        out, results["indices"] = function(**named, **options, layout=layout, precision=precision, return_indices=True)
        return results.setdefault("ours", swap(out))

    def by_definition(*tensors):
        named = dict(zip(inputs, tensors, strict=True)) | options
        out = define(named, results["indices"]) if define else Definition(**named).output(results["indices"])
        return results.setdefault("expected", out)

    clearattn.report(reset=True)
    ours = gradients(attend, inputs.values())
    ran = clearattn.report()
    assert not ran.fallbacks and ran.routes["backward (16-bit)"] == passes and ran.calls.total() == 2 * passes, ran
    expected = gradients(by_definition, [x.double() for x in inputs.values()])
    assert results["ours"].dtype == inputs["q"].dtype and results["ours"].shape == results["expected"].shape
    assert head_errors(results["ours"], results["expected"]).max() <= ERROR_BOUNDS[precision]
    for name, found, wanted in zip(inputs, ours, expected, strict=True):
        assert head_errors(found, wanted).max() <= GRADIENT_BOUNDS[precision], name
    return ran


@pytest.mark.parametrize(("layout", "dtype"), [("HND", torch.bfloat16), ("NHD", torch.float16)])
def test_three_branches_with_chosen_blocks(layout, dtype):
    inputs = make_inputs(83, heads=3, dtype=dtype, layout=layout)
    check(inputs, layout=layout, block_size=16, block_counts=4, window_size=20)


def test_grouped_heads_in_a_batch_with_a_value_size_of_their_own():
    inputs = make_inputs(21, heads=4, kv_heads=2, batch=2, value_size=16)
    check(inputs, block_size=16, compress_stride=2, window_size=5, scale=0.3)


def test_precision_reaches_the_window():
    ran = check(make_inputs(40), precision="int8", block_size=16, compress_stride=4, window_size=30)
    assert sum(count for route, count in ran.routes.items() if route.startswith("int8")) == 1


@pytest.mark.parametrize(
    ("convention", "is_causal", "memory"), [("lucidrains", True, 2), ("lucidrains", False, 1), ("fla", True, 1)]
)
def test_learned_compression_with_memory_tokens(convention, is_causal, memory):
    inputs = make_inputs(54)
    inputs |= learned_compression(inputs, memory + 54 // 4)
    options = dict(block_size=16, compress_stride=4, block_counts=2, window_size=9, memory_tokens=memory)
    check(inputs, convention=convention, is_causal=is_causal, **options)


def test_given_lists_with_counts_and_every_kind_of_bad_index():
    inputs = make_inputs(45, gates=["g_slc"])
    indices, counts = torch.randint(-2, 5, (1, 1, 45, 4)).to(DEVICE), torch.randint(0, 5, (1, 1, 45)).to(DEVICE)
    used = indices.masked_fill(torch.arange(4, device=DEVICE) >= counts[..., None], -1)
    define = lambda named, _: Definition(**named).output(used)  # noqa: E731
    check(inputs, 1, define, block_indices=indices, block_counts=counts, block_size=16)


@pytest.mark.parametrize("lists", [1, 2], ids=["shared", "a list for each query head"])
def test_block_scales_get_gradients(lists):
    inputs = make_inputs(35, gates=[]) | {"block_scales": 0.5 + torch.rand(1, lists, 35, 2).to(DEVICE)}
    indices = torch.randint(-1, 2, (1, lists, 35, 2)).to(DEVICE)
    check(inputs, 1, block_indices=indices, block_size=16, convention="lucidrains")


def test_a_sequence_shorter_than_a_block_has_no_compressed_branch():
    check(make_inputs(11), 2, window_size=4)


def test_packed_sequences_do_not_see_each_other():
    offsets = [2, 32, 32, 49, 56]

    def define(named, indices):
        out = torch.zeros_like(named["q"])
        for start, stop in pairwise(offsets):
            part = {name: x[:, :, start:stop] if torch.is_tensor(x) else x for name, x in named.items()}
            out[:, :, start:stop] = Definition(**part).output(indices[:, :, start:stop])
        return out

    check(make_inputs(58), 6, define, block_size=16, compress_stride=4, window_size=6, cu_seqlens=offsets)


def test_it_compiles_into_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(
        native_sparse_attention, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    check(make_inputs(36), function=compiled, block_size=16, compress_stride=4, block_counts=2, window_size=7)


@pytest.mark.gpu
@pytest.mark.parametrize("convention", ["fla", "lucidrains"])
def test_the_sizes_of_a_real_model(convention):
    inputs = make_inputs(2043, heads=16, kv_heads=2, batch=2, size=128, layout="NHD")
    check(inputs, layout="NHD", window_size=512, convention=convention)


@pytest.mark.gpu
def test_memory_is_linear_in_length():
    def peak(tokens):
        q = torch.randn(1, 16, tokens, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        native_sparse_attention(q, q[:, :1], q[:, 1:2], *[q[..., 0]] * 3, window_size=512).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(2**18) <= 4.4 * peak(2**16)
    assert not clearattn.report().fallbacks
