"""Keeps the memory that tensors have freed from adding to the process's peak.

glibc keeps freed memory for later, but seldom reuses the room of a tensor for the next one of its
size, as aligning that takes a few bytes more. So the heap grows while much of it is free. Handing
every free page back would cost a fault for each page that is used again. Here they are handed back
only when the process is about to exceed the most that it has really needed.

Other allocators than glibc's are left to themselves.
"""

import ctypes
import mmap
import sys
from pathlib import Path

SLACK = 1 << 24
"""The bytes that the process may hold beyond the most that it has needed."""
_LOOK_EVERY = 1 << 20  # Bytes of tensors. A look takes about 10 µs.

_STATUS = Path("/proc/self/statm")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_ceiling = 0
_unseen = 0


def forget_peak() -> None:
    """Start afresh, so that what the process once needed allows no slack now."""
    global _ceiling
    _ceiling = 0


def limit_slack(size: int) -> None:
    """Note that a CPU tensor of some bytes has come or gone, and hand pages back if it is time."""
    global _ceiling, _unseen
    _unseen += size
    if _unseen < _LOOK_EVERY or _trim is None:
        return
    _unseen = 0
    if _resident() > _ceiling:
        _trim(0)
        _ceiling = max(_ceiling, _resident() + SLACK)


def _resident() -> int:
    """Return the bytes that the process has in memory, or 0 if the system does not tell."""
    try:
        with _STATUS.open("rb", buffering=0) as status:
            return int(status.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
