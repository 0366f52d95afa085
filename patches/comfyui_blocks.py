"""Block numbers: reading the list a user types, and telling which block of a ComfyUI model is calling."""

import re
import unicodedata
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.model_patcher import ModelPatcher

# Where ComfyUI's transformers keep their blocks; the first name that a model has counts.
BLOCK_LISTS = ("double_blocks", "joint_blocks", "visual_transformer_blocks", "transformer_blocks", "blocks", "layers")
MAX_TEXT_LENGTH = 2000
DASHES = str.maketrans(dict.fromkeys("\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}", "-"))
EXAMPLE = "write block numbers and ranges, such as 0-2, 5, -1"


def parse_block_ranges(text: str) -> list[tuple[int, int]]:
    """The inclusive ranges in a text such as `0-2, 5, -1`."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"exact_blocks is longer than {MAX_TEXT_LENGTH} characters")
    text = unicodedata.normalize("NFKC", text).translate(DASHES).strip().strip("[]()")
    ranges = []
    for part in re.split(r"[,;\r\n\N{IDEOGRAPHIC COMMA}]", text):
        if unclear := re.search(r"(\d+)\s+-(\d+)", part):
            first, last = unclear.groups()
            raise ValueError(
                f"exact_blocks: {unclear[0]!r} is ambiguous; write {first}-{last} for a range "
                f"or {first}, -{last} for two blocks"
            )
        for item in re.sub(r"\s*(-|\.\.)\s*", r"\1", part).split():
            match = re.fullmatch(r"(-?\d+)(?:(?:-|\.\.)(-?\d+))?", item)
            if match is None:
                raise ValueError(f"exact_blocks: cannot read {item!r}; {EXAMPLE}")
            ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def resolve_blocks(text: str, count: int) -> frozenset[int]:
    """The blocks that `text` names in a model of `count` blocks. Negative numbers count from the end."""
    blocks: set[int] = set()
    for first, last in parse_block_ranges(text):
        if count == 0:
            raise ValueError("exact_blocks: this model does not number its blocks; leave the field empty")
        for number in (first, last):
            if not -count <= number < count:
                raise ValueError(f"exact_blocks: there is no block {number}; this model has blocks 0 to {count - 1}")
        if first % count > last % count:
            raise ValueError(f"exact_blocks: the range from {first} to {last} runs backwards")
        blocks.update(range(first % count, last % count + 1))
    return frozenset(blocks)


class BlockNumbering:
    """Numbers a model's blocks from 0 in the order they run, whatever its own scheme."""

    def __init__(self, network: torch.nn.Module) -> None:
        unet_transformers = sum(isinstance(module, SpatialTransformer) for module in network.modules())
        list_name = next((name for name in BLOCK_LISTS if hasattr(network, name)), "")
        leading = len(getattr(network, list_name, ()))
        two_lists = list_name == "double_blocks"
        # A UNet's block_index restarts in each transformer, and Flux's at its first single block.
        self.index_key = "transformer_index" if unet_transformers else "block_index"
        self.first_single = leading if two_lists else 0
        self.count = unet_transformers or leading + (len(getattr(network, "single_blocks", ())) if two_lists else 0)
        self.may_be_silent = not unet_transformers and not two_lists

    def current(self, transformer_options: dict[str, Any]) -> int | None:
        """The calling block's number; None outside the numbered blocks, as in a text refiner."""
        index = transformer_options.get(self.index_key)
        if index is not None and self.first_single and transformer_options.get("block_type") == "single":
            return index + self.first_single
        return index

    def make_blocks_announce_themselves(self, model: ModelPatcher) -> None:
        """SD3 and LTX set no block index, but let a patch wrap each block."""
        if not self.may_be_silent:
            return
        replaced = model.model_options["transformer_options"].get("patches_replace", {}).get("dit", {})
        for index in range(self.count):
            # Another node's patch stays as it is: ComfyUI calls its other methods to move and load it.
            if ("double_block", index) not in replaced:
                model.set_model_patch_replace(partial(_run_block, index), "dit", "double_block", index)


def _run_block(index: int, inputs: dict[str, Any], extra: dict[str, Any]) -> Any:
    options = inputs.get("transformer_options", {})
    if "block_index" in options:
        return extra["original_block"](inputs)
    return extra["original_block"](inputs | {"transformer_options": options | {"block_index": index}})
