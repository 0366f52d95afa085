"""A patched model disturbs no other: not later in the session, and not on another thread."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event
from unittest import mock

import clearattn
import comfy.sample
import comfy.sd
import torch
from clearattn.nodes.attention import ClearAttention
from clearattn.ops.report import Shape, record_call
from clearattn.patches import comfyui_runs
from comfy.ldm.modules import attention as host
from comfy_graphs import distance_of, sampler, sampling
from comfy_test_nodes import RandomPrompt


def test_a_flux_patch_reaches_neither_sd15_nor_flux_once_the_node_is_bypassed(in_process):
    in_process.forget_results()
    backend = host.optimized_attention
    flux = sampling("flux", pixels=32, precision="int8")
    assert distance_of(in_process.run(flux)) > 0
    clearattn.report(reset=True)

    # Over a single step Heun's method is Euler's, but ComfyUI has no cached result for it.
    bypassed = {"ours": sampler("model", sampler_name="heun")}
    for graph in (sampling("sd15", pixels=32), flux):
        assert distance_of(in_process.run(graph | bypassed)) == 0
    assert str(clearattn.report()) == "No attention call reached ClearAttention."
    assert host.optimized_attention is backend


def patched_sd3(base_directory, **settings):
    model = comfy.sd.load_diffusion_model(str(base_directory / "models" / "diffusion_models" / "sd3.safetensors"))
    model.set_model_compute_dtype(torch.float16)
    return ClearAttention.execute(model, **settings)[0]


@torch.inference_mode()
def sample(model):
    (prompt,) = RandomPrompt().run(tokens=11, width=64, pooled_width=64, padding=0)
    noise = torch.randn(1, 16, 4, 4, generator=torch.Generator().manual_seed(0))
    return comfy.sample.sample(model, noise, 2, 1.0, "euler", "simple", prompt, prompt, noise * 0, disable_pbar=True)


def test_two_threads_each_follow_their_own_models_settings(base_directory):
    first = patched_sd3(base_directory, precision="int8", exact_first_share=0.5)
    second = patched_sd3(base_directory, precision="int8", exact_last_share=0.5)
    alone = [sample(first), sample(second)]
    assert not torch.equal(*alone)

    has_loaded, meeting = Event(), Barrier(2, timeout=120)

    def meet(*_):
        has_loaded.set()
        meeting.wait()

    for model in (first, second):
        for block in model.model.diffusion_model.joint_blocks:
            block.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(sample, first)]
        assert has_loaded.wait(120)  # ComfyUI loads one model at a time
        results.append(pool.submit(sample, second))
        assert all(torch.equal(result.result(), expected) for result, expected in zip(results, alone, strict=True))


def test_a_run_keeps_its_counts_when_another_begins(monkeypatch):
    runs = [comfyui_runs.Run("earlier"), comfyui_runs.Run("later")]
    monkeypatch.setattr(comfyui_runs, "Run", mock.Mock(side_effect=runs))
    call = "exact", Shape(1, 1, 1, 1, 1)
    with comfyui_runs.recording(measure=False):
        record_call(call)
        with comfyui_runs.recording(measure=False):
            record_call(call)
    assert [run.counts.calls[call] for run in runs] == [2, 1]
