"""Compile the kernels for a GPU that need not be present: python tests/tools/compile_targets.py sm89 row-bias

Problems of many sizes go through the real routing, and each distinct launch setting is compiled once, for the widest
head that gets it. The exit status is 1 if one fails to compile, is miscompiled in a known way, or needs more shared
memory than the GPU has; and if the RTX kernel spills in its main loop.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from clearattn.kernels.launch import compile_kernel, sound_assembler
from clearattn.kernels.sequence import list_launches
from clearattn.kernels.settings import KIB, Gpu
from clearattn.ops.precision import PRECISIONS
from clearattn.ops.routing import choose_backward_route, choose_route
from clearattn.ops.sparse_call import choose_sparse_route, planning_route
from clearattn.ops.support import gluon_kernels
from clearattn.ops.validation import parse_batched, parse_packed
from triton.backends.compiler import GPUTarget

HEAD_SIZES = (256, 160, 128, 80, 64, 40, 32, 16)  # widest first
LENGTHS = (32768, 4096, 1024, 512, 256, 128, 80, 64, 32, 16)
HEADS = 24
TENSOR_MEMORY_COLUMNS = 512
ENTRY_POINTS = ("blocks", "selected", "sparse")
FEATURES = {
    "plain": {},
    # Pipelined beside K and V, a wide mask needs the most shared memory.
    "row-bias": {"mask": torch.float32, "mask_rows": True},
    "key-mask": {"mask": torch.bool, "dtype": torch.float16, "return_lse": True},
    "causal-bias": {"mask": torch.bfloat16, "is_causal": True},
    "window": {"window": (9, 5), "lengths": True, "scale": -0.1, "strided": True},
    "training": {"trains": True, "mask": torch.bool},
    "strided": {"strided": True},
    "blocks": {"mask": torch.bool, "mask_rows": True, "blocks": (128, 128), "is_causal": True},
    "selected": {"mask": torch.int32, "mask_rows": True, "blocks": (1, 64), "dtype": torch.float16},
    "sparse": {"sparse": True, "mask": torch.float32},
    "packed": {"packed": True, "is_causal": True, "dtype": torch.float16, "return_lse": True},
}


def make_problem(precision, queries, keys, head_size, features):
    dtype, step = features.get("dtype", torch.bfloat16), 2 if features.get("strided") else 1
    shapes = [(2, tokens, HEADS, head_size * step) for tokens in (queries, keys)]
    q, k = (torch.empty(shape, dtype=dtype, device="meta")[..., ::step] for shape in shapes)
    options = {name: features.get(name) for name in ("scale", "window", "return_lse")}
    options |= {"precision": precision, "is_causal": features.get("is_causal", False)}
    if features.get("packed"):
        q, k = q.flatten(0, 1), k.flatten(0, 1)
        return parse_packed(q, k, k, [0, queries, 2 * queries], [0, keys, 2 * keys], **options)
    mask = None
    if "mask" in features:
        mask = q.new_empty(2, 1, queries if features.get("mask_rows") else 1, keys, dtype=features["mask"])
    lengths = [1, 1] if features.get("lengths") else None
    problem = parse_batched(q, k, k, None, layout="NHD", kv_lens=lengths, q_lens=lengths, **options)
    rows, keys = features.get("blocks", (1, 1))
    return problem._replace(
        mask=mask,
        options=problem.options._replace(block_rows=rows, block_keys=keys, trains=features.get("trains", False)),
    )


def routes(problem, gpu, features):
    if features.get("sparse"):
        route = choose_sparse_route(problem, gpu, regroup=True)
        return route, planning_route(problem, route, gpu)
    with_bias = problem.mask is not None and problem.mask.is_floating_point()
    return choose_route(problem, gpu), choose_backward_route(problem, gpu, with_bias)


def distinct_launches(gpu, feature_name, head_sizes):
    """Each launch setting's description, with a kernel and configuration that have it."""
    launches = {}
    precisions = [name for name in PRECISIONS if name != "fp8" or gpu.has_fp8]
    # Plain problems come last, for the settings that the chosen features never get.
    names = (feature_name,) if feature_name in ENTRY_POINTS else (feature_name, "plain")
    for name, size, keys, precision in product(names, head_sizes, LENGTHS, precisions):
        for queries in (keys, 4096):
            found = routes(make_problem(precision, queries, keys, size, FEATURES[name]), gpu, FEATURES[name])
            for kernel, c, _ in (launch for route in found for launch in list_launches(*route, gpu)):
                setting = f"{kernel.__name__} {c.pv} {c.block_m}x{c.block_n}, {c.warps} warps, {c.stages} stages"
                if setting not in launches or c.block_d > launches[setting][1].block_d:
                    launches[setting] = kernel, c, name
    return launches


