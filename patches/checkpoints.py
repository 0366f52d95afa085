"""Have `torch.utils.checkpoint` recompute a function in the context that its forward pass ran in.

Checkpointing restores autocast and the random state but no function mode, and offers no hook to the code that runs
inside it. So the open checkpoints are found on the call stack.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

from torch.utils import checkpoint as host

Context = Callable[[], AbstractContextManager[Any]]


class Checkpoint(NamedTuple):
    """Where torch keeps the function that it will call to recompute."""

    owner: Any
    attribute: str


class _InContext(NamedTuple):
    function: Callable[..., Any]
    context: Context

    def __call__(self, *args: Any) -> Any:
        with self.context():
            return self.function(*args)


def open_checkpoints() -> Iterator[Checkpoint]:
    """Those whose forward pass is running on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(host):
            if frame.f_code is host.CheckpointFunction.forward.__code__:
                yield Checkpoint(frame.f_locals["ctx"], "run_function")
            elif (generator := frame.f_locals.get("gen")) and (state := generator.gi_frame.f_locals.get("new_frame")):
                yield Checkpoint(state, "recompute_fn")
        frame = frame.f_back


def recompute_in(checkpoint: Checkpoint, context: Context) -> None:
    """The first context given to a checkpoint stays."""
    function = getattr(*checkpoint)
    if not isinstance(function, _InContext):
        setattr(*checkpoint, _InContext(function, context))
