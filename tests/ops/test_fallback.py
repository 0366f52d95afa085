"""What the kernels cannot serve goes to torch: counted, explained, and with the same promises."""

import logging
from functools import partial

import clearattn
import pytest
import torch
import torch.nn.functional as F
from clearattn.ops import fallback
from clearattn.ops.reference import attention_by_definition, head_errors, reference_attention
from harness import DEVICE, gradients, make_qkv

KEYS = torch.arange(12, device=DEVICE)
SHOWN = (KEYS > 1) & (KEYS < 9)
# Each hides keys 9 to 11, at least, from all 9 queries.
HIDING = {
    "boolean": {"attn_mask": SHOWN},
    "-inf": {"attn_mask": torch.where(SHOWN, 0.1 * KEYS, -torch.inf)},
    "-10000": {"attn_mask": torch.where(SHOWN, 0.0, -10000.0)},
    "lowest": {"attn_mask": torch.where(SHOWN, 0.0, torch.finfo(torch.float32).min)},
    "lengths": {"kv_lens": [9, 4], "q_lens": [9, 6]},
    "causal": {"is_causal": True},
    "window": {"window": (2, 0)},
    "causal and boolean": {"is_causal": True, "attn_mask": SHOWN},
}


def float32_qkv():
    return make_qkv(2, 4, 9, 12, 16, kv_heads=2, value_size=24, dtype=torch.float32)


def assert_fell_back(reason, calls=1):
    ran = clearattn.report()
    assert not ran.calls and list(ran.fallbacks.values()) == [calls]
    assert reason in next(iter(ran.fallbacks)) and reason in str(ran)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "reason"),
    [
        (torch.float32, 64, 64, "float32"),
        (torch.float64, 64, 64, "float64"),
        (torch.bfloat16, 512, 512, "head size is over 256"),
        (torch.float16, 64, 264, "head size is over 256"),
    ],
)
def test_it_is_counted_and_explained(dtype, size, value_size, reason):
    q, k, v = make_qkv(1, 2, 9, 77, size, value_size=value_size, dtype=dtype)
    for _ in range(2):
        out = clearattn.attention(q, k, v)
    assert_fell_back(reason, calls=2)
    assert out.dtype == dtype and out.device == q.device
    assert head_errors(out, reference_attention(q, k, v)).max() < 0.005


