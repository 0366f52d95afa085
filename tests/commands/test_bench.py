import argparse
import json
import os
import sys
from pathlib import Path

import clearattn
import pytest
import torch
from clearattn.cli import bench, contenders
from clearattn.cli.bench_cases import SUITE, parse_shape
from clearattn.cli.bench_measure import Measurement, input_sets
from clearattn.cli.bench_results import BenchResults, CaseResult
from clearattn.cli.options import prepare


def parse(*arguments):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return parser.parse_args(arguments)


def cases(*arguments):
    return bench.chosen_cases(parse(*arguments))


def test_a_run_gives_a_table_a_chart_and_json(command, peers):
    status, printed = command(
        *("bench", "--shape", "1,2,40,70,64", "--shape", "2x1x9x70x64x30", "--rounds", "2"),
        *("--contenders", "sage, INT8", "torch", "comfy_kitchen"),
    )
    assert status == 0, printed
    dense, masked = json.loads(Path("clearattn-results/bench.json").read_text())["cases"]
    for case in (dense, masked):
        ours = case["contenders"]["int8"]
        assert ours["route"].startswith("int8") and 0.001 < ours["error"] < 0.03 and ours["host_us"] > 0
        assert ours["over_yardstick"] == pytest.approx(case["contenders"]["torch"]["ms"] / ours["ms"])
        assert case["best_peer"] in ("torch", "comfy-kitchen")
    assert dense["contenders"]["sageattention"]["problem"].startswith("wrong")
    assert masked["contenders"]["sageattention"]["problem"] == "cannot run: it would drop the mask"
    assert Path("clearattn-results/bench.md").read_text() in printed
    assert Path("clearattn-results/bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_of_ours_fails_the_run(command, monkeypatch):
    monkeypatch.setattr(contenders, "attention", lambda q, *args, **kwargs: q / 0)
    status, printed = command("bench", "--shape", "1,1,8,8,64", "--contenders", "auto", "torch", "--rounds", "1")
    assert status == 1 and "FAILED" in printed
    assert (
        json.loads(Path("clearattn-results/bench.json").read_text())["cases"][0]["contenders"]["auto"]["error"] == "NaN"
    )


def test_a_time_that_is_really_torchs_is_marked(command, monkeypatch):
    def in_float32(q, k, v, *args, **kwargs):
        return clearattn.attention(q.float(), k.float(), v.float(), *args, **kwargs)

    monkeypatch.setattr(contenders, "attention", in_float32)
    status, printed = command("bench", "--shape", "1,1,8,8,64", "--contenders", "auto", "torch", "--rounds", "1")
    assert status == 0 and "(stock)" in printed and "because the inputs are float32" in printed


def test_ratios_targets_and_means(tmp_path):
    def result(case, **times):
        measurements = {name.replace("_", "-"): Measurement(ms, host_us=30) for name, ms in times.items()}
        return CaseResult(SUITE[case], measurements | {"torch-flash": Measurement(0.01, problem="wrong")})

    measured = [
        result("flux", fast=1.0, torch_cudnn=1.2, comfy_kitchen=2.0),
        result("wan-480p", fast=1.0, torch_cudnn=6.0, comfy_kitchen=1.1, sageattention=0.3),
    ]
    summary = BenchResults(measured).summary()
    assert "1.20x (1.35, MISSED)" in summary and "6.00x (1.8)" in summary
    assert "fast: 0.60x the best peer" in summary and "Long dense cases: wan-480p 0.30x" in summary
    assert "Meets 1 of 2 targets" in summary

    proxy = BenchResults([CaseResult(r.case.for_consumer_proxy(), r.measurements) for r in measured]).summary()
    assert "2.00x (1.3)" in proxy and "1.10x (1.15, MISSED)" in proxy


def test_choosing_cases():
    assert cases() == list(SUITE.values())
    assert [case.name for case in cases("--cases", "Flux;wan_480p", "flux")] == ["flux", "wan-480p"]
    assert [case.shape for case in cases("--cases", "qwen-masked", "--offsets", "0", "-3")] == [
        "2, 24, 7400, 7400 (7000 visible), 128",
        "2, 24, 7397, 7397 (6997 visible), 128",
    ]
    assert cases("--random", "20")[:3] == cases("--random", "3") != cases("--random", "3", "--seed", "1")
    assert len(cases("--cases", "all", "--random", "20")) == 32 and cases("--models") == []
    assert {case.targets["auto"] for case in cases("--consumer")} == {1.15, 1.3}


def test_the_consumer_proxy_sets_tritons_switch(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    prepare(parse("--consumer", "--out", str(tmp_path)))
    assert os.environ == {"DISABLE_MMA_V3": "1", "CLEARATTN_TARGET": "sm89"}


def test_inputs_are_nhd_views_that_outgrow_the_cache(device):
    calls = input_sets(SUITE["sdxl-cross"], device, seed=0)
    assert calls[0].q.dtype == torch.bfloat16 and calls[0].q.transpose(1, 2).is_contiguous()
    if device.type == "cuda":
        assert sum(x.nbytes for call in calls for x in call[:3]) > torch.cuda.get_device_properties().L2_cache_size


@pytest.mark.parametrize("text", ["1,2,30,40,64", "(1, 2, 30, 40, 64)", "1 X 2 x 30 x 40 x 64", " 1 2 30 40 64"])
def test_shapes_as_people_type_them(text):
    assert parse_shape(text).shape == "1, 2, 30, 40, 64"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "flux3"], "'flux3' is not one of"),
        (["--cases", ","], "at least one name"),
        (["--shape", "1,2,3,64"], "batch,heads,queries,keys,size"),
        (["--shape", "1,1,8,8,512"], "at most 256"),
        (["--shape", "1,1,8,8,64,9"], "9 visible keys"),
        (["--rounds", "0"], "from 1 to 1000"),
        (["--shape", "1,1,8,8,64", "--contenders", "sage"], "sageattention is not usable here"),
        (["--out", __file__], "File exists"),
    ],
)
def test_bad_options_are_named(command, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "sageattention", None)
    status, printed = command("bench", *arguments)
    assert status == 2 and message in printed
