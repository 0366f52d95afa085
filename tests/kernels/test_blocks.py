"""`block_attention` and `selected_attention`, against the same blocks spelled out as a mask."""

from functools import partial

import clearattn
import pytest
import torch
from clearattn.ops import backward
from clearattn.ops.reference import attention_by_definition, reference_attention
from harness import DEVICE, KERNELS, assert_close, check_gradients, make_qkv, random_like


def random_blocks(*shape):
    return random_like(torch.empty(shape, device=DEVICE), seed=3) > 0


def spell_blocks(blocks, rows, keys, q, k):
    return blocks.repeat_interleave(rows, -2).repeat_interleave(keys, -1)[..., : q.shape[2], : k.shape[2]]


def spell_indices(indices, size, q, k):
    chosen = (indices[..., None] == torch.arange(k.shape[2], device=DEVICE) // size).any(-2)
    return chosen.repeat_interleave(q.shape[1] // k.shape[1], 1)


def random_indices(q, k, size, places):
    """With negative, repeated, future and out-of-range ones among them."""
    shape, generator = (*k.shape[:2], q.shape[2], places), torch.Generator().manual_seed(0)
    return torch.randint(-2, k.shape[2] // size + 3, shape, generator=generator).to(DEVICE)


def check(kernel, attend, inputs, mask, **options):
    attend = partial(attend, precision=kernel.precision, **options)
    clearattn.report(reset=True)
    out = attend(*inputs)
    ran = clearattn.report()
    assert not ran.fallbacks and [route.startswith(kernel.route) for route in ran.routes] == [True], ran
    define = attention_by_definition if options.pop("return_lse", False) else reference_attention
    define = partial(define, attn_mask=mask, **options)
    expected = define(*inputs)
    if isinstance(out, tuple):
        torch.testing.assert_close(out[1].double(), expected[1], atol=0.01, rtol=0)
        out, expected = out[0], expected[0]
    assert_close(kernel, out, expected)
    return check_gradients(attend, define, inputs, kernel.precision)


def check_blocks(kernel, inputs, blocks, rows, keys, **options):
    attend = partial(clearattn.block_attention, block_mask=blocks, block_size=(rows, keys))
    return check(kernel, attend, inputs, spell_blocks(blocks, rows, keys, *inputs[:2]), **options)


def check_selected(inputs, indices, size, is_causal=True, **options):
    attend = partial(clearattn.selected_attention, block_indices=indices, block_size=size)
    mask = spell_indices(indices, size, *inputs[:2])
    return check(KERNELS["exact"], attend, inputs, mask, is_causal=is_causal, **options)


def test_block_mask_in_every_arithmetic(kernel):
    check_blocks(kernel, make_qkv(1, 2, 300, 400, 64), random_blocks(1, 2, 3, 4), 128, 128)


@pytest.mark.parametrize(("rows", "keys"), [(16, 16), (32, 64), (64, 48), (80, 256)])
def test_block_sizes(rows, keys):
    blocks = random_blocks(-(-100 // rows), -(-300 // keys))
    check_blocks(KERNELS["exact"], make_qkv(1, 1, 100, 300, 64), blocks, rows, keys)


@pytest.mark.parametrize(("tokens", "size"), [(12, 16), (30, 16), (50, 32)])
def test_sequences_of_a_few_small_blocks(tokens, size):
    blocks = torch.eye(-(-tokens // size), dtype=torch.bool, device=DEVICE).flip(0)
    check_blocks(KERNELS["exact"], make_qkv(1, 1, tokens, tokens, 32), blocks, size, size)


def test_blocks_with_causality_lengths_and_grouped_heads():
    inputs = make_qkv(2, 2, 150, 150, 64, kv_heads=1, dtype=torch.float16)
    options = {"is_causal": True, "kv_lens": [150, 70], "return_lse": True}
    check_blocks(KERNELS["exact"], inputs, random_blocks(2, 2, 3, 3), 64, 64, **options)


def test_a_block_mask_that_broadcasts_over_queries_hides_junk(kernel):
    q, k, v = make_qkv(1, 1, 150, 200, 64)
    k[:, :, 64:128] = v[:, :, 64:128] = torch.nan
    check_blocks(kernel, [q, k, v], torch.tensor([True, False, True, True], device=DEVICE).expand(3, 4), 64, 64)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2), (20, 1), (70, 1)])
def test_any_ratio_of_heads(heads, kv_heads):
    q, k, v = make_qkv(1, heads, 24, 40, 64, kv_heads=kv_heads)
    check_selected([q, k, v], random_indices(q, k, 16, 3), 16, is_causal=False)


@pytest.mark.parametrize(("size", "dtype"), [(16, torch.float16), (48, torch.bfloat16)])
def test_causal_selection_with_a_partial_last_block(size, dtype):
    q, k, v = make_qkv(1, 2, 70, 70, 64, kv_heads=1, dtype=dtype, layout="NHD")
    check_selected([q, k, v], random_indices(q, k, size, 4), size, return_lse=True)


def test_keys_that_nobody_sees_may_hold_anything():
    q, k, v = make_qkv(1, 2, 40, 100, 64, kv_heads=1)
    k[:, :, :16] = v[:, :, :16] = k[:, :, 40:] = v[:, :, 40:] = torch.nan
    indices = torch.tensor([1, 2, 3, 2**40, -(2**40), 2**32], device=DEVICE).expand(1, 1, 40, 6)
    check_selected([q, k, v], indices, 16)


@pytest.mark.parametrize("places", [0, 2])
def test_an_empty_selection_gives_zero(places):
    indices = torch.full((1, 1, 20, places), -1, device=DEVICE)
    assert not any(gradient.any() for gradient in check_selected(make_qkv(1, 1, 20, 20, 64), indices, 16))


def test_negative_indices_store_nothing_outside_the_gradients(monkeypatch):
    """The shape at which another backward pass for Native Sparse Attention stored dK and dV at negative offsets."""
    band, stores = 2**16, []

    def between_bands(x, shares=1, original=backward.new_gradient):
        like = original(x, shares)
        stores.append(like.new_full((like.numel() + 2 * band,), 7.0))
        return stores[-1].as_strided(like.shape, like.stride(), band).fill_(torch.nan)

    monkeypatch.setattr(backward, "new_gradient", between_bands)
    q, k, v = make_qkv(4, 8, 507, 507, 128, kv_heads=2)
    indices = random_indices(q, k, 64, 4)
    # The interpreter takes a query at a time, so there most select nothing.
    indices[:, :, torch.arange(507) % (1 if DEVICE.type == "cuda" else 11) > 0] = -1
    attend = partial(clearattn.selected_attention, block_indices=indices, block_size=64, precision="exact")
    define = partial(reference_attention, attn_mask=spell_indices(indices, 64, q, k), is_causal=True)
    check_gradients(attend, define, [q, k, v])
    assert len(stores) >= 3 and all((store[:band] == 7).all() and (store[-band:] == 7).all() for store in stores)
