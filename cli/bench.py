"""Time our kernels beside torch's backends and the installed peers, on the shapes that diffusion models run."""

import argparse
from dataclasses import asdict

from .bench_cases import CONSUMER_TARGETS, SUITE, Case, parse_shape, random_case
from .options import add_comparison_arguments, add_names_argument, prepare, whole_number

CONTENDERS = ("auto", "fast", "torch-cudnn", "torch-flash", "torch-efficient", "comfy-kitchen", "sageattention")
# cuDNN is absent here, since it would use Hopper's own instructions whatever Triton is told.
CONSUMER_CONTENDERS = ("auto", "fast", "torch-flash", "comfy-kitchen", "sageattention")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_names_argument(parser, "--cases", ("all", *SUITE), "suite cases to run")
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
    add_comparison_arguments(parser)


def chosen_cases(args: argparse.Namespace) -> list[Case]:
    """The suite runs when nothing else is asked for."""
    names = args.cases or []
    asked_for_others = (args.random or args.shape or args.models) and args.offsets == [0]
    if "all" in names:
        names = list(SUITE)
    elif not names and not asked_for_others:
        names = list(CONSUMER_TARGETS if args.consumer else SUITE)
    suite = [SUITE[name] for name in names]
    others = [*(random_case(args.seed, number + 1) for number in range(args.random)), *args.shape]
    if args.consumer:
        suite, others = ([case.for_consumer_proxy() for case in cases] for cases in (suite, others))
    return [case.offset_by(tokens) for case in suite for tokens in dict.fromkeys(args.offsets)] + others


def run(args: argparse.Namespace) -> int:
    prepare(args)

    import torch
    from tqdm import tqdm

    from ..ops.check import default_device
    from .bench_measure import measure_case
    from .bench_results import BenchResults, CaseResult
    from .contenders import describe_machine, find_contenders, require_kernels
    from .output import machine_line, write_json

    device, cases = default_device(), chosen_cases(args)
    require_kernels(device)
    if device.type != "cuda" and (args.models or len(cases) > len(args.shape)):
        raise argparse.ArgumentTypeError("these shapes need a GPU; in Triton's interpreter, give a small --shape")
    names = args.contenders or (CONSUMER_CONTENDERS if args.consumer else CONTENDERS)
    contenders = find_contenders(names, required=bool(args.contenders))
    machine = describe_machine(device, contenders)
    title, setting = machine_line(machine, args.consumer), {"machine": machine, "consumer": args.consumer}
    stem = "bench-consumer" if args.consumer else "bench"

    results = BenchResults(args.consumer, [])
    with tqdm(cases, unit="case", disable=not cases) as progress, torch.inference_mode():
        for case in progress:
            progress.set_description(case.name)
            try:
                results.cases.append(CaseResult(case, measure_case(case, contenders, device, args.rounds, args.seed)))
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

        steps = time_model_steps([contender.name for contender in contenders if contender.is_ours])
        print(f"{title}\n\n{format_step_times(steps)}")
        write_json(args.out / f"{stem}-models.json", setting | {"steps": [asdict(step) for step in steps]})
    return 1 if results.failed or (cases and not results.cases) else 0
