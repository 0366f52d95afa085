"""The shapes that `bench` times, and their targets."""

import argparse
import random
import re
from dataclasses import dataclass, field, replace
from typing import Any

from ..ops.precision import PRECISIONS
from ..ops.support import MAX_HEAD_SIZE
from .options import FLEX, TORCH
from .patterns import Pattern, RandomBlocks, RandomSelection, TopBlocks

# Speed over comfy-kitchen's that the RTX proxy aims for.
CONSUMER_TARGETS = {"sd15": 1.3, "sdxl": 1.3, "flux": 1.3, "flux-2k": 1.15, "wan-480p": 1.15, "wan-720p": 1.15}
LONG_DENSE = ("flux-2k", "wan-480p", "wan-720p")
SPARSE_CASES, SPARSE_DENSITIES, SPARSE_TARGET = ("wan-480p", "wan-720p"), (0.1, 0.2, 0.3), 2.0
UNTUNED_TARGETS = {"auto": 0.95, "fast": 0.95}
# What a target is a multiple of: the fastest of these contenders.
YARDSTICKS = {"torch's best": TORCH, "FlexAttention": FLEX} | {
    name: (name,) for name in ("torch-flash", "comfy-kitchen", "fla")
}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    # Precision: the speed it aims for on an H100 or H200, as a multiple of the yardstick's.
    targets: dict[str, float] = field(default_factory=dict)
    visible_keys: int | None = None
    is_long_dense: bool = False
    yardstick: str = "torch's best"
    key_heads: int | None = None
    pattern: Pattern = field(default_factory=Pattern)
    with_backward: bool = False
    # The case that this one is a longer form of.
    grown_from: str = ""

    @property
    def shape(self) -> str:
        visible = "" if self.visible_keys is None else f" ({self.visible_keys} visible)"
        heads = f"{self.heads} ({self.key_heads} for keys)" if self.key_heads else self.heads
        sizes = f"{self.batch}, {heads}, {self.queries}, {self.keys}{visible}, {self.head_size}"
        return "; ".join(filter(None, [sizes, str(self.pattern)]))

    @property
    def rivals(self) -> tuple[str, ...]:
        return YARDSTICKS[self.yardstick]

    def offset_by(self, tokens: int) -> "Case":
        queries, keys = max(1, self.queries + tokens), max(1, self.keys + tokens)
        visible = self.visible_keys and max(1, self.visible_keys + tokens)
        name = f"{self.name} {tokens:+}" if tokens else self.name
        return replace(self, name=name, queries=queries, keys=keys, visible_keys=visible)

    def for_consumer_proxy(self) -> "Case":
        target = CONSUMER_TARGETS.get(self.name)
        return replace(self, targets={"auto": target, "fast": target} if target else {}, yardstick="comfy-kitchen")

    def for_training(self, target: float | None = None, **changes: Any) -> "Case":
        targets = dict.fromkeys(PRECISIONS, target) if target else {}
        return replace(self, targets=targets, is_long_dense=False, with_backward=True, **changes)

    def made_sparse(self, pattern: TopBlocks) -> "Case":
        has_target = self.name in SPARSE_CASES and pattern.density in SPARSE_DENSITIES
        return replace(
            self,
            name=f"{self.name} {pattern}",
            targets=dict.fromkeys(PRECISIONS, SPARSE_TARGET) if has_target else {},
            is_long_dense=False,
            yardstick="comfy-kitchen",
            pattern=pattern,
        )


