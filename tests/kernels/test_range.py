"""Values that overflow, vanish or defeat 8 bits, and the guard that catches the last."""

import clearattn
import pytest
import torch
from clearattn.ops.hard_inputs import hard_inputs
from harness import DEVICE, KERNELS, check, make_qkv, run


@pytest.mark.parametrize(
    ("dtype", "keys", "value"),
    [
        (torch.float16, 64, 2048),
        (torch.float16, 300, 65504),
        (torch.bfloat16, 1100, 131072),
        (torch.bfloat16, 300, torch.finfo(torch.bfloat16).max),
        (torch.bfloat16, 300, torch.finfo(torch.bfloat16).tiny),
    ],
)
def test_the_mean_of_equal_values_is_that_value(kernel, dtype, keys, value):
    q, k, v = make_qkv(1, 1, 64, keys, 128, dtype=dtype)
    check(kernel, q.zero_(), k, v.fill_(value), guard_may_act=True)


def test_a_zero_channel_stays_zero(kernel):
    q, k, v = make_qkv(1, 2, 64, 256, 128)
    q[..., 3] = k[..., 4] = v[..., 5] = 0
    assert not check(kernel, q, k, v)[..., 5].any()


@pytest.mark.parametrize("kind", ["k-offset", "opposed-channels", "v-offset", "zero-q", "zero-k"])
def test_the_quantiser_copes_without_the_guard(kernel, kind):
    inputs = hard_inputs({kind: 1}, (1, 2, 100, 128), (1, 2, 500, 128), torch.bfloat16, seed=0)
    check(kernel, *(x.to(DEVICE) for x in inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "kind", ["sharp-logits", "huge-key", "huge-value", "sink", "centred-values", "largest-scores", "largest-values"]
)
def test_hard_inputs_stay_within_the_bound(kernel, kind, dtype):
    inputs = hard_inputs({kind: 1}, (1, 1, 100, 128), (1, 1, 400, 128), dtype, seed=0)
    check(kernel, *(x.to(DEVICE) for x in inputs), guard_may_act=True)


def test_huge_scores_that_tie_in_float32_are_told_apart(kernel):
    q, k, v = make_qkv(1, 1, 40, 40, 64)
    q[..., 0] = k[..., 0] = 2**15  # adds 2**30 to every score, which leaves float32 nothing of the rest
    check(kernel, q, k, v, guard_may_act=True)


def test_the_guard_redoes_only_the_head_that_needs_it(kernel):
    if kernel.precision == "exact":
        pytest.skip("16-bit attention has no guard")
    q, k, v = make_qkv(1, 3, 200, 200, 128)
    q[:, 1] *= 30
    out, ran = run(kernel, q, k, v)
    assert (ran.guarded_heads, ran.quantised_heads) == (1, 3)
    exact, _ = run(KERNELS["exact"], q, k, v)
    distances = (out.float() - exact.float()).flatten(2).norm(dim=2)[0] / exact.float().flatten(2).norm(dim=2)[0]
    assert distances[1] < 0.004 < distances[0]


def test_the_guard_finds_an_error_that_sits_in_one_row(kernel):
    q, k, v = make_qkv(1, 1, 700, 200, 128)
    q /= 100  # flat rows average to nearly nothing, so the one sharp row is most of the output
    v -= v.mean(2, keepdim=True) * 0.7
    for row in (1, 350):
        q[0, 0, row] *= 3000
        k[0, 0, row % 200] = k[0, 0, (k[0, 0].float() @ q[0, 0, row].float()).argmax()] + 0.02 * k[0, 0, 0]
    check(kernel, q, k, v, guard_may_act=True)


def test_the_report_names_the_first_layer_to_receive_a_nan(kernel):
    q, k, v = make_qkv(1, 1, 40, 140, 64)
    for label in ("clean", "first", "second"):
        out = clearattn.attention(q, k, v, precision=kernel.precision, label=label)
        assert out[0, 0, 7].isnan().all() == (label != "clean")
        assert out[0, 0, 8:].isfinite().all()
        q[0, 0, 7, 0] = torch.nan
    assert clearattn.report().first_nan_layer == "first"


def test_one_lucky_probed_row_does_not_vouch_for_the_others(kernel):
    """Each head puts the probe on other rows, so in some it meets a sharp row that happens to be right."""
    q, k, v = hard_inputs({"huge-query-rows": 0.8}, (1, 16, 130, 64), (1, 16, 130, 64), torch.bfloat16, seed=1)
    check(kernel, *(x.to(DEVICE) for x in (q, k, v)), guard_may_act=True)


def test_a_sink_in_the_first_key_needs_no_guard(kernel):
    q, k, v = make_qkv(1, 1, 100, 300, 128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 0] = 0
    k[:, :, 0, 0] = 12
    v[:, :, 0] /= 100
    check(kernel, q, k, v)
