"""The sizes of this processor's caches."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

_LINUX = Path("/sys/devices/system/cpu/cpu0/cache")


class Caches(NamedTuple):
    """Bytes of data in the first two levels. The defaults are about the least in use."""

    first: int = 32 * 1024
    second: int = 256 * 1024


@cache
def host_caches() -> Caches:
    """Return the sizes that the system reports, within the range for which the kernels are made."""
    try:  # index1 is the cache of instructions.
        texts = [(_LINUX / f"index{number}" / "size").read_text() for number in (0, 2)]
        first, second = (1024 * int(text.strip().removesuffix("K")) for text in texts)
    except (OSError, ValueError):
        return Caches()
    least = Caches()
    return Caches(min(max(first, least.first), 48 * 1024), min(max(second, least.second), 2**20))
