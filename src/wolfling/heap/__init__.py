"""Keeps the memory that tensors have freed from adding to the process's peak, under glibc.

glibc keeps freed memory for later, but seldom reuses the room of one tensor for the next. So its
heap grows while much of it is free. Handing each freed page back to the system would end that, at
the price of a page fault for each page that is used again, which can double an iteration's time.

allocation  lets a tensor take the room that an equal one has left
slack       hands free pages back only when they are about to raise the peak

Any other allocator is left to itself.
"""

import threading
from contextlib import ExitStack

from wolfling import jit
from wolfling.heap import glibc, slack
from wolfling.heap.slack import limit_slack

__all__ = ["limit_slack", "tuned"]

_lock = threading.RLock()
_tuning = ExitStack()
_users = 0


def tuned() -> ExitStack:
    """Make the process reuse the memory of its tensors, until every such handle is closed."""
    global _users
    with _lock:
        if not _users and glibc.library():
            slack.forget_peak()
            _tuning.enter_context(glibc.keeping_freed_memory())
            if jit.shortcuts() and jit.available():
                from wolfling.heap import allocation  # It needs llvmlite.

                _tuning.enter_context(allocation.in_use())
        _users += 1
    handle = ExitStack()
    handle.callback(_leave)
    return handle


def _leave() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _tuning.close()
