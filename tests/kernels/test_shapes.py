"""Lengths, head sizes and memory layouts."""

import clearattn
import pytest
import torch
from clearattn.ops.reference import attention_by_definition
from harness import DEVICE, KERNELS, assert_close, check, make_qkv, run

LAYOUTS = pytest.mark.parametrize("layout", ["HND", "NHD"])
ON_GPU = DEVICE.type == "cuda"


@LAYOUTS
def test_every_length_from_1_to_65(kernel, layout):
    redone = 0
    for length in range(1, 66):
        check(kernel, *make_qkv(1, 1 + ON_GPU, length, length, 64, layout=layout), layout=layout, guard_may_act=True)
        redone += clearattn.report().guarded_heads / (1 + ON_GPU)
    assert redone <= (16 if kernel.precision == "fp8" else 3)


@LAYOUTS
def test_1001_queries_with_503_keys(kernel, layout):
    check(kernel, *make_qkv(1, 1 + ON_GPU, 1001, 503, 128, dtype=torch.float16, layout=layout), layout=layout)


@LAYOUTS
@pytest.mark.parametrize("length", [9, 12])
def test_krea_2_prompts(kernel, layout, length):
    check(kernel, *make_qkv(1, 20, length, length, 128, layout=layout), layout=layout)


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (300, 1), (193, 193), (128, 256), (385, 129)])
def test_lengths_around_tile_edges(kernel, queries, keys):
    check(kernel, *make_qkv(1, 2, queries, keys, 128), guard_may_act=queries == 1)


@pytest.mark.parametrize(
    ("size", "value_size"), [(3, 5), (40, 40), (72, 72), (80, 80), (96, 32), (64, 160), (160, 160), (256, 256)]
)
def test_head_sizes(kernel, size, value_size):
    dtype = torch.float16 if size in (72, 160) else torch.bfloat16
    check(kernel, *make_qkv(1, 2, 70, 150, size, value_size=value_size, dtype=dtype), guard_may_act=size < 16)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(kernel, kv_heads):
    check(kernel, *make_qkv(2, 6 // (3 - kv_heads), 40, 290, 64, kv_heads=kv_heads))


def test_views_of_a_fused_projection(kernel):
    q, k, v = make_qkv(2, 6, 140, 1, 64, layout="NHD")[0].chunk(3, dim=1)
    out = check(kernel, q, k, v)
    assert out.transpose(1, 2).is_contiguous(), "the output follows q's memory order"


def test_misaligned_and_transposed_views(kernel):
    q, k, v = make_qkv(1, 2, 70, 140, 66)
    check(kernel, q[..., 1:65], k[..., :64].mT.contiguous().mT, v.repeat(1, 1, 1, 2)[..., 3:131:2])


def test_broadcast_views(kernel):
    q, k, v = make_qkv(2, 2, 40, 140, 64)
    check(kernel, q, k[:1].expand_as(k), v[:1, :1].expand_as(v))
    check(kernel, q[:1].expand_as(q), k, v)


@pytest.mark.parametrize("scale", [0.05, 0.0, -0.125])
def test_scale(kernel, scale):
    check(kernel, *make_qkv(1, 2, 40, 140, 64), scale=scale)


def test_log_sum_exp(kernel):
    q, k, v = make_qkv(2, 2, 70, 200, 64)
    k += 3  # centring K removes a term that the log-sum-exp needs back
    mask = torch.randn(2, 1, 1, 200, device=DEVICE) - 50
    mask[1] = -torch.inf
    (out, lse), _ = run(kernel, q, k, v, mask, return_lse=True)
    reference, reference_lse = attention_by_definition(q, k, v, mask)
    assert_close(kernel, out, reference)
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), reference_lse, rtol=0, atol=1e-3 if kernel.precision == "exact" else 0.04)


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences(kernel, is_causal):
    q_ends, k_ends = [0, 9, 9, 209, 279, 284], [0, 12, 40, 240, 240, 380]
    q, k, v = make_qkv(1, 2, 290, 390, 64, kv_heads=1, layout="NHD")
    for x in (k, v):
        x[:, :, 12:40] = x[:, :, 380:] = torch.nan  # a sequence with no queries, and tokens outside every sequence
    offsets = [torch.tensor(ends, device=DEVICE) for ends in (q_ends, k_ends)]
    out, lse = clearattn.attention_varlen(
        *(x[0].transpose(0, 1) for x in (q, k, v)),
        *offsets,
        200,
        200,
        is_causal=is_causal,
        precision=kernel.precision,
        return_lse=True,
    )
    ran = clearattn.report()
    assert not ran.fallbacks and next(iter(ran.routes)).startswith(kernel.route)
    assert ran.guarded_heads <= 2 * (kernel.precision == "fp8")
    out = out.transpose(0, 1)[None]
    for item in (0, 2, 4):
        rows, keys = slice(*q_ends[item : item + 2]), slice(*k_ends[item : item + 2])
        parts = q[:, :, rows], k[:, :, keys], v[:, :, keys]
        reference, reference_lse = attention_by_definition(*parts, is_causal=is_causal)
        assert_close(kernel, out[:, :, rows], reference)
        torch.testing.assert_close(lse[None, :, rows].double(), reference_lse, rtol=0, atol=0.08)
    for rows in (slice(209, 279), slice(284, None)):
        assert (out[:, :, rows] == 0).all() and (lse[:, rows] == -torch.inf).all()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 24, 4608, 1000, 128), (2, 10, 4099, 700, 64), (33000, 2, 16, 16, 64)])
def test_more_work_than_the_gpu_holds_at_once(kernel, shape):
    check(kernel, *make_qkv(*shape, layout="NHD"), layout="NHD")


@pytest.mark.gpu
def test_offsets_past_32_bits(kernel):
    keys, stride = 205_000, 21504
    store = torch.empty(keys, stride, dtype=torch.bfloat16, device=DEVICE)
    k, v = (store[None, None, :, start : start + 128].normal_() for start in (0, 128))
    v += 1  # a mean shows any loss in a long sum
    q = k[:, :, -128:]  # each query matches one of the last keys
    check(kernel, q, k, v, guard_may_act=True)
    check(kernel, *make_qkv(1, 1, 128, 1, 128)[:1], k, v)


@pytest.mark.parametrize("size", [40, 128])
def test_sequences_of_17_to_32_tokens(size):
    for queries, keys in [(17, 17), (25, 32), (32, 21)]:
        inputs = make_qkv(2, 2, queries, keys, size, layout="NHD")
        check(KERNELS["exact"], *inputs, layout="NHD")
        check(KERNELS["exact"], *inputs, is_causal=True, kv_lens=[keys, 3])
