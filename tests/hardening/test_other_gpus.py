"""GPUs with less shared memory, no FP8 or no support, as far as one machine can stand in for them."""

import types

import pytest
import torch
from clearattn.kernels import numerics
from clearattn.ops.support import find_gpu
from entry_points import ON_GPU, check
from harness import make_qkv


@pytest.mark.parametrize("target", ["sm86", "gfx1100"])
def test_the_small_tiles_of_a_card_without_fp8(entry, imitate, target):
    imitate(target)
    check(entry, *make_qkv(1, 1 + ON_GPU, 300 if ON_GPU else 20, 150, 128))


@pytest.mark.parametrize("arch", ["sm61", "sm75", "gfx1010"])
def test_an_old_gpu_is_refused_by_name(monkeypatch, arch):
    major, minor = (10, 1) if arch.startswith("gfx") else map(int, arch[2:])
    card = types.SimpleNamespace(name="A card", major=major, minor=minor, gcnArchName=arch, multi_processor_count=20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", "7.0" if arch.startswith("gfx") else None)
    monkeypatch.setattr(numerics, "INTERPRETED", types.SimpleNamespace(value=False))
    assert f"A card ({arch}) is too old" in find_gpu.__wrapped__(torch.device("cuda:0"))
