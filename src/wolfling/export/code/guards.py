"""What a library confirms before it first runs: its processor and its weights."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from wolfling.jit.compiler import Compiled
from wolfling.jit.function import Function
from wolfling.jit.values import I1, I32, I64, POINTER, Operand, Value

# For each instruction set: the leaf of `cpuid`, the register of its answer and the bit.
_CPUID = {
    "fma": (1, 2, 12),
    "avx": (1, 2, 28),
    "f16c": (1, 2, 29),
    "avx2": (7, 1, 5),
    "avx512f": (7, 1, 16),
    "avx512dq": (7, 1, 17),
    "avx512bw": (7, 1, 30),
    "avx512vl": (7, 1, 31),
}
_HAS_XGETBV = 1 << 27
_SAVES_AVX, _SAVES_AVX512 = 0x06, 0xE6
_ODD = 0x2545F4914F6CDD1D


def has_instructions(f: Function, names: tuple[str, ...]) -> Value:
    """Whether an x86 processor has some instruction sets, and the system saves their registers."""
    zero = f.convert(0, I32)
    leaves = {
        leaf: f.assembly("cpuid", "={ax},={bx},={cx},={dx},0,2", 4, f.convert(leaf, I32), zero)
        for leaf in (0, 1, 7)
    }
    has_all = f.variable(False, I1)
    with f.if_then((leaves[0][0] >= 7) & (leaves[1][2] & _HAS_XGETBV != 0)):
        saved, _ = f.assembly("xgetbv", "={ax},={dx},{cx}", 2, zero)
        wanted = _SAVES_AVX512 if "avx512f" in names else _SAVES_AVX
        has_all.value = saved & wanted == wanted
        for leaf, register, bit in map(_CPUID.__getitem__, names):
            has_all.value &= leaves[leaf][register] >> bit & 1 != 0
    return has_all.value


def write_checksum(f: Function, data: Value, size: Operand) -> Value:
    """Add up a scrambled form of each word and its index. Any change to one word changes that."""
    total = f.variable(0)
    with f.loop(0, size // 8) as index:
        word = (f.get(data, I64, index) ^ index * _ODD) * _ODD
        total.value += word ^ (word >> 32 & 0xFFFFFFFF)
    return total.value


def checksum(data: np.ndarray) -> int:
    result = ctypes.c_int64()
    _compiled_checksum()(data.ctypes.data, data.nbytes, ctypes.byref(result))
    return result.value


@cache
def _compiled_checksum() -> Any:
    f = Function(ir.Module(), "checksum", POINTER, I64, POINTER)
    data, size, result = f.args
    f.put(write_checksum(f, data, size), result)
    compiled = Compiled(f.finish().module, light=True)
    return compiled.function("checksum", ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
