"""What `auto` and `fast` choose. No GPU is needed, since the choice is a pure function."""

import pytest
import torch
from clearattn.kernels.settings import Gpu
from clearattn.ops.routing import choose_backward_route, choose_route
from clearattn.ops.validation import parse_batched

HOPPER, RTX, RADEON = Gpu("sm90", 132, "Hopper"), Gpu("sm89", 128, "RTX"), Gpu("gfx1100", 48)
VIDEO, SMALL_IMAGE = (1, 12, 32760, 32760, 128), (1, 12, 1280, 1280, 160)


def problem_of(shape, precision="auto", **options):
    batch, heads, queries, keys, size = shape
    q, k = (torch.empty(batch, heads, tokens, size, dtype=torch.bfloat16, device="meta") for tokens in (queries, keys))
    defaults = dict.fromkeys(("attn_mask", "scale", "kv_lens", "q_lens", "window"))
    defaults |= {"is_causal": False, "return_lse": False, "layout": "HND", "precision": precision}
    return parse_batched(q, k, k, **defaults | options)


def chosen(gpu, *arguments, **options):
    config = choose_route(problem_of(*arguments, **options), gpu).config
    return "torch" if config.after_torch else "hopper" if config.hopper and config.pv == "exact" else config.pv


@pytest.mark.parametrize(
    ("gpu", "auto", "fast"), [(HOPPER, "bf16", "fp8"), (RTX, "int8", "int8"), (RADEON, "bf16", "bf16")]
)
def test_long_sequences_are_quantised_and_short_ones_are_not(gpu, auto, fast):
    assert (chosen(gpu, VIDEO), chosen(gpu, VIDEO, "fast")) == (auto, fast)
    assert chosen(gpu, (512, 20, 12, 12, 128), "fast") == chosen(gpu, (2, 20, 1024, 77, 64), "fast") == "exact"


def test_rtx_cards_leave_their_own_kernel_only_for_what_it_cannot_serve():
    def is_rtx(gpu, shape=VIDEO, *precision, **options):
        return choose_route(problem_of(shape, *precision, **options), gpu).config.rtx

    keys = torch.empty(32760, dtype=torch.bool, device="meta")
    assert is_rtx(RTX) and is_rtx(RTX, attn_mask=keys) and is_rtx(RTX, is_causal=True)
    assert not is_rtx(RTX, attn_mask=keys.new_empty(32760, 32760))
    assert not (is_rtx(RTX, SMALL_IMAGE, "int8") or is_rtx(RTX, VIDEO, "fp8") or is_rtx(Gpu("sm89", 128)))


@pytest.mark.parametrize("gpu", [HOPPER, RTX])
def test_a_named_arithmetic_is_never_left_to_torch(gpu):
    assert chosen(gpu, SMALL_IMAGE) == "torch"
    assert "torch" not in {chosen(gpu, SMALL_IMAGE, precision) for precision in ("exact", "int8", "fp8")}


@pytest.mark.parametrize(
    "option",
    [
        {"attn_mask": torch.empty(1280, dtype=torch.bool, device="meta")},
        {"is_causal": True},
        {"kv_lens": [9]},
        {"q_lens": [9]},
        {"window": 9},
        {"return_lse": True},
        {"scale": -1.0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_torch_gets_no_call_in_which_it_could_break_a_promise(option):
    assert chosen(HOPPER, SMALL_IMAGE, **option) == "exact"


def test_hopper_stays_in_16_bits_where_quantising_does_not_pay():
    sdxl, wan_cross = (2, 10, 4096, 4096, 64), (1, 40, 32760, 512, 128)
    assert chosen(HOPPER, sdxl) == chosen(HOPPER, wan_cross) == chosen(HOPPER, VIDEO, "exact") == "hopper"
    assert chosen(HOPPER, VIDEO, "exact", scale=-1.0) == chosen(Gpu("sm90", 132), VIDEO, "exact") == "exact"


@pytest.mark.parametrize(
    ("gpu", "options", "one_sweep"),
    [
        (HOPPER, {}, True),
        (HOPPER, {"precision": "fast", "is_causal": True, "kv_lens": [9]}, True),
        (HOPPER, {"precision": "int8"}, False),
        (HOPPER, {"precision": "exact"}, False),
        (HOPPER, {"q_lens": [9]}, False),
        (HOPPER, {"return_lse": True}, False),
        (RTX, {}, False),
    ],
)
def test_one_sweep_follows_only_a_16_bit_forward_pass_with_its_log_sum_exp(gpu, options, one_sweep):
    problem = problem_of(VIDEO, **options)
    problem = problem._replace(options=problem.options._replace(trains=True))
    forward = choose_route(problem, gpu).config
    assert choose_backward_route(problem, gpu, False).config.one_sweep == one_sweep
    assert (forward.pv == "exact" and forward.with_lse) == one_sweep
