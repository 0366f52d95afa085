// Shows the text of ClearAttention Report and ClearAttention Check on the nodes themselves.
import { app } from "../../scripts/app.js";

const WAITING = {
  ClearAttentionReport: "Run the workflow to see which kernels served it.",
  ClearAttentionCheck: "Run the workflow to test this GPU.",
};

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
      getMinHeight: () => 200,
    });
    widget.serialize = false;
    node.setSize([Math.max(node.size[0], 640), node.computeSize()[1]]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      box.value = output.text.join("\n\n");
    };
  },
});
