"""Decide, at each call of a diffusers model, whether its attention is sparse."""

import inspect
import re
import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..ops.report import note_dense
from .block_lists import resolve_blocks
from .diffusers_tokens import Arguments, locate_generated
from .sdpa import running
from .sparsity import SparsePlan, Sparsity, unknown_model
from .steps import Step, step_at

# In the order they run.
_BLOCK_LISTS = ("transformer_blocks", "single_transformer_blocks", "blocks", "layers")
# Within a block. Its other layers attend to text, audio or GLIGEN's boxes.
_SELF_ATTENTION = re.compile(r"|attn|attention|(.*\.)?attn1")


def _blocks(model: Any) -> list[nn.Module]:
    if hasattr(model, "down_blocks"):
        stages = (*model.down_blocks, model.mid_block, *model.up_blocks)
        return [block for stage in stages for block in getattr(stage, "attentions", ()) if block is not None]
    return [block for name in _BLOCK_LISTS for block in getattr(model, name, ())]


def sparse_layers(model: nn.Module, sparsity: Sparsity) -> set[nn.Module]:
    """The modules that may be sparse: those in the numbered blocks, except cross-attention and the dense blocks."""
    blocks = _blocks(model)
    dense = resolve_blocks("dense_blocks", sparsity.dense_blocks, len(blocks))
    return {
        module
        for number, block in enumerate(blocks)
        if number not in dense
        for name, module in block.named_modules()
        if _SELF_ATTENTION.fullmatch(name) and not getattr(module, "is_cross_attention", False)
    }


def _calling_scheduler() -> Any:
    """That of the pipeline that is running the model.

    A model is told nothing of its schedule. Nor can it keep one: pipelines share models, and swap schedulers.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            # The steps of a modular pipeline are given it as `components`.
            for caller in map(frame.f_locals.get, ("self", "components")):
                scheduler = getattr(caller, "__dict__", {}).get("scheduler")
                if getattr(scheduler, "timesteps", None) is not None:
                    return scheduler
        frame = frame.f_back
    return None


def _current_step(scheduler: Any, call: Arguments) -> Step:
    if hasattr(scheduler, "step_index"):
        first = getattr(scheduler, "begin_index", None) or 0
        return Step((scheduler.step_index or first) - first, len(scheduler.timesteps) - first)
    # DDIM and its kin count nothing, but hand their timesteps to the model as they are.
    return step_at(torch.as_tensor(call["timestep"]).max().item(), scheduler.timesteps.tolist())


class _Hooks:
    """They run outside compiled code, which then sees only whether the plan has changed."""

    def __init__(self, model: nn.Module, sparsity: Sparsity, scheduler: Any) -> None:
        self.sparsity = sparsity
        self.scheduler = scheduler
        self.names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.handles = [
            model.register_forward_pre_hook(self.begin, with_kwargs=True),
            model.register_forward_hook(self.end, always_call=True),
        ]

    @torch.compiler.disable
    def begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> None:
        running.sparse = self._plan(model, dict(zip(self.names, args, strict=False)) | kwargs)

    @torch.compiler.disable
    def end(self, *_: object) -> None:
        running.sparse = None

    def _plan(self, model: nn.Module, call: Arguments) -> SparsePlan | None:
        # Even a layer that needs no gradient may be recomputed by a checkpoint, when this call is over.
        if torch.is_grad_enabled():
            note_dense("gradients are enabled; sample under torch.no_grad()")
            return None
        if self.sparsity.dense_first_share:
            scheduler = _calling_scheduler() if self.scheduler is None else self.scheduler
            if scheduler is None:
                note_dense("no pipeline is running the model; pass scheduler=, or dense_first_share=0")
                return None
            if _current_step(scheduler, call).is_in_first(self.sparsity.dense_first_share):
                return None
        if (generated := locate_generated(model, call)) is None:
            note_dense(unknown_model(f"{type(model).__name__}, called like this,"))
            return None
        return SparsePlan(self.sparsity.density, self.sparsity.min_tokens, generated)


def follow(model: nn.Module, sparsity: Sparsity, scheduler: Any) -> None:
    unfollow(model)
    vars(model)["_clearattn_hooks"] = _Hooks(model, sparsity, scheduler)


def unfollow(model: nn.Module) -> None:
    if hooks := vars(model).pop("_clearattn_hooks", None):
        for handle in hooks.handles:
            handle.remove()
