"""torch's thread pool, as kernels reach it."""

import os
import warnings
from functools import cache

import torch

from wolfling import _compat
from wolfling.jit import switches

PARALLEL_FOR = "torch_parallel_for"
"""`at::parallel_for` in torch's stable C interface.

Kernels run on the threads that have just run the backward pass. A pool of their own would fight
those for the cores, and would not obey `torch.set_num_threads`.
"""

grain = 1 << 14
"""The fewest entries that are worth a thread. 0 keeps off the thread pool."""


def count() -> int:
    """Return how many threads a kernel may use now."""
    return torch.get_num_threads() if grain else 1


@cache
def have_pool() -> bool:
    """Whether kernels can call `PARALLEL_FOR`. If not, the first call warns and says why."""
    if "threads" not in switches.disabled():
        try:
            getattr(_compat.c_interface(), PARALLEL_FOR)
            return True
        except AttributeError as error:
            warnings.warn(
                f"wolfling's kernels run on one thread, as they cannot reach torch's thread pool "
                f"({error}). Set WOLFLING_DISABLE=threads to silence this warning.",
                RuntimeWarning,
                stacklevel=2,
            )
    _leave_pool()
    return False


def _leave_pool() -> None:
    global grain
    grain = 0


if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and the child would wait for them.
    os.register_at_fork(after_in_child=_leave_pool)
