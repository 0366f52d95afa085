import pytest
import torch
from clearattn.ops.hard_inputs import KINDS, hard_inputs, underflow_errors

Q_SHAPE, KV_SHAPE = (1, 4, 50, 32), (1, 2, 300, 32)


def make(recipe, dtype=torch.bfloat16, seed=0):
    return hard_inputs(recipe, Q_SHAPE, KV_SHAPE, dtype, seed)


def same(first, second):
    return all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_kind_is_finite_repeatable_and_its_own(dtype):
    for kind in KINDS:
        tensors = make({kind: 1.3}, dtype)
        assert [x.shape for x in tensors] == [Q_SHAPE, KV_SHAPE, KV_SHAPE], kind
        assert all(x.dtype == dtype and x.isfinite().all() for x in tensors), kind
        assert same(tensors, make({kind: 1.3}, dtype)) and not same(tensors, make({kind: 1.3}, dtype, seed=1)), kind
        assert same(tensors, make({}, dtype)) == (kind == "gaussian"), kind
    assert all(x.isfinite().all() for x in make(dict.fromkeys(KINDS, 1.3), dtype))


def test_the_sink_takes_most_of_the_weight():
    q, k, _ = (x[0, 0].float() for x in make({"sink": 1}))
    weights = (q @ k.T / 32**0.5).softmax(-1)
    assert len(weights.argmax(-1).unique()) == 1 and 0.7 < weights.amax(-1).mean() < 0.95


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_ends_of_the_range_are_reached(dtype):
    assert make({"largest-values": 1}, dtype)[2].abs().max() == torch.finfo(dtype).max
    assert 0 < make({"smallest-values": 1.5}, dtype)[2].abs().max() < torch.finfo(dtype).tiny


def test_only_subnormal_outputs_earn_an_allowance():
    reference = torch.tensor([1.0001, 1.25 * 2**-24, 2**-30], dtype=torch.float64).view(1, 3, 1, 1)
    assert underflow_errors(reference, torch.float16).tolist() == [[0, 0.2, 1]]


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="'sinks', which is not one of"):
        make({"sinks": 1})
