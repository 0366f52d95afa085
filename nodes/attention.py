"""The ClearAttention node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..ops.precision import PRECISIONS
from ..patches.comfyui import patch_model
from ..patches.comfyui_blocks import parse_block_ranges


def _share_input(name: str, end: str) -> io.Input:
    return io.Float.Input(
        name,
        default=0.0,
        min=0.0,
        max=1.0,
        step=0.05,
        round=0.001,
        optional=True,
        advanced=True,
        tooltip=f"The share of each sampler's steps, counted from the {end} and rounded up, that stays in 16 bits. "
        "0.25 is two of eight steps.",
    )


class ClearAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ClearAttention",
            display_name="ClearAttention",
            category="ClearAttention",
            description="Runs this model's attention on 8-bit kernels. Put it before the sampler, "
            "after any other node that changes attention. Other models are not affected.",
            search_aliases=["sage attention", "int8 attention", "fp8 attention", "fast attention"],
            # Saved workflows hold widget values by position and API prompts by name: only ever append, as optional.
            inputs=[
                io.Model.Input("model", tooltip="The diffusion model, after any LoRAs."),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="auto: 8 bits where that is faster, 16 bits elsewhere. fast: as auto, with this GPU's "
                    "fastest arithmetic and up to twice the error. int8, fp8: that arithmetic at every size. "
                    "exact: 16 bits throughout.",
                ),
                _share_input("exact_first_share", "start"),
                _share_input("exact_last_share", "end"),
                io.String.Input(
                    "exact_blocks",
                    default="",
                    placeholder="0-2, 5, -1",
                    optional=True,
                    advanced=True,
                    tooltip="Blocks that stay in 16 bits, such as 0-2, 5, -1. They are numbered from 0 in the order "
                    "they run; -1 is the last.",
                ),
                io.Boolean.Input(
                    "measure",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Compare every layer's error and time with stock attention, for ClearAttention Report "
                    "to draw, and save the worst call in the output folder. Slows sampling; the result is the same.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with ClearAttention, for the sampler.")],
        )

    @classmethod
    def validate_inputs(cls, exact_blocks: str | None = None) -> bool | str:
        """Refuses a mistyped list when the workflow is queued, before any model loads."""
        try:
            parse_block_ranges(exact_blocks or "")
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        precision: str = "auto",
        exact_first_share: float = 0.0,
        exact_last_share: float = 0.0,
        exact_blocks: str = "",
        measure: bool = False,
    ) -> io.NodeOutput:
        return io.NodeOutput(
            patch_model(
                model,
                precision=precision,
                exact_first_share=exact_first_share,
                exact_last_share=exact_last_share,
                exact_blocks=exact_blocks,
                measure=measure,
            )
        )
