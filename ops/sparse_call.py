"""Run sparse attention: plan it on the device, then attend to the regrouped copies with the usual kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..kernels import settings
from ..kernels.arguments import Plan
from ..kernels.constants import ABSORBING_BIAS, CENTRE_SLOTS, CHOICE_KEYS, LIST_HEADER, RUN, SKETCH
from ..kernels.settings import Gpu
from ..kernels.workspace import ceil_div
from .choice import eight_bit_arithmetic
from .problem import Problem, output_geometry
from .reference import key_bias
from .report import device_tally, layer_number, record_call
from .routing import Route, base_config, is_broadcast, measure_sizes


class SortedKeys(NamedTuple):
    """Each batch item's plain keys, which may be skipped, then those that are always computed, then the hidden."""

    order: torch.Tensor
    plain: torch.Tensor
    visible: torch.Tensor
    bias: torch.Tensor | None  # in that order


def sort_keys(problem: Problem, conditioning: list[int]) -> SortedKeys:
    """`conditioning` holds the start and end of each span. A key with a bias of its own has no part in a summary."""
    q, k, _, mask, _, kv_lens, _ = problem
    batch, _, keys, _ = k.shape
    if mask is None and kv_lens is None and not conditioning:
        count = torch.full((batch,), keys, dtype=torch.int32, device=k.device)
        return SortedKeys(torch.arange(keys, dtype=torch.int32, device=k.device).expand(batch, -1), count, count, None)
    mask = None if mask is None else mask[:, :1, :1]
    bias = key_bias(q[:, :, :1], k, slice(None), mask, False, kv_lens, None, None, torch.float32)[:, 0, 0].expand(
        batch, -1
    )
    is_plain = (bias == bias.amax(1, keepdim=True)) & (bias > ABSORBING_BIAS)
    for start, end in zip(conditioning[::2], conditioning[1::2], strict=True):
        is_plain[:, start:end] = False
    is_visible = bias != -torch.inf
    order = (is_plain.byte() + is_visible).argsort(dim=1, descending=True, stable=True)
    counts = (flags.sum(1, dtype=torch.int32) for flags in (is_plain, is_visible))
    is_additive = mask is not None and mask.is_floating_point()
    return SortedKeys(order, next(counts), next(counts), bias.gather(1, order) if is_additive else None)


def count_summaries(keys: int) -> int:
    return ceil_div(keys, RUN * CHOICE_KEYS) * CHOICE_KEYS


def copied_problem(problem: Problem, summaries: int, regroup: bool) -> Problem:
    """The shapes that the attention kernels will meet."""
    q, k, v, mask, _, _, options = problem
    length = summaries + k.shape[2]
    k, v = (x.new_empty(*x.shape[:2], length, x.shape[3], device="meta") for x in (k, v))
    bias = (
        k.new_empty(len(k), 1, 1, length, dtype=torch.float32)
        if mask is not None and mask.is_floating_point()
        else None
    )
    return Problem(
        q.new_empty(q.shape, device="meta") if regroup else q, k, v, bias, None, k.new_empty(len(k)), options
    )


def choose_sparse_route(problem: Problem, gpu: Gpu, regroup: bool) -> Route:
    precision = problem.options.precision
    base = replace(base_config(copied_problem(problem, CHOICE_KEYS, regroup)), regrouped=regroup)
    pv = "exact" if precision == "exact" else eight_bit_arithmetic(precision, gpu)
    if pv == "fp8" and precision == "fast" and gpu.gluon == "Hopper":
        pv = "bf16"  # the Hopper kernel joins pieces only of 16-bit values, and is the faster all the same
    if precision in ("auto", "fast") and max(base.block_d, base.block_v) > 128:
        pv = "exact"
    config = settings.sparse_settings(base, gpu, pv, q_is_plain=regroup or not is_broadcast(problem.q))
    summaries = count_summaries(problem.k.shape[2])
    sizes = measure_sizes(copied_problem(problem, summaries, regroup), config, gpu)
    return Route(config, sizes._replace(summaries=summaries))


def shares_order(problem: Problem) -> bool:
    """One order for queries and keys keeps a block of rows in step with its own keys, and costs half."""
    return problem.q.shape[:3] == problem.k.shape[:3]


