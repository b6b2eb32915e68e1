"""Machine code from Python: an LLVM builder, the target and torch's threads.

This module, `switches` and `threads` import without llvmlite. Ask `available()` before importing
the others.
"""

import warnings
from functools import cache

from wolfling.jit import switches, threads


@cache
def available() -> bool:
    """Whether kernels can be compiled and run. If not, the first call warns and says why."""
    if "kernels" in switches.disabled():
        return False
    if reason := _obstacle():
        warnings.warn(
            f"wolfling uses torch's operations in place of its faster kernels, as {reason}. "
            "Set WOLFLING_DISABLE=kernels to silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    threads.have_pool()
    return True


def shortcuts() -> bool:
    """Whether torch's private names may be used where a public way is slower."""
    return "internals" not in switches.disabled()


def _obstacle() -> str:
    try:
        import llvmlite.binding as llvm

        from wolfling.jit.target import host
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be loaded ({error})"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this process may not make memory executable"
    try:
        host().machine()
    except RuntimeError as error:
        return f"LLVM cannot compile for this processor ({error})"
    return ""
