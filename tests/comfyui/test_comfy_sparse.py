"""The ClearAttentionSparse node, in graphs run by ComfyUI's executor."""

import re

import pytest
import torch
from clearattn.patches import comfyui_tokens, sparsity
from comfy_graphs import calls, distance, distance_of, node, report_text, sampler, sampling
from comfy_hosts import GraphError

TEXT, LATENT = 11, 16


@pytest.fixture
def served(monkeypatch):
    """Each call's layer, precision, and conditioning if it is sparse. Torch stands in for the kernels."""
    seen = []

    def spy(q, k, v, mask, *, layout, label, precision, scale, density=None, conditioning=None):
        seen.append((label, precision, conditioning))
        q, k, v = (x.transpose(1, 2) if layout == "NHD" else x for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return out.transpose(1, 2) if layout == "NHD" else out

    monkeypatch.setattr(sparsity, "attention", spy)
    monkeypatch.setattr(sparsity, "sparse_attention", spy)
    return seen


def sparse_graph(name, steps=1, pixels=64, tokens=TEXT, **settings):
    patched = node("ClearAttentionSparse", model=["model", 0], **settings)
    return sampling(name, steps=steps, pixels=pixels, tokens=tokens) | {"patched": patched}


def always(name, **options):
    return sparse_graph(name, **{"dense_first_share": 0.0, "min_tokens": 0} | options)


def pattern(served):
    return "".join("d" if conditioning is None else "S" for _, _, conditioning in served)


def test_by_default_the_first_fifth_of_the_steps_and_the_first_block_stay_dense(run, served):
    run(sparse_graph("flux", steps=6, min_tokens=LATENT))
    assert pattern(served) == "ddd" * 2 + "dSS" * 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [("flux", "dSS"), ("sd3", "dS"), ("krea2", "dddddS"), ("hunyuan_video", "dddS")],
)
def test_joint_attention_keeps_its_text_exact_and_text_refiners_dense(run, served, name, expected):
    run(always(name))
    assert pattern(served) == expected
    assert served[-1][2] == [slice(0, TEXT), slice(TEXT + LATENT, TEXT + LATENT)]


@pytest.mark.parametrize("name", ["wan", "sd15"])
def test_cross_attention_stays_dense(run, served, name):
    run(always(name, dense_blocks=""))
    assert pattern(served) == "SdSd"


def test_cross_attention_stays_dense_where_the_text_is_as_long_as_the_latent(run, served):
    run(always("wan", tokens=LATENT, dense_blocks=""))
    assert pattern(served) == "dddd"


@pytest.mark.parametrize("sparse_comes_first", [False, True])
def test_it_follows_a_clearattention_node_whose_exact_parts_stay_dense(run, served, sparse_comes_first):
    nodes = [
        always("flux", dense_blocks=" 0 ")["patched"],
        node("ClearAttention", precision="int8", exact_blocks="-1", exact_last_share=0.5),
    ][:: 1 if sparse_comes_first else -1]
    for patch, source in zip(nodes, ("model", "first"), strict=True):
        patch["inputs"]["model"] = [source, 0]
    run(always("flux", steps=2) | dict(zip(("first", "patched"), nodes, strict=True)))
    assert pattern(served) == "dSd" + "ddd"
    assert [precision for _, precision, _ in served] == ["int8", "int8"] + ["exact"] * 4


def test_a_short_sequence_stays_dense_and_the_report_says_so(run):
    outputs = run(sparse_graph("sd3", dense_first_share=0.0))
    assert calls(outputs, "exact") == calls(outputs, "") == 2
    assert re.search(r"No call was sparse: .*min_tokens \(8192\)", report_text(outputs))


def test_an_unknown_model_stays_dense_and_the_report_says_so(run, monkeypatch):
    monkeypatch.setattr(comfyui_tokens, "_MODELS", {})
    outputs = run(always("sd3"))
    assert calls(outputs, "exact") == calls(outputs, "") == 2
    assert "No call was sparse: it is not known where OpenAISignatureMMDITWrapper keeps" in report_text(outputs)


def test_density_1_is_dense(run, served):
    run(always("flux", density=1.0))
    assert pattern(served) == "ddd"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"density": 0.0}, "value_smaller_than_min.*density"),
        ({"density": 20}, "value_bigger_than_max.*density"),
        ({"dense_blocks": "first"}, "dense_blocks: cannot read"),
        ({"dense_blocks": "3"}, "dense_blocks: there is no block 3"),
    ],
)
def test_bad_settings_are_refused_before_sampling(run, served, settings, message):
    with pytest.raises(GraphError, match=message):
        run(sparse_graph("flux", **settings))
    assert not served


def density_of(outputs):
    return float(re.search(r"reached a density of (\S+)%", report_text(outputs))[1]) / 100


def test_the_kernels_sample_near_stock_and_the_report_shows_and_measures_the_density(run):
    graph = always("sd3", pixels=384, density=0.3) | {
        "measured": node("ClearAttention", model=["patched", 0], measure=True),
        "ours": sampler("measured"),
        "broken": node("UniformAttention", model=["model", 0]),
        "wrong": sampler("broken"),
        "control": distance("wrong", "stock"),
    }
    outputs = run(graph)
    print(report_text(outputs), distance_of(outputs), distance_of(outputs, "control"))
    assert calls(outputs, "sparse") == 1 and "Stock attention" not in report_text(outputs)
    assert 0.3 <= density_of(outputs) < 1
    assert 0 < distance_of(outputs) < distance_of(outputs, "control") / 2
    assert re.search(r"layers:\n +\S+ +block 1", report_text(outputs)), "the sparse block has the largest error"


def test_dense_steps_and_blocks_survive_torch_compile(run, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, options, **_: compile_(model, backend="eager", options=options))
    graph = sparse_graph("sd3", steps=2, min_tokens=0)
    graph |= {"compiled": node("TorchCompileModel", model=["patched", 0], backend="inductor")}
    outputs = run(graph | {"ours": sampler("compiled", steps=2)})
    assert calls(outputs, "sparse") == 1
    assert distance_of(outputs) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_large_picture_is_sparse_with_the_default_settings(run, name):
    outputs = run(sparse_graph(name, steps=5, pixels=2048, tokens=256))
    print(f"\n{name}: {distance_of(outputs):.4f} from stock\n{report_text(outputs)}")
    assert calls(outputs, "sparse") == 4 * {"flux": 2, "wan": 1}[name]
    assert 0.19 < density_of(outputs) < 0.3
    assert distance_of(outputs) < 0.1
