"""Tell, before calling our kernels, whether a host's own attention has to serve a call."""

import torch
from torch import Tensor

from ..ops.attention import autocast
from ..ops.support import unserved_reason

# Asking anew would be the largest part of what a host's call costs beyond `attention`.
_served: set[tuple[object, ...]] = set()


def left_to_host_reason(query: Tensor, value: Tensor) -> str | None:
    """Why our kernels cannot run these tensors, or None. Not for compiled code, where our op finds out when it runs."""
    if torch._C._is_any_autocast_enabled():
        query = autocast(query.detach()[:0])
    kind = query.dtype, query.device, query.shape[-1], value.shape[-1]
    if kind in _served:
        return None
    reason = unserved_reason(query, value)
    if reason is None:
        _served.add(kind)
    return reason
