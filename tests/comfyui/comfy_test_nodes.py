"""Nodes that stand in for text encoders and for the user's eye. ComfyUI loads this file as a custom node."""

import torch


class RandomPrompt:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("tokens", "width", "pooled_width", "padding"), ("INT",))}

    def run(self, tokens, width, pooled_width, padding):
        generator = torch.Generator().manual_seed(tokens)
        extras = {"pooled_output": torch.randn(1, pooled_width, generator=generator)}
        if padding:
            extras["attention_mask"] = (torch.arange(tokens) < tokens - padding).long()[None]
        return ([[torch.randn(1, tokens, width, generator=generator), extras]],)


class UniformAttention:
    """Another pack's override, and a wrong one: every query weighs all keys alike."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        def override(func, q, *args, **kwargs):
            return func(q * 0, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class LatentDistance:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",), "reference": ("LATENT",)}}

    def run(self, latent, reference):
        distance = (latent["samples"] - reference["samples"]).norm() / reference["samples"].norm()
        return {"ui": {"distance": [distance.item()]}}


class ShowLosses:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"losses": ("LOSS_MAP",)}}

    def run(self, losses):
        return {"ui": {"losses": losses["loss"]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (RandomPrompt, UniformAttention, LatentDistance, ShowLosses)}
