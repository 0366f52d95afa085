"""A LoRA on a pretrained DDPM's attention learns through our processor as it does through stock attention.

CLEARATTN_TEST_DDPM may name a folder that holds the UNet, for machines with no network.
"""

import copy
import os

import clearattn
import diffusers
import peft
import pytest
import skimage.data
import torch
from clearattn.cli.demo import MODEL
from diffusers.models.attention_processor import Attention

ON_GPU = torch.cuda.is_available()
STEPS, BATCH, REPORTS = (200, 16, 8) if ON_GPU else (3, 1, 3)
LOSS_SCALE = 1024  # keeps float16 gradients out of the subnormal range


@pytest.fixture(scope="module")
def unet():
    model = diffusers.UNet2DModel.from_pretrained(os.environ.get("CLEARATTN_TEST_DDPM", MODEL)).float()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    return peft.inject_adapter_in_model(config, model.eval().requires_grad_(False))


def with_float16_attention(unet, device):
    """The rest stays float32, since most CPUs take forty times as long over 16-bit convolutions."""
    unet = copy.deepcopy(unet).to(device)
    for layer in unet.modules():
        if isinstance(layer, Attention):
            layer.forward = torch.autocast(device.type, torch.float16)(layer.forward)
    return unet


def batches(device):
    """Noised crops of a photograph of brickwork. The few steps without a GPU all see one batch, to show a trend."""
    generator = torch.Generator().manual_seed(0)
    crops = (torch.from_numpy(skimage.data.brick()) / 127.5 - 1).unfold(0, 32, 32).unfold(1, 32, 32).flatten(0, 1)
    scheduler = diffusers.DDPMScheduler()
    for _ in range(STEPS):
        if not ON_GPU:
            generator.manual_seed(0)
        pictures = crops[torch.randint(len(crops), (BATCH,), generator=generator)][:, None].expand(-1, 3, -1, -1)
        noise = torch.randn(pictures.shape, generator=generator)
        timesteps = torch.linspace(100, 500, BATCH).long()
        yield scheduler.add_noise(pictures, noise, timesteps).to(device), timesteps.to(device), noise.to(device)


def train(unet, device, learning_rate=1e-3):
    """The mean loss over each stretch of steps."""
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimiser, losses = torch.optim.Adam(weights, learning_rate), []
    for noisy, timesteps, noise in batches(device):
        with torch.set_grad_enabled(learning_rate > 0):
            loss = torch.nn.functional.mse_loss(unet(noisy, timesteps).sample, noise)
        if learning_rate:
            (loss * LOSS_SCALE).backward()
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).view(REPORTS, -1).mean(1).cpu()


@pytest.fixture(scope="module")
def untrained_and_stock(unet):
    device = torch.device("cuda" if ON_GPU else "cpu")
    return [train(with_float16_attention(unet, device), device, rate) for rate in (0, 1e-3)]


@pytest.mark.parametrize("precision", ["int8", pytest.param("exact", marks=pytest.mark.gpu)])
def test_the_loss_curve_follows_stock_attentions(precision, unet, untrained_and_stock, device):
    untrained, stock = untrained_and_stock
    model = clearattn.apply(with_float16_attention(unet, device), precision=precision)
    ours = train(model, device)
    report = clearattn.report()
    print(f"\nMean loss over each {STEPS // REPORTS} of {STEPS} steps, batch {BATCH}")
    for name, curve in (("untrained", untrained), ("stock", stock), (precision, ours)):
        print(f"{name:10}", *(f"{loss:.5f}" for loss in curve))
    learnt, apart = (untrained - stock).max(), (ours - stock).abs().max()
    print(f"Stock attention lowers the loss by up to {learnt:.5f}; ours differs from it by up to {apart:.5f}\n{report}")

    calls = STEPS * sum(isinstance(layer, Attention) for layer in model.modules())
    counts = {route.split()[0]: count for route, count in report.routes.items()}
    assert counts == {precision: calls, "backward": calls} and not report.fallbacks
    assert learnt > 0.02 * untrained.max(), "a LoRA that learns nothing would follow any curve"
    assert apart < learnt / 10
