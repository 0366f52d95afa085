"""Single calls through ComfyUI's attention hook, in each form that its models use."""

import weakref

import clearattn
import pytest
import torch
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.patches import comfyui_override
from clearattn.patches.comfyui_blocks import BlockNumbering
from clearattn.patches.comfyui_override import AttentionOverride, Plan
from comfy.ldm.modules import attention as host
from torch.utils.checkpoint import checkpoint

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 2, 9, 21, 64


def override(precision="int8", previous=None):
    return AttentionOverride(Plan(precision, frozenset()), BlockNumbering(torch.nn.Identity()), previous)


def hooked(*args, through=None, **kwargs):
    options = {"optimized_attention_override": through or override()}
    return host.attention_pytorch(*args, transformer_options=options, **kwargs)


def inputs(device, heads_first=False, kv_heads=HEADS, dtype=torch.float16):
    """Strided views, as fused projections give."""
    torch.manual_seed(0)
    tensors = [
        torch.randn(BATCH, tokens, 2, heads, SIZE, device=device, dtype=dtype)[:, :, 0]
        for tokens, heads in ((QUERIES, HEADS), (KEYS, kv_heads), (KEYS, kv_heads))
    ]
    return [x.transpose(1, 2) if heads_first else x.flatten(2) for x in tensors]


def assert_served(out, expected, route="int8"):
    assert [name.split()[0] for name in clearattn.report().routes] == [route]
    assert not clearattn.report().fallbacks
    assert out.shape == expected.shape
    assert (out - expected).float().norm() / expected.float().norm() < ERROR_BOUNDS[route]


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("kv_heads", [HEADS, 1])
def test_layouts_scale_and_grouped_heads(device, skip_reshape, skip_output_reshape, kv_heads):
    qkv = inputs(device, skip_reshape, kv_heads)
    options = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, "scale": 0.05}
    options |= {"heads": HEADS, "enable_gqa": kv_heads != HEADS}
    assert_served(hooked(*qkv, **options), host.attention_pytorch(*qkv, **options))


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (BATCH, QUERIES, KEYS), (BATCH, 1, KEYS), (BATCH, 1, 1, KEYS)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_mean_what_they_mean_to_the_host(device, shape, additive):
    qkv = inputs(device)
    mask = torch.rand(shape, device=device) < 0.6
    if additive:
        mask = (mask.half() - 1) * torch.finfo(torch.float16).max
    assert_served(hooked(*qkv, HEADS, mask), host.attention_pytorch(*qkv, HEADS, mask))


@pytest.mark.parametrize("request_", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_that_asks_for_precision_is_not_quantised(device, request_):
    qkv = inputs(device)
    assert_served(hooked(*qkv, HEADS, **request_), host.attention_pytorch(*qkv, HEADS), "exact")


@pytest.mark.parametrize(
    ("dtype", "extras", "reason"), [(torch.float32, {}, "float32"), (torch.float16, {"softcap": 30}, "softcap")]
)
def test_declined_calls_reach_the_earlier_override_unchanged(device, dtype, extras, reason):
    qkv, seen = inputs(device, dtype=dtype), []

    def earlier(func, *args, **kwargs):
        seen.append(kwargs)
        return func(*args, **kwargs)

    for through in (override(), override(previous=earlier)):
        assert torch.equal(hooked(*qkv, HEADS, through=through, **extras), host.attention_pytorch(*qkv, HEADS))
    assert len(seen) == 1 and extras.items() <= seen[0].items()
    ((counted_reason, count),) = clearattn.report().fallbacks.items()
    assert reason in counted_reason and count == 2
    assert not clearattn.report().calls


def test_a_call_that_only_the_host_accepts_does_not_fail(device):
    q, k, v = inputs(device, heads_first=True)
    qkv = q[None], k[None], v[None]
    options = {"skip_reshape": True, "skip_output_reshape": True}

    def five_axes(q, k, v, *args, **kwargs):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    assert torch.equal(override()(five_axes, *qkv, HEADS, **options), five_axes(*qkv))
    (reason,) = clearattn.report().fallbacks
    assert reason.startswith("ValueError")


class Container:
    """Stands in for the AttentionTensorContainer of ComfyUI releases after the one under test."""

    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        assert self.tensor is not None
        return self.tensor

    def take(self):
        tensor, self.tensor = self.peek(), None
        return tensor


def test_containers_are_freed_before_the_output_is_copied(device, monkeypatch):
    containers = [Container(x.contiguous()) for x in inputs(device, heads_first=True)]
    expected = host.attention_pytorch(*(c.peek() for c in containers), HEADS, skip_reshape=True)
    watched = [weakref.ref(c.peek()) for c in containers]
    as_host_output = comfyui_override._as_host_output

    def after_freeing(*args):
        assert [tensor() for tensor in watched] == [None] * 3
        return as_host_output(*args)

    monkeypatch.setattr(comfyui_override, "_as_host_output", after_freeing)
    assert_served(override().container_function(*containers, HEADS, skip_reshape=True), expected)


def test_declined_containers_go_on_in_the_form_their_receiver_takes(device, monkeypatch):
    qkv = inputs(device, dtype=torch.float32)

    def takes_containers(q, k, v, *args):
        return host.attention_pytorch(q.take(), k.take(), v.take(), *args)

    def takes_tensors(func, *args):
        return host.attention_pytorch(*args)

    def takes_both(func, *args):
        raise AssertionError("its container_function should have been called")

    takes_both.container_function = takes_containers
    monkeypatch.setattr(host, "optimized_attention", takes_containers)
    for previous in (None, takes_tensors, takes_both):
        out = override(previous=previous).container_function(*map(Container, qkv), HEADS)
        assert torch.equal(out, host.attention_pytorch(*qkv, HEADS))


def test_it_compiles_as_one_graph(device):
    qkv, through = inputs(device), override()
    compiled = torch.compile(lambda *qkv: hooked(*qkv, HEADS, through=through), fullgraph=True, backend="aot_eager")
    assert_served(compiled(*qkv), host.attention_pytorch(*qkv, HEADS))


@pytest.mark.parametrize("how", ["eager", "checkpoint", "compiled"])
def test_float32_training_under_autocast_runs_on_our_kernels(device, how):
    qkv, through = [x.detach().requires_grad_() for x in inputs(device, dtype=torch.float32)], override()

    def layer(*qkv):
        return hooked(*qkv, HEADS, through=through).sin()

    run = {
        "eager": layer,
        "checkpoint": lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }[how]
    with torch.autocast(device.type, torch.float16):
        loss = run(*qkv).sum()
    gradients = torch.autograd.grad(loss, qkv)
    report = clearattn.report()
    assert report.routes["backward (16-bit)"] == 1 and not report.fallbacks
    stock = torch.autograd.grad(host.attention_pytorch(*qkv, HEADS).sin().sum(), qkv)
    for gradient, expected in zip(gradients, stock, strict=True):
        assert (gradient - expected).norm() / expected.norm() < GRADIENT_BOUNDS["int8"]
