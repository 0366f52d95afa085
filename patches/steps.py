"""Which of a sampler's steps a share of them covers."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple


def parse_share(name: str, share: Any) -> float:
    if isinstance(share, bool) or not isinstance(share, Real):
        raise TypeError(f"{name} must be a number; got {share!r}")
    if not 0 <= float(share) <= 1:
        raise ValueError(f"{name} is a share of the steps, from 0 to 1; got {share}")
    return float(share)


class Step(NamedTuple):
    number: int  # from 0
    total: int

    def _steps_in(self, share: float) -> int:
        return math.ceil(round(share * self.total, 6))

    def is_in_first(self, share: float) -> bool:
        return self.number < self._steps_in(share)

    def is_in_last(self, share: float) -> bool:
        return self.number >= self.total - self._steps_in(share)


def step_at(noise_level: float, schedule: Sequence[float]) -> Step:
    """`schedule` has the falling level at which each step starts. Second-order samplers also call between two."""
    return Step(sum(noise_level <= later * (1 + 1e-5) for later in schedule[1:]), len(schedule))
