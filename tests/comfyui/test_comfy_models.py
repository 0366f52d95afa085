"""Six model families, sampled on our kernels and compared with stock attention."""

import re

import pytest
from comfy_graphs import STEPS, calls, distance, distance_of, node, report_text, sampler, sampling
from comfy_tiny_models import FAMILIES

CASES = {
    "krea2-9-tokens": ("krea2", {"tokens": 9}),
    "krea2-12-tokens": ("krea2", {"tokens": 12}),
    "flux": ("flux", {"pixels": 128}),
    "wan": ("wan", {}),
    "sd3": ("sd3", {"pixels": 128}),
    "hunyuan_video-masked": ("hunyuan_video", {"tokens": 40, "padding": 31}),
    "sd15": ("sd15", {"pixels": 64}),
}


def sample_and_compare(host, name, **options):
    """Also samples with wrong attention, to show that a random model's output can tell right from wrong."""
    graph = sampling(name, **options) | {
        "broken": node("UniformAttention", model=["model", 0]),
        "wrong": sampler("broken"),
        "control": distance("wrong", "stock"),
    }
    outputs = host.run(graph)
    ours, wrong = distance_of(outputs), distance_of(outputs, "control")
    print(f"{name} {options}: {ours:.5f} from stock; wrong attention {wrong:.5f}\n{report_text(outputs)}")
    assert "Stock attention" not in report_text(outputs)
    assert calls(outputs, "") == STEPS * FAMILIES[name].calls_per_step
    assert ours < min(0.02, wrong / 5)
    return outputs


@pytest.mark.parametrize("case", CASES)
def test_the_server_samples_in_8_bits_like_stock(server, case):
    name, options = CASES[case]
    # Krea 2's text fusion has hundreds of short heads. They run in 16 bits, as they do under the default settings.
    exact_blocks, exact_calls = ("0", 5) if name == "krea2" else ("", 0)
    outputs = sample_and_compare(server, name, precision="int8", exact_blocks=exact_blocks, **options)
    assert calls(outputs, "int8") == calls(outputs, "") - STEPS * exact_calls > 0
    redone, heads = map(int, re.search(r"guard redid (\d+) of (\d+)", report_text(outputs)).groups())
    assert redone <= heads // 4, "the result must be the 8-bit kernel's, not the guard's"


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("krea2")])
def test_the_default_settings_sample_like_stock(server, case):
    name, options = CASES[case]
    sample_and_compare(server, name, **options)


def test_without_triton_workflows_run_on_stock_attention_and_the_fix_is_named(start_server):
    with start_server(also_missing=("triton",)) as server:
        outputs = server.run(sampling("sd3", steps=2) | {"check": node("ClearAttentionCheck")})
    assert distance_of(outputs) == 0
    assert "Stock attention served 4 calls" in report_text(outputs)
    assert report_text(outputs, "check").startswith("NOT READY")
    assert all('pip install "triton' in report_text(outputs, name) for name in ("report", "check"))
    assert server.log.read_text().count("ClearAttention is using stock attention: Triton cannot be imported") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "dtype"), [("int8", "bf16"), ("fast", "fp16")])
@pytest.mark.parametrize("case", CASES)
def test_full_size_pictures_sample_like_stock(in_process, case, precision, dtype):
    name, options = CASES[case]
    options = options | {"pixels": 512 if name == "sd15" else 1024}
    outputs = sample_and_compare(in_process, name, precision=precision, dtype=dtype, **options)
    assert precision == "fast" or calls(outputs, "int8") == calls(outputs, "")
