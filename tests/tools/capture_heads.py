"""Capture the real attention heads behind the accuracy figures: python tests/tools/capture_heads.py FOLDER

Layers and heads are drawn at random from a fixed seed, without regard to how well they quantise.
Needs transformers, diffusers, scikit-image and the espeak-ng program; downloads six small pretrained models.
With --long it captures DINOv2 on large photographs for `accuracy --sparse`, with transformers and scikit-image.
"""

import argparse
import itertools
import random
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch.overrides import TorchFunctionMode

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
ARTICLES = ("types", "execmodel")  # Chapters of Python's own manual: English prose that every installation has.
MIN_TOKENS = 200
HEADS_PER_FILE = 2
DINOV2 = "facebook/dinov2-small"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class AttentionRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.calls.append(dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs)
        return func(*args, **kwargs)


def photograph(name, size, mean=(0.5,) * 3, std=(0.5,) * 3):
    pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
    pixels = F.interpolate(pixels, (size, size), mode="bicubic", antialias=True)
    return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def ddpm_runs(name):
    import diffusers  # Here, so that --long runs without it.

    model, scheduler = diffusers.UNet2DModel.from_pretrained(name), diffusers.DDPMScheduler.from_pretrained(name)
    for picture, step in zip(PHOTOGRAPHS, (50, 300, 600, 900), strict=True):
        clean = photograph(picture, 32)
        model(scheduler.add_noise(clean, torch.randn_like(clean), torch.tensor([step])), step)
        yield f"{picture}-t{step}"


def dinov2_runs(name):
    model = transformers.AutoModel.from_pretrained(name)
    for picture in PHOTOGRAPHS[:3]:
        model(photograph(picture, 392, *IMAGENET))
        yield picture


def vit_runs(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    for picture in PHOTOGRAPHS[1:]:
        model(photograph(picture, 288), interpolate_pos_encoding=True)
        yield picture


def language_model_runs(name):
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for article in ARTICLES:
        model(tokenizer(topics[article], return_tensors="pt", truncation=True, max_length=768).input_ids)
        yield article


def whisper_runs(name):
    encoder = transformers.AutoModel.from_pretrained(name).encoder
    extract_features = transformers.AutoFeatureExtractor.from_pretrained(name)
    for article in ARTICLES:
        words = " ".join(word for word in topics[article].split() if word.strip(".,").isalpha())[:700]
        with tempfile.NamedTemporaryFile(suffix=".wav") as recording:
            subprocess.run(["espeak-ng", "-w", recording.name, words], check=True)
            rate, samples = wavfile.read(recording.name)
        speech = resample_poly(samples / 32768, 16000, rate)
        encoder(extract_features(speech, sampling_rate=16000, return_tensors="pt").input_features)
        yield article


# Model: (its runs, files to keep). Long sequences get fewer files, which keeps the set under 40 MB.
MODELS = {
    "google/ddpm-cifar10-32": (ddpm_runs, 10),
    DINOV2: (dinov2_runs, 12),
    "google/vit-base-patch16-224": (vit_runs, 14),
    "openai-community/gpt2": (language_model_runs, 13),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (language_model_runs, 13),
    "openai/whisper-tiny": (whisper_runs, 5),
}


def record_layers(runs):
    """(input's name, layer number, call) for every long enough attention call of every run."""
    layers = []
    with AttentionRecorder() as recorder, torch.no_grad():
        for source in runs:
            layers += [(source, layer, call) for layer, call in enumerate(recorder.calls)]
            recorder.calls = []
    return [entry for entry in layers if entry[2]["query"].shape[2] >= MIN_TOKENS]


def save_random_heads(folder, model, source, layer, call, rng):
    q, k, v = call["query"], call["key"], call["value"]
    if call.get("attn_mask") is not None:
        raise ValueError(f"{model} passed a mask, which this script would lose")
    q_heads = sorted(rng.sample(range(q.shape[1]), min(HEADS_PER_FILE, q.shape[1])))
    kv_heads = [head // (q.shape[1] // k.shape[1]) for head in q_heads]
    tensors = {"q": q[:, q_heads], "k": k[:, kv_heads], "v": v[:, kv_heads]}
    metadata = {
        "scale": call.get("scale") or q.shape[-1] ** -0.5,
        "causal": str(bool(call.get("is_causal"))).lower(),
        "model": model,
        "input": source,
        "layer": layer,
        "q_heads": q_heads,
    }
    save_file(
        {name: tensor.half().contiguous() for name, tensor in tensors.items()},
        folder / f"{model.split('/')[1].split('-')[0].lower()}_{source}_l{layer}.safetensors",
        {name: str(value) for name, value in metadata.items()},
    )
    return len(q_heads)


def save_long_captures(folder, source, pixels, heads, pictures):
    """A file for each photograph, with heads from all layers. Two heads side by side make one of size 128."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, attn_implementation="sdpa").to(device)
    for picture in pictures:
        with AttentionRecorder() as recorder, torch.no_grad():
            model(photograph(picture, pixels, *IMAGENET).to(device))
        pairs = list(itertools.product(range(len(recorder.calls)), range(0, model.config.num_attention_heads - 1, 2)))
        chosen = sorted(random.Random(picture).sample(pairs, min(heads, len(pairs))))
        tensors = {
            name[0]: torch.stack(
                [torch.cat([*recorder.calls[layer][name][0, head : head + 2]], 1) for layer, head in chosen]
            )[None].to("cpu", torch.float16)
            for name in ("key", "query", "value")
        }
        metadata = {"model": DINOV2, "input": picture, "layers_and_first_heads": str(chosen)}
        save_file(tensors, folder / f"dinov2_{picture}_{pixels}.safetensors", metadata)
        print(picture, tuple(tensors["q"].shape), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    long = parser.add_argument_group("long captures")
    long.add_argument("--long", action="store_true", help="capture DINOv2 on large photographs, and nothing else")
    long.add_argument("--dinov2", default=DINOV2, help="the model's name, or a folder that holds it")
    long.add_argument("--pixels", type=int, default=1344, help="the photographs' side (default: 1344, or 9,217 tokens)")
    long.add_argument("--heads", type=int, default=36, help="heads to keep in each file (default: all 36, 255 MB)")
    long.add_argument("--photographs", nargs="+", choices=PHOTOGRAPHS, default=PHOTOGRAPHS)
    args = parser.parse_args()
    if args.heads < 1 or args.pixels < 14:
        parser.error("--heads must be at least 1, and --pixels at least 14")
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.long:
        return save_long_captures(args.folder, args.dinov2, args.pixels, args.heads, args.photographs)
    for model in args.models:
        runs, files = MODELS[model]
        rng = random.Random(model)
        torch.manual_seed(0)
        chosen = rng.sample(record_layers(runs(model)), files)
        print(model, sum(save_random_heads(args.folder, model, *entry, rng) for entry in chosen), "heads", flush=True)


if __name__ == "__main__":
    main()
