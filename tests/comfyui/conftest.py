"""These tests run on a real ComfyUI, whose folder COMFYUI_PATH names. `.ci/comfyui` installs one."""

import os
import sys
from pathlib import Path

import pytest
import torch

COMFYUI_PATH = os.environ.get("COMFYUI_PATH")

if COMFYUI_PATH:
    sys.path.insert(0, str(Path(COMFYUI_PATH).resolve()))
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    # ComfyUI's default on a CPU mishandles boolean masks.
    args.use_pytorch_cross_attention = True


class Skipped(pytest.Module):
    def collect(self):
        pytest.skip("needs ComfyUI: set COMFYUI_PATH to its folder (.ci/comfyui installs one)")


def pytest_pycollect_makemodule(module_path, parent):
    return None if COMFYUI_PATH else Skipped.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def base_directory(tmp_path_factory):
    from comfy_tiny_models import write_models

    base = tmp_path_factory.mktemp("comfyui")
    write_models(base / "models" / "diffusion_models")
    return base


@pytest.fixture(scope="session")
def in_process(base_directory):
    from comfy_hosts import InProcess

    return InProcess(base_directory)


@pytest.fixture
def run(in_process):
    in_process.forget_results()
    return in_process.run


@pytest.fixture(scope="session")
def start_server(base_directory, tmp_path_factory):
    from comfy_hosts import serving

    def start(**options):
        base = tmp_path_factory.mktemp("server")
        return serving(Path(COMFYUI_PATH).resolve(), base, base_directory / "models", **options)

    return start


@pytest.fixture(scope="session")
def server(start_server):
    with start_server() as host:
        yield host
