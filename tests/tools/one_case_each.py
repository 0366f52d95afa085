"""A pytest plugin that keeps one case of each test function, for a short run that still reaches every feature.

python -m pytest -p tools.one_case_each tests/kernels
"""

import zlib
from collections import defaultdict

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    # Picking by name spreads the picks over the kernels, and gives the same ones in every run and worker.
    kept = [group[zlib.crc32(name.encode()) % len(group)] for name, group in cases.items()]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
