"""One denoising step of full-width Flux and Wan transformers, with random weights and inputs."""

from dataclasses import dataclass
from typing import Any

import torch

TEXT_TOKENS = 512


@dataclass
class ModelStep:
    name: str
    tokens: int
    model: Any
    inputs: dict[str, torch.Tensor]

    @torch.inference_mode()
    def __call__(self) -> torch.Tensor:
        return self.model(**self.inputs, return_dict=False)[0]


def _build(model_class: Any, device: torch.device, repeats: dict[str, int], **config: Any) -> Any:
    """The model as `from_pretrained` leaves it in bfloat16, with one block standing for all those of its kind.

    A block's weights far exceed the GPU's cache, so sharing them saves memory and start-up time but no work.
    """
    torch.manual_seed(0)
    with device:
        model = model_class(**config).to(device).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            weight.data = weight.data.bfloat16()
    for stack, count in repeats.items():
        setattr(model, stack, torch.nn.ModuleList([getattr(model, stack)[0]] * count))
    return model


def _noise(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def flux_step(device: torch.device, double_blocks: int = 19, single_blocks: int = 38, side: int = 64) -> ModelStep:
    """FLUX.1 at 1024 x 1024 pixels."""
    from diffusers import FluxTransformer2DModel

    repeats = {"transformer_blocks": double_blocks, "single_transformer_blocks": single_blocks}
    model = _build(FluxTransformer2DModel, device, repeats, num_layers=1, num_single_layers=1)
    positions = torch.arange(side, device=device, dtype=torch.float32)
    inputs = {
        "hidden_states": _noise(device, 1, side * side, 64),
        "encoder_hidden_states": _noise(device, 1, TEXT_TOKENS, 4096),
        "pooled_projections": _noise(device, 1, 768),
        "timestep": torch.full((1,), 0.5, device=device),
        "img_ids": torch.cartesian_prod(positions[:1], positions, positions),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3, device=device),
    }
    return ModelStep("Flux, 1024 x 1024", side * side + TEXT_TOKENS, model, inputs)


def wan_step(device: torch.device, blocks: int = 30, latent_frames: int = 21) -> ModelStep:
    """Wan 2.1 1.3B on 81 frames of 832 x 480 pixels."""
    from diffusers import WanTransformer3DModel

    config = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 1}
    model = _build(WanTransformer3DModel, device, {"blocks": blocks}, **config)
    inputs = {
        "hidden_states": _noise(device, 1, 16, latent_frames, 60, 104),
        "encoder_hidden_states": _noise(device, 1, TEXT_TOKENS, 4096),
        "timestep": torch.full((1,), 500.0, device=device),
    }
    return ModelStep("Wan 1.3B, 480p", latent_frames * 30 * 52, model, inputs)
