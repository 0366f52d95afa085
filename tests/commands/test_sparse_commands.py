import json
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from clearattn.cli.bench_cases import SUITE, TEN_TIMES_FLUX
from clearattn.cli.bench_measure import Measurement
from clearattn.cli.bench_results import BenchResults, CaseResult
from clearattn.cli.patterns import TopBlocks
from clearattn.cli.sol_attn import SolAttn
from clearattn.cli.sparse_accuracy import Trial
from clearattn.cli.sparse_results import SparseResults
from clearattn.ops.captures import Capture, save_capture
from test_bench import cases


@pytest.fixture
def kitchen(monkeypatch):
    """A stand-in for comfy-kitchen that follows its rule of selection. Gives the density of each call made."""
    densities = []

    def sol_key_order(q, k):
        return k[..., 0].transpose(1, 2).argsort().int()

    def sol_attn(q, k, v, *, tau=1.0, scale=None, topk_ratio=0.0, token_aug=0, key_order_from=None):
        order = torch.arange(q.shape[1], device=q.device).view(1, 1, -1)
        order = (order if key_order_from is None else sol_key_order(q, k).long())[..., None]
        q, k, v = (x.transpose(1, 2).take_along_dim(order, 2) for x in (q, k, v))
        centres, keys = (F.avg_pool2d(x.float(), (64, 1), ceil_mode=True) for x in (q, k))
        scores = centres @ (keys - keys.mean(2, keepdim=True)).mT
        if topk_ratio:
            kept = scores >= scores.topk(round(topk_ratio * scores.shape[3])).values[..., -1:]
        else:
            kept = scores > tau * (centres**2 * keys.var(2, correction=0, keepdim=True)).sum(3, keepdim=True).sqrt()
        kept |= torch.ones_like(kept).tril(1).triu(-1)
        densities.append(kept.float().mean().item() + token_aug / q.shape[2])
        mask = kept.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., : q.shape[2], : q.shape[2]]
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return out.take_along_dim(order.argsort(2), 2).transpose(1, 2)

    monkeypatch.setitem(sys.modules, "comfy_kitchen", types.SimpleNamespace(sol_attn=sol_attn))
    monkeypatch.setitem(sys.modules, "comfy_kitchen.backends.cuda", types.SimpleNamespace(sol_key_order=sol_key_order))
    return densities


