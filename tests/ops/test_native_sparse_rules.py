"""Native Sparse Attention's choice of blocks, its edge cases and its errors. In float64 torch serves the branches."""

import random

import clearattn
import pytest
import torch
from clearattn import native_sparse_attention
from clearattn.ops import nsa_choice
from harness import DEVICE
from nsa_definition import Definition


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE)


def make_inputs(tokens, heads=4, kv_heads=2, batch=1):
    torch.manual_seed(tokens)
    inputs = {
        name: randn(batch, count, tokens, 8) for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    }
    gates = {name: randn(batch, heads, tokens).sigmoid() for name in ("g_cmp", "g_slc", "g_swa")}
    return inputs | gates | dict(block_size=16, window_size=5)


def random_call(seed):
    pick = random.Random(seed).choice
    tokens, stride = pick([1, 3, 15, 16, 17, 32, 47, 96, 130, 161]), pick([1, 4, 16, 16])
    call = make_inputs(tokens, *pick([(1, 1), (6, 2), (2, 2)]), batch=pick([1, 2]))
    call |= dict(convention=pick(["fla", "lucidrains"]), is_causal=pick([True, True, False]), compress_stride=stride)
    call |= dict(window_size=pick([0, 1, 20, 1000]), scale=pick([None, 0.2, -0.2]), block_counts=pick([3, 4, 6, 99]))
    if pick([True, False]):
        memory = pick([0, 1, 3])
        shape = *call["k"].shape[:2], memory + pick([tokens, tokens + stride - 1]) // stride, 8
        call |= dict(memory_tokens=memory, q_cmp=randn(*call["q"].shape), k_cmp=randn(*shape), v_cmp=randn(*shape))
    if pick([True, False, False]):
        call["block_counts"] = torch.randint(3, 7, call["k"].shape[:3]).to(DEVICE)
    return call


def as_sets(indices, blocks):
    return (indices[..., None] == torch.arange(blocks, device=DEVICE)).any(-2)


@pytest.mark.parametrize("seed", range(80))
def test_random_calls_choose_the_best_blocks_and_follow_the_definition(seed, monkeypatch):
    monkeypatch.setattr(nsa_choice, "CHUNK_SCORES", 1000)
    call = random_call(seed)
    out, indices = native_sparse_attention(**call, return_indices=True)
    definition = Definition(**call)
    worth = definition.worth()
    rank = worth.argsort(descending=True, stable=True).argsort()
    best = (rank < torch.as_tensor(call["block_counts"], device=DEVICE)[..., None]) & (worth > -torch.inf)
    if call["convention"] == "lucidrains" and (call["is_causal"] or worth.shape[2] < 16):
        best |= as_sets(definition.position[:, None] // 16, worth.shape[3])
    assert torch.equal(as_sets(indices, worth.shape[3]), best)
    torch.testing.assert_close(out, definition.output(indices))


def last_list(**call):
    return native_sparse_attention(**call, return_indices=True)[1][0, 0, -1].tolist()


def test_fla_takes_the_own_block_then_the_previous_then_the_first_and_16_in_all():
    chosen = last_list(**make_inputs(320))
    assert chosen[:3] == [19, 18, 0] and len(set(chosen)) == 16
    assert last_list(**make_inputs(320), block_counts=1) == [19]


def test_fla_lets_a_block_just_completed_take_a_heads_probability():
    """One head favours block 1 until it sees block 4, at token 79. The other mildly favours block 2."""
    q = torch.eye(2, dtype=torch.float64, device=DEVICE)[None, :, None].expand(1, 2, 80, 2)
    k_cmp = torch.tensor([[[[0, 0], [5, 0], [0, 1], [0, 0], [20, 0]]]]).to(q)
    call = dict(k_cmp=k_cmp, v_cmp=k_cmp, block_size=16, block_counts=4, scale=1, return_indices=True)
    _, indices = native_sparse_attention(q, q[:, :1], q[:, :1], **call)
    assert indices[0, 0, 78:, 3].tolist() == [1, 2]


def test_lucidrains_drops_a_block_that_is_far_behind_the_best():
    q, k = torch.ones(2, 1, 1, 49, 1, dtype=torch.float64, device=DEVICE)
    k_cmp = torch.tensor([0.0, 24.0, 2.0]).to(k).view(1, 1, 3, 1)
    call = dict(q=q, k=k, v=k, k_cmp=k_cmp, v_cmp=k_cmp, block_size=16, block_counts=3, convention=" Lucidrains ")
    assert last_list(**call) == [1, 2, -1, 3]


@pytest.mark.parametrize("convention", ["fla", "lucidrains"])
def test_later_tokens_change_neither_the_choice_nor_the_output(convention):
    call = make_inputs(120) | dict(block_counts=4, convention=convention, compress_stride=8, return_indices=True)
    before = native_sparse_attention(**call)
    for name in "qkv":
        call[name][:, :, 101:] *= -50
    for was, now in zip(before, native_sparse_attention(**call), strict=True):
        torch.testing.assert_close(was[:, :, :101], now[:, :, :101])


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("offsets", [[0, 190], [3, 3, 90, 107, 177, 185], [5, 5]])
def test_packed_sequences_are_each_as_if_alone(offsets, is_causal):
    call = make_inputs(190) | dict(block_counts=4, is_causal=is_causal, return_indices=True)
    for name in "qkv":
        call[name][:, :, offsets[-1] :] = torch.nan
    out, indices = native_sparse_attention(**call, cu_seqlens=torch.tensor(offsets, device=DEVICE))
    expected, chosen = torch.zeros_like(out), torch.full_like(indices, -1)
    for rows in map(slice, offsets, offsets[1:]):
        part = {name: x[:, :, rows] if torch.is_tensor(x) else x for name, x in call.items()}
        expected[:, :, rows], lists = native_sparse_attention(**part)
        chosen[:, :, rows, : lists.shape[3]] = lists
    assert torch.equal(indices, chosen)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("convention", ["fla", "lucidrains"])
def test_returned_indices_can_be_given_back_or_cut_short(convention):
    call = make_inputs(120) | dict(convention=convention)
    out, indices = native_sparse_attention(**call, block_counts=5, return_indices=True)
    assert torch.equal(native_sparse_attention(**call, block_indices=indices), out)
    fewer = native_sparse_attention(**call, block_counts=4)
    assert torch.equal(native_sparse_attention(**call, block_indices=indices, block_counts=4), fewer)


def test_a_query_that_selects_nothing_has_zero_output_and_gradients():
    q, k, v = (make_inputs(20)[name].requires_grad_() for name in "qkv")
    scales = randn(1, 2, 20, 2).requires_grad_()
    out = native_sparse_attention(q, k, v, block_indices=torch.full_like(scales, -1).int(), block_scales=scales)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v, scales))))


