"""Gradients of everything that `attention` and `attention_varlen` accept."""

from functools import partial
from itertools import pairwise

import clearattn
import pytest
import torch
from clearattn.ops.reference import attention_by_definition, reference_attention
from harness import DEVICE, JUNK, SPELLINGS, check_gradients, gradients, key_mask, make_qkv, random_like, spell


def check(inputs, mask=None, precision="exact", loss_scale=1.0, **options):
    given = {} if len(inputs) == 4 else {"attn_mask": mask}
    ours = partial(clearattn.attention, precision=precision, **given, **options)
    define = attention_by_definition if options.pop("return_lse", False) else reference_attention
    return check_gradients(ours, partial(define, **given, **options), inputs, precision, loss_scale)


def test_every_precision(kernel):
    check(make_qkv(1, 2, 150, 200, 64, layout="NHD"), precision=kernel.precision)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 12), (17, 32), (1, 70), (65, 1), (64, 128), (130, 77)])
def test_lengths(queries, keys):
    check(make_qkv(2, 1, queries, keys, 64))


@pytest.mark.parametrize(("size", "value_size"), [(20, 20), (40, 40), (128, 128), (160, 32), (256, 256)])
def test_head_sizes(size, value_size):
    check(make_qkv(1, 1, 70, 90, size, value_size=value_size))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(kv_heads):
    check(make_qkv(1, 6, 40, 70, 64, kv_heads=kv_heads), is_causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"window": (70, 9)},
        {"window": (0, None)},
        {"kv_lens": [0, 70], "q_lens": [100, 33]},
        {"scale": -0.2, "return_lse": True},
        {"is_causal": True, "kv_lens": [0, 70], "return_lse": True},
    ],
    ids=str,
)
def test_options(options):
    check(make_qkv(2, 1, 170, 140, 64), **options)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_hidden_keys_get_zero_whatever_they_hold(spelling):
    q, k, v = make_qkv(2, 1, 70, 200, 64)
    visible = key_mask(200, slice(9, None), slice(30, 150))
    clean = check([q, k, v], spell(visible, spelling))
    for junk in JUNK:
        k.masked_fill_(~visible.mT.to(DEVICE), junk)
        v.masked_fill_(~visible.mT.to(DEVICE), junk)
        attend = partial(clearattn.attention, attn_mask=spell(visible, spelling), precision="exact")
        assert all(map(torch.equal, gradients(attend, [q, k, v]), clean))


@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_empty_rows_get_zero_whatever_they_hold(spelling):
    q, k, v = make_qkv(1, 2, 150, 150, 64, kv_heads=1)
    visible = random_like(torch.empty(1, 2, 150, 150)) > 0
    visible[..., :64, :64] = True
    visible[..., 128:] = visible[..., 70:75, :] = False
    q[:, :, 70:75] = torch.nan
    assert (check([q, k, v], spell(visible, spelling))[0][:, :, 70:75] == 0).all()


def test_a_row_of_absorbing_biases_passes_gradient_only_to_the_values():
    visible = torch.ones(40, 70, dtype=torch.bool)
    visible[5] = False
    assert (check(make_qkv(1, 1, 40, 70, 64), spell(visible, "-max"))[0][:, :, 5] == 0).all()


@pytest.mark.parametrize("shape", [(2, 2, 50, 70), (1, 2, 50, 70), (2, 1, 50, 70), (50, 70), (2, 1, 1, 70), (70,)])
def test_bias(shape):
    bias = random_like(torch.empty(shape, device=DEVICE), seed=2)
    bias[..., 60:] = -torch.inf
    assert (check([*make_qkv(2, 2, 50, 70, 64, kv_heads=1), bias], kv_lens=[70, 33])[3][..., 60:] == 0).all()


def test_causal_bias_in_the_inputs_dtype():
    q, k, v = make_qkv(1, 1, 70, 70, 64, dtype=torch.float16)
    check([q, k, v, random_like(q.new_empty(70, 70), seed=2)], is_causal=True, return_lse=True)


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_bias_that_is_the_same_for_all_keys(return_lse):
    check([*make_qkv(1, 2, 40, 70, 64), torch.ones(40, 1, device=DEVICE)], return_lse=return_lse)


