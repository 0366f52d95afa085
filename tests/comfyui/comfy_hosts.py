"""Two ways to run a graph on ComfyUI: its executor in this process, and its server on loopback."""

import asyncio
import copy
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import clearattn
import execution
import folder_paths
import requests
import torch

import nodes

REPOSITORY = Path(__file__).parents[2]
TEST_NODES = Path(__file__).with_name("comfy_test_nodes.py")
PACK_FOLDER = "ComfyUI-ClearAttention"
# What the tests' Python has, and that of a user who has only cloned the repository does not.
NOT_INSTALLED = ("clearattn", "matplotlib", "diffusers")


class GraphError(Exception):
    pass


def outputs_of(messages, outputs):
    for kind, details in messages:
        if kind == "execution_error":
            raise GraphError("".join([*details["traceback"], details["exception_message"]]))
    return outputs


class InProcess:
    def __init__(self, base):
        self.output_directory = base / "output"
        folder_paths.add_model_folder_path("diffusion_models", str(base / "models" / "diffusion_models"))
        folder_paths.set_output_directory(str(self.output_directory))
        folder_paths.set_temp_directory(str(base / "temp"))
        extras = Path(nodes.__file__).with_name("comfy_extras")
        names = ("model_advanced", "torch_compile", "train")
        for file in (TEST_NODES, *(extras / f"nodes_{name}.py" for name in names)):
            assert asyncio.run(nodes.load_custom_node(str(file)))
        # The installed package's nodes, so that they and the tests see one report.
        for node in asyncio.run(clearattn.comfy_entrypoint().get_node_list()):
            nodes.NODE_CLASS_MAPPINGS[node.GET_SCHEMA().node_id] = node
        self.forget_results()

    def forget_results(self):
        no_client = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *args: None)
        self.executor = execution.PromptExecutor(no_client, cache_args={"ram": 0, "ram_inactive": 0})

    def run(self, graph):
        graph, prompt_id = copy.deepcopy(graph), str(uuid.uuid4())
        _, error, outputs, node_errors = asyncio.run(execution.validate_prompt(prompt_id, graph, None))
        if error or node_errors:
            raise GraphError(error, node_errors)
        self.executor.execute(graph, prompt_id, {}, outputs)
        return outputs_of(self.executor.status_messages, self.executor.history_result["outputs"])


class Server:
    def __init__(self, url, log):
        self.url = url
        self.log = log
        self.session = requests.Session()
        self.session.trust_env = False

    def get(self, path):
        response = self.session.get(self.url + path, timeout=30)
        response.raise_for_status()
        return response

    def post(self, path, body):
        return self.session.post(self.url + path, json=body, timeout=30)

    def run(self, graph):
        queued = self.post("/prompt", {"prompt": graph}).json()
        if queued.get("error") or queued["node_errors"]:
            raise GraphError(queued)
        prompt_id = queued["prompt_id"]
        entry = wait_for(lambda: self.get(f"/history/{prompt_id}").json().get(prompt_id))
        return outputs_of(entry["status"]["messages"], entry["outputs"])


def wait_for(poll, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := poll()):
        assert time.monotonic() < deadline, "ComfyUI did not answer in time"
        time.sleep(0.1)
    return result


@contextmanager
def serving(comfyui, base, models, also_missing=()):
    """ComfyUI as users start it, with the repository in custom_nodes."""
    (base / "models").symlink_to(models)
    hide_packages = f"import sys; sys.modules.update(dict.fromkeys({NOT_INSTALLED + also_missing}))"
    (base / "sitecustomize.py").write_text(hide_packages)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(base), *filter(None, [os.getenv("PYTHONPATH")])])}
    custom_nodes = base / "custom_nodes"
    custom_nodes.mkdir()
    (custom_nodes / PACK_FOLDER).symlink_to(REPOSITORY)
    (custom_nodes / TEST_NODES.name).symlink_to(TEST_NODES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)]
    command += ["--disable-api-nodes", "--use-pytorch-cross-attention", "--database-url", "sqlite:///:memory:"]
    command += [] if torch.cuda.is_available() else ["--cpu"]
    log = base / "server.log"
    server = Server(f"http://127.0.0.1:{port}", log)
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=comfyui, env=environment, stdout=file, stderr=file) as process,
    ):

        def answers():
            assert process.poll() is None, log.read_text()
            with suppress(requests.ConnectionError):
                return server.get("/system_stats")

        try:
            wait_for(answers)
            yield server
        finally:
            process.kill()
