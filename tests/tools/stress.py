"""Make seeded random calls, and check that each is finite, within its bound and the same when repeated.

    python tests/tools/stress.py --jobs 16 --seconds 150    # 10,000 calls
    python tests/tools/stress.py --repeat 12.345            # one call, by the seed that its failure printed
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/tools/stress.py --once

Compiling costs far more than calling, so each shard keeps to a few variants of its own.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import clearattn
import torch
from clearattn.cli.options import whole_number
from clearattn.ops.hard_inputs import underflow_errors
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.report import TORCH_IS_FASTER
from clearattn.ops.support import find_gpu
from stress_calls import Dice, Variant, draw_call, draw_variant

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
# Gradients that cancel to nothing have no relative error, so theirs is measured against this share of a usual size.
GRADIENT_FLOOR = 1e-3
ONE_SWEEP = "backward (16-bit; Hopper kernel)"
# Between them these launch every kernel: (variant, (batch, heads, key heads, queries, keys)).
ONCE = [
    (Variant(), (1, 2, 1, 70, 150)),
    (Variant(precision="auto", head_size=160, value_size=160), (1, 2, 2, 300, 300)),
    (Variant(mask="keys"), (2, 1, 1, 300, 77)),
    (Variant(precision="int8"), (1, 2, 2, 200, 300)),
    (Variant(precision="fp8", mask="keys"), (2, 1, 1, 200, 300)),
    (Variant(precision="int8", mask="rows"), (1, 2, 1, 70, 150)),
    (Variant(mask="rows", additive=True, backward=True, dtype=torch.float16), (1, 2, 1, 70, 150)),
    (Variant(precision="auto", mask="keys", backward=True), (1, 8, 8, 520, 1100)),
    (Variant("varlen", banded=True, backward=True), (1, 2, 2, 150, 300)),
    (Variant("block", backward=True), (1, 2, 2, 150, 200)),
    (Variant("selected", banded=True, backward=True), (1, 4, 1, 75, 75)),
    (Variant("sparse", "int8"), (1, 2, 2, 700, 700)),
    (Variant("sparse", "exact", mask="keys"), (2, 2, 1, 300, 700)),
]


def all_results(function, inputs, upstream):
    """The function's outputs and, given their `upstream` gradients, those of its inputs."""
    if not upstream:
        return list(function(*inputs))
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    gradients = torch.autograd.grad(outputs, leaves, [u.to(out) for u, out in zip(upstream, outputs, strict=True)])
    return [*(out.detach() for out in outputs), *gradients]


def relative_errors(variant, found, wanted):
    """For each result: its name, its worst head's error beyond what storing it must cost, and its bound."""
    names = ["out", *["lse"] * variant.with_lse, "dq", "dk", "dv", "d_bias"]
    expected = dict(zip(names, wanted, strict=False))
    for name, ours, exact in zip(names, found, wanted, strict=False):
        if name == "lse":
            apart = torch.where(ours == exact, 0, (ours - exact) / exact.abs().clamp(min=1))
            yield name, apart.square().mean(2).sqrt().max(), ERROR_BOUNDS[variant.precision]
            continue
        distance, size = (x.flatten(2).norm(dim=2) for x in (ours - exact, exact))
        if name != "out":
            # All but dV are in proportion to the values.
            values = 1 if name == "dv" else expected["out"].square().mean(3).sqrt().max()
            size = size.clamp(min=GRADIENT_FLOOR * values * expected["dv"].flatten(2).norm(dim=2).max())
        errors = torch.where(distance == 0, 0, distance / size) - underflow_errors(exact, ours.dtype)
        yield name, errors.max(), (ERROR_BOUNDS if name == "out" else GRADIENT_BOUNDS)[variant.precision]


def broken_promises(variant, seed, totals, shape=None):
    """What is wrong with one call. With a `shape` it is for a sanitizer: memory is not filled, and the CPU checks."""
    dice = Dice(seed, DEVICE)
    call = draw_call(variant, dice, shape)
    q, _, v = call.inputs[:3]
    shapes = [(*q.shape[:3], v.shape[3]), q.shape[:3]][: variant.backward * (1 + variant.with_lse)]
    upstream = [dice.gaussian(*shape).to(q.dtype) for shape in shapes]
    before = [x.clone() for x in call.inputs]
    # In this mode torch fills all new memory with NaN. The repeat gets whatever was left there.
    torch.use_deterministic_algorithms(not shape, warn_only=True)
    try:
        found = all_results(call.attend, call.inputs, upstream)
    finally:
        torch.use_deterministic_algorithms(False)
    repeated = all_results(call.attend, call.inputs, upstream)

    place = "cpu" if shape else DEVICE
    wanted = all_results(call.define, [x.to(place).double() for x in before], upstream)
    checks = [*relative_errors(variant, [x.to(place) for x in found], wanted)]
    ran = clearattn.report(reset=True)
    if ONE_SWEEP in ran.routes:  # whose gradients repeat only in deterministic mode
        checks += relative_errors(variant, [x.to(place) for x in repeated], wanted)
        found, repeated = found[:1], repeated[:1]
    for name, first, second in (("the repeat", found, repeated), ("an input", before, call.inputs)):
        changed = sum((bits(a) != bits(b)).sum() for a, b in zip(first, second, strict=True))
        checks.append((f"elements that differ in {name}", changed.to(place), 0))
    values = torch.stack([value.double() for _, value, _ in checks]).tolist()  # one wait for the GPU
    broken = [
        f"{name}: {x:.4g}, over {most}" for (name, _, most), x in zip(checks, values, strict=True) if not x <= most
    ]

    totals.update(f"calls on {route}" for route in [*ran.routes, *["torch's kernel"] * bool(ran.fallbacks)])
    totals["heads that the guard redid"] += ran.guarded_heads // 2
    broken += [f"fell back: {reason}" for reason in ran.fallbacks if reason != TORCH_IS_FASTER]
    broken += [] if ran.calls or ran.fallbacks else ["no kernel ran"]
    return broken and f"{'; '.join(broken)}\n    {call.recipe}"


