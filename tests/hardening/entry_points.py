"""Every public function in one form, so that an input which breaks other kernels is tried on each, backward too."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import clearattn
import torch
from clearattn.ops.precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from clearattn.ops.reference import head_errors, reference_attention
from harness import DEVICE

ON_GPU = DEVICE.type == "cuda"


def dense(q, k):
    return clearattn.attention, lambda: None


def blocks(q, k):
    """A chequerboard of 128-token blocks, and the last block of keys."""
    row, key = (torch.arange(x.shape[2], device=q.device) // 128 for x in (q, k))
    rows, columns = (torch.arange(-(-x.shape[2] // 128), device=q.device) for x in (q, k))
    kept = ((rows[:, None] + columns) % 2 == 0) | (columns == len(columns) - 1)
    return partial(clearattn.block_attention, block_mask=kept, block_size=128), lambda: kept[row][:, key]


def selected(q, k):
    """Each query lists the last block of 64 keys, one that moves with the query, and none."""
    row, key = torch.arange(q.shape[2], device=q.device), torch.arange(k.shape[2], device=q.device) // 64
    count = -(-k.shape[2] // 64)
    listed = torch.stack([torch.full_like(row, count - 1), row * 7 % count, torch.full_like(row, -1)], 1)
    indices = listed.expand(*k.shape[:2], -1, -1)
    attend = partial(clearattn.selected_attention, block_indices=indices, block_size=64, is_causal=False)
    return attend, lambda: (listed[:, :1] == key) | (listed[:, 1:2] == key)


def sparse(q, k):
    """So dense that no key is skipped: all is still regrouped, copied and listed, and the answer is known."""
    return partial(clearattn.sparse_attention, density=0.999999), lambda: None


class EntryPoint(NamedTuple):
    # From q and k: a function of q, k and v, and one that gives the mask which says the same to the reference.
    pattern: Callable
    precision: str
    route: str
    has_backward: bool = True

    def upstream(self, q, v):
        """A gradient for the output, if there is a backward pass."""
        return gaussian(*q.shape[:3], v.shape[3], dtype=q.dtype, seed=9).to(q.device) if self.has_backward else None

    def bind(self, q, k, **options):
        return partial(self.pattern(q, k)[0], precision=self.precision, **options)


ENTRY_POINTS = {
    "exact": EntryPoint(dense, "exact", "exact"),
    "int8": EntryPoint(dense, "int8", "int8"),
    "blocks": EntryPoint(blocks, "int8", "int8"),
    "selected": EntryPoint(selected, "exact", "exact"),
    "sparse": EntryPoint(sparse, "int8", "sparse", has_backward=False),
}


def gaussian(*shape, dtype=torch.bfloat16, seed=0):
    """Made on the device, since some hold gigabytes."""
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(seed), device=DEVICE, dtype=dtype)


def gaussian_qkv(batch, heads, queries, keys, size=128, dtype=torch.bfloat16):
    return [gaussian(batch, heads, n, size, dtype=dtype, seed=seed) for seed, n in enumerate((queries, keys, keys))]


def both_passes(attend, inputs, upstream):
    """The output, then the gradients of q, k and v if there is an `upstream` one."""
    if upstream is None:
        return (attend(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def assert_served(entry):
    ran = clearattn.report()
    assert not ran.fallbacks and any(route.startswith(entry.route) for route in ran.routes), ran
    assert ran.routes["backward (16-bit)"] or not entry.has_backward, ran


def check(entry, q, k, v, *, last_head_only=False, compared="oqkv", fallback=None, **options):
    """Both passes, against float64. Our kernels must serve them, or else torch for the reason `fallback`.

    `compared` names the results that are not zero by definition, and so have a relative error.
    """
    part = (slice(-1, None),) * 2 if last_head_only else ...
    before, upstream = [x[part].clone() for x in (q, k, v)], entry.upstream(q, v)
    clearattn.report(reset=True)
    results = both_passes(entry.bind(q, k, **options), (q, k, v), upstream)
    if fallback:
        ran = clearattn.report()
        assert not ran.calls and [fallback in reason for reason in ran.fallbacks] == [True], ran
    else:
        assert_served(entry)
    assert all(torch.equal(was, x[part]) for was, x in zip(before, (q, k, v), strict=True)), "an input changed"

    define = partial(reference_attention, attn_mask=entry.pattern(q, k)[1](), **options)
    expected = both_passes(define, [x.double() for x in before], None if upstream is None else upstream[part].double())
    for name, found, wanted in zip("oqkv"[: len(results)], results, expected, strict=True):
        assert (found.dtype, found.device) == (q.dtype, q.device) and found.isfinite().all(), name
        error = head_errors(found[part], wanted).max().item()
        bound = (ERROR_BOUNDS if name == "o" else GRADIENT_BOUNDS)[entry.precision]
        assert name not in compared or error <= bound, f"{name}: {error}"
    return results
