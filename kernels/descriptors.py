"""The tensor descriptors through which the Hopper kernels copy their tiles."""

from collections.abc import Callable
from typing import Any

from triton.experimental.gluon.language import NVMMASharedLayout

from .arguments import Buffers, Config, Sizes, Strides
from .workspace import TORCH_TYPES, scratch_types

Geometry = tuple[list[int], list[int]]  # shape and strides


class Descriptor:
    """What Triton's launcher reads of a `TensorDescriptor`, without the checks that cost microseconds a call."""

    __slots__ = ("address", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, address: int, geometry: Geometry) -> None:
        self.address = address
        self.shape, self.strides = geometry

    @property
    def base(self) -> Any:
        return self

    def data_ptr(self) -> int:
        return self.address


def v_tile_shape(config: Config) -> tuple[int, int]:
    # 8-bit products need the summed axis last.
    return (config.block_n, config.block_v) if config.pv == "bf16" else (config.block_v, config.block_n)


def descriptor_type(name: str, config: Config) -> str:
    if name in ("q_desc", "d_out_desc"):
        element, rows, columns = config.dtype, 64, config.block_d
    elif config.pv == "exact":
        element, rows, columns = config.dtype, config.block_n, config.block_d
    elif name == "k_desc":
        element, rows, columns = "i8", config.piece or config.block_n, config.block_d
    else:
        element = scratch_types(config)["v_tiles"]
        rows, columns = (config.piece, 64) if config.piece else v_tile_shape(config)
    size = TORCH_TYPES[element].itemsize
    layout = NVMMASharedLayout(min(128, columns * size), 8 * size, rank=4)
    return f"tensordesc<{element}[1,1,{rows},{columns}],{layout!r}>"


def view(config: Config, sizes: Sizes, strides: Strides, heads: int, tokens: int, width: int) -> Geometry:
    """Reads past the shape give zeros. An axis of one element still needs a stride."""
    return [1 if config.packed else sizes.batch, heads, tokens, width], [stride or 8 for stride in strides[:3]] + [1]


def described_buffers(config: Config, sizes: Sizes) -> dict[str, tuple[str, Geometry]]:
    """The member of `Buffers` that each descriptor reads, and how."""
    kv_heads = sizes.heads // sizes.group

    def tiles(rows: int, columns: int) -> Geometry:
        return [1, kv_heads * sizes.key_slots, rows, columns], [rows * columns, rows * columns, columns, 1]

    k = "k", view(config, sizes, sizes.k, kv_heads, sizes.keys, config.head_size)
    v = "v", view(config, sizes, sizes.v, kv_heads, sizes.keys, config.value_size)
    return {
        "q_desc": ("q", view(config, sizes, sizes.q, sizes.heads, sizes.queries, config.head_size)),
        "k_desc": k if config.pv == "exact" else ("k_tiles", tiles(config.block_n, config.block_d)),
        "v_desc": v if config.v_in_place else ("v_tiles", tiles(*v_tile_shape(config))),
    }


def describer(name: str, config: Config, sizes: Sizes) -> Callable[[tuple[int, ...], Any], Descriptor]:
    """A function of a call's addresses and `Gradients` that makes one of its descriptors."""
    if name == "d_out_desc":  # whose strides are not known beforehand
        shape = sizes.heads, sizes.queries, config.value_size
        return lambda _, grads: Descriptor(grads.d_out, view(config, sizes, grads.d_out_strides, *shape))
    buffer, geometry = described_buffers(config, sizes)[name]
    place = Buffers._fields.index(buffer)
    return lambda buffers, _: Descriptor(buffers[place], geometry)