@pytest.mark.parametrize("shape", [dict(tokens=0), dict(tokens=40, batch=0)])
def test_empty_inputs(shape):
    call = make_inputs(**shape)
    assert native_sparse_attention(**call).shape == call["q"].shape


def test_autocast_casts_the_compressed_inputs_too():
    call = {name: x.float() if torch.is_tensor(x) else x for name, x in make_inputs(6, 1, 1).items()}
    call |= dict(q_cmp=call["q"], k_cmp=call["k"][:, :, :3], v_cmp=call["v"][:, :, :3], compress_stride=2)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert native_sparse_attention(**call).dtype == torch.bfloat16
    assert clearattn.report().calls.total() == 3 and not clearattn.report().fallbacks


def test_one_compiled_graph_serves_many_lengths():
    torch.compiler.reset()
    graphs = []
    count = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(native_sparse_attention, fullgraph=True, backend=count)
    for tokens in (100, 120, 140, 170, 250):
        call = make_inputs(tokens) | dict(block_counts=4)
        torch.testing.assert_close(compiled(**call), native_sparse_attention(**call))
    assert len(graphs) == 2  # the first length, then any


def test_packed_sequences_compile_with_graph_breaks():
    torch.compiler.reset()
    call = make_inputs(60) | dict(cu_seqlens=torch.tensor([0, 20, 60]))
    compiled = torch.compile(native_sparse_attention, backend="eager")
    torch.testing.assert_close(compiled(**call), native_sparse_attention(**call))


def lists(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(k=randn(1, 2, 50, 8), v=randn(1, 2, 50, 8)), ValueError, "k must have q's 40 tokens"),
        (dict(g_cmp=randn(1, 40, 4)), ValueError, r"g_cmp must have shape \(1, 4, 40\) in layout HND"),
        (dict(g_slc=0.5), TypeError, "g_slc must be a tensor"),
        (dict(g_swa=lists(1, 4, 40)), TypeError, "g_swa must hold floating-point"),
        (dict(g_swa=None), ValueError, "window_size=5 needs its gate"),
        (dict(window_size=None), ValueError, "g_swa needs a window_size"),
        (dict(window_size=-1), ValueError, "window_size must be a whole number"),
        (dict(block_size=24), ValueError, "block_size must be a multiple of 16"),
        (dict(compress_stride=3), ValueError, "compress_stride must divide block_size"),
        (dict(convention="paper"), ValueError, "convention must be"),
        (dict(block_counts=2.5), ValueError, "block_counts must be a whole number"),
        (dict(block_counts=lists(1, 40, 2)), ValueError, r"block_counts must be .* \(1, 2, 40\)"),
        (dict(block_indices=lists(1, 40, 2, 3)), ValueError, r"block_indices must be .* \(1, 2, 40\)"),
        (dict(block_indices=randn(1, 2, 40, 3)), TypeError, "block_indices must hold whole"),
        (dict(block_scales=randn(1, 2, 40, 3)), ValueError, "block_scales needs"),
        (dict(block_indices=lists(1, 2, 40, 2), block_scales=randn(1, 2, 40, 3)), ValueError, "block_scales must"),
        (dict(memory_tokens=1), ValueError, "memory_tokens counts"),
        (dict(k_cmp=randn(1, 2, 2, 8)), TypeError, "v_cmp must be a tensor"),
        (dict(k_cmp=randn(1, 2, 4, 8), v_cmp=randn(1, 2, 4, 8)), ValueError, r"k_cmp must have shape \(1, 2, 2, 8\)"),
        (dict(q_cmp=randn(1, 4, 40, 8).half()), TypeError, "q_cmp must have q's dtype"),
        (dict(cu_seqlens=[0, 30, 20]), ValueError, "cu_seqlens must be cumulative"),
        (dict(cu_seqlens=[0, 41]), ValueError, "cu_seqlens must lie between"),
        (dict(cu_seqlens=[0]), ValueError, "cu_seqlens must have one entry more"),
        (make_inputs(40, batch=2) | dict(cu_seqlens=[0, 40]), ValueError, "cu_seqlens needs a batch of 1"),
        (dict(cu_seqlens=[0, 40], k_cmp=randn(1, 2, 2, 8), v_cmp=randn(1, 2, 2, 8)), ValueError, "cannot be combined"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(change, error, message):
    with pytest.raises(error, match=message):
        native_sparse_attention(**make_inputs(40) | change)
    assert not clearattn.report().calls and not clearattn.report().fallbacks
