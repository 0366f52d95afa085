"""The report shows what ran, and why."""

from concurrent.futures import ThreadPoolExecutor

import clearattn
import pytest
import torch
from harness import make_qkv


def test_it_says_when_nothing_ran():
    assert str(clearattn.report()) == "No attention call reached ClearAttention."


def test_calls_are_counted_by_route_and_shape():
    q, k, v = make_qkv(1, 2, 70, 90, 64)
    clearattn.attention(q, k, v, precision="exact")
    clearattn.attention(*(x.transpose(1, 2) for x in (q, k, v)), layout="NHD", precision="exact")
    clearattn.attention(q[:, :, :50], k, v, precision="int8")
    clearattn.attention(q.float(), k.float(), v.float())
    ran = clearattn.report()
    counts = {(route.split()[0], *shape): count for (route, shape), count in ran.calls.items()}
    assert counts == {("exact", 1, 2, 70, 90, 64): 2, ("int8", 1, 2, 50, 90, 64): 1}
    assert (ran.routes.total(), ran.fallbacks.total(), ran.quantised_heads) == (3, 1, 2)
    for words in ("kernels served 3 calls", "70 x 90 tokens", "of 2 8-bit heads", "Stock attention served 1"):
        assert words in str(ran)


def test_guard_hits_are_counted():
    q, k, v = make_qkv(1, 2, 128, 256, 64)
    q[:, 1] *= 30
    clearattn.attention(q, k, v, precision="int8")
    ran = clearattn.report()
    assert (ran.guarded_heads, ran.quantised_heads) == (1, 2) and "redid 1 of 2" in str(ran)


def test_a_snapshot_stays_and_a_reset_clears_everything():
    q, k, v = make_qkv(1, 1, 20, 40, 64)
    v[0, 0, 0, 0] = torch.nan
    clearattn.attention(q, k, v, precision="int8")
    snapshot = clearattn.report()
    clearattn.attention(q, k, v, precision="int8")
    clearattn.attention(q.float(), k.float(), v.float())
    last = clearattn.report(reset=True)
    assert (snapshot.calls.total(), snapshot.quantised_heads, snapshot.fallbacks.total()) == (1, 1, 0)
    assert (last.calls.total(), last.quantised_heads, last.fallbacks.total()) == (2, 2, 1) and last.first_nan_layer
    assert clearattn.report() == type(last)()


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
def test_it_names_the_first_layer_to_receive_a_nan(precision, poisoned):
    tensors = dict(zip("qkv", make_qkv(1, 1, 20, 40, 64), strict=True))
    clearattn.attention(**tensors, precision=precision, label="blocks.0")
    tensors[poisoned][0, 0, 3, 5] = torch.nan
    for label in ("blocks.1", "blocks.0"):
        assert clearattn.attention(**tensors, precision=precision, label=label).isnan().any()
    ran = clearattn.report()
    assert ran.first_nan_layer == "blocks.1" and "blocks.1" in str(ran)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_hidden_nan_is_not_reported(precision):
    q, k, v = make_qkv(1, 1, 20, 40, 64)
    k[:, :, 30:] = v[:, :, 30:] = torch.nan
    clearattn.attention(q, k, v, kv_lens=[30], precision=precision, label="blocks.0")
    ran = clearattn.report()
    assert ran.calls and ran.first_nan_layer is None


def test_calls_from_several_threads_are_all_counted():
    q, k, v = make_qkv(1, 1, 9, 9, 64)
    with ThreadPoolExecutor(4) as threads:
        outs = list(threads.map(lambda _: clearattn.attention(q, k, v), range(12)))
    assert clearattn.report().calls.total() == 12
    assert all(torch.equal(out, outs[0]) for out in outs)
