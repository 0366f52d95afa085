"""diffusers' Ulysses and ring attention on our kernels, in two processes, against one process on stock attention."""

import contextlib
import datetime
from unittest import mock

import clearattn
import diffusers
import pytest
import torch
import torch.distributed as dist
from clearattn.ops.precision import GRADIENT_BOUNDS
from small_models import build, relative_error, run_stock

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() == 1, reason="NCCL needs two GPUs, and Gloo's functional collectives crash on one"
)

SCHEMES = {
    "ulysses": dict(ulysses_degree=2),
    "ring": dict(ring_degree=2),
    "ulysses_anything": dict(ulysses_degree=2, ulysses_anything=True),
    "ring_anything": dict(ring_degree=2, ring_anything=True),
}
RUNS = [(family, scheme) for family in ("flux", "wan", "masked_flux", "qwen_image") for scheme in ("ulysses", "ring")]
RUNS += [("flux", "ulysses_anything"), ("flux", "ring_anything")]
# The 8-bit kernels centre each shard's keys, and the ring's log-sum-exps must undo that. Elsewhere 16 bits are quicker.
PRECISIONS = dict.fromkeys(RUNS, "exact") | {("masked_flux", "ring"): "int8", ("flux", "ulysses"): "int8"}
TRAINED = [("masked_flux", "ulysses"), ("masked_flux", "ring")]


def projection_gradients(case):
    """The gradient of the first block's query, key and value weights."""
    case.model.train()
    case.run().float().square().sum().backward()
    layer = case.model.transformer_blocks[0].attn
    return torch.stack([linear.weight.grad.float() for linear in (layer.to_q, layer.to_k, layer.to_v)])


def shardable_case(family, scheme, device):
    case = build(family.removeprefix("masked_"), device)
    if not scheme.endswith("anything"):
        for name in case.inputs.keys() & {"encoder_hidden_states", "encoder_hidden_states_mask", "txt_ids"}:
            case.inputs[name] = case.inputs[name].narrow(0 if name == "txt_ids" else 1, 0, 8)
    if family == "masked_flux":
        # Keys are in rank order, each rank's text before its image. One prompt hides all that the first rank holds.
        visible = torch.ones(2, 2, 12, dtype=torch.bool, device=device)
        visible[0, 0], visible[1, 1, 2:9] = False, False
        in_one_process = torch.cat([visible[..., :4].flatten(1), visible[..., 4:].flatten(1)], dim=1)
        mask = visible.flatten(1) if dist.is_initialized() else in_one_process
        case.inputs["joint_attention_kwargs"] = {"attention_mask": mask}
    return case


def run_rank(rank, folder):
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if gpus else "cpu:gloo",  # unless it reads "cpu", diffusers gathers on the accelerator
        store=dist.FileStore(str(folder / "store"), 2),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=180),
    )
    results = {}
    for family, scheme in RUNS:
        case = shardable_case(family, scheme, device)
        # Either order must work.
        if rank == 0:
            clearattn.apply(case.model, precision=PRECISIONS[family, scheme])
        # diffusers picks each rank's device by dividing by the number of accelerators.
        with contextlib.ExitStack() as stack:
            if not gpus:
                stack.enter_context(mock.patch("torch._C._get_accelerator", return_value=device))
                stack.enter_context(mock.patch("torch.accelerator.device_count", return_value=1))
            case.model.enable_parallelism(config=diffusers.ContextParallelConfig(**SCHEMES[scheme]))
        if rank == 1:
            clearattn.apply(case.model, precision=PRECISIONS[family, scheme])
        out = case.run().cpu()
        report = clearattn.report(reset=True)
        results[family, scheme] = (out, dict(report.routes), dict(report.fallbacks))
        if (family, scheme) in TRAINED:
            gradient = projection_gradients(case)
            dist.all_reduce(gradient)
            report = clearattn.report(reset=True)
            results[family, scheme, "trained"] = (gradient.cpu(), dict(report.routes), dict(report.fallbacks))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_two_ranks_match_one_process(results_by_rank, device):
    for family, scheme in RUNS:
        stock, calls = run_stock(shardable_case(family, scheme, device).run)
        if scheme.startswith("ring"):
            # Each self-attention layer takes two steps. Half of Wan's layers are cross-attention, which is not sharded.
            calls += calls // 2 if family == "wan" else calls
        for results in results_by_rank:
            out, routes, fallbacks = results[family, scheme]
            assert relative_error(out, stock.cpu()) < 0.01, (family, scheme)
            assert not fallbacks, (family, scheme)
            assert all(route.startswith(PRECISIONS[family, scheme]) for route in routes), (family, scheme)
            assert sum(routes.values()) == calls, (family, scheme)


@pytest.mark.parametrize(("family", "scheme"), TRAINED)
def test_two_ranks_train_like_one_process(family, scheme, results_by_rank, device):
    stock = projection_gradients(shardable_case(family, scheme, device)).cpu()
    for results in results_by_rank:
        gradients, routes, fallbacks = results[family, scheme, "trained"]
        for gradient, expected in zip(gradients, stock, strict=True):
            assert relative_error(gradient, expected) < GRADIENT_BOUNDS[PRECISIONS[family, scheme]]
        assert routes["backward (16-bit)"] == (4 if scheme == "ring" else 2) and not fallbacks
