"""Pretrained DINOv2 sees a real photograph the same way through `patched()` as on stock attention.

CLEARATTN_TEST_DINOV2 may name a folder that holds the model, for machines with no network.
"""

import os

import clearattn
import pytest
import skimage.data
import torch
import transformers
from clearattn.ops.precision import ERROR_BOUNDS
from clearattn.ops.report import TORCH_IS_FASTER

PIXELS = 896 if torch.cuda.is_available() else 112
# The astronaut is enlarged to 896 pixels; the retina was taken at more.
CASES = [("astronaut", "int8")] + [
    pytest.param(*case, marks=pytest.mark.gpu)
    for case in [("astronaut", "exact"), ("astronaut", "auto"), ("astronaut", "fp8"), ("retina", "int8")]
]


@pytest.fixture(scope="module")
def dinov2():
    source = os.environ.get("CLEARATTN_TEST_DINOV2", "facebook/dinov2-small")
    return transformers.Dinov2Model.from_pretrained(source, attn_implementation="sdpa", dtype=torch.float16).eval()


def photograph(name, device):
    pixels = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
    pixels = torch.nn.functional.interpolate(pixels, (PIXELS, PIXELS), mode="bicubic", antialias=True).clamp(0, 1)
    imagenet_mean, imagenet_std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((pixels - imagenet_mean) / imagenet_std).to(device, torch.float16)


@pytest.mark.parametrize(("subject", "precision"), CASES)
@torch.no_grad()
def test_features_match_stock_attention(subject, precision, dinov2, device):
    if precision == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8")
    model, pixels = dinov2.to(device), photograph(subject, device)
    stock = model(pixels).last_hidden_state.double()
    with clearattn.patched(precision=precision):
        ours = model(pixels).last_hidden_state.double()
    error = ((ours - stock).norm() / stock.norm()).item()
    cosine = torch.cosine_similarity(ours, stock, dim=-1).mean()
    report = clearattn.report()
    print(f"\nDINOv2, {subject}, {precision}: error {error:.4f}, mean cosine {cosine:.5f}\n{report}")

    chose_torch = report.fallbacks.pop(TORCH_IS_FASTER, 0) if precision == "auto" else 0
    assert report.calls.total() + chose_torch == model.config.num_hidden_layers and not report.fallbacks
    assert precision == "auto" or all(route.startswith(precision) for route in report.routes)
    assert report.guarded_heads <= report.quantised_heads / 2
    assert error < ERROR_BOUNDS[precision]
