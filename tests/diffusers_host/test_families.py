"""Every model family gives stock attention's result on our kernels, and stock's own once we are removed."""

import clearattn
import pytest
import torch
from clearattn.ops.precision import ERROR_BOUNDS
from small_models import FAMILIES, assert_served, assert_stock_ran, build, relative_error, run_stock


@pytest.mark.parametrize("family", FAMILIES)
def test_apply_matches_stock_and_remove_restores_it(family, device):
    case = build(family, device)
    stock, calls = run_stock(case.run)
    unmasked = case.run(**case.unmasked)
    stock_classes = [type(getattr(layer, "processor", None)) for layer in case.model.modules()]

    clearattn.apply(case.model, precision="int8")
    error = relative_error(case.run(), stock)
    assert_served(calls, "int8")
    assert error < ERROR_BOUNDS["int8"]
    if case.unmasked:
        assert error < relative_error(unmasked, stock) / 4, "a dropped mask would go unnoticed"

    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)
    assert_stock_ran()
    assert [type(getattr(layer, "processor", None)) for layer in case.model.modules()] == stock_classes


@pytest.mark.parametrize("family", FAMILIES)
def test_attn_processor_matches_stock(family, device):
    case = build(family, device)
    stock, calls = run_stock(case.run)
    processor = clearattn.AttnProcessor(precision="exact")
    if hasattr(case.model, "set_attn_processor"):
        case.model.set_attn_processor(processor)
    else:  # Z-Image
        for layer in case.model.modules():
            if hasattr(layer, "set_processor"):
                layer.set_processor(processor)

    assert relative_error(case.run(), stock) < ERROR_BOUNDS["exact"]
    assert_served(calls, "exact")

    clearattn.remove(case.model)
    assert torch.equal(case.run(), stock)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_falls_back_to_the_stock_result_and_says_why(family, device):
    case = build(family, device, torch.float32)
    stock, calls = run_stock(case.run)
    clearattn.apply(case.model)
    assert torch.equal(case.run(), stock)
    report = clearattn.report()
    assert not report.calls
    [(reason, count)] = report.fallbacks.items()
    assert "float32" in reason and count == calls
