"""The ClearAttentionReport node."""

from comfy_api.latest import io, ui

from ..patches.comfyui_chart import draw_layers
from ..patches.comfyui_runs import describe_runs, runs_before


class ClearAttentionReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ClearAttentionReport",
            display_name="ClearAttention Report",
            category="ClearAttention",
            description="Shows which kernels served the samplers behind its input, and why any call went to stock "
            "attention. With measure on in the ClearAttention node, it also draws each layer's error and time.",
            inputs=[io.AnyType.Input("result", tooltip="A sampler's latent, or anything made from it.")],
            outputs=[io.String.Output(display_name="report", tooltip="The report as text.")],
            hidden=[io.Hidden.unique_id],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, result: object) -> io.NodeOutput:
        runs = runs_before(cls.hidden.unique_id)
        text = describe_runs(runs)
        charts = [
            saved
            for title, run in runs.items()
            if run.measurement is not None and run.measurement.layers
            for saved in ui.PreviewImage(draw_layers(title, run.measurement.layers), cls=cls).values
        ]
        return io.NodeOutput(text, ui={"text": [text], "images": charts})
