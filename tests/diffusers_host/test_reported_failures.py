"""Situations in which users of diffusers report that other attention kernels fail."""

import clearattn
import diffusers
import pytest
import torch
import transformers
from clearattn.ops import report
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from diffusers.models.attention_processor import Attention
from small_models import assert_served, assert_stock_ran, build, relative_error, run_stock


@pytest.fixture
def log_lines(monkeypatch, caplog):
    monkeypatch.setattr(report, "_logged_reasons", set())
    return lambda: [record.message for record in caplog.records if record.name == "clearattn"]


def test_patching_one_model_changes_neither_a_masked_other_nor_the_backend_registry(device):
    patched, other = build("flux", device), build("qwen_image", device)
    stock, _ = run_stock(other.run)
    registry = _AttentionBackendRegistry.get_active_backend(), dict(_AttentionBackendRegistry._backends)
    clearattn.apply(patched.model, precision="exact")
    patched.run()
    assert_served(2, "exact")
    assert torch.equal(other.run(), stock)
    assert_stock_ran()
    assert (_AttentionBackendRegistry.get_active_backend(), _AttentionBackendRegistry._backends) == registry


@pytest.mark.parametrize("head_size", [40, 80, 160, 256])
@torch.no_grad()
def test_sd15s_and_pony_7s_head_sizes_are_served_in_silence(head_size, device, log_lines):
    torch.manual_seed(0)
    layer = Attention(32, heads=1, dim_head=head_size, out_bias=False).to(device, torch.float16)
    x = torch.randn(1, 33, 32).to(device, torch.float16)
    stock = layer(x)
    assert relative_error(clearattn.apply(layer, precision="int8")(x), stock) < 0.03
    assert_served(1, "int8")
    assert not log_lines()


@torch.no_grad()
def test_a_vaes_512_wide_head_goes_to_stock_attention_with_one_log_line(device, log_lines):
    vae = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=1)
    layer = vae.decoder.mid_block.attentions[0].to(device, torch.bfloat16)
    x = torch.randn(1, 512, 4, 4).to(device, torch.bfloat16)
    stock = layer(x)
    clearattn.apply(vae)
    assert all(torch.equal(layer(x), stock) for _ in range(2))
    assert clearattn.report().fallbacks == {"the head size is over 256": 2}
    assert len(log_lines()) == 1


@torch.no_grad()
def test_a_float32_text_encoder_keeps_its_result_dtype_and_device(device, log_lines):
    config = transformers.CLIPTextConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    encoder, tokens = transformers.CLIPTextModel(config).eval(), torch.arange(77)[None]
    for place in {device, torch.device("cpu")}:
        stock = encoder.to(place)(tokens.to(place)).last_hidden_state
        with clearattn.patched():
            torch.testing.assert_close(encoder(tokens.to(place)).last_hidden_state, stock, atol=0, rtol=0)
        assert clearattn.report(reset=True).fallbacks.total() == 2
    [line] = log_lines()
    assert "float32" in line


@pytest.mark.gpu
def test_inductor_with_float16_accumulation_matches_eager(device, monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    layer = clearattn.apply(Attention(3072, heads=24, dim_head=128, out_bias=False), precision="int8")
    layer, x = layer.to(device, torch.float16), torch.randn(1, 512, 3072).to(device, torch.float16)
    with torch.no_grad():
        assert relative_error(torch.compile(layer, fullgraph=True)(x), layer(x)) < 0.01
    assert_served(2, "int8")
