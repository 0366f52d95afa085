"""The list of nodes that ComfyUI loads."""

from comfy_api.latest import ComfyExtension, io

from .attention import ClearAttention
from .check import ClearAttentionCheck
from .report import ClearAttentionReport
from .sparse import ClearAttentionSparse


class ClearAttentionExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ClearAttention, ClearAttentionSparse, ClearAttentionReport, ClearAttentionCheck]
