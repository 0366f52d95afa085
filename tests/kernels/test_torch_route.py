"""Where `auto` lets torch's kernel do the work, it says so and still keeps its promises."""

import clearattn
import pytest
import torch
from clearattn.ops import dispatch, routing
from clearattn.ops.hard_inputs import hard_inputs
from clearattn.ops.precision import ERROR_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from clearattn.ops.report import TORCH_IS_FASTER
from harness import DEVICE, make_qkv


@pytest.fixture(autouse=True)
def torch_is_chosen(monkeypatch, caplog):
    monkeypatch.setattr(routing, "choose_kernel", lambda precision, *_: "torch" if precision == "auto" else "exact")
    dispatch.remembered_calls.clear()
    yield
    dispatch.remembered_calls.clear()
    ran = clearattn.report()
    assert list(ran.fallbacks) == [TORCH_IS_FASTER] and not ran.calls
    assert not caplog.get_records("call")


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_first_and_later_calls_agree(layout):
    q, k, v = make_qkv(2, 2, 150, 200, 64, layout=layout)
    in_layout = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    first, later = (clearattn.attention(*map(in_layout, (q, k, v)), layout=layout, scale=0.2) for _ in range(2))
    assert first.is_contiguous() and later.is_contiguous() and torch.equal(first, later)
    assert head_errors(in_layout(first), reference_attention(q, k, v, scale=0.2)).max() <= ERROR_BOUNDS["exact"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["largest-scores", "largest-values", "one-largest-channel"])
def test_overflow_is_repaired(kind, dtype):
    is_channel = kind == "one-largest-channel"
    q, k, v = hard_inputs({"near-flat" if is_channel else kind: 1}, (1, 1, 150, 64), (1, 1, 200, 64), dtype, seed=0)
    if is_channel:
        v[:, :, 150:, 40] = torch.finfo(dtype).max
    q, k, v = (x.to(DEVICE) for x in (q, k, v))
    assert head_errors(clearattn.attention(q, k, v), reference_attention(q, k, v)).max() <= ERROR_BOUNDS["auto"]


@pytest.mark.parametrize("recipe", [{"near-flat": 1, "centred-values": 1}, {"smallest-values": 0.5}], ids=str)
def test_results_that_cancel_or_vanish_are_repaired(recipe):
    inputs = hard_inputs(recipe, (1, 1, 150, 64), (1, 1, 1000, 64), torch.bfloat16, seed=0)
    q, k, v = (x.to(DEVICE) for x in inputs)
    assert head_errors(clearattn.attention(q, k, v), reference_attention(q, k, v)).max() <= ERROR_BOUNDS["auto"]


def test_a_nan_stays_and_is_reported():
    q, k, v = make_qkv(1, 1, 150, 200, 64)
    v[0, 0, 170, 40] = torch.nan
    out = clearattn.attention(q, k, v, label="blocks.3")
    assert torch.equal(out.isnan(), reference_attention(q, k, v).isnan())
    assert clearattn.report().first_nan_layer == "blocks.3"
