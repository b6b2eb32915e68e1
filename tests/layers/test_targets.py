"""The sparse kernels for other processors than this one."""

import re
from functools import cache

import pytest
import torch
from pruned import converted
from support import needs_kernels
from torch import nn

pytest.importorskip("llvmlite")

from wolfling.jit import compiler
from wolfling.jit.target import describe, host
from wolfling.kernels.sparse import modules, product

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
SKYLAKE = dict.fromkeys(("avx", "avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw"), True)


def assembly(target):
    """Return the code of the forward kernels, and its part that multiplies tiles."""
    machine, module = target.machine(), modules.write_products(target.lanes, target.registers)
    text = machine.emit_assembly(compiler.optimise(module, machine))
    return text, text[text.index("multiply_1:") : text.index("\ntiles:")]


@pytest.mark.parametrize(("removed", "register"), [((), "zmm"), (("avx512f",), "ymm")])
def test_x86_sums_stay_in_the_widest_registers(removed, register):
    text, products = assembly(describe(X86, "skylake-avx512", SKYLAKE, removed))
    assert set(re.findall(r"vfmadd\w+ps.*%([xyz]mm)\d+$", products, re.M)) == {register}
    loops = [block for block in products.split("\n.LBB") if "vfmadd" in block]
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)", "".join(loops))
    assert ("zmm" in text) == (register == "zmm")


def test_arm_code_holds_no_sve_although_the_core_has_it():
    text, products = assembly(describe(ARM, "cortex-x2", {"neon": True, "sve": True, "sve2": True}))
    assert re.search(r"\bfmla\s+v\d+\.4s", products)
    assert not re.search(r"\b[zp]\d+[./]|ptrue", text)


@needs_kernels
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {host().lanes}))
def test_the_tiling_of_other_targets_gives_the_same_results_here(monkeypatch, lanes):
    """LLVM splits or joins vectors of any width, so this runs all but the instruction selection."""
    monkeypatch.setattr(type(host()), "lanes", lanes)
    monkeypatch.setattr(type(host()), "registers", 16 if lanes == 8 else 32)
    for name in ("_kernel", "_compiled"):
        monkeypatch.setattr(product, name, cache(getattr(product, name).__wrapped__))
    for side in range(1, 10):
        x = torch.randn(2, 70, side, 2 * side + 1)
        for dense in (nn.Conv2d(70, 21, 3, 1 + side % 3, 1), nn.Conv2d(70, 5, 3, padding=1)):
            compare(dense, x.contiguous(memory_format=torch.channels_last), x)
        compare(nn.Linear(2 * side + 1, 21), x)


def compare(dense, *inputs):
    sparse = converted(dense, inputs[0])
    for x in inputs:
        x = x.detach().requires_grad_()
        found, expected = sparse(x), dense(x)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        dx, dvalues = torch.autograd.grad(found, (x, sparse.values), expected)
        dense_dx, dweight = torch.autograd.grad(expected, (x, dense.weight), expected)
        torch.testing.assert_close(
            (dx, dvalues), (dense_dx, dweight[dense.weight != 0]), atol=1e-3, rtol=1e-3
        )
