"""glibc's allocator, and what Linux tells of this process's memory."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_PROCESS = Path("/proc/self")


@cache
def library() -> ctypes.CDLL | None:
    """Return glibc, if it is this process's allocator and its memory can be watched."""
    if sys.platform != "linux" or not (_PROCESS / "smaps").exists():
        return None
    try:
        libc = ctypes.CDLL("libc.so.6")
        is_in_use = address_of(libc.malloc) == address_of(ctypes.CDLL(None).malloc)
        return libc if is_in_use and hasattr(libc, "malloc_trim") else None
    except OSError:
        return None


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Take every size from the heap, and hand nothing back unasked.

    Once set, glibc's thresholds no longer adapt. So afterwards they are left where they end up in
    any process that frees large tensors.
    """
    libc = library()
    assert libc
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 26)
        libc.malloc_trim(0)


def resident_bytes() -> int:
    with (_PROCESS / "statm").open("rb", buffering=0) as sizes:
        return int(sizes.read(128).split()[1]) * mmap.PAGESIZE


class Mapping(NamedTuple):
    """A stretch of a file in this process's memory.

    Attributes:
        is_as_on_disk: Whether it has not been written to, and cannot be.
    """

    start: int
    size: int
    is_writable: bool
    is_as_on_disk: bool


def mappings_of(file_name: str) -> list[Mapping]:
    """Return the mappings of every file whose name starts like this."""
    found, heading = [], []
    for line in (_PROCESS / "smaps").read_text(errors="replace").splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            heading = [first, *rest]
        elif first == "Anonymous:" and heading[-1].rpartition("/")[2].startswith(file_name):
            start, end = (int(address, 16) for address in heading[0].split("-"))
            is_writable = "w" in heading[1]
            found.append(
                Mapping(start, end - start, is_writable, rest[0] == "0" and not is_writable)
            )
    return found
