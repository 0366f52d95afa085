"""Puts ClearAttention on a clone of a ComfyUI model, and follows its sampling runs and steps."""

from typing import Any, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ..ops.dispatch import needs_gradient
from ..ops.precision import parse_precision
from ..ops.report import note_dense
from .block_lists import parse_block_ranges, resolve_blocks
from .comfyui_blocks import BlockNumbering
from .comfyui_override import AttentionOverride, Plan, following
from .comfyui_runs import recording
from .comfyui_tokens import is_known, locate_generated
from .sparsity import SparsePlan, Sparsity, parse_sparsity, unknown_model
from .steps import parse_share, step_at

KEY = "clearattn"
OBSERVER = "clearattn_observer"
SLOT = "optimized_attention_override"


class Settings(NamedTuple):
    """What our nodes have set on a model. Each replaces its own part, so their order does not matter."""

    precision: str = "auto"
    exact_first_share: float = 0.0
    exact_last_share: float = 0.0
    exact_blocks: str = ""
    measure: bool = False
    sparsity: Sparsity | None = None


def patch_model(
    model: ModelPatcher,
    *,
    precision: str,
    exact_first_share: float,
    exact_last_share: float,
    exact_blocks: str,
    measure: bool,
) -> ModelPatcher:
    """A clone of `model` whose attention runs on our kernels."""
    return _patch(
        model,
        precision=parse_precision(precision),
        exact_first_share=parse_share("exact_first_share", exact_first_share),
        exact_last_share=parse_share("exact_last_share", exact_last_share),
        exact_blocks=exact_blocks,
        measure=measure,
    )


def make_sparse(
    model: ModelPatcher, *, density: float, dense_first_share: float, dense_blocks: str, min_tokens: int
) -> ModelPatcher:
    """A clone of `model` whose attention runs on our kernels, and is sparse where that is safe."""
    sparsity = parse_sparsity(density, dense_first_share, dense_blocks, min_tokens)
    return _patch(model, sparsity=sparsity if sparsity.density < 1 else None)


def _patch(model: ModelPatcher, **changes: Any) -> ModelPatcher:
    settings = model.model_options.get(KEY, Settings())._replace(**changes)
    network = model.get_model_object("diffusion_model")
    blocks = BlockNumbering(network)
    exact_ranges = parse_block_ranges("exact_blocks", settings.exact_blocks)
    plan = Plan(settings.precision, resolve_blocks("exact_blocks", exact_ranges, blocks.count))
    if_all_dense = ""
    if settings.sparsity and is_known(network):
        plan = plan._replace(dense_blocks=resolve_blocks("dense_blocks", settings.sparsity.dense_blocks, blocks.count))
        if_all_dense = (
            "No call was sparse: each was in a dense step or block, had a mask that differs between queries, "
            f"or had fewer than min_tokens ({settings.sparsity.min_tokens}) generated tokens."
        )
    elif settings.sparsity:
        note_dense(reason := unknown_model(type(network).__name__))
        if_all_dense = f"No call was sparse: {reason}."

    patched = model.clone()
    patched.model_options[KEY] = settings
    if plan.exact_blocks or settings.measure or settings.sparsity:
        blocks.make_blocks_announce_themselves(patched)
    options = patched.model_options["transformer_options"]
    previous = options.get(SLOT)
    if isinstance(previous, AttentionOverride):
        previous = previous.previous
    options[SLOT] = AttentionOverride(plan, blocks, previous)

    sampling = _Sampling(plan, settings, if_all_dense)
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, sampling.run), (WrappersMP.APPLY_MODEL, sampling.step)):
        patched.remove_wrappers_with_key(kind, KEY)
        patched.add_wrapper_with_key(kind, KEY, wrapper)
    return patched


class _Sampling:
    """The wrappers around a sampler's whole run, and around each call of the model on whichever thread makes it."""

    def __init__(self, plan: Plan, settings: Settings, if_all_dense: str) -> None:
        self.plan = plan
        self.settings = settings
        self.if_all_dense = if_all_dense

    def run(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        with recording(self.settings.measure, self.if_all_dense) as observer:
            # The guider has made a copy of the options for this run alone.
            executor.class_obj.model_options["transformer_options"][OBSERVER] = observer
            return executor(*args, **kwargs)

    def step(
        self,
        executor: Any,
        x: torch.Tensor,
        t: torch.Tensor,
        c_concat: torch.Tensor | None = None,
        c_crossattn: torch.Tensor | None = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conditions: Any,
    ) -> Any:
        options, plan, settings = transformer_options or {}, self.plan, self.settings
        # Training has no steps, and its checkpoints recompute after this call has returned.
        if "sample_sigmas" in options and not needs_gradient(x):
            plan = plan._replace(observer=options.get(OBSERVER))
            # Reading sigma waits for the GPU, so it is done only when it matters.
            if settings.exact_first_share or settings.exact_last_share or settings.sparsity:
                step = step_at(t.max().item(), options["sample_sigmas"].tolist()[:-1])
                if step.is_in_first(settings.exact_first_share) or step.is_in_last(settings.exact_last_share):
                    plan = plan._replace(precision="exact")
                elif settings.sparsity and not step.is_in_first(settings.sparsity.dense_first_share):
                    network = executor.class_obj.diffusion_model
                    plan = plan._replace(sparse=_sparse_plan(settings.sparsity, network, x, c_crossattn, conditions))
        with following(plan):
            return executor(x, t, c_concat, c_crossattn, control, options, **conditions)


def _sparse_plan(
    sparsity: Sparsity, network: torch.nn.Module, x: torch.Tensor, text: torch.Tensor | None, conditions: dict[str, Any]
) -> SparsePlan | None:
    text_tokens = 0 if text is None else text.shape[1]
    # TorchCompileModel's wrapper may have run before ours.
    generated = locate_generated(getattr(network, "_orig_mod", network), x, text_tokens, conditions)
    # The hook does not say which calls are cross-attention, so those with as many keys as the text are taken to be.
    return None if generated is None else SparsePlan(sparsity.density, sparsity.min_tokens, generated, text_tokens)
