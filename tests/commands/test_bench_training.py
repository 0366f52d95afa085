import json
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from clearattn.cli import contenders
from clearattn.cli.bench_cases import TRAINING_SUITE
from clearattn.cli.bench_measure import Measurement, measure_case
from clearattn.cli.bench_results import BenchResults, CaseResult
from clearattn.cli.patterns import RandomBlocks, RandomSelection
from clearattn.cli.sparse_peers import full_block_mask

SELECTED = replace(
    TRAINING_SUITE["selected"], heads=4, key_heads=2, queries=70, keys=70, head_size=32, pattern=RandomSelection(4, 16)
)


def draw(pattern, heads, tokens):
    x = torch.empty(2, heads, tokens, 1)
    return pattern.draw(x, x, torch.Generator().manual_seed(0))


def test_a_run_gives_gradient_errors(command):
    status, printed = command(
        *("bench", "--training", "--shape", "2,1,20,70,32,30", "--rounds", "1", "--contenders", "exact", "torch")
    )
    assert status == 0, printed
    (case,) = json.loads(Path("clearattn-results/bench-training.json").read_text())["cases"]
    for measured in case["contenders"].values():
        assert len(measured["gradient_errors"]) == 3 and all(0 < e < 0.01 for e in measured["gradient_errors"])
    assert "backward (16-bit)" in case["contenders"]["exact"]["route"]
    assert "Error of dQ, dK, dV" in printed and Path("clearattn-results/bench-training.png").exists()


@pytest.mark.parametrize("spoilt", range(3))
def test_a_wrong_gradient_of_ours_fails_the_run(command, monkeypatch, spoilt):
    def attention(*tensors, **options):
        qkv = list(tensors[:3])
        qkv[spoilt] = qkv[spoilt].clone()
        qkv[spoilt].register_hook(lambda gradient: 1.1 * gradient)
        return F.scaled_dot_product_attention(*qkv)

    monkeypatch.setattr(contenders, "attention", attention)
    status, printed = command("bench", "--training", "--shape", "1,2,8,8,64", "--contenders", "auto", "--rounds", "1")
    assert status == 1 and "FAILED: gradient error over 0.04" in printed


def test_block_masks_hold_the_diagonal_and_reach_flex_as_full_blocks():
    mask = draw(RandomBlocks(0.1, 128), 3, 40 * 128 - 8)
    assert (mask.sum(3) == 4).all() and mask.diagonal(dim1=2, dim2=3).all() and not mask[0, 0].equal(mask[0, 1])
    block_mask = full_block_mask(mask, 128, 5112, 5112)
    assert block_mask.to_dense().bool().equal(mask) and not block_mask.kv_num_blocks.any()


def test_selections_hold_the_first_previous_and_own_block():
    for token, listed in enumerate(draw(RandomSelection(5, 16), 1, 200)[1, 0].tolist()):
        own, blocks = token // 16, [block for block in listed if block >= 0]
        assert {0, max(own - 1, 0), own} <= set(blocks) and len(set(blocks)) == len(blocks) == min(5, own + 1)
        assert max(blocks) == own


@pytest.mark.parametrize("drops_a_head", [False, True])
def test_the_check_follows_a_selection_through_grouped_heads(monkeypatch, device, drops_a_head):
    def selected_branch(q, k, v, block_indices, block_counts, block_size, scale, cu_seqlens):
        assert all(x.is_contiguous() for x in (q, k, v, block_indices))
        key = torch.arange(k.shape[1], device=device)
        mask = (block_indices.transpose(1, 2)[..., None] == key // block_size).any(3) & (key <= key[:, None])
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        k, v, mask = (x.repeat_interleave(2, 1) for x in (k, v, mask))
        if drops_a_head:
            k = torch.cat([k[:, :2], k[:, 2:3].detach(), k[:, 3:]], 1)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)

    module = types.SimpleNamespace(ParallelNSAFunction=types.SimpleNamespace(apply=selected_branch))
    monkeypatch.setitem(sys.modules, "fla.ops.nsa.parallel", module)
    (measured,) = measure_case(SELECTED, ["fla", "torch", "flex"], device, 1, 0).values()
    assert measured.error < 0.005 and measured.problem == ("wrong: gradient error over 0.15" if drops_a_head else "")


@pytest.mark.parametrize("pattern", [RandomSelection(3, 16), RandomBlocks(0.5, 32)], ids=str)
def test_our_kernels_pass_the_check_on_each_pattern(pattern, device):
    case = replace(SELECTED, heads=2, key_heads=1, queries=50, keys=50, pattern=pattern)
    measured = measure_case(case, ["exact"], device, 1, 0)["exact"]
    assert not measured.problem and not measured.fell_back and "backward (16-bit)" in measured.route


def test_each_case_has_its_own_yardstick():
    def result(case, **times):
        measurements = {name.replace("_", "-"): Measurement(ms, host_us=30) for name, ms in times.items()}
        return CaseResult(TRAINING_SUITE[case], measurements)

    summary = BenchResults(
        [
            result("flux", auto=1.0, torch_cudnn=0.8, torch_flash=1.1),
            result("qwen-masked", auto=1.0, torch_cudnn=1.9, torch_efficient=5.0),
            result("blocks-480p", auto=1.0, flex=2.0, flex_autotuned=1.5),
        ]
    ).summary()
    assert "1.10x (1)" in summary and "1.90x (2, MISSED)" in summary and "1.50x (1.3)" in summary


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "selected"], "'selected' needs --training"),
        (["--training", "--cases", "sd15"], "'sd15' is not one of the training cases"),
        (["--training", "--cases", "flux", "--contenders", "fla"], "fla can run none of the chosen cases"),
        (["--training", "--contenders", "sage"], "sageattention can run none"),
        (["--training", "--models"], "does not go with --training"),
    ],
)
def test_bad_options_are_named(command, arguments, message):
    status, printed = command("bench", *arguments)
    assert status == 2 and message in printed and not Path("clearattn-results").exists()
