"""The error that the command line prints without a traceback."""

from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Something that the user gave cannot be used. The message says what to change."""


def check_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a name that is not among those known, and list them."""
    for name in given:
        if name not in known:
            raise InputError(f"Unknown {kind} {name!r}. Choose from {', '.join(known)}.")
