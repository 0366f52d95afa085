"""ClearAttention: 8-bit attention that is right at every length and mask."""

from .ops.attention import attention, attention_varlen
from .ops.blocks import block_attention, selected_attention
from .ops.native_sparse import native_sparse_attention
from .ops.report import report
from .ops.sparse import sparse_attention
from .patches.diffusers import AttnProcessor, apply, remove
from .patches.sage import sageattn, sageattn_varlen
from .patches.sdpa import patched

__all__ = [
    "AttnProcessor",
    "apply",
    "attention",
    "attention_varlen",
    "block_attention",
    "native_sparse_attention",
    "patched",
    "remove",
    "report",
    "sageattn",
    "sageattn_varlen",
    "selected_attention",
    "sparse_attention",
]

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> object:
    """Called by ComfyUI, the only place where the nodes' imports resolve."""
    from .nodes.extension import ClearAttentionExtension

    return ClearAttentionExtension()