def drifting(tokens, heads=1, size=32):
    """Keys that resemble their neighbours, and the queries of their own place."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, heads, tokens, size, generator=generator)
    places = F.interpolate(torch.randn(1, heads, tokens // 100, size, generator=generator), (tokens, size))
    return Capture(*(x.half() for x in (q + places, k + places, v)))


@pytest.mark.parametrize(
    "setting", [{}, {"regroup": True}, {"extra_keys": 256}, {"by_threshold": True}], ids=lambda setting: str(setting)
)
def test_kitchen_is_set_to_the_density_that_it_then_computes(kitchen, setting):
    attend = SolAttn(TopBlocks(**{"density": 0.25, "regroup": False} | setting))
    attend(drifting(2500, heads=2))
    assert attend.density == pytest.approx(kitchen[0], abs=0.001) and attend.density == pytest.approx(0.25, abs=0.013)


def test_choosing_sparse_cases():
    chosen = cases("--sparse")
    assert len(chosen) == 12 and {case.targets["fast"] for case in chosen} == {2}
    assert [(case.name, case.targets) for case in cases("--sparse", "--cases", "flux", "--densities", "15 %,.15")] == [
        ("flux 15%", {}),
        ("flux 15% regrouped", {}),
    ]


def test_ten_times_the_length_is_set_beside_the_arithmetic():
    assert cases("--cases", "flux-10x") == [SUITE["flux"], TEN_TIMES_FLUX]
    assert [case.with_backward for case in cases("--training", "--cases", "flux-10x")] == [True, True]

    def result(case, memory, **times):
        return CaseResult(case, {name: Measurement(ms, 30, memory) for name, ms in times.items()})

    summary = BenchResults([result(SUITE["flux"], 2, auto=1, fast=1), result(TEN_TIMES_FLUX, 2.2, auto=90, fast=110)])
    assert "100x the arithmetic, and takes 90x the time and 11x the memory" in summary.summary()
    assert "110x the time (MISSED)" in summary.summary()


def test_the_verdict_is_against_the_best_setting_that_ran_on_every_head():
    def trials(contender, setting, ms, *errors):
        return [Trial(str(n), contender, setting, 0.2, 0.2, ms, [error]) for n, error in enumerate(errors)]

    results = SparseResults(
        trials("dense", "", 4, 0.01, 0.01)
        + trials("auto", "regrouped", 1, 0.1, 0.4)
        + trials("fast", "regrouped", 1, 0.5, 0.5)
        + trials("comfy-kitchen", "top-k", 2, 0.8, 0.8)
        + trials("comfy-kitchen", "regrouped", 3, 0.4, 0.4)
        + trials("comfy-kitchen", "threshold", 3, 0.01)
    )
    assert "auto at 20%: 0.50x the error (target: at most 1) and 3.00x the speed" in results.text()
    assert "fast at 20%: 1.25x the error (target: at most 1, MISSED)" in results.text() and not results.failed
    assert SparseResults(results.trials + trials("auto", "in order", 1, 0.1, float("nan"))).failed


def test_bench_times_ours_beside_kitchen_and_our_dense_call(command, kitchen):
    status, printed = command(
        *("bench", "--sparse", "--shape", "1,1,512,512,32", "--densities", "0.75", "--rounds", "1"),
        *("--contenders", "exact", "comfy-kitchen", "dense"),
    )
    assert status == 0, printed
    in_order, regrouped = json.loads(Path("clearattn-results/bench-sparse.json").read_text())["cases"]
    assert not in_order["pattern"]["regroup"] and regrouped["pattern"]["regroup"]
    for case in (in_order, regrouped):
        ours, theirs, dense = case["contenders"].values()
        assert ours["route"].startswith("sparse") and ours["over_yardstick"] == pytest.approx(theirs["ms"] / ours["ms"])
        assert ours["density"] == pytest.approx(theirs["density"], abs=0.07) and dense["density"] is None
        assert dense["error"] < 0.03 < ours["error"]


def test_accuracy_plots_each_setting_at_the_density_that_ours_reached(command, kitchen):
    save_capture("call.safetensors", *drifting(400)[:3])
    status, printed = command("accuracy", "--sparse", ".", "--densities", "50%", "--contenders", "exact,comfy-kitchen")
    assert status == 0, printed
    dense, *sparse = json.loads(Path("clearattn-results/accuracy-sparse.json").read_text())["points"]
    assert abs(sparse[0]["density"] - 0.5) > 0.1, "the kernels round the density, and the peer has to follow"
    assert sparse[3]["density"] == pytest.approx(sparse[0]["density"], abs=0.07) and "exact at 50%" in printed
    assert len(sparse) == 7 and dense["over_dense"] == 1 and all(dense["error"] < p["error"] < 1 for p in sparse)
    assert Path("clearattn-results/accuracy-sparse.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--densities", "0.1"], "--densities needs --sparse"),
        (["bench", "--sparse", "--densities", "10"], "above 0 and below 1"),
        (["bench", "--sparse", "--densities", "nan"], "above 0 and below 1"),
        (["bench", "--sparse", "--training"], "--sparse does not go with --training"),
        (["bench", "--sparse", "--contenders", "sage"], "sageattention can run none"),
        (["accuracy", "--sparse"], "takes only captures"),
        (["accuracy", "--sparse", "causal.safetensors"], "causal.safetensors is causal"),
        (["accuracy", "--sparse", ".", "--contenders", "torch"], "torch has no sparse attention"),
    ],
)
def test_bad_options_are_named(command, arguments, message):
    save_capture("causal.safetensors", *drifting(100)[:3], is_causal=True)
    status, printed = command(*arguments)
    assert status == 2 and message in printed and not Path("clearattn-results").exists()
