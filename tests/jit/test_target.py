"""Code for other processors than this one."""

import re
from functools import cache

import pytest
import torch
from pruned import assert_same_outputs, converted
from support import needs_kernels
from torch import nn

pytest.importorskip("llvmlite")

from wolfling.jit import compiler, switches
from wolfling.jit.target import describe, host
from wolfling.layers import kernels, product

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
SKYLAKE = dict.fromkeys(("avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw"), True)


def assembly(target):
    machine, module = target.machine(), kernels.write_module(target.lanes, target.registers)
    return machine.emit_assembly(compiler.optimise(module, machine))


def products(text):
    return text[text.index("multiply_1:") : text.index("\ntiles:")]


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


@pytest.mark.parametrize(("removed", "register"), [((), "zmm"), (("avx512f",), "ymm")])
def test_x86_sums_stay_in_the_widest_registers(removed, register):
    text = assembly(describe(X86, "skylake-avx512", SKYLAKE, removed))
    assert set(re.findall(r"vfmadd\w+ps.*%([xyz]mm)\d+$", products(text), re.M)) == {register}
    loops = [block for block in products(text).split("\n.LBB") if "vfmadd" in block]
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)", "".join(loops))
    assert ("zmm" in text) == (register == "zmm")


def test_arm_code_holds_no_sve_although_the_core_has_it():
    text = assembly(describe(ARM, "cortex-x2", {"neon": True, "sve": True, "sve2": True}))
    assert re.search(r"\bfmla\s+v\d+\.4s", products(text))
    assert not re.search(r"\b[zp]\d+[./]|ptrue", text)


@needs_kernels
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {host().lanes}))
def test_the_tiling_of_other_targets_gives_the_same_results_here(monkeypatch, lanes):
    """LLVM splits or joins vectors of any width, so this runs all but the instruction selection."""
    monkeypatch.setattr(type(host()), "lanes", lanes)
    monkeypatch.setattr(type(host()), "registers", 32)
    monkeypatch.setattr(product, "_kernels", cache(kernels.Kernels))
    for side in range(1, 10):
        x = torch.randn(2, 70, side, 2 * side + 1)
        convolutions = (nn.Conv2d(70, 21, 3, stride, 1) for stride in (1, 2, 3))
        for dense in (*convolutions, nn.Linear(2 * side + 1, 9)):
            sparse = converted(dense, x)
            for one in (x, x.contiguous(memory_format=torch.channels_last)):
                assert_same_outputs(sparse, dense, one)


def test_wrong_switches_are_named(monkeypatch):
    monkeypatch.setenv("WOLFLING_DISABLE", "threads, kernel")
    monkeypatch.setenv("WOLFLING_CPU_FEATURES", "-avx2,+avx512f")
    with pytest.raises(ValueError, match="not 'kernel'"):
        switches.disabled.__wrapped__()
    with pytest.raises(ValueError, match="can only remove"):
        switches.removed_features.__wrapped__()
    with pytest.raises(ValueError, match="'avx512'"):
        describe(X86, "skylake-avx512", SKYLAKE, ("avx512",))
