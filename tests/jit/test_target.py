"""Code for other processors than this one."""

import pytest

pytest.importorskip("llvmlite")

from wolfling.jit import switches
from wolfling.jit.target import describe

X86 = "x86_64-unknown-linux-gnu"
SKYLAKE = dict.fromkeys(("avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw"), True)


@pytest.mark.parametrize(
    ("removed", "lanes", "registers", "converts_float16"),
    [
        ((), 16, 32, True),
        (("avx512f",), 8, 16, True),
        (("f16c",), 8, 16, False),
        (("avx",), 4, 16, False),
    ],
)
def test_removing_a_feature_removes_those_that_need_it(removed, lanes, registers, converts_float16):
    target = describe(X86, "skylake-avx512", SKYLAKE, removed)
    assert (target.lanes, target.registers) == (lanes, registers)
    assert target.converts_float16 == converts_float16


def test_wrong_switches_are_named(monkeypatch):
    monkeypatch.setenv("WOLFLING_DISABLE", "threads, kernel")
    monkeypatch.setenv("WOLFLING_CPU_FEATURES", "-avx2,+avx512f")
    with pytest.raises(ValueError, match="not 'kernel'"):
        switches.disabled.__wrapped__()
    with pytest.raises(ValueError, match="can only remove"):
        switches.removed_features.__wrapped__()
    with pytest.raises(ValueError, match="'avx512'"):
        describe(X86, "skylake-avx512", SKYLAKE, ("avx512",))
