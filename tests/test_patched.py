"""`patched()` gives torch's `scaled_dot_product_attention` its usual meaning on our kernels, inside the block only."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import clearattn
import pytest
import torch
from clearattn.ops.precision import GRADIENT_BOUNDS
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint


def inputs(device, q_shape=(2, 2, 9, 32), k_shape=None):
    torch.manual_seed(0)
    shapes = (q_shape, k_shape or q_shape, k_shape or q_shape)
    return [torch.randn(shape).to(device, torch.float16) for shape in shapes]


def assert_near(out, expected, bound=0.005):
    assert out.shape == expected.shape
    assert (out.double() - expected.double()).norm() < bound * expected.double().norm()


def served_and_declined():
    report = clearattn.report(reset=True)
    return report.calls.total(), report.fallbacks.total()


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "mask_shape", "options"),
    [
        ((2, 2, 9, 32), (2, 2, 13, 32), (2, 1, 1, 13), {}),
        ((2, 2, 9, 32), (2, 2, 13, 32), (9, 13), {"scale": 0.4}),
        ((1, 2, 9, 32), (1, 2, 13, 32), None, {"is_causal": True}),
        ((1, 4, 9, 32), (1, 2, 13, 32), None, {"enable_gqa": True}),
        ((1, 2, 9, 32), (1, 1, 13, 32), None, {}),
        ((9, 32), (13, 32), (9, 13), {}),
        ((3, 9, 32), (3, 13, 32), (3, 1, 13), {}),
        ((2, 2, 1, 9, 32), (2, 2, 1, 13, 32), (2, 1, 1, 13), {}),
    ],
)
def test_every_form_of_the_call_matches_torch(q_shape, k_shape, mask_shape, options, device):
    q, k, v = inputs(device, q_shape, k_shape)
    mask = mask_shape and (torch.rand(mask_shape) < 0.6).to(device)
    expected = sdpa(q.double(), k.double(), v.double(), mask, **options)
    with clearattn.patched(precision="exact"):
        by_position = sdpa(q, k, v, mask, 0.0, **options)
        by_keyword = sdpa(value=v, key=k, query=q, attn_mask=mask, **options)
    assert_near(by_position, expected)
    assert torch.equal(by_keyword, by_position)
    assert served_and_declined() == (2, 0)


def test_the_redirect_ends_with_the_block_and_stays_on_its_thread(device):
    q, k, v = inputs(device)
    stock = sdpa(q, k, v)
    with pytest.raises(KeyError), clearattn.patched(precision="int8"), ThreadPoolExecutor(1) as pool:
        assert not torch.equal(sdpa(q, k, v), stock)
        assert torch.equal(pool.submit(sdpa, q, k, v).result(), stock)
        raise KeyError
    assert torch.equal(sdpa(q, k, v), stock)
    assert served_and_declined() == (1, 0)


def test_the_innermost_block_decides_and_counts_once(device):
    q, k, v = inputs(device)
    with clearattn.patched(precision="int8"), clearattn.patched(precision="exact"):
        sdpa(q, k, v)
        sdpa(q, k, v, dropout_p=0.5)
        sdpa(q.float(), k.float(), v.float())
    assert [route.split()[0] for route in clearattn.report().routes] == ["exact"]
    assert served_and_declined() == (1, 2)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda q, k, v: sdpa(q, k, v, dropout_p=0.5), "dropout"),
        (lambda q, k, v: sdpa(q.float(), k.float(), v.float()), "float32"),
        (lambda q, k, v: sdpa(*(x.repeat(1, 1, 1, 16) for x in (q, k, v))), "head size"),
        (lambda q, k, v: sdpa(q, k[:1], v[:1]), "batch"),
        (lambda q, k, v: sdpa(q[:, :, :4], k, v, causal_lower_right(4, 9)), "CausalBias"),
    ],
)
def test_what_we_cannot_serve_gets_torchs_result_and_a_reason(call, reason, device):
    q, k, v = inputs(device)
    torch.manual_seed(1)
    stock = call(q, k, v)
    torch.manual_seed(1)
    with clearattn.patched():
        assert torch.equal(call(q, k, v), stock)
    [recorded] = clearattn.report().fallbacks
    assert reason in recorded
    assert served_and_declined() == (0, 1)


def test_torchs_own_layers_are_reached(device):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True).to(device, torch.float16).eval().requires_grad_(False)
    x = torch.randn(2, 9, 64).to(device, torch.float16)
    options = dict(key_padding_mask=(torch.arange(9) >= torch.tensor([[5], [9]])).to(device), need_weights=False)
    with clearattn.patched(precision="exact"):
        out, _ = layer(x, x, x, **options)
    assert_near(out, layer(x, x, x, **options)[0])
    assert served_and_declined() == (1, 0)


def test_a_compiled_function_follows_the_block(device):
    q, k, v = inputs(device)
    compiled = torch.compile(lambda dropout: sdpa(q, k, v, dropout_p=dropout) * 2, fullgraph=True, backend="aot_eager")
    stock = compiled(0.0)
    with clearattn.patched(precision="int8"):
        assert_near(compiled(0.0), stock, 0.03)
        assert served_and_declined() == (1, 0)
        compiled(0.5)
    assert list(clearattn.report(reset=True).fallbacks) == ["the call asks for dropout"]
    assert torch.equal(compiled(0.0), stock)
    assert served_and_declined() == (0, 0)


def routes():
    report = clearattn.report(reset=True)
    assert not report.fallbacks
    return {route.split()[0]: count for route, count in report.routes.items()}


def leaves(device, dtype=torch.float16):
    return [x.to(dtype).requires_grad_() for x in inputs(device, (1, 2, 9, 32))]


def block(q, k, v):
    return sdpa(q.sin(), k, v).sin()


def assert_gradients_of(function, tensors, precision="exact"):
    doubles = [x.detach().double().requires_grad_() for x in tensors]
    for x, expected in zip(tensors, torch.autograd.grad(function(*doubles).sum(), doubles), strict=True):
        assert_near(x.grad, expected, GRADIENT_BOUNDS[precision])


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_training_runs_on_our_kernels_under_autocast(precision, device):
    qkv = leaves(device, torch.float32)
    with clearattn.patched(precision=precision), torch.autocast(device.type, torch.float16):
        out = block(*qkv)
    out.sum().backward()
    assert routes() == {precision: 1, "backward": 1}
    assert_gradients_of(block, qkv, precision)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_runs", ["inside the block", "after it", "on another thread"])
def test_a_checkpoint_recomputes_on_our_kernels(reentrant, backward_runs, device):
    qkv = leaves(device)
    with clearattn.patched(precision="exact"):
        loss = checkpoint(block, *qkv, use_reentrant=reentrant).sum()
        if backward_runs == "inside the block":
            loss.backward()
    if backward_runs == "after it":
        loss.backward()
    if backward_runs == "on another thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
    assert routes() == {"exact": 2, "backward": 1}
    assert_gradients_of(block, qkv)


def test_nested_checkpoints_recompute_on_our_kernels(device):
    def outer(q, k, v):
        return block(checkpoint(block, q, k, v, use_reentrant=False), k, v)

    qkv = leaves(device)
    with clearattn.patched(precision="exact"):
        loss = checkpoint(outer, *qkv, use_reentrant=False).sum()
    loss.backward()
    assert routes() == {"exact": 5, "backward": 2}
    assert_gradients_of(outer, qkv)


def test_a_block_inside_a_checkpoint_covers_no_more_when_recomputed(device):
    def half_patched(q, k, v):
        with clearattn.patched(precision="exact"):
            q = block(q, k, v)
        return block(q, k, v)

    qkv = leaves(device)
    checkpoint(half_patched, *qkv, use_reentrant=False).sum().backward()
    assert routes() == {"exact": 2, "backward": 1}


def test_blocks_can_be_a_checkpoints_own_contexts(device):
    def contexts():
        return clearattn.patched(precision="exact"), clearattn.patched(precision="exact")

    qkv = leaves(device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    checkpoint(compiled, *qkv, use_reentrant=False, context_fn=contexts).sum().backward()
    assert routes() == {"exact": 2, "backward": 1}
    assert_gradients_of(block, qkv)


def test_a_compiled_function_trains_on_our_kernels(device):
    qkv = leaves(device)
    with clearattn.patched(precision="int8"):
        loss = torch.compile(block, fullgraph=True, backend="aot_eager")(*qkv).sum()
    loss.backward()
    assert routes() == {"int8": 1, "backward": 1}
    assert_gradients_of(block, qkv, "int8")


def test_a_checkpoint_inside_compiled_code_is_served_or_reported(device):
    qkv = leaves(device)
    compiled = torch.compile(lambda *x: checkpoint(block, *x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    with clearattn.patched(precision="exact"):
        loss = compiled(*qkv).sum()
    loss.backward()
    # Which of the two depends on whether this release of torch hands the checkpoint itself to function modes.
    assert served_and_declined() in [(3, 0), (0, 1)]
    assert_gradients_of(block, qkv)


def test_two_threads_each_keep_their_own_precision(device):
    q, k, v = inputs(device)
    both_inside = Barrier(2, timeout=60)

    def attend(precision):
        with clearattn.patched(precision=precision):
            both_inside.wait()
            out = sdpa(q, k, v)
            both_inside.wait()
        return out

    with ThreadPoolExecutor(2) as pool:
        exact, int8 = pool.map(attend, ["exact", "int8"])
    assert routes() == {"exact": 1, "int8": 1}
    assert torch.equal(exact, clearattn.attention(q, k, v, precision="exact"))
    assert torch.equal(int8, clearattn.attention(q, k, v, precision="int8"))


def test_bad_input_is_refused(device):
    with pytest.raises(ValueError, match="precision"):
        clearattn.patched(precision="int4")
    with clearattn.patched(), pytest.raises(RuntimeError):
        sdpa(*inputs(device, (1, 4, 9, 32), (1, 2, 9, 32)))
