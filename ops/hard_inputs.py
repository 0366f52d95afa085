"""Inputs that break 8-bit attention, for the `accuracy` command and the property test of the error bounds.

Each kind changes Gaussian Q, K and V in place. A strength of 1 is its usual form; most factors are raised to the
strength, so that weaker and stronger forms land on both sides of the point where 8 bits stop being enough.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from .reference import head_errors


@dataclass
class Inputs:
    """Float64 (batch, heads, tokens, size) tensors on their way to becoming `dtype`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dtype: torch.dtype
    generator: torch.Generator

    def pick(self, tensor: torch.Tensor, axis: int, count: int) -> torch.Tensor:
        return torch.randperm(tensor.shape[axis], generator=self.generator)[:count]

    def gaussian(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator).double()


def gaussian(x: Inputs, strength: float) -> None:
    """Standard normal values, as they start."""


def heavy_tails(x: Inputs, strength: float) -> None:
    for tensor in (x.q, x.k, x.v):
        tensor *= (0.7 * strength * x.gaussian(*tensor.shape)).exp()


def duplicated_keys(x: Inputs, strength: float) -> None:
    """Few distinct keys, as in a flat background: their rounding errors add up instead of averaging out."""
    distinct = max(2, round(64 / 8**strength))
    x.k = 2 * x.k[:, :, x.pick(x.k, 2, x.k.shape[2]) % distinct]


