"""The launches that make up one attention call, worked out once per shape."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from . import settings
from .arguments import Buffers, Config, Sizes
from .constants import JUDGE_PARTS, STRIP_ROWS
from .exact import exact_attention
from .few_keys import few_keys_attention
from .guard import gather_evidence, probe_heads, rescue_heads
from .launch import bind, load_kernels
from .numerics import INTERPRETED
from .portable import portable_attention
from .prepare import prepare_tiles
from .repair import repair_rows
from .settings import Gpu
from .tile_lists import list_tiles, survey_mask
from .workspace import TORCH_TYPES, ceil_div, lay_out, scratch_types

Launch = tuple[Any, Config, int]  # a kernel, its settings and its number of programs


def mask_launches(config: Config, sizes: Sizes) -> list[Launch]:
    if not config.mask:
        return []
    # Stripped of what these kernels do not read, so that they compile once for all head sizes and precisions.
    config = replace(
        Config("bf16", 0, 0, 0, 0, stages=1),
        **{name: getattr(config, name) for name in Config.MASK_FIELDS},
    )
    planes = sizes.plan_batch * sizes.plan_heads
    if not config.plan_per_row:
        return [(survey_mask, config, planes)]
    return [
        (survey_mask, config, planes * ceil_div(sizes.queries, STRIP_ROWS)),
        (list_tiles, config, planes * ceil_div(sizes.queries, config.plan_rows)),
    ]


def list_launches(config: Config, sizes: Sizes, gpu: Gpu) -> list[Launch]:
    heads = sizes.batch * sizes.heads
    if config.packed:
        blocks = sizes.heads * (sizes.queries // config.block_m + sizes.batch)
    else:
        blocks = heads * ceil_div(sizes.queries, config.block_m)
    if config.after_torch:
        return [(repair_rows, config, heads * sizes.shares)]
    if config.held_keys:
        return [*mask_launches(config, sizes), (few_keys_attention, config, heads * sizes.shares)]
    if config.pv == "exact":
        return [*mask_launches(config, sizes), (exact_attention, config, blocks)]
    main = (portable_attention, config, blocks)
    if config.hopper:
        from .hopper import hopper_attention

        main = (hopper_attention, config, gpu.processors)
    return [
        *mask_launches(config, sizes),
        (
            prepare_tiles,
            settings.prepare_settings(config, gpu),
            heads // sizes.group * sizes.tile_stride * (2 - config.v_in_place),
        ),
        main,
        (probe_heads, settings.probe_settings(config, gpu), heads * sizes.shares),
        (gather_evidence, settings.evidence_settings(config), heads * JUDGE_PARTS),
        (rescue_heads, settings.rescue_settings(config, gpu), 2 * gpu.processors),
    ]


class Pipeline:
    """Calling it runs the launches on the current stream. It keeps no tensor, and never waits for the GPU."""

    def __init__(self, config: Config, sizes: Sizes, gpu: Gpu, device: torch.device) -> None:
        self.config, self.sizes, self.device = config, sizes, device
        *self.offsets, self.scratch_size = lay_out(config, sizes)
        shares_flags = config.mask and (config.plan_per_row or sizes.plan_heads > 1)
        self.zeroed_bytes = self.offsets[1] if shares_flags else 0
        launches = list_launches(config, sizes, gpu)
        load_kernels([(kernel, settings) for kernel, settings, _ in launches], device)
        self.launches = [(bind(*launch, device), "layer" in launch[0].arg_names) for launch in launches]
        if config.hopper:
            from .descriptors import Descriptor, descriptor_shapes

            self.describe, self.geometries = Descriptor, descriptor_shapes(config, sizes)
            self.described = [
                0,
                Buffers._fields.index("k_tiles"),
                Buffers._fields.index("v" if config.v_in_place else "v_tiles"),
            ]

    def __call__(self, tensors: tuple[torch.Tensor | None, ...], layer: int) -> None:
        """`tensors` are the leading members of `Buffers`, up to the scratch memory."""
        scratch = torch.empty(self.scratch_size, dtype=torch.uint8, device=self.device) if self.scratch_size else None
        if scratch is not None and self.zeroed_bytes:
            scratch[: self.zeroed_bytes].zero_()
        if INTERPRETED.value:
            return self.interpret(tensors, scratch, layer)
        index = self.device.index
        previous = torch.cuda._exchange_device(index)
        try:
            stream = torch._C._cuda_getCurrentRawStream(index)
            base = 0 if scratch is None else scratch.data_ptr()
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            buffers = (*addresses, *[base + offset for offset in self.offsets])
            for launch, takes_layer in self.launches:
                if takes_layer:
                    launch(stream, buffers, self.sizes, layer)
                else:
                    descriptors = map(self.describe, [buffers[place] for place in self.described], self.geometries)
                    launch(stream, buffers, self.sizes, *descriptors)
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def interpret(self, tensors: tuple[torch.Tensor | None, ...], scratch: torch.Tensor | None, layer: int) -> None:
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        spans = zip(pairwise([*self.offsets, self.scratch_size]), scratch_types(self.config).values(), strict=True)
        parts = [scratch[start:end].view(TORCH_TYPES[name]) if end > start else None for (start, end), name in spans]  # type: ignore[index]
        given = [nothing if tensor is None else tensor for tensor in (*tensors, *parts)]
        buffers = Buffers(*[tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor for tensor in given])
        for launch, _ in self.launches:
            launch(None, buffers, self.sizes, layer)
