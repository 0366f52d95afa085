"""The ClearAttentionCheck node."""

import math

from comfy.model_management import get_torch_device
from comfy_api.latest import io

from ..ops.check import run_check


class ClearAttentionCheck(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ClearAttentionCheck",
            display_name="ClearAttention Check",
            category="ClearAttention",
            description="Tests the kernels on this GPU and says what will be used, or how to fix the set-up. "
            "Needs no model.",
            outputs=[
                io.String.Output(display_name="report", tooltip="The result as text."),
                io.Boolean.Output(display_name="ok", tooltip="Whether the kernels work here."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls) -> float:
        # NaN equals nothing, so ComfyUI runs the check each time instead of showing a cached result.
        return math.nan

    @classmethod
    def execute(cls) -> io.NodeOutput:
        result = run_check(get_torch_device())
        return io.NodeOutput(str(result), result.ok, ui={"text": [str(result)]})
