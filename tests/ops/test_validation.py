"""Bad input raises an error that starts with the argument's name; untidy input gives the clean result."""

import clearattn
import numpy
import pytest
import torch
from harness import DEVICE


def zeros(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def batched():
    return {"q": zeros(2, 4, 5, 64), "k": zeros(2, 2, 7, 64), "v": zeros(2, 2, 7, 64)}


def packed():
    tensors = {"q": zeros(5, 4, 64), "k": zeros(7, 2, 64), "v": zeros(7, 2, 64)}
    return tensors | {"cu_seqlens_q": [0, 2, 5], "cu_seqlens_k": [0, 3, 7]}


def in_blocks():
    return batched() | {"block_mask": zeros(1, 1, dtype=torch.bool), "block_size": 16}


def selecting():
    return batched() | {"block_indices": zeros(2, 2, 5, 3, dtype=torch.int64), "block_size": 16}


# The argument, its bad value, and the words that give the cause.
BAD_OPTIONS = [
    ("precision", "int4", "'int4'"),
    ("precision", None, "auto, fast, int8, fp8, exact"),
    ("is_causal", "false", "True or False"),
    ("scale", "0.125", "a number"),
    ("scale", torch.tensor(0.125), "a number"),
    ("scale", float("nan"), "finite"),
    ("scale", float("inf"), "finite"),
    ("window", -1, "None for no limit"),
    ("window", (3, -1), "None for no limit"),
    ("window", (1, 2, 3), "pair"),
    ("window", 2.5, "2.5"),
    ("label", [1], "text"),
]
BAD_BATCHED = [
    ("q", None, "a tensor"),
    ("v", [[1.0]], "a tensor"),
    ("q", zeros(4, 5, 64), "4 axes"),
    ("k", zeros(1, 2, 2, 7, 64), "4 axes"),
    ("q", zeros(2, 4, 5, 64, dtype=torch.int32), "floating-point"),
    ("q", zeros(2, 4, 5, 64).to(torch.float8_e4m3fn), "16 bits or more"),
    ("k", zeros(2, 2, 7, 64, dtype=torch.float16), "dtype"),
    ("v", zeros(2, 2, 7, 64, device="meta"), "device"),
    ("k", zeros(3, 2, 7, 64), "batch size"),
    ("k", zeros(2, 2, 7, 32), "head size"),
    ("k", zeros(2, 3, 7, 64), "must divide"),
    ("v", zeros(2, 2, 6, 64), "tokens"),
    ("v", zeros(2, 4, 7, 64), "heads"),
    ("q", zeros(2, 4, 1, 64).expand(2, 4, 2**26 + 1, 64), "limit"),
    ("layout", "BHSD", "'HND' or 'NHD'"),
    ("attn_mask", True, "a tensor"),
    ("attn_mask", zeros(5, 7, dtype=torch.int64), "boolean"),
    ("attn_mask", zeros(5, 7, device="meta"), "device"),
    ("attn_mask", zeros(2, 7), "does not broadcast"),
    ("attn_mask", zeros(2, 2, 5, 7), "does not broadcast"),
    ("attn_mask", zeros(1, 2, 4, 5, 7), "does not broadcast"),
    ("kv_lens", 7, "tensor or list"),
    ("kv_lens", [7], "each of the 2 batch items"),
    ("kv_lens", [7, 8], "between 0 and the 7"),
    ("kv_lens", [-1, 7], "between 0 and the 7"),
    ("kv_lens", [1.5, 7], "whole numbers"),
    ("kv_lens", torch.tensor([3.0, 7.0]), "whole numbers"),
    ("kv_lens", torch.tensor([[3], [7]]), "one axis"),
    ("q_lens", [5, 6], "between 0 and the 5"),
]
BAD_PACKED = [
    ("q", zeros(1, 5, 4, 64), "3 axes"),
    ("k", zeros(7, 3, 64), "must divide"),
    ("v", zeros(6, 2, 64), "tokens"),
    ("cu_seqlens_q", None, "tensor or list"),
    ("cu_seqlens_q", [0], "one entry more"),
    ("cu_seqlens_q", [0, 4, 2], "cumulative"),
    ("cu_seqlens_k", [0, 3, 8], "between 0 and the 7"),
    ("cu_seqlens_k", [0, 7], "3 entries"),
]
BAD_BLOCKS = [
    ("block_mask", None, "a tensor"),
    ("block_mask", zeros(1, 1), "boolean"),
    ("block_mask", zeros(5, 7, dtype=torch.bool), "does not broadcast"),
    ("block_size", 24, "multiple of 16"),
    ("block_size", (16, 0), "multiple of 16"),
    ("block_size", (16, 16, 16), "pair"),
]
BAD_SELECTIONS = [
    ("block_indices", zeros(2, 2, 5, 3), "whole numbers"),
    ("block_indices", zeros(2, 5, 2, 3, dtype=torch.int64), "(2, 2, 5)"),
    ("block_indices", zeros(2, 2, 5, 1, dtype=torch.int64).expand(-1, -1, -1, 2**28), "limit"),
    ("block_size", "64", "multiple of 16"),
]
BAD_SPARSE = [
    ("density", 0, "above 0"),
    ("density", 20, "0.2 for 20%"),
    ("density", float("nan"), "above 0"),
    ("density", "0.2", "a number"),
    ("regroup", "no", "True or False"),
    ("conditioning", 3, "a slice"),
    ("conditioning", slice(0, 6, 2), "no step"),
    ("conditioning", [slice(2), slice(8)], "past the 7"),
    ("conditioning_queries", slice(6), "past the 5"),
]


@pytest.mark.parametrize(
    ("function", "good", "name", "value", "cause"),
    [
        pytest.param(function, good, *case, id=f"{function.__name__}-{case[0]}-{case[2]}")
        for function, good, cases in (
            (clearattn.attention, batched, BAD_BATCHED + BAD_OPTIONS),
            (clearattn.attention_varlen, packed, BAD_PACKED + BAD_OPTIONS),
            (clearattn.block_attention, in_blocks, BAD_BLOCKS),
            (clearattn.selected_attention, selecting, BAD_SELECTIONS),
            (clearattn.sparse_attention, batched, BAD_SPARSE),
        )
        for case in cases
    ],
)
def test_the_error_names_the_argument_and_the_cause(function, good, name, value, cause):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b") as raised:
        function(**good() | {name: value})
    assert cause in str(raised.value)
    ran = clearattn.report()
    assert not ran.calls and not ran.fallbacks


def test_a_good_call_does_not_let_a_similar_bad_one_through():
    clearattn.attention(**batched())
    assert clearattn.report().calls.total() == 1
    for name, value, _ in BAD_BATCHED + BAD_OPTIONS:
        with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
            clearattn.attention(**batched() | {name: value})


def test_an_unknown_option_is_not_dropped():
    with pytest.raises(TypeError, match="dropout_p"):
        clearattn.attention(**batched(), dropout_p=0.1)
    with pytest.raises(TypeError, match="attn_mask"):
        clearattn.attention_varlen(**packed(), attn_mask=zeros(5, 7))


def test_fp8_on_a_gpu_without_it(monkeypatch, first_call):
    monkeypatch.setenv("CLEARATTN_TARGET", "sm86")
    with pytest.raises(ValueError, match=r"^precision 'fp8' needs a GPU with FP8.*sm86"):
        clearattn.attention(**batched(), precision="fp8")


@pytest.mark.parametrize(
    ("untidy", "clean"),
    [
        ({"precision": " Exact ", "layout": "hnd "}, {"precision": "exact"}),
        ({"window": [2, 2], "scale": 1}, {"window": 2, "scale": 1.0}),
        ({"window": numpy.int64(2), "kv_lens": numpy.array([3, 2])}, {"window": 2, "kv_lens": [3, 2]}),
        ({"is_causal": 1}, {"window": (None, 0)}),
        ({"kv_lens": (3, 7)}, {"kv_lens": torch.tensor([3, 7], dtype=torch.int32, device=DEVICE)}),
        ({"kv_lens": torch.tensor([3, 0, 7, 0])[::2]}, {"kv_lens": [3, 7]}),
    ],
)
def test_other_spellings_give_the_same_result(untidy, clean):
    tensors = {name: x.normal_() for name, x in batched().items()}
    assert torch.equal(clearattn.attention(**tensors, **untidy), clearattn.attention(**tensors, **clean))
    assert clearattn.report().calls.total() == 2
