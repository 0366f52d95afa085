"""Each way of installing gives a package that runs our kernels, in a new environment outside the checkout."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The suite also runs in hosts' own Pythons, which may be older than a pip install asks for.
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-requires-python"]
IMPORT = "import clearattn"
# ComfyUI names the module after its folder's whole path, and puts nothing on sys.path.
LOAD_AS_A_NODE_PACK = """
from importlib.util import module_from_spec, spec_from_file_location

name = sys.argv[1].replace(".", "_x_")
spec = spec_from_file_location(name, sys.argv[1] + "/__init__.py")
clearattn = sys.modules[name] = module_from_spec(spec)
spec.loader.exec_module(clearattn)
"""
PROGRAM = """
import sys
import torch

{load}

assert clearattn.__file__.startswith(sys.argv[1]), clearattn.__file__
assert not torch.cuda.is_initialized() and not sys.modules.keys() & ["comfy", "diffusers", "triton"]
q, k, v = torch.randn(3, 1, 1, 70, 64, device="cuda" if torch.cuda.is_available() else "cpu").half()
out = clearattn.attention(q, k, v, precision="int8")
stock = torch.nn.functional.scaled_dot_product_attention(q, k, v)
assert (out - stock).norm() < 0.03 * stock.norm()
print(*clearattn.report().routes)
"""


def run(*command, cwd):
    # Either could lead back to the checkout.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    process = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the checkout as it stands, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "--git-dir", folder, "--work-tree", CHECKOUT, "-c", "user.name=test", "-c", "user.email=test@test"]
    run("git", "init", "--bare", cwd=folder)
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "The checkout", cwd=CHECKOUT)
    return folder


class Environment:
    """A new virtual environment. It borrows this one's libraries, but not the hook of an editable install."""

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        self.folder, self.python = folder, folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        self.packages = next(folder.rglob("site-packages"))
        libraries = [*site.getsitepackages(), site.getusersitepackages()]
        (self.packages / "borrowed.pth").write_text("\n".join(libraries))

    def install(self, requirement):
        run(*PIP, "install", *OFFLINE, "--target", self.packages, requirement, cwd=self.folder)
        return self.packages / "clearattn"

    def assert_kernels_run(self, load, package):
        assert run(self.python, "-c", PROGRAM.format(load=load), package, cwd=self.folder).startswith("int8")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def modules_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py") if not path.is_relative_to(folder / "tests")}


def test_a_wheel_holds_every_module_and_runs(repository, environment, tmp_path):
    run("git", "clone", repository, "source", cwd=tmp_path)
    modules = modules_in(tmp_path / "source")
    run(*PIP, "wheel", *OFFLINE, "./source", cwd=tmp_path)
    (wheel,) = tmp_path.glob("clearattn-*-py3-none-any.whl")
    package = environment.install(wheel)
    assert modules_in(package) == modules
    environment.assert_kernels_run(IMPORT, package)


def test_a_git_url_gives_the_package_and_its_commands(repository, environment):
    environment.assert_kernels_run(IMPORT, environment.install(f"git+{repository.as_uri()}"))
    assert "demo" in run(environment.python, "-m", "clearattn", "--help", cwd=environment.folder)


def test_a_clone_in_custom_nodes_needs_no_install(repository, environment, tmp_path):
    pack = tmp_path / "Comfy UI 0.30" / "custom_nodes" / "ComfyUI-ClearAttention"
    run("git", "clone", repository, pack, cwd=tmp_path)
    environment.assert_kernels_run(LOAD_AS_A_NODE_PACK, pack)
