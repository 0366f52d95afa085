"""Time a call on a GPU or the CPU."""

import statistics
import time
from collections.abc import Callable

import torch

SAMPLE_MS = 15.0
FIRST_HEAD_START_MS = 2.0
# Few enough that a sample's launches fit in the driver's queue, which would otherwise make the host wait.
MAX_CALLS_PER_SAMPLE = 40
# No GPU's clock is faster, so a spin of this many cycles lasts at least a millisecond.
CYCLES_PER_MS = 3_000_000


class Timer:
    """Takes samples of one call, which must already have run once (compilation is not timed).

    On a GPU the calls queue behind a spinning kernel, so that `device_ms` holds no waiting for the host and `host_ms`
    no waiting for the GPU.
    """

    def __init__(self, fn: Callable[[], object], device: torch.device) -> None:
        self._fn, self._device = fn, device
        device_ms, host_ms = self._run(1, FIRST_HEAD_START_MS)
        if device.type == "cuda" and host_ms > FIRST_HEAD_START_MS:
            # The GPU waited for the host, as when memory is first allocated, so a short call would pass for a long one.
            device_ms, host_ms = self._run(1, min(2 * host_ms, SAMPLE_MS))
        self._calls = max(1, min(MAX_CALLS_PER_SAMPLE, int(SAMPLE_MS / max(device_ms, host_ms, 1e-3))))
        self._head_start_ms = 2 * host_ms + self._calls * max(0.0, 2 * host_ms - device_ms)
        # A long call's first timing is as good as any, and too dear to throw away.
        self.samples = [(device_ms, host_ms)] if device_ms >= SAMPLE_MS else []

    def sample(self) -> None:
        self.samples.append(self._run(self._calls, self._head_start_ms))

    @property
    def spent_ms(self) -> float:
        return self._calls * sum(device_ms for device_ms, _ in self.samples)

    @property
    def device_ms(self) -> float:
        return statistics.median(device_ms for device_ms, _ in self.samples)

    @property
    def host_ms(self) -> float:
        return statistics.median(host_ms for _, host_ms in self.samples)

    def _run(self, calls: int, head_start_ms: float) -> tuple[float, float]:
        """Milliseconds per call on the device, and on the host."""
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.cuda.synchronize()
                torch.cuda._sleep(int(head_start_ms * CYCLES_PER_MS))
                start.record()
                host_ms = self._host_ms(calls)
                end.record()
                end.synchronize()
                return start.elapsed_time(end) / calls, host_ms / calls
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        began = time.perf_counter()
        host_ms = self._host_ms(calls)
        synchronize()
        return (time.perf_counter() - began) * 1e3 / calls, host_ms / calls

    def _host_ms(self, calls: int) -> float:
        fn = self._fn
        began = time.perf_counter()
        for _ in range(calls):
            fn()
        return (time.perf_counter() - began) * 1e3


def time_call(fn: Callable[[], object], device: torch.device | str) -> float:
    """The median milliseconds that `fn()` keeps `device` busy, after one call to warm up. Long calls run only twice."""
    fn()
    timer = Timer(fn, torch.device(device))
    while len(timer.samples) < 3 and timer.spent_ms < 100:
        timer.sample()
    return timer.device_ms
