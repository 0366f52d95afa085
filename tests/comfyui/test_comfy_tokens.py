"""The tokens taken to be generated are those whose keys move with the noise, in each of ComfyUI's own networks."""

import importlib

import comfy.ops
import comfy.utils
import pytest
import torch
from clearattn.patches import comfyui_tokens
from clearattn.patches.sparsity import SparsePlan
from comfy_tiny_models import FLUX, HUNYUAN_VIDEO, KREA2, SD3

TEXT = 7
PICTURE, FRAME, CLIP = (1, 16, 7, 10), (1, 16, 1, 7, 10), (1, 16, 3, 6, 10)
SMALLER, SMALLER_FRAME = torch.ones(1, 16, 5, 4), torch.ones(1, 16, 1, 5, 4)
POOLED, MASK = {"y": torch.ones(1, 768)}, {"denoise_mask": torch.ones(1, 1, 3, 6, 10)}
WAN = dict(dim=128, ffn_dim=16, text_dim=64, num_heads=1, num_layers=1)
QWEN = dict(num_layers=1, num_attention_heads=1, joint_attention_dim=64)
LUMINA = dict(in_channels=16, dim=128, n_layers=1, n_refiner_layers=1, n_heads=1, cap_feat_dim=64)
CHROMA = FLUX | dict(in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=16, n_layers=1)
del CHROMA["guidance_embed"]
LTX = dict(in_channels=16, cross_attention_dim=96, attention_head_dim=96, num_attention_heads=1, caption_channels=64)
LTX |= dict(num_layers=1)
MINIMAX = dict(hidden_size=128, num_layers=1, token_refiner_num_layers=1, num_attention_heads=1, ffn_hidden_size=16)
MINIMAX |= dict(latents_dim=16, text_dim=64, time_embed_hidden_size=16, time_embed_dim=16)
GUIDE = MASK | {"keyframe_idxs": torch.zeros(1, 3, 60, 2)}

# The network, its configuration, the latent's shape, the conditions, and the frames of the latent that are generated.
ALL = slice(None)
CASES = {
    "sd3": ("modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper", SD3, PICTURE, {}, ALL),
    "flux": ("flux.model.Flux", FLUX, PICTURE, POOLED, ALL),
    "kontext": ("flux.model.Flux", FLUX, PICTURE, POOLED | {"ref_latents": [SMALLER, SMALLER]}, ALL),
    "chroma": ("chroma.model.Chroma", CHROMA, PICTURE, {"guidance": torch.ones(1)}, ALL),
    "qwen": ("qwen_image.model.QwenImageTransformer2DModel", QWEN, FRAME, {}, ALL),
    "qwen-edit": ("qwen_image.model.QwenImageTransformer2DModel", QWEN, FRAME, {"ref_latents": [SMALLER_FRAME]}, ALL),
    "krea2": ("krea2.model.SingleStreamDiT", KREA2, FRAME, {}, ALL),
    "krea2-edit": (
        "krea2.model.SingleStreamDiT",
        KREA2,
        FRAME,
        {"ref_latents": [SMALLER_FRAME], "ref_latents_method": "index"},
        ALL,
    ),
    "lumina": ("lumina.model.NextDiT", LUMINA, PICTURE, {"num_tokens": TEXT}, ALL),
    "z-image-edit": (
        "lumina.model.NextDiT",
        LUMINA | {"pad_tokens_multiple": 32},
        PICTURE,
        {"num_tokens": TEXT, "ref_latents": [torch.ones(1, 16, 4, 4)], "ref_contexts": [torch.ones(1, 3, 64)]},
        ALL,
    ),
    "hunyuan": ("hunyuan_video.model.HunyuanVideo", HUNYUAN_VIDEO, CLIP, POOLED, ALL),
    "hunyuan-reference": (
        "hunyuan_video.model.HunyuanVideo",
        HUNYUAN_VIDEO,
        CLIP,
        POOLED | {"ref_latent": torch.ones(1, 16, 1, 4, 4)},
        ALL,
    ),
    "hunyuan-i2v": (
        "hunyuan_video.model.HunyuanVideo",
        HUNYUAN_VIDEO,
        CLIP,
        POOLED | {"guiding_frame_index": torch.zeros(1)},
        slice(1, None),
    ),
    "wan": ("wan.model.WanModel", WAN, CLIP, {}, ALL),
    "wan-i2v": ("wan.model.WanModel", WAN, CLIP, MASK, slice(1, None)),
    "wan-phantom": ("wan.model.WanModel", WAN, CLIP, {"time_dim_concat": torch.ones(1, 16, 1, 6, 10)}, ALL),
    "wan-references": (
        "wan.model.WanModel",
        WAN | {"in_dim_ref_conv": 16},
        CLIP,
        {"reference_latent": torch.ones(1, 16, 6, 10), "context_latents": [SMALLER_FRAME]},
        ALL,
    ),
    "wan-vace": (
        "wan.model.VaceWanModel",
        WAN | {"vace_layers": 1, "vace_in_dim": 16},
        CLIP,
        {"vace_context": torch.ones(1, *CLIP), "vace_strength": [1.0]},
        ALL,
    ),
    "wan-camera": ("wan.model.CameraWanModel", WAN, CLIP, {}, ALL),
    "wan-s2v": ("wan.model.WanModel_S2V", WAN, CLIP, {"reference_latent": torch.ones(1, 16, 1, 6, 10)}, ALL),
    "wan-humo": ("wan.model.HumoWanModel", WAN, CLIP, {"reference_latent": torch.ones(1, 16, 1, 6, 10)}, ALL),
    "ltx": ("lightricks.model.LTXVModel", LTX, CLIP, {"attention_mask": None}, ALL),
    "ltx-guides": ("lightricks.model.LTXVModel", LTX, CLIP, {"attention_mask": None} | GUIDE, slice(1, 2)),
    "minimax": ("minimax.model.MiniMaxH3Model", MINIMAX, CLIP, {"latent_shapes": [CLIP, (1, 32, 2, 5)]}, ALL),
}


