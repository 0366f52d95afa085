"""Run a call's launches, worked out once per shape."""

from itertools import pairwise
from typing import Any

import torch

from .arguments import Buffers, Config, Sizes
from .launch import bind, load_kernels
from .numerics import INTERPRETED
from .sequence import list_launches
from .settings import Gpu
from .workspace import TORCH_TYPES, lay_out, scratch_types

Tensors = tuple[torch.Tensor | None, ...]
GIVEN_BUFFERS = Buffers._fields.index("key_used")


def address_of(member: Any) -> Any:
    return 0 if member is None else member.data_ptr() if isinstance(member, torch.Tensor) else member


class Pipeline:
    """Calling it runs the launches on the current stream. It keeps no tensor, and never waits for the GPU."""

    def __init__(self, config: Config, sizes: Sizes, gpu: Gpu, device: torch.device) -> None:
        self.config, self.sizes, self.device = config, sizes, device
        *self.offsets, self.scratch_size = lay_out(config, sizes)
        shares_flags = config.mask and (config.plan_per_row or sizes.plan_heads > 1)
        # The flags of used keys and the ranges, which lie first, are only ever raised.
        self.zeroed_bytes = self.offsets[2] if shares_flags or self.offsets[2] > self.offsets[1] else 0
        launches = list_launches(config, sizes, gpu)
        load_kernels({(kernel, settings) for kernel, settings, _ in launches}, device)
        self.launches = [
            (bind(*launch, device), launch[0].arg_names[2], self.describers(launch[0])) for launch in launches
        ]

    def describers(self, kernel: Any) -> list[Any]:
        if "q_desc" not in kernel.arg_names:
            return []
        from .descriptors import describer

        return [describer(name, self.config, self.sizes) for name in kernel.arg_names if name.endswith("_desc")]

    def __call__(self, tensors: Tensors, layer: int, extra: Any = None) -> None:
        """`tensors` are the leading members of `Buffers`; `extra` is the `Gradients` or the `Plan`."""
        scratch = torch.empty(self.scratch_size, dtype=torch.uint8, device=self.device) if self.scratch_size else None
        if scratch is not None and self.zeroed_bytes:
            scratch[: self.zeroed_bytes].zero_()
        if INTERPRETED.value:
            return self.interpret(tensors, scratch, layer, extra)
        index = self.device.index
        previous = torch.cuda._exchange_device(index)
        try:
            stream = torch._C._cuda_getCurrentRawStream(index)
            base = 0 if scratch is None else scratch.data_ptr()
            given = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            buffers = (*given, *[0] * (GIVEN_BUFFERS - len(given)), *[base + offset for offset in self.offsets])
            extra = extra and extra._make(map(address_of, extra))
            for launch, third, describers in self.launches:
                descriptors = [describe(buffers, extra) for describe in describers]
                plain = () if third == "q_desc" else (layer if third == "layer" else extra,)
                launch(stream, buffers, self.sizes, *plain, *descriptors)
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def interpret(self, tensors: Tensors, scratch: torch.Tensor | None, layer: int, extra: Any) -> None:
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        spans = zip(pairwise([*self.offsets, self.scratch_size]), scratch_types(self.config).values(), strict=True)
        parts = [scratch[start:end].view(TORCH_TYPES[name]) if end > start else None for (start, end), name in spans]  # type: ignore[index]
        given = [
            nothing if tensor is None else tensor
            for tensor in (*tensors, *[None] * (GIVEN_BUFFERS - len(tensors)), *parts)
        ]
        buffers = Buffers(*[tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor for tensor in given])
        extra = extra and extra._make(nothing if member is None else member for member in extra)
        for launch, third, _ in self.launches:
            launch(None, buffers, self.sizes, layer if third == "layer" else extra)
