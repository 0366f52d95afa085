"""API graphs that sample a tiny model through ComfyUI's stock loader and sampler."""

import re

from comfy_tiny_models import FAMILIES

STEPS = 1


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def sampler(model, steps=STEPS, latent="empty", sampler_name="euler"):
    return node(
        "KSampler",
        model=[model, 0],
        positive=["prompt", 0],
        negative=["prompt", 0],
        latent_image=[latent, 0],
        seed=1,
        steps=steps,
        cfg=1.0,
        sampler_name=sampler_name,
        scheduler="simple",
        denoise=1.0,
    )


def distance(latent, reference):
    return node("LatentDistance", latent=[latent, 0], reference=[reference, 0])


def sampling(name, *, tokens=11, padding=0, pixels=80, dtype="fp16", steps=STEPS, **settings):
    """Samples `name` with ClearAttention ("ours") and without ("stock"); outputs "report" and "distance"."""
    family = FAMILIES[name]
    widths = {"width": family.text_width, "pooled_width": family.pooled_width}
    return {
        "loader": node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default"),
        # On a CPU, ComfyUI would compute in float32, which the kernels do not take.
        "model": node("ModelComputeDtype", model=["loader", 0], dtype=dtype),
        "patched": node("ClearAttention", model=["model", 0], **settings),
        "prompt": node("RandomPrompt", tokens=tokens, padding=padding, **widths),
        "empty": node("EmptyLatentImage", width=pixels, height=pixels, batch_size=1),
        "ours": sampler("patched", steps),
        "stock": sampler("model", steps),
        "distance": distance("ours", "stock"),
        "report": node("ClearAttentionReport", result=["ours", 0]),
    }


def report_text(outputs, name="report"):
    return outputs[name]["text"][0]


def calls(outputs, route):
    """How many calls the report credits to routes that start with `route`."""
    return sum(map(int, re.findall(rf"^ +(\d+)  {route}.*tokens, size", report_text(outputs), re.MULTILINE)))


def distance_of(outputs, name="distance"):
    return outputs[name]["distance"][0]
