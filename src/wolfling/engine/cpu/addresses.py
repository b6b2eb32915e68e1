"""Reads the addresses of many tensors in one call. `Tensor.data_ptr` takes five times as long."""

import ctypes
import operator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from torch import Tensor
from torch._C._dynamo import guards

from wolfling.engine.cpu.emitter import Emitter
from wolfling.jit import compiler
from wolfling.jit.builder import I64, POINTER


class Addresses:
    """The addresses of some tensors that must stay where they are, then of some that may move.

    Each must be exactly a `Tensor` or a `Parameter`, with memory of its own.
    """

    def __init__(self, fixed: list[Tensor], moving: list[Tensor]) -> None:
        self._words = np.array([0, *map(Tensor.data_ptr, fixed + moving)], np.int64)
        self._read, self._start = _compile()[1], self._words.ctypes.data
        self.moving = self._words[1 + len(fixed) :]

    def follow(self, fixed: list[Tensor], moving: list[Tensor]) -> bool:
        """Take up the moving addresses. Tell whether no other has changed, and none was freed."""
        self._read(fixed, moving, self._start)
        return not self._words[0]


@cache
def _compile() -> tuple[compiler.Compiled, Any]:
    module = ir.Module()
    emit = Emitter(module, "read", POINTER, POINTER, POINTER)
    *lists, words = emit.args
    # What Inductor's kernels read their arguments with.
    unpack = I64(vars(guards)["_torchinductor_pyobject_tensor_data_ptr"])
    unpack = emit.inttoptr(unpack, ir.FunctionType(I64, [POINTER]).as_pointer())
    start = I64(1)
    for tensors, may_move in zip(lists, (False, True), strict=True):
        count = emit.external("PyList_Size", I64, tensors)
        with emit.loop(0, count) as index:
            now = emit.call(unpack, [emit.external("PyList_GetItem", POINTER, tensors, index)])
            before = emit.get(words, I64, place := emit.add(start, index))
            emit.put(now, words, place)
            if may_move:
                now, before = (emit.apply(operator.eq, address, 0) for address in (now, before))
            with emit.if_then(emit.icmp_signed("!=", now, before), likely=False):
                emit.put(I64(1), words)
        start = emit.add(start, count)
    emit.ret_void()
    compiled = compiler.Compiled(module)
    types = ctypes.py_object, ctypes.py_object, ctypes.c_void_p
    return compiled, compiled.function("read", *types, convention=ctypes.PYFUNCTYPE)
