"""Offsets past 32 bits, and more heads than a launch grid's short axes hold."""

import clearattn
import pytest
import torch
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from entry_points import ENTRY_POINTS, check, gaussian, gaussian_qkv
from harness import DEVICE

pytestmark = pytest.mark.gpu

FUSED_STRIDE = 3 * 56 * 128


@pytest.fixture(autouse=True)
def room():
    """Some of these hold 30 GiB, which they hand back for other processes."""
    if torch.cuda.get_device_properties(DEVICE).total_memory < 39 * 2**30:
        pytest.skip("needs 40 GB of GPU memory")
    yield
    torch.cuda.empty_cache()


def fused_views(tokens, dtype=torch.bfloat16, size=128):
    """One head each of q, k and v, in a projection that holds 56 heads of each. The queries are spread over it."""
    store = torch.full((tokens, FUSED_STRIDE), torch.nan, dtype=dtype, device=DEVICE)
    q, k, v = (part[None, None, :, -size:] for part in store.chunk(3, 1))
    k.copy_(gaussian(tokens, size, seed=1))
    v.copy_(gaussian(tokens, size, seed=2))
    q = q[:, :, :: tokens // 255]
    q.copy_(k[:, :, -q.shape[2] :] * 7 / size**0.5 + gaussian(*q.shape) / 2)  # each leans to one of the last keys
    return q, k, v


def test_fused_views_past_32_bits(entry):
    check(entry, *fused_views(200_064))


@pytest.mark.parametrize("regroup", [False, True])
def test_a_call_that_skips_keys_gives_the_same_on_such_views_as_on_copies(regroup):
    views = fused_views(200_064)
    attend = ENTRY_POINTS["sparse"].bind(*views[:2], density=0.2, regroup=regroup)
    assert torch.equal(attend(*views), attend(*(x.contiguous() for x in views)))
    assert clearattn.report().density < 0.25


@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_torchs_kernel_is_not_chosen_for_such_views(precision):
    q, k, v = fused_views(109_000)
    out = clearattn.attention(q, k, v, precision=precision)
    assert clearattn.report().calls and not clearattn.report().fallbacks
    assert head_errors(out, reference_attention(q, k, v)).max() <= ERROR_BOUNDS[precision]


@pytest.mark.parametrize(
    ("dtype", "size", "reason"), [(torch.float32, 128, "float32"), (torch.bfloat16, 512, "head size is over 256")]
)
def test_the_fallback_is_safe_on_such_views(entry, dtype, size, reason):
    check(entry, *fused_views(109_000, dtype, size), fallback=reason)


@pytest.mark.parametrize(("queries", "keys"), [(256, 300_000), (300_000, 256)], ids=["keys", "queries"])
def test_300_000_tokens_in_56_heads(entry, queries, keys):
    check(entry, *gaussian_qkv(1, 56, queries, keys), last_head_only=True)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_mask_of_more_than_2_to_the_31_entries(precision):
    tokens = 47_000
    q, k, v = gaussian_qkv(1, 1, tokens, tokens)
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE)
    mask[-300:] = gaussian(300, tokens) > 0
    upstream = gaussian(1, 1, 300, 128, seed=9)

    def last_rows(attend, q, mask):
        out = attend(q.requires_grad_(), k, v, mask)[:, :, -300:]
        return out.detach(), torch.autograd.grad(out, q, upstream.to(out.dtype))[0][:, :, -300:]

    ours = last_rows(lambda *inputs: clearattn.attention(*inputs, precision=precision), q.clone(), mask)
    assert clearattn.report().calls.total() == 2 and not clearattn.report().fallbacks
    expected = last_rows(reference_attention, q[:, :, -300:].double(), mask[-300:])
    for found, wanted, bounds in zip(ours, expected, (ERROR_BOUNDS, GRADIENT_BOUNDS), strict=True):
        assert head_errors(found, wanted).max() <= bounds[precision]


@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_537)])
def test_more_than_65_535_heads(entry, batch, heads):
    q, k, v = gaussian_qkv(batch, heads, 16, 16)
    out, *_ = check(entry, q, k, v, last_head_only=True)
    some = (slice(None, None, 13),) * 2
    assert head_errors(out[some], reference_attention(q[some], k[some], v[some])).max() <= ERROR_BOUNDS[entry.precision]


@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_537)])
def test_more_than_65_535_heads_in_the_fallback(batch, heads):
    inputs = gaussian_qkv(batch, heads, 16, 16, 80, torch.float32)
    check(ENTRY_POINTS["exact"], *inputs, last_head_only=True, fallback="float32")
