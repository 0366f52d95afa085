"""Lengths, head sizes and views that kernels tend to misread."""

import pytest
import torch
from entry_points import ENTRY_POINTS, ON_GPU, check, gaussian_qkv
from harness import DEVICE, make_qkv

QUERIES = 256 if ON_GPU else 20


def at_offset(x, elements):
    store = torch.full((x.numel() + 8,), torch.nan, dtype=x.dtype, device=DEVICE)
    return store[elements:][: x.numel()].view(x.shape).copy_(x)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (193, 193), (1001, 503)] if ON_GPU else [(9, 9), (17, 193)])
def test_ragged_lengths_with_nan_just_past_them(entry, queries, keys):
    check(entry, *make_qkv(1, 1 + ON_GPU, queries, keys, 128, layout="NHD"))


def test_causal_is_aligned_top_left_when_keys_are_cached(entry):
    if entry.route == "sparse":
        pytest.skip("it has no causal form")
    shape = (1, 2, 1560, 4680) if ON_GPU else (1, 1, 20, 60)
    check(entry, *make_qkv(*shape, 128, layout="NHD"), is_causal=True)


def test_views_at_odd_offsets(entry):
    check(entry, *map(at_offset, gaussian_qkv(1, 1 + ON_GPU, QUERIES, 150), (1, 2, 3)))


@pytest.mark.parametrize("name", ["blocks", "selected", "sparse"])
@pytest.mark.parametrize("size", [72, 256])
def test_head_sizes(name, size):
    check(ENTRY_POINTS[name], *make_qkv(1, 1 + ON_GPU, QUERIES, 150, size))


@pytest.mark.parametrize(
    ("dtype", "size", "reason"), [(torch.float32, 64, "float32"), (torch.bfloat16, 512, "head size is over 256")]
)
def test_the_fallback_takes_misaligned_views_and_keeps_their_dtype(entry, dtype, size, reason):
    check(entry, *map(at_offset, gaussian_qkv(2, 2, 77, 150, size, dtype), (1, 2, 3)), fallback=reason)


@pytest.mark.gpu
def test_cpu_tensors_beside_a_gpu_stay_on_the_cpu(entry):
    check(entry, *(x.cpu() for x in gaussian_qkv(1, 2, 77, 150)), fallback="the tensors are on cpu")
