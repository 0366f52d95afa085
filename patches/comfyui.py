"""Puts ClearAttention on a clone of a ComfyUI model, and follows its sampling runs and steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..ops.dispatch import needs_gradient
from ..ops.precision import parse_precision
from .comfyui_blocks import BlockNumbering, resolve_blocks
from .comfyui_override import AttentionOverride, Plan, following
from .comfyui_runs import recording

KEY = "clearattn"
OBSERVER = "clearattn_observer"
SLOT = "optimized_attention_override"


def patch_model(
    model: ModelPatcher,
    *,
    precision: str,
    exact_first_share: float,
    exact_last_share: float,
    exact_blocks: str,
    measure: bool,
) -> ModelPatcher:
    """A clone of `model` whose attention runs on our kernels. Patching a patched model replaces its settings."""
    for name, share in (("exact_first_share", exact_first_share), ("exact_last_share", exact_last_share)):
        if not 0 <= share <= 1:
            raise ValueError(f"{name} is a share of the steps, from 0 to 1; got {share}")
    blocks = BlockNumbering(model.get_model_object("diffusion_model"))
    plan = Plan(parse_precision(precision), resolve_blocks(exact_blocks, blocks.count))

    patched = model.clone()
    if plan.exact_blocks or measure:
        blocks.make_blocks_announce_themselves(patched)
    options = patched.model_options["transformer_options"]
    previous = options.get(SLOT)
    if isinstance(previous, AttentionOverride):
        previous = previous.previous
    options[SLOT] = AttentionOverride(plan, blocks, previous)

    sampling = _Sampling(plan, exact_first_share, exact_last_share, measure)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sampling.run), (WrappersMP.APPLY_MODEL, sampling.step)):
        patched.remove_wrappers_with_key(kind, KEY)
        patched.add_wrapper_with_key(kind, KEY, wrapper)
    return patched


def is_exact_step(sigma: float, schedule: list[float], first_share: float, last_share: float) -> bool:
    """Whether the step at noise level `sigma` is among the first or last share of `schedule`, rounded up."""
    steps = len(schedule) - 1
    step = sum(sigma <= later * (1 + 1e-5) for later in schedule[1:-1])
    first, last = (math.ceil(round(share * steps, 6)) for share in (first_share, last_share))
    return step < first or step >= steps - last


class _Sampling:
    """The wrappers around a sampler's whole run, and around each call of the model on whichever thread makes it."""

    def __init__(self, plan: Plan, first_share: float, last_share: float, measure: bool) -> None:
        self.shares = (first_share, last_share)
        self.measure = measure
        self.plan = plan

    def run(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with recording(self.measure) as observer:
            # The guider has made a copy of the options for this run alone.
            executor.class_obj.model_options["transformer_options"][OBSERVER] = observer
            return executor(*args, **kwargs)

    def step(
        self,
        executor: Callable[..., Any],
        x: torch.Tensor,
        t: torch.Tensor,
        c_concat: torch.Tensor | None = None,
        c_crossattn: torch.Tensor | None = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conditions: Any,
    ) -> Any:
        options = transformer_options or {}
        plan = self.plan
        # Training has no steps, and its checkpoints recompute after this call has returned.
        if "sample_sigmas" in options and not needs_gradient(x):
            plan = plan._replace(observer=options.get(OBSERVER))
            # Reading sigma waits for the GPU, so it is done only when it matters.
            if any(self.shares) and is_exact_step(t.max().item(), options["sample_sigmas"].tolist(), *self.shares):
                plan = plan._replace(precision="exact")
        with following(plan):
            return executor(x, t, c_concat, c_crossattn, control, options, **conditions)
