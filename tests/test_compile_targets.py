"""Every launch setting compiles for every supported GPU, and fits in its shared memory. No GPU is needed.

Features are spread over the targets, since their product would take hours; `tools/compile_targets.py` runs any pair.
"""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parent / "tools" / "compile_targets.py"
BACKWARD = {"query_gradients", "key_gradients"}
PORTABLE = {"exact_attention", "prepare_tiles", "portable_attention"} | BACKWARD


@pytest.fixture
def compile_for(monkeypatch):
    """Gives the names of the kernels that were compiled, in a process of its own: the interpreter replaces them."""
    for name in ("TRITON_INTERPRET", "DISABLE_MMA_V3"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        process = subprocess.run([sys.executable, TOOL, *arguments], capture_output=True, text=True)
        print(process.stdout, process.stderr[-3000:])
        passed = process.returncode == 0
        assert passed, "\n".join(line for line in process.stdout.splitlines() if ": ok " not in line)
        return {line.split()[0] for line in process.stdout.splitlines() if ": ok " in line}

    return run


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        ("sm80", "causal-bias"),
        ("sm86", "window"),
        ("sm89", "row-bias"),
        ("sm90", "row-bias"),
        ("sm100", "row-bias"),
        ("sm120", "key-mask"),
        ("gfx1100", "packed"),
        ("gfx1201", "row-bias"),
    ],
)
def test_every_setting_compiles_and_fits(compile_for, arch, features):
    assert compile_for(arch, features) >= PORTABLE | ({"hopper_attention"} if arch == "sm90" else set())


@pytest.mark.parametrize(
    ("arch", "features", "size"),
    [
        ("sm86", "selected", "256"),
        ("sm89", "sparse", "128"),
        ("sm120", "blocks", "128"),
        ("gfx1100", "sparse", "256"),
        ("gfx1201", "selected", "128"),
    ],
)
def test_every_setting_for_sparse_calls_compiles_and_fits(compile_for, arch, features, size):
    expected = {"halve_tokens", "choose_pieces", "portable_attention"} if features == "sparse" else BACKWARD
    assert compile_for(arch, features, "--head-sizes", size) >= expected


@pytest.mark.parametrize("features", ["plain", "key-mask", "packed", "blocks", "sparse"])
def test_the_hopper_kernel_compiles_with_its_features(compile_for, features):
    assert compile_for("sm90", features, "--only", "hopper_attention") == {"hopper_attention"}


@pytest.mark.parametrize(("arch", "size"), [("sm86", "128"), ("sm89", "64"), ("sm120", "128"), ("sm120", "40")])
def test_the_rtx_kernel_compiles_without_spills_in_its_loop(compile_for, arch, size):
    assert compile_for(arch, "plain", "--only", "rtx_attention", "--head-sizes", size) == {"rtx_attention"}


def test_the_portable_kernel_that_stands_in_for_it_fits(compile_for):
    assert compile_for("sm86", "plain", "--no-gluon", "--only", "portable_attention", "--head-sizes", "128")


def test_the_backward_pass_in_one_sweep_compiles(compile_for):
    kernels = {"open_rows", "hopper_gradients", "close_rows", "redo_query_gradients", "redo_key_gradients"}
    assert compile_for("sm90", "training", "--only", "|".join(kernels), "--head-sizes", "128") == kernels


def test_a_loop_that_ptxas_12_8_miscompiles_is_assembled_soundly(compile_for):
    assert compile_for("sm90", "strided", "--only", "portable_attention bf16", "--head-sizes", "64")