def planning_route(problem: Problem, route: Route, gpu: Gpu) -> Route:
    unmasked = problem._replace(mask=None, kv_lens=None)
    config = replace(
        base_config(unmasked),
        planning=("together" if shares_order(problem) else "apart") if route.config.regrouped else "in order",
        has_kv_lens=True,
        negative_scale=False,
        overlap_launches=gpu.overlaps_launches,
        **{name: getattr(route.config, name) for name in ("plan_rows", "piece", "regrouped")},
    )
    return Route(config, measure_sizes(unmasked, config, gpu)._replace(summaries=route.sizes.summaries))


class SparseCall:
    """The kernels, ready for any tensors that have a problem's shapes, strides and alignment."""

    def __init__(self, problem: Problem, route: Route, gpu: Gpu) -> None:
        from ..kernels.pipeline import Pipeline

        planning = planning_route(problem, route, gpu)
        self.config, self.summaries = planning.config, route.sizes.summaries
        self.planning, self.pipeline = (Pipeline(*stage, gpu, problem.q.device) for stage in (planning, route))
        self.entry = route.name, planning.shape

    def __call__(self, problem: Problem, density: float, conditioning: list[int], label: str) -> torch.Tensor:
        record_call(self.entry)
        return self.compute(problem, density, conditioning, device_tally(problem.q.device), layer_number(label))

    def make_plan(self, problem: Problem, keys: SortedKeys, blocks: int, pieces: int, density: float) -> Plan:
        q, k, v = problem[:3]
        (batch, heads, queries, _), (_, kv_heads, length, _) = q.shape, k.shape
        key_order = query_order = k.new_empty(k.shape[:3], dtype=torch.int32).copy_(keys.order[:, None])
        if self.config.planning == "apart":
            query_order = torch.arange(queries, dtype=torch.int32, device=q.device).repeat(batch, heads, 1)
        tokens = batch * max(heads * queries, kv_heads * length) if self.config.regrouped else 0
        return Plan(
            key_order=key_order,
            query_order=query_order,
            plain_keys=keys.plain,
            bases=k.new_empty(batch, kv_heads, 2, self.config.block_d + 1, SKETCH, dtype=torch.float32),
            features=k.new_empty(tokens, SKETCH * (1 + shares_order(problem)), dtype=torch.float16),
            marks=key_order.new_empty(tokens),
            q_copy=q.new_empty(q.shape) if self.config.regrouped else q,
            k_copy=k.new_empty(batch, kv_heads, self.summaries + length, k.shape[3]),
            v_copy=v.new_empty(batch, kv_heads, self.summaries + length, v.shape[3]),
            q_centres=q.new_empty(blocks, CENTRE_SLOTS, self.config.block_d),
            k_centres=k.new_empty(batch, kv_heads, pieces, self.config.block_d),
            mean_queries=q.new_empty(batch, kv_heads, self.config.block_d),
            entropies=k.new_empty(batch, kv_heads, pieces, dtype=torch.float32),
            scores=k.new_empty(blocks, pieces, dtype=torch.int16),
            lengths=torch.empty_like(keys.visible),
            density=density,
        )

    def compute(
        self, problem: Problem, density: float, conditioning: list[int], tally: torch.Tensor, layer: int
    ) -> torch.Tensor:
        q, k, v = problem[:3]
        blocks = q.shape[0] * q.shape[1] * ceil_div(q.shape[2], self.config.plan_rows)
        pieces = self.summaries * RUN // self.config.piece
        keys = sort_keys(problem, conditioning)
        plan = self.make_plan(problem, keys, blocks, pieces, density)
        skipped = q.new_empty(blocks, self.summaries // 16, dtype=torch.int32)
        choice = skipped, q.new_empty(blocks, LIST_HEADER + pieces, dtype=torch.int32), plan.query_order
        self.planning((q, k, v, None, None, None, None, keys.visible, tally, *choice), layer, plan)

        copies, lengths = (plan.q_copy, plan.k_copy, plan.v_copy), plan.lengths
        del plan
        bias = keys.bias
        if bias is not None:  # summaries stand for plain keys, which come first
            bias = torch.cat([bias[:, :1].expand(-1, self.summaries), bias], 1)
        out = q.new_empty_strided(*output_geometry(problem))
        self.pipeline((*copies, out, None, bias, None, lengths, tally, *choice), layer)
        return out
