"""Try a family of kernels on a GPU before trusting it: some drivers compile them and return wrong numbers."""

from typing import NamedTuple

import torch

from ..kernels.arguments import Config
from ..kernels.constants import RUN
from ..kernels.settings import Gpu
from .backward import BackwardCall
from .precision import ERROR_BOUNDS, GRADIENT_BOUNDS
from .problem import Options, Problem, output_geometry
from .reference import attention_by_definition, head_errors
from .report import TALLY_FIELDS
from .routing import choose_backward_route, choose_route
from .selection import list_selection
from .sparse_call import SparseCall, choose_sparse_route

TOKENS = 333
SPARSE_TOKENS = 7 * RUN
BLOCK = 64


class Family(NamedTuple):
    pv: str = "exact"
    selected: bool = False
    backward: bool = False
    sparse: bool = False
    regrouped: bool = False
    hopper_16: bool = False  # a 16-bit Hopper kernel, where the portable one is a family of its own

    @classmethod
    def of(cls, config: Config) -> "Family":
        hopper_16 = config.one_sweep or (config.hopper and config.pv == "exact")
        return cls(config.pv, config.selected > 0, config.row_step > 0, config.piece > 0, config.regrouped, hopper_16)

    def runs_gluon(self, gpu: Gpu) -> bool:
        return self.pv == "int8" if gpu.gluon == "RTX" else gpu.gluon != "" and (self.pv != "exact" or self.hopper_16)

    @property
    def name(self) -> str:
        return "backward" if self.backward else "sparse" if self.sparse else "16-bit" if self.pv == "exact" else "8-bit"


def trial_problem(family: Family, inputs: torch.Tensor) -> tuple[Problem, torch.Tensor | None]:
    """A problem for `family`, and the mask that says the same to the reference."""
    precision = "int8" if family.pv == "bf16" else family.pv
    options = Options(inputs.shape[-1] ** -0.5, None, None, precision, False, False, False)
    q, k, v = inputs
    if not family.selected:
        return Problem(q, k, v, None, None, None, options), None
    blocks = torch.arange(TOKENS, device="cpu") // BLOCK
    own = list_selection(blocks[:, None].expand(*k.shape[:2], -1, 1).to(q.device), TOKENS, BLOCK, False)
    return Problem(q, k, v, own, None, None, options._replace(block_keys=BLOCK)), blocks[:, None] == blocks


def forward_is_right(problem: Problem, gpu: Gpu, family: Family, expected: torch.Tensor) -> bool:
    from ..kernels.pipeline import Pipeline

    out = problem.q.new_full(output_geometry(problem)[0], torch.nan)
    tally = out.new_zeros(TALLY_FIELDS, dtype=torch.int64)
    if family.sparse:
        call = SparseCall(problem, choose_sparse_route(problem, gpu, family.regrouped), gpu)
        out = call.compute(problem, 0.5, [], tally, 1)
    else:
        route = choose_route(problem, gpu, "hopper" if family.hopper_16 and gpu.gluon else family.pv)
        Pipeline(*route, gpu, out.device)((*problem[:3], out, None, *problem[3:6], tally), 1)
    return bool(head_errors(out.cpu(), expected).max() <= ERROR_BOUNDS[problem.options.precision] and tally[1] == 0)


def backward_is_right(
    problem: Problem, gpu: Gpu, family: Family, results: tuple[torch.Tensor, ...], inputs: torch.Tensor
) -> bool:
    problem = problem._replace(options=problem.options._replace(precision="auto"))  # the kernels that most calls get
    (out, lse), d_out = results, problem.v.flip(2)
    (expected,) = torch.autograd.grad(out, inputs, d_out.cpu().double())
    call = BackwardCall(problem, choose_backward_route(problem, gpu, False, family.runs_gluon(gpu)), gpu)
    gradients = torch.cat(
        call.compute(problem, out.detach().to(d_out), lse.detach().to(d_out.device, torch.float32), d_out, None)[:3]
    )
    return bool(head_errors(gradients.cpu(), expected[:, 0]).max() <= GRADIENT_BOUNDS["exact"])


def first_use_fault(device: torch.device, gpu: Gpu, family: Family, dtype: torch.dtype, head_size: int) -> str | None:
    """What went wrong, or None. The caller's dtype and head size are used, so that the compiled kernels are too."""
    head_size = max(head_size, 32)  # smaller heads are noisy enough to set off the guard
    generator = torch.Generator().manual_seed(0)
    tokens = SPARSE_TOKENS if family.sparse else TOKENS
    inputs = torch.randn(3, 1, 2, tokens, head_size, generator=generator, device="cpu").to(dtype)
    if family.sparse:  # where a run's queries and keys are all the same, its summary is exact
        runs = inputs[:, :, :, torch.arange(tokens, device="cpu") // RUN]
        inputs[:2], inputs[2] = runs[:2] / 2, (inputs[2] + 1) / 2 + runs[2]
    problem, mask = trial_problem(family, inputs.to(device))
    wide = inputs.double().requires_grad_(family.backward)
    results = attention_by_definition(wide[0], wide[1], wide[2], mask)
    try:
        is_right = (
            backward_is_right(problem, gpu, family, results, wide)
            if family.backward
            else forward_is_right(problem, gpu, family, results[0])
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return f"failed to compile or launch ({summarise(failure)})"
    return None if is_right else "gave wrong numbers on this GPU"


def summarise(failure: Exception) -> str:
    lines = str(failure).strip().splitlines()
    return f"{type(failure).__name__}: {lines[-1][:200] if lines else ''}"
