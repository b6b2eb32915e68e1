import os
from functools import cache

import pytest
import torch
from hypothesis import settings

from wolfling import jit

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

collect_ignore = (
    [] if jit.available() else ["jit", "engine/test_kernels.py", "engine/test_triton.py"]
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """One thread a test, so that test processes can share the cores."""
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_mps(monkeypatch):
    """Trainers pick MPS where they find it, and the tests expect the CPU's results."""
    monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: False))


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    return request.param
