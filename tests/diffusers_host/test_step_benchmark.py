"""`bench --models` times stock attention and ours apart, and says what ran."""

import pytest
from clearattn.cli.bench_models import format_step_times, time_step
from clearattn.cli.model_steps import ModelStep
from clearattn.ops.precision import ERROR_BOUNDS
from small_models import build


def test_the_step_benchmark_times_stock_and_ours_apart(device):
    case = build("flux", device)
    stock, ours = results = time_step(ModelStep("Small Flux", 25, case.model, case.inputs), ["exact"], device)
    assert not stock.routes and stock.error == 0
    assert sum(ours.routes.values()) == 2 and all(route.startswith("exact") for route in ours.routes)
    assert 0 < ours.error < ERROR_BOUNDS["exact"]
    assert ours.speedup == pytest.approx(stock.milliseconds / ours.milliseconds)
    assert f"{ours.milliseconds:.1f}" in format_step_times(results)