SUITE = {
    name: Case(name, *shape, {"auto": auto, "fast": fast}, visible, name in LONG_DENSE)
    for name, shape, visible, auto, fast in (
        ("sd15", (2, 8, 4096, 4096, 40), None, 0.97, 1.1),
        ("sdxl", (2, 10, 4096, 4096, 64), None, 0.97, 1.15),
        ("sdxl-cross", (2, 20, 1024, 77, 64), None, 0.95, 0.95),
        ("flux", (1, 24, 4608, 4608, 128), None, 1.1, 1.35),
        ("flux-2k", (1, 24, 16896, 16896, 128), None, 1.25, 1.6),
        ("wan-480p", (1, 12, 32760, 32760, 128), None, 1.35, 1.8),
        ("wan-720p", (1, 40, 75600, 75600, 128), None, 1.35, 1.8),
        ("wan-cross", (1, 40, 32760, 512, 128), None, 1.15, 1.45),
        ("padded-cross", (2, 32, 16384, 1024, 128), 77, 6, 6),
        ("qwen-masked", (2, 24, 7400, 7400, 128), 7000, 1.9, 2.4),
        ("krea-short", (512, 20, 12, 12, 128), None, 4, 4),
        ("temporal", (8192, 8, 16, 16, 40), None, 6, 6),
    )
}
# In no suite, so that it runs only when named.
TEN_TIMES_FLUX = Case("flux-10x", 1, 24, 46080, 46080, 128, grown_from="flux")
TENTH_OF_BLOCKS = {"pattern": RandomBlocks(0.1, 128), "yardstick": "FlexAttention"}
TRAINING_SUITE = {
    case.name: case
    for case in (
        *(SUITE[name].for_training(1, yardstick="torch-flash") for name in ("flux", "wan-480p")),
        *(SUITE[name].for_training(2) for name in ("padded-cross", "qwen-masked")),
        Case("blocks-10k", 1, 24, 10240, 10240, 128).for_training(1.3, **TENTH_OF_BLOCKS),
        SUITE["wan-480p"].for_training(1.3, name="blocks-480p", **TENTH_OF_BLOCKS),
        Case("selected", 1, 64, 32768, 32768, 128, key_heads=4).for_training(
            1.3, pattern=RandomSelection(16, 64), yardstick="fla"
        ),
    )
}


def random_case(seed: int, number: int) -> Case:
    """A shape that some diffusion model could run. It does not depend on how many are asked for."""
    rng = random.Random(f"{seed} {number}")
    heads, head_size = rng.choice(
        [(8, 40), (8, 80), (8, 160), (10, 64), (20, 64), (38, 64), (16, 72), (12, 128), (24, 128), (40, 128)]
    )
    batch, pixels, text = rng.choice((1, 1, 2, 4)), rng.randint(16, 96) * rng.randint(16, 96), rng.randint(20, 512)
    kind = rng.choice(("image", "image", "masked", "video", "cross", "temporal"))
    queries = keys = pixels + text
    if kind == "video":
        batch, queries = 1, rng.randint(5, 21) * rng.randint(900, 1560)
        keys = queries
    elif kind == "cross":
        queries, keys = pixels, text
    elif kind == "temporal":
        batch, queries = min(pixels, 4096), rng.randint(8, 48)
        keys = queries
    visible = pixels + rng.randint(1, text) if kind == "masked" else None
    return Case(f"random {number} ({kind})", batch, heads, queries, keys, head_size, UNTUNED_TARGETS, visible)


def parse_shape(text: str) -> Case:
    sizes = [part for part in re.split(r"[\s,;x*\N{MULTIPLICATION SIGN}]+", text.lower().strip(" ()[]")) if part]
    if len(sizes) not in (5, 6) or not all(size.isdecimal() and len(size) < 9 and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(
            f"expected the positive whole numbers batch,heads,queries,keys,size[,visible keys]; got {text!r}"
        )
    batch, heads, queries, keys, head_size, *visible = map(int, sizes)
    if head_size > MAX_HEAD_SIZE:
        raise argparse.ArgumentTypeError(f"the head size must be at most {MAX_HEAD_SIZE}; got {head_size}")
    if visible and visible[0] > keys:
        raise argparse.ArgumentTypeError(f"{visible[0]} visible keys are more than the {keys} keys")
    name = "x".join(str(int(size)) for size in sizes)
    return Case(name, batch, heads, queries, keys, head_size, visible_keys=visible[0] if visible else None)
