"""The ClearAttentionSparse node."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..ops.sparse import GAINFUL_TOKENS
from ..ops.validation import MAX_TOKENS
from ..patches.comfyui import make_sparse
from ..patches.sparsity import DENSE_BLOCKS, DENSE_FIRST_SHARE
from .inputs import blocks_input, check_block_list, share_input

DENSITY = 0.2


class ClearAttentionSparse(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ClearAttentionSparse",
            display_name="ClearAttention Sparse",
            category="ClearAttention",
            description="Speeds up video and large images by computing only the part of self-attention that matters "
            "most, and summarising the rest. It trades quality for speed. Text and reference tokens stay exact.",
            search_aliases=["sparse attention", "block sparse attention", "sol attention", "fast video attention"],
            # Saved workflows hold widget values by position and API prompts by name: only ever append, as optional.
            inputs=[
                io.Model.Input("model", tooltip="The diffusion model, after any LoRAs."),
                io.Float.Input(
                    "density",
                    default=DENSITY,
                    min=0.01,
                    max=1.0,
                    step=0.05,
                    round=0.001,
                    optional=True,
                    tooltip="The share of self-attention that is computed exactly. Lower is faster and further from "
                    "the dense result; 1 is dense.",
                ),
                share_input("dense_first_share", DENSE_FIRST_SHARE, "start", "dense"),
                blocks_input("dense_blocks", DENSE_BLOCKS, "dense"),
                io.Int.Input(
                    "min_tokens",
                    default=GAINFUL_TOKENS,
                    min=0,
                    max=MAX_TOKENS,
                    optional=True,
                    advanced=True,
                    tooltip="A latent with fewer tokens stays dense, since it would gain nothing.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with sparse attention, for the sampler.")],
        )

    @classmethod
    def validate_inputs(cls, dense_blocks: str | None = None) -> bool | str:
        return check_block_list("dense_blocks", dense_blocks)

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        density: float = DENSITY,
        dense_first_share: float = DENSE_FIRST_SHARE,
        dense_blocks: str = DENSE_BLOCKS,
        min_tokens: int = GAINFUL_TOKENS,
    ) -> io.NodeOutput:
        return io.NodeOutput(
            make_sparse(
                model,
                density=density,
                dense_first_share=dense_first_share,
                dense_blocks=dense_blocks,
                min_tokens=min_tokens,
            )
        )
