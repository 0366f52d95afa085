"""Where each of ComfyUI's models puts the latent's tokens among those of its text and references.

Each entry restates the concatenations in that model's `forward`. Subclasses rearrange them, so classes match exactly.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .sparsity import Generated


class Inputs(NamedTuple):
    """One call of a model. `conditions` are the keywords of its `forward`."""

    network: Any
    shape: Sequence[int]
    text_tokens: int
    conditions: dict[str, Any]

    def tokens(self, patch: int | Sequence[int], shape: Sequence[int] | None = None) -> int:
        """Of the latent, or of another of `shape`. One number is a patch's height and width."""
        sizes = (self.shape if shape is None else shape)[2:]
        sides = (1, patch, patch) if isinstance(patch, int) else (1, *patch)
        return math.prod(-(-size // side) for size, side in zip(sizes[::-1], sides[::-1], strict=False))

    def frame_tokens(self, patch: int | Sequence[int]) -> int:
        return self.tokens(patch, (1, 1, *self.shape[-2:]))

    def has(self, name: str) -> bool:
        return self.conditions.get(name) is not None


def _only_latent(_: Inputs) -> Generated:
    return Generated()


def _latent_last(call: Inputs) -> Generated:
    return Generated(call.tokens(call.network.patch_size), from_end=True)


def _references_last(call: Inputs) -> Generated:
    """Counted from the end, since style patches lengthen the text."""
    references = call.conditions.get("ref_latents") or ()
    return _latent_last(call)._replace(margin=sum(call.tokens(call.network.patch_size, x.shape) for x in references))


def _krea2(call: Inputs) -> Generated:
    """Counted from the start, since it may ignore its references."""
    return Generated(call.frame_tokens(call.network.patch), call.text_tokens)


def _lumina(call: Inputs) -> Generated:
    multiple = call.network.pad_tokens_multiple or 1
    tokens = call.tokens(call.network.patch_size)
    return Generated(tokens, -tokens % multiple, from_end=True)


def _hunyuan_video(call: Inputs) -> Generated:
    given = call.frame_tokens(call.network.patch_size) if call.has("guiding_frame_index") else 0
    return _latent_last(call).without_first(given)


def _latent_first(call: Inputs) -> Generated:
    """Image-to-video models are given their first frame inside the latent, under a mask."""
    patch = call.network.patch_size
    return Generated(call.tokens(patch)).without_first(call.frame_tokens(patch) if call.has("denoise_mask") else 0)


def _wan(call: Inputs) -> Generated:
    generated = _latent_first(call)
    if call.network.ref_conv is None or not call.has("reference_latent"):
        return generated
    reference = call.tokens(call.network.patch_size, call.conditions["reference_latent"].shape)
    return generated._replace(margin=generated.margin + reference)


def _ltx(call: Inputs) -> Generated:
    """Guides are the latent's last frames."""
    guides = call.conditions["keyframe_idxs"].shape[2] if call.has("keyframe_idxs") else 0
    return Generated(call.tokens(1) - guides).without_first(call.frame_tokens(1) if call.has("denoise_mask") else 0)


_MODELS: dict[str, Callable[[Inputs], Generated]] = {
    "modules.diffusionmodules.openaimodel.UNetModel": _only_latent,
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": _latent_last,
    "flux.model.Flux": _references_last,
    "chroma.model.Chroma": _latent_last,
    "qwen_image.model.QwenImageTransformer2DModel": _references_last,
    "krea2.model.SingleStreamDiT": _krea2,
    "lumina.model.NextDiT": _lumina,
    "hunyuan_video.model.HunyuanVideo": _hunyuan_video,
    "wan.model.WanModel": _wan,
    "wan.model.VaceWanModel": _latent_first,
    "wan.model.CameraWanModel": _latent_first,
    "wan.model.WanModel_S2V": _latent_first,
    "wan.model.HumoWanModel": _latent_first,
    "lightricks.model.LTXVModel": _ltx,
    "lightricks.av_model.LTXAVModel": _ltx,
    "minimax.model.MiniMaxH3Model": _latent_last,
}


def _locator(network: torch.nn.Module) -> Callable[[Inputs], Generated] | None:
    return _MODELS.get(f"{type(network).__module__}.{type(network).__name__}".removeprefix("comfy.ldm."))


def is_known(network: torch.nn.Module) -> bool:
    return _locator(network) is not None


def locate_generated(
    network: torch.nn.Module, x: torch.Tensor, text_tokens: int, conditions: dict[str, Any]
) -> Generated | None:
    locate = _locator(network)
    # Video and audio arrive flattened into one tensor, the video first.
    shape = conditions["latent_shapes"][0] if "latent_shapes" in conditions else x.shape
    return None if locate is None else locate(Inputs(network, shape, text_tokens, conditions))
