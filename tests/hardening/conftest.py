import runpy
from pathlib import Path

import pytest
from entry_points import ENTRY_POINTS

# By path, since an installed package may be called `kernels` too.
of_kernel_tests = runpy.run_path(str(Path(__file__).parents[1] / "kernels" / "conftest.py"))
checked_addresses, imitate, poisoned_memory = map(
    of_kernel_tests.get, ("checked_addresses", "imitate", "poisoned_memory")
)


@pytest.fixture(params=ENTRY_POINTS)
def entry(request):
    return ENTRY_POINTS[request.param]
