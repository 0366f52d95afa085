"""`sageattn` and `sageattn_varlen` take SageAttention's arguments, and drop none."""

import clearattn
import pytest
import torch
from clearattn import sageattn, sageattn_varlen
from clearattn.ops.precision import GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention


def inputs(device, queries=20, keys=27):
    torch.manual_seed(0)
    return [
        torch.randn(1, heads, length, 64).to(device, torch.float16)
        for heads, length in ((2, queries), (1, keys), (1, keys))
    ]


def assert_right(out, expected):
    assert head_errors(out, expected).max() < 0.03
    report = clearattn.report(reset=True)
    assert report.calls and not report.fallbacks


def test_positional_arguments_are_in_sageattentions_order(device):
    q, k, v = inputs(device)
    out, lse = sageattn(*(x.transpose(1, 2) for x in (q, k, v)), "NHD", True, 0.2, True)
    assert_right(out.transpose(1, 2), reference_attention(q, k, v, is_causal=True, scale=0.2))
    scores = (0.2 * q.float() @ k.float().mT).masked_fill(torch.ones(20, 27, device=device).triu(1).bool(), -torch.inf)
    torch.testing.assert_close(lse, scores.logsumexp(-1), atol=0.01, rtol=0)


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_a_mask_and_torchs_scale_are_honoured(precision, device):
    q, k, v = inputs(device)
    mask = (torch.rand(1, 1, 1, 27) < 0.5).to(device)
    out = sageattn(q, k, v, attn_mask=mask, scale=0.05, precision=precision, pv_accum_dtype="fp32", smooth_k=False)
    assert_right(out, reference_attention(q, k, v, mask, scale=0.05))


def test_it_can_stand_in_for_torchs_function_even_where_it_falls_back(device, monkeypatch):
    q, k, v = (x.float() for x in inputs(device))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sageattn)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False)
    assert head_errors(out, reference_attention(q, k, v)).max() < 0.001
    assert clearattn.report().fallbacks.total() == 1


@pytest.mark.parametrize("masked", [False, True])
def test_varlen_keeps_sequences_apart(masked, device):
    q, k, v = inputs(device)
    query_edges, key_edges = [0, 7, 7, 20], [0, 12, 15, 27]
    mask = (torch.rand(20, 27) < 0.7).to(device) if masked else None
    allowed = torch.block_diag(torch.ones(7, 12).tril(), torch.ones(0, 3), torch.ones(13, 12).tril()).bool().to(device)
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    edges = [torch.tensor(edges, dtype=torch.int32, device=device) for edges in (query_edges, key_edges)]
    out = sageattn_varlen(*packed, *edges, 13, 12, True, 0.2, True, attn_mask=mask, precision="int8")
    expected = reference_attention(q, k, v, allowed & mask if masked else allowed, scale=0.2)
    assert_right(out.transpose(0, 1)[None], expected)


@pytest.mark.parametrize("entry", ["sageattn", "varlen", "masked varlen"])
def test_gradients_come_from_our_backward_pass(entry, device):
    qkv = [x.requires_grad_() for x in inputs(device)]
    mask = None if entry == "varlen" else (torch.rand(20, 27) < 0.7).to(device)
    if entry == "sageattn":
        out = sageattn(*qkv, attn_mask=mask, precision="int8")
    else:
        edges = [torch.tensor([0, tokens], dtype=torch.int32, device=device) for tokens in (20, 27)]
        packed = [x[0].transpose(0, 1) for x in qkv]
        out = sageattn_varlen(*packed, *edges, 20, 27, attn_mask=mask, precision="int8").transpose(0, 1)[None]
    d_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, qkv, d_out)
    report = clearattn.report()
    assert report.routes["backward (16-bit)"] == 1 and not report.fallbacks

    doubles = [x.detach().double().requires_grad_() for x in qkv]
    reference = torch.nn.functional.scaled_dot_product_attention(*doubles, mask, enable_gqa=True)
    for gradient, expected in zip(gradients, torch.autograd.grad(reference, doubles, d_out.double()), strict=True):
        assert head_errors(gradient, expected).max() < GRADIENT_BOUNDS["int8"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_layout": "BHSD"}, "tensor_layout"),
        ({"tensor_layout": torch.ones(20, 27)}, "attn_mask="),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"window_size": 4}, "window_size"),
        ({"sm_scale": 0.1, "scale": 0.2}, "sm_scale"),
    ],
)
def test_an_argument_we_cannot_honour_is_refused_by_name(options, named, device):
    with pytest.raises((TypeError, ValueError), match=named):
        sageattn(*inputs(device), **options)


@pytest.mark.parametrize(
    ("key_edges", "mask_shape", "named"),
    [([0, 27], (20, 26), "attn_mask"), ([0, 28], (20, 27), "cu_seqlens_k"), ([0, 5, 27], (20, 27), "cu_seqlens_k")],
)
def test_masked_varlen_refuses_shapes_that_disagree(key_edges, mask_shape, named, device):
    packed = [x[0].transpose(0, 1) for x in inputs(device)]
    edges = [torch.tensor(edges, dtype=torch.int32, device=device) for edges in ([0, 20], key_edges)]
    with pytest.raises(ValueError, match=named):
        sageattn_varlen(*packed, *edges, 20, 27, attn_mask=torch.ones(mask_shape, dtype=torch.bool, device=device))
