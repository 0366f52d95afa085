"""Small models with random weights that ComfyUI's stock loader recognises, one for each family."""

from typing import NamedTuple

import torch
from comfy import supported_models
from safetensors.torch import save_file


class Family(NamedTuple):
    model_class: type
    config: dict
    text_width: int
    pooled_width: int
    blocks: int
    calls_per_step: int
    norm_weight: float = 1.0


FLUX_LIKE = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 64,
    "hidden_size": 256,
    "mlp_ratio": 4.0,
    "num_heads": 2,
    "axes_dim": [16, 56, 56],
    "qkv_bias": True,
    "guidance_embed": False,
}
KREA2 = {"image_model": "krea2", "features": 512, "layers": 2, "heads": 4, "kvheads": 1, "txtdim": 320}
FLUX = FLUX_LIKE | {
    "image_model": "flux",
    "depth": 1,
    "depth_single_blocks": 2,
    "theta": 10000,
    "patch_size": 2,
    "txt_ids_dims": [],
}
HUNYUAN_VIDEO = FLUX_LIKE | {
    "image_model": "hunyuan_video",
    "depth": 1,
    "depth_single_blocks": 1,
    "theta": 256,
    "patch_size": [1, 2, 2],
    "byt5": False,
    "meanflow": False,
    "meanflow_sum": False,
    "use_cond_type_embedding": False,
    "vision_in_dim": None,
}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 256, "num_heads": 2, "ffn_dim": 256, "num_layers": 2}
SD3 = {
    "in_channels": 16,
    "patch_size": 2,
    "depth": 2,
    "input_size": None,
    "adm_in_channels": 64,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}},
    "num_patches": 64 * 64,
    "pos_embed_max_size": 64,
    "pos_embed_scaling_factor": None,
}
SD15 = supported_models.SD15.unet_config | {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "use_spatial_transformer": True,
    "legacy": False,
    "num_res_blocks": [1],
    "channel_mult": [1],
    "transformer_depth": [1],
    "transformer_depth_middle": -2,
    "transformer_depth_output": [0, 1],
}

FAMILIES = {
    # Two blocks, and four calls that fuse the text encoder's layers. Its norms add one to their weights.
    "krea2": Family(supported_models.Krea2, KREA2, 12 * 320, 1, blocks=2, calls_per_step=6, norm_weight=0.0),
    "flux": Family(supported_models.FluxSchnell, FLUX, 64, 768, blocks=3, calls_per_step=3),
    "wan": Family(supported_models.WAN21_T2V, WAN, 4096, 1, blocks=2, calls_per_step=4),
    "sd3": Family(supported_models.SD3, SD3, 64, 64, blocks=2, calls_per_step=2),
    # Two blocks, and two of the text refiner.
    "hunyuan_video": Family(supported_models.HunyuanVideo, HUNYUAN_VIDEO, 64, 768, blocks=2, calls_per_step=4),
    "sd15": Family(supported_models.SD15, SD15, 768, 1, blocks=2, calls_per_step=4),
}


def write_models(folder):
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    for name, family in FAMILIES.items():
        config = family.model_class(family.config)
        config.set_inference_dtype(torch.float16, None)
        shapes = config.get_model({}, device=torch.device("meta")).diffusion_model.state_dict()
        weights = {key: random_weight(key, meta.shape, family, generator).half() for key, meta in shapes.items()}
        save_file(weights, folder / f"{name}.safetensors")


def random_weight(key, shape, family, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1 and key.endswith("weight"):
        return noise / shape[1:].numel() ** 0.5
    if key.endswith(("weight", "scale")):
        return torch.full(shape, family.norm_weight)
    return noise / 50
