import time

import pytest
import torch
from clearattn.ops.timing import Timer, time_call


def test_the_first_call_is_not_timed():
    delays = iter([0.5])
    assert 5 <= time_call(lambda: time.sleep(next(delays, 0.005)), "cpu") < 100


def test_a_long_call_runs_twice():
    calls = []
    assert time_call(lambda: calls.append(time.sleep(0.11)), "cpu") >= 110
    assert len(calls) == 2


@pytest.mark.gpu
def test_host_time_and_device_time_are_kept_apart(device):
    x = torch.zeros(8, device=device)

    def slow_to_launch():
        time.sleep(0.001)
        x.add_(1)

    slow_to_launch()
    timer = Timer(slow_to_launch, device)
    for _ in range(5):
        timer.sample()
    assert timer.host_ms >= 1 and timer.device_ms < timer.host_ms / 4
