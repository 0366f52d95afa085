"""Seeded random calls for `stress.py`. A variant fixes what kernels are compiled for; a call draws all the rest."""

import random
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from itertools import pairwise

import clearattn
import torch
from clearattn.ops.reference import attention_by_definition

ENTRY_POINTS = ("attention", "varlen", "attention", "block", "attention", "selected", "sparse")
PRECISIONS = ("auto", "int8", "exact", "fast", "fp8")
# The least and most queries, then keys. Each range keeps to one or two kernels of a route.
LENGTHS = {
    "short": (2, 32, 1, 16),
    "prompt": (256, 1500, 65, 128),
    "medium": (2, 700, 129, 900),
    "long": (1000, 3500, 1500, 3500),
    "interpreted": (2, 24, 1, 150),
}
# So that sixteen shards' float64 answers fit in one GPU.
MOST_SCORES, MOST_LONG_SCORES = 2**24, 2**26


@dataclass(frozen=True)
class Variant:
    entry: str = "attention"
    precision: str = "exact"
    dtype: torch.dtype = torch.bfloat16
    head_size: int = 128
    value_size: int = 128
    lengths: str = "medium"
    mask: str = ""  # "keys" or "rows"
    additive: bool = False
    aligned_mask: bool = False  # a mask with rows is read another way if the keys are a multiple of 16
    banded: bool = False
    kv_lens: bool = False
    q_lens: bool = False
    with_lse: bool = False
    misaligned: bool = False
    negative_scale: bool = False
    block: tuple[int, int] = (64, 64)
    regroup: bool = True
    backward: bool = False

    def __str__(self):
        return ", ".join(
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)
            if getattr(self, field.name) != field.default or field.name in ("entry", "precision")
        )


def draw_variant(number):
    """Entry points and precisions take turns, and so does the backward pass, so that a short run covers them all."""
    rng, entry = random.Random(f"variant {number}"), ENTRY_POINTS[number % len(ENTRY_POINTS)]
    precision = PRECISIONS[number % len(PRECISIONS)]
    # Only on long, plain calls do `auto` and `fast` have every route to choose from.
    is_plain = entry == "attention" and precision in ("auto", "fast") and rng.random() < 0.6

    def sometimes(share, *entries):
        return rng.random() < share and (not entries or entry in entries) and not is_plain

    head_size = rng.choice((128, 64) if is_plain else (128, 128, 128, 64, 64, 64, 32, 40, 72, 80, 96, 160, 256))
    lengths = rng.choice(("medium",) * 4 + (("short", "prompt", "long") if entry == "attention" else ("short",)))
    mask = rng.choice(("keys", "keys", "rows")) if sometimes(0.6, "attention") else ""
    if entry == "sparse":
        mask, lengths = rng.choice(("", "keys")), rng.choice(("medium", "long"))
    return Variant(
        entry=entry,
        precision=precision,
        dtype=rng.choice((torch.bfloat16, torch.float16)),
        head_size=head_size,
        value_size=rng.choice((32, 64, 128)) if sometimes(0.1) else head_size,
        lengths="long" if is_plain else lengths,
        mask=mask,
        additive=sometimes(0.4) and bool(mask),
        aligned_mask=sometimes(0.5) and mask == "rows",
        banded=sometimes(0.3) and entry != "sparse",
        kv_lens=sometimes(0.25, "attention", "block", "sparse"),
        q_lens=sometimes(0.15, "attention"),
        with_lse=sometimes(0.15) and entry != "sparse",
        misaligned=sometimes(0.15),
        negative_scale=sometimes(0.05),
        block=rng.choice(((16, 16), (64, 64), (128, 128), (128, 64), (48, 32))),
        regroup=not sometimes(0.3, "sparse"),
        backward=number % 3 == 0 and entry != "sparse",
    )


@dataclass
class Call:
    """`attend` and `define` map `inputs`, which are HND q, k, v and perhaps a bias, to an output and a log-sum-exp."""

    inputs: list[torch.Tensor]
    attend: Callable
    define: Callable
    recipe: str


