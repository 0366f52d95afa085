"""`sparse_attention`. Where each run of 64 tokens repeats one key, summaries are exact and so must the result be."""

import clearattn
import pytest
import torch
from clearattn.ops.reference import head_errors, reference_attention
from harness import DEVICE, JUNK, KERNELS, assert_close, key_mask, make_qkv, random_like, spell

EXACT = KERNELS["exact"]


def in_runs(q, k, v, start=0):
    for x in (q, k):
        places = torch.arange(max(0, x.shape[2] - start), device=DEVICE)
        x[:, :, start:] = x[:, :, start + places // 64 * 64] * 0.7
    # Values differ within a run, but not so much that the output is mostly rounding.
    v += v[:, :, torch.arange(v.shape[2], device=DEVICE) // 64 * 64]
    return q, k, v


def run(kernel, *inputs, density=0.3, **options):
    clearattn.report(reset=True)
    out = clearattn.sparse_attention(*inputs, density=density, precision=kernel.precision, **options)
    ran = clearattn.report()
    assert not ran.fallbacks and any(route.startswith("sparse " + kernel.route) for route in ran.routes), ran
    return out, ran


def check(kernel, q, k, v, mask=None, kv_lens=None, **options):
    out, ran = run(kernel, q, k, v, mask, kv_lens=kv_lens, **options)
    assert_close(kernel, out, reference_attention(q, k, v, mask, kv_lens=kv_lens))
    assert ran.density < 1 and (kernel.precision == "fp8" or not ran.guarded_heads), ran
    return out


@pytest.mark.parametrize("regroup", [False, True])
def test_summaries_stand_in_for_skipped_keys(kernel, regroup):
    check(kernel, *in_runs(*make_qkv(1, 1, 448, 448, 64, layout="NHD")), regroup=regroup)


@pytest.mark.parametrize("kernel", ["exact", "pv16"], indirect=True)
def test_grouped_heads_and_unequal_lengths(kernel):
    _, k, v = in_runs(*make_qkv(1, 2, 150, 384, 128, kv_heads=1, dtype=torch.float16))
    check(kernel, make_qkv(1, 2, 150, 384, 128, dtype=torch.float16)[0], k, v)


@pytest.mark.parametrize(("size", "value_size"), [(20, 20), (40, 160)])
def test_head_sizes(size, value_size):
    check(EXACT, *in_runs(*make_qkv(1, 1, 70, 256, size, value_size=value_size)))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (9, 12), (130, 130), (5, 255)])
def test_sequences_with_nothing_to_skip(queries, keys):
    q, k, v = make_qkv(1, 1, queries, keys, 64)
    out, ran = run(EXACT, q, k, v)
    assert_close(EXACT, out, reference_attention(q, k, v))
    assert ran.density == 1


@pytest.mark.parametrize("spelling", ["bool", "-10000"])
def test_padding_has_no_effect(spelling):
    q, k, v = in_runs(*make_qkv(2, 1, 70, 384, 64))
    visible = key_mask(384, slice(64, 192), slice(9, None))
    clean = check(EXACT, q, k, v, spell(visible, spelling))
    junk = torch.tensor(JUNK * 128, device=DEVICE, dtype=k.dtype)[:, None]
    k, v = (torch.where(visible.mT.to(DEVICE), x, junk) for x in (k, v))
    assert torch.equal(run(EXACT, q, k, v, spell(visible, spelling))[0], clean)


@pytest.mark.parametrize("kernel", ["exact", "pv16"], indirect=True)
def test_lengths_and_biased_keys(kernel):
    q, k, v = in_runs(*make_qkv(2, 1, 70, 400, 64), start=30)
    bias = torch.zeros(400, device=DEVICE)
    bias[:30] = -random_like(bias[:30]).abs()
    check(kernel, q, k, v, bias, kv_lens=[350, 0])


def test_conditioning_keys_are_exact():
    q, k, v = in_runs(*make_qkv(1, 1, 70, 384, 64), start=128)
    k[:, :, 128:] += q[:, :, :1]  # so that the choice would fall on these
    k[:, :, :128] *= 3
    check(EXACT, q, k, v, conditioning=[slice(100), slice(-284, 128)], regroup=False)
    assert head_errors(run(EXACT, q, k, v, regroup=False)[0], reference_attention(q, k, v)).min() > 0.05


def test_conditioning_queries_are_exact():
    q, k, v = make_qkv(1, 1, 300, 300, 64)
    out, expected = run(EXACT, q, k, v, conditioning=slice(-20, None))[0], reference_attention(q, k, v)
    assert_close(EXACT, out[:, :, -20:], expected[:, :, -20:])
    assert head_errors(out[:, :, :-20], expected[:, :, :-20]).min() > 0.05


def test_regrouping_finds_scattered_neighbours():
    """Four kinds of token, shuffled, each of which attends almost only to its own kind."""
    q, k, v = make_qkv(1, 1, 1536, 1536, 64)
    kinds = random_like(q[:, :, :4], seed=5)[:, :, torch.randperm(1536, generator=torch.Generator().manual_seed(0)) % 4]
    q, k = q / 2 + kinds, k / 2 + kinds
    expected = reference_attention(q, k, v)
    (out, ran), (unsorted, _) = (run(EXACT, q, k, v, density=0.5, regroup=regroup) for regroup in (True, False))
    assert ran.density == 0.5
    assert head_errors(out, expected).max() < 0.03 < 0.2 < head_errors(unsorted, expected).min()


@pytest.mark.parametrize("regroup", [False, True])
def test_a_lone_sink_is_computed_exactly(regroup):
    q, k, v = make_qkv(1, 1, 70, 1024, 64)
    q += 1
    k[:, :, 500] = 2  # nearly all the weight, so that the summaries hardly count
    out, _ = run(EXACT, q, k, v, density=0.1, regroup=regroup)
    assert head_errors(out, reference_attention(q, k, v)).max() < 0.01


def test_tokens_that_attend_to_themselves_keep_their_own_keys():
    q, k, v = make_qkv(1, 1, 768, 768, 64)
    k.copy_(q.mul_(2))
    # In the means, a sink takes nearly all the weight, and every other key comes next.
    q[..., 0], k[..., 0] = 4, 0
    k[:, :, ::2, 0], k[:, :, 0], k[:, :, 0, 0] = 8, 0, 32
    assert head_errors(run(EXACT, q, k, v, density=1 / 3)[0], reference_attention(q, k, v)).max() < 0.01


def test_a_nan_query_spoils_only_its_own_row_and_a_nan_key_shows():
    q, k, v = make_qkv(1, 1, 256, 256, 64)
    q[:, :, 7] = torch.nan
    assert run(EXACT, q, k, v)[0].isnan().any(-1).nonzero()[:, 2].tolist() == [7]
    k[:, :, 100] = torch.nan
    assert run(EXACT, q, k, v)[0].isnan().all()


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e30])
def test_finite_inputs_of_any_size_give_finite_outputs(size):
    q, k, v = make_qkv(1, 1, 16, 256, 32)
    assert run(EXACT, q * size, k * size, v)[0].isfinite().all()
