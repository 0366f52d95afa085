"""Sparse attention that needs no training."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch

from .attention import autocast, solve
from .dispatch import cached, is_transformed, needs_gradient, prepare_call
from .problem import Problem, output_geometry
from .report import note_dense
from .routing import strides_of
from .sparse_call import choose_sparse_route
from .traced import OP_NAME, PROBLEM, as_problem, attention_op
from .validation import Lengths, check_label, is_whole, parse_batched, parse_layout

Spans = slice | Sequence[slice] | None

# With fewer queries or keys than this, planning costs about what skipping saves.
GAINFUL_TOKENS = 8192


def sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    density: float = 0.2,
    scale: float | None = None,
    layout: str = "HND",
    kv_lens: Lengths = None,
    conditioning: Spans = None,
    conditioning_queries: Spans = None,
    regroup: bool = True,
    precision: str = "auto",
    label: str = "",
) -> torch.Tensor:
    """An approximation of `attention`: each query computes the keys that matter most to it, and summaries of the rest.

    Args:
        attn_mask: a padding mask, the same for all heads and queries. With any other, the call is dense.
        density: the share of the keys that is computed exactly, in (0, 1]. At 1 the call is dense.
        conditioning: keys that every query computes exactly, on top of `density`: a slice, or a list of slices.
        conditioning_queries: queries that compute every key exactly. By default these are `conditioning` too, if there
            are as many queries as keys.
        regroup: whether to group similar tokens first, which costs a little time and lowers the error a lot.
    """
    check_label(label)
    density, layout = parse_density(density), parse_layout(layout)
    if not isinstance(regroup, bool):
        raise TypeError(f"regroup must be True or False; got {regroup!r}")
    q, k, v = autocast(q), autocast(k), autocast(v)
    problem = parse_batched(q, k, v, attn_mask, False, scale, layout, kv_lens, None, None, precision, False)
    queries, keys = problem.q.shape[2], problem.k.shape[2]
    exact_keys = parse_spans("conditioning", conditioning, keys)
    exact_rows = parse_spans("conditioning_queries", conditioning_queries, queries)
    if conditioning_queries is None and queries == keys:
        exact_rows = exact_keys

    if density == 1 or is_left_dense(problem):
        out = solve(problem, label)[0]
    else:
        attend = sparse_op if torch.compiler.is_compiling() else attend_sparsely
        out = attend(density, exact_keys, exact_rows, regroup, label, *problem[:6], *problem.options)
    return out.transpose(1, 2) if layout == "NHD" else out


def parse_density(density: Any) -> float:
    if isinstance(density, bool) or not isinstance(density, Real):
        raise TypeError(f"density must be a number; got {density!r}")
    if not 0 < float(density) <= 1:
        raise ValueError(f"density must be above 0 and at most 1, such as 0.2 for 20%; got {density}")
    return float(density)


def parse_spans(name: str, spans: Any, tokens: int) -> list[int]:
    """The start and end of each span that holds a token, one after the other."""
    bounds: list[int] = []
    for span in spans if isinstance(spans, list | tuple) else [] if spans is None else [spans]:
        is_slice = isinstance(span, slice) and span.step in (None, 1)
        if not is_slice or not all(bound is None or is_whole(bound) for bound in (span.start, span.stop)):
            raise TypeError(f"{name} must be a slice of tokens with no step, or a list of such slices; got {span!r}")
        start, end = (0 if span.start is None else span.start), (tokens if span.stop is None else span.stop)
        if max(abs(start), abs(end)) > tokens:
            raise ValueError(f"{name} reaches past the {tokens} tokens given; got {span!r}")
        start, end = (bound + tokens if bound < 0 else bound for bound in (start, end))
        bounds += [start, end] if start < end else []
    return bounds


def is_left_dense(problem: Problem) -> bool:
    mask = problem.mask
    if needs_gradient(*problem[:4]) or (not torch.compiler.is_compiling() and is_transformed()):
        note_dense("the inputs need gradients")
    elif mask is not None and any(strides_of(mask.shape, mask.stride())[1:3]):
        note_dense("the mask differs between heads or queries")
    else:
        return False
    return True


def attend_sparsely(
    density: float, exact_keys: list[int], exact_rows: list[int], regroup: bool, label: str, *members: Any
) -> torch.Tensor:
    problem = as_problem(members)
    call = cached(
        problem, ("sparse", regroup), partial(prepare_call, choose=partial(choose_sparse_route, regroup=regroup))
    )
    if isinstance(call, str):
        note_dense(call)
        return attention_op(label, *members)[0]
    out = call(problem, density, exact_keys, label)
    for rows in map(slice, exact_rows[::2], exact_rows[1::2]):
        mask = None if problem.mask is None else problem.mask[:, :, :1]
        out[:, :, rows] = solve(problem._replace(q=problem.q[:, :, rows], mask=mask), label)[0]
    return out


sparse_op = torch.library.custom_op(
    OP_NAME + "_sparse",
    attend_sparsely,
    mutates_args=(),
    schema=f"(float density, SymInt[] exact_keys, SymInt[] exact_rows, bool regroup, str label, {PROBLEM}) -> Tensor",
)


@sparse_op.register_fake
def describe_output(*arguments: Any) -> torch.Tensor:
    problem = as_problem(arguments[5:])
    return problem.q.new_empty_strided(*output_geometry(problem))
