"""The kernel's one argument: 64-bit words that hold a header, and then the tasks."""

from enum import IntEnum

TASK_WORDS = 4
"""A task is its table's address and bytes, and the addresses of its input and its output."""


class Header(IntEnum):
    TASKS = 0
    NEXT_TASK = 1
    WORKERS = 2  # The threads that take tasks.
    PARTS = 3  # The threads that share each instruction. This or WORKERS is 1.
    SCRATCH = 4
    SCRATCH_FLOATS = 5  # For each worker.
