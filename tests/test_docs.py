"""Every Python example in the README and under docs/ runs. A page's examples run in order and share their names.

Without a GPU, "cuda" reads as "cpu". A pretrained pipeline is replaced by a small one with random weights.
"""

import contextlib
import datetime
import os
import re
import textwrap
from pathlib import Path
from unittest import mock

import clearattn
import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers_host.small_models import TEXT, build
from harness import DEVICE

CHECKOUT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^ *```py(?:thon)?\b.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
MANUAL = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if EXAMPLE.search(page.read_text("utf-8"))]


class SmallFlux(diffusers.FluxPipeline):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs | {"height": 8, "width": 8, "num_inference_steps": 2})

    def encode_prompt(self, *args, **kwargs):
        shapes = (1, TEXT, 32), (1, 16), (TEXT, 3)
        return [torch.randn(shape, dtype=self.transformer.dtype, device=self.device) for shape in shapes]


def small_flux(dtype=torch.bfloat16):
    vae = diffusers.AutoencoderKL(latent_channels=2, block_out_channels=(32,), shift_factor=0.0).to(DEVICE, dtype)
    no_text_models = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    transformer = build("flux", DEVICE, dtype).model
    return SmallFlux(diffusers.FlowMatchEulerDiscreteScheduler(), vae, transformer=transformer, **no_text_models)


SMALL_PIPELINES = {"FluxPipeline": small_flux}


def load_small_pipeline(cls, name, torch_dtype=torch.float32):
    assert cls.__name__ in SMALL_PIPELINES, f"add a small {cls.__name__} to SMALL_PIPELINES, to stand for {name}"
    return SMALL_PIPELINES[cls.__name__](torch_dtype)


def readers_own(page):
    """The names that a page leaves to its reader. Any other page has to define all that it uses."""
    q, k, v = torch.randn(3, 1, 2, 40, 64, dtype=torch.bfloat16, device=DEVICE)
    mask = torch.arange(40, device=DEVICE) < 33
    if page.name == "README.md":
        return dict(pipe=small_flux(), q=q, k=k, v=v, attn_mask=mask)
    return dict(q=q, k=k, v=v, mask=mask) if page.name == "commands.md" else {}


def run_examples(page):
    torch.manual_seed(0)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"} | readers_own(page)
    kernels_ran = False
    with mock.patch.object(diffusers.DiffusionPipeline, "from_pretrained", classmethod(load_small_pipeline)):
        for example in EXAMPLE.finditer(text):
            # The blank lines give a traceback the page's own line numbers.
            source = "\n" * text.count("\n", 0, example.start(1)) + textwrap.dedent(example[1])
            exec(compile(source.replace('"cuda"', f'"{DEVICE.type}"'), page, "exec"), names)
            kernels_ran |= bool(clearattn.report().calls)
    assert kernels_ran or not clearattn.report().fallbacks, f"only stock attention ran:\n{clearattn.report()}"


def run_as_rank(rank, page, folder):
    """What `torchrun --nproc-per-node 2` would start, on Gloo and however many GPUs there are."""
    os.chdir(folder)
    gpus = torch.cuda.device_count()
    group = dict(store=dist.FileStore("store", 2), rank=rank, world_size=2, timeout=datetime.timedelta(seconds=180))
    join, set_device = dist.init_process_group, torch.cuda.set_device
    stand_ins = {
        "torch.distributed.init_process_group": lambda backend: join("gloo" if gpus else "cpu:gloo", **group),
        "torch.cuda.set_device": lambda index: gpus and set_device(index % gpus),
    }
    if not gpus:  # diffusers picks each rank's device by dividing by the number of accelerators
        stand_ins |= {"torch._C._get_accelerator": lambda *_: DEVICE, "torch.accelerator.device_count": lambda: 1}
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        run_examples(page)
    dist.destroy_process_group()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    if "init_process_group" in page.read_text("utf-8"):
        torch.multiprocessing.spawn(run_as_rank, (page, tmp_path), nprocs=2)
    else:
        run_examples(page)


def test_the_examples_are_found():
    assert {"README.md", "api.md", "diffusers.md"} <= {page.name for page in PAGES}


def test_the_messages_quoted_for_troubleshooting_are_the_products():
    page = (CHECKOUT / "docs" / "troubleshooting.md").read_text("utf-8")
    folders = "ops", "patches", "nodes"
    source = "".join(path.read_text("utf-8") for folder in folders for path in (CHECKOUT / folder).glob("*.py"))
    first_cells = "".join(re.findall(r"^\| .*? \|", page, re.MULTILINE))
    phrases = [phrase.strip() for quote in re.findall("`(.*?)`", first_cells) for phrase in quote.split("…")]
    assert len(phrases) > 20
    assert [phrase for phrase in phrases if phrase not in source] == []
