"""Values that overflow, vanish or defeat 8 bits."""

import pytest
import torch
from entry_points import ON_GPU, check
from harness import make_qkv

QUERIES = 256 if ON_GPU else 20


@pytest.mark.parametrize(
    ("dtype", "keys", "value"), [(torch.float16, 192, 2048), (torch.bfloat16, 4096 if ON_GPU else 192, 131072)]
)
def test_sums_past_the_range_of_float16(entry, dtype, keys, value):
    q, k, v = make_qkv(1, 1, QUERIES, keys, 128, dtype=dtype)
    out, *_ = check(entry, q.zero_(), k, v.fill_(value), compared="ov")
    assert (out == value).all()


def test_a_zero_channel_stays_zero(entry):
    q, k, v = make_qkv(1, 1, QUERIES, 256, 128)
    q[..., 3] = k[..., 4] = v[..., 5] = 0
    for result, channel in zip(check(entry, q, k, v), (5, 4, 3), strict=False):  # of the output, dQ and dK
        assert not result[..., channel].any()


@pytest.mark.parametrize(
    "shape", [(1, 2, 8771, 8771), (476, 20, 12, 12)] if ON_GPU else [(1, 1, 20, 200), (1, 1, 12, 12)]
)
def test_keys_that_share_a_large_mean(entry, shape):
    q, k, v = make_qkv(*shape, 128)
    k[..., 10:14] += 500
    check(entry, q, k, v)


def test_outlying_key_channels(entry):
    q, k, v = make_qkv(*((1, 4, 4096, 4096) if ON_GPU else (1, 1, 64, 200)), 128)
    k[..., 10:14] *= 50
    check(entry, q, k, v)


@pytest.mark.gpu
def test_the_error_does_not_jump_past_160_000_keys(entry):
    q, k, v = make_qkv(1, 1, 256, 170_000, 128)
    check(entry, q, k.contiguous(), v + 1)