def bits(x):
    return x.view(torch.int16 if x.element_size() == 2 else torch.int32)


def try_call(variant, seed, totals, shape=None):
    if variant.precision == "fp8" and not find_gpu(DEVICE).has_fp8:
        variant = replace(variant, precision="fast")
    totals["calls"] += 1
    try:
        problem = broken_promises(variant, seed, totals, shape)
    except Exception:
        problem = traceback.format_exc(limit=-3)
    if problem:
        totals["failures"] += 1
        print(f"FAILED {seed}: {problem}\n    {variant}", flush=True)
        torch.get_device_module(DEVICE).synchronize()  # raises after a fault that every later call would share


def run_shard(args, shards, shard):
    """Variants take equal parts of the shard's calls. Once half the time is gone, those compiled take the rest."""
    totals, started = Counter(), time.time()
    if args.once:
        torch.backends.cuda.enable_cudnn_sdp(False)  # initcheck does not see its stores, and would blame our reads
        for number, (variant, shape) in [*enumerate(ONCE)][shard::shards]:
            try_call(variant, f"once {number}", totals, shape)
        return totals + Counter(launched_kernels())
    numbers = [args.first_variant + shard + shards * turn for turn in range(args.variants)]
    calls, made = len(range(shard, args.calls, shards)), Counter()
    while made.total() < calls and time.time() < args.deadline:
        number = numbers[made.total() * len(numbers) // calls]
        if made and number not in made and time.time() > (started + args.deadline) / 2:
            number = min(made, key=made.get)
        if number not in made and DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.full((2**27,), torch.nan, device=DEVICE)  # freed at once: torch cuts its next tensors from it
        try_call(draw_variant(number), f"{number}.{made[number]}", totals)
        made[number] += 1
    return totals + Counter(variants=len(made))


def launched_kernels():
    from clearattn.kernels.launch import loaded_kernels

    return [f"compiled forms of {kernel.__name__}" for kernel, *_ in loaded_kernels]


def unlaunched_kernels(totals):
    from clearattn.kernels import sequence, sparse_sequence

    kernels = [
        name for name, member in (vars(sequence) | vars(sparse_sequence)).items() if hasattr(member, "arg_names")
    ]
    return [name for name in kernels if f"compiled forms of {name}" not in totals]


def run_jobs(args):
    totals = Counter()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for shard, job in enumerate([pool.submit(run_shard, args, args.jobs, shard) for shard in range(args.jobs)]):
            try:
                totals += job.result()
            except Exception as error:
                print(f"FAILED: shard {shard + 1}/{args.jobs} stopped, and its calls are not counted: {error!r}")
                totals["failures"] += 1
    return totals


def number_pair(separator, text):
    if not (match := re.fullmatch(rf"\s*(\d+)\s*{re.escape(separator)}\s*(\d+)\s*", text)):
        raise argparse.ArgumentTypeError(f"expected two whole numbers, such as 1{separator}4; got {text!r}")
    return int(match[1]), int(match[2])


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=whole_number(1, 10**9), default=10_000, help="over all shards (default: 10000)")
    parser.add_argument("--seconds", type=whole_number(1, 10**6), default=3600, help="start no call after this long")
    parser.add_argument("--variants", type=whole_number(1, 10**6), default=3, help="for each shard (default: 3)")
    parser.add_argument("--first-variant", type=whole_number(0, 10**9), default=0, help="to try others (default: 0)")
    parser.add_argument("--once", action="store_true", help="launch every kernel on small inputs, for a sanitizer")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--shard", type=partial(number_pair, "/"), default=(1, 1), help="run only shard i/n, from 1")
    part.add_argument("--jobs", type=whole_number(1, 256), help="run this many shards side by side")
    part.add_argument(
        "--repeat", type=partial(number_pair, "."), nargs="+", metavar="SEED", help="run only these calls"
    )
    args = parser.parse_args(argv)
    if not 1 <= args.shard[0] <= args.shard[1]:
        parser.error(f"--shard: {args.shard[0]} is not from 1 to {args.shard[1]}")
    if isinstance(reason := find_gpu(DEVICE), str):
        parser.error(f"the kernels cannot run: {reason}")
    args.deadline = time.time() + args.seconds
    return args


def main(argv=None):
    """Exit status 1 means that a call failed, and 3 that time ran out first."""
    args, totals = parse_arguments(argv), Counter()
    if args.repeat:
        for number, call in args.repeat:
            try_call(draw_variant(number), f"{number}.{call}", totals)
    elif args.jobs:
        os.environ["OMP_NUM_THREADS"] = "1"
        totals = run_jobs(args)
    else:
        totals = run_shard(args, args.shard[1], args.shard[0] - 1)
    calls, failures = totals.pop("calls", 0), totals.pop("failures", 0)
    print(*(f"{count:8d} {name}" for name, count in sorted(totals.items())), sep="\n")
    if args.once and args.shard == (1, 1) and DEVICE.type == "cuda":
        print("Never launched:", ", ".join(unlaunched_kernels(totals)) or "none")
    cut_short = not (args.once or args.repeat) and calls < len(range(args.shard[0] - 1, args.calls, args.shard[1]))
    print(f"{calls} calls, {failures} failed{'; stopped before the last call' if cut_short else ''}")
    return 1 if failures else 3 if cut_short else 0


if __name__ == "__main__":
    sys.exit(main())
