import json
from pathlib import Path

import pytest
import torch
from clearattn.cli import contenders
from clearattn.ops.captures import save_capture
from safetensors.torch import save_file


def gaussian(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))


def results(stem):
    return json.loads(Path(f"clearattn-results/{stem}.json").read_text())


def test_built_in_inputs(command):
    status, printed = command("accuracy", "--inputs", "Gaussian,sharp_logits", "--contenders", "int8", "exact", "torch")
    assert status == 0, printed
    friendly, sharp = (entry["contenders"] for entry in results("accuracy")["inputs"])
    assert friendly["int8"]["route"].startswith("int8") and friendly["exact"]["route"].startswith("exact")
    assert max(friendly["exact"]["heads"]) < min(friendly["int8"]["heads"]) < 0.03
    assert friendly["int8"]["guarded_heads"] == 0 < sharp["int8"]["guarded_heads"]
    assert Path("clearattn-results/accuracy.md").read_text() in printed
    assert Path("clearattn-results/accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_of_captures_beside_the_peers(command, peers):
    q, k, v = gaussian(2, 2, 20, 32).half()
    save_capture("calls/causal.safetensors", q, k[:, :1], v[:, :1], scale=0.3, is_causal=True)
    bias = q[..., :20]
    save_capture("calls/more/$b_i^a^s$ | x.SafeTensors", q, k, v, attn_mask=bias, is_causal=True)
    status, printed = command(
        "accuracy", "calls", "calls/causal.safetensors", "--contenders", "sage,exact,comfy-kitchen"
    )
    assert status == 0, printed
    totals = results("accuracy-captures")["totals"]
    # The stand-in is 1% off only if it was given the causal mask, the bias and the scale.
    assert totals["comfy-kitchen"]["heads"] == 8 and totals["comfy-kitchen"]["worst"] == pytest.approx(0.01, rel=0.1)
    ratio = totals["exact"]["geometric_mean"] / totals["comfy-kitchen"]["geometric_mean"]
    assert totals["exact"]["over_peer"]["comfy-kitchen"] == pytest.approx(ratio)
    assert "n/a for sageattention: it would drop the mask" in printed and r"$b_i^a^s$ \| x" in printed


def test_heads_with_no_answer_and_calls_that_fell_back_are_left_out(command):
    q, k, v = gaussian(1, 2, 20, 32)
    v[0, 1, 3, 3] = torch.nan
    save_capture("nan.safetensors", q, k, v)
    save_capture("wide.safetensors", *gaussian(1, 1, 4, 512))
    status, printed = command("accuracy", "nan.safetensors", "wide.safetensors", "--contenders", "exact")
    assert status == 0 and results("accuracy-captures")["totals"]["exact"]["heads"] == 1
    assert "nan: 1 heads attend to a NaN" in printed and "(stock)" in printed


def test_a_broken_bound_fails_the_run(command, monkeypatch):
    monkeypatch.setattr(contenders, "attention", lambda q, *args, **kwargs: q / 0)
    status, printed = command("accuracy", "--inputs", "sink", "--tokens", "16", "--contenders", "auto")
    assert status == 1 and "OVER" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["weights.safetensors"], "lacks the tensors q, k, v; it holds 'weight'"),
        (["absent.safetensors"], "no such file"),
        (["empty"], "holds no .safetensors file"),
        (["large.safetensors", "--dtype", "FP16"], "q holds numbers too large for float16"),
        (["large.safetensors", "--tokens", "9"], "--tokens applies to the built-in inputs"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(command, arguments, message):
    save_file({"weight": torch.ones(2)}, "weights.safetensors")
    save_capture("large.safetensors", *gaussian(1, 1, 4, 8) * 1e6)
    Path("empty").mkdir()
    status, printed = command("accuracy", *arguments)
    assert status == 2 and message in printed and not Path("clearattn-results").exists()
