"""Hands free pages back to the system when the process is about to pass what it has needed."""

import ctypes
import mmap
import sys
from functools import cache

from wolfling.heap import glibc

SLACK = 24 << 20
"""The bytes that the process may hold beyond the most that it has needed."""
_LOOK_EVERY = 1 << 20  # Bytes of tensors. A look takes about 10 µs.

headroom = ctypes.c_int64()
"""The bytes that the process may yet grow by. Between looks, `allocation` counts them down."""

_ceiling = 0
_unseen = 0


def forget_peak() -> None:
    """Start afresh, so that what the process once needed allows no slack now."""
    global _ceiling
    _ceiling, headroom.value = 0, SLACK


def limit_slack(size: int) -> None:
    """Note that a CPU tensor of some bytes has come or gone, and hand pages back if it is time."""
    global _ceiling, _unseen
    _unseen += size
    if _unseen < _LOOK_EVERY or not (libc := glibc.library()):
        return
    _unseen = 0
    if (resident := glibc.resident_bytes()) > _ceiling:
        for start, length in _compilers_code() if "llvmlite.binding" in sys.modules else ():
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
        libc.malloc_trim(0)
        resident = glibc.resident_bytes()
        _ceiling = max(_ceiling, resident + SLACK)
    headroom.value = _ceiling - resident


@cache
def _compilers_code() -> list[tuple[int, int]]:
    """LLVM's own code is large, and idle once the kernels exist. It is read again when needed."""
    mappings = glibc.mappings_of("libllvmlite")
    return [(one.start, one.size) for one in mappings if one.is_as_on_disk]