def test_a_reason_is_logged_once(caplog, first_call):
    with caplog.at_level(logging.WARNING, "clearattn"):
        for _ in range(3):
            clearattn.attention(*float32_qkv())
    assert ["float32" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("options", HIDING.values(), ids=HIDING)
def test_hidden_keys_have_no_effect(options, junk, return_lse):
    q, k, v = float32_qkv()
    expected, expected_lse = attention_by_definition(q, k, v, **options)
    k[:, :, 9:] = v[:, :, 9:] = junk
    result = clearattn.attention(q, k, v, return_lse=return_lse, **options)
    assert_fell_back("float32")
    torch.testing.assert_close(result, (expected.float(), expected_lse.float()) if return_lse else expected.float())


@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_row_with_no_visible_key_is_zero(hidden):
    q, k, v = float32_qkv()
    mask = torch.full((9, 12), hidden, device=DEVICE)
    mask[:4] = 1
    q[:, :, 4:] = torch.nan
    out = clearattn.attention(q, k, v, mask)
    _, lse = clearattn.attention(q, k, v, mask, return_lse=True)
    assert_fell_back("float32", calls=2)
    assert (out[:, :, 4:] == 0).all() and (lse[:, :, 4:] == -torch.inf).all()
    torch.testing.assert_close(out[:, :, :4], reference_attention(q[:, :, :4], k, v).float())


def test_a_nan_that_is_attended_to_stays():
    q, k, v = float32_qkv()
    v[0, 0, 3, 5] = torch.nan
    out = clearattn.attention(q, k, v, SHOWN)
    assert_fell_back("float32")
    assert out[0, :2, :, 5].isnan().all() and out.isnan().sum() == 2 * 9


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_inputs(batch, queries, keys):
    out = clearattn.attention(*make_qkv(batch, 2, queries, keys, 64))
    assert_fell_back("empty")
    assert out.shape == (batch, 2, queries, 64) and not out.any()


def test_views_at_odd_offsets():
    store = torch.randn(3, 6 * 4 * 64 * 64 + 4, device=DEVICE)
    q, k, v = (row[start : start - 4].view(6, 4, 64, 64) for start, row in enumerate(store, 1))
    out = clearattn.attention(q, k, v)
    assert_fell_back("float32")
    torch.testing.assert_close(out, reference_attention(q, k, v).float())


@pytest.mark.parametrize("options", [{}, HIDING["boolean"], HIDING["lengths"]], ids=["plain", "mask", "lengths"])
def test_more_heads_than_torchs_grid_holds(options, monkeypatch):
    shapes = []

    def attend(q, *rest, **options):
        shapes.append(q.shape[:2])
        return F.scaled_dot_product_attention(q, *rest, **options)

    monkeypatch.setattr(fallback, "GRID_LIMIT", 1)
    monkeypatch.setattr(fallback, "torch_attention", attend)
    out = clearattn.attention(*float32_qkv(), **options)
    assert shapes == [(1, 1)] * 8 and head_errors(out, reference_attention(*float32_qkv(), **options)).max() < 1e-5


@pytest.mark.parametrize("selected", [False, True], ids=["blocks", "selected"])
def test_blocks_keep_their_meaning(selected, monkeypatch):
    monkeypatch.setattr(fallback, "CHUNK_SCORES", 1000)
    inputs = make_qkv(1, 2, 40, 40, 16, kv_heads=1, dtype=torch.float32)
    tokens = torch.arange(40, device=DEVICE)
    blocks = tokens // 16
    if selected:
        indices = torch.stack([blocks, blocks, blocks - 9, blocks + 1], 1)[None, None]
        attend = partial(clearattn.selected_attention, block_indices=indices, block_size=16)
    else:
        diagonal = torch.eye(3, dtype=torch.bool, device=DEVICE)
        attend = partial(clearattn.block_attention, block_mask=diagonal, block_size=16, is_causal=True)
    define = partial(reference_attention, attn_mask=blocks[:, None] == blocks, is_causal=True)
    torch.testing.assert_close(attend(*inputs), define(*inputs).float())
    torch.testing.assert_close(gradients(attend, inputs), gradients(define, inputs), rtol=1e-3, atol=1e-4)
    assert_fell_back("float32", calls=2)


def test_packed_sequences_stay_apart():
    q, k, v = (x[:1] for x in float32_qkv())
    k[:, :, 10:] = v[:, :, 10:] = torch.nan
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    out, lse = clearattn.attention_varlen(*packed, [0, 3, 5, 8], [0, 4, 4, 10], return_lse=True)
    assert_fell_back("float32")
    mask = torch.zeros(9, 12, dtype=torch.bool, device=DEVICE)
    mask[:3, :4] = mask[5:8, 4:10] = True
    expected, expected_lse = attention_by_definition(q, k, v, mask)
    torch.testing.assert_close((out, lse), (expected[0].transpose(0, 1).float(), expected_lse[0].float()))


@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "learned bias"])
def test_gradients_match_torchs(masking):
    inputs = [x.contiguous().requires_grad_() for x in make_qkv(2, 4, 9, 12, 64, kv_heads=2, dtype=torch.float32)]
    options = {"none": {}, "causal": {"is_causal": True}, "boolean": {"attn_mask": SHOWN[None]}}.get(masking)
    if options is None:
        inputs.append(torch.randn(4, 9, 12, device=DEVICE, requires_grad=True))
    weights = torch.randn(2, 4, 9, 64, device=DEVICE)
    out = clearattn.attention(*inputs, **options or {})
    assert_fell_back("float32")
    wide = [x.detach().double().requires_grad_() for x in inputs]
    stock = F.scaled_dot_product_attention(*wide, enable_gqa=True, **options or {})
    gradients = torch.autograd.grad((out * weights).sum(), inputs)
    for ours, theirs in zip(gradients, torch.autograd.grad((stock * weights).sum(), wide), strict=True):
        assert (ours - theirs).norm() < 0.005 * theirs.norm()


@pytest.mark.parametrize("return_lse", [False, True])
def test_hidden_keys_do_not_reach_the_gradients(return_lse):
    q, k, v = float32_qkv()
    k[:, :, 9:] = v[:, :, 9:] = torch.nan
    inputs = [x.contiguous().requires_grad_() for x in (q, k, v)]
    result = clearattn.attention(*inputs, kv_lens=[9, 0], return_lse=return_lse)
    assert_fell_back("float32")
    gradients = torch.autograd.grad((result[0] if return_lse else result).sum(), inputs)
    assert all(gradient[0].any() and gradient.isfinite().all() and not gradient[1].any() for gradient in gradients)


def test_a_call_without_gradients_does_not_hide_them_from_the_next():
    q, k, v = (x.contiguous().requires_grad_() for x in make_qkv(1, 1, 9, 12, 64))
    with torch.no_grad():
        clearattn.attention(q, k, v)
    assert clearattn.report(reset=True).calls.total() == 1
    assert clearattn.attention(q, k, v).requires_grad


def test_torch_func_gets_torchs_gradients():
    q, k, v = make_qkv(1, 1, 9, 12, 64, dtype=torch.float16)
    clearattn.attention(q, k, v)
    clearattn.report(reset=True)
    found = torch.func.grad(lambda q: clearattn.attention(q, k, v).sum())(q)
    assert_fell_back("torch.func")
    assert head_errors(found, torch.func.grad(lambda q: reference_attention(q, k, v).sum())(q.double())).max() < 0.01


def test_autocast_brings_float32_to_the_kernels():
    q, k, v = make_qkv(1, 1, 9, 12, 64, dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = clearattn.attention(q, k, v)
    assert torch.equal(out, clearattn.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert clearattn.report().calls.total() == 2
