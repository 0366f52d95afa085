"""Choose the kernels and settings for a problem. It is a pure function of shapes, strides, options and the GPU."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels import settings
from ..kernels.arguments import Config, Sizes, Strides
from ..kernels.backward_settings import backward_settings, count_tile_shares, one_sweep_settings
from ..kernels.settings import Gpu
from ..kernels.workspace import ceil_div
from .choice import LONGEST_PROMPT, choose_kernel, is_padded
from .fallback import GRID_LIMIT
from .precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from .problem import Problem, output_geometry, span
from .report import Shape

TYPE_NAMES = {
    torch.bool: "u8",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
ARITHMETIC_NAMES = {
    "bf16": "int8 (INT8 QK, 16-bit PV",
    "int8": "int8 (INT8 QK, INT8 PV",
    "fp8": "fp8 (INT8 QK, FP8 PV",
}
# The guard's estimate is itself uncertain, so it acts at this share of the bound.
GUARD_MARGIN = 0.85
# The backward pass redoes a block of dQ when the forward pass's error may have cost it this share of the bound.
REDO_MARGIN = 0.7


class Route(NamedTuple):
    config: Config
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        return Shape(self.sizes.batch, self.sizes.heads, self.sizes.queries, self.sizes.keys, self.config.head_size)

    @property
    def name(self) -> str:
        if self.config.row_step:
            return "backward (16-bit; Hopper kernel)" if self.config.one_sweep else "backward (16-bit)"
        prefix = "sparse " if self.config.piece else ""
        if self.config.pv == "exact":
            return prefix + ("exact (16-bit; Hopper kernel)" if self.config.hopper else "exact (16-bit)")
        kernel = "Hopper" if self.config.hopper else "RTX" if self.config.rtx else "portable"
        return f"{prefix}{ARITHMETIC_NAMES[self.config.pv]}; {kernel} kernel)"


def strides_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Strides:
    return Strides(*(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))


def rows_are_aligned(x: torch.Tensor, multiple: int) -> bool:
    *outer, inner = strides_of(x.shape, x.stride())
    return inner == 1 and x.data_ptr() % 16 == 0 and not any(stride % multiple for stride in outer)


def is_broadcast(x: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def torch_is_safe(problem: Problem, base: Config) -> bool:
    """Whether torch's fused kernels keep our promises on this call, overflow apart: nothing is hidden from any row."""
    q, k, v, *_ = problem
    is_plain = base.aligned and not (base.can_have_empty_rows or base.with_lse) and problem.options.scale > 0
    is_regular = k.shape[1] == q.shape[1] and base.head_size == base.value_size and base.head_size % 8 == 0
    fits = max(q.shape[:2]) <= GRID_LIMIT and not any(is_broadcast(x) or span(x) >= 2**31 for x in (q, k, v))
    return is_plain and is_regular and fits and not q.is_cpu  # the interpreter is there to run our kernels


def batch_size(problem: Problem) -> int:
    return len(problem.q_lens) - 1 if problem.q_lens is not None and problem.options.packed else problem.q.shape[0]


def mean_lengths(problem: Problem) -> tuple[int, int]:
    """Of the queries and keys. Packed sequences are routed by these."""
    sequences = batch_size(problem) if problem.options.packed else 1
    return ceil_div(problem.q.shape[2], sequences), ceil_div(problem.k.shape[2], sequences)