def test_programs_that_share_a_tile_repeat_their_result():
    inputs, mask = make_qkv(1, 1, 1100, 77, 64), key_mask(77, slice(12, None)).to(DEVICE)
    assert all(map(torch.equal, check(inputs, mask), check(inputs, mask)))


@pytest.mark.parametrize("loss_scale", [2.0**-8, 1.0, 2.0**12])
def test_float16_at_any_loss_scale(loss_scale):
    check(make_qkv(1, 1, 70, 300, 64, dtype=torch.float16), loss_scale=loss_scale)


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("trouble", ["offset k", "offset v", "sharp rows", "huge logits", "outlier channels", "sink"])
def test_inputs_on_which_the_forward_error_would_spread(trouble, precision):
    q, k, v = make_qkv(1, 1, 128, 256, 64)
    if trouble == "offset k":
        k += 8 * random_like(k[:, :, :1])
    elif trouble == "offset v":
        v += 8 * random_like(v[:, :, :1])
    elif trouble == "sharp rows":
        q *= 8
    elif trouble == "huge logits":
        q *= 40
    elif trouble == "outlier channels":
        q = q[:, :, :20]
        k[..., 10:14] *= 50
    else:
        q += 1
        k[:, :, 0], v[:, :, 0] = 1, 0
    check([q, k, v], precision=precision)


def test_one_key_whose_value_the_forward_pass_rounds(kernel):
    q, k, v = make_qkv(1, 1, 64, 1, 64)
    check([q, k, v * 100], precision=kernel.precision, return_lse=True)


def test_strided_inputs_and_an_expanded_gradient():
    q, k, v = (x[..., ::2].detach().requires_grad_() for x in make_qkv(1, 2, 40, 70, 128))
    found = torch.autograd.grad(clearattn.attention(q, k, v, precision="exact").sum(), (q, k, v))
    assert clearattn.report().routes["backward (16-bit)"] == 1
    for ours, wanted in zip(found, torch.autograd.grad(reference_attention(q, k, v).sum(), (q, k, v)), strict=True):
        assert (ours.double() - wanted).norm() <= 0.01 * wanted.double().norm()


@pytest.mark.parametrize("packed", [False, True])
def test_the_keys_of_a_sequence_without_queries_may_hold_anything(packed):
    def attend(q, k, v):
        if packed:
            tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            return clearattn.attention_varlen(*tokens, [0, 0, 40], [0, 70, 140], precision="exact")
        return clearattn.attention(q, k, v, q_lens=[0, 20], precision="exact")

    q, k, v = make_qkv(2, 1, 20, 70, 64, dtype=torch.float16)
    k[0] = v[0] = torch.nan
    for gradient in gradients(attend, [q, k, v])[1:]:
        assert not gradient[0].any() and gradient[1].any() and gradient.isfinite().all()
    assert clearattn.report().routes["backward (16-bit)"] == 1


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "return_lse": True}], ids=str)
def test_packed_sequences(options):
    q_offsets, k_offsets = [3, 70, 70, 80, 150], [0, 9, 20, 20, 150]

    def attend(*inputs):
        packed = (x[0].transpose(0, 1) for x in inputs)
        result = clearattn.attention_varlen(*packed, q_offsets, k_offsets, precision="exact", **options)
        return (result[0].transpose(0, 1)[None], result[1][None]) if options else result.transpose(0, 1)[None]

    def define(*inputs):
        visible = torch.zeros(160, 155, dtype=torch.bool, device=DEVICE)
        for rows, keys in zip(pairwise(q_offsets), pairwise(k_offsets), strict=True):
            part = visible[slice(*rows), slice(*keys)].fill_(True)
            part.copy_(part.tril() if options else part)
        return attention_by_definition(*inputs, visible)[: 1 + bool(options)]

    check_gradients(attend, define, make_qkv(1, 2, 160, 155, 64, kv_heads=1, layout="NHD"))
