"""Where each of diffusers' models puts the latent's tokens among those of its text and references.

Each entry restates the concatenations in that model's blocks and pipelines. Subclasses may rearrange them, so classes
match exactly.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .sparsity import Generated

# The arguments of the model's `forward`, by name.
Arguments = dict[str, Any]


def _longest_run(flags: Tensor) -> Generated:
    """Waits for the GPU."""
    values, lengths = flags.cpu().unique_consecutive(return_counts=True)
    longest = int((lengths * values).argmax())
    return Generated(int(lengths[longest]), int(lengths[:longest].sum()))


def _first_picture(ids: Tensor, start: int) -> Generated:
    """Editing pipelines append references to the latent, and tell them apart by their first coordinate."""
    pictures = ids.reshape(-1, *ids.shape[-2:])[0, :, 0]
    tokens, before, _ = _longest_run(pictures == pictures[0])
    return Generated(tokens, start + before)


def _text_tokens(call: Arguments) -> int:
    return call["encoder_hidden_states"].shape[1]


def _only_latent(model: Any, call: Arguments) -> Generated:
    return Generated()


def _noisiest(model: Any, call: Arguments) -> Generated:
    """Frames that are given have a timestep of their own."""
    timestep = call["timestep"]
    if timestep.ndim < 2 or timestep.shape[1] == 1:
        return Generated()
    return _longest_run((timestep == timestep.amax(1, keepdim=True)).all(0).flatten())


def _flux(model: Any, call: Arguments) -> Generated | None:
    # With a cache, Flux 2 splits its attention into calls over parts of the sequence.
    return None if call.get("kv_cache_mode") else _first_picture(call["img_ids"], _text_tokens(call))


def _krea2(model: Any, call: Arguments) -> Generated:
    return _first_picture(call["position_ids"][..., _text_tokens(call) :, :], _text_tokens(call))


def _qwen_image(model: Any, call: Arguments) -> Generated | None:
    if model.config.get("use_layer3d_rope"):  # several of its pictures are generated
        return None
    shapes = call["img_shapes"]
    while not isinstance(shapes[0], int):
        shapes = shapes[0]
    return Generated(math.prod(shapes), _text_tokens(call))


def _z_image(model: Any, call: Arguments) -> Generated | None:
    if isinstance(call["x"][0], list):  # with references, each batch item has an order of its own
        return None
    patch = call.get("f_patch_size", 1) * call.get("patch_size", 2) ** 2
    return Generated(min(math.prod(x.shape[1:]) for x in call["x"]) // patch)


def _latent_first(model: Any, call: Arguments) -> Generated:
    shape, config = call["hidden_states"].shape, model.config
    patch = config.patch_size
    area = patch**2 if isinstance(patch, int) else math.prod(patch)
    generated = Generated(math.prod(shape[2:]) // (area * config.get("patch_size_t", 1)))
    is_first_frame_given = config.get("image_condition_type") == "token_replace"
    return generated.without_first(math.prod(shape[-2:]) // area if is_first_frame_given else 0)


def _cogvideox(model: Any, call: Arguments) -> Generated:
    _, frames, _, height, width = call["hidden_states"].shape
    patch = model.config.patch_size**2 * (model.config.patch_size_t or 1)
    return Generated(frames * height * width // patch, from_end=True)


_MODELS: dict[str, Callable[[Any, Arguments], Generated | None]] = {
    "UNet2DModel": _only_latent,
    "UNet2DConditionModel": _only_latent,
    "PixArtTransformer2DModel": _only_latent,
    "WanTransformer3DModel": _noisiest,
    "WanVACETransformer3DModel": _noisiest,
    "LTXVideoTransformer3DModel": _noisiest,
    "LTX2VideoTransformer3DModel": _noisiest,
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux,
    "ChromaTransformer2DModel": _flux,
    "Krea2Transformer2DModel": _krea2,
    "QwenImageTransformer2DModel": _qwen_image,
    "ZImageTransformer2DModel": _z_image,
    "SD3Transformer2DModel": _latent_first,
    "HunyuanVideoTransformer3DModel": _latent_first,
    "HunyuanImageTransformer2DModel": _latent_first,
    "MochiTransformer3DModel": _latent_first,
    "CogVideoXTransformer3DModel": _cogvideox,
}


def is_known(model: nn.Module) -> bool:
    return type(model).__name__ in _MODELS and type(model).__module__.startswith("diffusers.")


def locate_generated(model: nn.Module, call: Arguments) -> Generated | None:
    return _MODELS[type(model).__name__](model, call)
