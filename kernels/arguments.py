"""The arguments that every kernel takes: `(buffers, sizes, layer, C)`, with `C` the compile-time `Config`.

In place of `layer`, the backward kernels take `grads`, and those that plan a sparse call take `plan`. The Hopper
kernels also take tensor descriptors.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .constants import SKETCH, STRIP_ROWS


class Buffers(NamedTuple):
    """Pointers. One that a call does not use may point anywhere."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    mask: Any
    q_lens: Any  # cumulative, when sequences are packed
    kv_lens: Any
    tally: Any
    skipped: Any  # for each block of rows of a sparse call, two bits to a summary: the halves of its run that it skips
    piece_lists: Any  # the pieces that it computes exactly
    row_order: Any  # where each regrouped row belongs in the output
    # The rest is scratch memory, laid out by `workspace.py`.
    key_used: Any
    ranges: Any  # for float16 gradients: the largest row of dO, of V and of d_lse that each key head meets
    best_bias: Any
    tile_kinds: Any
    tile_lists: Any
    k_tiles: Any
    v_tiles: Any
    v_sums: Any
    tile_scales: Any
    channel_stats: Any
    probe_out: Any
    probe_lse: Any
    row_risk: Any
    evidence: Any
    row_lists: Any
    row_stats: Any
    dq_sums: Any


class Strides(NamedTuple):
    """In elements; 0 along an axis that broadcasts. A mask's last two axes are queries and keys."""

    batch: Any
    head: Any
    token: Any
    channel: Any


class Sizes(NamedTuple):
    """Run-time numbers. No kernel is specialised on their values, so a new length compiles nothing."""

    q: Strides
    k: Strides
    v: Strides
    out: Strides
    mask: Strides
    scale: Any
    error_limit: Any  # the estimated error at which the guard redoes a head
    batch: Any
    heads: Any
    group: Any  # query heads per key head
    queries: Any  # over all sequences, when they are packed
    keys: Any
    mask_keys: Any  # `keys` again, known to be a multiple of 16 when the mask is aligned
    left: Any  # how far before and after its own position a query sees
    right: Any
    plan_batch: Any  # the batch items and heads that have tile lists of their own: all, or 1
    plan_heads: Any
    key_slots: Any  # quantised tiles per key head, over the whole batch
    tile_stride: Any  # programs that share one head's tiles in the quantising pass
    shares: Any  # programs to a head in the guard's probe, the repair and for few keys; or to a tile's gradients
    narrow_heads: Any  # trailing heads that the Hopper kernel cuts into shorter row blocks
    narrow_rows: Any
    bias_batch: Any  # the batch items and heads that the gradient of the bias has: all, or 1
    bias_heads: Any
    summaries: Any  # in a sparse call, the places for summary tokens before the keys


class Gradients(NamedTuple):
    """What the backward kernels need on top."""

    d_out: Any
    d_lse: Any
    dq: Any
    dk: Any
    dv: Any
    d_bias: Any
    choosers: Any  # for selected blocks: the queries that chose each block, in order
    first_choosers: Any  # and where each block's begin
    out_strides: Strides  # the saved output may have been moved and brought back
    d_out_strides: Strides
    dq_strides: Strides
    dk_strides: Strides  # where programs share a tile of keys, each has a batch of its own
    dv_strides: Strides
    d_bias_strides: Strides


class Plan(NamedTuple):
    """What the kernels that plan a sparse call need on top."""

    key_order: Any
    query_order: Any
    plain_keys: Any  # how many of each batch item's keys, from the start of the order, may be skipped
    bases: Any
    features: Any
    marks: Any
    q_copy: Any
    k_copy: Any
    v_copy: Any
    q_centres: Any
    k_centres: Any
    mean_queries: Any
    entropies: Any  # of the weights that made each piece's centre
    scores: Any
    lengths: Any  # of each batch item's copy of the keys, summaries included
    density: Any