def adds_to_an_unset_register(sass):
    """The mark of ptxas 12.8's fault on Hopper: a uniform register whose first mention is as an addend."""
    return any(
        not re.search(rf"\b{match[1]}\b", sass[: match.start()])
        for match in re.finditer(r"UIADD3 UR\d+, UP\d, (UR\d*[02468]), 0x", sass)
    )


def disassemble(compiled):
    """Triton's own listing ends after 4,096 instructions."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def main_loop(sass):
    """The first loop that has products, which is the one over full tiles."""
    jumps = re.finditer(r"BRA.*? 0x(\w+)", sass)
    loops = (sass[sass.index(f"/*{int(jump[1], 16):04x}*/") : jump.start()] for jump in jumps)
    return next(loop for loop in loops if "IMMA" in loop)


def verdict(kernel, config, gpu):
    target = GPUTarget("hip", gpu.arch, 32) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)
    try:
        with sound_assembler(target):
            compiled = compile_kernel(kernel, config, target)
    except Exception as error:
        return f"FAILED to compile: {type(error).__name__}: {str(error)[-600:]}"
    sass = disassemble(compiled) if gpu.arch == "sm90" else ""
    if adds_to_an_unset_register(sass):
        return "FAILED: the assembler reads a register that it never set"
    if "q_desc" in kernel.arg_names and 2 * sass.count("WARPGROUP.DEPBAR") > sass.count("GMMA"):
        return "FAILED: the assembler ran out of registers, and waits after every product"
    needs = compiled.metadata
    if kernel.__name__ == "rtx_attention":
        if 2 * needs.shared + KIB > gpu.shared_memory:  # the driver takes 1 KiB for each program
            return f"FAILED: two programs of {needs.shared} bytes cannot share a processor"
        if not (config.mask or config.piece) and "STL" in main_loop(disassemble(compiled)):
            return "FAILED: the main loop spills"
    if (getattr(needs, "tmem_size", 0) or 0) > TENSOR_MEMORY_COLUMNS:
        return f"FAILED with {needs.tmem_size} of {TENSOR_MEMORY_COLUMNS} columns of tensor memory"
    fits = needs.shared <= gpu.shared_memory
    return f"{'ok' if fits else 'FAILED'} with {needs.shared} of {gpu.shared_memory} bytes of shared memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", help="such as sm89, or gfx1100 for RDNA3")
    parser.add_argument("features", choices=FEATURES)
    parser.add_argument(
        "--only", default="", help="compile only the settings whose description starts like this pattern"
    )
    parser.add_argument("--head-sizes", type=int, nargs="+", default=HEAD_SIZES)
    parser.add_argument("--no-gluon", action="store_true", help="as when the Gluon kernels have failed their trial")
    args = parser.parse_args()
    gpu = Gpu(args.arch, processors=128, gluon="" if args.no_gluon else gluon_kernels(args.arch))
    failed = False
    for setting, (kernel, config, features) in distinct_launches(gpu, args.features, args.head_sizes).items():
        if re.match(args.only, setting):
            # Printed first, as a compiler can abort the process.
            print(f"{setting}, head size {config.head_size}, {features}: ", end="", flush=True)
            print(text := verdict(kernel, config, gpu), flush=True)
            failed |= text.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
