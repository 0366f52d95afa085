"""The Gluon kernel for RTX cards. On a GPU, every other test of INT8 P.V runs it too."""

import clearattn
import pytest
import torch
from clearattn.ops.reference import attention_by_definition
from harness import DEVICE, assert_close, assert_junk_has_no_effect, key_mask, make_qkv, run
from tools.emulated_rtx import emulated_rtx  # noqa: F401 - a fixture

pytestmark = pytest.mark.parametrize("kernel", ["pv8"], indirect=True)


def assert_ran_unguarded(prefix=""):
    ran = clearattn.report()
    assert list(ran.routes) == [prefix + "int8 (INT8 QK, INT8 PV; RTX kernel)"] and not ran.guarded_heads, ran


def check_unguarded(kernel, q, k, v, mask=None, **options):
    out, _ = run(kernel, q, k, v, mask, **options)
    assert_ran_unguarded()
    assert_close(kernel, out, attention_by_definition(q, k, v, mask, **options)[0])


@pytest.mark.parametrize(("size", "value_size"), [(40, 40), (64, 128), (72, 72), (32, 24)])
def test_no_channel_is_dropped_with_the_padding(kernel, size, value_size):
    check_unguarded(kernel, *make_qkv(2, 2, 130, 333, size, kv_heads=1, value_size=value_size))


@pytest.mark.parametrize("keys", [63, 64, 65, 128, 129, 192, 1000])
def test_every_tile_is_added_once(kernel, keys):
    check_unguarded(kernel, *make_qkv(1, 2, 200, keys, 128))


@pytest.mark.parametrize("hiding", ["nothing", "mask", "window"])
@pytest.mark.parametrize("keys", [64, 128, 333])
def test_the_tile_that_is_put_off_for_a_sink_is_added_once(kernel, hiding, keys):
    q, k, v = make_qkv(1, 2, 333, keys, 128)
    v[:, :, 0] *= 0.01  # which marks a sink
    mask = key_mask(keys, slice(70, 140)).to(DEVICE) if hiding == "mask" else None
    check_unguarded(kernel, q, k, v, mask, window=200 if hiding == "window" else None)


def test_a_sink_leaves_the_other_keys_of_its_tile_their_8_bits(kernel):
    q, k, v = make_qkv(1, 2, 200, 128, 128)
    direction = torch.ones(128, device=DEVICE) / 128**0.5
    q += 8 * direction - (q.float() @ direction)[..., None] * direction
    k[:, :, 0], v[:, :, 0] = 9 * direction, 0  # about 600 times a typical weight
    check_unguarded(kernel, q, k, v)


def test_hidden_keys_have_no_effect(kernel):
    visible = key_mask(333, slice(9, None), slice(0, 200), slice(None))
    assert_junk_has_no_effect(kernel, *make_qkv(3, 1, 130, 333, 128), ~visible.mT, visible.to(DEVICE))
    assert_ran_unguarded()


def test_a_bias_and_lengths_reach_the_log_sum_exp(kernel):
    inputs = *make_qkv(2, 1, 300, 200, 64, dtype=torch.float16), torch.linspace(-1, 1, 200, device=DEVICE).half()
    options = {"q_lens": [300, 12], "kv_lens": [70, 200]}
    (out, lse), _ = run(kernel, *inputs, return_lse=True, **options)
    assert_ran_unguarded()
    expected, expected_lse = attention_by_definition(*inputs, **options)
    assert_close(kernel, out, expected)
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.02, rtol=0)


def test_packed_sequences_keep_to_their_own_keys(kernel):
    q, k, v = make_qkv(1, 1, 400, 400, 64)
    ends, sequence = [0, 12, 12, 270, 400], torch.tensor([0] * 12 + [1] * 258 + [2] * 130, device=DEVICE)
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    out = clearattn.attention_varlen(*packed, ends, ends, is_causal=True, precision=kernel.precision)
    assert_ran_unguarded()
    expected, _ = attention_by_definition(q, k, v, (sequence[:, None] == sequence).tril())
    assert_close(kernel, out.transpose(0, 1)[None], expected)


def test_only_the_listed_blocks_are_visited(kernel):
    inputs = make_qkv(1, 1, 300, 200, 64)
    blocks = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.bool, device=DEVICE)
    out = clearattn.block_attention(*inputs, blocks, (128, 64), precision=kernel.precision)
    assert_ran_unguarded()
    mask = blocks.repeat_interleave(128, 0).repeat_interleave(64, 1)[:300, :200]
    assert_close(kernel, out, attention_by_definition(*inputs, mask)[0])


def test_summaries_weigh_as_much_as_the_keys_that_they_stand_for(kernel):
    q, k, v = make_qkv(1, 1, 448, 448, 64)
    firsts = torch.arange(448, device=DEVICE) // 64 * 64
    q, k, v = q[:, :, firsts] * 0.7, k[:, :, firsts] * 0.7, v + v[:, :, firsts]  # which makes the summaries exact
    out = clearattn.sparse_attention(q, k, v, density=0.3, precision=kernel.precision)
    assert_ran_unguarded("sparse ")
    assert clearattn.report().density < 1
    assert_close(kernel, out, attention_by_definition(q, k, v)[0])
