"""Cross attention to a short prompt, where the 16-bit kernel keeps the keys and streams the queries."""

import pytest
import torch
from clearattn.ops import dispatch
from clearattn.ops.hard_inputs import hard_inputs
from clearattn.ops.reference import attention_by_definition
from harness import DEVICE, KERNELS, assert_close, assert_junk_has_no_effect, check, key_mask, make_qkv, run, spell

EXACT = KERNELS["exact"]


@pytest.fixture(autouse=True)
def keys_were_held():
    dispatch.remembered_calls.clear()
    yield
    assert {call.pipeline.config.held_keys > 0 for call in dispatch.remembered_calls.values()} == {True}


@pytest.mark.parametrize(("keys", "size"), [(1, 64), (9, 128), (77, 64), (77, 40), (96, 128), (97, 64), (128, 128)])
def test_prompt_lengths(keys, size):
    check(EXACT, *make_qkv(1, 2, 601, keys, size, kv_heads=1, layout="NHD"), layout="NHD", scale=-0.1)


@pytest.mark.parametrize("spelling", ["bool", "-10000"])
def test_padded_prompts_that_do_and_do_not_fit(spelling):
    visible = key_mask(200, slice(77, None), slice(0, 150), slice(20, 90, 3), slice(128, None))
    q, k, v = make_qkv(4, 1, 410, 200, 64)
    assert_junk_has_no_effect(EXACT, q, k, v, ~visible.mT, spell(visible, spelling), junk=[torch.nan])


def test_lengths_bias_and_log_sum_exp():
    q, k, v = make_qkv(3, 1, 300, 100, 64)
    q[2] = torch.nan  # it has no keys, so its rows are zero all the same
    mask = torch.randn(3, 1, 1, 100, device=DEVICE)
    mask[1] = torch.finfo(torch.float32).min
    lengths = {"kv_lens": torch.tensor([90, 100, 0]), "q_lens": torch.tensor([70, 300, 300])}
    (out, lse), _ = run(EXACT, q, k, v, mask, return_lse=True, **lengths)
    reference, reference_lse = attention_by_definition(q, k, v, mask, **lengths)
    assert_close(EXACT, out, reference)
    torch.testing.assert_close(lse.double(), reference_lse, rtol=1e-6, atol=1e-3)


@pytest.mark.parametrize("kind", ["largest-scores", "largest-values", "centred-values"])
def test_overflow_and_cancellation(kind):
    inputs = hard_inputs({kind: 1}, (1, 1, 260, 64), (1, 1, 77, 64), torch.bfloat16, seed=0)
    check(EXACT, *(x.to(DEVICE) for x in inputs))
