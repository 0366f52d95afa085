"""Options that several commands share."""

import argparse
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ..ops.precision import PRECISIONS

TORCH = ("torch", "torch-cudnn", "torch-flash", "torch-efficient")
DENSE_PEERS = (*TORCH, "comfy-kitchen", "sageattention")
FLEX = ("flex", "flex-autotuned")
PEERS = (*DENSE_PEERS, *FLEX, "fla")
# Our dense call at the default precision, beside sparse ones.
OUR_DENSE = "dense"
ALIASES = {"sage": "sageattention", "flexattention": "flex", "flash-linear-attention": "fla"}


def add_comparison_arguments(parser: argparse.ArgumentParser, peers: Collection[str]) -> None:
    add_names_argument(parser, "--contenders", (*PRECISIONS, *peers), "our precisions and the peers to run", ALIASES)
    parser.add_argument(
        "--consumer",
        action="store_true",
        help="on a Hopper GPU, run the instructions and launch settings of an RTX 40 card",
    )
    parser.add_argument("--seed", type=whole_number(0, 2**32 - 1), default=0, help="seed of the inputs (default: 0)")
    parser.add_argument(
        "--out",
        type=lambda text: Path(text).expanduser(),
        default=Path("clearattn-results"),
        help="folder for the table, chart and JSON (default: clearattn-results)",
    )


def add_sparse_arguments(parser: argparse.ArgumentParser, purpose: str, default: Collection[float]) -> None:
    parser.add_argument("--sparse", action="store_true", help=purpose)
    parser.add_argument(
        "--densities",
        nargs="+",
        type=_parse_densities,
        action=_JoinLists,
        metavar="SHARE",
        help=f"with --sparse: shares of the scores, as 0.1 or 10%% (default: {', '.join(map(str, default))})",
    )


def _parse_densities(text: str) -> list[float]:
    shares = []
    for word in re.findall(r"[^\s,;]+", re.sub(r"\s+%", "%", text)):
        is_number = re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", word)
        share = float(word.removesuffix("%")) / (100 if word.endswith("%") else 1) if is_number else 0
        if not 0 < share < 1:
            raise argparse.ArgumentTypeError(f"must be above 0 and below 1, such as 0.1 or 10%; got {word!r}")
        shares.append(share)
    return shares


def chosen_densities(args: argparse.Namespace, default: Collection[float]) -> list[float]:
    if args.densities and not args.sparse:
        raise argparse.ArgumentTypeError("--densities needs --sparse")
    return args.densities or list(default)


def prepare(args: argparse.Namespace) -> None:
    """Act on the shared options, before anything is compiled or measured."""
    args.out.mkdir(parents=True, exist_ok=True)
    if args.consumer:
        os.environ.update(DISABLE_MMA_V3="1", CLEARATTN_TARGET="sm89")


def add_names_argument(
    parser: argparse.ArgumentParser,
    flag: str,
    known: Collection[str],
    purpose: str,
    aliases: dict[str, str] | None = None,
) -> None:
    """A list of names, in any letter case, with _ for -, separated by spaces, commas or semicolons."""

    def parse(text: str) -> list[str]:
        typed = re.findall(r"[^\s,;]+", text.lower().replace("_", "-"))
        names = [(aliases or {}).get(name, name) for name in typed]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    parser.add_argument(
        flag, nargs="+", type=parse, action=_JoinLists, metavar="NAME", help=f"{purpose}: {', '.join(known)}"
    )


class _JoinLists(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        assert isinstance(values, list)
        names = [*(getattr(namespace, self.dest) or []), *(name for group in values for name in group)]
        if not names:
            raise argparse.ArgumentError(self, f"expected at least one {str(self.metavar).lower()}")
        setattr(namespace, self.dest, list(dict.fromkeys(names)))


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\s*[+-]?\d{1,20}\s*", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}; got {text!r}")
        return int(text)

    return parse
