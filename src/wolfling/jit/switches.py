"""The environment variables that turn shortcuts off. Each is read once."""

import os
from functools import cache

SHORTCUTS = ("internals", "threads", "kernels")
"""torch's private names, its thread pool, and generated machine code."""


@cache
def disabled() -> frozenset[str]:
    """Return the shortcuts that `WOLFLING_DISABLE` lists."""
    names = frozenset(_words("WOLFLING_DISABLE"))
    if unknown := names - {*SHORTCUTS, "all"}:
        raise ValueError(
            f"WOLFLING_DISABLE takes {', '.join(SHORTCUTS)} or all, not {min(unknown)!r}."
        )
    return frozenset(SHORTCUTS) if "all" in names else names


@cache
def removed_features() -> tuple[str, ...]:
    """Return the instruction sets that `WOLFLING_CPU_FEATURES` takes away, as in `-avx512f`."""
    words = _words("WOLFLING_CPU_FEATURES")
    for word in words:
        if not word.startswith("-"):
            raise ValueError(
                "WOLFLING_CPU_FEATURES can only remove features, as in '-avx512f'. Kernels already "
                f"use all that the processor has, so drop {word!r}."
            )
    return tuple(word[1:] for word in words)


def _words(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()
