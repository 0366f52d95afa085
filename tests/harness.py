"""What the kernel tests share: inputs with NaN all around them, and a check that our kernel ran and was right."""

from typing import NamedTuple

import clearattn
import torch
from clearattn.ops import dispatch, support
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import attention_by_definition, head_errors

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_HOPPER = DEVICE.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
SPELLINGS = {"bool": None, "-inf": -torch.inf, "-max": torch.finfo(torch.bfloat16).min, "-10000": -10000.0}
JUNK = [torch.nan, torch.inf, 3e38]


class Kernel(NamedTuple):
    """A precision, the GPU to imitate so as to get one arithmetic for it, and the route that must then run."""

    precision: str
    target: str
    route: str


KERNELS = {
    "exact": Kernel("exact", "", "exact"),
    "pv16": Kernel("int8", "" if DEVICE.type == "cuda" else "sm80", "int8"),
    "pv8": Kernel("int8", "sm89", "int8 (INT8 QK, INT8 PV"),
    "fp8": Kernel("fp8", "", "fp8"),
}
if IS_HOPPER:
    KERNELS["hopper16"] = Kernel("exact", "", "exact")  # at any size, wherever it can serve


def forget_gpu():
    """Make the next call find its GPU and choose its kernels anew."""
    support.find_gpu.cache_clear()
    dispatch.remembered_calls.clear()


def surrounded_by_nan(x, layout="HND"):
    """An HND view of `x`'s values, stored in `layout`, with NaN before and after it along every axis."""
    x = x.transpose(1, 2) if layout == "NHD" else x
    margins = (1, 1, 1, 8)
    store = torch.full([size + 2 * margin for size, margin in zip(x.shape, margins, strict=True)], torch.nan)
    view = store.to(DEVICE, x.dtype)[1:-1, 1:-1, 1:-1, 8:-8].copy_(x)
    return view.transpose(1, 2) if layout == "NHD" else view


def make_qkv(batch, heads, queries, keys, size, *, kv_heads=None, value_size=None, dtype=torch.bfloat16, layout="HND"):
    generator = torch.Generator().manual_seed(queries * 1009 + keys)
    kv_heads = kv_heads or heads
    shapes = (batch, heads, queries, size), (batch, kv_heads, keys, size), (batch, kv_heads, keys, value_size or size)
    return [surrounded_by_nan(torch.randn(shape, generator=generator).to(dtype), layout) for shape in shapes]


def run(kernel, q, k, v, attn_mask=None, layout="HND", **options):
    """The call's HND result and its report. Fails unless the kernel served it and left the inputs alone."""
    inputs = [x.transpose(1, 2) if layout == "NHD" else x for x in (q, k, v)]
    before = [x.clone() for x in inputs]
    clearattn.report(reset=True)
    result = clearattn.attention(*inputs, attn_mask, layout=layout, precision=kernel.precision, **options)
    ran = clearattn.report()
    assert not ran.fallbacks, ran
    assert [name.startswith(kernel.route) for name in ran.routes] == [True], ran
    for was, now in zip(before, inputs, strict=True):
        assert torch.equal(was.view(torch.int16), now.view(torch.int16))
    return result.transpose(1, 2) if layout == "NHD" else result, ran


def assert_close(kernel, out, reference):
    assert out.shape == reference.shape
    assert head_errors(out, reference).max() <= ERROR_BOUNDS[kernel.precision]
    assert (out[(reference == 0).all(-1)] == 0).all(), "a row with no visible key must be zero"


def check(kernel, q, k, v, attn_mask=None, layout="HND", guard_may_act=False, **options):
    """Run and compare with float64. Unless the guard may act, the 8-bit kernel itself must have been right."""
    out, ran = run(kernel, q, k, v, attn_mask, layout, **options)
    assert out.dtype == q.dtype
    assert_close(kernel, out, attention_by_definition(q, k, v, attn_mask, **options)[0])
    # FP8 is close enough to its bound that the guard redoes the odd small head.
    allowed = ran.quantised_heads // 2 if kernel.precision == "fp8" else 0
    assert guard_may_act or ran.guarded_heads <= allowed, ran
    return out


def spell(visible, spelling):
    visible = visible.to(DEVICE)
    return visible if spelling == "bool" else torch.where(visible, 0, SPELLINGS[spelling]).bfloat16()


def key_mask(keys, *hidden_spans):
    """One batch item for each span."""
    visible = torch.ones(len(hidden_spans), 1, 1, keys, dtype=torch.bool)
    for item, span in enumerate(hidden_spans):
        visible[item, ..., span] = False
    return visible


def assert_junk_has_no_effect(kernel, q, k, v, hidden, mask=None, junk=JUNK, **options):
    clean = check(kernel, q, k, v, mask, **options)
    for value in junk:
        for x in (k, v):
            x.masked_fill_(hidden.to(DEVICE), value)
        assert torch.equal(run(kernel, q, k, v, mask, **options)[0], clean)


def random_like(x, seed=1):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x.device, x.dtype)


def gradients(attend, inputs, loss_scale=1.0):
    """Of `attend`'s outputs, weighed at random. Rows without a key, whose log-sum-exp is -inf, are weighed too."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = attend(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [(random_like(out).bfloat16() * loss_scale).to(out.dtype) for out in outputs]
    return torch.autograd.grad(outputs, leaves, weights)


def check_gradients(attend, define, inputs, precision="exact", loss_scale=1.0, route="backward (16-bit)"):
    """Compare `attend`'s gradients with those of `define` in float64. Fails unless our kernels served both passes."""
    clearattn.report(reset=True)
    ours = gradients(attend, inputs, loss_scale)
    ran = clearattn.report()
    assert not ran.fallbacks and ran.routes[route] == 1 and ran.calls.total() == 2, ran
    expected = gradients(define, [x.double() for x in inputs], loss_scale)
    for name, x, found, wanted in zip("qkvb", inputs, ours, expected, strict=False):
        assert found.shape == x.shape and found.dtype == x.dtype
        found, wanted = (gradient[(None,) * (4 - x.dim())] for gradient in (found, wanted))
        # A head with one key has no gradient in q and k, to which rounding errors could be relative.
        error = (found - wanted).flatten(2).norm(dim=2) / wanted.flatten(2).norm(dim=2).clamp(min=1e-3 * loss_scale)
        assert error.max() <= GRADIENT_BOUNDS[precision], f"d{name}: {error}"
    for found, dv in zip(ours[1:3], [expected[2]] * 2, strict=True):
        assert (found[(dv == 0).all(-1)] == 0).all(), "a hidden key must get no gradient"
    return ours
