"""Lets a tensor take the room that a freed tensor of its size has left.

torch gets its memory from `posix_memalign`. To be sure of finding an aligned address, glibc looks
for a little more than is asked, so the room of an equal tensor is just too small (its bug 14581).
The function here first tries `malloc`, which takes such a room, and keeps the result if it is
aligned. Either way it returns glibc's own memory, so it may come and go at any time.

It takes the place of `posix_memalign` in the table through which torch's `libc10` calls other
libraries. No other library is affected. If that entry is not found, nothing changes.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from llvmlite import ir

from wolfling.heap import glibc
from wolfling.jit import compiler
from wolfling.jit.function import Function
from wolfling.jit.values import I32, I64, POINTER, VOID

_SMALLEST = 1 << 16  # Bytes. Smaller holes are soon filled.
_HEADER = 8  # The bytes that glibc keeps before each piece of memory.


@contextmanager
def exact_fits_first() -> Iterator[None]:
    original = glibc.address_of(ctypes.CDLL(None).posix_memalign)
    entry = _entry_for(original)
    if entry is None:
        yield
        return
    entry.value = _replacement()
    try:
        yield
    finally:
        entry.value = original


@cache
def _entry_for(function: int) -> ctypes.c_uint64 | None:
    """Find the one word of `libc10`'s data that holds a function's address."""
    torch.empty(1, device="cpu")  # The first call fills the entry in.
    found = []
    for mapping in glibc.mappings_of("libc10.so"):
        if mapping.is_writable:
            words = (ctypes.c_uint64 * (mapping.size // 8)).from_address(mapping.start)
            found += [mapping.start + 8 * i for i, word in enumerate(words) if word == function]
    return ctypes.c_uint64.from_address(found[0]) if len(found) == 1 else None


@cache
def _replacement() -> int:
    """Compile the function, and return its address."""
    module = ir.Module()
    f = Function(module, "aligned_memory", POINTER, I64, I64, returns=I32)
    result, alignment, size = f.args
    with f.if_then((size >= _SMALLEST) & (alignment <= 64)):
        # With its header it is a multiple of the alignment, so what follows it is aligned too.
        padded = ((size + _HEADER + 63) & -64) - _HEADER
        memory = f.external("malloc", POINTER, padded)
        address = memory.to(I64)
        with f.if_then((address != 0) & (address & 63 == 0)):
            f.put(memory, result)
            f.leave(0)
        f.external("free", VOID, memory)
        f.leave(f.external("posix_memalign", I32, result, alignment, padded))
    f.finish(f.external("posix_memalign", I32, result, alignment, size))
    function = compiler.Compiled(module).function("aligned_memory")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))  # torch may call it as Python exits.
    return glibc.address_of(function)
