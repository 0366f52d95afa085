"""Describe each token in a few numbers, such that tokens which attend or are attended to alike lie close together.

The numbers are a token's logits along the main directions of the other side's tokens, found from a sample.
"""

import triton
import triton.language as tl

from . import constants
from .arguments import Buffers, Plan, Sizes
from .heads import Head, head_number, kv_number, load_keys, load_queries, open_head
from .numerics import dot16, follow_previous_kernel, is_finite, narrow, widen
from .statistics import sample_queries, spread_over

SKETCH = tl.constexpr(constants.SKETCH)
SAMPLES = tl.constexpr(512)
# In an order that both share, a query's sketch counts this much beside its key's, which the summaries depend on too.
QUERY_WEIGHT = tl.constexpr(0.6)


@triton.jit
def basis_pointers(
    sizes: Sizes, plan: Plan, at: Head, OF_KEYS: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """To the matrix that sketches one side, and to the sketch of that side's centre."""
    start = plan.bases + (2 * kv_number(sizes, at) + OF_KEYS) * ((C.block_d + 1) * SKETCH) + tl.arange(0, SKETCH)
    return start[None, :] + tl.arange(0, C.block_d)[:, None] * SKETCH, start + C.block_d * SKETCH


@triton.jit
def sample(
    buffers: Buffers,
    sizes: Sizes,
    plan: Plan,
    at: Head,
    first: tl.tensor,
    ROWS: tl.constexpr,
    OF_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """`ROWS` of the `SAMPLES` queries or plain keys, from all along the sequence."""
    span = tl.load(plan.plain_keys + at.batch) if OF_KEYS else at.q_len
    places = tl.minimum(spread_over(span, ROWS) + first // ROWS * (span // SAMPLES + 1), span - 1)
    if OF_KEYS:
        keys = tl.load(plan.key_order + kv_number(sizes, at) * sizes.keys + places, places >= 0, 0)
        x = widen(load_keys(buffers, sizes, at, 0, keys, places >= 0, C))
    else:
        x = widen(sample_queries(buffers, sizes, at, places, C))
    return tl.where(is_finite(x), x, 0.0)


@triton.jit
def whitening(gram: tl.tensor) -> tl.tensor:
    """Gram-Schmidt: the matrix that makes vectors with these inner products orthonormal. It drops dependent ones."""
    places = tl.arange(0, SKETCH)
    is_diagonal = places[:, None] == places[None, :]
    least = tl.sum(tl.where(is_diagonal, gram, 0.0), 0) * 1e-5
    mix = is_diagonal.to(tl.float32)
    for step in range(SKETCH):
        here = places == step
        row = tl.sum(tl.where(here[:, None], gram, 0.0), 0)
        inverse = tl.sum(tl.where(here & (row > least), 1 / row, 0.0), 0)
        overlap = tl.where(places > step, row * inverse, 0.0)[None, :]
        column = tl.sum(tl.where(here[None, :], mix, 0.0), 1)[:, None]
        mix = tl.where(here[None, :], column * tl.sqrt(inverse), mix - column * overlap)
        gram -= tl.sum(tl.where(here[None, :], gram, 0.0), 1)[:, None] * overlap
    return mix


@triton.jit
def refine_basis(
    buffers: Buffers,
    sizes: Sizes,
    plan: Plan,
    at: Head,
    basis: tl.tensor,
    centre: tl.tensor,
    OF_KEYS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Half a step of subspace iteration: from a basis that sketches one side to one that sketches the other."""
    turned = tl.zeros([C.block_d, SKETCH], tl.float32)
    gram = tl.zeros([SKETCH, SKETCH], tl.float32)
    for first in range(0, SAMPLES, C.block_m):
        x = narrow(sample(buffers, sizes, plan, at, first, C.block_m, OF_KEYS, C) - centre[None, :], tl.bfloat16)
        logits = narrow(dot16(x, narrow(basis, tl.bfloat16)), tl.bfloat16)
        turned = dot16(tl.trans(x), logits, turned)
        gram = dot16(tl.trans(logits), logits, gram)
    basis = tl.dot(turned, whitening(gram), input_precision="ieee")
    return basis / tl.max(tl.abs(basis))


@triton.jit
def store_basis(
    sizes: Sizes, plan: Plan, at: Head, basis: tl.tensor, centre: tl.tensor, OF_KEYS: tl.constexpr, C: tl.constexpr
) -> None:
    matrix, offset = basis_pointers(sizes, plan, at, OF_KEYS, C)
    basis = widen(narrow(basis, plan.k_copy.dtype.element_ty))
    tl.store(matrix, basis)
    tl.store(offset, tl.sum(basis * centre[:, None], 0))


@triton.jit
def fit_bases(buffers: Buffers, sizes: Sizes, plan: Plan, at: Head, q_centre: tl.tensor, C: tl.constexpr) -> None:
    """Softmax ignores the keys' centre, but the queries' centre does tell keys apart."""
    k_centre = tl.sum(sample(buffers, sizes, plan, at, 0, C.block_m, True, C), 0) / C.block_m
    basis = tl.trans(sample(buffers, sizes, plan, at, 0, SKETCH, True, C) - k_centre[None, :])
    basis = refine_basis(buffers, sizes, plan, at, basis, q_centre * 0, False, C)
    basis = refine_basis(buffers, sizes, plan, at, basis, k_centre, True, C)
    store_basis(sizes, plan, at, basis, q_centre, False, C)
    store_basis(
        sizes, plan, at, refine_basis(buffers, sizes, plan, at, basis, q_centre * 0, False, C), k_centre, True, C
    )


@triton.jit
def study_heads(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """For one key head: the mean of its queries, and if tokens are to be regrouped, the bases of their sketches."""
    follow_previous_kernel(C)
    first_head = tl.program_id(0) * sizes.group
    at = open_head(buffers, sizes, first_head // sizes.heads, first_head % sizes.heads, C)
    q_centre = tl.sum(sample(buffers, sizes, plan, at, 0, C.block_m, False, C) / C.block_m, 0)
    pointers = plan.mean_queries + kv_number(sizes, at) * C.block_d + tl.arange(0, C.block_d)
    tl.store(pointers, narrow(q_centre, pointers.dtype.element_ty))
    if C.regrouped:
        fit_bases(buffers, sizes, plan, at, q_centre, C)


@triton.jit
def sketch(sizes: Sizes, plan: Plan, at: Head, x: tl.tensor, OF_KEYS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Of one length, as directions group better than positions; zero for a token that is not finite."""
    matrix, offset = basis_pointers(sizes, plan, at, OF_KEYS, C)
    features = dot16(x, narrow(tl.load(matrix), x.dtype)) - tl.load(offset)[None, :]
    features *= (tl.rsqrt(tl.sum(features * features, 1)) * (1.0 if OF_KEYS else QUERY_WEIGHT))[:, None]
    return tl.where(is_finite(features), features, 0.0).to(tl.float16)


@triton.jit
def sketch_tokens(buffers: Buffers, sizes: Sizes, plan: Plan, C: tl.constexpr) -> None:
    """One block of one head's keys or queries, or of both side by side."""
    follow_previous_kernel(C)
    length = sizes.queries if C.side == "queries" else sizes.keys
    blocks = tl.cdiv(length, C.block_m)
    head = tl.program_id(0) // blocks * (1 if C.side == "queries" else sizes.group)
    at = open_head(buffers, sizes, head // sizes.heads, head % sizes.heads, C)
    tokens = tl.program_id(0) % blocks * C.block_m + tl.arange(0, C.block_m)
    plane = head_number(sizes, at) if C.side == "queries" else kv_number(sizes, at)
    pointers = plan.features + (plane * length + tokens)[:, None] * C.features + tl.arange(0, SKETCH)[None, :]
    if C.side != "queries":
        k = load_keys(buffers, sizes, at, 0, tokens, tokens < length, C)
        tl.store(pointers, sketch(sizes, plan, at, k, True, C), (tokens < length)[:, None])
    if C.side != "keys":
        q = load_queries(buffers, sizes, at, tokens, C)
        tl.store(pointers + (C.features - SKETCH), sketch(sizes, plan, at, q, False, C), (tokens < length)[:, None])
