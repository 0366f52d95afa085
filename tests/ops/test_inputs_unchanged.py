"""No route writes to its inputs, or returns memory that they share."""

import clearattn
import pytest
import torch
from harness import DEVICE, make_qkv

ROUTES = pytest.mark.parametrize(
    ("dtype", "precision", "route"),
    [(torch.float16, "exact", "exact"), (torch.float16, "int8", "int8"), (torch.float32, "auto", None)],
    ids=["exact", "int8", "torch"],
)


def assert_unchanged_by_two_calls(call, inputs, route):
    before = [x.clone() for x in inputs]
    first = call()
    kept = first.clone()
    first.fill_(7)
    assert torch.equal(call(), kept)
    assert all(torch.equal(was, now) for was, now in zip(before, inputs, strict=True))
    ran = clearattn.report()
    assert [name.split()[0] for name in ran.routes] == ([route] if route else [])
    assert ran.fallbacks.total() == (0 if route else 2)


@ROUTES
def test_batched(dtype, precision, route):
    q, k, v = make_qkv(2, 1, 20, 40, 64, dtype=dtype)
    k += 100  # an offset that quantising takes out
    mask = torch.zeros(2, 1, 1, 40, dtype=dtype, device=DEVICE)
    mask[..., 5:9] = -torch.inf
    lengths = torch.tensor([40, 13], dtype=torch.int32, device=DEVICE)
    assert_unchanged_by_two_calls(
        lambda: clearattn.attention(q, k, v, mask, kv_lens=lengths, precision=precision),
        (q, k, v, mask, lengths),
        route,
    )


@ROUTES
def test_packed(dtype, precision, route):
    q, k, v = (x[0].transpose(0, 1) for x in make_qkv(1, 1, 40, 40, 64, dtype=dtype))
    k += 100
    offsets = torch.tensor([0, 13, 40], dtype=torch.int32, device=DEVICE)
    assert_unchanged_by_two_calls(
        lambda: clearattn.attention_varlen(q, k, v, offsets, offsets, precision=precision), (q, k, v, offsets), route
    )
