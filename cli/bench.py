"""Time our kernels beside torch's backends and the installed peers, on the shapes that diffusion models run."""

import argparse
from dataclasses import asdict

from ..ops.precision import PRECISIONS
from .bench_cases import (
    CONSUMER_TARGETS,
    SPARSE_CASES,
    SPARSE_DENSITIES,
    SUITE,
    TEN_TIMES_FLUX,
    TRAINING_SUITE,
    Case,
    parse_shape,
    random_case,
)
from .options import (
    OUR_DENSE,
    PEERS,
    add_comparison_arguments,
    add_names_argument,
    add_sparse_arguments,
    chosen_densities,
    prepare,
    whole_number,
)
from .patterns import TopBlocks

BACKENDS = ("torch-cudnn", "torch-flash", "torch-efficient")
CONTENDERS = ("auto", "fast", *BACKENDS, "comfy-kitchen", "sageattention", OUR_DENSE)
TRAINING_CONTENDERS = ("auto", *BACKENDS, "flex", "fla")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--training", action="store_true", help="time forward plus backward, on a suite of its own")
    add_sparse_arguments(parser, "time sparse attention, with and without regrouping", SPARSE_DENSITIES)
    add_names_argument(parser, "--cases", ("all", *(SUITE | TRAINING_SUITE), TEN_TIMES_FLUX.name), "suite cases to run")
    parser.add_argument(
        "--offsets",
        nargs="+",
        type=whole_number(-1000, 1000),
        default=[0],
        metavar="TOKENS",
        help="run each suite case with this many tokens added to its lengths, such as 0 -3 5 (default: 0)",
    )
    parser.add_argument(
        "--random", type=whole_number(0, 200), default=0, metavar="N", help="run N random diffusion-like shapes"
    )
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        default=[],
        metavar="B,H,LQ,LK,D[,VISIBLE]",
        help="run this shape; may be repeated",
    )
    parser.add_argument("--models", action="store_true", help="time a Flux and a Wan denoising step through diffusers")
    parser.add_argument(
        "--rounds", type=whole_number(1, 1000), default=7, help="timed turns of each contender (default: 7)"
    )
    add_comparison_arguments(parser, (*PEERS, OUR_DENSE))


def named_cases(args: argparse.Namespace) -> list[Case]:
    """The suite runs when nothing else is asked for."""
    suite, names = TRAINING_SUITE if args.training else SUITE, args.cases or []
    known = suite | {TEN_TIMES_FLUX.name: TEN_TIMES_FLUX.for_training() if args.training else TEN_TIMES_FLUX}
    if unknown := [name for name in names if name not in ("all", *known)]:
        hint = f"is not one of the training cases, {', '.join(known)}" if args.training else "needs --training"
        raise argparse.ArgumentTypeError(f"--cases: {unknown[0]!r} {hint}")
    asked_for_others = (args.random or args.shape or args.models) and args.offsets == [0]
    if "all" in names:
        names = [*(SPARSE_CASES if args.sparse else suite), *(name for name in names if name != "all")]
    elif not names and not asked_for_others:
        names = list(SPARSE_CASES if args.sparse else CONSUMER_TARGETS if args.consumer and suite is SUITE else suite)
    with_origins = (name for named in names for name in (known[named].grown_from, named) if name)
    return [known[name] for name in dict.fromkeys(with_origins)]


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    if len(modes := [flag for flag in ("models", "sparse", "training") if getattr(args, flag)]) > 1:
        raise argparse.ArgumentTypeError(f"--{modes[0]} does not go with --{modes[1]}")
    suite, densities = named_cases(args), chosen_densities(args, SPARSE_DENSITIES)
    others = [*(random_case(args.seed, number + 1) for number in range(args.random)), *args.shape]
    if args.training:
        others = [case.for_training() for case in others]
    elif args.consumer:
        suite, others = ([case.for_consumer_proxy() for case in cases] for cases in (suite, others))
    cases = [case.offset_by(tokens) for case in suite for tokens in dict.fromkeys(args.offsets)] + others
    if not args.sparse:
        return cases
    patterns = [TopBlocks(density, regroup) for regroup in (False, True) for density in densities]
    return [case.made_sparse(pattern) for case in cases for pattern in patterns]


def chosen_contenders(args: argparse.Namespace, cases: list[Case]) -> list[str]:
    """Only the peers that some case can use, since importing one can take seconds."""
    able = {*PRECISIONS, *(peer for case in cases for peer in case.pattern.peers)}
    if args.training:
        able -= {"comfy-kitchen", "sageattention"}  # Neither has a backward.
    if cases and (idle := [name for name in args.contenders or () if name not in able]):
        raise argparse.ArgumentTypeError(f"--contenders: {idle[0]} can run none of the chosen cases")
    default = TRAINING_CONTENDERS if args.training else CONTENDERS
    if args.consumer:
        able.discard("torch-cudnn")  # It would use Hopper's own instructions whatever Triton is told.
    return args.contenders or [name for name in default if name in able]


def run(args: argparse.Namespace) -> int:
    cases = chosen_cases(args)
    names = chosen_contenders(args, cases)
    prepare(args)

    import torch
    from tqdm import tqdm

    from ..ops.check import default_device
    from .bench_measure import measure_case
    from .bench_results import BenchResults, CaseResult
    from .contenders import describe_machine, require_kernels, usable_names
    from .output import machine_line, write_json

    device = default_device()
    require_kernels(device)
    if device.type != "cuda" and (args.models or args.random or named_cases(args)):
        raise argparse.ArgumentTypeError("these shapes need a GPU; in Triton's interpreter, give a small --shape")
    names = usable_names(names, required=bool(args.contenders))
    machine = describe_machine(device, names)
    title, setting = machine_line(machine, args.consumer), {"machine": machine, "consumer": args.consumer}
    stem = "-".join(["bench", *(flag for flag in ("training", "sparse", "consumer") if getattr(args, flag))])

    results = BenchResults([])
    with tqdm(cases, unit="case", disable=not cases) as progress:
        for case in progress:
            progress.set_description(case.name)
            try:
                results.cases.append(CaseResult(case, measure_case(case, names, device, args.rounds, args.seed)))
            except torch.OutOfMemoryError:
                progress.write(f"Leaving out {case.name}: it does not fit in this GPU's memory.")
            # After every case, so that an interrupted run keeps what it has measured.
            write_json(args.out / f"{stem}.json", setting | {"seed": args.seed} | results.as_json())
    if results.cases:
        text = f"{results.details()}\n\n{title}\n\n{results.summary()}\n"
        print(text, flush=True)
        (args.out / f"{stem}.md").write_text(text, encoding="utf-8")
        results.draw(args.out / f"{stem}.png", title)
        print(f"Wrote {args.out / stem}.md, .png and .json")

    if args.models:
        from .bench_models import format_step_times, time_model_steps

        steps = time_model_steps([name for name in names if name in PRECISIONS])
        print(f"{title}\n\n{format_step_times(steps)}")
        write_json(args.out / f"{stem}-models.json", setting | {"steps": [asdict(step) for step in steps]})
    return 1 if results.failed or (cases and not results.cases) else 0
