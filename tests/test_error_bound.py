"""The promise: any finite input gives finite output within its precision's bound, in every head.

Each test draws inputs for one precision and one (dtype, head size, mask kind), so it compiles few kernels and
pytest-xdist can share the tests out. That makes 40 draws in the interpreter and 2,080 on a GPU. CLEARATTN_DRAWS sets
the draws per test, and CLEARATTN_SEED the first seed.
"""

import os
import random
from dataclasses import dataclass

import clearattn
import pytest
import torch
from clearattn.ops.hard_inputs import KINDS, hard_inputs, underflow_errors
from clearattn.ops.precision import ERROR_BOUNDS
from clearattn.ops.reference import attention_by_definition, head_errors, reference_attention
from clearattn.ops.report import TORCH_IS_FASTER
from clearattn.ops.trial import observe

VARIANTS = {
    "bf16-128-dense": (torch.bfloat16, 128, None),
    "fp16-128-dense": (torch.float16, 128, None),
    "bf16-128-keys": (torch.bfloat16, 128, "keys"),
    "fp16-40-keys": (torch.float16, 40, "keys"),
    "bf16-64-lengths": (torch.bfloat16, 64, "lengths"),
    "bf16-64-bias": (torch.bfloat16, 64, "bias"),
    "fp16-64-causal": (torch.float16, 64, "causal"),
    "fp16-64-window": (torch.float16, 64, "window"),
}


@dataclass
class Draw:
    recipe: dict
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    masking: dict


def draw_sizes(rng, precision, on_gpu):
    """Batch, K/V heads, query heads for each of them, queries and keys."""
    if not on_gpu:
        return 1, 1, rng.choice((1, 2)), rng.randint(2, 150), rng.randint(2, 300)
    # Only large calls get 8 bits from `auto` and `fast`, or the Hopper kernel from `exact`.
    if rng.random() < (0.1 if precision in ("int8", "fp8") else 0.6):
        return 1, 2, 8, rng.randint(2200, 4700), rng.randint(3000, 6000)
    queries, keys = (round(2 ** rng.uniform(least, 11.5)) for least in (3, 4))
    return rng.randint(1, 2), 2, rng.choice((1, 2)), rng.choice((queries, keys)), keys


def draw_masking(rng, mask_kind, q, k, v):
    """The masking arguments. Keys that no query sees are filled with junk, which must have no effect."""
    batch, queries, keys = len(q), q.shape[2], k.shape[2]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if mask_kind == "causal":
        return {"is_causal": True}
    if mask_kind == "window":
        return {"window": (rng.randint(0, keys), rng.randint(0, keys))}
    if mask_kind == "bias":
        bias = torch.randn(batch, 1, queries, keys, generator=generator) * rng.choice((0.3, 3))
        bias[..., torch.rand(keys, generator=generator) < 0.2] = rng.choice((-torch.inf, -10000))
        return {"attn_mask": bias.to(q.dtype)}
    if mask_kind is None:
        return {}
    lengths = torch.randint(1, keys + 1, (batch,), generator=generator)
    visible = torch.arange(keys) < lengths[:, None]
    if mask_kind == "keys":
        visible &= torch.rand(batch, keys, generator=generator) >= rng.choice((0, 0.3))
        visible = visible.roll(rng.choice((0, rng.randrange(keys))), 1)
    junk = rng.choice((1000, torch.finfo(k.dtype).max, torch.nan))
    for tensor in (k, v):
        tensor.masked_fill_(~visible[:, None, :, None], junk)
    return {"attn_mask": visible[:, None, None]} if mask_kind == "keys" else {"kv_lens": lengths}


def draw(precision, variant, seed, device):
    dtype, head_size, mask_kind = VARIANTS[variant]
    rng = random.Random(f"{precision} {variant} {seed}")
    recipe = {kind: round(rng.uniform(0.2, 1.3), 2) for kind in rng.sample(list(KINDS), rng.choice((1, 2, 2, 3)))}
    batch, kv_heads, group, queries, keys = draw_sizes(rng, precision, device.type == "cuda")
    q_shape, kv_shape = (batch, kv_heads * group, queries, head_size), (batch, kv_heads, keys, head_size)
    q, k, v = hard_inputs(recipe, q_shape, kv_shape, dtype, rng.getrandbits(32))
    masking = draw_masking(rng, mask_kind, q, k, v)
    masking = {name: value.to(device) if torch.is_tensor(value) else value for name, value in masking.items()}
    return Draw(recipe, q.to(device), k.to(device), v.to(device), masking)


def broken_promise(x, precision):
    """What is wrong with the result for this draw, or None."""
    out, ran = observe(lambda: clearattn.attention(x.q, x.k, x.v, precision=precision, **x.masking))
    route = "" if precision in ("auto", "fast") else precision
    chose_torch = not route and list(ran.fallbacks) == [TORCH_IS_FASTER]
    if not chose_torch and (ran.fallbacks or not any(name.startswith(route) for name in ran.routes)):
        return f"our kernel did not run: {ran}"
    reference = reference_attention(x.q, x.k, x.v, **x.masking)
    errors = head_errors(out, reference)
    # Subnormal outputs cannot be stored to within the bound by anyone, so that much rounding is allowed on top.
    if (errors <= ERROR_BOUNDS[precision] + underflow_errors(reference, out.dtype)).all():
        return None
    plain = attention_by_definition(x.q, x.k, x.v, dtype=torch.float32, **x.masking)[0].to(out.dtype)
    return (
        f"error {errors.max():.4g} (plain float32 attention: {head_errors(plain, reference).max():.2g}), "
        f"{next(iter(ran.routes), 'torch').split()[0]} route, guard redid {ran.guarded_heads} of {ran.quantised_heads}"
    )


@pytest.mark.parametrize("precision", ERROR_BOUNDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_head_is_within_the_bound(precision, variant, device):
    on_gpu = device.type == "cuda"
    if precision == "fp8" and on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this GPU has no FP8")
    first, count = int(os.getenv("CLEARATTN_SEED", 0)), int(os.getenv("CLEARATTN_DRAWS", 52 if on_gpu else 1))
    failures = []
    for seed in range(first, first + count):
        x = draw(precision, variant, seed, device)
        name = f"{precision} {variant} seed {seed}: {x.recipe}, q {tuple(x.q.shape)}, {x.k.shape[2]} keys"
        try:
            if problem := broken_promise(x, precision):
                failures.append(f"{name}: {problem}")
        except Exception as error:
            raise AssertionError("\n".join([*failures, f"{name}: raised {type(error).__name__}"])) from error
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {count} draws broke the promise", *failures]), pytrace=False)
    # On data-centre GPUs `auto` and `fast` keep calls with a mask for each row in 16 bits at every size.
    may_never_quantise = precision == "exact" or (precision in ("auto", "fast") and VARIANTS[variant][2] == "bias")
    if on_gpu and count >= 20 and not may_never_quantise:
        # On Hopper they leave narrow heads to its 16-bit kernel.
        wanted = ("INT8", "Hopper") if VARIANTS[variant][1] <= 64 and precision in ("auto", "fast") else ("INT8",)
        assert any(word in route for route in clearattn.report().routes for word in wanted), "no draw was large enough"
