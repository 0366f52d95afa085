// Shows the text of ClearAttention Report and ClearAttention Check on the nodes themselves.
import { app } from "../../scripts/app.js";

const WAITING = {
  ClearAttentionReport: "Run the workflow to see which kernels served it.",
  ClearAttentionCheck: "Run the workflow to test this GPU.",
};
const WIDTH = 780;
const TEXT_HEIGHT = 200;
const HEIGHT_WITH_CHART = 740;

app.registerExtension({
  name: "clearattn.resultText",
  nodeCreated(node) {
    if (!Object.hasOwn(WAITING, node.comfyClass)) return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input clearattn-result";
    box.readOnly = true;
    box.placeholder = WAITING[node.comfyClass];
    Object.assign(box.style, { fontFamily: "monospace", fontSize: "12px", width: "100%", height: "100%" });
    // The text is a result: it belongs neither in the prompt nor in the saved workflow.
    const widget = node.addDOMWidget("result_text", "clearattn_result", box, {
      serialize: false,
      getMinHeight: () => TEXT_HEIGHT,
      getMaxHeight: () => (node.imgs?.length ? TEXT_HEIGHT : undefined),
    });
    widget.serialize = false;
    node.setSize([Math.max(node.size[0], WIDTH), node.computeSize()[1]]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      box.value = output.text.join("\n\n");
      if (output.images?.length) node.setSize([node.size[0], Math.max(node.size[1], HEIGHT_WITH_CHART)]);
    };
  },
  // Coming back to a workflow's tab makes its nodes anew, and restores their outputs.
  onNodeOutputsUpdated(outputs) {
    for (const node of app.graph?.nodes ?? []) {
      if (Object.hasOwn(WAITING, node.comfyClass) && outputs[node.id]?.text) node.onExecuted(outputs[node.id]);
    }
  },
});
