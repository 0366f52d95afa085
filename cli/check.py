"""Test this GPU in under a minute, and say what will be used or how to fix the set-up."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to test, such as cuda:1 (default: the current GPU)")


def run(args: argparse.Namespace) -> int:
    import torch

    from ..ops.check import run_check

    name = args.device and "".join(args.device.lower().split())
    try:
        device = torch.device(f"cuda:{name}" if name.isdecimal() else name) if name else None
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"--device must be like cuda, cuda:1 or cpu; got {args.device!r}") from None
    result = run_check(device)
    print(result)
    return 0 if result.ok else 1
