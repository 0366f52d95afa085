"""Generate pictures with a pretrained diffusion model on our kernels, beside stock attention's from the same seed."""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from ..ops.report import report
from ..ops.support import unserved_reason
from ..patches.diffusers import apply
from .options import whole_number

MODEL = "google/ddpm-cifar10-32"
# (pictures, steps). The interpreter takes about five seconds for each picture and step.
GPU_WORK, INTERPRETER_WORK = (8, 30), (2, 8)
ZOOM, MARGIN, CAPTION_HEIGHT, COLUMNS = 5, 8, 26, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, most, on_gpu, on_cpu in zip(("--images", "--steps"), (64, 500), GPU_WORK, INTERPRETER_WORK, strict=True):
        parser.add_argument(flag, type=whole_number(1, most), help=f"default: {on_gpu} on a GPU, {on_cpu} without")
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0, help="seed of the noise (default: 0)")
    parser.add_argument("--model", default=MODEL, help=f"hub name or folder of a DDPM UNet (default: {MODEL})")
    parser.add_argument(
        "--out",
        type=lambda text: Path(text).expanduser(),
        default=Path("clearattn-results"),
        help="folder for demo.png (default: clearattn-results)",
    )


def _load(model: str, device: torch.device) -> tuple[Any, Any]:
    """The UNet, with float16 attention layers, and a solver that needs few steps."""
    from diffusers import DPMSolverMultistepScheduler, UNet2DModel
    from diffusers.models.attention_processor import Attention

    try:
        unet = UNet2DModel.from_pretrained(model).to(device)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"--model {model!r} is not a DDPM UNet: {error}") from error
    layers = [layer for layer in unet.modules() if isinstance(layer, Attention)]
    if not layers:
        raise argparse.ArgumentTypeError(f"--model {model!r} has no attention layer")
    # The rest stays float32, since most CPUs take forty times as long over 16-bit convolutions.
    for layer in layers:
        layer.half()
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].half(), *inputs[1:]))
        layer.register_forward_hook(lambda _, __, output: output.float())
    # Thresholding keeps the predicted pixels in range, as the clipping that these models were sampled with does.
    solver = DPMSolverMultistepScheduler.from_pretrained(model, thresholding=True, variance_type=None)
    return unet, solver


@torch.inference_mode()
def _generate(unet: Any, solver: Any, noise: torch.Tensor, steps: int, title: str) -> torch.Tensor:
    """Pictures as bytes, (count, height, width, channels)."""
    from tqdm import tqdm

    solver.set_timesteps(steps, device=noise.device)
    sample = noise
    for timestep in tqdm(solver.timesteps, desc=title, unit="step"):
        sample = solver.step(unet(sample, timestep).sample, timestep, sample).prev_sample
    if not sample.isfinite().all():
        raise FloatingPointError(f"{title} produced NaN or Inf.\n{report()}")
    return ((sample.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu()


def psnr(pictures: torch.Tensor, reference: torch.Tensor) -> float:
    return (10 * torch.log10(255**2 / (pictures.double() - reference.double()).square().mean())).item()


def _save_sheet(path: Path, sets: dict[str, torch.Tensor]) -> None:
    """Each set of pictures under its caption, enlarged."""
    from PIL import Image, ImageDraw

    count, height, width, _ = next(iter(sets.values())).shape
    cell_width, cell_height = width * ZOOM + MARGIN, height * ZOOM + MARGIN
    set_height = CAPTION_HEIGHT + -(-count // COLUMNS) * cell_height
    sheet = Image.new("RGB", (MARGIN + max(2, min(count, COLUMNS)) * cell_width, len(sets) * set_height), "white")
    for number, (caption, pictures) in enumerate(sets.items()):
        top = number * set_height
        ImageDraw.Draw(sheet).text((MARGIN, top + 4), caption, fill="black", font_size=15)
        for index, picture in enumerate(pictures):
            row, column = divmod(index, COLUMNS)
            tile = Image.fromarray(picture.squeeze(-1).numpy())
            tile = tile.resize((width * ZOOM, height * ZOOM), Image.Resampling.BICUBIC)
            sheet.paste(tile, (MARGIN + column * cell_width, top + CAPTION_HEIGHT + row * cell_height))
    sheet.save(path)


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("diffusers") is None:
        raise argparse.ArgumentTypeError("the demo needs diffusers; in this folder, run: pip install -e '.[demo]'")
    args.out.mkdir(parents=True, exist_ok=True)
    if torch.cuda.is_available():
        device, (images, steps) = torch.device("cuda", torch.cuda.current_device()), GPU_WORK
        print(f"Running on {torch.cuda.get_device_name(device)}.")
    else:
        # Triton reads this when it is imported, which diffusers causes.
        os.environ["TRITON_INTERPRET"] = "1"
        device, (images, steps) = torch.device("cpu"), INTERPRETER_WORK
        print("No GPU found: running the same kernels in Triton's interpreter, which shows their results, not speed.")
    probe = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device=device)
    if reason := unserved_reason(probe, probe):
        print(f"Our kernels cannot run here: {reason}")
        return 1

    images, steps = args.images or images, args.steps or steps
    unet, solver = _load(os.path.expanduser(args.model.strip()), device)
    shape = (images, unet.config.in_channels, unet.config.sample_size, unet.config.sample_size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(args.seed)).to(device)
    stock = _generate(unet, solver, noise, steps, "Stock attention")
    # `auto` would not quantise so small a model.
    apply(unet, precision="int8")
    report(reset=True)
    ours = _generate(unet, solver, noise, steps, "ClearAttention")

    ran, agreement, path = report(), f"PSNR {psnr(ours, stock):.1f} dB", args.out / "demo.png"
    _save_sheet(path, {"Stock attention": stock, f"ClearAttention, int8: {agreement}": ours})
    print(f"{ran}\n{agreement} against stock attention, over {images} pictures of {steps} steps.\nWrote {path}")
    return 0 if ran.calls else 1
