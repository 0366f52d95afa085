"""diffusers' features work the same on our kernels, whether they are switched on before or after `apply`."""

from functools import partial
from unittest import mock

import accelerate
import clearattn
import peft
import pytest
import torch
from clearattn.ops import report, support
from clearattn.patches import served
from diffusers import hooks
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from small_models import assert_served, build, relative_error, run_stock

BOUND = 0.005


def add_lora(case):
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    getattr(case.model, "add_adapter", partial(peft.inject_adapter_in_model, model=case.model))(config)


def add_ip_adapter(case):
    """Loads random weights through diffusers' own loader, which replaces every processor."""
    model = case.model
    if hasattr(model, "mid_block"):
        layers = [model.get_submodule(name.removesuffix(".processor")) for name in model.attn_processors]
        widths = {number: layer.inner_dim for number, layer in enumerate(layers) if layer.is_cross_attention}
        names = ["to_k_ip.weight", "to_v_ip.weight"]
    else:
        widths, names = {0: model.inner_dim}, ["to_k_ip.weight", "to_v_ip.weight", "to_k_ip.bias", "to_v_ip.bias"]
    weights = {
        f"{number}.{name}": torch.randn((width, 32) if "weight" in name else width) / 4
        for number, width in widths.items()
        for name in names
    }
    projection = {"proj.weight": torch.randn(4 * 32, 16), "proj.bias": torch.zeros(4 * 32)}
    projection |= {"norm.weight": torch.ones(32), "norm.bias": torch.zeros(32)}
    model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": weights}])
    if hasattr(model, "mid_block"):
        case.inputs["added_cond_kwargs"]["image_embeds"] = [torch.randn(2, 1, 16)]
        left_half = (torch.arange(8) < 4).float().expand(1, 1, 8, 8)
        case.inputs["cross_attention_kwargs"] = {"ip_adapter_masks": [left_half]}
    else:
        case.inputs["joint_attention_kwargs"] = {"ip_adapter_image_embeds": [torch.randn(2, 1, 16)]}
    case.to(model.device)


def fuse_projections(case):
    case.model.fuse_qkv_projections()


def offload_groups(case):
    case.model.enable_group_offload(case.model.device, offload_type="block_level", num_blocks_per_group=1)


def offload_sequentially(case):
    accelerate.cpu_offload(case.model, case.model.device)


def skip_attention(case):
    hooks.apply_layer_skip(case.model, hooks.LayerSkipConfig([0], "transformer_blocks", skip_ff=False))


def skip_attention_scores(case):
    config = hooks.LayerSkipConfig([0], "transformer_blocks", False, skip_attention_scores=True, skip_ff=False)
    hooks.apply_layer_skip(case.model, config)


def with_feature(family, feature, device, apply_first=None):
    case = build(family, device)
    if apply_first is True:
        clearattn.apply(case.model, precision="exact")
    feature(case)
    if apply_first is False:
        clearattn.apply(case.model, precision="exact")
    return case


FEATURES = [
    (add_lora, "sdxl"),
    (add_lora, "flux"),
    (add_ip_adapter, "sdxl"),
    (add_ip_adapter, "flux"),
    (fuse_projections, "sdxl"),
    (fuse_projections, "sd3"),
    (fuse_projections, "flux"),
    (fuse_projections, "cogvideox"),
    (fuse_projections, "pixart"),
    (offload_groups, "wan"),
    (offload_sequentially, "flux"),
    (skip_attention, "pixart"),
]
either_order = pytest.mark.parametrize("apply_first", [True, False], ids=["apply_first", "apply_last"])


@either_order
@pytest.mark.parametrize(("feature", "family"), FEATURES)
def test_feature_matches_stock_and_survives_remove(feature, family, apply_first, device):
    reference = with_feature(family, feature, device)
    stock, calls = run_stock(reference.run)
    case = with_feature(family, feature, device, apply_first)
    assert relative_error(case.run(), stock) < BOUND
    assert_served(calls, "exact")
    assert case.model.state_dict().keys() == reference.model.state_dict().keys()
    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)


@either_order
@pytest.mark.parametrize("family", ["qwen_image", "pixart"])
def test_layer_skip_guidance_still_skips_the_scores(family, apply_first, device):
    unskipped = build(family, device).run()
    stock = with_feature(family, skip_attention_scores, device).run()
    ours = with_feature(family, skip_attention_scores, device, apply_first).run()
    assert relative_error(ours, stock) < BOUND < relative_error(unskipped, stock) / 4
    ran = clearattn.report()
    assert ran.calls.total() == 1
    assert ran.fallbacks == {"layer-skip guidance replaces this layer's attention": 1}


def test_an_ip_adapter_scale_set_on_our_processors_outlasts_them(device):
    case = with_feature("sdxl", add_ip_adapter, device, apply_first=True)
    full_scale = case.run()
    for processor in case.model.attn_processors.values():
        if hasattr(processor, "to_k_ip"):
            processor.scale = [0.0]
    zero_scale = case.run()
    clearattn.remove(case.model)
    assert relative_error(zero_scale, case.run()) < BOUND < relative_error(full_scale, zero_scale)


@pytest.mark.parametrize("family", ["sdxl", "qwen_image"])
def test_autocast_runs_a_float32_model_on_our_kernels(family, device):
    case = build(family, device, torch.float32)
    with torch.autocast(device.type, torch.float16):
        stock, calls = run_stock(case.run)
        clearattn.apply(case.model, precision="exact")
        ours = case.run()
    assert ours.dtype == stock.dtype
    assert relative_error(ours, stock) < BOUND
    assert_served(calls, "exact")


def test_a_bfloat16_model_is_as_near_to_float32_as_stock_attention_is(device):
    truth = build("flux", device, torch.float32).run()
    case = build("flux", device, torch.bfloat16)
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model, precision="int8")
    assert relative_error(case.run(), truth) < 1.5 * relative_error(stock, truth)
    assert_served(calls, "int8")


def test_our_kernels_take_the_place_of_a_chosen_backend_until_removed(device):
    case = build("flux", device)
    case.model.set_attention_backend("_native_math")
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model)
    case.run()
    assert_served(calls)
    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)
    assert {processor._attention_backend for processor in case.model.attn_processors.values()} == {"_native_math"}


def test_on_a_plain_cpu_the_chosen_backend_serves_with_one_log_line(monkeypatch, caplog):
    case = build("flux", torch.device("cpu"))
    case.model.set_attention_backend("_native_math")
    stock, calls = run_stock(case.run)
    backend = mock.Mock(wraps=_AttentionBackendRegistry._backends["_native_math"])
    monkeypatch.setitem(_AttentionBackendRegistry._backends, "_native_math", backend)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(support, "find_gpu", support.find_gpu.__wrapped__)
    monkeypatch.setattr(served, "_served", set())
    monkeypatch.setattr(report, "_logged_reasons", set())

    clearattn.apply(case.model, precision="int8")
    assert torch.equal(case.run(), stock)
    assert backend.call_count == clearattn.report().fallbacks.total() == calls > 1
    [line] = [record.message for record in caplog.records if record.name == "clearattn"]
    assert "the tensors are on cpu" in line