def matching_keys(x: Inputs, strength: float) -> None:
    """Every query is close to one key, as where each token mostly attends to itself."""
    keys = x.k.repeat_interleave(x.q.shape[1] // x.k.shape[1], 1)
    x.q += 0.7 * strength * keys[:, :, torch.arange(x.q.shape[2]) % keys.shape[2]]


def sharp_logits(x: Inputs, strength: float) -> None:
    x.q *= 30**strength


def huge_query_rows(x: Inputs, strength: float) -> None:
    """A few rows carry most of the output's norm, and a guard that samples rows is likely to miss them."""
    x.q[:, :, x.pick(x.q, 2, 3)] *= 50**strength


def near_flat(x: Inputs, strength: float) -> None:
    x.q /= 30**strength


def k_outlier_channels(x: Inputs, strength: float) -> None:
    x.k[..., x.pick(x.k, 3, 4)] *= 50**strength


def opposed_channels(x: Inputs, strength: float) -> None:
    channels = x.pick(x.k, 3, 4)
    x.k[..., channels] *= 50**strength
    x.q[..., channels] /= 50**strength


def huge_key(x: Inputs, strength: float) -> None:
    x.k[:, :, x.pick(x.k, 2, 1)] *= 100**strength


def huge_value(x: Inputs, strength: float) -> None:
    x.v[:, :, x.pick(x.v, 2, 1)] *= 300**strength


def sink(x: Inputs, strength: float) -> None:
    """One key with a small value takes nearly all the weight, so the output is made of a flat tail's tiny weights."""
    key, channel = x.pick(x.k, 2, 1), x.pick(x.k, 3, 1)
    tokens, size = x.k.shape[2:]
    logit = torch.tensor(tokens).log().item() + 2 * strength
    x.q *= 0.5
    x.k[..., channel] = 0
    x.k[:, :, key] = 0
    x.q[..., channel] = x.k[:, :, key, channel] = (logit * size**0.5) ** 0.5
    x.v[:, :, key] /= 100


def k_offset(x: Inputs, strength: float) -> None:
    x.k[..., x.pick(x.k, 3, 4)] += 500**strength


def q_offset(x: Inputs, strength: float) -> None:
    x.q[..., x.pick(x.q, 3, 4)] += 20**strength


def centred_values(x: Inputs, strength: float) -> None:
    """Nearly flat weights on values that sum to zero: the output is what little does not cancel."""
    x.q /= 3**strength
    x.v -= x.v.mean(2, keepdim=True)


def v_offset(x: Inputs, strength: float) -> None:
    x.v += 100**strength * x.gaussian(x.v.shape[3])


def zero_channels(x: Inputs, strength: float) -> None:
    for tensor in (x.q, x.k, x.v):
        tensor[..., x.pick(tensor, 3, 2)] = 0


def zero_q(x: Inputs, strength: float) -> None:
    x.q.zero_()


def zero_k(x: Inputs, strength: float) -> None:
    x.k.zero_()


def zero_v(x: Inputs, strength: float) -> None:
    x.v.zero_()


def _raise_to_largest(tensor: torch.Tensor, dtype: torch.dtype, strength: float) -> float:
    """At a strength of 1 or more the largest element becomes the dtype's largest number. Returns the factor."""
    factor = torch.finfo(dtype).max ** min(strength, 1) / (tensor.abs().max().item() or 1)
    tensor *= factor
    return factor


def largest_q_smallest_k(x: Inputs, strength: float) -> None:
    x.k /= _raise_to_largest(x.q, x.dtype, strength)


def largest_k_smallest_q(x: Inputs, strength: float) -> None:
    x.q /= _raise_to_largest(x.k, x.dtype, strength)


def largest_scores(x: Inputs, strength: float) -> None:
    """In bfloat16 the products overflow float32."""
    _raise_to_largest(x.q, x.dtype, strength)
    _raise_to_largest(x.k, x.dtype, strength)


def largest_values(x: Inputs, strength: float) -> None:
    _raise_to_largest(x.v, x.dtype, strength)


def smallest_values(x: Inputs, strength: float) -> None:
    """Outputs near the smallest normal number; above a strength of 1, V itself becomes subnormal."""
    size = torch.finfo(x.dtype).tiny * 2 ** (7 - 20 * max(0, strength - 1))
    x.v *= size / (x.v.square().mean().sqrt().item() or 1)


# In the order of application: the shape of the distribution, then outliers, offsets, zeros and range.
KINDS: dict[str, Callable[[Inputs, float], None]] = {
    kind.__name__.replace("_", "-"): kind
    for kind in (
        gaussian,
        heavy_tails,
        duplicated_keys,
        matching_keys,
        sharp_logits,
        huge_query_rows,
        near_flat,
        k_outlier_channels,
        opposed_channels,
        huge_key,
        huge_value,
        sink,
        k_offset,
        q_offset,
        centred_values,
        v_offset,
        zero_channels,
        zero_q,
        zero_k,
        zero_v,
        largest_q_smallest_k,
        largest_k_smallest_q,
        largest_scores,
        largest_values,
        smallest_values,
    )
}


def hard_inputs(
    recipe: Mapping[str, float],
    q_shape: tuple[int, ...],
    kv_shape: tuple[int, ...],
    dtype: torch.dtype,
    seed: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Finite Q, K and V with each kind of `recipe` at its strength. Made on the CPU, so a seed repeats anywhere."""
    if unknown := [name for name in recipe if name not in KINDS]:
        raise ValueError(f"recipe names {unknown[0]!r}, which is not one of {', '.join(KINDS)}")
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (torch.randn(shape, generator=generator).double() for shape in (q_shape, kv_shape, kv_shape))
    x = Inputs(q, k, v, dtype, generator)
    for name, kind in KINDS.items():
        if name in recipe:
            kind(x, recipe[name])
    largest = torch.finfo(dtype).max
    q, k, v = (tensor.clamp_(-largest, largest).to(dtype) for tensor in (x.q, x.k, x.v))
    return q, k, v


def underflow_errors(reference: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each head's error from only rounding its subnormal outputs to `dtype`, which no kernel can avoid.

    It is added to the bound, and is nil for outputs of ordinary size.
    """
    subnormal = reference.abs() < torch.finfo(dtype).tiny
    return head_errors(torch.where(subnormal, reference.to(dtype).double(), reference), reference)