class Dice(random.Random):
    """Python's random numbers, and tensors from the same seed."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.generator = device, torch.Generator(device).manual_seed(self.getrandbits(32))

    def gaussian(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def chance(self, share, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device) < share

    def length(self, least, most):
        """Half of them are at or beside the edge of a tile."""
        length = self.randint(least, most)
        if self.random() < 0.5:
            tile = self.choice((16, 64, 128, 192))
            length = round(length / tile) * tile + self.choice((-1, 0, 1))
        return min(max(length, least), most)

    def whole_numbers(self, numbers):
        return torch.tensor(numbers, dtype=self.choice((torch.int32, torch.int64)), device=self.device)


def lay_out(x, dice, misaligned):
    """`x` in a random order of its outer axes, most often with NaN between its rows and all around it."""
    order = [*dice.sample(range(3), 3), 3]
    x, step, start = x.permute(order), 1, dice.choice((0, 0, 8, 64))
    if misaligned:
        step, start = dice.choice((1, 1, 2)), dice.choice((1, 2, 3))
    margins = [dice.choice((0, 1, 3)) * bool(start) for _ in range(3)]
    outer = [size + 2 * margin for size, margin in zip(x.shape, margins, strict=False)]
    store = x.new_full((*outer, step * x.shape[3] + 2 * start), torch.nan)
    inside = [slice(margin, margin + size) for size, margin in zip(x.shape, margins, strict=False)]
    view = store[(*inside, slice(start, start + step * x.shape[3], step))].copy_(x)
    return view.permute([order.index(axis) for axis in range(4)])


def draw_values(variant, dice, sharpness, batch, heads, key_heads, queries, keys):
    q, k = (
        dice.gaussian(batch, heads, queries, variant.head_size),
        dice.gaussian(batch, key_heads, keys, variant.head_size),
    )
    v = dice.gaussian(batch, key_heads, keys, variant.value_size) * dice.choice((1, 1, 0.01, 100))
    k += dice.choice((0, 0, 5)) * dice.gaussian(variant.head_size)
    v += dice.choice((0, 0, 1)) * v[:, :, :1].clone()
    q[:, -1] *= sharpness  # a sharp head sets off the guard
    return [x.to(variant.dtype) for x in (q, k, v)]


def draw_mask(variant, dice, batch, heads, queries, keys):
    shape = dice.choice((1, batch)), dice.choice((1, 1, heads)), queries if variant.mask == "rows" else 1, keys
    shape = (shape[0], 1, 1, keys) if variant.entry == "sparse" else shape
    position = torch.arange(keys, device=dice.device)
    first, end = (dice.whole_numbers([dice.randint(0, keys) for _ in range(shape[0])]).view(-1, 1, 1, 1) for _ in "fe")
    padding = dice.choice((position >= first, position < end, (position < first) | (position >= end), position >= 0))
    visible = padding & dice.chance(dice.choice((1, 1, 0.9, 0.3)), *shape)
    if not variant.additive:
        return visible
    return (dice.choice((0, 1)) * dice.gaussian(*shape)).masked_fill(~visible, -torch.inf).to(variant.dtype)


def draw_band(variant, dice, keys):
    if not variant.banded:
        return {}
    left, right = dice.randint(1, keys + 1), dice.randint(1, keys + 1)
    windows = [{"window": window} for window in (left, (left, 0), (None, right), (left, None))]
    return dice.choice([{"is_causal": True}, *(windows if variant.entry in ("attention", "varlen") else ())])


def packed_call(dice, queries, keys, band):
    """The function of HND inputs, and its mask. Sequences may be empty."""
    count = dice.randint(1, min(4, max(1, keys // 100)))
    ends = [[0, *sorted(dice.randint(0, total) for _ in range(count - 1)), total] for total in (queries, keys)]
    offsets = [dice.whole_numbers(numbers) for numbers in ends]
    mask = torch.zeros(queries, keys, dtype=torch.bool, device=dice.device)
    window = (None, 0) if "is_causal" in band else band.get("window")
    left, right = window if isinstance(window, tuple) else (window, window)
    for rows, columns in zip(*map(pairwise, ends), strict=True):
        own = mask[slice(*rows), slice(*columns)].fill_(True)
        own.triu_(-queries if left is None else -left).tril_(keys if right is None else right)

    def attend(q, k, v, *, layout, **options):
        tokens_first = (x[0] if layout == "NHD" else x[0].transpose(0, 1) for x in (q, k, v))
        result = clearattn.attention_varlen(*tokens_first, *offsets, **band, **options)
        out, *lse = (x[None] for x in (result if options["return_lse"] else [result]))
        out = out if layout == "NHD" else out.transpose(1, 2)
        return (out, *lse) if lse else out

    return attend, mask


def block_call(variant, dice, batch, heads, queries, keys):
    (rows, columns), density = variant.block, dice.choice((0.1, 0.5, 0.9))
    blocks = dice.chance(
        density, dice.choice((1, batch)), dice.choice((1, heads)), -(-queries // rows), -(-keys // columns)
    )
    mask = blocks.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., :queries, :keys]
    return partial(clearattn.block_attention, block_mask=blocks, block_size=variant.block), mask


def selected_call(variant, dice, batch, heads, key_heads, queries, keys):
    """With negative, repeated, future and out-of-range indices."""
    size, shape = variant.block[1], (batch, key_heads, queries, dice.randint(1, 6))
    indices = torch.randint(-1, keys // size + 2, shape, generator=dice.generator, device=dice.device)
    mask = (indices[..., None] == torch.arange(keys, device=dice.device) // size).any(3)
    attend = partial(clearattn.selected_attention, block_indices=indices, block_size=size, is_causal=False)
    return attend, mask.repeat_interleave(heads // key_heads, 1)


def sparse_call(variant, dice, keys, v):
    """The answer is known if no key is skipped, or else if all values are nearly the same. Gives such values too."""
    density = dice.choice((0.999999, dice.uniform(0.02, 0.9)))
    if density < 0.999:
        v = (dice.gaussian(*v.shape[:2], 1, v.shape[3]) + 0.001 * dice.gaussian(*v.shape)).to(v.dtype)
    options = {"density": density, "regroup": variant.regroup, "conditioning_queries": []}
    options["conditioning"] = dice.choice((None, slice(dice.randint(0, keys // 3)), slice(keys - keys // 7, None)))

    def attend(*inputs, return_lse, **others):
        return clearattn.sparse_attention(*inputs, **options, **others)

    return attend, v


def draw_shape(variant, dice):
    """Batch items, heads, key heads, queries and keys."""
    lengths = LENGTHS[variant.lengths if dice.device.type == "cuda" else "interpreted"]
    queries, keys = dice.length(*lengths[:2]), dice.length(*lengths[2:])
    keys += 256 * (variant.entry == "sparse")  # or there would be little to skip
    keys = queries if lengths[2] <= queries <= lengths[3] and dice.random() < 0.3 else keys
    if variant.mask == "rows":
        keys = keys + -keys % 16 if variant.aligned_mask else keys - (keys % 16 == 0)
    most_scores = MOST_LONG_SCORES if variant.lengths == "long" else MOST_SCORES
    most_heads = max(1, most_scores // (queries * keys)) if dice.device.type == "cuda" else 2
    group = min(dice.choice((1, 1, 1, 2, 3, 8)), most_heads)
    key_heads = dice.randint(1, min(16 if variant.lengths == "long" else 6, most_heads // group))
    batch = 1 if variant.entry == "varlen" else dice.randint(1, min(3, most_heads // (group * key_heads)))
    return batch, group * key_heads, key_heads, queries, keys


def draw_call(variant, dice, shape=None):
    """A given `shape` gets no margins, so that a sanitizer sees any step outside an input, and one sharp head."""
    is_tight = shape is not None
    batch, heads, key_heads, queries, keys = shape = shape or draw_shape(variant, dice)
    scale = dice.choice((1, 1, 0.5)) * variant.head_size**-0.5 * (-1 if variant.negative_scale else 1)
    shared, band = {"scale": scale}, draw_band(variant, dice, keys)
    for name, most in (("kv_lens", keys), ("q_lens", queries)):
        if getattr(variant, name):
            shared[name] = dice.whole_numbers([dice.choice((most, dice.randint(0, most))) for _ in range(batch)])
    q, k, v = draw_values(variant, dice, 16 if is_tight else dice.choice((1, 1, 1, 0.1, 8)), *shape)
    if variant.entry == "varlen":
        function, mask = packed_call(dice, queries, keys, band)
    else:
        shared |= band
        if variant.entry == "block":
            function, mask = block_call(variant, dice, batch, heads, queries, keys)
        elif variant.entry == "selected":
            function, mask = selected_call(variant, dice, *shape)
        else:
            mask = draw_mask(variant, dice, batch, heads, queries, keys) if variant.mask else None
            function, v = sparse_call(variant, dice, keys, v) if variant.entry == "sparse" else (clearattn.attention, v)
            function = function if variant.additive else partial(function, attn_mask=mask)
    if mask is not None:
        visible = (mask > -torch.inf if variant.additive else mask).expand(batch, heads, -1, -1).any(2)
        hidden = ~visible.unflatten(1, (key_heads, -1)).any(2)[..., None]
        k, v = (x.masked_fill(hidden, dice.choice((torch.nan, torch.inf, 6e4))) for x in (k, v))
    inputs = [x if is_tight else lay_out(x, dice, variant.misaligned) for x in (q, k, v)] + [mask] * variant.additive
    layout = dice.choice(("HND", "NHD"))

    def attend(q, k, v, *bias):
        turn = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
        options = shared | {"layout": layout, "precision": variant.precision, "return_lse": variant.with_lse}
        result = function(turn(q), turn(k), turn(v), *bias, **options)
        return (turn(result[0]), result[1]) if variant.with_lse else (turn(result),)

    def define(q, k, v, bias=mask):
        bias = None if bias is None else bias.to(q.device)
        return attention_by_definition(q, k, v, bias, **shared)[: 1 + variant.with_lse]

    return Call(
        inputs, attend, define, f"{batch} x {heads} heads ({key_heads} for keys), {queries} x {keys} tokens {band}"
    )
