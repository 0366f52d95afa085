"""Sparse calls that do skip keys. Their answer is an approximation, so these tests go by what has to hold for any."""

from functools import partial

import clearattn
import pytest
import torch
from entry_points import ON_GPU, gaussian, gaussian_qkv
from harness import key_mask, make_qkv, spell

SHAPE = (2, 2, 1000, 4000) if ON_GPU else (2, 1, 20, 460)
attend = partial(clearattn.sparse_attention, density=0.2, precision="int8")


@pytest.fixture(autouse=True)
def keys_were_skipped():
    yield
    ran = clearattn.report()
    assert not ran.fallbacks and ran.density < 0.6, ran


def test_summaries_of_huge_values_and_of_a_zero_channel():
    q, k, v = make_qkv(*SHAPE, 128)
    v.fill_(131072)[..., 5] = 0
    assert torch.equal(attend(q, k, v), v[:, :, :1].expand_as(q))


def test_left_padding_and_gaps_stay_out_of_the_summaries():
    q, k, v = make_qkv(*SHAPE, 128)
    visible = spell(key_mask(SHAPE[3], slice(0, 70), slice(20, 40)), "bool")
    clean = attend(q, k, v, visible)
    assert torch.equal(
        attend(q, k.masked_fill(~visible.mT, torch.nan), v.masked_fill(~visible.mT, 1000), visible), clean
    )


@pytest.mark.gpu
def test_a_cuda_graph_chooses_anew():
    inputs = gaussian_qkv(*SHAPE)
    attend(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*inputs)
    torch._foreach_copy_(inputs, [gaussian(*x.shape, seed=seed) for seed, x in enumerate(inputs, 3)])
    graph.replay()
    assert torch.equal(out, attend(*inputs))