def base_config(problem: Problem) -> Config:
    """What follows from the problem alone."""
    q, k, v, mask, q_lens, kv_lens, options = problem
    keys = k.shape[2]
    base = Config(
        dtype=TYPE_NAMES[q.dtype],
        head_size=q.shape[3],
        value_size=v.shape[3],
        block_d=settings.padded(q.shape[3], 16),
        block_v=settings.padded(v.shape[3], 16),
        block_rows=options.block_rows,
        block_keys=options.block_keys,
        banded=options.left is not None or options.right is not None,
        has_q_lens=q_lens is not None,
        has_kv_lens=kv_lens is not None,
        packed=options.packed,
        with_lse=options.with_lse,
        aligned=all(rows_are_aligned(x, 8) for x in (q, k, v)),
        negative_scale=options.scale < 0,
    )
    if options.selected:
        return replace(base, selected=q.shape[1] // k.shape[1], banded=True)
    if mask is None:
        return base
    has_blocks = options.block_rows > 1
    has_rows = mask.shape[2] > 1 and mask.stride(2) != 0
    return replace(
        base,
        mask=TYPE_NAMES[mask.dtype],
        mask_has_rows=has_rows or has_blocks,
        mask_strided=keys > options.block_keys and strides_of(mask.shape, mask.stride()).channel != 1,
        mask_aligned=has_rows and not has_blocks and keys % 16 == 0 and rows_are_aligned(mask, 16),
    )


def can_copy_tiles(problem: Problem, base: Config, gpu: Gpu) -> bool:
    """Whether the 16-bit Hopper kernels can serve the call."""
    is_plain = problem.options.scale > 0 and not any(map(is_broadcast, problem[:3]))
    return is_plain and not base.selected and settings.suits_hopper_kernel(base, gpu)


def suits_one_sweep(problem: Problem, base: Config, gpu: Gpu) -> bool:
    """Whether Hopper's backward kernel serves the call. It needs the log-sum-exp of a forward pass in 16 bits."""
    options, (queries, keys) = problem.options, mean_lengths(problem)
    is_wanted = options.trains and options.precision in ("auto", "fast")
    is_regular = not (base.packed or base.has_q_lens or base.with_lse or base.head_size % 8 or base.value_size % 8)
    tiles = problem.k.shape[0] * problem.k.shape[1] * ceil_div(keys, 128)
    is_large = queries >= 512 and keys > LONGEST_PROMPT * is_padded(base) and 2 * tiles >= gpu.processors and keys > 256
    return is_wanted and is_regular and is_large and can_copy_tiles(problem, base, gpu)


def choose_config(problem: Problem, gpu: Gpu, kernel: str = "") -> Config:
    """For the given one of `choose_kernel`'s answers, or else its own."""
    q, k, v, *_, options = problem
    queries, keys = mean_lengths(problem)
    base = base_config(problem)
    if base.selected:
        return settings.selected_settings(base, gpu)
    if suits_one_sweep(problem, base, gpu):
        return settings.hopper_settings(replace(base, with_lse=True), v_in_place=True)
    usable = ["torch"] * torch_is_safe(problem, base) + ["hopper"] * can_copy_tiles(problem, base, gpu)
    heads = batch_size(problem) * q.shape[1]
    kernel = kernel or choose_kernel(options.precision, base, gpu, heads, queries, keys, usable)
    if kernel == "torch":
        return settings.repair_settings(base, gpu)
    if kernel == "few keys":
        return settings.few_keys_settings(base, gpu, keys)
    if kernel == "exact":
        return settings.exact_settings(base, gpu, queries, k.shape[2])
    if kernel == "hopper":
        return settings.hopper_settings(base, v_in_place=True)
    return settings.quantised_settings(base, gpu, kernel, not is_broadcast(q), v_is_plain=not is_broadcast(v))


def measure_sizes(problem: Problem, config: Config, gpu: Gpu) -> Sizes:
    q, k, v, mask, q_lens, kv_lens, options = problem
    _, heads, queries, _ = q.shape
    batch, keys = batch_size(problem), k.shape[2]
    mask_strides = Strides(0, 0, 0, 0) if mask is None else strides_of(mask.shape, mask.stride())
    key_slots = keys // config.block_n + batch if options.packed else batch * ceil_div(keys, config.block_n)
    can_narrow = config.hopper and not (config.packed or config.plan_per_row or config.piece)
    narrow_heads, narrow_rows = (
        settings.narrow_last_heads(config, gpu, batch * heads, queries) if can_narrow else (0, 128)
    )
    return Sizes(
        q=strides_of(q.shape, q.stride()),
        k=strides_of(k.shape, k.stride()),
        v=strides_of(v.shape, v.stride()),
        out=strides_of(*output_geometry(problem))._replace(channel=1),
        mask=mask_strides,
        scale=options.scale,
        error_limit=GUARD_MARGIN * ERROR_BOUNDS[options.precision],
        batch=batch,
        heads=heads,
        group=heads // k.shape[1],
        queries=queries,
        keys=keys,
        mask_keys=keys,
        left=queries if options.left is None else min(options.left, queries),
        right=keys if options.right is None else min(options.right, keys),
        plan_batch=batch if mask_strides.batch or q_lens is not None or kv_lens is not None else 1,
        plan_heads=heads if mask_strides.head else 1,
        key_slots=key_slots,
        tile_stride=settings.count_shares(
            gpu, batch * k.shape[1] * (2 - config.v_in_place), ceil_div(key_slots, batch)
        ),
        shares=settings.count_head_shares(config, gpu, batch * heads, queries, key_slots * config.block_n // batch),
        narrow_heads=batch * heads if config.hopper and config.grain > 1 else narrow_heads,
        narrow_rows=narrow_rows,
        bias_batch=batch,
        bias_heads=heads,
        summaries=0,
    )


def choose_route(problem: Problem, gpu: Gpu, kernel: str = "") -> Route:
    config = choose_config(problem, gpu, kernel)
    return Route(config, measure_sizes(problem, config, gpu))


def choose_backward_route(problem: Problem, gpu: Gpu, with_bias: bool, one_sweep: bool = False) -> Route:
    """`one_sweep` asks for Hopper's kernel whatever the size."""
    _, k, _, mask, *_, options = problem
    queries, keys = mean_lengths(problem)
    base, error_limit = base_config(problem), REDO_MARGIN * GRADIENT_BOUNDS[options.precision]
    if one_sweep or suits_one_sweep(problem, base, gpu):
        config = one_sweep_settings(base, gpu)
        return Route(config, measure_sizes(problem, config, gpu)._replace(shares=1, error_limit=error_limit))
    config = backward_settings(base, gpu, queries, keys)
    config = replace(config, score_parts=2 if options.precision == "exact" and config.dtype == "bf16" else 1)
    sizes = measure_sizes(problem, config, gpu)
    if mask is not None and with_bias:
        config = replace(config, bias_gradient="rows" if mask.shape[2] > 1 else "keys")
        if mask.shape[2] > 1:
            sizes = sizes._replace(bias_batch=mask.shape[0], bias_heads=mask.shape[1])
    busy_tiles = ceil_div(keys, config.block_n)
    if mask is not None and config.selected:
        busy_tiles = max(1, mask.shape[3] - 1) * config.block_keys // config.block_n
    elif is_padded(base) and keys <= min(LONGEST_PROMPT, queries // 4):
        busy_tiles = min(busy_tiles, ceil_div(settings.HELD_KEYS, config.block_n))
    shares = count_tile_shares(config, gpu, sizes, sizes.batch * k.shape[1] * busy_tiles, queries)
    return Route(replace(config, shared_tiles=shares > 1), sizes._replace(shares=shares, error_limit=error_limit))