@dataclass(frozen=True)
class Config:
    """Everything a compiled kernel depends on."""

    dtype: str  # "fp16" or "bf16"
    head_size: int
    value_size: int
    block_d: int
    block_v: int
    pv: str = "exact"  # "exact" keeps Q.K in 16 bits too; "bf16", "int8" and "fp8" follow an INT8 Q.K
    hopper: bool = False
    rtx: bool = False
    block_m: int = 64
    block_n: int = 64
    tile_parts: int = 1  # the 16-bit loop takes each tile of keys in this many steps
    plan_rows: int = 64  # query rows that share a tile list
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    single_tile: bool = False  # all keys fit one tile, so there is no loop
    held_keys: int = 0  # up to this many keys stay loaded while the queries stream past
    overlap_launches: bool = False
    v_in_place: bool = False
    mask: str = ""  # its element type, if there is one; "u8" is boolean
    mask_has_rows: bool = False
    mask_strided: bool = False  # its keys are not next to each other
    mask_aligned: bool = False
    block_rows: int = 1  # the queries and keys that one entry of the mask stands for
    block_keys: int = 1
    grain: int = 1  # with a block mask, the side of the squares in which it is surveyed
    selected: int = 0  # if each query lists its blocks, the query heads to a key head: they form a block of rows
    banded: bool = False  # causal or windowed
    has_q_lens: bool = False
    has_kv_lens: bool = False
    packed: bool = False
    with_lse: bool = False
    aligned: bool = True  # rows of q, k and v are contiguous and start on 16 bytes
    negative_scale: bool = False
    after_torch: bool = False  # torch computes the output, and the kernel redoes only rows that it got wrong
    row_step: int = 0  # in the backward pass, the rows that a tile of keys takes at a time
    one_sweep: bool = False  # the Hopper kernel computes all three gradients
    shared_tiles: bool = False  # several programs share those rows, and each stores its part in float32
    score_parts: int = 1  # dQ takes dS in this many 16-bit parts, as a sharp row's terms nearly cancel
    bias_gradient: str = ""  # "rows" if it is wanted for each query, "keys" if summed over them
    piece: int = 0  # in a sparse call, the keys that are computed or skipped together
    regrouped: bool = False
    planning: str = ""  # whether the plan orders queries and keys "together" or "apart", or leaves them "in order"
    halving: str = ""  # where programs share a split, whether this launch has them "mark" its tokens or "move" them
    side: str = ""  # the tokens that a kernel orders: "keys", "queries" or "both"

    # What the kernels that read only a few of these depend on.
    EVIDENCE_FIELDS: ClassVar = (
        "dtype",
        "value_size",
        "block_v",
        "overlap_launches",
        "mask",
        "mask_has_rows",
        "grain",
        "regrouped",
        "banded",
        "has_q_lens",
        "has_kv_lens",
        "packed",
    )
    MASK_FIELDS: ClassVar = (
        "block_n",
        "plan_rows",
        "mask",
        "mask_has_rows",
        "mask_strided",
        "mask_aligned",
        "block_rows",
        "block_keys",
        "grain",
        "banded",
        "has_q_lens",
        "has_kv_lens",
    )

    @property
    def plan_per_row(self) -> bool:
        """Whether the mask, with the band, shows different keys to different queries."""
        return self.mask != "" and self.keys_vary_by_row

    @property
    def can_have_empty_rows(self) -> bool:
        return self.mask != "" or self.banded or self.has_q_lens or self.has_kv_lens or self.selected > 0

    @property
    def partial_stages(self) -> int:
        """A loop over partial tiles is pipelined only where there can be many."""
        return (
            self.stages if (self.mask_has_rows and not self.tiles_fit_blocks) or self.additive or self.selected else 1
        )

    @property
    def tiles_fit_blocks(self) -> bool:
        """Whether each tile lies within one block of a block mask, so that a listed one needs only the band."""
        return self.block_rows % self.plan_rows == 0 and self.block_keys % self.block_n == 0

    @property
    def tail_first(self) -> bool:
        """In the 16-bit Hopper loop, a first tile and a partial one both need a maximum: this makes them one."""
        return self.pv == "exact" and self.dtype == "bf16" and not (self.mask or self.banded)

    @property
    def signed_weights(self) -> bool:
        """Whether INT8 weights are stored less 128, which V's column sums have to make up for."""
        return self.pv == "int8" and not self.rtx

    @property
    def features(self) -> int:
        return SKETCH * (1 + (self.side == "both"))

    @property
    def pieces(self) -> int:
        """How many the Hopper kernel joins into one tile."""
        return self.block_n // (self.piece or self.block_n)

    @property
    def strip_rows(self) -> int:
        """The rows of a mask that one program surveys, if it has a plan for each row."""
        return STRIP_ROWS if self.grain == 1 else self.grain

    @property
    def keys_vary_by_row(self) -> bool:
        return self.mask_has_rows or self.banded

    @property
    def additive(self) -> bool:
        return self.mask not in ("", "u8")
