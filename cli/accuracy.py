"""Measure each precision's error beside the installed peers, on built-in hard inputs or on your own captures."""

import argparse
from pathlib import Path

from ..ops.hard_inputs import KINDS
from ..ops.precision import PRECISIONS
from .options import (
    DENSE_PEERS,
    add_comparison_arguments,
    add_names_argument,
    add_sparse_arguments,
    chosen_densities,
    prepare,
    whole_number,
)

CONTENDERS = (*PRECISIONS, "torch", "comfy-kitchen", "sageattention")
SPARSE_CONTENDERS = ("auto", "fast", "comfy-kitchen")
DENSITIES = (0.1, 0.15, 0.2, 0.3, 0.5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "captures",
        nargs="*",
        type=lambda text: Path(text).expanduser(),
        metavar="CAPTURE",
        help="safetensors files with q, k and v, or folders of them (default: the built-in hard inputs)",
    )
    parser.add_argument(
        "--layout",
        type=lambda text: text.strip().upper(),
        choices=("HND", "NHD"),
        help="whether heads or tokens come first, in captures that do not say",
    )
    add_names_argument(parser, "--inputs", KINDS, "built-in inputs to run")
    parser.add_argument(
        "--tokens",
        type=whole_number(2, 65536),
        help="length of the built-in inputs (default: 4096, or 128 in Triton's interpreter)",
    )
    parser.add_argument(
        "--dtype",
        type=lambda text: {"fp16": "float16", "bf16": "bfloat16"}.get(name := text.strip().lower(), name),
        choices=("float16", "bfloat16"),
        help="round the inputs to this type first (default: a 16-bit capture's own, otherwise bfloat16)",
    )
    add_sparse_arguments(parser, "measure sparse attention's error and time on the captures", DENSITIES)
    add_comparison_arguments(parser, DENSE_PEERS)


def capture_files(paths: list[Path]) -> dict[str, Path]:
    """The files by the name of their rows: short where that tells them apart."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            found = sorted(
                file for file in path.rglob("[!.]*") if file.suffix.lower() == ".safetensors" and file.is_file()
            )
        if not found:
            raise argparse.ArgumentTypeError(f"{path} holds no .safetensors file")
        files |= {file.resolve(): file for file in found}
    short = {file.stem: file for file in files.values()}
    return short if len(short) == len(files) else {str(file): file for file in files.values()}


def check_options(args: argparse.Namespace) -> None:
    if args.captures and args.tokens and not args.inputs:
        raise argparse.ArgumentTypeError("--tokens applies to the built-in inputs, not to captures")
    if args.sparse and (args.inputs or not args.captures):
        raise argparse.ArgumentTypeError("--sparse takes only captures: the built-in inputs have no real structure")
    dense_only = [name for name in args.contenders or () if name not in (*PRECISIONS, *SPARSE_CONTENDERS)]
    if args.sparse and dense_only:
        raise argparse.ArgumentTypeError(f"--contenders: {dense_only[0]} has no sparse attention to compare")


def run(args: argparse.Namespace) -> int:
    check_options(args)
    files, densities = capture_files(args.captures), chosen_densities(args, DENSITIES)

    import torch
    from tqdm import tqdm

    from ..ops.check import default_device
    from .accuracy_measure import built_in_call, captured_call, measure_input
    from .accuracy_results import AccuracyResults
    from .contenders import describe_machine, make_contender, require_kernels, usable_names
    from .output import machine_line, write_json
    from .sparse_accuracy import measure_trials
    from .sparse_results import SparseResults

    dtype = args.dtype and getattr(torch, args.dtype)
    # Every file is read once before any is measured, so that a bad one is reported at once.
    for file in files.values():
        if captured_call(file, args.layout, dtype, torch.device("cpu")).is_causal and args.sparse:
            raise argparse.ArgumentTypeError(f"{file} is causal, and sparse attention is not")
    prepare(args)
    device = default_device()
    require_kernels(device)
    default = SPARSE_CONTENDERS if args.sparse else CONTENDERS
    names = usable_names(args.contenders or default, required=bool(args.contenders))
    machine = describe_machine(device, names)
    title = machine_line(machine, args.consumer)
    stem = f"accuracy{'-sparse' if args.sparse else '-captures' if files else ''}{'-consumer' if args.consumer else ''}"

    sources = [*((kind, None) for kind in args.inputs or ([] if files else KINDS)), *files.items()]
    results = SparseResults([]) if args.sparse else AccuracyResults([])
    with tqdm(sources, unit="input") as progress, torch.inference_mode():
        for name, path in progress:
            if path is None:
                call = built_in_call(name, args.tokens, dtype, device, args.seed)
            else:
                call = captured_call(path, args.layout, dtype, device)
            if isinstance(results, SparseResults):
                results.trials += measure_trials(name, call, names, densities)
            else:
                results.inputs.append(measure_input(name, call, [make_contender(name) for name in names]))
            setting = {"machine": machine, "consumer": args.consumer, "seed": args.seed}
            write_json(args.out / f"{stem}.json", setting | results.as_json())

    text = f"{title}\n\n{results.text()}\n"
    print(text, flush=True)
    (args.out / f"{stem}.md").write_text(text, encoding="utf-8")
    results.draw(args.out / f"{stem}.png", title)
    print(f"Wrote {args.out / stem}.md, .png and .json")
    return 1 if results.failed else 0
