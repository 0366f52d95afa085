import pytest
from clearattn.ops import dispatch, report, support
from clearattn.ops.support import find_gpu


@pytest.fixture
def first_call(monkeypatch):
    """As in a new process: no GPU is known or trusted, no call remembered and no reason logged."""
    monkeypatch.setattr(support, "_checked_gpus", {})
    monkeypatch.setattr(report, "_logged_reasons", set())
    caches = find_gpu.cache_clear, dispatch.remembered_calls.clear, dispatch.compile_failures.clear
    for clear in caches:
        clear()
    yield
    for clear in caches:
        clear()
