"""Gives tensors their memory, so that freed memory is reused or else handed back.

torch gets its memory from `posix_memalign`. To be sure of finding an aligned address, glibc looks
for a little more than is asked, so the room of an equal tensor is just too small (its bug 14581).
The function here first tries `malloc`, which takes such a room, and keeps the result if it is
aligned. Either way it returns glibc's own memory, so it may come and go at any time. It also
watches the headroom that `slack` has left, which one operation's temporaries can use up, and asks
for huge pages.

It takes the place of `posix_memalign` in the table through which torch's `libc10` calls other
libraries. No other library is affected. If that entry is not found, nothing changes.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from llvmlite import ir

from wolfling.heap import glibc, slack
from wolfling.jit import compiler
from wolfling.jit.function import Function
from wolfling.jit.values import I8, I32, I64, POINTER, VOID, Value

_SMALLEST = 1 << 16  # Bytes. Smaller holes are soon filled.
_LARGE, _SAMPLES = 1 << 20, 8
_ALIGNMENT = 64
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_HEADER = 8  # The bytes that glibc keeps before each piece of memory.


@contextmanager
def in_use() -> Iterator[None]:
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
    with f.if_then((size < _SMALLEST) | (alignment > _ALIGNMENT)):
        f.leave(f.external("posix_memalign", I32, result, alignment, size))

    # With its header it is a multiple of the alignment, so what follows it is aligned too.
    padded = ((size + (_HEADER + _ALIGNMENT - 1)) & -_ALIGNMENT) - _HEADER
    memory = f.external("malloc", POINTER, padded)
    f.put(memory, result)
    with f.if_then((memory.to(I64) == 0) | (memory.to(I64) % _ALIGNMENT != 0)):
        f.external("free", VOID, memory)
        error = f.external("posix_memalign", I32, result, alignment, padded)
        with f.if_then(error != 0):
            f.leave(error)
    with f.if_then(size >= _LARGE):
        _write_making_room(f, f.get(result, I64), size)
        _write_asking_for_huge_pages(f, f.get(result, I64), size)
    f.finish(0)

    function = compiler.Compiled(module).function("aligned_memory")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))  # torch may call it as Python exits.
    return glibc.address_of(function)


def _write_making_room(f: Function, address: Value, size: Value) -> None:
    """Hand the free pages back, if new memory will take more pages than there is headroom for."""
    counter = f.convert(ctypes.addressof(slack.headroom), I64).to(POINTER)
    headroom, flags, part = f.variable(f.get(counter, I64)), f.array(I8), size // _SAMPLES
    with f.loop(0, _SAMPLES) as index:
        page = (address + index * part + part // 2) & -mmap.PAGESIZE
        f.put(f.convert(0, I8), flags)
        f.external("mincore", I32, page.to(POINTER), f.convert(1, I64), flags)
        with f.if_then(f.get(flags, I8) & 1 == 0):  # It is not in memory yet.
            headroom.value -= part
    with f.if_then(headroom.value < 0):
        f.external("malloc_trim", I32, f.convert(0, I64))
        headroom.value = slack.SLACK
    f.put(headroom.value, counter)


def _write_asking_for_huge_pages(f: Function, address: Value, size: Value) -> None:
    """Where Linux grants them, memory that was handed back returns for a tenth of the time."""
    start, end = (address + (_HUGE_PAGE - 1)) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE
    with f.if_then(start < end):
        f.external("madvise", I32, start.to(POINTER), end - start, f.convert(_MADV_HUGEPAGE, I32))
