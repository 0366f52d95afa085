"""The package in a fresh process, as a host meets it."""

import os
import subprocess
import sys

from harness import DEVICE


def run_python(program, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-c", program], env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_importing_touches_no_gpu_and_no_host():
    printed = run_python("""
import sys
import torch

def refuse(*args):
    raise SystemExit("asked about the GPU")

class Watcher:
    def find_spec(self, name, path=None, target=None):
        asked.add(name.partition(".")[0])

# Without a GPU `is_initialized` could never turn true, and a host that is not installed is never in `sys.modules`.
torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = refuse
asked, stock = set(), torch.nn.functional.scaled_dot_product_attention
sys.meta_path.insert(0, Watcher())
import clearattn

assert not torch.cuda.is_initialized() and torch.nn.functional.scaled_dot_product_attention is stock
print(*asked)
""")
    imported = set(printed.split())
    assert "clearattn" in imported
    assert not imported & {"comfy", "comfy_api", "diffusers", "transformers", "triton", "matplotlib"}


def test_without_triton_torch_serves_and_the_fix_is_named():
    program = f"""
import sys
sys.modules["triton"] = None
import clearattn
import torch

q = torch.randn(1, 2, 9, 64, dtype=torch.bfloat16, device="{DEVICE}")
torch.testing.assert_close(clearattn.attention(q, q, q), torch.nn.functional.scaled_dot_product_attention(q, q, q))
print(clearattn.report())
"""
    printed = run_python(program, TRITON_INTERPRET="1")
    assert "Triton cannot be imported" in printed and "-m pip install" in printed
