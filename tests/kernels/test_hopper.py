"""Hopper's 16-bit kernels: the forward pass that reads K and V in place, and the backward pass in one sweep."""

from functools import partial

import clearattn
import pytest
import torch
from clearattn.kernels import sequence
from clearattn.ops import dispatch
from clearattn.ops.hard_inputs import KINDS, hard_inputs, underflow_errors
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from harness import DEVICE, IS_HOPPER, check_gradients, gradients, key_mask, make_qkv, random_like, run, spell
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")
forward = pytest.mark.parametrize("kernel", ["hopper16"], indirect=True)
ROUTE = "backward (16-bit; Hopper kernel)"


@pytest.fixture
def leave_out(monkeypatch):
    """Without the kernels that redo bad results, a test sees what the Hopper kernel itself gave."""

    def drop(prefix):
        def launches(*arguments):
            return [
                launch for launch in sequence.list_launches(*arguments) if not launch[0].__name__.startswith(prefix)
            ]

        monkeypatch.setattr("clearattn.kernels.pipeline.list_launches", launches)
        dispatch.remembered_calls.clear()

    yield drop
    dispatch.remembered_calls.clear()


@pytest.fixture
def any_order(monkeypatch, poisoned_memory):
    """Allow sums in any order, while torch still poisons new memory."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)


def assert_within_bound(out, q, k, v, mask=None, **options):
    reference = reference_attention(q, k, v, mask, **options)
    assert (head_errors(out, reference) <= ERROR_BOUNDS["exact"] + underflow_errors(reference, out.dtype)).all()


@forward
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(40, torch.bfloat16), (64, torch.half), (72, torch.bfloat16), (96, torch.half), (128, torch.bfloat16)],
)
def test_plain_calls_need_no_repair(kernel, leave_out, size, dtype):
    leave_out("repair")
    for batch, heads, queries, keys in [(1, 2, 70, 129), (2, 10, 4096, 300), (1, 8, 1499, 1024), (5, 40, 588, 77)]:
        inputs = make_qkv(batch, heads, queries, keys, size, kv_heads=heads // 2, dtype=dtype, layout="NHD")
        out, ran = run(kernel, *inputs, layout="NHD")
        assert list(ran.routes) == ["exact (16-bit; Hopper kernel)"]
        assert_within_bound(out, *inputs)


@forward
@pytest.mark.parametrize("size", [64, 128])
def test_hidden_nan_needs_no_repair(kernel, leave_out, size):
    leave_out("repair")
    q, k, v = make_qkv(3, 2, 300, 500, size)
    visible = key_mask(500, slice(77, None), slice(0, 150), slice(130, 400, 3)).to(DEVICE)
    out, _ = run(kernel, q, k.masked_fill(~visible.mT, torch.nan), v.masked_fill(~visible.mT, torch.nan), visible)
    assert_within_bound(out, q, k, v, visible)


@forward
@pytest.mark.parametrize("rise", [30, 60, 90, 400])
def test_logits_far_above_the_first_tiles(kernel, rise):
    q, k, v = make_qkv(1, 2, 300, 500, 64)
    q[..., 0], k[..., 0], k[:, :, 300:, 0] = 8, 0, rise
    assert_within_bound(run(kernel, q, k, v)[0], q, k, v)


@forward
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.half), (128, torch.bfloat16)])
def test_hard_inputs(kernel, size, dtype):
    for recipe in [{kind: 1} for kind in KINDS] + [{"near-flat": 1, "centred-values": 1}]:
        inputs = [x.to(DEVICE) for x in hard_inputs(recipe, (1, 2, 400, size), (1, 2, 1000, size), dtype, seed=0)]
        assert_within_bound(run(kernel, *inputs)[0], *inputs)


def assert_gradients_within_bound(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        assert head_errors(ours, wanted).max() <= GRADIENT_BOUNDS["auto"]


def check(inputs, mask=None, loss_scale=1.0, **options):
    ours, define = (partial(f, attn_mask=mask, **options) for f in (clearattn.attention, reference_attention))
    return check_gradients(ours, define, inputs, "auto", loss_scale, ROUTE)


@pytest.mark.usefixtures("any_order")
class TestOneSweep:
    @pytest.mark.parametrize(("size", "value_size"), [(40, 40), (128, 128), (128, 32)])
    def test_lengths_and_grouped_heads(self, leave_out, size, value_size):
        leave_out("redo")
        for heads, queries, keys in [(8, 512, 1152), (24, 577, 1100), (8, 1000, 1025)]:
            check(make_qkv(1, heads, queries, keys, size, kv_heads=8, value_size=value_size, layout="NHD"))

    @pytest.mark.parametrize("options", [{"is_causal": True}, {"window": (200, 9)}], ids=str)
    def test_bands(self, leave_out, options):
        leave_out("redo")
        check(make_qkv(1, 8, 1100, 1100, 128), **options)

    @pytest.mark.parametrize("spelling", ["bool", "-10000"])
    def test_hidden_keys_get_zero_whatever_they_hold(self, leave_out, spelling):
        leave_out("redo")
        q, k, v = make_qkv(3, 4, 600, 1100, 128)
        visible = key_mask(1100, slice(900, None), slice(30, 700, 3), slice(0, 300)).to(DEVICE)
        clean = check([q, k, v], spell(visible, spelling))
        spoilt = [q, k.masked_fill(~visible.mT, torch.nan), v.masked_fill(~visible.mT, torch.nan)]
        found = gradients(partial(clearattn.attention, attn_mask=spell(visible, spelling)), spoilt)
        assert all(map(torch.equal, found[1:], clean[1:])) and head_errors(found[0], clean[0]).max() < 1e-3

    def test_rows_without_keys_may_hold_anything(self):
        q, k, v = make_qkv(3, 4, 1100, 1100, 128)
        q[0, :, :70] = q[1] = torch.nan
        check([q, k, v], key_mask(1100, slice(0, 70), slice(None), slice(0)).to(DEVICE), is_causal=True)

    def test_rows_of_absorbing_biases(self):
        check(make_qkv(2, 4, 600, 1100, 128), spell(key_mask(1100, slice(None), slice(500)), "-max"))

    @pytest.mark.parametrize("is_causal", [False, True])
    def test_blocks(self, leave_out, is_causal):
        leave_out("redo")
        blocks = random_like(torch.empty(1, 8, 9, 9, device=DEVICE)) > 0
        blocks[:, :, 3] = False
        mask = blocks.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :1100, :1100]
        ours = partial(clearattn.block_attention, block_mask=blocks, block_size=128, is_causal=is_causal)
        define = partial(reference_attention, attn_mask=mask, is_causal=is_causal)
        check_gradients(ours, define, make_qkv(1, 8, 1100, 1100, 128), "auto", route=ROUTE)

    @pytest.mark.parametrize("loss_scale", [2.0**-8, 2.0**12])
    def test_float16_at_any_loss_scale(self, leave_out, loss_scale):
        leave_out("redo")
        check(make_qkv(1, 8, 600, 1100, 64, dtype=torch.float16), loss_scale=loss_scale)

    def test_heads_on_which_rounding_would_spread(self):
        q, k, v = make_qkv(1, 16, 600, 1100, 128, kv_heads=8)
        k[:, 0] += 30 * random_like(k[:, 0, :1])
        v[:, 1] += 30 * random_like(v[:, 1, :1])
        q[:, 4] *= 8
        q[:, 6] *= 40
        q[:, 9] *= 2000
        k[:, 5, :, 10:14] *= 50
        q[:, 12:14] += 1
        k[:, 6, 0], v[:, 6, 0] = 1, 0
        check([q, k, v])

    def test_sharp_rows_that_spoil_only_dk(self):
        q, k, v = make_qkv(1, 8, 600, 1100, 128)
        k[..., 0] = 0
        q[:, :, :300] = 1.3 * k[:, :, :300]
        q[:, :, :300, 0] = 3000
        check([q, k, v])

    def test_a_cuda_graph_replays_on_new_values(self):
        inputs = [x.requires_grad_() for x in make_qkv(1, 8, 600, 1100, 128)]
        upstream, graph = random_like(inputs[0]), torch.cuda.CUDAGraph()
        check(inputs)
        torch.autograd.grad(clearattn.attention(*inputs), inputs, upstream)
        with torch.cuda.graph(graph):
            found = torch.autograd.grad(clearattn.attention(*inputs), inputs, upstream)
        inputs[2].detach().add_(30)
        graph.replay()
        assert_gradients_within_bound(found, gradients(reference_attention, [x.double() for x in inputs]))

    def test_an_expanded_gradient(self):
        inputs = [x.requires_grad_() for x in make_qkv(1, 8, 600, 1100, 128)]
        upstream = random_like(inputs[0][:, :1, :1]).expand_as(inputs[0])
        found = torch.autograd.grad(clearattn.attention(*inputs), inputs, upstream)
        assert ROUTE in clearattn.report().routes
        assert_gradients_within_bound(found, torch.autograd.grad(reference_attention(*inputs), inputs, upstream))

    def test_a_forward_pass_that_left_no_log_sum_exp(self, monkeypatch):
        run_call = dispatch.run_call
        monkeypatch.setattr("clearattn.ops.traced.run_call", lambda *arguments: (run_call(*arguments)[0], None))
        check(make_qkv(1, 8, 600, 1100, 128))


def test_gradients_repeat_when_torch_is_asked_to_be_deterministic():
    inputs = make_qkv(1, 8, 600, 1100, 128)
    first, second = (check_gradients(clearattn.attention, reference_attention, inputs, "auto") for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("wrapper", ["compiled", "checkpointed"])
def test_one_sweep_under(wrapper):
    torch.use_deterministic_algorithms(False)  # not `any_order`, whose answer the compiler would restore

    def checkpointed(*inputs):
        return checkpoint(clearattn.attention, *inputs, use_reentrant=False)

    attend = torch.compile(clearattn.attention, fullgraph=True) if wrapper == "compiled" else checkpointed
    inputs = make_qkv(1, 8, 600, 1100, 128)
    found = gradients(attend, inputs)
    assert clearattn.report().routes[ROUTE] == 1
    assert_gradients_within_bound(found, gradients(reference_attention, [x.double() for x in inputs]))
