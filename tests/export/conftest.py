import pytest

from wolfling import jit


@pytest.fixture(autouse=True, scope="session")
def _needs_llvm():
    if not jit.available():
        pytest.skip("needs generated kernels")
