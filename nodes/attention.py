"""The ClearAttention node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..ops.precision import PRECISIONS
from ..patches.comfyui import patch_model
from .inputs import blocks_input, check_block_list, share_input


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
                share_input("exact_first_share", 0.0, "start", "in 16 bits"),
                share_input("exact_last_share", 0.0, "end", "in 16 bits"),
                blocks_input("exact_blocks", "", "in 16 bits"),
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
        return check_block_list("exact_blocks", exact_blocks)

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
