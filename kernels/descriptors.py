"""The tensor descriptors through which the Hopper kernel copies Q, K and V tiles."""

from typing import Any

from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from .arguments import Config, Sizes, Strides
from .workspace import TORCH_TYPES, scratch_types

__all__ = ["Descriptor", "GluonASTSource", "descriptor_shapes", "descriptor_types"]


class Descriptor:
    """What Triton's launcher reads of a `TensorDescriptor`, without the checks that cost microseconds a call."""

    __slots__ = ("address", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, address: int, geometry: tuple[list[int], list[int]]) -> None:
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


def descriptor_types(config: Config) -> list[str]:
    tiles = [
        (config.dtype, 64, config.block_d),
        ("i8", config.piece or config.block_n, config.block_d),
        (scratch_types(config)["v_tiles"], *((config.piece, 64) if config.piece else v_tile_shape(config))),
    ]
    types = []
    for name, rows, columns in tiles:
        size = TORCH_TYPES[name].itemsize
        layout = NVMMASharedLayout(min(128, columns * size), 8 * size, rank=4)
        types.append(f"tensordesc<{name}[1,1,{rows},{columns}],{layout!r}>")
    return types


def descriptor_shapes(config: Config, sizes: Sizes) -> list[tuple[list[int], list[int]]]:
    """Shape and strides for Q, K and V. Reads past a shape give zeros."""
    kv_heads = sizes.heads // sizes.group

    def view(strides: Strides, heads: int, tokens: int, width: int) -> tuple[list[int], list[int]]:
        shape = [1 if config.packed else sizes.batch, heads, tokens, width]
        return shape, [stride or 8 for stride in strides[:3]] + [1]  # an axis of one element still needs a stride

    def tiles(rows: int, columns: int) -> tuple[list[int], list[int]]:
        return [1, kv_heads * sizes.key_slots, rows, columns], [rows * columns, rows * columns, columns, 1]

    return [
        view(sizes.q, sizes.heads, sizes.queries, config.head_size),
        tiles(config.block_n, config.block_d),
        view(sizes.v, kv_heads, sizes.keys, config.value_size) if config.v_in_place else tiles(*v_tile_shape(config)),
    ]
