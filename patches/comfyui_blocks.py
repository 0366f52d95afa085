"""Tell which block of a ComfyUI model is calling."""

from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.model_patcher import ModelPatcher

# Where ComfyUI's transformers keep their blocks; the first name that a model has counts.
BLOCK_LISTS = ("double_blocks", "joint_blocks", "visual_transformer_blocks", "transformer_blocks", "blocks", "layers")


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
