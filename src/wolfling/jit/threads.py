"""torch's thread pool, as kernels reach it."""

import os

PARALLEL_FOR = "torch_parallel_for"
"""`at::parallel_for` in torch's stable C interface.

Kernels run on the threads that have just run the backward pass. A pool of their own would fight
those for the cores, and would not obey `torch.set_num_threads`.
"""

grain = 1 << 14
"""The fewest entries that are worth a thread. 0 keeps off the thread pool."""


def _leave_thread_pool() -> None:
    global grain
    grain = 0  # OpenMP's threads do not survive a fork, and the child would wait for them.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_thread_pool)