def build(path, config):
    module, name = f"comfy.ldm.{path}".rsplit(".", 1)
    network = getattr(importlib.import_module(module), name)(**config, operations=comfy.ops.disable_weight_init)
    torch.manual_seed(0)
    for weight in network.state_dict().values():
        weight.normal_(std=0.1)
    return network.requires_grad_(False)


def last_self_attention_keys(network, x, text, conditions):
    """Attention returns zeros, so that no token learns of another."""
    seen = []

    def override(func, q, k, v, *args, **kwargs):
        if q.shape == k.shape:
            seen.append(k[0].transpose(0, 1).flatten(1) if kwargs.get("skip_reshape") else k[0])
        return func(q, k, v * 0, *args, **kwargs)

    conditions = dict(conditions)
    if shapes := conditions.pop("latent_shapes", None):
        x = [x, torch.ones(shapes[1])]
    options = {"optimized_attention_override": override}
    network(
        x,
        torch.full((1, x[0, 0].numel()) if "keyframe_idxs" in conditions else (1,), 0.5),
        context=text,
        transformer_options=options,
        **conditions,
    )
    return seen[-1]


@pytest.mark.parametrize("case", CASES)
def test_all_but_the_generated_tokens_are_conditioning(case):
    path, config, shape, conditions, frames = CASES[case]
    network = build(path, config)
    text, x = torch.randn(1, TEXT, 12 * 320 if "krea" in path else 64), torch.randn(shape)
    other = x.clone()
    other[:, :, frames].normal_()
    before, after = (last_self_attention_keys(network, latent, text, conditions) for latent in (x, other))
    is_generated = (before != after).any(1)

    plan = SparsePlan(0.2, 1, comfyui_tokens.locate_generated(network, x, TEXT, conditions))
    is_conditioning = torch.zeros_like(is_generated)
    for span in plan.conditioning(len(before), len(before)):
        is_conditioning[span] = True
    assert is_generated.any() and torch.equal(is_conditioning, ~is_generated)


@pytest.mark.parametrize("path", comfyui_tokens._MODELS)
def test_each_listed_network_exists(path):
    module, name = f"comfy.ldm.{path}".rsplit(".", 1)
    assert getattr(importlib.import_module(module), name).__module__ == module
