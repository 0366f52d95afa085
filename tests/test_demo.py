"""`python -m clearattn demo`, run as a user runs it, on a small model saved in a folder."""

import os
import re
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from clearattn.__main__ import main
from clearattn.cli.demo import psnr
from PIL import Image


def save_model(folder, **config):
    torch.manual_seed(0)
    blocks = dict(block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",))
    diffusers.UNet2DModel(sample_size=8, attention_head_dim=None, **blocks, **config).save_pretrained(folder)
    diffusers.DDPMScheduler().save_pretrained(folder)


def test_the_demo_finds_a_way_to_run_our_kernels_and_saves_both_sets(tmp_path):
    save_model(tmp_path / "a model")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "clearattn", "demo", "--model", "a model", "--images", "2", "--steps", "3"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert ("Triton's interpreter" in result.stdout) != torch.cuda.is_available()
    assert re.search(r"^ +3  int8", result.stdout, re.MULTILINE) and "Stock attention served" not in result.stdout
    assert float(re.search(r"PSNR (\S+) dB", result.stdout)[1]) > 40
    assert "3/3" in result.stderr
    stock, ours = np.split(np.asarray(Image.open(tmp_path / "clearattn-results" / "demo.png"), float), 2)
    assert stock[30:60].std() > 10 and np.abs(stock - ours)[30:60].mean() < 1


def test_psnr_of_pictures_one_level_apart():
    black = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    assert psnr(black, black + 1) == pytest.approx(48.13, abs=0.01)


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--images", "1000"], ["--seed", "one"]])
def test_a_bad_option_is_refused_by_name(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["demo", *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("holds_a_model", [False, True], ids=["empty", "no_attention"])
def test_a_folder_without_a_usable_model_is_refused_by_name(holds_a_model, tmp_path, capsys):
    if holds_a_model:
        save_model(tmp_path, add_attention=False)
    with pytest.raises(SystemExit):
        main(["demo", "--model", str(tmp_path), "--out", str(tmp_path)])
    assert str(tmp_path) in capsys.readouterr().err
    assert not (tmp_path / "demo.png").exists()
