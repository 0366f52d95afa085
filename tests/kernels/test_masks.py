"""Every way of hiding a key."""

import pytest
import torch
from clearattn.ops.reference import reference_attention
from harness import (
    DEVICE,
    JUNK,
    SPELLINGS,
    assert_close,
    assert_junk_has_no_effect,
    check,
    key_mask,
    make_qkv,
    run,
    spell,
)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("length", "padded"), [(64, 31), (64, 32), (65, 0), (65, 1)])
def test_padding_at_a_tile_edge(kernel, layout, length, padded):
    q, k, v = make_qkv(1, 2, length, length, 64, layout=layout)
    check(kernel, q, k, v, spell(key_mask(length, slice(length - padded, None)), "bool"), layout)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_junk_under_padding_of_whole_tiles_and_holes(kernel, spelling, layout):
    visible = key_mask(450, slice(0, 300), slice(77, None), slice(20, 400, 3))
    q, k, v = make_qkv(3, 1, 40, 450, 64, layout=layout)
    junk = JUNK[:1] if layout == "HND" else JUNK[1:]
    assert_junk_has_no_effect(kernel, q, k, v, ~visible.mT, spell(visible, spelling), junk, layout=layout)


def test_junk_past_the_lengths(kernel):
    q, k, v = make_qkv(3, 1, 200, 300, 64)
    lengths = {"kv_lens": torch.tensor([300, 9, 0], device=DEVICE), "q_lens": torch.tensor([12, 200, 70])}
    q[0, :, 12:] = torch.nan
    hidden = torch.arange(300)[:, None] >= torch.tensor([300, 9, 0]).view(3, 1, 1, 1)
    assert_junk_has_no_effect(kernel, q, k, v, hidden, **lengths)


def test_junk_past_the_last_causal_query(kernel):
    q, k, v = make_qkv(1, 2, 150, 300, 64)
    assert_junk_has_no_effect(kernel, q, k, v, torch.arange(300)[:, None] >= 150, is_causal=True)


def test_junk_in_keys_that_a_full_mask_hides_from_every_row(kernel):
    q, k, v = make_qkv(1, 2, 70, 200, 64, kv_heads=1)
    visible = torch.rand(1, 2, 70, 200, generator=torch.Generator().manual_seed(0)) > 0.3
    visible[..., 50:140] = False
    assert_junk_has_no_effect(kernel, q, k, v, ~visible.any(1, True).any(2, True).mT, spell(visible, "bool"))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    "shape", [(), (150,), (70, 150), (2, 1, 150), (2, 1, 1, 150), (2, 1, 70, 1), (2, 2, 70, 150), (1, 2, 70, 150)]
)
def test_broadcast_shapes(kernel, shape, additive):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    mask = noise.masked_fill(noise < -0.5, -torch.inf).bfloat16() if additive else noise > -0.5
    check(kernel, *make_qkv(2, 2, 70, 150, 64), mask)


def test_a_mask_with_whole_tiles_visible_and_hidden(kernel):
    blocks = torch.arange(400) // 160
    check(kernel, *make_qkv(1, 1, 400, 400, 64), spell(blocks[:, None] == blocks, "bool"))


def test_a_transposed_float32_mask(kernel):
    check(kernel, *make_qkv(1, 2, 70, 150, 64), torch.randn(150, 70, device=DEVICE).T)


@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_a_row_with_no_key_is_zero(kernel, spelling):
    q, k, v = make_qkv(1, 2, 10, 10, 64)
    assert not check(kernel, q, k, v, spell(torch.zeros(10, 10, dtype=torch.bool), spelling)).any()
    check(kernel, q, k, v, spell(torch.ones(10, 10, dtype=torch.bool).tril(-3), spelling))


@pytest.mark.parametrize("spelling", ["-max", "-10000"])
def test_a_row_of_large_finite_biases_follows_torch(kernel, spelling):
    q, k, v = make_qkv(2, 1, 40, 150, 64)
    mask = spell(key_mask(150, slice(None), slice(100, None)), spelling)
    stock = torch.nn.functional.scaled_dot_product_attention(*(x.cpu().double() for x in (q, k, v, mask)))
    assert_close(kernel, run(kernel, q, k, v, mask)[0].cpu(), stock)


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (100, 290), (290, 100)])
def test_causal_is_aligned_top_left_as_in_torch(kernel, queries, keys):
    q, k, v = make_qkv(1, 2, queries, keys, 64)
    stock = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    assert_close(kernel, check(kernel, q, k, v, is_causal=True), stock)


@pytest.mark.parametrize("window", [0, 20, (330, 0), (None, 5), (5, None), (260, 260)])
def test_sliding_window(kernel, window):
    check(kernel, *make_qkv(1, 1, 600, 520, 64), window=window, guard_may_act=kernel.precision == "fp8")


def test_causal_with_left_padding_and_lengths(kernel):
    # The first rows see only padding, so for them it is no padding at all.
    mask = spell(key_mask(260, slice(0, 140), slice(0, 0)), "-10000")
    check(kernel, *make_qkv(2, 1, 260, 260, 64), mask, is_causal=True, kv_lens=torch.tensor([260, 100]))


@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(kernel, poisoned):
    inputs = make_qkv(1, 2, 150, 150, 64)
    inputs[poisoned][0, 0, 140, 5] = torch.nan
    out, ran = run(kernel, *inputs, is_causal=True, label="blocks.7")
    reference = reference_attention(*inputs, is_causal=True)
    assert torch.equal(out.isnan(), reference.isnan())
    assert out[0, 0, 140:, 5].isnan().all()
    assert_close(kernel, out[:, :, :140], reference[:, :, :140])
    assert ran.first_nan_layer == "blocks.7"
