"""The nodes' settings and reports, in graphs run by ComfyUI's executor."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import clearattn
import pytest
import torch
from clearattn.kernels import pipeline
from clearattn.ops import support
from clearattn.ops.captures import Capture, load_capture
from clearattn.patches import comfyui_measure, sparsity
from comfy_graphs import calls, distance, distance_of, node, report_text, sampler, sampling
from comfy_hosts import GraphError
from comfy_tiny_models import FAMILIES

NOT_REACHED = "WARNING: no attention call reached ClearAttention"


@pytest.fixture
def served(monkeypatch):
    """The layer and precision of each call that reaches `attention`, in order."""
    seen = []

    def spy(*args, label, precision, **kwargs):
        seen.append((label, precision))
        return clearattn.attention(*args, label=label, precision=precision, **kwargs)

    monkeypatch.setattr(sparsity, "attention", spy)
    return seen


def small(name="sd3", **options):
    return sampling(name, **{"pixels": 32} | options)


def test_only_the_clone_is_patched(run):
    graph = small()
    run(graph)
    clearattn.report(reset=True)
    run(graph | {"stock": sampler("model", steps=2)})
    assert str(clearattn.report()) == "No attention call reached ClearAttention."


@pytest.mark.parametrize("name", ["flux", "sd3", "sd15", "wan"])
def test_blocks_are_numbered_in_the_order_they_run(run, served, name):
    run(small(name, precision="int8", exact_blocks="-1"))
    last = FAMILIES[name].blocks - 1
    expected = [(f"block {block}", "exact" if block == last else "int8") for block in range(last + 1)]
    assert list(dict.fromkeys(served)) == expected


def test_calls_outside_the_blocks_stay_exact_when_any_block_does(run, served):
    run(small("hunyuan_video", precision="int8", exact_blocks="0"))
    assert [precision for _, precision in served] == ["exact", "exact", "exact", "int8"]


def test_first_and_last_steps_stay_exact(run, served):
    outputs = run(small(steps=4, precision="int8", exact_first_share=0.5, exact_last_share=0.1))
    assert [precision for label, precision in served[::2]] == ["exact", "exact", "int8", "exact"]
    assert (calls(outputs, "exact"), calls(outputs, "int8")) == (6, 2)


def test_exact_steps_survive_torch_compile(run, monkeypatch):
    compile_ = torch.compile

    # Inductor's code generation is not under test; the guards that ComfyUI drops are.
    def traced_only(model, options, **_):
        return compile_(model, backend="eager", options=options)

    monkeypatch.setattr(torch, "compile", traced_only)
    graph = small(steps=2, precision="int8", exact_first_share=0.5)
    graph |= {"compiled": node("TorchCompileModel", model=["patched", 0], backend="inductor")}
    outputs = run(graph | {"ours": sampler("compiled", steps=2)})
    assert (calls(outputs, "exact"), calls(outputs, "int8")) == (2, 2)
    assert distance_of(outputs) < 0.01


def test_a_second_node_replaces_the_settings_of_the_first(run):
    graph = small(exact_first_share=1.0, measure=True)
    graph |= {"again": node("ClearAttention", model=["patched", 0], precision="int8"), "ours": sampler("again", 1)}
    outputs = run(graph)
    assert calls(outputs, "int8") == calls(outputs, "") == 2
    assert not outputs["report"]["images"]


def test_a_mistyped_block_list_is_refused_before_anything_runs(run, served):
    with pytest.raises(GraphError, match=r"custom_validation_failed.*cannot read"):
        run(small(exact_blocks="0, x"))
    with pytest.raises(GraphError, match="no block 2; this model has blocks 0 to 1"):
        run(small(exact_blocks="2"))
    assert not served


def test_float32_goes_to_stock_attention_with_its_reason(run):
    outputs = run(small(dtype="fp32"))
    assert distance_of(outputs) == 0
    assert re.search(r"Stock attention served 2 calls.\n +2 .*float32", report_text(outputs))


def test_an_earlier_override_gets_what_we_decline(run):
    graph = small(dtype="fp32") | {
        "other": node("UniformAttention", model=["model", 0]),
        "patched": node("ClearAttention", model=["other", 0]),
        "theirs": sampler("other", 1),
        "to_theirs": distance("ours", "theirs"),
    }
    outputs = run(graph)
    assert distance_of(outputs, "to_theirs") == 0 < distance_of(outputs)


def test_the_report_warns_when_a_later_override_replaces_ours(run):
    outputs = run(small() | {"other": node("UniformAttention", model=["patched", 0]), "ours": sampler("other", 1)})
    assert NOT_REACHED in report_text(outputs) and "a later node" in report_text(outputs)


def test_the_report_shows_a_cached_run_but_not_a_bypassed_one(run):
    graph = small()
    run({name: value for name, value in graph.items() if name != "report"})
    cached = run(graph)
    assert calls(cached, "") == 2 and "earlier run" in report_text(cached)
    assert report_text(run(graph | {"ours": sampler("model", 1)})).startswith(NOT_REACHED)


def test_each_report_shows_the_samplers_behind_it(run):
    graph = small() | {
        "second": sampler("patched", steps=2, latent="ours"),
        "both": node("ClearAttentionReport", result=["second", 0]),
    }
    outputs = run(graph)
    served_by = r"#(\w+)\n.* served (\d+) calls"
    assert re.findall(served_by, report_text(outputs)) == [("ours", "2")]
    assert re.findall(served_by, report_text(outputs, "both")) == [("ours", "2"), ("second", "4")]


def test_measuring_changes_neither_result_nor_counts_and_saves_the_worst_call(run, in_process, device):
    graph = small("hunyuan_video", padding=4, precision="int8", measure=True) | {
        "unmeasured": node("ClearAttention", model=["model", 0], precision="int8"),
        "stock": sampler("unmeasured", 1),
    }
    outputs = run(graph)
    text = report_text(outputs)
    print(text)
    assert distance_of(outputs) == 0
    assert calls(outputs, "int8") == 4
    assert len(outputs["report"]["images"]) == 1

    path = Path(re.search(r'accuracy "(.*)"', text)[1])
    assert path.is_relative_to(in_process.output_directory)
    q, k, v, mask = (x.to(device) for x in load_capture(path)[:4])
    stock = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).float()
    errors = (clearattn.attention(q, k, v, mask, precision="int8") - stock).norm(dim=(2, 3)) / stock.norm(dim=(2, 3))
    worst = float(re.search(r"layers:\n +(\S+)", text)[1])
    assert 0 < worst == pytest.approx(errors.max().item(), rel=0.1, abs=2e-4)


def test_a_large_call_is_cut_down_to_its_worst_heads(device, monkeypatch):
    q, k, v = (torch.randn(2, heads, 8, 16, device=device) for heads in (4, 2, 2))
    mask = torch.rand(2, 1, 1, 8, device=device)
    monkeypatch.setattr(comfyui_measure, "MAX_CAPTURE_BYTES", 2 * 3 * q[0, 0].nbytes)
    errors = torch.tensor([[0.1, 0.1, 0.1, 0.1], [0.2, 0.0, 0.0, 0.3]])
    part = comfyui_measure._worst_part(Capture(q, k, v, mask), errors)
    for kept, expected in zip(part, (q[1:, [3, 0]], k[1:, [1, 0]], v[1:, [1, 0]], mask[1:]), strict=False):
        assert torch.equal(kept, expected.cpu())


def test_comfyuis_own_trainer_learns_through_our_backward_pass(run):
    settings = dict(batch_size=1, grad_accumulation_steps=1, steps=3, learning_rate=0.01, rank=4, optimizer="Adam")
    settings |= dict(loss_function="MSE", seed=0, training_dtype="bf16", lora_dtype="fp32", quantized_backward=False)
    settings |= dict(algorithm="LoRA", gradient_checkpointing=True, checkpoint_depth=1, offloading=False)
    settings |= dict(existing_lora="[None]", bucket_mode=False, bypass_mode=False)
    graph = small("flux", precision="int8", exact_first_share=0.5)
    del graph["ours"], graph["distance"], graph["report"]

    def losses(model, **changes):
        inputs = dict(model=[model, 0], latents=["stock", 0], positive=["prompt", 0])
        training = {"train": node("TrainLoraNode", **inputs, **settings | changes)}
        torch.manual_seed(0)
        outputs = run(graph | training | {"losses": node("ShowLosses", losses=["train", 1])})
        return torch.tensor(outputs["losses"]["losses"])

    run(graph | {"distance": distance("stock", "stock")})  # sampling reseeds, so it must not run between seed and use
    untrained, stock, ours = losses("model", learning_rate=1e-7), losses("model"), losses("patched")
    report = clearattn.report()
    print(f"untrained {untrained}, stock {stock}, ours {ours}\n{report}")
    counts = {route.split()[0]: count for route, count in report.routes.items()}
    assert counts == {"int8": 18, "backward": 9} and not report.fallbacks
    assert (ours - stock).abs().max() < (untrained - stock).abs().max() / 5


def test_where_triton_cannot_build_workflows_run_on_stock_attention_and_the_fix_is_named_once(
    run, device, monkeypatch, caplog
):
    """As in a portable Python without its headers."""
    gpu, check_family = support.find_gpu(device), support.check_family
    monkeypatch.setattr(pipeline, "Pipeline", mock.Mock(side_effect=RuntimeError("Python.h: No such file")))
    # The interpreter is normally spared the trial that finds this out.
    monkeypatch.setattr(support, "checked_gpu", lambda _, *rest: check_family(device, gpu, *rest))
    monkeypatch.setattr(support, "sys", SimpleNamespace(platform="win32", executable="python.exe"))
    monkeypatch.setattr("clearattn.patches.served._served", set())
    monkeypatch.setattr("clearattn.ops.report._logged_reasons", set())
    outputs = run(small())
    assert distance_of(outputs) == 0
    [line] = [record.message for record in caplog.records if record.name == "clearattn"]
    for text in (line, report_text(outputs)):
        assert "Python.h" in text and "`include` and `libs`" in text and "triton-windows" in text
