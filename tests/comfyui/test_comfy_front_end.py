"""The pack as a user meets it: in the server's lists, and in the browser. Screenshots land in pytest's tmp_path."""

import json

import pytest
from comfy_browser import front_end
from comfy_config.config_parser import extract_node_configuration
from comfy_graphs import sampling
from comfy_hosts import PACK_FOLDER, REPOSITORY

WORKFLOWS = sorted((REPOSITORY / "workflows").glob("*.json"))
NODES = ("ClearAttention", "ClearAttentionSparse", "ClearAttentionReport", "ClearAttentionCheck")
LOADED_NODES = """() => app.graph.nodes.map(node => ({
    id: node.id,
    known: node.type in LiteGraph.registered_node_types,
    values: node.serialize().widgets_values ?? [],
}))"""


@pytest.fixture(scope="module")
def page(server):
    with front_end(server) as page:
        yield page


def load(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow).then(() => null)", workflow)


def run_and_read_result(page, text):
    page.evaluate("() => app.queuePrompt(0)")
    return read_result(page, text)


def read_result(page, text):
    page.wait_for_function("text => document.querySelector('.clearattn-result')?.value.includes(text)", arg=text)
    box = page.locator(".clearattn-result")
    box.wait_for(state="visible")
    return box.input_value()


@pytest.mark.parametrize("name", NODES)
def test_each_node_has_tooltips_and_a_help_page(server, name):
    info = server.get(f"/object_info/{name}").json()[name]
    help_page = server.get(f"/extensions/{PACK_FOLDER}/docs/{name}.md").text
    assert info["description"] and all(info["output_tooltips"])
    for input_name, (_, options) in (info["input"]["required"] | info["input"].get("optional", {})).items():
        assert options["tooltip"] and f"`{input_name}`" in help_page


def test_inputs_keep_the_names_and_order_that_saved_workflows_rely_on(server):
    order = server.get("/object_info/ClearAttention").json()["ClearAttention"]["input_order"]
    assert order["required"] == ["model"]
    assert order["optional"][:5] == ["precision", "exact_first_share", "exact_last_share", "exact_blocks", "measure"]
    order = server.get("/object_info/ClearAttentionSparse").json()["ClearAttentionSparse"]["input_order"]
    assert order["required"] == ["model"]
    assert order["optional"][:4] == ["density", "dense_first_share", "dense_blocks", "min_tokens"]


def test_the_template_browser_lists_every_workflow_with_a_thumbnail(server):
    names = server.get("/workflow_templates").json()[PACK_FOLDER]
    assert sorted(names) == [path.stem for path in WORKFLOWS] != []
    for name in names:
        assert server.get(f"/api/workflow_templates/{PACK_FOLDER}/{name}.jpg").content.startswith(b"\xff\xd8")


def test_comfyui_reads_the_registry_metadata():
    assert extract_node_configuration(str(REPOSITORY)).tool_comfy.display_name == "ClearAttention"


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_workflow_loads_and_lacks_only_its_model_files(server, page, path, tmp_path):
    workflow = json.loads(path.read_text())
    load(page, workflow)
    page.screenshot(path=tmp_path / f"{path.stem}.png")
    saved = {str(node["id"]): (True, node.get("widgets_values", [])) for node in workflow["nodes"]}
    assert {str(node["id"]): (node["known"], node["values"]) for node in page.evaluate(LOADED_NODES)} == saved

    # The server checks each value's type and range, which a shifted widget would break.
    models = [model for node in workflow["nodes"] for model in node["properties"].get("models", [])]
    assert all(model["url"].endswith("/" + model["name"]) for model in models)
    if models:
        prompt = page.evaluate("() => app.graphToPrompt().then(result => result.output)")
        refused = server.post("/prompt", {"prompt": prompt}).json()["node_errors"].values()
        errors = {(error["type"], error["extra_info"]["received_value"]) for n in refused for error in n["errors"]}
        assert errors == {("value_not_in_list", model["name"]) for model in models}


def test_the_check_runs_without_a_model_and_shows_its_result(page, tmp_path):
    load(page, json.loads((REPOSITORY / "workflows" / "check_gpu.json").read_text()))
    assert run_and_read_result(page, "READY").startswith("READY")
    page.screenshot(path=tmp_path / "check.png")

    check_tab = page.evaluate_handle("() => app.extensionManager.workflow.activeWorkflow")
    load(page, json.loads(WORKFLOWS[-1].read_text()))
    page.evaluate("tab => app.loadGraphData(tab.activeState, true, true, tab).then(() => null)", check_tab)
    assert read_result(page, "READY").startswith("READY"), "the result must outlast a visit to another tab"


def test_the_report_shows_its_text_and_chart(page, tmp_path):
    graph = sampling("sd3", pixels=32, measure=True)
    numbers = {name: str(number) for number, name in enumerate(graph, 1)}
    for node in graph.values():
        node["inputs"] = {k: [numbers[v[0]], v[1]] if isinstance(v, list) else v for k, v in node["inputs"].items()}
    graph["ours"]["_meta"] = {"title": "<b>sampler</b>"}
    page.evaluate("graph => app.loadApiJson(graph, 'report')", {numbers[name]: node for name, node in graph.items()})
    report = f"app.graph.getNodeById({numbers['report']})"
    page.evaluate(f"() => app.canvas.centerOnNode({report})")
    text = run_and_read_result(page, "worst call")
    assert text.startswith("<b>sampler</b>") and "kernels served 2 calls" in text
    assert "pip install -e" in text, "the accuracy command needs the package, which a clone does not install"
    chart = f"{report}.widgets.find(widget => widget.name.includes('image-preview'))"
    page.wait_for_function(f"() => {report}.imgs?.[0]?.naturalWidth && {chart}?.computedHeight > 400")
    page.screenshot(path=tmp_path / "report.png")
